"""Telling whether two nodes or constants are the same, whatever they are called."""

import hashlib
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from graphopt.files.walk import bodies
from graphopt.graph.constants import constant_tensor, fingerprint
from graphopt.graph.schemas import signature

_Kind = ir.AttributeType
_HASHED_BYTES = 1 << 16


class Likeness:
    """Gives equal keys to equal things, in any model. Each weight is read once."""

    def __init__(self, opsets: dict[str, int], *, by_fingerprint: bool = False) -> None:
        self._opsets, self._by_fingerprint = opsets, by_fingerprint
        self._constants: dict[ir.Value, Hashable] = {}

    def constant(self, value: ir.Value) -> Hashable | None:
        """The key of a constant's data; None for any other value."""
        if value not in self._constants:
            tensor = constant_tensor(value)
            if tensor is not None and self._by_fingerprint and tensor.nbytes > _HASHED_BYTES:
                self._constants[value] = fingerprint(value)
            else:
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
        taken = tuple(at for at, value in enumerate(node.outputs) if value.name != "")
        return node.op_identifier(), attributes, given, taken, len(node.outputs)


def common_nodes(
    old: Iterable[ir.Node],
    new: Iterable[ir.Node],
    old_inputs: Mapping[str, ir.Value],
    new_inputs: Mapping[str, ir.Value],
    opsets: dict[str, int],
) -> set[ir.Node]:
    """The `old` nodes that `new` has too, on the same operands. Large weights are only sampled."""
    likeness = Likeness(opsets, by_fingerprint=True)
    numbers: dict[Hashable, int] = {}
    keys: dict[ir.Value, Hashable] = {
        v: n for named in (old_inputs, new_inputs) for n, v in named.items()
    }

    def number(node: ir.Node, depth: int = 0) -> int:
        sources = [value for value in node.inputs if value is not None]
        for body in bodies_by_name(node):
            keys.update((value, (depth, at)) for at, value in enumerate(body.inputs))
            for inner in body:
                number(inner, depth + 1)
            sources.extend(body.outputs)
        key = likeness.operator(node), *(keys.get(v) or likeness.constant(v) or v for v in sources)
        found = numbers.setdefault(key, len(numbers))
        keys.update((value, ("output", found, at)) for at, value in enumerate(node.outputs))
        return found

    in_new = set(map(number, new))
    return {node for node in old if number(node) in in_new}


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
