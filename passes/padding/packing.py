"""Drafting the layers on the kept tokens alone, as the rows of one matrix."""

import math
from collections.abc import Iterable, Iterator
from functools import cache, reduce

import numpy as np

from graphopt import DataType, Dim, Node, Rewriter, Value
from graphopt.toolkit import VIEWS, Crossing, crossing_of, operand

from .masks import Mask
from .needs import Gate, Needs, Pick

_FLOAT, _INDEX, _BOOL = (int(DataType[name]) for name in ("FLOAT", "INT64", "BOOL"))


class Packing:
    """`packed` has the nodes that run on kept tokens, with the axis of their batch: 0 or 1.

    changed: those nodes and all that read what they leave at other tokens, in order.
    """

    def __init__(self, rw: Rewriter, needs: Needs, batch: Dim, length: Dim) -> None:
        self._rw, self._needs, self._sizes = rw, needs, (batch, length)
        self.packed: dict[Node, tuple[int, Crossing]] = {}
        self.changed: list[Node] = []
        inexact: set[Value] = set()
        for node in rw.graph:
            follows = any(x and x.producer() in self.packed for x in node.inputs)
            if follows or node.op_type == "MatMul":
                self._admit(node)
            if node in self.packed or not inexact.isdisjoint(node.inputs):
                self.changed.append(node)
                is_flattening = node in needs.picks and needs.picks[node].is_flat
                inexact.update(y for y in node.outputs if y in needs.layouts or is_flattening)
        self._inexact = inexact

    def _admit(self, node: Node) -> None:
        """Any operator will do that takes its first two axes as they come, and as one."""
        rw, layouts = self._rw, [self._needs.layouts.get(y) for y in node.outputs]
        if None in layouts or (layout := layouts[0]) is None or len(layout.tokens) > 1:
            return
        [tokens] = layout.tokens
        crossing, leading = crossing_of(rw, node), rw.shape(node.outputs[0])[:2]
        if tokens > 1 or leading != (self._sizes if tokens else self._sizes[::-1]):
            return
        if crossing is None or crossing.listed or node.op_type in VIEWS:
            return
        own = crossing.outputs[0][:2]
        if layout.batch not in (None, 1 - tokens) or len(set(layouts)) > 1:
            return
        if node.op_type == "MatMul" and rw.rank(operand(node, 1)) != 2:
            return
        if any(axis.way or (axis.group is None and node.op_type != "MatMul") for axis in own):
            return
        for x, axes in crossing.operands(node):
            sizes = [n for axis, n in zip(axes, rw.shape(x), strict=True) if axis in own]
            if not ((axes[:2] == own and tuple(sizes) == leading) or set(sizes) <= {1}):
                return
        if crossing.inputs[0][:2] == own or not crossing.named:
            self.packed[node] = 1 - tokens, crossing

    def draft(self) -> dict[Value, Value]:
        """The values that are right at every place again, and what takes their place."""
        rw, op = self._rw, self._rw.op
        first = next(iter(self.packed))
        feature = operand(first)
        while rw.rank(feature) > 2:
            feature = op.Gather(feature, 0, axis=2)
        feature = op.Transpose(feature) if self.packed[first][0] else feature
        sizes = op.Shape(feature)
        kept = op.Not(_Skipped(rw, self._needs, sizes).among(self.changed))
        # Callers may give one row of the mask for all. Only the tokens' own data broadcasts it:
        # an Expand would be folded away, since the sizes have one name.
        kept = op.Or(kept, op.Less(feature, feature))
        places = op.Transpose(op.NonZero(kept))
        # A skipped token takes the row of the last kept one, which is of its own sentence.
        counts = op.CumSum(op.Cast(op.Reshape(kept, [-1]), to=_INDEX), np.int64(0))
        rows = op.Reshape(op.Sub(counts, 1), sizes, allowzero=1)
        places_for = cache(lambda batch: op.Gather(places, [1, 0], axis=1) if batch else places)
        rows_for = cache(lambda batch: op.Transpose(rows) if batch else rows)
        whole: dict[Value, Value] = {}
        dense: dict[Value, Value] = {}

        def spread(x: Value) -> Value:
            if x not in whole and (node := x.producer()) in self.packed and node:
                whole[x] = op.Gather(dense[x], rows_for(self.packed[node][0]), axis=0)
            return whole.get(x, x)

        for node in self.changed:
            if node not in self.packed:
                copy = rw.copy(node, *(x and spread(x) for x in node.inputs))
                whole.update(zip(node.outputs, copy.outputs, strict=True))
                continue
            batch, crossing = self.packed[node]
            inputs, (gone, _) = list(node.inputs), (own := crossing.outputs[0][:2])
            for at, axes in crossing.inputs.items():
                if (x := inputs[at]) is None:
                    continue
                if axes[:2] == own and rw.shape(x)[:2] != (1, 1):
                    if x not in dense:
                        dense[x] = op.GatherND(spread(x), places_for(batch))
                    inputs[at] = dense[x]
                else:
                    inputs[at] = op.Squeeze(spread(x), axes=[0]) if gone in axes else spread(x)
            order = [axis for axis in crossing.inputs[0] if axis is not gone]
            copy = rw.copy(node, *inputs, **crossing.renamed(order))
            dense.update(zip(node.outputs, copy.outputs, strict=True))
        return {old: new for old, new in whole.items() if old not in self._inexact}


class _Skipped:
    """Drafts which tokens of a batch of these `sizes` nothing needs, as booleans."""

    def __init__(self, rw: Rewriter, needs: Needs, sizes: Value) -> None:
        self._rw, self._needs, self._sizes = rw, needs, sizes

    def among(self, nodes: list[Node]) -> Value:
        op, needs = self._rw.op, self._needs
        masks: dict[Mask, bool] = {}
        for node, mask in needs.attentions.items():
            masks[mask] = masks.get(mask, True) and needs.spares_queries(node)
        unread = self._all(
            [
                *map(self._unseen, masks),
                *map(self._shut, dict.fromkeys(needs.gates[n] for n in nodes if n in needs.gates)),
                *self._unpicked([needs.picks[node] for node in nodes if node in needs.picks]),
            ]
        )
        is_closed = (self._is_closed(mask, unread, spares) for mask, spares in masks.items())
        # The first token is always computed, so that each sentence has one to fill the gaps with.
        is_later = op.Cast(op.Range(np.int64(0), op.Gather(self._sizes, 1), np.int64(1)), to=_BOOL)
        return self._all([unread, *is_closed, is_later])

    def _all(self, conditions: Iterable[Value]) -> Value:
        return reduce(self._rw.op.And, conditions)

    def _unseen(self, mask: Mask) -> Value:
        op = self._rw.op
        return op.LessOrEqual(op.ReduceMax(mask.bias, axes=[1, 2], keepdims=0), mask.hidden)

    def _is_closed(self, mask: Mask, unread: Value, spares_queries: bool) -> Value:
        """Whether each needed query of a row sees a key. One that sees none reads them all.

        Under minus infinity it gives NaN instead, which spreads even from a skipped token.
        """
        rw, op = self._rw, self._rw.op
        least = rw.value(np.float32(mask.seen))
        if spares_queries and rw.shape(mask.bias)[2] != 1:
            least = op.Unsqueeze(op.Where(unread, np.float32(-math.inf), least), axes=[1])
        sees = op.Greater(op.ReduceMax(mask.bias, axes=[3], keepdims=0), least)
        worst = op.ReduceMin(op.Flatten(op.Cast(sees, to=_FLOAT)), axes=[1])
        return op.Cast(worst, to=_BOOL)

    def _shut(self, gate: Gate) -> Value:
        rw, op = self._rw, self._rw.op
        is_open = op.Cast(gate.value, to=_BOOL)
        is_open = op.Not(is_open) if gate.closed else is_open
        rank = rw.rank(gate.value)
        if others := [at for at in range(-rank, 0) if at not in (gate.batch, gate.tokens)]:
            is_open = op.Cast(
                op.ReduceMax(op.Cast(is_open, to=_FLOAT), axes=others, keepdims=0), to=_BOOL
            )
        is_swapped = rw.rank(is_open) == 2 and gate.batch > gate.tokens
        return op.Not(op.Transpose(is_open) if is_swapped else is_open)

    def _unpicked(self, picks: list[Pick]) -> Iterator[Value]:
        """Each node picks from the tokens' own numbers, and so says which ones it reads."""
        rw, op = self._rw, self._rw.op
        if not picks:
            return
        count = op.ReduceProd(self._sizes, keepdims=0)
        numbers = op.Reshape(op.Range(np.int64(0), count, np.int64(1)), self._sizes, allowzero=1)
        unpicked = op.Expand(np.True_, op.Unsqueeze(count, axes=[0]))
        for reader, rank, batch, tokens, is_flat in picks:
            own = op.Transpose(numbers) if batch else numbers
            own = op.Reshape(own, [-1]) if is_flat else own
            if features := [at - rank for at in range(rank) if at not in (batch, tokens)]:
                own = op.Unsqueeze(own, axes=features)
            picked = op.Reshape(rw.copy(reader, own).outputs[0], [-1])
            unpicked = op.ScatterElements(unpicked, picked, op.Less(picked, 0))
        yield op.Reshape(unpicked, self._sizes, allowzero=1)
