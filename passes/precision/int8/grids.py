"""The 256 levels that an activation is rounded to, and how far apart they are in each channel.

Integer kernels take one scale for a whole tensor. A channel c can still have the step
scale * profile[c], because the layer that writes it divides its filter c by profile[c], and the
layers that read it multiply their weights by it. Next to a float operator, a Mul does the same.
That one device both rescales channels and smooths outliers.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from graphopt import Array, Rewriter

from ..dialect import Dialect, Scheme
from ..layers import Layer, Site
from .chains import Chains
from .statistics import Ranges, Statistics

# The profiles tried are reach ** a / weight ** b for each (a, b), the mildest first. A bolder one
# is more likely to fail on unseen inputs, so it has to lower the error's power to this share.
_EXPONENTS = ((0.25, 0), (0.5, 0), (0.5, 0.5), (0.75, 0), (0.75, 0.25), (1, 0))
_WORTH_THE_RISK = 0.93
# Features before a MatMul are sparse: one that is silent on the samples may be loud on the next
# input. So only those above this quantile are turned down, and none is turned up.
_ORDINARY_FEATURES = 0.9
_LEAST_SHARE = 1e-3
_LEAST_SCALE = 1e-12
# A Mul takes time, so it has to lower the error's power to this share.
_WORTH_A_MUL = 0.7
# About how much of the weights' rounding error is left once it is compensated.
_LEFT_BY_COMPENSATION = 0.4
# About how many elements are as far out as a channel's extreme.
_CLIPPED_PER_CHANNEL = 3
_SAMPLED_FILTERS = 128


@dataclass(frozen=True, eq=False)
class Grid:
    scale: np.float32
    zero: np.uint8 | np.int8
    profile: Array | None = None

    @classmethod
    def covering(cls, extremes: Array, profile: Array | None, symmetric: bool) -> "Grid":
        below, above = (extremes if profile is None else extremes / profile).max(1).tolist()
        if symmetric:
            return cls(np.float32(max(above, below, _LEAST_SCALE) / 127), np.int8(0), profile)
        scale = max(above + below, _LEAST_SCALE) / 255
        return cls(np.float32(scale), np.uint8(round(below / scale)), profile)

    @property
    def steps(self) -> Array:
        """The step of each channel, or of all."""
        return np.float64(self.scale) * (np.ones(1) if self.profile is None else self.profile)

    @property
    def extremes(self) -> Array:
        """How far each channel, or all, can go below and above zero."""
        levels, zero = np.iinfo(self.zero.dtype), int(self.zero)
        return np.outer([zero - levels.min, levels.max - zero], self.steps)


@dataclass(eq=False)
class Family:
    """Sites that links or a shared weight join, and that must therefore share a profile.

    borders: the sites at which a profile takes a Mul.
    share: the part of the error's power that is left with the profile.
    """

    sites: list[Site]
    readers: list[Layer] = field(default_factory=list)
    borders: list[Site] = field(default_factory=list)
    profile: Array | None = None
    share: float = 1.0


@dataclass(frozen=True)
class _Reader:
    """What a layer's weights do to errors, as [group, filter, channel] and per channel."""

    site: Site
    peaks: Array
    gains: Array
    taps: int

    @classmethod
    def of(cls, rw: Rewriter, layer: Layer) -> "_Reader":
        filters = layer.filters(rw)
        filters = filters[:, :: math.ceil(filters.shape[1] / _SAMPLED_FILTERS)]
        gains = np.square(filters, dtype=np.float64).sum((1, 3)).reshape(-1)
        return cls(layer.site, np.abs(filters).max(3), gains, layer.taps)

    def noise(self, errors: Array, power: Array, profile: Array | None) -> float:
        """The noise at the layer's output, from its input's `errors` and its rounded weights."""
        groups, _, channels = self.peaks.shape
        factors = (np.ones(len(power)) if profile is None else profile).reshape(groups, 1, channels)
        steps = (self.peaks * factors).max(2) / 127
        seen = (power.reshape(factors.shape) / factors**2).sum(2) * self.taps
        return float(errors @ self.gains + _LEFT_BY_COMPENSATION * (steps**2 / 12 * seen).sum())


class GridChooser:
    """Chooses for each activation the profile that lowers the predicted error most, if any does."""

    def __init__(
        self,
        rw: Rewriter,
        schemes: Mapping[Layer, Scheme],
        statistics: Statistics,
        chains: Chains,
    ) -> None:
        self._rw, self._statistics, self._chains = rw, statistics, chains
        self._symmetric = Dialect.of(rw.target).symmetric
        self._dynamic = {
            layer.site for layer, scheme in schemes.items() if scheme is Scheme.DYNAMIC
        }
        self.families = self._families(
            [it for it, scheme in schemes.items() if scheme is not Scheme.WEIGHTS]
        )
        for family in filter(self._may_rescale, self.families):
            self._choose_profile(family)

    def grids(self, plain: Collection[Family] = ()) -> dict[Site, Grid]:
        """The grids of layers' inputs and of what chains write. `plain` forgo their profiles."""
        grids: dict[Site, Grid] = {}
        for family in self.families:
            profile = None if family in plain else family.profile
            grids |= {site: self._grid(site, profile) for site in family.sites}
        for link in self._chains.links:
            if link.node.op_type == "MaxPool":
                grids[link.output, 1] = grids[link.inputs[0], 1]
        return grids

    def _families(self, layers: Sequence[Layer]) -> list[Family]:
        sites = [layer.site for layer in layers]
        sites += [(value, 1) for value in self._chains.by_output]
        families = {site: Family([site]) for site in sites}
        eldest = {layer.kin: layer for layer in reversed(layers)}
        joins = [((x, 1), (link.output, 1)) for link in self._chains.links for x in link.inputs]
        for one, other in (*joins, *((eldest[layer.kin].site, layer.site) for layer in layers)):
            if (first := families[one]) is not (second := families[other]):
                first.sites += second.sites
                families.update(dict.fromkeys(second.sites, first))
        for layer in layers:
            families[layer.site].readers.append(layer)
        for site, family in families.items():
            if site[0] not in self._chains.by_output or self._chains.leaves(site[0]):
                family.borders.append(site)
        return [family for site, family in families.items() if site == family.sites[0]]

    def _may_rescale(self, family: Family) -> bool:
        if self._rw.calibration.is_synthetic:
            return False
        # A shared weight is stored once, and a Mul between Convs would break up TensorRT's fusions.
        return not any(
            layer.shares_weight or (self._symmetric and layer.is_conv) for layer in family.readers
        )

    def _grid(self, site: Site, profile: Array | None, seen: Ranges | None = None) -> Grid:
        extremes = (seen or self._statistics.total(site)).expected
        return Grid.covering(np.minimum(extremes, self._ceiling(site)), profile, self._symmetric)

    def _ceiling(self, site: Site) -> float:
        stage = self._chains.by_output.get(site[0])
        return math.inf if stage is None or site[1] != 1 else stage.ceiling

    def _choose_profile(self, family: Family) -> None:
        readers = [_Reader.of(self._rw, layer) for layer in family.readers]
        plain = self._noises(family, readers, None)
        if not plain.all():
            return
        fitted = _profiles([self._statistics.ranges[at].fitted for at in family.sites], readers)
        finals = _profiles([self._statistics.total(at) for at in family.sites], readers)
        least = _WORTH_A_MUL if family.borders else 1.0
        for tried, final in zip(fitted, finals, strict=True):
            share = float(np.mean(self._noises(family, readers, tried) / plain))
            if share < least and self._saturates_in_time(family, final):
                family.profile, family.share, least = final, share, share * _WORTH_THE_RISK

    def _saturates_in_time(self, family: Family, profile: Array) -> bool:
        """Whether no channel's grid goes past the bound of a Clip that it stands in for."""
        return all(
            self._grid(site, profile).extremes.max() <= self._ceiling(site) * (1 + 1e-6)
            for site in family.sites
        )

    def _noises(self, family: Family, readers: Sequence[_Reader], profile: Array | None) -> Array:
        """The noise that each reader gets: first the layers, then the float operators."""
        errors = {site: self._errors(site, profile) for site in family.sites}
        powers = {site: self._statistics.total(site).power for site in family.sites}
        noises = [each.noise(errors[each.site], powers[each.site], profile) for each in readers]
        for site, power in powers.items():
            if self._chains.leaves(site[0]) and power.any():
                noises.append(float((errors[site] / (power + 0.1 * np.mean(power))).sum()))
        return np.array(noises or [0.0])

    def _errors(self, site: Site, profile: Array | None) -> Array:
        """The power of each channel's error on samples that the profile was not fitted to."""
        parts = self._statistics.ranges[site]
        grid = self._grid(site, profile, None if site in self._dynamic else parts.fitted)
        rounding = np.broadcast_to(grid.steps**2 / 12, parts.fitted.squares.shape)
        if parts.judged is None or not parts.judged.count:
            return rounding
        excess = np.maximum(parts.judged.extremes - grid.extremes, 0).max(0)
        return np.asarray(rounding + excess**2 * _CLIPPED_PER_CHANNEL / parts.judged.count)


def _profiles(ranges: Sequence[Ranges], readers: Sequence[_Reader]) -> Iterator[Array]:
    reach = _largest_share([each.reach for each in ranges])
    if any(reader.site[1] == -1 for reader in readers):
        reach = np.maximum(reach, np.quantile(reach, _ORDINARY_FEATURES))
    peaks = [reader.peaks.max(1).reshape(-1) for reader in readers]
    weight = _largest_share(peaks or [np.ones_like(reach)])
    for a, b in _EXPONENTS:
        profile = reach**a / weight**b
        yield (profile / profile.max()).astype(np.float32)


def _largest_share(magnitudes: Sequence[Array]) -> Array:
    """For each channel, the largest share that it has of any of the arrays' maxima."""
    shares = [array / array.max() for array in magnitudes if array.any()]
    if not shares:
        return np.ones_like(magnitudes[0])
    return np.asarray(np.maximum(np.max(shares, 0), _LEAST_SHARE))
