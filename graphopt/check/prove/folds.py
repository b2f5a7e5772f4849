"""Proving that a linear operator has taken in the constant scales and shifts around it.

k (W (s x) + b) + c = (k W s) x + (k b + c) for every x of every size. The right side is worked out
here in float64, from the old nodes alone, and the new weights have to be that, rounded. A shift
ahead of the operator is left to sampling, since the data may cancel it.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnx_ir as ir

from graphopt.base.types import Array
from graphopt.check.prove.moves import require
from graphopt.graph.change import Change
from graphopt.graph.dataflow import has_references
from graphopt.graph.reader import Reader
from graphopt.graph.rounding import feeds_a_step

_CONVOLUTIONS, _PRODUCTS = ("Conv", "ConvTranspose"), ("Gemm", "MatMul")
_TYPES = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
_ULPS = 4
# With no larger factor, and no smaller weight as a whole, neither side leaves the range of floats.
_LARGEST_FACTOR = 2.0**30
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
    require(len(change.replace) == len(change.added) == 1 and not change.downstream)
    [(old, new)] = change.replace.items()
    require(new is change.added[0].outputs[0] and read.dtype(old) in _TYPES)
    require(read.shape(old) == read.shape(new) and not feeds_a_step(old))
    with np.errstate(all="ignore"):
        folded = _linear(read, change.added[0], read.dtype(old))
        exact = _unfolded(read, old, folded)
        return exact.kind == folded.kind and _is_rounded(exact, folded, read.dtype(old))


def _unfolded(read: Reader, value: ir.Value, like: _Linear) -> _Linear:
    """`value` as a linear operator on the input of `like`."""
    groups, outputs, inputs, _ = like.weight.shape
    steps, dtype = [], read.dtype(value)
    while _producer(value).op_type not in (*_CONVOLUTIONS, *_PRODUCTS):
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
    require(_producer(node.outputs[0]).op_type in (*_CONVOLUTIONS, *_PRODUCTS))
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
        require(node.op_type in ("Add", "Div", "Mul", "Sub") and not node.attributes)
        is_first = read.tensor(node.inputs[1]) is not None
        require(is_first or node.op_type != "Div")
        x, constant = node.inputs if is_first else node.inputs[::-1]
        k, zeros = _by_channel(_numbers(read, constant, dtype), axis, channels), np.zeros(channels)
        sign = 1 if is_first else -1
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


def _by_channel(constant: Array, axis: int, channels: int) -> Array:
    length = constant.shape[axis] if constant.ndim >= -axis else 1
    require(constant.size == length and length in (1, channels))
    return np.broadcast_to(constant.ravel(), channels)
