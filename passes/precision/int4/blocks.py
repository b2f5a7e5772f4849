"""A matrix as levels, with a scale and a zero for each block of a row."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from graphopt import Array

from ..compensation import compensated, damped_root

BLOCK = 32
# At 8 bits the error of a longer block does not show, and its kernel is faster.
LEAN_FINE_BLOCK = 64
_DAMPING, _LEAN_DAMPING = 0.05, 0.01
# A lean block's scale is the one of these multiples of the plain one that rounds best.
_STRETCHES = (1.1, 1.05, 1.0, 0.95, 0.9, 0.85, 0.8, 0.7)
_LEAST_SCALE = 1e-20
# TensorRT takes no smaller block, and no scale that is 0 in float16.
SYMMETRIC_BLOCK, _LEAST_SYMMETRIC_SCALE = 64, 2.0**-24


class Outliers(NamedTuple):
    """Input features that are multiplied in float, and their rows of the weight."""

    features: Array
    weights: Array


@dataclass(frozen=True, eq=False)
class Blocks:
    """A weight is (level - zero) * scale. Levels run from 0, and fill whole blocks.

    packed: the levels as [row, block, byte], in an array or a tensor.
    """

    bits: int
    packed: Any
    scales: Array
    zeros: Array
    is_compensated: bool
    outliers: Outliers | None = None

    @property
    def size(self) -> int:
        return int(self.packed.shape[2] * 8 // self.bits)

    def levels(self) -> Array:
        rows = np.asarray(self.packed).reshape(len(self.scales), -1)
        return (
            rows if self.bits == 8 else np.stack([rows & 15, rows >> 4], 2).reshape(len(rows), -1)
        )

    @property
    def techniques(self) -> tuple[str, ...]:
        used = {"compensated rounding": self.is_compensated, "outliers in float": self.outliers}
        return tuple(name for name, is_used in used.items() if is_used)

    def with_spare_block(self) -> Self:
        longer = np.pad(np.asarray(self.packed), ((0, 0), (0, 1), (0, 0)))
        scales, zeros = (np.pad(each, ((0, 0), (0, 1))) for each in (self.scales, self.zeros))
        return replace(self, packed=longer, scales=scales, zeros=zeros)


def round_in_blocks(
    rows: Array, bits: int, block: int, *, symmetric: bool, products: Array | None = None
) -> Blocks:
    """With the `products` of the inputs, each weight makes up for the errors of others."""
    cut = _cut(rows, block)
    top = 2**bits - 1
    low, high = np.minimum(cut.min(2), 0), np.maximum(cut.max(2), 0)
    if symmetric:
        scales = np.maximum(np.maximum(high, -low) / (top // 2), _LEAST_SYMMETRIC_SCALE)
        zeros = np.full_like(scales, top // 2 + 1)
    else:
        scales = np.maximum((high - low) / top, _LEAST_SCALE)
        zeros = np.rint(-low / scales)
    return _rounded(cut, scales, zeros, bits, products, _DAMPING)


def round_lean(rows: Array, products: Array | None) -> Blocks:
    """4 bits with no zero points to read in each step.

    The largest weight of a block gets the level -8 whatever its sign, so that all 16 are used.
    """
    cut = _cut(rows, BLOCK)
    low, high = cut.min(2), cut.max(2)
    plain = np.where(high > -low, high, low) / -8
    plain[np.abs(plain) < _LEAST_SCALE] = _LEAST_SCALE
    power = np.ones(rows.shape[1]) if products is None else _own_power(products)
    importance = _cut(power[None].astype(np.float32), BLOCK)[0]

    def error(stretch: float) -> Array:
        scaled = cut / (plain * stretch)[..., None]
        scaled -= np.rint(scaled).clip(-8, 7)
        return np.asarray(np.einsum("nbk,nbk,bk->nb", scaled, scaled, importance) * stretch**2)

    scales = plain * np.array(_STRETCHES, np.float32)[np.argmin([*map(error, _STRETCHES)], axis=0)]
    return _rounded(cut, scales, np.full_like(scales, 8), 4, products, _LEAN_DAMPING)


def _own_power(products: Array) -> Array:
    """What each input has that the quieter ones, which are rounded later, cannot make up for."""
    order = np.argsort(np.diagonal(products), kind="stable")
    root = damped_root(products[np.ix_(order, order)], _LEAN_DAMPING)
    ridge = _LEAN_DAMPING * np.diagonal(products).mean(dtype=np.float64)
    return np.asarray(np.diagonal(root)[np.argsort(order)] ** 2 / ridge)


def _cut(rows: Array, block: int) -> Array:
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % block))).reshape(len(rows), -1, block)


def _rounded(
    cut: Array, scales: Array, zeros: Array, bits: int, products: Array | None, damping: float
) -> Blocks:
    """The loudest inputs go first, while most weights can still make up for them."""
    (count, _, block), top = cut.shape, 2**bits - 1
    if products is not None:
        flat, order = cut.reshape(count, -1), np.argsort(np.diagonal(products), kind="stable")
        steps, middles = scales.T.copy(), zeros.T.copy()

        def nearest(column: int, wanted: Array) -> Array:
            scale, zero = steps[order[column] // block], middles[order[column] // block]
            return np.asarray((np.rint(wanted / scale + zero).clip(0, top) - zero) * scale)

        rounded = compensated(flat[:, order], products[np.ix_(order, order)], nearest, damping)
        flat[:, : len(order)] = rounded[:, np.argsort(order)]
    cut /= scales[..., None]
    cut += zeros[..., None]
    levels = np.rint(cut, out=cut).clip(0, top, out=cut).astype(np.uint8).reshape(count, -1)
    levels = packed(levels, bits).reshape(*scales.shape, -1)
    return Blocks(bits, levels, scales, zeros.astype(np.uint8), products is not None)


def packed(levels: Array, bits: int) -> Array:
    """Two levels of 4 bits to a byte along the last axis, the first in the low half."""
    if bits == 8:
        return levels
    even = np.pad(levels, ((0, 0), (0, levels.shape[1] % 2)))
    return np.asarray(even[:, ::2] | even[:, 1::2] << 4)
