"""Operators that keep or broadcast the shapes of their inputs."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from graphopt.graph.shapes import arithmetic
from graphopt.graph.shapes.facts import (
    MAX_ELEMENTS,
    Elements,
    Facts,
    Shape,
    as_elements,
    holds_sizes,
)
from graphopt.graph.shapes.operators.call import Call, Underivable, known, rule
from graphopt.graph.shapes.size import Dim, bounds

_PREDICATES: dict[str, Callable[..., Dim | None]] = {
    "Equal": arithmetic.is_equal,
    "Less": arithmetic.is_less,
    "Greater": lambda a, b: arithmetic.is_less(b, a),
    "LessOrEqual": lambda a, b: 1 - arithmetic.is_less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - arithmetic.is_less(a, b),
    "Not": lambda a: 1 - a,
    "And": lambda a, b: a * b,
    "Or": lambda a, b: a + b - a * b,
    "Xor": lambda a, b: a + b - 2 * a * b,
}
_ARITHMETIC: dict[str, Callable[..., Dim | None]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": arithmetic.truncating_divide,
    "Neg": lambda a: -a,
    "Abs": lambda a: arithmetic.maximum(a, -a),
    "Relu": lambda a: arithmetic.maximum(a, 0),
    "Max": lambda *dims: functools.reduce(arithmetic.maximum, dims),
    "Min": lambda *dims: functools.reduce(arithmetic.minimum, dims),
}


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(functools.reduce(arithmetic.broadcast, dims) for dims in columns)[::-1]


def _broadcast_inputs(call: Call) -> Shape | None:
    shapes = [facts.shape for facts in call.inputs if facts is not None]
    if None in shapes:
        return None
    # Before opset 7 only the second operand is broadcast, and along an axis of choice.
    return shapes[0] if "broadcast" in call.attributes else broadcast_shapes(map(known, shapes))


def _compute(call: Call, function: Callable[..., Dim | None], dtype: ir.DataType | None) -> Facts:
    """Broadcast the inputs, and apply `function` to each group of known elements."""
    shape = _broadcast_inputs(call)
    arrays = [facts.elements for facts in call.inputs if facts and facts.elements is not None]
    if len(arrays) < len(call.inputs) or dtype is None or "broadcast" in call.attributes:
        return Facts(dtype, shape)
    groups = np.broadcast(*arrays)
    if groups.size > MAX_ELEMENTS:
        return Facts(dtype, shape)
    items = (None if None in group else fitted(function(*group), dtype) for group in groups)
    return Facts(dtype, shape, as_elements(items, groups.shape))


def fitted(item: Dim | None, dtype: ir.DataType) -> Dim | None:
    """`item` if `dtype` holds it. A size is taken to fit 32 bits unless a constant says not."""
    if item is None or dtype == ir.DataType.BOOL:
        return item
    low, high = bounds(item)
    if dtype.bitwidth >= 32 and not isinstance(item, int):
        high = 2 * max(abs(coefficient) for _, coefficient in item.terms)
        low = -high if dtype.is_signed() else low
    return item if dtype.min <= low and high <= dtype.max else None


@rule(" ".join(_PREDICATES))
def predicate(call: Call) -> Facts:
    return _compute(call, _PREDICATES[call.node.op_type], ir.DataType.BOOL)


@rule(" ".join(_ARITHMETIC))
def arithmetic_operator(call: Call) -> Facts:
    dtype = next((facts.dtype for facts in call.inputs if facts and facts.dtype), None)
    return _compute(call, _ARITHMETIC[call.node.op_type], dtype)


@rule("Mod")
def modulo(call: Call) -> Facts:
    def remainder(a: Dim, b: Dim) -> Dim | None:
        if b == 0:
            return None
        quotient = arithmetic.truncating_divide(a, b) if call.attribute("fmod") else a // b
        return None if quotient is None else a - quotient * b

    return _compute(call, remainder, call.input(0).dtype)


@rule("Where")
def where(call: Call) -> Facts:
    dtype = call.input(1).dtype or call.input(2).dtype
    return _compute(call, lambda condition, a, b: b + condition * (a - b), dtype)


@rule("Pow Sum Mean BitShift BitwiseAnd BitwiseOr BitwiseXor")
def broadcasting(call: Call) -> Facts:
    return call.result(_broadcast_inputs(call))


@rule("Clip")
def clip(call: Call) -> Facts:
    if call.input(0).elements is None or any(
        facts and facts.shape != () for facts in call.inputs[1:]
    ):
        return call.result(call.input(0).shape)
    limits = [
        (limit, known(call.elements(index)).item())
        for index, limit in ((1, arithmetic.maximum), (2, arithmetic.minimum))
        if call.has(index)
    ]

    def clipped(item: Dim) -> Dim | None:
        for limit, bound in limits:
            if bound is None:
                return None
            item = limit(item, bound)
        return item

    return call.result(call.shape(0), _map(clipped, call.input(0).elements))


def _map(function: Callable[[Dim], Dim | None], elements: Elements | None) -> Elements | None:
    if elements is None:
        return None
    items = (None if item is None else function(item) for item in elements.flat)
    return as_elements(items, elements.shape)


@rule("Identity")
def identity(call: Call) -> Facts:
    return call.input(0)


@rule("Cast CastLike")
def cast(call: Call) -> Facts:
    target = call.input(1).dtype if call.has(1) else call.attribute("to")
    if target is not None and not isinstance(target, int):
        raise Underivable
    source = call.input(0)
    if target is None or not holds_sizes(dtype := ir.DataType(target)):
        return Facts(None if target is None else ir.DataType(target), source.shape)
    if source.elements is None and source.constant is not None:
        elements = _map(lambda item: fitted(item, dtype), _whole_numbers(call.array(0), dtype))
    elif dtype == ir.DataType.BOOL:
        elements = _map(lambda item: 1 - arithmetic.is_equal(item, 0), source.elements)
    else:
        elements = _map(lambda item: fitted(item, dtype), source.elements)
    return Facts(dtype, source.shape, elements)


def _whole_numbers(array: npt.NDArray[Any], dtype: ir.DataType) -> Elements | None:
    """The elements of a float constant after a cast to `dtype`."""
    if array.dtype.kind != "f" or not np.isfinite(array).all():
        return None
    return as_elements(
        map(int, (array != 0 if dtype == ir.DataType.BOOL else array).flat), array.shape
    )


@rule(
    """Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh CumSum Elu Erf Exp Floor Gelu
    GroupNormalization HardSigmoid HardSwish Hardmax InstanceNormalization LRN LeakyRelu Log
    LogSoftmax LpNormalization MeanVarianceNormalization Mish PRelu Reciprocal ReverseSequence
    RotaryEmbedding Round Scatter ScatterElements ScatterND Selu Shrink Sigmoid Sign Sin Sinh
    Softmax Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu Trilu"""
)
def same_shape(call: Call) -> Facts:
    return call.result(call.input(0).shape)


@rule("BatchNormalization LayerNormalization")
def normalization(call: Call) -> Facts:
    if len(call.node.outputs) > 1:
        raise Underivable
    return call.result(call.input(0).shape)


@rule("RMSNormalization")
def rms_normalization(call: Call) -> Facts:
    return Facts(call.input(1).dtype, call.input(0).shape)


@rule("QuantizeLinear")
@rule("QuantizeLinear", "com.microsoft")
def quantize(call: Call) -> Facts:
    default = ir.DataType(call.attribute("output_dtype") or ir.DataType.UINT8)
    return Facts(call.input(2).dtype if call.has(2) else default, call.input(0).shape)


@rule("DequantizeLinear")
@rule("DequantizeLinear", "com.microsoft")
def dequantize(call: Call) -> Facts:
    dtype = call.attribute("output_dtype")
    return Facts(ir.DataType(dtype) if dtype else call.input(1).dtype, call.input(0).shape)
