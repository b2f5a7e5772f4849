"""Telling whether two nodes or constants are the same, whatever they are called."""

import hashlib
from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir

from graphopt.files.walk import bodies
from graphopt.graph.constants import constant_tensor
from graphopt.graph.schemas import signature

_Kind = ir.AttributeType


class Likeness:
    """Gives equal keys to equal things, in any model. Each weight is read once."""

    def __init__(self, opsets: dict[str, int]) -> None:
        self._opsets = opsets
        self._constants: dict[ir.Value, Hashable] = {}

    def constant(self, value: ir.Value) -> Hashable | None:
        """The key of a constant's data; None for any other value."""
        if value not in self._constants:
            tensor = constant_tensor(value)
            self._constants[value] = None if tensor is None else tensor_key(tensor)
        return self._constants[value]

    def operator(self, node: ir.Node) -> Hashable:
        """All that decides what `node` computes, except its inputs and what is in its bodies."""
        formal = signature(node.op_type, node.domain, self._opsets.get(node.domain, 1))
        defaults = formal.defaults if formal else {}
        attributes = tuple(
            (name, key)
            for name, attribute in sorted(node.attributes.items())
            if (key := _attribute_key(attribute)) != defaults.get(name)
        )
        given = tuple(value is not None for value in operands(node))
        taken = tuple(at for at, value in enumerate(node.outputs) if value.name)
        return node.op_identifier(), attributes, given, taken, len(node.outputs)


def operands(node: ir.Node) -> Sequence[ir.Value | None]:
    """The inputs of `node`, without the omitted ones at the end."""
    inputs = list(node.inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    return inputs


def bodies_by_name(node: ir.Node) -> list[ir.Graph]:
    """The bodies of `node`, in an order that does not depend on that of its attributes."""
    if not (found := bodies(node)):
        return found
    held = [attribute.value for _, attribute in sorted(node.attributes.items())]
    flat = [item for value in held for item in (value if isinstance(value, tuple) else [value])]
    return [item for item in flat if isinstance(item, ir.Graph)]


def tensor_key(tensor: ir.TensorProtocol) -> Hashable:
    if tensor.dtype.is_string():
        return tensor.dtype, tensor.shape.numpy(), tuple(tensor.numpy().flat)
    return tensor.dtype, tensor.shape.numpy(), hashlib.sha256(tensor.tobytes()).digest()


def _attribute_key(attribute: ir.Attr) -> Hashable:
    if attribute.is_ref():
        return "reference", attribute.ref_attr_name
    value = attribute.value
    match attribute.type:
        case _Kind.FLOAT:
            return float(np.float32(value)) if value == value else "nan"
        case _Kind.FLOATS:
            return np.array(value, np.float32).tobytes()
        case _Kind.INT | _Kind.STRING:
            return value  # type: ignore[no-any-return]
        case _Kind.INTS | _Kind.STRINGS:
            return tuple(value)
        case _Kind.TENSOR:
            return tensor_key(value)
        case _Kind.TENSORS:
            return tuple(map(tensor_key, value))
        case _Kind.GRAPH:
            return len(value.inputs), len(value.outputs)
        case _Kind.GRAPHS:
            return tuple((len(graph.inputs), len(graph.outputs)) for graph in value)
    return repr(value)
