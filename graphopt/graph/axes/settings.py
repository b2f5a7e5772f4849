"""The axes that a node works along, counted from the front."""

from collections.abc import Iterable

from onnx_ir import Node, Value

from graphopt.graph.decline import Decline
from graphopt.graph.reader import Reader
from graphopt.graph.shapes.facts import static


def operand(node: Node, position: int = 0) -> Value:
    """An input that the operator requires."""
    if (value := optional_operand(node, position)) is None:
        raise Decline("a required input is missing")
    return value


def optional_operand(node: Node, position: int) -> Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def operands(node: Node) -> list[Value]:
    """The inputs that are given."""
    return [value for value in node.inputs if value is not None]


def numbers(rw: Reader, node: Node, name: str, position: int) -> tuple[int, ...] | None:
    """A list of integers that the node is given, even if by nodes that are yet to be folded."""
    given = optional_operand(node, position)
    known = static(rw.shapes.contents(given)) if given else None
    return known or rw.attribute(node, name)


def from_front(rw: Reader, axes: Iterable[int], value: Value) -> tuple[int, ...]:
    return tuple(axis if axis >= 0 else axis + rw.rank(value) for axis in axes)


def axis_of(rw: Reader, node: Node) -> int:
    return from_front(rw, [rw.attribute(node, "axis")], operand(node))[0]


def reduced_axes(rw: Reader, node: Node) -> tuple[int, ...]:
    if node.op_type in ("ArgMax", "ArgMin"):
        return (axis_of(rw, node),)
    if axes := rw.attribute(node, "axes"):
        return from_front(rw, axes, operand(node))
    if rw.attribute(node, "noop_with_empty_axes"):
        return ()
    return tuple(range(rw.rank(operand(node))))


def sliced_axes(rw: Reader, node: Node) -> tuple[int, ...]:
    if (axes := numbers(rw, node, "axes", 3)) is not None:
        return from_front(rw, axes, operand(node))
    if "starts" in node.attributes:
        return tuple(range(len(rw.attribute(node, "starts"))))
    count = rw.shape(operand(node, 1))[0]
    if not isinstance(count, int):
        raise Decline("the number of sliced axes is not known")
    return tuple(range(count))


def padding(rw: Reader, pad: Node) -> tuple[list[int], list[int]]:
    """What a Pad adds before and after every axis."""
    pads = numbers(rw, pad, "pads", 1) or ()
    if (axes := rw.attribute(pad, "axes")) is None:
        return list(pads[: len(pads) // 2]), list(pads[len(pads) // 2 :])
    rank = rw.rank(operand(pad))
    before, after = [0] * rank, [0] * rank
    for position, axis in enumerate(from_front(rw, axes, operand(pad))):
        before[axis], after[axis] = pads[position], pads[position + len(axes)]
    return before, after


def perm_of(rw: Reader, transpose: Node) -> tuple[int, ...]:
    perm = rw.attribute(transpose, "perm") or reversed(range(rw.rank(operand(transpose))))
    return tuple(perm)


def einsum_terms(equation: str) -> tuple[list[str], str]:
    """The labels of each operand and those of the result, with "." for an ellipsis."""
    given, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
        result = "." * ("." in given) + "".join(once)
    return given.split(","), result
