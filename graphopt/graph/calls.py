"""Counting the calls of local functions, so that a function goes with its last call."""

from collections import Counter
from collections.abc import Iterable

import onnx_ir as ir

from graphopt.files import walk
from graphopt.graph.dataflow import nested


class Calls:
    def __init__(self, model: ir.Model) -> None:
        self._functions = model.functions
        self._counts = Counter(self._called(walk.all_nodes(model)))

    def update(self, added: Iterable[ir.Node], removed: Iterable[ir.Node]) -> None:
        self._counts.update(self._called(nested(added)))
        lost = self._called(nested(removed))
        for name in lost:  # grows as it is read
            self._counts[name] -= 1
            if not self._counts[name]:
                lost += self._called(nested(self._functions.pop(name)))

    def _called(self, nodes: Iterable[ir.Node]) -> list[ir.OperatorIdentifier]:
        return [name for node in nodes if (name := node.op_identifier()) in self._functions]
