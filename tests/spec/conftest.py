import textwrap

import pytest

from cloudtrain.errors import SpecError
from tests.jobs import load_checked


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The current folder, holding train.py and a folder of data."""
    folder = tmp_path / "project"
    (folder / "data").mkdir(parents=True)
    (folder / "data" / "rows.csv").write_text("1,2\n")
    (folder / "train.py").write_text("print('training')\n")
    monkeypatch.chdir(folder)
    return folder.resolve()


@pytest.fixture
def load(project):
    """Save text or bytes as job.yaml and load it, with overrides."""

    def load(content, *overrides):
        if isinstance(content, str):
            content = textwrap.dedent(content).lstrip("\n").encode()
        (project / "job.yaml").write_bytes(content)
        return load_checked("job.yaml", overrides)

    return load


@pytest.fixture
def problems(load):
    """The messages with which a job is refused."""

    def problems(content, *overrides):
        with pytest.raises(SpecError) as raised:
            load(content, *overrides)
        return [str(problem) for problem in raised.value.problems]

    return problems
