"""How far lossy results are from exact ones: the measures behind the budgets."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Equal outputs have an infinite ratio, which JSON cannot hold.
SQNR_LIMIT = 200.0
_AT_ONCE, _LEAST_SHARE = 1 << 15, 1e-12


@dataclass(frozen=True)
class OutputAccuracy:
    """One output, pooled over all samples.

    sqnr: its power over the power of its error, in dB, within ±200. None unless it is a float.
    cosine: the cosine between the two sides. None unless it is a float.
    agreement: for a float, the share of rows whose largest element along the last axis is the
        same (None where that axis has one element); for other types, the share of equal elements.
    kl: the mean divergence along the last axis, in nats, where the budget asks for it.
    min_sqnr, max_kl, min_agreement: what the budget holds it to.
    compared: the elements that were compared. NaN against NaN does not count.
    labels: the rows or elements that `agreement` is a share of.
    """

    name: str
    sqnr: float | None
    cosine: float | None
    agreement: float | None
    kl: float | None = None
    min_sqnr: float | None = None
    max_kl: float | None = None
    min_agreement: float | None = None
    compared: int | None = None
    labels: int = 0

    @property
    def shortfall(self) -> str | None:
        if self.sqnr is not None and self.min_sqnr is not None and self.sqnr < self.min_sqnr:
            return f"output '{self.name}' reaches {self.sqnr:.1f} dB, short of {self.min_sqnr:g} dB"
        if self.kl is not None and self.max_kl is not None and self.kl > self.max_kl:
            return f"output '{self.name}' diverges by {self.kl:.3g} nats, over {self.max_kl:g}"
        if self.agreement is not None and self.agreement < (least := self.min_agreement or 0):
            return f"output '{self.name}' has {self.agreement:.2%} agreement, short of {least:.2%}"
        return None


@dataclass(frozen=True)
class LayerChoice:
    """What a lossy pass did with one layer.

    form: how the layer is written. "float" means that it was left alone, for `reason`.
    sqnr: the worst output's SQNR with only this layer changed, where that was measured.
    techniques: what was done to lower its error.
    """

    name: str
    operator: str
    form: str = "float"
    reason: str = ""
    sqnr: float | None = None
    techniques: tuple[str, ...] = ()


@dataclass(frozen=True)
class Accuracy:
    """The accuracy section of a report.

    source: "held-out" (real samples that nothing was fitted to, and that did not steer the search),
        "steering" (they did steer it), "calibration" (some were fitted to as well), "inputs" (those
        given to `verify`) or "synthetic".
    min_sqnr: the budget of the outputs that have none of their own.
    metric: the mean of the user's own measure, which may reach `max_metric`.
    """

    min_sqnr: float
    source: str
    samples: int
    outputs: list[OutputAccuracy]
    layers: list[LayerChoice] = field(default_factory=list)
    metric: float | None = None
    max_metric: float | None = None

    @property
    def worst(self) -> OutputAccuracy | None:
        floats = [output for output in self.outputs if output.sqnr is not None]
        return min(floats, key=lambda output: output.sqnr or 0.0, default=None)

    @property
    def shortfall(self) -> str | None:
        """How the budget is missed, if it is."""
        if self.metric is not None and not self.metric <= (self.max_metric or 0):
            return f"the metric is {self.metric:.3g}, over {self.max_metric:g}"
        missed = (output for output in self.outputs if output.shortfall)
        worst = min(missed, key=lambda output: output.sqnr or 0.0, default=None)
        return worst.shortfall if worst else None

    @property
    def gap(self) -> str | None:
        """Why the samples cannot tell whether the budget holds, if they cannot."""
        for output in self.outputs:
            if output.compared == 0:
                return (
                    f"accuracy cannot be measured: output '{output.name}' is empty or NaN in every "
                    "sample; give samples on which it has values"
                )
        return None

    @property
    def is_met(self) -> bool:
        return self.shortfall is None and self.gap is None

    @property
    def figures(self) -> str:
        """The worst figure of each kind that is bounded, as in "19.5 dB and 0.02 nats"."""
        rows = self.outputs
        sqnr = [row.sqnr for row in rows if row.sqnr is not None and row.min_sqnr is not None]
        kl = [row.kl for row in rows if row.kl is not None]
        agreement = [row.agreement or 0 for row in rows if row.min_agreement is not None]
        found = [f"{min(sqnr):.1f} dB"] if sqnr else []
        found += [f"{max(kl):.3g} nats"] if kl else []
        found += [f"{min(agreement):.1%} agreement"] if agreement else []
        found += [f"{self.metric:.3g} by the metric"] if self.metric is not None else []
        return " and ".join(found)


def decibels(noise: float) -> float:
    """The SQNR at which the error has the share `noise` of the signal's power."""
    if noise == 0:
        return SQNR_LIMIT
    return max(-SQNR_LIMIT, min(SQNR_LIMIT, -10 * math.log10(noise)))


def divergence(expected: Any, actual: Any) -> tuple[float, int]:
    """The sum of the KL divergences of the rows along the last axis, and how many there are.

    Rows are logits, unless all those of `expected` are probabilities already.
    """
    total, count = 0.0, 0
    for exact, lossy in _tensor_pairs(expected, actual):
        if lossy is None:
            return math.inf, 1
        if _is_float(exact) and exact.size and exact.ndim:
            sides = [each.reshape(-1, each.shape[-1]) for each in (exact, lossy)]
            usable = np.isfinite(sides[0].max(1))
            sides = sides if usable.all() else [each[usable] for each in sides]
            total += _divergence_of_rows(*sides) if usable.any() else 0
            count += int(usable.sum())
    return total, count


def _divergence_of_rows(exact: NDArray[Any], lossy: NDArray[Any]) -> float:
    are_shares = exact.min() >= 0 and np.allclose(exact.sum(1, np.float64), 1, atol=2e-3)
    total = 0.0
    with np.errstate(all="ignore"):
        for rows in _chunks(exact):
            p, q = (_below_peak(each[rows], bool(are_shares)) for each in (exact, lossy))
            weights = np.exp(p)
            mass, other = weights.sum(1, np.float64), np.exp(q).sum(1, np.float64)
            gaps = np.where(p == -np.inf, 0, weights * (p - q)).sum(1, np.float64)
            total += float(np.sum(gaps / mass + np.log(other / mass)))
    return math.inf if math.isnan(total) else max(total, 0.0)


def _below_peak(rows: NDArray[Any], are_shares: bool) -> NDArray[Any]:
    logits = rows.astype(np.float64 if rows.itemsize > 4 else np.float32, copy=False)
    logits = np.log(np.maximum(logits, _LEAST_SHARE)) if are_shares else logits
    return np.asarray(logits - logits.max(1, keepdims=True))


def _chunks(rows: NDArray[Any]) -> Iterator[slice]:
    """As many rows at a time as stay in the CPU's cache."""
    count = max(_AT_ONCE // rows[0].size, 1)
    return (slice(start, start + count) for start in range(0, len(rows), count))


class AccuracyMeter:
    """Pools the differences between two sets of outputs, sample by sample."""

    def __init__(self, names: Sequence[str]) -> None:
        self._sums = [_Sums(name) for name in names]

    def add(self, expected: Sequence[Any], actual: Sequence[Any]) -> None:
        for sums, exact, lossy in zip(self._sums, expected, actual, strict=True):
            sums.add(exact, lossy)

    def pool(self, other: "AccuracyMeter") -> None:
        """Take in the samples of `other`."""
        self._sums = [a + b for a, b in zip(self._sums, other._sums, strict=True)]

    def noise(self) -> NDArray[np.float64]:
        """For each output, the power of its error as a share of its own. 0 unless it is a float."""
        return np.array([sums.noise() for sums in self._sums])

    def outputs(self) -> list[OutputAccuracy]:
        return [sums.accuracy() for sums in self._sums]


@dataclass
class _Sums:
    name: str
    is_float: bool = False
    signal: float = 0.0
    echo: float = 0.0
    product: float = 0.0
    error: float = 0.0
    agreeing: int = 0
    labels: int = 0
    compared: int = 0

    def __add__(self, other: "_Sums") -> "_Sums":
        _, is_float, *totals = map(add, vars(self).values(), vars(other).values())
        return _Sums(self.name, bool(is_float), *totals)

    def add(self, expected: Any, actual: Any) -> None:
        for exact, lossy in _tensor_pairs(expected, actual):
            self.is_float |= _is_float(exact)
            if lossy is None:
                self.error = math.inf
                self.compared += max(exact.size, 1)
                self.labels += max(math.prod(exact.shape[: -1 if self.is_float else None]), 1)
            elif _is_float(exact):
                self._add_floats(exact, lossy)
            else:
                self.compared += exact.size
                self._count(exact == lossy)

    def noise(self) -> float:
        if not self.is_float or self.error == 0:
            return 0.0
        return self.error / self.signal if self.signal else math.inf

    def accuracy(self) -> OutputAccuracy:
        agreement = self.agreeing / self.labels if self.labels else None
        found = OutputAccuracy(
            self.name, None, None, agreement, compared=self.compared, labels=self.labels
        )
        if not self.is_float:
            return found
        norms = math.sqrt(self.signal * self.echo)
        cosine = self.product / norms if norms else float(self.error == 0)
        return replace(found, sqnr=decibels(self.noise()), cosine=cosine)

    def _add_floats(self, expected: NDArray[Any], actual: NDArray[Any]) -> None:
        if expected.size:
            exact, lossy = (each.reshape(-1, *each.shape[-1:]) for each in (expected, actual))
            for rows in _chunks(exact):
                self._add_rows(exact[rows], lossy[rows])

    def _add_rows(self, expected: NDArray[Any], actual: NDArray[Any]) -> None:
        has_classes = expected.ndim > 1 and expected.shape[-1] > 1
        agrees = expected.argmax(-1) == actual.argmax(-1) if has_classes else np.zeros(0, bool)
        exact, lossy = (each.astype(np.float64) for each in (expected, actual))
        signal, echo = _dot(exact, exact), _dot(lossy, lossy)
        self.compared += exact.size
        if not math.isfinite(signal + echo):
            void = np.isnan(exact) & np.isnan(lossy)
            finite = np.isfinite(exact) & np.isfinite(lossy)
            self.compared -= int(np.count_nonzero(void))
            if has_classes:
                agrees = (agrees & ~np.isnan(lossy).any(-1))[~void.any(-1)]
            if not np.array_equal(exact[~finite], lossy[~finite], equal_nan=True):
                self.error = math.inf
            exact, lossy = exact[finite], lossy[finite]
            signal, echo = _dot(exact, exact), _dot(lossy, lossy)
        self._count(agrees)
        self.signal += signal
        self.echo += echo
        self.product += _dot(exact, lossy)
        lossy -= exact
        self.error += _dot(lossy, lossy)

    def _count(self, equal: NDArray[np.bool_]) -> None:
        self.agreeing += int(np.sum(equal))
        self.labels += int(np.size(equal))


def _dot(a: NDArray[np.float64], b: NDArray[np.float64]) -> float:
    """BLAS would wake its threads, which then spin on while ONNX Runtime wants the cores."""
    return float(np.einsum("i,i", a.ravel(), b.ravel()))


def _tensor_pairs(expected: Any, actual: Any) -> Iterator[tuple[NDArray[Any], NDArray[Any] | None]]:
    """Each tensor of an output, with its counterpart if that has its shape. A map is one row."""
    if isinstance(expected, list):
        is_alike = isinstance(actual, list) and len(actual) == len(expected)
        for at, item in enumerate(expected):
            yield from _tensor_pairs(item, actual[at] if is_alike else None)
        if not (expected or is_alike):
            yield np.empty(0, np.float32), None
    elif isinstance(expected, dict):
        is_alike = isinstance(actual, dict) and actual.keys() == expected.keys()
        row = np.array([actual[key] for key in expected]) if is_alike else None
        yield np.array(list(expected.values())), row
    elif expected is not None or actual is not None:
        exact = np.empty(0, np.float32) if expected is None else np.asarray(expected)
        is_alike = not any(isinstance(each, list | dict | None) for each in (expected, actual))
        yield exact, np.asarray(actual) if is_alike and np.shape(actual) == exact.shape else None


def _is_float(tensor: NDArray[Any]) -> bool:
    return "float" in tensor.dtype.name
