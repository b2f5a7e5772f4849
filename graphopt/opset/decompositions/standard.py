"""The decompositions that the standard itself gives, as function bodies."""

from typing import Any

import onnx
import onnx_ir as ir

from graphopt.graph.builder import Builder
from graphopt.graph.decline import Decline
from graphopt.opset.step import Outputs


def function_body(rw: Builder, node: ir.Node) -> Outputs:
    schema: Any = onnx.defs.get_schema(node.op_type, rw.opset)
    if schema.has_context_dependent_function:
        types = [_type_of(rw, value).SerializeToString() for value in node.inputs]
        call = ir.serde.serialize_node(node).SerializeToString()
        body = schema.get_context_dependent_function_with_opset_version(rw.opset, call, types)
    else:
        body = schema.get_function_with_opset_version(rw.opset)
    proto = onnx.FunctionProto.FromString(body)
    if not proto.node:
        raise Decline(f"the standard has no decomposition of it at opset {rw.opset}")
    # The body computes only those of the outputs that the node asks for.
    asked = [name for name, value in zip(proto.output, node.outputs, strict=False) if value.name]
    proto.output[:] = asked
    defaults = {
        name: ir.serde.deserialize_attribute(formal.default_value)
        for name, formal in schema.attributes.items()
        if formal.default_value.type
    }
    graph = ir.serde.deserialize_function(proto).graph
    results = iter(rw.inline(graph, node.inputs, defaults | dict(node.attributes)))
    return [next(results) if value.name else None for value in node.outputs]


def _type_of(rw: Builder, value: ir.Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    shape = rw.shapes.shape(value)
    dims = None if shape is None else [dim if isinstance(dim, int) else None for dim in shape]
    return onnx.helper.make_tensor_type_proto(rw.dtype(value), dims)
