"""The nodes that stand for a layer with weights in blocks."""

from collections.abc import Mapping
from functools import cache

import numpy as np

from graphopt import DataType, Rewriter, Value
from graphopt.toolkit import ORT_DOMAIN

from ..dialect import Dialect
from ..drafting import as_stored
from ..layers import Layer
from .blocks import BLOCK, Blocks, packed
from .matrices import Matrix

BLOCKED_OPSET = 21
# The kernel may round its input to int8, which is what makes it fast on a CPU.
_ACCURACY_LEVEL = 4


class Drafter:
    """A matrix's constants are made once, so that layers with tied weights share them.

    successors: what has taken the place of values since the layers were found.
    """

    def __init__(self, rw: Rewriter, fitted: Mapping[tuple[Matrix, int], Blocks]) -> None:
        self.successors: dict[Value, Value] = {}
        self._rw, self._fitted = rw, fitted
        self._has_kernels = rw.target.writes(f"{ORT_DOMAIN}::MatMulNBits")
        self._packed, self._unpacked = cache(self._pack), cache(self._unpack)

    def techniques(self, matrix: Matrix, bits: int | None) -> tuple[str, ...]:
        is_compensated = bits and self._fitted[matrix, bits].is_compensated
        return ("compensated rounding",) if is_compensated else ()

    def layer(self, layer: Layer, matrix: Matrix, bits: int) -> Value:
        rw, x = self._rw, self.successors.get(layer.x, layer.x)
        if layer.stored:
            return as_stored(rw, layer, self._dequantized(matrix, bits))
        if layer.is_table and self._has_kernels:
            return self._looked_up(x, matrix, bits)
        if layer.is_table:
            return rw.op.Gather(self._dequantized(matrix, bits), x)
        if self._has_kernels:
            y = rw.domain(ORT_DOMAIN).MatMulNBits(
                x,
                *self._packed(matrix, bits),
                K=matrix.length,
                N=layer.filter_count,
                bits=bits,
                block_size=BLOCK,
                accuracy_level=_ACCURACY_LEVEL,
            )
        else:
            weight = self._dequantized(matrix, bits)
            y = rw.op.MatMul(x, rw.op.Transpose(weight) if self._lies_in_rows(matrix) else weight)
        if layer.addend is not None:
            return rw.op.Add(y, self.successors.get(layer.addend, layer.addend))
        return y if layer.bias is None else rw.op.Add(y, layer.bias)

    def _looked_up(self, indices: Value, matrix: Matrix, bits: int) -> Value:
        rw = self._rw
        levels, scales, zeros = self._packed(matrix, bits)
        table = rw.op.Reshape(levels, [matrix.layers[0].filter_count, -1])
        rows = rw.domain(ORT_DOMAIN).GatherBlockQuantized(
            table,
            indices,
            scales,
            zeros,
            bits=bits,
            block_size=BLOCK,
            gather_axis=0,
            quantize_axis=1,
        )
        return rw.op.Slice(rows, [0], [matrix.length], [-1]) if matrix.length % BLOCK else rows

    def _dequantized(self, matrix: Matrix, bits: int) -> Value:
        """The rows of a table; or else the transpose, as MatMul takes it."""
        levels, scales, *zeros = self._unpacked(matrix, bits)
        is_blocked, along = self._rw.rank(scales) == 2, int(self._lies_in_rows(matrix))
        return self._rw.op.DequantizeLinear(
            levels,
            scales,
            *zeros,
            axis=along if is_blocked else 1 - along,
            block_size=BLOCK if is_blocked else None,
        )

    def _lies_in_rows(self, matrix: Matrix) -> bool:
        """In a body, a Transpose keeps ONNX Runtime from a fusion that fails on outer weights."""
        main = self._rw.model.graph
        return matrix.is_table or any(layer.node.graph is not main for layer in matrix.layers)

    def _pack(self, matrix: Matrix, bits: int) -> list[Value]:
        blocks = self._fitted[matrix, bits]
        levels = packed(blocks.levels, bits).reshape(*blocks.scales.shape, -1)
        scales = blocks.scales.astype(matrix.layers[0].dtype.numpy())
        return list(map(self._rw.value, (levels, scales, packed(blocks.zeros, bits))))

    def _unpack(self, matrix: Matrix, bits: int) -> list[Value]:
        blocks = self._fitted[matrix, bits]
        levels = blocks.levels[:, : matrix.length]
        scales = blocks.scales.astype(matrix.layers[0].dtype.numpy())
        if Dialect.of(self._rw.target).symmetric:
            signed = (levels.astype(np.int16) - 2 ** (bits - 1)).astype(
                DataType[f"INT{bits}"].numpy()
            )
            arrays = [signed, scales if bits == 4 else scales[:, 0]]
        else:
            kind = DataType[f"UINT{bits}"].numpy()
            arrays = [levels.astype(kind), scales, blocks.zeros.astype(kind)]
        turned = (each if self._lies_in_rows(matrix) else each.T for each in arrays)
        return [self._rw.value(np.ascontiguousarray(each)) for each in turned]
