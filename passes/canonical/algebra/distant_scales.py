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
    Path,
    Pattern,
    Replacement,
    Rewriter,
    Value,
    const,
    exclusive,
    extractor,
    graph_rule,
    op,
    rule,
    through,
)
from graphopt.toolkit import PRODUCTS, VIEWS, operand

from ...common.uses import STORED_TWICE, is_free_to_change, local, own
from .affine import Affine, scale, shift, stored
from .fused import movable
from .linear import WEIGHTED, linear_of

# f(k x) = k f(x), for every number k or for positive ones.
_ANY_FACTOR = (*VIEWS, "Transpose", "Slice", "Gather", "AveragePool", "GlobalAveragePool")
_POSITIVE_FACTOR = ("Relu", "LeakyRelu", "MaxPool", "GlobalMaxPool")
_SUMS = ("Add", "Sub", "AveragePool", "GlobalAveragePool")


class _Scaled(NamedTuple):
    """A value that is computed from `step` by way of `path`."""

    step: Affine
    path: Path


def _private(pattern: Pattern) -> Pattern:
    return local(exclusive(pattern))


@extractor(op.MatMul("x", "other") | op.MatMul("other", "x"), operands=["x"])
def _times_activation(rw: Rewriter, x: Value, other: Value) -> Value | None:
    """Not in float16, where a scale may be there to keep the product in range."""
    is_variable = other is not x and rw.tensor(other) is None
    return other if is_variable and rw.dtype(x) != DataType.FLOAT16 else None


_COMMUTING = _private(
    op(*_ANY_FACTOR, *_POSITIVE_FACTOR).outputs(1)[0]
    | _times_activation("_", "previous")
    | movable(shift("_", "previous"))
)


@extractor(movable(scale("step", "x")), operands=["x"])
def _scaling(rw: Rewriter, step: Affine) -> Affine | None:
    if not step.scale.all():
        return None
    return replace(step, scale=step.scale.reshape(())) if step.is_scalar(rw) else step


@extractor(through(_COMMUTING, _private(_scaling("step")), name="path", nearest_first=True))
def _scaled(rw: Rewriter, step: Affine, path: Path) -> _Scaled:
    _require_commuting(rw, path, step)
    if step.scale.ndim and rw.shape(step.x) != rw.shape(path.values[0]):
        raise Decline("the constant broadcasts the result")
    return _Scaled(step, path)


_WEIGHTED = _private(op(*WEIGHTED)("_", own(const()), ..., name="source"))


@rule(_scaling("step", through(_COMMUTING, _WEIGHTED, name="path", nearest_first=True)))
def into_earlier_weights(rw: Rewriter, source: Node, path: Path, step: Affine) -> Replacement:
    """k f(x W) = f(x (k W))"""
    _require_commuting(rw, path, step)
    return _along(rw, path, linear_of(rw, source).with_outputs(step), step.scale)


@rule(op(*PRODUCTS)(_scaled("x"), own(const()), ..., name="product"))
def into_later_weights(rw: Rewriter, x: _Scaled, product: Node) -> Replacement:
    """f(k x) W = f(x) (k W)"""
    if product.inputs[0] in product.inputs[1:]:
        return Decline("the scaled value is also the bias")
    return linear_of(rw, product).with_inputs(replace(x.step, x=_unscaled(rw, x)))


@graph_rule
def scale_one_operand(rw: Rewriter) -> Iterator[Replacement]:
    """(j A)(k B) = (j k A) B. It goes first, so that one weight changes rather than two."""
    for node in [node for node in rw.graph if node.op_type == "MatMul" and not node.domain]:
        try:
            yield _with_one_scale(rw, node.outputs[0], operand(node), operand(node, 1))
        except Decline as reason:
            yield reason


def _with_one_scale(rw: Rewriter, product: Value, a: Value, b: Value) -> Replacement:
    if not _times_activation.of(rw, product) or not (right := _scaled.of(rw, b)):
        return None
    if not (left := _scaled.of(rw, a)) or left.step.scale.ndim or right.step.scale.ndim:
        return None
    both = stored(left.step.scale * right.step.scale, rw.dtype(a))
    return {product: rw.op.MatMul(rw.op.Mul(_unscaled(rw, left), both), _unscaled(rw, right))}


def _require_commuting(rw: Rewriter, path: Path, step: Affine) -> None:
    op_types = {node.op_type for node in path.nodes}
    if rw.dtype(step.x) == DataType.FLOAT16 and not op_types.isdisjoint(_SUMS):
        raise Decline("the scale may be what keeps a float16 sum in range")
    if step.scale.min() < 0 and not op_types.isdisjoint(_POSITIVE_FACTOR):
        raise Decline("a negative scale does not cross a Relu or a maximum")
    if step.scale.ndim and not op_types <= {"Add", "Sub", "Relu", "LeakyRelu"}:
        raise Decline("only one number crosses operators that move or mix the channels")


def _unscaled(rw: Rewriter, scaled: _Scaled) -> Value:
    """Draft the value without the node that scaled it."""
    return _along(rw, scaled.path, scaled.step.x, 1 / scaled.step.scale)


def _along(rw: Rewriter, path: Path, x: Value, factor: Array) -> Value:
    """Draft `path` on `x`, which is its source times `factor`."""
    for node, old in zip(path.nodes, path.values, strict=False):
        inputs: list[Value | Array | None] = [x if each is old else each for each in node.inputs]
        if node.op_type in ("Add", "Sub"):
            position = 1 - node.inputs.index(old)
            if not is_free_to_change(rw, operand(node, position)):
                raise Decline(STORED_TWICE)
            addend = np.asarray(rw.constant(node.inputs[position]))
            if (scaled := addend * factor).size > max(addend.size, factor.size):
                raise Decline("a constant would grow")
            inputs[position] = stored(scaled, rw.dtype(x))
        x = rw.copy(node, *inputs).outputs[0]
    return x
