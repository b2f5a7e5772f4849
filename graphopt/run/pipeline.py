"""One run: load, plan, rewrite, check the whole model, and bisect if it differs."""

import bisect
import logging
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from graphopt.base.errors import CheckError
from graphopt.base.options import Options
from graphopt.check.evaluation import Evaluator
from graphopt.check.lab import Lab
from graphopt.check.outcome import Comparison, Outcome, Verdict
from graphopt.check.reference import Reference
from graphopt.check.reproducer import Reproducers
from graphopt.check.rewrites import RewriteChecker
from graphopt.check.structure import structural_fault
from graphopt.check.whole_model import compare
from graphopt.files.load import ModelSource, copy_of, load
from graphopt.files.samples import read_samples
from graphopt.files.save import data_path_of, runnable_path, save, size_on_disk
from graphopt.files.scratch import Scratch
from graphopt.graph.editor import Editor
from graphopt.graph.interface import fix_sizes, keep_outputs
from graphopt.graph.io_layout import set_io_layout
from graphopt.plugins.plan import make_plan
from graphopt.plugins.registry import load_registry
from graphopt.report.data import Report, Summary
from graphopt.rewrite.driver import Driver, Restrictions, Unsettled
from graphopt.rewrite.journal import Identity, Journal
from graphopt.rewrite.records import RewriteRecord
from graphopt.rewrite.rewriter import Rewriter
from graphopt.rewrite.rule import Pass, Phase
from graphopt.run.lossy_stage import LossyStage
from graphopt.run.opset_choice import at_requested_opset, at_targets_opset

log = logging.getLogger("graphopt")

_MAX_CULPRITS = 20


@dataclass(frozen=True)
class Attempt:
    """The model after one go of the passes, saved at `path`."""

    model: ir.Model
    path: Path
    driver: Driver

    @property
    def journal(self) -> Journal:
        return self.driver.journal


class Pipeline:
    def __init__(self, source: ModelSource, options: Options) -> None:
        self.options = options
        self.registry = load_registry(options.plugins)
        self.plan = make_plan(self.registry, options)
        self.original = load(source)
        self.before = Summary.of(self.original, size_on_disk(self.original))
        self._notes: list[str] = []
        self._narrowed = self._narrow_interface()
        self.lab = Lab(
            options.provider, options.seed, self.registry.definitions, options.custom_ops
        )
        self.staging = Scratch()
        self._reproducers = Reproducers(options.reproducers)
        self._banned: dict[Identity, Outcome] = {}
        self._stopped: dict[str, str] = {}
        self._notes += filter(None, [self.lab.provider_note])

    def run(self) -> tuple[Path, Report]:
        """The result's file, which lasts as long as `staging`, and the report."""
        try:
            inputs = self.options.inputs
            given = [] if inputs is None else read_samples(inputs, self.original)
            lossy = LossyStage(self.options, self.original) if self.options.is_lossy else None
            if lossy and lossy.samples and not given:
                given = [dict(lossy.samples[0])]
            self._start = at_requested_opset(self.original, self.options.opset)
            log.info("running the original")
            path = None if self._narrowed else runnable_path(self.original)
            self.reference = Reference(self.original, path, given, self.lab, survey=True)
            if self.options.opset is None:
                self._start, note = at_targets_opset(self.reference, self.plan.opset)
                self._notes += filter(None, [note])
            attempt, comparison = self._first_right_attempt()
            if lossy is None:
                return attempt.path, self._report(attempt, comparison)
            return self._finish_lossy(lossy, attempt, comparison)
        finally:
            self.lab.scratch.close()

    def _finish_lossy(
        self, lossy: LossyStage, exact: Attempt, comparison: Comparison
    ) -> tuple[Path, Report]:
        log.info("running the lossy passes")
        self.staging.discard(exact.path)
        attempt = replace(exact, path=self.staging.file(".onnx"))
        accuracy = lossy.run(
            attempt.driver, self._passes(), self.reference, self._reproducers, attempt.path
        )
        return attempt.path, replace(self._report(attempt, comparison), accuracy=accuracy)

    def _passes(self) -> list[Pass]:
        return [found for found in self.plan.passes if found.name not in self._stopped]

    def _narrow_interface(self) -> bool:
        options = self.options
        if options.dim or options.shape:
            fix_sizes(self.original, options.dim, options.shape)
        if options.outputs:
            keep_outputs(self.original, options.outputs)
        if options.io_layout:
            changed = ", ".join(set_io_layout(self.original, options.io_layout))
            layout = options.io_layout.upper()
            self._notes.append(
                f"changed to {layout}: {changed}"
                if changed
                else f"the images were {layout} already"
            )
        return bool(options.dim or options.shape or options.outputs or options.io_layout)

    def _first_right_attempt(self) -> tuple[Attempt, Comparison]:
        for _ in range(_MAX_CULPRITS):
            attempt = self._settled_attempt()
            log.info("checking the whole model")
            comparison = self._compare(attempt)
            if comparison.verdict is not Verdict.REJECTED:
                return attempt, comparison
            log.info("the whole model differs (%s); looking for the cause", comparison.reason)
            self._ban_culprit(attempt, comparison)
        raise CheckError(
            f"the result still differs from the original after {_MAX_CULPRITS} rewrites were "
            f"taken back ({comparison.reason}); skip the pass {list(self._banned)[-1][0]}"
        )

    def _settled_attempt(self) -> Attempt:
        while True:
            try:
                return self._attempt(None)
            except Unsettled as unsettled:
                strangers = [n for n in unsettled.suspects if not self.registry.is_builtin(n)]
                culprit = (strangers or unsettled.suspects)[0]
                self._stopped[culprit] = "never settles, so the run was repeated without it"

    def _attempt(self, limit: int | None) -> Attempt:
        editor = Editor(copy_of(self._start), self.options.keep)
        checker = RewriteChecker(editor, self.reference, self._reproducers)
        rewriter = Rewriter(editor, self.plan.target, self.options, Evaluator(editor, self.lab))
        driver = Driver(editor, rewriter, checker.check, Restrictions(self._banned, limit))
        waiting = Phase.QUANTIZE if self.options.is_lossy else None
        driver.run([found for found in self._passes() if found.phase is not waiting])
        editor.finish()
        path = self.staging.file(".onnx")
        save(editor.model, path)
        return Attempt(editor.model, path, driver)

    def _compare(self, attempt: Attempt) -> Comparison:
        if fault := structural_fault(self.original, attempt.model, attempt.path):
            return Comparison(Verdict.REJECTED, self.lab.provider, fault)
        return compare(self.reference, attempt.model, attempt.path)

    def _ban_culprit(self, attempt: Attempt, comparison: Comparison) -> None:
        """Find the first commit after which the whole model differs."""
        commits = attempt.journal.commits
        wrong = {len(commits): comparison}

        def differs(limit: int) -> bool:
            partial = self._attempt(limit)
            wrong[limit] = self._compare(partial)
            self.staging.discard(partial.path)
            return wrong[limit].verdict is Verdict.REJECTED

        self.staging.discard(attempt.path)
        count = bisect.bisect_left(range(len(commits)), True, key=differs)
        if count == 0:
            self._give_up_opset(wrong[0])
            return
        culprit, difference = commits[count - 1], wrong[count].difference
        reason = f"with it, the whole model is wrong: {wrong[count].reason}"
        sides = self.original, self._attempt(count).model
        inputs = difference.inputs if difference else {}
        folder = self._reproducers.write("/".join(culprit[:2]), reason, sides, inputs)
        self._banned[culprit] = Outcome(Verdict.REJECTED, reason, reproducer=folder)

    def _give_up_opset(self, comparison: Comparison) -> None:
        if self._start is self.original:
            raise CheckError(
                f"the model differs from itself before any rewrite: {comparison.reason}; "
                "if its results are not repeatable, give --inputs on which they are"
            )
        if self.options.opset is not None:
            raise CheckError(
                f"at opset {self.options.opset} the model differs from the original: "
                f"{comparison.reason}; choose another opset, or leave out --opset"
            )
        self._notes.append(f"the opset stays {self.before.opset}: raised, {comparison.reason}")
        self._start = self.original

    def _report(self, attempt: Attempt, comparison: Comparison) -> Report:
        journal = attempt.journal
        files = (file for file in (attempt.path, data_path_of(attempt.path)) if file.exists())
        after = Summary.of(attempt.model, sum(file.stat().st_size for file in files))
        records, notes = journal.records, [*self._notes, *journal.notes]
        if after.opset != self.before.opset and self._start is not self.original:
            step = f"opset {self.before.opset} to {after.opset}"
            upgrade = RewriteRecord(0, "upgrade-opset", step, comparison.verdict, committed=True)
            records = [replace(r, id=r.id + 1) for r in (upgrade, *records)]
            notes.append(f"the model was raised from {step}")
        problems = [
            f"pass {name} ({self.registry.origin(name)}) {problem}"
            for name, problem in (self._stopped | journal.problems).items()
        ]
        return Report(
            target=self.plan.target.name,
            provider=self.lab.provider,
            device=self.lab.device,
            passes=[found.name for found in self.plan.passes],
            before=self.before,
            after=after,
            rewrites=records,
            model_check=comparison,
            hints=journal.hints,
            notes=notes,
            problems=[*self.registry.problems, *problems],
        )
