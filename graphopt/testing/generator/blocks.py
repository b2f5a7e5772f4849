"""Steps that decompose what could be one operator, at times with a flaw that forbids that."""

import math

from graphopt.testing.generator.layers import channels_of
from graphopt.testing.generator.movement import reshaped, transposed
from graphopt.testing.generator.sketch import ONE, Sketch, Tensor, each, fixed, is_fixed, product


def _nearly(s: Sketch, number: float) -> float:
    return number * 1.25 if s.rarely(8) else number


def hard_swish(s: Sketch, x: Tensor) -> Tensor:
    gate = s.node("Clip", s.node("Add", x, _nearly(s, 3.0)), min=0.0, max=_nearly(s, 6.0))
    op_type, factor = s.pick([("Div", 6.0), ("Mul", 1 / 6)])
    match s.between(0, 2):
        case 0:
            return s.node(op_type, s.node("Mul", x, gate), factor)
        case 1:
            return s.node("Mul", s.node(op_type, gate, factor), x)
    return s.node("Mul", s.node(op_type, x, factor), gate)


def gelu(s: Sketch, x: Tensor) -> Tensor:
    if s.opset >= 9 and s.either():
        gate = s.node("Erf", s.node("Div", x, _nearly(s, math.sqrt(2))))
    else:
        cubic = s.node("Add", x, s.node("Mul", s.node("Pow", x, 3.0), 0.044715))
        gate = s.node("Tanh", s.node("Mul", cubic, _nearly(s, math.sqrt(2 / math.pi))))
    gate = s.node("Add", gate, 1.0)
    if s.either():
        return s.node("Mul", s.node("Mul", x, gate), 0.5)
    return s.node("Mul", s.node("Mul", x, 0.5), gate)


def gated(s: Sketch, x: Tensor) -> Tensor:
    source = x
    if channels_of(x) and s.either():
        source = s.node("GlobalAveragePool", x, to_shape=(*x.shape[:2], *[ONE] * (x.rank - 2)))
    result = s.node("Mul", x, s.node("Sigmoid", source))
    return s.node("Add", x, result) if s.either() else result


def layer_norm(s: Sketch, x: Tensor) -> Tensor | None:
    axis = s.axis(x) if s.rarely() else x.rank - 1
    if not is_fixed(x.shape[-1]):
        return None
    if s.either():
        x = s.node("Sub", x, s.raw("ReduceMean", x, axes=[axis]))
    square = s.node("Pow", x, 2.0) if s.either() else s.node("Mul", x, x)
    deviation = s.raw("Sqrt", s.raw("Add", s.raw("ReduceMean", square, axes=[axis]), 0.01))
    if s.either():
        result = s.node("Div", x, deviation)
    else:
        result = s.node("Mul", x, s.raw("Reciprocal", deviation))
    for op_type in ("Mul", "Add")[: s.pick([2, 1, 0])]:
        result = s.node(op_type, result, s.weight(x.shape[-1][0]))
    return result


def group_norm(s: Sketch, x: Tensor) -> Tensor | None:
    if not (channels := channels_of(x)):
        return None
    groups = s.pick([g for g in (2, 1, channels) if channels % g == 0])
    shape = (x.shape[0], fixed(groups), each(lambda n: n // groups, product(x.shape[1:])))
    grouped = s.node("Reshape", x, [0, groups, -1], to_shape=shape)
    scale, shift = [_nearly(s, 1.0)] * groups, [0.0] * groups
    normed = s.node("InstanceNormalization", grouped, scale, shift, epsilon=0.01)
    result = s.node("Reshape", normed, s.raw("Shape", x), to_shape=x.shape)
    for op_type in ("Mul", "Add")[: s.pick([2, 1, 0])]:
        result = s.node(op_type, result, s.weight(channels, *[1] * (x.rank - 2)))
    return result


def attention(s: Sketch, x: Tensor) -> Tensor | None:
    if x.rank != 3 or not is_fixed(x.shape[2]):
        return None
    (batch, length, _), width = x.shape, x.shape[2][0]
    heads, depth = s.between(1, 2), s.pick([2, 4])
    merged = (batch, length, fixed(heads * depth))

    def project(perm: list[int]) -> Tensor:
        weight = s.weight(width, heads * depth, scale=width**-0.5 / 2)
        projected = s.node("MatMul", x, weight, to_shape=merged)
        if s.either():
            projected = s.node("Add", projected, s.weight(heads * depth))
        split = reshaped(s, projected, (batch, length, fixed(heads), fixed(depth)), like=x)
        return transposed(s, split, perm)

    q, k, v = project([0, 2, 1, 3]), project([0, 2, 3, 1]), project([0, 2, 1, 3])
    scales_operands = s.either()
    if scales_operands:
        q, k = s.node("Mul", q, depth**-0.25), s.node("Mul", k, depth**-0.25)
    scores = s.node("MatMul", q, k, to_shape=(batch, fixed(heads), length, length))
    if not scales_operands:
        scores = s.node("Div", scores, math.sqrt(depth))
    weights = s.node("Softmax", scores, axis=2 if s.rarely(8) else 3)
    mixed = s.node("MatMul", weights, v, to_shape=v.shape)
    return reshaped(s, transposed(s, mixed, [0, 2, 1, 3]), merged, like=x)


STEPS = (hard_swish, gelu, gated, layer_norm, group_norm, attention)
