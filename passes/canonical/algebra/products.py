"""Matrix products and convolutions that take over their neighbours."""

from functools import partial

import numpy as np

from graphopt import (
    Array,
    Decline,
    Node,
    Pattern,
    Replacement,
    Rewriter,
    Value,
    const,
    constraint,
    exclusive,
    op,
    optional,
    rule,
    value,
)
from graphopt.toolkit import FLOATS, VIEWS

from ...common.reshaping import broadcasts_to
from ...common.uses import free_to_round, own
from .affine import stored

_PRODUCT = op("MatMul", "Gemm")


@constraint("runtimes know the quantized product as it is")
def _unquantized(rw: Rewriter, x: Value) -> bool:
    return rw.match(op.DequantizeLinear | op.Transpose(op.DequantizeLinear), x) is None


def _matrix(name: str) -> Pattern:
    return _unquantized(value(name, shape=("_", "_"), dtype=FLOATS))


def _transposed(name: str) -> Pattern:
    """The matrix `name` transposed, by a node that is bound to "flip_" and the same name."""
    flip = partial(op.Transpose, _matrix(name), name=f"flip_{name}")
    return flip(perm=(1, 0)) | flip(perm=None)


_A, _B = _matrix("a"), _matrix("b")


@rule(op.Add(exclusive(free_to_round(value("y", _PRODUCT(_A, _B, name="product")))), "bias"))
def add_into_gemm(
    rw: Rewriter, a: Value, b: Value, y: Value, bias: Value, product: Node
) -> Replacement:
    if bias is y or not broadcasts_to(rw.shape(bias), rw.shape(y)):
        return Decline("the addend is larger than the product")
    if product.op_type == "Gemm":
        return rw.copy(product, a, b, bias, beta=None).outputs
    return rw.op.Gemm(a, b, bias)


@rule(
    _PRODUCT(_transposed("a"), _transposed("b") | _B, ..., name="product")
    | _PRODUCT(_A, _transposed("b"), ..., name="product")
)
def transpose_into_gemm(
    rw: Rewriter, a: Value, b: Value, flip_a: Node | None, flip_b: Node | None, product: Node
) -> Replacement:
    flips = {"transA": flip_a, "transB": flip_b}
    flags = {flag: 1 - rw.attribute(product, flag, 0) for flag, flip in flips.items() if flip}
    if product.op_type == "Gemm":
        return rw.copy(product, a, b, **flags).outputs
    if rw.opset < 11:
        return Decline("before opset 11 a Gemm needs a bias")
    return rw.op.Gemm(a, b, **flags)


_ROWS = op(*VIEWS)(value("x", shape=("*leading", "last", "inner")), ...)
_FACTORS = value("rows", _ROWS, shape=(..., "_", "inner")), value("b", shape=("_", "columns"))
_PLAIN_PRODUCT = op.MatMul(*_FACTORS) | op.Gemm(
    *_FACTORS, optional("bias"), alpha=1, beta=1, transA=0, transB=0
)


@rule(value("y", op(*VIEWS)(exclusive(_PLAIN_PRODUCT), ...), shape=("*leading", "last", "columns")))
def multiply_without_flattening(
    rw: Rewriter, x: Value, rows: Value, b: Value, bias: Value | None
) -> Replacement:
    """MatMul takes any number of leading axes, so they need not be merged and restored."""
    if bias is None:
        return rw.op.MatMul(x, b)
    if rw.rank(bias) > 1 or rw.sole_consumer(rows) is None:
        return Decline("the bias is not a vector, or no node would be saved")
    return rw.op.Add(rw.op.MatMul(x, b), bias)


@constraint("the second Conv looks at several positions")
def _of_one_position(rw: Rewriter, kernel: Value) -> bool:
    return set(rw.shape(kernel)[2:]) == {1}


_FIRST = op.Conv("x", own(const("weight")), optional(const("bias")), name="first", group=1)
_MIXING = _of_one_position(own(const("mixing")))


@rule(
    free_to_round(
        op.Conv(exclusive(_FIRST), _MIXING, optional(const("shift")), name="second", group=1)
    )
)
def merge_pointwise_conv(
    rw: Rewriter,
    x: Value,
    weight: Array,
    bias: Array | None,
    mixing: Array,
    shift: Array | None,
    first: Node,
    second: Node,
) -> Replacement:
    """A Conv and a 1x1 Conv are one Conv, which pays unless the channels between are few."""
    if set(rw.attribute(second, "strides", ())) - {1} or any(rw.attribute(second, "pads", ())):
        return Decline("the second Conv strides or pads")
    if len(mixing) * weight[0].size > weight.size + mixing.size:
        return Decline("the merged weight would be larger")
    matrix, dtype = mixing.reshape(mixing.shape[:2]).astype(np.float64), rw.dtype(x)
    merged = stored(np.tensordot(matrix, weight, 1), dtype)
    if bias is None:
        return rw.copy(first, x, merged, shift).outputs
    added = matrix @ bias + (0 if shift is None else shift)
    return rw.copy(first, x, merged, stored(added, dtype)).outputs


_REORDERED = op.Gather(value("x", shape=("_", "n", ...)), const("order", shape=["n"]), axis=1)


@rule(op.Conv(_REORDERED, exclusive(const("weight")), ..., name="conv", group=1))
def channel_order_into_conv(
    rw: Rewriter, x: Value, order: Array, n: int, weight: Array, conv: Node
) -> Replacement:
    if sorted(order % n) != list(range(n)):
        return Decline("it does more than reorder the channels")
    return rw.copy(conv, x, weight[:, np.argsort(order % n)]).outputs
