"""Rounding a layer's weights so that its output moves least."""

from dataclasses import dataclass

import numpy as np

from graphopt import Array

from ..compensation import compensated
from .saturation import Levels
from .statistics import Moments, Parts, in_blocks

_DAMPING = 0.1


@dataclass(frozen=True)
class Rounded:
    """Levels as [group, filter, element], and what to add to each filter's bias, if anything."""

    levels: Array
    correction: Array | None = None
    is_compensated: bool = False


def round_to_nearest(exact: Array, allowed: Levels) -> Rounded:
    return Rounded(allowed.bounded(np.rint(exact)))


def round_for_inputs(
    exact: Array,
    allowed: Levels,
    steps: Array,
    moments: Parts[Moments],
    factors: Array,
    biased: bool,
) -> Rounded:
    """The best of plain and compensated rounding, with and without a corrected bias.

    `exact` holds the weights in units of `steps`, one for each filter. The filters see the
    patches behind `moments`, multiplied by `factors`.
    """
    nearest, limit = round_to_nearest(exact, allowed), allowed.limit
    if moments.judged is None:
        return nearest
    scaling = in_blocks(factors[:, None]).astype(np.float32)
    fitted_mean, fitted_products = _means(moments.fitted, scaling)
    judged_mean, judged_products = _means(moments.judged, scaling)
    better = compensated(
        in_blocks(exact), fitted_products, lambda _, x: np.rint(x).clip(-limit, limit), _DAMPING
    )
    better = better.swapaxes(1, 2).reshape(*exact.shape[:2], -1)
    better = allowed.bounded(better[..., : exact.shape[2]])
    scored = []
    for levels in (nearest.levels, better):
        errors = in_blocks((exact - levels) * steps[..., None])
        offsets = errors @ judged_mean
        spread = float(((errors @ judged_products) * errors).sum() - np.square(offsets).sum())
        offset = offsets.sum(1)
        corrections = [None, (errors @ fitted_mean).sum(1)] if biased else [None]
        for correction in corrections:
            left = offset if correction is None else offset - correction
            flat = None if correction is None else correction.reshape(-1)
            rounded = Rounded(levels, flat, levels is better)
            scored.append((spread + float(np.square(left).sum()), rounded))
    return min(scored, key=lambda pair: pair[0])[1]


def _means(moments: Moments, scaling: Array) -> tuple[Array, Array]:
    """The mean patch as a column, and the mean products, of the scaled patches."""
    column = scaling.swapaxes(2, 3)
    mean = moments.sums[..., None] * column / moments.count
    return mean, moments.products * (scaling / moments.count) * column
