"""Constant scales, folded into weights across the operators that commute with them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphopt import (
    Array,
    DataType,
    Decline,
    Node,
    Replacement,
    Rewriter,
    Value,
    graph_rule,
    op,
    rule,
)
from graphopt.toolkit import PRODUCTS, VIEWS

from ...common.axes import operand
from ...common.uses import is_free_to_change
from .affine import Affine, stored
from .fused import movable_affine
from .linear import WEIGHTED, linear_of

# f(k x) = k f(x), for every number k or for positive ones.
_ANY_FACTOR = (*VIEWS, "Transpose", "Slice", "Gather", "AveragePool", "GlobalAveragePool")
_POSITIVE_FACTOR = ("Relu", "LeakyRelu", "MaxPool", "GlobalMaxPool")
_SUMS = ("Add", "Sub", "AveragePool", "GlobalAveragePool")
_SCALING = ("Mul", "Div", "Neg")
_LONGEST_PATH = 8


class _Path(NamedTuple):
    """Nodes that are each read only by the next, with the position of the input on the path."""

    source: Node
    steps: tuple[tuple[Node, int], ...]


@rule(op(*_SCALING)(name="scaling"))
def into_earlier_weights(rw: Rewriter, scaling: Node) -> Replacement:
    if (step := _pure_scale(rw, scaling)) is None:
        return None
    for path in _paths_to(rw, step.x):
        if path.source.op_type in WEIGHTED and _commutes(rw, path, step):
            weight = operand(path.source, 1)
            if is_free_to_change(rw, weight):
                scaled = linear_of(rw, path.source).with_outputs(step)
                return _along(rw, path, scaled, step.scale)
    return Decline("no weight of its own comes before it")


@rule(op(*PRODUCTS)("x", "weight", ..., name="product"))
def into_later_weights(rw: Rewriter, x: Value, weight: Value, product: Node) -> Replacement:
    if is_free_to_change(rw, weight) and (found := _without_scale(rw, x)):
        return linear_of(rw, product).with_inputs(found)
    return None


@graph_rule
def scale_one_operand(rw: Rewriter) -> Iterator[Replacement]:
    """(j A)(k B) = (j k A) B. It goes first, so that one weight changes rather than two."""
    for node in [node for node in rw.graph if node.op_type == "MatMul" and not node.domain]:
        try:
            merged = _with_one_scale(rw, operand(node), operand(node, 1))
            yield {node.outputs[0]: merged} if merged else None
        except Decline as reason:
            yield reason


def _with_one_scale(rw: Rewriter, a: Value, b: Value) -> Value | None:
    """In float16 the two factors are there to keep the range."""
    if rw.dtype(a) == DataType.FLOAT16 or a is b or not (right := _without_scale(rw, b)):
        return None
    left = _without_scale(rw, a)
    if left is None or left.scale.ndim or right.scale.ndim:
        return None
    factor = stored(left.scale * right.scale, rw.dtype(a))
    return rw.op.MatMul(rw.op.Mul(left.x, factor), right.x)


def _without_scale(rw: Rewriter, value: Value) -> Affine | None:
    """`value` as a drafted value times a constant, which saves the node that scaled it."""
    for path in _paths_to(rw, value):
        step = _pure_scale(rw, path.source)
        if step is not None and _commutes(rw, path, step) and _keeps_shape(rw, path.source, step):
            return replace(step, x=_along(rw, path, step.x, 1 / step.scale))
    return None


def _pure_scale(rw: Rewriter, node: Node) -> Affine | None:
    step = movable_affine(rw, node) if node.op_type in _SCALING else None
    if step is None or not step.scale.all():
        return None
    return replace(step, scale=step.scale.reshape(())) if step.is_scalar(rw) else step


def _keeps_shape(rw: Rewriter, node: Node, step: Affine) -> bool:
    return step.scale.ndim == 0 or rw.shape(step.x) == rw.shape(node.outputs[0])


def _paths_to(
    rw: Rewriter, value: Value, steps: tuple[tuple[Node, int], ...] = ()
) -> Iterator[_Path]:
    node = rw.producer(value)
    if node is None or node.graph is not rw.graph or len(steps) > _LONGEST_PATH:
        return
    is_read_once = sum(user.graph is not None for user, _ in value.uses()) == 1
    if is_read_once and not value.is_graph_output() and len(node.outputs) == 1:
        yield _Path(node, steps)
        for position in _linear_inputs(rw, node):
            yield from _paths_to(rw, operand(node, position), ((node, position), *steps))


def _linear_inputs(rw: Rewriter, node: Node) -> list[int]:
    if node.op_type in (*_ANY_FACTOR, *_POSITIVE_FACTOR):
        return [0]
    if node.op_type == "MatMul":
        is_activation = all(rw.tensor(value) is None for value in node.inputs)
        return [0, 1] if is_activation and rw.dtype(node.outputs[0]) != DataType.FLOAT16 else []
    if node.op_type in ("Add", "Sub") and (step := movable_affine(rw, node)):
        position = node.inputs.index(step.x)
        return [position] if is_free_to_change(rw, operand(node, 1 - position)) else []
    return []


def _commutes(rw: Rewriter, path: _Path, step: Affine) -> bool:
    op_types = {node.op_type for node, _ in path.steps}
    if rw.dtype(step.x) == DataType.FLOAT16 and not op_types.isdisjoint(_SUMS):
        return False  # The scale may be what keeps the sum in range.
    if step.scale.min() < 0 and not op_types.isdisjoint(_POSITIVE_FACTOR):
        return False
    return step.scale.ndim == 0 or op_types <= {"Add", "Sub", "Relu", "LeakyRelu"}


def _along(rw: Rewriter, path: _Path, value: Value, factor: Array) -> Value:
    """Draft `path` on `value`, which is its source times `factor`."""
    for node, position in path.steps:
        inputs: list[Value | Array | None] = list(node.inputs)
        inputs[position] = value
        if node.op_type in ("Add", "Sub"):
            shift = np.asarray(rw.constant(node.inputs[1 - position]))
            if (scaled := shift * factor).size > max(shift.size, factor.size):
                raise Decline("a constant would grow")
            inputs[1 - position] = stored(scaled, rw.dtype(value))
        value = rw.copy(node, *inputs).outputs[0]
    return value
