"""A matrix as levels, with a scale and a zero for each block of a row."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from graphopt import Array

from ..compensation import compensated

BLOCK = 32
_DAMPING = 0.05
_LEAST_SCALE = 1e-20
# TensorRT takes no smaller block, and no scale that is 0 in float16.
SYMMETRIC_BLOCK, _LEAST_SYMMETRIC_SCALE = 64, 2.0**-24


class Outliers(NamedTuple):
    """Input features that are multiplied in float, and their rows of the weight."""

    features: Array
    weights: Array


@dataclass(frozen=True, eq=False)
class Blocks:
    """`levels` run from 0, and fill whole blocks. A weight is (level - zero) * scale."""

    levels: Array
    scales: Array
    zeros: Array
    is_compensated: bool
    outliers: Outliers | None = None

    @property
    def techniques(self) -> tuple[str, ...]:
        used = {"compensated rounding": self.is_compensated, "outliers in float": self.outliers}
        return tuple(name for name, is_used in used.items() if is_used)

    def with_spare_block(self) -> Self:
        levels = np.pad(self.levels, ((0, 0), (0, BLOCK)))
        scales, zeros = (np.pad(each, ((0, 0), (0, 1))) for each in (self.scales, self.zeros))
        return replace(self, levels=levels, scales=scales, zeros=zeros)


def round_in_blocks(
    rows: Array, bits: int, block: int, *, symmetric: bool, products: Array | None = None
) -> Blocks:
    """With the `products` of the inputs, each weight makes up for the errors of others."""
    count, length = rows.shape
    cut = np.pad(rows, ((0, 0), (0, -length % block))).reshape(count, -1, block)
    top = 2**bits - 1
    low, high = np.minimum(cut.min(2), 0), np.maximum(cut.max(2), 0)
    if symmetric:
        scales = np.maximum(np.maximum(high, -low) / (top // 2), _LEAST_SYMMETRIC_SCALE)
        zeros = np.full_like(scales, top // 2 + 1)
    else:
        scales = np.maximum((high - low) / top, _LEAST_SCALE)
        zeros = np.rint(-low / scales)
    if products is not None:
        flat = cut.reshape(count, -1)
        flat[:, :length] = _compensated(rows, products, scales.T.copy(), zeros.T.copy(), top, block)
    cut /= scales[..., None]
    cut += zeros[..., None]
    levels = np.rint(cut, out=cut).clip(0, top, out=cut).astype(np.uint8).reshape(count, -1)
    return Blocks(levels, scales, zeros.astype(np.uint8), products is not None)


def _compensated(
    rows: Array, products: Array, scales: Array, zeros: Array, top: int, block: int
) -> Array:
    """The loudest inputs go first, while most weights can still make up for them."""
    order = np.argsort(np.diagonal(products), kind="stable")

    def nearest(column: int, wanted: Array) -> Array:
        scale, zero = scales[order[column] // block], zeros[order[column] // block]
        return np.asarray((np.rint(wanted / scale + zero).clip(0, top) - zero) * scale)

    rounded = compensated(rows[:, order], products[np.ix_(order, order)], nearest, _DAMPING)
    return rounded[:, np.argsort(order)]


def packed(levels: Array, bits: int) -> Array:
    """Two levels of 4 bits to a byte along the last axis, the first in the low half."""
    if bits == 8:
        return levels
    even = np.pad(levels, ((0, 0), (0, levels.shape[1] % 2)))
    return np.asarray(even[:, ::2] | even[:, 1::2] << 4)
