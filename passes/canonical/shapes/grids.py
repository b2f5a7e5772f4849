"""Index tensors that are built from Ranges, as linear functions of their own coordinates."""

from typing import NamedTuple

import numpy as np

from graphopt import DataType, Decline, Dim, Node, Rewriter, Value

from ...common.operators import VIEWS

_MAX_DEPTH = 10
_MAX_CONSTANT_SIZE = 1 << 16


class Grid(NamedTuple):
    """The element at (i, j, ...) is `offset + strides[0] * i + strides[1] * j + ...`."""

    offset: Dim
    strides: tuple[Dim, ...]

    @property
    def is_uniform(self) -> bool:
        return all(stride == 0 for stride in self.strides)

    def plus(self, other: "Grid") -> "Grid":
        pairs = zip(self.strides, other.strides, strict=True)
        return Grid(self.offset + other.offset, tuple(a + b for a, b in pairs))

    def times(self, factor: Dim) -> "Grid":
        return Grid(self.offset * factor, tuple(stride * factor for stride in self.strides))


def counting(shape: tuple[Dim, ...]) -> Grid:
    """The grid that numbers the elements of `shape` in order."""
    strides: list[Dim] = []
    step: Dim = 1
    for dim in reversed(shape):
        strides.insert(0, 0 if dim == 1 else step)
        step *= dim
    return Grid(0, tuple(strides))


def grid_of(rw: Rewriter, value: Value | None, depth: int = 0) -> Grid:
    """The grid that `value` holds, with stride 0 on axes of length 1; or decline."""
    if value is None or depth > _MAX_DEPTH or rw.dtype(value) != DataType.INT64:
        raise Decline("the indices are not a grid")
    shape, contents = rw.shape(value), rw.shapes.contents(value)
    if contents and len(set(contents)) == 1:
        return Grid(contents[0], (0,) * len(shape))
    if rw.tensor(value) is not None:
        return _constant_grid(rw, value)
    node = rw.producer(value, "Range", "Expand", "Add", "Sub", "Mul", *VIEWS)
    if node is None:
        raise Decline("the indices are not a grid")
    if node.op_type == "Range":
        start, step = (grid_of(rw, node.inputs[at], depth + 1).offset for at in (0, 2))
        return Grid(start, (step,))
    if node.op_type in VIEWS:
        return _viewed(rw, node, depth)
    left = _broadcast(rw, node, 0, depth)
    if node.op_type == "Expand":
        return left
    return _combined(node.op_type, left, _broadcast(rw, node, 1, depth))


def _constant_grid(rw: Rewriter, value: Value) -> Grid:
    tensor = rw.tensor(value)
    if tensor is None or not 0 < tensor.size <= _MAX_CONSTANT_SIZE:
        raise Decline("the indices are too many to examine")
    array = tensor.numpy()
    steps = [np.unique(np.diff(array, axis=axis)) for axis in range(array.ndim)]
    if any(len(step) > 1 for step in steps):
        raise Decline("the indices are not evenly spaced")
    return Grid(int(array.flat[0]), tuple(int(step.sum()) for step in steps))


def _viewed(rw: Rewriter, node: Node, depth: int) -> Grid:
    source = node.inputs[0]
    assert source is not None
    before, after = rw.shape(source), rw.shape(node.outputs[0])
    if [dim for dim in before if dim != 1] != [dim for dim in after if dim != 1]:
        raise Decline("a view of the indices merges or splits axes")
    offset, strides = grid_of(rw, source, depth + 1)
    kept = (stride for stride, dim in zip(strides, before, strict=True) if dim != 1)
    return Grid(offset, tuple(0 if dim == 1 else next(kept) for dim in after))


def _broadcast(rw: Rewriter, node: Node, position: int, depth: int) -> Grid:
    """The grid of an operand of `node`, over the shape of the result."""
    operand = node.inputs[position]
    assert operand is not None
    offset, strides = grid_of(rw, operand, depth + 1)
    shape = rw.shape(node.outputs[0])
    added = len(shape) - len(strides)
    axes = zip(strides, rw.shape(operand), shape[added:], strict=True)
    if "broadcast" in node.attributes or any(step != 0 and a != b for step, a, b in axes):
        raise Decline("an axis of the indices may or may not be broadcast")
    return Grid(offset, (0,) * added + strides)


def _combined(op_type: str, left: Grid, right: Grid) -> Grid:
    if op_type != "Mul":
        return left.plus(right if op_type == "Add" else right.times(-1))
    if not left.is_uniform and not right.is_uniform:
        raise Decline("the indices are not evenly spaced")
    return left.times(right.offset) if right.is_uniform else right.times(left.offset)
