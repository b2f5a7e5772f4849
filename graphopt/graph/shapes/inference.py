"""The shapes of a model's values, kept current as the model is rewritten."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphopt.files.walk import bodies
from graphopt.graph.dataflow import reads
from graphopt.graph.shapes.annotations import annotate
from graphopt.graph.shapes.arithmetic import at_least
from graphopt.graph.shapes.facts import MAX_ELEMENTS, Facts, combined, says_the_same
from graphopt.graph.shapes.failures import path_to_failure
from graphopt.graph.shapes.scope import Scope
from graphopt.graph.shapes.size import Dim, Size, evaluate
from graphopt.graph.shapes.symbols import Aliases, Symbols

_FIRST_LOOK = 400
_MAX_LEARNING_ROUNDS = 3


class _Sample(NamedTuple):
    """Of a sample that the user has given: its sizes, and its inputs that are one boolean."""

    sizes: Mapping[str, int]
    switches: Mapping[ir.Value, bool]


class Shapes:
    """Types, shapes and small contents, derived from the model's inputs and operators alone.

    Every answer holds in each run in which the model succeeds. Any value may be asked about,
    including the outputs of nodes that are not in the model yet.
    """

    def __init__(self, model: ir.Model, aliases: Aliases | None = None) -> None:
        self._model, self.aliases = model, aliases or {}
        self._symbols = Symbols(self.aliases)
        self._derived: Scope | None = None
        self._given: list[_Sample] = []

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

    def is_of_inputs(self, symbol: str) -> bool:
        """Whether `symbol` follows from the sizes of the inputs, and not from any data."""
        return self._scope.symbols.owe_nothing_to_data([symbol])

    def expect(self, feeds: Mapping[str, Any]) -> None:
        """Note a sample that the user has given."""
        sizes: dict[str, int] = {}
        switches = {}
        for value in self._model.graph.inputs:
            if isinstance(array := feeds.get(value.name or ""), np.ndarray | np.generic):
                pairs = zip(self.shape(value) or (), array.shape, strict=False)
                sizes |= {dim.name: n for dim, n in pairs if isinstance(dim, Size) and dim.name}
                if array.dtype == bool and array.size == 1:
                    switches[value] = bool(array.item())
        self._given.append(_Sample(sizes, switches))

    def as_given(self, dim: Dim) -> set[int]:
        """What `dim` is in the samples that were given, where they decide it."""
        if isinstance(dim, int):
            return {dim}
        deciding = (each.sizes for each in self._given if dim.symbols <= each.sizes.keys())
        return set(map(dim.evaluate, deciding))

    def may_be_empty(self, dim: Dim, within: ir.Graph | None = None) -> bool:
        """Whether `dim` can be 0 in ordinary use: by the data, on the shortest inputs that are not
        empty, or on a sample that was given and may reach the graph `within`."""
        if isinstance(dim, int) or at_least(dim, 1):
            return dim == 0
        if not all(map(self.is_of_inputs, dim.symbols)):
            return True
        reaching = [sample.sizes for sample in self._given if self._may_reach(sample, within)]
        if not dim.symbols <= self._scope.symbols.minimums.keys():
            return any(0 in sizes.values() for sizes in reaching)
        shortest = {name: max(self.minimum(name), 1) for name in dim.symbols}
        given = (sizes for sizes in reaching if dim.symbols <= sizes.keys())
        return any(_is_zero(dim, sizes) for sizes in (shortest, *given))

    def _may_reach(self, sample: _Sample, graph: ir.Graph | None) -> bool:
        while graph is not None and (owner := self._scope.owners.get(graph)) is not None:
            if owner.op_type == "If" and (condition := owner.inputs[0]) is not None:
                taken = sample.switches.get(condition)
                for truth in self.contents(condition) or ():
                    with suppress(KeyError, ZeroDivisionError):
                        taken = bool(evaluate(truth, sample.sizes))
                if taken == (graph is owner.attributes["else_branch"].value):
                    return False
            graph = owner.graph
        return True

    def failure_after(self, node: ir.Node, branch: ir.Graph) -> list[ir.Node] | None:
        """Whether the model is certain to fail once the If `node` takes `branch`.

        If so, the later nodes that lead to the failure; none where the branch itself fails.
        """
        return path_to_failure(self._scope, node, branch)

    def replacing(self, old: ir.Value, new: ir.Value) -> None:
        """Note that the uses of `old` are about to move to `new`, which has the same value."""
        scope = self._scope
        derived = scope.facts(new)
        before = scope.known.get(old) or scope.outdated.get(old)
        if before is None:
            return
        # What is true of `old` inside a branch need not be true outside it.
        if derived.constant is None and new.graph in (old.graph, None):
            scope.known[new] = combined(before, derived)
        after = scope.known[new]
        if not says_the_same(after, derived):
            self._outdate_dependents(new)
        if not says_the_same(after, before) or _reveals_numbers(before, after):
            self._outdate_dependents(old)

    def refresh(self) -> bool:
        """Derive everything again from the model as it is now; report whether more is known.

        `replacing` follows changes downstream only. This also finds higher minimums, and what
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

    def restart(self) -> None:
        """Drop all facts, after a change that gave some values other sizes."""
        self._derived = None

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
        has_risen = False
        # Most minimums show in the first layer, where starting again costs little.
        for part in (nodes[:_FIRST_LOOK], *[nodes] * _MAX_LEARNING_ROUNDS):
            if self._learn_minimums(part):
                self._scope.known.clear()
                self._scope.outdated.clear()
                has_risen = True
            elif part is nodes:
                break
        return has_risen

    def _learn_minimums(self, nodes: list[ir.Node]) -> bool:
        """Derive all facts; report whether some symbol turned out to have a higher minimum."""
        for value in self._model.graph.inputs:
            self._scope.facts(value)
        before = dict(self._symbols.minimums)
        requirements: dict[tuple[Dim, int], None] = {}
        for node in nodes:
            for value in node.outputs:
                requirements.update(dict.fromkeys((dim, 0) for dim in self.shape(value) or ()))
            requirements.update(dict.fromkeys(self._requirements_of(node)))
        for size, least in requirements:
            self._symbols.learn(size, least)
        return self._symbols.minimums != before

    def _requirements_of(self, node: ir.Node) -> list[tuple[Dim, int]]:
        """The least sizes at which `node` runs. An If needs what both of its branches need."""
        if node.op_type != "If" or node.domain:
            return self._scope.requirements.pop(node, [])
        first, second = (
            [need for inner in _live_nodes(branch) for need in self._requirements_of(inner)]
            for branch in bodies(node)
        )
        return [need for need in first if need in second]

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


def _is_zero(dim: Size, sizes: Mapping[str, int]) -> bool:
    try:
        return dim.evaluate(sizes) == 0
    except ZeroDivisionError:
        return True


def _reveals_numbers(before: Facts, after: Facts) -> bool:
    """Whether a value has become a small constant that rules can read, such as Resize's scales."""
    is_new = before.constant is None and before.elements is None
    return is_new and after.constant is not None and after.constant.size <= MAX_ELEMENTS


def _live_nodes(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that the outputs depend on, in order."""
    needed: set[ir.Value] = set(graph.outputs)
    live = []
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            live.append(node)
            needed.update(reads(node))
    return live[::-1]
