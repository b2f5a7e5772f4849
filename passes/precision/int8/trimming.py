"""Spending what is left of the budget on time: a profile next to a float operator takes a Mul."""

from collections.abc import Sequence
from itertools import accumulate

from graphopt import Rewriter
from graphopt.toolkit import Search

from ..layers import Layer
from .cost import float_time, rescaling_time
from .fitting import Fitting
from .grids import Family

_TRIALS = 3
# A Mul buys much accuracy for little time, so this stops 1 dB short of the budget.
_USABLE_BUDGET = 0.8
# Smaller savings, as a share of the float model's time, are not worth any accuracy.
_LEAST_SAVING = 0.02


def trim_profiles(
    rw: Rewriter, fitting: Fitting, chosen: Sequence[Layer], search: Search[Layer]
) -> Fitting:
    """`fitting` without the profiles that save least noise for their time, if trials agree."""
    times, noises = _prices(fitting, chosen, search)
    order = sorted(times, key=lambda family: noises[family] / times[family])
    least = _LEAST_SAVING * sum(float_time(layer, fitting.loads[layer]) for layer in chosen)
    noise = search.used(chosen)
    room = _USABLE_BUDGET - noise
    allowance, best, passed, failed = room, fitting, 0, len(order) + 1
    for _ in range(_TRIALS):
        count = sum(total <= allowance for total in accumulate(noises[it] for it in order))
        count = min(count, failed - 1)
        if sum(times[family] for family in order[passed:count]) <= least:
            break
        trimmed = fitting.without_profiles(order[:count])
        added = rw.calibration.used(trimmed.draft(chosen)) - noise
        if added <= room:
            best, passed = trimmed, count
        else:
            failed = count
        predicted = sum(noises[family] for family in order[:count])
        allowance = predicted * 0.9 * room / max(added, room / 10)
    return best


def _prices(
    fitting: Fitting, chosen: Sequence[Layer], search: Search[Layer]
) -> tuple[dict[Family, float], dict[Family, float]]:
    """The time that each profile takes, and about how much noise would come without it."""
    times, noises = {}, {}
    for family in fitting.families:
        layers = [layer for layer in fitting.neighbours(family) if layer in chosen]
        if layers and family.borders and family.profile is not None:
            places = sum(map(fitting.statistics.places, family.borders))
            times[family] = rescaling_time(places, len(family.profile))
            # About half of a layer's noise comes from either side of it.
            noises[family] = search.predicted(layers) / 2 * (1 / family.share - 1)
    return times, noises
