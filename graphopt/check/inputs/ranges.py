"""Interval analysis: the numbers that a value can hold, whatever the model's inputs are."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from graphopt.check.execute.context import is_plain
from graphopt.check.inputs.domains import Range
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import upstream
from graphopt.graph.operators import MOVES
from graphopt.graph.shapes import Shapes

_READ_ELEMENTS = 1 << 20
_ANY = Range()
_FIXED = {
    **dict.fromkeys("HardSigmoid Hardmax Sigmoid Softmax".split(), Range(0, 1)),
    **dict.fromkeys("Cos Erf LpNormalization Sin Softsign Tanh".split(), Range(-1, 1)),
    **dict.fromkeys("Exp ReduceL1 ReduceL2 ReduceSumSquare Softplus Sqrt".split(), Range(0)),
    **dict.fromkeys(("Ceil", "Floor", "Round"), Range(is_whole=True)),
    **dict.fromkeys(("NonZero", "Shape", "Size"), Range(0)),
    "LogSoftmax": Range(high=0),
    "Sign": Range(-1, 1, is_whole=True),
}
_PICKING = (*MOVES, "Compress", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin", "TopK")
_SUMMING = ("AveragePool", "CumSum", "GlobalAveragePool", "ReduceMean", "ReduceSum")
# Each is least and greatest where its operands are.
_AT_CORNERS: dict[str, Callable[..., float]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b if a and b else 0,
    "Neg": lambda a: -a,
    "Relu": lambda a: max(a, 0),
    "Max": max,
    "Min": min,
}


class Ranges:
    """NaN is in no range, and is never ruled out."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        self._known: dict[ir.Value, Range] = {}

    def __getitem__(self, value: ir.Value) -> Range:
        nodes, leaves = upstream([value], lambda each: each not in self._known)
        for each in (*leaves, *(output for node in nodes for output in node.outputs)):
            if each not in self._known:
                self._known[each] = self._within_type(each, self._derived(each))
        return self._known[value]

    def _within_type(self, value: ir.Value, found: Range) -> Range:
        dtype = self._shapes.dtype(value)
        if dtype is ir.DataType.BOOL:
            return Range(0, 1, is_whole=True)
        if dtype is None or not dtype.is_integer():
            return found
        wraps = found.low < dtype.min or found.high > dtype.max
        low, high = (dtype.min, dtype.max) if wraps and dtype.bitwidth < 32 else found[:2]
        return Range(float(np.floor(low)), float(np.ceil(high)), is_whole=True)

    def _derived(self, value: ir.Value) -> Range:
        if (tensor := constant_tensor(value)) is not None:
            return _of_constant(tensor)
        node = value.producer()
        if node is None or node.domain or not node.inputs or (x := node.inputs[0]) is None:
            return _ANY
        op_type, operands = node.op_type, [self._known[each] for each in node.inputs if each]
        first = operands[0]
        if op_type in ("ArgMax", "ArgMin") or (op_type == "TopK" and value.index()):
            axis = node.attributes.get_int("axis", -1 if op_type == "TopK" else 0)
            length = shape[axis] if (shape := self._shapes.shape(x)) else None
            return Range(0, length - 1 if isinstance(length, int) else math.inf)
        if op_type in ("Concat", "Where"):
            return _union(operands[op_type == "Where" :])
        if op_type in (*_PICKING, "Cast", "CastLike"):
            return first if op_type == "Split" or not value.index() else _ANY
        if op_type in _SUMMING:
            reach = 1 if op_type.endswith(("Pool", "Mean")) else math.inf
            return _at_corners(_AT_CORNERS["Mul"], [first, Range(0, reach)])
        if op_type == "Abs" or _is_square(node):
            reach = max(-first.low, first.high) if op_type == "Abs" else math.inf
            return Range(0, reach, first.is_whole)
        if op_type == "Clip":
            low, high = (self._clip_bound(node, *each) for each in enumerate(("min", "max"), 1))
            return _at_corners(min, [_at_corners(max, [first, low]), high])
        if op_type == "Div" and (operands[1].low > 0 or operands[1].high < 0):
            inverse = Range(1 / operands[1].high, 1 / operands[1].low)
            return _at_corners(_AT_CORNERS["Mul"], [first, inverse])
        if op_type in _AT_CORNERS and len(operands) == 1 + (op_type not in ("Neg", "Relu")):
            return _at_corners(_AT_CORNERS[op_type], operands)
        return _FIXED.get(op_type, _ANY)

    def _clip_bound(self, clip: ir.Node, position: int, name: str) -> Range:
        if position < len(clip.inputs) and (bound := clip.inputs[position]) is not None:
            return self._known[bound]
        level = clip.attributes.get_float(name, math.inf if name == "max" else -math.inf)
        return Range(level, level)


def _of_constant(tensor: ir.TensorProtocol) -> Range:
    if not (is_plain(tensor.dtype) and 0 < tensor.size <= _READ_ELEMENTS):
        return _ANY
    numbers = tensor.numpy().astype(np.float64)
    if np.isnan(numbers).any():
        return _ANY
    return Range(
        float(numbers.min()), float(numbers.max()), np.array_equal(numbers, numbers.round())
    )


def _is_square(node: ir.Node) -> bool:
    if node.op_type == "Pow" and (power := constant_tensor(node.inputs[1])) is not None:
        return bool((power.numpy() == 2).all())
    return node.op_type == "Mul" and node.inputs[0] is node.inputs[1]


def _union(parts: Sequence[Range]) -> Range:
    lows, highs, wholes = zip(*parts, strict=True)
    return Range(min(lows), max(highs), all(wholes))


def _at_corners(function: Callable[..., float], operands: Sequence[Range]) -> Range:
    corners = [function(*ends) for ends in itertools.product(*(each[:2] for each in operands))]
    numbers = [corner for corner in corners if not math.isnan(corner)] or _ANY[:2]
    return Range(min(numbers), max(numbers), all(each.is_whole for each in operands))
