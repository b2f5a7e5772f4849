"""Large linear layers as pointwise Convs over a column of tokens.

ONNX Runtime's blocked Conv adds the bias itself and streams its weights faster than MatMul does.
It merges the Transposes on either side into the copies in and out of the blocked layout.
"""

from collections.abc import Iterator
from typing import NamedTuple

from graphopt import (
    Array,
    Decline,
    Dim,
    Node,
    Pass,
    Phase,
    Replacement,
    Rewriter,
    Value,
    const,
    exclusive,
    graph_rule,
    op,
    used_by,
    value,
)
from graphopt.toolkit import feeds_a_step, operand

from .blocked import BLOCK, TO_CHANNELS_FIRST, TO_CHANNELS_LAST, bias_of, constant, weight_shape
from .regions import Moved, Region

# The kernel does not tile its rows, so long sequences go through it one at a time. Short ones go
# as a single column, which reads the weights once.
_LONG_SEQUENCE = 128
# An output layer over a vocabulary gains on single tokens, and loses on prompts.
_WIDEST = 16


class Linear(NamedTuple):
    weight: Array  # [outputs, inputs]
    bias: Array | None
    output: Value


class Tokens(NamedTuple):
    """Computed sizes: the leading axes of a layer's input, and the height of a column."""

    leading: Value
    height: Value


@graph_rule
def linear_as_conv(rw: Rewriter, *, min_weights: int = 500_000) -> Iterator[Replacement]:
    region = Region(rw)
    known: dict[tuple[Dim, ...], Tokens] = {}

    def move(node: Node) -> Moved | None:
        if node.op_type not in ("MatMul", "Gemm"):
            return None
        x, layer = operand(node), _linear(rw, node, min_weights)
        if any(reader.op_type == "Split" for reader in layer.output.consumers()):
            raise Decline("ONNX Runtime would lose the widths of its parts, which Attention needs")
        if feeds_a_step(layer.output):
            raise Decline("its last bit can decide a whole number")
        leading, (outputs, inputs) = rw.shape(x)[:-1], layer.weight.shape
        if outputs > _WIDEST * inputs and rw.shapes.as_given(leading[-1]) != {1}:
            raise Decline("copying so wide a result out of its blocks takes what the kernel gains")
        if leading not in known or not all(size.graph for size in known[leading]):
            known[leading] = _count_tokens(rw, x)
        tokens = known[leading]
        column = region.in_4d(x) or _as_column(rw, x, tokens, inputs)
        y = rw.op.Conv(column, layer.weight[:, :, None, None], layer.bias)
        shape = rw.op.Concat(tokens.leading, [outputs], axis=0)
        rows = rw.op.Reshape(rw.op.Transpose(y, perm=TO_CHANNELS_LAST), shape, allowzero=1)
        return Moved(layer.output, rows, y)

    if rw.opset >= 15:
        yield from region.sweep(move)


def _linear(rw: Rewriter, node: Node, min_weights: int) -> Linear:
    shape = weight_shape(rw, node)
    if len(shape) != 2 or rw.rank(operand(node)) < 2:
        raise Decline("it is not a product of rows and a matrix")
    if shape[0] * shape[1] < min_weights or shape[rw.attribute(node, "transB", 0)] % BLOCK:
        raise Decline("the matrix is small, or its inputs are not whole blocks of channels")
    if node.op_type == "MatMul":
        return _with_added_bias(rw, constant(rw, operand(node, 1)).T, node.outputs[0])
    if [rw.attribute(node, name) for name in ("transA", "alpha", "beta")] != [0, 1, 1]:
        raise Decline("it scales, or transposes its input")
    weight, bias = constant(rw, operand(node, 1)), bias_of(rw, node)
    weight = weight if rw.attribute(node, "transB") else weight.T
    if bias is not None and bias.shape != weight.shape[:1]:
        raise Decline("its bias is not one number for each output")
    return Linear(weight, bias, node.outputs[0])


def _with_added_bias(rw: Rewriter, weight: Array, product: Value) -> Linear:
    added = value("total", op.Add("product", const("bias", shape=weight.shape[:1])))
    found = rw.match(used_by(exclusive("product"), added), product)
    return Linear(weight, found["bias"], found["total"]) if found else Linear(weight, None, product)


def _count_tokens(rw: Rewriter, x: Value) -> Tokens:
    """The height is never 0, which Conv refuses: no tokens make an empty batch instead."""
    leading, length = rw.op.Shape(x, end=-1), rw.op.Shape(x, start=-2, end=-1)
    total = rw.op.Max(rw.op.ReduceProd(leading), [1])
    return Tokens(leading, rw.op.Where(rw.op.Less(length, [_LONG_SEQUENCE]), total, length))


def _as_column(rw: Rewriter, x: Value, tokens: Tokens, channels: int) -> Value:
    shape = rw.op.Concat([-1], tokens.height, [1, channels], axis=0)
    return rw.op.Transpose(rw.op.Reshape(x, shape), perm=TO_CHANNELS_FIRST)


LINEAR_AS_CONV = Pass(
    "linear-as-conv",
    [linear_as_conv],
    description="Write large MatMul and Gemm layers as pointwise Conv, for the blocked kernels",
    phase=Phase.LAYOUT,
)
