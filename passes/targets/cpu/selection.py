"""A Gather or Slice moved above the work whose results it throws away.

A classifier reads one token of its last layer, so that layer's feed-forward part, and all of its
attention but the keys and values, is needed for this token only.
"""

from collections.abc import Callable

from graphopt import (
    Decline,
    Node,
    Pass,
    Phase,
    Replacement,
    Rewriter,
    Value,
    at_least,
    op,
    rule,
    value,
)
from graphopt.toolkit import Way, axis_of, operand, sliced_axes

from ...common.cone import Member, cone, redraft

_COSTLY = ("MatMul", "Attention")
_BY_ROW = op.GatherND("x", value("indices", shape=("_", 1, 1)), batch_dims=1, name="gather")


@rule(op.Gather("x", "indices", name="gather") | _BY_ROW)
def hoist_gather(rw: Rewriter, x: Value, indices: Value, gather: Node) -> Replacement:
    if gather.op_type == "GatherND":
        return _hoisted_by_row(rw, x, indices, gather)
    index = rw.tensor(indices)
    if index is None or index.size != 1 or len(index.shape) > 1:
        return None
    axis = axis_of(rw, gather)
    if rw.shape(x)[axis] == 1:
        return None
    position = index.numpy().reshape(1)
    selected = _hoisted(rw, gather, axis, lambda v, at: rw.op.Gather(v, position, axis=at))
    return selected if len(index.shape) else rw.op.Squeeze(selected, axes=[axis])


@rule(op.Slice("x", ..., name="cut"))
def hoist_slice(rw: Rewriter, x: Value, cut: Node) -> Replacement:
    if len(axes := sliced_axes(rw, cut)) != 1:
        return None
    axis = axes[0]
    # Another operator may refuse an empty tensor, so the slice must be known not to be one.
    kept = rw.shape(cut.outputs[0])[axis]
    bounds = {name: rw.attribute(cut, name) for name in ("starts", "ends", "steps")}
    if kept == rw.shape(x)[axis] or not (at_least(kept, 1) or _takes_an_end(**bounds)):
        return None
    return _hoisted(rw, cut, axis, lambda v, at: rw.op.Slice(v, axes=[at], **bounds))


def _hoisted_by_row(rw: Rewriter, x: Value, places: Value, gather: Node) -> Replacement:
    """One token of each row, at a place of the row's own."""
    leading = rw.shape(x)[:2]

    def is_by_row(member: Member) -> bool:
        operands = ((operand(member.node, at), own) for at, own in member.along.items())
        own_batch = member.crossing.outputs[0][0]
        is_whole = all(own == 1 and rw.shape(each)[:2] == leading for each, own in operands)
        return is_whole and member.axis.group is not None and own_batch.way is Way.PLACEWISE

    if leading[1] == 1:
        return None
    return _hoisted(rw, gather, 1, lambda v, _: rw.op.GatherND(v, places, batch_dims=1), is_by_row)


def _takes_an_end(starts: tuple[int], ends: tuple[int], steps: tuple[int] | None) -> bool:
    """Whether the slice is [:n] or [-n:], which is empty only if its input is."""
    forwards = steps is None or steps[0] > 0
    return forwards and (starts[0] == 0 < ends[0] or (starts[0] < 0 and ends[0] >= 2**31 - 1))


def _takes_any_length(member: Member) -> bool:
    return member.axis.group is not None or member.node.op_type == "Attention"


def _hoisted(
    rw: Rewriter,
    selector: Node,
    axis: int,
    select: Callable[[Value, int], Value],
    admits: Callable[[Member], bool] = _takes_any_length,
) -> Value:
    members = cone(rw, selector, axis, admits)
    if not any(member.node.op_type in _COSTLY for member in members):
        raise Decline("no matrix product would shrink")
    return redraft(rw, members, select)


HOIST_SELECTION = Pass(
    "hoist-selection",
    [hoist_gather, hoist_slice],
    description="Move a Gather or Slice of tokens above the layers that work token by token",
    phase=Phase.LAYOUT,
)
