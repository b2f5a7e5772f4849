"""Gives a model's image inputs and outputs another layout, with a Transpose for each."""

import itertools
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.files import walk
from graphopt.files.feeds import SAMPLE_AXES
from graphopt.graph.images import FIRST, LAST, find_images

_CHANNEL_AXIS = {"nchw": FIRST, "nhwc": LAST}
_PERM_TO = {FIRST: (0, 3, 1, 2), LAST: (0, 2, 3, 1)}


def set_io_layout(model: ir.Model, layout: str) -> list[str]:
    """Make the images of the interface "nchw" or "nhwc". Returns the names of those that change."""
    images = find_images(model)
    if not images:
        raise InputError(
            f"--io-layout {layout}: no input or output of the model is a 4-D image; leave it out, "
            "or give an input of unknown rank its sizes with --shape"
        )
    wanted = _CHANNEL_AXIS[layout]
    changed = {value: axis for value, axis in images.items() if axis != wanted}
    names = [value.name or "" for value in changed]
    fresh_names = _fresh_names(model)
    for value, axis in changed.items():
        outer = _take_place_of(value, next(fresh_names), _PERM_TO[wanted], model.graph)
        if outer.is_graph_input():
            outer.meta[SAMPLE_AXES] = _PERM_TO[wanted]
            model.graph.append(_transpose(outer, value, _PERM_TO[axis]))
        else:
            model.graph.append(_transpose(value, outer, _PERM_TO[wanted]))
    model.graph.sort()
    return names


def _take_place_of(inner: ir.Value, name: str, perm: Sequence[int], graph: ir.Graph) -> ir.Value:
    """A permuted value that stands in the interface where `inner` did; `inner` gets `name`."""
    outer = ir.Value(
        name=inner.name,
        type=inner.type,
        shape=_permuted(inner.shape, perm),
        doc_string=inner.doc_string,
        metadata_props=dict(inner.metadata_props),
    )
    for interface in (graph.inputs, graph.outputs):
        for position in [at for at, value in enumerate(interface) if value is inner]:
            interface[position] = outer
    inner.name = name
    return outer


def _permuted(shape: ir.Shape | None, perm: Sequence[int]) -> ir.Shape | None:
    if shape is None or len(shape) != len(perm):
        return None
    denotations = [shape.get_denotation(axis) for axis in perm]
    return ir.Shape([shape[axis] for axis in perm], denotations=denotations)


def _transpose(source: ir.Value, result: ir.Value, perm: Sequence[int]) -> ir.Node:
    return ir.Node("", "Transpose", [source], [ir.AttrInt64s("perm", perm)], outputs=[result])


def _fresh_names(model: ir.Model) -> Iterator[str]:
    taken = {
        value.name
        for graph in walk.graphs(model)
        for values in (graph.inputs, graph.initializers.values(), *(n.outputs for n in graph))
        for value in values
    }
    return (name for number in itertools.count() if (name := f"image_{number}") not in taken)
