"""Running the passes until the whole model is right, and bisecting where it is not."""

import bisect
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import onnx_ir as ir

from graphopt.base.errors import CheckError
from graphopt.base.options import Options
from graphopt.check.claim import Side
from graphopt.check.compare.reference import ROUTINE_EFFORT, Reference
from graphopt.check.evaluation import Evaluator
from graphopt.check.evidence import Evidence, Outcome, RuntimeCheck, Verdict
from graphopt.check.execute.context import Context
from graphopt.check.inputs.probes import BROADCAST
from graphopt.check.reproducer import Reproducers
from graphopt.check.rewrites import RewriteChecks
from graphopt.check.structure import structural_fault
from graphopt.files.load import copy_of
from graphopt.files.save import save
from graphopt.files.scratch import Scratch
from graphopt.graph.editor import Editor
from graphopt.graph.shapes.symbols import Aliases
from graphopt.interface.ports import untie_names
from graphopt.ort.arrays import Feeds, shapes_of
from graphopt.ort.background import Background
from graphopt.plugins.plan import Plan
from graphopt.plugins.registry import Registry
from graphopt.rewrite.driver import Ban, Driver, Premature, Restrictions, Unsettled
from graphopt.rewrite.journal import Journal
from graphopt.rewrite.rewriter import Rewriter
from graphopt.rewrite.rule import Pass, Phase
from graphopt.run.generation import Served
from graphopt.run.verification import where_they_differ
from graphopt.runtimes.deployment import Deployment
from graphopt.runtimes.deployments import Deployments, Runtimes

log = logging.getLogger("graphopt")

_MAX_CULPRITS = 20


@dataclass(frozen=True)
class Attempt:
    """The model after one go of the passes on `start`, saved at `path`."""

    start: ir.Model
    model: ir.Model
    path: Path
    driver: Driver
    checks: RewriteChecks

    @property
    def journal(self) -> Journal:
        return self.driver.journal


@dataclass(frozen=True)
class _Fault:
    """What is wrong with a whole model, on which inputs, and in which further runtime."""

    reason: str
    inputs: Feeds
    runtime: str = ""

    @staticmethod
    def of(comparison: Evidence) -> "_Fault":
        inputs = comparison.difference.inputs if comparison.difference else {}
        return _Fault(comparison.reason, inputs)

    @staticmethod
    def in_runtime(deployment: Deployment, check: RuntimeCheck) -> "_Fault":
        return _Fault(check.problem, check.inputs, str(deployment.process.installation))


class WrongStart(Exception):
    """The model differs from the reference before any rewrite."""


class _SizesUntied(BaseException):
    """Sizes that the passes took for equal are not. No guard around a rule may swallow this."""


class Attempts:
    """
    stopped: for each pass that had to be left out, why.
    asks_runtimes: whether further runtimes judge the exact model, and not only a lossy one.
    """

    def __init__(
        self,
        original: Future[Reference],
        context: Context,
        options: Options,
        registry: Registry,
        plan: Plan,
        staging: Scratch,
        given: Sequence[Feeds],
        runtimes: Runtimes,
    ) -> None:
        self.stopped: dict[str, str] = {}
        self._original, self._context = original, context
        self._options, self._registry = options, registry
        self._plan, self._staging = plan, staging
        self._given = given
        self._reproducers = Reproducers(options.reproducers)
        self.definitions = registry.definitions
        self.deployments = Deployments(runtimes, original.result)
        self.bans: list[Ban] = []
        self.asks_runtimes = not options.is_lossy
        # Built-in rules seldom fail, so waiting for each of their checks would be time lost.
        self._trusted = {found.name for found in plan.passes if registry.is_builtin(found.name)}

    @property
    def reference(self) -> Reference:
        """Waits until the original has run."""
        return self._original.result()

    @cached_property
    def _served(self) -> Served:
        return Served(self.reference, self._options)

    @property
    def passes(self) -> list[Pass]:
        return [found for found in self._plan.passes if found.name not in self.stopped]

    def settled(self, start: ir.Model) -> Attempt:
        while True:
            try:
                return self._attempt(start, None)
            except Unsettled as unsettled:
                strangers = [n for n in unsettled.suspects if not self._registry.is_builtin(n)]
                culprit = (strangers or unsettled.suspects)[0]
                self.stopped[culprit] = "never settles, so the run was repeated without it"

    def first_right(self, attempt: Attempt) -> tuple[Attempt, Evidence]:
        """`attempt`, or the first replay of it in which the whole model does not differ."""
        for _ in range(_MAX_CULPRITS):
            log.info("checking the whole model")
            while inputs := _broadcast_inputs(comparison := self._compare(attempt)):
                log.debug("on inputs of %s, %s", shapes_of(inputs), comparison.reason)
                self._served.untie(inputs)
                attempt = self.settled(attempt.start)
            if comparison.verdict is Verdict.REJECTED:
                self._ban_culprit(attempt, self._difference, _Fault.of(comparison))
            elif self.asks_runtimes and (
                refusal := next(self.deployments.rejections(_is_equal(attempt)), None)
            ):
                judge = partial(_fault_in, refusal[0])
                self._ban_culprit(attempt, judge, _Fault.in_runtime(*refusal))
            else:
                return attempt, comparison
            attempt = self.settled(attempt.start)
        raise CheckError(
            f"the result is still wrong after {_MAX_CULPRITS} rewrites were taken back "
            f"({self.bans[-1].evidence.reason}); skip the pass {self.bans[-1].pass_name}"
        )

    def _attempt(self, start: ir.Model, limit: int | None) -> Attempt:
        """The passes run ahead of the checks, and start again if those do not bear them out."""
        while True:
            try:
                with Background() as background:
                    return self._rewritten(start, limit, background)
            except _SizesUntied:
                log.debug("the inputs use one name for several sizes; starting again")
            except Premature:
                log.debug("a rewrite was not verified; starting again, with one check at a time")
                self._trusted = set()

    def _rewritten(self, start: ir.Model, limit: int | None, background: Background) -> Attempt:
        options = self._options
        aliases = self.reference.side.shapes.aliases if self._original.done() else {}
        editor = Editor(copy_of(start), options.keep, aliases)
        for feeds in self._given:
            editor.shapes.expect(feeds)
        reference = partial(self._reference_with, aliases)
        checks = RewriteChecks(editor, self._context, reference, self._reproducers, background)
        names, evaluator = [found.name for found in self.passes], Evaluator(editor, self._context)
        rewriter = Rewriter(editor, self._plan.target, names, options, evaluator)
        restrictions = Restrictions(self.bans, limit)
        driver = Driver(editor, rewriter, checks.check, restrictions, self._trusted)
        waiting = Phase.QUANTIZE if options.is_lossy else None
        path = self._staging.file(".onnx")
        with _confirming(reference, driver.confirm):
            driver.run([found for found in self.passes if found.phase is not waiting])
            editor.finish()
            if self._plan.target.names_tie_sizes:
                untie_names(editor.model, editor.shapes)
            save(editor.model, path)
        return Attempt(start, editor.model, path, driver, checks)

    def _reference_with(self, aliases: Aliases) -> Reference:
        if self.reference.side.shapes.aliases != aliases:
            raise _SizesUntied
        return self.reference

    def _compare(self, attempt: Attempt) -> Evidence:
        if fault := structural_fault(
            self.reference.model, attempt.model, attempt.path, self._context
        ):
            return Evidence(Verdict.REJECTED, self._context.provider, fault)
        side = Side.whole(attempt.model, attempt.driver.editor.shapes, attempt.path)
        landed = [record for record in attempt.journal.records if record.committed]
        is_composed = all(record.verdict is Verdict.VERIFIED for record in landed)
        evidence = self._served.compare(side, ROUTINE_EFFORT, is_composed=is_composed)
        if self._served.applies_to(side):
            return evidence
        if not evidence or all(self._registry.is_builtin(each.pass_name) for each in landed):
            return evidence
        # A plugin's region may be so wide that no probe reached the place where it is wrong.
        closer = where_they_differ(self.reference, side, evidence)
        return closer if closer.verdict is Verdict.REJECTED else evidence

    def _difference(self, attempt: Attempt) -> _Fault | None:
        comparison = self._compare(attempt)
        is_wrong = comparison.verdict is Verdict.REJECTED and not _broadcast_inputs(comparison)
        return _Fault.of(comparison) if is_wrong else None

    def _ban_culprit(
        self, attempt: Attempt, judge: Callable[[Attempt], _Fault | None], fault: _Fault
    ) -> None:
        """Find the first commit after which `judge` finds fault with the whole model."""
        log.info("the whole model differs (%s); looking for the cause", fault.reason)
        commits = attempt.journal.commits
        faults = {len(commits): fault}

        def is_wrong(limit: int) -> bool:
            if found := judge(earlier := self._attempt(attempt.start, limit)):
                faults[limit] = found
            self._staging.discard(earlier.path)
            return found is not None

        self._staging.discard(attempt.path)
        if not commits or is_wrong(0):
            raise WrongStart(faults[0].reason)
        count = bisect.bisect_left(range(len(commits)), True, lo=1, key=is_wrong)
        culprit, fault = commits[count - 1], faults[count]
        name, rule = culprit[:2]
        reason = f"with it, the whole model is wrong: {fault.reason}"
        sides = self.reference.model, self._attempt(attempt.start, count).model
        flags = ["--runtime", fault.runtime] if fault.runtime else []
        folder = self._reproducers.write(f"{name}/{rule}", reason, sides, fault.inputs, flags)
        evidence = Evidence(Verdict.REJECTED, reason=reason, reproducer=folder)
        # A runtime that refuses two rewrites of one rule will refuse the next fifty too.
        is_habit = fault.runtime and any((b.pass_name, b.rule) == (name, rule) for b in self.bans)
        self.bans.append(Ban(name, evidence, rule, None if is_habit else culprit))


def _is_equal(attempt: Attempt) -> Callable[[Deployment], RuntimeCheck]:
    return lambda deployment: deployment.equal(attempt.path)


def _fault_in(deployment: Deployment, attempt: Attempt) -> _Fault | None:
    check = deployment.equal(attempt.path)
    return _Fault.in_runtime(deployment, check) if check.verdict is Outcome.REJECTED else None


def _broadcast_inputs(comparison: Evidence) -> Feeds:
    """Inputs that show a difference only because their sizes differ under one name."""
    difference = comparison.difference
    return difference.inputs if difference and difference.kind == BROADCAST else {}


@contextmanager
def _confirming(*premises: Callable[[], object]) -> Iterator[None]:
    """Test the `premises` at the end. After an error too, since a false one would be its cause."""
    try:
        yield
    except Exception:
        for premise in premises:
            premise()
        raise
    for premise in premises:
        premise()
