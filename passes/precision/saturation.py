"""Saturation on x86 CPUs without VNNI, which add each pair of byte products in 16 bits."""

import numpy as np

from graphopt import Array, Decline, Rewriter

from .recipes import Recipe

FULL_RANGE = 127
# 2 * 255 * 64 still fits 16 bits.
REDUCED_RANGE = 64
_SAMPLED_FILTERS = 32


def host_saturates(rw: Rewriter) -> bool:
    """Whether ONNX Runtime saturates on this machine, where the model is about to be checked."""
    size = 64
    inputs, weights = np.full((size, size), 255, np.uint8), np.full((size, size), 127, np.int8)
    try:
        [sums] = rw.evaluate([rw.op.MatMulInteger(inputs, weights)])
    except Decline:
        return False
    return bool((sums != 255 * 127 * size).any())


def would_saturate(recipe: Recipe, patches: Array | None) -> bool:
    """Whether saturation on `patches` would cost the layer more than all its rounding does."""
    layer, source = recipe.layer, recipe.source
    if source is None or patches is None or layer.is_depthwise or source.zero.dtype != np.uint8:
        return False
    channels = layer.size // (layer.filter_count * layer.taps)
    # The kernels run along the channels first. The first group stands for all.
    steps = np.broadcast_to(source.steps, channels * layer.groups)[:channels, None]
    inputs = patches[0].reshape(-1, channels, layer.taps) / steps + int(source.zero)
    filters = min(_SAMPLED_FILTERS, layer.filter_count // layer.groups)
    weights = np.moveaxis(recipe.levels, layer.filter_axis, 0)[:filters]
    left = _in_pairs(np.rint(inputs).clip(0, 255))
    right = _in_pairs(weights.reshape(filters, channels, layer.taps))
    pairs = left[:, None, :, 0] * right[..., 0] + left[:, None, :, 1] * right[..., 1]
    lost = (pairs - pairs.clip(-(2**15), 2**15 - 1)).sum(2) * source.scale * recipe.steps[:filters]
    return bool(np.sqrt(np.mean(np.square(lost))) > recipe.error)


def _in_pairs(rows: Array) -> Array:
    flat = rows.swapaxes(1, 2).reshape(len(rows), -1).astype(np.float32)
    return np.pad(flat, ((0, 0), (0, flat.shape[1] % 2))).reshape(len(rows), -1, 2)
