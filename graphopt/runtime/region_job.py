"""The job that runs both sides of a rewrite on captured values and on probes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from graphopt.runtime.arrays import Shape, Stored, fetch, is_float, split_shapes
from graphopt.runtime.compare import JITTER_TRIALS, SPREAD_TRIALS, Judge, overflows
from graphopt.runtime.judging import Failure, Jitter, Rounding
from graphopt.runtime.probes import KINDS, WELL_CONDITIONED, Domain, draw
from graphopt.runtime.session import Backend, Program, RunError, Session, rule_out_device

_THOROUGH_CASES = 2
_SMALL_ELEMENTS = 1 << 13
_MINIATURE_SIZES = (9, 7, 11, 5)


@dataclass(frozen=True)
class Slot:
    """An input of the region. Without a `domain` it is never drawn: only real values will do."""

    name: str
    domain: Domain | None
    shape_only: bool = False


@dataclass(frozen=True)
class Case:
    """A shape for each slot, with the values from a real run where those were captured."""

    shapes: tuple[Shape, ...]
    values: Sequence[Stored] | None = None

    @property
    def elements(self) -> int:
        return max(map(math.prod, self.shapes), default=0)


@dataclass(frozen=True)
class RegionJob:
    """Both programs start with `outputs` outputs to compare. The new one adds inner shapes."""

    old: Program
    new: Program
    outputs: int
    slots: Sequence[Slot]
    cases: Sequence[Case]
    rounding: Rounding
    terms: int
    backend: Backend
    seed: int
    defined: tuple[Program, Program] | None = None
    """Both sides with reference definitions in place of kernels."""


@dataclass
class RegionResult:
    probes: int = 0
    error: float = 0.0
    failure: Failure | None = None
    obstacle: str = "no sizes were found for its inputs"
    """Why the old side did not run, where `probes` is 0."""
    used_definitions: bool = False
    is_inaccurate: bool = False
    """Whether a kernel strayed far from its definition on an ill-conditioned probe."""
    inner_shapes: dict[int, list[Shape]] = field(default_factory=dict)


def check_region(job: RegionJob) -> RegionResult:
    try:
        return _Trial(job).run()
    except RunError as error:
        return RegionResult(obstacle=str(error))


class _Trial:
    def __init__(self, job: RegionJob) -> None:
        self.job = job
        self.result = RegionResult()
        self.old = Session(job.old, job.backend)
        self._new: Session | None = None
        self._rng = np.random.default_rng(job.seed)
        self._slots = _with_observed_masks(job.slots, job.cases)
        self._has_data = any(s.domain and not s.shape_only for s in job.slots)
        self._last_shapes: list[Shape] | None = None

    def run(self) -> RegionResult:
        working: list[Case] = []
        first_with: dict[tuple[Shape, ...], int] = {}
        for number, case in enumerate(self.job.cases):
            twin = first_with.setdefault(case.shapes, number)
            if case.values is None and twin != number and twin in self.result.inner_shapes:
                self.result.inner_shapes[number] = self.result.inner_shapes[twin]
                continue
            before = self.result.probes
            self._last_shapes = None
            for kind in self._first_kinds(case):
                if self.result.probes == before:
                    self.result.failure = self._attempt(case, kind)
                if self.result.failure:
                    return self.result
            if self._last_shapes is not None:
                self.result.inner_shapes[number] = self._last_shapes
                working.append(case)
        for case in _most_telling(working) if self._has_data else ():
            for kind in KINDS:
                self.result.failure = self._attempt_cheaply(case, kind)
                if self.result.failure:
                    return self.result
        return self.result

    def _first_kinds(self, case: Case) -> Iterator[str]:
        if case.values is not None:
            yield "captured"
        yield "signed"
        if self._has_data:
            yield from ("positive", "zeros")

    def _attempt_cheaply(self, case: Case, kind: str) -> Failure | None:
        """Values matter here, not sizes, so try a miniature. Only a real size can reject."""
        if (small := self._miniature(case)) is not None:
            before = self.result.probes
            if self._attempt(small, kind) is None and self.result.probes > before:
                return None
        return self._attempt(case, kind)

    def _miniature(self, case: Case) -> Case | None:
        if case.elements <= _SMALL_ELEMENTS or any(s.domain is None for s in self._slots):
            return None
        weights = self.job.old.weights.values()
        tied = {size for weight in weights for size in getattr(weight, "shape", ())}
        free = dict.fromkeys(n for shape in case.shapes for n in shape if n > 12 and n not in tied)
        shrunk = dict(zip(free, _MINIATURE_SIZES, strict=False))
        shapes = tuple(tuple(shrunk.get(n, n) for n in shape) for shape in case.shapes)
        return Case(shapes) if shrunk else None

    def _attempt(self, case: Case, kind: str) -> Failure | None:
        feeds = self._feeds(case, kind)
        try:
            expected = self._run(self.old, feeds)[0]
        except RunError as error:
            self.result.obstacle = str(error)
            return None
        if overflows(expected, kind):
            return None
        try:
            self._new = self._new or Session(self.job.new, self.job.backend)
            actual, shapes = self._run(self._new, feeds)
        except RunError as error:
            rule_out_device(error, self.job.new, self.job.backend, feeds)
            return Failure(kind, feeds, str(error))
        judge = self._judge(self.old, expected, actual, feeds)
        for _ in range(0 if self.job.backend.is_repeatable else SPREAD_TRIALS):
            if not judge.agrees:
                judge.allow_spread(self._run(self._new, feeds)[0])
        if (mismatch := judge.mismatch) is not None:
            failure = Failure(kind, feeds, mismatch, judge.is_near)
            if not (failure.may_be_the_kernel and self._definitions_agree(feeds)):
                return failure
            self.result.used_definitions = True
            self.result.is_inaccurate |= not failure.is_near
        if kind in WELL_CONDITIONED:
            self.result.error = max(self.result.error, judge.error)
        self.result.probes += 1
        self._last_shapes = split_shapes(*shapes) if shapes else []
        return None

    def _feeds(self, case: Case, kind: str) -> dict[str, Any]:
        feeds = {}
        for at, (slot, shape) in enumerate(zip(self._slots, case.shapes, strict=True)):
            pinned = slot.domain is None or slot.domain.is_size
            real = None if case.values is None else case.values[at]
            if slot.domain is None or (real is not None and (pinned or kind == "captured")):
                feeds[slot.name] = fetch(real)
            elif slot.shape_only and slot.domain.dtype != object:
                feeds[slot.name] = np.zeros(shape, slot.domain.dtype)
            else:
                feeds[slot.name] = draw(slot.domain, shape, kind, self._rng)
        return feeds

    def _run(self, session: Session, feeds: dict[str, Any]) -> tuple[list[Any], list[Any]]:
        """The outputs to compare, and the others. Random regions run twice, from their seeds."""
        session.rewind()
        outputs = session.run(feeds)
        compared = outputs[: self.job.outputs]
        if self.job.old.random or self.job.new.random:
            compared += session.run(feeds)[: self.job.outputs]
        return compared, outputs[self.job.outputs :]

    def _judge(
        self, old: Session, expected: list[Any], actual: list[Any], feeds: dict[str, Any]
    ) -> Judge:
        judge = Judge(expected, actual, self.job.terms)
        # Sizes that are computed by way of floats have no near-ties to be excused.
        has_floats = any(map(is_float, [*expected, *(feeds.values() if self._has_data else ())]))
        rounds = has_floats and self.job.rounding is not Rounding.NONE
        for trial in range(JITTER_TRIALS if rounds else 0):
            if judge.agrees:
                break
            jitter = Jitter(self.job.rounding, trial)
            try:
                moved = self._run(old, jitter.of(feeds) | jitter.weights(old.program))[0]
            except RunError:
                continue
            if self._has_data or list(map(np.shape, moved)) == list(map(np.shape, expected)):
                judge.widen(moved)
        return judge

    def _definitions_agree(self, feeds: dict[str, Any]) -> bool:
        if self.job.defined is None:
            return False
        try:
            old, new = (Session(program, self.job.backend) for program in self.job.defined)
            expected, actual = self._run(old, feeds)[0], self._run(new, feeds)[0]
        except RunError:
            return False
        return self._judge(old, expected, actual, feeds).agrees


def _most_telling(cases: Sequence[Case]) -> list[Case]:
    """The cases that get every kind of probe: the largest small ones, or else the smallest."""
    distinct = {case.shapes: case for case in reversed(cases)}.values()
    by_size = sorted(distinct, key=lambda case: case.elements)
    small = [case for case in by_size if case.elements <= _SMALL_ELEMENTS]
    flat_axes = min((sum(s.count(1) for s in case.shapes) for case in cases), default=0)
    if any(sum(shape.count(1) for shape in case.shapes) <= flat_axes for case in small):
        return small[-_THOROUGH_CASES:]
    return small[-1:] + by_size[len(small) :][:1]


def _with_observed_masks(slots: Sequence[Slot], cases: Sequence[Case]) -> list[Slot]:
    """Treat as a mask each float input whose real values include a huge negative one."""
    slots = list(slots)
    for case in cases:
        for at, stored in enumerate(case.values or ()):
            domain, content = slots[at].domain, fetch(stored)
            if domain and is_float(content) and content.size and content.min() <= -1e4:
                masked = replace(domain, mask_values=(0.0, float(content.min())))
                slots[at] = replace(slots[at], domain=masked)
    return slots
