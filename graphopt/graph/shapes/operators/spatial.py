"""Convolution, pooling and resizing."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphopt.graph.shapes.arithmetic import minimum, truncating_divide
from graphopt.graph.shapes.facts import Facts, Shape
from graphopt.graph.shapes.operators.call import Call, Underivable, known, rule
from graphopt.graph.shapes.size import Dim

# Up to this denominator a scale times a size is exact in float32, as ONNX Runtime computes it.
_MAX_EXACT_DENOMINATOR = 64


class _Window(NamedTuple):
    """How a kernel slides along one axis."""

    length: Dim
    extent: Dim
    stride: int
    before: int
    after: int


def _windows(call: Call, lengths: Shape, kernel: Sequence[Dim]) -> Iterator[_Window]:
    rank = len(lengths)
    strides = call.attribute("strides") or [1] * rank
    dilations = call.attribute("dilations") or [1] * rank
    is_explicit = call.attribute("auto_pad", "NOTSET") in ("NOTSET", "")
    pads = (call.attribute("pads") if is_explicit else None) or [0] * 2 * rank
    for axis, length in enumerate(lengths):
        extent = (kernel[axis] - 1) * dilations[axis] + 1
        yield _Window(length, extent, strides[axis], pads[axis], pads[rank + axis])


def _pads_to_same(call: Call) -> bool:
    return call.attribute("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def convolved(
    call: Call, weights: Shape, *, channels_last: bool = False, kernel_start: int = 2
) -> Shape:
    """The output shape of a convolution of the first input."""
    source = call.input(0).shape or tuple(call.fresh() for _ in weights)
    lengths = source[1:-1] if channels_last else source[2:]
    dims = []
    for length, extent, stride, before, after in _windows(call, lengths, weights[kernel_start:]):
        if _pads_to_same(call):
            dims.append((length + stride - 1) // stride)
        else:
            dims.append((length + before + after - extent) // stride + 1)
            call.require(dims[-1], 1)
    return (source[0], *dims, weights[0]) if channels_last else (source[0], weights[0], *dims)


@rule("Conv")
@rule("FusedConv", "com.microsoft")
def conv(call: Call) -> Facts:
    return call.result(convolved(call, call.shape(1)))


@rule("ConvInteger")
def conv_integer(call: Call) -> Facts:
    return Facts(ir.DataType.INT32, convolved(call, call.shape(1)))


@rule("QLinearConv")
@rule("QLinearConv", "com.microsoft")
def quantized_conv(call: Call) -> Facts:
    channels_last = bool(call.attribute("channels_last"))
    return Facts(call.input(7).dtype, convolved(call, call.shape(3), channels_last=channels_last))


@rule("ConvTranspose")
def conv_transpose(call: Call) -> Facts:
    weights = call.shape(1)
    source = call.input(0).shape or tuple(call.fresh() for _ in weights)
    leading = [source[0], weights[1] * call.attribute("group", 1)]
    rank = len(source) - 2
    if call.attribute("output_shape"):
        return call.result([*leading, *call.attribute("output_shape")[-rank:]])
    extras = call.attribute("output_padding") or [0] * rank
    dims = []
    for window, extra in zip(_windows(call, source[2:], weights[2:]), extras, strict=True):
        full = (window.length - 1) * window.stride + window.extent + extra
        if _pads_to_same(call):
            dims.append(minimum(full, window.length * window.stride))
        else:
            dims.append(full - window.before - window.after)
    return call.result([*leading, *dims])


def pooled(call: Call, *, channels_last: bool = False) -> list[Dim | None]:
    source = call.shape(0)
    lengths = source[1:-1] if channels_last else source[2:]
    for length in lengths:
        call.require(length, 1)
    windows = _windows(call, lengths, known(call.attribute("kernel_shape")))
    dims = [_pooled_length(call, window) for window in windows]
    return [source[0], *dims, source[-1]] if channels_last else [*source[:2], *dims]


def _pooled_length(call: Call, window: _Window) -> Dim | None:
    length, extent, stride, before, after = window
    if _pads_to_same(call):
        # With dilations ONNX Runtime pads less than the standard says.
        is_plain = all(dilation == 1 for dilation in call.attribute("dilations", ()))
        return (length + stride - 1) // stride if is_plain else None
    room = length + before + after - extent
    if call.attribute("ceil_mode"):
        # A last window that would start in the padding is dropped.
        return minimum((room + stride - 1) // stride, (length + before - 1) // stride) + 1
    # ONNX Runtime rounds toward zero where the window overhangs a short input.
    return known(truncating_divide(room, stride)) + 1


@rule("MaxPool AveragePool LpPool")
def pool(call: Call) -> list[Facts]:
    values = call.result(pooled(call))
    return [values, Facts(ir.DataType.INT64, values.shape)]


@rule("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def global_pool(call: Call) -> Facts:
    source = call.shape(0)
    return call.result([*source[:2], *[1] * (len(source) - 2)])


@rule("Resize Upsample")
def resize(call: Call) -> Facts:
    source = call.shape(0)
    dims: list[Dim | None] = list(source)
    axes = call.attribute("axes") or range(len(source))
    if call.has(3) and call.input(3).shape != (0,):
        if call.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
            raise Underivable
        for axis, length in zip(axes, call.entries(3), strict=True):
            dims[axis] = length
        return call.result(dims)
    index = 2 if call.node.op_type == "Resize" and call.opset > 10 else 1
    is_cropped = call.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    if is_cropped or (call.has(index) and call.input(index).constant is None):
        return call.result([None] * len(source))
    for axis, scale in zip(axes, call.attribute("scales") or call.array(index), strict=True):
        dims[axis] = _scaled(source[axis], float(scale))
    return call.result(dims)


def _scaled(length: Dim, scale: float) -> Dim | None:
    numerator, denominator = scale.as_integer_ratio()
    if denominator <= _MAX_EXACT_DENOMINATOR:
        return length * numerator // denominator
    return int(np.float32(scale) * np.float32(length)) if isinstance(length, int) else None
