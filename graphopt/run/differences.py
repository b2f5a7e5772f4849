"""Checking two models where they differ, region by region.

Values that seem to correspond are taken in running order. Those that are computed alike need no
check. For any other pair, the nodes back to values that are known to be equal are checked as a
rewrite is, on inputs of their own, and the pair is then known to be equal too. A pair that fails
may only be a wrong guess, or its difference may cancel later, so it becomes part of a later region.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from graphopt.base.errors import InputError
from graphopt.check.claim import Claim, Equal
from graphopt.check.compare.reference import Reference
from graphopt.check.evidence import Evidence, Verdict
from graphopt.check.inputs.planning import Planner
from graphopt.check.inputs.probes import REAL, Probe
from graphopt.check.inputs.ranges import Ranges
from graphopt.check.prove.proof import is_proved
from graphopt.check.region_claims import RegionClaims
from graphopt.files.load import copy_of
from graphopt.files.walk import bodies
from graphopt.graph.builder import Builder, detach
from graphopt.graph.change import Change, is_draft
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import Structure, upstream
from graphopt.graph.editor import Editor
from graphopt.graph.shapes import Shapes
from graphopt.graph.value_table import ValueTable, operands
from graphopt.plugins.diff.matching import Matching
from graphopt.plugins.diff.numbering import is_computed, stands_for_input
from graphopt.run.opset_choice import at_requested_opset

_RETRIES = 3


@dataclass(frozen=True)
class Doubt:
    """`old` and `new` nodes that could not be shown equal, and the values at which they differ."""

    old: Sequence[ir.Node]
    new: Sequence[ir.Node]
    evidence: Evidence
    counterexample: Mapping[ir.Value, Any]

    @property
    def is_wrong_guess(self) -> bool:
        """It shows in a real run, in which the models agree, so these values do not correspond."""
        difference = self.evidence.difference
        return difference is None or difference.kind in REAL


class _Classes(ValueTable):
    """Values that have been checked to be equal share a number."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model.opset_imports)
        self._merged: dict[int, int] = {}

    def reference(self, value: ir.Value) -> Hashable:
        number = self[value]
        while number in self._merged:
            number = self._merged[number]
        return number

    def merge(self, old: ir.Value, new: ir.Value) -> None:
        if (number := self.reference(old)) != self.reference(new):
            self._merged[cast(int, number)] = cast(int, self.reference(new))

    def add_body(self, body: ir.Graph, depth: int) -> None:
        """What has a number keeps it, with all that is known of it."""
        for position, value in enumerate(body.inputs):
            if value not in self:
                self[value] = "argument", depth, position
        for node in body:
            if node.outputs[0] not in self:
                self.add(node, depth)


class Differences:
    """The regions in which `new` cannot be shown to equal the model of `reference`."""

    def __init__(self, reference: Reference, new: ir.Model) -> None:
        old, new = _comparable(reference.model, new)
        self._reference, self._new_shapes = reference, Shapes(new)
        self._editor = Editor(old, aliases=reference.side.shapes.aliases)
        self._claims = RegionClaims(self._editor, reference)
        self._ranges, self._structure = Ranges(self._editor.shapes), Structure()
        self._matching = Matching(old, new, fine=True)
        self._classes = _Classes(old)
        self._old_values: dict[Hashable, list[ir.Value]] = defaultdict(list)
        self._in_new: set[Hashable] = set()
        # For each value that failed, the size of its region and the first cause.
        self._failed: dict[ir.Value, tuple[int, Doubt]] = {}
        for value in (*old.graph.inputs, *new.graph.inputs, *new.graph.initializers.values()):
            if stands_for_input(value, old.graph):
                self._classes[value] = "input", value.name
        self._note(old.graph.inputs, old.graph.inputs)

    def __iter__(self) -> Iterator[Doubt]:
        return self._in(self._editor.model.graph)

    def _in(self, graph: ir.Graph) -> Iterator[Doubt]:
        for node in graph:
            for body, copy in self._paired_bodies(node):
                for position, pair in enumerate(zip(body.inputs, copy.inputs, strict=True)):
                    self._classes[pair[0]] = self._classes[pair[1]] = body, position
                self._note(body.inputs, body.inputs)
                yield from (doubt for doubt in self._in(body) if not _is_in_real_run(doubt))
            for value in filter(is_computed, node.outputs):
                if (new := self._matching.paired.get(value)) and (doubt := self._pair(value, new)):
                    yield doubt

    def _paired_bodies(self, node: ir.Node) -> Iterator[tuple[ir.Graph, ir.Graph]]:
        """Bodies correspond only if their nodes have equal operands."""
        for body in bodies(node):
            copies = (self._matching.paired.get(value) for value in node.outputs)
            for other in dict.fromkeys(value.producer() for value in copies if value):
                for copy in bodies(other) if other else ():
                    if (
                        other
                        and self._matching.graphs.get(copy) is body
                        and self._fed_alike(node, other)
                    ):
                        yield body, copy

    def _fed_alike(self, node: ir.Node, other: ir.Node) -> bool:
        old, new = ([value for value in operands(each) if value] for each in (node, other))
        self._number(old, new)
        return [*map(self._classes.reference, old)] == [*map(self._classes.reference, new)]

    def _pair(self, old: ir.Value, new: ir.Value) -> Doubt | None:
        self._number([old], [new])
        is_last = old.is_graph_output()
        if self._classes.reference(old) == self._classes.reference(new):
            return None
        # A size is never drawn, but computed in each region that needs it.
        if not is_last and (old in self._structure or not self._have_one_form(old, new)):
            return None
        nodes, leaves = self._old_region(old)
        earlier = [self._failed[v] for node in nodes for v in node.outputs if v in self._failed]
        # Regions soon have to double, so that a difference that persists costs few checks.
        is_patient = is_last or len(earlier) < _RETRIES
        if not is_patient and len(nodes) < 2 * max(size for size, _ in earlier):
            return None
        causes = list(
            {id(doubt): doubt for _, doubt in earlier if not doubt.is_wrong_guess}.values()
        )
        doubt = self._check(old, new, nodes, leaves, causes)
        if doubt is None or (is_last and not _is_in_real_run(doubt)):
            self._classes.merge(old, new)
            self._note([old], [])
        else:
            self._failed[old] = len(nodes), doubt
        return doubt if is_last else None

    def _number(self, old: Sequence[ir.Value], new: Sequence[ir.Value]) -> None:
        found = []
        for values in (old, new):
            nodes, _ = upstream(values, lambda value: value not in self._classes)
            for node in nodes:
                self._classes.add(node)
            found.append([value for node in nodes for value in node.outputs])
        self._note(*found)

    def _note(self, old: Sequence[ir.Value], new: Sequence[ir.Value]) -> None:
        for value in old:
            self._old_values[self._classes.reference(value)].append(value)
        self._in_new.update(map(self._classes.reference, new))

    def _have_one_form(self, old: ir.Value, new: ir.Value) -> bool:
        sides = (self._editor.shapes, old), (self._new_shapes, new)
        dtypes = {shapes.dtype(value) for shapes, value in sides} - {None}
        a, b = (shapes.shape(value) for shapes, value in sides)
        if a is None or b is None:
            return len(dtypes) < 2
        fits = (
            x == y for x, y in zip(a, b, strict=False) if isinstance(x, int) and isinstance(y, int)
        )
        return len(dtypes) < 2 and len(a) == len(b) and all(fits)

    def _old_region(self, root: ir.Value) -> tuple[list[ir.Node], list[ir.Value]]:
        """Back to values that the new model has too. Two of one class would be drawn apart."""
        reference, entered = self._classes.reference, {root}

        def enter(value: ir.Value) -> bool:
            is_shared = reference(value) in self._in_new
            return is_computed(value) and (value in entered or not is_shared)

        while True:
            nodes, leaves = upstream([root], enter)
            counts = Counter(map(reference, leaves))
            repeated = {v for v in leaves if counts[reference(v)] > 1 and is_computed(v)}
            if not repeated:
                return nodes, leaves
            entered |= repeated

    def _check(
        self,
        old: ir.Value,
        new: ir.Value,
        nodes: Sequence[ir.Node],
        leaves: Sequence[ir.Value],
        causes: Sequence[Doubt],
    ) -> Doubt | None:
        graph = cast(ir.Graph, old.graph)
        new_nodes, draft = self._drafted(
            new, graph, [*(v for n in nodes for v in n.outputs if v is not old), *leaves]
        )
        added, _ = upstream([draft], is_draft)
        change = Change(graph, {old: draft}, added, [], list(nodes), (), (), True, None)
        try:
            if is_proved(change, self._editor.model, self._editor.shapes):
                return None
            before, after = self._claims.sides(change)
            relation = self._at_open_sizes(self._claims.equality(before, after, graph))
            for cause in causes:
                if not self._replay(Claim(before, after, relation), relation, cause):
                    return cause
            ranges = {name: self._ranges[value] for name, value in before.inputs.items()}
            domains = {n: replace(d, range=ranges[n]) for n, d in relation.domains.items()}
            evidence = self._reference.checker.check(
                Claim(before, after, replace(relation, domains=domains))
            )
        finally:
            detach(added)
        inputs = evidence.difference.inputs if evidence.difference else {}
        counterexample = {before.inputs[name]: item for name, item in inputs.items()}
        return None if evidence else Doubt(nodes, new_nodes, evidence, counterexample)

    def _at_open_sizes(self, relation: Equal) -> Equal:
        """The whole model has run at other sizes of its inputs. A region would add only those at
        which the rest of the model fails. What the data decides is still to be tried."""
        sizing = relation.sizing
        if relation.known and all(map(self._editor.shapes.is_of_inputs, sizing.symbols)):
            return replace(relation, sizing=replace(sizing, is_complete=False))
        return relation

    def _drafted(
        self, root: ir.Value, graph: ir.Graph, nearby: Sequence[ir.Value]
    ) -> tuple[list[ir.Node], ir.Value]:
        """The new model's nodes for `root`, and a draft of them on the old model's values."""
        reference, scopes = self._classes.reference, list(self._editor.order.scopes(graph))
        preferred = {reference(value): value for value in nearby}

        def counterpart(value: ir.Value) -> ir.Value | None:
            visible = (v for v in self._old_values.get(reference(value), ()) if v.graph in scopes)
            return preferred.get(reference(value)) or next(visible, None)

        nodes, leaves = upstream([root], lambda v: is_computed(v) and not counterpart(v))
        builder = Builder(self._editor.model, self._editor.shapes)
        inputs = [counterpart(v) or ir.Value(const_value=constant_tensor(v)) for v in leaves]
        view = ir.GraphView(leaves, [root], nodes=nodes)
        return nodes, builder.inline(cast(ir.Graph, view), inputs)[0]

    def _replay(self, claim: Claim, relation: Equal, cause: Doubt) -> bool:
        """Whether a wider region hides, or rules out, the values at which a part of it differs."""
        known, sides = cause.counterexample, (claim.old, claim.new)
        fixed = {name: known[value] for name, value in claim.old.inputs.items() if value in known}
        base = next((each for each in relation.known if isinstance(each, Probe)), Probe("ties", {}))
        sizing = replace(
            relation.sizing, is_complete=len(relation.sizing.axes) == len(claim.old.inputs)
        )
        planner = Planner(sides, sizing, relation.domains, self._reference.context.seed)
        probes = planner.around(fixed, base)[:1]
        only_those = replace(relation, known=probes, capture=list, effort=0)
        evidence = self._reference.checker.check(replace(claim, relation=only_those))
        return evidence.verdict is not Verdict.REJECTED


def _is_in_real_run(doubt: Doubt) -> bool:
    return doubt.evidence.verdict is Verdict.REJECTED and doubt.is_wrong_guess


def _comparable(old: ir.Model, new: ir.Model) -> tuple[ir.Model, ir.Model]:
    """Copies at one opset, with no local functions."""
    opset = max(model.opset_imports.get("", 0) for model in (old, new)) or None
    copies = []
    for model in map(copy_of, (old, new)):
        if model.functions:
            for function in model.functions.values():
                function.opset_imports.update(model.opset_imports)
            InlinePass()(model)
        with suppress(InputError):  # Then only its nodes that the other has too will pass.
            model = at_requested_opset(model, opset if "" in model.opset_imports else None, ())
        copies.append(model)
    copies[0].opset_imports.update({**copies[1].opset_imports, **copies[0].opset_imports})
    return copies[0], copies[1]
