"""Seeded inputs that tell two sides apart. A probe is a recipe, and is drawn where it runs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.random import Generator

from graphopt.base.types import Array
from graphopt.ort.arrays import Feeds, Shape, Stored, fetch, is_narrow

REAL = ("given", "captured")
ORDINARY = (*REAL, "varied", "signed", "positive", "negative")
EXTREME = ("tiny", "large", "wide", "offset", "huge")
BROADCAST = "broadcast"
"""An axis is 1, and others of its name are longer. The new side may fail here, but not differ."""
KINDS = ("signed", "positive", "negative", *EXTREME[:-1], "ties", "holes", "zeros")

# Larger arrays repeat, which is quicker than drawing them. A prime lines up with no axis.
_DISTINCT = 16381
_SETTING_ELEMENTS = 8
_WORDS = np.array(["", "a", "B", "ab", "cat", "the cat", "0", "-1.5", "é"], dtype=object)
_SEQUENCE_LENGTHS = (0, 1, 2, 5, 17, 130)
_SIDES = (0, 1, -1)
BOUNDARIES_IN_TURN = 4
"""How many boundary values an input of one element visits, each in three probes."""


class Range(NamedTuple):
    """The least and the greatest that a value can hold, and whether it has only whole numbers."""

    low: float = -math.inf
    high: float = math.inf
    is_whole: bool = False

    def confine(self, array: Array) -> Array:
        if self == Range() or array.dtype.kind not in "fiu":
            return array
        if array.dtype.kind == "f":
            rounded = array.round() if self.is_whole else array
            return np.asarray(rounded.clip(self.low, self.high), array.dtype)
        limits = np.iinfo(array.dtype)
        low, high = (int(min(max(end, limits.min), limits.max)) for end in (self.low, self.high))
        return np.asarray(array.clip(low, high))


@dataclass(frozen=True)
class Domain:
    """The values that an input may take.

    table: for indices, the length of the axis that they index.
    is_size: it decides sizes or trip counts, and so must stay small.
    shape_only: its elements are never read.
    boundaries: values at which something changes. An array lines up with the input's last axes.
    keys: integers or strings that a node looks up. disputed: those on which the sides disagree.
    rows: features that lead to one leaf of a tree, with NaN for those that may be anything.
    range: what the nodes ahead of it can give, where nothing else is to be tried.
    mask_value: for masks, what a hidden place holds.
    like: a real value of this input.
    container: the keys of a map, or the length of a sequence.
    """

    dtype: np.dtype[Any]
    table: int | None = None
    is_size: bool = False
    shape_only: bool = False
    boundaries: tuple[Array, ...] = ()
    keys: tuple[Any, ...] = ()
    disputed: tuple[Any, ...] = ()
    rows: Array | None = None
    range: Range = field(default_factory=Range)
    is_optional: bool = False
    mask_value: float | None = None
    like: Stored = None
    container: Sequence[Any] | int | None = None

    @property
    def marks(self) -> list[Any]:
        return list(dict.fromkeys(x for mark in self.boundaries for x in mark.ravel().tolist()))


@dataclass(frozen=True)
class Probe:
    """Inputs of these `shapes` are drawn by `kind`, unless they are `fixed`.

    carried: inputs that take an output, by its position, from the probe before.
    cautious: integers are kept to what masks, lengths and indices usually hold.
    is_miniature: it is smaller than any real run, so it can pass but not fail.
    turn: tells apart the probes of one kind, which take turns at what does not fit into one.
    """

    kind: str
    shapes: Mapping[str, Shape]
    fixed: Feeds = field(default_factory=dict)
    carried: Mapping[str, int] = field(default_factory=dict)
    cautious: bool = True
    is_miniature: bool = False
    seed: tuple[int, int] = (0, 0)
    turn: int = 0

    @property
    def is_empty(self) -> bool:
        return any(0 in shape for shape in self.shapes.values())

    @property
    def flat_axes(self) -> int:
        return sum(shape.count(1) for shape in self.shapes.values())

    @property
    def elements(self) -> int:
        return max(map(math.prod, self.shapes.values()), default=0)

    def feeds(self, domains: Mapping[str, Domain]) -> dict[str, Any]:
        shared = np.random.default_rng(self.seed)
        # In every other scaled probe, inputs of one shape are equal.
        is_repeated = self.kind == "scaled" and self.turn % 2
        drawn = {
            name: self._drawn(
                domains[name], shape, np.random.default_rng(self.seed) if is_repeated else shared
            )
            for name, shape in self.shapes.items()
            if name not in self.fixed and name in domains
        }
        fixed = {name: fetch(stored) for name, stored in self.fixed.items()}
        if self.is_miniature:
            fixed = {name: _middle(array, self.shapes[name]) for name, array in fixed.items()}
        return drawn | fixed

    def _drawn(self, domain: Domain, shape: Shape, rng: Generator) -> Any:
        kind = self.kind if self.kind not in (*REAL, "varied", BROADCAST) else "signed"
        if kind == "absent" and domain.is_optional and (self.turn % 2 or rng.random() < 0.5):
            return None
        if isinstance(length := domain.container, int):
            if kind == "lengths":
                length = _SEQUENCE_LENGTHS[self.turn % len(_SEQUENCE_LENGTHS)]
            return [draw(domain, shape, kind, rng) for _ in range(length)]
        if isinstance(keys := domain.container, Sequence):
            return dict(zip(keys, draw(domain, (len(keys),), kind, rng).tolist(), strict=True))
        return domain.range.confine(self._tensor(domain, shape, kind, rng))

    def _tensor(self, domain: Domain, shape: Shape, kind: str, rng: Generator) -> Array:
        if domain.shape_only and domain.dtype != object:
            return np.zeros(shape, domain.dtype)
        like = fetch(domain.like)
        if like is not None and (not like.size or like.ndim != len(shape)):
            like = None
        if self.cautious and domain.dtype.kind in "iub":
            return _usual_integers(domain, shape, kind, like, rng)
        if self.kind == "varied" and like is not None and domain.dtype.kind == "f":
            return _varied(domain, shape, like, rng)
        return draw(domain, shape, kind, rng, self.turn)


Fallbacks: TypeAlias = Sequence[Probe]
"""Probes of which one is enough: the first on which the old side runs."""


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
    if values.size > 1:
        choice = np.resize(rng.permutation(min(values.size, _DISTINCT)), values.shape) + turn
        side = rng.choice([-1, 0, 0, 0, 1], values.shape)
        choice %= len(domain.boundaries) + 1
    else:
        side = np.array(_SIDES[turn % len(_SIDES)])
        choice = np.array(turn // len(_SIDES) % min(len(domain.boundaries), BOUNDARIES_IN_TURN))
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


def _usual_integers(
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


def _varied(domain: Domain, shape: Shape, like: Array, rng: Generator) -> Array:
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


def _middle(array: Array, shape: Shape) -> Array:
    pairs = zip(array.shape, shape, strict=True)
    return np.array(array[tuple(slice((n - k) // 2, (n + k) // 2) for n, k in pairs)])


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
