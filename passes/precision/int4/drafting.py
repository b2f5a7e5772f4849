"""The nodes that stand for a layer with weights in blocks."""

from collections.abc import Mapping
from functools import cache

import numpy as np

from graphopt import DataType, Rewriter, Target, Value
from graphopt.toolkit import ORT_DOMAIN, operand

from ..dialect import Dialect
from ..layers import Layer, as_stored
from .blocks import BLOCK, SYMMETRIC_BLOCK, Blocks, packed
from .matrices import Matrix, Width

# The kernel may round its input to int8, which is what makes it fast on a CPU.
_ACCURACY_LEVEL = 4


def has_kernels(target: Target) -> bool:
    return target.writes(f"{ORT_DOMAIN}::MatMulNBits")


class Drafter:
    """A matrix's constants are made once, so that layers with tied weights share them."""

    def __init__(self, rw: Rewriter, fitted: Mapping[Width, Blocks]) -> None:
        self._rw, self._fitted, self._has_kernels = rw, fitted, has_kernels(rw.target)
        self._packed, self._unpacked = cache(self._pack), cache(self._unpack)

    def layer(self, layer: Layer, width: Width) -> Value:
        """It reads the node's operands as they are now, since other layers may have landed."""
        rw, node = self._rw, layer.node
        if layer.stored:
            return as_stored(rw, layer, self._dequantized(width))
        if layer.is_table and self._has_kernels:
            return self._looked_up(operand(node, 1), width)
        if layer.is_table:
            return rw.op.Gather(self._dequantized(width), operand(node, 1))
        if (outliers := self._fitted[width].outliers) is None:
            y = self._product(operand(node), width)
        else:
            ordinary = np.ones(width.matrix.length, layer.dtype.numpy())
            ordinary[outliers.features] = 0
            loud = rw.op.Gather(operand(node), outliers.features, axis=-1)
            y = self._product(rw.op.Mul(operand(node), ordinary), width)
            y = rw.op.Add(y, rw.op.MatMul(loud, outliers.weights))
        addend = layer.bias if layer.addend is None else operand(node, 2)
        return y if addend is None else rw.op.Add(y, addend)

    def _product(self, x: Value, width: Width) -> Value:
        rw, matrix = self._rw, width.matrix
        if not self._has_kernels:
            weight = self._dequantized(width)
            return rw.op.MatMul(x, rw.op.Transpose(weight) if self._in_rows(matrix) else weight)
        length, blocks = matrix.length, self._fitted[width]
        if self._has_spare_block(width):
            length = (blocks.scales.shape[1] + 1) * BLOCK
            x = rw.op.Pad(x, pads=[0] * (2 * rw.rank(x) - 1) + [length - matrix.length])
        has_default_zeros = (blocks.zeros == 2 ** (width.bits - 1)).all()
        return rw.domain(ORT_DOMAIN).MatMulNBits(
            x,
            *self._packed(width)[: 2 if has_default_zeros else None],
            K=length,
            N=matrix.layers[0].filter_count,
            bits=width.bits,
            block_size=blocks.size,
            accuracy_level=None if rw.calibration.weights_only else _ACCURACY_LEVEL,
        )

    def _looked_up(self, indices: Value, width: Width) -> Value:
        rw, matrix = self._rw, width.matrix
        levels, scales, zeros = self._packed(width)
        rows = rw.domain(ORT_DOMAIN).GatherBlockQuantized(
            rw.op.Reshape(levels, [matrix.layers[0].filter_count, -1]),
            indices,
            scales,
            zeros,
            bits=width.bits,
            block_size=BLOCK,
            gather_axis=0,
            quantize_axis=1,
        )
        if matrix.length % BLOCK or self._has_spare_block(width):
            return rw.op.Slice(rows, starts=[0], ends=[matrix.length], axes=[-1])
        return rows

    def _has_spare_block(self, width: Width) -> bool:
        """Two zero points share a byte. CUDA's look-up counts them through the whole table, and
        the CPU's pads each row, so they agree only on an even number of blocks."""
        is_odd = self._fitted[width].scales.shape[1] % 2 == 1
        is_looked_up = any(layer.is_table and not layer.stored for layer in width.matrix.layers)
        return is_odd and is_looked_up and width.bits == 4

    def _dequantized(self, width: Width) -> Value:
        """The rows of a table; or else the transpose, as MatMul takes it."""
        levels, scales, *zeros = self._unpacked(width)
        is_blocked, along = self._rw.rank(scales) == 2, int(self._in_rows(width.matrix))
        block = SYMMETRIC_BLOCK if Dialect.of(self._rw.target).symmetric else BLOCK
        return self._rw.op.DequantizeLinear(
            levels,
            scales,
            *zeros,
            axis=along if is_blocked else 1 - along,
            block_size=block if is_blocked else None,
        )

    def _in_rows(self, matrix: Matrix) -> bool:
        """In a body, a Transpose keeps ONNX Runtime from a fusion that fails on outer weights."""
        main = self._rw.model.graph
        return matrix.is_table or any(layer.node.graph is not main for layer in matrix.layers)

    def _pack(self, width: Width) -> list[Value]:
        blocks = self._fitted[width]
        blocks = blocks.with_spare_block() if self._has_spare_block(width) else blocks
        scales = blocks.scales.astype(width.matrix.layers[0].dtype.numpy(), copy=False)
        return list(map(self._rw.value, (blocks.packed, scales, packed(blocks.zeros, width.bits))))

    def _unpack(self, width: Width) -> list[Value]:
        blocks, (matrix, bits) = self._fitted[width], width
        levels = blocks.levels()[:, : matrix.length]
        scales = blocks.scales.astype(matrix.layers[0].dtype.numpy())
        if Dialect.of(self._rw.target).symmetric:
            signed = levels.astype(np.int16) - 2 ** (bits - 1)
            kind = DataType[f"INT{bits}"].numpy()
            arrays = [signed.astype(kind), scales if bits == 4 else scales[:, 0]]
        else:
            kind = DataType[f"UINT{bits}"].numpy()
            arrays = [levels.astype(kind), scales, blocks.zeros.astype(kind)]
        turned = (each if self._in_rows(matrix) else each.T for each in arrays)
        return [self._rw.value(self._rw.calibration.spilled(each)) for each in turned]
