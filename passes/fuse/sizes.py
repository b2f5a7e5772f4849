"""Drafting Reshape and Expand to shapes whose sizes may be known only at run time."""

from collections.abc import Sequence

from graphopt import Decline, Dim, Rewriter, Size, Value

from ..common.dims import without_ones

Shape = tuple[Dim, ...]


def padded(shape: Shape, rank: int) -> Shape:
    """`shape` as broadcasting sees it at `rank`."""
    return (1,) * (rank - len(shape)) + shape


def reshaped(rw: Rewriter, value: Value, shape: Shape, sized: Sequence[Value] = ()) -> Value:
    """`value` with another shape. Sizes that it lacks are read from one of `sized`."""
    now = rw.shape(value)
    if now == shape:
        return value
    target = [
        0 if isinstance(size, Size) and now[axis : axis + 1] == (size,) else size
        for axis, size in enumerate(shape)
    ]
    unknown = [axis for axis, size in enumerate(target) if isinstance(size, Size)]
    sources = [value, *sized]
    if unknown:
        missing = [axis for axis in unknown if _locate(rw, shape[axis], sources) is None]
        target[(missing or unknown)[0]] = -1
    return rw.op.Reshape(value, vector(rw, target, sources))


def expanded(rw: Rewriter, value: Value, shape: Shape, sized: Sequence[Value]) -> Value:
    """`value` broadcast to at least `shape`, whose sizes are read from one of `sized`."""
    now = padded(rw.shape(value), len(shape))[-len(shape) :]
    target = [1 if size == have else size for size, have in zip(shape, now, strict=True)]
    if rw.rank(value) >= len(shape) and not without_ones(tuple(target)):
        return value
    return rw.op.Expand(value, vector(rw, target, [value, *sized]))


def vector(rw: Rewriter, sizes: Sequence[Dim], sources: Sequence[Value]) -> Value:
    """`sizes` as a tensor, read from the shapes of `sources`."""
    numbers = [size for size in sizes if isinstance(size, int)]
    if len(numbers) == len(sizes):
        return rw.value(numbers)
    return rw.op.Concat(*(_length(rw, size, sources) for size in sizes), axis=0)


def _length(rw: Rewriter, size: Dim, sources: Sequence[Value]) -> Value:
    if isinstance(size, int):
        return rw.value([size])
    if (place := _locate(rw, size, sources)) is not None:
        tensor, axis = place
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
