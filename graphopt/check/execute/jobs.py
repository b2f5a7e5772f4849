"""What the worker does for a check: run the old side, compare the new one, and measure rounding.

Like `probes` and `tolerance`, this imports no onnx, so that the worker stays small.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from graphopt.check.compare.tolerance import Judge, Mismatch
from graphopt.check.inputs.domains import Domain
from graphopt.check.inputs.probes import EXTREME, Fallbacks, Probe
from graphopt.ort.arrays import Feeds, Stored, fetch, size_of, store
from graphopt.ort.session import Backend, Program, RunError, Session, rule_out_device
from graphopt.ort.threads import side_by_side

SLACK, NOISE_SEED = "slack", "noise_seed"
"""Inputs of a perturbed program: whether exact operands move too, and what picks the noise."""

NOISE_SEEDS = np.linspace(1.13, 2.87, 12).tolist()
_MAX_OUTPUT_BYTES = 2 << 30

T = TypeVar("T")


@dataclass(frozen=True)
class Setup:
    """What all jobs of one check share. `outputs` and `growth` are the old side's."""

    backend: Backend
    domains: Mapping[str, Domain]
    outputs: int
    scratch: Path
    growth: float = 1.0
    is_composed: bool = False


@dataclass(frozen=True)
class Sample:
    """A probe on which the old side runs, and what it gave. `refused` were tried before it.

    perturbed: what it gave when it rounded otherwise, each time with slack or without.
    """

    probe: Probe
    outputs: Sequence[Stored]
    refused: int = 0
    perturbed: Sequence[tuple[bool, Sequence[Stored]]] = ()


@dataclass(frozen=True)
class Refusal:
    """Why the old side runs on none of some fallbacks. `probe` is the first of them.

    is_by_chance: it crashed, or ran out of time or memory, as it might not on another day.
    """

    probe: Probe
    reason: str
    is_by_chance: bool = False


Answers = Mapping[bytes, Sample | Refusal]
"""By the digest of the fallbacks that were tried."""


@dataclass(frozen=True)
class Finding:
    """What the new side made of a sample. Outputs are kept only where there is a `problem`.

    The figures are those of `Judge`.
    """

    sample: Sample
    problem: Mismatch | str | None = None
    actual: Sequence[Stored] = ()
    error: float = 0.0
    overflowed: bool = False
    noise: float | None = None
    is_inconclusive: bool = False
    is_composed: bool = False
    blank: Mapping[int, int] = field(default_factory=dict)


def answer(old: Program, setup: Setup, plan: Sequence[Fallbacks]) -> Iterator[Sample | Refusal]:
    yield from _answers(old, setup, plan, lambda sample, _: _stored(sample, setup))


def compare(new: Program, setup: Setup, samples: Sequence[Sample]) -> Iterator[Finding]:
    side = _NewSide(new, setup)
    yield from side_by_side(side.judge, samples, side.concurrency)


def answer_and_compare(
    old: Program, new: Program, setup: Setup, plan: Sequence[Fallbacks]
) -> Iterator[Finding | Refusal]:
    """Both steps at once, for sides that are small enough to be open together."""
    side = _NewSide(new, setup, setup.scratch)
    setup = replace(setup, backend=replace(setup.backend, concurrency=side.concurrency))
    yield from _answers(old, setup, plan, side.judge)


def _answers(
    old: Program, setup: Setup, plan: Sequence[Fallbacks], then: Callable[[Sample, Feeds], T]
) -> Iterator[T | Refusal]:
    session = Session(old, setup.backend, setup.scratch)
    if old.random:
        # A run that failed has used up random numbers, which the other side will not.
        found = list(_in_order(session, setup, plan, lambda sample, _: sample))
        if any(isinstance(each, Refusal) or each.refused for each in found):
            session.rewind()
            found = [
                _first_answer(session, setup, [f.probe])[0] if isinstance(f, Sample) else f
                for f in found
            ]
        for each in found:
            yield then(each, each.probe.feeds(setup.domains)) if isinstance(each, Sample) else each
    else:
        yield from _in_order(session, setup, plan, then)


def _in_order(
    session: Session, setup: Setup, plan: Sequence[Fallbacks], then: Callable[[Sample, Feeds], T]
) -> Iterator[T | Refusal]:
    def answered(fallbacks: Fallbacks) -> T | Refusal:
        found, feeds = _first_answer(session, setup, fallbacks)
        return then(found, feeds) if isinstance(found, Sample) else found

    answers = side_by_side(answered, filter(_may_overlap, plan), session.concurrency)
    last: T | Refusal | None = None
    for fallbacks in plan:
        if not fallbacks[0].carried:
            last = next(answers) if _may_overlap(fallbacks) else answered(fallbacks)
        elif isinstance(last, Sample):
            last = answered([_continuing(probe, last, setup) for probe in fallbacks])
        else:
            last = Refusal(fallbacks[0], "the step before it failed")
        yield last


def _may_overlap(fallbacks: Fallbacks) -> bool:
    """Empty inputs are what crashes kernels, and a crash in company has to be repeated alone."""
    return not (fallbacks[0].carried or fallbacks[0].is_empty)


def _first_answer(
    session: Session, setup: Setup, fallbacks: Fallbacks
) -> tuple[Sample | Refusal, Feeds]:
    reasons = []
    for probe in fallbacks:
        feeds = probe.feeds(setup.domains)
        try:
            outputs = session.run(session.program.named(feeds))
        except RunError as error:
            reasons.append(str(error))
            continue
        if size_of(outputs) > _MAX_OUTPUT_BYTES:
            raise MemoryError
        return Sample(probe, outputs, len(reasons)), feeds
    return Refusal(fallbacks[0], reasons[0]), {}


def _continuing(probe: Probe, before: Sample, setup: Setup) -> Probe:
    carried = {name: store(before.outputs[at], setup.scratch) for name, at in probe.carried.items()}
    return replace(probe, fixed={**probe.fixed, **carried}, carried={})


def _stored(sample: Sample, setup: Setup) -> Sample:
    return replace(sample, outputs=_kept(sample.outputs, setup))


def _kept(outputs: Sequence[Any], setup: Setup) -> list[Stored]:
    return [store(output, setup.scratch) for output in outputs]


class _NewSide:
    def __init__(self, program: Program, setup: Setup, owner: object = None) -> None:
        self._program, self._setup = program, setup
        self._session: Session | RunError
        try:
            self._session = Session(program, setup.backend, owner)
        except RunError as error:
            self._session = error

    @property
    def concurrency(self) -> int:
        return self._session.concurrency if isinstance(self._session, Session) else 1

    def judge(self, sample: Sample, feeds: Feeds | None = None) -> Finding:
        setup, bare = self._setup, replace(sample, outputs=(), perturbed=())
        if isinstance(self._session, RunError):
            return Finding(bare, f"it does not load: {self._session}")
        feeds = self._program.named(feeds or sample.probe.feeds(setup.domains))
        try:
            actual = self._session.run(feeds)
        except RunError as error:
            rule_out_device(error, self._program, setup.backend, feeds)
            return Finding(bare, str(error))
        judge = _judge(sample, actual, setup)
        if _is_settled(judge, setup):
            return _finding(bare, (), judge, setup)
        if setup.is_composed and judge.is_negligible:
            return replace(_finding(bare, (), judge, setup), problem=None, is_composed=True)
        return _finding(_stored(sample, setup), _kept(actual, setup), judge, setup)


def _judge(sample: Sample, actual: Sequence[Stored], setup: Setup) -> Judge:
    expected, actual = (
        list(map(fetch, each[: setup.outputs])) for each in (sample.outputs, actual)
    )
    judge = Judge(expected, actual, setup.growth, sample.probe.kind in EXTREME)
    for has_slack, outputs in sample.perturbed:
        if not (has_slack and judge.is_visible):
            judge.widen(list(map(fetch, outputs)))
    return judge


def _is_settled(judge: Judge, setup: Setup) -> bool:
    """Where the original is chaotic, verified rewrites are not blamed: the probe tells nothing."""
    return judge.agrees or (setup.is_composed and judge.is_chaotic)


def _finding(sample: Sample, actual: Sequence[Stored], judge: Judge, setup: Setup) -> Finding:
    problem = None if _is_settled(judge, setup) else judge.mismatch
    figures = judge.error, judge.overflowed, judge.noise, not problem and judge.is_inconclusive
    return Finding(sample, problem, actual, *figures, blank=judge.blank)


def measure_rounding(
    perturbed: Program,
    seeds: Sequence[float],
    keep: bool,
    setup: Setup,
    findings: Sequence[Finding],
) -> Iterator[list[Finding]]:
    """`findings`, with the mismatches judged again by how far the `perturbed` old side moves.

    With `keep`, its runs go into their samples, so that no later comparison has to repeat them.
    A visible difference gets no slack: the old side's own rounding has to explain it. An empty list
    comes after every run before that, so that each has the time limit to itself.
    """
    session = Session(perturbed, replace(setup.backend, concurrency=1), setup.scratch)

    def run(feeds: Feeds, seed: float, slack: bool) -> list[Any]:
        settings = {SLACK: np.array(slack), NOISE_SEED: np.array(seed, np.float32)}
        return session.run({**perturbed.named(feeds), **settings})

    results = list(findings)
    for at, finding in enumerate(findings):
        if not isinstance(finding.problem, Mismatch):
            continue
        sample, probe = finding.sample, finding.sample.probe
        judge, feeds = _judge(sample, finding.actual, setup), probe.feeds(setup.domains)
        has_slack = not judge.is_visible
        for seed in seeds:
            with suppress(RunError):
                session.rewind()
                # Random operators must draw for every probe, to stay in step.
                for earlier in findings[:at] if perturbed.random else ():
                    run(earlier.sample.probe.feeds(setup.domains), seed, False)
                judge.widen(outputs := run(feeds, seed, has_slack))
                if keep:
                    kept = has_slack, _kept(outputs, setup)
                    sample = replace(sample, perturbed=[*sample.perturbed, kept])
            yield []
            if _is_settled(judge, setup):
                break
        results[at] = _finding(sample, finding.actual, judge, setup)
        may_be_exempt = probe.is_empty or probe.is_miniature or setup.backend.provider != "cpu"
        if results[at].problem and not may_be_exempt:
            break
    yield results
