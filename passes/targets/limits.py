"""Limits that targets put on the operators that are written for them."""

from collections.abc import Callable

from graphopt import Builder, DataType, Node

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
