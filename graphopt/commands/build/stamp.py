"""The record, beside each output, of what it was built from.

It holds digests of contents and no times or absolute paths, so it can be committed with the output.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from importlib.metadata import packages_distributions, version
from pathlib import Path

from graphopt.commands.build.config import Job
from graphopt.files.atomic import write_atomically
from graphopt.files.external import Origin
from graphopt.files.load import load
from graphopt.files.save import data_path_of
from graphopt.plugins.registry import Registry

Ingredients = dict[str, str]


def ingredients_of(job: Job, registry: Registry, provider: str) -> Ingredients:
    """Everything that decides what `job` writes. Each key is worded to go before "changed"."""
    given = [path for name, setting in job.options.items() for path in _inputs(name, setting)]
    packages = [plugin.origin for plugin in registry.plugins if not plugin.requested]
    libraries = ["onnx", *sorted(set(packages_distributions().get("onnxruntime", [])))]
    settings = json.dumps(job.settings, sort_keys=True, default=str)
    return {
        "the model": _digest(model_files(job.model)),
        "the options or gates": hashlib.sha256(settings.encode()).hexdigest(),
        "the input or plugin files": _digest(given),
        "the provider": provider,
        "the versions": ", ".join([*packages, *(f"{name} {version(name)}" for name in libraries)]),
    }


def why_stale(job: Job, ingredients: Ingredients) -> str | None:
    """Why the output of `job` has to be built, or None if it is up to date."""
    if not job.output.is_file():
        return "the output is missing"
    try:
        recorded = dict(json.loads(_stamp_path(job).read_bytes()))
    except (OSError, ValueError, TypeError):
        return f"{_stamp_path(job).name} is missing or damaged"
    for what, state in (ingredients | _product(job)).items():
        if recorded.get(what) != state:
            return f"{what} changed"
    return None


def write_stamp(job: Job, ingredients: Ingredients) -> None:
    write_atomically(_stamp_path(job), json.dumps(ingredients | _product(job), indent=2) + "\n")


def model_files(path: Path) -> list[Path]:
    """The model at `path`, and the files that hold its external data."""
    return [path, *Origin.of(load(path)).data_files]


def _stamp_path(job: Job) -> Path:
    return job.output.with_name(f"{job.output.name}.stamp")


def _product(job: Job) -> Ingredients:
    return {"the output": _digest([job.output, data_path_of(job.output)])}


def _inputs(option: str, setting: object) -> Iterator[Path]:
    if option == "metric":
        setting = Path(str(setting).rpartition(":")[0])
    for path in setting if isinstance(setting, list) else [setting]:
        if isinstance(path, Path) and option != "reproducers":
            yield from sorted(path.rglob("*")) if path.is_dir() else [path]


def _digest(paths: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()
