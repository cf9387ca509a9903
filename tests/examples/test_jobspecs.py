import pytest

from cloudtrain.spec import checks
from tests.examples.layout import JOBSPECS, ROOT
from tests.jobs import load_checked


@pytest.mark.parametrize("path", sorted(JOBSPECS.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_job_file_is_valid_and_in_the_manual(path):
    spec = load_checked(path)
    assert checks.warnings(spec) == []
    assert f"`{path.name}`" in (ROOT / "docs" / "examples.md").read_text()
