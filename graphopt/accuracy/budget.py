"""The accuracy that a user asks for, output by output."""

import os
import runpy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphopt.accuracy.metrics import OutputAccuracy
from graphopt.base.errors import InputError
from graphopt.base.faults import describe_fault
from graphopt.base.options import Metric, Options, by_glob
from graphopt.base.spelling import matches, unknown

_DEFAULT_AGREEMENT = 0.99


@dataclass(frozen=True)
class Budget:
    """The limits by glob. The defaults bind what none of them covers, unless there is a metric."""

    min_sqnr: Mapping[str, float]
    max_kl: Mapping[str, float]
    min_agreement: Mapping[str, float]
    default_sqnr: float
    metric: Metric | None = None
    max_metric: float | None = None

    @staticmethod
    def of(options: Options, outputs: Sequence[str]) -> "Budget":
        sqnr, kl, agreement = map(
            by_glob, (options.min_sqnr, options.max_kl, options.min_agreement)
        )
        for glob in (*sqnr, *kl, *agreement):
            if not any(matches(name, glob) for name in outputs):
                raise InputError(unknown("output", glob, outputs))
        default = sqnr.get("*", options.default_sqnr)
        metric = options.metric
        metric = _loaded(os.fspath(metric)) if isinstance(metric, str | os.PathLike) else metric
        return Budget(sqnr, kl, agreement, default, metric, options.max_metric)

    def applied(self, output: OutputAccuracy, beside_floats: bool) -> OutputAccuracy:
        """`output` with its limits. One that cannot tell its values apart does not cover it."""
        name, is_float, has_classes = (
            output.name,
            output.sqnr is not None,
            output.agreement is not None,
        )
        sqnr = _limit(self.min_sqnr, name) if is_float else None
        kl = _limit(self.max_kl, name) if is_float and has_classes else None
        agreement = _limit(self.min_agreement, name) if has_classes else None
        if (sqnr, kl, agreement, self.metric) == (None,) * 4:
            if is_float:
                sqnr = self.default_sqnr
            elif self.names(name) or not beside_floats:
                agreement = _DEFAULT_AGREEMENT
        return replace(output, min_sqnr=sqnr, max_kl=kl, min_agreement=agreement)

    def bounds_divergence(self, output: str) -> bool:
        return _limit(self.max_kl, output) is not None

    def names(self, output: str) -> bool:
        """Whether the user has singled out this output."""
        globs = (*self.min_sqnr, *self.max_kl, *self.min_agreement)
        return any(glob != "*" and matches(output, glob) for glob in globs)

    def error(self, expected: dict[str, Any], actual: dict[str, Any]) -> float:
        assert self.metric is not None
        try:
            return float(self.metric(expected, actual))
        except Exception as error:
            raise InputError(
                f"the metric raised {describe_fault(error)}; it takes the original's outputs and "
                "the result's, each by name, and returns a number"
            ) from error


def _limit(limits: Mapping[str, float], output: str) -> float | None:
    """An exact name goes before a glob, a later glob before an earlier one, and `*` last."""
    globs = [glob for glob in limits if matches(output, glob)][::-1]
    best = max(globs, key=lambda glob: (glob == output, glob != "*"), default=None)
    return None if best is None else float(limits[best])


def _loaded(source: str) -> Metric:
    path, _, name = source.rpartition(":")
    if not (path and name.isidentifier()):
        raise InputError(f"cannot read --metric {source}; write FILE.py:FUNCTION")
    try:
        found = runpy.run_path(path)
    except (Exception, SystemExit) as error:
        raise InputError(f"{path} does not load: {describe_fault(error)}; fix it") from error
    functions: dict[str, Metric] = {key: item for key, item in found.items() if callable(item)}
    if name not in functions:
        raise InputError(unknown("function", name, functions))
    return functions[name]
