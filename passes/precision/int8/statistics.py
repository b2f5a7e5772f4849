"""What calibration samples show about the values around layers, in constant memory.

Each statistic is kept in two parts. Techniques are fitted to the larger, and used only if they
lower the error on the smaller.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, Generic, TypeVar

import numpy as np

from graphopt import Array, Rewriter, Value

from ..layers import Layer, Site
from ..observing import observed

T = TypeVar("T")

_JUDGE_EVERY = 4
_HEADROOM_DEVIATIONS = 2.0
_PATCHES_PER_SAMPLE = 384
_LARGEST_BLOCK = 384


@dataclass(frozen=True)
class Ranges:
    """Per channel, over `samples` samples with `count` elements in all.

    extremes: how far it went below and above zero, as two rows.
    extreme_powers: the sums of each sample's extremes, and of their squares.
    peak_power: its mean square in the sample where that is largest.
    """

    extremes: Array
    extreme_powers: Array
    squares: Array
    peak_power: Array
    count: int
    samples: int = 1

    @classmethod
    def of(cls, x: Array, axis: int) -> "Ranges":
        channels = np.moveaxis(x, axis, 0).reshape(x.shape[axis], x.size // x.shape[axis])
        squares = np.einsum("ij,ij->i", channels, channels).astype(np.float64)
        count = channels.shape[1]
        extremes = np.array([-channels.min(1, initial=0), channels.max(1, initial=0)], np.float64)
        powers = np.array([extremes, extremes**2])
        return cls(extremes, powers, squares, squares / max(count, 1), count)

    def __add__(self, other: "Ranges") -> "Ranges":
        return Ranges(
            np.maximum(self.extremes, other.extremes),
            self.extreme_powers + other.extreme_powers,
            self.squares + other.squares,
            np.maximum(self.peak_power, other.peak_power),
            self.count + other.count,
            self.samples + other.samples,
        )

    @property
    def expected(self) -> Array:
        """The extremes with headroom for unseen inputs: the more they varied, the more room."""
        mean, mean_square = self.extreme_powers / self.samples
        deviation = np.sqrt(np.maximum(mean_square - mean**2, 0))
        return np.asarray(self.extremes + _HEADROOM_DEVIATIONS * deviation)

    @property
    def power(self) -> Array:
        return self.squares / max(self.count, 1)

    @property
    def reach(self) -> Array:
        return np.asarray(self.expected.max(0))


@dataclass(frozen=True)
class Moments:
    """Sums over the patches that a layer's filters see, as [group, block, element of the block].

    Products are kept only within blocks, which holds memory and time linear in a filter's size.
    """

    sums: Array
    products: Array
    count: int

    @classmethod
    def of(cls, patches: Array) -> "Moments":
        blocks = in_blocks(patches)
        return cls(blocks.sum(2), blocks.swapaxes(2, 3) @ blocks, patches.shape[1])

    def __add__(self, other: "Moments") -> "Moments":
        sums, products = self.sums + other.sums, self.products + other.products
        return Moments(sums, products, self.count + other.count)


@dataclass
class Parts(Generic[T]):
    fitted: T
    judged: T | None = None


def in_blocks(rows: Array) -> Array:
    """[group, row, element] as [group, block, row, element of the block], padded with zeros."""
    groups, count, length = rows.shape
    blocks = math.ceil(length / _LARGEST_BLOCK)
    if padding := -length % blocks:
        rows = np.pad(rows, ((0, 0), (0, 0), (0, padding)))
    return rows.reshape(groups, count, blocks, rows.shape[2] // blocks).swapaxes(1, 2)


class Statistics:
    """Runs the model once on each fitting sample, for `layers` and the further `sites`."""

    def __init__(self, rw: Rewriter, layers: Sequence[Layer], sites: Iterable[Site]) -> None:
        fitted = () if rw.calibration.is_synthetic else layers
        self._views = {it: _view(rw, it) for it in fitted if it.is_conv or it.is_product}
        inputs = [layer.site for layer in layers if not layer.is_table]
        sites, views = (
            list(dict.fromkeys([*inputs, *sites])),
            [*dict.fromkeys(self._views.values())],
        )
        ranges, moments = rw.calibration.remembered(_collected, rw, sites, views, rw.options.seed)
        self.ranges = {sites[at]: parts for at, parts in ranges.items()}
        self._moments = {views[at]: parts for at, parts in moments.items()}

    def total(self, site: Site) -> Ranges:
        parts = self.ranges[site]
        return parts.fitted if parts.judged is None else parts.fitted + parts.judged

    def places(self, site: Site) -> float:
        """The elements of one channel in an average sample."""
        return self.total(site).count / self.total(site).samples

    def is_usable(self, site: Site) -> bool:
        if site not in self.ranges:
            return False
        total = self.total(site)
        return total.count > 0 and bool(np.isfinite(total.squares).all())

    def moments(self, layer: Layer) -> Parts[Moments] | None:
        """Over the inputs of all its kin."""
        views = dict.fromkeys(view for it, view in self._views.items() if it.kin == layer.kin)
        if not (found := [self._moments[view] for view in views if view in self._moments]):
            return None
        judged = [parts.judged for parts in found if parts.judged is not None]
        fitted = reduce(add, (parts.fitted for parts in found))
        return Parts(fitted, reduce(add, judged) if judged else None)


def _collected(
    rw: Rewriter, sites: Sequence[Site], views: Sequence["_View"], seed: int
) -> tuple[dict[int, Parts[Ranges]], dict[int, Parts[Moments]]]:
    """By the position of each site and of each view."""
    ranges: dict[int, Parts[Ranges]] = {}
    moments: dict[int, Parts[Moments]] = {}
    random = np.random.default_rng(seed)
    with np.errstate(all="ignore"):
        for number, arrays in observed(rw, (value for value, _ in sites)):
            judges = number % _JUDGE_EVERY == 1
            for at, (value, axis) in enumerate(sites):
                if value in arrays:
                    _add(ranges, at, Ranges.of(arrays[value], axis), judges)
            for at, view in enumerate(views):
                if view.x in arrays and arrays[view.x].size:
                    _add(moments, at, Moments.of(view.patches(arrays[view.x], random)), judges)
    return ranges, moments


Summand = TypeVar("Summand", Ranges, Moments)


def _add(totals: dict[int, Parts[Summand]], key: int, new: Summand, judges: bool) -> None:
    if (parts := totals.get(key)) is None:
        totals[key] = Parts(new)
    elif judges:
        parts.judged = new if parts.judged is None else parts.judged + new
    else:
        parts.fitted = parts.fitted + new


@dataclass(frozen=True)
class _View:
    """How a layer cuts its input into patches. Layers with equal views share their moments."""

    x: Value
    groups: int = 1
    kernel: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()

    def patches(self, x: Array, random: np.random.Generator) -> Array:
        """Patches at random places, as [group, patch, channel and tap]."""
        windows = self._windows(x) if self.kernel else x.reshape(-1, x.shape[-1])
        places = windows.shape[: len(self.kernel) + 1]
        count = math.prod(places)
        picked = random.choice(count, min(count, _PATCHES_PER_SAMPLE), replace=False)
        rows = windows[np.unravel_index(picked, places)]
        return np.asarray(rows.reshape(len(picked), self.groups, -1).swapaxes(0, 1))

    def _windows(self, x: Array) -> Array:
        """A view of `x` as [batch, *place, channel, *tap]."""
        rank = len(self.kernel)
        if any(self.pads):
            x = np.pad(x, [(0, 0), (0, 0), *zip(self.pads[:rank], self.pads[rank:], strict=True)])
        spans = [
            (size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations, strict=True)
        ]
        windows = np.lib.stride_tricks.sliding_window_view(x, (1, 1, *spans))
        taps: tuple[Any, ...] = (..., 0, 0, *(slice(None, None, gap) for gap in self.dilations))
        return np.asarray(np.moveaxis(windows[taps], 1, rank + 1))


def _view(rw: Rewriter, layer: Layer) -> _View:
    if layer.is_product:
        return _View(layer.x)
    kernel = layer.shape[2:]
    dilations = rw.attribute(layer.node, "dilations") or (1,) * len(kernel)
    pads = rw.attribute(layer.node, "pads") or ()
    if "SAME" in str(rw.attribute(layer.node, "auto_pad")):
        pads = tuple(math.ceil((k - 1) * gap / 2) for k, gap in zip(kernel, dilations, strict=True))
        pads *= 2
    return _View(layer.x, layer.groups, kernel, dilations, pads)
