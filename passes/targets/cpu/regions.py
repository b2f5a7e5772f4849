"""Runs of nodes that move to a 4-D form together, and stay in it between convolutions."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from graphopt import Decline, Node, Replacement, Rewrite, Rewriter, Value
from graphopt.toolkit import UNARY

from ...common.axes import operand

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_LONGEST_ACTIVATION = 6


class Moved(NamedTuple):
    """A value of the graph, the draft that replaces it, and that draft's data in the 4-D form."""

    old: Value
    new: Value
    twin: Value


class Region:
    """The values that a sweep has computed in the 4-D form so far."""

    def __init__(self, rw: Rewriter) -> None:
        self._rw = rw
        self._twins: dict[Value, Value] = {}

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
                    self._twins[moved.new] = moved.twin

    def twin(self, value: Value, depth: int = _LONGEST_ACTIVATION) -> Value | None:
        """`value` in the 4-D form, if only an activation lies between it and moved nodes."""
        rw = self._rw
        if value in self._twins:
            rw.producer(value)
            return self._twins[value]
        node = rw.producer(value, *UNARY, *_ARITHMETIC) if depth else None
        if node is None or rw.sole_consumer(value) is None:
            return None
        inputs = []
        for position in range(len(node.inputs) if node.op_type in _ARITHMETIC else 1):
            if (twin := self._operand_twin(node, operand(node, position), depth - 1)) is None:
                return None
            inputs.append(twin)
        if all(rw.tensor(each) is not None for each in inputs):
            return None
        return rw.copy(node, *inputs).outputs[0]

    def _operand_twin(self, node: Node, value: Value, depth: int) -> Value | None:
        if (tensor := self._rw.tensor(value)) is not None:
            return value if tensor.size == 1 and len(tensor.shape) <= 4 else None
        shape = self._rw.shapes.shape(value)
        broadcasts = shape is None or shape != self._rw.shapes.shape(node.outputs[0])
        return None if broadcasts else self.twin(value, depth)
