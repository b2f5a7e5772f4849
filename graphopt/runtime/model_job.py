"""The jobs that run whole models, and large parts of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graphopt.runtime.arrays import Stored, fetch, size_of, store
from graphopt.runtime.compare import JITTER_TRIALS, SPREAD_TRIALS, Judge, overflows
from graphopt.runtime.judging import Failure, Jitter, Rounding
from graphopt.runtime.session import Backend, Program, RunError, Session, rule_out_device

Feeds = Mapping[str, Stored]

_MAX_OUTPUT_BYTES = 2 << 30

_held: list[Session] = []


@dataclass(frozen=True)
class Sample:
    """Inputs on which the reference runs, and what it gave."""

    kind: str
    feeds: Feeds
    outputs: Sequence[Stored]


@dataclass(frozen=True)
class ModelJob:
    """`shaken` is the reference with its weights as inputs, so that they can be jittered.

    `outputs` are the candidate's, in the reference's order. The names are those of the inputs.
    """

    candidate: Program
    candidate_names: Mapping[str, str] | None
    backend: Backend
    samples: Sequence[Sample]
    outputs: Sequence[int]
    shaken: Program
    shaken_names: Mapping[str, str]
    rounding: Rounding
    terms: int


@dataclass(frozen=True)
class ModelResult:
    error: float = 0.0
    noise: float = 0.0
    failures: Sequence[Failure] = ()


def renamed(feeds: Feeds, names: Mapping[str, str] | None) -> Feeds:
    return feeds if names is None else {names[name]: item for name, item in feeds.items()}


def run_each(
    program: Program, backend: Backend, feeds: Sequence[Feeds], scratch: Path
) -> list[list[Stored] | None]:
    """The outputs for each of `feeds`, or None where the program fails."""
    session = Session(program, backend)
    results: list[list[Stored] | None] = []
    for given in feeds:
        try:
            results.append(_stored(session.run(given), scratch))
        except RunError:
            results.append(None)
    return results


def try_inputs(
    program: Program, backend: Backend, kind: str, feeds: Feeds, scratch: Path
) -> list[Stored]:
    """Run `program` in a session that is held for the next try, until `release`."""
    if not _held or (_held[0].program.model, _held[0].backend) != (program.model, backend):
        release()
        _held.append(Session(program, backend))
    outputs = _held[0].run(feeds)
    if overflows(outputs, kind):
        raise RunError("the inputs overflow")
    return _stored(outputs, scratch)


def _stored(outputs: Sequence[Any], scratch: Path) -> list[Stored]:
    if size_of(outputs) > _MAX_OUTPUT_BYTES:
        raise MemoryError
    return [store(output, scratch) for output in outputs]


def release() -> None:
    _held.clear()


def compare_models(job: ModelJob, scratch: Path) -> ModelResult:
    outputs = _candidate_outputs(job, scratch)
    if isinstance(outputs, Failure):
        return ModelResult(failures=[outputs])
    judges = [
        Judge(list(map(fetch, sample.outputs)), list(map(fetch, actual)), job.terms)
        for sample, actual in zip(job.samples, outputs, strict=True)
    ]
    if job.rounding is not Rounding.NONE and not all(judge.agrees for judge in judges):
        _widen(job, judges)
        if not job.backend.is_repeatable:
            _allow_spread(job, judges, scratch)
    natural = [j for s, j in zip(job.samples, judges, strict=True) if s.kind == "given"] or judges[
        :1
    ]
    return ModelResult(
        error=max(judge.error for judge in natural),
        noise=max(judge.noise for judge in natural),
        failures=[
            Failure(sample.kind, sample.feeds, mismatch, judge.is_near)
            for sample, judge in zip(job.samples, judges, strict=True)
            if (mismatch := judge.mismatch)
        ],
    )


def _candidate_outputs(job: ModelJob, scratch: Path) -> list[list[Stored]] | Failure:
    session = None
    results = []
    for sample in job.samples:
        feeds = renamed(sample.feeds, job.candidate_names)
        try:
            session = session or Session(job.candidate, job.backend)
            outputs = session.run(feeds)
        except RunError as error:
            rule_out_device(error, job.candidate, job.backend, feeds)
            return Failure(sample.kind, sample.feeds, str(error))
        results.append([store(outputs[at], scratch) for at in job.outputs])
    return results


def _allow_spread(job: ModelJob, judges: Sequence[Judge], scratch: Path) -> None:
    for _ in range(SPREAD_TRIALS):
        if all(judge.agrees for judge in judges):
            return
        if not isinstance(outputs := _candidate_outputs(job, scratch), Failure):
            for judge, again in zip(judges, outputs, strict=True):
                judge.allow_spread(list(map(fetch, again)))


def _widen(job: ModelJob, judges: Sequence[Judge]) -> None:
    try:
        session = Session(job.shaken, replace(job.backend, optimized=False))
    except RunError:
        return
    for trial in range(JITTER_TRIALS):
        jitter = Jitter(job.rounding, trial)
        weights = jitter.weights(job.shaken)
        for sample, judge in zip(job.samples, judges, strict=True):
            # Random operators must draw for every sample, to stay in step with the reference.
            if not judge.agrees or job.shaken.random:
                feeds = renamed(jitter.of(sample.feeds), job.shaken_names)
                try:
                    judge.widen(session.run({**weights, **feeds}))
                except RunError:
                    continue
        del weights
        if all(judge.agrees for judge in judges):
            return
        session.rewind()
