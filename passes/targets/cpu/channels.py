"""Convs whose channel counts suit the blocked kernels badly."""

import math

import numpy as np

from graphopt import Decline, Node, Pass, Phase, Replacement, Rewriter, Value, op, rule
from graphopt.toolkit import operand

from ...common.convs import explicit_pads
from .blocked import (
    BLOCK,
    CHANNEL_ALIGNMENT,
    TO_CHANNELS_FIRST,
    bias_of,
    constant,
    is_blocked,
    is_dense,
    spread_along_width,
    weight_shape,
)

# With fewer products for each output, interleaving the pixels costs more than is saved.
_MIN_PRODUCTS = 128


@rule(op.Conv("x", ..., name="conv", group=1))
def pad_input_channels(rw: Rewriter, x: Value, conv: Node) -> Replacement:
    """Up to three channels of zeros let a Conv have a blocked kernel at all."""
    outputs, inputs, *kernel = weight_shape(rw, conv)
    if is_blocked(outputs, inputs) or len(kernel) > 2:
        return None
    if min(outputs, inputs) < BLOCK or math.prod(kernel) == 1:
        return Decline("it would not gain from a blocked kernel")
    after = [0, -inputs % CHANNEL_ALIGNMENT, *[0] * len(kernel)]
    weight = np.pad(constant(rw, operand(conv, 1)), [(0, count) for count in after])
    return rw.copy(conv, rw.op.Pad(x, pads=[*[0] * len(after), *after]), weight).outputs


@rule(op.Conv("x", ..., name="conv"))
def several_pixels_at_once(rw: Rewriter, x: Value, conv: Node) -> Replacement:
    """The kernel computes a whole block of outputs anyway, so fill it with neighbouring pixels."""
    outputs, inputs, *kernel = weight_shape(rw, conv)
    if len(kernel) != 2 or outputs > BLOCK // 2 or not is_dense(rw, conv):
        return None
    if kernel[1] < 3 or inputs * math.prod(kernel) < _MIN_PRODUCTS:
        return Decline("its kernel is too small to gain")
    if not is_blocked(outputs, inputs):
        return Decline("its channel counts have no blocked kernel")
    width = rw.shape(conv.outputs[0])[-1]
    fitting = [count for count in range(2, BLOCK // outputs + 1) if width % count == 0]
    if not fitting:
        return Decline("its width is not known to divide")
    pixels = fitting[-1]
    weight, bias = constant(rw, operand(conv, 1)), bias_of(rw, conv)
    shifted = [np.pad(weight, [(0, 0)] * 3 + [(at, pixels - 1 - at)]) for at in range(pixels)]
    groups = rw.op.Conv(
        x,
        np.concatenate(shifted),
        None if bias is None else np.tile(bias, pixels),
        pads=explicit_pads(rw, conv, 2),
        strides=[1, pixels],
    )
    return rw.op.Transpose(spread_along_width(rw, groups, pixels), perm=TO_CHANNELS_FIRST)


FILL_BLOCKS = Pass(
    "fill-channel-blocks",
    [pad_input_channels, several_pixels_at_once],
    description="Fit Convs with odd or few channels to ONNX Runtime's blocks of channels",
    phase=Phase.LAYOUT,
)
