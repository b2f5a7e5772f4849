"""Keeping graphs in running order, at a cost that does not grow with their size."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from graphopt.files import walk
from graphopt.files.walk import bodies
from graphopt.graph.change import Change, is_draft
from graphopt.graph.dataflow import reads
from graphopt.graph.decline import InvalidRewrite

# Tuples leave room between any two positions, so an insertion never renumbers.
Position = tuple[int, ...]
_START: Position = (-1,)


class Order:
    """Where each node stands in its graph, and which node owns each body."""

    def __init__(self, model: ir.Model) -> None:
        self.owner: dict[ir.Graph, ir.Node] = {}
        self._position: dict[ir.Node, Position] = {}
        self._insertions = itertools.count()
        for graph in walk.graphs(model):
            self._number(graph)

    def scopes(self, graph: ir.Graph | None) -> Iterator[ir.Graph]:
        """`graph` and the graphs around it, innermost first."""
        while graph is not None:
            yield graph
            owner = self.owner.get(graph)
            graph = None if owner is None else owner.graph

    def validate(self, change: Change) -> None:
        """Raise `InvalidRewrite` if `change` reads a value out of scope or closes a cycle."""
        scopes = list(self.scopes(change.graph))
        for value in _needs(change):
            if is_draft(value):
                if value.producer() is None and value.const_value is None:
                    raise InvalidRewrite("it reads a value that nothing defines")
            elif value.graph not in scopes:
                raise InvalidRewrite(f"it reads {value.name!r}, which is out of scope")
            elif value.graph is not change.graph and self._comes_late(value, scopes):
                raise InvalidRewrite(f"it reads {value.name!r}, which is computed after the body")
        if self._closes_cycle(change):
            raise InvalidRewrite("it would make the graph cyclic")

    def insert(self, graph: ir.Graph, nodes: Sequence[ir.Node], near: Sequence[ir.Node]) -> bool:
        """Put each of `nodes` before the first of `near` that comes after its inputs.

        Returns whether there always was one; if not, the graph needs `sort`.
        """
        anchors = sorted(near, key=self._position.__getitem__)
        positions = [self._position[anchor] for anchor in anchors]
        fitted = True
        for node in nodes:
            ready = max((self._ready_at(value, graph) for value in reads(node)), default=_START)
            index = bisect.bisect_right(positions, ready)
            if index == len(anchors):
                graph.append(node)
                self._position[node], fitted = (1 << 62, next(self._insertions)), False
            else:
                graph.insert_before(anchors[index], node)
                *prefix, last = positions[index]
                self._position[node] = (*prefix, last - 1, next(self._insertions))
            self._adopt(node)
        return fitted

    def precedes_consumers(self, value: ir.Value) -> bool:
        graph = value.graph
        if graph is None or value.producer() is None:
            return True
        ready = self._ready_at(value, graph)
        return all(ready < self._position[self._within(graph, use.node)] for use in value.uses())

    def sort(self, graph: ir.Graph) -> None:
        graph.sort()
        self._number(graph)

    def forget(self, node: ir.Node) -> None:
        self._position.pop(node, None)

    def _number(self, graph: ir.Graph) -> None:
        for index, node in enumerate(graph, start=1):
            self._position[node] = (index,)
            self.owner.update(dict.fromkeys(bodies(node), node))

    def _adopt(self, node: ir.Node) -> None:
        for body in bodies(node):
            self.owner[body] = node
            self._number(body)
            for child in body:
                self._adopt(child)

    def _ready_at(self, value: ir.Value, graph: ir.Graph) -> Position:
        node = value.producer()
        return self._position[node] if node is not None and node.graph is graph else _START

    def _within(self, graph: ir.Graph, node: ir.Node) -> ir.Node:
        """`node`, or the node of `graph` in whose body it lies."""
        while node.graph is not graph and node.graph is not None:
            node = self.owner[node.graph]
        return node

    def _comes_late(self, outer: ir.Value, scopes: list[ir.Graph]) -> bool:
        assert outer.graph is not None
        owner = self.owner[scopes[scopes.index(outer.graph) - 1]]
        return self._ready_at(outer, outer.graph) >= self._position[owner]

    def _closes_cycle(self, change: Change) -> bool:
        earliest = min((self._ready_at(old, change.graph) for old in change.replace), default=())

        def sources(value: ir.Value) -> list[ir.Value]:
            node = value.producer()
            if node is None or is_draft(value):
                return [] if node is None else reads(node)
            if self._ready_at(value, change.graph) <= earliest:
                return []
            return [change.replace.get(source, source) for source in reads(node)]

        finished: dict[ir.Value, bool] = {}
        stack = [(value, False) for value in change.replace.values()]
        while stack:
            value, leaving = stack.pop()
            if leaving:
                finished[value] = True
            elif value not in finished:
                finished[value] = False
                stack += [(value, True), *((source, False) for source in sources(value))]
            elif not finished[value]:
                return True
        return False


def _needs(change: Change) -> list[ir.Value]:
    return [*change.replace.values(), *(value for node in change.added for value in reads(node))]
