"""The search for the layers that gain most within the accuracy budget."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from graphopt import AccuracyMeter, Array, CheckError, Rewriter, decibels

from .candidates import Candidates
from .cost import float_time
from .dialect import Form
from .layers import Layer

# Rewrites that follow may move a few roundings, so the search stays this far inside the budget.
_MARGIN_DB = 0.2
_CLOSE_ENOUGH = 0.88
_TRIALS = 6
_FITTING_SAMPLES = 16
# Quantizing all weights is worth as much as saving this share of the time.
_WORTH_OF_SIZE = 0.1
_LARGEST_NOISE = 1e6


class Ranking:
    """Chooses layers by their gains, taking the noises of single layers to add up."""

    def __init__(self, candidates: Candidates, noises: Mapping[Layer, Array], auto: bool) -> None:
        self._cost, self._loads, self._auto = candidates.cost, candidates.loads, auto
        self._noises = {layer: np.minimum(each, _LARGEST_NOISE) for layer, each in noises.items()}
        self._forms = {layer: recipe.form for layer, recipe in candidates.recipes.items()}
        time = sum(float_time(layer, self._loads[layer]) for layer in noises)
        self._per_weight = _WORTH_OF_SIZE * max(time, 1) / sum(layer.size for layer in noises)

    def noise(self, layers: Collection[Layer]) -> float:
        return float(np.max(sum(self._noises[layer] for layer in layers)))

    def quietest(self) -> Layer:
        return min(self._noises, key=lambda layer: self.noise([layer]))

    def within(self, allowance: float) -> list[Layer]:
        """Drop the layers with most noise for their gain, then take back any that still fit."""
        gains, dropped = self._gains(list(self._noises)), []
        while gains and self.noise(gains) > allowance:
            output = int(np.argmax(sum(self._noises[layer] for layer in gains)))
            prices = {layer: self._noises[layer][output] / gain for layer, gain in gains.items()}
            dropped.append(max(prices, key=prices.__getitem__))
            gains = self._gains([layer for layer in gains if layer is not dropped[-1]])
        chosen = dict.fromkeys(gains)
        for layer in reversed(dropped):
            if self.noise([*chosen, layer]) <= allowance and self.pays(layer, chosen):
                chosen[layer] = None
        return [layer for layer in self._noises if layer in chosen]

    def pays(self, layer: Layer, others: Collection[Layer]) -> bool:
        if not self._auto or self._forms[layer] is Form.WEIGHTS:
            return True
        return self._cost.saving(layer, self._integers(others)) > 0

    def _integers(self, layers: Collection[Layer]) -> dict[Layer, None]:
        return dict.fromkeys(layer for layer in layers if self._forms[layer] is not Form.WEIGHTS)

    def _gains(self, layers: Sequence[Layer]) -> dict[Layer, float]:
        """The worth of each layer beside the others. In auto mode, slower ones are left out."""
        integers = list(self._integers(layers))
        if self._auto:
            savings = self._cost.paying(integers)
        else:
            savings = {layer: float_time(layer, self._loads[layer]) for layer in integers}
        return {
            layer: savings.get(layer, 0) + layer.size * self._per_weight
            for layer in layers
            if layer in savings or self._forms[layer] is Form.WEIGHTS
        }


class Judge:
    """Measures the noise of the worst output with some layers quantized.

    The held-out samples decide in the end. They are few, so the others must agree.
    """

    def __init__(self, rw: Rewriter) -> None:
        self._rw = rw
        self.budget = 10 ** (-(rw.calibration.min_sqnr + _MARGIN_DB) / 10)
        self._outputs = list(rw.model.graph.outputs)
        samples = [*rw.calibration.held_out, *rw.calibration.fitting[-_FITTING_SAMPLES:]]
        with rw.calibration.trial(self._outputs) as trial:
            self._expected = {sample: trial.run(sample) for sample in dict.fromkeys(samples)}

    def noise(self, candidates: Candidates, layers: Collection[Layer]) -> float:
        names = [str(output.name) for output in self._outputs]
        held_out, pooled = AccuracyMeter(names), AccuracyMeter(names)
        with self._rw.calibration.trial(self._outputs, candidates.draft(layers)) as trial:
            for sample, expected in self._expected.items():
                actual = trial.run(sample)
                pooled.add(expected, actual)
                if sample in self._rw.calibration.held_out:
                    held_out.add(expected, actual)
        return float(max(held_out.noise().max(), pooled.noise().max()))


def search(candidates: Candidates, ranking: Ranking, judge: Judge) -> tuple[list[Layer], float]:
    """The largest choice found whose measured noise is within the budget, and that noise.

    Each trial shows by what factor the added-up noises are off, which sets the next allowance.
    """
    budget = judge.budget
    allowance, passed, failed = budget, 0.0, math.inf
    best: list[Layer] = []
    measured: dict[tuple[Layer, ...], float] = {}
    while (layers := ranking.within(allowance)) and tuple(layers) not in measured:
        noise = measured[tuple(layers)] = judge.noise(candidates, layers)
        predicted = ranking.noise(layers)
        if noise <= budget:
            best, passed = layers, predicted
        else:
            failed = predicted
        if best and (len(measured) >= _TRIALS or _CLOSE_ENOUGH * budget <= noise <= budget):
            break
        allowance = predicted * 0.95 * budget / min(noise, _LARGEST_NOISE) if noise else math.inf
        if not best and len(measured) > 2:
            allowance /= 2
        elif best and failed < math.inf and not passed < allowance < failed:
            allowance = math.sqrt(passed * failed)
    if best:
        return best, measured[tuple(best)]
    layer = ranking.quietest()
    noise = judge.noise(candidates, [layer])
    if noise <= budget and ranking.pays(layer, []):
        return [layer], noise
    raise CheckError(
        f"int8 cannot gain anything within --min-sqnr: the best that it reached is "
        f"{decibels(min([noise, *measured.values()])):.1f} dB, with as little as one layer "
        "quantized; lower the budget, or leave out --int8"
    )
