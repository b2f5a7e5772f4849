"""What attention adds to its scores that is known before the first layer runs.

Nothing here has to understand a mask. The result tests the mask's own numbers in each run, so it
holds for windows, for position biases, and for a caller whose mask has a 2 in it.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial, reduce
from typing import NamedTuple

import numpy as np

from graphopt import DataType, Decline, Dim, Node, Rewriter, Value, analysis, op, through
from graphopt.toolkit import (
    PRODUCTS,
    VIEWS,
    axis_of,
    exact_quotient,
    operand,
    reduced_axes,
    upstream,
)

from ..common.reshaping import padded, reshaped
from .score_bound import score_bound

# A float32 score vanishes beside this. The least number that a model may mean as a mask follows.
_SWALLOWING, _LEAST_MASK = 2.0**90, 1e3
# How far down a key counts as hidden, and as seen, as shares of the masking number.
_HIDDEN, _SEEN = 0.95, 0.02
_UNDERFLOW = 104  # exp(-104) is 0 in float32.
_MIXING = (*PRODUCTS, "Einsum", "Attention")
_EXPANDED = through(op.Expand(), "x")


class Mask(NamedTuple):
    """`bias` has the axes batch, heads, queries and keys.

    A key at `hidden` or below gets no weight from a query that has one above `seen`.
    """

    bias: Value
    hidden: float
    seen: float


def sources(values: Iterable[Value]) -> tuple[list[Node], list[Value]]:
    """The nodes behind the data of `values`, and the inputs, constants and sizes they start at."""

    def holds_data(value: Value) -> bool:
        return (node := value.producer()) is not None and node.op_type not in ("Shape", "Size")

    return upstream(values, holds_data)


def unexpanded(rw: Rewriter, value: Value) -> Value:
    found = rw.match(_EXPANDED, value)
    return found["x"] if found else value


@analysis(otherwise=Decline("the scores are out of reach"))
def _peeled(
    rw: Rewriter, x: Value, node: Node | None, peel: Callable[..., Value | None], rank: int
) -> Value | None:
    return peel(x, node, rank)


class Masks:
    """`found` has the masks that follow from inputs with `batch` rows, by the node that obeys them.

    activations: the values that come after a product. All others are known ahead of the layers.
    weak: the nodes whose mask is not low enough to hide every score, with its number.
    """

    def __init__(self, rw: Rewriter, batch: Dim) -> None:
        self._rw, self._batch = rw, batch
        self.activations: set[Value] = set()
        self.found: dict[Node, Mask] = {}
        self.weak: dict[Node, float] = {}
        # Layers that share a mask share what is drafted from it.
        self._draft = cache(lambda op_type, *inputs: rw.node(op_type, *inputs).outputs[0])
        self._in_four_axes = cache(self._arranged)
        self._as_float = cache(lambda x: rw.op.Cast(x, to=int(DataType.FLOAT)))
        self._zero = cache(lambda dtype: rw.value(np.zeros((), dtype.numpy())))
        for node in rw.graph:
            is_opaque = node.domain or node.op_type in ("If", "Loop", "Scan")
            if is_opaque or node.op_type in _MIXING or not self.activations.isdisjoint(node.inputs):
                self.activations.update(node.outputs)
            if not node.domain and node.op_type in ("Attention", "Softmax", "ReduceMax"):
                try:
                    self._note(node)
                except Decline:
                    continue

    def inputs_of(self, values: Iterable[Value]) -> set[Value]:
        return {leaf for leaf in sources(values)[1] if leaf.is_graph_input()}

    def _note(self, node: Node) -> None:
        rw = self._rw
        if node.op_type != "Attention":
            added, rank = operand(node), rw.rank(operand(node))
            axes = [axis_of(rw, node)] if node.op_type == "Softmax" else reduced_axes(rw, node)
            is_plain = list(axes) == [rank - 1] and rw.rank(node.outputs[0]) == rank
            is_plain = is_plain and added in self.activations
            is_plain = is_plain and self._has_rows(rw.shape(added))
        elif len(node.inputs) == 4 and node.inputs[3]:
            added, rank = node.inputs[3], 4
            is_plain = len(node.outputs) == 1 and not rw.attribute(node, "is_causal")
            is_plain = is_plain and rw.shape(operand(node, 1))[0] == self._batch
        else:
            return
        if not is_plain or (bias := self._known_part(added, rank)) is None:
            return
        if rw.shape(bias)[0] != self._batch or rw.shape(bias)[-1] == 1:
            return
        if not self.inputs_of([bias]):
            return
        if rw.dtype(bias) == DataType.BOOL:
            self.found[node] = Mask(self._as_float(bias), 0.5, 0.5)
        elif depth := min(self._masking_number(bias), _SWALLOWING):
            gap = (_HIDDEN - _SEEN) * depth - _UNDERFLOW
            if depth == _SWALLOWING or 2 * score_bound(rw, node) < gap:
                single = bias if rw.dtype(bias) == DataType.FLOAT else self._as_float(bias)
                self.found[node] = Mask(single, -_HIDDEN * depth, -_SEEN * depth)
            else:
                self.weak[node] = -depth

    def _known_part(self, x: Value, rank: int) -> Value | None:
        """`x` without its scores, or None if that leaves nothing. `x` is broadcast to `rank`."""
        found: Value | Decline | None = _peeled(self._rw, x, self._peel, rank)
        if isinstance(found, Decline):
            raise Decline(found.reason)
        return found

    def _peel(self, x: Value, node: Node | None, rank: int) -> Value | None:
        rw = self._rw
        if x not in self.activations:
            return self._in_four_axes(unexpanded(rw, x), rank)
        op_type = node.op_type if node else ""
        if node and op_type in ("Add", "Sum"):
            parts = (self._known_part(each, rank) for each in node.inputs if each)
            known = [part for part in parts if part]
            return reduce(partial(self._draft, "Add"), known) if known else None
        if node and op_type == "Where" and operand(node) not in self.activations:
            shown = self._in_four_axes(unexpanded(rw, operand(node)), rank)
            zero = self._zero(rw.dtype(x))
            parts = (self._known_part(operand(node, at), rank) or zero for at in (1, 2))
            return self._draft("Where", shown, *parts)
        if node and op_type in VIEWS and rw.rank(x) == rank:
            before = rw.shape(operand(node))
            if before[-2:] == rw.shape(x)[-2:] and self._has_rows(before):
                return self._known_part(operand(node), len(before))
        if node and (op_type == "Expand" or (op_type == "Sub" and self._is_peak(node.inputs[1]))):
            return self._known_part(operand(node), rank)
        if not self._is_peak(x) and self._masking_number(x):
            raise Decline("a mask is mixed into the scores")
        return None

    def _is_peak(self, x: Value | None) -> bool:
        """Whether `x` shifts whole rows of scores, which changes no weight."""
        return x is not None and x in self.activations and self._rw.shape(x)[-1:] == (1,)

    def _has_rows(self, shape: tuple[Dim, ...]) -> bool:
        """Whether scores of this shape start with the batch, alone or together with the heads."""
        if len(shape) == 3:
            return isinstance(exact_quotient(shape[0], self._batch), int)
        return len(shape) == 4 and shape[0] == self._batch

    def _arranged(self, x: Value, rank: int) -> Value:
        *leading, queries, keys = shape = padded(self._rw.shape(x), rank)
        if rank == 3:
            heads = exact_quotient(leading[0], self._batch)
            shape = (1, *shape) if heads is None else (self._batch, heads, queries, keys)
        return reshaped(self._rw, x, shape)

    def _masking_number(self, x: Value) -> float:
        """The size of the mildest one that goes into `x` since the last product, or 0."""
        rw = self._rw

        def is_inner(value: Value) -> bool:
            node = value.producer()
            is_float = (dtype := rw.shapes.dtype(value)) is not None and dtype.is_floating_point()
            return is_float and node is not None and node.op_type not in (*_MIXING, "Constant")

        nodes, leaves = upstream([x], is_inner)
        fillings = (rw.attribute(n, "value") for n in nodes if n.op_type == "ConstantOfShape")
        tensors = filter(None, [*map(rw.tensor, leaves), *fillings])
        floats = (each.numpy() for each in tensors if each.dtype.is_floating_point() and each.size)
        sizes = (float(np.abs(each).max()) for each in floats)
        return min((size for size in sizes if size >= _LEAST_MASK), default=0)
