"""Gelu, Softplus, Mish and Softmax."""

import math
from typing import Any

from graphopt import (
    Array,
    Decline,
    Node,
    Pass,
    Replacement,
    Rewriter,
    Value,
    const,
    op,
    rule,
    through,
    value,
)
from graphopt.toolkit import axis_of, operand, reduced_axes

from .cores import FUSED_TYPES, RECTIFIED, as_type, before_widening, computed, obstacle
from .polynomial import Formulas, Polynomial

_X, _GATE = Polynomial.symbol("x"), Polynomial.symbol("gate")
_CUBIC = (_X + _X**3 * 0.044715) * math.sqrt(2 / math.pi)

# By the function that gates x: its argument, the result, and Gelu's `approximate`.
_GELUS = {
    "Erf": (_X / math.sqrt(2), _X * (_GATE + 1) / 2, None),
    "Tanh": (_CUBIC, _X * (_GATE + 1) / 2, "tanh"),
    "Sigmoid": (_CUBIC * 2, _X * _GATE, "tanh"),
}

# From here on, softplus(x) rounds to x in float32.
_SOFTPLUS_IS_LINEAR = 16

_ARITHMETIC = op("Add", "Mul", "Div", "Pow", "Cast")(computed("previous"), ...)
_OF_X = through(_ARITHMETIC, "x", at_least=1, nearest_first=True)
_MINUS_MAGNITUDE = op.Neg(op.Abs("x")) | op.Mul(op.Abs("x"), -1)
_STABLE_SOFTPLUS = op.Add(RECTIFIED, op.Softplus(_MINUS_MAGNITUDE))


@rule(op(*_GELUS)(_OF_X, name="gate"), hint="GELU")
def gelu(rw: Rewriter, x: Value, gate: Node) -> Replacement:
    argument, formula, approximate = _GELUS[gate.op_type]
    x = before_widening(rw, x)
    formulas = Formulas(rw, {x: _X, gate.outputs[0]: _GATE})
    if not (
        rw.dtype(x).is_floating_point() and formulas.equals(operand(gate), argument, rw.dtype(x))
    ):
        return Decline("the gate has another argument")
    result = _result(formulas, gate.outputs[0], formula, x)
    return _fuse(rw, "Gelu", x, result, approximate=approximate)


@rule(value("y", op.Log(op.Add(op.Exp("x"), 1)) | _STABLE_SOFTPLUS), hint="softplus")
def softplus(rw: Rewriter, x: Value, y: Value) -> Replacement:
    return _fuse(rw, "Softplus", x, y)


@rule(op.Where(op.Greater("x", const("threshold")), "x", value("y", op.Softplus("x"))))
def softplus_without_threshold(rw: Rewriter, x: Value, y: Value, threshold: Array) -> Replacement:
    if threshold.size != 1 or threshold.ndim > rw.rank(x) or rw.dtype(x) not in FUSED_TYPES:
        return None
    if threshold.item() < _SOFTPLUS_IS_LINEAR:
        return Decline("softplus differs from x at the threshold")
    return y


@rule(op.Tanh(op.Softplus("x"), name="gate"), hint="Mish")
def mish(rw: Rewriter, x: Value, gate: Node) -> Replacement:
    x = before_widening(rw, x)
    formulas = Formulas(rw, {x: _X, gate.outputs[0]: _GATE})
    return _fuse(rw, "Mish", x, _result(formulas, gate.outputs[0], _X * _GATE, x))


_SHIFTED = op.Sub("x", op.ReduceMax("x", ..., name="peak", keepdims=1))


@rule(op.ReduceSum(op.Exp(_SHIFTED, name="exp"), ..., name="total", keepdims=1), hint="softmax")
def softmax(rw: Rewriter, x: Value, peak: Node, exp: Node, total: Node) -> Replacement:
    axes = reduced_axes(rw, total)
    if len(axes) != 1 or axes != reduced_axes(rw, peak):
        return Decline("the maximum and the sum are not over the same single axis")
    if rw.opset < 13 and axes[0] != rw.rank(x) - 1:
        return Decline("before opset 13, Softmax works only along the last axis")
    formulas = Formulas(rw, {exp.outputs[0]: _X, total.outputs[0]: _GATE})
    result = _result(formulas, total.outputs[0], _X / _GATE, x)
    return _fuse(rw, "Softmax", x, result, axis=axes[0])


@rule(op.Softmax(_SHIFTED, name="node"))
def softmax_without_shift(rw: Rewriter, x: Value, peak: Node, node: Node) -> Replacement:
    """Softmax subtracts the maximum itself."""
    if reduced_axes(rw, peak) != (axis_of(rw, node),):
        return Decline("the maximum is over other axes")
    if rw.opset < 13 and axis_of(rw, node) != rw.rank(x) - 1:
        return Decline("before opset 13, Softmax works on all axes from its own on")
    return rw.copy(node, x).outputs


def _result(formulas: Formulas, start: Value, expected: Polynomial, x: Value) -> Value:
    """The furthest value after `start` that is `expected`, and where a fusion can end."""
    rw = formulas.rw
    following = formulas.following(start)
    results = [each for each, formula in following if formula.equals(expected, rw.dtype(x))]
    if not results:
        raise Decline("the formula around it is another")
    return next((each for each in results if not obstacle(rw, each, x)), results[0])


def _fuse(rw: Rewriter, op_type: str, x: Value, result: Value, **attributes: Any) -> Replacement:
    if reason := obstacle(rw, result, x):
        return Decline(reason)
    if rw.shapes.shape(result) != rw.shapes.shape(x):
        return Decline("a constant broadcasts the result")
    return {result: rw.node(op_type, as_type(rw, x, rw.dtype(result)), **attributes).outputs[0]}


ACTIVATIONS = Pass(
    "fuse-activations",
    [gelu, softplus, softplus_without_threshold, mish, softmax, softmax_without_shift],
    description="Write Gelu (opset 20), Mish (opset 18), Softplus and Softmax for their formulas",
)
