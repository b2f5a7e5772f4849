"""One report, or one verdict, from those of several models."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from graphopt.accuracy.metrics import Accuracy
from graphopt.check.evidence import Evidence, Verdict
from graphopt.report.data import Part, Report, Summary

_WORST_FIRST = [Verdict.REJECTED, Verdict.UNCHECKED, Verdict.VERIFIED]
_WEAKEST_FIRST = ["synthetic", "calibration", "steering", "inputs", "held-out"]


def merged_report(reports: Mapping[str, Report]) -> Report:
    """Nodes and bytes are sums, and whatever is said of one model begins with its name."""
    items, parts = reports.items(), reports.values()
    records = (replace(record, model=name) for name, report in items for record in report.rewrites)
    oldest = [report.oldest_onnxruntime for report in parts]
    return replace(
        next(iter(parts)),
        before=_summed([report.before for report in parts]),
        after=_summed([report.after for report in parts]),
        rewrites=[replace(record, id=number) for number, record in enumerate(records, 1)],
        model_check=merged_evidence({name: report.model_check for name, report in items}),
        hints=[
            replace(hint, message=f"{name}: {hint.message}")
            for name, report in items
            for hint in report.hints
        ],
        notes=_attributed({name: report.notes for name, report in items}),
        problems=_attributed({name: report.problems for name, report in items}),
        runtimes=[replace(it, model=name) for name, report in items for it in report.runtimes],
        oldest_onnxruntime=max(oldest, key=lambda v: [*map(int, (v or "99").split("."))]),
        models={name: Part(it.before, it.after, it.model_check, it.accuracy) for name, it in items},
    )


def merged_evidence(checks: Mapping[str, Evidence]) -> Evidence:
    """That of the worst model, with the counts of all."""
    name, worst = min(checks.items(), key=lambda item: _WORST_FIRST.index(item[1].verdict))
    parts = checks.values()
    return replace(
        worst,
        models=dict(checks),
        reason=worst.reason and f"{name}: {worst.reason}",
        samples=sum(check.samples for check in parts),
        given_samples=sum(check.given_samples for check in parts),
        shapes=[shapes for check in parts for shapes in check.shapes],
        error=max(check.error for check in parts),
        notes=tuple(_attributed({name: check.notes for name, check in checks.items()})),
        definitions=tuple(dict.fromkeys(x for check in parts for x in check.definitions)),
        exceptions=tuple(dict.fromkeys(x for check in parts for x in check.exceptions)),
        left_out=tuple(dict.fromkeys(x for check in parts for x in check.left_out)),
        runtimes=tuple(replace(x, model=n) for n, check in checks.items() for x in check.runtimes),
    )


def merged_accuracy(
    own: Mapping[str, Accuracy | None], generated: Sequence[Evidence]
) -> Accuracy | None:
    """For the models that have `generated`, the next token stands in for their own outputs."""
    models = {name: accuracy for name, accuracy in own.items() if accuracy}
    judged = {it.generation[0].models[-1]: it.accuracy for it in generated if it.accuracy}
    covered: Collection[str] = {n for it in generated for g in it.generation for n in g.models}
    others = ((name, it) for name, it in models.items() if name not in covered or it.shortfall)
    if not (parts := [*judged.items(), *others]):
        return None

    def named(model: str, name: str) -> str:
        return f"{model}: {name}" if len(own) > 1 else name

    weakest = min((it for _, it in parts), key=lambda it: _WEAKEST_FIRST.index(it.source))
    by_metric = max((it for _, it in parts), key=lambda it: it.metric or 0)
    return replace(
        weakest,
        outputs=[replace(x, name=named(model, x.name)) for model, it in parts for x in it.outputs],
        layers=[replace(x, name=named(n, x.name)) for n, it in models.items() for x in it.layers],
        metric=by_metric.metric,
        max_metric=by_metric.max_metric,
    )


def _summed(summaries: Sequence[Summary]) -> Summary:
    operators = sum((Counter(each.operators) for each in summaries), Counter[str]())
    opset = max(filter(None, (each.opset for each in summaries)), default=None)
    size = sum(each.bytes for each in summaries)
    return Summary(operators.total(), size, opset, dict(operators.most_common()))


def _attributed(lines: Mapping[str, Iterable[str]]) -> list[str]:
    """What holds for all models is said once."""
    owners: dict[str, list[str]] = {}
    for name, own in lines.items():
        for line in dict.fromkeys(own):
            owners.setdefault(line, []).append(name)
    return [
        line if len(names) == len(lines) else type(line)(f"{', '.join(names)}: {line}")
        for line, names in owners.items()
    ]
