"""`verify` for an `Ensemble`: model by model, and by what they generate together."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from graphopt.base.errors import InputError
from graphopt.base.options import Options
from graphopt.check.evidence import Evidence, Verdict
from graphopt.files.load import ModelSource
from graphopt.files.model_folder import is_folder, models_in
from graphopt.folder.ensemble import Ensemble
from graphopt.folder.members import Member
from graphopt.folder.merging import merged_accuracy, merged_evidence
from graphopt.folder.sharing import next_token_budget, without_shared_limits
from graphopt.run.single import verify_model


def verify_ensemble(ensemble: Ensemble, other: ModelSource, options: Options) -> Evidence:
    others: dict[Member, ModelSource] = {ensemble.members[0]: other}
    if not ensemble.is_lone:
        if not is_folder(other):
            raise InputError("a folder can be compared only with a folder; name two, or two models")
        files, names = models_in(Path(str(other))), [member.name for member in ensemble.members]
        for name in sorted(files.keys() ^ set(names)):
            reason = f"only {'A' if name in names else 'B'} has the model {name}"
            return Evidence(Verdict.REJECTED, ensemble.context.provider, reason)
        others = {member: files[member.name] for member in ensemble.members}
    checks = {}
    for member, source in others.items():
        own = ensemble.options(member)
        if options.is_lossy and ensemble.workload_of(member):
            own = without_shared_limits(own)
        job = partial(verify_model, member.path, source)
        checks[member.name] = ensemble.turns.run(member, own, job)
    budget = next_token_budget(options)
    generated = [
        each.generating.judge(others, each.prompts, budget, each.source) for each in ensemble.judged
    ]
    evidence = next(iter(checks.values())) if ensemble.is_lone else merged_evidence(checks)
    evidence = replace(
        evidence,
        notes=(*ensemble.notes, *evidence.notes),
        generation=[each for found in generated for each in found.generation],
    )
    for found in generated:
        # Without a budget, equality is what counts, and rounding may tip a choice between equals.
        is_binding = options.is_lossy or found.accuracy is None
        if is_binding and not found and evidence.verdict is not Verdict.REJECTED:
            evidence = replace(
                evidence, verdict=found.verdict, reason=f"in generation, {found.reason}"
            )
    if not options.is_lossy:
        return evidence
    figures = {name: check.accuracy for name, check in checks.items()}
    accuracy = merged_accuracy(figures, generated)
    notes = (*evidence.notes, *(note for found in generated for note in found.notes))
    return replace(evidence, accuracy=accuracy, notes=notes)
