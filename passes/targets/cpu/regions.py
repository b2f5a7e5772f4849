"""Runs of nodes that move to a 4-D form together, and stay in it between convolutions."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from graphopt import Decline, Node, Replacement, Rewrite, Rewriter, Value
from graphopt.toolkit import crossing_of, upstream


class Moved(NamedTuple):
    """A value of the graph, the draft that replaces it, and that draft's data in the 4-D form."""

    old: Value
    new: Value
    copy: Value


class Region:
    """The values that a sweep has computed in the 4-D form so far."""

    def __init__(self, rw: Rewriter) -> None:
        self._rw = rw
        self._copies: dict[Value, Value] = {}

    def sweep(self, move: Callable[[Node], Moved | None]) -> Iterator[Replacement]:
        """Propose what `move` drafts for each node of the graph, in order."""
        for node in list(self._rw.graph):
            try:
                moved = move(node) if node.graph and not node.domain else None
            except Decline as decline:
                yield Decline(decline.reason, at=node)
                continue
            if moved:
                rewrite = Rewrite({moved.old: moved.new})
                yield rewrite
                if rewrite.committed:
                    self._copies[moved.new] = moved.copy

    def in_4d(self, value: Value) -> Value | None:
        """`value` in the 4-D form, if only an activation lies between it and moved nodes."""
        rw, shape = self._rw, self._rw.shapes.shape(value)

        def is_activation(each: Value) -> bool:
            node = rw.producer(each)
            if node is None or each in self._copies or rw.sole_consumer(each) is None:
                return False
            crossing = crossing_of(rw, node) if rw.shapes.shape(each) == shape else None
            return crossing is not None and crossing.is_elementwise

        nodes, leaves = upstream([value], is_activation)
        copies = {v: self._copies[v] for v in leaves if v in self._copies and rw.shape(v) == shape}
        others = (rw.tensor(leaf) for leaf in leaves if leaf not in copies)
        if not copies or not all(
            t is not None and t.size == 1 and len(t.shape) <= 4 for t in others
        ):
            return None
        for node in nodes:
            inputs = (each and copies.get(each, each) for each in node.inputs)
            copies[node.outputs[0]] = rw.copy(node, *inputs).outputs[0]
        return copies[value]
