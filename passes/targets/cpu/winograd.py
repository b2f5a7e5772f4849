"""Winograd's F(2, 3) along the height of a 3x3 Conv: two output rows for four products, not six.

With input rows d0..d3 and kernel rows g0..g2:

    m0 = (d0 - d2) g0                    m1 = (d1 + d2) (g0 + g1 + g2) / 2
    m3 = (d1 - d3) g2                    m2 = (d2 - d1) (g0 - g1 + g2) / 2
    upper row = m0 + m1 + m2             lower row = m1 - m2 - m3
"""

import numpy as np

from graphopt import Decline, Node, Pass, Phase, Replacement, Rewriter, Value, at_least, op, rule
from graphopt.toolkit import operand

from ...common.convs import explicit_pads
from ...common.uses import free_to_round
from .blocked import BLOCK, bias_of, constant, is_dense, weight_shape

# Below these, the additions and the larger weights cost what the products save.
_MIN_CHANNELS = 128
_MIN_PIXELS = 16 * 16

_INPUT_ROWS = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]], np.float32)
_KERNEL_ROWS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)


@rule(free_to_round(op.Conv("x", ..., name="conv")))
def winograd_rows(rw: Rewriter, x: Value, conv: Node) -> Replacement:
    outputs, inputs, *kernel = weight_shape(rw, conv)
    if kernel != [3, 3] or not is_dense(rw, conv) or explicit_pads(rw, conv, 2) != (1, 1, 1, 1):
        return None
    height, width = rw.shape(x)[2:]
    if height % 2 != 0:
        return Decline("its height is not known to be even")
    if min(outputs, inputs) < _MIN_CHANNELS or inputs % BLOCK:
        return Decline("it has too few channels to gain, or not whole blocks of them")
    if at_least(_MIN_PIXELS - 1, height * width):
        return Decline("its image is too small to gain")

    weight, bias = _KERNEL_ROWS @ constant(rw, operand(conv, 1)), bias_of(rw, conv)

    def product(index: int) -> Value:
        taps = np.tile(_INPUT_ROWS[index, :, None], (inputs, 1, 1, 1))
        rows = rw.op.Conv(x, taps, group=inputs, strides=[2, 1], pads=[1, 0, 1, 0])
        in_both_rows = index == 1
        kernel_row = weight[:, :, index : index + 1]
        return rw.op.Conv(rows, kernel_row, bias if in_both_rows else None, pads=[0, 1, 0, 1])

    m0, m1, m2, m3 = map(product, range(4))
    upper, lower = rw.op.Add(rw.op.Add(m1, m2), m0), rw.op.Sub(rw.op.Sub(m1, m2), m3)
    image = rw.op.Slice(rw.op.Shape(x), starts=[2], ends=[4])
    shape = rw.op.Concat([0, outputs], image, axis=0)
    return rw.op.Reshape(rw.op.Concat(upper, lower, axis=3), shape)


WINOGRAD = Pass(
    "winograd-conv",
    [winograd_rows],
    description="Compute wide 3x3 Convs with a third fewer products and a third more weights",
    phase=Phase.LAYOUT,
)
