"""A constant scale and shift between two Convs, written as a depthwise Conv.

A shift cannot be folded into a Conv that pads. Left as an Add, it makes ONNX Runtime copy the
tensor out of the blocked layout and back in.
"""

import numpy as np

from graphopt import (
    Array,
    DataType,
    Decline,
    Pass,
    Phase,
    Replacement,
    Rewriter,
    Value,
    const,
    dims,
    op,
    rule,
    used_by,
    value,
)

from ...common.reshaping import Shape
from ...common.uses import free_to_round
from .blocked import is_blocked, require_blocked_kernels

_FUSED_ACTIVATIONS = ("Relu", "LeakyRelu", "Clip", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish")

_CONVOLVED = op.Conv() | op(*_FUSED_ACTIVATIONS)(op.Conv(), ...)
_X = value(
    "x", _CONVOLVED, shape=("_", *dims("channels", fixed=True), "*image"), dtype=DataType.FLOAT
)


@rule(used_by(free_to_round(op.Add(op.Mul(_X, const("scale")) | _X, const("shift"))), op.Conv))
def shift_as_conv(
    rw: Rewriter, x: Value, scale: Array | None, shift: Array, channels: int, image: Shape
) -> Replacement:
    require_blocked_kernels(rw)
    if len(image) != 2 or image == (1, 1) or not is_blocked(channels, 1, channels):
        return Decline("the tensor has no blocked kernel, or is too small to gain")
    weight = _per_channel(np.ones((), np.float32) if scale is None else scale, channels)
    bias = _per_channel(shift, channels)
    return rw.op.Conv(x, weight.reshape(channels, 1, 1, 1), bias, group=channels)


def _per_channel(array: Array, channels: int) -> Array:
    shape = (1,) * (4 - array.ndim) + array.shape
    if shape not in ((1, 1, 1, 1), (1, channels, 1, 1)):
        raise Decline("a constant varies along another axis than the channels")
    return np.resize(array, channels)


SHIFT_AS_CONV = Pass(
    "shift-as-conv",
    [shift_as_conv],
    description="Write a scale and shift between Convs as a depthwise Conv, to stay blocked",
    phase=Phase.LAYOUT,
)
