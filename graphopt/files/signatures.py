"""Refuses nodes that do not fit their operator's signature, so that rules may rely on it.

Operators that onnx does not know are left alone, and so are attributes that it does not know.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import onnx

from graphopt.base.errors import InputError
from graphopt.files import walk
from graphopt.files.validate import invalid

_SPARSE = (onnx.AttributeProto.SPARSE_TENSOR, onnx.AttributeProto.SPARSE_TENSORS)


class _Signature(NamedTuple):
    inputs: range
    outputs: range
    required_inputs: list[int]
    required_attributes: list[str]
    attribute_types: dict[str, int]


def check_nodes(model: onnx.ModelProto) -> None:
    imported = {opset.domain: opset.version for opset in model.opset_import}
    _check_body(model.graph, imported, in_function=False)
    for function in model.functions:
        own = {opset.domain: opset.version for opset in function.opset_import}
        _check_body(function, imported | own, in_function=True)


def _check_body(body: walk.Body, opsets: Mapping[str, int], in_function: bool) -> None:
    for node in body.node:
        if problem := _problem(node, opsets, in_function):
            raise invalid(f"{_label(node)} {problem}")
        for graph in walk.subgraphs(node):
            _check_body(graph, opsets, in_function)


def _problem(node: onnx.NodeProto, opsets: Mapping[str, int], in_function: bool) -> str | None:
    if not node.op_type:
        return "names no operator"
    if not node.domain and "" not in opsets:
        return "is a standard operator, but the model imports no standard opset"
    for attribute in node.attribute:
        if attribute.ref_attr_name and not in_function:
            return f"refers to the attribute '{attribute.ref_attr_name}' outside a function"
        if not attribute.type:
            return f"has an attribute '{attribute.name}' without a type"
        if attribute.type in _SPARSE and node.op_type != "Constant":
            raise InputError(
                f"{_label(node)} has the sparse attribute '{attribute.name}', which graphopt "
                "cannot keep; make it dense"
            )
    signature = _signature(node.domain, node.op_type, opsets.get(node.domain, 0))
    return _mismatch(node, signature) if signature else None


def _mismatch(node: onnx.NodeProto, signature: _Signature) -> str | None:
    if len(node.input) not in signature.inputs:
        return f"cannot have {len(node.input)} inputs"
    if len(node.output) not in signature.outputs:
        return f"cannot have {len(node.output)} outputs"
    for index in signature.required_inputs:
        if not node.input[index]:
            return f"lacks input {index}"
    types = {attribute.name: attribute.type for attribute in node.attribute}
    for name in signature.required_attributes:
        if name not in types:
            return f"lacks the attribute '{name}'"
    for name, found in types.items():
        if signature.attribute_types.get(name, found) != found:
            return f"has an attribute '{name}' of the wrong type"
    return None


@cache
def _signature(domain: str, op_type: str, version: int) -> _Signature | None:
    if not 0 < version < 2**31 or not onnx.defs.has(op_type, version, domain):
        return None
    schema = onnx.defs.get_schema(op_type, version, domain)
    attributes: Mapping[str, Any] = schema.attributes
    single = onnx.defs.OpSchema.FormalParameterOption.Single
    return _Signature(
        range(schema.min_input, schema.max_input + 1),
        range(schema.min_output, schema.max_output + 1),
        [index for index, formal in enumerate(schema.inputs) if formal.option == single],
        [name for name, attribute in attributes.items() if attribute.required],
        {name: int(attribute.type) for name, attribute in attributes.items()},
    )


def _label(node: onnx.NodeProto) -> str:
    return f"the {node.op_type} node '{node.name or next(iter(node.output), '')}'"
