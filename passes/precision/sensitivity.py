"""How much noise each layer, quantized alone, puts into the model's outputs.

One run yields every layer's error. Each error is then added to the float model in a run of its
own, so that a single session serves all layers.
"""

from collections.abc import Sequence

import numpy as np

from graphopt import AccuracyMeter, Array, Rewriter, Value

from .candidates import Candidates
from .cost import float_time
from .drafting import Drafter
from .layers import Layer

_MOST_SAMPLES = 8
# The modelled time, in picoseconds, beyond which no further sample is used.
_EFFORT = 8e12
_AROUND_A_LAYER = 1500


def measure_sensitivities(rw: Rewriter, candidates: Candidates) -> dict[Layer, Array]:
    """For each layer and output, the power of the error as a share of the output's."""
    recipes = list(candidates.recipes.values())
    errors = [
        rw.op.Sub(Drafter(rw, candidates.grids).layer(recipe), recipe.output) for recipe in recipes
    ]
    slots = [_slot(rw, recipe.output) for recipe in recipes]
    disturbed = {
        recipe.output: rw.op.Add(recipe.output, slot)
        for recipe, slot in zip(recipes, slots, strict=True)
    }
    outputs = list(rw.model.graph.outputs)
    meters = [AccuracyMeter([str(output.name) for output in outputs]) for _ in recipes]
    with (
        rw.calibration.trial(errors) as layers,
        rw.calibration.trial(outputs, disturbed, free=slots) as model,
    ):
        for sample in _samples(rw, candidates):
            expected = model.run(sample)
            for meter, slot, error in zip(meters, slots, layers.run(sample), strict=True):
                meter.add(expected, model.run(sample, {slot: error}))
    return {recipe.layer: meter.noise() for recipe, meter in zip(recipes, meters, strict=True)}


def _slot(rw: Rewriter, output: Value) -> Value:
    """A zero that an error can stand in for."""
    return rw.value(np.zeros([1] * len(rw.shapes.shape(output) or ()), np.float32))


def _samples(rw: Rewriter, candidates: Candidates) -> Sequence[int]:
    one_run = sum(
        float_time(layer, load) + load.outputs * _AROUND_A_LAYER
        for layer, load in candidates.loads.items()
    )
    affordable = int(_EFFORT / max(one_run * len(candidates.recipes), 1))
    return rw.calibration.fitting[: min(max(affordable, 1), _MOST_SAMPLES)]
