"""The rule: fit every layer, find those that the budget allows, and propose them one by one."""

from collections.abc import Collection, Generator, Iterator
from dataclasses import replace

from graphopt import (
    InputError,
    LayerChoice,
    Node,
    Replacement,
    Rewrite,
    Rewriter,
    Value,
    decibels,
    graph_rule,
)

from .candidates import Candidates
from .cost import SLOWER
from .dialect import Dialect, least_opset
from .drafting import Drafter
from .layers import Layer, Site, all_nodes, is_quantized
from .recipes import link_error
from .saturation import FULL_RANGE, REDUCED_RANGE, host_saturates, would_saturate
from .selection import Judge, Ranking, search
from .sensitivity import measure_sensitivities
from .trimming import trim_profiles

_ALREADY_QUANTIZED = "the model is already quantized, so --int8 left it as it is"
_FUNCTIONS = "--int8 does not look into functions; --enable inline-functions opens them"
_NO_LAYERS = "--int8 found no float32 layer with constant weights that it can quantize"
_SENSITIVE = "it costs too much accuracy for what it gains"
_UNVERIFIED = "its quantized form was not verified"


@graph_rule
def quantize(rw: Rewriter) -> Iterator[Replacement]:
    if rw.options.int8 is None or rw.graph is not rw.model.graph or rw.calibration.choices:
        return
    if is_quantized(rw):
        rw.calibration.notes.append(_ALREADY_QUANTIZED)
        return
    _require_opset(rw)
    if rw.model.functions:
        rw.calibration.notes.append(_FUNCTIONS)
    candidates = Candidates(rw, _weight_limit(rw))
    choices = _float_choices(rw, candidates)
    if candidates.recipes:
        yield from _quantize_within_budget(rw, candidates, choices)
    else:
        rw.calibration.notes.append(_NO_LAYERS)
    rw.calibration.choices += choices.values()


def _quantize_within_budget(
    rw: Rewriter, candidates: Candidates, choices: dict[Node, LayerChoice]
) -> Iterator[Replacement]:
    noises, judge = measure_sensitivities(rw, candidates), Judge(rw)
    ranking = Ranking(candidates, noises, auto=rw.options.int8 == "auto")
    chosen, noise = search(candidates, ranking, judge)
    candidates = trim_profiles(candidates, chosen, noise, ranking, judge)
    _warn_of_saturation(rw, candidates, chosen)
    reasons = {layer: _SENSITIVE if ranking.pays(layer, chosen) else SLOWER for layer in noises}
    landed = yield from _proposals(rw, candidates, chosen)
    for layer, recipe in candidates.recipes.items():
        choice = replace(choices[layer.node], sqnr=decibels(float(noises[layer].max())))
        if layer.node in landed:
            choice = replace(choice, form=recipe.form.value, techniques=recipe.techniques)
        else:
            reason = _UNVERIFIED if layer in chosen else reasons[layer]
            choice = replace(choice, reason="; ".join(filter(None, [choice.reason, reason])))
        choices[layer.node] = choice


def _require_opset(rw: Rewriter) -> None:
    if (least := least_opset(rw.options, rw.target)) and rw.opset < least:
        raise InputError(
            f"--int8 for {rw.target.name} needs opset {least}, and the model stayed at {rw.opset}; "
            f"pass --opset {least}"
        )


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
            f"{count} int8 layers would saturate on an x86 CPU without VNNI; "
            "pass --reduce-range if the model may run on one"
        )


def _proposals(
    rw: Rewriter, candidates: Candidates, chosen: Collection[Layer]
) -> Generator[Replacement, None, set[Node]]:
    """Each layer from float to float, so that it is checked alone; then the joins between them.

    Returns the nodes whose rewrites landed.
    """
    landed = set()
    recipes = {layer.node: candidates.recipes[layer] for layer in chosen}
    links = {link.node: link for link in candidates.chains.links_between(chosen)}
    successors: dict[Value, Value] = {}
    written: dict[Site, Value] = {}
    joins: list[tuple[Value, Value]] = []
    for node in list(rw.model.graph):
        drafter = Drafter(rw, candidates.grids, successors)
        if recipe := recipes.get(node):
            old, new, error = recipe.output, drafter.layer(recipe), recipe.error
        elif link := links.get(node):
            old, new, error = link.output, drafter.link(link), link_error(link, candidates.grids)
        else:
            continue
        yield (rewrite := Rewrite({old: new}, error=error))
        if rewrite.committed:
            landed.add(node)
            successors[old] = new
            written |= drafter.written
            joins += [(again, written[at]) for at, again in drafter.read.items() if at in written]
    for again, integers in joins:
        yield Rewrite({again: integers}, shared=_nodes_between(integers, again))
    return landed


def _nodes_between(first: Value, last: Value) -> list[Node]:
    """The trip to float and back, which changes no integer."""
    nodes: list[Node] = []
    value: Value | None = last
    while value is not None and value is not first and (node := value.producer()) is not None:
        nodes.append(node)
        value = node.inputs[0]
    return nodes


def _float_choices(rw: Rewriter, candidates: Candidates) -> dict[Node, LayerChoice]:
    """An entry for each node with weights, in the graph's order, as if none were quantized."""
    nodes = {*candidates.reasons, *(layer.node for layer in candidates.recipes)}
    return {
        node: LayerChoice(
            str(node.name or node.outputs[0].name),
            node.op_type,
            reason=candidates.reasons.get(node, ""),
        )
        for node in all_nodes(rw)
        if node in nodes
    }
