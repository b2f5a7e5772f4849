"""Which nodes take part in the check of a rewrite.

Those that go and those that come; those that the rule looked at; and all that follows from shapes
and constants alone, since such values must be computed and never drawn at random.
"""

from dataclasses import dataclass

import onnx_ir as ir

from graphopt.graph.change import Change
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import Structure, nested, reads, reads_shape_only, upstream

_MAX_LINKING_NODES = 48


@dataclass(frozen=True)
class Region:
    """`witnesses` are further values that the old side must be able to compute."""

    inputs: list[ir.Value]
    old_nodes: list[ir.Node]
    old_outputs: list[ir.Value]
    new_nodes: list[ir.Node]
    new_outputs: list[ir.Value]
    witnesses: list[ir.Value]


class Regions:
    def __init__(self) -> None:
        self._structure = Structure()

    def of(self, change: Change) -> Region:
        bypassed = [node for value in change.replace if (node := value.producer()) is not None]
        inside = {*change.seen, *change.added, *change.downstream, *bypassed}
        removed = set(change.removed)
        # What dies only because its shape is no longer read has nothing to do with the rewrite.
        for node in change.removed:
            if node in inside and not reads_shape_only(node):
                inside.update(p for v in reads(node) if (p := v.producer()) in removed and p)
        region = self._around(change, inside)
        links = _links(region)
        return self._around(change, inside | links) if links else region

    def _around(self, change: Change, inside: set[ir.Node]) -> Region:
        def enter(value: ir.Value) -> bool:
            if constant_tensor(value) is not None:
                return False
            return value.producer() in inside or value in self._structure

        old_outputs, new_outputs = list(change.replace), list(change.replace.values())
        witnesses = [node.outputs[0] for node in change.downstream]
        old_nodes, old_leaves = upstream([*old_outputs, *witnesses], enter)
        new_nodes, new_leaves = upstream(new_outputs, enter)
        inputs = [
            v for v in dict.fromkeys([*old_leaves, *new_leaves]) if constant_tensor(v) is None
        ]
        return Region(inputs, old_nodes, old_outputs, new_nodes, new_outputs, witnesses)


def _read_as_data(nodes: list[ir.Node], outputs: list[ir.Value]) -> set[ir.Value | None]:
    inner = (node for node in nested(nodes) if not reads_shape_only(node))
    return {*outputs, *(value for node in inner for value in node.inputs)}


def _links(region: Region) -> set[ir.Node]:
    """Nodes that relate what only the new side reads to what the old side reads.

    A rule that walks the graph by itself may rest on nodes that it has not told us about.
    """
    old = _read_as_data(region.old_nodes, region.old_outputs)
    new = _read_as_data(region.new_nodes, region.new_outputs)
    if not any(value in new and value not in old for value in region.inputs):
        return set()
    inputs = set(region.inputs)
    links: set[ir.Node] = set()
    for start in region.inputs:
        if (start in old) != (start in new):
            links |= _nodes_between(start, inputs - {start})
    return links


def _nodes_between(start: ir.Value, sources: set[ir.Value]) -> set[ir.Node]:
    nearby = [node] if (node := start.producer()) else []
    for node in nearby:  # grows as it is read
        producers = (value.producer() for value in reads(node) if value not in sources)
        if len(nearby) < _MAX_LINKING_NODES:
            nearby.extend(p for p in producers if p is not None and p not in nearby)
    between: set[ir.Node] = set()
    for node in upstream([start], lambda value: value.producer() in nearby)[0]:
        if any(value in sources or value.producer() in between for value in reads(node)):
            between.add(node)
    return between
