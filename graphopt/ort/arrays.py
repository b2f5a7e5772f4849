"""Arrays that pass between processes: small ones by value, large ones by their place in a file."""

import functools
import itertools
import math
import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphopt.base.types import Array

Shape: TypeAlias = tuple[int, ...]
Stored: TypeAlias = Any
"""An array, a `Mapped`, or what else ONNX Runtime takes and gives: a list, a dict or None."""
Feeds: TypeAlias = Mapping[str, Stored]

INLINE_BYTES = 16 << 10
END_OF_SHAPE = -1
_ALIGNMENT = 64


class Mapped(NamedTuple):
    path: str
    offset: int
    dtype: np.dtype[Any]
    shape: Shape


def fetch(stored: Stored) -> Any:
    if not isinstance(stored, Mapped):
        return stored
    if stored.offset % stored.dtype.itemsize:
        flat = np.fromfile(stored.path, stored.dtype, math.prod(stored.shape), offset=stored.offset)
        return flat.reshape(stored.shape)
    return np.asarray(np.memmap(stored.path, stored.dtype, "r", stored.offset, stored.shape))


def fetch_all(samples: Iterable[Feeds]) -> list[dict[str, Any]]:
    """Each mapping keeps a file open, and so all arrays from one file share theirs."""
    mapping = functools.cache(lambda path: np.memmap(path, np.uint8, "r"))

    def view(item: Stored) -> Any:
        if not isinstance(item, Mapped) or item.offset % item.dtype.itemsize:
            return fetch(item)
        return np.ndarray(item.shape, item.dtype, mapping(item.path), item.offset)

    return [{name: view(item) for name, item in feeds.items()} for feeds in samples]


def store(content: Any, path: Path) -> Stored:
    """Append `content` to a file beside `path` if it is a large array of numbers."""
    if not is_numeric(content) or content.nbytes <= INLINE_BYTES:
        return content
    # Two threads that shared a file would each take its end for their own offset.
    path = path.with_name(f"{path.name}.{os.getpid()}.{threading.get_ident()}")
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        offset = file.tell()
        file.write(np.ascontiguousarray(content).view(np.uint8).data)
    return Mapped(str(path), offset, content.dtype, content.shape)


def size_of(stored: Stored) -> int:
    """The bytes in an array, wherever it lies, or in a list of them."""
    if isinstance(stored, np.ndarray | Mapped):
        return math.prod(stored.shape) * stored.dtype.itemsize
    return sum(map(size_of, stored)) if isinstance(stored, list) else 0


def shapes_of(feeds: Feeds) -> dict[str, Shape]:
    """Of the inputs that are tensors."""
    return {name: tuple(item.shape) for name, item in feeds.items() if hasattr(item, "shape")}


def split_shapes(joined: Array) -> list[Shape]:
    """The shapes in a list of sizes in which `END_OF_SHAPE` follows each."""
    sizes, ends = joined.tolist(), np.flatnonzero(joined == END_OF_SHAPE).tolist()
    return [tuple(sizes[before + 1 : end]) for before, end in itertools.pairwise([-1, *ends])]


def is_numeric(content: Any) -> bool:
    return is_narrow(content) or (isinstance(content, np.ndarray) and content.dtype.kind in "fiub")


def is_float(content: Any) -> bool:
    return isinstance(content, np.ndarray) and issubclass(content.dtype.type, np.floating)


def is_narrow(content: Any) -> bool:
    """Whether it is an array, or a dtype, of bfloat16, float8, int4 or the like."""
    dtype = content.dtype if isinstance(content, np.ndarray) else content
    return isinstance(dtype, np.dtype) and dtype.type.__module__ == "ml_dtypes"
