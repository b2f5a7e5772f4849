"""The last stage of a run with a budget: lossy passes, on a result that was checked exactly."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from graphopt.accuracy.baseline import Baseline
from graphopt.accuracy.branches import bodies_run, computing_bodies
from graphopt.accuracy.budget import Budget
from graphopt.accuracy.calibration import Calibration
from graphopt.accuracy.decoders import decoder_of
from graphopt.accuracy.decoding import Decoder
from graphopt.accuracy.metrics import Accuracy
from graphopt.accuracy.ranges import inputs_of_unknown_range
from graphopt.accuracy.scoring import Scorer
from graphopt.accuracy.split import Split, flags_of, multiplied, require_numbers
from graphopt.accuracy.trial import Trial
from graphopt.accuracy.trials import Trials
from graphopt.base.errors import CheckError, UncheckedError
from graphopt.base.options import Options
from graphopt.check.claim import Side, Within
from graphopt.check.compare.reference import Reference
from graphopt.check.evidence import Evidence, Method, RuntimeCheck, Verdict
from graphopt.check.execute import programs
from graphopt.check.structure import structural_fault
from graphopt.files.save import save
from graphopt.files.scratch import Scratch
from graphopt.graph.dataflow import nested, upstream
from graphopt.graph.editor import Editor
from graphopt.ort.arrays import Feeds
from graphopt.rewrite.driver import Ban, Unsettled
from graphopt.rewrite.records import RewriteRecord
from graphopt.rewrite.rule import Pass, Phase
from graphopt.run.attempts import Attempt, Attempts
from graphopt.run.generation import for_every_token, select_tokens
from graphopt.run.interface import Presented
from graphopt.runtimes.deployment import Deployment

log = logging.getLogger("graphopt")

_CHECKED_SAMPLES = 2
_SHARE_AFTER_A_MISS, _LEAST_SHARE = 0.7, 0.1


class BrokenInRuntime(Exception):
    """The cause may be an exact rewrite, since no further runtime has judged those yet."""


class LossyStage:
    """Reads the calibration samples at once, so that bad ones fail before any work is done."""

    def __init__(self, options: Options, original: Presented) -> None:
        self._names = [value.name or "" for value in original.model.graph.outputs]
        self._budget = Budget.of(options, self._names)
        self.problems: list[str] = []
        self.samples = original.samples(options.calibration, by_item=True)
        require_numbers(self.samples)
        self._options, self._original = options, original

    def finish(
        self, exact: Attempt, attempts: Attempts, staging: Scratch
    ) -> tuple[Attempt, Accuracy]:
        """Go on from where `exact` stopped, and save the result in `staging`.

        If that file misses the budget, the passes start again, and their searches take less of it.
        """
        reference, attempt = attempts.reference, exact
        if not reference.samples:
            raise UncheckedError(f"accuracy cannot be measured: {reference.obstacle}")
        measured = for_every_token(reference) if self._options.for_generation else reference
        decoder = decoder_of(reference.model, reference.side.shapes)
        scorer = Scorer(self._budget, self._names, decoder)
        split, caution = self._split(exact.driver.editor, reference, decoder), 1.0
        context, program = reference.context, programs.plain(measured.side, reference.context)
        original = Baseline(
            Trial(context, program, [], deployed=False), split.samples, scorer, context
        )
        while True:
            staging.discard(attempt.path)
            attempt = replace(attempt, path=staging.file(".onnx"))
            editor, journal = attempt.driver.editor, attempt.journal
            exact_records = len(journal.records)
            if measured is not reference:
                select_tokens(editor, every=True)
            calibration = Calibration(editor, measured, original, split, caution)
            self._convert(attempt, attempts.passes, calibration)
            side = _saved(attempt, measured)
            within, evidence = self._measure(measured, original, side, calibration.split)
            if measured is not reference:
                select_tokens(editor, every=False)
                staging.discard(attempt.path)
                _saved(attempt := replace(attempt, path=staging.file(".onnx")), reference)
            miss = evidence.reason if evidence.verdict is Verdict.REJECTED else ""
            if not miss:
                question = partial(Deployment.within, path=attempt.path, within=within)
                if (refusal := next(attempts.deployments.rejections(question), None)) is None:
                    break
                ban = _ban_for(*refusal, attempt, exact_records)
                if (ban or refusal[1].is_failure) and not attempts.asks_runtimes:
                    raise BrokenInRuntime
                if ban is not None:
                    attempts.bans.append(ban)
                elif refusal[1].is_failure:
                    raise CheckError(f"{refusal[1].problem}; choose another precision or target")
                else:
                    miss = refusal[1].problem
            if miss:
                caution = calibration.caution * _SHARE_AFTER_A_MISS
                if caution < _LEAST_SHARE or not any(found.lossy for found in attempts.passes):
                    raise CheckError(f"{miss}, so no model was written; loosen the budget")
                log.info("%s; searching again", miss)
                split = calibration.split.after_miss() or calibration.split
            staging.discard(attempt.path)
            attempt = attempts.settled(exact.start)
        if evidence.accuracy is None or not (evidence or self._options.allow_unchecked):
            raise UncheckedError(evidence.reason)
        self._relabel(journal.records, exact_records, reference, evidence.accuracy)
        journal.notes.update(dict.fromkeys([*calibration.notes, *evidence.notes]))
        self.problems += [*calibration.problems, *filter(None, [evidence.accuracy.gap])]
        return attempt, replace(evidence.accuracy, layers=calibration.choices)

    def _convert(self, attempt: Attempt, passes: Sequence[Pass], calibration: Calibration) -> None:
        samples, fitting = calibration.split.samples, calibration.fitting
        ends = dict.fromkeys([*fitting[:_CHECKED_SAMPLES], *fitting[-_CHECKED_SAMPLES:]])
        attempt.checks.allow_lossy([samples[at] for at in ends])
        try:
            # BLAS threads spin while ONNX Runtime wants the cores, and crawl on a busy machine.
            with threadpool_limits(1, "blas"):
                attempt.driver.run_lossy(passes, calibration)
        except Unsettled as unsettled:
            raise CheckError(f"the passes {unsettled} never settle; skip one of them") from None
        for found in passes:
            problem = attempt.journal.problems.get(found.name)
            if problem and found.phase is Phase.QUANTIZE and not calibration.choices:
                raise CheckError(f"nothing was quantized, because pass {found.name} {problem}")

    def _split(self, editor: Editor, reference: Reference, decoder: Decoder | None) -> Split:
        context, bodies = reference.context, computing_bodies(editor.model)
        samples, source = self.samples, "inputs"
        if not samples:
            samples, source = reference.samples_at_hand()
        if not self.samples and source == "inputs" and len(samples) == 1:
            items = self._original.samples(self._options.inputs, by_item=True)
            is_batch = len(self._original.samples(self._options.inputs)) == 1
            samples = items if is_batch else samples
        dtypes = map(editor.shapes.dtype, editor.model.graph.outputs)
        has_floats = any(dtype and dtype.is_floating_point() for dtype in dtypes)
        if source == "synthetic" and (self._budget.min_agreement or not has_floats):
            samples = multiplied(samples, context.seed)

        def branches(feeds: Feeds) -> frozenset[ir.Graph]:
            """Flags do not count, since each part gets them both ways."""
            lowered = {name: np.zeros_like(feeds[name]) for name in flags_of(feeds)}
            return bodies_run(editor, context, {**feeds, **lowered}, bodies)

        split = Split.of(samples, "held-out" if source == "inputs" else source, branches)
        if source == "synthetic" and not self._options.allow_unchecked:
            split = replace(split, unknown_ranges=inputs_of_unknown_range(reference.model))
        if not bodies:
            return split
        with Trials(editor, context, [], {}).whole(list(editor.model.graph.outputs), {}) as trial:
            return split.with_flags_flipped(trial, decoder)

    def _measure(
        self, reference: Reference, original: Baseline, side: Side, split: Split
    ) -> tuple[Within, Evidence]:
        unseen, recorded = [split.samples[at] for at in split.unseen], original.steps(split.unseen)
        within = Within(unseen, split.source, self._budget, recorded=recorded)
        evidence = reference.measure(side, within)
        if evidence.accuracy and evidence.accuracy.gap:
            source = "synthetic" if split.source == "synthetic" else "calibration"
            evidence = reference.measure(
                side, within := Within(split.samples, source, self._budget)
            )
        return within, evidence

    def _relabel(
        self, records: list[RewriteRecord], start: int, reference: Reference, accuracy: Accuracy
    ) -> None:
        """Only real samples that had no part in making a rewrite let it count as measured."""
        doubt = accuracy.gap
        if accuracy.source == "synthetic" and self._options.allow_unchecked:
            for name in inputs_of_unknown_range(reference.model)[:1]:
                doubt = f"made-up samples say nothing about the range of the input '{name}'"
        for at, record in enumerate(records[start:], start):
            if record.method is Method.MEASURED and (doubt or accuracy.source != "held-out"):
                records[at] = replace(record, method=Method.SAMPLED)
                if doubt and record.committed:
                    records[at] = replace(records[at], verdict=Verdict.UNCHECKED, reason=doubt)


def _ban_for(
    deployment: Deployment, check: RuntimeCheck, attempt: Attempt, exact_records: int
) -> Ban | None:
    """On the lossy rewrites that write the operator nearest before the node at fault.

    Bisecting them would repeat the search at each step. None if only their errors add up.
    """
    if (node := deployment.faulty_node(attempt.model, check)) is None:
        return None
    landed = [record for record in attempt.journal.records[exact_records:] if record.committed]
    writers = {name: it for it in reversed(landed) for name in it.added if name not in it.removed}
    before, _ = upstream(node.outputs, lambda _: True)
    for name in (each.op_type for each in nested(before[::-1]) if each.op_type in writers):
        reason = f"with its {name}, the whole model is wrong: {check.problem}"
        return Ban(writers[name].pass_name, Evidence(Verdict.REJECTED, reason=reason), writing=name)
    return None


def _saved(attempt: Attempt, reference: Reference) -> Side:
    editor, path = attempt.driver.editor, attempt.path
    editor.finish()
    save(editor.model, path)
    if fault := structural_fault(reference.model, editor.model, path, reference.context):
        raise CheckError(f"the lossy passes broke the model: {fault}; skip them")
    side = Side.whole(editor.model, editor.shapes, path)
    if failure := reference.checker.refusal(reference.side, side):
        raise CheckError(f"the lossy model does not load: {failure}; skip the lossy passes")
    return side
