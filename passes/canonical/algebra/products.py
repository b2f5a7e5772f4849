"""Matrix products and convolutions that take over their neighbours."""

import numpy as np

from graphopt import (
    Array,
    Decline,
    Dim,
    Node,
    Replacement,
    Rewriter,
    Value,
    const,
    op,
    optional,
    rule,
)
from graphopt.toolkit import FLOATS, VIEWS

from ...common.axes import operand
from ...common.permutation import perm_of
from ...common.uses import is_free_to_change, require_free_rounding, require_unshared
from .affine import stored


@rule(op.Add(op("MatMul", "Gemm")("a", "b", name="product"), "bias"))
def add_into_gemm(rw: Rewriter, a: Value, b: Value, bias: Value, product: Node) -> Replacement:
    _require_float_matrices(rw, a, b)
    require_unshared(rw, product)
    result = product.outputs[0]
    require_free_rounding(result)
    if bias is result or not _broadcasts_to(rw.shape(bias), rw.shape(result)):
        return Decline("the addend is larger than the product")
    if product.op_type == "Gemm":
        return rw.copy(product, a, b, bias, beta=None).outputs
    return rw.op.Gemm(a, b, bias)


@rule(op("MatMul", "Gemm")("a", "b", ..., name="product"))
def transpose_into_gemm(rw: Rewriter, a: Value, b: Value, product: Node) -> Replacement:
    sources = {flag: _untransposed(rw, value) for flag, value in (("transA", a), ("transB", b))}
    if not any(sources.values()):
        return None
    _require_float_matrices(rw, a, b)
    inputs = (sources["transA"] or a, sources["transB"] or b)
    flags = {flag: 1 - rw.attribute(product, flag, 0) for flag, x in sources.items() if x}
    if product.op_type == "Gemm":
        return rw.copy(product, *inputs, **flags).outputs
    if rw.opset < 11:
        return Decline("before opset 11 a Gemm needs a bias")
    return rw.op.Gemm(*inputs, **flags)


def _untransposed(rw: Rewriter, value: Value) -> Value | None:
    node = rw.producer(value, "Transpose")
    return operand(node) if node is not None and perm_of(rw, node) == (1, 0) else None


def _require_float_matrices(rw: Rewriter, a: Value, b: Value) -> None:
    if rw.rank(a) != 2 or rw.rank(b) != 2 or rw.dtype(a) not in FLOATS:
        raise Decline("a Gemm multiplies matrices of floats")
    if any(rw.producer(_untransposed(rw, x) or x, "DequantizeLinear") for x in (a, b)):
        raise Decline("runtimes know the quantized product as it is")


def _broadcasts_to(shape: tuple[Dim, ...], full: tuple[Dim, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(full), strict=False)
    return len(shape) <= len(full) and all(size in (1, other) for size, other in pairs)


@rule(
    op(*VIEWS)(
        op("MatMul", "Gemm")(
            op(*VIEWS)("x", ..., name="rows"), "b", optional("bias"), name="product"
        ),
        ...,
        name="view",
    )
)
def multiply_without_flattening(
    rw: Rewriter, x: Value, b: Value, bias: Value | None, rows: Node, product: Node, view: Node
) -> Replacement:
    """MatMul takes any number of leading axes, so they need not be merged and restored."""
    require_unshared(rw, product)
    source, result = rw.shape(x), rw.shape(view.outputs[0])
    if rw.rank(b) != 2 or min(len(source), rw.rank(rows.outputs[0])) < 2:
        return None
    if source[-1] != rw.shape(rows.outputs[0])[-1] or result != (*source[:-1], rw.shape(b)[1]):
        return Decline("the views do more than merge and restore the leading axes")
    plain = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}
    if any(rw.attribute(product, name, default) != default for name, default in plain.items()):
        return Decline("the Gemm scales or transposes")
    if bias is not None and (rw.rank(bias) > 1 or rw.sole_consumer(rows.outputs[0]) is None):
        return Decline("the bias is not a vector, or no node would be saved")
    value = rw.op.MatMul(x, b)
    return value if bias is None else rw.op.Add(value, bias)


@rule(
    op.Conv(
        op.Conv("x", const(), optional(const("bias")), name="first", group=1),
        const(),
        optional(const("next_bias")),
        name="second",
        group=1,
    )
)
def merge_pointwise_conv(
    rw: Rewriter, x: Value, bias: Array | None, next_bias: Array | None, first: Node, second: Node
) -> Replacement:
    """A Conv and a 1x1 Conv are one Conv, which pays unless the channels between are few."""
    require_unshared(rw, first)
    require_free_rounding(second.outputs[0])
    if not _is_pointwise(rw, second):
        return Decline("the second Conv looks at several positions")
    weights = [operand(first, 1), operand(second, 1)]
    if not all(is_free_to_change(rw, weight) for weight in weights):
        return Decline("a shared weight would have to be stored twice")
    weight, mixing = (np.asarray(rw.constant(weight)) for weight in weights)
    if len(mixing) * weight[0].size > weight.size + mixing.size:
        return Decline("the merged weight would be larger")
    matrix, dtype = mixing.reshape(mixing.shape[:2]).astype(np.float64), rw.dtype(x)
    merged = stored(np.tensordot(matrix, weight, 1), dtype)
    if bias is None:
        return rw.copy(first, x, merged, next_bias).outputs
    added = matrix @ bias + (0 if next_bias is None else next_bias)
    return rw.copy(first, x, merged, stored(added, dtype)).outputs


def _is_pointwise(rw: Rewriter, conv: Node) -> bool:
    window = (*rw.shape(operand(conv, 1))[2:], *rw.attribute(conv, "strides", ()))
    return set(window) == {1} and not any(rw.attribute(conv, "pads", ()))


@rule(op.Conv(op.Gather("x", const("order"), axis=1), const("weight"), ..., name="conv", group=1))
def channel_order_into_conv(
    rw: Rewriter, x: Value, order: Array, weight: Array, conv: Node
) -> Replacement:
    channels = weight.shape[1]
    if order.shape != (channels,) or rw.shape(x)[1] != channels:
        return None
    if sorted(order % channels) != list(range(channels)) or not rw.sole_consumer(operand(conv, 1)):
        return Decline("it does more than reorder the channels, or the weight is shared")
    return rw.copy(conv, x, weight[:, np.argsort(order % channels)]).outputs
