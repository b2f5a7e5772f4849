"""The nodes behind a value that work place by place along one of its axes, and for it alone."""

from collections.abc import Callable
from typing import NamedTuple

from graphopt import Node, Rewriter, Value
from graphopt.toolkit import Axis, Crossing, Way, crossing_of, operand


class Member(NamedTuple):
    """`along` has the positions of the inputs that run along `axis`, and where each has it."""

    node: Node
    crossing: Crossing
    axis: Axis
    along: dict[int, int]


def cone(rw: Rewriter, reader: Node, at: int, admits: Callable[[Member], bool]) -> list[Member]:
    """Those behind the axis `at` of the first input of `reader`, each before its producers."""
    wanted = {(reader, 0): at}
    members: dict[Node, Member] = {}
    waiting = [operand(reader)]
    while waiting:
        value = waiting.pop()
        place, *others = {wanted.get(use) for use in value.uses() if use.node.graph}
        if place is None or others or value.is_graph_output():
            continue
        node = rw.producer(value)
        if node is None or node in members or node.graph is not rw.graph:
            continue
        if (member := _member(rw, node, place)) and admits(member):
            members[node] = member
            wanted.update({(node, position): own for position, own in member.along.items()})
            waiting += [operand(node, position) for position in member.along]
    return list(members.values())


def _member(rw: Rewriter, node: Node, at: int) -> Member | None:
    crossing, shape = crossing_of(rw, node), rw.shapes.shape(node.outputs[0])
    if not crossing or not shape or crossing.listed or any(v.name for v in node.outputs[1:]):
        return None
    if (axis := crossing.outputs[0][at]).way is not Way.PLACEWISE:
        return None
    along = {}
    for position, own in crossing.along(axis).items():
        if (length := rw.shape(operand(node, position))[own]) == shape[at]:
            along[position] = own
        elif length != 1:
            return None
    return Member(node, crossing, axis, along)


def redraft(
    rw: Rewriter,
    members: list[Member],
    source: Callable[[Value, int], Value],
    *,
    drops_axis: bool = False,
) -> Value:
    """Draft the cone on what `source` makes of each value that it reads, and of its axis."""
    results: dict[Value, Value] = {}
    sources: dict[tuple[Value, int], Value] = {}
    for node, crossing, axis, along in reversed(members):
        inputs = list(node.inputs)
        for position, own in along.items():
            if (value := operand(node, position)) not in results and (value, own) not in sources:
                sources[value, own] = source(value, own)
            inputs[position] = results.get(value) or sources[value, own]
        order = [each for each in crossing.inputs[0] if each is not axis or not drops_axis]
        results[node.outputs[0]] = rw.copy(node, *inputs, **crossing.renamed(order)).outputs[0]
    return results[members[0].node.outputs[0]]
