"""Chains of Slice, Gather, Split and Concat."""

import math
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from graphopt import (
    Array,
    Decline,
    Node,
    Replacement,
    Rewriter,
    Value,
    attr,
    const,
    exclusive,
    op,
    rule,
    value,
)
from graphopt.toolkit import VIEWS, operand, sliced_axes, static

from ...common.uses import data, own

_END = 2**63 - 1
# Exporters write the largest int32 for "to the end", and ONNX Runtime reads it so.
_OPEN_ENDS = (2**31 - 1, _END)
_WHOLE = range(_END)

Windows: TypeAlias = Mapping[int, range]


def windows(rw: Rewriter, node: Node) -> Windows:
    """The start, end and step of a Slice on each axis that it does not keep whole.

    On an axis of known size, a forward window is exactly the indices taken.
    """
    starts, ends = rw.attribute(node, "starts"), rw.attribute(node, "ends")
    steps = rw.attribute(node, "steps") or [1] * len(starts)
    shape = rw.shapes.shape(operand(node))
    found = {}
    for axis, start, end, step in zip(sliced_axes(rw, node), starts, ends, steps, strict=True):
        size = None if shape is None else shape[axis]
        if step > 0 and isinstance(size, int):
            window, whole = range(size)[start:end:step], range(size)
        else:
            window, whole = range(start, _END if end in _OPEN_ENDS else end, step), _WHOLE
        if (window.start, window.stop, window.step) != (0, whole.stop, 1):
            found[axis] = window
    return found


def sliced(rw: Rewriter, x: Value, taken: Windows) -> Value:
    if not taken:
        return x
    axes = sorted(taken)
    starts, ends = [taken[axis].start for axis in axes], [taken[axis].stop for axis in axes]
    steps = [taken[axis].step for axis in axes]
    strides = steps if set(steps) != {1} else None
    return rw.op.Slice(x, starts=starts, ends=ends, axes=axes, steps=strides)


def single_window(rw: Rewriter, node: Node) -> tuple[int, range]:
    """The axis and the indices of a Slice that takes one run from an axis of known size."""
    taken = windows(rw, node)
    if len(taken) == 1:
        ((axis, window),) = taken.items()
        if window.step == 1 and window and isinstance(rw.shape(operand(node))[axis], int):
            return axis, window
    raise Decline("it does not take one known run of one axis")


@rule(data(op.Slice(op.Slice("x", ..., name="inner"), ..., name="outer")))
def merge_slices(rw: Rewriter, x: Value, inner: Node, outer: Node) -> Replacement:
    taken = dict(windows(rw, inner))
    for axis, window in windows(rw, outer).items():
        taken[axis] = _within(taken[axis], window) if axis in taken else window
    return sliced(rw, x, taken)


def _within(first: range, second: range) -> range:
    """The one window that takes `second` of what `first` takes, at every size."""
    if min(first.step, second.step) < 0 or min(first.start, second.start) < 0:
        raise Decline("a window is counted from an unknown end")
    start, step = first.start + second.start * first.step, first.step * second.step
    if second.stop == _END:
        stop = first.stop
    elif min(first.stop, second.stop) >= 0:
        stop = min(first.stop, first.start + second.stop * first.step)
    elif second.stop < 0 and first.step == 1 and (first.stop < 0 or first.stop == _END):
        stop = min(first.stop, 0) + second.stop
    else:
        raise Decline("the nearer end depends on the size")
    if max(start, step, -stop) > _END:
        raise Decline("a bound overflows")
    return range(start, stop, step)


@rule(data(op(*VIEWS)(exclusive(op.Slice("x", ..., name="piece")), ..., name="view")))
def squeezed_slice_to_gather(rw: Rewriter, x: Value, piece: Node, view: Node) -> Replacement:
    taken, shape = windows(rw, piece), rw.shape(piece.outputs[0])
    for axis, window in taken.items():
        takes_one = window.stop == (_END if window.start == -1 else window.start + 1)
        is_there = shape[axis] == 1 or view.op_type == "Squeeze"
        drops_it = rw.shape(view.outputs[0]) == (*shape[:axis], *shape[axis + 1 :])
        if len(taken) == 1 and window.step == 1 and takes_one and is_there and drops_it:
            return rw.op.Gather(x, np.int64(window.start), axis=axis)
    return Decline("it does not pick one index and drop its axis")


_GATHERED = exclusive(op.Gather("x", own(const("index")), name="gather", axis=attr("axis")))


@rule(data(value("y", op(*VIEWS)(_GATHERED, ...))))
def view_into_gather(
    rw: Rewriter, x: Value, index: Array, axis: int, gather: Node, y: Value
) -> Replacement:
    """The indices of a Gather can have any shape, and give it to the result."""
    source, shape = rw.shape(x), rw.shape(y)
    end = len(shape) - len(source[axis + 1 :])
    if end < axis or (shape[:axis], shape[end:]) != (source[:axis], source[axis + 1 :]):
        return Decline("the view changes other axes")
    if (sizes := static(shape[axis:end])) is None or math.prod(sizes) != index.size:
        return Decline("the indices cannot take that shape")
    return rw.copy(gather, x, index.reshape(sizes)).outputs


@rule(data(op.Slice(op.Concat(name="concat", axis=attr("axis")), ..., name="piece")))
def slice_of_concat(rw: Rewriter, concat: Node, axis: int, piece: Node) -> Replacement:
    """A window that lies inside one part of a Concat reads that part."""
    taken = dict(windows(rw, piece))
    window = taken.pop(axis, _WHOLE)
    offset = 0
    for part in filter(None, concat.inputs):
        size = rw.shape(part)[axis]
        if not isinstance(size, int) or window.step != 1 or window.start < offset:
            break
        if window.start < window.stop <= offset + size:
            if len(window) < size:
                taken[axis] = range(window.start - offset, window.stop - offset)
            return sliced(rw, part, taken)
        offset += size
    return Decline("the window spans several parts")
