"""Reading `graphopt.toml` or `[tool.graphopt]`."""

import os
import tomllib
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphopt.base.errors import InputError
from graphopt.base.options import Options
from graphopt.base.spelling import unknown
from graphopt.base.units import parse_size
from graphopt.commands.build.gates import graphopt_gates
from graphopt.files.text import decode_text

Table = dict[str, Any]

_OPTION_TYPES = typing.get_type_hints(Options)
_SPELLED_AS_FLAGS = {"plugin": "plugins", "set": "pass-options"}
_SHARED_KEYS = {name.replace("_", "-"): kind for name, kind in _OPTION_TYPES.items()} | {
    "plugins": Sequence[str],
    "fold-limit": int | str,
    **dict.fromkeys(("image-mean", "image-std"), Sequence[float] | float | str),
    "gates": Mapping[str, Any],
}
_MODEL_KEYS = {"model": str, "output": str, "report": Sequence[str]} | _SHARED_KEYS
_GATE_NAMES = [gate.name for gate in graphopt_gates()]
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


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
        shared = _checked(table, _SHARED_KEYS | {"models": Sequence[Mapping[str, Any]]})
        entries = shared.pop("models", None)
        if not entries or not isinstance(entries, list):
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
        key = _SPELLED_AS_FLAGS.get(written, written.replace("_", "-"))
        if key not in kinds and key in _GATE_NAMES:
            raise InputError(f"{written!r} is a gate; write gates.{key}")
        if key not in kinds:
            raise InputError(unknown("key", written, kinds))
        if not _fits(setting, kinds[key]):
            raise InputError(f"`{written}` takes {_described(kinds[key])}, not {setting!r}")
        checked[key] = setting
    return checked


def _job(shared: Table, own: Table, folder: Path) -> Job:
    for key in ("model", "output"):
        if key not in own:
            raise InputError(f"an entry of `models` has no `{key}`; give it the path of a file")
    gates = _hyphenated(shared.get("gates", {})) | _hyphenated(own.get("gates", {}))
    settings = shared | own | {"gates": gates}
    options = {
        name: _option(name, settings[key], folder)
        for name in _OPTION_TYPES
        if (key := name.replace("_", "-")) in settings
    }
    reports = [folder / name for name in _listed(own.get("report", []))]
    return Job(folder / own["model"], folder / own["output"], reports, options, gates, settings)


def _option(name: str, setting: Any, folder: Path) -> Any:
    if name == "fold_limit":
        return parse_size(setting)
    if name == "metric":
        return str(folder / setting)
    if name == "plugins" or _takes_paths(_OPTION_TYPES[name]):
        if not all(isinstance(item, str) for item in _listed(setting)):
            raise InputError(f"`{name}` takes a path, not {setting!r}")
        return folder / setting if isinstance(setting, str) else [folder / p for p in setting]
    return setting


def _check_destinations(jobs: Sequence[Job]) -> None:
    sources = {job.model.resolve() for job in jobs}
    written: set[Path] = set()
    for path in (path for job in jobs for path in (job.output, *job.reports)):
        if path.resolve() in sources:
            raise InputError(f"{path} is both read and written; give the output another name")
        if path.resolve() in written:
            raise InputError(f"{path} is written twice; give each model its own files")
        written.add(path.resolve())


def _hyphenated(table: Table) -> Table:
    return {key.replace("_", "-"): setting for key, setting in table.items()}


def _listed(setting: Any) -> list[Any]:
    return setting if isinstance(setting, list) else [setting]


def _takes_paths(kind: Any) -> bool:
    return typing.get_origin(kind) is os.PathLike or any(map(_takes_paths, typing.get_args(kind)))


def _fits(setting: Any, kind: Any) -> bool:
    """Whether a TOML value suits a type annotation. One name or path may stand for a list."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return any(_fits(setting, choice) for choice in arguments)
    if origin is typing.Literal:
        return setting in arguments
    if origin is Mapping:
        return isinstance(setting, dict) and all(_fits(v, arguments[1]) for v in setting.values())
    if origin in (Sequence, Iterable):
        is_plural = isinstance(setting, list | str)
        return is_plural and all(_fits(item, arguments[0]) for item in _listed(setting))
    return kind is Any or type(setting) is kind or (kind is float and type(setting) is int)


def _described(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _described(arguments[0])
    if origin is typing.Literal:
        return " or ".join(map(repr, arguments))
    if origin in (Mapping, Sequence):
        container = "a table" if origin is Mapping else "a list"
        inner = "" if arguments[-1] is Any else f" (each item {_described(arguments[-1])})"
        return container + inner
    return _TYPE_NAMES.get(kind, "another kind of value")
