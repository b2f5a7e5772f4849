"""Sizes and counts, as people write and read them."""

import re

from graphopt.base.errors import InputError

_PREFIXES = "kMGT"
_SIZE = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: str | int) -> int:
    """Bytes, from a number or from text such as 500kB, 1.5MB or 2GiB."""
    found = _SIZE.fullmatch(str(size))
    if found is None:
        raise InputError(f"cannot read the size {size!r}; write bytes, or 500kB, 1.5MB or 2GiB")
    number, prefix, binary = found.groups()
    power = _PREFIXES.lower().index(prefix.lower()) + 1 if prefix else 0
    return round(float(number) * int((1024 if binary else 1000) ** power))


def format_size(size: int) -> str:
    return with_prefix(size, "B")


def with_prefix(amount: float, unit: str) -> str:
    """Three digits and a decimal prefix, as in 12.3 MB."""
    for prefix in ("", *_PREFIXES):
        if amount < 999.5:
            return f"{amount:.3g} {prefix}{unit}"
        amount /= 1000
    return f"{amount:,.0f} P{unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else noun + 's'}"


def agreeing(text: str, count: int) -> str:
    """`text` with each [singular|plural] in the form that goes with `count`."""
    return re.sub(r"\[([\w ]*)\|([\w ]*)\]", r"\1" if count == 1 else r"\2", text)
