"""Gathers and scatters whose computed indices only walk through the tensor in order.

Exporters write `mask[arange(b), arange(s)]`, `as_strided` and `x[..., 0] = v` this way.
"""

import math

import numpy as np

from graphopt import Decline, Dim, Node, Replacement, Rewriter, Value, op, rule
from graphopt.toolkit import VIEWS

from ...common.reshaping import viewed_as
from .grids import grid_of, is_uniform

# The first index and the number of indices along one axis.
Span = tuple[Dim, Dim]


@rule(op.Gather("x", "indices", name="node"))
def gather_of_everything(rw: Rewriter, node: Node, x: Value, indices: Value) -> Replacement:
    shape = rw.shape(indices)
    is_whole = math.prod(shape) == rw.shape(x)[rw.attribute(node, "axis")]
    if not is_whole or rw.shapes.contents(x) is not None or not grid_of(rw, indices).is_in_order:
        return None
    return _viewed(rw, x, rw.shape(node.outputs[0]))


@rule(op.GatherND("x", op.Concat(name="coordinates"), name="node"))
def gather_nd_of_everything(rw: Rewriter, node: Node, x: Value, coordinates: Node) -> Replacement:
    if rw.attribute(node, "batch_dims") or _partial_axes(rw, x, _spans(rw, coordinates)):
        return None
    return _viewed(rw, x, rw.shape(node.outputs[0]))


@rule(op.ScatterND("x", op.Concat(name="coordinates"), "updates", name="node"))
def scatter_into_a_slab(
    rw: Rewriter, node: Node, x: Value, coordinates: Node, updates: Value
) -> Replacement:
    """Overwriting a run of positions along one axis is a Concat with what lies around it."""
    if rw.attribute(node, "reduction", "none") != "none":
        return None
    shape, spans = rw.shape(x), _spans(rw, coordinates)
    slab = _viewed(rw, updates, (*(count for _, count in spans), *shape[len(spans) :]))
    axes = _partial_axes(rw, x, spans)
    if not axes:
        return slab
    axis, (start, count) = axes[0], spans[axes[0]]
    if len(axes) > 1 or not isinstance(start, int) or not isinstance(count, int) or start < 0:
        return Decline("the positions are not one fixed run along one axis")
    parts = [_sliced(rw, x, axis, 0, start)] if start else []
    parts.append(slab)
    if start + count != shape[axis]:
        parts.append(_sliced(rw, x, axis, start + count, np.iinfo(np.int64).max))
    return rw.op.Concat(*parts, axis=axis)


def _spans(rw: Rewriter, coordinates: Node) -> list[Span]:
    """The block that a list of coordinates walks through, once and in order; or decline."""
    shape = rw.shape(coordinates.outputs[0])[:-1]
    is_stacked = rw.attribute(coordinates, "axis") in (-1, len(shape))
    if not is_stacked or any(v is None or rw.shape(v)[-1] != 1 for v in coordinates.inputs):
        raise Decline("the coordinates are not stacked one by one")
    long_axes = [axis for axis, dim in enumerate(shape) if dim != 1]
    spans: list[Span] = []
    for coordinate in coordinates.inputs:
        grid = grid_of(rw, coordinate)
        count: Dim = 1
        if not is_uniform(grid):
            axis = long_axes.pop(0) if long_axes else None
            if axis is None or grid.strides() != [int(at == axis) for at in range(len(shape) + 1)]:
                raise Decline("the coordinates do not walk through a block in order")
            count = shape[axis]
        spans.append((grid.offset, count))
    if long_axes:
        raise Decline("the coordinates repeat")
    return spans


def _partial_axes(rw: Rewriter, x: Value, spans: list[Span]) -> list[int]:
    pairs = zip(spans, rw.shape(x), strict=False)
    return [axis for axis, (span, length) in enumerate(pairs) if span != (0, length)]


def _sliced(rw: Rewriter, x: Value, axis: int, start: int, end: int) -> Value:
    return rw.op.Slice(x, starts=[start], ends=[end], axes=[axis])


def _viewed(rw: Rewriter, x: Value, shape: tuple[Dim, ...]) -> Value:
    """`x` under `shape`, taken from before the view that flattened it for indexing."""
    if rw.shape(x) == shape:
        return x
    if (view := rw.producer(x, *VIEWS)) and view.inputs[0] is not None:
        return _viewed(rw, view.inputs[0], shape)
    return viewed_as(rw, x, shape)


RULES = [gather_of_everything, gather_nd_of_everything, scatter_into_a_slab]
