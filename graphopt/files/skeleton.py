"""A model as a small protobuf message, with its large weights beside it rather than in it."""

from typing import NamedTuple

import onnx
import onnx_ir as ir

from graphopt.files import normalize, standins, walk, wire
from graphopt.files.tensors import SMALL_TENSOR_BYTES, SparseTensor

_FIRST_WITH_INTEGER_CONSTANTS = 9  # before it, only an initializer can hold them


class Skeleton(NamedTuple):
    """Each large tensor in `proto` is a reference: `wire.list_index` finds it in `weights`."""

    proto: onnx.ModelProto
    weights: list[ir.TensorProtocol]


def to_skeleton(model: ir.Model) -> Skeleton:
    """Serialize `model` without reading its weights."""
    weights: list[ir.TensorProtocol] = []

    def set_aside(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if _stays_inside(tensor):
            return tensor
        weights.append(tensor)
        return ir.ExternalTensor(
            wire.IN_LIST,
            len(weights) - 1,
            None,
            tensor.dtype,
            shape=ir.Shape(tensor.shape.numpy()),
            name=tensor.name or "",
            doc_string=tensor.doc_string,
            metadata_props=dict(tensor.metadata_props),
        )

    def put_back(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, ir.ExternalTensor) and tensor.location == wire.IN_LIST:
            return weights[tensor.offset or 0]
        return tensor

    try:
        walk.replace_tensors(model, set_aside)
        proto = ir.serde.serialize_model(model)
    finally:
        walk.replace_tensors(model, put_back)

    onnx.helper.set_model_props(proto, model.metadata_props)  # onnx-ir sorts them
    has_sparse = any(isinstance(weight, SparseTensor) for weight in weights)
    for body in walk.body_protos(proto):
        standins.restore_maps(body)
        if isinstance(body, onnx.GraphProto):
            if model.opset_imports.get("", 0) < _FIRST_WITH_INTEGER_CONSTANTS:
                normalize.lift_constants(body, outputs_too=True)
            _drop_needless_annotations(body)
        if has_sparse:
            standins.restore_sparse(body, weights)
    return Skeleton(proto, weights)


def _stays_inside(tensor: ir.TensorProtocol) -> bool:
    if isinstance(tensor, SparseTensor | ir.ExternalTensor):
        return False
    return tensor.dtype == ir.DataType.STRING or tensor.nbytes <= SMALL_TENSOR_BYTES


def _drop_needless_annotations(graph: onnx.GraphProto) -> None:
    """onnx-ir repeats the type and shape of every initializer, which only takes up room."""
    names = {tensor.name for tensor in graph.initializer}
    normalize.remove_if(
        graph.value_info,
        lambda info: info.name in names and not (info.doc_string or info.metadata_props),
    )
