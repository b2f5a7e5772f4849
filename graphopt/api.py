"""`optimize` and `verify`."""

import gc
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import onnx

from graphopt.accuracy.budget import Budget
from graphopt.base.errors import CheckError, GraphoptError, UncheckedError
from graphopt.base.options import Options, Role, StrPath, options_for
from graphopt.check.checker import Checker
from graphopt.check.claim import Side
from graphopt.check.compare.reference import Reference
from graphopt.check.evidence import Evidence, Outcome, Verdict
from graphopt.check.execute.context import Context
from graphopt.check.reproducer import clear_stale
from graphopt.files import atomic
from graphopt.files.external import Origin
from graphopt.files.load import ModelSource, load
from graphopt.files.own_file import own_file
from graphopt.files.save import check_destination, data_path_of, save, to_proto
from graphopt.files.scratch import Scratch
from graphopt.graph.shapes import Shapes
from graphopt.interface.ports import calling_differences
from graphopt.ort.worker import WORKER
from graphopt.plugins.registry import load_registry
from graphopt.report.data import Report
from graphopt.run.closeness import verify_within
from graphopt.run.interface import Presented
from graphopt.run.pipeline import Pipeline
from graphopt.run.spread import Speedup
from graphopt.run.tuning import speedup_between, tune
from graphopt.run.verification import verify_equal
from graphopt.runtimes.deployments import Runtimes, verify_deployed

_BRIEF_SECONDS = 1.0


class Result:
    """An optimized model and the report of how it was checked."""

    def __init__(
        self,
        path: Path,
        report: Report,
        staging: Scratch,
        origin: Origin,
        timers: Mapping[str, Callable[[], Speedup]],
    ) -> None:
        self.report, self._timers = report, timers
        self._path, self._staging, self._origin = path, staging, origin

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The model with its weights in memory. `save` does not need it, whatever the size."""
        return to_proto(load(self._path))

    def save(self, path: StrPath) -> None:
        """Write the model as it was checked. An earlier file at `path` is whole at every moment."""
        target = Path(path)
        check_destination(self._origin, target)
        if data_path_of(self._path).exists():
            save(load(self._path), target)
            return
        with atomic.explaining_failure(target), atomic.draft_for(target) as draft:
            atomic.copy_to_draft(self._path, draft)
            with atomic.writing_alone(target):
                atomic.publish(draft, target)


@contextmanager
def _few_collections() -> Iterator[None]:
    """A graph is many objects that all stay alive, and Python would scan them again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], 200_000), *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_few_collections()
def optimize(model: ModelSource, **options: Any) -> Result:
    """Optimize a model, given as a path or an `onnx.ModelProto`, which is left as it is.

    The options are those of `graphopt optimize`. Raises a `GraphoptError` for bad input, and under
    `strict` for anything that was rejected or could not be checked; the error has the `report`.
    """
    settings = Options(**options)
    WORKER.start()
    if settings.tune:
        pipeline, path, report = tune(model, settings)
    else:
        pipeline = Pipeline(model, settings)
        path, report = pipeline.run()
    if settings.reproducers is not None:
        clear_stale(settings.reproducers, {record.reproducer for record in report.rewrites})
    if settings.strict and (error := _strict_error(report)):
        error.report = report
        raise error
    original, sample = pipeline.original_file, pipeline.first_sample

    def timer(*runtimes: str) -> Speedup:
        asked = replace(settings, runtimes=runtimes)
        return speedup_between(original(), path, sample, asked, "cpu", _BRIEF_SECONDS)

    timers: dict[str, Callable[[], Speedup]] = {}
    if sample is not None and pipeline.plan.target.provider == "cpu":
        timers[""] = timer
    for installation, check in zip(pipeline.started, report.runtimes, strict=True):
        if check.verdict is Outcome.VERIFIED and not check.original_fault:
            timers[f"{check.name} {check.version}"] = partial(timer, str(installation))
    return Result(path, report, pipeline.staging, Origin.of(pipeline.original), timers)


@_few_collections()
def verify(a: ModelSource, b: ModelSource, **options: Any) -> Evidence:
    """Check that `b` computes what `a` does. The answer is true only if that was verified.

    The options are those of `graphopt verify`. With a budget, such as `min_sqnr`, the outputs have
    to meet that, and need not be equal. With options that change the interface, `b` is compared
    with `a` as `optimize` would present it.
    """
    inspect.signature(verify).bind(a, b, **options)
    settings = Options(**options)
    WORKER.start()
    original, other = load(a), load(b)
    registry = load_registry(settings.plugins)
    context = Context(settings.provider, settings.seed, registry.definitions, settings.custom_ops)
    runtimes = Runtimes(registry.installations(settings.runtimes), settings)
    with closing(context.scratch), runtimes:
        presented = Presented(original, settings, registry, context)
        original, given = presented.model, presented.samples(settings.inputs)
        budget = Budget.of(settings, [value.name or "" for value in original.graph.outputs])
        if differences := calling_differences(original, other):
            return Evidence(Verdict.REJECTED, context.provider, "; ".join(differences))
        path = own_file(None if presented.is_edited else a, original, context.scratch)
        reference = Reference(original, path, given, Checker(context)).explored()
        side = Side.whole(other, Shapes(other), own_file(b, other, context.scratch))
        if not settings.is_lossy:
            comparison = verify_equal(reference, side)
        else:
            comparison = verify_within(reference, side, budget)
        if comparison.verdict is not Verdict.REJECTED:
            limits = budget if settings.is_lossy else None
            comparison = verify_deployed(comparison, runtimes, reference, side, limits)
        return replace(comparison, notes=(*comparison.notes, *registry.problems))


def _with_options(signature: inspect.Signature, role: Role) -> inspect.Signature:
    *models, _ = signature.parameters.values()
    keywords = map(inspect.signature(Options).parameters.__getitem__, options_for(role))
    return signature.replace(parameters=[*models, *keywords])


verify.__signature__ = _with_options(inspect.signature(verify), Role.VERIFY)  # type: ignore[attr-defined]


def _strict_error(report: Report) -> GraphoptError | None:
    remedy = "skip that pass, or leave out --strict"
    if report.problems:
        return CheckError(f"{report.problems[0]}; fix that, or leave out --strict")
    for verdict, kind in ((Verdict.REJECTED, CheckError), (Verdict.UNCHECKED, UncheckedError)):
        for record in report.rewrites:
            if record.verdict is verdict and record.reason:
                where = f" (see {record.reproducer})" if record.reproducer else ""
                return kind(
                    f"a rewrite of {record.pass_name} was {verdict}: {record.reason}{where}; "
                    f"{remedy}"
                )
    if not report.model_check:
        return UncheckedError(f"the whole model was not checked: {report.model_check.reason}")
    return None
