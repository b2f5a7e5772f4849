"""`bench` for an `Ensemble`: each model, and generation as a whole."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter

from graphopt.base.errors import InputError
from graphopt.base.options import StrPath
from graphopt.files.model_folder import is_folder, models_in
from graphopt.files.samples import is_raw, read_samples
from graphopt.folder.ensemble import Ensemble, Workload
from graphopt.folder.members import Member
from graphopt.ort.arrays import shapes_of
from graphopt.ort.session import RunError
from graphopt.ort.timing_job import Contender, Timings, race
from graphopt.run.latency import Benchmark, Latency, bench_models
from graphopt.run.spread import MIN_ROUNDS, Speedup, paired_speedup

_BRIEF_SECONDS = 2.0


def bench_ensemble(
    ensemble: Ensemble, sources: Sequence[StrPath], seconds: float, cuda_graph: bool
) -> Benchmark:
    """Each of `sources` has to have the models of the first."""
    sides = [_counterparts(ensemble, Path(source)) for source in sources]
    timed = []
    for member in ensemble.members:
        own = ensemble.options(member)
        if own.inputs is not None and is_raw(own.inputs):
            own = replace(own, inputs=read_samples(own.inputs, member.model, options=own)[0])
        timed.append(bench_models([side[member] for side in sides], own, seconds, cuda_graph))
    rows = [row for each in timed for row in each.models]
    sizes = {row.model: row.size for row in rows}
    for workload in () if own.runtimes else ensemble.judged:
        timings = _generation_times(workload, sides, timed[0].threads, seconds)
        shapes = {name: list(shape) for name, shape in shapes_of(workload.prompts[0]).items()}
        for source, side, own_times in zip(sources, sides, timings, strict=True):
            runs, first = own_times.run_seconds, timings[0].run_seconds
            lower, median, upper = statistics.quantiles(runs, method="inclusive")
            speedup = None if runs is first else paired_speedup(first, runs)
            size = sum(sizes[str(side[each])] for each in workload.chain.members if each in side)
            label = f"{source}, generating with {workload.chain.later.name}"
            figures = median, (lower, upper), speedup, own_times.load_seconds, size, shapes
            rows.append(Latency(label, *figures, is_generation=True))
    return replace(timed[0], rounds=min(each.rounds for each in timed), models=rows)


def generation_speedup(workload: Workload, paths: Mapping[Member, Path], threads: int) -> Speedup:
    before, after = _generation_times(workload, [{}, paths], threads, _BRIEF_SECONDS)
    return paired_speedup(before.run_seconds, after.run_seconds)


def _counterparts(ensemble: Ensemble, source: Path) -> dict[Member, Path]:
    if is_folder(source) == ensemble.is_lone:
        raise InputError(f"{source} cannot be timed beside the first; name only folders, or models")
    if ensemble.is_lone:
        return {ensemble.members[0]: source}
    files = models_in(source)
    for member in (member for member in ensemble.members if member.name not in files):
        raise InputError(f"{source} has no model {member.name}; name folders with the same models")
    return {member: files[member.name] for member in ensemble.members}


def _generation_times(
    workload: Workload, sides: Sequence[Mapping[Member, Path]], threads: int, seconds: float
) -> list[Timings]:
    """All take the original's tokens for the first prompt, so that they do the same work."""
    generating, [recording, *_] = workload.generating, workload.recordings
    contenders = []
    with ExitStack() as stack:
        for side in sides:
            generator = stack.enter_context(generating.generator(side, threads))
            job = partial(generator.time, recording.prompt, recording.generated.tokens)
            timer: Callable[[int], float] = partial(generating.context.call, job)
            start = perf_counter()
            try:
                timer(1)
            except RunError as error:
                raise InputError(f"generation fails ({error}); time the models alone") from None
            with_loading = perf_counter() - start
            contenders.append(Contender(timer, max(with_loading - timer(1), 0)))
        return race(contenders, seconds, MIN_ROUNDS)
