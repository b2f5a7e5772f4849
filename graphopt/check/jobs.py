"""What the worker does for a check: run the old side, compare the new one, and measure rounding.

Like `probes` and `tolerance`, this imports no onnx, so that the worker stays small.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphopt.check.probes import EXTREME, Domain, Probe, Quest
from graphopt.check.tolerance import Judge, Mismatch
from graphopt.ort.arrays import Stored, fetch, size_of, store
from graphopt.ort.session import Backend, Program, RunError, Session, rule_out_device
from graphopt.ort.threads import side_by_side

SLACK, SPIN = "slack", "spin"
"""Inputs of a shaken program: whether exact operands move too, and what picks the noise."""

_SPINS = np.linspace(1.13, 2.87, 12).tolist()
_MAX_OUTPUT_BYTES = 2 << 30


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
    """A probe on which the old side runs, and what it gave. `refused` were tried before it."""

    probe: Probe
    outputs: Sequence[Stored]
    refused: int = 0


@dataclass(frozen=True)
class Refusal:
    """Why the old side runs on no probe of a quest. `probe` is the first of them."""

    probe: Probe
    reason: str


@dataclass(frozen=True)
class Finding:
    """What the new side made of a sample. Outputs are kept only where there is a `problem`.

    noise: how far rounding moves the old side, if that had to be measured.
    is_muddy: the sides differ visibly, and rounding alone moves the old side as far.
    """

    sample: Sample
    problem: Mismatch | str | None = None
    actual: Sequence[Stored] = ()
    error: float = 0.0
    overflowed: bool = False
    is_composed: bool = False
    noise: float | None = None
    is_muddy: bool = False


def answer(old: Program, setup: Setup, quests: Sequence[Quest]) -> Iterator[Sample | Refusal]:
    for found in _answers(old, setup, quests):
        yield _stored(found, setup) if isinstance(found, Sample) else found


def _answers(old: Program, setup: Setup, quests: Sequence[Quest]) -> Iterator[Sample | Refusal]:
    session = Session.kept(old, setup.backend, setup.scratch)

    def first_answer(quest: Quest, before: Sample | Refusal | None = None) -> Sample | Refusal:
        reasons = []
        for probe in quest:
            if probe.carried:
                if not isinstance(before, Sample):
                    break
                probe = _continuing(probe, before, setup)
            try:
                outputs = session.run(old.named(probe.feeds(setup.domains)))
            except RunError as error:
                reasons.append(str(error))
                continue
            if size_of(outputs) > _MAX_OUTPUT_BYTES:
                raise MemoryError
            return Sample(probe, outputs, len(reasons))
        return Refusal(quest[0], reasons[0] if reasons else "the step before it failed")

    def in_order() -> Iterator[Sample | Refusal]:
        apart = [quest for quest in quests if not quest[0].carried]
        answers, last = side_by_side(first_answer, apart, session.lanes), None
        for quest in quests:
            yield (last := first_answer(quest, last) if quest[0].carried else next(answers))

    if not old.random:
        yield from in_order()
        return
    # A run that failed has used up random numbers, which the other side will not.
    found = list(in_order())
    if any(isinstance(each, Refusal) or each.refused for each in found):
        session.rewind()
        found = [first_answer([f.probe]) if isinstance(f, Sample) else f for f in found]
    yield from found


def _continuing(probe: Probe, before: Sample, setup: Setup) -> Probe:
    carried = {name: store(before.outputs[at], setup.scratch) for name, at in probe.carried.items()}
    return replace(probe, fixed={**probe.fixed, **carried}, carried={})


def _stored(sample: Sample, setup: Setup) -> Sample:
    return replace(sample, outputs=[store(output, setup.scratch) for output in sample.outputs])


def compare(new: Program, setup: Setup, samples: Sequence[Sample]) -> Iterator[Finding]:
    yield from side_by_side(*_comparing(new, setup, samples))


def answer_and_compare(
    old: Program, new: Program, setup: Setup, quests: Sequence[Quest]
) -> Iterator[Finding | Refusal]:
    """Both steps at once, for sides that are small enough to be open together."""
    judged, _, _ = _comparing(new, setup, ())
    for found in _answers(old, setup, quests):
        yield judged(found) if isinstance(found, Sample) else found


def _comparing(new: Program, setup: Setup, samples: Sequence[Sample]) -> tuple[Any, Any, int]:
    try:
        session = Session(new, setup.backend)
    except RunError as error:
        reason = f"it does not load: {error}"
        return lambda sample: Finding(replace(sample, outputs=()), reason), samples, 1

    def judged(sample: Sample) -> Finding:
        feeds, bare = new.named(sample.probe.feeds(setup.domains)), replace(sample, outputs=())
        try:
            actual = session.run(feeds)
        except RunError as error:
            rule_out_device(error, new, setup.backend, feeds)
            return Finding(bare, str(error))
        judge = _judge(sample, actual, setup)
        finding = Finding(bare, judge.mismatch, (), judge.error, judge.overflowed)
        if judge.agrees:
            return finding
        if setup.is_composed and judge.is_faint:
            return replace(finding, problem=None, is_composed=True)
        kept = [store(output, setup.scratch) for output in actual]
        return replace(finding, sample=_stored(sample, setup), actual=kept)

    return judged, samples, session.lanes


def _judge(sample: Sample, actual: Sequence[Stored], setup: Setup) -> Judge:
    expected = list(map(fetch, sample.outputs[: setup.outputs]))
    return Judge(expected, list(map(fetch, actual)), setup.growth, sample.probe.kind in EXTREME)


def measure_rounding(
    shaken: Program, setup: Setup, findings: Sequence[Finding]
) -> Iterator[list[Finding]]:
    """`findings`, with the mismatches judged again by how far the `shaken` old side moves.

    A visible difference gets no slack: the old side's own rounding has to explain it. An empty list
    comes after every run before that, so that each has the time limit to itself.
    """
    session = Session(shaken, replace(setup.backend, lanes=1))

    def run(finding: Finding, spin: float, slack: bool) -> list[Any]:
        feeds = shaken.named(finding.sample.probe.feeds(setup.domains))
        return session.run({**feeds, SLACK: np.array(slack), SPIN: np.array(spin, np.float32)})

    results = list(findings)
    for at, finding in enumerate(findings):
        if not isinstance(finding.problem, Mismatch):
            continue
        judge, probe = _judge(finding.sample, finding.actual, setup), finding.sample.probe
        is_visible = judge.is_visible
        for spin in _SPINS:
            with suppress(RunError):
                session.rewind()
                # Random operators must draw for every probe, to stay in step.
                for earlier in findings[:at] if shaken.random else ():
                    run(earlier, spin, False)
                judge.widen(run(finding, spin, not is_visible))
            yield []
            if judge.agrees:
                break
        results[at] = replace(
            finding, problem=judge.mismatch, noise=judge.noise, is_muddy=judge.agrees and is_visible
        )
        may_be_exempt = probe.is_empty or probe.is_miniature or setup.backend.provider != "cpu"
        if not (judge.agrees or may_be_exempt):
            break
    yield results
