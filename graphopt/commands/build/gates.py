"""The built-in gates, supplied through the same hook as those of a plugin."""

import fnmatch
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from graphopt import api
from graphopt.accuracy.metrics import SQNR_LIMIT
from graphopt.base.options import Limits, Options, by_glob
from graphopt.base.units import counted, format_size, parse_size
from graphopt.check.evidence import Evidence, Verdict
from graphopt.plugins.gate import Candidate, Gate
from graphopt.plugins.hooks import hookimpl
from graphopt.report.wording import format_operators
from graphopt.run.latency import bench


@hookimpl
def graphopt_gates() -> list[Gate]:

    return [
        Gate("max-size", _max_size, parse_size),
        Gate("max-nodes", _max_nodes, _of_type("a whole number", int)),
        Gate("max-opset", _max_opset, _of_type("a whole number", int)),
        Gate("forbidden-operators", _forbidden_operators, _names),
        Gate("allowed-operators", _allowed_operators, _names),
        Gate("nothing-unchecked", _nothing_unchecked, _of_type("true or false", bool)),
        Gate("min-sqnr", _min_sqnr, _limits("min_sqnr", "a number of decibels")),
        Gate("max-kl", _max_kl, _limits("max_kl", "a number of nats")),
        Gate("min-agreement", _min_agreement, _limits("min_agreement", "a share from 0 to 1")),
        Gate("max-metric", _max_metric, _of_type("a number", int, float)),
        Gate("min-speedup", _min_speedup, _of_type("a ratio, such as 1.2", int, float)),
    ]


def _max_size(candidate: Candidate, limit: int) -> str | None:
    size = candidate.report.after.bytes
    return f"it has {format_size(size)} ({size:,} bytes), over {limit:,}" if size > limit else None


def _max_nodes(candidate: Candidate, limit: int) -> str | None:
    nodes = candidate.report.after.nodes
    return f"it has {counted(nodes, 'node')}, over {limit:,}" if nodes > limit else None


def _max_opset(candidate: Candidate, limit: int) -> str | None:
    opset = candidate.report.after.opset or 0
    return f"its opset is {opset}, over {limit}" if opset > limit else None


def _forbidden_operators(candidate: Candidate, patterns: list[str]) -> str | None:
    def is_forbidden(name: str) -> bool:
        return _matches(name, patterns) or _matches(name.rpartition("::")[2], patterns)

    return _operators_where(candidate, is_forbidden)


def _allowed_operators(candidate: Candidate, patterns: list[str]) -> str | None:
    calls = {f"{domain}::{name}" for domain, name, _ in candidate.model.functions}
    return _operators_where(candidate, lambda op: op not in calls and not _matches(op, patterns))


def _operators_where(candidate: Candidate, unwanted: Callable[[str], bool]) -> str | None:
    found = {name: n for name, n in candidate.report.after.operators.items() if unwanted(name)}
    return f"it has {format_operators(found)}" if found else None


def _matches(operator: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(operator.lower(), pattern.lower()) for pattern in patterns)


def _nothing_unchecked(candidate: Candidate, required: bool) -> str | None:
    report = candidate.report
    if required and not report.model_check:
        return f"the whole model was not checked: {report.model_check.reason}"
    if required and (count := report.count(Verdict.UNCHECKED)):
        return f"{counted(count, 'rewrite')} could not be checked"
    return None


def _min_sqnr(candidate: Candidate, least: Limits) -> str | None:
    worst = candidate.report.accuracy and candidate.report.accuracy.worst
    if not worst or worst.sqnr is None or isinstance(least, Mapping):
        return _output_over(candidate, "min_sqnr", least)
    is_short = worst.sqnr < least
    return f"output {worst.name} has {worst.sqnr:.1f} dB, under {least:g}" if is_short else None


def _max_kl(candidate: Candidate, most: Limits) -> str | None:
    return _output_over(candidate, "max_kl", most)


def _min_agreement(candidate: Candidate, least: Limits) -> str | None:
    return _output_over(candidate, "min_agreement", least)


def _output_over(candidate: Candidate, kind: str, limits: Limits) -> str | None:
    """A gate brings no defaults: it holds the outputs that it names, to its own kind of limit."""
    budget = {"min_sqnr": {"*": -SQNR_LIMIT}, "min_agreement": {"*": 0.0}}
    budget[kind] = budget.get(kind, {}) | by_glob(limits)
    comparison = _verified(candidate, **budget)
    if (accuracy := comparison.accuracy) is None:
        return f"it could not be measured: {comparison.reason}"
    if all(getattr(row, kind) in (None, -SQNR_LIMIT) for row in accuracy.outputs):
        return "it bounds no output; SQNR needs floats, and the others scores or labels"
    return None if comparison else comparison.reason


def _max_metric(candidate: Candidate, most: float) -> str | None:
    if candidate.options.metric is None:
        return "there is no metric; set `metric` and `max-metric` for this model"
    comparison = _verified(candidate, metric=candidate.options.metric, max_metric=most)
    return None if comparison else comparison.reason


def _verified(candidate: Candidate, **budget: Any) -> Evidence:
    options = candidate.options
    return api.verify(
        candidate.source,
        candidate.path,
        inputs=options.inputs or options.calibration,
        provider=options.provider,
        seed=options.seed,
        plugins=options.plugins,
        skip=options.skip,
        custom_ops=options.custom_ops,
        **budget,
    )


def _min_speedup(candidate: Candidate, least: float) -> str | None:
    options = candidate.options
    timed = bench(
        candidate.source,
        candidate.path,
        inputs=options.inputs or options.calibration,
        provider=candidate.report.provider,
        threads=options.threads,
        custom_ops=options.custom_ops,
    )
    speedup = timed.models[1].speedup
    assert speedup is not None
    return f"it is {speedup}, under {least:g}x" if speedup.ratio < least else None


def _of_type(description: str, *types: type) -> Callable[[Any], Any]:
    def parse(setting: Any) -> Any:
        if type(setting) not in types or setting != setting:
            raise ValueError(f"it takes {description}, not {setting!r}")
        return setting

    return parse


def _limits(option: str, description: str) -> Callable[[Any], Any]:
    number = _of_type(f"{description}, or a table of them by output", int, float)

    def parse(setting: Any) -> Any:
        for limit in by_glob(setting).values():
            number(limit)
        return getattr(Options(**{option: setting}), option)

    return parse


def _names(setting: Any) -> list[str]:
    if not isinstance(setting, list) or not all(isinstance(name, str) for name in setting):
        raise ValueError(f'it takes a list such as ["Loop", "com.microsoft::*"], not {setting!r}')
    return setting
