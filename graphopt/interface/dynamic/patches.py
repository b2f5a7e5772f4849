"""Gives a node the operands and settings for any number of items.

`holder` is an operand that has the items already, and `at` is its axis of them.
"""

import numpy as np
import onnx_ir as ir

from graphopt.graph.axes import Axis, Crossing, Way
from graphopt.graph.axes.settings import from_front, operand
from graphopt.graph.decline import Decline
from graphopt.interface.dynamic import ties
from graphopt.interface.dynamic.items import Items, Tracker

_THE_END = 2**63 - 1


def operands(
    rw: Tracker, node: ir.Node, crossing: Crossing, axis: Axis, holder: ir.Value, at: int
) -> None:
    """Those that lack the items get them, if they were the same for each item of the original."""
    for position, place in crossing.along(axis).items():
        value = operand(node, position)
        is_broadcast = position in crossing.broadcast
        if place in rw.items[value] or rw.varies(length := rw.shape(value)[place]):
            continue
        if length == 1 and is_broadcast:
            continue
        if axis.way is Way.ACROSS:
            raise ties.tied(rw, node, value)
        if culprit := ties.differing(rw, value, place, rw.items[holder][at]):
            raise ties.tied(rw, node, culprit)
        node.replace_input_with(position, _repeated(rw, value, place, holder, at))


def _repeated(rw: Tracker, value: ir.Value, place: int, holder: ir.Value, at: int) -> ir.Value:
    """The first item's part of `value`, for as many items as `holder` has."""
    count, outer, _ = rw.items[holder][at]
    if (length := rw.shape(value)[place]) in (1, count):
        first = value if length == 1 else rw.op.Gather(value, [0], axis=place)
        ones = [1] * (rw.rank(value) - place - 1)
        return rw.op.Expand(first, rw.vector([rw.length(holder, at), *ones]))
    if not (isinstance(length, int) and isinstance(count, int) and isinstance(outer, int)):
        raise Decline("the items share an axis with an open size")
    parts = np.arange(length).reshape(outer, count, -1)[:, :1]
    times = rw.vector([rw.op.Div(rw.length(holder, at), [parts.size]), 1])
    return rw.op.Gather(value, rw.op.Reshape(rw.op.Expand(parts, times), [-1]), axis=place)


def settings(
    rw: Tracker, node: ir.Node, crossing: Crossing, axis: Axis, holder: ir.Value, at: int
) -> None:
    """Where a Slice or a Resize states a length, it gets the dynamic one."""
    if node.op_type == "Slice" and axis.way is Way.PLACEWISE and at in crossing.named["axes"]:
        entry = crossing.named["axes"].index(at)
        for name, bound in (("starts", 0), ("ends", _THE_END)):
            _set_entry(rw, node, name, entry, bound)
    elif crossing.listed == "sizes":
        listed = from_front(rw, rw.attribute(node, "axes", range(rw.rank(holder))), holder)
        asked = rw.shapes.contents(operand(node, 3))
        if at not in listed or not asked or not isinstance(new := asked[listed.index(at)], int):
            return
        # An export writes the length of the tensor that the result is to be joined with.
        like = (holder, at) if axis.way is Way.PLACEWISE else rw.holders.get((new, True))
        if like:
            _set_entry(rw, node, "sizes", listed.index(at), rw.length(*like))
        elif 0 in (new % (old := rw.old(holder)[at]), old % new):
            raise ties.tied(rw, node, operand(node, 3))


def expanded(rw: Tracker, expand: ir.Node) -> None:
    """Where only the operand or only the sizes of an Expand have the items, the other gives way."""
    sizes = rw.shapes.contents(operand(expand, 1)) or ()
    for at in range(max(rw.rank(x := operand(expand)) - len(sizes), 0), rw.rank(x)):
        entry, length = at - rw.rank(x), rw.shape(x)[at]
        if at in rw.items[x] and not rw.varies(sizes[entry]):
            _set_entry(rw, expand, "shape", entry, 1)
        elif at not in rw.items[x] and rw.varies(sizes[entry]) and length != 1:
            if culprit := ties.differing(rw, x, at, Items(length)):
                raise ties.tied(rw, expand, culprit)
            expand.replace_input_with(0, rw.op.Gather(operand(expand), [0], axis=at))


def _set_entry(rw: Tracker, node: ir.Node, name: str, entry: int, new: int | ir.Value) -> None:
    position = {"shape": 1, "starts": 1, "ends": 2, "sizes": 3}[name]
    if name in node.attributes:
        numbers = list(rw.attribute(node, name))
        numbers[entry] = new
        rw.become(node, rw.copy(node, **{name: numbers}))
    elif contents := rw.shapes.contents(old := operand(node, position)):
        entries: list[int | ir.Value] = [
            each if isinstance(each, int) else rw.op.Gather(old, [at])
            for at, each in enumerate(contents)
        ]
        is_narrow = rw.dtype(old) != ir.DataType.INT64
        entries[entry] = min(new, 2**31 - 1) if is_narrow and isinstance(new, int) else new
        vector = rw.vector(entries)
        node.replace_input_with(
            position, rw.op.Cast(vector, to=rw.dtype(old)) if is_narrow else vector
        )


def index_grid(rw: Tracker, scatter: ir.Node) -> bool:
    """Patch a ScatterND that writes into every item alike, as `x[:, :2] = y` is exported."""
    x, grid, updates = (operand(scatter, position) for position in range(3))
    *lookups, depth = rw.old(grid)
    if not rw.items[x] or not isinstance(depth, int):
        return False
    for at, items in rw.items[x].items():
        if at >= min(depth, len(lookups)) or not lookups[at] == rw.old(x)[at] == items.number:
            return False
    for at in rw.items[x]:
        if at not in rw.items[operand(scatter, 1)]:
            places = rw.op.Range(np.int64(0), rw.op.Gather(rw.op.Shape(x), np.int64(at)), 1)
            column = rw.op.Reshape(places, [-1, *[1] * (len(lookups) - at)])
            offsets = rw.op.Mul(column, np.arange(depth) == at)
            grid = rw.op.Add(rw.op.Gather(grid, [0], axis=at), offsets)
        if at not in rw.items[operand(scatter, 2)]:
            if culprit := ties.differing(rw, updates, at, rw.items[x][at]):
                raise ties.tied(rw, scatter, culprit)
            updates = _repeated(rw, updates, at, x, at)
    rw.become(scatter, rw.copy(scatter, x, grid, updates))
    return True
