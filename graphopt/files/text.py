"""Text as editors and exporters on any system leave it."""

import codecs
from functools import cache
from typing import Any

import onnx
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message

from graphopt.base.errors import InputError

_FREE_TEXT = ("doc_string", "producer_name", "producer_version", "value")


def decode_text(data: bytes) -> str:
    """UTF-8, or UTF-16 with a byte-order mark; the mark is dropped and line ends become LF."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not UTF-8 text; save the file as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def mend_strings(model: onnx.ModelProto, serialized: bytes) -> None:
    """Escape stray bytes in a model's doc strings and metadata; refuse them in its names.

    Python's protobuf reads such strings, as bytes, but cannot write them again.
    """
    try:
        _strict_model_class().FromString(serialized)
    except DecodeError:
        _mend(model)


@cache
def _strict_model_class() -> Any:
    """ModelProto by the rules of proto3, whose parser checks UTF-8 far faster than a walk could."""
    file = descriptor_pb2.FileDescriptorProto.FromString(
        onnx.ModelProto.DESCRIPTOR.file.serialized_pb
    )
    file.syntax = "proto3"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("onnx.ModelProto"))


def _mend(message: Any) -> None:
    for field, content in message.ListFields():
        is_single = isinstance(content, Message | str | bytes | int | float)
        for item in [content] if is_single else content:
            if isinstance(item, Message):
                _mend(item)
            elif field.type == field.TYPE_STRING and isinstance(item, bytes):
                if field.name not in _FREE_TEXT:
                    raise InputError(
                        f"the name {item[:60]!r} is not UTF-8 text, so the file may be corrupt; "
                        "download or export it again"
                    )
                setattr(message, field.name, item.decode(errors="backslashreplace"))


def is_unicode(name: str) -> bool:
    """Python holds the bytes of a file name that is not UTF-8 as surrogates."""
    return not any("\ud800" <= character <= "\udfff" for character in name)
