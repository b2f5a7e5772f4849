"""Frees a fixed size of some inputs, and mends the nodes that had it baked in.

The nodes are taken out and put back one by one, so that each is mended before anything is derived
from it. Slices along the freed axis are called items.
"""

import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from graphopt.base.errors import CheckError
from graphopt.files import walk
from graphopt.files.load import load
from graphopt.graph.builder import Builder
from graphopt.graph.dataflow import reads, reads_shape_only, upstream
from graphopt.graph.decline import Decline
from graphopt.graph.operators import BROADCASTING, VIEWS
from graphopt.graph.rounding import summed_axes
from graphopt.graph.shapes import Dim, Shapes, Size
from graphopt.graph.shapes.arithmetic import exact_quotient
from graphopt.interface.wrapping import fresh_names

_STATES = {4: 0, 5: 1, 6: 1}  # The inputs of a recurrent layer that have the items, and where.
_ALIGNED = (*BROADCASTING, "Concat", "GatherElements", "MatMul", "PRelu")


def free_axes(model: ir.Model, axes: Mapping[str, int], name: str) -> ir.Model:
    """A copy in which each input in `axes` has any number of items, `name`, along its axis."""
    old = Shapes(model)
    before = {value.name: old.shape(value) for value in walk.values(model.graph)}
    freed = load(model)
    graph, nodes, outputs = freed.graph, list(freed.graph), list(freed.graph.outputs)
    for value in (v for body in walk.graphs(freed) for node in body for v in node.outputs):
        value.shape = None
    names = fresh_names(freed, "freed")
    graph.outputs.clear()
    graph.remove(nodes)
    mender = _Mender(freed, before, axes, name)
    for node in nodes:
        mender.mend(node)
    for value in outputs:
        mender.require_items(value)
    ordered, leaves = upstream(outputs, lambda value: value.graph is None)
    for value in (*leaves, *(value for node in ordered for value in node.outputs)):
        value.name = next(names) if value.name is None else value.name
        if value.graph is None and value.const_value is not None:
            graph.register_initializer(value)
    graph.extend(ordered)
    graph.outputs.extend(outputs)
    Shapes(freed).annotate()
    return load(freed)


class _Mender:
    def __init__(
        self,
        model: ir.Model,
        before: Mapping[str | None, Sequence[Dim] | None],
        axes: Mapping[str, int],
        name: str,
    ) -> None:
        self._before, self._name = before, name
        inputs = {v: axes[v.name] for v in model.graph.inputs if v.name and v.name in axes}
        self._source, self._axis = next(iter(inputs.items()))
        self._fixed = (before[self._source.name] or ())[self._axis]
        for value, axis in inputs.items():
            value.shape = ir.Shape(
                [name if at == axis else d for at, d in enumerate(value.shape or ())]
            )
        self._rw = Builder(model, Shapes(model))
        self._items = self._rw.shape(self._source)[self._axis]
        self._count = self._rw.op.Gather(self._rw.op.Shape(self._source), [self._axis])
        self._dependent = set(inputs)
        # How many elements of the freed axis come before an item's own, where it shares the axis.
        self._outer: dict[ir.Value, Dim] = {}

    def mend(self, node: ir.Node) -> None:
        if self._dependent.isdisjoint(reads(node)) or reads_shape_only(node):
            return
        self._dependent.update(node.outputs)
        try:
            if node.domain:
                return
            self._require_apart(node)
            if node.op_type in VIEWS:
                self._view(node)
            elif node.op_type in _ALIGNED:
                self._align(node)
            elif node.op_type in ("Expand", "Resize"):
                self._sizes(node)
            elif node.op_type in ("GRU", "LSTM", "RNN"):
                for position, axis in _STATES.items():
                    self._repeat(node, position, axis)
        except Decline:
            return  # Too little is known to mend it. The check of the whole model decides.
        for value in node.outputs:
            shape = self._rw.shapes.shape(value)
            is_known = shape is not None and all(
                isinstance(dim, int) or "?" not in str(dim) for dim in shape
            )
            if is_known and value.uses() and self._axis_of(value) is None:
                raise self._mixing(node)
            if node.op_type not in VIEWS:
                self._outer[value] = next(
                    (self._outer[v] for v in reads(node) if v in self._outer), 1
                )

    def require_items(self, output: ir.Value) -> None:
        shape, node = self._rw.shapes.shape(output), output.producer()
        is_lost = shape is not None and list(shape).count(self._items) != 1
        if output in self._dependent and is_lost and node is not None:
            raise self._mixing(node)

    def _axis_of(self, value: ir.Value | None) -> int | None:
        """The one axis whose length is a multiple of the number of items."""
        shape = self._rw.shapes.shape(value) or () if value else ()
        found = [at for at, dim in enumerate(shape) if self._varies(dim)]
        is_multiple = len(found) == 1 and exact_quotient(shape[found[0]], self._items) is not None
        return found[0] if is_multiple else None

    def _varies(self, dim: Dim) -> bool:
        return isinstance(dim, Size) and self._name in dim.symbols

    def _old(self, value: ir.Value | None) -> Sequence[Dim]:
        if value is None or (shape := self._before.get(value.name)) is None:
            raise Decline("a shape is not known")
        return shape

    def _mixing(self, node: ir.Node) -> CheckError:
        return CheckError(
            f"the {node.op_type} node '{node.name or node.outputs[0].name}' mixes the items along "
            f"'{self._name}', or drops that axis, so it cannot be freed; cut the model before that "
            "node with --outputs"
        )

    def _require_apart(self, node: ir.Node) -> None:
        rw, x = self._rw, node.inputs[0]
        if (summed := summed_axes(node, rw.shapes)) and self._axis_of(summed[0]) in summed[1]:
            raise self._mixing(node)
        if x is None or (axis := self._axis_of(x)) is None:
            return
        has_window = "Conv" in node.op_type or "Pool" in node.op_type
        is_ordered = node.op_type in ("Concat", "Hardmax", "TopK")
        if (
            (has_window and axis > 0)
            or (is_ordered and rw.attribute(node, "axis") % rw.rank(x) == axis)
            or (node.op_type == "BatchNormalization" and rw.attribute(node, "training_mode"))
            or (node.op_type in ("GRU", "LSTM", "RNN") and axis == rw.attribute(node, "layout", 0))
        ):
            raise self._mixing(node)

    def _view(self, node: ir.Node) -> None:
        rw, x, y = self._rw, node.inputs[0], node.outputs[0]
        if x is None or (axis := self._axis_of(x)) is None:
            return
        old, new = self._old(x), self._old(y)
        place, self._outer[y] = _place(old, new, math.prod(old[:axis]) * self._outer.get(x, 1))
        if node.op_type == "Reshape":
            asked = rw.shapes.contents(node.inputs[1] or x) or ()
            if any(map(self._varies, asked)):
                return
        elif self._keeps_items(node, axis, place):
            return
        if not new:
            raise self._mixing(node)
        is_same = place == axis and new[place] == old[axis]
        sizes: list[ir.Value | list[int]] = []
        for at, dim in enumerate(new):
            if at == place:
                sizes.append([0 if is_same else -1])
            else:
                sizes.append([dim] if isinstance(dim, int) else self._length(dim, x, node, at))
        numbers = [size[0] for size in sizes if isinstance(size, list)]
        target = numbers if len(numbers) == len(sizes) else rw.op.Concat(*sizes, axis=0)
        node.op_type = "Reshape"
        node.attributes.clear()
        node.resize_inputs(2)
        node.replace_input_with(1, rw.value(target))

    def _keeps_items(self, node: ir.Node, axis: int, place: int) -> bool:
        """Whether a Squeeze, Unsqueeze or Flatten is right as it is."""
        rw, x = self._rw, node.inputs[0]
        if node.op_type == "Squeeze" and x is not None:
            axes = rw.attribute(node, "axes")
            return bool(axes) and axis not in [each % rw.rank(x) for each in axes]
        is_merged = node.op_type == "Unsqueeze" and self._old(x)[axis] != self._fixed
        trial = rw.copy(node).outputs[0]
        return self._axis_of(trial) == place if is_merged else self._axis_of(trial) is not None

    def _length(self, dim: Dim, x: ir.Value, node: ir.Node, at: int) -> ir.Value:
        """A size that was open already: from a tensor that has it, or else as it was asked for."""
        rw = self._rw
        for holder in (x, *rw.model.graph.inputs):
            if dim in (shape := rw.shapes.shape(holder) or ()):
                return rw.op.Gather(rw.op.Shape(holder), [shape.index(dim)])
        if node.op_type != "Reshape":
            raise Decline("no tensor has that size")
        return rw.op.Gather(node.inputs[1], [at])

    def _align(self, node: ir.Node) -> None:
        """Operands without items get them, where they are not broadcast anyway."""
        found = ((value, self._axis_of(value)) for value in node.inputs)
        if not (axes := [axis - self._rw.rank(v) for v, axis in found if v and axis is not None]):
            return
        for position, value in enumerate(node.inputs):
            shape = self._rw.shape(value) if value else ()
            if len(shape) < -axes[0] or (node.op_type == "MatMul" and axes[0] > -3):
                continue
            if shape[axes[0]] != 1 or node.op_type in ("Concat", "GatherElements"):
                self._repeat(node, position, len(shape) + axes[0])

    def _repeat(self, node: ir.Node, position: int, axis: int) -> None:
        """Take the first item's part of an operand for every item."""
        rw, value = self._rw, node.inputs[position] if position < len(node.inputs) else None
        if value is None or self._varies(length := rw.shape(value)[axis]):
            return
        if self._fixed != 1 and isinstance(part := exact_quotient(length, self._fixed), int):
            value = rw.op.Slice(value, starts=[0], ends=[part], axes=[axis])
        repeats = self._with_count([1] * rw.rank(value), axis)
        is_single = rw.shape(value)[axis] == 1
        node.replace_input_with(
            position, (rw.op.Expand if is_single else rw.op.Tile)(value, repeats)
        )

    def _sizes(self, node: ir.Node) -> None:
        rw, position = self._rw, 1 if node.op_type == "Expand" else 3
        x, sizes = node.inputs[0], node.inputs[position] if position < len(node.inputs) else None
        if x is None or sizes is None or (axis := self._axis_of(x)) is None:
            return
        if (asked := rw.shapes.contents(sizes)) is None or rw.attribute(node, "axes"):
            return
        axis += len(asked) - rw.rank(x)
        if axis >= 0 and not self._varies(asked[axis]):
            length = rw.op.Gather(rw.op.Shape(x), [self._axis_of(x) or 0])
            head, tail = (
                rw.op.Slice(sizes, starts=[a], ends=[b])
                for a, b in ((0, axis), (axis + 1, len(asked)))
            )
            node.replace_input_with(position, rw.op.Concat(head, length, tail, axis=0))

    def _with_count(self, sizes: list[int], axis: int) -> ir.Value:
        parts = (sizes[:axis], self._count, sizes[axis + 1 :])
        return self._rw.op.Concat(*(part for part in parts if part != []), axis=0)


def _place(old: Sequence[Dim], new: Sequence[Dim], outer: Dim) -> tuple[int, Dim]:
    """The axis of `new` for items that have `outer` elements before them, and those on that axis.

    Between two axes, items lead the later one, unless that holds features as it did before.
    """
    for axis, length in enumerate(new):
        ahead = exact_quotient(outer, math.prod(new[:axis])) or 1
        is_features = axis == len(new) - 1 > 0 and length == old[-1] != 1
        if ahead == 1 and is_features:
            return axis - 1, new[axis - 1]
        if ahead == 1 or exact_quotient(ahead, length) is None:
            return axis, ahead
    return max(len(new) - 1, 0), new[-1] if new else 1
