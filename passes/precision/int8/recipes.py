"""All the numbers of one quantized layer, and the error that they predict."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from graphopt import Array, DataType, Rewriter, Value

from ..dialect import Scheme
from ..layers import Layer, Site
from .chains import Stage
from .grids import Grid
from .rounding import Rounded, round_for_inputs, round_to_nearest
from .saturation import Levels
from .statistics import Statistics

# An int32 bias leaves half of its range to the sum of products. Runtimes make one of a float bias.
_LARGEST_BIAS_LEVEL = 2.0**30
_LEAST_STEP = 1e-20


@dataclass(frozen=True, eq=False)
class Recipe:
    """
    output: the value that the quantized layer stands for.
    levels: the int8 weight, with the profile of `source` multiplied in.
    steps: the size of a level, for each filter.
    source, result: the grids of the input and the output, where they are rounded.
    error: a bound on the root mean square of the output's error, within the calibrated ranges.
    profile: for a tied table, the one that is in its head's levels.
    """

    layer: Layer
    scheme: Scheme
    output: Value
    levels: Array
    steps: Array
    bias: Array | None
    source: Grid | None
    result: Grid | None
    error: float
    techniques: tuple[str, ...]
    profile: Array | None = None


@dataclass(frozen=True)
class Fitter:
    rw: Rewriter
    statistics: Statistics
    grids: Mapping[Site, Grid]
    _roundings: dict[Hashable, Rounded] = field(default_factory=dict)

    def recipe(self, layer: Layer, scheme: Scheme, stage: Stage | None) -> Recipe:
        source = None if scheme is Scheme.WEIGHTS else self.grids[layer.site]
        result = None if stage is None else self.grids[stage.output, 1]
        levels = self._levels(layer, scheme)
        filters = layer.filters(self.rw)
        profile = _profile(filters, source)
        scaled = (filters * profile[:, None]).reshape(*filters.shape[:2], -1)
        steps = np.maximum(levels.steps(scaled), _LEAST_STEP)
        if scheme is Scheme.STATIC and source is not None and layer.bias is not None:
            least = np.abs(layer.bias) / (float(source.scale) * _LARGEST_BIAS_LEVEL)
            steps = np.maximum(steps, least.reshape(steps.shape))
        key = layer.kin, scheme, steps.tobytes(), profile.tobytes(), layer.bias is None
        if key not in self._roundings:
            exact = scaled / steps[..., None]
            self._roundings[key] = self._rounded(layer, exact, levels, steps, profile)
        rounded = self._roundings[key]
        bias = layer.bias
        if bias is not None and rounded.correction is not None:
            bias = bias + rounded.correction
        return Recipe(
            layer=layer,
            scheme=scheme,
            output=layer.output if stage is None else stage.output,
            levels=layer.as_weight(rounded.levels),
            steps=steps.reshape(-1),
            bias=bias,
            source=source,
            result=result,
            error=self._error(layer, filters, steps, source, result),
            techniques=_techniques(rounded, source, result),
        )

    def _levels(self, layer: Layer, scheme: Scheme) -> Levels:
        """A runtime makes an integer layer of one whose input the author has quantized."""
        is_integer = scheme is not Scheme.WEIGHTS or (
            (layer.is_conv or layer.is_product) and self._has_quantized_activations
        )
        return Levels.of_integer_layer(layer, self.rw.options) if is_integer else Levels()

    @cached_property
    def _has_quantized_activations(self) -> bool:
        return any(node.op_type == "DequantizeLinear" for node in self.rw.model.graph.all_nodes())

    def _rounded(
        self, layer: Layer, exact: Array, levels: Levels, steps: Array, profile: Array
    ) -> Rounded:
        moments = self.statistics.moments(layer)
        if moments is None or layer.shares_weight:
            return round_to_nearest(exact, levels)
        factors = np.repeat(1 / profile[..., 0], layer.taps, axis=1)
        given = exact, levels, steps, moments, factors, layer.bias is not None
        return self.rw.calibration.remembered(round_for_inputs, *given)

    def _error(
        self, layer: Layer, filters: Array, steps: Array, source: Grid | None, result: Grid | None
    ) -> float:
        """Every rounding is taken to be off by half a step, independently of the others."""
        if layer.is_table:
            return float(steps.max()) / 2
        profile = _profile(filters, source)
        loudest = self.statistics.total(layer.site).peak_power.reshape(profile.shape) / profile**2
        power = np.mean((steps.astype(np.float64) / 2) ** 2 * loudest.sum(1) * layer.taps)
        if source is not None:
            # In a flat stretch of an image, all taps see the same error.
            gains = np.maximum(np.square(filters).sum(3), np.square(filters.sum(3)))
            halves = (np.float64(source.scale) / 2 * profile).swapaxes(1, 2)
            power += np.mean((gains * halves**2).sum(2))
        if source is not None and result is not None:
            bias_steps = np.float64(source.scale) * steps
            power += np.mean((result.steps / 2) ** 2) + np.mean((bias_steps / 2) ** 2)
        if layer.dtype != DataType.FLOAT:
            # The result is rounded too, on both sides.
            power += (
                np.mean(np.square(filters).sum((2, 3)) * loudest.max())
                * float(layer.dtype.eps) ** 2
            )
        return math.sqrt(power) + _float_error(layer)


def tied_recipe(table: Layer, head: Recipe) -> Recipe:
    """A table that is stored only as its output layer, with a column for each row."""
    profile = None if head.source is None else head.source.profile
    coarsest = 1.0 if profile is None else float(np.sqrt(np.mean(profile**-2.0)))
    return replace(
        head,
        layer=table,
        scheme=Scheme.WEIGHTS,
        output=table.output,
        bias=None,
        source=None,
        # Compensation moves a level further than rounding does.
        error=float(head.steps.max()) * coarsest,
        techniques=("shared with the output layer",),
        profile=profile,
    )


def link_error(link: Stage, grids: Mapping[Site, Grid]) -> float:
    """The like of `Recipe.error` for an Add or MaxPool."""
    halves = [grids[value, 1].steps / 2 for value in (*link.inputs, link.output)]
    return math.sqrt(sum(float(np.mean(half**2)) for half in halves))


def _profile(filters: Array, source: Grid | None) -> Array:
    """The profile of the input as [group, channel, 1]."""
    groups, _, channels, _ = filters.shape
    if source is None or source.profile is None:
        return np.ones((groups, channels, 1), np.float32)
    return source.profile.reshape(groups, channels, 1)


def _float_error(layer: Layer) -> float:
    """The rounding of float32 itself, which is all there is where the weights are near zero."""
    largest = 0.0 if layer.bias is None else float(np.abs(layer.bias).max())
    return largest * float(layer.dtype.eps)


def _techniques(rounded: Rounded, *grids: Grid | None) -> tuple[str, ...]:
    used = {
        "rescaled channels": any(grid is not None and grid.profile is not None for grid in grids),
        "compensated rounding": rounded.is_compensated,
        "corrected bias": rounded.correction is not None,
    }
    return tuple(name for name, is_used in used.items() if is_used)
