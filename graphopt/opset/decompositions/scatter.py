"""Scatters that combine the updates of one place, from a sort and a few Gathers."""

import math

import numpy as np
import onnx_ir as ir

from graphopt.base.types import Array
from graphopt.graph.axes.settings import operands
from graphopt.graph.builder import Builder
from graphopt.graph.decline import Decline
from graphopt.opset.step import Outputs, Step, length

_MOST_UPDATES = 2**31 - 1  # to one place, where their number is not fixed


def reducing_scatter(*reductions: str) -> Step:
    def step(rw: Builder, node: ir.Node) -> Outputs:
        return _scattered(rw, node) if rw.attribute(node, "reduction") in reductions else None

    return step


def _scattered(rw: Builder, node: ir.Node) -> Outputs:
    """The data's rows, the updates and a neutral row form one table, linked up by their places.

    Each round combines a row with the one that it links to, and doubles the reach of the links.
    """
    data, indices, updates = operands(node)
    is_nd = node.op_type == "ScatterND"
    depth = rw.shape(indices)[-1] if is_nd else rw.rank(data)
    if not isinstance(depth, int):
        raise Decline("the length of its indices is not fixed")
    index_rank = rw.rank(indices) - is_nd
    rows = rw.op.Flatten(data, axis=depth)
    count = length(rw, rows, 0)
    own = rw.op.Range(0, count, 1)
    numbered = rw.op.Reshape(own, rw.op.Slice(rw.op.Shape(data), [0], [depth]), allowzero=1)
    if is_nd:
        targets = rw.op.GatherND(numbered, indices)
    else:
        targets = rw.op.GatherElements(numbered, indices, axis=rw.attribute(node, "axis"))
    last = rw.op.Unsqueeze(count, axes=[0])
    links = _links(rw, rw.op.Concat(own, rw.op.Reshape(targets, [-1]), last, axis=0))

    reduction = rw.attribute(node, "reduction")
    table = rw.op.Concat(rows, rw.op.Flatten(updates, axis=index_rank), axis=0)
    table = rw.op.Pad(table, [0, 0, 1, 0], _neutral(reduction, rw.dtype(data)))
    most = math.prod(rw.shape(indices)[:index_rank])
    for _ in range((most if isinstance(most, int) else _MOST_UPDATES).bit_length()):
        table = rw.node(reduction.capitalize(), table, rw.op.Gather(table, links)).outputs[0]
        links = rw.op.Gather(links, links)
    return [rw.op.Reshape(rw.op.Slice(table, [0], last), rw.op.Shape(data), allowzero=1)]


def _links(rw: Builder, places: ir.Value) -> ir.Value:
    """For each entry, the next one with the same place, or else the last entry of all."""
    ascending, order = rw.node("TopK", places, rw.op.Shape(places), largest=0, outputs=2).outputs
    end = rw.op.Sub(rw.op.Shape(places), 1)
    following = rw.op.Concat(rw.op.Range(1, length(rw, places, 0), 1), end, axis=0)
    is_same = rw.op.Equal(ascending, rw.op.Gather(ascending, following))
    successors = rw.op.Where(is_same, rw.op.Gather(order, following), end)
    return rw.op.ScatterElements(order, order, successors)


def _neutral(reduction: str, dtype: ir.DataType) -> Array:
    if not (dtype.is_integer() or dtype.is_floating_point()):
        raise Decline(f"it combines values of type {dtype.name.lower()}")
    low, high = (dtype.min, dtype.max) if dtype.is_integer() else (-math.inf, math.inf)
    return np.array({"add": 0, "mul": 1, "max": low, "min": high}[reduction], dtype.numpy())
