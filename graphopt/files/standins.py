"""Stand-ins for what onnx-ir cannot hold, so that it is still there when the model is written.

A map type travels as an opaque type, and a sparse tensor as a `SparseTensor`.
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy

import onnx
import onnx_ir as ir

from graphopt.files import validate, wire
from graphopt.files.tensors import SparseTensor
from graphopt.files.walk import Body

_MAP_DOMAIN = "graphopt.map"


def hide_maps(body: Body) -> None:
    for type_proto in map(_innermost, _declared_types(body)):
        if type_proto.HasField("map_type"):
            encoded = type_proto.map_type.SerializeToString().hex()
            type_proto.opaque_type.domain = _MAP_DOMAIN
            type_proto.opaque_type.name = encoded


def restore_maps(body: Body) -> None:
    for type_proto in _declared_types(body):
        restore_map(type_proto)


def restore_map(type_proto: onnx.TypeProto) -> None:
    inner = _innermost(type_proto)
    if inner.HasField("opaque_type") and inner.opaque_type.domain == _MAP_DOMAIN:
        encoded = bytes.fromhex(inner.opaque_type.name)
        inner.map_type.MergeFromString(encoded)


def hide_sparse(body: Body, weights: list[ir.TensorProtocol]) -> None:
    """Turn sparse tensors into references to entries that are appended to `weights`."""

    def refer(tensor: onnx.TensorProto, sparse: onnx.SparseTensorProto, constant: bool) -> None:
        validate.check_tensor(sparse.values)
        tensor.name, tensor.data_type = sparse.values.name, sparse.values.data_type
        tensor.dims.extend(sparse.dims)
        wire.set_reference(tensor, wire.IN_LIST, len(weights), 0)
        weights.append(SparseTensor(deepcopy(sparse), from_constant=constant))

    if isinstance(body, onnx.GraphProto):
        for sparse in body.sparse_initializer:
            refer(body.initializer.add(), sparse, constant=False)
        body.ClearField("sparse_initializer")
    for attribute in _constant_attributes(body):
        if attribute.HasField("sparse_tensor"):
            refer(attribute.t, attribute.sparse_tensor, constant=True)
            attribute.ClearField("sparse_tensor")
            attribute.name, attribute.type = "value", onnx.AttributeProto.TENSOR


def restore_sparse(body: Body, weights: Sequence[ir.TensorProtocol]) -> None:
    """Write out the sparse tensors among `weights` where `body` refers to them."""

    def sparse_behind(tensor: onnx.TensorProto) -> SparseTensor | None:
        index = wire.list_index(tensor)
        weight = None if index is None else weights[index]
        return weight if isinstance(weight, SparseTensor) else None

    for attribute in _constant_attributes(body):
        if sparse := sparse_behind(attribute.t):
            attribute.CopyFrom(onnx.helper.make_attribute("sparse_value", sparse.proto))
    if isinstance(body, onnx.FunctionProto):
        return
    for position, tensor in reversed(list(enumerate(body.initializer))):
        if sparse := sparse_behind(tensor):
            if sparse.from_constant:
                node = onnx.helper.make_node(
                    "Constant", [], [tensor.name], sparse_value=sparse.proto
                )
                body.node.insert(0, node)
            else:
                body.sparse_initializer.insert(0, sparse.proto)
                body.sparse_initializer[0].values.name = tensor.name
            del body.initializer[position]


def _constant_attributes(body: Body) -> Iterator[onnx.AttributeProto]:
    for node in body.node:
        if node.op_type == "Constant" and not node.domain:
            yield from node.attribute


def _declared_types(body: Body) -> list[onnx.TypeProto]:
    interface = [*body.input, *body.output] if isinstance(body, onnx.GraphProto) else []
    return [info.type for info in (*interface, *body.value_info)]


def _innermost(type_proto: onnx.TypeProto) -> onnx.TypeProto:
    while (kind := type_proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        type_proto = getattr(type_proto, kind).elem_type
    return type_proto
