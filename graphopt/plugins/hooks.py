"""The hooks that a plugin may implement."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from graphopt.check.definitions import Definition
    from graphopt.plugins.edit import Edit
    from graphopt.plugins.gate import Gate
    from graphopt.rewrite.rule import Pass
    from graphopt.rewrite.target import Target
    from graphopt.runtimes.runtime import Runtime

PROJECT = "graphopt"

hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)


@_hookspec
def graphopt_passes() -> "Iterable[Pass] | None":
    """Passes. Within a phase they run in this order."""


@_hookspec
def graphopt_targets() -> "Iterable[Target] | None":
    """Targets for `--target`."""


@_hookspec
def graphopt_runtimes() -> "Iterable[Runtime] | None":
    """Runtimes for `--runtime`."""


@_hookspec
def graphopt_definitions() -> "Iterable[Definition] | None":
    """Custom operators decomposed into standard ones, for checking where there is no kernel."""


@_hookspec
def graphopt_gates() -> "Iterable[Gate] | None":
    """Gates for `graphopt build`."""


@_hookspec
def graphopt_edits() -> "Iterable[Edit] | None":
    """Changes to the interface. Those of an installed plugin apply where `--enable` names them."""
