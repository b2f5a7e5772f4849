"""Finding the node at which a runtime goes wrong, from ever shorter beginnings of the model."""

import bisect
from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir

from graphopt.files.load import copy_of
from graphopt.files.save import save
from graphopt.files.scratch import Scratch
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import reads
from graphopt.graph.shapes import Shapes
from graphopt.interface.cutting import drop_unused_nodes

Trouble = Callable[[ir.Model, Path], bool]


def first_faulty_node(model: ir.Model, scratch: Scratch, has_trouble: Trouble) -> ir.Node | None:
    """The node with which a beginning of `model` first has trouble.

    None if no beginning has; or if even one Identity has, which points to the model's header.
    """
    shapes = Shapes(model)
    nodes = _computing(model)

    def fails(count: int) -> bool:
        beginning, path = _beginning(model, shapes, count), scratch.file(".onnx")
        save(beginning, path)
        try:
            return has_trouble(beginning, path)
        finally:
            scratch.discard(path)

    count = bisect.bisect_left(range(len(nodes) + 1), True, key=fails)
    return nodes[count - 1] if 0 < count <= len(nodes) else None


def _computing(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph if constant_tensor(node.outputs[0]) is None]


def _beginning(model: ir.Model, shapes: Shapes, count: int) -> ir.Model:
    """The first `count` nodes. What none of them reads is an output, so that all are needed."""
    graph = (copy := copy_of(model)).graph
    pairs = list(zip(_computing(model), _computing(copy), strict=True))[:count]
    read = {value for _, node in pairs for value in reads(node)}
    graph.outputs.clear()
    for old_node, node in pairs:
        for old, value in zip(old_node.outputs, node.outputs, strict=True):
            if value not in read and (old.uses() or old.is_graph_output()):
                if (dtype := shapes.dtype(old)) is not None:
                    value.type = ir.TensorType(dtype)
                if value.shape is None and (shape := shapes.shape(old)) is not None:
                    value.shape = ir.Shape(dim if isinstance(dim, int) else None for dim in shape)
                graph.outputs.append(value)
    if not count and graph.inputs:
        first = graph.inputs[0]
        same = ir.Value(name=f"{first.name}/same", type=first.type, shape=first.shape)
        graph.append(ir.Node("", "Identity", [first], outputs=[same]))
        graph.outputs.append(same)
    drop_unused_nodes(graph)
    needed = {value for node in graph for value in reads(node)}
    for name in [name for name, value in graph.initializers.items() if value not in needed]:
        del graph.initializers[name]
    inputs = [value for value in graph.inputs if value in needed]
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    return copy
