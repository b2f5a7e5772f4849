"""A graph's `quantization_annotation`s, which name weights that no node needs to read."""

import onnx_ir as ir

from graphopt.files import walk

_KEY = "quant_parameter_tensor_names"  # where onnx-ir keeps them


class QuantizationNotes:
    """Remembers the weights that the annotations of `model` name."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        named = set(self._named())
        graphs = walk.graphs(model) if named else []
        weights = (item for graph in graphs for item in graph.initializers.items())
        self._weights = {name: value.const_value for name, value in weights if name in named}

    def restore_weights(self) -> None:
        """Bring back those that were removed while an annotation still names them."""
        if not self._weights:
            return
        present = {value.name for value in walk.all_values(self._model)}
        for name in dict.fromkeys(self._named()):
            if name in self._weights and name not in present:
                weight = ir.Value(name=name, const_value=self._weights[name])
                self._model.graph.register_initializer(weight)

    def _named(self) -> list[str]:
        values = walk.all_values(self._model)
        return [name for value in values for name in value.meta.get(_KEY, {}).values()]


def has_note(value: ir.Value) -> bool:
    return _KEY in value.meta


def pass_on_note(old: ir.Value, new: ir.Value) -> None:
    if has_note(old):
        new.meta[_KEY] = old.meta[_KEY]
