"""The built-in gates, supplied through the same hook as those of a plugin."""

import fnmatch
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from pydantic import FiniteFloat

from graphopt import api
from graphopt.accuracy.metrics import SQNR_LIMIT
from graphopt.base.options import Limits, Options, Role, by_glob, options_for
from graphopt.base.units import counted, format_size, parse_size
from graphopt.check.evidence import Evidence, Verdict
from graphopt.commands.build.validation import validated
from graphopt.files.model_folder import is_folder
from graphopt.plugins.gate import Candidate, Gate
from graphopt.plugins.hooks import hookimpl
from graphopt.report.wording import format_operators


@hookimpl
def graphopt_gates() -> list[Gate]:
    whole, number = partial(_setting, int), partial(_setting, FiniteFloat)
    overall = partial(Gate, takes_folder=True)
    return [
        overall("max-size", _max_size, parse_size),
        overall("max-nodes", _max_nodes, whole),
        Gate("max-opset", _max_opset, whole),
        Gate("forbidden-operators", _forbidden_operators, partial(_setting, list[str])),
        Gate("allowed-operators", _allowed_operators, partial(_setting, list[str])),
        Gate("nothing-unchecked", _nothing_unchecked, partial(_setting, bool)),
        overall("min-sqnr", _min_sqnr, partial(_limits, "min_sqnr")),
        overall("max-kl", partial(_shortfall, "max_kl"), partial(_limits, "max_kl")),
        overall(
            "min-agreement", partial(_shortfall, "min_agreement"), partial(_limits, "min_agreement")
        ),
        overall("max-metric", _max_metric, number),
        overall("min-speedup", _min_speedup, number),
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
        return _shortfall("min_sqnr", candidate, least)
    is_short = worst.sqnr < least
    return f"output {worst.name} has {worst.sqnr:.1f} dB, under {least:g}" if is_short else None


def _shortfall(kind: str, candidate: Candidate, limits: Limits) -> str | None:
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
    """The source of a lone model has the result's interface already."""
    edits = options_for(Role.INTERFACE | Role.PICTURES) if is_folder(candidate.source) else []
    names = [*edits, "seed", "skip", "provider"]
    return api.verify(candidate.source, candidate.path, **_settings(candidate, names), **budget)


def _min_speedup(candidate: Candidate, least: float) -> str | None:
    """Where models generate, that is what counts."""
    settings = _settings(candidate, ["threads", "runtimes"])
    timed = api.bench(
        candidate.source, candidate.path, provider=candidate.report.provider, **settings
    ).models
    rows = [row for row in timed if row.is_generation] or timed
    speedup = min((row.speedup for row in rows if row.speedup), key=lambda each: each.ratio)
    return f"it is {speedup}, under {least:g}x" if speedup.ratio < least else None


def _settings(candidate: Candidate, names: list[str]) -> dict[str, Any]:
    options, shared = candidate.options, ["text_columns", "batch_size", "plugins", "custom_ops"]
    settings = {name: getattr(options, name) for name in (*shared, *names)}
    return settings | {"inputs": options.inputs or options.calibration}


def _setting(kind: Any, setting: Any) -> Any:
    try:
        return validated(kind, setting)
    except ValueError as error:
        raise ValueError(f"it {error}") from None


def _limits(option: str, setting: Any) -> Any:
    return getattr(Options(**{option: _setting(Limits, setting)}), option)
