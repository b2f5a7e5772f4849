"""Drawing the values of one input, for each kind of probe."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.random import Generator

from graphopt.base.types import Array
from graphopt.check.inputs.domains import Domain
from graphopt.ort.arrays import Shape, is_narrow

# Larger arrays repeat, which is quicker than drawing them. A prime lines up with no axis.
_DISTINCT = 16381
_SETTING_ELEMENTS = 8
MOST_TIES = 12
"""How many probes take turns at the boundary values of a small input."""
_WORDS = np.array(["", "a", "B", "ab", "cat", "the cat", "0", "-1.5", "é"], dtype=object)


def draw(domain: Domain, shape: Shape, kind: str, rng: Generator, turn: int = 0) -> Array:
    if is_narrow(domain.dtype):
        wide = np.dtype(np.int8 if "int" in domain.dtype.name else np.float16)
        with np.errstate(all="ignore"):
            drawn = draw(replace(domain, dtype=wide), shape, kind, rng)
            return drawn.astype(float).astype(domain.dtype)
    if domain.dtype.kind == "b":
        return _mask(shape, kind, rng)
    if domain.mask_value is not None and kind in ("holes", "zeros", "ties"):
        return np.where(_mask(shape, kind, rng), 0, domain.mask_value).astype(domain.dtype)
    count = min(math.prod(shape), _DISTINCT)
    if domain.dtype.kind not in "fiu":
        return _with_keys(domain, kind, np.resize(rng.choice(_WORDS, count), shape), rng)
    sampler = _floats if domain.dtype.kind == "f" else _integers
    values = np.resize(sampler(domain, count, kind, rng).astype(domain.dtype), shape)
    if kind == "holes" and not domain.is_size:
        return np.asarray(values * _mask(shape, kind, rng))
    if kind == "ties" and count:
        values = _in_leaves(domain, _on_boundaries(domain, values, rng, turn), rng)
    return _with_keys(domain, kind, values, rng) if kind in ("ties", "wide", "scaled") else values


def _with_keys(domain: Domain, kind: str, values: Array, rng: Generator) -> Array:
    if not (known := (kind == "ties" and domain.disputed) or domain.keys):
        return values
    keys = rng.choice(np.array(known, values.dtype), values.shape)
    return np.where(rng.random(values.shape) < 0.75, keys, values)


def _in_leaves(domain: Domain, values: Array, rng: Generator) -> Array:
    if domain.rows is None or not values.ndim or values.shape[-1] < domain.rows.shape[1]:
        return values
    rows, tested = rng.choice(domain.rows, values.shape[:-1]), values[..., : domain.rows.shape[1]]
    tested[...] = np.where(np.isnan(rows), tested, rows)
    return values


def _on_boundaries(domain: Domain, values: Array, rng: Generator, turn: int) -> Array:
    """Most elements go on a boundary value, or to the next number on either side of it."""
    if not domain.boundaries:
        return values
    choice = np.resize(rng.permutation(min(values.size, _DISTINCT)), values.shape) + turn
    choice %= min(len(domain.boundaries) + 1, values.size * MOST_TIES)
    side = rng.choice([-1, 0, 0, 0, 1], values.shape) if values.size > 1 else 0
    for number, mark in enumerate(domain.boundaries):
        fits = mark.ndim <= values.ndim and all(
            have in (1, want)
            for have, want in zip(mark.shape[::-1], values.shape[::-1])  # noqa: B905
        )
        on = mark if fits else rng.choice(mark.ravel(), values.shape)
        if values.dtype.kind == "f":
            on = on.astype(values.dtype)
            near = on + side * np.maximum(np.spacing(np.abs(on)), np.finfo(on.dtype).eps / 4)
        else:
            limits = np.iinfo(values.dtype)
            top = min(domain.table - 1, limits.max) if domain.table else limits.max
            near = np.clip(np.rint(on) + side, 0 if domain.table else limits.min, top)
        values = np.where(choice == number, near.astype(values.dtype), values)
    return values


def usual_integers(
    domain: Domain, shape: Shape, kind: str, like: Array | None, rng: Generator
) -> Array:
    is_mask = like is not None and like.ndim > 1 and like.max() == 1 and like.min() >= 0
    if (domain.table or 0) > 1:
        return draw(domain, shape, "signed", rng)
    if domain.keys:
        return np.asarray(rng.choice(np.array(domain.keys, domain.dtype), shape))
    if domain.dtype.itemsize == 1 and domain.dtype.kind != "b" and not (is_mask or domain.is_size):
        return draw(domain, shape, "large", rng)
    if like is not None and not is_mask:
        return _resized(like, shape)
    if like is None and domain.table:
        return np.zeros(shape, domain.dtype)
    if len(shape) < 2:
        return draw(replace(domain, is_size=True), shape, "signed", rng)
    return (np.ones(shape) if kind == "positive" else _padded(shape, rng)).astype(domain.dtype)


def varied(domain: Domain, shape: Shape, like: Array, rng: Generator) -> Array:
    """Like a real value, at another size and with some noise."""
    if domain.is_size:
        return _resized(like, shape)
    noise = draw(domain, shape, "positive" if like.size <= _SETTING_ELEMENTS else "signed", rng)
    ordinary = like[np.abs(like) < 1e4].astype(np.float64)
    spread = float(ordinary.std()) if ordinary.size else 0.0
    return np.asarray(_resized(like, shape) + noise * (0.25 * (spread or 1)), domain.dtype)


def _resized(array: Array, shape: Shape) -> Array:
    for axis, size in enumerate(shape):
        array = array.take(np.arange(size) % array.shape[axis], axis)
    return array


def _padded(shape: Shape, rng: Generator) -> Array:
    """A mask whose rows are padded in turn on the left, on the right, and not at all."""
    length, rows = shape[-1], np.arange(math.prod(shape[:-1]))[:, None]
    hidden, places = rng.integers(1, max(length, 2), rows.shape) * (length > 1), np.arange(length)
    start, end = hidden * (rows % 3 == 0), length - hidden * (rows % 3 == 1)
    return np.asarray((start <= places) & (places < end)).reshape(shape)


def _mask(shape: Shape, kind: str, rng: Generator) -> Array:
    if kind in ("positive", "zeros"):
        return np.full(shape, kind == "positive")
    mask = np.resize(rng.random(min(math.prod(shape), _DISTINCT)) < 0.6, shape)
    if kind == "holes" and mask.ndim and mask.size > shape[-1]:
        rows = mask.reshape(-1, shape[-1])
        rows[rng.integers(len(rows))] = False
    return mask


@cache
def _stock() -> Array:
    """Probes take their floats from a random place in these, which is quicker than drawing them."""
    return np.random.default_rng(0).standard_normal(8 * _DISTINCT)


def _floats(domain: Domain, count: int, kind: str, rng: Generator) -> Array:
    is_half = domain.dtype.itemsize == 2
    tiny, large, offset = (1e-2, 16, 8) if is_half else (1e-7, 1e6, 1e3)
    normal = _stock()[(start := rng.integers(len(_stock()) - count)) : start + count]
    match kind:
        case "positive" | "negative":
            return (np.abs(normal) + 0.05) * (1 if kind == "positive" else -1)
        case "tiny" | "large":
            return normal * (tiny if kind == "tiny" else large)
        case "huge" if is_half:
            return np.clip(normal * 10 ** rng.uniform(2, 4.3, count), -6e4, 6e4)
        case "wide":
            return normal * np.minimum(10 ** rng.uniform(-3, 1.3, count), large)
        case "scaled":
            shift = rng.normal() if rng.random() < 0.5 else 0.0
            return normal * min(10 ** rng.uniform(-1.5, 2), large) + shift
        case "offset":
            return normal + offset
        case "ties":
            return rng.choice([-2.5, -1, -0.5, 0, 0.5, 1, 1.5, 3], count)
        case "nonfinite":
            return np.where(normal > 0, normal, rng.choice([np.nan, np.inf, -np.inf], count))
        case "zeros":
            return np.zeros(count)
    return normal


def _integers(domain: Domain, count: int, kind: str, rng: Generator) -> Array:
    limits = np.iinfo(domain.dtype)
    if domain.table:
        top = min(domain.table, limits.max)
        edges = [top - 1, 0, *rng.permutation(min(top, count))]
        indices = rng.integers(0, top, count) if count < top else np.resize(edges, count)
        indices[: min(count // 4, 2)] = edges[: min(count // 4, 2)]
        rng.shuffle(indices)
        return indices - top if kind == "negative" and limits.min else indices * (kind != "zeros")
    if domain.is_size:
        return rng.integers(kind not in ("zeros", "holes"), 40 if kind == "wide" else 6, count)
    if kind == "large":
        # Every length in bits. The least value stays out, since dividing it by -1 traps.
        full = rng.integers(limits.min + bool(limits.min), limits.max, count, domain.dtype, True)
        shifts = rng.integers(limits.bits, size=count) * rng.integers(2, size=count)
        return full >> shifts.astype(domain.dtype) if limits.bits > 8 else full
    low, high = {
        "positive": (1, 9),
        "negative": (-9, 0) if limits.min else (1, 9),
        "wide": (-300, 300),
        "ties": (0, 2),
        "zeros": (0, 1),
    }.get(kind, (-9, 10))
    return rng.integers(max(low, limits.min), min(high, limits.max), count)
