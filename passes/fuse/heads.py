"""Tensors of batch, heads, length and depth, traced back past the nodes that split the heads."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from graphopt import Decline, Dim, Node, Rewriter, Value, op, through, value
from graphopt.toolkit import REARRANGEMENTS, IndexMap, Loop, exact_quotient

from ..common.reshaping import Shape, reshaped
from .cores import WIDENING, data_readers, scaled
from .features import part_of

# The two forms that the fused operators take, as orders of batch, heads, length and depth.
SPLIT = (0, 1, 2, 3)
PACKED = (0, 2, 1, 3)
Form = tuple[int, ...]

_REGROUPING = op(*REARRANGEMENTS)(value(shape=[...]), ...) | WIDENING | scaled("factor", "previous")
_ANCESTRY = through(_REGROUPING, value(shape=[...]), name="path", nearest_first=True)


class Operand(NamedTuple):
    """A value, and its axes in the order: batch and heads (any number), length, depth."""

    value: Value
    axes: tuple[int, ...]

    def shape(self, rw: Rewriter) -> Shape:
        return tuple(rw.shape(self.value)[axis] for axis in self.axes)


class Ancestor(NamedTuple):
    """A value from which `chain` makes an operand, by rearranging it and scaling it by `factor`.

    If the value is a draft, `start` says where in it lies what the chain starts from.
    """

    value: Value
    chain: tuple[Node, ...]
    factor: float
    start: IndexMap | None = None

    def view(self, rw: Rewriter) -> IndexMap:
        view = self.start or IndexMap.of(rw.shape(self.value))
        for node in self.chain:
            view = view.after(rw, node)
        return view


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
        x = self.ancestor.value
        if not self.lies_as(form):
            stored = self._stored_order(rw)
            x = reshaped(rw, x, self._sizes_in(stored), sized)
            x = rw.op.Transpose(x, perm=[stored.index(axis) for axis in form])
        return reshaped(rw, x, shape_in(form, self.sizes), sized)

    def _private_nodes(self) -> int:
        outputs = [node.outputs[0] for node in reversed(self.ancestor.chain)]
        return len(list(itertools.takewhile(lambda output: data_readers(output) == 1, outputs)))

    def lies_as(self, order: Form) -> bool:
        return order in _orders_with(self.nesting)

    def _sizes_in(self, order: Form) -> Shape:
        return tuple(self.sizes[axis] for axis in order)

    def _stored_order(self, rw: Rewriter) -> Form:
        """All four axes as they lie; those of size 1 where the ancestor has them, if it does."""
        orders = _orders_with(self.nesting)
        return min(orders, key=lambda o: self._sizes_in(o) != rw.shape(self.ancestor.value))


@functools.cache
def _orders_with(nesting: tuple[int, ...]) -> list[Form]:
    orders = itertools.permutations(SPLIT)
    return [order for order in orders if tuple(a for a in order if a in nesting) == nesting]


def shape_in(form: Form, sizes: Shape) -> Shape:
    batch, heads, length, depth = sizes
    return (batch, length, heads * depth) if form == PACKED else sizes


def ancestors(rw: Rewriter, x: Value) -> Iterator[Ancestor]:
    """`x` itself, and then each step back through what only rearranges, widens or scales."""
    for found in rw.matches(_ANCESTRY, x):
        path = found["path"]
        factor = math.prod(step["factor"] or 1.0 for step in path.steps)
        yield Ancestor(path.values[0], path.nodes, factor)


def find_heads(rw: Rewriter, source: Operand, leading: Shape, heads: Dim) -> list[Heads]:
    """Every ancestor of `source` that holds its heads in whole axes, the furthest first.

    `leading` is what the operand's axes before length and depth are broadcast to.
    """
    shape = source.shape(rw)
    sizes = (math.prod(leading) // heads, heads, *shape[-2:])
    found = []
    earlier = list(ancestors(rw, source.value))
    for ancestor in (*earlier, *_unstacked(rw, earlier[-1])):
        with suppress(Decline):
            view = ancestor.view(rw).transposed(source.axes).repeated((*leading, *shape[-2:]))
            axes = view.reshaped(sizes).axes()
            # Neighbouring query heads may share one head; the fused operator repeats it by itself.
            if axes[1] and axes[1][-1].stride == 0:
                axes[1] = axes[1][:-1]
            held = IndexMap.joined(axes)
            found.append(Heads(ancestor, held.shape, tuple(held.nesting())))
    return found[::-1]


def _unstacked(rw: Rewriter, picked: Ancestor) -> Iterator[Ancestor]:
    """A slice of one projection for queries, keys and values, if `picked` is one of the three."""
    if (cut := part_of.of(rw, picked.value)) is None:
        return
    for stacked in list(ancestors(rw, cut.source))[1:]:
        with suppress(Decline, ValueError):
            axes = stacked.view(rw).axes()
            ((count, width),) = axes.pop(cut.axis)
            if not isinstance(count, int) or not isinstance(width, int):
                continue
            (index,) = range(count)[cut.part]
            if rw.shape(stacked.value)[-1] == count * width:
                part = rw.op.Slice(stacked.value, [index * width], [(index + 1) * width], [-1])
                view = IndexMap.joined([_narrowed(a, count, width) for a in axes])
                factor = picked.factor * stacked.factor
                yield Ancestor(part, picked.chain, factor, view.reshaped(rw.shape(picked.value)))


def _narrowed(loops: Sequence[Loop], parts: int, width: int) -> list[Loop]:
    """The same loops, over a source whose rows have been cut to one of their parts."""
    rows = [exact_quotient(loop.stride, parts * width) for loop in loops]
    pairs = zip(loops, rows, strict=True)
    return [loop if count is None else Loop(loop.size, count * width) for loop, count in pairs]
