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
from graphopt.toolkit import REARRANGEMENTS

from ..common.axes import operand
from ..common.reshaping import Shape, expanded, padded, reshaped, without_ones
from .cores import filling_of, scalar, source_node
from .scores import Bias, Core, Fill, Scores

# A float32 score vanishes when it is added to this.
MASKED = -1e30

_HARMLESS_IN_HALF = 16
_MAX_DEPTH = 8
# By operator: the inputs that bound its output, and how.
_BOUNDS: dict[str, tuple[slice, Callable[[list[float]], float]]] = {
    **dict.fromkeys((*REARRANGEMENTS, "Cast", "Gather", "Slice", "Trilu"), (slice(1), max)),
    **dict.fromkeys(("Add", "Sub"), (slice(None), sum)),
    "Concat": (slice(None), max),
    "Mul": (slice(None), math.prod),
    "Where": (slice(1, None), max),
}


def require_expressible(rw: Rewriter, scores: Scores) -> None:
    """Attention adds its mask. That is the same as filling only if the scores vanish in the sum."""
    for mask in scores.masks:
        is_single = rw.dtype(mask.at) == DataType.FLOAT
        if isinstance(mask, Fill) and not mask.factor <= (MASKED if is_single else -math.inf):
            raise Decline(f"scores are filled with {mask.factor:g}, which they would show through")
        if scores.floored and not is_single:
            raise Decline("scores would show through the floor of their type")


def draft_mask(rw: Rewriter, core: Core, sizes: Shape, sized: Sequence[Value]) -> Value | None:
    """One mask for scores of `sizes`: batch, heads, queries and keys."""
    total = None
    for mask in core.scores.masks:
        if isinstance(mask, Fill):
            total = _filled(rw, mask, _aligned(rw, mask, sizes, sized), total)
        elif _magnitude(rw, mask.value):
            value = _aligned(rw, mask, sizes, sized)
            value = value if mask.factor == 1 else rw.op.Mul(value, mask.factor)
            total = value if total is None else rw.op.Add(total, value)
    # The kernels broadcast a mask over batch and heads only.
    return total and expanded(rw, _with_same_hidden_rows(rw, core, total), sizes[-2:], sized)


def _with_same_hidden_rows(rw: Rewriter, core: Core, mask: Value) -> Value:
    """A mask with which Attention gives for wholly masked rows what `core` gives with `mask`."""
    dtype = rw.dtype(mask)
    if core.scores.floored:
        return rw.op.Max(mask, _above_lowest(dtype))
    if core.zeroes_nan and (condition := _as_boolean(rw, mask)):
        return condition
    if dtype == DataType.FLOAT16 and _magnitude(rw, mask) > _HARMLESS_IN_HALF:
        # No float16 is low enough to swallow a score. The kernel would round the scores away.
        peak = _row_maximum(rw, mask)
        return rw.op.Sub(mask, rw.op.Max(peak, float(dtype.min)) if core.zeroes_nan else peak)
    if core.zeroes_nan or not _may_hide_rows(rw, mask):
        return _lifted(rw, mask)
    # Softmax does not notice a shift of a whole row. This one raises a row of the lowest float by
    # a rounding error, and turns a row of minus infinity into NaN.
    return rw.op.Sub(mask, rw.op.Mul(_row_maximum(rw, mask), float(dtype.eps)))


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


def _row_maximum(rw: Rewriter, mask: Value) -> Value:
    return rw.op.ReduceMax(mask, axes=[-1] if rw.rank(mask) else None)


def _magnitude(rw: Rewriter, value: Value, depth: int = _MAX_DEPTH) -> float:
    """A bound on the elements of `value`."""
    dtype = rw.dtype(value)
    if (array := rw.constant(value)) is not None:
        return max(abs(float(array.min(initial=0))), float(array.max(initial=0)))
    if not dtype.is_floating_point():
        return 1.0 if dtype == DataType.BOOL else 2.0**dtype.bitwidth
    if filling := source_node(rw, value, "ConstantOfShape"):
        return abs(filling_of(rw, filling))
    node = source_node(rw, value, *_BOUNDS) if depth else None
    if node is None:
        return math.inf
    positions, combine = _BOUNDS[node.op_type]
    inputs = [each for each in node.inputs[positions] if each is not None]
    bound = combine([_magnitude(rw, each, depth - 1) for each in inputs])
    return bound if bound <= float(dtype.max) else math.inf
