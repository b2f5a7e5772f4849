"""The plain proposals of a lossy pass, gathered into a form."""

import math
from collections.abc import Generator, Sequence
from dataclasses import replace

import onnx_ir as ir

from graphopt.accuracy.trials import Replacements
from graphopt.graph.builder import detach
from graphopt.graph.change import Change
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import reads
from graphopt.rewrite.forms import Candidate, Form, FormRule
from graphopt.rewrite.proposal import Replacement, Rewrite
from graphopt.rewrite.rewriter import Rewriter
from graphopt.rewrite.rule import Pass


class Offers(Form[Change]):
    """It takes the proposals of `rules`. `speaker` is the rule whose proposal is landing."""

    def __init__(self, rw: Rewriter, found: Pass) -> None:
        super().__init__(rw, found.name)
        self.rules = {rule.name for rule in found.rules if not isinstance(rule, FormRule)}
        self.speaker = ""
        self._proposals: dict[Change, tuple[str, Rewrite]] = {}
        self._claimed: set[ir.Value] = set()

    def gather(self, rule: str, rewrite: Rewrite, change: Change) -> bool:
        """Keep `change` for the search, unless an earlier one replaces any of the same values."""
        if not self._claimed.isdisjoint(change.replace):
            return False
        first = next(iter(change.replace))
        if (node := first.producer()) is not None and not self.rw.calibration.reaches(node):
            self.reasons[node] = "no sample reaches it"
            return False
        if _changes_arithmetic(change):
            self.rw.calibration.require_ranges(f"the pass {self.name}")
        self._claimed.update(change.replace)
        self._proposals[change] = rule, rewrite
        self.candidates[change] = Candidate(self.name, [node or first], _worth(change))
        return True

    def draft(self, items: Sequence[Change]) -> Replacements:
        return {old: new for change in items for old, new in change.replace.items()}

    def build(self, items: Sequence[Change]) -> Generator[Replacement, None, Sequence[Change]]:
        """Drafts that wait are readers like any other, so each commit keeps them up to date."""
        detach([node for change in self.candidates if change not in items for node in change.added])
        landed, successors = [], dict[ir.Value, ir.Value]()
        for change in items:
            self.rw.graph, (self.speaker, rewrite) = change.graph, self._proposals[change]
            self.rw._drafts += change.added
            left = {old: new for old, new in change.replace.items() if old.graph is not None}
            for old in left:
                while left[old] in successors:
                    left[old] = successors[left[old]]
            yield (rewrite := replace(rewrite, replace=left, error=math.inf))
            if rewrite.committed or not left:
                landed.append(change)
                successors |= left
        return landed

    def report_that_none_fits(self) -> None:
        self.rw.calibration.problems.append(
            f"no proposal of the pass {self.name} fits the budget; loosen that, or skip the pass"
        )


def _changes_arithmetic(change: Change) -> bool:
    """Whether other operators than before work on the data, and not only on other constants."""

    def on_data(nodes: Sequence[ir.Node]) -> list[str]:
        fixed: set[ir.Value] = set()
        for node in nodes:
            if all(value in fixed or constant_tensor(value) is not None for value in reads(node)):
                fixed.update(node.outputs)
        return sorted(node.op_type for node in nodes if fixed.isdisjoint(node.outputs))

    return on_data(change.removed[::-1]) != on_data(change.added)


def _worth(change: Change) -> float:
    """The more nodes and weights it replaces, the more it is taken to gain."""
    tensors = (constant_tensor(value) for node in change.removed for value in reads(node))
    return (
        1.0 + len(change.removed) + sum(each.nbytes for each in tensors if each is not None) / 1e3
    )
