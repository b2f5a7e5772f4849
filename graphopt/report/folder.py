"""The table of a folder's models, and the sentences about what they generate."""

import math
from collections.abc import Sequence

from graphopt.accuracy.generation import Generation
from graphopt.base.units import counted, format_size
from graphopt.report.data import Report
from graphopt.report.wording import Table


def model_table(report: Report) -> Table:
    rows = [
        [
            name,
            f"{part.before.nodes:,} to {part.after.nodes:,}",
            f"{format_size(part.before.bytes)} to {format_size(part.after.bytes)}",
            str(part.model_check.verdict),
            *([part.accuracy.figures if part.accuracy else ""] if report.accuracy else []),
        ]
        for name, part in report.models.items()
    ]
    return Table(["Model", "Nodes", "Size", "Check", *["By itself"] * bool(report.accuracy)], rows)


def generation_sentences(
    generations: Sequence[Generation], examples: float = math.inf
) -> list[str]:
    lines = []
    for each in generations:
        lines.append(
            f"Generation with {' and '.join(each.models)}: {each.agreement:.1%} agreement on the "
            f"next token, over {counted(each.tokens, 'token')}; {each.unchanged:,} of "
            f"{counted(each.texts, 'text')} came out unchanged."
        )
        if (changed := each.changed) and (examples := examples - 1) >= 0:
            lines.append(f"  One that changed{f', for {changed.prompt!r}' * bool(changed.prompt)}:")
            lines += [f"    before: {changed.before!r}", f"    after:  {changed.after!r}"]
    return lines
