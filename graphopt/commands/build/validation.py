"""Holding a value from a configuration to a type."""

from typing import Any

from pydantic import TypeAdapter, ValidationError

_EXPECTED = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "string_type": "text",
    "dict_type": "a table",
    "float_type": "a number",
    "finite_number": "a finite number",
}


def validated(kind: Any, setting: Any) -> Any:
    """`setting`, or a ValueError that reads on from its key: "takes a number, not 'high'"."""
    try:
        TypeAdapter(kind).validate_python(setting, strict=True)
    except ValidationError as failure:
        # Of a union's complaints, one about an item says most: its container was right.
        error = max(failure.errors(), key=lambda each: each["input"] is not setting)
        place = "" if error["input"] is setting else " for each item"
        expected = _EXPECTED.get(error["type"], "a list")
        raise ValueError(f"takes {expected}{place}, not {error['input']!r}") from None
    return setting
