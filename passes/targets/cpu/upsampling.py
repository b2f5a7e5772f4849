"""A 3x3 Conv after nearest 2x upsampling, computed on the small image.

Of the three rows under the kernel, two are copies of one input row, so their taps add up. Each of
the four output phases is then a 2x2 Conv: 16 products for an input pixel instead of 36.
"""

import numpy as np

from graphopt import Decline, Node, Pass, Phase, Replacement, Rewriter, Value, op, rule
from graphopt.toolkit import operand

from ...common.convs import explicit_pads
from ...common.uses import free_to_round
from .blocked import bias_of, constant, is_dense, weight_shape

# Below this, interleaving the phases costs what the smaller kernels save.
_MIN_CHANNELS = 64

# For even and odd output rows: which of the three taps fall on each of the two input rows.
_TAPS = np.array([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]], np.float32)

# The ways to write output[i] = input[i // 2].
_REPEATING_MODES = {
    "asymmetric": ("floor", "round_prefer_floor"),
    "half_pixel": ("round_prefer_floor", "round_prefer_ceil"),
    "pytorch_half_pixel": ("round_prefer_floor", "round_prefer_ceil"),
}


@rule(free_to_round(op.Conv(op.Resize("x", ..., name="resize", mode="nearest"), ..., name="conv")))
def conv_before_upsampling(rw: Rewriter, x: Value, resize: Node, conv: Node) -> Replacement:
    _, inputs, *kernel = weight_shape(rw, conv)
    if kernel != [3, 3] or not is_dense(rw, conv) or explicit_pads(rw, conv, 2) != (1, 1, 1, 1):
        return Decline("it is not a plain 3x3 convolution that keeps the size")
    if inputs < _MIN_CHANNELS:
        return Decline("it has too few channels to gain")
    if not _doubles_pixels(rw, resize):
        return Decline("the Resize does not repeat each pixel twice")
    weight, bias = constant(rw, operand(conv, 1)), bias_of(rw, conv)
    phases = [
        rw.op.Conv(
            x, _TAPS[row] @ weight @ _TAPS[column].T, bias, pads=[1 - row, 1 - column, row, column]
        )
        for row in (0, 1)
        for column in (0, 1)
    ]
    return rw.op.DepthToSpace(rw.op.Concat(*phases, axis=1), blocksize=2)


def _doubles_pixels(rw: Rewriter, resize: Node) -> bool:
    modes = _REPEATING_MODES.get(rw.attribute(resize, "coordinate_transformation_mode"), ())
    if rw.attribute(resize, "nearest_mode") not in modes:
        return False
    # A scale of 2.1 doubles a small size too, and picks other pixels.
    if any(scale not in (1, 2) for scale in rw.attribute(resize, "scales", ())):
        return False
    batch, channels, height, width = rw.shape(operand(resize))
    return rw.shape(resize.outputs[0]) == (batch, channels, 2 * height, 2 * width)


UPSAMPLED_CONV = Pass(
    "conv-before-upsampling",
    [conv_before_upsampling],
    description="Compute a 3x3 Conv of a 2x upsampled image on the small image",
    phase=Phase.LAYOUT,
)
