"""The job that runs both sides of a rewrite on captured values and on probes."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
from numpy.random import Generator

from graphopt.check.compare import JITTER_TRIALS, SPREAD_TRIALS, Judge, overflows
from graphopt.check.judging import Failure, Jitter, Rounding
from graphopt.check.probes import KINDS, WELL_CONDITIONED, Domain, draw
from graphopt.check.region_sizes import (
    Case,
    cropped,
    lighter,
    miniatures,
    most_telling,
    varying_sizes,
)
from graphopt.ort.arrays import Shape, fetch, is_float, split_shapes
from graphopt.ort.session import Backend, Program, RunError, Session, rule_out_device
from graphopt.ort.threads import side_by_side

T = TypeVar("T")

_THREADED_ELEMENTS = 1 << 15


@dataclass(frozen=True)
class Slot:
    """An input of the region. Without a `domain` it is never drawn: only real values will do."""

    name: str
    domain: Domain | None
    shape_only: bool = False


@dataclass(frozen=True)
class RegionJob:
    """Both programs start with `outputs` outputs to compare.

    If the job `wants_shapes`, the new one has one more, with the shapes of its inner values.
    If it `is_local`, each output element of either side rests on a few nearby input elements.
    """

    old: Program
    new: Program
    outputs: int
    slots: Sequence[Slot]
    cases: Sequence[Case]
    rounding: Rounding
    terms: int
    backend: Backend
    seed: int
    wants_shapes: bool
    is_local: bool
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


@dataclass(frozen=True)
class _Agreement:
    """A probe that both sides passed. `excused` is a difference that the definitions lack."""

    error: float
    inner_shapes: list[Shape]
    excused: Failure | None = None


_Finding = _Agreement | Failure | str
"""What came of one probe. A string says why the old side has no answer to it."""


def check_region(job: RegionJob) -> RegionResult:
    try:
        prober = _Prober(job)
    except RunError as error:
        return RegionResult(obstacle=str(error))
    result = RegionResult()
    # A made-up case adds nothing to an earlier one with the same shapes.
    first_with = {case.shapes: case for case in reversed(job.cases)}
    cases = [c for c in job.cases if c.values is not None or first_with[c.shapes] is c]
    working: dict[tuple[Shape, ...], list[Shape]] = {}
    for case, finding in zip(cases, prober.each(prober.try_sizes, cases), strict=True):
        if not _note(result, finding):
            return result
        if isinstance(finding, _Agreement):
            working.setdefault(case.shapes, finding.inner_shapes)
    result.inner_shapes = {
        at: working[case.shapes] for at, case in enumerate(job.cases) if case.shapes in working
    }
    usable = [first_with[shapes] for shapes in working]
    probes = list(itertools.product(most_telling(usable) if prober.has_data else [], KINDS))
    for finding in prober.each(partial(prober.try_values, usable), probes):
        if not _note(result, finding):
            break
    return result


def _note(result: RegionResult, finding: _Finding) -> bool:
    """Enter `finding` in `result`. Returns whether there is any point in going on."""
    if isinstance(finding, Failure):
        result.failure = finding
    elif isinstance(finding, str):
        result.obstacle = finding
    else:
        result.probes += 1
        result.error = max(result.error, finding.error)
        if finding.excused:
            result.used_definitions = True
            result.is_inaccurate |= not finding.excused.is_near
    return result.failure is None


class _Prober:
    """Runs probes. Each has a seed of its own, so their order does not matter."""

    def __init__(self, job: RegionJob) -> None:
        self.has_data = any(slot.domain and not slot.shape_only for slot in job.slots)
        self._job = job
        self._old = Session(job.old, job.backend)
        self._slots = _with_observed_masks(job.slots, job.cases)
        self._is_drawable = all(slot.domain is not None for slot in job.slots)
        self._weight_sizes = {n for w in job.old.weights.values() for n in getattr(w, "shape", ())}
        self._seeds = (np.random.default_rng([job.seed, number]) for number in itertools.count())
        self._lanes = self._old.lanes if _is_worth_threads(job) else 1

    @cached_property
    def _new(self) -> Session:
        return Session(self._job.new, self._job.backend)

    def each(
        self, attempt: Callable[[T, Generator], _Finding], items: Sequence[T]
    ) -> Iterator[_Finding]:
        seeded = [(item, next(self._seeds)) for item in items]
        return side_by_side(lambda pair: attempt(*pair), seeded, self._lanes)

    def try_sizes(self, case: Case, rng: Generator) -> _Finding:
        """One probe for the sizes of `case`: the first that the old side can answer."""
        kinds = ["captured"] if case.values is not None else []
        kinds += ["signed", "positive", "zeros"] if self.has_data else ["signed"]
        finding = self._attempt_cheaply(self._stand_ins(case), case, kinds[0], rng)
        for kind in kinds[1:]:
            if isinstance(finding, str):
                finding = self._attempt(case, kind, rng)
        return finding

    def try_values(
        self, usable: Sequence[Case], probe: tuple[Case, str], rng: Generator
    ) -> _Finding:
        """One probe of a kind. Values matter here, and sizes do not."""
        case, kind = probe
        smaller = miniatures(case, self._weight_sizes) if self._is_drawable else []
        return self._attempt_cheaply([*smaller, *lighter(case, usable)], case, kind, rng)

    def _stand_ins(self, case: Case) -> list[Case]:
        """Smaller cases that say as much about sizes as `case` does."""
        job = self._job
        if job.wants_shapes or not self._is_drawable:
            return []
        if job.is_local:
            return list(filter(None, [cropped(case, self._weight_sizes)]))
        # The first case tries in full the sizes that all have in common.
        if case.values is None and case is not job.cases[0]:
            return miniatures(case, self._weight_sizes | varying_sizes(job.cases))
        return []

    def _attempt_cheaply(
        self, smaller: Sequence[Case], case: Case, kind: str, rng: Generator
    ) -> _Finding:
        """A smaller case can pass for `case`, but only `case` itself can fail."""
        for stand_in in smaller:
            if isinstance(finding := self._attempt(stand_in, kind, rng), _Agreement):
                return finding
        return self._attempt(case, kind, rng)

    def _attempt(self, case: Case, kind: str, rng: Generator) -> _Finding:
        job, feeds = self._job, self._feeds(case, kind, rng)
        try:
            expected = self._run(self._old, feeds)[0]
        except RunError as error:
            return str(error)
        if overflows(expected, kind):
            return "the inputs overflow"
        try:
            actual, shapes = self._run(self._new, feeds)
        except RunError as error:
            rule_out_device(error, job.new, job.backend, feeds)
            return Failure(kind, feeds, str(error))
        judge = self._judge(self._old, expected, actual, feeds)
        for _ in range(0 if job.backend.is_repeatable else SPREAD_TRIALS):
            if not judge.agrees:
                judge.allow_spread(self._run(self._new, feeds)[0])
        mismatch = judge.mismatch
        failure = Failure(kind, feeds, mismatch, judge.is_near) if mismatch else None
        if failure and not (failure.may_be_the_kernel and self._definitions_agree(feeds)):
            return failure
        return _Agreement(
            judge.error if kind in WELL_CONDITIONED else 0.0,
            split_shapes(*shapes) if shapes else [],
            failure,
        )

    def _feeds(self, case: Case, kind: str, rng: Generator) -> dict[str, Any]:
        feeds = {}
        for at, (slot, shape) in enumerate(zip(self._slots, case.shapes, strict=True)):
            pinned = slot.domain is None or slot.domain.is_size
            real = None if case.values is None else case.values[at]
            if slot.domain is None or (real is not None and (pinned or kind == "captured")):
                feeds[slot.name] = fetch(real)
            elif slot.shape_only and slot.domain.dtype != object:
                feeds[slot.name] = np.zeros(shape, slot.domain.dtype)
            else:
                feeds[slot.name] = draw(slot.domain, shape, kind, rng)
        return feeds

    def _run(self, session: Session, feeds: dict[str, Any]) -> tuple[list[Any], list[Any]]:
        """The outputs to compare, and the others. Random regions run twice, from their seeds."""
        job = self._job
        session.rewind()
        outputs = session.run(feeds)
        compared = outputs[: job.outputs]
        if job.old.random or job.new.random:
            compared += session.run(feeds)[: job.outputs]
        return compared, outputs[job.outputs :]

    def _judge(
        self, old: Session, expected: list[Any], actual: list[Any], feeds: dict[str, Any]
    ) -> Judge:
        judge = Judge(expected, actual, self._job.terms)
        if judge.agrees or self._job.rounding is Rounding.NONE:
            return judge
        # Sizes that are computed by way of floats have no near-ties to be excused.
        has_floats = any(map(is_float, [*expected, *(feeds.values() if self.has_data else ())]))
        for trial in range(JITTER_TRIALS if has_floats else 0):
            jitter = Jitter(self._job.rounding, trial)
            try:
                moved = self._run(old, jitter.of(feeds) | jitter.weights(old.program))[0]
            except RunError:
                continue
            if self.has_data or list(map(np.shape, moved)) == list(map(np.shape, expected)):
                judge.widen(moved)
            if judge.agrees:
                break
        return judge

    def _definitions_agree(self, feeds: dict[str, Any]) -> bool:
        if self._job.defined is None:
            return False
        try:
            old, new = (Session(program, self._job.backend) for program in self._job.defined)
            expected, actual = self._run(old, feeds)[0], self._run(new, feeds)[0]
        except RunError:
            return False
        return self._judge(old, expected, actual, feeds).agrees


def _is_worth_threads(job: RegionJob) -> bool:
    """Small runs are mostly Python, for which threads would only take turns."""
    is_large = job.old.is_large or any(case.elements > _THREADED_ELEMENTS for case in job.cases)
    return is_large and not job.new.random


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
