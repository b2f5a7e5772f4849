"""Value numbering: equal numbers for values that are computed alike, whatever they are called."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from graphopt.base.types import Array
from graphopt.files.walk import bodies
from graphopt.graph.constants import FINGERPRINT_BYTES, constant_tensor, fingerprint, middle_bytes
from graphopt.graph.operators import COMMUTATIVE
from graphopt.graph.schemas import signature

_Kind = ir.AttributeType
_COMPARED_BYTES = 1 << 16


class ValueTable:
    """Numbers the values of one model, or of several at the same `opsets`.

    A constant is numbered by its data, and a value that was never added is like no other. With
    `by_fingerprint`, large weights are taken for equal if a few of their bytes are.
    """

    def __init__(self, opsets: Mapping[str, int], *, by_fingerprint: bool = False) -> None:
        self.keys: list[Hashable] = []
        self._opsets, self._by_fingerprint = opsets, by_fingerprint
        self._of_keys: dict[Hashable, int] = {}
        self._of_values: dict[ir.Value, int] = {}

    def intern(self, key: Hashable) -> int:
        """The place of `key` in `keys`."""
        number = self._of_keys.setdefault((type(key), key), len(self.keys))
        if number == len(self.keys):
            self.keys.append(key)
        return number

    def __getitem__(self, value: ir.Value) -> int:
        if value not in self._of_values:
            self[value] = self._constant(value) or value
        return self._of_values[value]

    def __setitem__(self, value: ir.Value, key: Hashable) -> None:
        self._of_values[value] = self.intern(key)

    def __contains__(self, value: ir.Value) -> bool:
        return value in self._of_values

    def add(self, node: ir.Node, depth: int = 0) -> int:
        """Number the outputs of `node` and the values in its bodies. Returns its own number."""
        sources = [value for value in operands(node) if value is not None]
        for body in bodies_by_name(node):
            self.add_body(body, depth + 1)
            sources.extend(body.outputs)
        references = list(map(self.reference, sources))
        commutes = node.op_type in COMMUTATIVE and len(references) == 2
        number = self.intern((self.operator(node), (frozenset if commutes else tuple)(references)))
        for position, value in enumerate(node.outputs):
            self[value] = self._constant(value) or (number, position)
        return number

    def add_body(self, body: ir.Graph, depth: int) -> None:
        for position, value in enumerate(body.inputs):
            self[value] = "argument", depth, position
        for node in body:
            self.add(node, depth)

    def reference(self, value: ir.Value) -> Hashable:
        """What stands for `value` in the numbers of the nodes that read it."""
        return self[value]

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

    def _constant(self, value: ir.Value) -> Hashable | None:
        if (tensor := constant_tensor(value)) is None:
            return None
        is_sampled = self._by_fingerprint and tensor.nbytes > _COMPARED_BYTES
        is_whole = not tensor.dtype.is_string() and tensor.nbytes <= FINGERPRINT_BYTES
        return fingerprint(value) if is_sampled or is_whole else tensor_key(tensor)


class Data:
    """A tensor's elements as a key. All are read only to tell it from one that looks the same."""

    def __init__(self, tensor: ir.TensorProtocol) -> None:
        self._tensor, self._hash = tensor, hash((tensor.dtype, tensor.size, middle_bytes(tensor)))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Data) or self._tensor.dtype != other._tensor.dtype:
            return False
        return self._tensor is other._tensor or np.array_equal(self._bits(), other._bits())

    def _bits(self) -> Array:
        array = self._tensor.numpy().ravel()
        return array.view(f"u{min(array.itemsize, 8)}") if array.dtype.kind not in "OSU" else array


def common_nodes(
    old: Iterable[ir.Node],
    new: Iterable[ir.Node],
    inputs: Iterable[tuple[str, ir.Value]],
    opsets: Mapping[str, int],
) -> set[ir.Node]:
    """The `old` nodes that `new` has too, on the same operands. `inputs` are those of both."""
    table = ValueTable(opsets, by_fingerprint=True)
    for name, value in inputs:
        table[value] = name
    in_new = set(map(table.add, new))
    return {node for node in old if table.add(node) in in_new}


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
    return tensor.shape.numpy(), Data(tensor)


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
