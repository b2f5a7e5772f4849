"""What the standard says about an operator at an opset."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx


@dataclass(frozen=True)
class Signature:
    inputs: tuple[str, ...]
    input_types: tuple[str, ...]
    attribute_types: dict[str, Any]
    defaults: dict[str, Any]

    def type_of(self, position: int) -> str | None:
        """The type variable of an input; the last one repeats for variadic operators."""
        return self.input_types[min(position, len(self.inputs) - 1)] if self.inputs else None


@cache
def signature(op_type: str, domain: str, opset: int) -> Signature | None:
    """None if the operator is not standard, or not at this opset."""
    if not onnx.defs.has(op_type, opset, domain):
        return None
    schema = onnx.defs.get_schema(op_type, opset, domain)
    return Signature(
        inputs=tuple(formal.name for formal in schema.inputs),
        input_types=tuple(formal.type_str for formal in schema.inputs),
        attribute_types={name: formal.type for name, formal in schema.attributes.items()},
        defaults={
            name: _decoded(onnx.helper.get_attribute_value(formal.default_value))
            for name, formal in schema.attributes.items()
            if formal.default_value.type
        },
    )


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decoded, value))
    return value.decode() if isinstance(value, bytes) else value
