"""The one protocol of lossy rewrites: a form offers candidates, and the engine picks among them."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeAlias

import onnx_ir as ir

from graphopt.accuracy.metrics import LayerChoice
from graphopt.accuracy.search import Item, Search
from graphopt.accuracy.trials import Replacements
from graphopt.files import walk
from graphopt.graph.change import is_draft
from graphopt.graph.dataflow import upstream
from graphopt.ort.memory import return_freed_memory
from graphopt.rewrite.proposal import Replacement, Rewrite
from graphopt.rewrite.rewriter import Rewriter
from graphopt.rewrite.rule import GraphRule

Subject: TypeAlias = ir.Node | ir.Value

_SENSITIVE = "it costs too much accuracy for what it gains"
_SLOWER = "beside its neighbours it would be slower than in float"
_UNVERIFIED = "its rewrite was not verified"


@dataclass(frozen=True)
class Candidate:
    """One way to write a layer.

    form, techniques: what the report says of its `subjects`, which are nodes or weights.
    gain: its worth beside the other candidates, in any unit, beyond that of the `milder` one.
    milder: the item that stands in for this one if the budget does not allow it.
    is_minor: the report lists it only if it is not taken.
    """

    form: str
    subjects: Sequence[Subject]
    gain: float = 1.0
    milder: Any = None
    techniques: tuple[str, ...] = ()
    is_minor: bool = False


class Form(ABC, Generic[Item]):
    """Subclasses fit their numbers, fill `candidates`, and say in `draft` what nodes they become.

    candidates: by item, which is any key that suits the form.
    reasons: for the report, why a layer has no candidate, or no better one.
    """

    def __init__(self, rw: Rewriter, name: str) -> None:
        self.rw, self.name = rw, name
        self.candidates: dict[Item, Candidate] = {}
        self.reasons: dict[ir.Node, str] = {}

    @abstractmethod
    def draft(self, items: Sequence[Item]) -> Replacements:
        """What replaces which value when `items` are taken together."""

    def draft_alone(self, item: Item) -> Replacements:
        """What is measured for the error of one item."""
        return self.draft([item])

    def gains(self, items: Sequence[Item]) -> Mapping[Item, float]:
        """The worth of each of `items` beside the others. Those that do not pay are left out."""
        return {item: self.candidates[item].gain for item in items}

    def choose(self, search: Search[Item]) -> Sequence[Item]:
        """A form may say here how thoroughly to measure, and refit to what budget is left."""
        return search.best()

    def build(self, items: Sequence[Item]) -> Generator[Replacement, None, Sequence[Item]]:
        """Propose `items`, and return those that landed. Each is drafted on the graph as it is."""
        landed = []
        for item in items:
            if (yield from self.propose(self.draft([item]))):
                landed.append(item)
        return landed

    def objection(self, replacements: Replacements) -> str | None:
        """Why the target would refuse these drafts, if it would."""
        drafts, _ = upstream(replacements.values(), is_draft)
        return next(filter(None, (self.rw.target.objection(self.rw, it) for it in drafts)), None)

    def propose(
        self, replacements: Replacements, error: float = math.inf
    ) -> Generator[Replacement, None, bool]:
        """Whether one rewrite, of values that share a graph, landed."""
        if replacements:
            self.rw.graph = next(iter(replacements)).graph or self.rw.graph
        yield (rewrite := Rewrite(replacements, error=error))
        return rewrite.committed

    def report_that_none_fits(self) -> None:
        raise self.rw.calibration.out_of_reach(self.name)


@dataclass(frozen=True, eq=False)
class FormRule(GraphRule):
    then_exact: bool = False


def form_rule(
    function: Callable[..., Iterator[Form[Any]]], *, then_exact: bool = False
) -> FormRule:
    """Make a rule, for a lossy pass, of a generator of forms. Each lands before the next is made.

    With `then_exact`, the exact passes run again on what it built.
    """

    @functools.wraps(function)
    def propose(rw: Rewriter, **options: Any) -> Iterator[Replacement]:
        if rw.graph is rw.model.graph:
            for form in function(rw, **options):
                yield from within_budget(form)

    return FormRule(function.__name__, propose, then_exact)


def within_budget(form: Form[Item]) -> Iterator[Replacement]:
    """Search, build and report."""
    rw, offered = form.rw, form.candidates
    milder = {item: each.milder for item, each in offered.items() if each.milder is not None}
    search = Search(rw.calibration, list(offered), form.draft, form.gains, form.draft_alone, milder)
    return_freed_memory()  # That of fitting, which would otherwise stay beside each trial's model.
    chosen = form.choose(search) if offered else []
    if offered and not chosen:
        form.report_that_none_fits()
    entries, taken = _entries(form), search.with_milder(chosen)
    reasons = {
        item: _SENSITIVE if item in form.gains([*taken, item]) else _SLOWER
        for item in offered
        if item not in taken
    }
    landed = yield from form.build(chosen)
    rw.graph = rw.model.graph
    reasons |= {item: _UNVERIFIED for item in chosen if item not in landed}
    listed: set[Subject] = set(form.reasons)
    for item, candidate in form.candidates.items():
        if item not in reasons and (candidate.is_minor or item not in chosen):
            continue
        for subject in candidate.subjects:
            listed.add(subject)
            entry = replace(entries[subject], sqnr=search.sqnr.get(item))
            if item not in reasons:
                entry = replace(entry, form=candidate.form, techniques=candidate.techniques)
            elif reasons[item] not in entry.reason:
                entry = replace(
                    entry, reason="; ".join(filter(None, [entry.reason, reasons[item]]))
                )
            entries[subject] = entry
    rw.calibration.choices += [entry for subject, entry in entries.items() if subject in listed]


def _entries(form: Form[Item]) -> dict[Subject, LayerChoice]:
    """One for each subject, in running order, as if nothing were taken."""
    subjects = {*form.reasons, *(it for each in form.candidates.values() for it in each.subjects)}
    entries: dict[Subject, LayerChoice] = {}
    for node in (node for graph in walk.tops(form.rw.model) for node in graph.all_nodes()):
        for weight in node.inputs:
            if weight is not None and weight in subjects:
                entries.setdefault(weight, LayerChoice(str(weight.name), node.op_type))
        if node in subjects:
            name = str(node.name or node.outputs[0].name)
            entries[node] = LayerChoice(name, node.op_type, reason=form.reasons.get(node, ""))
    return entries
