"""Recognizing a spelled-out normalization, from the square root at its centre.

Every reduction of x is read in terms of two moments, E[x] and E[x^2]. So the variance is the same
polynomial whether it was written as E[(x - E[x])^2] or as E[x^2] - E[x]^2, with means or with sums.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphopt import Array, Decline, Node, Rewriter, Value, op

from ..common.axes import operand, reduced_axes
from .cores import before_widening, inner_values, obstacle, scalar
from .polynomial import Formulas, Polynomial

ROOT = op.Sqrt("_", name="root") | op.Pow("_", 0.5, name="root") | op.Pow("_", -0.5, name="root")

_X, _MEAN, _MEAN_SQUARE, _DEVIATION = map(Polynomial.symbol, ["x", "E[x]", "E[x^2]", "deviation"])
_VARIANCE = _MEAN_SQUARE - _MEAN**2
_UNIT, _CENTRED_UNIT = _X / _DEVIATION, (_X - _MEAN) / _DEVIATION
_MOMENTS = [Polynomial.of(1), _MEAN, _MEAN_SQUARE]

_REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceSumSquare")
_RESHAPES = ("Reshape", "Unsqueeze")
_SEARCH_LIMIT = 12


@dataclass(frozen=True)
class Normalization:
    """result = (x - mean) / sqrt(variance + epsilon) * scale + bias, over the axes from `axis` on.

    If it is not `centred`, the mean is taken to be zero. Scale and bias broadcast against x.
    """

    x: Value
    axis: int
    epsilon: float
    centred: bool
    scale: Array
    bias: Array
    result: Value


def find_normalizations(rw: Rewriter, root: Node, *, centred: bool) -> list[Normalization]:
    """The normalization around `root`, once for each place where it can end, the furthest first."""
    for x, axes in candidates(rw, root):
        moments = _Moments(rw, x, axes, root)
        if (spread := _spread(rw, moments, root)) is None:
            continue
        if spread.centred != centred:
            break
        if found := list(_readings(rw, moments, root, spread)):
            obstacles = [obstacle(rw, each.result, x) for each in found]
            if all(obstacles):
                raise Decline(str(obstacles[-1]))
            return [each for each, reason in zip(found, obstacles, strict=True) if not reason]
    kind = "variance" if centred else "mean square"
    raise Decline(f"the root is not that of a {kind} over the last axes")


class _Spread(NamedTuple):
    """What is under the root: epsilon plus the variance, or if not `centred` the mean square."""

    centred: bool
    epsilon: float


class _Moments(Formulas):
    """Formulas in x, its moments over `axes`, and the root."""

    def __init__(self, rw: Rewriter, x: Value, axes: tuple[int, ...], root: Node) -> None:
        is_inverse = root.op_type == "Pow" and scalar(rw, root.inputs[1]) == -0.5
        super().__init__(rw, {x: _X, root.outputs[0]: _DEVIATION ** (-1 if is_inverse else 1)})
        self.x, self.axes, self.shape = x, axes, rw.shape(x)
        self.kept = tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))

    def compute(self, node: Node) -> Polynomial | None:
        if node.op_type in _REDUCTIONS:
            return self._reduced(node)
        if node.op_type in _RESHAPES and self.rw.shapes.shape(node.outputs[0]) == self.kept:
            inner = self.of(operand(node))
            return inner if inner is not None and _has_only_numbers(inner) else None
        if (clamped := _clamped_at_zero(self.rw, node)) is not None:
            return (
                self.of(clamped) if self.equals(clamped, _VARIANCE, self.rw.dtype(self.x)) else None
            )
        return super().compute(node)

    def _reduced(self, node: Node) -> Polynomial | None:
        inner = self.of(operand(node))
        if inner is None or not _has_only_numbers(inner):
            return None
        if self.rw.shape(operand(node)) != self.shape or _axes(self.rw, node) != self.axes:
            return None
        mean = _expectation(inner**2 if node.op_type == "ReduceSumSquare" else inner)
        if mean is None or node.op_type == "ReduceMean":
            return mean
        count = math.prod(self.shape[axis] for axis in self.axes)
        return mean * count if isinstance(count, int) else None


def _expectation(polynomial: Polynomial) -> Polynomial | None:
    total = Polynomial.of(0)
    for monomial, coefficient in polynomial.terms.items():
        power = dict(monomial).get("x", 0)
        if not 0 <= power < len(_MOMENTS):
            return None
        total += Polynomial([(monomial, coefficient)]) / _X**power * _MOMENTS[power]
    return total


def _spread(rw: Rewriter, moments: _Moments, root: Node) -> _Spread | None:
    is_trailing = bool(moments.axes) and set(moments.kept[moments.axes[0] :]) == {1}
    radicand = moments.of(operand(root)) if is_trailing else None
    if radicand is None or not _has_only_numbers(radicand):
        return None
    epsilon = radicand.coefficient().item()
    for centred, moment in ((True, _VARIANCE), (False, _MEAN_SQUARE)):
        if epsilon >= 0 and radicand.equals(moment + epsilon, rw.dtype(moments.x)):
            return _Spread(centred, epsilon)
    return None


def _readings(
    rw: Rewriter, moments: _Moments, root: Node, spread: _Spread
) -> Iterator[Normalization]:
    x, axes, dtype = moments.x, moments.axes, rw.dtype(moments.x)
    centred, epsilon = spread
    unit = _CENTRED_UNIT if centred else _UNIT
    for result, formula in moments.following(root.outputs[0]):
        scale, bias = formula.coefficient(_UNIT), formula.coefficient()
        is_affine = scale.any() and formula.equals(unit * scale + bias, dtype)
        if is_affine and rw.shape(result) == moments.shape and _lines_up(rw, result, x):
            yield Normalization(x, axes[0], epsilon, centred, scale, bias, result)


def _lines_up(rw: Rewriter, result: Value, x: Value) -> bool:
    """Whether each statistic that lost its axes gets them back before it meets x."""
    for value in [result, *inner_values(rw, result, [x])]:
        node = value.producer()
        if node is not None and node.op_type not in (*_REDUCTIONS, *_RESHAPES):
            computed = [v for v in node.inputs if v is not None and rw.tensor(v) is None]
            if any(rw.rank(each) != rw.rank(value) for each in computed):
                return False
    return True


def candidates(rw: Rewriter, root: Node) -> Iterator[tuple[Value, tuple[int, ...]]]:
    """What may be normalized, and over which axes: something whose square is summed."""
    pending = [operand(root)]
    for position, value in enumerate(pending):
        node = value.producer()
        if node is None or node.domain or position >= _SEARCH_LIMIT:
            continue
        if node.op_type not in _REDUCTIONS:
            pending += [v for v in node.inputs if v is not None and rw.tensor(v) is None]
        elif (base := _squared(rw, node)) is not None:
            base = before_widening(rw, base)
            if (centring := base.producer()) and centring.op_type in ("Sub", "Add"):
                for x in (operand(centring, 0), operand(centring, 1)):
                    if rw.shapes.shape(x) == rw.shape(base):
                        yield before_widening(rw, x), _axes(rw, node)
            yield base, _axes(rw, node)


def _squared(rw: Rewriter, reduction: Node) -> Value | None:
    if reduction.op_type == "ReduceSumSquare":
        return operand(reduction)
    square = before_widening(rw, operand(reduction))
    found = rw.match(op.Mul("base", "base") | op.Pow("base", 2), square)
    return None if found is None else found["base"]


def _clamped_at_zero(rw: Rewriter, node: Node) -> Value | None:
    if node.op_type not in ("Relu", "Max", "Clip"):
        return None
    found = rw.match(op.Relu("x") | op.Max("x", 0) | op.Clip("x", 0), node.outputs[0])
    return None if found is None else found["x"]


def _axes(rw: Rewriter, reduction: Node) -> tuple[int, ...]:
    return tuple(sorted(reduced_axes(rw, reduction)))


def _has_only_numbers(polynomial: Polynomial) -> bool:
    return all(np.size(coefficient) == 1 for coefficient in polynomial.terms.values())
