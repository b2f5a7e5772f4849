"""Everything that a program can name, as lines of text."""

import dataclasses
import enum
import inspect

import typer

import graphopt
from graphopt import testing
from graphopt.cli.app import app
from graphopt.plugins import hooks
from graphopt.plugins.registry import load_registry
from graphopt.plugins.settings import options_of
from graphopt.testing import strategies


def surface():
    for module in (graphopt, testing):
        for name in module.__all__:
            yield from _described(f"{module.__name__}.{name}", getattr(module, name))
    for name in ("Example", "examples"):
        yield from _described(f"graphopt.testing.strategies.{name}", getattr(strategies, name))
    yield from (f"hook {name}" for name in vars(hooks) if name.startswith("graphopt_"))
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"command {name} {flag}" for each in command.params for flag in each.opts)
    registry = load_registry()
    yield from (f"target {name}" for name in registry.targets)
    for name, found in registry.passes.items():
        yield f"pass {name}"
        yield from (f"pass {name}.{option}" for option in options_of(found))


def _described(name, item):
    yield name
    if not getattr(item, "__module__", "").startswith("graphopt"):
        return
    if isinstance(item, enum.EnumType):
        yield from (f"{name}.{member.name} = {member.value}" for member in item)
    elif inspect.isclass(item):
        if dataclasses.is_dataclass(item) or item in (graphopt.Decline, graphopt.AccuracyMeter):
            yield from _parameters(name, item)
        if issubclass(item, graphopt.GraphoptError):
            yield f"{name} exits with {item.exit_code}"
        for member, content in inspect.getmembers(item):
            if not member.startswith("_") and not hasattr(Exception, member):
                yield from _described(f"{name}.{member}", content)
    elif inspect.isfunction(inspect.unwrap(item)):
        yield from _parameters(name, item)


def _parameters(name, function):
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = f" at {position}" if each.kind < each.KEYWORD_ONLY else ""
        is_plain = isinstance(each.default, str | int | float | None)
        yield f"{name}({each.name}{place}{f' = {each.default!r}' if is_plain else ''})"
