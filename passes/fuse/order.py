"""Where the elements of a tensor lie in the tensor that it was rearranged from.

An order lists nested loops over the source, outermost first, each with a count and a stride; a
stride of 0 repeats. Reshaping leaves the order as it is, so two chains of Reshape, Transpose and
Expand that move the same elements to the same places have the same order.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from graphopt import Dim, Node, Rewriter

from ..common.axes import operand
from ..common.dims import quotient
from ..common.operators import VIEWS
from ..common.permutation import perm_of
from .sizes import Shape, padded

REARRANGEMENTS = (*VIEWS, "Identity", "Transpose", "Expand", "Tile")


class Loop(NamedTuple):
    size: Dim
    stride: Dim


Order = tuple[Loop, ...]


def contiguous(shape: Shape) -> Order:
    return joined([(Loop(math.prod(shape), 1),)])


def joined(axes: Iterable[Order]) -> Order:
    """The order of a tensor with these axes, in the fewest loops."""
    loops: list[Loop] = []
    for loop in (loop for axis in axes for loop in axis if loop.size != 1):
        if loops and loops[-1].stride == loop.size * loop.stride:
            loops[-1] = Loop(loops[-1].size * loop.size, loop.stride)
        else:
            loops.append(loop)
    return tuple(loops)


def by_axis(order: Order | None, shape: Shape) -> list[Order] | None:
    """The loops of each axis of `shape`; None if an axis ends partway through a loop."""
    if order is None:
        return None
    loops = list(order)
    axes: list[Order] = []
    for size in reversed(shape):
        axis: Order = ()
        while size != 1:
            if not loops:
                return None
            loop = loops.pop()
            if (rest := quotient(size, loop.size)) is not None:
                axis, size = (loop, *axis), rest
            elif (outer := quotient(loop.size, size)) is not None:
                loops.append(Loop(outer, loop.stride * size))
                axis, size = (Loop(size, loop.stride), *axis), 1
            else:
                return None
        axes.append(axis)
    return None if loops else axes[::-1]


def transposed(order: Order | None, shape: Shape, perm: Sequence[int]) -> Order | None:
    axes = by_axis(order, shape)
    return None if axes is None else joined(axes[axis] for axis in perm)


def repeated(order: Order | None, shape: Shape, larger: Shape) -> Order | None:
    """The order after each axis has been tiled to the size in `larger`."""
    shape = padded(shape, len(larger))
    if shape == larger:
        return order
    if (axes := by_axis(order, shape)) is None:
        return None
    tiled = []
    for axis, size, new_size in zip(axes, shape, larger, strict=True):
        if (copies := quotient(new_size, size)) is None:
            return None
        tiled.append((Loop(copies, 0), *axis))
    return joined(tiled)


def narrowed(order: Order, width: int, new_width: int) -> Order:
    """The same loops, over a source whose rows have been cut from one width to another."""
    rows = [quotient(loop.stride, width) for loop in order]
    return tuple(
        loop if count is None else Loop(loop.size, count * new_width)
        for loop, count in zip(order, rows, strict=True)
    )


def after(rw: Rewriter, node: Node, order: Order | None) -> Order | None:
    """The order of a node's output, given that of its input. Elementwise nodes keep it."""
    if node.op_type == "Transpose":
        return transposed(order, rw.shape(operand(node)), perm_of(rw, node))
    if node.op_type in ("Expand", "Tile"):
        return repeated(order, rw.shape(operand(node)), rw.shape(node.outputs[0]))
    return order
