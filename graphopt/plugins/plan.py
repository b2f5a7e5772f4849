"""Which passes a run uses, and in what order."""

import graphlib
from collections.abc import Iterable
from dataclasses import dataclass, replace

from graphopt.base.errors import InputError
from graphopt.base.options import FLAGS, Options, Role
from graphopt.plugins.registry import Registry
from graphopt.plugins.settings import configured, group_by_pass
from graphopt.rewrite.rule import Pass
from graphopt.rewrite.target import Target
from graphopt.runtimes.releases import Release, held_to
from graphopt.runtimes.runtime import Installation


@dataclass(frozen=True)
class Plan:
    """`needed_opset` is the one to which a pass needs an older model raised."""

    target: Target
    passes: list[Pass]
    needed_opset: int | None
    runtimes: list[Installation]
    release: Release | None


def make_plan(registry: Registry, options: Options) -> Plan:
    """The passes of the target and of `--plugin`, or `--passes`; then `--enable` and `--skip`."""
    registry.require("target", [options.target], registry.targets)
    target = registry.targets[options.target]
    release = None if options.ort_version is None else Release.named(str(options.ort_version))
    target = held_to(target, release) if release else target
    holder = f"ONNX Runtime {release}" if release else f"the target {target.name}"
    _require_layout(registry, target, options.layout)
    settings = group_by_pass(options.pass_options)
    if options.passes is None:
        wanted = [*target.passes, *filter(registry.is_requested, registry.passes)]
    else:
        wanted = list(options.passes)
    wanted += options.enable
    wanted += options.given(Role.FORM)
    wanted += [name for option in options.given(Role.INTERFACE) for name in FLAGS[option].passes]
    registry.require("pass", [*wanted, *options.skip, *settings], registry.passes | registry.edits)
    # A plugin's pass is the more specific, so it sees a pattern before a built-in takes it apart.
    chosen = {
        name: configured(registry.passes[name], settings.get(name, {}))
        for name in sorted(registry.passes, key=registry.is_builtin)
        if name in wanted and name not in options.skip
    }
    if not options.is_lossy and (lossy := [name for name in chosen if chosen[name].lossy]):
        raise InputError(
            f"the pass {lossy[0]} is lossy, and needs a budget; add --min-sqnr, or skip the pass"
        )
    needed = [found.needs(options, target) for found in chosen.values() if found.needs]
    opset = max(filter(None, needed), default=None)
    if target.newest_opset and (asked := max(opset or 0, options.opset or 0)) > target.newest_opset:
        remedy = "leave out --opset" if asked == options.opset else "choose another precision"
        raise InputError(
            f"{holder} takes opsets up to {target.newest_opset}, and these options need {asked}; "
            f"{remedy}"
        )
    runtimes = registry.installations(options.runtimes, target.runtimes)
    return Plan(target, _in_running_order(chosen), opset, runtimes, release)


def _require_layout(registry: Registry, target: Target, layout: str | None) -> None:
    if layout is not None and layout not in target.layouts:
        others = " or ".join(
            each.name for each in registry.targets.values() if layout in each.layouts
        )
        raise InputError(
            f"--layout {layout}: the target {target.name} has no convolution in that layout; use "
            f"--target {others} for such kernels, or --io-layout {layout} for the inputs and "
            "outputs alone"
        )


def _in_running_order(passes: dict[str, Pass]) -> list[Pass]:
    """By phase and then as given, except where `before` and `after` say otherwise."""
    earlier = {
        name: [
            other
            for other in passes
            if other in _names(passes[name].after) or name in _names(passes[other].before)
        ]
        for name in passes
    }
    sorter = graphlib.TopologicalSorter(earlier)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        circle = " before ".join(error.args[1])
        raise InputError(f"passes ask for an impossible order, {circle}; skip one") from None
    phased = _with_agreeing_phases(passes)
    rank = {name: (found.phase, position) for position, (name, found) in enumerate(phased.items())}
    ready: list[str] = []
    ordered = []
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()], key=rank.__getitem__)
        ordered.append(phased[ready.pop(0)])
        sorter.done(ordered[-1].name)
    return ordered


def _with_agreeing_phases(passes: dict[str, Pass]) -> dict[str, Pass]:
    """Move each pass to a phase in which its own `before` and `after` can hold."""
    phases = {name: found.phase for name, found in passes.items()}
    for _ in passes:
        for name, found in passes.items():
            first = [phases[other] for other in _names(found.after) if other in phases]
            last = [phases[other] for other in _names(found.before) if other in phases]
            phases[name] = max([min([phases[name], *last]), *first])
    return {
        name: found if found.phase is phases[name] else replace(found, phase=phases[name])
        for name, found in passes.items()
    }


def _names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
