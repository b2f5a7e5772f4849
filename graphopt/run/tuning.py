"""`--tune`: try each of a target's optional passes the other way, and keep what runs faster."""

import logging
from dataclasses import replace
from pathlib import Path

from graphopt.base.errors import InputError
from graphopt.base.options import Options
from graphopt.files.load import ModelSource
from graphopt.report.data import Report
from graphopt.run.latency import bench, require_threads
from graphopt.run.pipeline import Pipeline
from graphopt.run.spread import Speedup

log = logging.getLogger("graphopt")


class _Run:
    """A complete, checked run. Its file lasts as long as its pipeline."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.path, self.report = pipeline.run()

    def used(self, pass_name: str) -> bool:
        return any(r.committed and r.pass_name == pass_name for r in self.report.rewrites)


def tune(source: ModelSource, options: Options) -> tuple[Pipeline, Path, Report]:
    """The fastest run. A pass keeps its default unless the other choice wins beyond noise."""
    if options.inputs is None:
        raise InputError("--tune times the model at the sizes of real inputs; give --inputs")
    require_threads(options.threads)
    pipeline = Pipeline(source, options)
    names = _open_choices(pipeline)
    best, notes = _Run(pipeline), []
    for name in names:
        is_on = name in best.report.passes
        if is_on and not best.used(name):
            continue
        log.info("tuning: trying %s %s", "without" if is_on else "with", name)
        trial = _Run(Pipeline(source, _toggled(best.pipeline.options, name, is_on)))
        if is_on or trial.used(name):
            speedup = _speedup(best, trial, options)
            notes.append(_decision(name, is_on, speedup))
            best = trial if speedup.is_gain else best
    best.report.notes += notes or ["tuning found no optional pass that applies to this model"]
    return best.pipeline, best.path, best.report


def _open_choices(pipeline: Pipeline) -> list[str]:
    """The target's optional passes, but for those on which the user has decided."""
    options, target = pipeline.options, pipeline.plan.target
    if not target.tunable:
        able = [name for name, other in pipeline.registry.targets.items() if other.tunable]
        raise InputError(
            f"the target {target.name} has nothing to tune; use --target {' or '.join(able)}"
        )
    allowed = target.tunable if options.passes is None else options.passes
    decided = [*options.enable, *options.skip]
    return [name for name in target.tunable if name in allowed and name not in decided]


def _toggled(options: Options, name: str, is_on: bool) -> Options:
    if is_on:
        return replace(options, skip=[*options.skip, name])
    return replace(options, enable=[*options.enable, name])


def _speedup(best: _Run, trial: _Run, options: Options) -> Speedup:
    # A GPU that happens to be there for checking says nothing of where the model is deployed.
    provider = "cpu" if options.provider == "auto" else options.provider
    timed = bench(
        best.path,
        trial.path,
        inputs=options.inputs,
        provider=provider,
        threads=options.threads,
        custom_ops=options.custom_ops,
    )
    speedup = timed.models[1].speedup
    assert speedup is not None
    return speedup


def _decision(name: str, was_on: bool, speedup: Speedup) -> str:
    default, other = ("on", "off") if was_on else ("off", "on")
    choice = f"turned {name} {other}" if speedup.is_gain else f"left {name} {default}"
    return f"tuning {choice}: with it {other}, the model runs at {speedup}"
