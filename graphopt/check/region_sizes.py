"""The sizes at which a region is probed. Few probes need the full size of a real run."""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from graphopt.ort.arrays import Shape, Stored, fetch

_TINY_ELEMENTS, _SMALL_ELEMENTS = 1 << 10, 1 << 13
# The least size that is cut down, and what such sizes become.
_MINIATURE_SIZES = ((13, (9, 7, 11, 5)), (7, (4, 5, 3, 6)))
_LEAST_CROPPED_SIZE, _STRIDE_PERIOD = 8, 4


@dataclass(frozen=True)
class Case:
    """A shape for each slot, with the values from a real run where those were captured."""

    shapes: tuple[Shape, ...]
    values: Sequence[Stored] | None = None

    @property
    def elements(self) -> int:
        return max(map(math.prod, self.shapes), default=0)


def most_telling(cases: Sequence[Case]) -> list[Case]:
    """The cases that get every kind of probe.

    The first has the fewest axes of length 1, and is the largest that is small, or else the
    smallest. A second is added if it is tiny, where one probe holds few values.
    """
    if not cases:
        return []
    by_size = sorted(cases, key=lambda case: case.elements)
    flat_axes = {case.shapes: sum(shape.count(1) for shape in case.shapes) for case in cases}
    full = [case for case in by_size if flat_axes[case.shapes] == min(flat_axes.values())]
    first = next((case for case in reversed(full) if case.elements <= _SMALL_ELEMENTS), full[0])
    others = [case for case in by_size if case is not first and case.elements <= _SMALL_ELEMENTS]
    return [first, *(case for case in others[-1:] if case.elements <= _TINY_ELEMENTS)]


def varying_sizes(cases: Iterable[Case]) -> set[int]:
    """The sizes of the axes that are not the same in all cases."""
    varying: set[int] = set()
    for shapes in zip(*(case.shapes for case in cases), strict=True):
        for sizes in itertools.zip_longest(*shapes, fillvalue=0):
            varying.update(sizes if len(set(sizes)) > 1 else ())
    return varying


def miniatures(case: Case, fixed: Collection[int]) -> list[Case]:
    """`case` with all but the `fixed` sizes cut down until it is small, the smallest first."""
    found = [case]
    for least, sizes in _MINIATURE_SIZES:
        free = (n for shape in case.shapes for n in shape if n >= least and n not in fixed)
        shrunk = dict(zip(dict.fromkeys(free), sizes, strict=False))
        if shrunk and found[0].elements > _SMALL_ELEMENTS:
            found.insert(0, Case(tuple(tuple(shrunk.get(n, n) for n in s) for s in case.shapes)))
    return found[:-1]


def lighter(case: Case, cases: Sequence[Case]) -> list[Case]:
    """The smallest of `cases` that is still large, if that is not `case` itself."""
    large = [other for other in cases if _SMALL_ELEMENTS < other.elements < case.elements]
    return sorted(large, key=lambda other: other.elements)[:1]


def cropped(case: Case, channels: Collection[int]) -> Case | None:
    """The middle of each long axis that is none of `channels`, if there is such an axis.

    An axis keeps its length modulo `_STRIDE_PERIOD`, and so its place between the usual strides.
    """

    def length(size: int) -> int:
        shorter = range(_LEAST_CROPPED_SIZE + size % _STRIDE_PERIOD, size, _STRIDE_PERIOD)
        # At a length that a weight has, a wrong broadcast would go through.
        return size if size in channels else next((n for n in shorter if n not in channels), size)

    def middle(stored: Stored) -> Stored:
        array = fetch(stored)
        window = (slice((n - length(n)) // 2, (n + length(n)) // 2) for n in array.shape)
        return np.array(array[tuple(window)], order="C")

    shapes = tuple(tuple(map(length, shape)) for shape in case.shapes)
    if shapes == case.shapes or case.elements <= _SMALL_ELEMENTS:
        return None
    return Case(shapes, case.values and [v if v is None else middle(v) for v in case.values])
