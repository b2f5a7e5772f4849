"""Numbers for the values of two models, equal where the values are computed in the same way."""

from collections.abc import Hashable

import onnx_ir as ir

from graphopt.files import walk
from graphopt.graph.constants import constant_tensor
from graphopt.graph.value_table import ValueTable, tensor_key


class Numbering(ValueTable):
    """An input is referred to by name if both models have that name, so that an edit changes the
    numbers of its own values but not of all that follow. Names are ignored if they were dealt anew.
    """

    def __init__(self, old: ir.Model, new: ir.Model) -> None:
        super().__init__(old.opset_imports)
        self._models = old, new
        self.namesakes: dict[ir.Value, ir.Value] = {}
        self._shared_names: set[str | None] = set()
        for value in (*old.graph.inputs, *new.graph.inputs, *new.graph.initializers.values()):
            if stands_for_input(value, old.graph):
                self[value] = "input", value.name
        self._number_nodes()
        old_values, new_values = _by_name(old), _by_name(new)
        namesakes = {new_values[n]: old_values[n] for n in new_values if n in old_values}
        if not self._were_dealt_anew(namesakes, old_values, new_values):
            self.namesakes = namesakes
            self._shared_names = {v.name for v in namesakes.values() if is_computed(v)}
            self._number_nodes()

    def reference(self, value: ir.Value) -> Hashable:
        return value.name if value.name in self._shared_names else self[value]

    def _were_dealt_anew(
        self,
        namesakes: dict[ir.Value, ir.Value],
        old_values: dict[str, ir.Value],
        new_values: dict[str, ir.Value],
    ) -> bool:
        """Whether a name went from one surviving value to another."""
        in_old = {self[value] for value in old_values.values()}
        in_new = {self[value] for value in new_values.values()}
        return any(
            self[new] != self[old] and self[new] in in_old and self[old] in in_new
            for new, old in namesakes.items()
            if is_computed(old)
        )

    def _number_nodes(self) -> None:
        for model in self._models:
            for node in model.graph:
                self.add(node)
            for function in model.functions.values():
                self.add_body(function.graph, depth=1)


def stands_for_input(value: ir.Value, old: ir.Graph) -> bool:
    """An overridable weight of the old model counts as an input even where it no longer is."""
    if value.is_graph_input():
        return True
    weight = old.initializers.get(value.name or "")
    if weight is None or not weight.is_graph_input():
        return False
    tensors = weight.const_value, value.const_value
    return len({None if tensor is None else tensor_key(tensor) for tensor in tensors}) == 1


def is_computed(value: ir.Value) -> bool:
    return value.producer() is not None and constant_tensor(value) is None


def _by_name(model: ir.Model) -> dict[str, ir.Value]:
    return {value.name: value for value in walk.all_values(model) if value.name}
