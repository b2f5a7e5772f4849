"""QuantizeLinear and DequantizeLinear with fewer scales and types. Weights stay integers."""

import numpy as np
import onnx_ir as ir

from graphopt.graph.axes.settings import operand, operands
from graphopt.graph.builder import Builder
from graphopt.graph.decline import Decline
from graphopt.opset.step import Outputs, cast, length

_FLOAT = ir.DataType.FLOAT


def dequantize_per_tensor(rw: Builder, node: ir.Node) -> Outputs:
    x, scale, *zero = operands(node)
    if _is_single(rw, scale):
        return _with_scalars(rw, node)
    return [_dequantized(rw, node, x, scale, zero)]


def quantize_per_tensor(rw: Builder, node: ir.Node) -> Outputs:
    is_single = _is_single(rw, operand(node, 1))
    return _with_scalars(rw, node) if is_single else [_quantized(rw, node)]


def dequantize_without_blocks(rw: Builder, node: ir.Node) -> Outputs:
    if not rw.attribute(node, "block_size"):
        return dequantize_whole_bytes(rw, node)
    x, scale, *zero = (_widened(rw, value) for value in operands(node))
    return [_dequantized(rw, node, x, scale, zero)]


def quantize_without_blocks(rw: Builder, node: ir.Node) -> Outputs:
    if rw.attribute(node, "block_size"):
        return [_quantized(rw, node)]
    if not rw.attribute(node, "output_dtype"):
        return None
    x, scale, *zero = operands(node)
    zeros = rw.op.Expand(np.zeros((), rw.dtype(node.outputs[0]).numpy()), rw.op.Shape(scale))
    return rw.copy(node, x, scale, *zero or [zeros], output_dtype=None).outputs


def dequantize_whole_bytes(rw: Builder, node: ir.Node) -> Outputs:
    x, scale, *zero = operands(node)
    if (wide := _widened(rw, x)) is x:
        return None
    if rw.dtype(wide) == ir.DataType.INT32 and zero:  # int32 takes no zero point
        return [_dequantized(rw, node, wide, scale, [_widened(rw, zero[0])])]
    return rw.copy(node, wide, scale, *(_widened(rw, each) for each in zero)).outputs


def in_float32(rw: Builder, node: ir.Node) -> Outputs:
    x, scale = operands(node)[:2]
    if rw.shapes.dtype(scale) in (_FLOAT, None):
        return None
    x = cast(rw, x, _FLOAT) if node.op_type == "QuantizeLinear" else x
    result = rw.copy(node, x, cast(rw, scale, _FLOAT)).outputs[0]
    return [cast(rw, result, rw.dtype(node.outputs[0]))]


def dequantize_in_type_of_scale(rw: Builder, node: ir.Node) -> Outputs:
    if not (wanted := rw.attribute(node, "output_dtype")):
        return None
    x, scale = operands(node)[:2]
    return rw.copy(node, x, cast(rw, scale, ir.DataType(wanted)), output_dtype=None).outputs


def quantize_in_type_of_scale(rw: Builder, node: ir.Node) -> Outputs:
    x, scale = operands(node)[:2]
    precision = ir.DataType(rw.attribute(node, "precision") or rw.dtype(scale))
    return rw.copy(node, cast(rw, x, precision), cast(rw, scale, precision), precision=None).outputs


def _is_single(rw: Builder, scale: ir.Value) -> bool:
    return rw.shape(scale) in ((), (1,))


def _with_scalars(rw: Builder, node: ir.Node) -> Outputs:
    x, *parameters = operands(node)
    scalars = (rw.op.Squeeze(each) if rw.rank(each) else each for each in parameters)
    return rw.copy(node, x, *scalars, axis=None).outputs


def _widened(rw: Builder, value: ir.Value) -> ir.Value:
    """Integers of a width that came with this opset, in the next that the one before has."""
    dtype = rw.dtype(value)
    if not dtype.is_integer() or dtype.bitwidth not in ((2,) if rw.opset > 21 else (4, 16)):
        return value
    if (array := rw.constant(value)) is None:
        raise Decline(f"it takes no {dtype.name.lower()} there")
    return rw.value(array.astype(np.int32 if dtype.bitwidth == 16 else np.int8))


def _dequantized(
    rw: Builder, node: ir.Node, x: ir.Value, scale: ir.Value, zero: list[ir.Value]
) -> ir.Value:
    steps = rw.op.DequantizeLinear(x, np.float32(1))
    if zero and ((offsets := rw.constant(zero[0])) is None or offsets.any()):
        steps = rw.op.Sub(steps, _spread(rw, node, x, cast(rw, zero[0], _FLOAT)))
    product = rw.op.Mul(steps, _spread(rw, node, x, cast(rw, scale, _FLOAT)))
    return cast(rw, product, rw.dtype(scale))


def _quantized(rw: Builder, node: ir.Node) -> ir.Value:
    x, scale, *zero = (cast(rw, value, _FLOAT) for value in operands(node))
    dtype = rw.dtype(node.outputs[0])
    if not dtype.is_integer():
        raise Decline(f"it has several scales for {dtype.name.lower()}")
    steps = rw.op.Div(x, _spread(rw, node, x, scale))
    if zero:
        steps = rw.op.Add(rw.op.Round(steps), _spread(rw, node, x, zero[0]))
    return rw.op.QuantizeLinear(steps, np.float32(1), np.zeros((), dtype.numpy()))


def _spread(rw: Builder, node: ir.Node, x: ir.Value, parameter: ir.Value) -> ir.Value:
    """A scale or zero point, in a shape that broadcasts against the data."""
    axis = rw.attribute(node, "axis")
    if block := rw.attribute(node, "block_size"):
        blocks = rw.op.Div(rw.op.Range(0, length(rw, x, axis), 1), block)
        return rw.op.Gather(parameter, blocks, axis=axis)
    if _is_single(rw, parameter):
        return parameter
    return rw.op.Reshape(parameter, [-1, *[1] * (rw.rank(x) - 1 - axis % rw.rank(x))])
