"""Decides which nodes join the channels-last kernels, so that the fewest Transposes are left.

A value needs one Transpose if its producer and its readers do not all agree on its layout.
"""

import math
from collections.abc import Hashable, Iterator, Sequence

from graphopt import Dim, Node, Rewriter, Value

from ..common.cut import Link, Side, cheapest_inside
from ..common.permutation import perm_of
from .steps import Step, step_for, to_first, to_last

# One Transpose fewer outweighs any difference in their sizes.
_COST_OF_A_TRANSPOSE = 2**60
_ASSUMED_SIZE = 64


def choose_steps(rw: Rewriter, kernels: Sequence[Step]) -> list[Step]:
    """`kernels` and the steps that should join them, in the order of the graph."""
    survey = _Survey(rw, kernels)
    chosen: set[Hashable] = set(kernels)
    for kernel in kernels:
        for value in _ports(kernel):
            chosen |= cheapest_inside(survey.links_around(value))
    steps = [survey.steps.get(node) for node in rw.graph]
    return list(dict.fromkeys(step for step in steps if step is not None and step in chosen))


class _Survey:
    """Explores outward from the kernels, as far as the layout can pass."""

    def __init__(self, rw: Rewriter, kernels: Sequence[Step]) -> None:
        self._rw = rw
        self._kernels = set(kernels)
        self._visited: set[Value] = set()
        self.steps: dict[Node, Step | None] = {n: step for step in kernels for n in step.nodes}

    def links_around(self, start: Value) -> Iterator[Link]:
        """A link for each value not seen before whose layout bears on that of `start`."""
        waiting = [start]
        while waiting:
            value = waiting.pop()
            shape = self._rw.shapes.shape(value) or ()
            if value in self._visited or len(shape) < 3 or self._rw.tensor(value) is not None:
                continue
            self._visited.add(value)
            members = [*self._writers(value), *self._readers(value)]
            waiting += [port for m in members if isinstance(m, Step) for port in _ports(m)]
            yield Link(members, _cost(shape))

    def _writers(self, value: Value) -> Iterator[Step | Side]:
        node = value.producer()
        if node is not None and self._rw.producer(value, "Transpose"):
            # A Transpose writes either layout for the same price, unless one makes it vanish.
            if self._is_transpose(node, to_first(self._rw.rank(value))):
                yield Side.INSIDE
            return
        step = None if node is None else self._step(node)
        yield Side.OUTSIDE if step is None or step.restores else self._member(step)

    def _readers(self, value: Value) -> Iterator[Step | Side]:
        if value.is_graph_output():
            yield Side.OUTSIDE
        for node, position in value.uses():
            if node.graph is None:
                continue
            step = self._step(node)
            if step is None or position not in step.data:
                yield Side.OUTSIDE
                continue
            yield self._member(step)
            if self._is_transpose(node, to_last(self._rw.rank(value))):
                yield Side.INSIDE

    def _step(self, node: Node) -> Step | None:
        if node not in self.steps:
            self.steps[node] = step_for(self._rw, node) if node.graph is self._rw.graph else None
        return self.steps[node]

    def _member(self, step: Step) -> Step | Side:
        return Side.INSIDE if step in self._kernels else step

    def _is_transpose(self, node: Node, perm: Sequence[int]) -> bool:
        return node.op_type == "Transpose" and perm_of(self._rw, node) == perm


def _ports(step: Step) -> list[Value]:
    return [*step.inputs, *(() if step.restores else step.outputs)]


def _cost(shape: Sequence[Dim]) -> int:
    _, channels, *positions = shape
    if channels == 1 or all(size == 1 for size in positions):
        return 1  # No element moves, so a Reshape will do.
    return _COST_OF_A_TRANSPOSE + math.prod(map(_estimate, shape[1:]))


def _estimate(size: Dim) -> int:
    if isinstance(size, int):
        return size
    try:
        return max(1, size.evaluate(dict.fromkeys(size.symbols, _ASSUMED_SIZE)))
    except ZeroDivisionError:
        return _ASSUMED_SIZE
