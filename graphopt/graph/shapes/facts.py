"""What is known about one value."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from graphopt.graph.shapes.size import Dim, Size, complexity

Shape: TypeAlias = tuple[Dim, ...]
# An array of objects: each is a Dim, or None where the element depends on data.
Elements: TypeAlias = npt.NDArray[Any]

MAX_ELEMENTS = 64
_MAX_CONSTANT = 1 << 14


@dataclass(frozen=True, slots=True, eq=False)
class Facts:
    """Each field is None where nothing is known."""

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    elements: Elements | None = None
    constant: ir.TensorProtocol | None = None
    # The type of a sequence or an optional.
    container: ir.TypeProtocol | None = None


UNKNOWN = Facts()


def holds_sizes(dtype: ir.DataType | None) -> bool:
    if dtype is None or dtype == ir.DataType.BOOL:
        return dtype is not None
    return dtype.is_integer() and dtype.bitwidth >= 8


def of_constant(tensor: ir.TensorProtocol) -> Facts:
    shape = tuple(tensor.shape.numpy())
    elements = None
    if holds_sizes(tensor.dtype) and tensor.size <= MAX_ELEMENTS:
        elements = as_elements(map(int, tensor.numpy().flat), shape)
    # Facts outlive rewrites, and must not keep in memory a weight that has moved to a file.
    return Facts(tensor.dtype, shape, elements, tensor if tensor.size <= _MAX_CONSTANT else None)


def as_elements(items: Iterable[Dim | None], shape: Sequence[int]) -> Elements:
    return np.array(list(items), dtype=object).reshape(shape)


def static(shape: Sequence[Dim | None] | None) -> tuple[int, ...] | None:
    """`shape` if all of it is constant."""
    if shape is None:
        return None
    constants = tuple(dim for dim in shape if isinstance(dim, int))
    return constants if len(constants) == len(shape) else None


def is_small(shape: tuple[int, ...]) -> bool:
    return all(0 <= dim <= MAX_ELEMENTS for dim in shape) and math.prod(shape) <= MAX_ELEMENTS


def simplest(*dims: Dim) -> Dim:
    """The best of several ways to write one size; the first of equally good ones."""
    return dims[0] if dims.count(dims[0]) == len(dims) else min(dims, key=complexity)


def combined(old: Facts, new: Facts) -> Facts:
    """The best of two descriptions of one value. Where they cannot both be true, `new`."""
    if None not in (old.dtype, new.dtype) and old.dtype != new.dtype:
        return new
    shape = old.shape if new.shape is None else new.shape
    if old.shape is not None and new.shape is not None:
        if len(old.shape) != len(new.shape) or any(map(_conflict, old.shape, new.shape)):
            return new
        shape = tuple(map(simplest, old.shape, new.shape))
    elements = old.elements if new.elements is None else new.elements
    if old.elements is not None and new.elements is not None:
        pairs = zip(old.elements.flat, new.elements.flat, strict=True)
        known = ([item for item in pair if item is not None] for pair in pairs)
        best = (simplest(*items) if items else None for items in known)
        elements = as_elements(best, new.elements.shape)
    dtype = old.dtype if new.dtype is None else new.dtype
    return Facts(dtype, shape, elements, new.constant, new.container or old.container)


def _conflict(a: Dim, b: Dim) -> bool:
    return isinstance(a, int) and isinstance(b, int) and a != b


def shared(alternatives: Sequence[Facts], fresh: Callable[[], Size]) -> Facts:
    """What is true of a value that is one of `alternatives`."""
    first = alternatives[0]
    dtype = first.dtype if all(other.dtype == first.dtype for other in alternatives) else None
    shapes = [other.shape for other in alternatives if other.shape is not None]
    if len(shapes) < len(alternatives) or len(set(map(len, shapes))) > 1:
        return Facts(dtype, container=first.container)
    shape = tuple(dims[0] if len(set(dims)) == 1 else fresh() for dims in zip(*shapes, strict=True))
    same_elements = all(says_the_same(first, other) for other in alternatives)
    return Facts(dtype, shape, first.elements if same_elements else None)


def says_the_same(a: Facts, b: Facts) -> bool:
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    if a.elements is None or b.elements is None:
        return a.elements is b.elements
    return list(a.elements.flat) == list(b.elements.flat)
