"""Whether what a runtime gave is right. Its kernels are its own, so it may round otherwise."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphopt.check.compare.tolerance import Judge
from graphopt.ort.arrays import is_float

# Kernels approximate Sigmoid, Tanh and Erf to an ulp of 1, however small the result is.
_APPROXIMATION = 2.0**-23


def conformed(given: Sequence[Any], like: Sequence[Any]) -> list[Any]:
    """Without the liberties that runtimes take: narrower types, and axes of length 1."""

    def conform(item: Any, model: Any) -> Any:
        if not (isinstance(item, np.ndarray) and isinstance(model, np.ndarray)):
            return item
        if item.ndim != model.ndim and item.squeeze().shape == model.squeeze().shape:
            item = item.reshape(model.shape)
        is_float = model.dtype.kind == "f"
        return item.astype(model.dtype) if is_float or item.dtype.kind != "f" else item

    missing = [None] * (len(like) - len(given))
    return [conform(*pair) for pair in zip([*given, *missing], like, strict=False)]


def judged(expected: Sequence[Any], actual: Sequence[Any], *others: Sequence[Any]) -> Judge:
    """`others` are further runs of the expected side, whose distance from it is rounding."""
    shifted = [each + _APPROXIMATION if is_float(each) else each for each in expected]
    judge = Judge(expected, actual, growth=1.0, may_overflow=False)
    for other in (*others, shifted):
        judge.widen(other)
    return judge
