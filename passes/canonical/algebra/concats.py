"""Concats of Concats, and of the pieces of one tensor."""

from collections.abc import Sequence

from graphopt import Decline, Node, Replacement, Rewriter, Value, attr, exclusive, op, rule
from graphopt.toolkit import axis_of

from ...common.uses import data
from .slices import single_window, sliced


@rule(data(op.Concat(name="concat")))
def flatten_concats(rw: Rewriter, concat: Node) -> Replacement:
    """A whole tree at once, from its root, since a step at a time would take quadratic time."""
    outer = rw.sole_consumer(concat.outputs[0])
    if outer and outer.op_type == "Concat" and _is_part_of(rw, concat, outer):
        return None
    parts, pending = [], list(concat.inputs[::-1])
    while pending:
        inner = rw.producer(part := pending.pop(), "Concat")
        if inner and _is_part_of(rw, inner, concat):
            pending += inner.inputs[::-1]
        else:
            parts.append(part)
    if parts == list(concat.inputs):
        return Decline("no part is a Concat along its axis that only it reads")
    return rw.op.Concat(*parts, axis=axis_of(rw, concat))


def _is_part_of(rw: Rewriter, inner: Node, outer: Node) -> bool:
    joined = inner.outputs[0]
    is_private = len(joined.uses()) == 1 and not joined.is_graph_output()
    is_free = inner.graph is outer.graph and not (rw.is_kept(inner) or rw.is_kept(outer))
    return is_private and is_free and not outer.domain and axis_of(rw, inner) == axis_of(rw, outer)


_AXIS = attr("axis")


@rule(
    data(
        op.Concat(..., op.Split("x", ..., name="split", axis=_AXIS), ..., name="concat", axis=_AXIS)
    )
)
def rejoin_split(rw: Rewriter, x: Value, split: Node, concat: Node) -> Replacement:
    """All the outputs of a Split, in order, are its input."""
    return _with_run_replaced(rw, concat, split.outputs, x)


_PIECES = [exclusive(op.Slice("x", ..., name=name)) for name in ("first", "second")]


@rule(data(op.Concat(..., *_PIECES, ..., name="concat", axis=_AXIS)))
def rejoin_slices(
    rw: Rewriter, x: Value, first: Node, second: Node, concat: Node, axis: int
) -> Replacement:
    """Slices that adjoin in their source, and in the Concat, are one Slice."""
    (head_axis, head), (tail_axis, tail) = single_window(rw, first), single_window(rw, second)
    if not head_axis == tail_axis == axis or head.stop != tail.start:
        return Decline("the Slices do not adjoin")
    both = range(head.start, tail.stop)
    joined = x if len(both) == rw.shape(x)[axis] else sliced(rw, x, {axis: both})
    return _with_run_replaced(rw, concat, [*first.outputs, *second.outputs], joined)


def _with_run_replaced(rw: Rewriter, concat: Node, run: Sequence[Value], joined: Value) -> Value:
    inputs = concat.inputs
    for start, part in enumerate(inputs):
        if part is run[0] and list(inputs[start : start + len(run)]) == list(run):
            parts = [*inputs[:start], joined, *inputs[start + len(run) :]]
            return joined if len(parts) == 1 else rw.op.Concat(*parts, axis=axis_of(rw, concat))
    raise Decline("it does not take all the pieces in order")
