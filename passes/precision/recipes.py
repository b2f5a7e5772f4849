"""All the numbers of one quantized layer, and the error that they predict."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from graphopt import Array, DataType, Rewriter, Value

from .chains import Stage
from .dialect import Form
from .grids import Grid
from .layers import Layer, Site
from .rounding import Rounded, round_for_inputs, round_to_nearest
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
    """

    layer: Layer
    form: Form
    output: Value
    levels: Array
    steps: Array
    bias: Array | None
    source: Grid | None
    result: Grid | None
    error: float
    techniques: tuple[str, ...]


@dataclass(frozen=True)
class Fitter:
    """Makes recipes. Weights take the levels from -`limit` to `limit`."""

    rw: Rewriter
    statistics: Statistics
    grids: Mapping[Site, Grid]
    limit: int

    def recipe(self, layer: Layer, form: Form, stage: Stage | None) -> Recipe:
        source = None if form is Form.WEIGHTS else self.grids[layer.site]
        result = None if stage is None else self.grids[stage.output, 1]
        limit = 127 if source is None or layer.is_depthwise else self.limit
        filters = layer.filters(self.rw)
        profile = _profile(filters, source)
        scaled = (filters * profile[:, None]).reshape(*filters.shape[:2], -1)
        steps = np.maximum(np.abs(scaled).max(2) / limit, _LEAST_STEP)
        if form is Form.STATIC and source is not None and layer.bias is not None:
            least = np.abs(layer.bias) / (float(source.scale) * _LARGEST_BIAS_LEVEL)
            steps = np.maximum(steps, least.reshape(steps.shape))
        rounded = self._rounded(layer, scaled / steps[..., None], limit, steps, profile)
        bias = layer.bias
        if bias is not None and rounded.correction is not None:
            bias = bias + rounded.correction
        return Recipe(
            layer=layer,
            form=form,
            output=layer.output if stage is None else stage.output,
            levels=layer.as_weight(rounded.levels),
            steps=steps.reshape(-1),
            bias=bias,
            source=source,
            result=result,
            error=self._error(layer, filters, steps, source, result),
            techniques=_techniques(rounded, source, result),
        )

    def _rounded(
        self, layer: Layer, exact: Array, limit: int, steps: Array, profile: Array
    ) -> Rounded:
        moments = self.statistics.moments(layer)
        if moments is None or layer.shares_weight or self.rw.calibration.is_synthetic:
            return round_to_nearest(exact, limit)
        factors = np.repeat(1 / profile[..., 0], layer.taps, axis=1)
        return round_for_inputs(exact, limit, steps, moments, factors, layer.bias is not None)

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
