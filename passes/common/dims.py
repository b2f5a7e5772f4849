"""Arithmetic on sizes that may be known only at run time."""

from collections.abc import Sequence

from graphopt import Dim


def without_ones(shape: Sequence[Dim]) -> tuple[Dim, ...]:
    return tuple(size for size in shape if size != 1)


def quotient(size: Dim, divisor: Dim) -> Dim | None:
    """`size / divisor` if that is whole in every run."""
    if size == divisor:
        return 1
    if divisor == 0 or size == 0:
        return None
    result = size // divisor
    return result if result * divisor == size else None
