"""Comparing a whole model with the reference."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphopt.check.definitions import names_of
from graphopt.check.fragment import Unwritable
from graphopt.check.judging import Failure
from graphopt.check.model_job import ModelJob, ModelResult, Sample, compare_models
from graphopt.check.outcome import Comparison, Difference, Verdict
from graphopt.check.probes import WELL_CONDITIONED
from graphopt.check.reference import Reference
from graphopt.check.runnable import Runnable
from graphopt.check.traits import longest_sum, paired_seeds, rounding_of
from graphopt.ort.arrays import fetch
from graphopt.ort.placement import Placement, find_placement
from graphopt.ort.session import Program, RunError
from graphopt.ort.worker import WorkerError

_ONLY_BY_DEFINITIONS = "on some made-up inputs, the whole model agrees only by its definitions"
_ORIGINAL_CHANGES_TOO = "ONNX Runtime's own optimizations change the original's results too"


def compare(reference: Reference, model: ir.Model, path: Path | None) -> Comparison:
    """Compare `model`, which is saved at `path`: with optimizations off, and as it is deployed."""
    provider = reference.lab.provider
    if not reference.samples:
        return Comparison(Verdict.UNCHECKED, provider, reference.obstacle)
    try:
        return _Contest(reference, Runnable(model, path, reference.lab)).decide()
    except (WorkerError, Unwritable) as error:
        return Comparison(Verdict.UNCHECKED, provider, str(error))


class _Contest:
    def __init__(self, reference: Reference, candidate: Runnable) -> None:
        self._reference, self._candidate, self._lab = reference, candidate, reference.lab
        self._seeds = paired_seeds(reference.original.random, candidate.random)
        self._program = candidate.program(self._seeds)
        self._notes = list(reference.notes)

    def decide(self) -> Comparison:
        reference, samples = self._reference, self._reference.samples
        result = self._judge(self._candidate, self._program, samples)
        failures = self._unexplained(result.failures) or self._deployed_failures(result)
        comparison = Comparison(
            Verdict.VERIFIED,
            self._lab.provider,
            samples=len(samples),
            given_samples=sum(sample.kind == "given" for sample in samples),
            shapes=_distinct_shapes(samples),
            error=result.error,
            noise_floor=result.noise or None,
            definitions=names_of(reference.original.stand_ins, self._candidate.stand_ins),
            notes=tuple(self._notes),
            device=self._lab.device,
            placement=None if failures else self._placement(),
        )
        return _rejection(comparison, failures[0], reference.model) if failures else comparison

    def _unexplained(self, failures: Sequence[Failure]) -> Sequence[Failure]:
        """`failures`, unless the models agree once both have definitions in place of kernels."""
        if not failures or not all(failure.may_be_the_kernel for failure in failures):
            return failures
        reference, candidate = self._reference, self._candidate
        old, new = (self._lab.definitions.available(s.model.graph) for s in (reference, candidate))
        if not (old or new):
            return failures
        try:
            defined = reference.original.program(reference.seeds, old)
            samples = reference.rerun(reference.samples, defined)
            if len(samples) < len(reference.samples):
                return failures
            if self._judge(candidate, candidate.program(self._seeds, new), samples).failures:
                return failures
        except (RunError, Unwritable):
            return failures
        if not all(failure.is_near for failure in failures):
            self._notes.append(_ONLY_BY_DEFINITIONS)
        return ()

    def _deployed_failures(self, earlier: ModelResult) -> Sequence[Failure]:
        """What goes wrong with ONNX Runtime's optimizations on, beyond its choice of kernels."""
        reference = self._reference
        samples = [
            replace(sample, allowance=allowance)
            for sample, allowance in zip_longest(reference.samples, earlier.allowances)
            # Random operators must draw for every sample, to stay in step with the reference.
            if sample.kind in WELL_CONDITIONED or self._program.random
        ]

        def failures_of(side: Runnable, program: Program) -> list[Failure]:
            failures = self._judge(side, program, samples, optimized=True).failures
            return [failure for failure in failures if not failure.may_be_the_kernel]

        failures = failures_of(self._candidate, self._program) if samples else []
        if failures and failures_of(reference.original, reference.program):
            self._notes.append(_ORIGINAL_CHANGES_TOO)
            return ()
        return failures

    def _judge(
        self,
        side: Runnable,
        program: Program,
        samples: Sequence[Sample],
        *,
        optimized: bool = False,
    ) -> ModelResult:
        reference = self._reference
        names = [value.name for value in side.model.graph.outputs]
        job = ModelJob(
            candidate=program,
            backend=replace(reference.backend, optimized=optimized),
            samples=samples,
            outputs=[names.index(value.name) for value in reference.model.graph.outputs],
            shaken=reference.shaken,
            rounding=rounding_of(reference.original.nodes),
            terms=longest_sum(reference.original.nodes),
        )
        return self._lab.call(compare_models, job, self._lab.arrays)

    def _placement(self) -> Placement | None:
        if self._lab.provider == "cpu":
            return None
        feeds = self._program.named(self._reference.samples[0].feeds)
        return self._lab.call(find_placement, self._program, self._reference.backend, feeds)


def _rejection(comparison: Comparison, failure: Failure, original: ir.Model) -> Comparison:
    inputs = {name: _copied(fetch(stored)) for name, stored in failure.feeds.items()}
    if isinstance(problem := failure.problem, str):
        reason = f"it fails where the original runs: {problem}"
        difference = Difference("", None, "a result", "an error", None, failure.kind, inputs)
    else:
        output = original.graph.outputs[problem.output].name or ""
        reason = f"output '{output}' is {problem}"
        difference = Difference(
            output,
            problem.index,
            problem.expected,
            problem.actual,
            problem.tolerance,
            failure.kind,
            inputs,
        )
    return replace(comparison, verdict=Verdict.REJECTED, reason=reason, difference=difference)


def _copied(content: Any) -> Any:
    return content.copy() if hasattr(content, "copy") else content


def _distinct_shapes(samples: Sequence[Sample]) -> list[dict[str, list[int]]]:
    found: list[dict[str, list[int]]] = []
    for sample in samples:
        shapes = {n: list(item.shape) for n, item in sample.feeds.items() if hasattr(item, "shape")}
        if shapes not in found:
            found.append(shapes)
    return found
