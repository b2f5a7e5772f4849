"""Seeded inputs that are chosen to tell two programs apart."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from graphopt.base.types import Array
from graphopt.ort.arrays import Shape, is_narrow

KINDS = (
    "signed",
    "positive",
    "negative",
    "tiny",
    "large",
    "wide",
    "offset",
    "ties",
    "holes",
    "zeros",
)
WELL_CONDITIONED = ("signed", "positive", "negative", "captured", "given", "varied")

# Larger arrays repeat, which is quicker than drawing them. A prime lines up with no axis.
_DISTINCT = 16381
_WORDS = np.array(["", "a", "B", "ab", "cat", "the cat", "0", "-1.5", "é"], dtype=object)


@dataclass(frozen=True)
class Domain:
    """The values that an input may take."""

    dtype: np.dtype[Any]
    table: int | None = None
    """For indices: the length of the axis that they index."""
    is_size: bool = False
    """Whether it decides sizes or trip counts, and so must stay small."""
    landmarks: tuple[float, ...] = ()
    """Constants that it is compared with or clipped at."""
    mask_values: tuple[float, float] | None = None
    """For masks: what an open and a hidden place hold."""


def draw(domain: Domain, shape: Shape, kind: str, rng: Generator) -> Array:
    if is_narrow(domain.dtype):
        wide = np.dtype(np.int8 if "int" in domain.dtype.name else np.float16)
        with np.errstate(all="ignore"):
            drawn = draw(replace(domain, dtype=wide), shape, kind, rng)
            return drawn.astype(float).astype(domain.dtype)
    if domain.dtype.kind == "b":
        return _mask(shape, kind, rng)
    if domain.mask_values is not None and kind in ("holes", "zeros", "ties"):
        return np.where(_mask(shape, kind, rng), *domain.mask_values).astype(domain.dtype)
    count = min(math.prod(shape), _DISTINCT)
    sampler = _SAMPLERS.get(domain.dtype.kind, _words)
    values = sampler(domain, count, kind, rng).astype(domain.dtype)
    values = values.reshape(shape) if count < _DISTINCT else np.resize(values, shape)
    if kind == "holes" and domain.dtype.kind in "fiu" and not domain.is_size:
        values = np.asarray(values * _mask(shape, kind, rng))
    return values


def padded(shape: Shape, rng: Generator) -> Array:
    """A mask whose rows are padded in turn on the left, on the right, and not at all."""
    mask = np.ones(shape, bool)
    for number, row in enumerate(mask.reshape(-1, shape[-1]) if mask.size and shape else ()):
        hidden = int(rng.integers(1, len(row))) if len(row) > 1 else 0
        row[: hidden * (number % 3 == 0)] = False
        row[len(row) - hidden * (number % 3 == 1) :] = False
    return mask


def _mask(shape: Shape, kind: str, rng: Generator) -> Array:
    if kind in ("positive", "zeros"):
        return np.full(shape, kind == "positive")
    mask = np.resize(rng.random(min(math.prod(shape), _DISTINCT)) < 0.6, shape)
    if kind == "holes" and mask.ndim and mask.size > shape[-1]:
        rows = mask.reshape(-1, shape[-1])
        rows[rng.integers(len(rows))] = False
    return mask


class _Stock(NamedTuple):
    """Probes take their floats from a random place in these, which is quicker than drawing them."""

    normal: Array
    magnitudes: Array


@cache
def _stock() -> _Stock:
    rng, count = np.random.default_rng(0), 8 * _DISTINCT
    return _Stock(rng.standard_normal(count), 10 ** rng.uniform(-3, 1.3, count))


def _stretch(values: Array, count: int, rng: Generator) -> Array:
    start = rng.integers(len(values) - count)
    return values[start : start + count]


def _floats(domain: Domain, count: int, kind: str, rng: Generator) -> Array:
    # In float16, squares and sums of larger or smaller values than these leave its range.
    tiny, large, offset = (1e-2, 16, 8) if domain.dtype.itemsize == 2 else (1e-7, 1e6, 1e3)
    normal = _stretch(_stock().normal, count, rng)
    match kind:
        case "positive":
            return np.abs(normal) + 0.05
        case "negative":
            return -np.abs(normal) - 0.05
        case "tiny":
            return normal * tiny
        case "large":
            return normal * large
        case "wide":
            return normal * np.minimum(_stretch(_stock().magnitudes, count, rng), large)
        case "offset":
            return normal + offset
        case "ties":
            return rng.choice([-2.5, -1, -0.5, 0, 0.5, 1, 1.5, 3, *domain.landmarks * 2], count)
        case "zeros":
            return np.zeros(count)
    return normal


def _integers(domain: Domain, count: int, kind: str, rng: Generator) -> Array:
    limits = np.iinfo(domain.dtype)
    if domain.table:
        top = min(domain.table, limits.max)
        indices = rng.integers(0, top, count)
        indices[: count // 4] = top - 1
        rng.shuffle(indices)
        if kind == "negative" and limits.min:
            return indices - top
        return indices * (kind != "zeros")
    if domain.is_size:
        return rng.integers(kind not in ("zeros", "holes"), 6, count)
    near = [int(mark) + step for mark in domain.landmarks for step in (-1, 0, 0, 1)]
    if kind == "ties":
        return rng.choice([v for v in (0, 1, *near) if limits.min <= v <= limits.max], count)
    # Beyond what the next smaller float holds exactly, with room for a product of two.
    reach = 1 << min(limits.bits // 2 - 1, 26) if limits.bits > 16 else int(limits.max)
    low, high = {
        "positive": (1, 9),
        "negative": (-9, 0) if limits.min else (1, 9),
        "large": (-reach, reach),
        "wide": (-300, 300),
        "zeros": (0, 1),
    }.get(kind, (-9, 10))
    return rng.integers(max(low, limits.min), min(high, limits.max), count)


def _words(domain: Domain, count: int, kind: str, rng: Generator) -> Array:
    return rng.choice(_WORDS, count)


_SAMPLERS: dict[str, Callable[[Domain, int, str, Generator], Array]] = {
    "f": _floats,
    "i": _integers,
    "u": _integers,
}
