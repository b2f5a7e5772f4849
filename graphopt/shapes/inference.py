"""The shapes of a model's values, kept current as the model is rewritten."""

from collections.abc import Iterable

import onnx_ir as ir

from graphopt.model.dataflow import reads
from graphopt.shapes.annotations import annotate
from graphopt.shapes.facts import combined, says_the_same
from graphopt.shapes.failures import path_to_failure
from graphopt.shapes.scope import Scope
from graphopt.shapes.size import Dim
from graphopt.shapes.symbols import Symbols

_MAX_LEARNING_ROUNDS = 3


class Shapes:
    """Types, shapes and small contents, derived from the model's inputs and operators alone.

    Every answer holds in each run in which the model succeeds. Any value may be asked about,
    including the outputs of nodes that are not in the model yet.
    """

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._symbols = Symbols()
        self._derived: Scope | None = None

    @property
    def _scope(self) -> Scope:
        """Nothing is derived until the first question, which some users never ask."""
        if self._derived is None:
            self._derived = Scope(self._model, self._symbols)
            self._settle_minimums()
        return self._derived

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        """The element type; None if it is unknown or `value` is not a tensor."""
        return self._scope.facts(value).dtype

    def shape(self, value: ir.Value) -> tuple[Dim, ...] | None:
        """The length of each axis; None if the rank is unknown."""
        return self._scope.facts(value).shape

    def contents(self, value: ir.Value) -> tuple[Dim, ...] | None:
        """The flat elements of a small integer or bool tensor, if none depends on data."""
        elements = self._scope.facts(value).elements
        items = None if elements is None else tuple(elements.flat)
        return None if items is None or None in items else items

    def minimum(self, symbol: str) -> int:
        """The value below which `symbol` is known to make the model fail. Facts rest on it."""
        return self._scope.symbols.minimums.get(symbol, 0)

    def failure_after(self, node: ir.Node, branch: ir.Graph) -> list[ir.Node] | None:
        """Whether the model is certain to fail once the If `node` takes `branch`.

        If so, the later nodes that lead to the failure; none where the branch itself fails.
        """
        return path_to_failure(self._scope, node, branch)

    def replaced(self, old: ir.Value, new: ir.Value) -> None:
        """Note that the uses of `old` have moved to `new`, which has the same value."""
        scope = self._scope
        before = scope.known.get(old) or scope.outdated.get(old)
        derived = scope.facts(new)
        # What was true of `old` inside a branch need not be true outside it.
        if before is not None and derived.constant is None and not _is_captured(new):
            scope.known[new] = combined(before, derived)
        after = scope.known[new]
        is_news = before is None or (before.constant is None and after.constant is not None)
        if is_news or not all(says_the_same(after, each) for each in (before, derived) if each):
            self._outdate_dependents(new)

    def refresh(self) -> bool:
        """Derive everything again from the model as it is now; report whether more is known.

        `replaced` follows changes downstream only. This also finds higher minimums, and what
        has become true of the inputs of bodies and functions.
        """
        scope = self._scope
        before = {value: facts for value, facts in scope.known.items() if value.graph is not None}
        scope.outdated |= before
        scope.known.clear()
        scope.call_sites = None
        if self._settle_minimums():
            return True
        return not all(says_the_same(facts, scope.facts(value)) for value, facts in before.items())

    def forget(self, values: Iterable[ir.Value]) -> None:
        """Drop what is kept about values that have left the model."""
        for value in values:
            self._scope.known.pop(value, None)
            self._scope.outdated.pop(value, None)

    def annotate(self) -> None:
        """Write the shapes of the model's outputs, and correct or drop false annotations."""
        annotate(self._model, self._scope.facts)

    def _settle_minimums(self) -> bool:
        """Report whether a minimum has risen, in which case all earlier facts are dropped."""
        nodes = _live_nodes(self._model.graph)
        rounds = 0
        while rounds < _MAX_LEARNING_ROUNDS and self._learn_minimums(nodes):
            self._scope.known.clear()
            self._scope.outdated.clear()
            rounds += 1
        return rounds > 0

    def _learn_minimums(self, nodes: list[ir.Node]) -> bool:
        """Derive all facts; report whether some symbol turned out to have a higher minimum."""
        for value in self._model.graph.inputs:
            self._scope.facts(value)
        before = dict(self._symbols.minimums)
        requirements: dict[tuple[Dim, int], None] = {}
        for node in nodes:
            for value in node.outputs:
                requirements.update(dict.fromkeys((dim, 0) for dim in self.shape(value) or ()))
            requirements.update(dict.fromkeys(self._scope.requirements.pop(node, ())))
        for size, least in requirements:
            self._symbols.learn(size, least)
        return self._symbols.minimums != before

    def _outdate_dependents(self, value: ir.Value) -> None:
        """Have everything downstream derived again when it is next asked about."""
        scope = self._scope
        pending = [value]
        while pending:
            current = pending.pop()
            nodes = [use.node for use in current.uses()]
            if current.is_graph_output() and current.graph in scope.owners:
                nodes.append(scope.owners[current.graph])
            for output in (output for node in nodes for output in node.outputs):
                if output in scope.known:
                    scope.outdated[output] = scope.known.pop(output)
                    pending.append(output)


def _is_captured(value: ir.Value) -> bool:
    return any(use.node.graph is not value.graph for use in value.uses())


def _live_nodes(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that the outputs depend on, in order."""
    needed: set[ir.Value] = set(graph.outputs)
    live = []
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            live.append(node)
            needed.update(reads(node))
    return live[::-1]
