"""Running the passes until the whole model is right, and bisecting where it is not."""

import bisect
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx_ir as ir

from graphopt.base.errors import CheckError
from graphopt.base.options import Options
from graphopt.check.claim import Side
from graphopt.check.compare.reference import ROUTINE_EFFORT, Reference
from graphopt.check.evaluation import Evaluator
from graphopt.check.evidence import Evidence, Verdict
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
from graphopt.ort.arrays import Feeds, shapes_of
from graphopt.ort.background import Background
from graphopt.plugins.plan import Plan
from graphopt.plugins.registry import Registry
from graphopt.rewrite.driver import Driver, Premature, Restrictions, Unsettled
from graphopt.rewrite.journal import Identity, Journal
from graphopt.rewrite.rewriter import Rewriter
from graphopt.rewrite.rule import Pass, Phase
from graphopt.run.verification import where_they_differ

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


class WrongStart(Exception):
    """The model differs from the reference before any rewrite."""


class _SizesUntied(BaseException):
    """Sizes that the passes took for equal are not. No guard around a rule may swallow this."""


class Attempts:
    """`stopped` says, for each pass that had to be left out, why."""

    def __init__(
        self,
        original: Future[Reference],
        context: Context,
        options: Options,
        registry: Registry,
        plan: Plan,
        staging: Scratch,
        given: Sequence[Feeds],
    ) -> None:
        self.stopped: dict[str, str] = {}
        self._original, self._context = original, context
        self._options, self._registry = options, registry
        self._plan, self._staging = plan, staging
        self._given = given
        self._reproducers = Reproducers(options.reproducers)
        self.definitions = registry.definitions
        self._banned: dict[Identity, Evidence] = {}
        # Built-in rules seldom fail, so waiting for each of their checks would be time lost.
        self._trusted = {found.name for found in plan.passes if registry.is_builtin(found.name)}

    @property
    def reference(self) -> Reference:
        """Waits until the original has run."""
        return self._original.result()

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
                self.reference.untie(inputs)
                attempt = self.settled(attempt.start)
            if comparison.verdict is not Verdict.REJECTED:
                return attempt, comparison
            log.info("the whole model differs (%s); looking for the cause", comparison.reason)
            self._ban_culprit(attempt, comparison)
            attempt = self.settled(attempt.start)
        raise CheckError(
            f"the result still differs from the original after {_MAX_CULPRITS} rewrites were "
            f"taken back ({comparison.reason}); skip the pass {list(self._banned)[-1][0]}"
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
        checks = RewriteChecks(editor, reference, self._reproducers, background)
        rewriter = Rewriter(editor, self._plan.target, options, Evaluator(editor, self._context))
        restrictions = Restrictions(self._banned, limit)
        driver = Driver(editor, rewriter, checks.check, restrictions, self._trusted)
        waiting = Phase.QUANTIZE if options.is_lossy else None
        path = self._staging.file(".onnx")
        with _confirming(reference, driver.confirm):
            driver.run([found for found in self.passes if found.phase is not waiting])
            editor.finish()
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
        evidence = self.reference.compare(side, ROUTINE_EFFORT, is_composed=is_composed)
        if not evidence or all(self._registry.is_builtin(each.pass_name) for each in landed):
            return evidence
        # A plugin's region may be so wide that no probe reached the place where it is wrong.
        closer = where_they_differ(self.reference, side, evidence)
        return closer if closer.verdict is Verdict.REJECTED else evidence

    def _ban_culprit(self, attempt: Attempt, comparison: Evidence) -> None:
        """Find the first commit after which the whole model differs."""
        commits = attempt.journal.commits
        wrong = {len(commits): comparison}

        def differs(limit: int) -> bool:
            partial = self._attempt(attempt.start, limit)
            wrong[limit] = self._compare(partial)
            self._staging.discard(partial.path)
            return wrong[limit].verdict is Verdict.REJECTED and not _broadcast_inputs(wrong[limit])

        self._staging.discard(attempt.path)
        count = bisect.bisect_left(range(len(commits)), True, key=differs)
        if count == 0:
            raise WrongStart(wrong[0].reason)
        culprit, difference = commits[count - 1], wrong[count].difference
        reason = f"with it, the whole model is wrong: {wrong[count].reason}"
        sides = self.reference.model, self._attempt(attempt.start, count).model
        inputs = difference.inputs if difference else {}
        folder = self._reproducers.write("/".join(culprit[:2]), reason, sides, inputs)
        self._banned[culprit] = Evidence(Verdict.REJECTED, reason=reason, reproducer=folder)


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
