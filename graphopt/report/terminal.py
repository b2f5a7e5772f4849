"""Reports for a terminal or a log."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from graphopt.accuracy.metrics import Accuracy
from graphopt.check.evidence import Difference, Evidence, Verdict
from graphopt.report import folder, lossy, wording
from graphopt.report.data import Report
from graphopt.report.text import printable

_COLOURS = {Verdict.VERIFIED: "green", Verdict.REJECTED: "red", Verdict.UNCHECKED: "yellow"}
_FIGURE = re.compile(r"[-+]?\d[\d,.e+-]*( \w+|%)?|")
_SHOWN_VALUES = 8
_SHOWN_LAYERS = 30
_SHOWN_ADVICE = 5


def show_summary(console: Console, report: Report, title: str) -> None:
    """What changed, the verdict, where the result runs, and what to do next."""
    show_line(console, f"{title}, optimized for {report.target}", "bold")
    table = folder.model_table(report) if len(report.models) > 1 else wording.totals(report)
    show_table(console, table.headings, table.rows)
    for sentence in wording.change_sentences(report):
        show_line(console, sentence)
    check = report.model_check
    verdict = wording.model_sentence(check, wording.check_subject(report))
    show_line(console, verdict, _COLOURS[check.verdict])
    if accuracy := report.accuracy:
        sentence = f"{lossy.accuracy_sentence(accuracy)} The worst output has {accuracy.figures}."
        show_line(console, sentence, "green" if accuracy.is_met else "red")
    _show_deployment(console, report, examples=1)
    advice = [(f"Hint: {hint.message}", "cyan") for hint in report.hints]
    advice += [(f"Note: {note}", "") for note in wording.notes_to_act_on(report)]
    for line, style in advice[:_SHOWN_ADVICE]:
        show_line(console, line, style)
    if (more := len(advice) - _SHOWN_ADVICE) > 0:
        show_line(console, f"and {more:,} more; -v shows them all")


def show_report(console: Console, report: Report, title: str) -> None:
    show_line(console, f"{title}, optimized for {report.target}", "bold")
    console.line()
    for table in (folder.model_table(report), wording.overview(report), wording.pass_table(report)):
        show_table(console, table.headings, table.rows)
    show_line(console, wording.rewrites_sentence(report))
    _show_check(console, report.model_check, wording.check_subject(report))
    if report.accuracy:
        _show_accuracy(console, report.accuracy)
    _show_deployment(console, report)
    for note in wording.notes(report):
        show_line(console, f"Note: {note}")
    for hint in report.hints:
        show_line(console, f"Hint: {hint.message}", "cyan")


def _show_deployment(console: Console, report: Report, examples: float = math.inf) -> None:
    generation = folder.generation_sentences(report.generation, examples)
    for sentence in (*generation, *wording.deployment_sentences(report)):
        show_line(console, sentence)


def show_comparison(console: Console, comparison: Evidence) -> None:
    verdicts = [[name, check.verdict, check.reason] for name, check in comparison.models.items()]
    show_table(console, ["Model", "Verdict", ""], verdicts)
    if comparison.accuracy:
        _show_accuracy(console, comparison.accuracy)
    elif comparison.difference is None:
        _show_check(console, comparison, "Comparison")
    else:
        _show_difference(console, comparison.difference, comparison.provider)
    for sentence in folder.generation_sentences(comparison.generation):
        show_line(console, sentence)
    for check in comparison.runtimes:
        show_line(console, wording.runtime_sentence(check), "green" if check else "red")
    if comparison.definitions:
        show_line(console, f"Note: definitions stood in for {', '.join(comparison.definitions)}")
    for note in wording.check_notes(comparison):
        show_line(console, f"Note: {note}")


def show_line(console: Console, line: str, style: str = "") -> None:
    console.print(Text(printable(line), style), soft_wrap=True)


def show_table(console: Console, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Columns of figures are set to the right. A table without rows is left out."""
    if not rows:
        return
    cells = [[printable(f"{c:,}" if isinstance(c, int) else str(c)) for c in row] for row in rows]
    table = Table(box=None, pad_edge=False, header_style="bold")
    for position, heading in enumerate(headings):
        figures = all(_FIGURE.fullmatch(row[position]) for row in cells)
        table.add_column(heading, justify="right" if figures else "left", overflow="fold")
    for row in cells:
        table.add_row(*map(Text, row))
    with console.capture() as captured:
        console.print(table)
    print(*(line.rstrip() for line in captured.get().splitlines()), "", sep="\n", file=console.file)


def _show_check(console: Console, check: Evidence, subject: str) -> None:
    show_line(console, wording.model_sentence(check, subject), _COLOURS[check.verdict])
    if sizes := wording.sizes_sentence(check):
        show_line(console, sizes)


def _show_accuracy(console: Console, accuracy: Accuracy) -> None:
    show_line(console, lossy.accuracy_sentence(accuracy), "green" if accuracy.is_met else "red")
    console.line()
    outputs, layers = lossy.output_table(accuracy), lossy.float_layer_table(accuracy)
    show_table(console, outputs.headings, outputs.rows)
    show_table(console, layers.headings, layers.rows[:_SHOWN_LAYERS])
    if (more := len(layers.rows) - _SHOWN_LAYERS) > 0:
        show_line(console, f"and {more:,} more; --report lists them all")


def _show_difference(console: Console, difference: Difference, provider: str) -> None:
    place = f" at {list(difference.index)}" if difference.index else ""
    show_line(console, f"Output {difference.output} differs{place}, on {provider}", "red")
    show_line(console, f"  A gives    {difference.expected}")
    show_line(console, f"  B gives    {difference.actual}")
    if difference.tolerance is not None:
        show_line(console, f"  tolerance  {difference.tolerance:.3g}")
    show_line(console, f"The inputs that expose it ({difference.kind}); --save-inputs writes them:")
    for name, content in difference.inputs.items():
        show_line(console, f"  {name}: {_preview(content)}")


def _preview(content: Any) -> str:
    if not isinstance(content, np.ndarray):
        return type(content).__name__
    first = content.ravel()[:_SHOWN_VALUES].tolist()
    values = [f"{value:.6g}" if isinstance(value, float) else str(value) for value in first]
    more = ", ..." if content.size > _SHOWN_VALUES else ""
    return f"{content.dtype}{list(content.shape)} = {', '.join(values)}{more}"
