"""Walks over everything of one kind in a model, subgraphs and local functions included."""

from collections.abc import Callable, Iterator

import onnx
import onnx_ir as ir

Body = onnx.GraphProto | onnx.FunctionProto


_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS


_WITH_BODIES = frozenset({"If", "Loop", "Scan", "SequenceMap"})


def bodies(node: ir.Node) -> list[ir.Graph]:
    """The graphs that `node` holds as attributes."""
    found: list[ir.Graph] = []
    if not node.domain and node.op_type not in _WITH_BODIES:
        return found
    for attribute in node.attributes.values():
        if attribute.type is _GRAPH and not attribute.is_ref():
            found.append(attribute.value)
        elif attribute.type is _GRAPHS and not attribute.is_ref():
            found.extend(attribute.value)
    return found


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH and not attribute.ref_attr_name:
            yield attribute.g
        elif attribute.type == onnx.AttributeProto.GRAPHS:
            yield from attribute.graphs


def body_protos(model: onnx.ModelProto) -> list[Body]:
    """The main graph, the functions and all their subgraphs, each after the one that holds it."""
    found: list[Body] = [model.graph, *model.functions]
    for body in found:  # grows as it is read
        for node in body.node:
            found.extend(subgraphs(node))
    return found


def tensor_protos(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Initializers and the tensors in attributes."""
    for body in body_protos(model):
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer
        for node in body.node:
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    yield attribute.t
                yield from attribute.tensors


def tops(model: ir.Model) -> list[ir.Graph]:
    """The main graph and the functions' graphs."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def graphs(model: ir.Model) -> list[ir.Graph]:
    """The main graph, the functions' graphs and all subgraphs, each after the one that holds it."""
    found = tops(model)
    for graph in found:  # grows as it is read
        for node in graph:
            found.extend(bodies(node))
    return found


def values(graph: ir.Graph) -> Iterator[ir.Value]:
    """The values that `graph` itself defines. An input with a default comes twice."""
    yield from graph.inputs
    yield from graph.initializers.values()
    for node in graph:
        yield from node.outputs


def all_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for graph in graphs(model) for node in graph]


def all_values(model: ir.Model) -> list[ir.Value]:
    return [value for graph in graphs(model) for value in values(graph)]


def replace_tensors(
    model: ir.Model, replace: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> None:
    """Put each initializer and each tensor in an attribute through `replace`, in a fixed order."""
    for graph in graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = replace(value.const_value)
        for node in graph:
            for name, attribute in tuple(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    tensor = replace(attribute.value)
                    node.attributes[name] = ir.AttrTensor(name, tensor, attribute.doc_string)
                elif attribute.type == ir.AttributeType.TENSORS and not attribute.is_ref():
                    tensors = [replace(tensor) for tensor in attribute.value]
                    node.attributes[name] = ir.AttrTensors(name, tensors, attribute.doc_string)
