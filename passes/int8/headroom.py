"""Wider ranges for the layers that can afford them.

A static range clips whatever calibration has not seen. Where a layer's rounding hardly reaches the
outputs, giving up one bit of it is cheap insurance.
"""

from collections.abc import Mapping

from graphopt import Array

from .candidates import Candidates
from .grids import WIDENING, Family
from .layers import Layer

_SHARE_OF_BUDGET = 0.1


def widen_quiet_layers(
    candidates: Candidates, noises: Mapping[Layer, Array], budget: float
) -> tuple[Candidates, dict[Layer, Array]]:
    """The new candidates, and about what noise each layer makes now."""
    # About half of a layer's noise comes from either side of it.
    growth = (WIDENING**2 - 1) / 2
    prices = {
        family: growth * sum(float(noises[layer].max()) for layer in candidates.neighbours(family))
        for family in filter(candidates.chooser.can_widen, candidates.chooser.families)
    }
    wide: list[Family] = []
    widened, left = dict(noises), _SHARE_OF_BUDGET * budget
    for family in sorted(prices, key=prices.__getitem__):
        left -= prices[family]
        if left < 0:
            break
        wide.append(family)
        for layer in candidates.neighbours(family):
            widened[layer] = widened[layer] + growth * noises[layer]
    return candidates.regridded(wide=wide), widened
