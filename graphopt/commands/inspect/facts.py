"""What a model holds."""

from dataclasses import dataclass

import onnx_ir as ir

from graphopt.commands.inspect.advice import Advice, advise
from graphopt.commands.inspect.cost import Cost, arithmetic_cost
from graphopt.files import walk
from graphopt.files.ports import describe
from graphopt.files.save import size_on_disk
from graphopt.report.data import Summary

_LARGEST_WEIGHTS = 8


@dataclass(frozen=True)
class Port:
    name: str
    type: str
    has_default: bool


@dataclass(frozen=True)
class Weight:
    name: str
    type: str
    elements: int
    bytes: int
    used_by: list[str]


@dataclass(frozen=True)
class Inspection:
    producer: str
    ir_version: int
    opsets: dict[str, int]
    summary: Summary
    inputs: list[Port]
    outputs: list[Port]
    parameters: int
    weight_bytes: int
    largest_weights: list[Weight]
    cost: Cost
    advice: list[Advice]


def inspect_model(model: ir.Model, *, with_advice: bool = True) -> Inspection:
    weights = [
        _weight(value, value.const_value)
        for graph in walk.graphs(model)
        for value in graph.initializers.values()
        if value.const_value is not None
    ]
    return Inspection(
        producer=" ".join(filter(None, [model.producer_name, model.producer_version])),
        ir_version=model.ir_version,
        opsets={domain or "ai.onnx": version for domain, version in model.opset_imports.items()},
        summary=Summary.of(model, size_on_disk(model)),
        inputs=list(map(_port, model.graph.inputs)),
        outputs=list(map(_port, model.graph.outputs)),
        parameters=sum(weight.elements for weight in weights),
        weight_bytes=sum(weight.bytes for weight in weights),
        largest_weights=sorted(weights, key=lambda weight: -weight.bytes)[:_LARGEST_WEIGHTS],
        cost=arithmetic_cost(model),
        advice=advise(model) if with_advice else [],
    )


def _port(value: ir.Value) -> Port:
    return Port(
        value.name or "", describe(value), value.is_graph_input() and value.is_initializer()
    )


def _weight(value: ir.Value, tensor: ir.TensorProtocol) -> Weight:
    users = sorted({node.op_type for node in value.consumers()})
    return Weight(value.name or "", describe(value), tensor.size, tensor.nbytes, users)
