"""Tensors that are repeated, only to be broadcast again."""

import numpy as np

from graphopt import Node, Replacement, Rewriter, Value, op, rule
from graphopt.toolkit import BROADCASTING


@rule(op.Expand(op.Expand("x", "_"), "target", name="node"))
def expand_once(rw: Rewriter, node: Node, x: Value, target: Value) -> Replacement:
    return _if_same_shape(rw, node, rw.op.Expand(x, target))


@rule(op(*BROADCASTING, "Expand")(name="node"))
def broadcast_the_fill_value(rw: Rewriter, node: Node) -> Replacement:
    """A scalar does for a ConstantOfShape where the other operands give the shape."""
    for position, value in enumerate(node.inputs[: 1 if node.op_type == "Expand" else None]):
        if fill := rw.producer(value, "ConstantOfShape"):
            tensor = rw.attribute(fill, "value")
            scalar = np.float32(0) if tensor is None else tensor.numpy().reshape(())
            copy = rw.copy(node, *node.inputs[:position], scalar)
            if (result := _if_same_shape(rw, node, copy.outputs[0])) is not None:
                return result
    return None


def _if_same_shape(rw: Rewriter, node: Node, result: Value) -> Value | None:
    return result if rw.shapes.shape(result) == rw.shape(node.outputs[0]) else None


RULES = [expand_once, broadcast_the_fill_value]
