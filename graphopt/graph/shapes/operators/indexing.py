"""Operators that select parts of a tensor."""

import numpy as np
import onnx_ir as ir

from graphopt.graph.shapes.arithmetic import at_least, is_less, maximum, minimum
from graphopt.graph.shapes.facts import Facts, static
from graphopt.graph.shapes.operators.call import Call, Underivable, known, normalize_axis, rule
from graphopt.graph.shapes.size import Dim

# Exporters write "to the end" as the largest int32 or int64, or as a billion.
_ENDLESS = 10**9


@rule("Gather")
def gather(call: Call) -> Facts:
    source, elements = call.shape(0), call.input(0).elements
    axis = call.axis(len(source))
    dims = source[:axis] + call.shape(1) + source[axis + 1 :]
    indices = call.input(1).elements
    items = [] if indices is None else list(indices.flat)
    for index in dict.fromkeys(item for item in items if item is not None):
        call.require(source[axis], 1)
        call.require(source[axis] - index, 1)
        call.require(source[axis] + index, 0)
    if elements is None or indices is None or static(items) is None:
        return call.result(dims)
    taken = elements.take(indices.astype(np.int64), axis)
    return call.result(dims, np.asarray(taken, dtype=object))


@rule("GatherElements")
def gather_elements(call: Call) -> Facts:
    return call.result(call.input(1).shape)


@rule("GatherND")
def gather_nd(call: Call) -> Facts:
    *leading, depth = call.shape(1)
    if not isinstance(depth, int):
        raise Underivable
    return call.result([*leading, *call.shape(0)[call.attribute("batch_dims", 0) + depth :]])


@rule("Slice")
def slice_(call: Call) -> Facts:
    dims: list[Dim | None] = list(call.shape(0))
    elements = call.input(0).elements
    starts, ends = call.entries(1, "starts"), call.entries(2, "ends")
    axes = call.ints(3, "axes") or range(len(starts))
    steps = call.entries(4) if call.has(4) else [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = normalize_axis(axis, len(dims))
        span = _slice_span(call.shape(0)[axis], start, end, step)
        dims[axis] = None if span is None else span[1]
        constants = None if span is None else static([*span, step])
        if elements is not None and constants is not None:
            first, count, stride = constants
            elements = elements.take([first + index * stride for index in range(count)], axis)
        else:
            elements = None
    return call.result(dims, elements)


def _slice_span(
    length: Dim, start: Dim | None, end: Dim | None, step: Dim | None
) -> tuple[Dim, Dim] | None:
    """The first index and the number of indices that a Slice takes from one axis."""
    if start is None or end is None or not isinstance(step, int) or step == 0:
        return None
    if step > 0:
        first, stop = _clamp(start, length, 0, length), _clamp(end, length, 0, length)
    elif isinstance(end, int) and end >= _ENDLESS:
        return None  # ONNX Runtime runs to the front here, and the standard takes nothing.
    else:
        first, stop = _clamp(start, length, 0, length - 1), _clamp(end, length, -1, length - 1)
    if first is None or stop is None:
        return None
    distance = stop - first if step > 0 else first - stop
    if distance != length:
        distance = maximum(distance, 0)
    return first, (distance + abs(step) - 1) // abs(step)


def _clamp(index: Dim, length: Dim, low: int, high: Dim) -> Dim | None:
    if index == length or (index == 0 and high == length):
        return high if index == length else 0
    if isinstance(index, int) and abs(index) >= _ENDLESS and not isinstance(length, int):
        return high if index > 0 else minimum(low, high)
    if at_least(index, 0):
        return minimum(index, high)
    if at_least(0, index):  # In x[-n:], an n of 0 counts from the front.
        front, back = minimum(0, high), minimum(maximum(index + length, low), high)
        return front + is_less(index, 0) * (back - front)
    return None


@rule("Split")
def split(call: Call) -> list[Facts]:
    source, elements = call.shape(0), call.input(0).elements
    axis = call.axis(len(source))
    count = len(call.node.outputs)
    if call.has(1) or "split" in call.attributes:
        lengths = call.entries(1, "split")
    elif "num_outputs" in call.attributes:
        chunk = (source[axis] + count - 1) // count
        lengths = [*[chunk] * (count - 1), source[axis] - chunk * (count - 1)]
    else:
        lengths = [source[axis] // count] * count
    shapes = [[*source[:axis], length, *source[axis + 1 :]] for length in lengths]
    constants = static(lengths)
    if elements is None or constants is None:
        return [call.result(shape) for shape in shapes]
    parts = np.split(elements, np.cumsum(constants)[:-1], axis)
    return [call.result(shape, part) for shape, part in zip(shapes, parts, strict=True)]


@rule("TopK")
def top_k(call: Call) -> list[Facts]:
    dims: list[Dim | None] = list(call.shape(0))
    dims[call.axis(len(dims), -1)] = call.entries(1)[0] if call.has(1) else call.attribute("k")
    values = call.result(dims)
    return [values, Facts(ir.DataType.INT64, values.shape)]


@rule("OneHot")
def one_hot(call: Call) -> Facts:
    dims: list[Dim | None] = list(call.shape(0))
    dims.insert(call.axis(len(dims) + 1, -1), call.entries(1)[0])
    return call.result(dims, dtype=known(call.input(2).dtype))
