"""A Gather or Slice moved above the work whose results it throws away.

A classifier reads one token of its last layer, so that layer's feed-forward part, and all of its
attention but the keys and values, is needed for this token only.
"""

from collections.abc import Callable

from graphopt import Decline, Node, Pass, Phase, Replacement, Rewriter, Value, at_least, op, rule
from graphopt.toolkit import axis_of, sliced_axes

from ...common.cone import Member, cone, redraft

_COSTLY = ("MatMul", "Attention")


@rule(op.Gather("x", "indices", name="gather"))
def hoist_gather(rw: Rewriter, x: Value, indices: Value, gather: Node) -> Replacement:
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


def _takes_an_end(starts: tuple[int], ends: tuple[int], steps: tuple[int] | None) -> bool:
    """Whether the slice is [:n] or [-n:], which is empty only if its input is."""
    forwards = steps is None or steps[0] > 0
    return forwards and (starts[0] == 0 < ends[0] or (starts[0] < 0 and ends[0] >= 2**31 - 1))


def _hoisted(
    rw: Rewriter, selector: Node, axis: int, select: Callable[[Value, int], Value]
) -> Value:
    members = cone(rw, selector, axis, _takes_any_length)
    if not any(member.node.op_type in _COSTLY for member in members):
        raise Decline("no matrix product would shrink")
    return redraft(rw, members, select)


def _takes_any_length(member: Member) -> bool:
    return member.axis.group is not None or member.node.op_type == "Attention"


HOIST_SELECTION = Pass(
    "hoist-selection",
    [hoist_gather, hoist_slice],
    description="Move a Gather or Slice of tokens above the layers that work token by token",
    phase=Phase.LAYOUT,
)
