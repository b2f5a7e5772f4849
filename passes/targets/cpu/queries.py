"""The scale of an Attention, moved onto its queries where there may be only one of them.

ONNX Runtime multiplies a single row by the keys as they lie, but only at a scale of 1. At any
other it first copies all the keys into blocks, which takes longer than the product.
"""

import math

from graphopt import (
    DataType,
    Decline,
    Node,
    Pass,
    Phase,
    Replacement,
    Rewriter,
    Value,
    at_least,
    op,
    optional,
    rule,
)

_FEW_KEYS = 64


@rule(op.Attention("q", "k", "_", optional("_"), optional("past"), ..., name="attention"))
def scale_into_queries(
    rw: Rewriter, q: Value, k: Value, past: Value | None, attention: Node
) -> Replacement:
    queries, keys = rw.shape(q)[-2], rw.shape(k)[-2]
    if past is not None:
        keys += rw.shape(past)[-2]
    if at_least(queries, 2) or keys == queries or at_least(_FEW_KEYS, keys):
        return Decline("it never has one query and many keys")
    scale = rw.attribute(attention, "scale") or _default_scale(rw, q, attention)
    if rw.dtype(q) != DataType.FLOAT or not 0 < scale < 1:
        return Decline("the queries are not float32, or might overflow")
    return rw.copy(attention, rw.op.Mul(q, scale), *attention.inputs[1:], scale=1.0).outputs


def _default_scale(rw: Rewriter, q: Value, attention: Node) -> float:
    width = rw.shape(q)[-1]
    if not isinstance(width, int) or not width:
        raise Decline("the size of a head is not known")
    heads = rw.attribute(attention, "q_num_heads") if rw.rank(q) == 3 else 1
    return math.sqrt(heads / width)


SCALE_QUERIES = Pass(
    "scale-queries",
    [scale_into_queries],
    description="Scale a decoder's queries before Attention, which then does not copy its keys",
    phase=Phase.FOLD,
)
