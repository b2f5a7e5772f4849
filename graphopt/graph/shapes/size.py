"""Symbolic integers: polynomials with integer coefficients, kept in one canonical form."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(eq=False, slots=True)
class Atom:
    """A variable of a polynomial: a symbol, or an operation that polynomials cannot express."""

    text: str
    low: float
    high: float
    symbols: frozenset[str]
    age: int

    def __eq__(self, other: object) -> bool:
        # The bound is compared too, since caches outlive a model and its symbols.
        return isinstance(other, Atom) and self.text == other.text and self.low == other.low

    def __hash__(self) -> int:
        return hash(self.text)

    def __lt__(self, other: Atom) -> bool:
        return self.text < other.text

    def evaluate(self, sizes: Mapping[str, int]) -> int:
        (name,) = self.symbols
        return sizes[name]


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


class Size:
    """An integer that is known only at run time. Sizes that compare equal are always equal."""

    __slots__ = ("_hash", "_symbols", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(terms)
        self._symbols: frozenset[str] | None = None

    @staticmethod
    def symbol(name: str, low: int = 0, age: int = 0) -> Size:
        """A size of at least `low`. Of two ways to write a size, the lower `age` is preferred."""
        text = name if name.lstrip("?").isidentifier() or age else repr(name)
        return Size.of(Atom(text, low, math.inf, frozenset([name]), age))

    @staticmethod
    def of(atom: Atom) -> Size:
        return Size((((atom,), 1),))

    @property
    def atom(self) -> Atom | None:
        """The atom, if this size is nothing more than one."""
        monomial, coefficient = self.terms[0]
        is_bare = len(self.terms) == 1 and coefficient == 1 and len(monomial) == 1
        return monomial[0] if is_bare else None

    @property
    def name(self) -> str | None:
        """The symbol's name, if this size is nothing more than a symbol."""
        return min(self.symbols) if type(self.atom) is Atom else None

    @property
    def atoms(self) -> list[Atom]:
        return list(dict.fromkeys(atom for monomial, _ in self.terms for atom in monomial))

    @property
    def symbols(self) -> frozenset[str]:
        if self._symbols is None:
            self._symbols = frozenset().union(*(atom.symbols for atom in self.atoms))
        return self._symbols

    def evaluate(self, sizes: Mapping[str, int]) -> int:
        """The value when each symbol has the value that `sizes` gives it."""
        total = 0
        for monomial, term in self.terms:
            for atom in monomial:
                term *= atom.evaluate(sizes)
            total += term
        return total

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Size) and self.terms == other.terms)

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Dim) -> Dim:
        return from_terms(self.terms + terms_of(other))

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        return from_terms(
            (tuple(sorted(left + right)), a * b)
            for left, a in self.terms
            for right, b in terms_of(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        from graphopt.graph.shapes.arithmetic import floor_divide

        return floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        from graphopt.graph.shapes.arithmetic import floor_divide

        return floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        text = " + ".join(_term_text(*term) for term in self.terms)
        return text.replace("+ -", "- ")


Dim: TypeAlias = int | Size


def terms_of(dim: Dim) -> Terms:
    if isinstance(dim, Size):
        return dim.terms
    return (((), int(dim)),) if dim else ()


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    """The sum of the terms, highest degree first; a plain int if it is constant."""
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    kept = [term for term in sums.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return sums.get((), 0)
    return Size(tuple(sorted(kept, key=lambda term: (-len(term[0]), term[0]))))


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    return dim.evaluate(sizes) if isinstance(dim, Size) else dim


def bounds(dim: Dim) -> tuple[float, float]:
    """An interval that holds every value of `dim`. Either end may be infinite."""
    low: float = 0
    high: float = 0
    for monomial, coefficient in terms_of(dim):
        ends: list[float] = [coefficient]
        for atom in monomial:
            products = [a * b if a and b else 0 for a in ends for b in (atom.low, atom.high)]
            ends = [min(products), max(products)]
        low += ends[0]
        high += ends[-1]
    return low, high


def substitute(dim: Dim, atom: Atom, value: Dim) -> Dim:
    """`dim` with `value` wherever `atom` is a factor of one of its terms."""
    total: Dim = 0
    for monomial, coefficient in terms_of(dim):
        term = from_terms([(tuple(other for other in monomial if other != atom), coefficient)])
        for _ in range(monomial.count(atom)):
            term *= value
        total += term
    return total


def complexity(dim: Dim) -> tuple[int, int]:
    """Orders the ways to write one size: constants first, then the oldest symbols."""
    if isinstance(dim, Size):
        return max(atom.age for atom in dim.atoms), len(repr(dim))
    return -1, 0


def _term_text(monomial: Monomial, coefficient: int) -> str:
    factors = "*".join(atom.text for atom in monomial)
    if not factors:
        return str(coefficient)
    return {1: factors, -1: f"-{factors}"}.get(coefficient, f"{coefficient}*{factors}")
