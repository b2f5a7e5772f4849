"""For a proof: what each operator that moves data does to an index map, and when it surely runs.

Each function takes the node's first input, whether the node is a draft, and whether the old side
is known to regroup as many elements into the same shape. What it cannot show, it declines.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import onnx_ir as ir

from graphopt.graph.decline import Decline
from graphopt.graph.index_map import IndexMap
from graphopt.graph.reader import Reader
from graphopt.graph.shapes import Dim, at_least, maximum

Move = Callable[[IndexMap], IndexMap]


def require(condition: object) -> None:
    if not condition:
        raise Decline("it cannot be proved")


def broadcast(view: IndexMap, shape: Sequence[Dim]) -> IndexMap:
    pairs = zip(reversed(view.shape), reversed(shape), strict=False)
    require(len(view.shape) <= len(shape) and all(old in (1, new) for old, new in pairs))
    return view.repeated(shape)


def require_concat(read: Reader, concat: ir.Node, axis: int) -> None:
    parts = [value for value in concat.inputs if value is not None]
    outlines = {(read.dtype(v), read.shape(v)[:axis], read.shape(v)[axis + 1 :]) for v in parts}
    require(len(outlines) == 1)


def require_sizes_run(read: Reader, node: ir.Node) -> bool:
    """Whether a node whose result is known sizes runs, for those that no index map describes."""
    if node.op_type in ("Div", "Mod"):
        require(all(at_least(divisor, 1) for divisor in _integers(read, node, 1)))
    # The elements of a Gather are known only if all of its indices are within the table.
    return node.op_type in ("Div", "Gather", "Mod", "Shape", "Size")


def _integers(read: Reader, node: ir.Node, position: int, name: str = "") -> Sequence[Dim]:
    """A list that is an input, or in early opsets an attribute. Empty if it is not given."""
    if name in node.attributes:
        return list(node.attributes[name].as_ints())
    if position >= len(node.inputs) or (value := node.inputs[position]) is None:
        return []
    contents = read.shapes.contents(value)
    require(contents is not None and (not name or read.rank(value) == 1))
    require(node.graph is not None or not name or read.dtype(value) is ir.DataType.INT64)
    return contents or []


def _view(read: Reader, node: ir.Node, x: ir.Value, is_draft: bool, fits: bool) -> list[Move]:
    source, shape = read.shape(x), read.shape(node.outputs[0])
    if is_draft:
        require(fits or math.prod(source) == math.prod(shape))
        if node.op_type == "Reshape":
            _require_target(read, node, source, shape)
        elif node.op_type == "Flatten":
            require(abs(read.attribute(node, "axis")) <= len(source))
        elif axes := _integers(read, node, 1, "axes"):
            rank = max(len(source), len(shape))
            require(len({axis % rank for axis in axes}) == len(axes))
    return [lambda view: view.reshaped(shape)]


def _require_target(read: Reader, node: ir.Node, old: Sequence[Dim], new: Sequence[Dim]) -> None:
    target, is_literal = _integers(read, node, 1, "shape"), read.attribute(node, "allowzero")
    require(list(target).count(-1) <= 1)
    for axis, (entry, size) in enumerate(zip(target, new, strict=True)):
        is_copied = not is_literal and entry in (0, size) and tuple(old[axis : axis + 1]) == (size,)
        is_stated = entry == size and at_least(size, 0 if is_literal else 1)
        # Beside a size that may be 0, -1 has no meaning.
        require(
            entry == -1 or ((is_copied or is_stated) and (-1 not in target or at_least(size, 1)))
        )


def _transpose(read: Reader, node: ir.Node, x: ir.Value, *_: bool) -> list[Move]:
    perm = read.attribute(node, "perm") or range(read.rank(x))[::-1]
    require(sorted(perm) == list(range(read.rank(x))))
    return [lambda view: view.transposed(perm)]


def _expand(read: Reader, node: ir.Node, x: ir.Value, is_draft: bool, _: bool) -> list[Move]:
    shape = read.shape(node.outputs[0])
    if is_draft:
        pairs = zip(reversed(_integers(read, node, 1, "shape")), reversed(shape), strict=False)
        require(all(entry in (1, size) and at_least(entry, 0) for entry, size in pairs))
    return [partial(broadcast, shape=shape)]


def _tile(read: Reader, node: ir.Node, x: ir.Value, *_: bool) -> list[Move]:
    require(all(at_least(count, 0) for count in _integers(read, node, 1, "repeats")))
    return [lambda view: view.after(read, node)]


def _slice(read: Reader, node: ir.Node, x: ir.Value, *_: bool) -> list[Move]:
    source, shape = read.shape(x), read.shape(node.outputs[0])
    starts, ends = _integers(read, node, 1, "starts"), _integers(read, node, 2, "ends")
    listed = read.attribute(node, "axes") or range(len(starts))
    axes = [range(len(source))[axis] for axis in listed]
    steps = read.attribute(node, "steps") or [1] * len(starts)
    require(len(set(axes)) == len(axes) == len(ends) and min(steps, default=1) > 0)

    def move(view: IndexMap) -> IndexMap:
        for axis, start, step in zip(axes, starts, steps, strict=True):
            if not at_least(start, 0):
                require(at_least(-1, start))
                start = maximum(source[axis] + start, 0)
            view = view.sliced(axis, start, shape[axis], step)
        return view

    return [move]


def _gather(read: Reader, node: ir.Node, x: ir.Value, is_draft: bool, _: bool) -> list[Move]:
    axis, indices = range(read.rank(x))[read.attribute(node, "axis")], _integers(read, node, 1)
    length, shape = read.shape(x)[axis], read.shape(node.outputs[0])
    places = [index + length if at_least(-1, index) else index for index in indices]
    require(all(at_least(index, 0) or at_least(-1, index) for index in indices))
    require(places and places == [places[0] + at for at in range(len(places))])
    require(not is_draft or (at_least(places[0], 0) and at_least(length, places[-1] + 1)))
    return [lambda view: view.sliced(axis, places[0], len(places)).reshaped(shape)]


def _split(read: Reader, node: ir.Node, x: ir.Value, *_: bool) -> list[Move]:
    axis = range(read.rank(x))[read.attribute(node, "axis")]
    sizes = [read.shape(part)[axis] for part in node.outputs]
    require(sum(sizes) == read.shape(x)[axis] and all(at_least(size, 0) for size in sizes))
    require(node.graph is not None or list(_integers(read, node, 1, "split")) == sizes)
    return [
        partial(IndexMap.sliced, axis=axis, start=sum(sizes[:at]), count=size)
        for at, size in enumerate(sizes)
    ]


MOVERS: dict[str, Callable[[Reader, ir.Node, ir.Value, bool, bool], list[Move]]] = {
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _view),
    "Expand": _expand,
    "Gather": _gather,
    "Slice": _slice,
    "Split": _split,
    "Tile": _tile,
    "Transpose": _transpose,
}
