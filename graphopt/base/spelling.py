"""How names are written and matched, and what is said of one that is not known."""

import difflib
import fnmatch
from collections.abc import Iterable


def operator_name(domain: str, op_type: str) -> str:
    return f"{domain}::{op_type}" if domain else op_type


def matches(name: str, glob: str) -> bool:
    """A name with brackets in it matches itself too."""
    return name == glob or fnmatch.fnmatchcase(name, glob)


def nearest(name: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(known), n=1)), None)


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Say that there is no such `kind`, and give the nearest name or else all of them."""
    names = list(known)
    if close := nearest(name, names):
        return f"there is no {kind} {name!r}; did you mean {close!r}?"
    return f"there is no {kind} {name!r}; the choices are: {', '.join(names) or 'none'}"
