"""The masks and biases on attention scores, gathered into the one mask that Attention takes.

They must agree on a row of scores that is wholly masked, as in a batch padded on the left:

    the row holds         Softmax gives    Attention gives
    the lowest float      equal weights    zeros
    minus infinity        NaN              zeros
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from graphopt import Array, DataType, Decline, Rewriter, Value

from ..algebra.axes import operand
from .common import scalar, source_node
from .order import REARRANGEMENTS
from .scores import Bias, Core, Fill
from .sizes import Shape, expanded, padded, reshaped, without_ones

# A float32 score vanishes when it is added to this.
MASKED = -1e30

_MAX_DEPTH = 8
# By operator: the inputs that bound its output, and how.
_BOUNDS: dict[str, tuple[slice, Callable[[list[float]], float]]] = {
    **dict.fromkeys((*REARRANGEMENTS, "Cast", "Gather", "Slice", "Trilu"), (slice(1), max)),
    **dict.fromkeys(("Add", "Sub"), (slice(None), sum)),
    "Concat": (slice(None), max),
    "Mul": (slice(None), math.prod),
    "Where": (slice(1, None), max),
}


def require_expressible(rw: Rewriter, masks: Sequence[Bias | Fill]) -> None:
    """Attention adds its mask. That is the same as filling only if the scores vanish in the sum."""
    for mask in masks:
        is_single = rw.dtype(mask.at) == DataType.FLOAT
        if isinstance(mask, Fill) and not mask.factor <= (MASKED if is_single else -math.inf):
            raise Decline(f"scores are filled with {mask.factor:g}, which they would show through")


def draft_mask(rw: Rewriter, core: Core, sizes: Shape, sized: Sequence[Value]) -> Value | None:
    """One mask for scores of `sizes`: batch, heads, queries and keys."""
    total = None
    for mask in core.scores.masks:
        value = _aligned(rw, mask, sizes, sized)
        if isinstance(mask, Bias):
            value = value if mask.factor == 1 else rw.op.Mul(value, mask.factor)
            total = value if total is None else rw.op.Add(total, value)
        else:
            total = _filled(rw, mask, value, total)
    if total is None:
        return None
    if core.scores.floored:
        total = rw.op.Max(total, _above_lowest(rw.dtype(total)))
    elif core.zeroes_nan:
        total = _as_boolean(rw, total) or _lifted(rw, total)
    elif _may_hide_rows(rw, total):
        total = _shifted_by_row(rw, total)
    else:
        total = _lifted(rw, total)
    # The kernels broadcast a mask over batch and heads only.
    return expanded(rw, total, sizes[-2:], sized)


def _aligned(rw: Rewriter, mask: Bias | Fill, sizes: Shape, sized: Sequence[Value]) -> Value:
    """The mask's operand, for scores whose leading axes are batch and heads."""
    scores = rw.shape(mask.at)
    shape = padded(rw.shape(mask.value), len(scores))
    if len(scores) <= len(sizes) and padded(scores, len(sizes))[:2] == sizes[:2]:
        return mask.value
    if not without_ones(shape[:-2]):
        return mask.value if rw.rank(mask.value) <= 4 else reshaped(rw, mask.value, shape[-2:])
    value = expanded(rw, mask.value, (*scores[:-2], *shape[-2:]), sized)
    return reshaped(rw, value, (*sizes[:2], *shape[-2:]), sized)


def _filled(rw: Rewriter, fill: Fill, condition: Value, bias: Value | None) -> Value:
    with np.errstate(over="ignore"):
        zero, number = np.array([0, fill.factor]).astype(rw.dtype(fill.at).numpy())
    branches = [bias or rw.value(zero), rw.value(number)]
    return rw.op.Where(condition, *(branches if fill.keeps else reversed(branches)))


def _as_boolean(rw: Rewriter, mask: Value) -> Value | None:
    """The condition, if the mask is 0 where that holds and minus infinity elsewhere."""
    if (where := source_node(rw, mask, "Where")) is None:
        return None
    condition, branches = operand(where), [scalar(rw, value) for value in where.inputs[1:]]
    if rw.shape(condition) != rw.shape(mask):
        return None
    if branches == [0, -math.inf]:
        return condition
    return rw.op.Not(condition) if branches == [-math.inf, 0] else None


def _lifted(rw: Rewriter, mask: Value) -> Value:
    """`mask` with the lowest float replaced by its neighbour, which masks just as well."""
    dtype = rw.dtype(mask)
    if _magnitude(rw, mask) < float(dtype.max):
        return mask
    lowest, neighbour = np.array(dtype.min, dtype.numpy()), _above_lowest(dtype)
    if (array := rw.constant(mask)) is not None:
        return rw.value(np.where(array == lowest, neighbour, array)) if lowest in array else mask
    if where := source_node(rw, mask, "Where"):
        return rw.op.Where(operand(where), *(_lifted(rw, operand(where, at)) for at in (1, 2)))
    return rw.op.Where(rw.op.Equal(mask, lowest), neighbour, mask)


def _above_lowest(dtype: DataType) -> Array:
    lowest, zero = np.array([dtype.min, 0], dtype.numpy())
    return np.asarray(np.nextafter(lowest, zero))


def _may_hide_rows(rw: Rewriter, mask: Value) -> bool:
    """Whether some row may be wholly minus infinity."""
    if (array := rw.constant(mask)) is not None:
        return bool(np.atleast_1d(array == -np.inf).all(axis=-1).any())
    return _magnitude(rw, mask) > float(rw.dtype(mask).max)


def _shifted_by_row(rw: Rewriter, mask: Value) -> Value:
    """Each row less a rounding error's worth of its maximum, which Softmax does not notice.

    A row of the lowest float rises off it, and a row of minus infinity becomes NaN.
    """
    peak = rw.op.ReduceMax(mask, axes=[-1] if rw.rank(mask) else None)
    return rw.op.Sub(mask, rw.op.Mul(peak, float(rw.dtype(mask).eps)))


def _magnitude(rw: Rewriter, value: Value, depth: int = _MAX_DEPTH) -> float:
    """A bound on the elements of `value`."""
    dtype = rw.dtype(value)
    if (array := rw.constant(value)) is not None:
        return max(abs(float(array.min(initial=0))), float(array.max(initial=0)))
    if not dtype.is_floating_point():
        return 1.0 if dtype == DataType.BOOL else 2.0**dtype.bitwidth
    node = source_node(rw, value, *_BOUNDS) if depth else None
    if node is None:
        return math.inf
    positions, combine = _BOUNDS[node.op_type]
    inputs = [each for each in node.inputs[positions] if each is not None]
    bound = combine([_magnitude(rw, each, depth - 1) for each in inputs])
    return bound if bound <= float(dtype.max) else math.inf
