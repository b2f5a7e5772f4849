"""Drafting the nodes of a replacement, outside any graph."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from graphopt.base.types import Array
from graphopt.files.tensors import tensor_of
from graphopt.graph.dataflow import nested
from graphopt.graph.decline import MissingOperator
from graphopt.graph.reader import Reader
from graphopt.graph.schemas import Signature
from graphopt.graph.shapes import Shapes

Input: TypeAlias = ir.Value | Array | np.generic | float | Sequence[float] | None


class Operators:
    """`rw.op.Conv(x, weight, group=2)` drafts a node and returns its first output."""

    def __init__(self, builder: "Builder", domain: str) -> None:
        self._builder, self._domain = builder, domain

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        draft = partial(self._builder.node, op_type, domain=self._domain)
        return lambda *inputs, **attributes: draft(*inputs, **attributes).outputs[0]


class Builder(Reader):
    """Drafts nodes and constants. Nothing reaches the model unless a rewrite is committed."""

    def __init__(self, model: ir.Model, shapes: Shapes) -> None:
        super().__init__(model, shapes)
        self.op = Operators(self, "")
        self._drafts: list[ir.Node] = []

    def domain(self, name: str) -> Operators:
        """Like `op`, for the operators of another domain."""
        return Operators(self, name)

    def node(
        self, op_type: str, /, *inputs: Input, domain: str = "", outputs: int = 1, **keywords: Any
    ) -> ir.Node:
        """Draft a node, or decline if the model's opset lacks the operator.

        Numbers and arrays become constants, of the type of the other operands where the operator
        ties them. A keyword becomes an input where the opset wants that (`axes`, `pads`, `min`),
        and is left out if it is None.
        """
        formal = self._signature(op_type, domain)
        if formal is None and not domain:
            raise MissingOperator(op_type, self.opset)
        operands = list(inputs)
        attributes = []
        for name, setting in keywords.items():
            if setting is None:
                continue
            if formal and name in formal.inputs:
                position = formal.inputs.index(name)
                operands += [None] * (position + 1 - len(operands))
                operands[position] = setting
            else:
                attributes.append(_attribute(name, setting, formal))
        while operands and operands[-1] is None:
            operands.pop()
        values = [self._operand(operands, at, formal) for at in range(len(operands))]
        return self._draft(ir.Node(domain, op_type, values, attributes, num_outputs=outputs))

    def copy(self, node: ir.Node, /, *inputs: Input, **changes: Any) -> ir.Node:
        """Draft a node like `node`, with other leading inputs and the given attributes changed."""
        attributes = {name: self._cloned(attr, {}) for name, attr in node.attributes.items()}
        copy = self.node(
            node.op_type,
            *inputs,
            *node.inputs[len(inputs) :],
            domain=node.domain,
            outputs=len(node.outputs),
            **(attributes | changes),
        )
        copy.overload = node.overload
        _omit_like(node, copy)
        return copy

    def inline(
        self,
        graph: ir.Graph,
        inputs: Sequence[ir.Value | None] = (),
        attributes: Mapping[str, ir.Attr] | None = None,
    ) -> list[ir.Value]:
        """Draft the nodes of `graph` on `inputs`, and return what stands for its outputs.

        For a function's graph, `attributes` are those of the call.
        """
        copies: dict[ir.Value, Any] = dict.fromkeys(graph.inputs)
        copies.update(zip(graph.inputs, inputs, strict=False))
        nodes = [self._draft(node) for node in self._cloned_nodes(graph, copies)]
        if attributes is not None:
            _bind_references(nodes, attributes)
        # The editor decides whether a constant is an initializer or a node in its new place.
        constants = {
            value: self.value(tensor)
            for node in nodes
            for value in node.outputs
            if (tensor := self.tensor(value)) is not None
        }
        for value, constant in constants.items():
            value.replace_all_uses_with(constant)
        outputs = (copies.get(output, output) for output in graph.outputs)
        return [constants.get(output, output) for output in outputs]

    def value(self, data: Input | ir.TensorProtocol) -> ir.Value:
        """Draft a constant. Python numbers become int64 or float32."""
        if isinstance(data, ir.Value):
            return data
        if isinstance(data, np.ndarray | np.generic | int | float | list | tuple):
            data = tensor_of(_default_array(data))
        if not hasattr(data, "tobytes"):
            raise TypeError(f"{type(data).__name__} is neither a value nor an array")
        return ir.Value(const_value=data)  # type: ignore[arg-type]

    def _operand(
        self, operands: Sequence[Input], at: int, formal: Signature | None
    ) -> ir.Value | None:
        operand = operands[at]
        if operand is None or isinstance(operand, ir.Value):
            return operand
        for position, other in enumerate(operands):
            tied = formal is not None and formal.type_of(position) == formal.type_of(at)
            if tied and isinstance(other, ir.Value) and (dtype := self.shapes.dtype(other)):
                return self.value(np.asarray(operand, dtype.numpy()))
        if formal and formal.type_of(at) == "tensor(int64)":
            return self.value(np.asarray(operand, np.int64))
        return self.value(operand)

    def _draft(self, node: ir.Node) -> ir.Node:
        self._drafts.append(node)
        return node

    def _cloned_nodes(self, graph: ir.Graph, copies: dict[ir.Value, Any]) -> list[ir.Node]:
        for weight in graph.initializers.values():
            copies.setdefault(weight, ir.Value(const_value=weight.const_value))
        nodes = []
        for node in graph:
            copy = ir.Node(
                node.domain,
                node.op_type,
                [None if value is None else copies.get(value, value) for value in node.inputs],
                [self._cloned(attribute, copies) for attribute in node.attributes.values()],
                overload=node.overload,
                num_outputs=len(node.outputs),
                name=node.name,
                doc_string=node.doc_string,
                metadata_props=dict(node.metadata_props),
            )
            _omit_like(node, copy)
            copies.update(zip(node.outputs, copy.outputs, strict=True))
            nodes.append(copy)
        return nodes

    def _cloned(self, attribute: ir.Attr, copies: dict[ir.Value, Any]) -> ir.Attr:
        if attribute.type is not ir.AttributeType.GRAPH or attribute.is_ref():
            return attribute
        body = attribute.as_graph()
        inputs = [ir.Value(type=value.type, shape=value.shape) for value in body.inputs]
        copies.update(zip(body.inputs, inputs, strict=True))
        nodes = self._cloned_nodes(body, copies)
        outputs = [copies[value] for value in body.outputs]
        for value, copy in zip(body.outputs, outputs, strict=True):
            copy.type, copy.shape = value.type, value.shape
        weights = [copies[value] for value in body.initializers.values()]
        for name, weight in zip(body.initializers, weights, strict=True):
            weight.name = name
        new_body = ir.Graph(inputs, outputs, nodes=nodes, initializers=weights, name=body.name)
        return ir.AttrGraph(attribute.name, new_body)


def detach(nodes: Sequence[ir.Node]) -> None:
    """Stop `nodes` from counting as consumers of what they read."""
    for node in nested(nodes):
        for position in range(len(node.inputs)):
            node.replace_input_with(position, None)


def _bind_references(nodes: Sequence[ir.Node], attributes: Mapping[str, ir.Attr]) -> None:
    for node in nested(nodes):
        for name, attribute in list(node.attributes.items()):
            if attribute.ref_attr_name is None:
                continue
            del node.attributes[name]
            if given := attributes.get(attribute.ref_attr_name):
                node.attributes[name] = ir.Attr(name, given.type, given.value)


def _omit_like(node: ir.Node, copy: ir.Node) -> None:
    for output, copied in zip(node.outputs, copy.outputs, strict=True):
        if output.name == "":
            copied.name = ""


def _default_array(data: Any) -> Array:
    if isinstance(data, np.ndarray | np.generic):
        return np.asarray(data)
    array = np.asarray(data)
    if array.dtype.kind == "f":
        return array.astype(np.float32 if array.size else np.int64)
    return array


def _attribute(name: str, setting: Any, formal: Signature | None) -> ir.Attr:
    if isinstance(setting, ir.Attr):
        return setting
    types = formal.attribute_types if formal else {}
    kind = ir.AttributeType(int(types[name])) if name in types else None
    if isinstance(setting, np.ndarray | np.generic):
        is_tensor = kind is ir.AttributeType.TENSOR
        setting = tensor_of(np.asarray(setting)) if is_tensor else setting.tolist()
    return ir.convenience.convert_attribute(name, setting, kind)
