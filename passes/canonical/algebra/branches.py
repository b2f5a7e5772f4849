"""MatMuls and Convs that read the same input: side by side, or summed."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from graphopt import (
    Array,
    DataType,
    Decline,
    Node,
    Replacement,
    Rewriter,
    Value,
    graph_rule,
    op,
    rule,
)
from graphopt.toolkit import operand

from ...common.convs import explicit_pads

_PRODUCT = op("Conv", "MatMul")


@rule(op.Add(_PRODUCT("x", ..., name="a"), _PRODUCT("x", ..., name="b")), exclusive=True)
def merge_summed_branches(rw: Rewriter, x: Value, a: Node, b: Node) -> Replacement:
    """A smaller kernel is the larger one with zeros around it, as in a RepVGG block."""
    if a is b or a.op_type != b.op_type:
        return None
    (first, first_bias), (second, second_bias) = _weights(rw, a), _weights(rw, b)
    if first.size < second.size:
        a, b, first, second = b, a, second, first
    if a.op_type == "Conv":
        second = _padded_like(rw, b, second, a, first)
    if first.shape != second.shape:
        return Decline("the branches broadcast")
    total = first + second
    if not np.isfinite(total).all() or np.abs(total).sum() < np.abs(first).sum() / 4:
        return Decline("the branches overflow or cancel")
    biases = [bias for bias in (first_bias, second_bias) if bias is not None]
    return rw.copy(a, x, total, *([np.sum(biases, axis=0)] if biases else [])).outputs


def _padded_like(rw: Rewriter, small: Node, weight: Array, large: Node, other: Array) -> Array:
    (*settings, pads), (*other_settings, other_pads) = (_geometry(rw, n) for n in (small, large))
    if settings != other_settings or weight.shape[:2] != other.shape[:2]:
        raise Decline("the branches step differently")
    margins = np.subtract(other_pads, pads).reshape(2, -1).T
    if margins.min() < 0 or (margins.any() and set(rw.attribute(small, "dilations", (1,))) != {1}):
        raise Decline("one kernel does not lie within the other")
    return np.pad(weight, [(0, 0), (0, 0), *margins.tolist()])


@graph_rule
def merge_parallel_products(rw: Rewriter) -> Iterator[Replacement]:
    siblings: dict[Hashable, list[Node]] = defaultdict(list)
    for node in rw.graph:
        if (kind := _kind(rw, node)) is not None:
            siblings[kind].append(node)
    for nodes in siblings.values():
        if len(nodes) > 1:
            yield _side_by_side(rw, nodes)


def _kind(rw: Rewriter, node: Node) -> Hashable | None:
    """Equal for products that can be one."""
    if node.domain or node.op_type not in ("Conv", "MatMul") or rw.is_kept(node):
        return None
    try:
        shape = _weights(rw, node)[0].shape
        if node.op_type == "MatMul":
            return node.inputs[0], "MatMul"
        geometry = _geometry(rw, node)
    except Decline:
        return None
    return (node.inputs[0], shape[1:], geometry) if geometry[0] == 1 else None


def _side_by_side(rw: Rewriter, nodes: Sequence[Node]) -> dict[Value, Value]:
    weights, biases = zip(*(_weights(rw, node) for node in nodes), strict=True)
    is_conv = nodes[0].op_type == "Conv"
    widths = [weight.shape[0 if is_conv else 1] for weight in weights]
    merged = [np.concatenate(weights, axis=0 if is_conv else 1)]
    if any(bias is not None for bias in biases):
        pairs = zip(biases, widths, strict=True)
        merged.append(np.concatenate([np.zeros(n) if bias is None else bias for bias, n in pairs]))
    [wide] = rw.copy(nodes[0], operand(nodes[0]), *merged).outputs
    split = rw.node("Split", wide, outputs=len(nodes), axis=1 if is_conv else -1, split=widths)
    return {node.outputs[0]: part for node, part in zip(nodes, split.outputs, strict=True)}


def _weights(rw: Rewriter, node: Node) -> tuple[Array, Array | None]:
    values = list(filter(None, node.inputs[1:]))
    weight, *bias = arrays = [rw.constant(each) for each in values]
    if (
        weight is None
        or any(each is None for each in arrays)
        or rw.sole_consumer(values[0]) is None
    ):
        raise Decline("its weights are not constants of its own")
    if rw.dtype(values[0]) != DataType.FLOAT or (node.op_type == "MatMul" and weight.ndim != 2):
        raise Decline("its weight is no float32 matrix or kernel")
    return weight, bias[0] if bias else None


def _geometry(rw: Rewriter, conv: Node) -> tuple[Any, ...]:
    """Its groups, strides, dilations and pads."""
    ones = (1,) * (rw.rank(operand(conv, 1)) - 2)
    steps = (rw.attribute(conv, name, ones) for name in ("strides", "dilations"))
    return rw.attribute(conv, "group"), *steps, explicit_pads(rw, conv, len(ones))
