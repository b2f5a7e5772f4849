"""A Gather whose indices count through the whole of its axis, which is only a view.

Exporters write `as_strided` and batched indexing as a Gather from flattened data, at indices that
are sums of Ranges.
"""

import math

import numpy as np

from graphopt import Array, Decline, Dim, Node, Replacement, Rewriter, Value, op, rule

from .axes import axis_of, operand
from .operators import VIEWS
from .views import viewed_as, without_units

_DEEPEST = 8
_MAX_CONSTANT_SIZE = 1 << 16


@rule(op.Gather("x", op.Add(name="total"), name="gather", axis=0))
def counting_gather_to_view(rw: Rewriter, x: Value, total: Node, gather: Node) -> Replacement:
    index = total.outputs[0]
    shape = rw.shape(index)
    in_order = [0 if size == 1 else math.prod(shape[at + 1 :]) for at, size in enumerate(shape)]
    if math.prod(shape) != rw.shape(x)[0] or _strides(rw, index, _DEEPEST) != in_order:
        return Decline("the indices do not count through the axis")
    flattening = rw.producer(x, *VIEWS)
    source = x if flattening is None else operand(flattening)
    return viewed_as(rw, source, rw.shape(gather.outputs[0]))


@rule(op.GatherND("x", op.Concat(name="concat"), name="gather"))
def counting_gather_nd_to_view(rw: Rewriter, x: Value, concat: Node, gather: Node) -> Replacement:
    """Each coordinate counts along one axis of the indices, in the order of the axes of `x`."""
    *shape, count = rw.shape(concat.outputs[0])
    long_axes = [axis for axis, size in enumerate(shape) if size != 1]
    if rw.attribute(gather, "batch_dims") or axis_of(rw, concat) != len(shape):
        return None
    if (
        count != len(concat.inputs)
        or tuple(without_units(shape)) != rw.shape(x)[: len(concat.inputs)]
    ):
        return Decline("the indices do not have the sizes of the data")
    for position, counted in enumerate(long_axes):
        along = [int(axis == counted) for axis in range(len(shape) + 1)]
        if _strides(rw, operand(concat, position), _DEEPEST) != along:
            return Decline("a coordinate does not count along its axis")
    return viewed_as(rw, x, rw.shape(gather.outputs[0]))


def _strides(rw: Rewriter, value: Value, depth: int) -> list[Dim]:
    """How much `value` grows along each axis from a first element of 0; 0 along unit axes."""
    shape = rw.shape(value)
    if (tensor := rw.tensor(value)) is not None and 0 < tensor.size <= _MAX_CONSTANT_SIZE:
        return _constant_strides(tensor.numpy())
    if depth == 0 or (node := rw.producer(value, "Range", "Add", "Mul", "Expand", *VIEWS)) is None:
        raise Decline("the indices are not a sum of Ranges")
    if node.op_type == "Range":
        if _number(rw, operand(node)) != 0 or (step := _number(rw, operand(node, 2))) is None:
            raise Decline("a Range does not start at 0")
        return [0 if shape == (1,) else step]
    if node.op_type == "Expand":
        return _aligned(rw, operand(node), shape, depth)
    if node.op_type == "Add":
        terms = (_aligned(rw, operand(node, at), shape, depth) for at in (0, 1))
        return [a + b for a, b in zip(*terms, strict=True)]
    if node.op_type == "Mul":
        for at in (0, 1):
            if (factor := _number(rw, operand(node, at))) is not None:
                return [factor * step for step in _aligned(rw, operand(node, 1 - at), shape, depth)]
        raise Decline("it multiplies two tensors")
    source = rw.shape(operand(node))
    if without_units(source) != without_units(shape):
        raise Decline("a view regroups the indices")
    steps = zip(_strides(rw, operand(node), depth - 1), source, strict=True)
    long_steps = (step for step, size in steps if size != 1)
    return [0 if size == 1 else next(long_steps) for size in shape]


def _aligned(rw: Rewriter, value: Value, shape: tuple[Dim, ...], depth: int) -> list[Dim]:
    """The strides of an operand that is broadcast to `shape`."""
    missing = len(shape) - rw.rank(value)
    if any(
        size not in (1, full) for size, full in zip(rw.shape(value), shape[missing:], strict=True)
    ):
        raise Decline("an axis may or may not be broadcast")
    return [*[0] * missing, *_strides(rw, value, depth - 1)]


def _number(rw: Rewriter, value: Value) -> Dim | None:
    contents = rw.shapes.contents(value)
    return contents[0] if contents is not None and len(contents) == 1 else None


def _constant_strides(array: Array) -> list[Dim]:
    steps = [int(array.take([1], at).flat[0]) if n > 1 else 0 for at, n in enumerate(array.shape)]
    if not np.array_equal(array, np.tensordot(steps, np.indices(array.shape), 1)):
        raise Decline("the constant indices are not evenly spaced")
    return [*steps]
