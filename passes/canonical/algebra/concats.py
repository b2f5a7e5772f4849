"""Concats of Concats, and of the pieces of one tensor."""

import itertools

from graphopt import Decline, Node, Replacement, Rewriter, Value, op, rule

from ...common.axes import axis_of, operand
from ...common.uses import require_data
from .slices import single_window, sliced


@rule(op.Concat(name="concat"))
def flatten_concats(rw: Rewriter, concat: Node) -> Replacement:
    """A whole tree at once, from its root, since a step at a time would take quadratic time."""
    require_data(rw, concat.outputs[0])
    outer = rw.sole_consumer(concat.outputs[0])
    if outer and outer.op_type == "Concat" and _is_part_of(rw, concat, outer):
        return None
    parts, pending = [], list(concat.inputs[::-1])
    while pending:
        inner = rw.producer(value := pending.pop(), "Concat")
        if inner and _is_part_of(rw, inner, concat):
            pending += inner.inputs[::-1]
        else:
            parts.append(value)
    return None if parts == list(concat.inputs) else rw.op.Concat(*parts, axis=axis_of(rw, concat))


def _is_part_of(rw: Rewriter, inner: Node, outer: Node) -> bool:
    joined = inner.outputs[0]
    is_private = len(joined.uses()) == 1 and not joined.is_graph_output()
    is_free = inner.graph is outer.graph and not (rw.is_kept(inner) or rw.is_kept(outer))
    return is_private and is_free and not outer.domain and axis_of(rw, inner) == axis_of(rw, outer)


@rule(op.Concat(name="concat"))
def rejoin_split(rw: Rewriter, concat: Node) -> Replacement:
    """All the outputs of a Split, in order, are its input."""
    require_data(rw, concat.outputs[0])
    for position, part in enumerate(concat.inputs):
        split = rw.producer(part, "Split")
        if split is None or part is not split.outputs[0]:
            continue
        end = position + len(split.outputs)
        in_order = tuple(concat.inputs[position:end]) == tuple(split.outputs)
        if in_order and axis_of(rw, split) == axis_of(rw, concat):
            return _with_run_replaced(rw, concat, position, end, operand(split))
    return Decline("it does not undo a Split")


@rule(op.Concat(name="concat"))
def rejoin_slices(rw: Rewriter, concat: Node) -> Replacement:
    """Slices that adjoin in their source, and in the Concat, are one Slice."""
    require_data(rw, concat.outputs[0])
    for position, pair in enumerate(itertools.pairwise(concat.inputs)):
        first, second = (rw.producer(part, "Slice") for part in pair)
        if first is None or second is None or (x := operand(first)) is not operand(second):
            continue
        if any(rw.sole_consumer(piece.outputs[0]) is None for piece in (first, second)):
            continue
        (axis, head), (other_axis, tail) = single_window(rw, first), single_window(rw, second)
        if axis == other_axis == axis_of(rw, concat) and head.stop == tail.start:
            both = range(head.start, tail.stop)
            joined = x if len(both) == rw.shape(x)[axis] else sliced(rw, x, {axis: both})
            return _with_run_replaced(rw, concat, position, position + 2, joined)
    return Decline("no two of its parts adjoin")


def _with_run_replaced(rw: Rewriter, concat: Node, start: int, end: int, joined: Value) -> Value:
    parts = [*concat.inputs[:start], joined, *concat.inputs[end:]]
    return joined if len(parts) == 1 else rw.op.Concat(*parts, axis=axis_of(rw, concat))
