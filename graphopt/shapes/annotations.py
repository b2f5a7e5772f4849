"""Writing derived shapes into the model's annotations."""

from collections.abc import Callable

import onnx_ir as ir

from graphopt.shapes.facts import Facts
from graphopt.shapes.size import Dim, Size
from graphopt.shapes.symbols import declared_name

Declared = int | ir.SymbolicDim


def annotate(model: ir.Model, facts_of: Callable[[ir.Value], Facts]) -> None:
    input_names = {
        name
        for value in model.graph.inputs
        for dim in value.shape or ()
        if (name := declared_name(dim))
    }
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    for node in (node for graph in graphs for node in graph.all_nodes()):
        for value in node.outputs:
            if value.is_graph_output() and value.graph is model.graph:
                _annotate_output(value, facts_of(value), input_names)
            elif value.type is not None or value.shape is not None:
                _correct_inner(value, facts_of(value), input_names)


def _annotate_output(value: ir.Value, facts: Facts, input_names: set[str]) -> None:
    if value.type is None and facts.dtype is not None:
        value.type = ir.TensorType(facts.dtype)
    if facts.shape is None:
        return
    declared: list[Declared | None] = list(value.shape or ())
    if len(declared) != len(facts.shape):
        declared = [None] * len(facts.shape)
    pairs = zip(declared, facts.shape, strict=True)
    _set_shape(value, [_output_dim(old, dim, input_names) for old, dim in pairs])


def _output_dim(declared: Declared | None, dim: Dim, input_names: set[str]) -> Declared | None:
    """What to declare for `dim`: the old declaration, unless it is false or says nothing."""
    if isinstance(dim, int):
        return dim
    exact = _input_name(dim, input_names)
    name = None if declared is None else declared_name(declared)
    if name is not None and name not in input_names:
        return declared
    if exact is not None:
        return ir.SymbolicDim(exact)
    # A size that depends on data, or on a broadcast, may well be the one that is declared.
    if name is not None and ((name in dim.symbols and dim.atom) or not dim.symbols <= input_names):
        return declared
    is_free = not dim.symbols & input_names and all(atom.age for atom in dim.atoms)
    return declared if isinstance(declared, int) and declared >= 0 and is_free else None


def _correct_inner(value: ir.Value, facts: Facts, input_names: set[str]) -> None:
    """Keep only what is derived, since a runtime may plan its memory by these annotations."""
    if facts.dtype is not None and value.dtype != facts.dtype:
        value.type = ir.TensorType(facts.dtype)
    if facts.shape is not None:
        dims = [
            dim if isinstance(dim, int) else _input_name(dim, input_names) for dim in facts.shape
        ]
        _set_shape(value, dims)
    elif facts.dtype is not None and not value.is_graph_output():
        value.shape = None


def _input_name(size: Size, input_names: set[str]) -> str | None:
    name = min(size.symbols)
    is_symbol = size.atom is not None and size.atom.text in (name, repr(name))
    return name if is_symbol and name in input_names else None


def _set_shape(value: ir.Value, dims: "list[Declared | None] | list[int | str | None]") -> None:
    old = value.shape
    same_rank = old is not None and old.rank() == len(dims)
    denotations = (
        [old.get_denotation(axis) for axis in range(len(dims))] if old and same_rank else None
    )
    value.shape = ir.Shape(dims, denotations=denotations)
