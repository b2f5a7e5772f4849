"""Reading `graphopt.toml` or `[tool.graphopt]`."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphopt.base.errors import InputError
from graphopt.base.options import FLAGS, Flag
from graphopt.base.spelling import unknown
from graphopt.commands.build.gates import graphopt_gates
from graphopt.commands.build.validation import validated
from graphopt.files.text import decode_text

Table = dict[str, Any]


def _kind(flag: Flag) -> Any:
    """What TOML can say of an option. Text is read as the flag would read it."""
    if flag.is_path:
        return list[str] | str if flag.reader else str
    return flag.kind | str if flag.reader else flag.kind


_KEYS = {name.replace("_", "-"): name for name in FLAGS}
_KEY_OF_FLAG = {FLAGS[name].name.removeprefix("--"): key for key, name in _KEYS.items()}
_SHARED_KEYS = {key: _kind(FLAGS[name]) for key, name in _KEYS.items()} | {"gates": Table}
_MODEL_KEYS = {"model": str, "output": str, "report": list[str] | str} | _SHARED_KEYS
_GATE_NAMES = [gate.name for gate in graphopt_gates()]


@dataclass(frozen=True)
class Job:
    """One entry of `models`. `settings` is that entry with the shared keys, as it was written."""

    model: Path
    output: Path
    reports: list[Path]
    options: Mapping[str, Any]
    gates: Mapping[str, Any]
    settings: Table


def find_config(folder: Path) -> Path:
    """The nearest `graphopt.toml`, or `pyproject.toml` with a `[tool.graphopt]` table."""
    for parent in (folder.absolute(), *folder.absolute().parents):
        own, shared = parent / "graphopt.toml", parent / "pyproject.toml"
        if own.is_file():
            return Path(os.path.relpath(own))
        if shared.is_file() and "graphopt" in _read(shared).get("tool", {}):
            return Path(os.path.relpath(shared))
    raise InputError(
        "found no graphopt.toml, and no pyproject.toml with [tool.graphopt]; "
        "write one, or name it with --config"
    )


def read_config(path: Path) -> list[Job]:
    """The jobs in the file at `path`. Paths in it start from its folder."""
    document = _read(path)
    nested = path.name == "pyproject.toml" or isinstance(document.get("tool"), dict)
    table = document.get("tool", {}).get("graphopt", {}) if nested else document
    try:
        shared = _checked(table, _SHARED_KEYS | {"models": list[Table]})
        entries = shared.pop("models", None)
        if not entries:
            header = "[[tool.graphopt.models]]" if nested else "[[models]]"
            raise InputError(f"it lists no models; add {header} with `model` and `output`")
        jobs = [_job(shared, _checked(entry, _MODEL_KEYS), path.parent) for entry in entries]
        _check_destinations(jobs)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return jobs


def _read(path: Path) -> Table:
    try:
        return tomllib.loads(decode_text(path.read_bytes()))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    except (tomllib.TOMLDecodeError, InputError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error


def _checked(table: Table, kinds: Mapping[str, Any]) -> Table:
    checked = {}
    for written, setting in table.items():
        key = _KEY_OF_FLAG.get(written, written.replace("_", "-"))
        if key not in kinds and key in _GATE_NAMES:
            raise InputError(f"{written!r} is a gate; write gates.{key}")
        if key not in kinds:
            raise InputError(unknown("key", written, kinds))
        try:
            checked[key] = validated(kinds[key], setting)
        except ValueError as error:
            raise InputError(f"`{written}` {error}") from None
    return checked


def _job(shared: Table, own: Table, folder: Path) -> Job:
    for key in ("model", "output"):
        if key not in own:
            raise InputError(f"an entry of `models` has no `{key}`; give it a path")
    gates = _hyphenated(shared.get("gates", {})) | _hyphenated(own.get("gates", {}))
    settings = shared | own | {"gates": gates}
    given = {name: settings[key] for key, name in _KEYS.items() if key in settings}
    options = {name: _option(FLAGS[name], setting, folder) for name, setting in given.items()}
    reports = [folder / name for name in _listed(own.get("report", []))]
    return Job(folder / own["model"], folder / own["output"], reports, options, gates, settings)


def _option(flag: Flag, setting: Any, folder: Path) -> Any:
    if flag is FLAGS["runtimes"]:
        return [_runtime(each, folder) for each in _listed(setting)]
    if not flag.is_path:
        return setting
    return [folder / each for each in _listed(setting)] if flag.reader else folder / setting


def _runtime(setting: str, folder: Path) -> str:
    """An interpreter that has no folder is a command, as in a shell."""
    name, _, python = setting.partition("=")
    path = Path(python.strip()).expanduser()
    return f"{name}={(folder / path).absolute()}" if python.strip() != path.name else setting


def _check_destinations(jobs: Sequence[Job]) -> None:
    sources = {job.model.resolve() for job in jobs}
    written: set[Path] = set()
    for path in (path for job in jobs for path in (job.output, *job.reports)):
        if path.resolve() in sources:
            raise InputError(f"{path} is both read and written; give the output another name")
        if any(map(path.resolve().is_relative_to, written)):
            raise InputError(f"{path} is written twice; give each model its own files")
        written.add(path.resolve())


def _hyphenated(table: Table) -> Table:
    return {key.replace("_", "-"): setting for key, setting in table.items()}


def _listed(setting: Any) -> list[Any]:
    return setting if isinstance(setting, list) else [setting]
