"""Finding plugins, without running any of their code."""

import hashlib
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType, SimpleNamespace

from graphopt.base.errors import InputError
from graphopt.plugins.edit import Edit
from graphopt.plugins.hooks import PROJECT, hookimpl
from graphopt.rewrite.rule import Pass


@dataclass(frozen=True, eq=False)
class Plugin:
    """
    origin: its package and version, or its file.
    requested: given to this run by the user.
    module: that of an installed one.
    """

    origin: str
    load: Callable[[], object]
    builtin: bool = False
    requested: bool = False
    module: str = ""


def discover(extra: Sequence[object]) -> list[Plugin]:
    """The built-in plugin, the installed ones by package name, and then `extra` as given."""
    installed = [_installed(point) for point in entry_points(group=PROJECT)]
    installed.sort(key=lambda plugin: (not plugin.builtin, plugin.origin))
    given = {_identity(plugin): plugin for plugin in extra}
    return [*installed, *map(_requested, given.values())]


def _installed(point: EntryPoint) -> Plugin:
    if point.dist is None:
        return Plugin(point.value, point.load)
    origin = f"{point.dist.name} {point.dist.version}"
    return Plugin(origin, point.load, builtin=point.dist.name == PROJECT, module=point.module)


def _identity(plugin: object) -> object:
    return Path(plugin).resolve() if isinstance(plugin, str | os.PathLike) else id(plugin)


def _requested(plugin: object) -> Plugin:
    if isinstance(plugin, str | os.PathLike):
        path = Path(plugin)
        if not path.is_file():
            raise InputError(f"there is no plugin file {path}; give the path of a .py file")
        return Plugin(str(path), partial(_run_file, path), requested=True)
    if isinstance(plugin, Pass):
        hooks = SimpleNamespace(graphopt_passes=hookimpl(lambda: [plugin]))
        return Plugin("the caller", lambda: hooks, requested=True)
    if isinstance(plugin, Edit):
        edits = SimpleNamespace(graphopt_edits=hookimpl(lambda: [plugin]))
        return Plugin("the caller", lambda: edits, requested=True)
    origin = getattr(plugin, "__name__", type(plugin).__name__)
    return Plugin(origin, lambda: plugin, requested=True)


def _run_file(path: Path) -> ModuleType:
    """Import `path` afresh, under a name that shadows no module, and leave no bytecode by it."""
    location = path.resolve()
    module = ModuleType(f"graphopt_plugin_{hashlib.sha256(bytes(location)).hexdigest()[:12]}")
    module.__file__ = str(location)
    sys.modules[module.__name__] = module
    exec(compile(location.read_bytes(), location, "exec", dont_inherit=True), vars(module))
    return module
