"""The core of attention, recognized from its Softmax: what happens between the two products."""

import math
from dataclasses import dataclass, replace
from typing import Any

from graphopt import (
    DataType,
    Decline,
    Node,
    Path,
    Rewriter,
    Value,
    constraint,
    exclusive,
    extractor,
    followed_by,
    op,
    scalar,
    through,
    used_by,
    value,
)
from graphopt.toolkit import VIEWS

from ..common.reshaping import Shape
from ..common.uses import free_to_round
from .cores import data_readers, scaled
from .heads import Operand
from .products import query_and_key, value_and_output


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
    zeroes_nan: bool

    @property
    def inner_values(self) -> tuple[Value, ...]:
        return *self.scores.stages, *self.weights


@constraint("the scores or the weights are used elsewhere")
def _read_once(rw: Rewriter, x: Value) -> bool:
    return data_readers(x) == 1 and not x.is_graph_output()


@constraint("the scores or the weights are used elsewhere")
def _read_twice(rw: Rewriter, x: Value) -> bool:
    return data_readers(x) == 2


_PRODUCT = op("MatMul", "Einsum")
_FLOATS = [dtype for dtype in DataType if dtype.is_floating_point()]
_MATRICES = (..., "rows", "columns")
# Another precision, or another grouping of the leading axes.
_SAME_MATRICES = value(
    "_",
    op(*VIEWS, "Cast")(_read_once(value("previous", shape=_MATRICES, dtype=_FLOATS)), ...),
    shape=_MATRICES,
    dtype=_FLOATS,
)
_SCORING = (
    op.Add("previous", "bias")
    | op.Where("shown", "previous", scalar("fill"))
    | op.Where("hidden", scalar("fill"), "previous")
    | scaled("factor", "previous")
    | op("Max", "Clip")("previous", scalar("floor"))
    | op.Tanh("previous", name="cap")
    | _SAME_MATRICES
)
_SCORES = through(
    _read_once(_SCORING),
    _read_once(_PRODUCT("_", "_", name="product")),
    name="scoring",
    nearest_first=True,
)
# Zeros in rows that are wholly masked, which Attention gives too.
_WITHOUT_NAN = op.Where(exclusive(op.IsNaN("previous")), 0, _read_twice("previous"))
_WEIGHTED = used_by(_read_once("_"), free_to_round(_PRODUCT(name="weighting")))


@extractor(
    followed_by(
        op.Softmax(_SCORES, axis=-1), _SAME_MATRICES | _WITHOUT_NAN, _WEIGHTED, name="weights"
    )
)
def attention_core(
    rw: Rewriter, product: Node, scoring: Path, weights: Path, weighting: Node
) -> Core:
    scores = Scores(product, scoring.values)
    for step in scoring.steps:
        scores = _after(rw, scores, step)
    query, key = query_and_key(rw, product)
    values, output = value_and_output(rw, weighting, weights.values[-1])
    zeroes_nan = any(node.op_type == "Where" for node in weights.nodes)
    core = Core(query, key, values, output, scores, weights.values, zeroes_nan)
    _require_same_sizes(rw, core)
    return core


def _after(rw: Rewriter, scores: Scores, step: dict[str, Any]) -> Scores:
    at, is_plain = step["previous"], not (scores.masks or scores.softcap)
    if step["floor"] == float(rw.dtype(at).min):
        return replace(scores, floored=True)
    if step["rows"] is not None:
        return scores
    if scores.floored or step["floor"] is not None or (step["cap"] and not is_plain):
        raise Decline("the scores are not a product that is only scaled and masked")
    if step["cap"]:
        return replace(scores, softcap=1.0)
    if step["factor"]:
        return scores.times(step["factor"])
    if step["bias"]:
        return replace(scores, masks=(*scores.masks, Bias(at, step["bias"])))
    fill = Fill(at, step["shown"] or step["hidden"], bool(step["shown"]), step["fill"])
    return replace(scores, masks=(*scores.masks, fill))


def _require_same_sizes(rw: Rewriter, core: Core) -> None:
    """No mask, and no broadcasting in the second product, may make more rows of scores."""

    def rows(shape: Shape) -> Shape:
        return math.prod(shape[:-2]), *shape[-2:-1]

    shapes = [*map(rw.shape, core.inner_values), core.output.shape(rw)]
    if len(set(map(rows, shapes))) > 1:
        raise Decline("the scores may be broadcast to a larger shape")
    query, key, values = (each.shape(rw) for each in (core.query, core.key, core.value))
    if key[-2] != values[-2] or query[-1] != key[-1]:
        raise Decline("queries, keys and values may differ in size")
    if not isinstance(query[-1], int) or not isinstance(values[-1], int):
        raise Decline("the size of a head is not fixed")
