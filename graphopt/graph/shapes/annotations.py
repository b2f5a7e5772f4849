"""Writing derived shapes into the model's annotations."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from graphopt.files import walk
from graphopt.graph.dataflow import measured_for_a_resize, nested
from graphopt.graph.shapes.facts import Facts, Shape
from graphopt.graph.shapes.size import Dim, Size
from graphopt.graph.shapes.symbols import declared_name

Declared = int | str | None


def annotate(model: ir.Model, facts_of: Callable[[ir.Value], Facts]) -> None:
    input_dims = (dim for value in model.graph.inputs for dim in facts_of(value).shape or ())
    input_names = {name for dim in input_dims if isinstance(dim, Size) for name in dim.symbols}
    for value in measured_for_a_resize(nested(model.graph)):
        if value.type is None and (dtype := facts_of(value).dtype) is not None:
            value.type = ir.TensorType(dtype)
    for graph in walk.graphs(model):
        for value in (value for node in graph for value in node.outputs):
            if not value.is_graph_output():
                _correct_inner(value, facts_of, input_names)
            elif graph is model.graph:
                _annotate_output(value, facts_of(value), input_names)
            elif value.shape is not None:
                _correct_body_output(value, facts_of(value), input_names)


def _annotate_output(value: ir.Value, facts: Facts, input_names: set[str]) -> None:
    if value.type is None and facts.dtype is not None:
        value.type = ir.TensorType(facts.dtype)
    if facts.shape is not None:
        pairs = zip(_declared_like(value, facts.shape), facts.shape, strict=True)
        _set_shape(value, [_output_dim(old, dim, input_names) for old, dim in pairs])


def _output_dim(declared: Declared, dim: Dim, input_names: set[str]) -> Declared:
    """The best declaration of `dim`. A name that may be true is the user's, and is kept."""
    if isinstance(dim, int) or declared is None or _is_false(declared, dim, input_names):
        return _derived(dim, input_names)
    return declared


def _is_false(declared: Declared, dim: Dim, input_names: set[str]) -> bool:
    """Whether `declared` is known not to be `dim` at every size."""
    if declared is None or (isinstance(declared, str) and declared not in input_names):
        return False
    if isinstance(dim, int):
        return declared != dim
    if isinstance(declared, int):
        return not dim.symbols.isdisjoint(input_names)
    # An unnamed size, a broadcast or a bound may well equal the size that is named.
    is_named = all(_derived(Size.of(atom), input_names) for atom in dim.atoms)
    return is_named and dim.name != declared


def _correct_body_output(value: ir.Value, facts: Facts, input_names: set[str]) -> None:
    """Nothing is added, since a Loop that never runs shapes its results by these."""
    if facts.shape is not None:
        pairs = zip(_declared_like(value, facts.shape), facts.shape, strict=True)
        _set_shape(value, [None if _is_false(old, dim, input_names) else old for old, dim in pairs])


def _correct_inner(
    value: ir.Value, facts_of: Callable[[ir.Value], Facts], input_names: set[str]
) -> None:
    """Keep only what is derived, since a runtime may plan its memory by these annotations."""
    if value.type is None and value.shape is None:
        return
    facts = facts_of(value)
    if facts.dtype is None:
        return
    if value.dtype != facts.dtype:
        value.type = ir.TensorType(facts.dtype)
    if facts.shape is not None:
        _set_shape(value, [_derived(dim, input_names) for dim in facts.shape])
    elif (node := value.producer()) is not None and not node.domain:
        value.shape = None


def _derived(dim: Dim, input_names: set[str]) -> Declared:
    if isinstance(dim, int):
        return dim
    return declared_name(ir.SymbolicDim(dim.name)) if dim.name in input_names else None


def _declared(value: ir.Value) -> list[Declared]:
    return [
        dim if isinstance(dim, int) and dim >= 0 else declared_name(dim)
        for dim in value.shape or ()
    ]


def _declared_like(value: ir.Value, shape: Shape) -> Sequence[Declared]:
    declared = _declared(value)
    return declared if len(declared) == len(shape) else [None] * len(shape)


def _set_shape(value: ir.Value, dims: Sequence[Declared]) -> None:
    old, denotations = value.shape, None
    if old is not None and old.rank() == len(dims):
        denotations = [old.get_denotation(axis) for axis in range(len(dims))]
    value.shape = ir.Shape(dims, denotations=denotations)
