"""Clamps, hard sigmoid and hard-swish in their shortest forms."""

import math
from typing import NamedTuple

import numpy as np

from graphopt import DataType, Decline, Node, Replacement, Rewriter, Value, op, rule
from graphopt.toolkit import FLOATS

from ...common.axes import operand
from ...common.uses import require_unshared
from .affine import affine_of

_CLAMPS = ("Clip", "Relu", "Max", "Min")
_SCALED = op("Mul", "Div")


class _Clamp(NamedTuple):
    x: Value
    low: float = -math.inf
    high: float = math.inf


@rule(op(*_CLAMPS)(name="outer"))
def merge_clamps(rw: Rewriter, outer: Node) -> Replacement:
    second = _clamp(rw, outer)
    if outer.op_type in ("Max", "Min") and (second.low, second.high) == (-math.inf, math.inf):
        return second.x
    if (inner := rw.producer(second.x, *_CLAMPS)) is None:
        return None
    first = _clamp(rw, inner)
    low, high = max(first.low, second.low), min(first.high, second.high)
    if (low, high) == (first.low, first.high):
        return second.x
    require_unshared(rw, inner)
    if (low, high) == (second.low, second.high):
        inputs = [first.x if value is second.x else value for value in outer.inputs]
        return rw.copy(outer, *inputs).outputs
    if low > high or rw.dtype(first.x) == DataType.DOUBLE:
        return Decline("no one Clip does the same")
    return rw.op.Clip(first.x, min=low, max=high)


def _clamp(rw: Rewriter, node: Node) -> _Clamp:
    if rw.dtype(node.outputs[0]) not in FLOATS:
        raise Decline("it does not clamp floats")
    if node.op_type == "Relu":
        return _Clamp(operand(node), low=0.0)
    if node.op_type == "Clip":
        # Without a bound, a Clip still turns an infinity into the largest finite number.
        largest = float(np.finfo(rw.dtype(node.outputs[0]).numpy()).max)
        low, high = rw.attribute(node, "min", -largest), rw.attribute(node, "max", largest)
        clamp = _Clamp(operand(node), np.asarray(low).item(), np.asarray(high).item())
    else:
        clamp = _bounded_by_constant(rw, node)
    if not clamp.low <= clamp.high:
        raise Decline("its bounds are not in order")
    return clamp


def _bounded_by_constant(rw: Rewriter, node: Node) -> _Clamp:
    if len(node.inputs) == 2:
        for x, other in (node.inputs, node.inputs[::-1]):
            bound = rw.tensor(other)
            if x and bound is not None and bound.size == 1 and len(bound.shape) <= rw.rank(x):
                number = bound.numpy().item()
                return _Clamp(x, low=number) if node.op_type == "Max" else _Clamp(x, high=number)
    raise Decline("its bound is not one constant")


@rule(_SCALED(op.Clip(name="clip"), "_", name="scaling"))
def hard_sigmoid(rw: Rewriter, clip: Node, scaling: Node) -> Replacement:
    """Clip(x + 3, 0, 6) / 6"""
    return _gate(rw, clip, _factor(rw, scaling))


@rule(_SCALED(op.Mul("y", op.Clip(name="clip"), name="product"), "_", name="scaling"))
def gate_scaled_last(
    rw: Rewriter, y: Value, clip: Node, product: Node, scaling: Node
) -> Replacement:
    """y * Clip(x + 3, 0, 6) / 6"""
    require_unshared(rw, product)
    return _gated(rw, y, _gate(rw, clip, _factor(rw, scaling)))


@rule(op.Mul(_SCALED("y", "_", name="scaling"), op.Clip(name="clip")))
def gate_scaled_first(rw: Rewriter, y: Value, clip: Node, scaling: Node) -> Replacement:
    """y / 6 * Clip(x + 3, 0, 6)"""
    if rw.tensor(y) is not None:
        return None
    return _gated(rw, y, _gate(rw, clip, _factor(rw, scaling)))


@rule(op.Clip(op("Add", "Sub", "Mul", "Div"), ..., name="clip"))
def unit_clip(rw: Rewriter, clip: Node) -> Replacement:
    """Clip(x / 6 + 0.5, 0, 1)"""
    require_unshared(rw, *filter(None, [operand(clip).producer()]))
    return _hard_sigmoid(rw, clip, 1.0)


@rule(op.Mul("x", op.HardSigmoid("x", name="gate")))
def hard_swish(rw: Rewriter, x: Value, gate: Node) -> Replacement:
    require_unshared(rw, gate)
    if not _is_swish_gate(rw, x, gate):
        return Decline("the gate is not that of a HardSwish that can be written")
    return rw.op.HardSwish(x)


def _gated(rw: Rewriter, y: Value, gate: Value) -> Value:
    node = gate.producer()
    if node is not None and _is_swish_gate(rw, y, node):
        return rw.op.HardSwish(y)
    return rw.op.Mul(y, gate)


def _is_swish_gate(rw: Rewriter, x: Value, gate: Node) -> bool:
    if rw.opset < 14 or not rw.target.writes("HardSwish") or operand(gate) is not x:
        return False
    alpha, beta = rw.attribute(gate, "alpha"), rw.attribute(gate, "beta")
    return _is_one(rw, x, 6 * alpha) and _is_one(rw, x, 2 * beta)


def _gate(rw: Rewriter, clip: Node, factor: float) -> Value:
    require_unshared(rw, clip)
    return _hard_sigmoid(rw, clip, factor)


def _hard_sigmoid(rw: Rewriter, clip: Node, factor: float) -> Value:
    """Draft `factor * clip`, with the scale and shift before the Clip, as a HardSigmoid."""
    x, low, high = _clamp(rw, clip)
    if low != 0 or not _is_one(rw, x, factor * high):
        raise Decline("the result does not run from 0 to 1")
    alpha, beta = 1 / high, 0.0
    for op_types in (("Add", "Sub"), ("Mul", "Div"), ("Add", "Sub")):
        node = rw.producer(x, *op_types) if rw.sole_consumer(x) else None
        step = affine_of(rw, node)
        if step is not None and step.is_scalar(rw):
            x, alpha, beta = step.x, alpha * step.scale.item(), alpha * step.shift.item() + beta
    if x is operand(clip) and high == 1:
        raise Decline("the Clip is as short")
    if not (1e-4 < abs(alpha) < 1e4 and abs(beta) < 16):
        raise Decline("the slope or the offset would lose precision")
    return rw.op.HardSigmoid(x, alpha=alpha, beta=beta)


def _factor(rw: Rewriter, scaling: Node) -> float:
    step = affine_of(rw, scaling)
    if step is None or not step.is_scalar(rw):
        raise Decline("the factor is not one constant")
    return float(step.scale.item())


def _is_one(rw: Rewriter, x: Value, number: float) -> bool:
    """Whether `number` is 1 but for the rounding of a constant such as 1/6 to the type of `x`."""
    if (dtype := rw.dtype(x)) not in (DataType.FLOAT, DataType.FLOAT16):
        raise Decline("ONNX Runtime has no HardSigmoid for this type")
    return abs(number - 1) <= 2 * float(np.finfo(dtype.numpy()).eps)
