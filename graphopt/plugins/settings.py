"""The options of a pass: the keyword-only parameters of its functions, with their defaults."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from graphopt.base.errors import InputError
from graphopt.base.spelling import unknown
from graphopt.rewrite.rule import GraphRule, Pass, Rule

_AnyRule = TypeVar("_AnyRule", bound=Rule | GraphRule)
_TRUTH = {"true": True, "false": False}


def options_of(found: Pass) -> dict[str, Any]:
    """Each option's name and default."""
    return {name: default for rule in found.rules for name, default in _defaults(rule).items()}


def group_by_pass(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Turn {"pass.option": value} or {"pass": {"option": value}} into the latter."""
    grouped: dict[str, dict[str, Any]] = {}
    for key, setting in settings.items():
        if isinstance(setting, Mapping):
            grouped.setdefault(key, {}).update(setting)
            continue
        pass_name, _, option = key.rpartition(".")
        if not pass_name:
            raise InputError(f"the pass option {key!r} names no pass; write PASS.OPTION=VALUE")
        grouped.setdefault(pass_name, {})[option] = setting
    return grouped


def configured(found: Pass, settings: Mapping[str, Any]) -> Pass:
    """`found`, with `settings` bound to the functions that take them."""
    if not settings:
        return found
    defaults = options_of(found)
    values = {}
    for option, setting in settings.items():
        name = option.replace("-", "_")
        if name not in defaults:
            raise InputError(f"in the pass {found.name}, {unknown('option', name, defaults)}")
        values[name] = _converted(setting, defaults[name], f"{found.name}.{option}")
    return replace(found, rules=[_bound(rule, values) for rule in found.rules])


def _defaults(rule: Rule | GraphRule) -> dict[str, Any]:
    return {
        parameter.name: parameter.default
        for parameter in inspect.signature(rule.function).parameters.values()
        if parameter.kind is parameter.KEYWORD_ONLY and parameter.default is not parameter.empty
    }


def _bound(rule: _AnyRule, values: Mapping[str, Any]) -> _AnyRule:
    taken = {name: values[name] for name in _defaults(rule) if name in values}
    return replace(rule, function=partial(rule.function, **taken))  # type: ignore[arg-type]


def _converted(setting: Any, default: Any, label: str) -> Any:
    """`setting` as the type of `default`. The command line gives every setting as text."""
    kind = type(default)
    if isinstance(default, list | tuple) and isinstance(setting, str):
        return kind(setting.split(","))
    if kind not in (bool, int, float, str) or type(setting) is kind:
        return setting
    try:
        return _TRUTH[str(setting).lower()] if kind is bool else kind(str(setting))
    except (KeyError, ValueError):
        raise InputError(f"{label} takes a value like {default!r}, not {setting!r}") from None
