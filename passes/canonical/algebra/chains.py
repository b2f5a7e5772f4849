"""Chains of constant scales and shifts, as at most one of each."""

import numpy as np

from graphopt import Array, DataType, Decline, Node, Replacement, Rewriter, Value, const, op, rule

from ...common.axes import operand
from ...common.uses import is_free_to_change, require_data, require_unshared
from .affine import AFFINE, Affine, require_no_cancellation, stored
from .fused import movable_affine

# Shifts that cancel by more than this round `x`, which may be their purpose: (x + 2**23) - 2**23.
_MAX_CANCELLATION = 2
_EPSILON = 1e-5


@rule(op(*AFFINE)(name="last"))
def merge_steps(rw: Rewriter, last: Node) -> Replacement:
    if (merged := movable_affine(rw, last)) is None:
        return None
    nodes = [last]
    while len(nodes) < 3 and rw.sole_consumer(merged.x):
        node = rw.producer(merged.x)
        if node is None or (step := movable_affine(rw, node)) is None:
            break
        nodes.append(node)
        merged = _composed(step, merged, rw.dtype(step.x))
        if norms := [node for node in nodes if node.op_type == "BatchNormalization"]:
            result = _as_batch_norm(rw, merged, rw.dtype(operand(norms[0], 1)))
        elif merged.scales + merged.shifts < len(nodes):
            _require_own_constants(rw, nodes)
            result = _as_mul_and_add(rw, merged)
        else:
            continue
        if rw.shape(result) != rw.shape(last.outputs[0]):
            return Decline("a constant is there to broadcast")
        return result
    return None


def _as_batch_norm(rw: Rewriter, step: Affine, dtype: DataType) -> Value:
    """Draft `step` as a BatchNormalization with constants of `dtype`."""
    shape = rw.shape(step.x)
    if len(shape) < 2 or not isinstance(channels := shape[1], int):
        raise Decline("the number of channels is not known")
    step = step.along(1 - len(shape), channels)
    constants = (
        step.scale * np.sqrt(1 + _EPSILON),
        step.shift,
        np.zeros(channels),
        np.ones(channels),
    )
    return rw.op.BatchNormalization(
        step.x, *(stored(c, dtype) for c in constants), epsilon=_EPSILON
    )


def _composed(first: Affine, second: Affine, dtype: DataType) -> Affine:
    constants = (first.scale, first.shift, second.scale, second.shift)
    size = np.prod(np.broadcast_shapes(*(constant.shape for constant in constants)))
    if size > max(constant.size for constant in constants):
        raise Decline("the merged constants would be larger")
    if second.scales:
        require_no_cancellation(first.shift * second.scale, dtype)
    merged = second.after(first)
    if abs(second.shift).max() > _MAX_CANCELLATION * abs(merged.shift).max():
        raise Decline("two shifts cancel")
    if np.array_equal(merged.scale, -merged.shift):
        raise Decline("a * x - a is there to cancel near 1, and would round differently")
    return merged


def _require_own_constants(rw: Rewriter, nodes: list[Node]) -> None:
    constants = [v for node in nodes for v in node.inputs if v and rw.tensor(v) is not None]
    if not all(is_free_to_change(rw, constant) for constant in constants):
        raise Decline("a shared constant would have to be stored twice")


def _as_mul_and_add(rw: Rewriter, step: Affine) -> Value:
    value, dtype = step.x, rw.dtype(step.x)
    if step.scales:
        value = rw.op.Mul(value, stored(step.scale, dtype))
    if step.shifts:
        value = rw.op.Add(value, stored(step.shift, dtype))
    return value


@rule(
    op.Add(op.Add("x", const("a"), name="inner"), const("b"), name="outer")
    | op.Mul(op.Mul("x", const("a"), name="inner"), const("b"), name="outer")
)
def merge_integer_steps(
    rw: Rewriter, x: Value, a: Array, b: Array, inner: Node, outer: Node
) -> Replacement:
    """Integers wrap around, so sums and products can be regrouped even where they overflow."""
    if a.dtype.kind not in "iu" or min(a.size, b.size) != 1:
        return None
    require_data(rw, outer.outputs[0])
    require_unshared(rw, inner)
    _require_own_constants(rw, [inner, outer])
    with np.errstate(over="ignore"):
        return rw.copy(outer, x, np.asarray(a + b if outer.op_type == "Add" else a * b)).outputs
