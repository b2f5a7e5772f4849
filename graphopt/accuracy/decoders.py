"""Telling from a model's ports whether it is a decoder."""

import onnx_ir as ir

from graphopt.accuracy.decoding import Decoder
from graphopt.accuracy.ranges import vocabulary
from graphopt.files.ports import name_of, required_inputs
from graphopt.graph.shapes import Shapes
from graphopt.interface.caches import find_caches


def decoder_of(model: ir.Model, shapes: Shapes) -> Decoder | None:
    inputs, outputs = required_inputs(model), list(model.graph.outputs)
    grown = {past: outputs.index(new) for past, new in find_caches(model, shapes).items()}
    if not grown or len(grown) == len(outputs):
        return None
    caches = {past.name or "": at for past, at in grown.items()}
    # Keys of an encoder's states are handed on unchanged, in the same order as the others.
    offsets = {at - inputs.index(past) for past, at in grown.items()}
    first = next(iter(grown))
    later = inputs[inputs.index(first) :] if len(offsets) == 1 else []
    for past, new in zip(later, outputs[grown[first] :], strict=False):
        if _is_like(past, first) and _is_like(new, first):
            caches.setdefault(past.name or "", outputs.index(new))
    # An encoder's mask is as long as its states, which no step extends.
    states = (each for each in inputs if each not in grown and len(each.shape or ()) > 2)
    lengths = {name_of(dim) for each in states for dim in (each.shape or ())[1:]}
    ids = max(inputs, key=vocabulary)
    lengths -= {None, *(name_of(dim) for each in (ids, *grown) for dim in each.shape or ())}
    masks = (each for each in inputs if each.shape and name_of(each.shape[-1]) in lengths)
    constant = [each.name or "" for each in masks]
    return Decoder(caches, first.name or "", ids.name if vocabulary(ids) else None, constant)


def _is_like(port: ir.Value, cache: ir.Value) -> bool:
    return port.type == cache.type and len(port.shape or ()) == len(cache.shape or ())
