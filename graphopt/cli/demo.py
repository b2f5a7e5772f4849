"""`graphopt demo`."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from graphopt.base.units import format_size
from graphopt.cli import flags
from graphopt.cli.output import console, progress

if TYPE_CHECKING:
    from rich.console import Console

    from graphopt.report.data import Report


@flags.taking("provider")
def demo(
    folder: Annotated[
        Path | None, flags.flag("Keep the models and HTML reports here.", "DIR", "--output", "-o")
    ] = None,
    **options: Any,
) -> None:
    """Optimize a small built-in network in several ways, offline."""
    from graphopt.demo.tour import MODEL_NAME, tour
    from graphopt.report.terminal import show_line, show_report

    screen = console()
    with tempfile.TemporaryDirectory() as scratch, progress(quiet=not screen.is_terminal):
        (first, main), *others = tour(folder or Path(scratch), options.get("provider", "auto"))
    show_line(screen, f"With {first.title}", "bold cyan")
    show_report(screen, main, MODEL_NAME)
    for stop, report in others:
        screen.line()
        show_line(screen, f"With {stop.title}", "bold cyan")
        _show_briefly(screen, report, main)
    screen.line()
    if folder:
        show_line(screen, f"The models and their HTML reports are in {folder}")
    else:
        show_line(screen, "`graphopt demo -o DIR` keeps the models, with an HTML report of each.")


def _show_briefly(screen: "Console", report: "Report", main: "Report") -> None:
    """The outcome of a run, and what it did that the main run did not."""
    from graphopt.report import lossy, wording
    from graphopt.report.terminal import show_line

    old, new = report.before, report.after
    seen = {totals.name for totals in wording.by_pass(main)}
    further = ", ".join(
        f"{totals.name} ({totals.count('verified')} verified)"
        for totals in wording.by_pass(report)
        if totals.name not in seen
    )
    sizes = f"{format_size(old.bytes)} -> {format_size(new.bytes)}"
    show_line(screen, f"{old.nodes} -> {new.nodes} nodes, {sizes}. New passes: {further or 'none'}")
    for record in wording.doubtful(report):
        edit = " -> ".join(map(wording.format_operators, (record.removed, record.added)))
        show_line(screen, f"{edit} was {record.verdict}: {record.reason}", "red")
    show_line(screen, wording.model_sentence(report.model_check, wording.check_subject(report)))
    if report.accuracy and (worst := report.accuracy.worst):
        figure = f"{worst.name}: {lossy.format_decibels(worst.sqnr)}."
        show_line(screen, f"{lossy.accuracy_sentence(report.accuracy)} SQNR of {figure}")
    if definitions := report.model_check.definitions:
        show_line(screen, f"Reference definitions stood in for {', '.join(definitions)}.")
