"""The fused operators that every provider has, written out from their specifications.

These share no code with the passes that write the operators, so that no mistake cancels itself.
"""

import math
from collections.abc import Sequence

import numpy as np

from graphopt import Builder, DataType, Decline, Dim, Node, Value, definition
from graphopt.toolkit import ORT_DOMAIN, operand, operands

_SWAP_HEADS_AND_LENGTH = [0, 2, 1, 3]


@definition("GroupNormalization")
def group_normalization(rw: Builder, node: Node) -> Sequence[Value]:
    if rw.opset < 21:
        raise Decline("before opset 21, its scale and bias are per group")
    x, scale, bias = (_single(rw, operand(node, at)) for at in range(3))
    grouped = in_groups(rw, x, rw.attribute(node, "num_groups"))
    unit = standardized(rw, grouped, [2], rw.attribute(node, "epsilon"))
    per_channel = [-1, *[1] * (rw.rank(x) - 2)]
    scaled = rw.op.Mul(rw.op.Reshape(unit, rw.op.Shape(x)), rw.op.Reshape(scale, per_channel))
    return [_as_result(rw, node, rw.op.Add(scaled, rw.op.Reshape(bias, per_channel)))]


def in_groups(rw: Builder, x: Value, groups: int) -> Value:
    """`x` as [batch, groups, the rest], with no -1, which an empty batch cannot take."""
    count = rw.op.ReduceProd(rw.op.Slice(rw.op.Shape(x), starts=[1], ends=[rw.rank(x)], axes=[0]))
    return rw.op.Reshape(x, rw.op.Concat([0, groups], rw.op.Div(count, [groups]), axis=0))


@definition("LayerNormalization")
def layer_normalization(rw: Builder, node: Node) -> Sequence[Value]:
    if any(output.name for output in node.outputs[1:]):
        raise Decline("its statistics are outputs")
    x, scale, *bias = (_single(rw, value) for value in operands(node))
    unit = standardized(rw, x, _trailing_axes(rw, node), rw.attribute(node, "epsilon"))
    return [_as_result(rw, node, rw.op.Sum(rw.op.Mul(unit, scale), *bias))]


@definition("RMSNormalization")
def rms_normalization(rw: Builder, node: Node) -> Sequence[Value]:
    x, scale = (_single(rw, operand(node, at)) for at in range(2))
    unit = _over_root_mean_square(rw, x, _trailing_axes(rw, node), rw.attribute(node, "epsilon"))
    return [_as_result(rw, node, rw.op.Mul(unit, scale))]


@definition("Gemm")
def gemm(rw: Builder, node: Node) -> Sequence[Value]:
    """The kernel sums onto the bias, and so rounds at the bias's scale once per block."""
    a, b, *bias = operands(node)
    a = rw.op.Transpose(a) if rw.attribute(node, "transA") else a
    b = rw.op.Transpose(b) if rw.attribute(node, "transB") else b
    product = rw.op.Mul(rw.op.MatMul(a, b), rw.attribute(node, "alpha"))
    return [rw.op.Add(product, rw.op.Mul(*bias, rw.attribute(node, "beta"))) if bias else product]


@definition("Gelu")
def gelu(rw: Builder, node: Node) -> Sequence[Value]:
    x = _single(rw, operand(node))
    if rw.attribute(node, "approximate") == "tanh":
        cubic = rw.op.Add(x, rw.op.Mul(rw.op.Pow(x, 3.0), 0.044715))
        gate = rw.op.Tanh(rw.op.Mul(cubic, math.sqrt(2 / math.pi)))
    else:
        gate = rw.op.Erf(rw.op.Div(x, math.sqrt(2)))
    return [_as_result(rw, node, rw.op.Mul(rw.op.Mul(x, 0.5), rw.op.Add(gate, 1.0)))]


@definition("Mish")
def mish(rw: Builder, node: Node) -> Sequence[Value]:
    x = _single(rw, operand(node))
    return [_as_result(rw, node, rw.op.Mul(x, rw.op.Tanh(rw.op.Softplus(x))))]


@definition("RotaryEmbedding")
def rotary_embedding(rw: Builder, node: Node) -> Sequence[Value]:
    x = _split_heads(rw, operand(node), rw.attribute(node, "num_heads"))
    tables = [_single(rw, operand(node, at)) for at in (1, 2)]
    if any(node.inputs[3:]):
        tables = [rw.op.Gather(table, node.inputs[3]) for table in tables]
    cos, sin = (rw.op.Unsqueeze(table, axes=[1]) for table in tables)
    if not isinstance(depth := rw.shape(x)[-1], int):
        raise Decline("the size of a head is not fixed")
    turned = np.arange(rw.attribute(node, "rotary_embedding_dim") or depth)
    pairs = turned.reshape(-1, 2).T if rw.attribute(node, "interleaved") else turned.reshape(2, -1)
    rest = np.arange(len(turned), depth)
    a, b, unturned = (rw.op.Gather(x, features, axis=-1) for features in (*pairs, rest))
    first = rw.op.Sub(rw.op.Mul(a, cos), rw.op.Mul(b, sin))
    second = rw.op.Add(rw.op.Mul(b, cos), rw.op.Mul(a, sin))
    places = np.argsort(np.concatenate([*pairs, rest]))
    y = rw.op.Gather(rw.op.Concat(first, second, unturned, axis=-1), places, axis=-1)
    return [_merge_heads(rw, node, y)]


@definition("Attention")
def attention(rw: Builder, node: Node) -> Sequence[Value]:
    mask, past_key, past_value, lengths = (*node.inputs, None, None, None, None)[3:7]
    if lengths is not None or any(output.name for output in node.outputs[3:]):
        raise Decline("it takes the lengths of its keys, or gives its scores")
    query = _split_heads(rw, operand(node), rw.attribute(node, "q_num_heads"))
    key, value = (
        _appended(rw, past, _split_heads(rw, operand(node, at), rw.attribute(node, "kv_num_heads")))
        for at, past in ((1, past_key), (2, past_value))
    )
    scores = _scores(rw, node, query, _for_each_head(rw, key, query))
    bias = _bias(rw, node, mask, scores)
    # ONNX Runtime counts the lowest float as minus infinity here, so a fusion has to as well.
    lowest = float(rw.dtype(operand(node)).min)
    is_hidden = rw.op.LessOrEqual(rw.op.ReduceMax(bias, axes=[-1]), lowest)
    weights = rw.op.Where(is_hidden, 0.0, rw.op.Softmax(rw.op.Add(scores, bias), axis=-1))
    y = _merge_heads(rw, node, rw.op.MatMul(weights, _for_each_head(rw, value, query)))
    return [y, _as_result(rw, node, key), _as_result(rw, node, value)][: len(node.outputs)]


@definition("MultiHeadAttention", domain=ORT_DOMAIN)
def multi_head_attention(rw: Builder, node: Node) -> Sequence[Value]:
    if any(node.inputs[3:5]) or not all([*node.inputs, None, None][:3]):
        raise Decline("it takes a bias, a padding mask or packed operands")
    return [_biased_attention(rw, node, [operand(node, at) for at in range(3)])]


@definition("Attention", domain=ORT_DOMAIN)
def projected_attention(rw: Builder, node: Node) -> Sequence[Value]:
    if any(node.inputs[3:5]) or not all([*node.inputs, None][:3]):
        raise Decline("it takes a padding mask or a cache, or no bias")
    x, weight, bias = (_single(rw, operand(node, at)) for at in range(3))
    width = _fixed(rw.shape(bias)[0] // 3)
    packed = rw.op.Add(rw.op.MatMul(x, weight), bias)
    parts = rw.node("Split", packed, outputs=3, axis=2, split=[width] * 3).outputs
    return [_biased_attention(rw, node, parts)]


def _biased_attention(rw: Builder, node: Node, operands: Sequence[Value]) -> Value:
    """ONNX Runtime's own operators add their sixth input to the scores.

    On CUDA, cutlass_fmha/memory_efficient_attention.h takes float32 from 256 keys on, and works in
    powers of two, where the lowest float overflows. tensorrt_fused_multihead_attention/
    cross_attention/fmha_cross_attention.h takes float16 without a bias, and has a scale of its own.
    """
    is_more = set(node.attributes) - {"num_heads", "scale"} or any(node.inputs[6:])
    if is_more or len(node.outputs) > 1 or any(rw.rank(x) != 3 for x in operands):
        raise Decline("it has a cache, or further settings")
    query, key, value = (_split_heads(rw, x, rw.attribute(node, "num_heads")) for x in operands)
    scores = _scores(rw, node, query, key)
    if any(node.inputs[5:]):
        scores = rw.op.Add(scores, _single(rw, operand(node, 5)))
        if rw.dtype(operand(node)) == DataType.FLOAT:
            is_long = rw.op.Greater(rw.op.Gather(rw.op.Shape(key), 2), 255)
            overflows = rw.op.Less(scores, float(DataType.FLOAT.min) / math.log2(math.e))
            scores = rw.op.Where(rw.op.And(is_long, overflows), -math.inf, scores)
    elif node.op_type == "MultiHeadAttention" and rw.dtype(operand(node)) == DataType.FLOAT16:
        usual = _fixed(rw.shape(query)[-1]) ** -0.5
        if not math.isclose(rw.attribute(node, "scale") or usual, usual, rel_tol=2**-8):
            raise Decline("some of CUDA's kernels ignore its scale")
    return _merge_heads(rw, node, rw.op.MatMul(rw.op.Softmax(scores, axis=3), value))


def _scores(rw: Builder, node: Node, query: Value, key: Value) -> Value:
    if not isinstance(depth := rw.shape(query)[-1], int):
        raise Decline("the size of a head is not fixed")
    products = rw.op.MatMul(query, rw.op.Transpose(key, perm=[0, 1, 3, 2]))
    scores = rw.op.Mul(products, rw.attribute(node, "scale") or depth**-0.5)
    if cap := rw.attribute(node, "softcap"):
        return rw.op.Mul(rw.op.Tanh(rw.op.Div(scores, cap)), cap)
    return scores


def _bias(rw: Builder, node: Node, mask: Value | None, scores: Value) -> Value:
    matrix = rw.op.Shape(scores, start=2)
    if mask is None:
        bias = rw.op.Expand(0.0, matrix)
    elif rw.dtype(mask) == DataType.BOOL:
        bias = rw.op.Where(mask, 0.0, -math.inf)
    else:
        bias = _single(rw, mask)
    if not rw.attribute(node, "is_causal"):
        return bias
    cached = rw.op.Gather(rw.op.Shape(node.inputs[4]), 2) if any(node.inputs[4:5]) else rw.value(0)
    return rw.op.Add(bias, rw.op.Trilu(rw.op.Expand(-math.inf, matrix), rw.op.Add(cached, 1)))


def _appended(rw: Builder, past: Value | None, new: Value) -> Value:
    return new if past is None else rw.op.Concat(_single(rw, past), new, axis=2)


def _for_each_head(rw: Builder, shared: Value, query: Value) -> Value:
    have, want = rw.shape(shared)[1], rw.shape(query)[1]
    if not isinstance(have, int) or not isinstance(want, int):
        raise Decline("the number of heads is not fixed")
    return rw.op.Gather(shared, np.arange(want) // (want // have), axis=1)


def _split_heads(rw: Builder, x: Value, heads: int | None) -> Value:
    if rw.rank(x) == 4 or heads is None:
        return _single(rw, x)
    split = rw.op.Reshape(_single(rw, x), [0, 0, heads, _fixed(rw.shape(x)[-1] // heads)])
    return rw.op.Transpose(split, perm=_SWAP_HEADS_AND_LENGTH)


def _merge_heads(rw: Builder, node: Node, y: Value) -> Value:
    if rw.rank(operand(node)) == 3:
        width = _fixed(rw.shape(y)[1] * rw.shape(y)[3])
        y = rw.op.Reshape(rw.op.Transpose(y, perm=_SWAP_HEADS_AND_LENGTH), [0, 0, width])
    return _as_result(rw, node, y)


def _fixed(size: Dim) -> int:
    return size if isinstance(size, int) else -1


def standardized(rw: Builder, x: Value, axes: list[int], epsilon: float) -> Value:
    """In two passes, since E[x^2] - E[x]^2 cancels where the mean is large."""
    return _over_root_mean_square(rw, rw.op.Sub(x, rw.op.ReduceMean(x, axes=axes)), axes, epsilon)


def _over_root_mean_square(rw: Builder, x: Value, axes: list[int], epsilon: float) -> Value:
    mean_square = rw.op.ReduceMean(rw.op.Mul(x, x), axes=axes)
    return rw.op.Div(x, rw.op.Sqrt(rw.op.Add(mean_square, epsilon)))


def _trailing_axes(rw: Builder, node: Node) -> list[int]:
    axis = rw.attribute(node, "axis")
    return list(range(axis, 0 if axis < 0 else rw.rank(operand(node))))


def _single(rw: Builder, value: Value) -> Value:
    if rw.dtype(value) == DataType.DOUBLE:
        raise Decline("the definitions compute in float32")
    return rw.op.Cast(value, to=int(DataType.FLOAT))


def _as_result(rw: Builder, node: Node, value: Value) -> Value:
    return rw.op.Cast(value, to=int(rw.dtype(operand(node))))


STANDARD_DEFINITIONS = [
    group_normalization,
    layer_normalization,
    rms_normalization,
    gemm,
    gelu,
    mish,
    rotary_embedding,
    attention,
    multi_head_attention,
    projected_attention,
]
