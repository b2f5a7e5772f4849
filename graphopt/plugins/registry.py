"""Everything that the plugins of one run supply, and where each thing came from."""

import logging
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pluggy

from graphopt.base.errors import InputError
from graphopt.base.faults import describe_fault
from graphopt.base.options import Options
from graphopt.base.spelling import unknown
from graphopt.check.definitions import Definition
from graphopt.plugins import hooks
from graphopt.plugins.discovery import Plugin, discover
from graphopt.plugins.edit import Edit
from graphopt.plugins.gate import Gate
from graphopt.rewrite.rule import GraphRule, Pass, Phase, Rule
from graphopt.rewrite.target import Target
from graphopt.runtimes.runtime import Installation, Runtime

log = logging.getLogger("graphopt")

_Named = TypeVar("_Named", Pass, Target, Runtime, Gate, Edit)
_PASS_NAME = re.compile(r"[^\s,=]+")


class _Junk(Exception):
    """A plugin supplied something that it should not."""


@dataclass
class Registry:
    """`problems` has a line for each plugin that was left out; `plugins` are the others."""

    passes: dict[str, Pass] = field(default_factory=dict)
    targets: dict[str, Target] = field(default_factory=dict)
    runtimes: dict[str, Runtime] = field(default_factory=dict)
    gates: dict[str, Gate] = field(default_factory=dict)
    edits: dict[str, Edit] = field(default_factory=dict)
    definitions: list[Definition] = field(default_factory=list)
    plugins: list[Plugin] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    _suppliers: dict[tuple[str, str], Plugin] = field(default_factory=dict)

    def origin(self, pass_name: str) -> str:
        return self._suppliers["pass", pass_name].origin

    def versions(self) -> dict[str, str]:
        """Those of the installed plugins."""
        origins = (each.origin for each in self.plugins if not (each.requested or each.builtin))
        return {name: number for name, _, number in (origin.partition(" ") for origin in origins)}

    def is_builtin(self, pass_name: str) -> bool:
        return self._suppliers["pass", pass_name].builtin

    def is_requested(self, pass_name: str) -> bool:
        """Whether the pass came by `--plugin`, and so runs without being named."""
        return self._suppliers["pass", pass_name].requested

    def require(self, kind: str, names: Iterable[str], known: Collection[str]) -> None:
        """A name may be unknown because its plugin was left out, so the error says that too."""
        for name in names:
            if name not in known:
                causes = "".join(f" ({problem})" for problem in self.problems)
                raise InputError(unknown(kind, name, known) + causes)

    def installations(
        self, asked: Iterable[str], optional: Iterable[str] = ()
    ) -> list[Installation]:
        """The runtimes `asked` for as NAME[=PYTHON], and the `optional` ones that are not."""
        parts = (text.partition("=") for text in asked)
        pairs = dict.fromkeys((name.strip(), python.strip()) for name, _, python in parts)
        others = [name for name in optional if name not in dict(list(pairs))]
        self.require("runtime", [*(name for name, _ in pairs), *others], self.runtimes)
        named = [Installation(self.runtimes[name], python) for name, python in pairs]
        return named + [Installation(self.runtimes[name], is_optional=True) for name in others]

    def edits_for(self, options: Options) -> list[Edit]:
        return [
            edit
            for name, edit in self.edits.items()
            if self._suppliers["edit", name].requested or name in options.enable
            if name not in options.skip
        ]

    def add(self, plugin: Plugin) -> None:
        """Take all that `plugin` supplies, or nothing if it is faulty."""
        try:
            supplies = _supplies(plugin.load())
        except (Exception, SystemExit) as error:
            if plugin.builtin:
                raise
            log.debug("%s failed to load", plugin.origin, exc_info=True)
            fault = error if isinstance(error, _Junk) else describe_fault(error)
            self.problems.append(f"the plugin {plugin.origin} was left out: {fault}")
            return
        self._enter("pass", self.passes, supplies[Pass], plugin)
        self._enter("target", self.targets, supplies[Target], plugin)
        self._enter("runtime", self.runtimes, supplies[Runtime], plugin)
        self._enter("gate", self.gates, supplies[Gate], plugin)
        self._enter("edit", self.edits, supplies[Edit], plugin)
        self.definitions += supplies[Definition]
        self.plugins.append(plugin)

    def _enter(
        self, kind: str, table: dict[str, _Named], items: list[_Named], plugin: Plugin
    ) -> None:
        for item in items:
            if table.setdefault(item.name, item) is not item:
                first = self._suppliers[kind, item.name]
                raise InputError(
                    f"both {first.origin} and {plugin.origin} supply a {kind} named "
                    f"{item.name!r}; rename one, or remove one of the plugins"
                )
            self._suppliers[kind, item.name] = plugin


def load_registry(plugins: Sequence[object] = ()) -> Registry:
    """Load the installed plugins, then `plugins`: files, objects with hooks, or bare passes."""
    registry = Registry()
    for plugin in discover(plugins):
        registry.add(plugin)
    return registry


def _supplies(plugin: object) -> dict[type, list[Any]]:
    # A manager for each plugin, since pluggy stops at the first fault and does not say whose.
    manager = pluggy.PluginManager(hooks.PROJECT)
    manager.add_hookspecs(hooks)
    manager.register(plugin, name="plugin")
    manager.check_pending()
    if not manager.get_hookcallers(plugin):
        raise _Junk("it has no function marked @graphopt.hookimpl")
    return {
        Pass: [_sound(found) for found in _call(manager.hook.graphopt_passes, Pass)],
        Target: _call(manager.hook.graphopt_targets, Target),
        Runtime: _call(manager.hook.graphopt_runtimes, Runtime),
        Gate: _call(manager.hook.graphopt_gates, Gate),
        Edit: _call(manager.hook.graphopt_edits, Edit),
        Definition: _call(manager.hook.graphopt_definitions, Definition),
    }


def _call(hook: pluggy.HookCaller, kind: type) -> list[Any]:
    found: list[Any] = []
    for answer in hook():
        found += answer if isinstance(answer, Iterable) else [answer]
    for item in found:
        if not isinstance(item, kind):
            raise _Junk(f"{hook.name} returned {type(item).__name__}, not a {kind.__name__}")
    return found


def _sound(found: Pass) -> Pass:
    if not isinstance(found.name, str) or not _PASS_NAME.fullmatch(found.name):
        raise _Junk(f"the pass name {found.name!r} must be one word, without ',' or '='")
    if not isinstance(found.phase, Phase):
        raise _Junk(f"the phase of {found.name} must be a graphopt.Phase")
    if not isinstance(found.before, Collection) or not isinstance(found.after, Collection):
        raise _Junk(f"`before` and `after` of {found.name} must be lists of pass names")
    if not isinstance(found.rules, Sequence) or not all(
        isinstance(rule, Rule | GraphRule) for rule in found.rules
    ):
        raise _Junk(f"{found.name} needs a list of functions marked @rule or @graph_rule")
    return found
