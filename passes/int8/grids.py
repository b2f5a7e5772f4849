"""The 256 levels that an activation is rounded to, and how far apart they are in each channel.

Integer kernels take one scale for a whole tensor. A channel c can still have the step
scale * profile[c], because the layer that writes it divides its filter c by profile[c], and the
layers that read it multiply their weights by it. Next to a float operator, a Mul does the same.
That one device both rescales channels and smooths outliers.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from graphopt import Array, Rewriter

from .chains import Chains
from .dialect import Dialect, Form
from .layers import Layer, Site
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
    def covering(cls, ranges: Ranges, profile: Array | None, symmetric: bool) -> "Grid":
        divisor = 1 if profile is None else profile
        low, high = float((ranges.low / divisor).min()), float((ranges.high / divisor).max())
        if symmetric:
            return cls(np.float32(max(high, -low, _LEAST_SCALE) / 127), np.int8(0), profile)
        scale = max(high - low, _LEAST_SCALE) / 255
        return cls(np.float32(scale), np.uint8(round(-low / scale)), profile)

    @property
    def steps(self) -> Array:
        """The step of each channel, or of all."""
        return np.float64(self.scale) * (np.ones(1) if self.profile is None else self.profile)

    @property
    def bounds(self) -> tuple[Array, Array]:
        levels, zero = np.iinfo(self.zero.dtype), int(self.zero)
        return self.steps * (levels.min - zero), self.steps * (levels.max - zero)


@dataclass
class _Family:
    """Sites that links join, and that must therefore share a profile."""

    sites: list[Site]
    readers: list[Layer] = field(default_factory=list)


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
        forms: Mapping[Layer, Form],
        statistics: Statistics,
        chains: Chains,
    ) -> None:
        self._rw, self._statistics, self._chains = rw, statistics, chains
        self._symmetric = Dialect.of(rw.target).symmetric
        self._layers = [layer for layer, form in forms.items() if form is not Form.WEIGHTS]
        self._dynamic = {layer.site for layer, form in forms.items() if form is Form.DYNAMIC}

    def choose(self) -> dict[Site, Grid]:
        """The grids of the layers' inputs, and of the values that chains write."""
        grids: dict[Site, Grid] = {}
        for family in self._families(self._layers):
            profile = self._profile(family) if self._may_rescale(family) else None
            grids |= {site: self._grid(site, profile) for site in family.sites}
        for link in self._chains.links:
            if link.node.op_type == "MaxPool":
                grids[link.output, 1] = grids[link.inputs[0], 1]
        return grids

    def _families(self, layers: Sequence[Layer]) -> list[_Family]:
        sites = [layer.site for layer in layers]
        sites += [(value, 1) for value in self._chains.by_output]
        families = {site: _Family([site]) for site in sites}
        for link in self._chains.links:
            for value in link.inputs:
                first, second = families[value, 1], families[link.output, 1]
                if first is not second:
                    first.sites += second.sites
                    families.update(dict.fromkeys(second.sites, first))
        for layer in layers:
            families[layer.site].readers.append(layer)
        return [family for site, family in families.items() if site == family.sites[0]]

    def _may_rescale(self, family: _Family) -> bool:
        if self._rw.calibration.is_synthetic:
            return False
        # A shared weight is stored once, and a Mul between Convs would break up TensorRT's fusions.
        return not any(
            layer.shares_weight or (self._symmetric and layer.is_conv) for layer in family.readers
        )

    def _grid(self, site: Site, profile: Array | None) -> Grid:
        return Grid.covering(self._statistics.total(site), profile, self._symmetric)

    def _profile(self, family: _Family) -> Array | None:
        readers = [_Reader.of(self._rw, layer) for layer in family.readers]
        plain = self._noises(family, readers, None)
        if not plain.all():
            return None
        is_free = all(
            value in self._chains.by_output and not self._chains.leaves(value)
            for value, _ in family.sites
        )
        fitted = [self._statistics.ranges[site].fitted for site in family.sites]
        totals = [self._statistics.total(site) for site in family.sites]
        best, least = None, 1.0 if is_free else _WORTH_A_MUL
        for tried, final in zip(
            _profiles(fitted, readers), _profiles(totals, readers), strict=True
        ):
            share = float(np.mean(self._noises(family, readers, tried) / plain))
            if share < least and self._saturates_in_time(family, final):
                best, least = final, share * _WORTH_THE_RISK
        return best

    def _saturates_in_time(self, family: _Family, profile: Array) -> bool:
        """Whether no channel's grid goes past the bound of a Clip that it stands in for."""
        stages: Mapping[Site, float] = {
            site: stage.ceiling
            for site in family.sites
            if (stage := self._chains.by_output.get(site[0]))
        }
        return all(
            self._grid(site, profile).bounds[1].max() <= ceiling * (1 + 1e-6)
            for site, ceiling in stages.items()
        )

    def _noises(self, family: _Family, readers: Sequence[_Reader], profile: Array | None) -> Array:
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
        seen = self._statistics.total(site) if site in self._dynamic else parts.fitted
        grid = Grid.covering(seen, profile, self._symmetric)
        rounding = np.broadcast_to(grid.steps**2 / 12, parts.fitted.low.shape)
        if parts.judged is None or not parts.judged.count:
            return rounding
        low, high = grid.bounds
        excess = np.maximum(np.maximum(parts.judged.high - high, low - parts.judged.low), 0)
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
