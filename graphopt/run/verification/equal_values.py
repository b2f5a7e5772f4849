"""Which values of two models are known to be equal."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import onnx_ir as ir

from graphopt.graph.dataflow import upstream
from graphopt.graph.value_table import ValueTable
from graphopt.plugins.diff.numbering import stands_for_input


class EqualValues(ValueTable):
    """Values have one `reference` if they are computed alike, or have been merged after a check.

    They are numbered as they come up, so that a merge holds for all that follows from it.
    """

    def __init__(self, old: ir.Model, new: ir.Model) -> None:
        super().__init__(old.opset_imports)
        self._merged: dict[int, int] = {}
        self._old_values: dict[Hashable, list[ir.Value]] = defaultdict(list)
        self._in_new: set[Hashable] = set()
        for value in (*old.graph.inputs, *new.graph.inputs, *new.graph.initializers.values()):
            if stands_for_input(value, old.graph):
                self[value] = "input", value.name
        self._note(old.graph.inputs, old.graph.inputs)

    def reference(self, value: ir.Value) -> int:
        number = self[value]
        while number in self._merged:
            number = self._merged[number]
        return number

    def are_equal(self, old: Sequence[ir.Value], new: Sequence[ir.Value]) -> bool:
        self._note(self._numbered(old), self._numbered(new))
        return [*map(self.reference, old)] == [*map(self.reference, new)]

    def merge(self, old: ir.Value, new: ir.Value) -> None:
        self._merged[self.reference(old)] = self.reference(new)
        self._note([old], [])

    def merge_inputs(self, old: ir.Graph, new: ir.Graph) -> None:
        for position, (before, after) in enumerate(zip(old.inputs, new.inputs, strict=True)):
            self[before] = self[after] = old, position
        self._note(old.inputs, new.inputs)

    def is_in_new(self, value: ir.Value) -> bool:
        return self.reference(value) in self._in_new

    def in_old(self, value: ir.Value) -> Sequence[ir.Value]:
        return self._old_values.get(self.reference(value), ())

    def add_body(self, body: ir.Graph, depth: int) -> None:
        """What has a number keeps it, with all that is known of it."""
        for position, value in enumerate(body.inputs):
            if value not in self:
                self[value] = "argument", depth, position
        for node in body:
            if node.outputs[0] not in self:
                self.add(node, depth)

    def _numbered(self, values: Sequence[ir.Value]) -> list[ir.Value]:
        nodes, _ = upstream(values, lambda value: value not in self)
        for node in nodes:
            self.add(node)
        return [value for node in nodes for value in node.outputs]

    def _note(self, old: Sequence[ir.Value], new: Sequence[ir.Value]) -> None:
        for value in old:
            self._old_values[self.reference(value)].append(value)
        self._in_new.update(map(self.reference, new))
