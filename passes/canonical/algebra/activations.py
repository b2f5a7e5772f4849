"""Clamps, hard sigmoid and hard-swish in their shortest forms."""

import math
from typing import NamedTuple

import numpy as np

from graphopt import (
    DataType,
    Decline,
    Node,
    Path,
    Replacement,
    Rewriter,
    Value,
    attr,
    exclusive,
    extractor,
    op,
    rule,
    scalar,
    through,
    value,
)
from graphopt.toolkit import FLOATS

from .affine import affine, factor


class _Clamp(NamedTuple):
    node: Node
    low: float = -math.inf
    high: float = math.inf


class _Ramp(NamedTuple):
    """`height * HardSigmoid(x, alpha, beta)`"""

    x: Value
    alpha: float
    beta: float
    height: float


_CLAMPING = op("Relu", "Clip")("x", ..., name="node") | op("Max", "Min")(
    "x", value("bound", scalar("number")), name="node"
)


@extractor(value("_", _CLAMPING, dtype=FLOATS), operands=["x"])
def _clamp(rw: Rewriter, x: Value, node: Node, bound: Value, number: float) -> _Clamp:
    if node.op_type == "Relu":
        return _Clamp(node, low=0.0)
    if node.op_type == "Clip":
        # Without a bound, a Clip still turns an infinity into the largest finite number.
        largest = float(np.finfo(rw.dtype(node.outputs[0]).numpy()).max)
        low, high = rw.attribute(node, "min", -largest), rw.attribute(node, "max", largest)
        clamp = _Clamp(node, np.asarray(low).item(), np.asarray(high).item())
    elif rw.rank(bound) > rw.rank(x):
        raise Decline("its bound adds axes")
    else:
        clamp = _Clamp(node, low=number) if node.op_type == "Max" else _Clamp(node, high=number)
    if not clamp.low <= clamp.high:
        raise Decline("its bounds are not in order")
    return clamp


@rule(_clamp("clamp", "x"))
def drop_idle_clamp(rw: Rewriter, x: Value, clamp: _Clamp) -> Replacement:
    is_open = (clamp.low, clamp.high) == (-math.inf, math.inf)
    return x if is_open and clamp.node.op_type != "Clip" else None


@rule(_clamp("second", value("y", _clamp("first", "x"))))
def merge_clamps(rw: Rewriter, x: Value, y: Value, first: _Clamp, second: _Clamp) -> Replacement:
    low, high = max(first.low, second.low), min(first.high, second.high)
    if (low, high) == (first.low, first.high):
        return y
    if rw.sole_consumer(y) is None:
        return Decline("the first clamp is used elsewhere")
    if (low, high) == (second.low, second.high):
        return rw.copy(second.node, *(x if v is y else v for v in second.node.inputs)).outputs
    if low > high or rw.dtype(x) == DataType.DOUBLE:
        return Decline("no one Clip does the same")
    return rw.op.Clip(x, min=low, max=high)


@extractor(_clamp("clip", through(exclusive(affine("step", "previous")), "x", name="before")))
def _ramp(rw: Rewriter, x: Value, before: Path, clip: _Clamp) -> _Ramp | None:
    """Clip(a x + b, 0, height)"""
    if clip.node.op_type != "Clip":
        return None
    if not clip.low == 0 < clip.high:
        raise Decline("the Clip does not start at 0")
    if clip.high == 1 and not before.steps:
        raise Decline("the Clip is as short")
    alpha, beta = 1 / clip.high, 0.0
    for step in (found["step"] for found in reversed(before.steps)):
        if not step.is_scalar(rw):
            return None
        alpha, beta = alpha * step.scale.item(), alpha * step.shift.item() + beta
        if abs(beta) >= 16:
            raise Decline("the offset would lose precision")
    if not 1e-4 < abs(alpha) < 1e4:
        raise Decline("the slope would lose precision")
    return _Ramp(x, alpha, beta, clip.high)


@rule(_ramp("ramp"))
def unit_clip(rw: Rewriter, ramp: _Ramp) -> Replacement:
    """Clip(x / 6 + 0.5, 0, 1)"""
    return _gated(rw, None, ramp, 1.0)


_GATE = exclusive(_ramp("ramp"))


@rule(factor("k", _GATE))
def hard_sigmoid(rw: Rewriter, ramp: _Ramp, k: float) -> Replacement:
    """Clip(x + 3, 0, 6) / 6"""
    return _gated(rw, None, ramp, k)


@rule(
    factor("k", exclusive(op.Mul("y", _GATE)))
    | op.Mul(factor("k", "y"), _GATE)
    | op.Mul("y", exclusive(factor("k", _GATE)) | _GATE)
)
def scaled_gate(rw: Rewriter, y: Value, ramp: _Ramp, k: float | None) -> Replacement:
    """y * Clip(x + 3, 0, 6) / 6, wherever the division stands"""
    return _gated(rw, y, ramp, 1.0 if k is None else k)


@rule(op.Mul("x", exclusive(op.HardSigmoid("x", alpha=attr("alpha"), beta=attr("beta")))))
def hard_swish(rw: Rewriter, x: Value, alpha: float, beta: float) -> Replacement:
    if not _is_swish_gate(rw, x, alpha, beta):
        return Decline("the gate is not that of a HardSwish that can be written")
    return rw.op.HardSwish(x)


def _gated(rw: Rewriter, y: Value | None, ramp: _Ramp, k: float) -> Value:
    """Draft `k * ramp` as a HardSigmoid, times `y` if there is one."""
    x, alpha, beta, height = ramp
    if not _is_one(rw, x, k * height):
        raise Decline("the result does not run from 0 to 1")
    if y is x and _is_swish_gate(rw, x, alpha, beta):
        return rw.op.HardSwish(x)
    if reason := rw.target.discourages.get("HardSigmoid"):
        raise Decline(reason)
    gate = rw.op.HardSigmoid(x, alpha=alpha, beta=beta)
    return gate if y is None else rw.op.Mul(y, gate)


def _is_swish_gate(rw: Rewriter, x: Value, alpha: float, beta: float) -> bool:
    can_be_written = rw.opset >= 14 and rw.target.writes("HardSwish")
    return can_be_written and _is_one(rw, x, 6 * alpha) and _is_one(rw, x, 2 * beta)


def _is_one(rw: Rewriter, x: Value, number: float) -> bool:
    """Whether `number` is 1 but for the rounding of a constant such as 1/6 to the type of `x`."""
    if (dtype := rw.dtype(x)) not in (DataType.FLOAT, DataType.FLOAT16):
        raise Decline("ONNX Runtime has no HardSigmoid for this type")
    return abs(number - 1) <= 2 * float(np.finfo(dtype.numpy()).eps)
