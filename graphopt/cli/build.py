"""`graphopt build`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from graphopt.base.errors import InputError
from graphopt.base.units import format_size
from graphopt.cli import flags
from graphopt.cli.flags import flag, switch
from graphopt.cli.output import complain, log, print_json, progress
from graphopt.report.text import printable

if TYPE_CHECKING:
    from graphopt.commands.build.config import Job
    from graphopt.commands.build.runner import Built

# With several failures: bad input comes first, then a failed gate, then a check that did not run.
_EXIT_CODES = (2, 1, 3)


def build(
    config: Annotated[
        Path | None, flag("The configuration (default: the nearest one).", "FILE.toml")
    ] = None,
    check: Annotated[
        bool, switch("--check", "Write nothing; fail if an output is missing or stale.")
    ] = False,
    force: Annotated[bool, switch("--force", "Build even what is up to date.")] = False,
    quiet: flags.Quiet = False,
    json: flags.Json = False,
) -> None:
    """Optimize and gate the models in graphopt.toml or [tool.graphopt]."""
    from graphopt.commands.build.config import find_config, read_config
    from graphopt.commands.build.runner import Build

    path = config or find_config(Path())
    jobs = read_config(path)
    try:
        with progress(quiet=True):
            builds = [Build(job) for job in jobs]
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    results = []
    for each in builds:
        with progress(quiet=quiet or check):
            log.info("%s", each.job.model)
            results.append(each.run(check=check, force=force))
        _announce(each.job, results[-1], quiet=quiet or json)
    if json:
        print_json({"models": list(map(_as_json, jobs, results))})
    codes = {built.exit_code for built in results}
    raise typer.Exit(next((code for code in _EXIT_CODES if code in codes), 0))


def _announce(job: "Job", built: "Built", *, quiet: bool) -> None:
    from graphopt.commands.build.runner import Status
    from graphopt.report.wording import warnings

    for line in warnings(built.report) if built.report else ():
        if not any(line in reason for reason in built.reasons):
            complain(f"warning: {job.output}: {line}")
    for reason in built.reasons:
        if built.status is Status.STALE:
            complain(f"error: {job.output} is stale: {reason}; run graphopt build")
        else:
            complain(f"error: {job.output} was not written: {reason}")
    if not (quiet or built.reasons):
        print(printable(f"{job.output}: {built.status}{_figures(built)}"), flush=True)


def _figures(built: "Built") -> str:
    if built.report is None:
        return ""
    old, new = built.report.before, built.report.after
    return (
        f"; {old.nodes:,} -> {new.nodes:,} nodes, {format_size(old.bytes)} -> "
        f"{format_size(new.bytes)}, {built.report.model_check.verdict} on {built.report.provider}"
    )


def _as_json(job: "Job", built: "Built") -> dict[str, Any]:
    return {
        "model": str(job.model),
        "output": str(job.output),
        "status": str(built.status),
        "reasons": built.reasons,
        "report": built.report and built.report.to_dict(),
    }
