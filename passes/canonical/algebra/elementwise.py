"""Small identities of elementwise operators and reductions."""

import math

import numpy as np

from graphopt import Decline, Node, Replacement, Rewriter, Value, exclusive, op, rule, value
from graphopt.toolkit import BROADCASTING, FLOATS, reduced_axes

from ...common.uses import data, free_to_round
from .affine import factor


@rule(op.Where(op.Not("condition"), "a", "b"))
def swap_choices(rw: Rewriter, condition: Value, a: Value, b: Value) -> Replacement:
    return rw.op.Where(condition, b, a)


@rule(data(op("Add", "Sub")("a", exclusive(op.Neg("b")), name="node")))
def negation_into_sum(rw: Rewriter, a: Value, b: Value, node: Node) -> Replacement:
    return rw.op.Sub(a, b) if node.op_type == "Add" else rw.op.Add(a, b)


_DIVISOR = value("y", dtype=FLOATS)


@rule(op.Mul("x", exclusive(free_to_round(op.Reciprocal(_DIVISOR) | op.Div(1, _DIVISOR)))))
def divide_directly(rw: Rewriter, x: Value, y: Value) -> Replacement:
    return rw.op.Div(x, y)


@rule(op(*BROADCASTING)(..., value("expanded", op.Expand("x", "_")), ..., name="node"))
def drop_expand_before_broadcast(
    rw: Rewriter, x: Value, expanded: Value, node: Node
) -> Replacement:
    """An operand need not be expanded to sizes that the other operands have."""
    (result,) = rw.copy(node, *node.inputs[: node.inputs.index(expanded)], x).outputs
    if rw.shapes.shape(result) != rw.shape(node.outputs[0]):
        return Decline("no other operand has the expanded sizes")
    return result


@rule(factor("k", exclusive(op.ReduceSum("x", ..., name="total"))))
def sum_to_mean(rw: Rewriter, x: Value, total: Node, k: float) -> Replacement:
    axes = reduced_axes(rw, total)
    count = math.prod(rw.shape(x)[axis] for axis in axes)
    if not axes or not isinstance(count, int):
        return Decline("the count is not known")
    if abs(k * count - 1) > np.finfo(rw.dtype(x).numpy()).eps:
        return Decline("the factor is not one over the count")
    return rw.op.ReduceMean(x, axes=axes, keepdims=rw.attribute(total, "keepdims"))


@rule(op.Add("x", exclusive(free_to_round(op.Mul("x", value("g", op("Sigmoid", "HardSigmoid")))))))
def factor_gated_residual(rw: Rewriter, x: Value, g: Value) -> Replacement:
    """x + x g = x (g + 1), which goes over `x` once instead of twice where g is small."""
    if rw.shape(g).count(1) <= rw.shape(x).count(1):
        return Decline("the gate is as large as what it gates")
    return rw.op.Mul(x, rw.op.Add(g, 1))
