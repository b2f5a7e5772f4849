"""The last stage of a run with a budget: lossy passes, on a result that was checked exactly."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from graphopt.accuracy.branches import bodies_run, computing_bodies
from graphopt.accuracy.budget import Budget
from graphopt.accuracy.calibration import Calibration
from graphopt.accuracy.decoding import Decoder
from graphopt.accuracy.metrics import Accuracy
from graphopt.accuracy.ranges import inputs_of_unknown_range
from graphopt.accuracy.scoring import Scorer
from graphopt.accuracy.split import Split, flags_of, multiplied, require_numbers
from graphopt.accuracy.trial import open_trial
from graphopt.base.errors import CheckError, UncheckedError
from graphopt.base.options import Options
from graphopt.check.claim import Side, Within
from graphopt.check.compare.reference import Reference
from graphopt.check.evidence import Evidence, Method, Verdict
from graphopt.check.rewrites import RewriteChecks
from graphopt.check.structure import structural_fault
from graphopt.files.save import save
from graphopt.graph.editor import Editor
from graphopt.ort.arrays import Feeds
from graphopt.rewrite.driver import Driver, Unsettled
from graphopt.rewrite.records import RewriteRecord
from graphopt.rewrite.rule import Pass, Phase
from graphopt.run.interface import Presented

_CHECKED_SAMPLES = 2


class LossyStage:
    """Reads the calibration samples at once, so that bad ones fail before any work is done."""

    def __init__(self, options: Options, original: Presented) -> None:
        self._names = [value.name or "" for value in original.model.graph.outputs]
        self._budget = Budget.of(options, self._names)
        self.problems: list[str] = []
        self.samples = original.samples(options.calibration, by_item=True)
        require_numbers(self.samples)
        self._options, self._original = options, original

    def run(
        self,
        driver: Driver,
        checks: RewriteChecks,
        passes: Sequence[Pass],
        reference: Reference,
        path: Path,
    ) -> Accuracy:
        """Go on from where `driver` stopped, save the model at `path`, and measure that file."""
        if not reference.samples:
            raise UncheckedError(f"accuracy cannot be measured: {reference.obstacle}")
        editor, notes = driver.editor, driver.journal.notes
        decoder = Decoder.of(reference.model, reference.side.shapes)
        split = self._split(editor, reference, decoder)
        exact_records = len(driver.journal.records)
        scorer = Scorer(self._budget, self._names, decoder)
        calibration = Calibration(editor, reference.context, split, scorer)
        ends = [*split.fitting[:_CHECKED_SAMPLES], *split.fitting[-_CHECKED_SAMPLES:]]
        checks.allow_lossy([split.samples[at] for at in dict.fromkeys(ends)])
        try:
            driver.run_lossy(passes, calibration)
        except Unsettled as unsettled:
            raise CheckError(f"the passes {unsettled} never settle; skip one of them") from None
        for found in passes:
            problem = driver.journal.problems.get(found.name)
            if problem and found.phase is Phase.QUANTIZE and not calibration.choices:
                raise CheckError(f"nothing was quantized, because pass {found.name} {problem}")
        editor.finish()
        save(editor.model, path)
        if fault := structural_fault(reference.model, editor.model, path, reference.context):
            raise CheckError(f"the lossy passes broke the model: {fault}; skip them")
        side = Side.whole(editor.model, editor.shapes, path)
        if failure := reference.checker.refusal(reference.side, side):
            raise CheckError(f"the lossy model does not load: {failure}; skip the lossy passes")
        evidence = self._measure(reference, side, split)
        assert evidence.accuracy is not None
        self._relabel(driver.journal.records, exact_records, reference, evidence.accuracy)
        notes.update(dict.fromkeys([*calibration.notes, *evidence.notes]))
        self.problems += [*calibration.problems, *filter(None, [evidence.accuracy.gap])]
        return replace(evidence.accuracy, layers=calibration.choices)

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
        with open_trial(editor, context, [], list(editor.model.graph.outputs), {}, ()) as trial:
            return split.with_flags_flipped(trial, decoder)

    def _measure(self, reference: Reference, side: Side, split: Split) -> Evidence:
        evidence = reference.measure(side, Within(split.unseen, split.source, self._budget))
        if evidence.accuracy and evidence.accuracy.gap:
            source = "synthetic" if split.source == "synthetic" else "calibration"
            everything = Within(split.samples, source, self._budget)
            evidence = reference.measure(side, everything)
        if evidence.verdict is Verdict.REJECTED:
            raise CheckError(f"{evidence.reason}, so no model was written; loosen the budget")
        if not (evidence or (evidence.accuracy and self._options.allow_unchecked)):
            raise UncheckedError(evidence.reason)
        return evidence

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
