"""An axis of size 1 that views add before some operators, and a Squeeze drops after them.

Attention with a single head is exported so.
"""

import numpy as np

from graphopt import Decline, Node, Replacement, Rewriter, Value, op, rule
from graphopt.toolkit import BROADCASTING, UNARY, VIEWS

from ...common.axes import axis_of, operand
from ...common.permutation import perm_of, transposed
from ...common.reshaping import viewed_as
from ...common.uses import is_free_to_change, require_data, require_unshared

_INDIFFERENT = (*UNARY, *BROADCASTING, "MatMul", "Softmax", "Transpose")
_DEEPEST = 8


@rule(op.Squeeze(op(*_INDIFFERENT), ..., name="squeeze"))
def drop_unit_axis(rw: Rewriter, squeeze: Node) -> Replacement:
    require_data(rw, squeeze.outputs[0])
    x, axes = operand(squeeze), rw.attribute(squeeze, "axes", ())
    if len(axes) != 1 or rw.shape(x)[axes[0]] != 1:
        return None
    return _without_axis(rw, x, axes[0] % rw.rank(x) - rw.rank(x), _DEEPEST)


def _without_axis(rw: Rewriter, value: Value, axis: int, depth: int) -> Value:
    """Draft `value` without a unit axis, counted from the end, in no more nodes than it has."""
    shape = list(rw.shape(value))
    if len(shape) < -axis:
        return value
    del shape[axis]
    if is_free_to_change(rw, value):
        return rw.value(np.squeeze(np.asarray(rw.constant(value)), axis))
    if depth == 0 or (node := rw.producer(value, *VIEWS, *_INDIFFERENT)) is None:
        raise Decline("the axis does not come from a view")
    require_unshared(rw, node)
    if node.op_type in VIEWS:
        return viewed_as(rw, operand(node), tuple(shape))
    if node.op_type == "Transpose":
        perm = list(perm_of(rw, node))
        dropped = perm.pop(axis)
        source = _without_axis(rw, operand(node), dropped - len(perm) - 1, depth - 1)
        return transposed(rw, source, tuple(other - (other > dropped) for other in perm))
    if len(set(node.inputs)) < len(node.inputs):
        raise Decline("an operand is used twice")
    if node.op_type == "MatMul" and (
        axis >= -2 or min(rw.rank(operand(node, at)) for at in (0, 1)) < 2
    ):
        raise Decline("it is not an axis of the batch")
    changes = {"axis": _softmax_axis(rw, node, axis)} if node.op_type == "Softmax" else {}
    count = 1 if node.op_type in UNARY else len(node.inputs)
    inputs = [_without_axis(rw, operand(node, at), axis, depth - 1) for at in range(count)]
    return rw.copy(node, *inputs, **changes).outputs[0]


def _softmax_axis(rw: Rewriter, softmax: Node, dropped: int) -> int:
    own, position = axis_of(rw, softmax), dropped + rw.rank(operand(softmax))
    if own == position:
        raise Decline("the Softmax is over the unit axis")
    return own - (own > position)
