"""Putting nodes between a model's interface and the values that stood in it."""

import itertools
from collections.abc import Iterator

import onnx_ir as ir

from graphopt.files import walk


def take_place_of(inner: ir.Value, model: ir.Model) -> ir.Value:
    """A value with the name and place of `inner` in the interface. `inner` gets another name."""
    outer = ir.Value(
        name=inner.name,
        type=inner.type,
        shape=inner.shape,
        doc_string=inner.doc_string,
        metadata_props=dict(inner.metadata_props),
    )
    outer.meta.update(inner.meta)
    name = next(fresh_names(model, f"{inner.name}/inner"))
    for interface in (model.graph.inputs, model.graph.outputs):
        for position in [at for at, value in enumerate(interface) if value is inner]:
            interface[position] = outer
    inner.name = name
    return outer


def connect(
    outer: ir.Value, inner: ir.Value, op_type: str, attribute: ir.Attr, graph: ir.Graph
) -> None:
    """Compute the inner value from a new input, or a new output from the inner value."""
    source, result = (outer, inner) if outer.is_graph_input() else (inner, outer)
    graph.append(ir.Node("", op_type, [source], [attribute], outputs=[result]))


def fresh_names(model: ir.Model, stem: str) -> Iterator[str]:
    taken = {value.name for graph in walk.graphs(model) for value in walk.values(graph)}
    return (name for number in itertools.count() if (name := f"{stem}_{number}") not in taken)
