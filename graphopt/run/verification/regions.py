"""Checking the nodes that one model has in place of some of another's, as a rewrite is checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import onnx_ir as ir

from graphopt.check.claim import Claim, Equal, Side
from graphopt.check.compare.reference import Reference
from graphopt.check.evidence import Evidence, Verdict
from graphopt.check.inputs.planning import Planner
from graphopt.check.inputs.probes import REAL, Probe
from graphopt.check.inputs.ranges import Ranges
from graphopt.check.prove.proof import is_proved
from graphopt.check.region_claims import RegionClaims
from graphopt.graph.builder import Builder, detach
from graphopt.graph.change import Change, is_draft
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import upstream
from graphopt.graph.editor import Editor


@dataclass(frozen=True)
class Region:
    """The nodes that compute `old` in one model, and `new` in the other.

    leaves: what the new nodes read, each with the old value that equals it. A constant has none.
    """

    old: ir.Value
    old_nodes: list[ir.Node]
    new: ir.Value
    new_nodes: list[ir.Node]
    leaves: Mapping[ir.Value, ir.Value | None]


@dataclass(frozen=True, eq=False)
class Doubt:
    """A region that was not verified, and the old values on which it differs, if it does."""

    region: Region
    evidence: Evidence
    counterexample: Mapping[ir.Value, Any]

    @property
    def is_wrong_guess(self) -> bool:
        """It shows in a real run, in which the models agree, so its values do not correspond."""
        difference = self.evidence.difference
        return difference is not None and difference.kind in REAL


class RegionChecks:
    """`editor` has a copy of the model of `reference`, which stays as it is."""

    def __init__(self, editor: Editor, reference: Reference) -> None:
        self._model, self._shapes, self._checker = editor.model, editor.shapes, reference.checker
        self._claims, self._ranges = RegionClaims(editor, reference), Ranges(editor.shapes)

    def check(self, region: Region, inner: Sequence[Doubt]) -> Doubt | None:
        """Of the doubts about its `inner` regions, the first that persists, or else its own."""
        change = self._drafted(region)
        try:
            if is_proved(change, self._model, self._shapes):
                return None
            old, new = self._claims.sides(change)
            relation = self._claims.equality(old, new, change.graph)
            for doubt in inner:
                if self._persists(doubt, old, new, relation):
                    return doubt
            evidence = self._checker.check(Claim(old, new, self._within_reach(relation, old)))
        finally:
            detach(change.added)
        inputs = evidence.difference.inputs if evidence.difference else {}
        counterexample = {old.inputs[name]: item for name, item in inputs.items()}
        return None if evidence else Doubt(region, evidence, counterexample)

    def _drafted(self, region: Region) -> Change:
        leaves = region.leaves
        inputs = [old or ir.Value(const_value=constant_tensor(new)) for new, old in leaves.items()]
        view = ir.GraphView(list(leaves), [region.new], nodes=region.new_nodes)
        [draft] = Builder(self._model, self._shapes).inline(cast(ir.Graph, view), inputs)
        added, _ = upstream([draft], is_draft)
        graph = cast(ir.Graph, region.old.graph)
        return Change(graph, {region.old: draft}, added, removed=[], seen=region.old_nodes)

    def _within_reach(self, relation: Equal, old: Side) -> Equal:
        """Only values that the nodes ahead can give.

        The whole model has run at other sizes of its inputs, and a region would add only those at
        which the rest of the model fails. Sizes that the data decides are still to be tried.
        """
        sizing, domains = relation.sizing, relation.domains
        if relation.known and all(map(self._shapes.is_of_inputs, sizing.symbols)):
            sizing = replace(sizing, is_complete=False)
        domains = {n: replace(d, range=self._ranges[old.inputs[n]]) for n, d in domains.items()}
        return replace(relation, sizing=sizing, domains=domains)

    def _persists(self, doubt: Doubt, old: Side, new: Side, relation: Equal) -> bool:
        known = doubt.counterexample
        fixed = {name: known[value] for name, value in old.inputs.items() if value in known}
        base = next((each for each in relation.known if isinstance(each, Probe)), Probe("ties", {}))
        planner = Planner((old, new), relation.sizing, relation.domains, self._checker.context.seed)
        only = replace(relation, known=planner.around(fixed, base)[:1], capture=list, effort=0)
        return self._checker.check(Claim(old, new, only)).verdict is Verdict.REJECTED
