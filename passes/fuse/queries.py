"""The scale of an Attention, moved onto its queries where there may be only one of them.

ONNX Runtime multiplies a single row by the keys as they lie, but only at a scale of 1. At any
other it first copies all the keys into blocks, which takes longer than the product.

The fusion, which rounds the scores anew in any case, moves every scale. Out of a finished
Attention only a power of two moves, since that leaves each score as it was.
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


def objection_to_scaling(queries: Dim, keys: Dim, scale: float) -> str | None:
    if at_least(queries, 2) or keys == queries or at_least(_FEW_KEYS, keys):
        return "it never has one query and many keys"
    return None if 0 < scale < 1 else "the scaled queries might overflow"


@rule(op.Attention(_Q, _K, "_", optional("_"), optional(_PAST), ..., name="attention"))
def scale_into_queries(
    rw: Rewriter, q: Value, queries: Dim, new: Dim, cached: Dim | None, width: int, attention: Node
) -> Replacement:
    heads = rw.attribute(attention, "q_num_heads") if rw.rank(q) == 3 else 1
    scale = rw.attribute(attention, "scale") or math.sqrt(heads / max(width, 1))
    if objection := objection_to_scaling(queries, new + (cached or 0), scale):
        return Decline(objection)
    if not math.log2(scale).is_integer():
        return Decline("its scale is no power of two, so large scores would round otherwise")
    return rw.copy(attention, rw.op.Mul(q, scale), *attention.inputs[1:], scale=1.0).outputs


SCALE_QUERIES = Pass(
    "scale-queries",
    [scale_into_queries],
    description="Scale a decoder's queries before Attention, which then does not copy its keys",
    phase=Phase.FOLD,
)
