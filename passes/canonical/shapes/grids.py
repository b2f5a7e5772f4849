"""Index tensors that are built from Ranges, read as the index maps that they spell out."""

from collections.abc import Iterable, Sequence

import numpy as np

from graphopt import Array, DataType, Decline, Dim, Node, Rewriter, Value, analysis
from graphopt.toolkit import VIEWS, IndexMap, Loop, operand

_MAX_CONSTANT_SIZE = 1 << 16
_STEPS = ("Range", "Expand", "Add", "Sub", "Mul", *VIEWS)


def grid_of(rw: Rewriter, value: Value | None) -> IndexMap:
    if value is None or (grid := _derived_grid(rw, value)) is None:
        raise Decline("the indices are not a grid")
    return grid


@analysis(otherwise=None)
def _derived_grid(rw: Rewriter, value: Value, node: Node | None) -> IndexMap | None:
    if rw.dtype(value) != DataType.INT64:
        return None
    shape, contents = rw.shape(value), rw.shapes.contents(value)
    if contents and len(set(contents)) == 1:
        return _grid(shape, [0] * len(shape), contents[0])
    if (tensor := rw.tensor(value)) is not None and 0 < tensor.size <= _MAX_CONSTANT_SIZE:
        return _grid(shape, _steps(tensor.numpy()), int(tensor.numpy().flat[0]))
    if node is None or node.op_type not in _STEPS or "broadcast" in node.attributes:
        return None
    left = grid_of(rw, operand(node))
    if node.op_type == "Range":
        return _grid(shape, [grid_of(rw, node.inputs[2]).offset], left.offset)
    if node.op_type in (*VIEWS, "Expand"):
        return left.after(rw, node)
    a, b = (each.repeated(shape) for each in (left, grid_of(rw, node.inputs[1])))
    pairs = list(zip(a.strides(), b.strides(), strict=True))
    if node.op_type != "Mul":
        sign = 1 if node.op_type == "Add" else -1
        return _grid(shape, (i + sign * j for i, j in pairs), a.offset + sign * b.offset)
    if not (is_uniform(a) or is_uniform(b)):
        raise Decline("the indices are not evenly spaced")
    return _grid(shape, (i * b.offset + j * a.offset for i, j in pairs), a.offset * b.offset)


def is_uniform(grid: IndexMap) -> bool:
    return all(loop.stride == 0 for loop in grid.loops)


def _grid(shape: Sequence[Dim], strides: Iterable[Dim], offset: Dim) -> IndexMap:
    return IndexMap.joined(([Loop(*axis)] for axis in zip(shape, strides, strict=True)), offset)


def _steps(array: Array) -> list[int]:
    steps = [np.unique(np.diff(array, axis=axis)) for axis in range(array.ndim)]
    if any(len(step) > 1 for step in steps):
        raise Decline("the indices are not evenly spaced")
    return [int(step.sum()) for step in steps]
