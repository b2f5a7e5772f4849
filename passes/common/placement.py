"""Places Transposes: which nodes should work on permuted axes, and how they are drafted.

A value needs one Transpose if its producer and its readers do not all agree on the order of its
axes. So the best choice is a minimum cut.
"""

import graphlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from graphopt import Dim, Node, Rewriter, Size, Value
from graphopt.toolkit import operand, perm_of

from .cut import Link, Side, cheapest_inside
from .permutation import Perm, Step, inverse, is_identity, permute, transposed
from .uses import readers

# One Transpose fewer outweighs any difference in their sizes.
COST_OF_A_TRANSPOSE = 2**60
_ASSUMED_SIZE = 64

Transposed: TypeAlias = tuple[Value, Perm]


def elements(shape: Sequence[Dim]) -> int:
    """A typical number of them, for comparing amounts of data."""
    return math.prod(size if isinstance(size, int) else _estimate(size) for size in shape)


def _estimate(size: Size) -> int:
    try:
        return max(1, size.evaluate(dict.fromkeys(size.symbols, _ASSUMED_SIZE)))
    except ZeroDivisionError:
        return _ASSUMED_SIZE


def is_transpose(rw: Rewriter, node: Node | None) -> bool:
    """Whether `node` is a Transpose that may be merged with another."""
    if node is None or node.op_type != "Transpose" or node.domain:
        return False
    return node.graph is rw.graph and not rw.is_kept(node)


class Solver:
    """step_for: how a node can read or write a value in the order `perm`, or None.
    cost: of a Transpose between a shape and that order.
    settled: steps that are taken in any case.
    """

    def __init__(
        self,
        rw: Rewriter,
        step_for: Callable[[Node, Perm], Step | None],
        cost: Callable[[Sequence[Dim]], int],
        settled: Iterable[Step] = (),
    ) -> None:
        self._rw, self._step_for, self._cost = rw, step_for, cost
        self._settled = {node: step for step in settled for node in step.nodes}
        self._visited: set[Transposed] = set()

    def around(self, start: Value, perm: Perm) -> list[Step]:
        """The steps to take, of those whose choice bears on whether `start` is permuted."""
        steps: dict[Node, Step] = {}
        reached: dict[Value, Perm] = {}
        waiting = [(start, perm)]
        for value, order in waiting:  # grows as it is read
            if value in reached or not self._visit(value, order):
                continue
            reached[value] = order
            for node in filter(None, (value.producer(), *readers(value))):
                is_open = node not in steps and node not in self._settled
                if is_open and (step := self._step(node, value, order)):
                    steps[node] = step
                    waiting += step.ports
        inside = cheapest_inside(
            Link([*self._members(value, order, steps)], self._cost(self._rw.shape(value)))
            for value, order in reached.items()
        )
        return [step for step in steps.values() if step in inside]

    def _visit(self, value: Value, perm: Perm) -> bool:
        """Whether the order of `value` is a choice that has not been made yet."""
        if is_identity(perm) or (value, perm) in self._visited:
            return False
        self._visited.add((value, perm))
        rank = len(self._rw.shapes.shape(value) or ())
        return rank == len(perm) and self._rw.tensor(value) is None

    def _step(self, node: Node, value: Value, perm: Perm) -> Step | None:
        if node.graph is not self._rw.graph or self._rw.is_kept(node):
            return None
        step = self._step_for(node, perm)
        return step if step and (value, perm) in step.ports else None

    def _members(self, value: Value, perm: Perm, steps: dict[Node, Step]) -> Iterator[Step | Side]:
        """Whose choice the order of `value` is. A Transpose has a say only if it can vanish."""
        rw = self._rw
        if value.is_graph_output():
            yield Side.OUTSIDE
        uses = (use for use in value.uses() if use.node.graph is not None)
        for node, position in [(value.producer(), None), *uses]:
            if node and is_transpose(rw, node):
                if perm_of(rw, node) == (inverse(perm) if position is None else perm):
                    yield Side.INSIDE
                continue
            step = steps.get(node) or self._settled.get(node) if node else None
            if step and position in (None, *step.data) and (value, perm) in step.ports:
                yield Side.INSIDE if node in self._settled else step
            else:
                yield Side.OUTSIDE


class Region:
    """Steps that are taken together. Transposes at its borders merge with those it needs there."""

    def __init__(self, rw: Rewriter, steps: Sequence[Step]) -> None:
        self._rw = rw
        self._steps = {node: step for step in steps for node in step.nodes}
        self._writers = {value: step for step in steps for value in step.outputs}
        self._exits = [n for v in self._writers for n in readers(v) if is_transpose(rw, n)]
        results = [*self._writers, *(node.outputs[0] for node in self._exits)]
        self._results = [value for value in results if self._is_needed_as_it_is(value)]
        self._drafted: dict[Transposed, Value] = {}

    def transposes(self) -> tuple[list[Transposed], list[Transposed]]:
        """Those that go, and those that come."""
        rw, steps = self._rw, dict.fromkeys(self._steps.values())
        inputs = [(value, step.perm) for step in steps for value in step.inputs]
        wanted = [*inputs, *((value, self._upright(value)) for value in self._results)]
        located = {self._locate(value, perm) for value, perm in wanted if rw.tensor(value) is None}
        unread = (value.producer() for value, _ in inputs if not self._is_needed_as_it_is(value))
        gone = {node for node in (*unread, *self._exits) if node and is_transpose(rw, node)}
        going = [(node.outputs[0], perm_of(rw, node)) for node in gone]
        coming = [
            (value, perm)
            for value, perm in located
            if not is_identity(perm) and self._existing(value, perm) in (None, *gone)
        ]
        return going, coming

    def reads_its_own_results(self) -> bool:
        """One that a step takes as it is, such as a maximum over all axes, is computed twice."""
        return any(node in self._steps for v in self._results for node in self._plain_readers(v))

    def draft(self) -> dict[Value, Value]:
        earlier = {
            step: [*filter(None, (self._writers.get(self._source(v)) for v in step.inputs))]
            for step in self._steps.values()
        }
        for step in graphlib.TopologicalSorter(earlier).static_order():
            results = step.draft(*(self._fetch(value, step.perm) for value in step.inputs))
            for old, new in zip(step.outputs, results, strict=True):
                self._drafted[old, self._upright(old)] = new
        return {value: self._fetch(value, self._upright(value)) for value in self._results}

    def _is_needed_as_it_is(self, value: Value) -> bool:
        is_written = value in self._writers
        others = (n for n in self._plain_readers(value) if not (is_written and n in self._exits))
        return value.is_graph_output() or next(others, None) is not None

    def _plain_readers(self, value: Value) -> list[Node]:
        """The nodes that read `value` other than as the data of a step."""
        return [
            node
            for node, position in value.uses()
            if node.graph and (node not in self._steps or position not in self._steps[node].data)
        ]

    def _upright(self, value: Value) -> Perm:
        return tuple(range(self._rw.rank(value)))

    def _source(self, value: Value) -> Value:
        node = value.producer()
        return operand(node) if node and is_transpose(self._rw, node) else value

    def _locate(self, value: Value, perm: Perm) -> Transposed:
        """The value that will exist, and its Transpose that equals `Transpose(value, perm)`."""
        if (node := value.producer()) and is_transpose(self._rw, node):
            value, perm = operand(node), permute(perm_of(self._rw, node), perm)
        if value in self._writers:
            perm = permute(inverse(self._writers[value].outgoing), perm)
        return value, perm

    def _fetch(self, value: Value, perm: Perm) -> Value:
        """`value` with the axes `perm`. If it has fewer, it broadcasts to those."""
        rw, missing = self._rw, len(perm) - self._rw.rank(value)
        if (array := rw.constant(value)) is not None:
            return rw.value(array.reshape((1,) * missing + array.shape).transpose(perm))
        if missing:
            plain = self._fetch(value, self._upright(value))
            return transposed(rw, rw.op.Unsqueeze(plain, axes=list(range(missing))), perm)
        rw.producer(value, "Transpose")  # The check has to see the one that is bypassed.
        source, perm = wanted = self._locate(value, perm)
        if wanted not in self._drafted and (node := self._existing(source, perm)):
            self._drafted[wanted] = node.outputs[0]
            rw.producer(node.outputs[0])
        elif wanted not in self._drafted:
            stored = self._drafted.get((source, self._upright(source)), source)
            self._drafted[wanted] = transposed(rw, stored, perm)
        return self._drafted[wanted]

    def _existing(self, value: Value, perm: Perm) -> Node | None:
        """A Transpose that the graph has already, of a value that stays as it is."""
        found = () if value in self._writers else readers(value)
        rw = self._rw
        return next((n for n in found if is_transpose(rw, n) and perm_of(rw, n) == perm), None)
