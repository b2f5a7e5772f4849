"""Latency, load time and size of models, measured side by side."""

import math
import os
import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from graphopt.base.errors import InputError, UncheckedError
from graphopt.base.options import Options, Samples, StrPath
from graphopt.check.checker import Checker
from graphopt.check.claim import Side
from graphopt.check.compare.reference import Reference
from graphopt.check.execute.context import Context
from graphopt.files.load import load
from graphopt.files.own_file import own_file
from graphopt.files.samples import read_samples
from graphopt.files.save import runnable_path, save, size_on_disk
from graphopt.graph.shapes import Shapes
from graphopt.interface.ports import fix_sizes
from graphopt.ort.arrays import Stored, fetch
from graphopt.ort.session import Backend, RunError
from graphopt.ort.timing_job import Contender, Entry, Timings, race, time_models
from graphopt.ort.worker import WORKER, WorkerError
from graphopt.plugins.registry import load_registry
from graphopt.run.spread import MIN_ROUNDS, Speedup, paired_speedup
from graphopt.runtimes.deployments import Runtimes
from graphopt.runtimes.process import Failure, RuntimeProcess

_SPARE_SECONDS_PER_MODEL = 1800


@dataclass(frozen=True)
class Latency:
    """One model's figures. Times are in seconds, and `speedup` is over the first model.

    `runtime` is the name and version of the one in which it ran, if `bench` was given any.
    With `is_generation`, a run is the generation of a batch of texts.
    """

    model: str
    median: float
    quartiles: tuple[float, float]
    speedup: Speedup | None
    load_time: float
    size: int
    shapes: dict[str, list[int]]
    runtime: str = ""
    is_generation: bool = False


@dataclass(frozen=True)
class Benchmark:
    provider: str
    threads: int
    rounds: int
    models: list[Latency]


def bench_models(
    models: Sequence[StrPath], options: Options, seconds: float, cuda_graph: bool = False
) -> Benchmark:
    """On CUDA the tensors stay on the device, and with `cuda_graph` each run is replayed as a CUDA
    graph. With `runtimes`, the models are timed in each of those instead."""
    inputs, dim, shape = options.inputs, options.dim, options.shape
    provider, threads = options.provider, options.threads
    _validate(models, threads, seconds, has_two_sources=inputs is not None and bool(dim or shape))
    if cuda_graph and provider != "cuda":
        raise InputError("--cuda-graph works only on CUDA; add --provider cuda")
    loaded = [load(path) for path in models]
    context = Context(provider, seed=0, custom_ops=options.custom_ops)
    with closing(context.scratch):
        if inputs is None:
            feeds = _made_up_feeds(loaded, dim, shape, context)
        else:
            feeds = _given_feeds(loaded, inputs, context)
        entries = [
            Entry(os.fspath(path), str(_runnable_file(model, context)), given)
            for path, model, given in zip(models, loaded, feeds, strict=True)
        ]
        if options.runtimes:
            races = _time_in_runtimes(entries, loaded, options, context, seconds)
        else:
            backend = Backend(
                context.provider, threads=threads, deployed=True, libraries=context.libraries
            )
            races = [("", _time(entries, replace(backend, captured=cuda_graph), seconds))]
    rows = [
        replace(_latency(entry, model, own, timings[0]), runtime=runtime)
        for runtime, timings in races
        for entry, model, own in zip(entries, loaded, timings, strict=True)
    ]
    rounds = min(len(timings[0].run_seconds) for _, timings in races)
    return Benchmark(context.provider, threads, rounds, rows)


def require_threads(threads: int) -> None:
    if threads < 1:
        raise InputError(f"--threads must be at least 1, not {threads}")


def _validate(
    models: Sequence[StrPath], threads: int, seconds: float, has_two_sources: bool
) -> None:
    if not models:
        raise InputError("there is nothing to time; name at least one model")
    require_threads(threads)
    if not 0 <= seconds < math.inf:
        raise InputError(f"--seconds must be 0 or more, not {seconds}")
    if has_two_sources:
        raise InputError("--inputs gives the sizes already; leave out --dim and --shape")


def _given_feeds(
    models: list[ir.Model], inputs: Samples, context: Context
) -> list[Mapping[str, Stored]]:
    source = inputs if isinstance(inputs, str | os.PathLike | Mapping) else list(inputs)
    first = read_samples(source, models[0])[0]  # Only it may have a processor beside it.
    samples = [first if _fits(first, it) else read_samples(source, it)[0] for it in models]
    return [{name: context.store(content) for name, content in feeds.items()} for feeds in samples]


def _made_up_feeds(
    models: list[ir.Model],
    dim: Mapping[str, int],
    shape: Mapping[str, Sequence[int]],
    context: Context,
) -> list[Mapping[str, Stored]]:
    """Inputs on which the first model runs. Only a model that they do not fit gets its own."""
    first = _find_feeds(models[0], dim, shape, context)
    others = [
        first if _fits(first, model) else _find_feeds(model, dim, shape, context)
        for model in models[1:]
    ]
    return [first, *others]


def _find_feeds(
    model: ir.Model, dim: Mapping[str, int], shape: Mapping[str, Sequence[int]], context: Context
) -> Mapping[str, Stored]:
    sized = load(model)
    fix_sizes(sized, dim, shape)
    reference = Reference(
        sized, own_file(None, sized, context.scratch), [], Checker(context)
    ).explored()
    if not reference.samples:
        raise InputError(reference.obstacle)
    return reference.feeds(reference.samples[0])


def _fits(feeds: Mapping[str, Stored], model: ir.Model) -> bool:
    with suppress(InputError):
        return bool(read_samples({name: fetch(stored) for name, stored in feeds.items()}, model))
    return False


def _runnable_file(model: ir.Model, context: Context) -> Path:
    if path := runnable_path(model):
        return path.absolute()
    binary = context.scratch.file(".onnx")
    save(model, binary)
    return binary


def _time(entries: list[Entry], backend: Backend, seconds: float) -> list[Timings]:
    limit = seconds + _SPARE_SECONDS_PER_MODEL * len(entries)
    try:
        return WORKER.call(limit, time_models, entries, backend, seconds, MIN_ROUNDS)
    except RunError as error:
        remedy = "give --inputs on which it runs, or a --provider that has its operators"
        if backend.captured and "graph capture" in str(error):
            remedy = "leave out --cuda-graph; optimizing for CUDA names what is in the way"
        raise InputError(f"ONNX Runtime cannot run {error}; {remedy}") from None
    except WorkerError as error:
        raise UncheckedError(f"the models could not be timed: {error}") from None


def _time_in_runtimes(
    entries: list[Entry], models: list[ir.Model], options: Options, context: Context, seconds: float
) -> list[tuple[str, list[Timings]]]:
    installations = load_registry(options.plugins).installations(options.runtimes)
    for runtime in (each.runtime for each in installations if not each.runtime.runs):
        raise InputError(f"{runtime.name} only builds models here, so it cannot time; leave it out")
    context.allow_time_for(Side.whole(models[0], Shapes(models[0])))

    def loaded(process: RuntimeProcess, entry: Entry, model: ir.Model) -> Contender:
        path, names = Path(entry.path), [value.name or "" for value in model.graph.outputs]
        process.seconds, start = context.time_limit, time.perf_counter()
        try:
            process.load(path, names)
            load_seconds = time.perf_counter() - start
            process.run(path, names, entry.feeds)
        except Failure as failure:
            raise UncheckedError(
                f"{process} cannot run {entry.label} ({failure}); `graphopt verify --runtime` "
                "names the node at fault"
            ) from None
        return Contender(partial(process.time, path), load_seconds)

    with Runtimes(installations, options, context.provider) as started:
        return [
            (str(it), race(list(map(partial(loaded, it), entries, models)), seconds, MIN_ROUNDS))
            for it in started.processes
        ]


def _latency(entry: Entry, model: ir.Model, own: Timings, baseline: Timings) -> Latency:
    lower, median, upper = statistics.quantiles(own.run_seconds, method="inclusive")
    return Latency(
        entry.label,
        median,
        (lower, upper),
        None if own is baseline else paired_speedup(baseline.run_seconds, own.run_seconds),
        own.load_seconds,
        size_on_disk(model),
        {name: list(item.shape) for name, item in entry.feeds.items() if hasattr(item, "shape")},
    )
