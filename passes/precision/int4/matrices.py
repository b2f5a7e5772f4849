"""The distinct weights of a model, each with the layers that read it, and their fitting."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product, starmap
from typing import NamedTuple

import numpy as np

from graphopt import Array, Node, Rewriter, Value
from graphopt.toolkit import ORT_DOMAIN, counting, in_parallel

from ..dialect import Dialect
from ..layers import Layer, frees_weight
from ..observing import observed
from .blocks import (
    BLOCK,
    LEAN_FINE_BLOCK,
    SYMMETRIC_BLOCK,
    Blocks,
    Outliers,
    round_in_blocks,
    round_lean,
)

_BYTES_OF_PRODUCTS = 512 << 20
# A feature this many times as strong as the median one is an outlier. Up to this share may be.
_OUTLIER_POWER, _OUTLIER_SHARE = 20.0**2, 1 / 64


@dataclass(frozen=True, eq=False)
class Matrix:
    """Equal weights are one matrix, whichever way round they were stored."""

    layers: list[Layer]

    @property
    def is_table(self) -> bool:
        return any(layer.is_table for layer in self.layers)

    @property
    def length(self) -> int:
        return self.layers[0].size // self.layers[0].filter_count

    def rows(self, rw: Rewriter) -> Array:
        return self.layers[0].filters(rw)[0, :, :, 0]


class Width(NamedTuple):
    matrix: Matrix
    bits: int


def is_for_speed(rw: Rewriter) -> bool:
    """Whether what counts is the bytes that each step reads, and not those of the file."""
    return rw.options.for_generation and rw.target.writes(f"{ORT_DOMAIN}::MatMulNBits")


def find_matrices(rw: Rewriter, layers: Sequence[Layer], reasons: dict[Node, str]) -> list[Matrix]:
    """Adds to `reasons` why other layers have none."""
    nodes = {layer.node for layer in layers if layer.is_product or layer.is_table}
    matrices: list[Matrix] = []
    by_first_row: dict[object, list[Matrix]] = defaultdict(list)
    for layer in layers:
        if layer.node not in nodes:
            reasons[layer.node] = "convolutions have no 4-bit kernel"
        elif not frees_weight(layer, nodes):
            reasons[layer.node] = "something else needs its weight in float"
        elif (matrix := Matrix([layer])).length < BLOCK // 2:
            reasons[layer.node] = "its rows are too short to gain from blocks"
        else:
            rows = matrix.rows(rw)
            # A row that is looked up cannot make up for its errors, and the output layer's have to.
            role = layer.is_table and is_for_speed(rw)
            alike = by_first_row[rows.shape, layer.dtype, role, rows[0].tobytes()]
            if equal := next((it for it in alike if np.array_equal(it.rows(rw), rows)), None):
                equal.layers.append(layer)
            else:
                alike.append(matrix)
                matrices.append(matrix)
    return matrices


def fit(rw: Rewriter, matrices: Sequence[Matrix]) -> dict[Width, Blocks]:
    """Each matrix in 8 bits and in 4."""
    style = _Style(Dialect.of(rw.target).symmetric, is_for_speed(rw), rw.calibration.is_synthetic)
    fitted: dict[Width, Blocks] = {}
    # A tied table comes first in the model, but what it is fitted to comes last.
    in_turn = sorted(matrices, key=lambda matrix: matrix.is_table)
    for batch in counting("fitting groups of layers", list(_batches(in_turn))):
        batch.sort(key=lambda matrix: -matrix.length)  # So that no core is left with a slow one.
        pairs = rw.calibration.remembered(_fitted, rw, batch, style)
        for matrix, pair in zip(batch, pairs, strict=True):
            for blocks in pair:
                levels = rw.calibration.spilled(blocks.packed)
                fitted[Width(matrix, blocks.bits)] = replace(blocks, packed=levels)
    return {width: fitted[width] for width in starmap(Width, product(matrices, (8, 4)))}


class _Style(NamedTuple):
    symmetric: bool
    is_lean: bool
    is_synthetic: bool


def _fitted(rw: Rewriter, batch: Sequence[Matrix], style: _Style) -> list[tuple[Blocks, Blocks]]:
    symmetric = style.symmetric
    seen = _products(rw, [each.x for matrix in batch for each in matrix.layers if each.is_product])

    def fitted(matrix: Matrix) -> tuple[Blocks, Blocks]:
        own = [seen[layer.x] for layer in matrix.layers if layer.x in seen]
        rows, products = matrix.rows(rw), reduce(np.add, own) if own else None
        is_lean = style.is_lean and not matrix.is_table
        # TensorRT takes blocks only of 4 bits.
        block = matrix.length if symmetric else LEAN_FINE_BLOCK if is_lean else BLOCK
        fine = round_in_blocks(rows, 8, block, symmetric=symmetric)
        guide = None if matrix.is_table or style.is_synthetic else products
        if is_lean:
            coarse = round_lean(rows, guide)
        else:
            block = SYMMETRIC_BLOCK if symmetric else BLOCK
            coarse = round_in_blocks(rows, 4, block, symmetric=symmetric, products=guide)
        return replace(fine, outliers=_outliers(rows, products)), coarse

    return in_parallel(fitted, batch, "fitting the layers")


def _outliers(rows: Array, products: Array | None) -> Outliers | None:
    """Kernels round their input by blocks, so one loud feature drowns its neighbours, whatever
    bits the weights have. The last layer of a language model often has a few."""
    if products is None:
        return None
    power = np.diagonal(products)
    loudest = np.argsort(-power, kind="stable")[: math.ceil(len(power) * _OUTLIER_SHARE)]
    features = np.sort(loudest[power[loudest] > _OUTLIER_POWER * np.median(power)])
    return Outliers(features, rows[:, features].T.copy()) if features.size else None


def _batches(matrices: Sequence[Matrix]) -> Iterator[list[Matrix]]:
    """As many as one pass over the samples can hold the products of."""
    batch: list[Matrix] = []
    sizes: dict[Value, int] = {}
    for matrix in matrices:
        if sum(sizes.values()) > _BYTES_OF_PRODUCTS:
            yield batch
            batch, sizes = [], {}
        batch.append(matrix)
        sizes |= {layer.x: 4 * matrix.length**2 for layer in matrix.layers}
    yield batch


def _products(rw: Rewriter, inputs: Sequence[Value]) -> dict[Value, Array]:
    """For each input that the samples reach, the sums of the products of its features."""
    totals: dict[Value, Array] = {}

    def add(value: Value, arrays: Sequence[Array]) -> None:
        rows = np.concatenate([x.reshape(-1, x.shape[-1]) for x in arrays])
        if value in totals:
            totals[value] += rows.T @ rows
        else:
            totals[value] = rows.T @ rows

    with np.errstate(all="ignore"):
        # One product of many rows is quicker than many of few.
        for group in _in_groups(arrays for _, arrays in observed(rw, inputs)):
            in_parallel(lambda pair: add(*pair), group.items())
    return {value: each for value, each in totals.items() if np.isfinite(each).all() and each.any()}


def _in_groups(samples: Iterable[dict[Value, Array]]) -> Iterator[dict[Value, list[Array]]]:
    group, size = defaultdict(list), 0
    for arrays in samples:
        for value, x in arrays.items():
            group[value].append(x)
            size += x.nbytes
        if size > _BYTES_OF_PRODUCTS // 2:
            yield group
            group, size = defaultdict(list), 0
    yield group
