"""Chains of constant scales and shifts, as at most one of each."""

from functools import reduce

import numpy as np

from graphopt import (
    Array,
    DataType,
    Decline,
    Node,
    Path,
    Pattern,
    Replacement,
    Rewriter,
    Value,
    const,
    exclusive,
    op,
    rule,
    through,
)
from graphopt.toolkit import operand

from ...common.uses import STORED_TWICE, data, is_free_to_change, own
from .affine import Affine, affine, require_no_cancellation, stored
from .fused import movable

# Shifts that cancel by more than this round `x`, which may be their purpose: (x + 2**23) - 2**23.
_MAX_CANCELLATION = 2
_EPSILON = 1e-5
# A scale beyond these makes a mask, and may overflow where the merged one would not.
_LARGEST_SCALE, _LARGEST_HALF_SCALE = 2.0**64, 2.0**12


_EARLIER_STEPS = through(
    exclusive(movable(affine("step", "previous"))), name="earlier", at_least=1, nearest_first=True
)


@rule(movable(affine("last", _EARLIER_STEPS)))
def merge_steps(rw: Rewriter, earlier: Path, last: Affine) -> Replacement:
    """(a x + b) c + d = (a c) x + (b c + d)"""
    y = last.node.outputs[0]
    steps = [*(found["step"] for found in earlier.steps), last]
    merged = reduce(lambda after, step: _composed(step, after, rw.dtype(y)), reversed(steps))
    nodes = [*earlier.nodes, last.node]
    if norms := [node for node in nodes if node.op_type == "BatchNormalization"]:
        result = _as_batch_norm(rw, merged, rw.dtype(operand(norms[-1], 1)))
    elif merged.scales + merged.shifts >= len(nodes):
        return Decline("a scale and a shift are as short as it gets")
    elif all(
        is_free_to_change(rw, v)
        for node in nodes
        for v in node.inputs
        if v and rw.tensor(v) is not None
    ):
        result = _as_mul_and_add(rw, merged)
    else:
        return Decline(STORED_TWICE)
    return (
        result if rw.shape(result) == rw.shape(y) else Decline("a constant is there to broadcast")
    )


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
        if abs(first.scale).max() > (
            _LARGEST_HALF_SCALE if dtype.bitwidth <= 16 else _LARGEST_SCALE
        ):
            raise Decline("the first scale may overflow")
        require_no_cancellation(first.shift * second.scale, dtype)
    merged = second.after(first)
    if abs(second.shift).max() > _MAX_CANCELLATION * abs(merged.shift).max():
        raise Decline("two shifts cancel")
    if np.array_equal(merged.scale, -merged.shift):
        raise Decline("a * x - a is there to cancel near 1, and would round differently")
    return merged


def _as_mul_and_add(rw: Rewriter, step: Affine) -> Value:
    dtype = rw.dtype(step.x)
    scaled = rw.op.Mul(step.x, stored(step.scale, dtype)) if step.scales else step.x
    return rw.op.Add(scaled, stored(step.shift, dtype)) if step.shifts else scaled


def _twice(op_type: str) -> Pattern:
    step = op(op_type)
    return step(exclusive(step("x", own(const("a")))), own(const("b")), name="outer")


@rule(data(_twice("Add") | _twice("Mul")))
def merge_integer_steps(rw: Rewriter, x: Value, a: Array, b: Array, outer: Node) -> Replacement:
    """Integers wrap around, so sums and products can be regrouped even where they overflow."""
    if a.dtype.kind not in "iu" or min(a.size, b.size) != 1:
        return None
    with np.errstate(over="ignore"):
        return rw.copy(outer, x, np.asarray(a + b if outer.op_type == "Add" else a * b)).outputs
