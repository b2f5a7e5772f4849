"""Kernels that take in the bias, or the whole projection, that comes before them."""

from typing import NamedTuple

import numpy as np

from graphopt import (
    Array,
    Decline,
    Node,
    Pass,
    Phase,
    Replacement,
    Rewriter,
    Value,
    const,
    exclusive,
    extractor,
    op,
    rule,
    value,
)
from graphopt.toolkit import ORT_DOMAIN

from ...common.uses import free_to_round

_BIAS_POSITIONS = {"SkipLayerNormalization": 4, "SkipSimplifiedLayerNormalization": 3}
_SKIP_NORM = op(*_BIAS_POSITIONS, domain=ORT_DOMAIN)


@extractor(
    exclusive(value("y", op.Add(value("x", shape=(..., "width")), const("bias")))), operands=["x"]
)
def _biased(rw: Rewriter, x: Value, y: Value, bias: Array, width: int) -> Array | None:
    """A vector that is added along the last axis."""
    fits = bias.shape[-1:] == (width,) == (bias.size,) and rw.shape(x) == rw.shape(y)
    return bias.ravel() if fits else None


_TERM, _SKIP = _biased("bias", value("x", shape=["*sizes"])), value("skip", shape=["*sizes"])


@rule(_SKIP_NORM(_TERM, _SKIP, ..., name="norm") | _SKIP_NORM(_SKIP, _TERM, ..., name="norm"))
def bias_into_skip_norm(
    rw: Rewriter, x: Value, skip: Value, bias: Array, norm: Node
) -> Replacement:
    position = _BIAS_POSITIONS[norm.op_type]
    if any(norm.inputs[position:]) or norm.inputs[0] is norm.inputs[1]:
        return Decline("it has a bias already, or adds this one twice")
    affine = [*norm.inputs[2:], None][: position - 2]
    return rw.copy(norm, x, skip, *affine, bias).outputs


@rule(free_to_round(op.Gelu(_biased("bias", "x"), name="gelu")), hint="biased Gelu")
def bias_into_gelu(rw: Rewriter, x: Value, bias: Array, gelu: Node) -> Replacement:
    kernel = "FastGelu" if rw.attribute(gelu, "approximate") == "tanh" else "BiasGelu"
    return rw.node(kernel, x, bias, domain=ORT_DOMAIN).outputs


class _Projection(NamedTuple):
    weight: Array
    bias: Array


_PRODUCT = exclusive(op.MatMul("x", const("weight", shape=("_", "_"))))
_LINEAR = _biased("bias", _PRODUCT) | _PRODUCT
_FIRST, _SECOND, _THIRD = op.Split(_LINEAR, ..., axis=2, name="split").outputs(
    3, shape=(..., "width")
)


@extractor(exclusive(value("y", _LINEAR | _FIRST | _SECOND | _THIRD)), operands=["x"])
def _projection(
    rw: Rewriter, y: Value, weight: Array, bias: Array | None, split: Node | None
) -> _Projection:
    """x @ weight + bias, also as a third of a wider product."""
    width = weight.shape[1] // 3 if split else weight.shape[1]
    start = split.outputs.index(y) * width if split else 0
    bias = np.zeros(weight.shape[1], weight.dtype) if bias is None else bias
    return _Projection(weight[:, start : start + width], bias[start : start + width])


_Q, _K, _V = (
    value("_", _projection(name, "x"), shape=("batch", "length", "width")) for name in "qkv"
)
_MULTI_HEAD = op("MultiHeadAttention", domain=ORT_DOMAIN)


@rule(_MULTI_HEAD(_Q, _K, _V, ..., name="attention"), hint="self-attention")
def project_inside_attention(
    rw: Rewriter, x: Value, q: _Projection, k: _Projection, v: _Projection, attention: Node
) -> Replacement:
    """Self-attention: one product makes all three operands, and its bias is added as they split."""
    if rw.options.int4:
        return Decline("its weights could not have 4 bits")
    *operands, bias, padding, mask = [*attention.inputs, None, None, None][:6]
    has_cache = any(attention.inputs[6:]) or len(attention.outputs) > 1
    if bias or padding or has_cache or len(set(operands)) < 3:
        return Decline("it has a bias, a padding mask, a cache, or one value for two operands")
    inputs = x, *map(np.hstack, zip(q, k, v, strict=True)), None, None, mask
    return rw.domain(ORT_DOMAIN).Attention(*inputs, **attention.attributes)


@rule(op("NhwcConv", domain=ORT_DOMAIN)("x", "weight", "bias", name="conv"))
def bias_out_of_conv(rw: Rewriter, x: Value, weight: Value, bias: Value, conv: Node) -> Replacement:
    """The kernel adds its bias in a second launch anyway, and Add is the quicker at that."""
    return rw.op.Add(rw.copy(conv, x, weight, None).outputs[0], bias)


BIASES = Pass(
    "fuse-biases",
    [project_inside_attention, bias_into_skip_norm, bias_into_gelu],
    description="Move biases into CUDA's Gelu and norm kernels, and projections into its Attention",
    phase=Phase.LAYOUT,
)

SPLIT_CONV_BIAS = Pass(
    "split-conv-bias",
    [bias_out_of_conv],
    description="Add the bias of an NhwcConv in a node of its own: more nodes, less time",
    phase=Phase.LAYOUT,
)
