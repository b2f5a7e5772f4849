"""Patterns that ask something of a value: a shape, a type, a constraint, or what it stands for."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import EllipsisType
from typing import Any, Generic, TypeAlias, TypeVar

import onnx_ir as ir

from graphopt.base.types import Array
from graphopt.graph.decline import Decline
from graphopt.graph.reader import Reader
from graphopt.rewrite.pattern.core import (
    IGNORED,
    NOTHING_YET,
    Match,
    Named,
    Operand,
    Pattern,
    Refinement,
    Screen,
    as_pattern,
    names_in,
    parameters_of,
)

T = TypeVar("T")

_SHARED = "an intermediate value is used elsewhere"


@dataclass(frozen=True)
class Variable:
    """A name for a size, for a run of `many` sizes, or for the setting of an attribute."""

    name: str
    many: bool = False
    fixed: bool = False

    def bind(self, so_far: Match, item: Any) -> Iterator[Match]:
        if not self.fixed or all(isinstance(n, int) for n in (item if self.many else [item])):
            yield from so_far.bind(self.name, item)

    def __repr__(self) -> str:
        if self.many and self.name == IGNORED:
            return "..."
        return "fixed " * self.fixed + "*" * self.many + self.name


Sizes: TypeAlias = Sequence[int | str | Variable | EllipsisType]
Types: TypeAlias = ir.DataType | Collection[ir.DataType]


def dims(names: str, *, fixed: bool = False) -> tuple[Variable, ...]:
    """Named sizes for `shape=`. "*name" is any number of axes. `fixed` ones match only numbers."""
    return tuple(Variable(name.lstrip("*"), name[0] == "*", fixed) for name in names.split())


def attr(name: str) -> Variable:
    """Binds an attribute, as in `op.Concat(axis=attr("axis"))`. Axes count from the front."""
    return Variable(name)


@dataclass(frozen=True)
class _Typed(Refinement):
    name: str
    shape: tuple[int | Variable, ...] | None
    dtypes: Collection[ir.DataType] | None

    def refine(self, reader: Reader, value: ir.Value, found: Match) -> Iterator[Match]:
        if self.dtypes is not None and reader.shapes.dtype(value) not in self.dtypes:
            wanted = " or ".join(dtype.name.lower() for dtype in self.dtypes)
            reader._miss(f"{self._subject} is not {wanted}")
        elif (sized := self._with_sizes(reader, value, found)) is None:
            reader._miss(f"{self._subject} is not known to have the shape {self._shape_text}")
        else:
            yield from sized.bind(self.name, value)

    def _with_sizes(self, reader: Reader, value: ir.Value, found: Match) -> Match | None:
        if self.shape is None:
            return found
        if (actual := reader.shapes.shape(value)) is None:
            return None
        sizes: list[Any] = list(actual)
        for at, wanted in enumerate(self.shape):
            if isinstance(wanted, Variable) and wanted.many:
                end = max(at, at + len(sizes) - len(self.shape) + 1)
                sizes[at:end] = [actual[at:end]]
        if len(sizes) != len(self.shape):
            return None
        for wanted, size in zip(self.shape, sizes, strict=True):
            if isinstance(wanted, Variable) and (bound := next(wanted.bind(found, size), None)):
                found = bound
            elif wanted != size:
                return None
        return found

    @cached_property
    def _subject(self) -> str:
        return next((name for name in self.names if name != IGNORED), "a value")

    @cached_property
    def _shape_text(self) -> str:
        return str(list(self.shape or ()))

    @cached_property
    def names(self) -> tuple[str, ...]:
        sizes = (size.name for size in self.shape or () if isinstance(size, Variable))
        return names_in(self.name, self.inner, *sizes)


def value(
    name: str = IGNORED,
    pattern: Operand = IGNORED,
    *,
    shape: Sizes | None = None,
    dtype: Types | None = None,
) -> Pattern:
    """A value that matches `pattern`, and has this shape and one of these types."""
    sizes = None if shape is None else tuple(map(_as_size, shape))
    if sum(isinstance(size, Variable) and size.many for size in sizes or ()) > 1:
        raise TypeError("a shape may have only one `...` or `*name`")
    dtypes = [dtype] if isinstance(dtype, ir.DataType) else dtype
    return _Typed(as_pattern(pattern), name, sizes, dtypes)


def _as_size(size: int | str | Variable | EllipsisType) -> int | Variable:
    if isinstance(size, EllipsisType):
        return Variable(IGNORED, many=True)
    return dims(size)[0] if isinstance(size, str) else size


def const(
    name: str = IGNORED, *, shape: Sizes | None = None, dtype: Types | None = None
) -> Pattern:
    """A constant. The rule receives its data as an array."""
    named = Named(name, constant=True)
    return named if shape is dtype is None else value(IGNORED, named, shape=shape, dtype=dtype)


@dataclass(frozen=True)
class _Constrained(Refinement):
    holds: Callable[[Any, ir.Value], object]
    reason: str

    def refine(self, reader: Reader, value: ir.Value, found: Match) -> Iterator[Match]:
        try:
            failure = None if self.holds(reader, value) else self.reason
        except Decline as decline:
            failure = decline.reason
        if failure is None:
            yield found
        else:
            reader._miss(failure)


def constraint(
    reason: str,
) -> Callable[[Callable[[Any, ir.Value], object]], Callable[[Operand], Pattern]]:
    """Make a test of `rw` and a value into a wrapper for patterns. `reason` is for a failure."""
    return lambda holds: lambda operand: _Constrained(as_pattern(operand), holds, reason)


@constraint(_SHARED)
def exclusive(rw: Reader, value: ir.Value) -> bool:
    """One node reads the value, and it is no output of its graph."""
    return rw.sole_consumer(value) is not None


class Closed(Refinement):
    """No node outside the match reads what the nodes before its root compute."""

    def refine(self, reader: Reader, value: ir.Value, found: Match) -> Iterator[Match]:
        inner = (v for node in found.nodes if node is not value.producer() for v in node.outputs)
        if reader.are_used_only_by(inner, {*found.nodes, *found.users}):
            yield found
        else:
            reader._miss(_SHARED)


@dataclass(frozen=True)
class Extractor(Generic[T]):
    """Calling it gives a pattern that binds `name` to what the function makes of a value."""

    pattern: Pattern
    function: Callable[..., T | None]
    parameters: tuple[str, ...]
    operands: Sequence[str]

    def __call__(self, name: str = IGNORED, *operands: Operand) -> Pattern:
        return _Extracted(self, name, tuple(map(as_pattern, operands)))

    def of(self, rw: Reader, value: ir.Value | None) -> T | None:
        """The same outside a pattern: what the function makes of `value`, or None."""
        for result, found in self._results(rw, value) if self.pattern.may_match(value) else ():
            found.accept(rw, ())
            return result
        return None

    def _results(self, reader: Reader, value: ir.Value | None) -> Iterator[tuple[T, Match]]:
        for found in self.pattern.matches(reader, value):
            try:
                result = self.function(reader, **found.arguments(reader, self.parameters))
            except Decline as decline:
                reader._miss(decline.reason)
                continue
            if result is not None:
                yield result, found


@dataclass(frozen=True)
class _Extracted(Pattern):
    extractor: Extractor[Any]
    name: str
    operands: tuple[Pattern, ...]

    def matches(
        self, reader: Reader, value: ir.Value | None, so_far: Match = NOTHING_YET
    ) -> Iterator[Match]:
        for result, found in self.extractor._results(reader, value):
            ways = list(so_far.including(found.nodes, found.users).bind(self.name, result))
            for operand, name in zip(self.operands, self.extractor.operands, strict=False):
                source = found.bound[name] if name in found.bound else getattr(result, name)
                ways = [further for way in ways for further in operand.matches(reader, source, way)]
            yield from ways

    def _make_screen(self, further: Mapping[str, Screen]) -> Screen:
        pairs = zip(self.extractor.operands, self.operands, strict=False)
        inner = {name: operand._make_screen(further) for name, operand in pairs}
        return self.extractor.pattern._make_screen(inner)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return names_in(self.name, *self.operands)

    @property
    def _heads(self) -> tuple[Pattern, ...]:
        return (self.extractor.pattern,)


def extractor(
    pattern: Pattern, *, operands: Sequence[str] = ()
) -> Callable[[Callable[..., T | None]], Extractor[T]]:
    """Make a reusable part of patterns. Its function is like a rule's, and answers with anything.

    None, or raising `Decline`, means no match. The names in `pattern` stay private. `operands` are
    those of them, or fields of the answer, at which an outer pattern can go on.
    """
    return lambda function: Extractor(pattern, function, parameters_of(function, pattern), operands)


@extractor(value("number", const()))
def scalar(rw: Reader, number: ir.Value) -> float | None:
    """The number in a constant of one element."""
    tensor = rw.tensor(number)
    if tensor is None or tensor.size != 1 or tensor.dtype.is_string():
        return None
    array: Array = tensor.numpy()
    return float(array.item())
