"""Checking a claim of closeness, on real samples. Probes would leave the fitted ranges."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from graphopt.accuracy.decoders import decoder_of
from graphopt.accuracy.decoding import Step
from graphopt.accuracy.metrics import Accuracy
from graphopt.accuracy.runs import Run, SampleError
from graphopt.accuracy.scoring import Score, Scorer, Tally
from graphopt.accuracy.trial import AT_ONCE, Trial
from graphopt.base.errors import CheckError, UncheckedError
from graphopt.base.progress import report
from graphopt.base.units import counted
from graphopt.check.claim import Claim, Within
from graphopt.check.evidence import Difference, Evidence, Verdict
from graphopt.check.execute import programs
from graphopt.check.execute.context import Context
from graphopt.ort.arrays import Feeds, fetch

# A prediction holds on average; a sample of a few elements scatters around it.
_SLACK = 2.0
_STAGE = "measuring the result"
_CAVEATS = {
    "synthetic": "accuracy was not measured on real data, but on synthetic inputs only",
    "calibration": "there were too few samples to hold out, so accuracy was measured on what was "
    "fitted; other inputs may fare worse",
    "steering": "there were too few samples to hold out, so accuracy was measured on those that "
    "steered the search; other inputs may fare worse",
}


def measure(claim: Claim, within: Within, context: Context) -> Evidence:
    """A whole model runs as it is deployed, against the original with no optimizations."""
    is_whole, samples, old = claim.new.path is not None, within.samples, claim.old
    new = (programs.measured if is_whole else programs.plain)(claim.new, context)
    if within.budget is None:
        meter: _RootMeanSquare | _Budgeted = _RootMeanSquare(within)
    else:
        names = [value.name or "" for value in claim.new.outputs]
        meter = _Budgeted(within, Scorer(within.budget, names, decoder_of(old.model, old.shapes)))
    stage = _STAGE if is_whole else ""
    with (
        Trial(context, programs.plain(old, context), samples, deployed=False) as before,
        Trial(context, new, samples, deployed=is_whole) as after,
    ):
        for start in range(0, len(samples), AT_ONCE):
            report(stage, start, len(samples))
            steps = {
                at: within.recorded[at]
                if within.recorded
                else meter.record(partial(before.run_on, sample=at), feeds)
                for at, feeds in enumerate(samples[start : start + AT_ONCE], start)
            }
            try:
                meter.replay(after, steps)
            except (CheckError, SampleError) as error:
                cause, at = getattr(error, "cause", error), getattr(error, "sample", start)
                return _rejection(f"it fails where the original runs: {cause}", samples[at])
            except UncheckedError as error:
                return Evidence(Verdict.UNCHECKED, reason=str(error))
    report(stage, len(samples), len(samples))
    return meter.evidence()


class _RootMeanSquare:
    def __init__(self, within: Within) -> None:
        self._within = within
        self._errors: list[tuple[float, float]] = []
        self._has_numbers = False

    def record(self, run: Run, feeds: Feeds) -> list[Step]:
        return [Step(feeds, run(feeds))]

    def replay(self, trial: Trial, expected: Mapping[int, Sequence[Step]]) -> None:
        for sample, [step] in expected.items():
            self._errors.append(max(map(_deviation, step.outputs, trial.run(sample))))
            self._has_numbers |= any(np.any(each == each) for each in step.outputs)

    def evidence(self) -> Evidence:
        (rms, relative), within = max(self._errors), self._within
        if rms == 0 and not self._has_numbers:
            return Evidence(Verdict.UNCHECKED, reason="it is empty or NaN in every sample")
        if rms <= _SLACK * within.rms:
            return Evidence(Verdict.VERIFIED, samples=len(within.samples), error=relative)
        reason = f"its error is {rms:.3g} (root mean square), not at most {within.rms:.3g}"
        return _rejection(reason, within.samples[self._errors.index((rms, relative))])


class _Budgeted:
    def __init__(self, within: Within, scorer: Scorer) -> None:
        self._within, self._scorer, self._tallies = within, scorer, list[Tally]()
        self.record = scorer.record

    def replay(self, trial: Trial, expected: Mapping[int, Sequence[Step]]) -> None:
        self._tallies += trial.tallies(self._scorer, expected)

    def evidence(self) -> Evidence:
        score = Score(self._scorer, self._tallies)
        return by_budget(score.accuracy(self._within.source, len(self._tallies)))


def by_budget(accuracy: Accuracy) -> Evidence:
    notes = [_CAVEATS[accuracy.source]] if accuracy.source in _CAVEATS else []
    notes += [
        f"the budget does not bound output '{output.name}', which is not a float; "
        f"{output.agreement:.1%} of its elements agree, and --min-agreement would bound that"
        for output in accuracy.outputs
        if output.sqnr is None
        and output.min_agreement is None
        and output.agreement not in (None, 1)
    ]
    notes += [
        f"output '{output.name}' has {counted(output.labels, 'label')} in these samples, too few "
        f"to show an agreement of {output.min_agreement:g}"
        for output in accuracy.outputs
        if output.min_agreement and 0 < output.labels * (1 - output.min_agreement) < 1
    ]
    given = accuracy.samples * (accuracy.source == "inputs")
    evidence = Evidence(
        Verdict.VERIFIED,
        samples=accuracy.samples,
        given_samples=given,
        notes=tuple(notes),
        accuracy=accuracy,
    )
    if shortfall := accuracy.shortfall:
        return replace(evidence, verdict=Verdict.REJECTED, reason=shortfall)
    if gap := accuracy.gap:
        return replace(evidence, verdict=Verdict.UNCHECKED, reason=gap)
    return evidence


def _rejection(reason: str, sample: Any) -> Evidence:
    inputs = {name: fetch(stored) for name, stored in sample.items()}
    difference = Difference("", None, "a close result", "none", None, "given", inputs)
    return Evidence(Verdict.REJECTED, reason=reason, difference=difference)


def _deviation(exact: Sequence[Any], lossy: Sequence[Any]) -> tuple[float, float]:
    """The root mean square difference, and the largest one over the output's scale."""
    expected, actual = np.asarray(exact), np.asarray(lossy)
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return math.inf, math.inf
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        return math.inf, math.inf
    doubles = expected[finite].astype(np.float64)
    errors = np.abs(doubles - actual[finite])
    rms = math.sqrt(errors @ errors / max(len(errors), 1))
    return rms, float(errors.max(initial=0) / (np.abs(doubles).max(initial=0) or 1))
