"""How the text of a flag is read. Each reader takes the flag's arguments, in order."""

import re
from collections.abc import Sequence
from typing import Any

from graphopt.base.errors import InputError
from graphopt.base.units import parse_size


class Unreadable(Exception):
    """An argument, and what to write instead if the flag's placeholder does not say."""


def each(arguments: Sequence[Any]) -> list[Any]:
    return list(arguments)


def names(arguments: Sequence[str]) -> list[str]:
    """Lists with commas."""
    parts = (part.strip() for argument in arguments for part in argument.split(","))
    return [part for part in parts if part]


def size(arguments: Sequence[str]) -> int:
    return parse_size(arguments[-1])


def layout(arguments: Sequence[str]) -> str:
    if (name := arguments[-1].lower()) not in ("nchw", "nhwc"):
        raise Unreadable(arguments[-1], "nhwc or nchw")
    return name


def settings(arguments: Sequence[str]) -> dict[str, str]:
    """One KEY=VALUE in each argument."""
    found = {}
    for argument in arguments:
        key, equals, setting = argument.partition("=")
        if not (equals and key.strip()):
            raise Unreadable(argument)
        found[key.strip()] = setting
    return found


def pairs(arguments: Sequence[str]) -> dict[str, str]:
    """KEY=VALUE, where a comma parts two pairs, but may also be in a name."""
    split = (names([text]) if text.count("=") > 1 else [text] for text in arguments)
    return settings([re.sub(r"\s*=\s*", "=", p).strip() for some in split for p in some])


def limits(arguments: Sequence[str]) -> dict[str, float] | float:
    """A number for all outputs, or OUTPUT=NUMBER."""
    found = {}
    for argument in arguments:
        glob, _, number = argument.rpartition("=")
        try:
            found[glob.strip() or "*"] = float(number)
        except ValueError:
            form = "a number with a point for decimals, or OUTPUT=NUMBER"
            raise Unreadable(argument, form) from None
    return found["*"] if list(found) == ["*"] else found


def dims(arguments: Sequence[str]) -> dict[str, int]:
    """NAME=N, or several of them with commas between."""
    found: dict[str, int] = {}
    for argument in arguments:
        for part in re.split(r"(?<=\d)\s*,(?=[^=]+=)", argument):
            name, _, number = (text.strip() for text in part.rpartition("="))
            if not name or not re.fullmatch(r"[0-9]{1,19}", number):
                raise Unreadable(argument, "NAME=N, as in batch=1")
            if found.setdefault(name, int(number)) != int(number):
                raise InputError(f"--dim gives '{name}' two sizes; keep one")
    return found


def shapes(arguments: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """INPUT=1,3,224,224 or INPUT=1x3x224x224. No name is "", the model's only input."""
    found: dict[str, tuple[int, ...]] = {}
    for argument in arguments:
        name, _, text = argument.rpartition("=" if "=" in argument else ":")
        text = text.strip().lstrip("[(").rstrip(",)]").strip()
        parts = re.split(r"\s*[,xX\u00d7*]\s*|\s+", text) if text else []
        if not all(re.fullmatch(r"[0-9]{1,19}", part) for part in parts):
            form = "INPUT=1,3,224,224 with a number for every size, or fix single sizes with --dim"
            raise Unreadable(argument, form)
        sizes = tuple(map(int, parts))
        if found.setdefault(name.strip(), sizes) != sizes:
            raise InputError(f"--shape gives '{name}' two shapes; keep one")
    return found
