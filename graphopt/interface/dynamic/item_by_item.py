"""A model that runs another on one item after the other: what a dynamic batch has to give."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from graphopt.files.load import load
from graphopt.graph.axes.settings import operand
from graphopt.graph.builder import Builder
from graphopt.graph.dataflow import upstream
from graphopt.graph.shapes import Shapes
from graphopt.interface.wrapping import fresh_names


def item_by_item(
    original: ir.Model, dynamic: ir.Model, axes: Mapping[str, int], name: str
) -> ir.Model:
    """A Scan over `original`, with the interface of `dynamic`. One item fills its fixed size."""
    model = load(original)
    graph, names = model.graph, fresh_names(model, "item")
    rw, inputs = Builder(model, Shapes(model)), list(model.graph.inputs)
    items, filled = {}, list(inputs)
    for position, value in enumerate(inputs):
        if (axis := axes.get(value.name or "")) is not None and value.shape is not None:
            sizes = [dim for at, dim in enumerate(value.shape) if at != axis]
            items[value] = ir.Value(name=next(names), type=value.type, shape=ir.Shape(sizes))
            fixed = value.shape[axis]
            single = rw.op.Unsqueeze(items[value], axes=[axis])
            filled[position] = rw.op.Concat(*[single] * int(str(fixed)), axis=axis)
    places = [
        next((at for at, dim in enumerate(value.shape or ()) if str(dim) == name), None)
        if value.shape is not None
        else 0
        for value in dynamic.graph.outputs
    ]
    # A Scan stacks only tensors, so a classifier's maps are made after it.
    whole = rw.inline(graph, filled)
    zips = [rw.producer(value, "ZipMap", domain="ai.onnx.ml") for value in whole]
    tensors = [operand(node) if node else value for node, value in zip(zips, whole, strict=True)]
    results = [
        rw.op.Identity(result) if place is None else rw.op.Gather(result, np.int64(0), axis=place)
        for result, place in zip(tensors, places, strict=True)
    ]
    for result, old, place in zip(results, graph.outputs, places, strict=True):
        # ONNX Runtime asks for these where it cannot infer them.
        if (dtype := rw.shapes.dtype(old)) and (shape := rw.shapes.shape(old)) is not None:
            rank = len(shape) - (place is not None)
            result.type, result.shape = ir.TensorType(dtype), ir.Shape([None] * rank)
    nodes, leaves = upstream(results, lambda value: value.graph is None)
    body = ir.Graph(list(items.values()), results, nodes=nodes, name="item")
    scan = rw.node(
        "Scan",
        *items,
        outputs=len(results),
        body=body,
        num_scan_inputs=len(items),
        scan_input_axes=[axes[value.name or ""] for value in items],
        scan_output_axes=[place or 0 for place in places],
    )
    outputs = [
        rw.op.Gather(each, np.int64(0)) if place is None else each
        for each, place in zip(scan.outputs, places, strict=True)
    ]
    outputs = [rw.copy(n, v).outputs[0] if n else v for n, v in zip(zips, outputs, strict=True)]
    outer, more = upstream(outputs, lambda value: value.graph is None)
    weights = [v for v in dict.fromkeys([*leaves, *more]) if v.graph is None and v.const_value]
    for value in (*weights, *(v for node in (*body.all_nodes(), *outer) for v in node.outputs)):
        value.name = "" if value.name == "" else next(names)
    graph.outputs.clear()
    graph.remove(list(graph))
    for weight in [v for v in graph.initializers.values() if not v.is_graph_input()]:
        del graph.initializers[weight.name or ""]
    for weight in weights:
        graph.register_initializer(weight)
    graph.extend(outer)
    graph.outputs.extend(outputs)
    for mine, theirs in zip(
        (*inputs, *outputs), (*dynamic.graph.inputs, *dynamic.graph.outputs), strict=True
    ):
        mine.name, mine.type, mine.shape = theirs.name, theirs.type, theirs.shape
    return load(model)
