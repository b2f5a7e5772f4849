"""How large an attention score can be. Older exports mask with -10,000, which hides no more."""

import math

import numpy as np

from graphopt import Array, Node, Rewriter, const, op, optional, value
from graphopt.toolkit import operand

_VECTOR = ["width"]
_NORMALIZED = op("LayerNormalization", "RMSNormalization")(
    "_", const("scale", shape=_VECTOR), optional(const("shift", shape=_VECTOR)), axis=-1
)
_PRODUCT = op.MatMul(_NORMALIZED, const("weight", shape=("width", "features")))
_PROJECTED = value(
    "_", op.Add(_PRODUCT, const("bias", shape=["features"])) | _PRODUCT, shape=("_", "_", "_")
)


def score_bound(rw: Rewriter, node: Node) -> float:
    """Infinite unless queries and keys are projections of normalized tokens."""
    if node.op_type != "Attention":
        return math.inf
    lengths = []
    for at, heads in enumerate(("q_num_heads", "kv_num_heads")):
        if (found := rw.match(_PROJECTED, operand(node, at))) is None:
            return math.inf
        parts = (found[name] for name in ("scale", "shift", "weight", "bias"))
        lengths.append(_longest(rw.attribute(node, heads), *parts))
    queries, keys = lengths
    products = queries * np.repeat(keys, len(queries) // len(keys))
    return float(products.max() * (rw.attribute(node, "scale") or 1))


def _longest(
    heads: int, scale: Array, shift: Array | None, weight: Array, bias: Array | None
) -> Array:
    """The greatest length of each head's vector. A normalized token's is the root of its width."""
    weight = weight.astype(np.float64)
    offset = np.zeros(weight.shape[1]) + (0 if shift is None else shift @ weight)
    offset += 0 if bias is None else bias
    by_head = (scale[:, None] * weight).reshape(len(weight), heads, -1).swapaxes(0, 1)
    stretch = np.linalg.norm(by_head, ord=2, axis=(1, 2)) * math.sqrt(len(weight))
    return np.asarray(stretch + np.linalg.norm(offset.reshape(heads, -1), axis=1))
