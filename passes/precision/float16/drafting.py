"""A graph with some of its nodes in float16."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from graphopt import DataType, Node, Rewriter, Value
from graphopt.toolkit import operand

from ...common.cut import Link, Side, cheapest_inside
from .attention import MaskedAttention, mask_of
from .hazards import Hazards
from .unbounded import LARGEST

_HALF = DataType.FLOAT16
_HEAVY = ("Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "MultiHeadAttention")
_LEAST_WEIGHT = 1024


def weight_bytes(rw: Rewriter, node: Node) -> int:
    return sum(tensor.nbytes for tensor in map(rw.tensor, node.inputs) if tensor is not None)


def _guards_a_softmax(rw: Rewriter, node: Node) -> bool:
    """TensorRT builds no attention that has a Cast between its NaN guard and its product."""
    test = rw.producer(operand(node), "IsNaN") if node.op_type == "Where" else node
    return bool(test and test.op_type == "IsNaN" and rw.producer(operand(test), "Softmax"))


class Drafter:
    def __init__(self, rw: Rewriter, hazards: Hazards) -> None:
        self._rw, self._hazards = rw, hazards
        self._constants: dict[Value, Value] = {}

    def _constant(self, constant: Value) -> Value:
        """Made once, so that all its readers share it. Only a bound can be out of range."""
        if constant not in self._constants:
            array = np.asarray(self._rw.constant(constant))
            bounded = np.where(np.isfinite(array), array.clip(-LARGEST, LARGEST), array)
            self._constants[constant] = self._rw.value(bounded.astype(np.float16))
        return self._constants[constant]

    def stored(self, weights: Sequence[Value]) -> dict[Value, Value]:
        """A runtime folds these Casts as it loads the model, so they cost no time."""
        return {each: self._rw.op.Cast(self._constant(each), to=DataType.FLOAT) for each in weights}

    def with_fewest_casts(self, nodes: Sequence[Node]) -> list[Node]:
        """The nodes that gain from float16, and those of the others that spare a Cast."""
        hazards, nodes = self._hazards, self._hazards.in_whole_units(nodes)
        gaining = {node for node in nodes if self._gains(node)} or set(nodes)
        able = set(nodes)
        gaining |= able.intersection(node for unit in hazards.units for node in unit)

        def member(node: Node | None, is_port: bool) -> object:
            if not is_port or node not in able:
                return Side.OUTSIDE
            return Side.INSIDE if node in gaining else node

        def links() -> Iterator[Link]:
            ends = (v for node in nodes for v in (*node.inputs, *node.outputs) if v)
            for value in dict.fromkeys(ends):
                if self._rw.shapes.dtype(value) != DataType.FLOAT or self._rw.tensor(value):
                    continue
                source = value.producer()
                ports = hazards.ports.get(source) if source else None
                is_made = ports is not None and value.index() in ports.outputs
                members = [member(source, is_made), *[Side.OUTSIDE] * value.is_graph_output()]
                for node, at in value.uses():
                    if node.graph is not None:
                        is_read = node in able and at in hazards.ports[node].inputs
                        members.append(member(node, is_read and node.graph is value.graph))
                yield Link(members, 1)

        inside = cheapest_inside(links())
        return [node for node in nodes if node in gaining or node in inside]

    def converted(self, nodes: Collection[Node]) -> dict[Value, Value]:
        """What replaces the results that other nodes read, once `nodes` compute in float16."""
        replace = {}
        for graph in dict.fromkeys(node.graph for node in nodes):
            inside = dict.fromkeys(node for node in nodes if node.graph is graph)
            halves: dict[Value, Value] = {}
            wholes: dict[Value, Value] = {}
            attention = MaskedAttention(self._rw)
            for node in inside:
                ports, mask = self._hazards.ports[node], mask_of(node)
                mask = mask if mask in self._hazards.unbounded else None
                inputs = [
                    self._half(value, halves)
                    if value and at in ports.inputs and value is not mask
                    else value and wholes.get(value, value)
                    for at, value in enumerate(node.inputs)
                ]
                if mask is None:
                    results = self._copied(node, inputs, bool(ports.outputs))
                else:
                    results = attention.draft(node, inputs).outputs
                for at, new in enumerate(results):
                    old = node.outputs[at]
                    if at in ports.outputs:
                        halves[old], new = new, self._rw.op.Cast(new, to=DataType.FLOAT)
                    wholes[old] = new
                    if not self._rw.are_used_only_by([old], inside):
                        replace[old] = new
        return replace

    def _gains(self, node: Node) -> bool:
        rw = self._rw
        types = {rw.shapes.dtype(value) for value in (*node.inputs, *node.outputs) if value}
        is_border = node.op_type == "Cast" and _HALF in types
        is_heavy = node.op_type in _HEAVY or weight_bytes(rw, node) >= _LEAST_WEIGHT
        return is_border or is_heavy or _guards_a_softmax(rw, node)

    def _half(self, value: Value, halves: dict[Value, Value]) -> Value:
        if self._rw.tensor(value) is not None:
            return self._constant(value)
        if value not in halves:
            halves[value] = self._rw.op.Cast(value, to=_HALF)
        return halves[value]

    def _copied(self, node: Node, inputs: list[Value | None], gives_half: bool) -> Sequence[Value]:
        rw = self._rw
        changes: dict[str, object] = {}
        if node.op_type == "Cast" and inputs[0] is not None:
            wanted = _HALF if gives_half else rw.dtype(node.outputs[0])
            if wanted == _HALF and rw.shapes.dtype(inputs[0]) == _HALF:
                return [inputs[0]]
            changes = {"to": wanted}
        elif node.op_type == "ConstantOfShape":
            filling = rw.attribute(node, "value")
            changes = {"value": np.array([0] if filling is None else filling.numpy(), np.float16)}
        copy = rw.copy(node, *inputs, **changes)
        copy.name = node.name
        return copy.outputs
