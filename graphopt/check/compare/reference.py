"""The user's own model: the inputs on which it runs, what it gives, and claims against it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.base.types import Aside
from graphopt.check.checker import Checker
from graphopt.check.claim import Claim, Equal, Side, Within
from graphopt.check.compare.comparing import Answering, answers, with_known
from graphopt.check.compare.sampling import distinct_shapes
from graphopt.check.evidence import Evidence, Verdict
from graphopt.check.execute import programs
from graphopt.check.execute.jobs import Answers, Refusal, Sample, Setup
from graphopt.check.execute.recall import digest
from graphopt.check.execute.writer import Unwritable
from graphopt.check.inputs.boundaries import domains_of
from graphopt.check.inputs.captures import worth_surveying
from graphopt.check.inputs.domains import Domain
from graphopt.check.inputs.input_plan import InputPlan
from graphopt.check.inputs.planning import Planner
from graphopt.check.inputs.probes import BROADCAST, ORDINARY, Fallbacks, Probe
from graphopt.check.inputs.sizing import Sizing, leading_symbols
from graphopt.check.inputs.ties import Layout, Resizing, Ties
from graphopt.files.load import copy_of
from graphopt.files.own_file import own_file
from graphopt.files.ports import is_fixed
from graphopt.graph.shapes import Dim, Shapes, Size
from graphopt.graph.shapes.symbols import Aliases
from graphopt.ort.arrays import Feeds, Shape, fetch, shapes_of, split_shapes
from graphopt.ort.background import Background, done
from graphopt.ort.session import LoadError, RunError
from graphopt.ort.worker import WorkerError

ROUTINE_EFFORT = 3e8
"""The work that `optimize` puts into further probes of a whole model. Its regions had them all."""

_CAPTURES, _GIVEN_CAPTURES = 6, 2
_CUT_SHORT = "the search for more inputs was cut short"


class Reference:
    """`model`, as it is in the file at `path`. `explored` finds its `samples`, or an `obstacle`.

    With `survey`, its runs also note the shapes that the checks of rewrites will want.
    """

    def __init__(
        self,
        model: ir.Model,
        path: Path,
        given: Sequence[Feeds],
        checker: Checker,
        *,
        survey: bool = False,
    ) -> None:
        self.model, self.checker, self.context = model, checker, checker.context
        self.side = Side.whole(model, Shapes(model), path)
        self._own_file = path
        self.context.allow_time_for(self.side)
        self.samples: list[Sample] = []
        self.notes: list[str] = []
        self._refusals: list[Refusal] = []
        self._broadcast_plan: list[Fallbacks] = []
        self._ahead: Future[Answers] = done({})
        self._first_given = first = given[0] if given else {}
        self.domains = {
            name: replace(
                domain,
                like=self.context.store(first.get(name)) if domain.container is None else None,
                shape_only=False,
            )
            for name, domain in domains_of([self.side]).items()
        }
        self._undrawn = {name: item for name, item in first.items() if name not in self.domains}
        self._size(first)
        self._surveyed = worth_surveying(model.graph, self.side.shapes) if survey else []
        self._given_samples, self.obstacle, self.loads = given, "", True

    def explored(self) -> Self:
        """This reference, after the runs of the model that all else needs."""
        try:
            self.obstacle = self._find_samples(self._given_samples)
        except (RunError, Unwritable) as error:
            self.loads = False
            self.obstacle = (
                f"ONNX Runtime cannot load the original ({error}); "
                "if it has custom operators, give --custom-ops or a plugin that defines them"
            )
        except WorkerError as error:
            self.obstacle = (
                f"the original does not finish ({error}); give --inputs on which it does"
            )
        return self

    @cached_property
    def premises(self) -> bytes:
        """What all its runs follow from. Empty unless the checker keeps its verdicts."""
        if not self.checker.code:
            return b""
        context, given = self.context, list(map(dict, self._given_samples))
        causes = context.content_of(self._own_file), given, context.seed, self.checker.code
        return context.recall.digest(causes)

    def look_ahead(self, background: Background) -> None:
        """Run meanwhile the further probes that `compare` is likely to want."""
        if self.samples:
            known = [sample.probe for sample in self.samples]
            plan = [*self._broadcast_plan, *self._planner.within(ROUTINE_EFFORT).sizes(known)]
            self._ahead = background.submit(partial(_by_plan, self._job(), plan))

    def compare(
        self, new: Side, effort: float = math.inf, *, is_composed: bool = False
    ) -> Evidence:
        """Whether the whole model `new` gives what this one gives."""
        relation = Equal(
            self.sizing,
            self.domains_with(new),
            self.samples,
            effort=effort,
            is_composed=is_composed,
            broadcasts=self._broadcasts,
            ahead=self._ahead.result(),
            premises=self.premises,
        )
        evidence = self.checker.check(Claim(self.side, self.seeded(new), relation))
        failing = distinct_shapes([refusal.probe for refusal in self._refusals])
        failing = [s for s in (*failing, *evidence.failing_shapes) if s not in evidence.shapes]
        reason = evidence.reason or ("" if self.samples else self.obstacle)
        notes = (*self._notes(), *evidence.notes)
        return replace(evidence, reason=reason, notes=notes, failing_shapes=failing)

    def seeded(self, new: Side) -> Side:
        """The whole model `new`, drawing the random numbers that this one draws."""
        return new.seeded(self.side.seeds, is_whole=True)

    def domains_with(self, new: Side) -> dict[str, Domain]:
        """The samples are drawn again from these, so only what none of them has used may change."""
        both = domains_of([self.side, new])
        return {
            name: replace(
                old,
                boundaries=both[name].boundaries,
                rows=both[name].rows,
                disputed=both[name].disputed,
            )
            for name, old in self.domains.items()
        }

    def _notes(self) -> tuple[str, ...]:
        inputs = self.side.inputs
        declared = (inputs[name].shape or () for name, _ in self.side.shapes.aliases)
        pairs = zip(declared, self.side.shapes.aliases, strict=True)
        names = ", ".join(dict.fromkeys(str(shape[axis]) for shape, (_, axis) in pairs))
        untied = Aside(f"the inputs use one name for sizes that may differ: {names}")
        return (*self.notes, untied) if names else tuple(self.notes)

    def measure(self, new: Side, within: Within) -> Evidence:
        """Whether the whole model `new` is close to this one."""
        if not self.samples:
            reason = f"accuracy cannot be measured: {self.obstacle}"
            return Evidence(Verdict.UNCHECKED, self.context.provider, reason)
        return self.checker.check(Claim(self.side, self.seeded(new), within))

    def feeds(self, sample: Sample) -> Feeds:
        return {name: self.context.store(x) for name, x in sample.probe.feeds(self.domains).items()}

    def samples_at_hand(self) -> tuple[list[Feeds], str]:
        """The given inputs or else ordinary made-up ones, and which of the two they are."""
        if given := [sample for sample in self.samples if sample.probe.kind == "given"]:
            return list(map(self.feeds, given)), "inputs"
        usable = [sample for sample in self.samples if not sample.probe.is_empty]
        return list(map(self.feeds, usable or self.samples)), "synthetic"

    @cached_property
    def ordinary_samples(self) -> list[Sample]:
        """A few that differ in their sizes or in the branches they take."""
        distinct: dict[str, Sample] = {}
        given = [sample for sample in self.samples if sample.probe.kind == "given"]
        others = [s for s in self.samples if s.probe.kind != "given" and not s.probe.is_empty]
        for sample in (*given[:_GIVEN_CAPTURES], *others):
            if sample.probe.kind in ORDINARY or not distinct:
                distinct.setdefault(repr((sample.probe.shapes, _switches(sample.probe))), sample)
        return list(distinct.values())[:_CAPTURES]

    @cached_property
    def surveys(self) -> list[Mapping[str, Shape]]:
        """The shapes by name in each of `ordinary_samples`."""
        names = [value.name or "" for value in self._surveyed]
        tensors = {n for n, v in self.side.inputs.items() if isinstance(v.type, ir.TensorType)}
        return [
            {name: shape for name, shape in sample.probe.shapes.items() if name in tensors}
            | dict(
                zip(names, split_shapes(fetch(sample.outputs[-1])) if names else (), strict=True)
            )
            for sample in self.ordinary_samples
        ]

    def is_light(self) -> bool:
        sizes = (self.sizing.read(sample.probe.shapes) for sample in self.ordinary_samples)
        return sum(map(self._planner.traits.work.at, sizes)) <= ROUTINE_EFFORT

    def _size(self, sample: Feeds) -> None:
        leading = leading_symbols(self.model, self.side.shapes)
        self.sizing = Sizing(dict(self._axes(sample)), leading)
        self._planner = Planner([self.side], self.sizing, self.domains, self.context.seed)

    def untie(self, inputs: Feeds) -> None:
        """Take as unrelated the sizes that differ under one name in these broadcast `inputs`."""
        shapes = shapes_of(inputs).items()
        sample = next(each for each in self._broadcasts if each.probe.shapes.items() >= shapes)
        self._broadcasts = [each for each in self._broadcasts if each is not sample]
        self.samples.append(replace(sample, probe=replace(sample.probe, kind="signed")))
        self._alias(self._ties().aliases(lambda changes: [False] * len(changes)))

    def _ties(self) -> Ties:
        return Ties(self.model.graph, self.sizing, [each.probe.shapes for each in self.samples])

    def _explore_ties(self) -> None:
        """Give each size that only shares its name with another a symbol of its own."""
        probes = [each.probe for each in self.samples]
        largest_first = sorted(probes, key=lambda probe: (not probe.is_empty, -probe.elements))
        # An input that one branch ignores can have any size there, so every branch has to run.
        bases = list({_switches(probe): probe for probe in largest_first}.values())

        def runs(changes: list[Resizing]) -> list[bool]:
            alive: dict[int, Sample | None] = dict.fromkeys(range(len(changes)))
            for base in bases:
                plan = self._resized(base, "varied", [changes[at] for at in alive])
                found = zip(alive, self._answers(plan) if plan else [], strict=True)
                alive = {at: each for at, each in found if isinstance(each, Sample)}
            if not self.side.seeds:
                self.samples += [each for each in alive.values() if each][:1]
            return [at in alive for at in range(len(changes))]

        self._alias(self._ties().aliases(runs))
        # Other axes of length 1 would hide a difference.
        base = min(probes, key=lambda p: (p.is_empty, p.flat_axes, p.elements))
        self._broadcast_plan = self._resized(base, BROADCAST, self._ties().broadcasts())

    @cached_property
    def _broadcasts(self) -> list[Sample]:
        try:
            found = with_known(self._ahead.result(), self._answers, self._broadcast_plan)
        except WorkerError as error:
            self.notes.append(f"{_CUT_SHORT}: {error}")
            return []
        return list({repr(it.probe.shapes): it for it in found if isinstance(it, Sample)}.values())

    def _resized(self, base: Probe, kind: str, changes: Sequence[Resizing]) -> list[Fallbacks]:
        def probe(shapes: Layout) -> Probe:
            singles = {n: x for n, x in base.fixed.items() if getattr(x, "size", 1) == 1}
            fixed = {n: x for n, x in singles.items() if shapes.get(n) == base.shapes.get(n)}
            return self._planner.probe(kind, shapes, fixed=fixed)

        return [[probe(change(base.shapes))] for change in changes]

    def _alias(self, aliases: Aliases) -> None:
        if aliases:
            aliases = {**self.side.shapes.aliases, **aliases}
            self.side = replace(self.side, shapes=Shapes(self.model, aliases))
            self._size(self._first_given)

    def _job(self) -> Answering:
        """It no longer reads the model, and so may run on any thread."""
        context, outputs = self.context, len(self.side.outputs)
        setup = Setup(context.backend_for(self.side), self.domains, outputs, context.arrays)
        program = programs.plain(replace(self.side, measured=self._surveyed), context)
        causes = self.premises, self.domains, [value.name for value in self._surveyed]

        def answer(plan: Sequence[Fallbacks]) -> list[Sample | Refusal]:
            run = partial(answers, context, program, setup, plan)
            return context.recall((causes, plan), run, _are_lasting) if self.premises else run()

        return answer

    def _answers(self, plan: Sequence[Fallbacks]) -> list[Sample | Refusal]:
        try:
            return self._job()(plan)
        except LoadError:
            if self._surveyed:
                # A value may be no tensor after all. The checks then find the shapes by themselves.
                self._surveyed = []
            elif self.side.path == self._own_file:
                # ONNX Runtime refuses unsorted functions and repeated names, which loading repairs.
                # Saving edits a model for a moment, and another thread may be reading this one.
                repaired = own_file(None, copy_of(self.model), self.context.scratch)
                self.side = replace(self.side, path=repaired)
            else:
                raise
            return self._answers(plan)

    def _axes(self, sample: Feeds) -> Iterator[tuple[str, tuple[Dim, ...]]]:
        for name, value in self.side.inputs.items():
            if name not in self.domains or (value.const_value is not None and name not in sample):
                continue
            if (dims := self.side.shapes.shape(value)) is None:
                shown = getattr(sample.get(name), "shape", (-1, -1))
                lengths = [-1, *shown[1:]][: len(shown)] if value.shape is None else value.shape
                dims = tuple(
                    n
                    if isinstance(n, int) and is_fixed(n)
                    else Size.symbol(f"?{name}[{axis}]", age=1)
                    for axis, n in enumerate(lengths)
                )
            yield name, dims

    def _find_samples(self, given: Sequence[Feeds]) -> str:
        input_plan = InputPlan(
            self.side, self.sizing, self.domains, self._undrawn, self.context.seed
        )
        real = [self._given(number, feeds) for number, feeds in enumerate(given)]
        if not real and not self._run([input_plan.guesses()]):
            cause = (
                self._refusals[0].reason
                if self._refusals
                else "its inputs are too large to make up"
            )
            self._refusals.clear()
            return f"no inputs were found on which the original runs ({cause}); give --inputs"
        base = self.sizing.read((real[0] if real else self.samples[0].probe).shapes)
        earlier = [[sample.probe] for sample in self.samples if self.side.seeds]
        self.samples = [] if earlier else self.samples
        try:
            self._run(
                [*earlier, *([probe] for probe in real), *input_plan.routine(base, bool(real))]
            )
            if self.samples:
                self._explore_ties()
        except WorkerError as error:
            if not self.samples:
                raise
            self.notes.append(f"{_CUT_SHORT}: {error}")
        refused = [refusal for refusal in self._refusals if refusal.probe.kind == "given"]
        if real and len(refused) == len(real):
            raise InputError(
                f"the model does not run on the given inputs: {refused[0].reason}; "
                "give inputs that it accepts, or leave out --inputs"
            )
        if refused:
            self.notes.append(f"the original fails on {len(refused)} of the given samples")
        return ""

    def _run(self, plan: Sequence[Fallbacks]) -> bool:
        found: Sequence[Sample | Refusal] = []
        plan = [fallbacks for fallbacks in plan if fallbacks]
        try:
            found = self._answers(plan)
        except WorkerError as error:
            found = error.done
            raise
        finally:
            for fallbacks, each in zip(plan, found, strict=False):
                if isinstance(each, Refusal):
                    self._refusals.append(each)
                    continue
                self.samples.append(each)
                if each.refused and len(plan) > 1 and not fallbacks[0].fixed:
                    self._refusals.append(Refusal(fallbacks[0], ""))
        return bool(self.samples)

    def _given(self, number: int, feeds: Feeds) -> Probe:
        fixed = {name: self.context.store(item) for name, item in feeds.items()}
        return self._planner.probe("given", shapes_of(feeds), number, fixed=fixed)


def _are_lasting(found: Sequence[Sample | Refusal]) -> bool:
    return not any(isinstance(each, Refusal) and each.is_by_chance for each in found)


def _by_plan(answer: Answering, plan: Sequence[Fallbacks]) -> Answers:
    with suppress(RunError, WorkerError):
        return dict(zip(map(digest, plan), answer(plan) if plan else [], strict=True))
    return {}


def _switches(probe: Probe) -> tuple[object, ...]:
    """The single integers and flags that a probe holds, which may choose a branch."""
    singles = (x for x in probe.fixed.values() if getattr(x, "size", 0) == 1)
    return tuple(
        x.item() for x in singles if x.dtype.kind == "b" or (x.dtype.kind != "f" and not x.ndim)
    )
