"""What all layers of a decoder share in one step."""

from collections.abc import Iterable
from functools import cache

import numpy as np

from graphopt import DataType, Decline, Dim, Rewriter, Size, Value
from graphopt.toolkit import DecoderPorts, upstream

from ..common.reshaping import padded, reshaped, vector
from ..common.uses import readers

# Low enough to swallow a score, and high enough that no kernel overflows or gives NaN for a row.
_HIDDEN = {DataType.FLOAT16: -6e4, DataType.BFLOAT16: -(2.0**96), DataType.FLOAT: -(2.0**96)}
_LEAST_MASK = 1e4
# Cached and new tokens at which a mask has to hide all later ones.
_TRIED_STEPS = ((0, 67), (5, 4))


class Step:
    """A shared buffer is longer than what it holds, so all lengths come from the mask."""

    def __init__(self, rw: Rewriter, ports: DecoderPorts) -> None:
        if ports.mask is None:
            raise Decline("it has no attention mask from which to tell how full the cache is")
        shapes = {rw.shape(past)[2:3] for past in ports.caches}
        if len(shapes) > 1 or any(rw.rank(past) != 4 for past in ports.caches):
            raise Decline("its caches are not all of one length")
        self._rw, self._ports, self._mask, op = rw, ports, ports.mask, rw.op
        [[self._cached]] = shapes
        self.sizes = rw.shape(ports.tokens)[:2]
        self._leading = op.Shape(ports.tokens, end=2)
        batch, self._count = op.Shape(ports.tokens, end=1), op.Shape(ports.tokens, start=1, end=2)
        self._total = op.Shape(ports.mask, start=1)
        total, count = (op.Cast(x, to=int(DataType.INT32)) for x in (self._total, self._count))
        self.total = op.Squeeze(total, axes=[0])
        self.last_places, self.counts = op.Expand(op.Sub(total, 1), batch), op.Expand(count, batch)
        first = op.Squeeze(self._total, axes=[0])
        end = op.Add(first, op.ReduceProd(self._leading, keepdims=0))
        rows = op.Range(first, end, np.int64(1))
        self.table_rows = op.Reshape(rows, self._leading)
        self.bias, self.table = cache(self._bias), cache(self._table)

    def measured_by_the_mask(self) -> dict[Value, Value]:
        """New ways to the shapes of the caches."""
        rw, replace = self._rw, {}
        known = {
            self._cached: rw.op.Sub(self._total, self._count),
            self._cached + self.sizes[1]: self._total,
        }
        for port in (*self._ports.caches, *self._ports.caches.values()):
            for node in (node for node in readers(port) if node.op_type == "Shape"):
                sizes = rw.shapes.contents(node.outputs[0])
                if sizes is None or node.graph is not rw.graph:
                    raise Decline(f"'{node.name}' reads the length of a cache")
                if not known.keys().isdisjoint(sizes):
                    parts = (known.get(size) or vector(rw, [size], []) for size in sizes)
                    replace[node.outputs[0]] = rw.op.Concat(*parts, axis=0)
        return replace

    def _table(self, angles: Value, positions: Value | None) -> Value:
        """This step's cosines or sines, a row for each token.

        The kernel wants as many rows as keys. They come first, so that a missing row is an error.
        """
        op = self._rw.op
        own = op.Gather(angles, positions) if positions else angles
        pads = op.Concat(self._total, [0, 0, 0], axis=0)
        return op.Pad(op.Flatten(own, axis=2), pads)

    def _bias(self, mask: Value | None, dtype: DataType) -> Value:
        rw = self._rw
        if mask is None or not self._hides_later_tokens(mask):
            raise Decline("its mask lets a token see later ones")
        mask = reshaped(rw, mask, padded(rw.shape(mask), 4))
        zero, hidden = np.array([0, _HIDDEN[dtype]]).astype(dtype.numpy())
        if rw.dtype(mask) == DataType.BOOL:
            return rw.op.Where(mask, zero, hidden)
        return rw.op.Max(mask, hidden)

    def _hides_later_tokens(self, mask: Value) -> bool:
        """The operator hides them whatever its bias says."""
        for cached, count in _TRIED_STEPS:
            [found] = self._rw.evaluate([self._without_padding(mask, cached, count)])
            if found.shape[-2:] != (count, cached + count):
                return False
            later = found[..., ~np.tri(count, cached + count, cached, bool)]
            if (later if found.dtype == bool else later.astype(float) > -_LEAST_MASK).any():
                return False
        return True

    def _without_padding(self, mask: Value, cached: int, count: int) -> Value:
        """`mask` for one sentence, from constants."""
        rw = self._rw
        sizes: dict[Dim, int] = {self.sizes[0]: 1, self.sizes[1]: count, self._cached: cached}
        sizes |= dict(zip(rw.shape(self._mask), (1, cached + count), strict=True))
        symbols = {dim.name: n for dim, n in sizes.items() if isinstance(dim, Size) and dim.name}

        def is_computed(x: Value) -> bool:
            return (node := x.producer()) is not None and node.op_type not in ("Shape", "Constant")

        def numbers(dims: Iterable[Dim] | None) -> list[int]:
            try:
                return [n if isinstance(n, int) else n.evaluate(symbols) for n in dims]  # type: ignore[union-attr]
            except (KeyError, TypeError):
                raise Decline("its mask depends on a size that is not known") from None

        nodes, leaves = upstream([mask], is_computed)
        copies: dict[Value, Value] = {}
        for leaf in (leaf for leaf in leaves if rw.tensor(leaf) is None):
            if leaf is self._mask:
                copies[leaf] = rw.value(np.ones(numbers(rw.shape(leaf)), rw.dtype(leaf).numpy()))
            elif leaf.is_graph_input():
                raise Decline(f"its mask depends on the input '{leaf.name}'")
            else:
                copies[leaf] = rw.value(np.array(numbers(rw.shapes.contents(leaf)), np.int64))
        for node in nodes:
            copy = rw.copy(node, *(x and copies.get(x, x) for x in node.inputs))
            copies.update(zip(node.outputs, copy.outputs, strict=True))
        return copies.get(mask, mask)
