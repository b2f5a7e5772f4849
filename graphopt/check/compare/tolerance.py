"""Whether two outputs agree. Each element is judged by itself and by the elements like it.

A float may differ by a few ulps of its scale, and by twice what rounding moves it on the old side.
Anything else is exact, except where that rounding changes this very element.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from graphopt.base.types import Array
from graphopt.ort.arrays import is_float, is_narrow, size_of

ULPS = 4
NOISE_FACTOR = 2
# The largest of many elements is a few times their mean.
_PEAK_OVER_MEAN, _SCATTER_OF_A_MEAN = 4, 2
_UNLIKE_BINADES, _BINADES, _PIECE = 5, 256, 1 << 16
_LEAST_PEERS = 4
_NEGLIGIBLE = 1e-3
_VISIBLE, _VISIBLE_IN_HALF, _VISIBLE_SHARE, _SMALLEST_VISIBLE_SCALE = 0.01, 0.06, 0.01, 0.01


@dataclass(frozen=True)
class Mismatch:
    """The place at which two outputs differ most."""

    output: int
    expected: str
    actual: str
    index: tuple[int, ...] | None = None
    tolerance: float | None = None

    def __str__(self) -> str:
        place = "" if self.index is None else f" at {list(self.index)}"
        allowed = "" if self.tolerance is None else f" (tolerance {self.tolerance:.3g})"
        return f"{self.actual} instead of {self.expected}{place}{allowed}"


class Judge:
    """Compares `actual` with `expected`, under a tolerance that `widen` may raise.

    growth: how many times rounding adds up on the old side. At 0, every bit must agree.
    may_overflow: whether to skip the elements at which the old side has left the range of floats.
    `blank` has the bytes of each output with nothing to compare: no element, or only NaN.
    """

    def __init__(
        self, expected: Sequence[Any], actual: Sequence[Any], growth: float, may_overflow: bool
    ) -> None:
        self._gaps: dict[tuple[int, int], _Gap | _OtherForm] = {}
        for at, (old, new) in enumerate(zip(expected, actual, strict=True)):
            if not _have_one_form(old, new):
                self._gaps[at, 0] = _OtherForm(old, new)
                continue
            for part, (a, b) in enumerate(zip(_arrays(old), _arrays(new), strict=True)):
                if a.size and not np.array_equal(a, b):
                    self._gaps[at, part] = _Gap(a, b, growth, may_overflow)
        self.error = max((gap.error for gap in self._gaps.values()), default=0.0)
        self.overflowed = any(gap.overflowed for gap in self._gaps.values())
        self.blank = {at: size_of(old) for at, old in enumerate(expected) if _is_blank(old)}
        self._is_widened = False

    def widen(self, perturbed: Sequence[Any]) -> None:
        """Take note of another run of the old side, in which it rounded differently."""
        for (at, part), gap in self._gaps.items():
            if not gap.agrees:
                gap.widen(perturbed[at], part)
                self._is_widened = True

    @property
    def agrees(self) -> bool:
        return all(gap.agrees for gap in self._gaps.values())

    @property
    def is_negligible(self) -> bool:
        """Whether even the largest difference is far from visible."""
        return all(gap.agrees or gap.is_negligible for gap in self._gaps.values())

    @property
    def is_chaotic(self) -> bool:
        """Whether rounding moves the old side visibly, and explains all but a few elements.

        The largest of many such differences exceeds any tolerance, whatever the new side is.
        """
        return not self.agrees and all(gap.agrees or gap.is_chaotic for gap in self._gaps.values())

    @cached_property
    def is_visible(self) -> bool:
        """Whether a user would see the difference, whatever its cause."""
        return any(gap.is_visible for gap in self._gaps.values())

    @property
    def mismatch(self) -> Mismatch | None:
        wrong = (gap.describe(at) for (at, _), gap in self._gaps.items() if not gap.agrees)
        return next(wrong, None)

    @property
    def noise(self) -> float | None:
        """How far rounding moves the old side, if that was needed."""
        return max(gap.noise for gap in self._gaps.values()) if self._is_widened else None

    @property
    def is_inconclusive(self) -> bool:
        """Whether the sides differ visibly, and rounding alone moves the old side as far."""
        return self._is_widened and (self.agrees or self.is_chaotic) and self.is_visible


class _Gap:
    """The difference between two arrays of one type and shape."""

    def __init__(self, expected: Array, actual: Array, growth: float, may_overflow: bool) -> None:
        self._expected, self._actual = expected, actual
        self._apart = _distance(expected, actual)
        self._moved = self._base = self._scale = np.zeros((), self._apart.dtype)
        self._largest, self._peers, self.overflowed = 0.0, None, False
        self._counted: Array | bool = True
        if is_float(expected):
            sizes, limits = np.abs(expected, dtype=self._apart.dtype), np.finfo(expected.dtype)
            self._largest = float(sizes.max())
            if not self._largest < huge(expected.dtype):
                sizes = self._set_aside_extremes(sizes, may_overflow)
            self._peers = _Peers(sizes)
            self._scale = self._peers.level(sizes)
            # Half-precision kernels sum in single precision, so the length of a sum does not show.
            ulps = ULPS * (growth if limits.bits > 16 else min(growth, 1))
            floor = limits.tiny if limits.bits > 16 else limits.smallest_subnormal
            self._base = ulps * float(limits.eps) * self._scale + ulps * float(floor)
        self._tolerance = self._base
        self.agrees = bool((self._apart <= self._base).all())
        self.error = self._relative(self._apart)

    def _set_aside_extremes(self, sizes: Array, may_overflow: bool) -> Array:
        """`sizes` without NaN and infinity. Like a mask's values, those count in no figure."""
        finite, self._counted = np.isfinite(sizes), sizes < huge(self._expected.dtype)
        self._largest = float(sizes.max(where=self._counted, initial=0))
        if may_overflow and not (self._expected < np.inf).all():
            self.overflowed = bool(self._apart[~finite].any())
            self._apart = np.where(finite, self._apart, 0)
        return np.where(finite, sizes, 0)

    def widen(self, perturbed: Any, part: int) -> None:
        arrays = list(_arrays(perturbed))
        if part < len(arrays) and arrays[part].shape == self._expected.shape:
            self._moved = np.maximum(self._moved, _distance(self._expected, arrays[part]))
            noise = self._moved
            if self._peers is not None:
                ordinary = noise if noise.max() < np.inf else np.where(noise < np.inf, noise, 0)
                noise = np.maximum(noise, self._peers.level(ordinary) / 2)
            self._tolerance = self._base + NOISE_FACTOR * noise
            self.agrees = bool((self._apart <= self._tolerance).all())

    @property
    def is_visible(self) -> bool:
        return self._shows(self._apart)

    @property
    def is_chaotic(self) -> bool:
        unexplained = np.count_nonzero(self._apart > self._tolerance)
        is_few = bool(unexplained <= _VISIBLE_SHARE * self._apart.size)
        is_of_numbers = self._peers is not None and bool(np.isfinite(self._apart).all())
        return is_few and is_of_numbers and self.is_visible and self._shows(self._moved)

    @property
    def is_negligible(self) -> bool:
        return not self._exceeds(self._apart, _NEGLIGIBLE).any()

    def _shows(self, distances: Array) -> bool:
        share = _VISIBLE if self._expected.itemsize > 2 else _VISIBLE_IN_HALF
        count = np.count_nonzero(self._exceeds(distances, share))
        return bool(count > _VISIBLE_SHARE * self._apart.size)

    def _exceeds(self, distances: Array, share: float) -> Array:
        least = _SMALLEST_VISIBLE_SCALE * min(self._largest or 1, 1)
        return np.asarray(distances > share * np.maximum(self._scale, least))

    @property
    def noise(self) -> float:
        return self._relative(self._moved)

    def describe(self, output: int) -> Mismatch:
        beyond = np.flatnonzero(self._apart > self._tolerance)
        worst = beyond[np.argmax(self._apart.ravel()[beyond])]
        index = tuple(map(int, np.unravel_index(worst, self._apart.shape)))
        is_number = self._peers is not None and np.isfinite(self._apart[index])
        allowed = float(self._tolerance[index]) if is_number else None
        return Mismatch(
            output, str(self._expected[index]), str(self._actual[index]), index, allowed
        )

    def _relative(self, distances: Array) -> float:
        """The largest finite one of `distances`, over the largest element."""
        if not self._largest:
            return 0.0
        if self._counted is not True or (furthest := distances.max()) == np.inf:
            furthest = np.where((distances < np.inf) & self._counted, distances, 0).max()
        return float(furthest) / self._largest


class _Peers:
    """Elements are alike if they share a place on an axis, and no gap parts their magnitudes."""

    def __init__(self, sizes: Array) -> None:
        bits = np.asarray(sizes, np.float32).ravel().view(np.uint32)
        self._binades = np.right_shift(
            bits, 23, out=np.empty(len(bits), np.uint8), casting="unsafe"
        )
        counts = self._totals(None)
        self._present = present = np.flatnonzero(counts)
        self._counts = counts[present]
        gaps = present[1:] - present[:-1] > _UNLIKE_BINADES
        self._cluster = np.concatenate([[0], gaps.cumsum()])

    def level(self, values: Array) -> Array:
        """For each element, the peak of `values` among its peers: at least its own."""
        level = _by_place(values)
        np.minimum(level, self._by_magnitude(values.ravel()), out=level)
        level *= _PEAK_OVER_MEAN
        return np.maximum(level, values.ravel(), out=level).reshape(values.shape)

    def _totals(self, weights: Array | None) -> Array:
        """For each binade. NumPy widens all that it is given, so it gets a piece at a time."""
        totals = np.zeros(_BINADES)
        for start in range(0, len(self._binades), _PIECE):
            piece = slice(start, start + _PIECE)
            totals += np.bincount(
                self._binades[piece], None if weights is None else weights[piece], _BINADES
            )
        return totals

    def _by_magnitude(self, values: Array) -> Array:
        if not self._cluster[-1]:
            return np.asarray(values.mean(dtype=np.float64), values.dtype)
        sums = self._totals(values)
        means = np.bincount(self._cluster, sums[self._present]) / np.bincount(
            self._cluster, self._counts
        )
        sums[self._present] = means[self._cluster]
        return np.asarray(sums.astype(values.dtype)[self._binades])


def _by_place(values: Array) -> Array:
    """For each of the flat elements, the most that the means along its axes allow for."""
    levels, rest = [], values
    for length in (length for length in values.shape if length > 1):
        rows = rest.reshape(length, -1)
        peers = values.size // length
        scale = _SCATTER_OF_A_MEAN / peers if peers >= _LEAST_PEERS else None
        levels.append(rows.sum(1) * scale if scale else np.full(length, np.inf, values.dtype))
        rest = rows.sum(0)
    level = np.full(1, np.inf, values.dtype)
    for outer in reversed(levels):
        level = np.minimum.outer(outer, level).ravel()
    return level


class _OtherForm:
    """Outputs of other shapes. Rounding excuses that only if it changes the size by as much."""

    error, noise, overflowed = 0.0, 0.0, False
    is_visible, is_negligible, is_chaotic = True, False, False

    def __init__(self, expected: Any, actual: Any) -> None:
        self._sides = expected, actual
        self.agrees = False

    def widen(self, perturbed: Any, _: int) -> None:
        old, new, moved = (
            sum(array.size for array in _arrays(side)) for side in (*self._sides, perturbed)
        )
        self.agrees = 0 < abs(new - old) <= abs(moved - old)

    def describe(self, output: int) -> Mismatch:
        return Mismatch(output, *map(_form, self._sides))  # type: ignore[arg-type]


def huge(dtype: np.dtype[Any]) -> float:
    """From here on a float is a mask's value, and no result of arithmetic."""
    return 6e4 if dtype.itemsize == 2 else 1e30


def _distance(expected: Array, actual: Array) -> Array:
    """Element by element. Infinite where they differ and are not both finite floats."""
    if not is_float(expected):
        return np.where(expected != actual, np.float32(math.inf), np.float32(0))
    apart = np.asarray(np.subtract(expected, actual, dtype=np.result_type(expected, "f")))
    np.abs(apart, out=apart)
    if np.isnan(apart.max()):
        undefined = np.isnan(apart)
        same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
        return np.where(undefined, np.where(same, 0, math.inf), apart).astype(apart.dtype)
    return apart


def _is_blank(content: Any) -> bool:
    if isinstance(content, list):
        return all(map(_is_blank, content))
    if not isinstance(content, np.ndarray):
        return False
    # The first element nearly always settles it.
    return not content.size or (is_float(content) and all(map(math.isnan, content.flat)))


def _have_one_form(a: Any, b: Any) -> bool:
    is_plain = isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.shape == b.shape
    return (is_plain and a.dtype == b.dtype) or _form(a) == _form(b)


def _form(content: Any) -> str:
    """All about an output but its elements."""
    if isinstance(content, np.ndarray):
        # In a Reshape's target a computed 0 copies a size, which leaves empty shapes to chance.
        shape = list(content.shape) if content.size else f" of {content.ndim} axes, empty"
        return f"{content.dtype.name}{shape}"
    if isinstance(content, list):
        return f"[{', '.join(map(_form, content))}]"
    return f"a map with keys {sorted(content)}" if isinstance(content, dict) else "no value"


def _arrays(content: Any) -> Iterator[Array]:
    if isinstance(content, np.ndarray):
        yield content.astype(np.float32) if is_narrow(content) else content
    elif isinstance(content, list):
        for item in content:
            yield from _arrays(item)
    elif isinstance(content, dict):
        values = np.array([content[key] for key in sorted(content)])
        yield values.astype(np.float32) if is_float(values) else values
