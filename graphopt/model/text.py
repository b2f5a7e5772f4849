"""Decodes text files as editors on any system save them."""

import codecs

from graphopt.errors import InputError


def decode_text(data: bytes) -> str:
    """UTF-8, or UTF-16 with a byte-order mark; the mark is dropped and line ends become LF."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not UTF-8 text; save the file as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")
