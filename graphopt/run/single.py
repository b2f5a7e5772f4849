"""`optimize` and `verify` for one model."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import onnx

from graphopt.accuracy.budget import Budget
from graphopt.base.errors import CheckError, GraphoptError, UncheckedError
from graphopt.base.options import Options, StrPath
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
from graphopt.plugins.registry import load_registry
from graphopt.report.data import Report
from graphopt.run.closeness import verify_within
from graphopt.run.generation import Served
from graphopt.run.interface import Presented, SideFiles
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
        side_files: Sequence[SideFiles],
    ) -> None:
        self.report, self._timers, self._side_files = report, timers, side_files
        self._path, self._staging, self._origin = path, staging, origin

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The model with its weights in memory. `save` does not need it, whatever the size."""
        return to_proto(load(self._path))

    def save(self, path: StrPath) -> None:
        """Write the model as it was checked. An earlier file at `path` is whole at every moment."""
        target = Path(path)
        check_destination(self._origin, target)
        self._write(target)

    def _write(self, target: Path, data_path: Path | None = None) -> None:
        if data_path_of(self._path).exists():
            save(load(self._path), target, data_path=data_path)
            return
        with atomic.explaining_failure(target), atomic.draft_for(target) as draft:
            atomic.copy_to_draft(self._path, draft)
            with atomic.writing_alone(target):
                atomic.publish(draft, target)


def optimize_model(model: ModelSource, settings: Options) -> Result:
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
    origin, side_files = Origin.of(pipeline.original), pipeline.presented.side_files
    return Result(path, report, pipeline.staging, origin, timers, side_files)


def verify_model(a: ModelSource, b: ModelSource, settings: Options) -> Evidence:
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
        if settings.is_lossy:
            comparison = verify_within(reference, side, budget)
        elif (served := Served(reference, settings)).applies_to(side):
            comparison = served.compare(side, math.inf)
        else:
            comparison = verify_equal(reference, side)
        if comparison.verdict is not Verdict.REJECTED:
            limits = budget if settings.is_lossy else None
            comparison = verify_deployed(comparison, runtimes, reference, side, limits)
        return replace(comparison, notes=(*comparison.notes, *registry.problems))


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
