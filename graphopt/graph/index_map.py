"""Which element of a source each element of a tensor is, for sizes that are symbols.

A map lists nested loops over the source, outermost first, each with a count and a stride; a stride
of 0 repeats. Chains of nodes that move the same elements to the same places have equal maps.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from graphopt.graph.decline import Decline
from graphopt.graph.operators import VIEWS
from graphopt.graph.reader import Reader
from graphopt.graph.shapes import Dim, exact_quotient

REARRANGEMENTS = (*VIEWS, "Identity", "Transpose", "Expand", "Tile")


class Loop(NamedTuple):
    size: Dim
    stride: Dim


Loops = tuple[Loop, ...]


@dataclass(frozen=True)
class IndexMap:
    """An operation that no map can express raises `Decline`."""

    shape: tuple[Dim, ...]
    loops: Loops
    offset: Dim = 0

    @staticmethod
    def of(shape: Sequence[Dim]) -> "IndexMap":
        """The whole source, in its own order."""
        return IndexMap.joined([[Loop(math.prod(shape), 1)]]).reshaped(shape)

    @staticmethod
    def joined(axes: Iterable[Sequence[Loop]], offset: Dim = 0) -> "IndexMap":
        """The map with these loops on each axis."""
        shape: list[Dim] = []
        loops: list[Loop] = []
        for axis in axes:
            shape.append(math.prod(loop.size for loop in axis))
            for size, stride in (loop for loop in axis if loop.size != 1):
                is_continued = loops and loops[-1].stride == size * stride
                loops.append(Loop(size * loops.pop().size if is_continued else size, stride))
        return IndexMap(tuple(shape), tuple(loops), offset)

    @property
    def is_in_order(self) -> bool:
        return self.offset == 0 and [loop.stride for loop in self.loops] in ([], [1])

    def axes(self) -> list[Loops]:
        """The loops of each axis."""
        loops, axes = list(self.loops), list[Loops]()
        for size in reversed(self.shape):
            axis: Loops = ()
            while size != 1 and loops:
                loop = loops.pop()
                if size != 0 and (rest := exact_quotient(size, loop.size)) is not None:
                    axis, size = (loop, *axis), rest
                else:
                    loops.append(Loop(_quotient(loop.size, size), loop.stride * size))
                    axis, size = (Loop(size, loop.stride), *axis), 1
            axes.append(axis)
        if loops or tuple(math.prod(n for n, _ in axis) for axis in axes[::-1]) != self.shape:
            raise Decline("the sizes are not known to match")
        return axes[::-1]

    def strides(self) -> list[Dim]:
        """The step along each axis, which is 0 on those of length 1."""
        if any(len(axis) > 1 for axis in self.axes()):
            raise Decline("an axis is not evenly spaced")
        return [axis[0].stride if axis else 0 for axis in self.axes()]

    def nesting(self) -> list[int]:
        """The axes longer than 1 as they lie in the source, outermost first, with no gaps."""
        waiting = {axis: step for axis, step in enumerate(self.strides()) if self.shape[axis] != 1}
        order: list[int] = []
        while waiting:
            stride = math.prod(self.shape[axis] for axis in order)
            if (inner := next((a for a, step in waiting.items() if step == stride), None)) is None:
                raise Decline("the axes repeat or skip elements")
            order.insert(0, inner)
            del waiting[inner]
        return order

    def reshaped(self, shape: Sequence[Dim]) -> "IndexMap":
        return replace(self, shape=tuple(shape))

    def transposed(self, perm: Sequence[int]) -> "IndexMap":
        if list(perm) == sorted(perm):
            return self
        axes = self.axes()
        return IndexMap.joined((axes[axis] for axis in perm), self.offset)

    def repeated(self, shape: Sequence[Dim]) -> "IndexMap":
        """With each axis tiled to its size in `shape`, which may have more axes in front."""
        padded = self.reshaped((1,) * (len(shape) - len(self.shape)) + self.shape)
        if padded.shape == tuple(shape):
            return padded
        triples = zip(padded.axes(), padded.shape, shape, strict=True)
        tiled = ((Loop(_quotient(new, old), 0), *axis) for axis, old, new in triples)
        return IndexMap.joined(tiled, self.offset)

    def sliced(self, axis: int, start: Dim, count: Dim, step: int = 1) -> "IndexMap":
        if (start, count, step) == (0, self.shape[axis], 1):
            return self
        axes = self.axes()
        if len(axes[axis]) > 1:
            raise Decline("an axis is not evenly spaced")
        stride = axes[axis][0].stride if axes[axis] else 0
        axes[axis] = (Loop(count, stride * step),)
        return IndexMap.joined(axes, self.offset + start * stride)

    def after(self, rw: Reader, node: ir.Node) -> "IndexMap":
        """The map of the output of `node`, which is elementwise or one of `REARRANGEMENTS`."""
        if node.op_type == "Transpose":
            return self.transposed(rw.attribute(node, "perm") or range(len(self.shape))[::-1])
        shape = rw.shape(node.outputs[0])
        return self.repeated(shape) if node.op_type in ("Expand", "Tile") else self.reshaped(shape)


def _quotient(size: Dim, divisor: Dim) -> Dim:
    if size == divisor:
        return 1
    if size == 0 or (quotient := exact_quotient(size, divisor)) is None:
        raise Decline("a view cuts across the axes")
    return quotient
