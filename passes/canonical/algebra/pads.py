"""Pads merged with each other, and into the convolution or pool that follows."""

import numpy as np

from graphopt import (
    Decline,
    Node,
    Replacement,
    Rewriter,
    Value,
    exclusive,
    only_used_by,
    op,
    rule,
    value,
)
from graphopt.toolkit import operand, padding

from ...common.uses import local

_PAD = op.Pad("x", ..., name="pad")
_WINDOWED = op("Conv", "AveragePool", "MaxPool")


@rule(op.Pad(exclusive(_PAD), ..., name="outer"))
def merge_pads(rw: Rewriter, x: Value, pad: Node, outer: Node) -> Replacement:
    first, second = (np.concatenate(padding(rw, node)) for node in (pad, outer))
    if _fill(rw, pad) != _fill(rw, outer) or min(*first, *second) < 0:
        return Decline("they crop, or fill differently")
    if rw.attribute(pad, "axes") is not None:
        return Decline("the first lists its axes")
    return rw.copy(pad, pads=(first + second).tolist()).outputs


@rule(_WINDOWED(only_used_by(local(value("y", _PAD)), _WINDOWED("y", ...), name="users"), ...))
def pad_into_window(rw: Rewriter, pad: Node, users: list[Node]) -> Replacement:
    """All the readers of the Pad take it over, or none does."""
    before, after = padding(rw, pad)
    if any(before[:2] + after[:2]) or min(before + after) < 0:
        return Decline("it crops, or pads the batch or the channels")
    if any(rw.shapes.may_be_empty(n, rw.graph) for n in (rw.shapes.shape(operand(pad)) or ())[2:]):
        return Decline("an axis may be empty, which only Pad takes")
    extra = before[2:] + after[2:]
    return {node.outputs[0]: _padding_itself(rw, node, pad, extra) for node in users}


def _padding_itself(rw: Rewriter, node: Node, pad: Node, extra: list[int]) -> Value:
    if rw.attribute(node, "auto_pad") not in ("NOTSET", "VALID"):
        raise Decline("the padding that follows depends on the size")
    own = rw.attribute(node, "pads") or [0] * len(extra)
    pads = [a + b for a, b in zip(own, extra, strict=True)]
    x, fill = operand(pad), _fill(rw, pad)
    if node.op_type != "Conv":
        _require_plain_windows(rw, node, pads)
    if node.op_type == "MaxPool":
        never_wins = fill == -np.inf or (fill == 0 and rw.match(op.Relu, x) is not None)
        if not never_wins or len(node.outputs) > 1:
            raise Decline("the fill could be the maximum, or the indices are used")
    elif fill != 0:
        raise Decline("the fill is not zero")
    if node.op_type != "AveragePool":
        return rw.copy(node, x, pads=pads, auto_pad=None).outputs[0]
    if any(own) and not rw.attribute(node, "count_include_pad"):
        raise Decline("only some of the padding counts towards the average")
    return rw.copy(node, x, pads=pads, auto_pad=None, count_include_pad=1).outputs[0]


def _require_plain_windows(rw: Rewriter, pool: Node, pads: list[int]) -> None:
    if rw.attribute(pool, "ceil_mode") or set(rw.attribute(pool, "dilations", ())) - {1}:
        raise Decline("its windows may miss the data")
    kernel = rw.attribute(pool, "kernel_shape")
    if any(amount >= size for amount, size in zip(pads, kernel * 2, strict=True)):
        raise Decline("a pool's padding must be smaller than its window")


def _fill(rw: Rewriter, pad: Node) -> float:
    if rw.attribute(pad, "mode") != "constant":
        raise Decline("it pads with copies of the data")
    fill = rw.attribute(pad, "value" if rw.opset < 11 else "constant_value", 0)
    return fill[0] if isinstance(fill, tuple) else fill  # type: ignore[no-any-return]
