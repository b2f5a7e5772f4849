"""A model against the original in one runtime, or against the reference if that fails there."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphopt.accuracy.decoders import decoder_of
from graphopt.accuracy.metrics import AccuracyMeter, decibels
from graphopt.accuracy.scoring import Score, Scorer, Tally
from graphopt.accuracy.trial import Trial
from graphopt.base.spelling import operator_name
from graphopt.check.checker import OBSTACLES
from graphopt.check.claim import Within
from graphopt.check.compare.reference import Reference
from graphopt.check.evidence import Outcome, RuntimeCheck
from graphopt.check.execute import programs
from graphopt.ort.arrays import Feeds, fetch
from graphopt.ort.session import Program
from graphopt.runtimes.agreement import conformed, judged
from graphopt.runtimes.fault import first_faulty_node
from graphopt.runtimes.process import Failure, RuntimeProcess

log = logging.getLogger("graphopt")

_GIVEN_SAMPLES = 8
# Where rounding excuses more than this share of an output's scale, agreement shows nothing.
_TELLING_ERROR = 0.01
# Two runtimes that round the same lossy model differently are still closer than this.
_GROSS_SQNR = 10.0


@dataclass(frozen=True)
class _Case:
    """Inputs, the reference's outputs, and the original's in this runtime or its failure."""

    feeds: Feeds
    reference: Sequence[Any]
    own: Sequence[Any] | Failure


class Deployment:
    def __init__(self, process: RuntimeProcess, reference: Reference) -> None:
        self.process, self._reference = process, reference
        process.seconds = reference.context.time_limit
        self._names = _output_names(reference.model)
        assert reference.side.path is not None
        self._original = reference.side.path.absolute()

    def equal(self, path: Path) -> RuntimeCheck:
        """Whether the model at `path` loads and agrees wherever the original does."""
        if not self._cases:
            return self._concluded(Outcome.UNCHECKED, self._reference.obstacle)
        errors: list[float] = []
        failures: list[RuntimeCheck] = []
        with self.process.loading(path, self._names) as run:
            for case in self._cases:
                try:
                    outputs = run(case.feeds)
                except Failure as failure:
                    failures.append(self._failed(failure, case.feeds))
                    if isinstance(case.own, Failure):
                        continue
                    return failures[-1]
                if not self.process.runtime.runs:
                    return self._concluded(Outcome.BUILT)
                if isinstance(found := self._compared(case, outputs, path), RuntimeCheck):
                    return found
                errors += found
        if errors:
            return self._concluded(Outcome.VERIFIED, samples=len(errors), error=max(errors))
        if len(failures) == len(self._cases):
            return replace(failures[0], verdict=Outcome.UNCHECKED)
        reason = "on no input does either model give numbers there that ONNX Runtime confirms"
        return self._concluded(Outcome.UNCHECKED, reason)

    def within(self, path: Path, within: Within) -> RuntimeCheck:
        """Whether the model at `path` loads, and holds the budget."""
        if not self.process.runtime.runs:
            return self.equal(path)
        assert within.budget is not None
        old = self._reference.side
        scorer = Scorer(within.budget, self._names, decoder_of(old.model, old.shapes))
        tallies = list[Tally]()
        with self._exact_runs() as before, self.process.loading(path, self._names) as after:
            for feeds in within.samples:
                try:
                    steps = scorer.record(partial(self._typed, before), feeds)
                except Failure:
                    continue
                try:
                    tallies.append(scorer.tally(partial(self._typed, after), steps))
                except Failure as failure:
                    return self._failed(failure, feeds)
        if not tallies:
            return self._concluded(Outcome.UNCHECKED, "the original runs on no sample there")
        accuracy = Score(scorer, tallies).accuracy(within.source, len(tallies))
        verdict = Outcome.UNCHECKED if accuracy.gap else Outcome.VERIFIED
        return self._concluded(
            Outcome.REJECTED if accuracy.shortfall else verdict,
            accuracy.shortfall or accuracy.gap or "",
            samples=len(tallies),
            accuracy=accuracy,
            inputs=_fetched(within.samples[0]) if accuracy.shortfall else {},
        )

    def explained(self, check: RuntimeCheck, model: ir.Model) -> RuntimeCheck:
        """`check` of `model`, with the nodes at fault in it and in the original."""
        if check.is_failure:
            place = _place(self.faulty_node(model, check))
            check = replace(check, reason=f"{check.reason}; {place}")
        return replace(check, original_fault=self._original_fault)

    def faulty_node(self, model: ir.Model, check: RuntimeCheck) -> ir.Node | None:
        """The first at which the runtime fails, or else leaves ONNX Runtime far behind."""
        log.info("looking for the node at which %s goes wrong", self.process)

        def has_trouble(beginning: ir.Model, path: Path) -> bool:
            taken = {value.name for value in beginning.graph.inputs}
            feeds = {name: item for name, item in check.inputs.items() if name in taken}
            with self.process.loading(path, names := _output_names(beginning)) as run:
                try:
                    outputs = run(feeds)
                except Failure:
                    return True
            return not check.is_failure and self._is_far_off(path, names, feeds, outputs)

        return first_faulty_node(model, self._reference.context.scratch, has_trouble)

    def _is_far_off(self, path: Path, names: Sequence[str], feeds: Feeds, outputs: Any) -> bool:
        meter = AccuracyMeter(names)
        if expected := self._in_onnxruntime(path, feeds):
            meter.add(expected, conformed(outputs, expected))
        return decibels(float(meter.noise().max(initial=0))) < _GROSS_SQNR

    def _in_onnxruntime(self, path: Path, feeds: Feeds) -> list[Any]:
        """Nothing, if the model does not run there."""
        context = self._reference.context
        with suppress(*OBSTACLES):
            [stored] = context.run(Program(str(path)), context.backend(), [feeds])
            if not isinstance(stored, str):
                return list(map(fetch, stored))
        return []

    @cached_property
    def _cases(self) -> list[_Case]:
        reference, cases = self._reference, []
        given = [each for each in reference.samples if each.probe.kind == "given"]
        chosen = {id(each): each for each in (*given[:_GIVEN_SAMPLES], *reference.ordinary_samples)}
        log.info("loading the original in %s", self.process)
        with self.process.loading(self._original, self._names) as run:
            for sample in list(chosen.values())[: None if self.process.runtime.runs else 1]:
                feeds = reference.feeds(sample)
                expected = [fetch(each) for each in sample.outputs[: len(self._names)]]
                try:
                    cases.append(_Case(feeds, expected, conformed(run(feeds) or (), expected)))
                except Failure as failure:
                    cases.append(_Case(feeds, expected, failure))
        return cases

    @cached_property
    def _original_fault(self) -> str:
        if not self._cases:
            return ""
        if all(isinstance(case.own, Failure) for case in self._cases):
            first = self._cases[0]
            assert isinstance(first.own, Failure)
            node = self.faulty_node(self._reference.model, self._failed(first.own, first.feeds))
            return f"{self._failed(first.own, first.feeds).reason}; {_place(node)}"
        if self.process.runtime.runs and not self._is_original_right:
            return "it gives other numbers than in ONNX Runtime"
        return ""

    @property
    @np.errstate(all="ignore")
    def _is_original_right(self) -> bool:
        ran = [case for case in self._cases if not isinstance(case.own, Failure)]
        return any(not judged(case.reference, case.own).is_visible for case in ran)  # type: ignore[arg-type]

    @np.errstate(all="ignore")
    def _compared(
        self, case: _Case, outputs: Sequence[Any], path: Path
    ) -> list[float] | RuntimeCheck:
        """The error, if the case is evidence; or else the rejection, if the model is to blame."""
        outputs = conformed(outputs, case.reference)
        own = None if isinstance(case.own, Failure) else case.own
        first = judged(own or case.reference, outputs, case.reference)
        judge = first if first.is_negligible else judged(case.reference, outputs)
        if not judge.is_negligible and (confirmed := self._in_onnxruntime(path, case.feeds)):
            # ONNX Runtime has judged this model's own rounding, with better means.
            judge = judged(own or case.reference, outputs, case.reference, confirmed)
        if judge.is_negligible:
            is_blank = len(judge.blank) == len(self._names)
            is_void = is_blank or judge.is_inconclusive or judge.error > _TELLING_ERROR
            return [] if is_void else [judge.error]
        if own is None or judged(case.reference, own).is_visible:
            return []
        assert first.mismatch is not None
        reason = f"output '{self._names[first.mismatch.output]}' is {first.mismatch}"
        return self._concluded(Outcome.REJECTED, reason, inputs=_fetched(case.feeds))

    @contextmanager
    def _exact_runs(self) -> Iterator[Callable[[Feeds], Any]]:
        with ExitStack() as stack:
            if self._is_original_right:
                yield stack.enter_context(self.process.loading(self._original, self._names))
            else:
                context = self._reference.context
                program = programs.plain(self._reference.side, context)
                trial = stack.enter_context(Trial(context, program, [], deployed=False))
                yield partial(trial.run_on, sample=0)

    def _typed(self, run: Callable[[Feeds], Any], feeds: Feeds) -> list[Any]:
        return conformed(run(feeds), self._cases[0].reference)

    def _failed(self, failure: Failure, feeds: Feeds) -> RuntimeCheck:
        verb = "does not load or run" if self.process.runtime.runs else "does not build"
        reason = f"it {verb} ({failure})"
        return self._concluded(Outcome.REJECTED, reason, is_failure=True, inputs=_fetched(feeds))

    def _concluded(self, verdict: Outcome, reason: str = "", **figures: Any) -> RuntimeCheck:
        process = self.process
        return RuntimeCheck(process.runtime.name, process.version, verdict, reason, **figures)


def _output_names(model: ir.Model) -> list[str]:
    return [value.name or "" for value in model.graph.outputs]


def _fetched(feeds: Feeds) -> dict[str, Any]:
    return {name: fetch(item) for name, item in feeds.items()}


def _place(node: ir.Node | None) -> str:
    if node is None:
        return "no node is at fault, but its opset, its IR version or its inputs"
    name = node.name or node.outputs[0].name
    return f"the node at fault is {operator_name(node.domain, node.op_type)} '{name}'"
