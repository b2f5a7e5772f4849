"""Fused attention in float16, on a mask that may hold huge numbers.

In float32 a score vanishes beside such a number, so a wholly masked row has equal weights. No
float16 is low enough for that. So each row of the mask is raised until its peak is 0, which Softmax
does not notice, and where the scores would have vanished, the query is set to zero.
"""

from functools import cache

import numpy as np

from graphopt import DataType, Node, Rewriter, Value
from graphopt.toolkit import ORT_DOMAIN, operand, optional_operand

from ...common.naming import operator_of

_STANDARD, _PACKED = "Attention", f"{ORT_DOMAIN}::Attention"
_MASK_AT = {_STANDARD: 3, _PACKED: 5, f"{ORT_DOMAIN}::MultiHeadAttention": 5}
# A score can be added to the first. Beside the second, float32 has steps of 8.
_FLOOR, _SWALLOWING = -30000.0, -1e8


def mask_of(node: Node) -> Value | None:
    return optional_operand(node, _MASK_AT.get(operator_of(node), len(node.inputs)))


def takes_any_mask(rw: Rewriter, node: Node) -> bool:
    """Not where the node adds more to its scores or its queries than the mask shows."""
    shapes = [rw.shapes.shape(value) for value in (operand(node), mask_of(node)) if value]
    if not all(shapes) or not isinstance((shapes[0] or ())[-1], int):
        return False
    if operator_of(node) == _STANDARD:
        return not rw.attribute(node, "is_causal") and not any(node.inputs[6:])
    is_plain = set(node.attributes) <= {"num_heads", "scale"} and len(shapes[0] or ()) == 3
    is_bare = all(node.inputs[:3]) and not any([*node.inputs[3:5], *node.inputs[6:]])
    return is_plain and is_bare and len(node.outputs) == 1


class MaskedAttention:
    """Layers that share a mask share the nodes that prepare it."""

    def __init__(self, rw: Rewriter) -> None:
        self._rw = rw
        self._prepared, self._by_position = cache(self._prepare), cache(self._positions_first)

    def draft(self, node: Node, inputs: list[Value | None]) -> Node:
        """`inputs` are float16, but for the mask."""
        rw, kind, inputs = self._rw, operator_of(node), list(inputs)
        if kind == _PACKED:  # It keeps its queries to itself.
            packed = rw.op.Add(rw.op.MatMul(*inputs[:2]), inputs[2])
            widths = [rw.shape(operand(node, 2))[0] // 3] * 3
            inputs[:3] = rw.node("Split", packed, outputs=3, axis=2, split=widths).outputs
        inputs[_MASK_AT[kind]], is_open = self._prepared(inputs[_MASK_AT[kind]], kind == _STANDARD)
        inputs[0] = self._gated(node, inputs[0], is_open)
        if kind == _PACKED:
            return rw.node(
                "MultiHeadAttention", *inputs, domain=ORT_DOMAIN, outputs=1, **node.attributes
            )
        return rw.copy(node, *inputs)

    def _prepare(self, mask: Value, is_standard: bool) -> tuple[Value, Value]:
        """To the standard operator, the lowest float is as minus infinity."""
        op, hidden = self._rw.op, np.finfo(np.float32).min if is_standard else -np.inf
        top = op.ReduceMax(mask, axes=[-1])
        raised = op.Where(op.Greater(top, hidden), op.Max(op.Sub(mask, top), _FLOOR), -np.inf)
        is_open = op.Greater(top, _SWALLOWING)
        return op.Cast(raised, to=DataType.FLOAT16), op.Cast(is_open, to=DataType.FLOAT16)

    def _gated(self, node: Node, query: Value | None, is_open: Value) -> Value:
        rw, sizes = self._rw, self._rw.shape(mask_of(node) or operand(node))
        if rw.rank(operand(node)) == 4 or len(sizes) < 3:
            return rw.op.Mul(query, is_open)
        gate = self._by_position(is_open, len(sizes), sizes[-3] == 1)
        if sizes[-3] == 1:
            return rw.op.Mul(query, gate)
        heads = rw.attribute(node, "q_num_heads") or rw.attribute(node, "num_heads")
        width = rw.shape(operand(node, 2 * (operator_of(node) == _PACKED)))[-1]
        width //= 3 if operator_of(node) == _PACKED else 1
        by_head = rw.op.Reshape(query, [0, 0, heads, width // heads])
        return rw.op.Reshape(rw.op.Mul(by_head, gate), [0, 0, width])

    def _positions_first(self, gate: Value, rank: int, is_shared: bool) -> Value:
        """From [batch, heads, queries, 1], for queries that have their heads last."""
        if is_shared:
            return self._rw.op.Squeeze(gate, axes=[rank - 3])
        return self._rw.op.Transpose(gate, perm=[*range(rank - 3), rank - 2, rank - 3, rank - 1])
