"""The models of a folder, and which of the options concern each."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import onnx_ir as ir

from graphopt.base.errors import GraphoptError, Inapplicable, InputError
from graphopt.base.options import FLAGS, Options, by_glob
from graphopt.base.spelling import matches, unknown
from graphopt.files.load import load
from graphopt.files.model_folder import models_in
from graphopt.files.ports import name_of

T = TypeVar("T")

log = logging.getLogger("graphopt")

# For each option that names parts of a model, the kind of part.
_NAMING = {
    "dim": "input dimension",
    "shape": "input",
    "dynamic": "input",
    "outputs": "value",
    "start_at": "value",
    "rename": "value",
    "io_type": "input or output",
    "min_sqnr": "output",
    "max_kl": "output",
    "min_agreement": "output",
}


@dataclass(frozen=True, eq=False)
class Member:
    """`name` is the model's path in its folder."""

    name: str
    path: Path
    model: ir.Model

    def names(self, kind: str, options: Options) -> list[str]:
        graph = self.model.graph
        if kind == "input dimension":
            return [name for x in graph.inputs for dim in x.shape or () if (name := name_of(dim))]
        inner = [value for node in graph for value in node.outputs]
        cuts = [value for value in inner if value.name in (*options.outputs, *options.start_at)]
        values = {
            "input": [*graph.inputs],
            "output": [*graph.outputs, *cuts],
            "input or output": [*graph.inputs, *graph.outputs, *cuts],
            "value": [*graph.inputs, *inner],
        }
        names = [value.name or "" for value in values[kind]]
        return [options.rename.get(name, name) for name in names] if kind == "output" else names


def members_of(folder: Path) -> list[Member]:
    """All are loaded at once, so that a broken one stops the run before any work is done."""
    return [Member(name, path, load(path)) for name, path in models_in(folder).items()]


def options_by_member(options: Options, members: Sequence[Member]) -> dict[Member, Options]:
    """A name in an option concerns the models that have it. One of them must."""
    changes: dict[Member, dict[str, Any]] = {member: {} for member in members}
    for option, kind in _NAMING.items():
        setting = getattr(options, option)
        if not (setting and isinstance(setting, Iterable)):
            continue
        known = {member: member.names(kind, options) for member in members}
        takers = {
            key: [member for member in members if _is_among(option, key, known[member])]
            for key in setting
        }
        for key in (key for key, found in takers.items() if not found):
            choices = dict.fromkeys(name for names in known.values() for name in names)
            raise InputError(f"{FLAGS[option].name}: {unknown(kind, key, choices)}")
        for member in members:
            keys = [key for key, found in takers.items() if member in found]
            own = {key: setting[key] for key in keys} if isinstance(setting, Mapping) else keys
            changes[member][option] = own
    return {member: _narrowed(options, changes[member]) for member in members}


def _is_among(option: str, key: str, names: Sequence[str]) -> bool:
    glob = key.rpartition(":")[0].strip() if option == "dynamic" else key
    return any(matches(name, glob or "*") for name in names)


def _narrowed(options: Options, changes: dict[str, Any]) -> Options:
    """A model that no limit names keeps a budget, the default one."""
    narrowed = replace(options, **changes, calibration=None)
    if options.is_lossy and not narrowed.is_lossy:
        narrowed = replace(narrowed, min_sqnr=by_glob(options.default_sqnr))
    return replace(narrowed, calibration=options.calibration)


class Turns:
    """Runs one model after another. An option that does not apply to one is left out for it."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._declined: dict[str, set[Member]] = {}

    def run(self, member: Member, options: Options, job: Callable[[Options], T]) -> T:
        log.info("%s", member.name)
        with _naming(member if len(self._members) > 1 else None):
            while True:
                try:
                    return job(options)
                except Inapplicable as error:
                    declined = self._declined.setdefault(error.option, set())
                    declined.add(member)
                    default = getattr(Options(), error.option)
                    if declined >= {*self._members} or getattr(options, error.option) == default:
                        raise
                    options = replace(options, **{error.option: default})


@contextmanager
def _naming(member: Member | None) -> Iterator[None]:
    try:
        yield
    except GraphoptError as error:
        if member and str(member.path) not in str(error):
            error.args = (f"{member.name}: {error}",)
        raise
