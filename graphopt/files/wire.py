"""Edits a serialized model in protobuf's wire format, so that weights are never parsed or copied.

Reading swaps each large tensor's bytes for a reference to where they lie in the file. Writing swaps
references for the tensors themselves, which are then streamed.
"""

import itertools
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError

from graphopt.files import limits
from graphopt.files.tensors import SMALL_TENSOR_BYTES

# Locations of external data that no file can have, since they hold a NUL.
IN_MODEL_FILE = "\0in-model-file"  # the offset counts bytes of the model file
IN_LIST = "\0in-list"  # the offset is an index into a list of tensors

Piece = bytes | ir.TensorProtocol
_Buffer = bytes | mmap.mmap

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_MAX_DEPTH = 3 * limits.MAX_NESTING + 5  # a subgraph lies in an attribute in a node

# For each kind of message, the fields that can lead to a tensor.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}
# Lists of numbers or strings. A message that has one holds no raw data, and is slow to scan.
_LONG_LISTS = {"attribute": (7, 8, 9), "tensor": (5, 6, 7, 11)}
_TENSOR_HOLDERS = (
    onnx.AttributeProto.TENSOR,
    onnx.AttributeProto.TENSORS,
    onnx.AttributeProto.GRAPH,
    onnx.AttributeProto.GRAPHS,
)
_CHEAP_TO_PARSE = 1 << 16
_LEAST_ENTRY_BYTES = 2
# A few short messages cannot hold a flood. Only where there are many is the file read whole.
_SHORT = 32
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
# Packed floats are laid out exactly as raw data is.
_PACKED_FLOATS: dict[int, int] = {
    onnx.TensorProto.FLOAT_DATA_FIELD_NUMBER: onnx.TensorProto.FLOAT,
    onnx.TensorProto.DOUBLE_DATA_FIELD_NUMBER: onnx.TensorProto.DOUBLE,
}


class _Field(NamedTuple):
    number: int
    start: int
    payload: int
    end: int


def strip_weights(data: _Buffer) -> bytes:
    """The serialized model `data`, its large tensors turned into IN_MODEL_FILE references."""

    def may_hold_weight(kind: str, field: _Field) -> bool:
        size = field.end - field.payload
        if kind == "node" and SMALL_TENSOR_BYTES < size < _CHEAP_TO_PARSE:  # often just metadata
            node = onnx.NodeProto.FromString(data[field.payload : field.end])
            return any(attribute.type in _TENSOR_HOLDERS for attribute in node.attribute)
        return size > SMALL_TENSOR_BYTES

    editor = _Editor(data, may_hold_weight, lambda field: [_strip_tensor(data, field)])
    return b"".join(piece for piece in editor.edit() if isinstance(piece, bytes))


def embed_weights(data: bytes, weights: Sequence[ir.TensorProtocol]) -> list[Piece]:
    """The pieces of a file in which `weights` take the place of the IN_LIST references."""
    marker = IN_LIST.encode()

    def embed(field: _Field) -> list[Piece]:
        tensor = onnx.TensorProto.FromString(data[field.payload : field.end])
        index = list_index(tensor)
        if index is None:
            return [tensor.SerializeToString()]
        clear_reference(tensor)
        weight = weights[index]
        return [tensor.SerializeToString(), _header(_RAW_DATA, weight.nbytes), weight]

    def has_reference(_kind: str, field: _Field) -> bool:
        return data.find(marker, field.payload, field.end) >= 0

    return _Editor(data, has_reference, embed).edit()


def size_of(pieces: Sequence[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def set_reference(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    clear_reference(tensor)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def clear_reference(tensor: onnx.TensorProto) -> None:
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def list_index(tensor: onnx.TensorProto) -> int | None:
    """The index that an IN_LIST reference holds, or None for any other tensor."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    return int(entries["offset"]) if entries.get("location") == IN_LIST else None


class _Editor(NamedTuple):
    """Copies a model, entering only the `wanted` fields and replacing the tensors found there."""

    data: _Buffer
    wanted: Callable[[str, _Field], bool]
    edit_tensor: Callable[[_Field], list[Piece]]

    def edit(self) -> list[Piece]:
        return self._edit("model", _Field(0, 0, 0, len(self.data)), depth=0)

    def _edit(self, kind: str, message: _Field, depth: int) -> list[Piece]:
        if kind == "tensor":
            return self.edit_tensor(message)
        if depth > _MAX_DEPTH:
            limits.enforce("nested subgraphs", depth, limits.MAX_NESTING, "flatten the model")
        children = _CHILDREN[kind]
        pieces: list[Piece] = []
        copied = message.payload
        for field in _sized_fields(self.data, message, kind):
            if field.number in children and self.wanted(children[field.number], field):
                inner = self._edit(children[field.number], field, depth + 1)
                pieces += [self.data[copied : field.start], _header(field.number, size_of(inner))]
                pieces += inner
                copied = field.end
        return [*pieces, self.data[copied : message.end]]


def refuse_floods(data: _Buffer) -> None:
    """Refuse a flood of tiny messages, each of which would take a hundred times its size parsed."""
    waiting, steps = [("model", _Field(0, 0, 0, len(data)))], itertools.count()
    while waiting and len(data) > limits.MAX_ENTRIES * _LEAST_ENTRY_BYTES:
        kind, message = waiting.pop()
        for field in _sized_fields(data, message, kind):
            if next(steps) > limits.MAX_ENTRIES // _SHORT:
                return _count_in_bulk(bytes(data))
            child = _CHILDREN[kind].get(field.number)
            if child is not None and child in _CHILDREN and field.end - field.payload > _SHORT:
                waiting.append((child, field))
    return None


def _count_in_bulk(data: bytes) -> None:
    """Joined messages parse as one with all their fields, so each level takes one parse."""
    level, count = [("model", data)], 0
    for _ in range(_MAX_DEPTH):
        parts: dict[str, list[bytes]] = defaultdict(list)
        for kind, joined in level:
            message = _shallow_message().FromString(joined)
            for number, child in _CHILDREN[kind].items():
                count += len(found := getattr(message, f"field{number}"))
                what = "nodes, attributes and weights"
                limits.enforce(what, count, limits.MAX_ENTRIES, "split the model")
                if child in _CHILDREN and found:
                    parts[child].append(b"".join(found))
        level = [(kind, b"".join(each)) for kind, each in parts.items()]


@cache
def _shallow_message() -> Any:
    """A type of message that leaves its children as bytes."""
    described = descriptor_pb2.FileDescriptorProto(name="shallow.proto")
    fields = described.message_type.add(name="Shallow").field
    kinds = descriptor_pb2.FieldDescriptorProto
    for number in sorted({number for children in _CHILDREN.values() for number in children}):
        name = f"field{number}"
        fields.add(name=name, number=number, type=kinds.TYPE_BYTES, label=kinds.LABEL_REPEATED)
    return message_factory.GetMessages([described])["Shallow"]


def _strip_tensor(data: _Buffer, message: _Field) -> bytes:
    fields = [
        field
        for field in _sized_fields(data, message, "tensor")
        if field.number == _RAW_DATA or field.number in _PACKED_FLOATS
    ]
    if len(fields) == 1:
        number, start, payload, end = fields[0]
        tensor = onnx.TensorProto.FromString(
            data[message.payload : start] + data[end : message.end]
        )
        is_raw = number == _RAW_DATA or _PACKED_FLOATS[number] == tensor.data_type
        if is_raw and tensor.data_location == onnx.TensorProto.DEFAULT:
            set_reference(tensor, IN_MODEL_FILE, payload, end - payload)
            return bytes(tensor.SerializeToString())
    return data[message.payload : message.end]


def _sized_fields(data: _Buffer, message: _Field, kind: str) -> Iterator[_Field]:
    """The length-prefixed fields of a message, up to the first of its long lists."""
    long_lists = _LONG_LISTS.get(kind, ())
    position, count = message.payload, 0
    while position < message.end:
        start, count = position, count + 1
        if count > limits.MAX_ENTRIES:
            limits.enforce("entries in one graph", count, limits.MAX_ENTRIES, "split the model")
        tag, position = _read_varint(data, position, message.end)
        if tag >> 3 in long_lists:
            return
        wire_type = tag & 7
        if tag < 8 or wire_type not in (_VARINT, _FIXED64, _SIZED, _FIXED32):
            raise DecodeError(f"no protobuf field starts at byte {start:,}")
        if wire_type in (_FIXED64, _FIXED32):
            position += 8 if wire_type == _FIXED64 else 4
            continue
        number, position = _read_varint(data, position, message.end)
        if wire_type == _SIZED:
            if position + number > message.end:
                raise DecodeError(f"{position + number - message.end:,} bytes are missing")
            yield _Field(tag >> 3, start, position, position + number)
            position += number


def _read_varint(data: _Buffer, position: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while position < end and shift < 70:
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise DecodeError(f"a number is cut off at byte {position:,}")


def _header(number: int, length: int) -> bytes:
    return _varint(number << 3 | _SIZED) + _varint(length)


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
