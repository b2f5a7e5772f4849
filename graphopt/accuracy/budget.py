"""The accuracy that a user asks for, output by output."""

import runpy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphopt.base.errors import InputError
from graphopt.base.faults import describe_fault
from graphopt.base.options import Metric, Options, by_glob
from graphopt.base.spelling import matches, unknown

_DEFAULT_SQNR, _DEFAULT_SQNR_IN_HALF = 20.0, 35.0


@dataclass(frozen=True)
class Budget:
    """`default_sqnr` binds the outputs that no limit names, unless there is a `metric`."""

    min_sqnr: Mapping[str, float]
    max_kl: Mapping[str, float]
    default_sqnr: float
    metric: Metric | None = None
    max_metric: float | None = None

    @staticmethod
    def of(options: Options, outputs: Sequence[str]) -> "Budget":
        min_sqnr, max_kl = by_glob(options.min_sqnr), by_glob(options.max_kl)
        for glob in (*min_sqnr, *max_kl):
            if not any(matches(name, glob) for name in outputs):
                raise InputError(unknown("output", glob, outputs))
        is_half = options.float16 and not (options.int4 or options.int8)
        default = min_sqnr.get("*", _DEFAULT_SQNR_IN_HALF if is_half else _DEFAULT_SQNR)
        metric = _loaded(options.metric) if isinstance(options.metric, str) else options.metric
        return Budget(min_sqnr, max_kl, default, metric, options.max_metric)

    def limits(self, output: str) -> tuple[float | None, float | None]:
        """The least SQNR of an output, and its largest divergence."""
        sqnr, kl = _limit(self.min_sqnr, output), _limit(self.max_kl, output)
        is_unbound = sqnr is None and kl is None and self.metric is None
        return self.default_sqnr if is_unbound else sqnr, kl

    def names(self, output: str) -> bool:
        """Whether the user has singled out this output."""
        return any(glob != "*" and matches(output, glob) for glob in self.min_sqnr)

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
        raise InputError(f"{path} does not load: {describe_fault(error)}; mend it") from error
    functions: dict[str, Metric] = {key: item for key, item in found.items() if callable(item)}
    if name not in functions:
        raise InputError(unknown("function", name, functions))
    return functions[name]
