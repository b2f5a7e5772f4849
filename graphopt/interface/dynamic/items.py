"""Where the items of a size that is being made dynamic lie, in each value of the model."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import onnx_ir as ir

from graphopt.files import walk
from graphopt.graph.axes import Crossing, crossing_of
from graphopt.graph.builder import Builder
from graphopt.graph.decline import Decline
from graphopt.graph.reader import Reader
from graphopt.graph.shapes import Dim, Shapes, Size

_WRITTEN_AS = "graphopt.written_as"


class Items(NamedTuple):
    """In the original, an axis was `outer` runs of `number` items, each of one or more elements.

    view: the node that put them on that axis.
    """

    number: Dim
    outer: Dim = 1
    view: ir.Node | None = None


class Tracker(Builder):
    """A builder for the model as it is patched, which remembers the original's shapes and axes.

    items: for each value, the axes whose length follows the size `name`.
    holders: for a length in the original, and whether it follows the size, an axis that has it.
    """

    def __init__(self, model: ir.Model, name: str) -> None:
        super().__init__(model, Shapes(model))
        self.name, self._symbols = name, {name}
        self.items: dict[ir.Value, dict[int, Items]] = defaultdict(dict)
        self.holders: dict[tuple[Dim, bool], tuple[ir.Value, int]] = {}
        old = Reader(model, Shapes(model))
        self.old_shapes = {v: old.shapes.shape(v) for v in walk.all_values(model)}
        self._crossings = {node: crossing_of(old, node) for node in walk.all_nodes(model)}

    def old(self, value: ir.Value) -> tuple[Dim, ...]:
        """The shape in the original, with the axis in front that a widened value has gained."""
        if (shape := self.old_shapes.get(value, self.shapes.shape(value))) is None:
            raise Decline("a shape is not known")
        return (1,) * (len(self.shapes.shape(value) or ()) - len(shape)) + shape

    def is_widened(self, value: ir.Value | None) -> bool:
        """Whether `value` had no axis for the one item of the original, and now has one."""
        shape = self.old_shapes.get(value) if value else None
        return value is not None and shape is not None and len(self.old(value)) > len(shape)

    def crossing(self, node: ir.Node) -> Crossing | None:
        """That of the original. If an operand was widened, the node's axes are renumbered first."""
        crossing = self._crossings[node]
        if crossing is None or not any(map(self.is_widened, node.inputs)):
            return crossing
        if node.op_type == "Concat":
            for position, value in enumerate(node.inputs):
                if not self.is_widened(value):
                    node.replace_input_with(position, self.op.Unsqueeze(value, axes=[0]))
        if crossing.named and (node.op_type == "Concat" or self.is_widened(node.inputs[0])):
            later = {name: [at + 1 for at in places] for name, places in crossing.named.items()}
            changes = {n: {"axis": a[0], "perm": [0, *a]}.get(n, a) for n, a in later.items()}
            self.become(node, self.copy(node, **changes))
        return crossing_of(self, node)

    def varies(self, dim: Dim) -> bool:
        return isinstance(dim, Size) and not self._symbols.isdisjoint(dim.symbols)

    def note(self, value: ir.Value, carried: Mapping[int, Items]) -> None:
        """Record the axes of items: those `carried` over from operands, and what shapes show."""
        found = self.items[value] = dict(carried)
        with suppress(Decline):
            for at, (old, new) in enumerate(zip(self.old(value), self.shape(value), strict=False)):
                if isinstance(new, int):
                    found.pop(at, None)
                elif self.varies(new):
                    found.setdefault(at, Items(old))
                elif at in found and new.name:  # Inference has given up, and named it afresh.
                    self._symbols.add(new.name)
                if at not in found or found[at].number == old:
                    self.holders.setdefault((old, at in found), (value, at))

    def is_computed(self, sizes: ir.Value | None) -> bool:
        """Whether the model itself derives some of these sizes from the dynamic one."""
        return sizes is not None and any(map(self.varies, self.shapes.contents(sizes) or ()))

    def length(self, value: ir.Value, axis: int) -> ir.Value:
        return self.op.Gather(self.op.Shape(value), [axis])

    def vector(self, entries: list[int | ir.Value]) -> ir.Value:
        if len(numbers := [each for each in entries if isinstance(each, int)]) == len(entries):
            return self.value(numbers)
        return self.op.Concat(*([e] if isinstance(e, int) else e for e in entries), axis=0)

    def become(self, node: ir.Node, draft: ir.Node) -> None:
        node.meta.setdefault(_WRITTEN_AS, node.op_type)
        node.op_type = draft.op_type
        node.attributes.clear()
        node.attributes.update(draft.attributes)
        node.resize_inputs(len(draft.inputs))
        for position, value in enumerate(draft.inputs):
            node.replace_input_with(position, value)


def label(node: ir.Node) -> str:
    op_type = node.meta.get(_WRITTEN_AS, node.op_type)
    return f"the {op_type} node '{node.name or node.outputs[0].name}'"
