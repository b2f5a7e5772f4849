"""`--tune`: try each pass the other way, and keep what runs faster."""

import filecmp
import logging
from dataclasses import replace
from pathlib import Path

from graphopt.base.errors import InputError
from graphopt.base.options import Options, Samples
from graphopt.files.load import ModelSource
from graphopt.report.data import Report
from graphopt.rewrite.rule import Phase
from graphopt.run.latency import bench_models, require_threads
from graphopt.run.pipeline import Pipeline
from graphopt.run.spread import Speedup

log = logging.getLogger("graphopt")


_SECONDS = 3.0


class _Run:
    """A complete, checked run. Its file lasts as long as its pipeline."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.path, self.report = pipeline.run()

    def used(self, pass_name: str) -> bool:
        return any(r.committed and r.pass_name == pass_name for r in self.report.rewrites)

    def speedup(self, before: Path, after: Path) -> Speedup:
        options, sample = self.pipeline.options, self.pipeline.first_sample
        assert sample is not None
        # A GPU that happens to be there for checking says nothing of where the model is deployed.
        provider = options.provider.replace("auto", self.pipeline.plan.target.provider or "cpu")
        timed = [str(each) for each in self.pipeline.started if each.runtime.runs][:1]
        return speedup_between(before, after, sample, replace(options, runtimes=timed), provider)


def tune(source: ModelSource, options: Options) -> tuple[Pipeline, Path, Report]:
    """The fastest run. A pass keeps its default unless the other choice wins beyond noise."""
    if options.inputs is None:
        raise InputError("--tune times the model at the sizes of real inputs; give --inputs")
    require_threads(options.threads)
    best, notes = _Run(Pipeline(source, options)), []
    for name in _open_choices(best.pipeline):
        is_on = name in best.report.passes
        if is_on and not best.used(name):
            continue
        log.info("tuning: trying %s %s", "without" if is_on else "with", name)
        trial = _Run(Pipeline(source, _toggled(best.pipeline.options, name, is_on)))
        if (is_on or trial.used(name)) and not filecmp.cmp(best.path, trial.path, shallow=False):
            speedup = best.speedup(best.path, trial.path)
            notes.append(_decision(name, is_on, speedup))
            best = trial if speedup.is_gain else best
    overall = best.speedup(best.pipeline.original_file(), best.path)
    if overall.is_loss and any(record.committed for record in best.report.rewrites):
        notes.append(
            f"tuning left the model as it was: at best it ran at {overall} of the original"
        )
        bare = replace(options, skip=list(best.pipeline.registry.passes))
        best = _Run(
            Pipeline(source, replace(bare, opset=options.opset or best.report.before.opset))
        )
    else:
        notes.insert(0, f"after tuning, the model runs at {overall} of the original's speed")
    best.report.notes += notes
    return best.pipeline, best.path, best.report


def _open_choices(pipeline: Pipeline) -> list[str]:
    """The target's optional passes and then all others, but for those that the user decided on."""
    options, plan = pipeline.options, pipeline.plan
    exact = [found.name for found in reversed(plan.passes) if found.phase is not Phase.QUANTIZE]
    optional = [name for name in plan.target.tunable if options.passes is None or name in exact]
    decided = [*options.enable, *options.skip]
    return [name for name in dict.fromkeys([*optional, *exact]) if name not in decided]


def _toggled(options: Options, name: str, is_on: bool) -> Options:
    if is_on:
        return replace(options, skip=[*options.skip, name])
    return replace(options, enable=[*options.enable, name])


def speedup_between(
    before: Path,
    after: Path,
    sample: Samples | None,
    options: Options,
    provider: str,
    seconds: float = _SECONDS,
) -> Speedup:
    asked = replace(options, inputs=sample, provider=provider, dim={}, shape={})
    timed = bench_models([before, after], asked, seconds)
    speedup = timed.models[1].speedup
    assert speedup is not None
    return speedup


def _decision(name: str, was_on: bool, speedup: Speedup) -> str:
    default, other = ("on", "off") if was_on else ("off", "on")
    choice = f"turned {name} {other}" if speedup.is_gain else f"left {name} {default}"
    return f"tuning {choice}: with it {other}, the model runs at {speedup}"
