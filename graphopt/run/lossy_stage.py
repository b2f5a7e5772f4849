"""The last stage of a run with a budget: lossy passes, on a result that was checked exactly."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from graphopt.accuracy.budget import Budget
from graphopt.accuracy.calibration import Calibration
from graphopt.accuracy.decoding import Decoder
from graphopt.accuracy.metrics import Accuracy
from graphopt.accuracy.scoring import Scorer
from graphopt.accuracy.split import Split, require_numbers, with_every_branch
from graphopt.accuracy.trial import open_trial
from graphopt.base.errors import CheckError, UncheckedError
from graphopt.base.options import Options
from graphopt.check.claim import Side, Within
from graphopt.check.compare.reference import Reference
from graphopt.check.evidence import Verdict
from graphopt.check.rewrites import RewriteChecks
from graphopt.check.structure import structural_fault
from graphopt.files.save import save
from graphopt.rewrite.driver import Driver, Unsettled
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
        split = Split.of(
            *((self.samples, "held-out") if self.samples else reference.samples_at_hand())
        )
        decoder = Decoder.of(reference.model, reference.side.shapes)
        if any(node.op_type == "If" for node in editor.model.graph):
            with open_trial(
                editor, reference.context, [], list(editor.model.graph.outputs), {}, ()
            ) as trial:
                split = with_every_branch(split, trial, decoder)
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
        budget = Within([split.samples[at] for at in split.held_out], split.source, self._budget)
        evidence = reference.measure(side, budget)
        if evidence.verdict is Verdict.UNCHECKED:
            raise UncheckedError(evidence.reason)
        if evidence.accuracy is None or not evidence.accuracy.is_met:
            raise CheckError(f"{evidence.reason}, so no model was written; loosen the budget")
        notes.update(dict.fromkeys([*calibration.notes, *evidence.notes]))
        self.problems += calibration.problems
        return replace(evidence.accuracy, layers=calibration.choices)
