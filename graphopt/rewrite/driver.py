"""Running passes to a fixed point: propose, check, commit."""

import itertools
import logging
from collections import Counter, deque
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache

import onnx_ir as ir

from graphopt.accuracy.calibration import Calibration
from graphopt.base.errors import GraphoptError
from graphopt.base.faults import describe_fault
from graphopt.base.progress import report
from graphopt.check.evidence import Evidence, Verdict
from graphopt.files import walk
from graphopt.graph.builder import detach
from graphopt.graph.change import Change
from graphopt.graph.dataflow import nested
from graphopt.graph.decline import Decline, InvalidRewrite
from graphopt.graph.editor import Editor
from graphopt.rewrite.forms import FormRule, within_budget
from graphopt.rewrite.journal import Identity, Journal, identity_of
from graphopt.rewrite.offers import Offers
from graphopt.rewrite.pattern.core import roots
from graphopt.rewrite.proposal import Rewrite, as_rewrite, resolve
from graphopt.rewrite.rewriter import Rewriter
from graphopt.rewrite.rule import GraphRule, Pass, Phase, Rule

log = logging.getLogger("graphopt")

_MAX_ROUNDS = 40
_MAX_REPEATS = 12
_COMMITS_PER_NODE, _SPARE_COMMITS = 10, 200
_SHARE_BEFORE_ANOTHER = 0.85

Check = Callable[[Change, str, bool], Evidence | Future[Evidence]]


class Unsettled(Exception):
    """Passes keep rewriting. `suspects` are those that did so last, the latest first."""

    def __init__(self, suspects: Sequence[str]) -> None:
        super().__init__(", ".join(suspects))
        self.suspects = suspects


class Premature(BaseException):
    """A rewrite that was built on has not been verified. The model is of no use."""


class _LimitReached(BaseException):
    """Not an `Exception`, so that no rule and no guard around a rule swallows it."""


@dataclass(frozen=True)
class Ban:
    """Rewrites of one pass that were taken back: all, or those that meet the further terms."""

    pass_name: str
    evidence: Evidence
    rule: str | None = None
    identity: Identity | None = None
    writing: str | None = None

    def covers(self, identity: Identity, change: Change) -> bool:
        return (
            identity[0] == self.pass_name
            and self.rule in (None, identity[1])
            and self.identity in (None, identity)
            and self.writing in (None, *(node.op_type for node in change.added))
        )


@dataclass(frozen=True)
class Restrictions:
    """What a replay does differently: rewrites that it refuses, and the commit that is its last."""

    bans: Sequence[Ban] = ()
    limit: int | None = None


class Driver:
    """Until `confirm`, it builds on rewrites of `trusted` passes while they are being checked."""

    def __init__(
        self,
        editor: Editor,
        rewriter: Rewriter,
        check: Check,
        restrictions: Restrictions,
        trusted: Container[str] = (),
    ) -> None:
        self._trusted = trusted
        self._awaited: deque[tuple[int, Future[Evidence]]] = deque()
        self.journal = Journal()
        self.editor, self._rw, self._check = editor, rewriter, check
        self._restrictions = restrictions
        self._refused: set[Identity] = set()
        self._repeats: Counter[Identity] = Counter()
        self._last_idle: dict[str, int] = {}
        self._begun: set[str] = set()
        self._refreshed_at = 0
        self._offers: Offers | None = None
        nodes = sum(len(graph) for graph in walk.graphs(editor.model))
        self._max_commits = _COMMITS_PER_NODE * nodes + _SPARE_COMMITS

    def run(self, passes: Sequence[Pass]) -> None:
        try:
            for phase in Phase:
                if starting := [found.name for found in passes if found.phase is phase]:
                    self._settle([found for found in passes if found.phase <= phase])
                    self.journal.count_hints(starting)
        except _LimitReached:
            pass

    def confirm(self) -> None:
        """Wait for the checks that are under way, and from now on for each before going on."""
        self._trusted = ()
        self._collect_evidence(wait=True)

    def _collect_evidence(self, *, wait: bool) -> None:
        while self._awaited and (wait or self._awaited[0][1].done()):
            position, checking = self._awaited.popleft()
            if not (evidence := checking.result()):
                raise Premature
            self.journal.amend(position, evidence)

    def run_lossy(self, passes: Sequence[Pass], calibration: Calibration) -> None:
        """Run the last phase, after `run`. Each search leaves some of the budget to the next."""
        self._rw._calibration = calibration
        exact = [found for found in passes if not found.lossy]
        # Exact passes would fold what some forms build, so those forms come last.
        lossy = sorted((found for found in passes if found.lossy), key=_is_final)
        calibration.share = _SHARE_BEFORE_ANOTHER ** len(lossy)
        if any(found.phase is Phase.QUANTIZE for found in exact):
            self._settle(exact)
        for turn, found in enumerate(lossy, 1):
            calibration.share = _SHARE_BEFORE_ANOTHER ** (len(lossy) - turn)
            self._run_lossy_pass(found)
            if not _is_final(found):
                self._settle(exact)
        self.journal.count_hints([found.name for found in passes if found.phase is Phase.QUANTIZE])

    def _run_lossy_pass(self, found: Pass) -> None:
        self._offers = offers = Offers(self._rw, found)
        self._run_pass(found)
        self._offers = None
        if found.name in self.journal.problems:
            detach([node for change in offers.candidates for node in change.added])
        else:
            for answer in within_budget(offers):
                self._consider(found, offers.speaker, answer, None)
        detach(self._rw._finish_attempt()[1])

    def _settle(self, passes: Sequence[Pass]) -> None:
        commits = self.journal.commits
        for _ in range(_MAX_ROUNDS):
            before_round = len(commits)
            for found in passes:
                before = len(commits)
                if self._last_idle.get(found.name) == before or found.name in self.journal.problems:
                    continue
                if found.once and found.name in self._begun:
                    continue
                self._begun.add(found.name)
                self._run_pass(found)
                if len(commits) == before:
                    self._last_idle[found.name] = before
                elif self._restrictions.limit is None:
                    report(f"{found.name}: {len(commits) - before} committed")
            if len(commits) == before_round and not self._learns_more():
                return
        raise self._unsettled()

    def _learns_more(self) -> bool:
        """Whether the rewritten model says more about its shapes, as a second run would find."""
        is_stale = self._refreshed_at != len(self.journal.commits)
        self._refreshed_at = len(self.journal.commits)
        if is_stale and self.editor.shapes.refresh():
            self._last_idle.clear()
            return True
        return False

    def _run_pass(self, found: Pass) -> None:
        try:
            for graph in self._live_graphs():
                self._rw.graph = graph
                for is_graph_rule, rules in itertools.groupby(found.rules, _is_graph_rule):
                    if is_graph_rule:
                        for rule in rules:
                            self._run_graph_rule(found, rule)  # type: ignore[arg-type]
                    else:
                        self._sweep(found, tuple(rules))  # type: ignore[arg-type]
        except (GraphoptError, Unsettled):
            raise
        except (Exception, SystemExit) as error:
            detach(self._rw._finish_attempt()[1])
            log.debug("%s failed", found.name, exc_info=True)
            self.journal.problems[found.name] = f"raised {describe_fault(error)}"

    def _live_graphs(self) -> Iterator[ir.Graph]:
        model, order = self.editor.model, self.editor.order
        yield model.graph
        tops = walk.tops(model)  # Functions may have gone meanwhile.
        yield from tops[1:]
        for body in list(order.owner):
            if list(order.scopes(body))[-1] in tops:
                yield body

    def _run_graph_rule(self, found: Pass, rule: GraphRule) -> None:
        try:
            for answer in rule.function(self._rw):
                self._consider(found, rule.name, answer, None)
        except Decline as decline:
            self._consider(found, rule.name, decline, None)
        detach(self._rw._finish_attempt()[1])

    def _sweep(self, found: Pass, rules: tuple[Rule, ...]) -> None:
        """Offer each node to the rules, and again whenever a commit touches it."""
        graph, by_operator = self._rw.graph, _index(rules)
        anywhere = by_operator.get(None, [])
        stack = [node for node in reversed(graph) if anywhere or node.op_type in by_operator]
        waiting = set(stack)
        while stack:
            node = stack.pop()
            waiting.discard(node)
            if node.graph is not graph or not node.outputs:
                continue
            for rule in by_operator.get(node.op_type, anywhere):
                if not rule.pattern.may_match(node.outputs[0]):
                    continue
                if (touched := self._apply(found, rule, node)) is not None:
                    fresh = [other for other in dict.fromkeys(touched) if other not in waiting]
                    stack += reversed(fresh)
                    waiting.update(fresh)
                    break

    def _apply(self, found: Pass, rule: Rule, node: ir.Node) -> list[ir.Node] | None:
        for answer in rule.answers(self._rw, node):
            if (touched := self._consider(found, rule.name, answer, node)) is not None:
                return touched
        return None

    def _consider(
        self, found: Pass, rule_name: str, answer: object, root: ir.Node | None
    ) -> list[ir.Node] | None:
        """Act on a rule's answer. Returns the nodes touched, if it was committed."""
        seen, drafts = self._rw._finish_attempt()
        if answer is None and not drafts:
            return None
        touched = None
        try:
            if isinstance(answer, Decline):
                self._note_decline(found, rule_name, answer, answer.at or root)
            elif answer is not None:
                rewrite = as_rewrite(answer, root)
                change = resolve(rewrite, self._rw.graph, self._rw, seen, drafts)
                self.editor.order.validate(change)
                identity = identity_of(found.name, rule_name, change)
                offers = self._offers if change.replace and change.error is None else None
                if offers and rule_name in offers.rules:
                    rewrite.committed = True  # Or the rule would offer the same in other ways.
                    is_eligible = self._is_eligible(identity, change)
                    if is_eligible and offers.gather(rule_name, rewrite, change):
                        drafts = []
                    return None
                touched = self._try(identity, change)
                if touched is not None:
                    rewrite.committed = True
                    self.journal.note(rewrite.note)
        except InvalidRewrite as error:
            identity = found.name, rule_name, (root.name or "" if root else "",), (str(error),)
            if not (isinstance(answer, Rewrite) and answer.tentative):
                self._refuse(identity, None, Evidence(Verdict.REJECTED, reason=str(error)))
        finally:
            if touched is None:
                detach(drafts)
        return touched

    def _is_eligible(self, identity: Identity, change: Change) -> bool:
        if (objection := self._against_target(change)) is not None:
            self._refuse(identity, change, objection)
        return objection is None and not self.editor.touches_kept(change)

    def _try(self, identity: Identity, change: Change) -> list[ir.Node] | None:
        if change.is_empty or identity in self._refused or self.editor.touches_kept(change):
            return None
        if len(self.journal.commits) == self._restrictions.limit:
            raise _LimitReached
        bans = (ban.evidence for ban in self._restrictions.bans if ban.covers(identity, change))
        evidence = next(bans, self._against_target(change))
        if evidence is None:
            evidence = self._evidence(identity, change)
        if evidence.verdict is not Verdict.VERIFIED and change.tentative:
            return None
        tolerated = evidence.verdict is Verdict.UNCHECKED and self._rw.options.allow_unchecked
        if evidence.verdict is not Verdict.VERIFIED and not tolerated:
            self._refuse(identity, change, evidence)
            return None
        self.journal.record(identity, change, evidence, committed=True)
        touched = self.editor.commit(change)
        if change.in_place:  # What was known of the old values rests on the length of a cache.
            self.editor.shapes.restart()
        self._repeats[identity] += bool(change.replace)
        if self._repeats[identity] > _MAX_REPEATS or len(self.journal.commits) > self._max_commits:
            raise self._unsettled()
        return touched

    def _evidence(self, identity: Identity, change: Change) -> Evidence:
        self._collect_evidence(wait=False)
        may_wait = identity[0] in self._trusted and not change.tentative
        found = self._check(change, "/".join(identity[:2]), may_wait)
        if isinstance(found, Evidence):
            return found
        self._awaited.append((len(self.journal.records), found))
        return Evidence(Verdict.VERIFIED)

    def _against_target(self, change: Change) -> Evidence | None:
        """A change may bring in only what the target takes, or what it finds there already."""
        rw, present = self._rw, None
        for node in nested(change.added):
            if node.op_identifier() in rw.model.functions or not (
                reason := rw.target.objection(rw, node)
            ):
                continue
            present = present or _operators_in(rw.model, [*change.removed, *change.seen])
            if node.op_identifier() not in present:
                reason = f"the target {rw.target.name} does not take its {node.op_type}: {reason}"
                return Evidence(Verdict.REJECTED, reason=reason)
        return None

    def _refuse(self, identity: Identity, change: Change | None, evidence: Evidence) -> None:
        if identity not in self._refused:
            self._refused.add(identity)
            self.journal.record(identity, change, evidence, committed=False)
            is_known = any(ban.evidence is evidence for ban in self._restrictions.bans)
            level = logging.DEBUG if is_known else logging.INFO
            log.log(level, "%s/%s: %s, %s", *identity[:2], evidence.verdict, evidence.reason)

    def _unsettled(self) -> Unsettled:
        latest = reversed(self.journal.commits[-_MAX_REPEATS:])
        return Unsettled(list(dict.fromkeys(identity[0] for identity in latest)))

    def _note_decline(
        self, found: Pass, rule_name: str, decline: Decline, at: ir.Node | None
    ) -> None:
        place = f"{found.name}/{rule_name} declined {at and at.name}"
        extra = {"declined_by": found.name, "reason": decline.reason}
        log.debug("%s: %s", place, decline.reason, extra=extra)
        if decline.hint:
            self.journal.hint(found.name, decline, at)


def _operators_in(model: ir.Model, nodes: Sequence[ir.Node]) -> set[ir.OperatorIdentifier]:
    found = {node.op_identifier() for node in nested(nodes)}
    called = (model.functions[name] for name in found if name in model.functions)
    return found.union(*(_operators_in(model, list(function)) for function in called))


def _is_final(found: Pass) -> bool:
    return not any(isinstance(rule, FormRule) and rule.then_exact for rule in found.rules)


def _is_graph_rule(rule: Rule | GraphRule) -> bool:
    return isinstance(rule, GraphRule)


@cache
def _index(rules: tuple[Rule, ...]) -> dict[str | None, list[Rule]]:
    """The rules for each operator, in their order. Under None, those for any operator."""
    starts = {rule: [root.op_types for root in roots(rule.pattern)] for rule in rules}
    operators = {op_type for choices in starts.values() for types in choices for op_type in types}
    index = {
        op_type: [rule for rule in rules if any(not t or op_type in t for t in starts[rule])]
        for op_type in (*operators, None)
    }
    return {op_type: found for op_type, found in index.items() if found}
