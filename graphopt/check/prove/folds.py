"""Proving that a linear operator has taken in the constant scales and shifts around it.

k (W (s x) + b) + c = (k W s) x + (k b + c) for every x of every size. The right side is worked out
here in float64, from the old nodes alone, and the new weights have to be that, rounded. A shift
ahead of the operator is left to sampling, since the data may cancel it.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnx_ir as ir

from graphopt.base.types import Array
from graphopt.check.prove.moves import require
from graphopt.graph.axes.settings import operand
from graphopt.graph.change import Change
from graphopt.graph.dataflow import has_references
from graphopt.graph.decline import Decline
from graphopt.graph.operators import PRODUCTS, VIEWS
from graphopt.graph.reader import Reader
from graphopt.graph.rounding import feeds_a_step

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_VIEWS = (*VIEWS, "Transpose")
_TYPES = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
_ULPS = 4
# With no larger factor, and no smaller weight as a whole, neither side leaves the range of floats.
_LARGEST_FACTOR = 2.0**30
# The like for factors that move from one operand of data to the other.
_LARGEST_GAIN = 2.0**10
# How far the terms of a bias may cancel. Beyond that they may be there to round.
_CANCELLATION = 256
_MOST_WEIGHTS = 1 << 23


@dataclass(frozen=True)
class _Linear:
    """
    kind: all about the operator but its numbers.
    weight: as [group, output, input, tap].
    terms: for each output, the sum of the magnitudes that went into its `bias`.
    """

    kind: object
    x: ir.Value
    axis: int
    weight: Array
    bias: Array
    terms: Array

    def after(self, x: ir.Value, scale: Array) -> Self:
        return replace(self, x=x, weight=self.weight * scale.reshape(len(self.weight), 1, -1, 1))

    def before(self, step: "_Step") -> Self:
        return replace(
            self,
            weight=self.weight * step.scale.reshape(len(self.weight), -1, 1, 1),
            bias=self.bias * step.scale + step.shift,
            terms=self.terms * abs(step.scale) + step.terms,
        )


@dataclass(frozen=True)
class _Step:
    """`x * scale + shift`, with a number for each channel."""

    x: ir.Value
    scale: Array
    shift: Array
    terms: Array


def is_fold(change: Change, read: Reader) -> bool:
    """Raises `Decline` where the change is of another kind."""
    old, new = _sides(change, read)
    dtype, drafts, scaled = read.dtype(old), list(change.added), []
    while (view := _producer(new)).op_type in _VIEWS:
        while _producer(old).op_type not in _VIEWS:
            scaled.append(old)
            old = _operands(read, _producer(old), 1)[0]
        drafts.remove(view)
        old, new = _viewed_alike(read, _producer(old), view)
    with np.errstate(all="ignore"):
        folded = _folded(read, new, drafts, dtype)
        exact = _unfolded(read, old, folded, scaled)
        return exact.kind == folded.kind and _is_rounded(exact, folded, dtype)


def is_regrouping(change: Change, read: Reader) -> bool:
    """(s a)(t b) = (s t a) b, for single numbers s and t."""
    old, new = _sides(change, read)
    sources, gains, nodes = [], [], set()
    for product in map(_producer, (old, new)):
        require(product.op_type == "MatMul")
        nodes.add(product)
        gains.append(1.0)
        for value in filter(None, product.inputs):
            while (node := value.producer()) is not None and _is_scaling(read, node):
                nodes.add(node)
                value, factor = _operands(read, node, 1)
                gains[-1] *= factor.item() ** (1 if node.op_type == "Mul" else -1)
                require(1 / _LARGEST_GAIN <= abs(gains[-1]) <= _LARGEST_GAIN)
            sources.append(value)
    is_close = abs(gains[1] / gains[0] - 1) <= _ULPS * float(read.dtype(old).eps)
    return is_close and sources[:2] == sources[2:] and nodes.issuperset(change.added)


def _is_scaling(read: Reader, node: ir.Node) -> bool:
    with suppress(Decline):
        require(node.op_type in ("Div", "Mul") and node is _producer(node.outputs[0]))
        x, factor = _operands(read, node, 1)
        is_mild = 1 / _LARGEST_GAIN <= abs(factor.item()) <= _LARGEST_GAIN
        return is_mild and factor.ndim <= read.rank(x)
    return False


def _sides(change: Change, read: Reader) -> tuple[ir.Value, ir.Value]:
    require(len(change.replace) == 1 and not change.downstream)
    [(old, new)] = change.replace.items()
    require(read.dtype(old) in _TYPES and read.shape(old) == read.shape(new))
    require(new.producer() in change.added and not feeds_a_step(old))
    return old, new


def _viewed_alike(read: Reader, old: ir.Node, new: ir.Node) -> tuple[ir.Value, ir.Value]:
    """What two views read, if they do the same to it."""

    def settings(node: ir.Node) -> object:
        given = {name: each.value for name, each in node.attributes.items()}
        return node.op_type, given, node.inputs[1:], read.shape(operand(node))

    require(settings(old) == settings(new))
    return operand(old), operand(new)


def _folded(read: Reader, value: ir.Value, drafts: list[ir.Node], dtype: ir.DataType) -> _Linear:
    """The `drafts` are one linear operator, or a MatMul and the Add of its bias."""
    if drafts == [_producer(value)]:
        return _linear(read, drafts[0], dtype)
    require([node.op_type for node in drafts] == ["MatMul", "Add"])
    linear = _linear(read, drafts[0], dtype)
    step = _step(read, value, linear.axis, len(linear.bias))
    require(value is drafts[1].outputs[0] and step.x is drafts[0].outputs[0])
    return linear.before(step)


def _unfolded(read: Reader, value: ir.Value, like: _Linear, later: list[ir.Value]) -> _Linear:
    """`value`, and the `later` steps by single numbers, as a linear operator on the same input."""
    groups, outputs, inputs, _ = like.weight.shape
    steps = [_step(read, each, like.axis, groups * outputs) for each in later]
    dtype = read.dtype(value)
    while _producer(value).op_type not in PRODUCTS:
        steps.append(_step(read, value, like.axis, groups * outputs))
        value = steps[-1].x
    linear = _linear(read, _producer(value), dtype)
    require(linear.weight.shape == like.weight.shape and linear.axis == like.axis)
    scales = [step.scale for step in steps]
    for step in reversed(steps):
        linear = linear.before(step)
    while linear.x is not like.x:
        step = _step(read, linear.x, like.axis, groups * inputs)
        require(not step.terms.any())
        linear = linear.after(step.x, step.scale)
        scales.append(step.scale)
    require(np.prod([max(abs(each).max(), 1) for each in scales]) <= _LARGEST_FACTOR)
    return linear


def _is_rounded(exact: _Linear, folded: _Linear, dtype: ir.DataType) -> bool:
    error, sizes = _ULPS * float(dtype.eps), abs(exact.weight)
    response = np.sqrt(np.square(sizes).sum((2, 3))).ravel()
    allowed = 2 * abs(exact.bias) + _CANCELLATION * np.minimum(response + abs(exact.bias), 1)
    return bool(
        1 / _LARGEST_FACTOR <= sizes.max() <= _LARGEST_FACTOR
        and (abs(folded.weight - exact.weight) <= error * sizes + float(dtype.tiny)).all()
        and (abs(folded.bias - exact.bias) <= error * abs(exact.bias) + 1e-15 * exact.terms).all()
        and (exact.terms <= np.minimum(allowed, _LARGEST_FACTOR)).all()
    )


def _producer(value: ir.Value) -> ir.Node:
    node = value.producer()
    require(node is not None and not node.domain and not has_references(node))
    assert node is not None
    return node


def _numbers(read: Reader, value: ir.Value | None, dtype: ir.DataType) -> Array:
    tensor = read.tensor(value)
    require(tensor is not None and tensor.dtype == dtype and 0 < tensor.size <= _MOST_WEIGHTS)
    assert tensor is not None
    return tensor.numpy().astype(np.float64)


def _linear(read: Reader, node: ir.Node, dtype: ir.DataType) -> _Linear:
    require(_producer(node.outputs[0]).op_type in PRODUCTS)
    x, stored, added = [*node.inputs, None][:3]
    assert x is not None
    weight, gain = _numbers(read, stored, dtype), 1.0
    if node.op_type in _CONVOLUTIONS:
        settings = {name: each.value for name, each in node.attributes.items()}
        kind: object = node.op_type, settings, weight.shape
        axis, groups = 1 - weight.ndim, read.attribute(node, "group")
        weight = weight.reshape(groups, -1, weight.shape[1], weight[0, 0].size)
        weight = weight.swapaxes(1, 2) if node.op_type == "ConvTranspose" else weight
    else:
        require(weight.ndim == 2)
        kind, axis, weight = "product", -1, weight.T
        if node.op_type == "Gemm":
            require(read.rank(x) == 2 and not read.attribute(node, "transA"))
            weight = weight.T if read.attribute(node, "transB") else weight
            weight, gain = weight * read.attribute(node, "alpha"), read.attribute(node, "beta")
        weight = weight[None, :, :, None]
    count = weight.shape[0] * weight.shape[1]
    bias = np.zeros(count) if added is None else gain * _numbers(read, added, dtype)
    require(bias.shape == (count,) and len(node.inputs) <= 3 - (node.op_type == "MatMul"))
    return _Linear(kind, x, axis, weight, bias, abs(bias))


def _step(read: Reader, value: ir.Value, axis: int, channels: int) -> _Step:
    node, dtype = _producer(value), read.dtype(value)
    if node.op_type == "BatchNormalization":
        require(len(node.outputs) == 1 and not node.attributes.get_int("training_mode"))
        x, (gain, bias, mean, variance) = (
            node.inputs[0],
            (_numbers(read, each, dtype) for each in node.inputs[1:]),
        )
        require(axis == 1 - read.rank(value) and gain.shape == mean.shape == (channels,))
        require(bias.shape == variance.shape == (channels,))
        scale = gain / np.sqrt(variance + read.attribute(node, "epsilon"))
        shift, terms = bias - scale * mean, abs(bias) + abs(scale * mean)
    else:
        x, constant = _operands(read, node)
        k, zeros = _by_channel(constant, axis, channels), np.zeros(channels)
        sign = 1 if x is node.inputs[0] else -1
        scale, shift = {
            "Add": (zeros + 1, k),
            "Sub": (zeros + sign, -sign * k),
            "Mul": (k, zeros),
            "Div": (1 / k, zeros),
        }[node.op_type]
        terms = abs(shift)
    assert x is not None
    require(read.shape(x) == read.shape(value))
    return _Step(x, scale, shift, terms)


def _operands(read: Reader, node: ir.Node, size: int | None = None) -> tuple[ir.Value, Array]:
    """The data and the constant of a step, which is to have `size` numbers."""
    require(node.op_type in ("Add", "Div", "Mul", "Sub") and not node.attributes)
    is_first = read.tensor(node.inputs[1]) is not None
    require(is_first or node.op_type != "Div")
    x, constant = operand(node, 1 - is_first), operand(node, is_first)
    numbers = _numbers(read, constant, read.dtype(x))
    require(size in (None, numbers.size))
    return x, numbers


def _by_channel(constant: Array, axis: int, channels: int) -> Array:
    length = constant.shape[axis] if constant.ndim >= -axis else 1
    require(constant.size == length and length in (1, channels))
    return np.broadcast_to(constant.ravel(), channels)
