"""The rule: fit every layer, find those that the budget allows, and propose them one by one."""

from collections.abc import Collection, Iterator, Mapping

from graphopt import (
    Array,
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
from .headroom import widen_quiet_layers
from .layers import Layer, Site, is_quantized
from .recipes import link_error
from .saturation import FULL_RANGE, REDUCED_RANGE, host_saturates, would_saturate
from .selection import Judge, Ranking, search
from .sensitivity import measure_sensitivities
from .trimming import trim_profiles


@graph_rule
def quantize(rw: Rewriter) -> Iterator[Replacement]:
    if rw.options.int8 is None or rw.graph is not rw.model.graph or rw.calibration.choices:
        return
    if is_quantized(rw):
        rw.calibration.notes.append("the model is already quantized, so --int8 left it as it is")
        return
    _require_opset(rw)
    if rw.model.functions:
        rw.calibration.notes.append(
            "--int8 does not look into functions; --enable inline-functions opens them"
        )
    candidates = Candidates(rw, _weight_limit(rw))
    if not candidates.recipes:
        rw.calibration.notes.append(
            "--int8 found no float32 layer with constant weights that it can quantize"
        )
        rw.calibration.choices += _choices(rw, candidates, {}, {})
        return
    noises = measure_sensitivities(rw, candidates)
    judge = Judge(rw)
    candidates, noises = widen_quiet_layers(candidates, noises, judge.budget)
    ranking = Ranking(candidates, noises, auto=rw.options.int8 == "auto")
    chosen, noise = search(candidates, ranking, judge)
    candidates = trim_profiles(candidates, chosen, noise, ranking, judge)
    _warn_of_saturation(rw, candidates, chosen)
    left = {
        layer: "it costs too much accuracy for what it gains"
        if ranking.pays(layer, chosen)
        else SLOWER
        for layer in candidates.recipes
        if layer not in chosen
    }
    choices = _choices(rw, candidates, noises, left)
    yield from _proposals(rw, candidates, chosen)
    rw.calibration.choices += choices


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
) -> Iterator[Replacement]:
    """Each layer from float to float, so that it is checked alone; then the joins between them."""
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
            successors[old] = new
            written |= drafter.written
            joins += [(again, written[at]) for at, again in drafter.read.items() if at in written]
    for again, integers in joins:
        yield Rewrite({again: integers}, shared=_nodes_between(integers, again))


def _nodes_between(first: Value, last: Value) -> list[Node]:
    """The trip to float and back, which changes no integer."""
    nodes: list[Node] = []
    value: Value | None = last
    while value is not None and value is not first and (node := value.producer()) is not None:
        nodes.append(node)
        value = node.inputs[0]
    return nodes


def _choices(
    rw: Rewriter, candidates: Candidates, noises: Mapping[Layer, Array], left: Mapping[Layer, str]
) -> list[LayerChoice]:
    choices = {
        node: LayerChoice(_label(node), node.op_type, reason=reason)
        for node, reason in candidates.reasons.items()
    }
    for layer, noise in noises.items():
        node, recipe = layer.node, candidates.recipes[layer]
        reason = "; ".join(filter(None, [candidates.reasons.get(node), left.get(layer)]))
        form, used = ("float", ()) if layer in left else (recipe.form.value, recipe.techniques)
        sqnr = decibels(float(noise.max()))
        choices[node] = LayerChoice(_label(node), node.op_type, form, reason, sqnr, used)
    position = {node: at for at, node in enumerate(rw.model.graph.all_nodes())}
    return [choices[node] for node in sorted(choices, key=lambda n: position.get(n, len(position)))]


def _label(node: Node) -> str:
    return str(node.name or node.outputs[0].name)
