"""Steps that work on each element, or reduce an axis."""

import numpy as np
from onnx import TensorProto

from graphopt.testing.generator.movement import size_of
from graphopt.testing.generator.sketch import ONE, Sketch, Tensor, is_fixed, replaced


def activation(s: Sketch, x: Tensor) -> Tensor:
    kinds = ["Relu", "Neg", "Tanh", "Sigmoid", "Abs", "LeakyRelu", "HardSigmoid", "Identity"]
    return s.node(s.pick(kinds), x)


def clamp(s: Sketch, x: Tensor) -> Tensor:
    if s.opset >= 8 and s.either():
        return s.node(s.pick(["Max", "Min"]), x, s.pick([0.0, 1.0, -0.5]))
    return s.node("Clip", x, min=s.pick([0.0, -1.0, None]), max=s.pick([6.0, 1.0, None]))


def scale_or_shift(s: Sketch, x: Tensor) -> Tensor:
    """With a scalar, or a constant that varies along one axis, most often the channels."""
    axis = s.pick([min(1, x.rank - 1), x.rank - 1, s.axis(x)])
    if is_fixed(x.shape[axis]) and s.either():
        leading = [1] * axis * s.either()
        constant = s.weight(*leading, x.shape[axis][0], *[1] * (x.rank - axis - 1))
    elif s.rarely():
        constant = np.asarray(s.pick([1, -1, 0.5, 6]), s.dtype)
    else:
        constant = s.weight(*[1] * s.pick([0, 1, x.rank]))
    op_type = s.pick(["Mul", "Add", "Sub", "Div"])
    return s.node(op_type, *((constant, x) if op_type != "Div" and s.either() else (x, constant)))


def widen(s: Sketch, x: Tensor) -> Tensor:
    """A constant that changes no element, but adds an axis."""
    op_type, neutral = s.pick([("Mul", 1), ("Add", 0), ("Mul", 2)])
    constant = np.full([1] * (x.rank + 1), neutral, s.dtype)
    return s.node(op_type, x, constant, to_shape=(ONE, *x.shape))


def combine(s: Sketch, x: Tensor) -> Tensor:
    op_type, other = s.pick(["Add", "Mul", "Sub", "Max", "Sum"]), s.like(x)
    if op_type == "Mul":
        other = s.node("Tanh", other)
    return s.node(op_type, *((x, other) if s.either() else (other, x)))


def divide(s: Sketch, x: Tensor) -> Tensor:
    divisor = s.node("Add", s.node("Abs", s.like(x)), 1.0)
    inverse = s.node("Reciprocal", divisor) if s.either() else s.node("Div", 1.0, divisor)
    return s.node("Mul", x, inverse)


def cast_and_back(s: Sketch, x: Tensor) -> Tensor:
    types = [TensorProto.DOUBLE, TensorProto.FLOAT]
    if x.is_exact:
        types += [TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL]
    value: Tensor | str = x
    for _ in range(s.between(1, 2)):
        value = s.raw("Cast", value, to=s.pick(types))
    return s.node("Cast", value, to=s.element_type, to_shape=x.shape)


def choose(s: Sketch, x: Tensor) -> Tensor | None:
    if s.opset < 9 or not x.is_exact:
        return None
    condition = s.raw("Greater", x, 0.25)
    return s.node("Where", s.raw("Not", condition) if s.either() else condition, x, s.like(x))


def reduce(s: Sketch, x: Tensor) -> Tensor:
    axis, keeps = s.axis(x), x.rank == 1 or s.either()
    shape = replaced(x.shape, axis, *[ONE] * keeps)
    op_type = s.pick(["ReduceMean", "ReduceSum", "ReduceMax"])
    result = s.node(
        op_type, x, axes=[s.from_either_end(axis, x.rank)], keepdims=int(keeps), to_shape=shape
    )
    if op_type == "ReduceSum" and s.either():
        return s.node("Div", result, float(x.shape[axis][0]))
    return s.node("Sub", x, result) if keeps and s.either() else result


def softmax(s: Sketch, x: Tensor) -> Tensor:
    return s.node(s.pick(["Softmax", "LogSoftmax"]), x, axis=s.from_either_end(s.axis(x), x.rank))


def scale_by_size(s: Sketch, x: Tensor) -> Tensor:
    return s.node("Div", x, s.raw("Cast", size_of(s, x, s.axis(x)), to=s.element_type))


def branch_on_size(s: Sketch, x: Tensor) -> Tensor | None:
    # ONNX Runtime fails on some valid float16 branches, after adding Casts of its own to them.
    if s.opset < 11 or s.dtype == np.float16:
        return None
    condition = s.raw(s.pick(["Equal", "Less"]), size_of(s, x, s.axis(x)), [s.between(1, 4)])
    branches = {"then_branch": s.branch("Tanh", x), "else_branch": s.branch("Identity", x)}
    return s.node("If", condition, to_shape=x.shape, **branches)


STEPS = (
    *(activation, activation, clamp, *[scale_or_shift] * 6, widen, combine, combine, divide),
    *(cast_and_back, choose, reduce, softmax, scale_by_size, branch_on_size),
)
