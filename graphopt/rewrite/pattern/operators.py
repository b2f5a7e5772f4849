"""Patterns for nodes: their operands, attributes and outputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import call
from types import EllipsisType
from typing import Any

import onnx_ir as ir

from graphopt.graph.dataflow import has_references
from graphopt.graph.decline import Decline
from graphopt.graph.operators import COMMUTATIVE
from graphopt.graph.reader import Reader
from graphopt.rewrite.pattern import values
from graphopt.rewrite.pattern.core import (
    IGNORED,
    NOTHING_YET,
    Match,
    Number,
    Operand,
    Pattern,
    Screen,
    as_pattern,
    names_in,
)
from graphopt.rewrite.pattern.values import Sizes, Variable

_COUNTING_OUTPUT_AXES = ("ConcatFromSequence", "OneHot", "Unsqueeze")


@dataclass(frozen=True)
class Operator(Pattern):
    """One output of a node, by default the first. Calling it gives operands and attributes."""

    op_types: tuple[str, ...]
    domain: str = ""
    operands: tuple[Pattern, ...] = ()
    open_ended: bool = True
    name: str = IGNORED
    attributes: Mapping[str, object] = field(default_factory=dict)
    output: int | None = 0
    output_count: int | None = None
    anywhere: bool = False

    def __call__(
        self, *operands: Operand | EllipsisType, name: str = IGNORED, **attributes: object
    ) -> "Operator":
        patterns = tuple(as_pattern(o) for o in operands if not isinstance(o, EllipsisType))
        open_ended = not operands or operands[-1] is ...
        called = Operator(self.op_types, self.domain, patterns, open_ended, name, attributes)
        return replace(called, anywhere=len(operands) > 1 and operands[0] is ...)

    def outputs(self, count: int, *, shape: Sizes | None = None) -> tuple[Pattern, ...]:
        """A pattern for each output of one node that has `count`, all of this `shape`."""
        name = f"node {id(self)}" if self.name == IGNORED else self.name
        parts = (replace(self, name=name, output=at, output_count=count) for at in range(count))
        return tuple(values.value(IGNORED, part, shape=shape) for part in parts)

    def any_output(self) -> Pattern:
        return replace(self, output=None)

    @cached_property
    def names(self) -> tuple[str, ...]:
        settings = (want.name for want in self.attributes.values() if isinstance(want, Variable))
        return names_in(self.name, *self.operands, *settings)

    def matches(
        self, reader: Reader, value: ir.Value | None, so_far: Match = NOTHING_YET
    ) -> Iterator[Match]:
        node = None if value is None else value.producer()
        if node is None or not self._accepts(reader, node, value):
            return
        orders = self._runs(node) if self.anywhere else [node.inputs]
        if self.operands and node.op_type in COMMUTATIVE and not self.anywhere:
            orders += [node.inputs[::-1]] * (len(set(node.inputs)) == len(node.inputs) == 2)
        for entered in so_far.including([node]).bind(self.name, node):
            for inputs in orders:
                may_fit = all(map(_may_match, self.operands, inputs))
                if not may_fit or self._number_adds_axes(reader, inputs):
                    continue
                if found := self._with_attributes(reader, node, entered):
                    yield from self._match_operands(reader, inputs, 0, found)

    def _make_screen(self, further: Mapping[str, Screen]) -> Screen:
        op_types = frozenset(self.op_types)
        screens = [operand._make_screen(further) for operand in self.operands]

        def screen(value: ir.Value | None) -> bool:
            node = None if value is None else value.producer()
            if node is None or (op_types and node.op_type not in op_types):
                return False
            if self.anywhere:
                return any(all(map(call, screens, run)) for run in self._runs(node))
            inputs = node.inputs
            if all(map(call, screens, inputs)):
                return True
            return node.op_type in COMMUTATIVE and all(map(call, screens, inputs[::-1]))

        return screen

    def _runs(self, node: ir.Node) -> list[Sequence[ir.Value | None]]:
        inputs, count = node.inputs, len(self.operands)
        return [inputs[start : start + count] for start in range(len(inputs) - count + 1)]

    def _accepts(self, reader: Reader, node: ir.Node, value: ir.Value | None) -> bool:
        if node.domain != self.domain or (self.op_types and node.op_type not in self.op_types):
            return False
        if self.output_count is not None and self.output_count != len(node.outputs):
            return False
        if self.output is not None and node.outputs[self.output] is not value:
            return False
        if not self.open_ended and any(v is not None for v in node.inputs[len(self.operands) :]):
            return False
        return not (reader.model.functions and has_references(node))

    def _with_attributes(self, reader: Reader, node: ir.Node, found: Match) -> Match | None:
        for name, want in self.attributes.items():
            try:
                have = reader.attribute(node, name)
                if isinstance(want, Variable):
                    bound = next(want.bind(found, _comparable(reader, node, name, have)), None)
                else:
                    pair = (_comparable(reader, node, name, each) for each in (have, want))
                    bound = found if have == want or next(pair) == next(pair) else None
                if bound is None:
                    raise Decline(f"its {node.op_type} has {name}={have}")
            except Decline as decline:
                reader._miss(decline.reason)
                return None
            found = bound
        return found

    def _number_adds_axes(self, reader: Reader, inputs: Sequence[ir.Value | None]) -> bool:
        for operand, value in zip(self.operands, inputs, strict=False):
            tensor = reader.tensor(value) if type(operand) is Number else None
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


def _comparable(reader: Reader, node: ir.Node, name: str, setting: Any) -> Any:
    """`setting` with lists as tuples, and axes counted from the front."""
    if isinstance(setting, list | tuple):
        return tuple(_comparable(reader, node, name, each) for each in setting)
    if name not in ("axis", "axes") or not isinstance(setting, int) or setting >= 0:
        return setting
    counted = node.outputs[0] if node.op_type in _COUNTING_OUTPUT_AXES else node.inputs[0]
    return setting if counted is None else setting + reader.rank(counted)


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


def _may_match(pattern: Pattern, value: ir.Value | None) -> bool:
    return pattern._screen(value)
