"""float16, for the weights and the arithmetic that can bear it.

ports       which operands and results of a node can be float16
hazards     which nodes must stay float32, whatever the samples show
drafting    a graph with some of its nodes in float16, at the fewest Casts
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from graphopt import (
    DataType,
    LayerChoice,
    Node,
    Options,
    Pass,
    Replacement,
    Rewrite,
    Rewriter,
    Target,
    Value,
    graph_rule,
)
from graphopt.toolkit import Search

from ...common.naming import name_of
from ...common.uses import readers
from ..reporting import SENSITIVE, note_functions
from .drafting import Drafter, weight_bytes
from .hazards import LARGEST, Hazards

# From here on, a LayerNorm is one node, whose kernel squares and sums in float32.
_FUSED_NORM_OPSET = 17
# Where nodes compute in float16 they convert their own weights, and a Cast has to be worth more.
_LEAST_STORED = {False: 64, True: 4096}
_NODE_WORTH = 1000
_QUANTIZERS = ("DequantizeLinear", "QuantizeLinear", "QLinearConv", "QLinearMatMul")
_MOST_RUNS = 64
_NOTHING = "--float16 converted nothing: the model has no float32 weights or arithmetic for it"


@graph_rule
def to_float16(rw: Rewriter) -> Iterator[Replacement]:
    """The weights have first call on the budget, since they are most of the size."""
    if not rw.options.float16 or rw.graph is not rw.model.graph:
        return
    note_functions(rw, "float16")
    drafter, hazards = Drafter(rw), Hazards(rw)
    sizes = {each: size for each in _weights(rw) if (size := _storable_size(rw, each, hazards))}
    weights = _choose_weights(rw, drafter, sizes)
    nodes = _choose_nodes(rw, drafter, hazards, weights)
    graphs = [rw.model.graph, *rw.model.graph.subgraphs()]
    # Bodies go first, while the outer values that they read are still the old ones.
    for rw.graph in reversed(graphs):
        if own := [node for node in nodes if node.graph is rw.graph]:
            yield Rewrite(drafter.converted(own, hazards), error=math.inf)
    for rw.graph in graphs:
        left = [weight for weight in weights if weight.graph is rw.graph]
        yield Rewrite(drafter.stored(left), error=math.inf)
    if weights or nodes:
        return
    if (sizes or hazards.ports) and not (rw.options.int4 or rw.options.int8):
        raise rw.calibration.out_of_reach("float16")
    rw.calibration.problems.append(_NOTHING)


def _choose_nodes(
    rw: Rewriter, drafter: Drafter, hazards: Hazards, weights: Sequence[Value]
) -> list[Node]:
    def draft(nodes: Sequence[Node]) -> dict[Value, Value]:
        inside = drafter.with_fewest_casts(nodes, hazards)
        return drafter.stored(weights) | drafter.converted(inside, hazards)

    search = Search(
        rw,
        rw.calibration,
        list(hazards.ports),
        draft,
        lambda nodes: {node: _NODE_WORTH + weight_bytes(rw, node) for node in nodes},
        lambda node: drafter.converted([node], hazards),
    )
    chosen = search.best(_MOST_RUNS)
    inside = dict.fromkeys(drafter.with_fewest_casts(chosen, hazards))
    reasons = hazards.reasons | dict.fromkeys(set(hazards.ports) - set(chosen), SENSITIVE)
    for node in rw.model.graph.all_nodes():
        if node in reasons or (node in inside and weight_bytes(rw, node) and not rw.options.int4):
            outcome = ("float", reasons[node]) if node in reasons else ("float16", "")
            choice = LayerChoice(name_of(node), node.op_type, *outcome, search.sqnr.get(node))
            rw.calibration.choices.append(choice)
    return list(inside)


def _choose_weights(rw: Rewriter, drafter: Drafter, sizes: Mapping[Value, float]) -> list[Value]:
    search = Search(
        rw, rw.calibration, list(sizes), drafter.stored, lambda some: {w: sizes[w] for w in some}
    )
    chosen = search.best(_MOST_RUNS)
    for weight in sizes:
        if weight not in chosen or not rw.target.computes_in_half:
            outcome = ("weights", "") if weight in chosen else ("float", SENSITIVE)
            operator, sqnr = readers(weight)[0].op_type, search.sqnr.get(weight)
            rw.calibration.choices.append(LayerChoice(str(weight.name), operator, *outcome, sqnr))
    return chosen


def _weights(rw: Rewriter) -> dict[Value, None]:
    return {value: None for node in rw.model.graph.all_nodes() for value in node.inputs if value}


def _storable_size(rw: Rewriter, weight: Value, hazards: Hazards) -> float:
    tensor = rw.tensor(weight)
    least = _LEAST_STORED[rw.target.computes_in_half]
    if tensor is None or tensor.dtype != DataType.FLOAT or tensor.size < least:
        return 0
    # A quantizer's scale has to be a constant for a runtime to see the pattern.
    users = readers(weight)
    if weight.is_graph_output() or any(
        hazards.needs_exact_weights(n) or n.op_type in _QUANTIZERS for n in users
    ):
        return 0
    return tensor.size if np.abs(tensor.numpy()).max() <= LARGEST else 0


def _needs(options: Options, target: Target) -> int | None:
    return _FUSED_NORM_OPSET if options.float16 and target.computes_in_half else None


FLOAT16 = Pass(
    "float16",
    [to_float16],
    description="Convert to float16 within the accuracy budget, if --float16 asks for it",
    needs=_needs,
    lossy=True,
)
