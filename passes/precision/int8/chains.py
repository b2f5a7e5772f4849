"""Where values pass from one static Conv to the next without returning to float."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from graphopt import Decline, Node, Rewriter, Value
from graphopt.toolkit import operands

from ...common.uses import readers
from ..layers import Layer, follower

_UINT8_MAX_POOL_OPSET = 12


@dataclass(frozen=True, eq=False)
class Stage:
    """A Conv, Add or MaxPool that can read and write integers.

    output: its result, after any Relu or Clip, which saturation then performs.
    ceiling: the upper bound of that Clip.
    layer: None for an Add or MaxPool, which are called links.
    """

    node: Node
    inputs: tuple[Value, ...]
    output: Value
    ceiling: float = math.inf
    layer: Layer | None = None


class Chains:
    """The stages that `convs` and the links between them make, in the graph's order."""

    def __init__(self, rw: Rewriter, convs: Sequence[Layer]) -> None:
        self.by_node: dict[Node, Stage] = {}
        self.by_output: dict[Value, Stage] = {}
        layers = {layer.node: layer for layer in convs}
        for node in rw.model.graph.all_nodes():
            if layer := layers.get(node):
                self._add(Stage(node, (layer.x,), *_activated(rw, layer.output), layer))
            elif self._is_link(rw, node):
                is_add = node.op_type == "Add"
                result = _activated(rw, node.outputs[0]) if is_add else (node.outputs[0], math.inf)
                self._add(Stage(node, tuple(operands(node)), *result))
        self.links = [stage for stage in self.by_node.values() if stage.layer is None]
        self.links = self.links_between(convs)
        kept = {*self.links, *(self.by_node[node] for node in layers)}
        self.by_node = {node: stage for node, stage in self.by_node.items() if stage in kept}
        self.by_output = {stage.output: stage for stage in self.by_node.values()}

    def links_between(self, layers: Collection[Layer]) -> list[Stage]:
        """The links that get integers from `layers`, and hand them on to one of them."""
        stages = [self.by_node[layer.node] for layer in layers if layer.node in self.by_node]
        written = {stage.output for stage in stages}
        fed = []
        for link in self.links:
            if written.issuperset(link.inputs):
                written.add(link.output)
                fed.append(link)
        read = {stage.inputs[0] for stage in stages}
        needed = []
        for link in reversed(fed):
            if link.output in read:
                read.update(link.inputs)
                needed.append(link)
        return needed[::-1]

    def leaves(self, value: Value) -> bool:
        """Whether a stage writes `value`, and something other than a stage reads it."""
        nodes = readers(value)
        escapes = value.is_graph_output() or any(node not in self.by_node for node in nodes)
        return value in self.by_output and escapes

    def _add(self, stage: Stage) -> None:
        self.by_node[stage.node] = self.by_output[stage.output] = stage

    def _is_link(self, rw: Rewriter, node: Node) -> bool:
        if node.domain or node.op_type not in ("Add", "MaxPool") or rw.is_kept(node):
            return False
        if not all(v and v in self.by_output and v.graph is node.graph for v in node.inputs):
            return False
        if node.op_type == "MaxPool":
            return len(node.outputs) == 1 and rw.opset >= _UINT8_MAX_POOL_OPSET
        left, right = map(rw.shapes.shape, operands(node))
        return bool(left and right and len(left) == len(right) and left[1] == right[1])


def _activated(rw: Rewriter, value: Value) -> tuple[Value, float]:
    """`value` after a Relu or a Clip from zero, if one follows, and the upper bound."""
    node = follower(rw, value, "Relu", "Clip")
    if node is None or node.inputs[0] is not value:
        return value, math.inf
    if node.op_type == "Relu":
        return node.outputs[0], math.inf
    try:
        floor, ceiling = rw.attribute(node, "min"), rw.attribute(node, "max", math.inf)
    except Decline:
        return value, math.inf
    is_absorbed = floor == 0 and isinstance(ceiling, float) and ceiling > 0
    return (node.outputs[0], ceiling) if is_absorbed else (value, math.inf)
