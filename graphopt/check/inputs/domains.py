"""The values that an input of a check may take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from graphopt.base.types import Array
from graphopt.ort.arrays import Stored


class Range(NamedTuple):
    """The least and the greatest that a value can hold, and whether it has only whole numbers."""

    low: float = -math.inf
    high: float = math.inf
    is_whole: bool = False

    def confine(self, array: Array) -> Array:
        if self == Range() or array.dtype.kind not in "fiu":
            return array
        if array.dtype.kind == "f":
            rounded = array.round() if self.is_whole else array
            return np.asarray(rounded.clip(self.low, self.high), array.dtype)
        limits = np.iinfo(array.dtype)
        low, high = (int(min(max(end, limits.min), limits.max)) for end in (self.low, self.high))
        return np.asarray(array.clip(low, high))


@dataclass(frozen=True)
class Domain:
    """The values that an input may take.

    table: for indices, the length of the axis that they index.
    is_size: it decides sizes or trip counts, and so must stay small.
    is_divisor: data is divided by it, as by a speed or a temperature.
    shape_only: its elements are never read.
    boundaries: values at which something changes. An array lines up with the input's last axes.
    keys: integers or strings that a node looks up. disputed: those on which the sides disagree.
    rows: features that lead to one leaf of a tree, with NaN for those that may be anything.
    range: what the nodes ahead of it can give, where nothing else is to be tried.
    mask_value: for masks, what a hidden place holds.
    like: a real value of this input.
    container: the keys of a map, or the length of a sequence.
    """

    dtype: np.dtype[Any]
    table: int | None = None
    is_size: bool = False
    is_divisor: bool = False
    shape_only: bool = False
    boundaries: tuple[Array, ...] = ()
    keys: tuple[Any, ...] = ()
    disputed: tuple[Any, ...] = ()
    rows: Array | None = None
    range: Range = field(default_factory=Range)
    is_optional: bool = False
    mask_value: float | None = None
    like: Stored = None
    container: Sequence[Any] | int | None = None

    @property
    def marks(self) -> list[Any]:
        return list(dict.fromkeys(x for mark in self.boundaries for x in mark.ravel().tolist()))
