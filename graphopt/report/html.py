"""The report as one HTML file that needs no network and runs no script."""

from collections import Counter
from dataclasses import dataclass

from graphopt.base.units import counted, format_size
from graphopt.check.evidence import Verdict
from graphopt.report import folder, lossy, wording
from graphopt.report.data import Report
from graphopt.report.diagram import BOX_HEIGHT, Diagram, diagram
from graphopt.report.text import printable
from graphopt.rewrite.records import RewriteRecord


@dataclass(frozen=True)
class Picture:
    """A rewrite that was drawn, and how many of its rule had the same operators and verdict."""

    record: RewriteRecord
    count: int
    before: Diagram
    after: Diagram


def to_html(report: Report, title: str) -> str:
    import jinja2  # slow to load, and most runs write no HTML

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda shown: printable(shown) if type(shown) is str else shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        counted=counted,
        error=wording.format_error,
        number="{:,}".format,
        operators=wording.format_operators,
        size=format_size,
    )
    return templates.get_template("report.html.jinja").render(
        title=title,
        report=report,
        wording=wording,
        lossy=lossy,
        folder=folder,
        verdicts=list(Verdict),
        pictures=_pictures(report),
        box_height=BOX_HEIGHT,
    )


def _pictures(report: Report) -> list[Picture]:
    """Those that were not verified come first, and then the kinds that removed most nodes."""
    counts = Counter(record.kind for record in report.rewrites)
    pictures = [
        Picture(
            record,
            counts[record.kind],
            diagram(drawing.before, {name: name for name in drawing.outputs if drawing.before}),
            diagram(drawing.after, drawing.outputs),
        )
        for record in report.rewrites
        if (drawing := record.drawing) and (drawing.before or drawing.outputs)
    ]
    return sorted(pictures, key=_prominence, reverse=True)


def _prominence(picture: Picture) -> tuple[bool, int]:
    record = picture.record
    return record.verdict is not Verdict.VERIFIED, picture.count * sum(record.removed.values())
