"""Checking a claim of equality by running both sides."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from graphopt.check.claim import Claim, Equal, Side
from graphopt.check.compare.comparing import Comparer, with_known
from graphopt.check.compare.exemptions import Exemption
from graphopt.check.compare.tolerance import Mismatch
from graphopt.check.evidence import Difference, Evidence, Verdict
from graphopt.check.execute import programs
from graphopt.check.execute.context import Context
from graphopt.check.execute.jobs import Finding, Refusal, Sample
from graphopt.check.execute.recall import digest
from graphopt.check.execute.writer import Unwritable
from graphopt.check.inputs.domains import Domain
from graphopt.check.inputs.planning import Planner
from graphopt.check.inputs.probes import ORDINARY, REAL, Fallbacks, Probe
from graphopt.files.ports import name_of
from graphopt.graph.dataflow import Structure
from graphopt.graph.shapes import Size
from graphopt.ort.arrays import fetch, is_float
from graphopt.ort.session import RunError

_MASKED = -1e4
_TOLD_NOTHING = (
    "some made-up inputs are not counted, since rounding alone changes the original's results on "
    "them visibly; give --inputs"
)


class Sampling:
    """One claim's runs. `findings` has what came of each probe on which the old side ran."""

    def __init__(self, claim: Claim, relation: Equal, context: Context) -> None:
        self.findings: list[Finding] = []
        self.refusals: list[Refusal] = []
        self.exemptions: set[Exemption] = set()
        self._claim, self._relation, self._context = claim, relation, context
        self._domains = relation.domains
        self.plain = _like_for_like(claim, context)
        self._stand_ins = context.definitions.names([*claim.old.nodes, *claim.new.nodes])
        self._new_definitions = context.definitions.names(claim.new.nodes, stand_in=False)
        self._informative = _informative_outputs(claim)

    def plan(self) -> Callable[[], Evidence]:
        """Choose the first probes, and return what runs all and concludes."""
        claim, relation = self._claim, self._relation
        captured = relation.capture()
        self._domains = _with_masks(self._domains, captured)
        sides, context = (claim.old, claim.new), self._context
        planner = Planner(sides, relation.sizing, self._domains, context.seed, relation.effort)
        if claim.old.path is not None:
            return partial(self._sample_model, planner)
        return partial(self._sample_region, planner, self._first_plan(planner, captured))

    def leave_model(self) -> bool:
        """After `plan`, do without a region's model if that can be done, and say whether it was.

        A second opinion would write the nodes again, by their definitions.
        """
        if self._new_definitions:
            return False
        self.plain.write_programs()
        return True

    def _first_plan(self, planner: Planner, captured: Sequence[Probe]) -> list[Fallbacks]:
        """The first real size runs in full, unless the nodes do the same at every place."""
        known = [probe for probe in self._relation.known if isinstance(probe, Probe)]
        real = [*captured, *(p for p in known if all(p.shapes != c.shapes for c in captured))]
        lengths = [{n for shape in probe.shapes.values() for n in shape} for probe in real]
        varying = set().union(*lengths) - set.intersection(*lengths) if real else set()
        varying = set() if planner.traits.is_local else varying
        plan: list[Fallbacks] = [
            [
                *(planner.miniatures(p, varying) if at or planner.traits.is_local else ()),
                p,
                replace(p, cautious=True),
            ]
            for at, p in enumerate(real)
        ]
        if not any(probe.fixed for probe in known):
            plan += planner.sizes(real)
        return plan * (2 if self._claim.old.seeds else 1)

    def _sample_region(self, planner: Planner, plan: Sequence[Fallbacks]) -> Evidence:
        self._run(self.plain, plan)
        if not self._failure:
            probes = [finding.sample.probe for finding in self.findings]
            self._run(
                self.plain, planner.values([p for p in probes if not p.is_miniature] or probes)
            )
        return self._conclusion(tuple(planner.left_out))

    def _sample_model(self, planner: Planner) -> Evidence:
        samples = [sample for sample in self._relation.known if isinstance(sample, Sample)]
        answer = partial(self.plain.answer, self._domains)
        sizes = planner.sizes([sample.probe for sample in samples])
        samples += self._samples_in(with_known(self._relation.ahead, answer, sizes))
        samples += self._samples_in(answer(planner.values([sample.probe for sample in samples])))
        samples = sorted(_distinct(samples), key=lambda sample: sample.probe.is_empty)
        if self._claim.old.seeds and samples != self._relation.known:
            samples = self._samples_in(answer([[sample.probe] for sample in samples]))
        pairs = zip(samples, self._run(self.plain, samples), strict=True)
        samples = [
            f.sample if isinstance(f, Finding) and f.sample.perturbed else s for s, f in pairs
        ]
        if not self._failure:
            usual = [s for s in samples if s.probe.kind in ORDINARY and s.probe.cautious]
            usual = [s for s in usual if _may_be_deployed(s.probe, self._claim.old)]
            deployed = Comparer(self._claim, self._context, programs.deployed)
            self._run(deployed, samples if self._claim.old.seeds else usual)
        if not self._failure:
            self.findings += self._silent_differences()
        return self._conclusion(tuple(planner.left_out))

    def _silent_differences(self) -> Iterator[Finding]:
        """Where inputs contradict their declared names, the new side may fail, but not differ."""
        samples = self._relation.broadcasts
        # After a failure, random operators would be out of step.
        runs = [[[each.probe]] for each in samples] if self._claim.old.seeds else [samples]
        for found in (each for items in runs for each in self.plain.compare(self._domains, items)):
            is_mismatch = isinstance(found, Finding) and isinstance(found.problem, Mismatch)
            if isinstance(found, Finding) and is_mismatch and not self._is_stray(self.plain, found):
                yield found

    def _samples_in(self, found: Sequence[Sample | Refusal]) -> list[Sample]:
        self.refusals += [each for each in found if isinstance(each, Refusal)]
        return [each for each in found if isinstance(each, Sample)]

    def _run(
        self, comparer: Comparer, items: Sequence[Fallbacks] | Sequence[Sample]
    ) -> list[Finding | Refusal]:
        results = comparer.compare(self._domains, items)
        for at, found in enumerate(results):
            if isinstance(found, Finding) and found.problem and found.sample.probe.is_miniature:
                item = items[at]
                assert not isinstance(item, Sample)
                [found] = comparer.compare(self._domains, [[p for p in item if not p.is_miniature]])
            if isinstance(found, Refusal):
                self.refusals.append(found)
            elif comparer is self.plain or found.sample.probe.kind in ORDINARY:
                self.findings.append(found)
        for exemption, applies, other in self._second_opinions(comparer):
            doubtful = [f for f in self.findings if (f.problem or f.is_inconclusive) and applies(f)]
            if doubtful:
                self._ask_again(other(), doubtful, exemption)
        has_agreed = any(isinstance(each, Finding) and not each.problem for each in results)
        while has_agreed and (failure := self._failure) and self._is_stray(comparer, failure):
            self.findings = [each for each in self.findings if each is not failure]
            self.refusals.append(Refusal(failure.sample.probe, "it differs from itself"))
        return results

    def _is_stray(self, comparer: Comparer, finding: Finding) -> bool:
        """Whether the old side differs from itself on this made-up input, which is then void."""
        is_made_up = finding.sample.probe.kind not in REAL and not comparer.old.random
        may_be = is_made_up and isinstance(finding.problem, Mismatch)
        return may_be and not comparer.is_repeatable(self._domains, finding.sample)

    def _second_opinions(
        self, first: Comparer
    ) -> list[tuple[Exemption, Callable[[Finding], bool], Callable[[], Comparer]]]:
        """Each exemption, the findings that it may excuse, and the comparison that decides."""
        again = partial(Comparer, self._claim, self._context, first.form)
        by_definition = partial(Comparer, self._claim, self._context, programs.plain, defined=True)

        def is_refused_as_empty(finding: Finding) -> bool:
            is_refused = isinstance(finding.problem, str) and bool(self._new_definitions)
            return is_refused and self._has_only_empty_inputs(finding.sample.probe)

        def is_hard_on_a_device(finding: Finding) -> bool:
            is_extreme = finding.sample.probe.kind not in ORDINARY
            may_apply = is_extreme and bool(self._new_definitions)
            return may_apply and self._context.definitions.has_vendor_kernel(self._claim.new.nodes)

        return [
            (Exemption.AS_DEPLOYED, lambda _: first is not self.plain, again),
            (Exemption.EMPTY_TENSOR, is_refused_as_empty, by_definition),
            (Exemption.VENDOR_KERNEL, is_hard_on_a_device, by_definition),
        ]

    def _has_only_empty_inputs(self, probe: Probe) -> bool:
        """Whether `probe` is made up, and empty only in sizes of the model's own inputs."""
        sizes, shapes = self._relation.sizing.read(probe.shapes), self._claim.old.shapes
        empty = [name for name, size in sizes.items() if not size]
        return probe.kind not in REAL and bool(empty) and all(map(shapes.is_of_inputs, empty))

    def _ask_again(
        self, comparer: Comparer, doubtful: Sequence[Finding], exemption: Exemption
    ) -> None:
        # Each form in which the sides ran has left a finding for the same probe.
        probes = {digest(each.sample.probe): [each.sample.probe] for each in doubtful}
        try:
            results = comparer.compare(self._domains, list(probes.values()), apart=True)
        except Unwritable:
            return
        except RunError:
            if exemption is not Exemption.AS_DEPLOYED:
                return
            results = [Refusal(probe, "") for [probe] in probes.values()]
        opinions = dict(zip(probes, results, strict=True))
        for finding in doubtful:
            result = opinions[digest(finding.sample.probe)]
            is_shared = isinstance(result, Refusal) and exemption is Exemption.AS_DEPLOYED
            if is_shared or (isinstance(result, Finding) and not result.problem):
                self.exemptions.add(exemption)
                self.findings = [each for each in self.findings if each is not finding]
                self.findings += [result] if isinstance(result, Finding) else []

    @property
    def _failure(self) -> Finding | None:
        return next((finding for finding in self.findings if finding.problem), None)

    def _conclusion(self, left_out: tuple[str, ...]) -> Evidence:
        findings = self.findings
        counted = [f for f in findings if not f.is_inconclusive] or findings
        probes = list(
            {(f.sample.probe.kind, f.sample.probe.seed): f.sample.probe for f in counted}.values()
        )
        ordinary = [f for f in findings if f.sample.probe.kind in ORDINARY]
        natural = [f for f in counted if f.sample.probe.kind in REAL]
        natural = natural or [f for f in counted if f.sample.probe.kind in ORDINARY]
        if any(finding.noise is not None for finding in findings):
            self.exemptions.add(Exemption.SENSITIVITY)
        if any(finding.is_composed for finding in findings):
            self.exemptions.add(Exemption.COMPOSED)
        if any(finding.overflowed for finding in findings):
            self.exemptions.add(Exemption.OVERFLOW)
        evidence = Evidence(
            Verdict.VERIFIED,
            samples=len(probes),
            given_samples=sum(probe.kind == "given" for probe in probes),
            shapes=distinct_shapes(probes),
            error=max((finding.error for finding in natural), default=0.0),
            noise_floor=max((finding.noise or 0 for finding in natural), default=0) or None,
            definitions=self._stand_ins,
            exceptions=tuple(each for each in Exemption if each in self.exemptions),
            failing_shapes=distinct_shapes(
                [r.probe for r in self.refusals if r.probe.kind == "signed"]
            ),
            left_out=left_out,
        )
        if failure := self._failure:
            return self._rejection(evidence, failure)
        if not findings:
            cause = (
                self.refusals[0].reason if self.refusals else "no sizes were found for its inputs"
            )
            return replace(
                evidence, verdict=Verdict.UNCHECKED, reason=f"the old nodes do not run: {cause}"
            )
        if (name := self._never_compared()) is not None:
            reason = f"output '{name}' was empty or NaN on every input, so nothing was compared"
            advice = "; give --inputs on which it is not" * bool(self._claim.old.path)
            return replace(evidence, verdict=Verdict.UNCHECKED, reason=reason + advice)
        telling = [f for f in ordinary if not f.sample.probe.is_empty] or findings
        inconclusive = [finding for finding in telling if finding.is_inconclusive]
        if len(inconclusive) == len(telling) or any(
            f.sample.probe.kind in REAL for f in inconclusive
        ):
            figure = max(finding.error for finding in inconclusive)
            reason = (
                f"the results differ{f' by {figure:.2%} of their scale' * bool(figure)}, and the "
                "original amplifies rounding as much, so equality cannot be told; "
                "`verify --min-sqnr` measures how close they are"
            )
            return replace(evidence, verdict=Verdict.UNCHECKED, reason=reason)
        return replace(evidence, notes=(_TOLD_NOTHING,)) if inconclusive else evidence

    def _never_compared(self) -> str | None:
        """An output with no evidence. One that both models compute alike needs none."""
        old = self._claim.old
        for at, is_sized_by_data in self._informative.items():
            sizes = [finding.blank.get(at) for finding in self.findings]
            is_blank = None not in sizes and (is_sized_by_data or any(sizes))
            if is_blank and not (old.path and old.outputs[at].producer() in self.plain.common):
                return old.outputs[at].name or ""
        return None

    def _rejection(self, evidence: Evidence, failure: Finding) -> Evidence:
        problem, probe, outputs = failure.problem, failure.sample.probe, self._claim.old.outputs
        inputs = {name: _copied(item) for name, item in probe.feeds(self._domains).items()}
        if isinstance(problem, str) or problem is None:
            reason = f"it fails where the original runs: {problem}"
            difference = Difference("", None, "a result", "an error", None, probe.kind, inputs)
        else:
            name = outputs[problem.output].name or ""
            reason = f"output '{name}' is {problem} on {probe.kind} inputs"
            found = problem.index, problem.expected, problem.actual, problem.tolerance
            difference = Difference(name, *found, probe.kind, inputs)
        return replace(evidence, verdict=Verdict.REJECTED, reason=reason, difference=difference)


def _informative_outputs(claim: Claim) -> dict[int, bool]:
    """The outputs that depend on data, and whether their sizes do too.

    One that the sizes of the inputs leave empty is shown to be so by the probes of sizes.
    """
    old, structure = claim.old, Structure(claim.old.inputs.values())

    def is_sized_by_data(value: ir.Value) -> bool:
        shape = old.shapes.shape(value)
        names = (name for dim in shape or () if isinstance(dim, Size) for name in dim.symbols)
        return shape is None or not (0 in shape or all(map(old.shapes.is_of_inputs, names)))

    outputs = enumerate(old.outputs[: len(claim.new.outputs)])
    return {at: is_sized_by_data(value) for at, value in outputs if value not in structure}


def _like_for_like(claim: Claim, context: Context) -> Comparer:
    """Where a definition stands in for a new node, it is not held to the errors of old kernels."""
    if claim.old.path is None and context.definitions.names(claim.new.nodes):
        by_definition = Comparer(claim, context, programs.plain, defined=True)
        with suppress(Unwritable):
            if by_definition.old and by_definition.new:
                return by_definition
    return Comparer(claim, context, programs.plain)


def _distinct(samples: Sequence[Sample]) -> list[Sample]:
    """Fallbacks that ask for different sizes may all end at one probe."""
    found: dict[Hashable, Sample] = {}
    for sample in samples:
        found.setdefault(id(sample) if sample.probe.fixed else repr(sample.probe), sample)
    return list(found.values())


def _may_be_deployed(probe: Probe, side: Side) -> bool:
    """ONNX Runtime shares buffers between sizes of one name, and not alike in every session. So
    made-up sizes that differ under one name would fail by chance."""
    sizes: dict[str, int] = {}
    declared = (
        (name, size)
        for port, value in side.inputs.items()
        for dim, size in zip(value.shape or (), probe.shapes.get(port, ()), strict=False)
        if (name := name_of(dim))
    )
    return probe.kind == "given" or all(sizes.setdefault(n, size) == size for n, size in declared)


def distinct_shapes(probes: Sequence[Probe]) -> list[dict[str, list[int]]]:
    found: dict[Hashable, dict[str, list[int]]] = {}
    for probe in probes:
        found.setdefault(repr(probe.shapes), {n: list(s) for n, s in probe.shapes.items()})
    return list(found.values())


def _with_masks(domains: Mapping[str, Domain], captured: Sequence[Probe]) -> dict[str, Domain]:
    """Treat as a mask each float input whose real values include a huge negative one."""
    found = dict(domains)
    for name, stored in (item for probe in captured for item in probe.fixed.items()):
        content = fetch(stored)
        if name in found and is_float(content) and content.min(initial=0) <= _MASKED:
            found[name] = replace(found[name], mask_value=float(content.min()))
    return found


def _copied(content: Any) -> Any:
    return np.array(content) if isinstance(content, np.ndarray) else content
