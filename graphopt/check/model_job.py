"""The jobs that run whole models, and large parts of them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graphopt.check.compare import JITTER_TRIALS, SPREAD_TRIALS, Allowance, Judge, overflows
from graphopt.check.judging import Failure, Jitter, Rounding
from graphopt.check.probes import WELL_CONDITIONED
from graphopt.ort.arrays import Feeds, Stored, fetch, size_of, store
from graphopt.ort.session import Backend, Program, RunError, Session, rule_out_device
from graphopt.ort.threads import side_by_side

_MAX_OUTPUT_BYTES = 2 << 30

_held: list[Session] = []


@dataclass(frozen=True)
class Sample:
    """Inputs on which the reference runs, and what it gave.

    `shapes` are those of its inner values, if they were surveyed. `allowance` is how far its
    outputs moved under jitter, if an earlier comparison had to find out.
    """

    kind: str
    feeds: Feeds
    outputs: Sequence[Stored]
    shapes: Stored = None
    allowance: Allowance | None = None


@dataclass(frozen=True)
class ModelJob:
    """`shaken` is the reference with its weights as inputs, so that they can be jittered.

    `outputs` are the positions of the candidate's, in the reference's order.
    """

    candidate: Program
    backend: Backend
    samples: Sequence[Sample]
    outputs: Sequence[int]
    shaken: Program
    rounding: Rounding
    terms: int

    def needs_more_room(self, sample: Sample, judge: Judge) -> bool:
        """An optimized run picks other kernels, so only a gross difference matters there."""
        if self.backend.optimized:
            return sample.kind in WELL_CONDITIONED and not judge.is_near
        return not judge.agrees


@dataclass(frozen=True)
class ModelResult:
    error: float = 0.0
    noise: float = 0.0
    failures: Sequence[Failure] = ()
    allowances: Sequence[Allowance] = ()


def run_each(
    program: Program, backend: Backend, feeds: Sequence[Feeds], scratch: Path
) -> list[list[Stored] | str]:
    """The outputs for each of `feeds`, or why the program fails on them."""
    return _run_all(Session(program, backend), [("", given) for given in feeds], scratch)


def try_inputs(
    program: Program, backend: Backend, tries: Sequence[tuple[str, Feeds]], scratch: Path
) -> list[list[Stored] | str]:
    """Like `run_each`, for probes of some kinds, in a session that is held until `release`."""
    if not _held or (_held[0].program.model, _held[0].backend) != (program.model, backend):
        release()
        _held.append(Session(program, backend))
    return _run_all(_held[0], tries, scratch)


def release() -> None:
    _held.clear()


def _run_all(
    session: Session, tries: Sequence[tuple[str, Feeds]], scratch: Path
) -> list[list[Stored] | str]:
    def run(probe: tuple[str, Feeds]) -> list[Any] | str:
        try:
            outputs = session.run(session.program.named(probe[1]))
        except RunError as error:
            return str(error)
        return "the inputs overflow" if overflows(outputs, probe[0]) else outputs

    results = side_by_side(run, tries, session.lanes)
    return [found if isinstance(found, str) else _stored(found, scratch) for found in results]


def _stored(outputs: Sequence[Any], scratch: Path) -> list[Stored]:
    if size_of(outputs) > _MAX_OUTPUT_BYTES:
        raise MemoryError
    return [store(output, scratch) for output in outputs]


def compare_models(job: ModelJob, scratch: Path) -> ModelResult:
    outputs = _candidate_outputs(job, scratch)
    if isinstance(outputs, Failure):
        return ModelResult(failures=[outputs])
    judges = []
    for sample, actual in zip(job.samples, outputs, strict=True):
        judges.append(Judge(list(map(fetch, sample.outputs)), list(map(fetch, actual)), job.terms))
        if sample.allowance is not None:
            judges[-1].allow(sample.allowance)
    if job.rounding is not Rounding.NONE and any(map(job.needs_more_room, job.samples, judges)):
        _widen(job, judges)
        if not job.backend.is_repeatable:
            _allow_spread(job, judges, scratch)
    pairs = list(zip(job.samples, judges, strict=True))
    natural = [judge for sample, judge in pairs if sample.kind == "given"] or judges[:1]
    return ModelResult(
        error=max(judge.error for judge in natural),
        noise=max(judge.noise for judge in natural),
        failures=[
            Failure(sample.kind, sample.feeds, mismatch, judge.is_near)
            for sample, judge in pairs
            if (mismatch := judge.mismatch)
        ],
        allowances=[judge.allowance for judge in judges],
    )


def _candidate_outputs(job: ModelJob, scratch: Path) -> list[list[Stored]] | Failure:
    program, feeds = job.candidate, [sample.feeds for sample in job.samples]
    try:
        results = run_each(program, job.backend, feeds, scratch)
    except RunError as error:
        results = [str(error)] * len(feeds)
    outputs = []
    for sample, found in zip(job.samples, results, strict=True):
        if isinstance(found, str):
            rule_out_device(found, program, job.backend, program.named(sample.feeds))
            return Failure(sample.kind, sample.feeds, found)
        outputs.append([found[at] for at in job.outputs])
    return outputs


def _allow_spread(job: ModelJob, judges: Sequence[Judge], scratch: Path) -> None:
    for _ in range(SPREAD_TRIALS):
        if not any(map(job.needs_more_room, job.samples, judges)):
            return
        if not isinstance(outputs := _candidate_outputs(job, scratch), Failure):
            for judge, again in zip(judges, outputs, strict=True):
                judge.allow_spread(list(map(fetch, again)))


def _widen(job: ModelJob, judges: Sequence[Judge]) -> None:
    try:
        session = Session(job.shaken, replace(job.backend, optimized=False))
    except RunError:
        return
    pairs = list(zip(job.samples, judges, strict=True))
    for trial in range(JITTER_TRIALS):
        if not (open_pairs := [pair for pair in pairs if job.needs_more_room(*pair)]):
            return
        if trial:
            session.rewind()
        # Random operators must draw for every sample, to stay in step with the reference.
        _shake(session, pairs if job.shaken.random else open_pairs, Jitter(job.rounding, trial))


def _shake(session: Session, pairs: Sequence[tuple[Sample, Judge]], jitter: Jitter) -> None:
    weights = jitter.weights(session.program)
    jittered = [(session.program.named(jitter.of(sample.feeds)), judge) for sample, judge in pairs]

    def widen(pair: tuple[Feeds, Judge]) -> None:
        with suppress(RunError):
            pair[1].widen(session.run({**weights, **pair[0]}))

    list(side_by_side(widen, jittered, session.lanes))
