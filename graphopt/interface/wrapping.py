"""Putting nodes between a model's interface and the values that stood in it."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.base.spelling import unknown
from graphopt.base.types import Array
from graphopt.files import walk
from graphopt.files.feeds import FORMER_NAME, FROM_FORMER
from graphopt.files.ports import required_inputs
from graphopt.graph.change import is_draft
from graphopt.graph.dataflow import upstream

Promise = Callable[[Mapping[str, Array], Array], Array]
"""What an edit makes of an output, in NumPy, from the inputs and the original's output."""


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
    taken = {value.name for value in walk.all_values(model)}
    return (name for number in itertools.count() if (name := f"{stem}_{number}") not in taken)


def note_step(port: ir.Value, step: Callable[[Array], Array]) -> None:
    """Say how a sample for the former input becomes one for this."""
    port.meta[FROM_FORMER] = (*port.meta.get(FROM_FORMER, ()), step)


def map_port(model: ir.Model, inner: ir.Value, piece: ir.Model) -> list[ir.Value]:
    """Put `piece` before an input, or after an output. Its far side then is the interface."""
    graph, is_input = model.graph, inner.is_graph_input()
    interface = graph.inputs if is_input else graph.outputs
    ends = list(piece.graph.outputs), required_inputs(piece)
    near, far = ends if is_input else ends[::-1]
    if len(near) != 1:
        raise InputError(f"the map of '{inner.name}' has {len(near)} values for it; give it one")
    names = fresh_names(model, f"{inner.name}/map")
    for value in [v for v in walk.all_values(piece) if v not in far]:
        value.name = value.name and next(names)
    weights, nodes = list(piece.graph.initializers.values()), list(piece.graph)
    for ports in (piece.graph.inputs, piece.graph.outputs, piece.graph.initializers):
        ports.clear()
    piece.graph.remove(nodes)
    position = list(interface).index(inner)
    interface[position : position + 1] = far
    inner.name = next(names)
    (inner if is_input else near[0]).replace_all_uses_with(near[0] if is_input else inner)
    for weight in weights:
        graph.register_initializer(weight)
    for node in nodes:
        node.name = next(names)
    graph.extend(nodes)
    graph.sort()
    for domain, version in piece.opset_imports.items():
        model.opset_imports.setdefault(domain, version)
    return list(far)


def map_outputs(model: ir.Model, drafts: Mapping[ir.Value, ir.Value]) -> None:
    """Let each drafted value be the output from which it is computed, under that one's name."""
    graph, names = model.graph, fresh_names(model, "mapped")
    nodes, leaves = upstream(drafts.values(), is_draft)
    for constant in (leaf for leaf in leaves if is_draft(leaf)):
        assert constant.const_value is not None
        nodes.insert(0, ir.Node("", "Constant", [], [ir.AttrTensor("value", constant.const_value)]))
        constant.replace_all_uses_with(nodes[0].outputs[0])
    for node in nodes:
        node.name = node.outputs[0].name = next(names)
    graph.extend(nodes)
    for old, new in drafts.items():
        new.name, old.name = old.name, new.name
        new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
        graph.outputs[:] = [new if output is old else output for output in graph.outputs]


def rename_ports(model: ir.Model, names: Mapping[str, str]) -> None:
    """Inner values that have one of the new names make way."""
    ports = {value.name or "": value for value in (*model.graph.inputs, *model.graph.outputs)}
    for old, new in names.items():
        if old not in ports:
            raise InputError(unknown("input or output", old, ports))
        if not new.strip():
            raise InputError(f"--rename {old}= gives no name; write OLD=NEW")
    result = Counter(names.get(name, name) for name in ports)
    if repeated := [name for name, count in result.items() if count > 1]:
        raise InputError(f"--rename would give two ports the name '{repeated[0]}'; choose another")
    spare = fresh_names(model, "renamed")
    for value in walk.all_values(model):
        if value.name in names or value.name in names.values():
            value.name = next(spare)
    for old, new in names.items():
        ports[old].name = new
        ports[old].meta[FORMER_NAME] = old
