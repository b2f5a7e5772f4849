"""Kernels that take in the bias, or the whole projection, that comes before them."""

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
    op,
    rule,
)
from graphopt.toolkit import ORT_DOMAIN

from ...common.axes import axis_of, operand

_BIAS_POSITIONS = {"SkipLayerNormalization": 4, "SkipSimplifiedLayerNormalization": 3}


@rule(op(*_BIAS_POSITIONS, domain=ORT_DOMAIN)("x", "skip", ..., name="norm"))
def bias_into_skip_norm(rw: Rewriter, x: Value, skip: Value, norm: Node) -> Replacement:
    position = _BIAS_POSITIONS[norm.op_type]
    if any(norm.inputs[position:]) or rw.shape(x) != rw.shape(skip):
        return None
    for biased, other in ((x, skip), (skip, x)):
        if biased is not other and (found := _without_bias(rw, biased)):
            affine = [*norm.inputs[2:], None][: position - 2]
            return rw.copy(norm, found[0], other, *affine, found[1]).outputs
    return None


@rule(op.Gelu("x", name="gelu"))
def bias_into_gelu(rw: Rewriter, x: Value, gelu: Node) -> Replacement:
    if (found := _without_bias(rw, x)) is None:
        return None
    kernel = "FastGelu" if rw.attribute(gelu, "approximate") == "tanh" else "BiasGelu"
    return _if_taken(rw, rw.node(kernel, *found, domain=ORT_DOMAIN))


@rule(op("MultiHeadAttention", domain=ORT_DOMAIN)("q", "k", "v", ..., name="attention"))
def project_inside_attention(
    rw: Rewriter, q: Value, k: Value, v: Value, attention: Node
) -> Replacement:
    """Self-attention: one product makes all three operands, and its bias is added as they split."""
    if rw.options.int4:
        return Decline("its weights could not have 4 bits")
    *_, bias, padding, mask = [*attention.inputs, None, None, None][:6]
    if bias or padding or any(attention.inputs[6:]) or len(attention.outputs) > 1:
        return None
    if rw.rank(q) != 3 or not rw.shape(q) == rw.shape(k) == rw.shape(v) or len({q, k, v}) < 3:
        return None
    if any(rw.sole_consumer(value) is not attention for value in (q, k, v)):
        return Decline("a projection is used elsewhere")
    sources, weights, biases = zip(*(_projection(rw, value) for value in (q, k, v)), strict=True)
    if len(set(sources)) > 1:
        return Decline("the queries and the keys come from different values")
    packed = np.concatenate(weights, axis=1), np.concatenate(biases)
    inputs = sources[0], *packed, None, None, mask
    return _if_taken(
        rw, rw.node("Attention", *inputs, domain=ORT_DOMAIN, outputs=1, **attention.attributes)
    )


@rule(op("NhwcConv", domain=ORT_DOMAIN)("x", "weight", "bias", name="conv"))
def bias_out_of_conv(rw: Rewriter, x: Value, weight: Value, bias: Value, conv: Node) -> Replacement:
    """The kernel adds its bias in a second launch anyway, and Add is the quicker at that."""
    return rw.op.Add(rw.copy(conv, x, weight, None).outputs[0], bias)


def _without_bias(rw: Rewriter, value: Value) -> tuple[Value, Array] | None:
    found = rw.match(op.Add("x", const("bias")), value)
    if found is None or rw.sole_consumer(value) is None or rw.shape(found["x"]) != rw.shape(value):
        return None
    width, bias = rw.shape(value)[-1:], found["bias"]
    return (found["x"], bias.ravel()) if bias.shape[-1:] == width == (bias.size,) else None


def _projection(rw: Rewriter, value: Value) -> tuple[Value, Array, Array]:
    """`value` as x @ weight + bias, also where it is one part of a wider product."""
    columns = slice(None)
    if (split := rw.producer(value, "Split")) and axis_of(rw, split) == 2:
        widths = [rw.shape(part)[2] for part in split.outputs[: split.outputs.index(value) + 1]]
        if len(split.outputs) == 3 and all(isinstance(width, int) for width in widths):
            value, columns = operand(split), slice(sum(widths[:-1]), sum(widths))
    value, bias = _without_bias(rw, value) or (value, None)
    found = rw.match(op.MatMul("x", const("weight")), value)
    if found is None or found["weight"].ndim != 2 or rw.sole_consumer(value) is None:
        raise Decline("an operand is not a projection of its own")
    weight = found["weight"]
    bias = np.zeros(weight.shape[1], weight.dtype) if bias is None else bias
    return found["x"], weight[:, columns], bias[columns]


def _if_taken(rw: Rewriter, fused: Node) -> Replacement:
    reason = rw.target.objection(rw, fused)
    return Decline(reason) if reason else fused.outputs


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
