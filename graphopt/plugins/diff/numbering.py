"""Numbers for the values of two models, equal where the values are computed in the same way."""

from collections.abc import Hashable

import onnx_ir as ir

from graphopt.files import walk
from graphopt.graph.structural_hash import Likeness, bodies_by_name, operands, tensor_key


class Numbering:
    """A value's number comes from its operator and from how its inputs are referred to.

    An input is referred to by name if both models have that name, so that an edit changes the
    numbers of its own values but not of all that follow. Names are ignored if they were dealt anew.
    """

    def __init__(self, old: ir.Model, new: ir.Model, likeness: Likeness) -> None:
        self._likeness = likeness
        self._models = old, new
        self._interned: dict[Hashable, int] = {}
        self._defaults = {value.name: value for value in old.graph.inputs if value.is_initializer()}
        self.number: dict[ir.Value, int] = {}
        self.namesakes: dict[ir.Value, ir.Value] = {}
        self._shared_names: set[str | None] = set()
        self._number_all()
        old_values, new_values = _by_name(old), _by_name(new)
        namesakes = {new_values[n]: old_values[n] for n in new_values if n in old_values}
        if not self._were_dealt_anew(namesakes, old_values, new_values):
            self.namesakes = namesakes
            self._shared_names = {v.name for v in namesakes.values() if self.is_computed(v)}
            self._number_all()

    def reference(self, value: ir.Value) -> Hashable:
        return value.name if value.name in self._shared_names else self.number[value]

    def is_computed(self, value: ir.Value) -> bool:
        return value.producer() is not None and self._likeness.constant(value) is None

    def _were_dealt_anew(
        self,
        namesakes: dict[ir.Value, ir.Value],
        old_values: dict[str, ir.Value],
        new_values: dict[str, ir.Value],
    ) -> bool:
        """Whether a name went from one surviving value to another."""
        in_old = {self.number[value] for value in old_values.values()}
        in_new = {self.number[value] for value in new_values.values()}
        return any(
            self.number[new] != self.number[old]
            and self.number[new] in in_old
            and self.number[old] in in_new
            for new, old in namesakes.items()
            if self.is_computed(old)
        )

    def _number_all(self) -> None:
        for model in self._models:
            self._number(model.graph, depth=0)
            for function in model.functions.values():
                self._number(function.graph, depth=1)

    def _number(self, graph: ir.Graph, depth: int) -> None:
        for position, value in enumerate(graph.inputs):
            self._set(value, ("input", depth, position) if depth else ("input", value.name))
        for value in graph.initializers.values():
            if depth == 0 and self._is_default(value):
                self._set(value, ("input", value.name))
            elif not value.is_graph_input():
                self._set(value, self._likeness.constant(value))
        for node in graph:
            sources = [value for value in operands(node) if value is not None]
            for body in bodies_by_name(node):
                self._number(body, depth + 1)
                sources.extend(body.outputs)
            key = self._likeness.operator(node), tuple(map(self.reference, sources))
            for position, value in enumerate(node.outputs):
                self._set(value, self._likeness.constant(value) or (key, position))

    def _is_default(self, weight: ir.Value) -> bool:
        """Whether `weight` is an overridable input of the old model, even if it no longer is."""
        old = self._defaults.get(weight.name)
        if old is None or old.const_value is None or weight.const_value is None:
            return False
        return tensor_key(old.const_value) == tensor_key(weight.const_value)

    def _set(self, value: ir.Value, key: Hashable) -> None:
        self.number[value] = self._interned.setdefault(key, len(self._interned))


def _by_name(model: ir.Model) -> dict[str, ir.Value]:
    values = (value for graph in walk.graphs(model) for value in walk.values(graph))
    return {value.name: value for value in values if value.name}
