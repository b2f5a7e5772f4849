"""Transposes that are next to each other, or do nothing."""

from graphopt import Decline, Node, Replacement, Rewriter, Value, op, rule
from graphopt.toolkit import perm_of

from ...common.permutation import permute, transposed


@rule(op.Transpose("x", name="transpose"))
def drop_idle_transpose(rw: Rewriter, x: Value, transpose: Node) -> Replacement:
    perm, shape = perm_of(rw, transpose), rw.shapes.shape(x)
    moved = [axis for axis, source in enumerate(perm) if axis != source]
    if not moved or (shape is not None and all(shape[axis] == 1 for axis in moved)):
        return x
    return Decline("it moves data")


@rule(op.Transpose(op.Transpose("x", name="inner"), name="outer"))
def merge_transposes(rw: Rewriter, x: Value, inner: Node, outer: Node) -> Replacement:
    return transposed(rw, x, permute(perm_of(rw, inner), perm_of(rw, outer)))
