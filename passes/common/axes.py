"""The axes that a node works along, counted from the front."""

from collections.abc import Iterable

from graphopt import Decline, Node, Rewriter, Value


def operand(node: Node, position: int = 0) -> Value:
    """An input that the operator requires."""
    if (value := node.inputs[position]) is None:
        raise Decline("a required input is missing")
    return value


def from_front(rw: Rewriter, axes: Iterable[int], value: Value) -> tuple[int, ...]:
    return tuple(axis if axis >= 0 else axis + rw.rank(value) for axis in axes)


def axis_of(rw: Rewriter, node: Node) -> int:
    return from_front(rw, [rw.attribute(node, "axis")], operand(node))[0]


def reduced_axes(rw: Rewriter, node: Node) -> tuple[int, ...]:
    if node.op_type in ("ArgMax", "ArgMin"):
        return (axis_of(rw, node),)
    if axes := rw.attribute(node, "axes"):
        return from_front(rw, axes, operand(node))
    if rw.attribute(node, "noop_with_empty_axes"):
        return ()
    return tuple(range(rw.rank(operand(node))))


def sliced_axes(rw: Rewriter, node: Node) -> tuple[int, ...]:
    if (axes := rw.attribute(node, "axes")) is not None:
        return from_front(rw, axes, operand(node))
    if "starts" in node.attributes:
        return tuple(range(len(rw.attribute(node, "starts"))))
    count = rw.shape(operand(node, 1))[0]
    if not isinstance(count, int):
        raise Decline("the number of sliced axes is not known")
    return tuple(range(count))


def padding(rw: Rewriter, pad: Node) -> tuple[list[int], list[int]]:
    """What a Pad adds before and after every axis."""
    pads = rw.attribute(pad, "pads")
    if (axes := rw.attribute(pad, "axes")) is None:
        return list(pads[: len(pads) // 2]), list(pads[len(pads) // 2 :])
    rank = rw.rank(operand(pad))
    before, after = [0] * rank, [0] * rank
    for position, axis in enumerate(from_front(rw, axes, operand(pad))):
        before[axis], after[axis] = pads[position], pads[position + len(axes)]
    return before, after
