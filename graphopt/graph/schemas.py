"""What the standard says about an operator at an opset."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx


@dataclass(frozen=True)
class Signature:
    """`since` is the opset that brought this version of the operator."""

    since: int
    is_deprecated: bool
    inputs: tuple[str, ...]
    input_types: tuple[str, ...]
    output_types: tuple[str, ...]
    allowed_types: dict[str, frozenset[str]]
    is_heterogeneous: bool
    attribute_types: dict[str, Any]
    defaults: dict[str, Any]

    def type_of(self, position: int) -> str | None:
        """The type variable of an input; the last one repeats for variadic operators."""
        return self.input_types[min(position, len(self.inputs) - 1)] if self.inputs else None

    def takes_all_types_of(self, other: "Signature") -> bool:
        shared = self.allowed_types.keys() & other.allowed_types.keys()
        return all(self.allowed_types[name] >= other.allowed_types[name] for name in shared)


@cache
def signature(op_type: str, domain: str, opset: int) -> Signature | None:
    """None if the operator is not standard, or not at this opset."""
    if not onnx.defs.has(op_type, opset, domain):
        return None
    schema = onnx.defs.get_schema(op_type, opset, domain)
    return Signature(
        since=schema.since_version,
        is_deprecated=schema.deprecated,
        inputs=tuple(formal.name for formal in schema.inputs),
        input_types=tuple(formal.type_str for formal in schema.inputs),
        output_types=tuple(formal.type_str for formal in schema.outputs),
        allowed_types={
            each.type_param_str: frozenset(each.allowed_type_strs)
            for each in schema.type_constraints
        },
        is_heterogeneous=not all(each.is_homogeneous for each in (*schema.inputs, *schema.outputs)),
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
