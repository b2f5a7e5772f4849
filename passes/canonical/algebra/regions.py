"""Transposes cancelled across the operators between them.

A region is a connected set of nodes that can all work on permuted axes. It is rewritten when
that leaves fewer Transposes on its borders, and they take no longer than before.
"""

import graphlib
import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from graphopt import Decline, Node, Replacement, Rewriter, Value, graph_rule

from ...common.axes import operand
from ...common.permutation import (
    Passage,
    Perm,
    inverse,
    is_identity,
    is_quick,
    passage,
    perm_of,
    permute,
    permuted_constant,
    transposed,
)
from ...common.uses import is_free_to_change, readers

# Stands for every run-time size when amounts of data are compared.
_TYPICAL_SIZE = 64
_SLOW_TRANSPOSE_COST = 4


class _Member(NamedTuple):
    perm: Perm
    passage: Passage

    @property
    def inputs(self) -> list[Value]:
        return [operand(self.passage.node, position) for position in self.passage.data]


_Region: TypeAlias = dict[Node, _Member]
_Transposed: TypeAlias = tuple[Value, Perm]


@graph_rule
def cancel_transposes(rw: Rewriter) -> Iterator[Replacement]:
    explored: set[tuple[Node, Perm]] = set()
    for node in [node for node in rw.graph if _is_transpose(rw, node)]:
        try:
            if node.graph is not None:
                yield _cancel_around(rw, node, explored)
        except Decline as reason:
            yield reason


def _cancel_around(rw: Rewriter, transpose: Node, explored: set[tuple[Node, Perm]]) -> Replacement:
    undo = inverse(perm_of(rw, transpose))
    starts = [(node, undo) for node in readers(transpose.outputs[0])]
    if (before := operand(transpose).producer()) is not None:
        starts.append((before, perm_of(rw, transpose)))
    for node, perm in starts:
        if (node, perm) in explored:
            continue
        whole = _grow(rw, node, perm)
        explored.update((inside, member.perm) for inside, member in whole.items())
        for region in (_between_transposes(rw, whole), whole):
            if region and (plan := _Plan(rw, region)).gains():
                return plan.draft()
    return None


def _is_transpose(rw: Rewriter, node: Node | None) -> bool:
    if node is None or node.graph is not rw.graph:
        return False
    return node.op_type == "Transpose" and not node.domain


def _grow(rw: Rewriter, start: Node, start_perm: Perm) -> _Region:
    """All that is connected to `start` and can share its permutation, in topological order."""
    region: _Region = {}
    queue = deque([(start, start_perm)])
    while queue:
        node, perm = queue.popleft()
        if node in region or (member := _admit(rw, node, perm)) is None:
            continue
        region[node] = member
        for value in member.inputs:
            if rw.tensor(value) is None:
                queue += [(other, perm) for other in (value.producer(), *readers(value)) if other]
        for value in node.outputs:
            queue += [(reader, member.passage.outgoing) for reader in readers(value)]
    sources = {
        node: [source for value in member.inputs if (source := value.producer()) in region]
        for node, member in region.items()
    }
    return {node: region[node] for node in graphlib.TopologicalSorter(sources).static_order()}


def _admit(rw: Rewriter, node: Node, perm: Perm) -> _Member | None:
    if node.graph is not rw.graph or is_identity(perm) or rw.is_kept(node):
        return None
    way = passage(rw, node, perm)
    if way is None or way.slower or not way.data or rw.shapes.contents(node.outputs[0]):
        return None
    member = _Member(perm, way)
    for value in member.inputs:
        is_constant = rw.tensor(value) is not None
        if not (is_free_to_change(rw, value) if is_constant else rw.rank(value) == len(perm)):
            return None
    return member


def _between_transposes(rw: Rewriter, region: _Region) -> _Region:
    """The part of `region` that lies on a path from one Transpose to another."""
    after: set[Node] = set()
    for node, member in region.items():
        if any(v.producer() in after or _is_transpose(rw, v.producer()) for v in member.inputs):
            after.add(node)
    before: set[Node] = set()
    for node in reversed(region):
        later = (reader for value in node.outputs for reader in readers(value))
        if any(reader in before or _is_transpose(rw, reader) for reader in later):
            before.add(node)
    return {node: member for node, member in region.items() if node in before and node in after}


class _Plan:
    """The borders of a region once it works on permuted axes."""

    def __init__(self, rw: Rewriter, region: _Region) -> None:
        self._rw, self._region = rw, region
        self._stored = {v: m.passage.outgoing for node, m in region.items() for v in node.outputs}
        self._inputs = [(v, member.perm) for member in region.values() for v in member.inputs]
        self._exits = [
            reader for v in self._stored for reader in readers(v) if _is_transpose(rw, reader)
        ]
        self._bypassing = {*self._exits}
        results = [*self._stored, *(node.outputs[0] for node in self._exits)]
        self._results = [value for value in results if self._is_needed_as_it_is(value)]
        self._drafted: dict[_Transposed, Value] = {}
        self._twins: dict[Value, Value] = {}

    def gains(self) -> bool:
        # A member that reads a result as it is, such as a maximum over all axes, keeps it alive.
        if any(node in self._region for v in self._results for node in self._plain_readers(v)):
            return False
        wanted = [*self._inputs, *((value, self._upright(value)) for value in self._results)]
        located = {self._locate(v, perm) for v, perm in wanted if self._rw.tensor(v) is None}
        new = [(value, perm) for value, perm in located if not is_identity(perm)]
        entries = [v for v, _ in self._inputs if _is_transpose(self._rw, v.producer())]
        gone = {value.producer() for value in entries if not self._is_needed_as_it_is(value)}
        old = [(n.outputs[0], perm_of(self._rw, n)) for n in gone.union(self._exits) if n]
        return len(new) < len(old) and sum(map(self._cost, new)) <= sum(map(self._cost, old))

    def draft(self) -> dict[Value, Value]:
        for node, member in self._region.items():
            inputs = [self._fetch(value, member.perm) for value in member.inputs]
            twin = member.passage.draft(self._rw, inputs)
            self._twins.update(zip(node.outputs, twin.outputs, strict=True))
        return {value: self._fetch(value, self._upright(value)) for value in self._results}

    def _is_needed_as_it_is(self, value: Value) -> bool:
        return value.is_graph_output() or not self._bypassing.issuperset(self._plain_readers(value))

    def _plain_readers(self, value: Value) -> list[Node]:
        """The nodes that read `value` other than as data of the region."""
        return [
            node
            for node, position in value.uses()
            if node not in self._region or position not in self._region[node].passage.data
        ]

    def _upright(self, value: Value) -> Perm:
        return tuple(range(self._rw.rank(value)))

    def _locate(self, value: Value, perm: Perm) -> _Transposed:
        """The value that will exist, and its Transpose that equals `Transpose(value, perm)`."""
        if (node := value.producer()) is not None and _is_transpose(self._rw, node):
            value, perm = operand(node), permute(perm_of(self._rw, node), perm)
        if value in self._stored:
            perm = permute(inverse(self._stored[value]), perm)
        return value, perm

    def _fetch(self, value: Value, perm: Perm) -> Value:
        if (array := self._rw.constant(value)) is not None:
            return self._rw.value(permuted_constant(array, perm))
        source, perm = self._locate(value, perm)
        if (source, perm) not in self._drafted:
            twin = self._twins.get(source, source)
            self._drafted[source, perm] = transposed(self._rw, twin, perm)
        return self._drafted[source, perm]

    def _cost(self, transpose: _Transposed) -> int:
        value, perm = transpose
        sizes = [size if isinstance(size, int) else _TYPICAL_SIZE for size in self._rw.shape(value)]
        return math.prod(sizes) * (1 if is_quick(perm) else _SLOW_TRANSPOSE_COST)
