"""Running the two sides of a claim on the same probes, and judging what they give."""

import itertools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import onnx_ir as ir

from graphopt.check.claim import Claim, Equal
from graphopt.check.compare.tolerance import Mismatch
from graphopt.check.execute import jobs, programs
from graphopt.check.execute.context import Context
from graphopt.check.execute.instruments import Perturbed, is_noisy, is_very_noisy
from graphopt.check.execute.jobs import Answers, Finding, Refusal, Sample, Setup
from graphopt.check.execute.recall import digest
from graphopt.check.inputs.domains import Domain
from graphopt.check.inputs.probes import REAL, Fallbacks
from graphopt.graph.dataflow import nested
from graphopt.graph.rounding import rounding_growth, rounds
from graphopt.graph.value_table import common_nodes
from graphopt.ort.session import Backend, Program, RunError
from graphopt.ort.worker import WorkerCrash, WorkerError

log = logging.getLogger("graphopt")

_SLOWNESS_OF_PERTURBING, _ROUGH_NOISE_SEEDS = 10, 6

Answering = Callable[[Sequence[Fallbacks]], list[Sample | Refusal]]


class Comparer:
    """Runs both sides of a claim in one `form`, and measures rounding where they are not close."""

    def __init__(
        self, claim: Claim, context: Context, form: Callable[..., Program], *, defined: bool = False
    ) -> None:
        self.form = form
        self._claim, self._context, self._defined = claim, context, defined

    @cached_property
    def old(self) -> Program:
        return self.form(self._claim.old, self._context, defined=self._defined)

    @cached_property
    def new(self) -> Program:
        return self.form(self._claim.new, self._context, defined=self._defined)

    @cached_property
    def _exact(self) -> Collection[ir.Node]:
        """What both sides compute alike rounds alike, unless a runtime has its say."""
        is_alike = self.form is not programs.deployed and self._backend.is_repeatable
        return self.common if is_alike else ()

    @cached_property
    def common(self) -> Collection[ir.Node]:
        """The old nodes that the new side has too."""
        old, new = self._claim.old, self._claim.new
        inputs = (*old.inputs.items(), *new.inputs.items())
        return common_nodes(old.nodes, new.nodes, inputs, old.model.opset_imports)

    @cached_property
    def growth(self) -> float:
        old = self._claim.old
        own = [node for node in old.nodes if node not in self._exact]
        rounding = [node for node in nested(own) if rounds(node)]
        is_exact = rounding and not any(map(is_noisy, rounding))
        return 0.0 if is_exact else rounding_growth(own, old.shapes)

    @cached_property
    def _backend(self) -> Backend:
        return replace(
            self._context.backend_for(self._claim.old), optimized=self.form is programs.deployed
        )

    def answer(
        self, domains: Mapping[str, Domain], plan: Sequence[Fallbacks]
    ) -> list[Sample | Refusal]:
        return answers(self._context, self.old, self._setup(domains), plan) if plan else []

    def compare(
        self, domains: Mapping[str, Domain], items: Sequence[Any], *, apart: bool = False
    ) -> list[Finding | Refusal]:
        """`items` are samples, or fallbacks. With `apart`, the sides are never open together."""
        found = self.compare_plainly(domains, items, apart=apart)
        findings = [each for each in found if isinstance(each, Finding)]
        measured = iter(self._with_rounding(findings, self._setup(domains)))
        return [next(measured) if isinstance(each, Finding) else each for each in found]

    def compare_plainly(
        self, domains: Mapping[str, Domain], items: Sequence[Any], *, apart: bool = False
    ) -> list[Finding | Refusal]:
        """The same, with no allowance for how far rounding moves the old side."""
        if not items:
            return []
        context, setup = self._context, self._setup(domains)

        def after_failure(item: Any, error: WorkerError) -> Finding | Refusal:
            [sample] = [item] if isinstance(item, Sample) else self.answer(domains, [item])
            if isinstance(sample, Refusal):
                return sample
            if isinstance(error, WorkerCrash):
                return Finding(sample, str(error))
            raise error

        if isinstance(items[0], Sample) or apart:
            found: list[Any] = self.answer(domains, items) if apart else list(items)
            samples = [each for each in found if isinstance(each, Sample)]
            judged = iter(
                context.survive(
                    partial(jobs.compare, self.new), setup, samples, after_failure, self._stage
                )
            )
            found = [next(judged) if isinstance(each, Sample) else each for each in found]
        else:
            found = context.survive(
                partial(jobs.answer_and_compare, self.old, self.new), setup, items, after_failure
            )
        return found

    def is_repeatable(self, domains: Mapping[str, Domain], sample: Sample) -> bool:
        """Whether the old side, in this form, gives again what it gave for `sample`.

        On inputs that break an operator's own rules, a kernel may read stray memory.
        """
        setup, job = self._setup(domains), partial(jobs.compare, self.old)
        samples = [sample] * (self.form is programs.plain)
        samples += [
            it for it in self.answer(domains, [[sample.probe]] * 2) if isinstance(it, Sample)
        ]
        if self._backend.is_repeatable:
            # Measuring the rounding would excuse stray values. Only the negligible pass.
            setup = replace(setup, is_composed=True)
            samples = [replace(each, perturbed=()) for each in samples]
        again = self._context.survive(job, setup, samples * 2, lambda s, e: Finding(s, str(e)))
        again = again if self._backend.is_repeatable else self._with_rounding(again, setup)
        return not any(finding.problem for finding in again)

    def write_programs(self) -> None:
        """Take all that `compare` may need from a region's model, which is then free to change."""
        _ = self.old, self.new, self._backend, self.growth and self._perturbed

    @cached_property
    def _perturbed(self) -> Program:
        return self._perturbing(lambda _: True)

    @cached_property
    def _perturbed_roughly(self) -> Program:
        """Only the nodes that add most of the rounding. It loads several times as fast."""
        return self._perturbing(partial(is_very_noisy, shapes=self._claim.old.shapes))

    def _perturbing(self, is_perturbed: Callable[[ir.Node], bool]) -> Program:
        old = self._claim.old
        exact = {*nested(self._exact), *itertools.filterfalse(is_perturbed, nested(old.nodes))}
        return Perturbed(old, self._context, exact, defined=self._defined).program()

    def _with_rounding(self, findings: list[Finding], setup: Setup) -> list[Finding]:
        """What a part of the old side's rounding explains, all of it explains too."""
        is_whole = self._claim.old.path is not None
        plainly = replace(setup, backend=replace(setup.backend, optimized=False))
        for is_rough in (True, False) if is_whole else (False,):
            unexplained = [f for f in findings if isinstance(f.problem, Mismatch)]
            if not (unexplained and self.growth):
                break
            log.debug("measuring rounding for %s", [f.problem for f in unexplained])
            program = self._perturbed_roughly if is_rough else self._perturbed
            seeds = jobs.NOISE_SEEDS[: _ROUGH_NOISE_SEEDS if is_rough else None]
            job = partial(jobs.measure_rounding, program, seeds, is_whole, plainly, findings)
            try:
                findings = self._context.last(job, _SLOWNESS_OF_PERTURBING)
            except RunError as error:
                log.debug("rounding could not be measured: %s", error)
        return findings

    @property
    def _stage(self) -> str:
        stage = "as deployed" if self.form is programs.deployed else "with no optimizations"
        return f"comparing {stage}" if self._claim.old.path else ""

    def _setup(self, domains: Mapping[str, Domain]) -> Setup:
        outputs = len(self._claim.new.outputs)
        is_composed = isinstance(self._claim.relation, Equal) and self._claim.relation.is_composed
        return Setup(
            self._backend, domains, outputs, self._context.arrays, self.growth, is_composed
        )


def with_known(
    known: Answers, answer: Answering, plan: Sequence[Fallbacks]
) -> list[Sample | Refusal]:
    """`answer(plan)`, without running again what is `known`."""
    keys = list(map(digest, plan))
    missing = {key: each for key, each in zip(keys, plan, strict=True) if key not in known}
    fresh = dict(zip(missing, answer(list(missing.values())) if missing else [], strict=True))
    return [known.get(key) or fresh[key] for key in keys]


def answers(
    context: Context, old: Program, setup: Setup, plan: Sequence[Fallbacks]
) -> list[Sample | Refusal]:
    """What the old side gives for each entry of `plan`.

    A made-up input on which it hangs or exhausts the memory is dropped, and the rest go on.
    """

    def refusal(fallbacks: Fallbacks, error: WorkerError) -> Refusal:
        if fallbacks[0].kind in REAL and not isinstance(error, WorkerCrash):
            raise error
        return Refusal(fallbacks[0], str(error), is_by_chance=True)

    stage = "running the original" if old.input_names is None else ""
    return context.survive(partial(jobs.answer, old), setup, plan, refusal, stage)
