"""1-D convolutions written as 2-D ones of height 1, which have blocked kernels."""

from collections.abc import Iterator

import numpy as np

from graphopt import Decline, Node, Pass, Phase, Replacement, Rewriter, Value, graph_rule, op, rule
from graphopt.toolkit import operand

from ...common.convs import explicit_pads
from .blocked import (
    BLOCK,
    TO_CHANNELS_FIRST,
    bias_of,
    constant,
    is_blocked,
    spread_along_width,
    weight_shape,
)
from .regions import Moved, Region

_HEIGHT = [2]
# With AVX2. Still narrower layers take too little time for threads to matter.
_OUTPUTS_OF_ONE_THREAD = 32


@graph_rule
def conv_as_2d(rw: Rewriter) -> Iterator[Replacement]:
    region = Region(rw)
    return region.sweep(lambda node: _move(rw, region, node) if node.op_type == "Conv" else None)


def _move(rw: Rewriter, region: Region, conv: Node) -> Moved | None:
    if len(shape := weight_shape(rw, conv)) != 3:
        return None
    outputs, inputs, width = shape
    if not is_blocked(outputs, inputs, rw.attribute(conv, "group")):
        raise Decline("its channel counts have no blocked kernel")
    if BLOCK < outputs <= _OUTPUTS_OF_ONE_THREAD and inputs > BLOCK:
        raise Decline("with so few outputs and one row, the blocked kernel would use one thread")
    x = region.in_4d(operand(conv))
    if x is None and width == 1:
        raise Decline("a lone pointwise convolution is a matrix product already")
    pads = rw.attribute(conv, "pads")
    y = rw.op.Conv(
        x or rw.op.Unsqueeze(operand(conv), axes=_HEIGHT),
        constant(rw, operand(conv, 1))[:, :, None],
        bias_of(rw, conv),
        auto_pad=conv.attributes.get("auto_pad"),
        group=conv.attributes.get("group"),
        pads=pads and [0, pads[0], 0, pads[1]],
        strides=[1, *rw.attribute(conv, "strides", [1])],
        dilations=[1, *rw.attribute(conv, "dilations", [1])],
    )
    return Moved(conv.outputs[0], rw.op.Squeeze(y, axes=_HEIGHT), y)


@rule(op.ConvTranspose("x", ..., name="deconv", group=1))
def conv_transpose_as_conv(rw: Rewriter, x: Value, deconv: Node) -> Replacement:
    """Each of the `stride` phases of the output is a Conv with every stride-th tap, reversed."""
    if len(shape := weight_shape(rw, deconv)) != 3:
        return None
    inputs, outputs, width = shape
    (stride,) = rw.attribute(deconv, "strides", [1])
    if rw.attribute(deconv, "dilations", (1,)) != (1,) or rw.attribute(deconv, "output_shape"):
        return Decline("it is dilated, or its padding depends on the size")
    if width % stride or width == stride:
        return Decline("its kernel is not two or more whole strides")
    if not is_blocked(outputs * stride, inputs) or min(inputs, outputs * stride) < BLOCK:
        return Decline("its channel counts have no blocked kernel")
    front, back = explicit_pads(rw, deconv, 1)
    back -= rw.attribute(deconv, "output_padding", [0])[0]
    if back < 0:
        return Decline("its output is longer than its taps reach")

    taps = width // stride
    weight = constant(rw, operand(deconv, 1)).reshape(inputs, outputs, taps, stride)[:, :, ::-1]
    bias = bias_of(rw, deconv)
    phases = rw.op.Conv(
        rw.op.Unsqueeze(x, axes=_HEIGHT),
        weight.transpose(3, 1, 0, 2).reshape(stride * outputs, inputs, 1, taps),
        None if bias is None else np.tile(bias, stride),
        pads=[0, taps - 1, 0, taps - 1],
    )
    frames = spread_along_width(rw, phases, stride)
    if front or back:
        frames = rw.op.Slice(frames, starts=[front], ends=[-back or 2**63 - 1], axes=[2])
    return rw.op.Squeeze(rw.op.Transpose(frames, perm=TO_CHANNELS_FIRST), axes=_HEIGHT)


CONV_1D = Pass(
    "conv1d-as-2d",
    [conv_as_2d, conv_transpose_as_conv],
    description="Write 1-D Conv and ConvTranspose as 2-D Conv, for ONNX Runtime's blocked kernels",
    phase=Phase.LAYOUT,
)
