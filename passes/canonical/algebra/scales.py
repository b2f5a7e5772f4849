"""Constant scales and shifts, folded into the weights right before or after them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphopt import (
    Array,
    Decline,
    Node,
    Path,
    Replacement,
    Rewriter,
    Value,
    const,
    exclusive,
    extractor,
    only_used_by,
    op,
    rule,
    through,
    used_by,
    value,
)
from graphopt.toolkit import PRODUCTS, VIEWS, IndexMap

from ...common.permutation import undone
from ...common.uses import STORED_TWICE, is_free_to_change, local, readers
from .affine import Affine, affine, shift, stored
from .fused import movable
from .linear import WEIGHTED, Linear, linear_of

_WEIGHTED = op(*WEIGHTED)("_", const(), ..., name="before")


class _Stepped(NamedTuple):
    """`step` follows `linear`, whose result nothing else reads but these Shape nodes."""

    linear: Linear
    step: Affine
    shapes: list[Node]

    def replaced_by(self, new: Value) -> dict[Value, Value]:
        measured = {
            node.outputs[0]: self.linear.rw.copy(node, new).outputs[0] for node in self.shapes
        }
        return {self.step.node.outputs[0]: new} | measured

    def scales_like(self, other: "_Stepped") -> bool:
        mine, theirs = (
            (s.linear.weight, s.linear.layout, s.linear.outputs_first) for s in (self, other)
        )
        return mine == theirs and np.array_equal(self.step.scale, other.step.scale)


_FOLLOWED = used_by(local(value("y", _WEIGHTED)), value("result", affine("step", "y")))


@extractor(only_used_by(_FOLLOWED, op.Shape | "result", name="users"))
def _stepped(rw: Rewriter, before: Node, step: Affine, users: list[Node]) -> _Stepped:
    return _Stepped(linear_of(rw, before), step, [node for node in users if node is not step.node])


@rule(affine("_", _stepped("first")))
def into_weights_before(rw: Rewriter, first: _Stepped) -> Replacement:
    """A large weight that several nodes share changes only if all of them scale it alike."""
    linear, step, _ = first
    if not step.scales or is_free_to_change(rw, linear.weight):
        return first.replaced_by(linear.with_outputs(step))
    changes: dict[Value, Value] = {}
    sharers = [_stepped.of(rw, reader.outputs[0]) for reader in readers(linear.weight)]
    if not all(other and first.scales_like(other) for other in sharers):
        return Decline(STORED_TWICE)
    scaled = rw.value(linear.scaled_outputs(step))
    for other in filter(None, sharers):
        changes |= other.replaced_by(other.linear.with_outputs(other.step, scaled))
    return changes


_PRODUCT = exclusive(_WEIGHTED) | exclusive(shift("bias", exclusive(_WEIGHTED)))
_VIEWED = through(exclusive(op(*VIEWS, "Transpose")), _PRODUCT, name="views", at_least=1)


@rule(affine("step", _VIEWED))
def into_weights_before_views(
    rw: Rewriter, before: Node, bias: Affine | None, views: Path, step: Affine
) -> Replacement:
    """Across views and Transposes that move the channels to another axis, or split them."""
    linear, y = linear_of(rw, before), before.outputs[0]
    if rw.shape(step.node.outputs[0]) != rw.shape(step.x) or rw.shape(views.values[0]) != rw.shape(
        y
    ):
        return Decline("the constant broadcasts the result")
    constants = (_by_channel(rw, each, views, linear.axis) for each in (step.scale, step.shift))
    step = Affine(step.node, y, *constants)
    step = step.after(bias) if bias else step
    if step.scales and not is_free_to_change(rw, linear.weight):
        return Decline(STORED_TWICE)
    if before.op_type == "MatMul" and rw.rank(y) != 2 and step.shifts and (bias or step.scales):
        scaled = linear.with_outputs(replace(step, shift=np.zeros(())))
        return views.redraft(rw, rw.op.Add(scaled, stored(step.shift, rw.dtype(y))))
    return views.redraft(rw, linear.with_outputs(step))


def _by_channel(rw: Rewriter, constant: Array, views: Path, axis: int) -> Array:
    """`constant`, which broadcasts after `views`, for the channels on `axis` before them."""
    source, result = rw.shape(views.values[0]), rw.shape(views.values[-1])
    if constant.size == 1:
        return constant.reshape(())
    # Walk back with the map of the constant's own elements.
    picks = IndexMap.of(constant.shape).repeated(result)
    for view in reversed(views.nodes):
        picks = undone(rw, view, picks)
    axes = picks.axes()
    if len(source) < -axis or not isinstance(source[axis], int):
        raise Decline("the number of channels is not known")
    loops = axes.pop(axis)
    if any(loop.stride != 0 for others in axes for loop in others):
        raise Decline("the constant varies along another axis than the channels")
    places = np.zeros(1, int)
    for size, stride in np.array(loops, int):
        places = np.add.outer(places, np.arange(size) * stride)
    return np.asarray(constant.ravel()[places]).reshape(-1, *[1] * (-1 - axis))


_SCALED = local(value("y", movable(affine("step"))))


@rule(op(*PRODUCTS)(only_used_by(_SCALED, op(*PRODUCTS)("y", const(), ...), name="users"), ...))
def into_weights_after(rw: Rewriter, y: Value, step: Affine, users: list[Node]) -> Replacement:
    """All the readers of the scaled value take the step over, or none does."""
    linears = [linear_of(rw, node) for node in users]
    if any(linear.bias is y for linear in linears):
        return Decline("the scaled value is also the bias")
    if step.scales and not all(is_free_to_change(rw, linear.weight) for linear in linears):
        return Decline(STORED_TWICE)
    return {linear.node.outputs[0]: linear.with_inputs(step) for linear in linears}
