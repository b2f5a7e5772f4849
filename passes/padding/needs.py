"""Which values are needed only at the kept tokens, found from the outputs backwards.

A token is kept if a mask shows it, or if a node picks it or lets it through. Every other place of
such a value may hold any ordinary number.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from graphopt import Decline, Dim, Node, Rewriter, Value, at_least, op, through
from graphopt.toolkit import VIEWS, Crossing, Way, crossing_of, exact_quotient, is_used, operand

from ..common.reshaping import padded
from .masks import Masks, unexpanded

_FEW_TOKENS = 8
_WEIGHTS = through(
    op(*VIEWS, "Cast") | op.Where("_", 0, "previous"), op.Softmax(name="softmax"), name="path"
)
# ONNX Runtime fuses these with their layer only if nothing stands between.
_QUANTIZING = ("QuantizeLinear", "DequantizeLinear")


class Layout(NamedTuple):
    """The axis that starts with the batch, and those along which only kept tokens are needed.

    A batch that is fixed at 1 has no axis.
    """

    batch: int | None
    tokens: frozenset[int]


class Gate(NamedTuple):
    """A token gets through where `value` is not `closed`. Its axes are `batch` and `tokens`."""

    value: Value
    closed: bool
    batch: int
    tokens: int


class Pick(NamedTuple):
    """`reader` takes a few tokens from a value of `rank`, whose axes are `batch` and `tokens`.

    is_flat: a view merges those two first.
    """

    reader: Node
    rank: int
    batch: int
    tokens: int
    is_flat: bool


class Needs:
    """`layouts` has the values that are needed only at kept tokens.

    obstacles: for other values along the tokens, the node or the output that needs all of them.
    picks, gates: the nodes that read a few tokens, and the masks of pooling and of outputs.
    """

    def __init__(self, rw: Rewriter, masks: Masks, batch: Dim, length: Dim) -> None:
        self._rw, self._masks, self._batch, self._length = rw, masks, batch, length
        self.attentions = {
            node: mask for node, mask in masks.found.items() if rw.shape(mask.bias)[-1] == length
        }
        self._mask_inputs = masks.inputs_of(mask.bias for mask in self.attentions.values())
        self.layouts: dict[Value, Layout] = {}
        self.obstacles: dict[Value, Node | Value] = {}
        self.picks: dict[Node, Pick] = {}
        self.gates: dict[Node, Gate] = {}
        self._uses: dict[tuple[Node, int], Layout] = {}
        for node in reversed(rw.graph):
            if masks.activations.isdisjoint(node.outputs):
                continue
            for output in node.outputs:
                self._settle(output)
            with suppress(Decline):
                self._uses |= {(node, at): layout for at, layout in self._tolerated(node)}

    def spares_queries(self, attention: Node) -> bool:
        """Whether the result of a Softmax or an Attention is needed only for kept queries."""
        [result] = attention.outputs
        return result in self.layouts and self._rw.rank(result) - 2 in self.layouts[result].tokens

    def _settle(self, x: Value) -> None:
        if x.is_graph_output():
            if self._length in (self._rw.shapes.shape(x) or ()):
                self.obstacles[x] = x
            return
        uses = [use for use in x.uses() if use.node.graph and use.node.op_type != "Shape"]
        layout = self._uses.get(uses[0]) if uses else None
        for use in uses:
            own = self._uses.get(use)
            if layout and own and own.batch == layout.batch and own.tokens & layout.tokens:
                layout = Layout(own.batch, own.tokens & layout.tokens)
                continue
            reader = next((each for each in uses if each not in self._uses), use).node
            if self._length in (self._rw.shapes.shape(x) or ()):
                later = (self.obstacles[y] for y in reader.outputs if y in self.obstacles)
                self.obstacles[x] = next(later, reader)
            return
        if layout:
            self.layouts[x] = layout

    def _tolerated(self, node: Node) -> Iterator[tuple[int, Layout]]:
        """The inputs of which `node` needs only the kept tokens."""
        rw, crossing = self._rw, crossing_of(self._rw, node)
        is_random = not node.domain and not rw.is_deterministic(node)
        if crossing is None or is_random or node.op_type in _QUANTIZING:
            return
        found = dict(self._passed_on(node, crossing))
        gated = [] if found else self._pooled(node, crossing)
        for at, own in [*self._hidden(node), *self._picked(node), *gated]:
            other = found.get(at)
            is_alike = other is not None and other.batch == own.batch
            found[at] = Layout(own.batch, own.tokens | other.tokens) if other and is_alike else own
        yield from found.items()

    def _passed_on(self, node: Node, crossing: Crossing) -> Iterator[tuple[int, Layout]]:
        """A node that works token by token needs of its operands what is needed of it."""
        results = [(y, axes) for y, axes in crossing.results(node) if is_used(y)]
        layouts = [self.layouts.get(y) for y, _ in results]
        if not layouts or (layout := layouts[0]) is None or len(set(layouts)) > 1:
            return
        y, own = results[0]
        if any(axes != own for _, axes in results):
            return
        tokens = {own[at] for at in layout.tokens if own[at].way is Way.PLACEWISE}
        for at, axes in crossing.inputs.items():
            if (x := node.inputs[at]) is None:
                continue
            shape = self._rw.shape(x)
            along = [k for k, axis in enumerate(axes) if axis in tokens and shape[k] != 1]
            if layout.batch is None:
                rows: list[int | None] = [None]
            elif node.op_type in VIEWS:
                rows = [*self._rows_before_view(shape, self._rw.shape(y)[: layout.batch])]
            else:
                batch, size = own[layout.batch], self._rw.shape(y)[layout.batch]
                rows = [k for k, axis in enumerate(axes) if axis is batch and shape[k] == size]
                rows = rows if batch.way is Way.PLACEWISE else []
            if along and rows:
                yield at, Layout(rows[0], frozenset(along))

    def _rows_before_view(self, shape: tuple[Dim, ...], ahead: tuple[Dim, ...]) -> Iterator[int]:
        """A view may merge the heads into the batch, or split them off."""
        for at, size in enumerate(shape):
            is_batch = isinstance(exact_quotient(size, self._batch), int)
            if is_batch and math.prod(shape[:at]) == math.prod(ahead):
                yield at

    def _hidden(self, node: Node) -> Iterator[tuple[int, Layout]]:
        """Keys that no kept query sees, their scores, and their values."""
        rw, hidden = self._rw, dict[int, int]()
        if node in self.attentions:
            hidden = {1: -2, 2: -2, 3: -1} if node.op_type == "Attention" else {0: -1}
        elif node.op_type == "MatMul" and (found := rw.match(_WEIGHTS, node.inputs[0])):
            is_whole = len({rw.shape(each)[-2:] for each in found["path"].values}) == 1
            weights, values = (rw.shape(each)[:-2] for each in node.inputs if each)
            if found["softmax"] in self.attentions and is_whole and weights == values:
                hidden = {1: -2}
        for at, axis in hidden.items():
            shape = rw.shape(operand(node, at))
            has_rows = len(shape) > 2 and isinstance(exact_quotient(shape[0], self._batch), int)
            if has_rows and shape[axis] == self._length and (at != 3 or len(shape) == 4):
                yield at, self._layout(0, len(shape) + axis)

    def _pooled(self, node: Node, crossing: Crossing) -> Iterator[tuple[int, Layout]]:
        """Tokens that a pooling or an output masks out."""
        if node.op_type == "Where":
            yield from self._gated(node, crossing, 0, [1, 2])
        elif node.op_type in ("Mul", "MatMul"):
            yield from self._gated(node, crossing, 0, [1])
            yield from self._gated(node, crossing, 1, [0])

    def _gated(
        self, node: Node, crossing: Crossing, control: int, others: list[int]
    ) -> Iterator[tuple[int, Layout]]:
        rw, activations = self._rw, self._masks.activations
        gate, gated = node.inputs[control], [at for at in others if node.inputs[at] in activations]
        if gate is None or len(gated) != 1:
            return
        bare, axes = unexpanded(rw, gate), crossing.inputs[control]
        if bare in activations or not set() < self._masks.inputs_of([bare]) <= self._mask_inputs:
            return
        x = operand(node, gated[0])
        sizes = dict(zip(axes, padded(rw.shape(bare), len(axes)), strict=True))
        own = crossing.inputs[gated[0]]
        for batch, tokens in self._places(x):
            if (sizes.get(own[batch]), sizes.get(own[tokens])) == (self._batch, self._length):
                places = (axes.index(own[at]) - len(axes) for at in (batch, tokens))
                self.gates[node] = Gate(bare, gated == [2], *places)
                yield gated[0], self._layout(batch, tokens)
                return

    def _picked(self, node: Node) -> Iterator[tuple[int, Layout]]:
        """A few tokens of each row, by their places in it or in the flattened batch."""
        rw, is_flat = self._rw, node.op_type in VIEWS
        reader = rw.sole_consumer(node.outputs[0]) if is_flat else node
        if reader is None or reader.op_type not in ("Gather", "GatherND", "Slice"):
            return
        crossing, shape = crossing_of(rw, reader), rw.shape(operand(node))
        if crossing is None or not self._masks.activations.isdisjoint(reader.inputs[1:]):
            return
        cut = {at for at, axis in enumerate(crossing.inputs[0]) if axis.way is not Way.PLACEWISE}
        if is_flat and (cut != {0} or rw.shape(operand(reader))[1:] != shape[2:]):
            return
        tokens = 1 if is_flat else max(cut, default=0)
        batch = 0 if tokens else 1
        if len(shape) < 2 or (shape[batch], shape[tokens]) != (self._batch, self._length):
            return
        features = math.prod(n for at, n in enumerate(shape) if at not in (batch, tokens))
        count = exact_quotient(math.prod(rw.shape(reader.outputs[0])), features)
        if cut and cut <= {batch, tokens} and count and at_least(_FEW_TOKENS * self._batch, count):
            self.picks[node] = Pick(reader, len(shape), batch, tokens, is_flat)
            yield 0, self._layout(batch, tokens)

    def _places(self, x: Value) -> list[tuple[int, int]]:
        """The batch and the tokens, if they are the first two axes of `x`."""
        leading, sizes = self._rw.shape(x)[:2], (self._batch, self._length)
        return [(0, 1)] * (leading == sizes) + [(1, 0)] * (leading[::-1] == sizes)

    def _layout(self, batch: int, tokens: int) -> Layout:
        return Layout(None if self._batch == 1 else batch, frozenset([tokens]))
