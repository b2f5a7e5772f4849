"""Small identities of elementwise operators and reductions."""

import math

import numpy as np

from graphopt import Decline, Node, Replacement, Rewriter, Value, const, op, rule
from graphopt.toolkit import BROADCASTING, FLOATS

from ...common.axes import operand, reduced_axes
from ...common.uses import require_data, require_free_rounding, require_unshared
from .affine import affine_of


@rule(op.Where(op.Not("condition"), "a", "b"))
def swap_choices(rw: Rewriter, condition: Value, a: Value, b: Value) -> Replacement:
    return rw.op.Where(condition, b, a)


@rule(
    op.Add("a", op.Neg("b", name="neg"), name="node")
    | op.Sub("a", op.Neg("b", name="neg"), name="node")
)
def negation_into_sum(rw: Rewriter, a: Value, b: Value, neg: Node, node: Node) -> Replacement:
    require_data(rw, node.outputs[0])
    require_unshared(rw, neg)
    return rw.op.Sub(a, b) if node.op_type == "Add" else rw.op.Add(a, b)


@rule(op.Mul("x", op.Reciprocal("y", name="inverse") | op.Div(1, "y", name="inverse")))
def divide_directly(rw: Rewriter, x: Value, y: Value, inverse: Node) -> Replacement:
    require_unshared(rw, inverse)
    require_free_rounding(inverse.outputs[0])
    return rw.op.Div(x, y) if rw.dtype(y) in FLOATS else None


@rule(op(*BROADCASTING)(name="node"))
def drop_expand_before_broadcast(rw: Rewriter, node: Node) -> Replacement:
    """An operand need not be expanded to sizes that the other operands have."""
    for position, value in enumerate(node.inputs):
        if expand := rw.producer(value, "Expand"):
            result = rw.copy(node, *node.inputs[:position], operand(expand)).outputs[0]
            if rw.shapes.shape(result) == rw.shape(node.outputs[0]):
                return result
    return None


@rule(op("Mul", "Div")(op.ReduceSum("x", ..., name="total"), const(), name="scaling"))
def sum_to_mean(rw: Rewriter, x: Value, total: Node, scaling: Node) -> Replacement:
    require_unshared(rw, total)
    step, axes = affine_of(rw, scaling), reduced_axes(rw, total)
    count = math.prod(rw.shape(x)[axis] for axis in axes)
    if step is None or not step.is_scalar(rw) or not axes or not isinstance(count, int):
        return None
    if abs(step.scale.item() * count - 1) > np.finfo(rw.dtype(x).numpy()).eps:
        return Decline("the factor is not one over the count")
    return rw.op.ReduceMean(x, axes=axes, keepdims=rw.attribute(total, "keepdims"))


@rule(op.Add("x", op.Mul("x", op("Sigmoid", "HardSigmoid")(name="gate"), name="product")))
def factor_gated_residual(rw: Rewriter, x: Value, gate: Node, product: Node) -> Replacement:
    """x + x g = x (g + 1), which goes over `x` once instead of twice where g is small."""
    require_unshared(rw, product)
    require_free_rounding(product.outputs[0])
    (g,) = gate.outputs
    if rw.shape(g).count(1) <= rw.shape(x).count(1):
        return Decline("the gate is as large as what it gates")
    return rw.op.Mul(x, rw.op.Add(g, 1))
