"""One run: load, plan, rewrite, check the whole model, and report."""

import logging
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from graphopt.base.errors import CheckError, InputError
from graphopt.base.installation import versions
from graphopt.base.options import Options
from graphopt.base.types import Aside
from graphopt.check.checker import Checker
from graphopt.check.compare.reference import Reference
from graphopt.check.evidence import Evidence
from graphopt.check.execute.context import Context
from graphopt.check.execute.recall import code_of, digest
from graphopt.files.load import ModelSource, load
from graphopt.files.own_file import own_file
from graphopt.files.save import data_path_of, size_on_disk
from graphopt.files.scratch import Scratch
from graphopt.graph.builder import Builder
from graphopt.ort.arrays import Feeds
from graphopt.ort.background import Background
from graphopt.plugins.plan import make_plan
from graphopt.plugins.registry import load_registry
from graphopt.report.data import Report, Summary
from graphopt.rewrite.records import RewriteRecord
from graphopt.run.attempts import Attempt, Attempts, WrongStart
from graphopt.run.interface import Presented
from graphopt.run.lossy_stage import BrokenInRuntime, LossyStage
from graphopt.run.opset_choice import at_best_opset, at_requested_opset
from graphopt.runtimes.deployments import Runtimes
from graphopt.runtimes.releases import Release, oldest_release

log = logging.getLogger("graphopt")


class Pipeline:
    def __init__(self, source: ModelSource, options: Options) -> None:
        self.options = self._asked = options
        self.registry = load_registry(options.plugins)
        self.plan = make_plan(self.registry, options)
        loaded = load(source)
        self.before = Summary.of(loaded, size_on_disk(loaded))
        self.context = Context(
            options.provider, options.seed, self.registry.definitions, options.custom_ops
        )
        self.presented = Presented(loaded, options, self.registry, self.context)
        self.original, self._notes = self.presented.model, self.presented.notes
        self.staging = Scratch()
        self.first_sample: Feeds | None = None
        self._source = None if self.presented.is_edited else source
        # The original with the interface of the result, in a file that lasts as long as `staging`.
        self.original_file = partial(own_file, self._source, self.original, self.staging)
        self._notes += filter(None, [self.context.provider_note])

    def run(self) -> tuple[Path, Report]:
        """The result's file, which lasts as long as `staging`, and the report."""
        runtimes = Runtimes(self.plan.runtimes, self.options, self.plan.target.provider)
        with closing(self.context.scratch), runtimes, Background() as background:
            self._notes += runtimes.notes
            self.started = [process.installation for process in runtimes.processes]
            self._hold_to_releases_of(runtimes)
            given = self.presented.samples(self.options.inputs)
            lossy = LossyStage(self.options, self.presented) if self.options.is_lossy else None
            self.first_sample = given[0] if given else None
            if lossy and lossy.samples and not given:
                given = [dict(lossy.samples[0])]
            start = at_requested_opset(self.original, self.options.opset, self.registry.definitions)
            log.info("running the original")
            path = own_file(self._source, self.original, self.context.scratch)
            original = Reference(self.original, path, given, self._checker(), survey=True)
            reference = background.start(partial(_explored, original, background))
            self._attempts = Attempts(
                reference,
                self.context,
                self.options,
                self.registry,
                self.plan,
                self.staging,
                given,
                runtimes,
            )
            attempt, comparison = self._first_right_attempt(start)
            if lossy is None:
                return attempt.path, self._report(attempt, comparison)
            with suppress(BrokenInRuntime):
                return self._finish_lossy(lossy, attempt, comparison)
            self._attempts.asks_runtimes = True
            return self._finish_lossy(lossy, *self._first_right_attempt(start))

    def _checker(self) -> Checker:
        """A lossy run is often repeated with another budget. What others' code does is unknown."""
        plugins = self.registry.plugins
        if not (self.options.is_lossy and all(plugin.builtin for plugin in plugins)):
            return Checker(self.context)
        return Checker(self.context, digest([code_of(plugin.module) for plugin in plugins]))

    def _hold_to_releases_of(self, runtimes: Runtimes) -> None:
        """It is quicker to write for an older ONNX Runtime than to take back what that refuses."""
        others = (each for each in runtimes.processes if each.installation.python)
        releases = [
            Release.named(each.version) for each in others if each.runtime.name == "onnxruntime"
        ]
        if releases and self.plan.release is None:
            with suppress(InputError):
                self.plan = make_plan(
                    self.registry, replace(self.options, ort_version=str(min(releases)))
                )

    def _finish_lossy(
        self, lossy: LossyStage, exact: Attempt, comparison: Evidence
    ) -> tuple[Path, Report]:
        log.info("running the lossy passes")
        attempt, accuracy = lossy.finish(exact, self._attempts, self.staging)
        report = self._report(attempt, comparison)
        report.problems += lossy.problems
        return attempt.path, replace(report, accuracy=accuracy)

    def _first_right_attempt(self, start: ir.Model) -> tuple[Attempt, Evidence]:
        attempts, asked = self._attempts, self.options.opset
        with self.context.with_spare_worker(start.graph):
            if asked is None:
                attempt, note = at_best_opset(attempts, self.original, self.plan)
                self._notes += filter(None, [note])
            else:
                attempt = attempts.settled(start)
        try:
            return attempts.first_right(attempt)
        except WrongStart as wrong:
            if attempt.start is self.original:
                raise CheckError(
                    f"the model differs from itself before any rewrite: {wrong}; "
                    "if its results are not repeatable, give --inputs on which they are"
                ) from None
            if asked is not None:
                raise CheckError(
                    f"at opset {asked} the model differs from the original: {wrong}; "
                    "choose another opset, or leave out --opset"
                ) from None
            self._notes.append(f"the opset stays {self.before.opset}: at another, {wrong}")
            self.options = replace(self.options, opset=self.before.opset)
            return self._first_right_attempt(self.original)

    def _report(self, attempt: Attempt, comparison: Evidence) -> Report:
        journal = attempt.journal
        files = (file for file in (attempt.path, data_path_of(attempt.path)) if file.exists())
        after = Summary.of(attempt.model, sum(file.stat().st_size for file in files))
        records, notes = journal.records, [*self._notes, *journal.notes]
        if after.opset != self.before.opset and attempt.start is not self.original:
            step = f"opset {self.before.opset} to {after.opset}"
            is_raised = (after.opset or 0) > (self.before.opset or 0)
            name, verb = ("upgrade-opset", "raised") if is_raised else ("lower-opset", "lowered")
            upgrade = RewriteRecord(0, name, step, comparison.verdict, committed=True)
            records = [replace(r, id=r.id + 1) for r in (upgrade, *records)]
            notes.append(Aside(f"the model was {verb} from {step}"))
        problems = [
            f"pass {name} ({self.registry.origin(name)}) {problem}"
            for name, problem in (self._attempts.stopped | journal.problems).items()
        ]
        target, result = self.plan.target, Builder(attempt.model, attempt.driver.editor.shapes)
        problems += target.screen(result) if target.screen else ()
        notes += target.describe(result) if target.describe else ()
        checks = self._attempts.deployments.explained(attempt.model)
        problems += [check.problem for check in checks if not check]
        need, asked = oldest_release(result), self.plan.release
        if asked and need.release > asked:
            raise InputError(
                f"ONNX Runtime {asked} cannot load the model, for its {need.feature}; export it "
                "without that" + f", or give --ort-version {need.release}" * need.is_met_by_any
            )
        if not self.options.allow_unchecked:
            self._attempts.deployments.require_answers(checks)
        is_loaded = need.is_met_by_any and self._attempts.reference.loads
        return Report(
            target=target.name,
            provider=self.context.provider,
            device=self.context.device,
            passes=[found.name for found in self.plan.passes],
            before=self.before,
            after=after,
            rewrites=records,
            model_check=comparison,
            hints=journal.hints,
            notes=notes,
            problems=list(dict.fromkeys([*self.registry.problems, *problems])),
            versions=versions() | self.registry.versions(),
            options=self._asked.chosen(),
            seed=self.options.seed,
            runtimes=checks,
            oldest_onnxruntime=str(need.release) if is_loaded else None,
        )


def _explored(original: Reference, background: Background) -> Reference:
    original.explored().look_ahead(background)
    return original
