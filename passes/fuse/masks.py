"""The masks and biases on attention scores, gathered into the one mask that Attention takes.

They must agree on a row of scores that is wholly masked, as in a batch padded on the left:

    the row holds         Softmax gives    Attention gives
    -1e30 or lower        equal weights    zeros
    minus infinity        NaN              zeros

That bound is CUDA's; the CPU's kernel gives zeros only for the lowest float. ONNX Runtime's own
attention operators agree with Softmax, but one of their CUDA kernels multiplies the bias by
log2(e), which turns the lowest float into minus infinity.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from graphopt import DataType, Decline, Node, Rewriter, Value, analysis, op, through, value
from graphopt.toolkit import REARRANGEMENTS

from ..common.reshaping import Shape, expanded, padded, reshaped, without_ones
from .cores import filling_of
from .scores import Bias, Core, Fill, Scores

# A float32 score vanishes when it is added to this.
MASKED = -1e30

_LOWEST = float(DataType.FLOAT.min)
_LIFTED = -(2.0**96)  # Above MASKED, and it swallows a score just as well.
_SWALLOWED = 2.0**70
_HARMLESS_IN_HALF = 16
_BOOLEAN = op.Where("shown", 0, -math.inf) | op.Where("hidden", -math.inf, 0)
_WHOLE = op.Cast(value(dtype=(DataType.BOOL, DataType.INT32, DataType.INT64)))
_TIMES = through(op(*REARRANGEMENTS) | op.Sub(1, "previous"), _WHOLE)
_MULTIPLE = op.Mul(_TIMES, _LOWEST)  # Zero, the lowest float or its negative, or infinite.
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
    """Attention's mask for scores of `sizes`: batch, heads, queries and keys."""
    total = total_of(rw, core.scores.masks, sizes, sized)
    # The kernels broadcast a mask over batch and heads only.
    return total and expanded(rw, _with_same_hidden_rows(rw, core, total), sizes[-2:], sized)


def draft_bias(
    rw: Rewriter, core: Core, sizes: Shape, sized: Sequence[Value], axes: int
) -> tuple[Value | None, Value | None]:
    """The same for MultiHeadAttention, with four axes, of which the last `axes` are whole.

    It has no zeros for a wholly hidden row. The second value is the factor that then gives them.
    """
    if (total := total_of(rw, core.scores.masks, sizes, sized)) is None:
        return None, None
    total, factor = reshaped(rw, total, padded(rw.shape(total), len(sizes)), sized), None
    if leaves_rows_to_zero(rw, core):
        if rw.shape(total)[1] != 1:
            raise Decline("a row may be hidden from some heads only")
        is_shown = rw.op.Greater(_row_maximum(rw, total), -math.inf)
        factor = rw.op.Cast(rw.op.Squeeze(is_shown, axes=[1]), to=rw.dtype(total))
        total = rw.op.Where(is_shown, total, 0.0)
    if rw.dtype(total) == DataType.FLOAT:
        total = _far_from_overflow(rw, total, core.scores.floored)
    elif _would_round_scores(rw, total):
        total = rw.op.Sub(total, _row_maximum(rw, total))
    return expanded(rw, total, sizes[-axes:], sized), factor


def leaves_rows_to_zero(rw: Rewriter, core: Core) -> bool:
    """Whether Softmax may give NaN for a row, which the model then replaces by zeros."""
    hiding = [
        mask.factor == -math.inf
        if isinstance(mask, Fill)
        else mask.factor != 1 or _may_hide_rows(rw, mask.value)
        for mask in core.scores.masks
    ]
    return core.zeroes_nan and (any(hiding) or len(hiding) > 1)


def total_of(
    rw: Rewriter, masks: Sequence[Bias | Fill], sizes: Shape, sized: Sequence[Value]
) -> Value | None:
    """What `masks` add to the scores, or None if nothing."""
    total = None
    for mask in masks:
        if isinstance(mask, Fill):
            total = _filled(rw, mask, _aligned(rw, mask, sizes, sized), total)
        elif _magnitude(rw, mask.value):
            bias = _aligned(rw, mask, sizes, sized)
            bias = bias if mask.factor == 1 else rw.op.Mul(bias, mask.factor)
            total = bias if total is None else rw.op.Add(total, bias)
    return total


def _with_same_hidden_rows(rw: Rewriter, core: Core, mask: Value) -> Value:
    """A mask with which Attention gives for wholly masked rows what `core` gives with `mask`."""
    lowest = float(rw.dtype(mask).min)
    if core.scores.floored:
        return _lifted(rw, mask, lowest) or _with_rows_raised(rw, rw.op.Max(mask, lowest), False)
    if core.zeroes_nan and (condition := _as_boolean(rw, mask)):
        return condition
    if rw.dtype(mask) == DataType.FLOAT16:
        is_harmless = not _would_round_scores(rw, mask)
        return mask if is_harmless else rw.op.Sub(mask, _peak(rw, mask, core.zeroes_nan))
    if (core.zeroes_nan or not _may_hide_rows(rw, mask)) and (lifted := _lifted(rw, mask)):
        return lifted
    return _with_rows_raised(rw, mask, core.zeroes_nan)


def _far_from_overflow(rw: Rewriter, mask: Value, floored: bool) -> Value:
    """A float32 mask that gives the same weights, and has no finite number near the lowest."""
    floor = float(rw.dtype(mask).min) if floored else -math.inf
    if lifted := _lifted(rw, mask, floor):
        return lifted
    raised = _with_rows_raised(rw, rw.op.Max(mask, floor) if floored else mask, False)
    return rw.op.Max(raised, 2 * _LIFTED)


def _would_round_scores(rw: Rewriter, mask: Value) -> bool:
    """No float16 is low enough to swallow a score. A kernel would round the scores away."""
    return rw.dtype(mask) == DataType.FLOAT16 and _magnitude(rw, mask) > _HARMLESS_IN_HALF


def _with_rows_raised(rw: Rewriter, mask: Value, keeps_hidden: bool) -> Value:
    """Softmax does not notice a shift of a whole row. A row of minus infinity becomes NaN, unless
    it is to be kept."""
    peak = _peak(rw, mask, keeps_hidden)
    return rw.op.Add(rw.op.Sub(mask, peak), rw.op.Max(peak, _LIFTED))


def _peak(rw: Rewriter, mask: Value, finite: bool) -> Value:
    peak = _row_maximum(rw, mask)
    return rw.op.Max(peak, float(rw.dtype(mask).min)) if finite else peak


def _aligned(rw: Rewriter, mask: Bias | Fill, sizes: Shape, sized: Sequence[Value]) -> Value:
    """The mask's operand, for scores whose leading axes are batch and heads."""
    scores = rw.shape(mask.at)
    shape = padded(rw.shape(mask.value), len(scores))
    if len(scores) <= len(sizes) and padded(scores, len(sizes))[:2] == sizes[:2]:
        return mask.value
    if not without_ones(shape[:-2]):
        return mask.value if rw.rank(mask.value) <= 4 else reshaped(rw, mask.value, shape[-2:])
    full = expanded(rw, mask.value, (*scores[:-2], *shape[-2:]), sized)
    return reshaped(rw, full, (*sizes[:2], *shape[-2:]), sized)


def _filled(rw: Rewriter, fill: Fill, condition: Value, bias: Value | None) -> Value:
    with np.errstate(over="ignore"):
        zero, number = np.array([0, fill.factor]).astype(rw.dtype(fill.at).numpy())
    branches = [bias or rw.value(zero), rw.value(number)]
    return rw.op.Where(condition, *(branches if fill.keeps else reversed(branches)))


def _as_boolean(rw: Rewriter, mask: Value) -> Value | None:
    """The condition, if the mask is 0 where that holds and minus infinity elsewhere."""
    found = rw.match(_BOOLEAN, mask)
    if found is None or rw.shape(found["shown"] or found["hidden"]) != rw.shape(mask):
        return None
    return found["shown"] or rw.op.Not(found["hidden"])


def _lifted(rw: Rewriter, mask: Value, floor: float = -math.inf) -> Value | None:
    """`mask` with `_LIFTED` for its masking number, if it is made with just one."""
    if _magnitude(rw, mask) < -MASKED:
        return mask
    found = _lift(rw, mask, floor)
    return found.mask if found and len(found.levels) <= 1 else None


class _Lifting(NamedTuple):
    mask: Value
    levels: frozenset[float] = frozenset()


@analysis(otherwise=None)
def _lift(rw: Rewriter, mask: Value, node: Node | None, floor: float) -> _Lifting | None:
    if _magnitude(rw, mask) < _SWALLOWED:
        return _Lifting(mask)
    if (array := rw.constant(mask)) is not None:
        floored = np.maximum(array.astype(np.float32), floor)
        is_low = (floored <= _LIFTED) & np.isfinite(floored)
        lifted = rw.value(np.where(is_low, _LIFTED, floored).astype(array.dtype))
        return _Lifting(lifted if is_low.any() else mask, frozenset(floored[is_low].tolist()))
    if floor == -math.inf and rw.match(_MULTIPLE, mask) is not None:
        return _Lifting(rw.op.LeakyRelu(mask, alpha=_LIFTED / _LOWEST), frozenset([_LOWEST]))
    if node is None or node.op_type not in (*REARRANGEMENTS, "Slice", "Where", "Add"):
        return None
    inputs, positions = list(node.inputs), _BOUNDS[node.op_type][0]
    parts = [part for x in inputs[positions] if (part := _lift(rw, x, floor))]
    is_exact = node.op_type != "Add" or min(_magnitude(rw, each) for each in inputs) < _SWALLOWED
    if len(parts) < len(inputs[positions]) or not is_exact:
        return None
    inputs[positions] = [part.mask for part in parts]
    levels = frozenset().union(*(part.levels for part in parts))
    return _Lifting(rw.copy(node, *inputs).outputs[0], levels)


def _may_hide_rows(rw: Rewriter, mask: Value) -> bool:
    """Whether some row may be wholly minus infinity."""
    if (array := rw.constant(mask)) is not None:
        return bool(np.atleast_1d(array == -np.inf).all(axis=-1).any())
    return _magnitude(rw, mask) > float(rw.dtype(mask).max)


def _row_maximum(rw: Rewriter, mask: Value) -> Value:
    return rw.op.ReduceMax(mask, axes=[-1] if rw.rank(mask) else None)


@analysis(otherwise=math.inf)
def _magnitude(rw: Rewriter, x: Value, node: Node | None) -> float:
    """A bound on the elements of `x`."""
    dtype = rw.dtype(x)
    if (array := rw.constant(x)) is not None:
        return max(abs(float(array.min(initial=0))), float(array.max(initial=0)))
    if not dtype.is_floating_point():
        return 1.0 if dtype == DataType.BOOL else 2.0**dtype.bitwidth
    if node is not None and node.op_type == "ConstantOfShape":
        return abs(filling_of(rw, node))
    if node is None or node.op_type not in _BOUNDS:
        return math.inf
    positions, combine = _BOUNDS[node.op_type]
    inputs = [each for each in node.inputs[positions] if each is not None]
    bound = combine([_magnitude(rw, each) for each in inputs])
    return bound if bound <= float(dtype.max) else math.inf
