"""Commands that start a job, or show what would be sent."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import click

from cloudtrain.cli import console, following, rehearsing


@click.command()
@console.spec_options
@console.backend_option
@click.option("--stage", metavar="NAME", help="Run only this stage.")
@click.option("--detach", "-d", is_flag=True, help="Print the run's id and return at once.")
@click.option("--dry-run", is_flag=True, help="Only rehearse it, as `dry-run` does.")
@click.option("--dry-run-first", is_flag=True, help="Submit it only if a rehearsal passes.")
@rehearsing.options
def submit(
    spec_file: str,
    overrides: tuple[str, ...],
    backend: str | None,
    stage: str | None,
    detach: bool,
    dry_run: bool,
    dry_run_first: bool,
    **rehearsal: Any,
) -> int:
    """Run a job, show its log and wait for it."""
    from cloudtrain.runs import submission
    from cloudtrain.spec.checks import load_sound

    if not (dry_run or dry_run_first):
        _refuse_rehearsal_options(rehearsal)
    elif stage:
        raise click.UsageError("A rehearsal runs every stage, so it cannot go with --stage.")
    spec, profile = load_sound(spec_file, overrides), console.options().profile
    if dry_run:
        return rehearsing.conclude(rehearsing.rehearse(spec, backend, **rehearsal))
    if dry_run_first:
        submission.check(spec, backend, profile)
        verdict = rehearsing.rehearse(spec, backend, **rehearsal)
        if not verdict.passed:
            console.say("Nothing was submitted.")
            return rehearsing.conclude(verdict)
    return following.attend(submission.submit(spec, backend, profile=profile, stage=stage), detach)


def _refuse_rehearsal_options(names: Iterable[str]) -> None:
    """`--max-steps 10` without `--dry-run` must not start the whole paid job."""
    context = click.get_current_context()
    for name in names:
        if context.get_parameter_source(name) is not click.core.ParameterSource.DEFAULT:
            flag = "--" + name.replace("_", "-")
            raise click.UsageError(f"{flag} is for rehearsals. Add --dry-run, or use --set.")


@click.command()
@console.spec_options
@console.backend_option
def plan(spec_file: str, overrides: tuple[str, ...], backend: str | None) -> None:
    """Show the request that `submit` would send, offline."""
    from cloudtrain.runs import resolve
    from cloudtrain.settings import Settings
    from cloudtrain.spec.checks import load_sound

    spec = load_sound(spec_file, overrides)
    planned = resolve.plan(spec, Settings.load(console.options().profile), backend)
    console.warn(*planned.warnings)
    console.print_json(
        {
            "job_name": planned.ref.job_name,
            "request": planned.request,
            "manifest": dataclasses.asdict(planned.manifest),
            "secrets": dict.fromkeys(planned.manifest.secrets, "***"),
            "warnings": planned.warnings,
        }
    )
