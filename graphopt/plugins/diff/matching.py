"""Pairing the values of an edited copy with those of the model, and finding where they part."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from graphopt.files import walk
from graphopt.graph.dataflow import upstream
from graphopt.graph.value_table import bodies_by_name, operands
from graphopt.plugins.diff.numbering import Numbering, is_computed


@dataclass(frozen=True, eq=False)
class Edit:
    """Old values and the copy's values in their places.

    The copy computes those by `nodes`, from `leaves`: each is given with the old value that it
    stands for, or with None if it is a new constant.
    """

    replace: dict[ir.Value, ir.Value]
    nodes: list[ir.Node]
    leaves: dict[ir.Value, ir.Value | None]


class Matching:
    """Walks both models from their outputs. Every pairing is a guess, for the checker to test.

    A `fine` matching also guesses that whatever an unchanged node reads now equals what it read
    before. That parts neighbouring edits, and finds edits among renamed values.
    """

    def __init__(self, old: ir.Model, new: ir.Model, *, fine: bool) -> None:
        self.edits: list[Edit] = []
        self.paired: dict[ir.Value, ir.Value] = {}
        self.graphs: dict[ir.Graph | None, ir.Graph] = {}
        self.numbering = Numbering(old, new)
        self._fine = fine
        self._survivors = set(self.numbering.namesakes.values())
        self._by_number: dict[tuple[ir.Graph, int], ir.Value] = {}
        self._main = old.graph
        self._waiting: deque[tuple[ir.Value, ir.Value]] = deque()
        outputs = {value.name: value for value in new.graph.outputs}
        self._pair_graphs(old.graph, new.graph, [outputs.get(v.name) for v in old.graph.outputs])
        for identifier, function in old.functions.items():
            copy = new.functions.get(identifier)
            if copy is not None and _arity(copy.graph) == _arity(function.graph):
                self._pair_graphs(function.graph, copy.graph, list(copy.outputs))
        while self._waiting:
            self._compare(*self._waiting.popleft())

    def stand_in(self, new: ir.Value) -> ir.Value | None:
        """The old value that `new` is taken to equal: one of its name, or else of its number."""
        return self._namesake(new) or self._alike(new)

    def _namesake(self, new: ir.Value) -> ir.Value | None:
        old = self.numbering.namesakes.get(new)
        if old is None:
            return None
        if not is_computed(old) and not self._same_number(old, new):
            return None
        return old if old.graph is self.graphs.get(new.graph) else None

    def _alike(self, new: ir.Value) -> ir.Value | None:
        number = self.numbering[new]
        found = self._by_number.get((self.graphs.get(new.graph, self._main), number))
        return found if new.graph in self.graphs else None

    def _same_number(self, old: ir.Value, new: ir.Value) -> bool:
        return self.numbering[old] == self.numbering[new]

    def _pair_graphs(self, old: ir.Graph, new: ir.Graph, outputs: list[ir.Value | None]) -> None:
        self.graphs[new] = old
        for value in walk.values(old):
            if value.name:
                self._by_number.setdefault((old, self.numbering[value]), value)
        for before, after in zip(old.outputs, outputs, strict=True):
            if after is not None:
                self._pair(before, after)

    def _pair(self, old: ir.Value, new: ir.Value) -> None:
        if old not in self.paired:
            self.paired[old] = new
            self._waiting.append((old, new))

    def _compare(self, old: ir.Value, new: ir.Value) -> None:
        if old.is_graph_input():
            return
        other = self._namesake(new)
        if other in (None, old):
            other = None if self._same_number(old, new) else self._alike(new)
        if other is not None:
            self._record(Edit({old: new}, [], {new: other}))
        elif not is_computed(old):
            if not self._same_number(old, new):
                self._record(self._edit(old, new, {}))
        elif not self._follow(old, new):
            self._record(self._edit(old, new, self._guessed_inputs(old, new)))

    def _follow(self, old: ir.Value, new: ir.Value) -> bool:
        """If both values come from the same node, go on to its inputs and its bodies."""
        before, after = old.producer(), new.producer()
        if before is None or after is None or old.index() != new.index():
            return False
        if self.numbering.operator(before) != self.numbering.operator(after):
            return False
        edges = list(_edges(before, after))
        if not all(self._may_pair(*edge, before.graph) for edge in edges):
            return False
        for edge in edges:
            self._pair_input(*edge)
        for body, copy in zip(bodies_by_name(before), bodies_by_name(after), strict=True):
            if copy not in self.graphs:
                self._pair_graphs(body, copy, list(copy.outputs))
        return True

    def _may_pair(self, old: ir.Value, new: ir.Value, scope: ir.Graph | None) -> bool:
        if self.numbering.reference(old) == self.numbering.reference(new):
            return True
        if not self._fine or not is_computed(old) or old in self._survivors:
            return False
        visible = old.graph is scope or old.graph is self.graphs.get(new.graph)
        return visible and self.paired.get(old, new) is new

    def _pair_input(self, old: ir.Value, new: ir.Value) -> None:
        reads_an_equal_constant = not is_computed(old) and old in self._survivors
        if not reads_an_equal_constant:
            self._pair(old, new)

    def _guessed_inputs(self, old: ir.Value, new: ir.Value) -> dict[ir.Value, ir.Value]:
        """For a node that was changed in place: its new inputs that stand where old ones stood."""
        before, after = old.producer(), new.producer()
        if not self._fine or before is None or after is None:
            return {}
        if len(operands(before)) != len(operands(after)):
            return {}
        return {
            read: was_read
            for was_read, read in _edges(before, after)
            if _resemble(before, after) or _resemble(was_read.producer(), read.producer())
            if is_computed(was_read) and self._may_pair(was_read, read, before.graph)
        }

    def _edit(self, old: ir.Value, new: ir.Value, guessed: dict[ir.Value, ir.Value]) -> Edit:
        def source(value: ir.Value) -> ir.Value | None:
            return None if value is new else guessed.get(value) or self.stand_in(value)

        nodes, leaves = upstream([new], lambda v: is_computed(v) and not source(v))
        return Edit({old: new}, nodes, {leaf: source(leaf) for leaf in leaves})

    def _record(self, edit: Edit) -> None:
        self.edits.append(edit)
        for new, old in edit.leaves.items():
            if old is not None:
                self._pair(old, new)


def _edges(before: ir.Node, after: ir.Node) -> Iterator[tuple[ir.Value, ir.Value]]:
    for old, new in zip(operands(before), operands(after), strict=True):
        if old is not None and new is not None:
            yield old, new


def _resemble(before: ir.Node | None, after: ir.Node | None) -> bool:
    if before is None or after is None:
        return False
    return before.op_type == after.op_type or (bool(before.name) and before.name == after.name)


def _arity(graph: ir.Graph) -> tuple[int, int]:
    return len(graph.inputs), len(graph.outputs)
