"""Looking further than a fixed number of nodes: paths, users, and dataflow analyses."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import onnx_ir as ir

from graphopt.graph.builder import Builder
from graphopt.graph.reader import Reader
from graphopt.rewrite.pattern.core import (
    IGNORED,
    NOTHING_YET,
    Match,
    Operand,
    Pattern,
    Refinement,
    Screen,
    any_of,
    as_pattern,
    names_in,
)

T = TypeVar("T")

# The steps that any search takes from one place, so that matching is linear in the graph's size.
REACH = 16
_PREVIOUS = "previous"


class Path(NamedTuple):
    """In the order of the dataflow, `nodes[i]` makes `values[i + 1]` of `values[i]`.

    `steps[i]` is what the names in the pattern of that step stand for.
    """

    values: tuple[ir.Value, ...]
    nodes: tuple[ir.Node, ...] = ()
    steps: tuple[dict[str, Any], ...] = ()

    def redraft(self, rw: Builder, source: ir.Value) -> ir.Value:
        """Draft the same nodes on another source."""
        for node, old in zip(self.nodes, self.values, strict=False):
            source = rw.copy(node, *(source if v is old else v for v in node.inputs)).outputs[0]
        return source


def _joined(first: Path, second: Path) -> Path:
    return Path(
        first.values + second.values, first.nodes + second.nodes, first.steps + second.steps
    )


@dataclass(frozen=True)
class _Route:
    """How a path is made of steps."""

    step: Pattern
    at_least: int
    nearest_first: bool
    downstream: bool

    def paths(
        self, reader: Reader, start: ir.Value, so_far: Match
    ) -> Iterator[tuple[Path, tuple[ir.Node, ...]]]:
        """One path to each value in reach, with all the nodes that its steps matched."""
        if not self.downstream and not self.step.may_match(start):
            return iter([] if self.at_least else [(Path((start,)), ())])
        found = self._breadth_first(reader, start, Match(so_far.bound, so_far.constants))
        ordered = found if self.nearest_first else reversed(list(found))
        return (each for each in ordered if len(each[0].nodes) >= self.at_least)

    def _breadth_first(
        self, reader: Reader, start: ir.Value, outer: Match
    ) -> Iterator[tuple[Path, tuple[ir.Node, ...]]]:
        queue: list[tuple[ir.Value, Path, tuple[ir.Node, ...]]] = [(start, Path((start,)), ())]
        reached = {start}
        for end, path, matched in queue:  # grows as it is read
            yield path, matched
            for before, node, after, found in self._steps(reader, end, outer):
                if (new := after if self.downstream else before) in reached or len(queue) > REACH:
                    continue
                reached.add(new)
                hop = Path((new,), (node,), (found.arguments(reader, self.step.names),))
                longer = _joined(path, hop) if self.downstream else _joined(hop, path)
                queue.append((new, longer, (*matched, *found.nodes)))

    def _steps(
        self, reader: Reader, end: ir.Value, outer: Match
    ) -> Iterator[tuple[ir.Value, ir.Node, ir.Value, Match]]:
        for after in [user.outputs[0] for user in _users(end)] if self.downstream else [end]:
            node = after.producer()
            if node is None or not node.inputs or not self.step.may_match(after):
                continue
            for found in self.step.matches(reader, after, outer):
                before = found.bound.get(_PREVIOUS, node.inputs[0])
                if before is not None and (before is end or not self.downstream):
                    yield before, node, after, found


@dataclass(frozen=True)
class _Through(Pattern):
    route: _Route
    source: Pattern
    name: str

    def matches(
        self, reader: Reader, value: ir.Value | None, so_far: Match = NOTHING_YET
    ) -> Iterator[Match]:
        for path, matched in self.route.paths(reader, value, so_far) if value else ():
            if self.source.may_match(path.values[0]):
                for entered in so_far.including(matched).bind(self.name, path):
                    yield from self.source.matches(reader, path.values[0], entered)

    def _make_screen(self, further: Mapping[str, Screen]) -> Screen:
        step = self.route.step._screen
        return step if self.route.at_least else any_of(step, self.source._make_screen(further))

    @cached_property
    def names(self) -> tuple[str, ...]:
        return names_in(self.name, self.source)

    @property
    def _heads(self) -> tuple[Pattern, ...]:
        return (self.route.step,) if self.route.at_least else (self.route.step, self.source)


def through(
    step: Pattern,
    source: Operand = IGNORED,
    *,
    name: str = IGNORED,
    at_least: int = 0,
    nearest_first: bool = False,
) -> Pattern:
    """`source`, after any number of nodes that each match `step`. `name` binds their `Path`.

    A step goes on at what it calls "previous", or else at its first input. The longest path is
    tried first.
    """
    route = _Route(step, at_least, nearest_first, downstream=False)
    return _Through(route, as_pattern(source), name)


@dataclass(frozen=True)
class _FollowedBy(Refinement):
    route: _Route
    end: Pattern
    name: str

    def refine(self, reader: Reader, value: ir.Value, found: Match) -> Iterator[Match]:
        for path, matched in self.route.paths(reader, value, found):
            for entered in found.including(users=matched).bind(self.name, path):
                yield from self.end.matches(reader, path.values[-1], entered)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return names_in(self.inner, self.name, self.end)


def followed_by(
    start: Operand,
    step: Pattern,
    end: Operand = IGNORED,
    *,
    name: str = IGNORED,
    at_least: int = 0,
    nearest_first: bool = False,
) -> Pattern:
    """Like `through`, but the path begins at `start` and goes on through its users to `end`."""
    route = _Route(step, at_least, nearest_first, downstream=True)
    return _FollowedBy(as_pattern(start), route, as_pattern(end), name)


@dataclass(frozen=True)
class _UsedBy(Refinement):
    user: Pattern

    def refine(self, reader: Reader, value: ir.Value, found: Match) -> Iterator[Match]:
        outer = Match(found.bound, found.constants)
        for result in [*(user.outputs[0] for user in _users(value)), None]:
            for more in self.user.matches(reader, result, outer):
                users = (*found.users, *more.nodes, *more.users)
                yield Match(more.bound, more.constants, found.nodes, users)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return names_in(self.inner, self.user)


def used_by(operand: Operand, user: Pattern) -> Pattern:
    """`operand`, where a node of its graph that reads it matches `user`."""
    return _UsedBy(as_pattern(operand), user)


@dataclass(frozen=True)
class _OnlyUsedBy(Refinement):
    user: Pattern
    name: str

    def refine(self, reader: Reader, value: ir.Value, found: Match) -> Iterator[Match]:
        users = _users(value)
        fitting = {n for n in users if any(self.user.matches(reader, n.outputs[0], found))}
        if reader.are_used_only_by([value], fitting):
            yield from found.including(users=users).bind(self.name, users)
        else:
            reader._miss("a value is used elsewhere")

    @cached_property
    def names(self) -> tuple[str, ...]:
        return names_in(self.inner, self.name)


def only_used_by(operand: Operand, user: Pattern, *, name: str = IGNORED) -> Pattern:
    """`operand`, where all nodes that read it are of its graph and match `user`.

    `name` binds those nodes. Names that only `user` has are not bound.
    """
    return _OnlyUsedBy(as_pattern(operand), user, name)


def _users(value: ir.Value) -> list[ir.Node]:
    return [node for node in value.consumers() if node.graph is value.graph and node.outputs]


def analysis(
    otherwise: Any, *, shared: bool = True
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Make a fact about values of a function that derives it from the same fact about operands.

    The function takes `rw`, a value, the standard node that computes it or None, and any further
    hashable arguments. It is called without the node, once for each value. Out of reach the answer
    is `otherwise`. If `shared`, the nodes behind any answer but None join the checked region.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(function)
        def derive(rw: Reader, value: ir.Value, *arguments: Hashable) -> Any:
            pending, known = rw._analyses.setdefault(function, ([], {}))
            if (key := (value, *arguments)) in known or len(pending) >= REACH:
                return known.get(key, otherwise)
            pending.append(value)
            try:
                known[key] = fact = function(rw, value, rw._standard_producer(value), *arguments)
            finally:
                pending.pop()
                if not pending:
                    known.clear()
            if shared and fact is not None:
                rw.producer(value)
            return fact

        return derive

    return decorate
