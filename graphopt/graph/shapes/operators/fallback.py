"""The onnx package's own inference, for the operators and cases that have no rule here."""

import onnx
import onnx_ir as ir

from graphopt.graph.shapes.facts import MAX_ELEMENTS, UNKNOWN, Facts
from graphopt.graph.shapes.operators.call import Call
from graphopt.graph.shapes.size import Dim


def infer_with_onnx(call: Call) -> list[Facts] | None:
    """The facts of the outputs, or None if onnx does not know the operator."""
    node = call.node
    try:
        schema = onnx.defs.get_schema(node.op_type, call.opset, node.domain)
    except onnx.defs.SchemaError:
        return None
    sizes: dict[str, Dim] = {}
    inputs = {f"in{index}": facts for index, facts in enumerate(call.inputs) if facts is not None}
    if any(facts.dtype is None and facts.container is None for facts in inputs.values()):
        return []
    proto = onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        input=[f"in{index}" if facts else "" for index, facts in enumerate(call.inputs)],
        output=[f"out{index}" for index in range(len(node.outputs))],
        attribute=map(ir.serde.serialize_attribute, call.attributes.values()),
    )
    types = {name: _type_proto(facts, sizes) for name, facts in inputs.items()}
    data = {
        name: onnx.numpy_helper.from_array(facts.constant.numpy())
        for name, facts in inputs.items()
        if facts.constant is not None and facts.constant.size <= MAX_ELEMENTS
    }
    opsets = [onnx.helper.make_opsetid(node.domain, call.opset)]
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            schema, proto, types, data, opset_imports=opsets
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return []
    return [_facts(call, inferred.get(name), sizes) for name in proto.output]


def _type_proto(facts: Facts, sizes: dict[str, Dim]) -> onnx.TypeProto:
    proto = onnx.TypeProto()
    if facts.container is not None:
        ir.serde.serialize_type_into(proto, facts.container)
    elif facts.dtype is not None:
        sizes.update({str(dim): dim for dim in facts.shape or ()})
        dims = [dim if isinstance(dim, int) else str(dim) for dim in facts.shape or ()]
        proto = onnx.helper.make_tensor_type_proto(
            facts.dtype, None if facts.shape is None else dims
        )
    return proto


def _facts(call: Call, proto: onnx.TypeProto | None, sizes: dict[str, Dim]) -> Facts:
    kind = None if proto is None else proto.WhichOneof("value")
    if proto is None or kind not in ("tensor_type", "sequence_type", "optional_type"):
        return UNKNOWN
    if kind != "tensor_type":
        if proto.sequence_type.elem_type.HasField("map_type"):
            return UNKNOWN
        return Facts(container=ir.serde.deserialize_type_proto_for_type(proto))
    tensor = proto.tensor_type
    dtype = ir.DataType(tensor.elem_type) if tensor.elem_type else None
    if not tensor.HasField("shape"):
        return Facts(dtype)
    dims: list[Dim | None] = [
        dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param)
        for dim in tensor.shape.dim
    ]
    return Facts(dtype, call.result(dims).shape)
