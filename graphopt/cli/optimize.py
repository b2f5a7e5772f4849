"""`graphopt optimize`."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from graphopt.base.errors import GraphoptError
from graphopt.base.options import FLAGS, Options
from graphopt.base.units import counted
from graphopt.cli import flags
from graphopt.cli.flags import flag, switch
from graphopt.cli.output import complain, console, log, progress
from graphopt.ort.worker import WORKER
from graphopt.report.text import printable

if TYPE_CHECKING:
    from graphopt.api import Result
    from graphopt.report.data import Report


@flags.taking(*FLAGS)
def optimize(
    model: flags.Model,
    output: Annotated[Path, flag("Where to write the result.", "OUT", "--output", "-o")],
    *,
    reports: Annotated[
        list[Path] | None, flag("Write a report: .json, .md or .html.", "FILE", "--report")
    ] = None,
    no_bench: Annotated[
        bool, switch("--no-bench", "Do not time a result for a CPU against the original.")
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Print every pass, operator, size and note.")
    ] = False,
    quiet: flags.Quiet = False,
    json: flags.Json = False,
    **options: Any,
) -> None:
    """Optimize a model, or a folder of them. Only rewrites that check out are kept."""
    WORKER.start()  # It loads ONNX Runtime while this process loads onnx.
    from graphopt import api
    from graphopt.report.files import check_destinations

    options.setdefault("reproducers", f"{output}.reproducers")
    reports, title = reports or [], model.resolve().name if model.name in ("", "..") else model.name
    check_destinations(model, output, reports, options["reproducers"])
    show = partial(conclude, title=title, files=reports, verbose=verbose, quiet=quiet, json=json)
    try:
        with progress(quiet=quiet):
            result = api.optimize(model, **options)
            # Before the result is saved, which may replace the original.
            threads = options.get("threads", Options.threads)
            speeds = [] if no_bench or quiet or json else list(_speeds(result, threads))
            result.save(output)
    except GraphoptError as error:
        if error.report is not None:
            show(error.report, error=str(error))
        raise
    show(result.report)
    if not (quiet or json):
        print(f"Wrote {', '.join(map(str, [output, *reports]))}")
    for speed in speeds:
        print(printable(speed))


def _speeds(result: "Result", threads: int) -> Iterator[str]:
    for runtime, timer in result._timers.items():
        log.info("timing the result; --no-bench skips that")
        place = f" in {runtime}" if runtime else ""
        try:
            speedup = timer()
        except GraphoptError as error:
            yield f"The speed-up{place} could not be measured: {error}"
            continue
        advice = "; --tune finds the passes that cost time" * speedup.is_loss
        setting = f"{place}, on {counted(threads, 'thread')}"
        yield f"Speed-up over the original{setting}: {speedup}{advice}"


def conclude(
    report: "Report",
    title: str,
    files: Sequence[Path],
    *,
    verbose: bool,
    quiet: bool,
    json: bool,
    error: str = "",
) -> None:
    """Write the report to `files`, and show as much of it as was asked for."""
    from graphopt.report.files import write_reports
    from graphopt.report.terminal import show_report, show_summary
    from graphopt.report.wording import warnings

    write_reports(report, title, files)
    if json:
        print(report.to_json(), end="")
    elif not quiet:
        (show_report if verbose else show_summary)(console(), report, title)
    for line in warnings(report):
        if line not in error:
            complain(f"warning: {line}")
