"""A graph's dynamic shape arithmetic: where each size first appears, and who needs it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from graphopt import DataType, Dim, Node, Rewriter, Size, Value

_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Max", "Min", "Neg"})
_SIZE_TYPES = (DataType.INT64, DataType.INT32)


class Axis(NamedTuple):
    """The size is the length of an axis."""

    tensor: Value
    axis: int


class Formula(NamedTuple):
    """The size is an operator applied to other sizes."""

    op_type: str
    operands: tuple[Dim, ...]


class Element(NamedTuple):
    """The size is an element of a value whose computation stays as it is."""

    holder: Value
    position: int


Origin = Axis | Formula | Element


@dataclass
class Survey:
    origins: dict[Size, Origin] = field(default_factory=dict)
    # The first tensor with each dynamic shape.
    tensors: dict[tuple[Dim, ...], Value] = field(default_factory=dict)
    # The order in which values become available; the graph's inputs share the first place.
    places: dict[Value, int] = field(default_factory=dict)
    # The nodes that only move sizes about or compute with them.
    arithmetic: dict[Node, None] = field(default_factory=dict)

    @property
    def results(self) -> list[Value]:
        """What the arithmetic computes for the rest of the graph, in order."""
        return [
            value
            for node in self.arithmetic
            for value in node.outputs
            if value.is_graph_output()
            or any(use.node not in self.arithmetic for use in value.uses())
        ]


def survey(rw: Rewriter) -> Survey:
    found = Survey()
    for value in rw.graph.inputs:
        _note(rw, found, value, 0)
    for place, node in enumerate(rw.graph, 1):
        for value in filter(None, node.inputs):
            if value not in found.places and rw.tensor(value) is None:
                _note(rw, found, value, 0)
        if _is_arithmetic(rw, found, node):
            found.arithmetic[node] = None
            found.places.update(dict.fromkeys(node.outputs, place))
        else:
            for value in node.outputs:
                _note(rw, found, value, place)
    return found


def _note(rw: Rewriter, found: Survey, value: Value, place: int) -> None:
    found.places[value] = place
    shape = rw.shapes.shape(value) or ()
    if shape not in found.tensors and _may_be_measured(value):
        found.tensors[shape] = value
        for axis, dim in enumerate(shape):
            if isinstance(dim, Size):
                found.origins.setdefault(dim, Axis(value, axis))
    for position, item in enumerate(_sizes(rw, value) or ()):
        if isinstance(item, Size):
            found.origins.setdefault(item, Element(value, position))


def _may_be_measured(value: Value) -> bool:
    """A new reader of an inner tensor would keep its producer from fusing with its consumer."""
    return value.is_graph_input() or any(node.op_type == "Shape" for node in value.consumers())


def _sizes(rw: Rewriter, value: Value | None) -> tuple[Dim, ...] | None:
    if value is None or rw.shapes.dtype(value) not in _SIZE_TYPES:
        return None
    return rw.shapes.contents(value)


def _is_arithmetic(rw: Rewriter, found: Survey, node: Node) -> bool:
    """Whether every size that `node` gives can be had without it. Notes new formulas."""
    outputs = [_sizes(rw, value) for value in node.outputs]
    sizes = [item for items in outputs for item in items or () if isinstance(item, Size)]
    if not sizes or None in outputs or rw.is_kept(node) or node.op_type in ("If", "Loop", "Scan"):
        return False
    if node.op_type == "Range":
        return False  # It may be there to carry a size to the device.
    if node.op_type in _ARITHMETIC and not node.domain:
        _note_formulas(rw, found, node)
    return all(size in found.origins for size in sizes)


def _note_formulas(rw: Rewriter, found: Survey, node: Node) -> None:
    operands = []
    for value in node.inputs:
        items = _sizes(rw, value)
        if value is None or items is None or rw.rank(value) > 1:
            return
        operands.append(np.array(items, dtype=object))
    results = rw.shapes.contents(node.outputs[0]) or ()
    columns = zip(*np.broadcast_arrays(*operands), strict=True)
    for result, column in zip(results, columns, strict=True):
        is_available = all(isinstance(item, int) or item in found.origins for item in column)
        if isinstance(result, Size) and is_available:
            found.origins.setdefault(result, Formula(node.op_type, column))
