"""Drafting Reshape and Expand to shapes whose sizes may be known only at run time."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from graphopt import Decline, Dim, Rewriter, Size, Value, at_least
from graphopt.toolkit import static

Shape = tuple[Dim, ...]


def without_ones(shape: Sequence[Dim]) -> tuple[Dim, ...]:
    return tuple(size for size in shape if size != 1)


def padded(shape: Shape, rank: int) -> Shape:
    """`shape` as broadcasting sees it at `rank`."""
    return (1,) * (rank - len(shape)) + shape


def broadcasts_to(shape: Sequence[Dim], full: Sequence[Dim]) -> bool:
    pairs = zip(reversed(shape), reversed(full), strict=False)
    return len(shape) <= len(full) and all(size in (1, other) for size, other in pairs)


def viewed_as(rw: Rewriter, x: Value, shape: tuple[Dim, ...]) -> Value:
    """Draft `x` under `shape` with at most one node, or decline."""
    if rw.shape(x) == shape:
        return x
    return with_unit_axes(rw, x, shape) or with_constant_target(rw, x, shape)


def with_constant_target(rw: Rewriter, x: Value, result: tuple[Dim, ...]) -> Value:
    """Draft one node that gives `x` the shape `result` without computing a size, or decline."""
    source = rw.shapes.shape(x) or ()
    if 0 in result and static(result) and rw.opset >= 14:
        return rw.op.Reshape(x, np.array(result, np.int64), allowzero=1)
    entries = [_target_entry(dim, source[axis : axis + 1]) for axis, dim in enumerate(result)]
    others = (dim for dim, entry in zip(result, entries, strict=True) if entry != -1)
    # Beside a size that may be 0, -1 has no meaning.
    if -1 not in entries or (entries.count(-1) == 1 and all(at_least(dim, 1) for dim in others)):
        return rw.op.Reshape(x, np.array(entries, np.int64))
    return with_unit_axes(rw, x, result) or _flattened(rw, x, result)


def with_unit_axes(rw: Rewriter, x: Value, result: tuple[Dim, ...]) -> Value | None:
    """Draft the Unsqueeze or Squeeze that gives `x` the shape `result`, if there is one."""
    source = rw.shape(x)
    if axes := _extra_ones(result, source):
        return rw.op.Unsqueeze(x, axes=axes)
    if axes := _extra_ones(source, result):
        return rw.op.Squeeze(x, axes=axes)
    return None


def _flattened(rw: Rewriter, x: Value, result: tuple[Dim, ...]) -> Value:
    source = rw.shape(x)
    for axis in range(len(source) + 1):
        if rw.opset >= 9 and result == (math.prod(source[:axis]), math.prod(source[axis:])):
            return rw.op.Flatten(x, axis=axis)
    raise Decline("no constant target is right at every size")


def _extra_ones(longer: tuple[Dim, ...], shorter: tuple[Dim, ...]) -> list[int] | None:
    """The axes of length 1 without which `longer` is `shorter`."""
    rest, extra = list(shorter), []
    for axis, dim in enumerate(longer):
        if rest and rest[0] == dim:
            del rest[0]
        elif dim == 1:
            extra.append(axis)
        else:
            return None
    return None if rest else extra


def _target_entry(dim: Dim, same_axis: tuple[Dim, ...]) -> int:
    if isinstance(dim, int) and dim > 0:
        return dim
    return 0 if dim in same_axis else -1


def reshaped(rw: Rewriter, value: Value, shape: Shape, sized: Sequence[Value] = ()) -> Value:
    """`value` with another shape. Sizes that no constant can state are read from one of `sized`."""
    if rw.shape(value) == shape:
        return value
    with suppress(Decline):
        return with_constant_target(rw, value, shape)
    sources = [value, *sized]
    missing = [n for n in shape if isinstance(n, Size) and _locate(rw, n, sources) is None]
    if len(missing) == 1 and all(at_least(size, 1) for size in shape if size is not missing[0]):
        shape = tuple(-1 if size is missing[0] else size for size in shape)
    allowzero = 1 if -1 not in shape and rw.opset >= 14 else None
    return rw.op.Reshape(value, vector(rw, shape, sources), allowzero=allowzero)


def expanded(rw: Rewriter, value: Value, shape: Shape, sized: Sequence[Value]) -> Value:
    """`value` broadcast to at least `shape`, whose sizes are read from one of `sized`."""
    now = padded(rw.shape(value), len(shape))[-len(shape) :]
    target = [1 if size == have else size for size, have in zip(shape, now, strict=True)]
    if rw.rank(value) >= len(shape) and not without_ones(tuple(target)):
        return value
    return rw.op.Expand(value, vector(rw, target, [value, *sized]))


def vector(rw: Rewriter, sizes: Sequence[Dim], sources: Sequence[Value]) -> Value:
    """`sizes` as a tensor, read from the shapes of `sources`."""
    if (numbers := static(sizes)) is not None:
        return rw.value(numbers)
    return rw.op.Concat(*(_length(rw, size, sources) for size in sizes), axis=0)


def _length(rw: Rewriter, size: Dim, sources: Sequence[Value]) -> Value:
    if isinstance(size, int):
        return rw.value([size])
    if (place := _locate(rw, size, sources)) is not None:
        tensor, axis = place
        if rw.opset < 15:
            return rw.op.Gather(rw.op.Shape(tensor), [axis])
        return rw.op.Shape(tensor, start=axis, end=axis + 1)
    # Such as the length of a cache with this step's keys, or batch and heads in one axis.
    known = [part for tensor in sources for part in rw.shape(tensor) if isinstance(part, Size)]
    for part in known:
        for op_type, rest in (("Add", size - part), ("Mul", size // part)):
            whole = part + rest if op_type == "Add" else part * rest
            if whole == size and (isinstance(rest, int) or rest in known):
                operands = (_length(rw, each, sources) for each in (part, rest))
                return rw.node(op_type, *operands).outputs[0]
    raise Decline("a size cannot be read from any tensor")


def _locate(rw: Rewriter, size: Dim, sources: Sequence[Value]) -> tuple[Value, int] | None:
    # The graph's inputs come first, so that all layers end up reading a size from one place.
    for tensor in [*rw.graph.inputs, *sources]:
        if size in (shape := rw.shapes.shape(tensor) or ()):
            return tensor, shape.index(size)
    return None
