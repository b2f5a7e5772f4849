"""Keeping integer products from saturating on x86 CPUs without VNNI.

There ONNX Runtime multiplies unsigned bytes by signed weights, and adds each two neighbouring
products in 16 bits. That holds any input if two weights of one sign add up to at most 128. Bounding
those sums, and not each weight, gives up less than half of the bit that 7-bit weights do.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from graphopt import Array, Options

from ..layers import Layer

_FULL_RANGE, _REDUCED_RANGE, _LARGEST_PAIR = 127, 64, 128


@dataclass(frozen=True)
class Levels:
    """The levels that a layer's weights may take. Arrays are [group, filter, channel and tap].

    pairs: the positions of the weights whose products are added, as two rows.
    """

    limit: int = _FULL_RANGE
    pairs: tuple[Array, ...] = ()

    @classmethod
    def of_integer_layer(cls, layer: Layer, options: Options) -> "Levels":
        """Depthwise kernels widen before they add."""
        if layer.is_depthwise or options.full_range:
            return cls()
        return cls(_REDUCED_RANGE) if options.reduce_range else cls(pairs=tuple(_pairs(layer)))

    def steps(self, weights: Array) -> Array:
        """For each filter, the least step at which its weights fit."""
        sums = (weights[..., first] + weights[..., second] for first, second in self.pairs)
        peaks = [np.abs(each).max(2, initial=0) for each in (weights, *sums)]
        return np.asarray(np.max(peaks, axis=0) / self.limit)

    def bounded(self, rounded: Array) -> Array:
        """As int8, without what rounding has carried past the bounds."""
        levels = np.clip(rounded, -self.limit, self.limit).astype(np.int16)
        for first, second in self.pairs:
            sums = levels[..., first] + levels[..., second]
            excess = sums - sums.clip(-_LARGEST_PAIR, _LARGEST_PAIR)
            levels[..., first] -= excess // 2
            levels[..., second] -= excess - excess // 2
        return levels.astype(np.int8)


def _pairs(layer: Layer) -> Iterator[Array]:
    """Kernels run along the channels of one tap after another. Where the channels are odd, the
    pairs depend on whether a kernel pads them, so any two neighbours count."""
    order = np.arange(layer.size // layer.filter_count).reshape(-1, layer.taps).T
    is_ambiguous, flat = layer.taps > 1 and order.shape[1] % 2, order.ravel()
    for start in (0, 1) if is_ambiguous else (0,):
        yield np.array([flat[start:-1:2], flat[start + 1 :: 2]])
