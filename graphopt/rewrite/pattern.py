"""Patterns over a graph, written like the expressions that they match."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import has_references
from graphopt.graph.decline import Decline
from graphopt.graph.operators import COMMUTATIVE
from graphopt.graph.reader import Reader

_IGNORED = "_"


class Match(NamedTuple):
    """One way in which a pattern fits."""

    bound: Mapping[str, ir.Value | ir.Node] = {}
    constants: frozenset[str] = frozenset()
    nodes: tuple[ir.Node, ...] = ()

    def bind(self, name: str, item: ir.Value | ir.Node) -> Iterator["Match"]:
        if name == _IGNORED:
            yield self
        elif self.bound.get(name, item) is item:
            yield Match({**self.bound, name: item}, self.constants, self.nodes)

    def argument(self, reader: Reader, name: str) -> Any:
        item = self.bound.get(name)
        if name in self.constants and isinstance(item, ir.Value):
            return reader.constant(item)
        return item


_NOTHING_YET = Match()


class Pattern(ABC):
    """Made with `op`, `const` and `optional`. `a | b` matches either."""

    @abstractmethod
    def matches(
        self, reader: Reader, value: ir.Value | None, so_far: Match = _NOTHING_YET
    ) -> Iterator[Match]:
        """Every way to extend `so_far` so that this pattern fits `value`."""

    def first_match(self, reader: Reader, value: ir.Value) -> dict[str, Any] | None:
        for found in self.matches(reader, value) if self.may_match(value) else ():
            reader._seen.update(dict.fromkeys(found.nodes))
            return {name: found.argument(reader, name) for name in self.names}
        return None

    def may_match(self, value: ir.Value | None) -> bool:
        """A quick look at operators and constants alone. False rules out every match."""
        return True

    @property
    def names(self) -> tuple[str, ...]:
        return ()

    def __or__(self, other: "Operand") -> "Pattern":
        return Either((self, _as_pattern(other)))

    def __ror__(self, other: "Operand") -> "Pattern":
        return Either((_as_pattern(other), self))


Operand: TypeAlias = Pattern | str | float


@dataclass(frozen=True)
class _Named(Pattern):
    name: str
    constant: bool = False

    def matches(
        self, reader: Reader, value: ir.Value | None, so_far: Match = _NOTHING_YET
    ) -> Iterator[Match]:
        if value is None or (self.constant and reader.tensor(value) is None):
            return
        if self.constant:
            so_far = Match(so_far.bound, so_far.constants | {self.name}, so_far.nodes)
        yield from so_far.bind(self.name, value)

    def may_match(self, value: ir.Value | None) -> bool:
        return value is not None and not (self.constant and constant_tensor(value) is None)

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,)


class _Absent(Pattern):
    def matches(
        self, reader: Reader, value: ir.Value | None, so_far: Match = _NOTHING_YET
    ) -> Iterator[Match]:
        if value is None:
            yield so_far


@dataclass(frozen=True)
class _Number(Pattern):
    """A one-element constant that is exactly `number` in its own type."""

    number: float

    def matches(
        self, reader: Reader, value: ir.Value | None, so_far: Match = _NOTHING_YET
    ) -> Iterator[Match]:
        tensor = reader.tensor(value)
        if tensor is None or tensor.size != 1 or tensor.dtype.is_string():
            return
        array = tensor.numpy()
        floating = tensor.dtype.is_floating_point()
        if array.item() == (np.array(self.number, array.dtype).item() if floating else self.number):
            yield so_far

    def may_match(self, value: ir.Value | None) -> bool:
        return value is not None and constant_tensor(value) is not None


@dataclass(frozen=True)
class Either(Pattern):
    choices: tuple[Pattern, ...]

    def matches(
        self, reader: Reader, value: ir.Value | None, so_far: Match = _NOTHING_YET
    ) -> Iterator[Match]:
        for choice in self.choices:
            yield from choice.matches(reader, value, so_far)

    def may_match(self, value: ir.Value | None) -> bool:
        return any(map(_may_match, self.choices, itertools.repeat(value)))

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for choice in self.choices for name in choice.names))


@dataclass(frozen=True)
class Operator(Pattern):
    """The first output of a node. Calling it gives the node's operands and attributes."""

    op_types: tuple[str, ...]
    domain: str = ""
    operands: tuple[Pattern, ...] = ()
    open_ended: bool = True
    name: str = _IGNORED
    attributes: Mapping[str, object] = field(default_factory=dict)

    def __call__(
        self, *operands: Operand | EllipsisType, name: str = _IGNORED, **attributes: object
    ) -> "Operator":
        patterns = tuple(_as_pattern(o) for o in operands if not isinstance(o, EllipsisType))
        open_ended = not operands or operands[-1] is ...
        return Operator(self.op_types, self.domain, patterns, open_ended, name, attributes)

    @cached_property
    def names(self) -> tuple[str, ...]:
        inner = (name for operand in self.operands for name in operand.names)
        return tuple(dict.fromkeys([self.name, *inner]))

    def matches(
        self, reader: Reader, value: ir.Value | None, so_far: Match = _NOTHING_YET
    ) -> Iterator[Match]:
        node = None if value is None else value.producer()
        if node is None or node.outputs[0] is not value or not self._accepts(reader, node):
            return
        orders = [node.inputs]
        if node.op_type in COMMUTATIVE and len(set(node.inputs)) == len(node.inputs) == 2:
            orders.append(node.inputs[::-1])
        so_far = Match(so_far.bound, so_far.constants, (*so_far.nodes, node))
        for entered in so_far.bind(self.name, node):
            for inputs in orders:
                may_fit = all(map(_may_match, self.operands, inputs))
                if may_fit and not self._number_adds_axes(reader, inputs):
                    yield from self._match_operands(reader, inputs, 0, entered)

    def may_match(self, value: ir.Value | None) -> bool:
        node = None if value is None else value.producer()
        if node is None or (self.op_types and node.op_type not in self.op_types):
            return False
        inputs = node.inputs
        if all(map(_may_match, self.operands, inputs)):
            return True
        return node.op_type in COMMUTATIVE and all(map(_may_match, self.operands, inputs[::-1]))

    def _accepts(self, reader: Reader, node: ir.Node) -> bool:
        if node.domain != self.domain or (self.op_types and node.op_type not in self.op_types):
            return False
        if not self.open_ended and any(v is not None for v in node.inputs[len(self.operands) :]):
            return False
        if reader.model.functions and has_references(node):
            return False
        try:
            return not self.attributes or all(
                reader.attribute(node, name) == (tuple(want) if isinstance(want, list) else want)
                for name, want in self.attributes.items()
            )
        except Decline:
            return False

    def _number_adds_axes(self, reader: Reader, inputs: Sequence[ir.Value | None]) -> bool:
        for operand, value in zip(self.operands, inputs, strict=False):
            tensor = reader.tensor(value) if type(operand) is _Number else None
            if tensor is not None and (rank := len(tensor.shape)):
                others = (reader.shapes.shape(v) for v in inputs if v not in (None, value) and v)
                if all(shape is None or len(shape) < rank for shape in others):
                    return True
        return False

    def _match_operands(
        self, reader: Reader, inputs: Sequence[ir.Value | None], position: int, so_far: Match
    ) -> Iterator[Match]:
        if position == len(self.operands):
            yield so_far
            return
        value = inputs[position] if position < len(inputs) else None
        for extended in self.operands[position].matches(reader, value, so_far):
            yield from self._match_operands(reader, inputs, position + 1, extended)


class _Operators:
    """`op.Conv(...)` is one operator, `op("Add", "Sub")(...)` any of several, `op()` any at all.

    An operand is a pattern, a name to bind (the same name means the same value, "_" any value),
    or a number. A last `...` allows more operands, as does giving none. `name=` binds the node,
    and other keywords are attributes that must be equal. Commutative operators match both ways.
    """

    def __call__(self, *op_types: str, domain: str = "") -> Operator:
        return Operator(op_types, domain)

    def __getattr__(self, op_type: str) -> Operator:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        return Operator((op_type,))


op = _Operators()


def const(name: str = _IGNORED) -> Pattern:
    """A constant. The rule receives its data as an array."""
    return _Named(name, constant=True)


def optional(operand: Operand) -> Pattern:
    """An input that may be left out, in which case the rule receives None."""
    return _as_pattern(operand) | _Absent()


def roots(pattern: Pattern) -> list[Operator]:
    """The operators at which `pattern` can match."""
    if isinstance(pattern, Either):
        return [root for choice in pattern.choices for root in roots(choice)]
    if not isinstance(pattern, Operator):
        raise TypeError("a rule's pattern must start with an operator, such as op.Relu('x')")
    return [pattern]


def _may_match(pattern: Pattern, value: ir.Value | None) -> bool:
    return pattern.may_match(value)


def _as_pattern(operand: Operand) -> Pattern:
    if isinstance(operand, Pattern):
        return operand
    return _Named(operand) if isinstance(operand, str) else _Number(operand)
