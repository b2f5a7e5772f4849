"""Limits that targets put on the operators that are written for them."""

from collections.abc import Callable

from graphopt import Builder, DataType, Node
from graphopt.toolkit import is_used

Limit = Callable[[Builder, Node], str | None]


def element_types(*dtypes: DataType) -> Limit:
    """The first input has one of these types."""

    def limit(rw: Builder, node: Node) -> str | None:
        dtype = None if node.inputs[0] is None else rw.shapes.dtype(node.inputs[0])
        name = "unknown" if dtype is None else dtype.name.lower()
        return None if dtype in dtypes else f"{node.op_type} has no kernel for the type {name}"

    return limit


SINGLE_OR_HALF = element_types(DataType.FLOAT, DataType.FLOAT16)


def input_rank(rank: int) -> Limit:
    """The first input has this many axes."""

    def limit(rw: Builder, node: Node) -> str | None:
        shape = None if node.inputs[0] is None else rw.shapes.shape(node.inputs[0])
        fits = shape is not None and len(shape) == rank
        return None if fits else f"{node.op_type} takes only {rank}-D inputs"

    return limit


def at_most_inputs(count: int, reason: str) -> Limit:
    """No optional input after the first `count` is given."""
    return lambda _, node: reason if any(node.inputs[count:]) else None


def opset_up_to(opset: int, reason: str) -> Limit:
    return lambda rw, _: reason if rw.opset > opset else None


def attribute_is(name: str, *allowed: object) -> Limit:
    """The attribute is absent, or has one of these values."""

    def limit(_: Builder, node: Node) -> str | None:
        given = node.attributes.get(name)
        if given is None or given.is_ref():
            return None
        settings = given.value if isinstance(given.value, list | tuple) else [given.value]
        fits = all(setting in allowed for setting in settings)
        return None if fits else f"{node.op_type} does not take {name}={given.value}"

    return limit


def constant_input(position: int, name: str) -> Limit:
    def limit(rw: Builder, node: Node) -> str | None:
        is_computed = any(v and rw.tensor(v) is None for v in node.inputs[position : position + 1])
        return f"{node.op_type} needs its {name} as a constant" if is_computed else None

    return limit


def one_output(_: Builder, node: Node) -> str | None:
    is_more = any(map(is_used, node.outputs[1:]))
    return f"{node.op_type} gives only its first output" if is_more else None
