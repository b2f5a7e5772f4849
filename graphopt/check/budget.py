"""Holding a whole model to an accuracy budget, in place of a tolerance."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from graphopt.base.errors import CheckError, UncheckedError
from graphopt.check.accuracy import Accuracy, AccuracyMeter
from graphopt.check.calibration import Split
from graphopt.check.fragment import Unwritable
from graphopt.check.outcome import Comparison, Verdict
from graphopt.check.probes import WELL_CONDITIONED
from graphopt.check.reference import Reference
from graphopt.check.runnable import Runnable
from graphopt.check.traits import paired_seeds
from graphopt.check.trial import SampleError, Trial
from graphopt.ort.arrays import Feeds

CAVEATS = {
    "synthetic": "accuracy was measured on synthetic inputs only; real ones may fare worse",
    "calibration": "there is one calibration sample, so accuracy was measured on what was fitted",
}


def require_runs(reference: Reference) -> None:
    if not reference.samples:
        raise UncheckedError(f"accuracy cannot be measured: {reference.obstacle}")


def samples_at_hand(reference: Reference) -> tuple[Sequence[Feeds], str]:
    """The given inputs or else ordinary made-up ones, and which of the two they are."""
    require_runs(reference)
    if given := [sample.feeds for sample in reference.samples if sample.kind == "given"]:
        return given, "inputs"
    ordinary = [sample for sample in reference.samples if sample.kind in WELL_CONDITIONED]
    return [sample.feeds for sample in ordinary or reference.samples], "synthetic"


def measure_accuracy(
    reference: Reference, model: ir.Model, path: Path | None, split: Split, min_sqnr: float
) -> Accuracy:
    """`model` as deployed against the original with optimizations off, on held-out samples."""
    lab, original = reference.lab, reference.original
    candidate = Runnable(model, path, lab)
    seeds = paired_seeds(original.random, candidate.random)
    try:
        exact, lossy = reference.program, candidate.program(seeds)
    except Unwritable as error:
        raise UncheckedError(f"accuracy cannot be measured: {error}") from None
    names = [value.name or "" for value in reference.model.graph.outputs]
    meter = AccuracyMeter(names)
    with (
        Trial(lab, exact, split.samples, deployed=False) as before,
        Trial(lab, lossy, split.samples) as after,
    ):
        for sample in split.held_out:
            actual = dict(
                zip((v.name for v in model.graph.outputs), after.run(sample), strict=True)
            )
            meter.add(before.run(sample), [actual[name] for name in names])
    return Accuracy(min_sqnr, split.source, len(split.held_out), meter.outputs())


def compare_within_budget(
    reference: Reference, model: ir.Model, path: Path | None, min_sqnr: float
) -> Comparison:
    """The verdict of `verify --min-sqnr`. Nothing was fitted, so every sample counts."""
    provider = reference.lab.provider
    try:
        samples, source = samples_at_hand(reference)
        split = Split(samples, source, [], range(len(samples)))
        accuracy = measure_accuracy(reference, model, path, split, min_sqnr)
    except UncheckedError as error:
        return Comparison(Verdict.UNCHECKED, provider, str(error))
    except CheckError as error:
        return Comparison(Verdict.REJECTED, provider, str(error))
    except SampleError as error:
        reason = f"it fails where the original runs: {error.cause}"
        return Comparison(Verdict.REJECTED, provider, reason)
    comparison = Comparison(
        Verdict.VERIFIED,
        provider,
        samples=len(samples),
        given_samples=len(samples) if source == "inputs" else 0,
        notes=tuple(caveats(accuracy)),
        accuracy=accuracy,
    )
    if not accuracy.is_met:
        return replace(comparison, verdict=Verdict.REJECTED, reason=shortfall(accuracy))
    if accuracy.worst is None and any(output.agreement != 1 for output in accuracy.outputs):
        reason = "the outputs differ, and none is a float that a budget could bound"
        return replace(comparison, verdict=Verdict.REJECTED, reason=reason)
    return comparison


def caveats(accuracy: Accuracy) -> list[str]:
    notes = [CAVEATS[accuracy.source]] if accuracy.source in CAVEATS else []
    return notes + [
        f"the budget does not bound output '{output.name}', which is not a float; "
        f"{output.agreement:.1%} of its elements agree"
        for output in accuracy.outputs
        if output.sqnr is None and output.agreement not in (None, 1)
    ]


def shortfall(accuracy: Accuracy) -> str:
    worst = accuracy.worst
    assert worst is not None
    return f"output '{worst.name}' reaches {worst.sqnr:.1f} dB, short of {accuracy.min_sqnr:g} dB"
