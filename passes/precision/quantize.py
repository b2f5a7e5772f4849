"""The rule: fit every layer, find those that the budget allows, and propose them one by one."""

from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import replace

from graphopt import (
    LayerChoice,
    Node,
    Replacement,
    Rewrite,
    Rewriter,
    Value,
    graph_rule,
)
from graphopt.toolkit import Search

from .candidates import Candidates
from .cost import SLOWER
from .dialect import Dialect, least_opset
from .drafting import Drafter
from .layers import Layer, Site
from .recipes import Recipe, link_error
from .reporting import (
    SENSITIVE,
    float_choices,
    is_quantized_already,
    require_opset,
    warn_of_no_layers,
)
from .saturation import FULL_RANGE, REDUCED_RANGE, host_saturates, would_saturate
from .shortcuts import quantize_shortcuts
from .trimming import trim_profiles

_UNVERIFIED = "its quantized form was not verified"
# The modelled time, in picoseconds, beyond which no further sample measures sensitivities.
_EFFORT, _MOST_SAMPLES, _AROUND_A_LAYER = 8e12, 8, 1500


@graph_rule
def quantize(rw: Rewriter) -> Iterator[Replacement]:
    if rw.options.int8 is None or rw.graph is not rw.model.graph:
        return
    if rw.calibration.choices or rw.calibration.problems or is_quantized_already(rw, "int8"):
        return
    require_opset(rw, "int8", least_opset(rw.options, rw.target))
    candidates = Candidates(rw, _weight_limit(rw))
    choices = float_choices(rw, candidates.reasons, candidates.recipes)
    if candidates.recipes:
        yield from _quantize_within_budget(rw, candidates, choices)
    else:
        warn_of_no_layers(rw, "int8", candidates.reasons)
    rw.calibration.choices += choices.values()


def _quantize_within_budget(
    rw: Rewriter, candidates: Candidates, choices: dict[Node, LayerChoice]
) -> Iterator[Replacement]:
    layers = list(candidates.recipes)
    search = Search(rw, rw.calibration, layers, candidates.draft, candidates.gains)
    search.measure(_affordable_samples(rw, candidates), most_runs=max(len(layers), 4))
    if not (chosen := search.best()):
        raise rw.calibration.out_of_reach("int8")
    candidates = trim_profiles(rw, candidates, chosen, search)
    _warn_of_saturation(rw, candidates, chosen)
    reasons = {
        layer: SENSITIVE if layer in candidates.gains([*chosen, layer]) else SLOWER
        for layer in layers
        if layer not in chosen
    }
    landed = yield from _proposals(rw, candidates, chosen)
    if Dialect.of(rw.target).symmetric and rw.options.int8 != "weights":
        yield from quantize_shortcuts(rw)
    for layer, recipe in candidates.recipes.items():
        choice = replace(choices[layer.node], sqnr=search.sqnr[layer])
        if layer.node in landed:
            choice = replace(choice, form=recipe.form.value, techniques=recipe.techniques)
        else:
            reason = reasons.get(layer, _UNVERIFIED)
            choice = replace(choice, reason="; ".join(filter(None, [choice.reason, reason])))
        choices[layer.node] = choice


def _affordable_samples(rw: Rewriter, candidates: Candidates) -> Sequence[int]:
    """The last sample is among them, since it may take another branch than the first."""
    around = sum(load.outputs for load in candidates.loads.values()) * _AROUND_A_LAYER
    affordable = int(_EFFORT / max((candidates.time + around) * len(candidates.recipes), 1))
    first, fitting = min(max(affordable, 1), _MOST_SAMPLES), rw.calibration.fitting
    has_bodies = any(layer.node.graph is not rw.model.graph for layer in candidates.recipes)
    return list(dict.fromkeys([*fitting[:first], *[fitting[-1]] * has_bodies]))


def _weight_limit(rw: Rewriter) -> int:
    if rw.options.reduce_range:
        return REDUCED_RANGE
    if rw.options.int8 != "weights" and not Dialect.of(rw.target).symmetric and host_saturates(rw):
        rw.calibration.notes.append(
            "this CPU has no VNNI and would saturate, so --reduce-range was turned on"
        )
        return REDUCED_RANGE
    return FULL_RANGE


def _warn_of_saturation(rw: Rewriter, candidates: Candidates, chosen: Collection[Layer]) -> None:
    count = sum(
        would_saturate(candidates.recipes[layer], candidates.statistics.examples(layer))
        for layer in chosen
    )
    if count:
        rw.calibration.notes.append(
            f"{count} int8 layer{'s' * (count > 1)} would saturate on an x86 CPU without VNNI; "
            "pass --reduce-range if the model may run on one"
        )


def _proposals(
    rw: Rewriter, candidates: Candidates, chosen: Collection[Layer]
) -> Generator[Replacement, None, set[Node]]:
    """Each layer from float to float, so that it is checked alone; then the joins between them.

    Returns the nodes whose rewrites landed.
    """
    landed = set()
    successors: dict[Value, Value] = {}
    written: dict[Site, Value] = {}
    joins: list[tuple[Value, Value]] = []
    for step in candidates.steps(chosen):
        old, drafter = step.output, Drafter(rw, candidates.grids, successors)
        if isinstance(step, Recipe):
            node, error = step.layer.node, step.error
        else:
            node, error = step.node, link_error(step, candidates.grids)
        rw.graph, new = old.graph or rw.graph, drafter.step(step)
        yield (rewrite := Rewrite({old: new}, error=error))
        if rewrite.committed:
            landed.add(node)
            successors[old] = new
            written |= drafter.written
            joins += [(again, written[at]) for at, again in drafter.read.items() if at in written]
    for again, integers in joins:
        if again.graph is not None and again.graph is integers.graph:
            rw.graph = again.graph
            yield Rewrite({again: integers}, shared=_nodes_between(integers, again))
    rw.graph = rw.model.graph
    return landed


def _nodes_between(first: Value, last: Value) -> list[Node]:
    """The trip to float and back, which changes no integer."""
    nodes: list[Node] = []
    value: Value | None = last
    while value is not None and value is not first and (node := value.producer()) is not None:
        nodes.append(node)
        value = node.inputs[0]
    return nodes
