"""What is known about the last axis of a tensor: which features it holds, and which repeat."""

from dataclasses import dataclass, replace

import numpy as np

from graphopt import Decline, Node, Rewriter, Value

from ..algebra.axes import axis_of, operand, sliced_axes
from ..algebra.operators import BROADCASTING, UNARY, VIEWS
from ..algebra.permutation import perm_of
from .sizes import Shape, reshaped

_MAX_DEPTH = 12


@dataclass(frozen=True)
class Features:
    """The entries at `indices` along the last axis of `root`, when that is given `shape`."""

    root: Value
    shape: Shape
    indices: range

    def __getitem__(self, part: slice) -> "Features":
        return replace(self, indices=self.indices[part])

    def draft(self, rw: Rewriter) -> Value:
        whole = reshaped(rw, self.root, self.shape)
        if len(self.indices) == self.shape[-1]:
            return whole
        return rw.op.Slice(whole, starts=[self.indices.start], ends=[self.indices.stop], axes=[-1])


def features_of(rw: Rewriter, value: Value) -> Features:
    """`value` as a part of the widest tensor that it was cut from."""
    node = rw.producer(value, "Slice", "Split", "Gather")
    if node is not None and (part := _cut(rw, node, value)) is not None:
        return features_of(rw, operand(node))[part]
    shape = rw.shape(value)
    if not shape or not isinstance(shape[-1], int):
        raise Decline("the size of a head is not fixed")
    return Features(before_views(rw, value), shape, range(shape[-1]))


def half_of(rw: Rewriter, value: Value) -> Features:
    """Like `features_of`; also for one member of each pair, picked from an axis of size 2."""
    member = features_of(rw, before_views(rw, value))
    *leading, pairs, last = (1, *member.shape)
    if last == 2 and len(member.indices) == 1 and isinstance(pairs, int):
        whole = Features(member.root, (*leading[1:], 2 * pairs), range(2 * pairs))
        member = whole[member.indices.start :: 2]
    shape = (*member.shape[:-1], len(member.indices))
    return member if rw.shape(value) in (shape, (*shape, 1)) else features_of(rw, value)


def before_views(rw: Rewriter, value: Value) -> Value:
    while (view := rw.producer(value, *VIEWS)) and rw.shapes.shape(operand(view)):
        value = operand(view)
    return value


def _cut(rw: Rewriter, node: Node, output: Value) -> slice | None:
    """The part of the last axis that `output` is, if the node cuts along no other."""
    shape = rw.shapes.shape(operand(node))
    if not shape or not isinstance(shape[-1], int):
        return None
    axes = sliced_axes(rw, node) if node.op_type == "Slice" else (axis_of(rw, node),)
    if axes != (len(shape) - 1,):
        return None
    if node.op_type == "Split":
        sizes = [rw.shape(each)[-1] for each in node.outputs[: node.outputs.index(output) + 1]]
        return slice(sum(sizes[:-1]), sum(sizes)) if isinstance(sum(sizes), int) else None
    if node.op_type == "Gather":
        index = rw.constant(node.inputs[1])
        start = None if index is None or index.size != 1 else index.item() % shape[-1]
        return None if start is None else slice(start, start + 1)
    (start,), (end,) = rw.attribute(node, "starts"), rw.attribute(node, "ends")
    (step,) = rw.attribute(node, "steps") or (1,)
    return slice(start, end, step) if step > 0 else None


def is_doubled(rw: Rewriter, value: Value, interleaved: bool, depth: int = _MAX_DEPTH) -> bool:
    """Whether the two halves of the last axis are equal; or, if `interleaved`, each pair."""
    if rw.shape(value)[-1:] in ((), (1,)):
        return True
    if (array := rw.constant(value)) is not None:
        halves = (
            (array[..., ::2], array[..., 1::2]) if interleaved else np.array_split(array, 2, -1)
        )
        return np.array_equal(*halves)
    if not depth or (node := rw.producer(value)) is None:
        return False
    if _doubles(rw, node) and (not interleaved or rw.shape(value)[-1] == 2):
        return True
    if node.op_type in (*UNARY, *BROADCASTING):
        inputs = [each for each in node.inputs if each is not None]
        return all(is_doubled(rw, each, interleaved, depth - 1) for each in inputs)
    return _keeps_doubling(rw, node, interleaved) and is_doubled(
        rw, operand(node), interleaved, depth - 1
    )


def _doubles(rw: Rewriter, node: Node) -> bool:
    if node.op_type not in ("Concat", "Tile", "Expand"):
        return False
    is_twice = rw.shape(node.outputs[0])[-1:] == tuple(2 * n for n in rw.shape(operand(node))[-1:])
    return is_twice and (node.op_type != "Concat" or len(set(node.inputs)) == 1)


def _keeps_doubling(rw: Rewriter, node: Node, interleaved: bool) -> bool:
    if node.op_type not in (*VIEWS, "Expand", "Transpose", "Slice", "Gather"):
        return False
    before, last = rw.shape(operand(node)), rw.rank(operand(node)) - 1
    if node.op_type == "Transpose":
        return perm_of(rw, node)[-1] == last
    if node.op_type == "Slice":
        return last not in sliced_axes(rw, node)
    if node.op_type == "Gather":
        return axis_of(rw, node) != last
    return before[-1:] == rw.shape(node.outputs[0])[-1:] or (interleaved and before[-1:] == (2,))
