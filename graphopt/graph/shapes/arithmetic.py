"""Division, comparison and selection of sizes. Every result is exact for all sizes."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping

from graphopt.graph.shapes.size import (
    Atom,
    Dim,
    Size,
    bounds,
    complexity,
    evaluate,
    from_terms,
    substitute,
    terms_of,
)

_MAX_PROOF_DEPTH = 6

_EVALUATORS: dict[str, Callable[..., int]] = {
    "div": lambda a, b: a // b,
    "relu": lambda a: max(a, 0),
    "positive": lambda a: int(a > 0),
    "broadcast": lambda *sizes: next((size for size in sizes if size != 1), 1),
    "nonzero_or": lambda a, b: a or b,
}


class Operation(Atom):
    """One of the operations in `_EVALUATORS`, applied to sizes."""

    __slots__ = ("arguments", "kind")

    def __init__(self, kind: str, arguments: tuple[Dim, ...], low: float, high: float) -> None:
        atoms = [atom for dim in arguments if isinstance(dim, Size) for atom in dim.atoms]
        text = f"{kind}({', '.join(map(str, arguments))})"
        symbols = frozenset().union(*(atom.symbols for atom in atoms))
        super().__init__(text, low, high, symbols, max(atom.age for atom in atoms))
        self.kind = kind
        self.arguments = arguments

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Operation)
            and self.text == other.text
            and self.arguments == other.arguments
        )

    __hash__ = Atom.__hash__

    def evaluate(self, sizes: Mapping[str, int]) -> int:
        return _EVALUATORS[self.kind](*(evaluate(dim, sizes) for dim in self.arguments))


@functools.lru_cache(maxsize=1 << 14)
def at_least(a: Dim, b: Dim) -> bool:
    """Whether `a >= b` is certain. False means only that it could not be shown."""
    difference = a - b
    return difference >= 0 if isinstance(difference, int) else _is_nonnegative(difference, 0)


@functools.lru_cache(maxsize=4096)
def _is_nonnegative(dim: Dim, depth: int) -> bool:
    low, high = bounds(dim)
    if low >= 0 or high < 0 or isinstance(dim, int) or depth > _MAX_PROOF_DEPTH:
        return low >= 0
    if _grows_from_lower_bounds(dim):
        return True
    operations = [atom for atom in dim.atoms if isinstance(atom, Operation)]
    # The longest goes first, since the others may occur inside it.
    outermost = sorted(operations, key=lambda atom: -len(atom.text))[:2]
    return any(_holds_by_cases(dim, atom, depth + 1) for atom in outermost)


def _grows_from_lower_bounds(size: Size) -> bool:
    """Whether no coefficient is negative once each atom is counted from its lower bound."""
    shifted: Dim = size
    for atom in size.atoms:
        if math.isinf(atom.low):
            return False
        if atom.low:
            shifted = substitute(shifted, atom, Size.of(atom) + int(atom.low))
    return all(coefficient >= 0 for _, coefficient in terms_of(shifted))


def _holds_by_cases(size: Size, atom: Operation, depth: int) -> bool:
    """Whether `size >= 0` follows from what `atom` can be."""
    rest = substitute(size, atom, 0)
    slope = substitute(size, atom, 1) - rest
    if slope * Size.of(atom) + rest != size:
        return False
    if atom.kind == "div":
        dividend, divisor = atom.arguments
        if bounds(divisor)[0] < 1:
            return False
        if bounds(slope)[0] >= 0:
            dividend = dividend - divisor + 1
        elif bounds(slope)[1] > 0:
            return False
        # An integer that is above -1 is not negative.
        return _is_nonnegative(slope * dividend + rest * divisor + divisor - 1, depth)
    cases = {"relu": (*atom.arguments, 0), "positive": (0, 1)}.get(atom.kind, atom.arguments)
    proofs = (_is_nonnegative(slope * case + rest, depth) for case in cases)
    return any(proofs) if atom.kind == "relu" and bounds(slope)[0] >= 0 else all(proofs)


@functools.lru_cache(maxsize=1 << 14)
def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The size that gives `dividend` when multiplied by `divisor`, if there is one."""
    if divisor == 0:
        return None
    lead, lead_coefficient = terms_of(divisor)[0]
    quotient: Dim = 0
    while dividend != 0:
        monomial, coefficient = terms_of(dividend)[0]
        if coefficient % lead_coefficient or Counter(lead) - Counter(monomial):
            return None
        factors = tuple((Counter(monomial) - Counter(lead)).elements())
        term = from_terms([(factors, coefficient // lead_coefficient)])
        quotient += term
        dividend -= term * divisor
    return quotient


def content(dim: Dim) -> int:
    """The greatest common divisor of the coefficients."""
    return math.gcd(*(coefficient for _, coefficient in terms_of(dim)))


@functools.lru_cache(maxsize=4096)
def floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, int):
        if isinstance(dividend, int):
            return dividend // divisor
        if divisor < 0:
            return floor_divide(-dividend, -divisor)
        return _divide_by_constant(dividend, divisor)
    factor = content(divisor)
    quotient = exact_quotient(dividend, divisor // factor)
    if quotient is not None:
        return quotient // factor
    is_natural = at_least(dividend, 0) and at_least(divisor, 0)
    low, high = (0, bounds(dividend)[1]) if is_natural else (-math.inf, math.inf)
    return Size.of(Operation("div", (dividend, divisor), low, high))


def _divide_by_constant(dividend: Size, divisor: int) -> Dim:
    whole = from_terms((monomial, factor // divisor) for monomial, factor in dividend.terms)
    rest = dividend - whole * divisor
    if isinstance(rest, int):
        return whole
    common = math.gcd(divisor, *(factor for monomial, factor in rest.terms if monomial))
    if common > 1:
        reduced = from_terms((monomial, factor // common) for monomial, factor in rest.terms)
        return whole + reduced // (divisor // common)
    for monomial, factor in rest.terms:
        inner = monomial[0] if len(monomial) == 1 and factor == 1 else None
        if isinstance(inner, Operation) and inner.kind == "div":
            top, bottom = inner.arguments
            if isinstance(bottom, int):
                return whole + (top + (rest - Size.of(inner)) * bottom) // (bottom * divisor)
    low, high = (end if math.isinf(end) else end // divisor for end in bounds(rest))
    if low == high:
        return whole + int(low)
    return whole + Size.of(Operation("div", (rest, divisor), low, high))


def truncating_divide(dividend: Dim, divisor: Dim) -> Dim | None:
    """Division toward zero, as ONNX divides integers. None if the divisor's sign is unknown."""
    if divisor == 0:
        return None
    if not at_least(divisor, 0):
        return truncating_divide(-dividend, -divisor) if at_least(0, divisor) else None
    quotient = exact_quotient(dividend, divisor)
    if quotient is not None:
        return quotient
    if at_least(divisor - 1, -dividend):
        return maximum(dividend, 0) // divisor
    return maximum(dividend, 0) // divisor - maximum(-dividend, 0) // divisor


def maximum(a: Dim, b: Dim) -> Dim:
    return b + _relu(a - b)


def minimum(a: Dim, b: Dim) -> Dim:
    return a - _relu(a - b)


def _relu(dim: Dim) -> Dim:
    if at_least(dim, 0):
        return dim
    if isinstance(dim, int) or at_least(0, dim):
        return 0
    # One sign and no common factor, so that max(n - 5, 0) and min(2 * n, 10) share an atom.
    if dim.terms[0][1] < 0:
        return dim + _relu(-dim)
    factor = content(dim)
    return factor * Size.of(Operation("relu", (dim // factor,), 0, bounds(dim // factor)[1]))


def is_less(a: Dim, b: Dim) -> Dim:
    """1 where `a < b`, else 0."""
    if at_least(a, b) or at_least(b, a + 1):
        return int(not at_least(a, b))
    excess = b - a
    if at_least(excess, 0) and at_least(1, excess):
        return excess
    if terms_of(excess)[0][1] < 0:
        return 1 - is_less(b, a + 1)
    return Size.of(Operation("positive", (excess,), 0, 1))


def is_equal(a: Dim, b: Dim) -> Dim:
    """1 where `a == b`, else 0."""
    return 1 - is_less(a, b) - is_less(b, a)


def broadcast(a: Dim, b: Dim) -> Dim:
    """The length of an axis that broadcasts lengths `a` and `b` together."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    winners = [dim for dim, other in ((a, b), (b, a)) if _is_never_stretched(dim, other)]
    if winners:
        return min(winners, key=complexity)
    parts = sorted({*_broadcast_parts(a), *_broadcast_parts(b)}, key=str)
    return Size.of(Operation("broadcast", tuple(parts), _least(parts), math.inf))


def _is_never_stretched(dim: Dim, other: Dim) -> bool:
    """Whether `dim` is 1 only where `other` is 1 too."""
    if dim == 0 or at_least(dim, 2):
        return True
    if isinstance(dim, int) or isinstance(other, int):
        return False
    if dim.name is not None and other.symbols == dim.symbols:
        with contextlib.suppress(ZeroDivisionError):
            return other.evaluate(dict.fromkeys(dim.symbols, 1)) == 1
    return at_least(other, 1) and at_least(dim, other)


def _broadcast_parts(dim: Dim) -> tuple[Dim, ...]:
    atom = dim.atom if isinstance(dim, Size) else None
    return atom.arguments if isinstance(atom, Operation) and atom.kind == "broadcast" else (dim,)


def nonzero_or(dim: Dim, fallback: Dim) -> Dim:
    """`dim`, or `fallback` where `dim` is 0, as Reshape reads its target. Neither is negative."""
    if dim == 0:
        return fallback
    if at_least(dim, 1) or is_zero_with(fallback, dim):
        return dim
    return Size.of(Operation("nonzero_or", (dim, fallback), _least([fallback]), math.inf))


def _least(dims: list[Dim]) -> int:
    return int(all(at_least(dim, 1) for dim in dims))


def is_zero_with(dim: Dim, other: Dim) -> bool:
    """Whether `dim` is certain to be 0 whenever `other` is."""
    if dim == 0 or other == 0 or isinstance(other, int):
        return dim == 0 or other != 0
    if len(other.terms) > 1:
        return exact_quotient(dim, other // content(other)) is not None
    return all(substitute(dim, atom, 0) == 0 for atom in other.atoms if atom.low < 1)
