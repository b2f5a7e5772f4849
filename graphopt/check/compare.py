"""Deciding whether two sets of outputs agree.

Floats may differ by a few ulps of the output's scale, plus a multiple of how far the reference
itself moves when its inputs and weights are jittered by a few ulps. All else is exact, except as
far as that jitter changes it too, which happens downstream of a float near-tie.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from graphopt.base.types import Array
from graphopt.ort.arrays import is_float, is_narrow

ULPS = 4
NOISE_FACTOR = 4
KERNEL_FACTOR = 64
JITTER_ULPS = 2
JITTER_TRIALS = 12
SPREAD_TRIALS = 4
SPREAD_ULPS = 32

_SHORT_SUM = 256
_GLANCED_ELEMENTS = 1 << 13
_JITTER_PERIOD = 4093
_PATTERNED_ELEMENTS = 1 << 16
_HASH_FACTOR = 0x9E3779B97F4A7C15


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
    """Compares `actual` with `expected`, under a tolerance that jittered runs may widen.

    `terms` is the length of the reference's longest sum. The rounding of a long one grows
    with its root and hardly shows under jitter, which moves each term by less than the sum's ulp.
    """

    def __init__(self, expected: Sequence[Any], actual: Sequence[Any], terms: int = 0) -> None:
        ulps = ULPS * math.sqrt(max(terms / _SHORT_SUM, 1))
        self._expected, self._actual = expected, actual
        self._gaps = [_Gap(*pair, ulps) for pair in zip(expected, actual, strict=True)]
        self._noise = [_NO_DISTANCE] * len(expected)

    @property
    def allowance(self) -> "Allowance":
        """What jitter has shown so far. It holds for any comparison with the same `expected`."""
        return self._noise

    def allow(self, allowance: "Allowance") -> None:
        self._noise = list(map(_Distance.join, self._noise, allowance))

    def widen(self, jittered: Sequence[Any]) -> None:
        for at, (expected, moved) in enumerate(zip(self._expected, jittered, strict=True)):
            if not self._gaps[at].within(self._noise[at]):
                self._noise[at] = self._noise[at].join(_Gap(expected, moved).distance)

    def allow_spread(self, again: Sequence[Any]) -> None:
        """Widen by how far a second run on the same inputs is from `actual`.

        A GPU's kernels may sum in any order. More than rounding's worth is no such effect.
        """
        for at, (actual, repeated) in enumerate(zip(self._actual, again, strict=True)):
            spread = _Gap(actual, repeated)
            if spread.is_rounding:
                self._noise[at] = self._noise[at].join(_Distance(spread.distance.amount))

    @property
    def agrees(self) -> bool:
        return all(map(_Gap.within, self._gaps, self._noise))

    @property
    def is_near(self) -> bool:
        """Whether all that differs is floats, and by no more than a kernel's rounding can."""
        return all(map(_Gap.is_near, self._gaps, self._noise))

    @property
    def mismatch(self) -> Mismatch | None:
        for at, (gap, noise) in enumerate(zip(self._gaps, self._noise, strict=True)):
            if not gap.within(noise):
                return gap.describe(at, noise)
        return None

    @property
    def error(self) -> float:
        """The largest float difference, relative to its output's scale."""
        return max((gap.relative(gap.distance) for gap in self._gaps), default=0.0)

    @property
    def noise(self) -> float:
        """How far jitter moved the reference, on the same scale. Zero if none was needed."""
        return max(map(_Gap.relative, self._gaps, self._noise), default=0.0)


@dataclass(frozen=True)
class _Distance:
    amount: float = 0.0
    """The largest difference between ordinary floats."""
    unequal: int = 0
    """How many places differ that should be exact."""
    reshaped: bool = False

    def join(self, other: "_Distance") -> "_Distance":
        return _Distance(
            max(self.amount, other.amount),
            max(self.unequal, other.unequal),
            self.reshaped or other.reshaped,
        )


Allowance = Sequence[_Distance]
_NO_DISTANCE = _Distance()


class _Gap:
    """The difference between one output of each side."""

    def __init__(self, expected: Any, actual: Any, ulps: float = ULPS) -> None:
        self._ulps = ulps
        self._sides = expected, actual
        self._pairs: list[tuple[Array, Array]] = []
        self.distance = _NO_DISTANCE
        self._scale = self._allowed = 0.0
        self._kernel_factor = 1
        if _are_identical(expected, actual):
            return
        if _form(expected) != _form(actual):
            self.distance = _Distance(reshaped=True)
        else:
            self._pairs = list(zip(_arrays(expected), _arrays(actual), strict=True))
            for pair in self._pairs:
                self._measure(*pair)

    def _measure(self, expected: Array, actual: Array) -> None:
        if not is_float(expected):
            self.distance = self.distance.join(_Distance(unequal=int((expected != actual).sum())))
            return
        limits = np.finfo(expected.dtype)
        scale, amount, unequal = _magnitude(expected), _magnitude(expected - actual), 0
        if not (scale < _huge(expected) and math.isfinite(amount)):
            differences, wrong = _differences(expected, actual)
            scale = _magnitude(np.where(np.abs(expected) < _huge(expected), expected, 0))
            amount, unequal = _magnitude(differences), int(wrong.sum())
        floor = float(limits.smallest_subnormal if expected.itemsize == 2 else limits.tiny)
        self._scale = max(self._scale, scale)
        # Half-precision kernels sum in single precision, so their order of summing does not show.
        self._kernel_factor = KERNEL_FACTOR if limits.bits > 16 else 1
        ulps = self._ulps if limits.bits > 16 else ULPS
        self._allowed = max(self._allowed, ulps * (float(limits.eps) * scale + floor))
        self.distance = self.distance.join(_Distance(amount, unequal))

    def within(self, noise: _Distance) -> bool:
        if self.distance.reshaped:
            return noise.reshaped
        return (
            self.distance.amount <= self._tolerance(noise)
            and self.distance.unequal <= NOISE_FACTOR * noise.unequal
        )

    @property
    def is_rounding(self) -> bool:
        return self.distance.amount <= self._allowed * SPREAD_ULPS / ULPS

    def is_near(self, noise: _Distance) -> bool:
        ordinary = not self.distance.reshaped and not self.distance.unequal
        near = ordinary and self.distance.amount <= self._kernel_factor * self._tolerance(noise)
        return near or self.within(noise)

    def relative(self, distance: _Distance) -> float:
        return distance.amount / self._scale if self._scale else 0.0

    def describe(self, output: int, noise: _Distance) -> Mismatch:
        if self.distance.reshaped:
            return Mismatch(output, _form(self._sides[0]), _form(self._sides[1]))
        exactly = self.distance.amount <= self._tolerance(noise)
        worst = []
        for expected, actual in self._pairs:
            if expected.size:
                badness = _differences(expected, actual)[exactly]
                index = tuple(map(int, np.unravel_index(np.argmax(badness), expected.shape)))
                worst.append((badness[index], str(expected[index]), str(actual[index]), index))
        _, *found = max(worst)
        return Mismatch(output, *found, None if exactly else self._tolerance(noise))  # type: ignore[call-arg,arg-type]

    def _tolerance(self, noise: _Distance) -> float:
        return self._allowed + NOISE_FACTOR * noise.amount


def _are_identical(a: Any, b: Any) -> bool:
    """Most rewrites change no bit, and this is the quick way to see it."""
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
        return False
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.dtype == object or a.size > _GLANCED_ELEMENTS:
        glance = slice(_GLANCED_ELEMENTS)
        return np.array_equal(a.ravel()[glance], b.ravel()[glance]) and np.array_equal(a, b)
    return a.tobytes() == b.tobytes()


def _differences(expected: Array, actual: Array) -> tuple[Array, Array]:
    """Element by element: how far ordinary floats are apart, and where anything else differs.

    Huge values, such as those of a mask, are compared one by one so that they hide nothing.
    """
    if not is_float(expected):
        return np.zeros(expected.shape), np.asarray(expected != actual)
    ordinary = (np.abs(expected) < _huge(expected)) & np.isfinite(actual)
    close = np.isclose(actual, expected, ULPS * np.finfo(expected.dtype).eps, 0, equal_nan=True)
    apart = np.where(ordinary, np.abs(expected.astype(np.float64) - actual), 0)
    return apart, np.asarray(~ordinary & ~close)


def _huge(array: Array) -> float:
    return 6e4 if array.itemsize == 2 else 1e30


def _magnitude(array: Array) -> float:
    return float(np.maximum(array.max(), -array.min())) if array.size else 0.0


@cache
def _type_name(dtype: np.dtype[Any]) -> str:
    return str(dtype)


def _form(content: Any) -> str:
    """All about an output but its elements."""
    if isinstance(content, np.ndarray):
        return f"{_type_name(content.dtype)}{list(content.shape)}"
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


def overflows(outputs: Sequence[Any], kind: str) -> bool:
    """Whether a probe of `kind` drove the reference beyond the range of its floats."""
    if kind not in ("large", "offset", "wide", "tiny"):
        return False
    arrays = [array for output in outputs for array in _arrays(output) if is_float(array)]
    return not all(math.isfinite(_magnitude(np.where(a == -np.inf, 0, a))) for a in arrays)


def jitter(content: Any, rng: np.random.Generator, salt: int | None) -> Any:
    """Move each float by a few ulps. Zeros and huge values stay.

    With a `salt`, the move depends on the magnitude alone, so that exact ties stay ties.
    """
    if not is_float(content) or not content.size:
        return content
    if (
        content.size > _PATTERNED_ELEMENTS
        and (moved := _scaled_by_pattern(content, rng)) is not None
    ):
        return moved
    bits = np.ascontiguousarray(content).view(f"i{content.itemsize}")
    choices = 2 * JITTER_ULPS + 1
    magnitude = np.abs(content).reshape(bits.shape)
    if salt is None:
        drawn = rng.integers(choices, size=min(content.size, _JITTER_PERIOD), dtype=np.int8)
        steps = np.resize(drawn, bits.shape)
    else:
        keys = magnitude.view(f"u{content.itemsize}").astype(np.uint32) + np.uint32(salt)
        keys *= np.uint32(_HASH_FACTOR >> 32)
        keys ^= keys >> 15
        keys *= np.uint32(_HASH_FACTOR & 0xFFFFFFFF)
        steps = ((keys >> 24).astype(np.uint8) % choices).astype(np.int8)
    movable = (magnitude > np.finfo(content.dtype).tiny) & (magnitude < _huge(content))
    return (bits + (steps - JITTER_ULPS) * movable).view(content.dtype).reshape(content.shape)


def _scaled_by_pattern(array: Array, rng: np.random.Generator) -> Array | None:
    """The same amount of jitter in one pass, for large arrays. None if it overflows."""
    steps = rng.integers(-JITTER_ULPS, JITTER_ULPS + 1, _JITTER_PERIOD)
    factors = (1 + steps * 0.75 * np.finfo(array.dtype).eps).astype(array.dtype)
    flat, moved = array.reshape(-1), np.empty(array.size, array.dtype)
    whole = array.size - array.size % _JITTER_PERIOD
    np.multiply(
        flat[:whole].reshape(-1, _JITTER_PERIOD), factors, moved[:whole].reshape(-1, _JITTER_PERIOD)
    )
    moved[whole:] = flat[whole:]
    return moved.reshape(array.shape) if _magnitude(moved) < _huge(array) else None
