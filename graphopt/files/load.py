"""Loads a model from a file or from memory, without reading its weights."""

import os
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.files import external, formats, normalize, signatures, standins, validate, walk
from graphopt.files.external import Origin
from graphopt.files.skeleton import Skeleton, to_skeleton
from graphopt.files.tensors import SparseTensor
from graphopt.files.text import repair_strings

ModelSource = str | os.PathLike[str] | onnx.ModelProto | ir.Model


def load(source: ModelSource) -> ir.Model:
    """A new model, checked and normalized. `source` is never changed.

    Nodes are sorted, value names are unique over all scopes (an omitted output has the name ""),
    Constant nodes of graphs have become initializers, and an initializer that is also an input is
    one that the caller may override.
    """
    if isinstance(source, ir.Model):
        return from_skeleton(to_skeleton(source), Origin.of(source))
    if isinstance(source, onnx.ModelProto):
        return from_skeleton(Skeleton(deepcopy(source), []), Origin())
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"a {type(source).__name__} is not a model; pass a path or an onnx.ModelProto"
        )
    path = Path(source)
    try:
        proto, stamp = formats.read_model_file(path)
        repair_strings(proto)
        return from_skeleton(Skeleton(proto, []), Origin(path.absolute(), stamp))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def copy_of(model: ir.Model) -> ir.Model:
    """A copy of a loaded model, with the same tensors. Quicker than loading it again."""
    copy = model.clone()
    Origin.of(model).attach(copy)
    return copy


def from_skeleton(skeleton: Skeleton, origin: Origin) -> ir.Model:
    """Like `load`, for a skeleton, which is used up."""
    proto, weights = skeleton
    origin = replace(origin, data_files=dict(origin.data_files))
    in_order = _prepare(proto, weights)
    try:
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError) as error:
        raise validate.invalid(_root_cause(error)) from error
    walk.replace_tensors(model, lambda tensor: external.resolve(tensor, origin, weights))
    if not in_order:
        _sort(model)
    normalize.make_names_unique(model)
    origin.attach(model)
    return model


def _prepare(proto: onnx.ModelProto, weights: list[ir.TensorProtocol]) -> bool:
    """Check and normalize the message. Returns whether its nodes are in order."""
    validate.check_size(proto)
    bodies = walk.body_protos(proto)
    normalize.shorten_default_domain(proto, bodies)
    validate.check_versions(proto)
    signatures.check_nodes(proto)
    for body in bodies:
        standins.hide_maps(body)
        standins.hide_sparse(body, weights)
    orders = [validate.check_values(body) for body in (proto.graph, *proto.functions)]
    for tensor in walk.tensor_protos(proto):
        validate.check_tensor(tensor)
    validate.check_sparse([weight.proto for weight in weights if isinstance(weight, SparseTensor)])
    normalize.separate_weights_from_inputs(proto, bodies)
    for body in bodies:
        if isinstance(body, onnx.GraphProto):
            body.name = body.name or "graph"  # onnx.checker insists on one
            normalize.lift_constants(body)
    return all(orders)


def _sort(model: ir.Model) -> None:
    try:
        model.graph.sort()
        for function in model.functions.values():
            function.sort()
    except ValueError as error:
        raise validate.invalid("its graph has a cycle: a node depends on its own output") from error


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return " ".join(str(error).split())[:200]
