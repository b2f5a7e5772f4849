"""An axis of size 1 that views add before some operators, and a Squeeze drops after them.

Attention with a single head is exported so.
"""

from functools import partial

import numpy as np

from graphopt import Decline, Node, Replacement, Rewriter, Value, op, rule
from graphopt.toolkit import VIEWS, operand

from ...common.cone import Member, cone, redraft
from ...common.reshaping import viewed_as
from ...common.uses import data, is_free_to_change


@rule(data(op.Squeeze("x", ..., name="squeeze")))
def drop_unit_axis(rw: Rewriter, x: Value, squeeze: Node) -> Replacement:
    axes = rw.attribute(squeeze, "axes", ())
    if len(axes) != 1 or rw.shape(x)[axes[0]] != 1:
        return None
    members = cone(rw, squeeze, axes[0] % rw.rank(x), _does_without)
    return redraft(rw, members, partial(_without_axis, rw), drops_axis=True) if members else None


def _does_without(member: Member) -> bool:
    node, crossing, axis, _ = member
    if node.op_type == "Transpose":
        return True
    is_named = any(
        crossing.inputs[0][at] is axis for each in crossing.named.values() for at in each
    )
    is_of_a_matrix = node.op_type == "MatMul" and axis in crossing.outputs[0][-2:]
    return axis.group is not None and not (is_named or is_of_a_matrix or node.op_type in VIEWS)


def _without_axis(rw: Rewriter, value: Value, axis: int) -> Value:
    """Draft `value` without a unit axis, in no more nodes than it has."""
    if is_free_to_change(rw, value):
        return rw.value(np.squeeze(np.asarray(rw.constant(value)), axis))
    if (view := rw.producer(value, *VIEWS)) is None or rw.sole_consumer(value) is None:
        raise Decline("the axis does not come from a view of its own")
    shape = rw.shape(value)
    return viewed_as(rw, operand(view), shape[:axis] + shape[axis + 1 :])
