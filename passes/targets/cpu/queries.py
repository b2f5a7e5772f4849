"""The scale of an Attention, moved onto its queries where there may be only one of them.

ONNX Runtime multiplies a single row by the keys as they lie, but only at a scale of 1. At any
other it first copies all the keys into blocks, which takes longer than the product.
"""

import math

from graphopt import (
    DataType,
    Decline,
    Dim,
    Node,
    Pass,
    Phase,
    Replacement,
    Rewriter,
    Value,
    at_least,
    dims,
    op,
    optional,
    rule,
    value,
)

_FEW_KEYS = 64

_Q = value("q", shape=(..., "queries", *dims("width", fixed=True)), dtype=DataType.FLOAT)
_K, _PAST = (value(shape=(..., length, "_")) for length in ("new", "cached"))


@rule(op.Attention(_Q, _K, "_", optional("_"), optional(_PAST), ..., name="attention"))
def scale_into_queries(
    rw: Rewriter, q: Value, queries: Dim, new: Dim, cached: Dim | None, width: int, attention: Node
) -> Replacement:
    keys = new + (cached or 0)
    if at_least(queries, 2) or keys == queries or at_least(_FEW_KEYS, keys):
        return Decline("it never has one query and many keys")
    heads = rw.attribute(attention, "q_num_heads") if rw.rank(q) == 3 else 1
    scale = rw.attribute(attention, "scale") or math.sqrt(heads / max(width, 1))
    if not 0 < scale < 1:
        return Decline("the scaled queries might overflow")
    return rw.copy(attention, rw.op.Mul(q, scale), *attention.inputs[1:], scale=1.0).outputs


SCALE_QUERIES = Pass(
    "scale-queries",
    [scale_into_queries],
    description="Scale a decoder's queries before Attention, which then does not copy its keys",
    phase=Phase.FOLD,
)
