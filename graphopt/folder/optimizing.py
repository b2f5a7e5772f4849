"""Optimizing the models of an `Ensemble`, within one budget for what they generate."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from graphopt.base.errors import CheckError, UncheckedError
from graphopt.base.options import Options
from graphopt.check.evidence import Evidence, Verdict
from graphopt.folder.ensemble import Ensemble, Workload
from graphopt.folder.members import Member
from graphopt.folder.merging import merged_accuracy, merged_report
from graphopt.folder.result import FolderResult
from graphopt.folder.sharing import Shares, next_token_budget, overshoot
from graphopt.folder.timing import generation_speedup
from graphopt.report.data import Report
from graphopt.run.single import Result, optimize_model
from graphopt.run.spread import Speedup

log = logging.getLogger("graphopt")

# An encoder runs once for a text, and its decoder for each token.
_ENCODER_SHARE = 0.3
_ATTEMPTS, _AFTER_A_MISS, _LEAST_STEP = 4, 0.75, 0.1


def optimize_ensemble(ensemble: Ensemble, options: Options) -> Result:
    results, generated = _within_budget(ensemble, options)
    reports = {member.name: results[member].report for member in ensemble.members}
    report = reports[ensemble.members[0].name] if ensemble.is_lone else merged_report(reports)
    own = {name: each.accuracy for name, each in reports.items()}
    report = replace(
        report,
        options=options.chosen(),
        generation=[each for evidence in generated for each in evidence.generation],
        notes=[*ensemble.notes, *report.notes],
    )
    if options.is_lossy:
        report.accuracy = merged_accuracy(own, generated)
        report.notes += [note for evidence in generated for note in evidence.notes]
    return _result(ensemble, results, report, options)


def _within_budget(
    ensemble: Ensemble, options: Options
) -> tuple[dict[Member, Result], list[Evidence]]:
    """After a miss, the models that generate are made again, with less of the budget."""
    budget, results = next_token_budget(options), dict[Member, Result]()
    caution, source = 1.0, None
    for _ in range(_ATTEMPTS):
        encoders = [each.chain.encoder for each in ensemble.judged]
        for member in sorted(ensemble.members, key=lambda member: member not in encoders):
            if member not in results:
                results[member] = _optimized(ensemble, member, results, options, caution)
        paths = {member: result._path for member, result in results.items()}
        generated = [
            each.generating.judge(paths, each.prompts, budget, _after(each.source, source))
            for each in ensemble.judged
        ]
        for evidence in generated:
            if evidence.accuracy is None:
                raise CheckError(f"{evidence.reason}, so nothing was written; change the options")
            if options.is_lossy and evidence.verdict is Verdict.UNCHECKED:
                raise UncheckedError(evidence.reason)
        missed = [pair for pair in zip(ensemble.judged, generated, strict=True) if not pair[1]]
        if not (missed and options.is_lossy):
            return results, generated
        worst = max(overshoot(evidence.accuracy) for _, evidence in missed if evidence.accuracy)
        caution, source = caution * max(_AFTER_A_MISS / worst, _LEAST_STEP), "steering"
        reason = f"in generation, {missed[0][1].reason}"
        log.info("%s; searching again", reason)
        for workload, _ in missed:
            for member in workload.chain.members:
                results.pop(member, None)
    raise CheckError(f"{reason}, so nothing was written; loosen the budget")


def _after(source: str, steering: str | None) -> str:
    return steering if steering and source == "held-out" else source


def _optimized(
    ensemble: Ensemble, member: Member, done: Mapping[Member, Result], asked: Options, share: float
) -> Result:
    def run(options: Options) -> Result:
        if options.reproducers is not None and not ensemble.is_lone:
            place = Path(options.reproducers, member.name).with_suffix("")
            options = replace(options, reproducers=place)
        return ensemble.turns.run(member, options, partial(optimize_model, member.path))

    options, workload = ensemble.options(member), ensemble.workload_of(member)
    if workload is None or not asked.is_lossy:
        return run(options)
    shares, generating = Shares(next_token_budget(asked), workload.recordings), workload.generating
    if member is workload.chain.encoder:
        share *= 1 if ensemble.is_lone else _ENCODER_SHARE
        with generating.generator() as generator:
            return run(shares.for_encoder(options, share, generating, generator))
    return run(shares.for_decoder(options, share - min(_spent(workload, done), share / 2)))


def _spent(workload: Workload, done: Mapping[Member, Result]) -> float:
    encoder = workload.chain.encoder
    accuracy = done[encoder].report.accuracy if encoder and encoder in done else None
    return (accuracy and accuracy.metric) or 0.0


def _result(
    ensemble: Ensemble,
    results: Mapping[Member, Result],
    report: Report,
    options: Options,
) -> Result:
    timers: dict[str, Callable[[], Speedup]] = {}
    for member in ensemble.members:
        for runtime, timer in results[member]._timers.items():
            if runtime or not ensemble.workload_of(member):
                timers[", ".join(filter(None, [member.name * (not ensemble.is_lone), runtime]))] = (
                    timer
                )
    paths = {member: result._path for member, result in results.items()}
    for workload in ensemble.judged:
        if any("" in result._timers for result in results.values()):
            label = f"generation with {workload.chain.later.name}"
            timers[label] = partial(generation_speedup, workload, paths, options.threads)
    if not ensemble.is_lone:
        models = {member.name: results[member] for member in ensemble.members}
        return FolderResult(ensemble.source, models, report, timers)
    [result] = results.values()
    result.report, result._timers = report, timers
    return result
