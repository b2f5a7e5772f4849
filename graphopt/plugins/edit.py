"""A plugin's own change to a model's interface."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field

import onnx


@dataclass(frozen=True, eq=False)
class Edit:
    """How new inputs and outputs map to the old. Plugins supply edits through `graphopt_edits`.

    inputs: for an old input, a model that computes it from the new inputs.
    outputs: for an old output, a model that computes the new outputs from it.
    apply: the edit itself, from a copy of the model to the new one. The result has to give what the
        original gives between the maps. Without it, the maps are simply attached.
    """

    name: str
    _: KW_ONLY
    inputs: Mapping[str, onnx.ModelProto] = field(default_factory=dict)
    outputs: Mapping[str, onnx.ModelProto] = field(default_factory=dict)
    apply: Callable[[onnx.ModelProto], onnx.ModelProto] | None = None
