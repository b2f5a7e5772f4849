"""Recognizing a decomposed normalization, from the square root at its centre.

Every reduction of x is read in terms of two moments, E[x] and E[x^2]. So the variance is the same
polynomial whether it was written as E[(x - E[x])^2] or as E[x^2] - E[x]^2, with means or with sums.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphopt import (
    Array,
    Decline,
    Node,
    Pattern,
    Rewriter,
    Value,
    extractor,
    op,
    scalar,
    through,
    value,
)
from graphopt.toolkit import operand, reduced_axes

from .cores import RECTIFIED, WIDENING, computed, nodes_between, obstacle
from .polynomial import Formulas, Polynomial

_X, _MEAN, _MEAN_SQUARE, _DEVIATION = map(Polynomial.symbol, ["x", "E[x]", "E[x^2]", "deviation"])
_VARIANCE = _MEAN_SQUARE - _MEAN**2
_UNIT, _CENTRED_UNIT = _X / _DEVIATION, (_X - _MEAN) / _DEVIATION
_MOMENTS = [Polynomial.of(1), _MEAN, _MEAN_SQUARE]

_REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceSumSquare")
_RESHAPES = ("Reshape", "Unsqueeze")
_TOWARDS_THE_SUM = op(
    *("Add", "Sub", "Mul", "Div", "Neg", "Cast", "Identity", "Relu", "Max", "Clip", *_RESHAPES)
)(computed("previous"), ...)


def root_of(x: Pattern) -> Pattern:
    """The "root" of what is made from a "total" of the squares of `x`, centred or not."""
    source = value("_", through(WIDENING, x), shape=["*sizes"])
    centred = value("_", op("Sub", "Add")(source, "_") | op.Sub("_", source), shape=["*sizes"])
    base = value("base", through(WIDENING, centred) | source)
    square = through(WIDENING, op.Mul(base, "base") | op.Pow(base, 2))
    total = op.ReduceSumSquare(base, ..., name="total") | op("ReduceMean", "ReduceSum")(
        square, ..., name="total"
    )
    return _root(through(_TOWARDS_THE_SUM, total, nearest_first=True))


def _root(radicand: Pattern) -> Pattern:
    power = op.Pow(radicand, 0.5, name="root") | op.Pow(radicand, -0.5, name="root")
    return op.Sqrt(radicand, name="root") | power


ROOT = _root(value())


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
    spread = _spread_under.of(rw, root.outputs[0])
    if not spread or spread.centred != centred or not (found := list(_readings(rw, root, spread))):
        kind = "variance" if centred else "mean square"
        raise Decline(f"the root is not that of a {kind} over the last axes")
    obstacles = [obstacle(rw, each.result, each.x) for each in found]
    if all(obstacles):
        raise Decline(str(obstacles[-1]))
    return [each for each, reason in zip(found, obstacles, strict=True) if not reason]


class _Spread(NamedTuple):
    """What is under the root: epsilon plus the variance, or if not `centred` the mean square."""

    moments: "_Moments"
    centred: bool
    epsilon: float


class _Moments(Formulas):
    """Formulas in x, its moments over `axes`, and the root."""

    def __init__(self, rw: Rewriter, x: Value, axes: tuple[int, ...], root: Node) -> None:
        is_inverse = root.op_type == "Pow" and scalar.of(rw, root.inputs[1]) == -0.5
        super().__init__(rw, {x: _X, root.outputs[0]: _DEVIATION ** (-1 if is_inverse else 1)})
        self.x, self.axes, self.shape = x, axes, rw.shape(x)
        self.kept = tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))

    def compute(self, node: Node) -> Polynomial | None:
        if node.op_type in _REDUCTIONS:
            return self._reduced(node)
        if node.op_type in _RESHAPES and self.rw.shapes.shape(node.outputs[0]) == self.kept:
            inner = self.of(operand(node))
            return inner if inner is not None and _has_only_numbers(inner) else None
        if clamped := self.rw.match(RECTIFIED, node.outputs[0]):
            is_variance = self.equals(clamped["x"], _VARIANCE, self.rw.dtype(self.x))
            return self.of(clamped["x"]) if is_variance else None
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


@extractor(root_of(value("x")))
def _spread_under(rw: Rewriter, root: Node, total: Node, x: Value) -> _Spread | None:
    moments = _Moments(rw, x, _axes(rw, total), root)
    is_trailing = bool(moments.axes) and set(moments.kept[moments.axes[0] :]) == {1}
    radicand = moments.of(operand(root)) if is_trailing else None
    if radicand is None or not _has_only_numbers(radicand):
        return None
    epsilon = radicand.coefficient().item()
    for centred, moment in ((True, _VARIANCE), (False, _MEAN_SQUARE)):
        if epsilon >= 0 and radicand.equals(moment + epsilon, rw.dtype(moments.x)):
            return _Spread(moments, centred, epsilon)
    return None


def _readings(rw: Rewriter, root: Node, spread: _Spread) -> Iterator[Normalization]:
    moments, centred, epsilon = spread
    x, axes, dtype = moments.x, moments.axes, rw.dtype(moments.x)
    unit = _CENTRED_UNIT if centred else _UNIT
    for result, formula in moments.following(root.outputs[0]):
        scale, bias = formula.coefficient(_UNIT), formula.coefficient()
        is_affine = scale.any() and formula.equals(unit * scale + bias, dtype)
        if is_affine and rw.shape(result) == moments.shape and _lines_up(rw, result, x):
            yield Normalization(x, axes[0], epsilon, centred, scale, bias, result)


def _lines_up(rw: Rewriter, result: Value, x: Value) -> bool:
    """Whether each statistic that lost its axes gets them back before it meets x."""
    for node in nodes_between(rw, [x], result):
        ranks = {rw.rank(each) for each in node.inputs if each and rw.tensor(each) is None}
        if node.op_type not in (*_REDUCTIONS, *_RESHAPES) and ranks - {rw.rank(node.outputs[0])}:
            return False
    return True


def _axes(rw: Rewriter, reduction: Node) -> tuple[int, ...]:
    return tuple(sorted(reduced_axes(rw, reduction)))


def _has_only_numbers(polynomial: Polynomial) -> bool:
    return all(np.size(coefficient) == 1 for coefficient in polynomial.terms.values())
