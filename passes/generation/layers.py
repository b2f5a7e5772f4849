"""One Attention as a GroupQueryAttention, with its rotation and its three projections."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphopt import DataType, Decline, Node, Rewriter, Value, const, exclusive, op, value
from graphopt.toolkit import ORT_DOMAIN, operand, optional_operand, static

from ..common.uses import own
from ..fuse.cores import scaled
from .step import Step

_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]
_TYPES = (DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16)
# The kernel takes heads, and rotated parts of them, in multiples of these.
_HEAD_STEP, _ROTATED_STEP = 8, 16

_SCALED = scaled("factor", "x")
_ROTATED = op.RotaryEmbedding("x", "cos", "sin", ..., name="node")
_PRODUCT = exclusive(op.MatMul("x", own(const("weight", shape=("_", "width")))))
_PROJECTED = exclusive(op.Add(_PRODUCT, const("bias", shape=["width"]))) | _PRODUCT
_PIECE = value(
    "piece", op.Split("x", ..., axis=-1, name="split").any_output(), shape=(..., "width")
)
_PART = exclusive(op.Add(_PIECE, const("bias", shape=["width"]))) | _PIECE


class _Rotation(NamedTuple):
    cos: Value
    sin: Value
    positions: Value | None
    interleaved: int

    def tables(self, step: Step) -> list[Value]:
        return [*(step.table(x, self.positions) for x in (self.cos, self.sin)), step.table_rows]


def grouped(rw: Rewriter, layer: Node, step: Step) -> dict[Value, Value]:
    query, key, values = (operand(layer, at) for at in range(3))
    dtype, past = rw.dtype(query), operand(layer, 4)
    key_sizes, value_sizes = (static(rw.shape(operand(layer, at))[1::2]) for at in (4, 5))
    if key_sizes is None or key_sizes != value_sizes or key_sizes[1] % _HEAD_STEP:
        raise Decline(f"the heads of '{past.name}' and its values are not one multiple of 8 wide")
    if dtype not in _TYPES or len(layer.inputs) > 6 or len(layer.outputs) > 3:
        raise Decline(f"GroupQueryAttention has no kernel for what '{layer.name}' does")
    (shared_heads, depth), is_split = key_sizes, rw.rank(query) == 4
    heads = rw.shape(query)[1] if is_split else rw.attribute(layer, "q_num_heads")
    if (rw.shape(query)[0], rw.shape(query)[-2]) != step.sizes or not isinstance(heads, int):
        raise Decline(f"the queries of '{layer.name}' are not the tokens of the step")
    scale = rw.attribute(layer, "scale") or 1 / math.sqrt(depth)
    if found := rw.match(_SCALED, query):
        query, scale = found["x"], scale * found["factor"]
    query, key, rotation = _unrotated(rw, query, key, (heads, shared_heads), depth)
    operands = _packed(rw, [_merged_heads(rw, x) for x in (query, key, values)])
    fused = rw.node(
        "GroupQueryAttention",
        *(*operands, None, None)[:3],
        *(past, operand(layer, 5), step.last_places, step.total),
        *(rotation.tables(step) if rotation else [None] * 3),
        step.bias(optional_operand(layer, 3), dtype),
        *[None] * 5,
        # With these, the kernel takes each row's own positions, and batches of several new tokens.
        step.counts,
        domain=ORT_DOMAIN,
        outputs=3,
        num_heads=heads,
        kv_num_heads=shared_heads,
        scale=scale,
        softcap=rw.attribute(layer, "softcap") or None,
        do_rotary=rotation and 1,
        rotary_interleaved=rotation and rotation.interleaved,
    )
    if objection := rw.target.objection(rw, fused):
        raise Decline(objection)
    result, *presents = fused.outputs
    if is_split:
        result = rw.op.Reshape(result, [0, 0, heads, depth])
        result = rw.op.Transpose(result, perm=_SWAP_HEADS_AND_TOKENS)
    return dict(zip(layer.outputs, [result, *presents], strict=True))


def _unrotated(
    rw: Rewriter, query: Value, key: Value, heads: Sequence[int], depth: int
) -> tuple[Value, Value, _Rotation | None]:
    """The two before their rotation, if they share one that the kernel can do."""
    sources, rotations = [], set()
    for rotated, count in zip((query, key), heads, strict=True):
        if (found := rw.match(_ROTATED, rotated)) is None:
            return query, key, None
        node, pairs = found["node"], rw.shape(found["cos"])[-1]
        is_by_head = rw.rank(rotated) == 4 or rw.attribute(node, "num_heads") == count
        if not is_by_head or depth % _ROTATED_STEP or 2 * pairs % _ROTATED_STEP != 0:
            return query, key, None
        sources.append(found["x"])
        settings = optional_operand(node, 3), rw.attribute(node, "interleaved")
        rotations.add(_Rotation(found["cos"], found["sin"], *settings))
    return (sources[0], sources[1], rotations.pop()) if len(rotations) == 1 else (query, key, None)


def _merged_heads(rw: Rewriter, x: Value) -> Value:
    if rw.rank(x) == 3:
        return x
    _, heads, _, depth = rw.shape(x)
    merged = np.array([0, 0, heads * depth], np.int64)
    return rw.op.Reshape(rw.op.Transpose(x, perm=_SWAP_HEADS_AND_TOKENS), merged)


def _packed(rw: Rewriter, operands: list[Value]) -> list[Value]:
    """Queries, keys and values side by side, if one product makes them so, or can."""
    layers = [found for x in operands if (found := rw.match(_PART, x) or rw.match(_PROJECTED, x))]
    if len(layers) < len(operands) or len({layer["x"] for layer in layers}) > 1:
        return operands
    if all("weight" in layer for layer in layers):
        weight = np.concatenate([layer["weight"] for layer in layers], axis=1)
        product = rw.op.MatMul(layers[0]["x"], weight)
    elif (split := layers[0].get("split")) and [*split.outputs] == [x.get("piece") for x in layers]:
        product = layers[0]["x"]
    else:
        return operands
    if all(layer["bias"] is None for layer in layers):
        return [product]
    biases = (np.zeros(each["width"]) if each["bias"] is None else each["bias"] for each in layers)
    return [rw.op.Add(product, np.concatenate(list(biases)))]
