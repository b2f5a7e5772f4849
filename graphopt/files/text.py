"""Text as editors and exporters on any system leave it."""

import io
import json
from typing import Any

from google.protobuf.message import Message

from graphopt.base.errors import InputError

_FREE_TEXT = ("doc_string", "producer_name", "producer_version", "value")


def decode_text(data: bytes) -> str:
    """Unicode text without its byte-order mark, and with LF for every line end."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not UTF-8 text; save the file as UTF-8") from error


def repair_strings(message: Any) -> None:
    """Escape stray bytes in a model's doc strings and metadata; refuse them in its names.

    Python's protobuf reads such strings, as bytes, but cannot write them again.
    """
    for field, content in message.ListFields():
        if field.type == field.TYPE_MESSAGE:
            for item in [content] if isinstance(content, Message) else content:
                repair_strings(item)
        elif field.type == field.TYPE_STRING and not isinstance(content, str):
            for item in [content] if isinstance(content, bytes) else content:
                if isinstance(item, str):
                    continue
                if field.name not in _FREE_TEXT:
                    raise InputError(
                        f"the name {item[:60]!r} is not UTF-8 text, so the file may be corrupt; "
                        "download or export it again"
                    )
                setattr(message, field.name, item.decode(errors="backslashreplace"))


def is_unicode(name: str) -> bool:
    """Python holds the bytes of a file name that is not UTF-8 as surrogates."""
    return not any("\ud800" <= character <= "\udfff" for character in name)
