"""Tensors of batch, heads, length and depth, traced back past the nodes that split the heads."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphopt import Dim, Node, Rewriter, Value

from ..common.axes import operand
from .cores import has_one_data_reader, is_widening, scaling, source_node
from .features import cut_of
from .order import (
    REARRANGEMENTS,
    Order,
    after,
    by_axis,
    contiguous,
    joined,
    narrowed,
    repeated,
    transposed,
)
from .sizes import Shape, reshaped

# The two forms that the fused operators take, as orders of batch, heads, length and depth.
SPLIT = (0, 1, 2, 3)
PACKED = (0, 2, 1, 3)
Form = tuple[int, ...]

_MAX_CHAIN = 12


class Operand(NamedTuple):
    """A value, and its axes in the order: batch and heads (any number), length, depth."""

    value: Value
    axes: tuple[int, ...]

    def shape(self, rw: Rewriter) -> Shape:
        return tuple(rw.shape(self.value)[axis] for axis in self.axes)


class Ancestor(NamedTuple):
    """A value from which `chain` makes an operand, by rearranging it and scaling it by `factor`.

    If the value is a draft, `start` is the order in which it holds what the chain starts from.
    """

    value: Value
    chain: tuple[Node, ...]
    factor: float
    start: Order | None = None

    def order(self, rw: Rewriter) -> Order | None:
        order: Order | None = self.start or contiguous(rw.shape(self.value))
        for node in self.chain:
            order = after(rw, node, order)
        return order


@dataclass(frozen=True)
class Heads:
    """An operand, as an ancestor holds it. `sizes` counts a repeated head once."""

    ancestor: Ancestor
    sizes: Shape
    # The axes that are longer than 1, as they lie in the ancestor, outermost first.
    nesting: tuple[int, ...]

    def cost(self, rw: Rewriter, form: Form) -> int:
        """The nodes that `draft` adds, less those that are then no longer needed."""
        shapes = [rw.shape(self.ancestor.value), shape_in(form, self.sizes)]
        added = int(shapes[0] != shapes[1])
        if not self.lies_as(form):
            stored = self._stored_order(rw)
            added = 1 + (shapes[0] != self._sizes_in(stored)) + (form == PACKED)
        return added - self._private_nodes()

    @property
    def is_private(self) -> bool:
        """Whether only the operand is made from the ancestor's rearrangements."""
        return self._private_nodes() == len(self.ancestor.chain)

    def draft(self, rw: Rewriter, form: Form, sized: Sequence[Value] = ()) -> Value:
        value = self.ancestor.value
        if not self.lies_as(form):
            stored = self._stored_order(rw)
            value = reshaped(rw, value, self._sizes_in(stored), sized)
            value = rw.op.Transpose(value, perm=[stored.index(axis) for axis in form])
        return reshaped(rw, value, shape_in(form, self.sizes), sized)

    def _private_nodes(self) -> int:
        outputs = [node.outputs[0] for node in reversed(self.ancestor.chain)]
        return len(list(itertools.takewhile(has_one_data_reader, outputs)))

    def lies_as(self, order: Form) -> bool:
        return tuple(axis for axis in order if axis in self.nesting) == self.nesting

    def _sizes_in(self, order: Form) -> Shape:
        return tuple(self.sizes[axis] for axis in order)

    def _stored_order(self, rw: Rewriter) -> Form:
        """All four axes as they lie; those of size 1 where the ancestor has them, if it does."""
        orders = filter(self.lies_as, itertools.permutations(SPLIT))
        return min(orders, key=lambda o: self._sizes_in(o) != rw.shape(self.ancestor.value))


def shape_in(form: Form, sizes: Shape) -> Shape:
    batch, heads, length, depth = sizes
    return (batch, length, heads * depth) if form == PACKED else sizes


def ancestors(rw: Rewriter, value: Value) -> Iterator[Ancestor]:
    """`value` itself, and then each step back through what only rearranges, widens or scales."""
    ancestor = Ancestor(value, (), 1.0)
    while rw.shapes.shape(ancestor.value) is not None and len(ancestor.chain) < _MAX_CHAIN:
        yield ancestor
        if (node := ancestor.value.producer()) is None or node.domain:
            return
        if node.op_type in REARRANGEMENTS or is_widening(rw, node):
            value, factor = operand(node), 1.0
        elif scaled := scaling(rw, node):
            value, factor = scaled
        else:
            return
        source_node(rw, ancestor.value)
        ancestor = Ancestor(value, (node, *ancestor.chain), ancestor.factor * factor)


def find_heads(rw: Rewriter, source: Operand, leading: Shape, heads: Dim) -> list[Heads]:
    """Every ancestor of `source` that holds its heads in whole axes, the furthest first.

    `leading` is what the operand's axes before length and depth are broadcast to.
    """
    shape = source.shape(rw)
    sizes = (math.prod(leading) // heads, heads, *shape[-2:])
    found = []
    earlier = list(ancestors(rw, source.value))
    for ancestor in (*earlier, *_unstacked(rw, earlier[-1])):
        order = transposed(ancestor.order(rw), rw.shape(source.value), source.axes)
        axes = by_axis(repeated(order, shape, (*leading, *shape[-2:])), sizes)
        if axes is not None and (held := _held_by(ancestor, axes)) is not None:
            found.append(held)
    return found[::-1]


def _unstacked(rw: Rewriter, picked: Ancestor) -> Iterator[Ancestor]:
    """A slice of one projection for queries, keys and values, if `picked` is one of the three."""
    if (cut := cut_of(rw, picked.value)) is None:
        return
    shape = rw.shape(cut.source)
    for stacked in ancestors(rw, cut.source):
        axes = by_axis(stacked.order(rw), shape)
        if axes is None or len(axes[cut.axis]) != 1 or not stacked.chain:
            continue
        ((count, width),) = axes.pop(cut.axis)
        if not isinstance(count, int) or not isinstance(width, int):
            continue
        indices = range(count)[cut.part]
        if len(indices) == 1 and rw.shape(stacked.value)[-1] == count * width:
            start = indices[0] * width
            part = rw.op.Slice(stacked.value, starts=[start], ends=[start + width], axes=[-1])
            order = joined(narrowed(loops, count * width, width) for loops in axes)
            yield Ancestor(part, picked.chain, picked.factor * stacked.factor, order)


def _held_by(ancestor: Ancestor, axes: list[Order]) -> Heads | None:
    # Neighbouring query heads may share one head; the fused operator repeats it by itself.
    if axes[1] and axes[1][-1].stride == 0:
        axes[1] = axes[1][:-1]
    if any(len(loops) > 1 or (loops and loops[0].stride == 0) for loops in axes):
        return None
    by_stride = {loops[0].stride: axis for axis, loops in enumerate(axes) if loops}
    sizes = tuple(loops[0].size if loops else 1 for loops in axes)
    nesting: list[int] = []
    stride: Dim = 1
    while stride in by_stride:
        nesting.insert(0, by_stride.pop(stride))
        stride *= sizes[nesting[0]]
    return None if by_stride else Heads(ancestor, sizes, tuple(nesting))
