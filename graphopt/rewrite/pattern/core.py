"""What all patterns are made of: names, numbers, alternatives, and the match that they extend."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from graphopt.graph.constants import constant_tensor
from graphopt.graph.reader import Reader

if TYPE_CHECKING:
    from graphopt.rewrite.pattern.operators import Operator

IGNORED = "_"

Screen: TypeAlias = Callable[[ir.Value | None], bool]


class Match(NamedTuple):
    """One way in which a pattern fits. `nodes` lead to the matched value, and `users` follow."""

    bound: Mapping[str, Any] = {}
    constants: frozenset[str] = frozenset()
    nodes: tuple[ir.Node, ...] = ()
    users: tuple[ir.Node, ...] = ()

    def bind(self, name: str, item: object) -> Iterator["Match"]:
        if name == IGNORED:
            yield self
        elif (earlier := self.bound.get(name, item)) is item or earlier == item:
            yield Match({**self.bound, name: item}, self.constants, self.nodes, self.users)

    def including(self, nodes: Iterable[ir.Node] = (), users: Iterable[ir.Node] = ()) -> "Match":
        return Match(self.bound, self.constants, (*self.nodes, *nodes), (*self.users, *users))

    def argument(self, reader: Reader, name: str) -> Any:
        item = self.bound.get(name)
        return reader.constant(item) if name in self.constants else item

    def arguments(self, reader: Reader, names: Iterable[str]) -> dict[str, Any]:
        return {name: self.argument(reader, name) for name in names}

    def accept(self, reader: Reader, names: Iterable[str]) -> dict[str, Any]:
        """The same, for a rule to build on: the matched nodes join the checked region."""
        reader._seen.update(dict.fromkeys((*self.nodes, *self.users)))
        return self.arguments(reader, names)


NOTHING_YET = Match()


class Pattern(ABC):
    """Made with `op`, `value`, `const` and the like. `a | b` matches either."""

    @abstractmethod
    def matches(
        self, reader: Reader, value: ir.Value | None, so_far: Match = NOTHING_YET
    ) -> Iterator[Match]:
        """Every way to extend `so_far` so that this pattern fits `value`."""

    def bindings(self, reader: Reader, value: ir.Value | None) -> Iterator[dict[str, Any]]:
        for found in self.matches(reader, value) if self.may_match(value) else ():
            yield found.accept(reader, self.names)

    def may_match(self, value: ir.Value | None) -> bool:
        """A quick look at operators and constants alone. False rules out every match."""
        return self._screen(value)

    @cached_property
    def _screen(self) -> Screen:
        return self._make_screen({})

    def _make_screen(self, further: Mapping[str, Screen]) -> Screen:
        """`may_match` as one function, in which named values must pass `further` screens too."""
        return lambda value: True

    @property
    def names(self) -> tuple[str, ...]:
        return ()

    @property
    def _heads(self) -> tuple["Pattern", ...]:
        """The patterns, one of which matches the same value as this one."""
        return ()

    def __or__(self, other: "Operand") -> "Pattern":
        return _Either((self, as_pattern(other)))

    def __ror__(self, other: "Operand") -> "Pattern":
        return _Either((as_pattern(other), self))


Operand: TypeAlias = Pattern | str | float


@dataclass(frozen=True)
class Refinement(Pattern):
    """A pattern that matches where `inner` does, and asks for more."""

    inner: Pattern

    @abstractmethod
    def refine(self, reader: Reader, value: ir.Value, found: Match) -> Iterator[Match]: ...

    def matches(
        self, reader: Reader, value: ir.Value | None, so_far: Match = NOTHING_YET
    ) -> Iterator[Match]:
        for found in self.inner.matches(reader, value, so_far):
            yield from [found] if value is None else self.refine(reader, value, found)

    def _make_screen(self, further: Mapping[str, Screen]) -> Screen:
        return self.inner._make_screen(further)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return self.inner.names

    @property
    def _heads(self) -> tuple[Pattern, ...]:
        return (self.inner,)


@dataclass(frozen=True)
class Named(Pattern):
    name: str
    constant: bool = False

    def matches(
        self, reader: Reader, value: ir.Value | None, so_far: Match = NOTHING_YET
    ) -> Iterator[Match]:
        if self._screen(value):
            if self.constant:
                so_far = so_far._replace(constants=so_far.constants | {self.name})
            yield from so_far.bind(self.name, value)

    def _make_screen(self, further: Mapping[str, Screen]) -> Screen:
        return _is_constant if self.constant else further.get(self.name, _is_given)

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,)


class _Absent(Pattern):
    def matches(
        self, reader: Reader, value: ir.Value | None, so_far: Match = NOTHING_YET
    ) -> Iterator[Match]:
        if value is None:
            yield so_far


@dataclass(frozen=True)
class Number(Pattern):
    """A one-element constant that is exactly `number` in its own type."""

    number: float

    def matches(
        self, reader: Reader, value: ir.Value | None, so_far: Match = NOTHING_YET
    ) -> Iterator[Match]:
        tensor = reader.tensor(value)
        if tensor is None or tensor.size != 1 or tensor.dtype.is_string():
            return
        array = tensor.numpy()
        floating = tensor.dtype.is_floating_point()
        if array.item() == (np.array(self.number, array.dtype).item() if floating else self.number):
            yield so_far

    def _make_screen(self, further: Mapping[str, Screen]) -> Screen:
        return _is_constant


@dataclass(frozen=True)
class _Either(Pattern):
    choices: tuple[Pattern, Pattern]

    def matches(
        self, reader: Reader, value: ir.Value | None, so_far: Match = NOTHING_YET
    ) -> Iterator[Match]:
        for choice in self.choices:
            if choice._screen(value):
                yield from choice.matches(reader, value, so_far)

    def _make_screen(self, further: Mapping[str, Screen]) -> Screen:
        return any_of(*(choice._make_screen(further) for choice in self.choices))

    @cached_property
    def names(self) -> tuple[str, ...]:
        return names_in(*self.choices)

    @property
    def _heads(self) -> tuple[Pattern, ...]:
        return self.choices


def any_of(first: Screen, second: Screen) -> Screen:
    return lambda value: first(value) or second(value)


def _is_given(value: ir.Value | None) -> bool:
    return value is not None


def _is_constant(value: ir.Value | None) -> bool:
    return constant_tensor(value) is not None


def optional(operand: Operand) -> Pattern:
    """An input, or a user, that may be missing, in which case the rule receives None."""
    return as_pattern(operand) | _Absent()


def as_pattern(operand: Operand) -> Pattern:
    if isinstance(operand, Pattern):
        return operand
    return Named(operand) if isinstance(operand, str) else Number(operand)


def names_in(*parts: Pattern | str) -> tuple[str, ...]:
    nested = ([part] if isinstance(part, str) else part.names for part in parts)
    return tuple(dict.fromkeys(name for names in nested for name in names))


def parameters_of(function: Callable[..., Any], pattern: Pattern) -> tuple[str, ...]:
    """The names that `function` asks for after `rw`. Keyword-only parameters are options."""
    formals = list(inspect.signature(function).parameters.values())[1:]
    parameters = tuple(each.name for each in formals if each.kind is not each.KEYWORD_ONLY)
    if unknown := [name for name in parameters if name not in pattern.names]:
        raise TypeError(f"{function.__name__} takes {unknown}, which its pattern does not bind")
    return parameters


def roots(pattern: Pattern) -> list["Operator"]:
    """The operators at which `pattern` can match."""
    if hasattr(pattern, "op_types"):
        return [pattern]  # type: ignore[list-item]
    if not isinstance(pattern, Pattern) or not pattern._heads:
        raise TypeError("a rule's pattern must start with an operator, such as op.Relu('x')")
    return [root for head in pattern._heads for root in roots(head)]
