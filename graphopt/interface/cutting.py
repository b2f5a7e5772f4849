"""Cuts a model down to what lies between some of its values."""

import difflib
from collections.abc import Iterable

import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.base.spelling import matches
from graphopt.files import walk
from graphopt.graph.builder import detach
from graphopt.graph.change import is_used
from graphopt.graph.shapes import Shapes

_SUGGESTIONS = 3


def typed_values(model: ir.Model, glob: str) -> list[ir.Value]:
    """The inputs and computed values whose names match, with the types that can be derived."""
    found = [value for name, value in _named_values(model).items() if matches(name, glob)]
    _declare(model, found)
    return found


def keep_outputs(model: ir.Model, names: Iterable[str]) -> None:
    """Make these values the outputs, in the order given, and drop what only fed the others."""
    graph = model.graph
    if not (kept := _values(model, names, "output")):
        choices = ", ".join(value.name or "" for value in graph.outputs)
        raise InputError(f"--outputs names no output; choose from: {choices}")
    graph.outputs.clear()
    graph.outputs.extend(kept)
    drop_unused_nodes(graph)


def start_at(model: ir.Model, names: Iterable[str]) -> None:
    """Make these values inputs. Old inputs stay only if something still needs them."""
    graph, starts = model.graph, []
    for value in _values(model, names, "value"):
        if value.is_graph_output():
            raise InputError(f"--start-at {value.name} is an output; choose an earlier value")
        if not value.is_graph_input():
            inner, value = value, ir.Value(name=value.name, type=value.type, shape=value.shape)
            inner.replace_all_uses_with(value)
            inner.name = f"{value.name}/unused"
        starts.append(value)
    drop_unused_nodes(graph)
    if unused := [value.name for value in starts if not value.uses()]:
        raise InputError(f"no output depends on '{unused[0]}' once it is cut; leave it out")
    others = [v for v in graph.inputs if v not in starts and is_used(v)]
    graph.inputs.clear()
    graph.inputs.extend([*starts, *others])


def _named_values(model: ir.Model) -> dict[str, ir.Value]:
    graph = model.graph
    values = (*graph.inputs, *(value for node in graph for value in node.outputs), *graph.outputs)
    return {value.name: value for value in values if value.name}


def _values(model: ir.Model, names: Iterable[str], kind: str) -> list[ir.Value]:
    known, values = _named_values(model), []
    for name in dict.fromkeys(names):
        if name not in known:
            raise InputError(f"there is no {kind} {name!r}{_instead(model, name, known)}")
        values.append(known[name])
    inner = [value for value in values if not (value.is_graph_output() or value.is_graph_input())]
    _declare(model, inner)
    if untyped := [value.name for value in inner if value.type is None]:
        raise InputError(f"the type of '{untyped[0]}' is not known; cut at a value next to it")
    return values


def _instead(model: ir.Model, name: str, known: dict[str, ir.Value]) -> str:
    if any(value.name == name for graph in walk.graphs(model)[1:] for value in walk.values(graph)):
        return " outside a body or a function; cut at a value of the main graph"
    of_node = [v.name for node in model.graph if node.name == name for v in node.outputs if v.name]
    close = of_node or difflib.get_close_matches(name, known, _SUGGESTIONS)
    if not close:
        outputs = ", ".join(value.name or "" for value in model.graph.outputs)
        return f"; the outputs are: {outputs}; `graphopt inspect --find '*'` lists all values"
    return f"; did you mean {' or '.join(map(repr, close))}?"


def _declare(model: ir.Model, values: Iterable[ir.Value]) -> None:
    """Sizes that the inputs have no name for stay unnamed."""
    shapes = Shapes(model)
    names = {str(dim) for value in model.graph.inputs for dim in value.shape or ()}
    for value in [value for value in values if not value.is_graph_input()]:
        if (dtype := shapes.dtype(value)) is not None:
            value.type = ir.TensorType(dtype)
        if (shape := shapes.shape(value)) is not None:
            value.shape = ir.Shape(
                dim if isinstance(dim, int) else dim.name if dim.name in names else None
                for dim in shape
            )


def drop_unused_nodes(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if not any(map(is_used, node.outputs)):
            detach([node])
            graph.remove(node)
