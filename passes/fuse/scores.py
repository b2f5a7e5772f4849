"""The core of attention, recognized from its Softmax: what happens between the two products."""

import math
from dataclasses import dataclass, replace

from graphopt import Decline, Node, Rewriter, Value, op
from graphopt.toolkit import VIEWS

from ..common.axes import axis_of, operand
from ..common.reshaping import Shape
from .cores import data_readers, has_one_data_reader, scalar, scaling
from .heads import Operand
from .products import BATCHED_PRODUCTS, query_and_key, value_and_output

_MAX_STEPS = 12
_WITHOUT_NAN = op.Where(op.IsNaN("x"), 0, "x")


@dataclass(frozen=True)
class Bias:
    """scores + value * factor, where the scores have the shape and type of `at`."""

    at: Value
    value: Value
    factor: float = 1.0


@dataclass(frozen=True)
class Fill:
    """The scores where `value` equals `keeps`, and the number `factor` elsewhere."""

    at: Value
    value: Value
    keeps: bool
    factor: float


@dataclass(frozen=True)
class Scores:
    """`masks` applied in turn to softcap * tanh(scale * product / softcap), or without a cap.

    If it is `floored`, minus infinity is then raised to the lowest float.
    """

    product: Node
    stages: tuple[Value, ...]
    scale: float = 1.0
    softcap: float = 0.0
    masks: tuple[Bias | Fill, ...] = ()
    floored: bool = False

    def times(self, factor: float) -> "Scores":
        masks = tuple(replace(mask, factor=mask.factor * factor) for mask in self.masks)
        return replace(self, scale=self.scale * factor, softcap=self.softcap * factor, masks=masks)


@dataclass(frozen=True)
class Core:
    """output = softmax(scores of query and key) @ value"""

    query: Operand
    key: Operand
    value: Operand
    output: Operand
    scores: Scores
    weights: tuple[Value, ...]

    @property
    def inner_values(self) -> tuple[Value, ...]:
        return *self.scores.stages, *self.weights

    @property
    def zeroes_nan(self) -> bool:
        return any((node := each.producer()) and node.op_type == "Where" for each in self.weights)


def find_core(rw: Rewriter, softmax: Node) -> Core:
    if axis_of(rw, softmax) != rw.rank(operand(softmax)) - 1:
        raise Decline("the Softmax is not over the last axis")
    weights, weighting = _weights_after(rw, softmax)
    if (scores := _scores(rw, operand(softmax), _MAX_STEPS)) is None:
        raise Decline("the scores are not a product that is only scaled and masked")
    query, key = query_and_key(rw, scores.product)
    value, output = value_and_output(rw, weighting, weights[-1])
    core = Core(query, key, value, output, scores, tuple(weights))
    _require_same_sizes(rw, core)
    return core


def _scores(rw: Rewriter, value: Value, steps: int) -> Scores | None:
    node = value.producer()
    if node is None or node.domain or not steps or not has_one_data_reader(value):
        return None
    if node.op_type in BATCHED_PRODUCTS:
        return Scores(node, (value,)) if len(node.inputs) == 2 else None
    scores = _step(rw, node, steps - 1)
    return scores and replace(scores, stages=(*scores.stages, value))


def _step(rw: Rewriter, node: Node, steps: int) -> Scores | None:
    if node.op_type in ("Add", "Where"):
        return _masked(rw, node, steps)
    if scaled := scaling(rw, node):
        scores = _scores(rw, scaled[0], steps)
        return scores.times(scaled[1]) if scores and not scores.floored else None
    if node.op_type in ("Max", "Clip"):
        lowest = float(rw.dtype(node.outputs[0]).min)
        found = rw.match(op.Max("x", lowest) | op.Clip("x", lowest), node.outputs[0])
        scores = _scores(rw, found["x"], steps) if found else None
        return scores and replace(scores, floored=True)
    if node.op_type == "Tanh":
        scores = _scores(rw, operand(node), steps)
        is_plain = scores and not scores.masks and not scores.softcap
        return replace(scores, softcap=1.0) if scores and is_plain else None
    return _scores(rw, operand(node), steps) if _keeps_matrices(rw, node) else None


def _masked(rw: Rewriter, node: Node, steps: int) -> Scores | None:
    first, second = operand(node, -2), operand(node, -1)
    for kept, other in ((first, second), (second, first)):
        mask: Bias | Fill
        if node.op_type == "Add":
            mask = Bias(kept, other)
        elif (number := scalar(rw, other)) is not None:
            mask = Fill(kept, operand(node), kept is first, number)
        else:
            continue
        if kept is not other and (scores := _scores(rw, kept, steps)) and not scores.floored:
            return replace(scores, masks=(*scores.masks, mask))
    return None


def _keeps_matrices(rw: Rewriter, node: Node) -> bool:
    """Whether `node` changes only the precision, or how the leading axes are grouped."""
    if node.op_type == "Cast":
        return all(rw.dtype(v).is_floating_point() for v in (operand(node), node.outputs[0]))
    return node.op_type in VIEWS and rw.shape(operand(node))[-2:] == rw.shape(node.outputs[0])[-2:]


def _weights_after(rw: Rewriter, softmax: Node) -> tuple[list[Value], Node]:
    """The attention weights at each step on their way to the second product, and that product."""
    stages = [softmax.outputs[0]]
    while not stages[-1].is_graph_output():
        nodes = data_readers(stages[-1])
        if not nodes or any(node.domain or node.graph is not softmax.graph for node in nodes):
            break
        if len(nodes) == 1 and nodes[0].op_type in BATCHED_PRODUCTS:
            return stages, nodes[0]
        if len(nodes) == 1 and _keeps_matrices(rw, nodes[0]):
            stages.append(nodes[0].outputs[0])
        elif len(nodes) == 2 and (guarded := _nan_guard(rw, stages[-1], nodes)):
            stages.append(guarded)
        else:
            break
    raise Decline("the weights do not go to a product alone")


def _nan_guard(rw: Rewriter, weights: Value, nodes: list[Node]) -> Value | None:
    """The weights with zeros in rows that are wholly masked, which Attention gives too."""
    for node in nodes:
        found = rw.match(_WITHOUT_NAN, node.outputs[0])
        if found and found["x"] is weights and rw.sole_consumer(operand(node)):
            return node.outputs[0]
    return None


def _require_same_sizes(rw: Rewriter, core: Core) -> None:
    """No mask, and no broadcasting in the second product, may make more rows of scores."""

    def rows(shape: Shape) -> Shape:
        return math.prod(shape[:-2]), *shape[-2:-1]

    shapes = [*map(rw.shape, core.inner_values), core.output.shape(rw)]
    if len(set(map(rows, shapes))) > 1:
        raise Decline("the scores may be broadcast to a larger shape")
    query, key, value = (each.shape(rw) for each in (core.query, core.key, core.value))
    if key[-2] != value[-2] or query[-1] != key[-1]:
        raise Decline("queries, keys and values may differ in size")
    if not isinstance(query[-1], int) or not isinstance(value[-1], int):
        raise Decline("the size of a head is not fixed")
