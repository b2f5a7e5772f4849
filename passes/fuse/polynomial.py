"""Elementwise arithmetic read as a polynomial, in which all forms of a formula are equal.

`x * x` and `Pow(x, 2)`, `Div` and a reciprocal, and every order of operands give the same terms.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from graphopt import (
    Array,
    DataType,
    Node,
    Rewriter,
    Value,
    analysis,
    constraint,
    followed_by,
    op,
    scalar,
)
from graphopt.toolkit import operand

# Symbols with their powers, in alphabetical order.
Monomial = tuple[tuple[str, int], ...]

_MAX_COEFFICIENT_SIZE = 1 << 20
_MAX_POWER = 3
_MAX_TERMS = 8
_ROUNDINGS = 2
_ANY_USE = op()("previous", ...) | op("Sub", "Div")("_", "previous")


class Polynomial:
    """A sum of monomials. Powers may be negative, and coefficients are arrays that broadcast."""

    def __init__(self, terms: Iterable[tuple[Monomial, Array]]) -> None:
        sums: dict[Monomial, Array] = {}
        for monomial, coefficient in terms:
            sums[monomial] = sums[monomial] + coefficient if monomial in sums else coefficient
        self.terms = {key: np.asarray(total) for key, total in sums.items() if _is_nonzero(total)}

    @staticmethod
    def symbol(name: str) -> Polynomial:
        return Polynomial([(((name, 1),), np.array(1.0))])

    @staticmethod
    def of(other: Polynomial | Array | float) -> Polynomial:
        if isinstance(other, Polynomial):
            return other
        return Polynomial([((), np.asarray(other, np.float64))])

    def __add__(self, other: Polynomial | Array | float) -> Polynomial:
        return Polynomial([*self.terms.items(), *Polynomial.of(other).terms.items()])

    def __sub__(self, other: Polynomial | Array | float) -> Polynomial:
        return self + Polynomial.of(other) * -1

    def __mul__(self, other: Polynomial | Array | float) -> Polynomial:
        return Polynomial(
            (_product(left, right), a * b)
            for left, a in self.terms.items()
            for right, b in Polynomial.of(other).terms.items()
        )

    def __truediv__(self, other: Polynomial | float) -> Polynomial:
        return self * Polynomial.of(other) ** -1

    def __pow__(self, power: int) -> Polynomial:
        if power >= 0:
            return functools.reduce(operator.mul, [self] * power, Polynomial.of(1))
        if len(self.terms) != 1:
            raise ArithmeticError("only a single term has a reciprocal")
        ((monomial, coefficient),) = self.terms.items()
        inverse = tuple((name, -exponent) for name, exponent in monomial)
        return Polynomial([(inverse, 1 / coefficient)]) ** -power

    def coefficient(self, term: Polynomial | None = None) -> Array:
        """The factor of a single `term`, or the constant part."""
        (monomial,) = [()] if term is None else term.terms
        return self.terms.get(monomial, np.array(0.0))

    def equals(self, other: Polynomial, dtype: DataType) -> bool:
        """Whether the two differ by no more than the rounding of their constants to `dtype`."""
        share = _ROUNDINGS * float(dtype.eps)
        with np.errstate(invalid="ignore"):
            return self.terms.keys() == other.terms.keys() and not any(
                _is_nonzero(~(abs(self.terms[monomial] - theirs) <= share * abs(theirs)))
                for monomial, theirs in other.terms.items()
            )


def _is_nonzero(array: Array) -> bool:
    return bool(array.any() if array.ndim else array)


@functools.cache
def _product(left: Monomial, right: Monomial) -> Monomial:
    powers = Counter(dict(left))
    powers.update(dict(right))
    return tuple(sorted(factor for factor in powers.items() if factor[1]))


_ARITHMETIC: dict[str, Callable[..., Polynomial]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Neg": lambda x: x * -1,
    "Reciprocal": lambda x: x**-1,
    "Cast": lambda x: x,
    "Identity": lambda x: x,
}


class Formulas:
    """Reads floating-point values as polynomials in the values that have been given a meaning."""

    def __init__(self, rw: Rewriter, meanings: dict[Value, Polynomial]) -> None:
        self.rw = rw
        self._known: dict[Value, Polynomial | None] = dict(meanings)

    def of(self, value: Value) -> Polynomial | None:
        """None if `value` is anything but arithmetic on those values and on constants."""
        if value not in self._known:
            self._known[value] = _formula(self.rw, value, self)
        return self._known[value]

    def equals(self, value: Value, expected: Polynomial, dtype: DataType) -> bool:
        found = self.of(value)
        return found is not None and found.equals(expected, dtype)

    def following(self, start: Value) -> list[tuple[Value, Polynomial]]:
        """`start` and the polynomials that are computed from it, the furthest first."""
        is_known = constraint("the formula around it is another")(lambda _, result: self.of(result))
        results = self.rw.matches(followed_by("_", is_known(_ANY_USE), "result"), start)
        return [
            (found["result"], formula) for found in results if (formula := self.of(found["result"]))
        ]

    def compute(self, node: Node) -> Polynomial | None:
        """The polynomial of a standard node. A subclass can know more operators."""
        if node.op_type == "Pow":
            power = scalar.of(self.rw, node.inputs[1])
            if power is None or not power.is_integer() or abs(power) > _MAX_POWER:
                return None
            return self._apply(lambda x: x ** int(power), [operand(node)])
        if node.op_type in _ARITHMETIC:
            return self._apply(_ARITHMETIC[node.op_type], node.inputs)
        return None

    def _apply(
        self, function: Callable[..., Polynomial], inputs: Sequence[Value | None]
    ) -> Polynomial | None:
        operands = []
        for value in inputs:
            if value is None or (polynomial := self.of(value)) is None:
                return None
            operands.append(polynomial)
        shapes = {c.shape for polynomial in operands for c in polynomial.terms.values()}
        try:
            if len(shapes) > 1 and math.prod(np.broadcast_shapes(*shapes)) > _MAX_COEFFICIENT_SIZE:
                return None
            with np.errstate(all="raise"):
                return function(*operands)
        except (ArithmeticError, ValueError):
            return None


@analysis(otherwise=None, shared=False)
def _formula(
    rw: Rewriter, value: Value, node: Node | None, formulas: Formulas
) -> Polynomial | None:
    dtype = rw.shapes.dtype(value)
    if dtype is None or not dtype.is_floating_point():
        return None
    if (tensor := rw.tensor(value)) is not None:
        return Polynomial.of(tensor.numpy()) if tensor.size <= _MAX_COEFFICIENT_SIZE else None
    result = node and formulas.compute(node)
    return result if result and len(result.terms) <= _MAX_TERMS else None
