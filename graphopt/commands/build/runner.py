"""Building one model: skip it, or optimize, gate and write it."""

import enum
import tempfile
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from graphopt import api
from graphopt.base.errors import CheckError, GraphoptError, InputError
from graphopt.base.faults import describe_fault
from graphopt.base.options import Options, Role
from graphopt.check.execute.context import Context
from graphopt.commands.build import gates as builtin_gates
from graphopt.commands.build.config import Job
from graphopt.commands.build.stamp import (
    Ingredients,
    has_own_reports,
    ingredients_of,
    why_stale,
    write_stamp,
)
from graphopt.files.load import load
from graphopt.files.save import save
from graphopt.folder.result import FolderResult
from graphopt.ort.providers import choose_provider
from graphopt.plugins.gate import Candidate, Gate
from graphopt.plugins.plan import make_plan
from graphopt.plugins.registry import Registry, load_registry
from graphopt.report.data import Report
from graphopt.report.files import check_destinations, write_reports
from graphopt.run.interface import Presented
from graphopt.runtimes.deployments import Runtimes


class Status(enum.StrEnum):
    BUILT = "built"
    UP_TO_DATE = "up to date"
    STALE = "stale"
    FAILED = "failed"


@dataclass(frozen=True)
class Built:
    """What became of one job. `reasons` say why it is stale, or why it failed."""

    status: Status
    reasons: list[str] = field(default_factory=list)
    exit_code: int = 0
    report: Report | None = None


class Build:
    """A job whose names and gates are known to be sound, so that a typing error stops all work."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._settings = {"reproducers": f"{job.output}.reproducers", **job.options}
        self._options = Options(**self._settings)
        self._registry = load_registry([builtin_gates, *self._options.plugins])
        self._obstacle: InputError | None = None
        try:
            self._runtimes = make_plan(self._registry, self._options).runtimes
            self._gates = _parsed_gates(job, self._registry)
        except InputError as error:
            if not self._registry.problems:
                raise
            self._obstacle = error  # The name may be right, and its plugin no longer imports.

    def run(self, *, check: bool, force: bool) -> Built:
        try:
            if self._obstacle is not None:
                if check:
                    return Built(Status.STALE, [str(self._obstacle)], CheckError.exit_code)
                raise self._obstacle
            provider, _ = choose_provider(self._options.provider)
            with Runtimes(self._runtimes, self._options) as started:
                runtimes = list(map(str, started.processes))
            ingredients = ingredients_of(self.job, self._registry, provider, runtimes)
            staleness = why_stale(self.job, ingredients)
            if check and staleness:
                return Built(Status.STALE, [staleness], CheckError.exit_code)
            if check or (has_own_reports(self.job) and not staleness and not force):
                return Built(Status.UP_TO_DATE)
            return self._build(ingredients)
        except GraphoptError as error:
            for path in self.job.reports if not check and error.report is None else ():
                with suppress(OSError):  # It would speak of an earlier run.
                    path.unlink()
            return Built(Status.FAILED, [str(error)], error.exit_code, error.report)

    def _build(self, ingredients: Ingredients) -> Built:
        job = self.job
        check_destinations(job.model, job.output, job.reports, self._settings["reproducers"])
        try:
            result = api.optimize(job.model, **self._settings)
        except GraphoptError as error:
            if error.report is not None:
                self._write_reports(error.report, [str(error)])
            raise
        failures = self._failed_gates(result)
        self._write_reports(result.report, failures)
        if failures:
            return Built(Status.FAILED, failures, CheckError.exit_code, result.report)
        result.save(job.output)
        write_stamp(job, ingredients)
        return Built(Status.BUILT, report=result.report)

    def _write_reports(self, report: Report, failures: list[str]) -> None:
        problems = list(dict.fromkeys([*report.problems, *failures]))
        write_reports(replace(report, problems=problems), self.job.model.name, self.job.reports)

    def _failed_gates(self, result: api.Result) -> list[str]:
        if not self._gates:
            return []
        with tempfile.TemporaryDirectory(prefix="graphopt-") as folder:
            whole, parts = self._candidates(result, Path(folder))
            return [
                f"gate {gate.name}: {label}{reason}"
                for gate, setting in self._gates
                for label, candidate in ({"": whole} if gate.takes_folder else parts).items()
                if (reason := _ask(gate, candidate, setting))
            ]

    def _candidates(
        self, result: api.Result, folder: Path
    ) -> tuple[Candidate, dict[str, Candidate]]:
        """The result, and each of its models under the words that begin a complaint about it."""
        if not isinstance(result, FolderResult):
            result.save(path := folder / "candidate.onnx")
            whole = Candidate(load(path), path, *self._presented(folder), result.report)
            return whole, {"": whole}
        result.save(path := folder / "candidate")
        source, options = self.job.model, self._options
        parts = {
            f"{name}: ": Candidate(
                load(path / name), path / name, source / name, options, it.report
            )
            for name, it in result.models.items()
        }
        first = next(iter(parts.values()))
        return replace(first, path=path, source=source, report=result.report), parts

    def _presented(self, folder: Path) -> tuple[Path, Options]:
        """The original with the interface of the result, and the samples as that takes them."""
        options = self._options
        context = Context(
            options.provider, options.seed, self._registry.definitions, options.custom_ops
        )
        with closing(context.scratch):
            presented = Presented(load(self.job.model), options, self._registry, context)
            if options.given(Role.PICTURES) or presented.is_edited:
                inputs, calibration = (
                    list(presented.samples(source)) or None
                    for source in (options.inputs, options.calibration)
                )
                options = replace(options, inputs=inputs, calibration=calibration)
        if not presented.is_edited:
            return self.job.model, options
        save(presented.model, source := folder / "source.onnx")
        edits = [edit.name for edit in self._registry.edits_for(options)]
        return source, replace(options, skip=[*options.skip, *edits])


def _parsed_gates(job: Job, registry: Registry) -> list[tuple[Gate, Any]]:
    registry.require("gate", job.gates, registry.gates)
    parsed = []
    for name, setting in job.gates.items():
        try:
            parsed.append((registry.gates[name], registry.gates[name].parse(setting)))
        except Exception as error:
            raise InputError(f"the gate {name} is set wrongly: {error}") from error
    return parsed


def _ask(gate: Gate, candidate: Candidate, setting: Any) -> str | None:
    """A gate that cannot answer stays shut."""
    try:
        reason = gate.check(candidate, setting)
    except (Exception, SystemExit) as error:
        return f"it raised {describe_fault(error)}"
    if reason is None or (isinstance(reason, str) and reason):
        return reason
    return f"it returned {reason!r}, not a reason or None"
