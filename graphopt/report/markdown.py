"""The report in Markdown, short enough for a comment on a pull request."""

import re
from collections.abc import Sequence

from graphopt.report import folder, lossy, wording
from graphopt.report.data import Report
from graphopt.report.text import printable

_LISTED_ITEMS = 30
# Besides Markdown's own syntax: what GitHub makes a mention, a reference, a formula or a link of.
_ACTIVE = re.compile(r"[\\`*\[\]<>|&~$!]|(?<![^\W_])_|_(?![^\W_])")
_LINKING = re.compile(r"[@#](?=\w)|:(?=//|\w+:)|(?<=www)\.")
_WORD_JOINER = "&#8288;"


def to_markdown(report: Report, title: str) -> str:
    check = report.model_check
    doubts = [wording.describe_doubt(record) for record in wording.doubtful(report)]
    blocks = [
        f"## {_text(title)}, optimized for {_text(report.target)}",
        _text(wording.rewrites_sentence(report)),
        _text(wording.model_sentence(check, wording.check_subject(report))),
        _text(wording.sizes_sentence(check) or ""),
        *map(_text, wording.deployment_sentences(report)),
        _table(folder.model_table(report)),
        *map(_text, folder.generation_sentences(report.generation)),
        *_accuracy(report),
        _table(wording.overview(report)),
        _table(wording.pass_table(report)),
        _section("Problems", report.problems),
        _section("Rewrites that were not verified", doubts),
        _section("Hints", [hint.message for hint in report.hints]),
        _section("Notes", wording.notes(report)),
        _text(wording.setting_sentence(report)),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _accuracy(report: Report) -> list[str]:
    if report.accuracy is None:
        return []
    return [
        _text(lossy.accuracy_sentence(report.accuracy)),
        _table(lossy.output_table(report.accuracy)),
        _table(lossy.float_layer_table(report.accuracy)),
    ]


def _text(text: object) -> str:
    escaped = _ACTIVE.sub(r"\\\g<0>", printable(str(text)))
    return _LINKING.sub(rf"\g<0>{_WORD_JOINER}", escaped)


def _table(table: wording.Table) -> str:
    if not table.rows:
        return ""
    alignment = [":--", *["--:"] * (len(table.headings) - 1)]
    rows = [table.headings, alignment, *(map(_text, row) for row in table.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _section(heading: str, items: Sequence[str]) -> str:
    lines = [f"- {_text(item)}" for item in items[:_LISTED_ITEMS]]
    if len(items) > _LISTED_ITEMS:
        lines.append(f"- and {len(items) - _LISTED_ITEMS:,} more, in the JSON and HTML reports")
    return "\n".join([f"### {heading}", "", *lines]) if lines else ""
