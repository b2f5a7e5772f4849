"""The record, beside each output, of what it was built from.

It holds digests of contents and no times or absolute paths, so it can be committed with the output.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from importlib.metadata import packages_distributions, version
from pathlib import Path

from graphopt.base.errors import InputError
from graphopt.commands.build.config import Job
from graphopt.files import hub
from graphopt.files.atomic import write_atomically
from graphopt.files.external import Origin
from graphopt.files.folders import files_below
from graphopt.files.load import load
from graphopt.files.model_folder import contents, is_folder
from graphopt.plugins.registry import Registry
from graphopt.plugins.sources import imported_files

Ingredients = dict[str, str]

_REPORTS = "the reports"


def ingredients_of(
    job: Job, registry: Registry, provider: str, runtimes: Iterable[str]
) -> Ingredients:
    """Everything that decides what `job` writes. Each key is worded to go before "changed"."""
    given = [path for name, setting in job.options.items() for path in _inputs(name, setting)]
    packages = [plugin.origin for plugin in registry.plugins if not plugin.requested]
    libraries = ["onnx", *sorted(set(packages_distributions().get("onnxruntime", [])))]
    settings = json.dumps(job.settings, sort_keys=True, default=str)
    code = [path for name in ("plugins", "metric") for path in _inputs(name, job.options.get(name))]
    helpers = imported_files(code, filter(None, (plugin.module for plugin in registry.plugins)))
    return {
        "the model": _state(job.model),
        "the processor": _processor(job),
        "the options or gates": hashlib.sha256(settings.encode()).hexdigest(),
        "the input or plugin files": _digest(given),
        "the provider": provider,
        "the runtimes": ", ".join(runtimes),
        "the versions": ", ".join([*packages, *(f"{name} {version(name)}" for name in libraries)]),
        "the set of plugins that do not import": str(len(registry.problems) or ""),
        "the code that plugins import": _digest(helpers) if helpers else "",
    }


def why_stale(job: Job, ingredients: Ingredients) -> str | None:
    """Why the output of `job` has to be built, or None if it is up to date."""
    if not job.output.exists():
        return "the output is missing"
    if not (recorded := _recorded(job)):
        return f"{_stamp_path(job).name} is missing or damaged"
    for what, state in (ingredients | _product(job)).items():
        if recorded.get(what, "") != state:
            return f"{what} changed"
    return None


def has_own_reports(job: Job) -> bool:
    """Whether the reports are there, and are those of the run that wrote the output."""
    reports = _digest(job.reports)
    are_there = all(path.is_file() for path in job.reports)
    return are_there and _recorded(job).get(_REPORTS, reports) == reports


def write_stamp(job: Job, ingredients: Ingredients) -> None:
    reports = {_REPORTS: _digest(job.reports) if job.reports else ""}
    stamp = {
        what: state for what, state in (ingredients | _product(job) | reports).items() if state
    }
    write_atomically(_stamp_path(job), json.dumps(stamp, indent=2) + "\n")


def _recorded(job: Job) -> Ingredients:
    try:
        return dict(json.loads(_stamp_path(job).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _state(path: Path) -> str:
    """Of a model with its external data, or of a folder with the names of its files."""
    if not is_folder(path):
        return _digest([path, *Origin.of(load(path)).data_files])
    files = {name: _digest([file]) for name, file in contents(path).items()}
    return hashlib.sha256(json.dumps(files).encode()).hexdigest()


def _processor(job: Job) -> str:
    """The files beside a lone model that turn raw data into samples."""
    if is_folder(job.model) or not job.options.keys() & {"inputs", "calibration"}:
        return ""
    model, names = load(job.model), (*hub.TOKENIZER, *hub.PREPROCESSOR, "generation_config.json")
    files = [file for name in names if (file := hub.beside(model, name))]
    return _digest(files) if files else ""


def _stamp_path(job: Job) -> Path:
    return job.output.with_name(f"{job.output.name}.stamp")


def _product(job: Job) -> Ingredients:
    try:
        return {"the output": _state(job.output)}
    except InputError:
        return {"the output": "damaged"}


def _inputs(option: str, setting: object) -> Iterator[Path]:
    if option == "metric" and setting:
        setting = Path(str(setting).rpartition(":")[0])
    for path in setting if isinstance(setting, list) else [setting]:
        if isinstance(path, Path) and option != "reproducers":
            yield from sorted(files_below(path)) if path.is_dir() else [path]


def _digest(paths: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()
