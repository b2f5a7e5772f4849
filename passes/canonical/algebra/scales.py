"""Constant scales and shifts, folded into the weights right before or after them."""

from dataclasses import replace

import numpy as np

from graphopt import Array, Decline, Node, Replacement, Rewriter, Value, op, rule
from graphopt.toolkit import PRODUCTS, VIEWS, IndexMap

from ...common.axes import operand
from ...common.permutation import undone
from ...common.uses import is_free_to_change, readers, require_unshared
from .affine import AFFINE, Affine, affine_of, stored
from .fused import movable_affine
from .linear import WEIGHTED, Linear, linear_of

_LONGEST_CHAIN = 3
_WEIGHTED = op(*WEIGHTED)(name="before")
_VIEW = op(*VIEWS, "Transpose")


@rule(op(*AFFINE)(_WEIGHTED, ...) | op.Sub("_", _WEIGHTED))
def into_weights_before(rw: Rewriter, before: Node) -> Replacement:
    """A large weight that several nodes share changes only if all of them scale it alike."""
    linear, step, result = _with_next_step(rw, before)
    if not step.scales or is_free_to_change(rw, linear.weight):
        return _replacing(rw, linear, result, linear.with_outputs(step))
    sharers = [_with_next_step(rw, reader) for reader in readers(linear.weight)]
    if not all(_scale_alike(linear, step, *sharer[:2]) for sharer in sharers):
        return Decline("a shared weight would have to be stored twice")
    twin = linear.with_outputs(step).producer()
    assert twin is not None
    changes: dict[Value, Value] = {}
    for other, after, old in sharers:
        changes |= _replacing(rw, other, old, other.with_outputs(after, twin.inputs[1]))
    return changes


def _replacing(rw: Rewriter, linear: Linear, old: Value, new: Value) -> dict[Value, Value]:
    """`new` for `old`. It also stands in where only the shape of `linear` is read."""
    measuring = [node for node in readers(linear.node.outputs[0]) if _is_shape(rw, node)]
    return {old: new} | {node.outputs[0]: rw.copy(node, new).outputs[0] for node in measuring}


def _is_shape(rw: Rewriter, node: Node) -> bool:
    return node.op_type == "Shape" and not node.domain and node.graph is rw.graph


def _with_next_step(rw: Rewriter, node: Node) -> tuple[Linear, Affine, Value]:
    others = [reader for reader in readers(node.outputs[0]) if not _is_shape(rw, reader)]
    if len(others) != 1 or node.outputs[0].is_graph_output():
        raise Decline("the value before the scale or shift is used elsewhere")
    (after,) = others
    if after.graph is not rw.graph or node.graph is not rw.graph:
        raise Decline("they are in different graphs")
    step = affine_of(rw, after)
    if step is None or step.x is not node.outputs[0] or not rw.producer(step.x, *WEIGHTED):
        raise Decline("no constant scale or shift follows")
    return linear_of(rw, node), step, after.outputs[0]


def _scale_alike(linear: Linear, step: Affine, other: Linear, other_step: Affine) -> bool:
    return (
        other.weight is linear.weight
        and (other.layout, other.outputs_first) == (linear.layout, linear.outputs_first)
        and np.array_equal(step.scale, other_step.scale)
    )


@rule(op(*AFFINE)(_VIEW, ..., name="node") | op.Sub("_", _VIEW, name="node"))
def into_weights_before_views(rw: Rewriter, node: Node) -> Replacement:
    """Across views and Transposes that move the channels to another axis, or split them."""
    if (step := affine_of(rw, node)) is None:
        return None
    chain: list[Node] = []
    value = step.x
    while len(chain) < _LONGEST_CHAIN and (view := rw.producer(value, *VIEWS, "Transpose")):
        chain.insert(0, view)
        value = operand(view)
    added = rw.producer(value, "Add")
    bias = affine_of(rw, added)
    if (before := rw.producer(bias.x if bias else value, *WEIGHTED)) is None:
        return None
    require_unshared(rw, before, *chain, *filter(None, [added]))
    linear, result = linear_of(rw, before), before.outputs[0]
    if rw.shape(node.outputs[0]) != rw.shape(step.x) or rw.shape(value) != rw.shape(result):
        return Decline("the constant broadcasts the result")
    if step.scales and not is_free_to_change(rw, linear.weight):
        return Decline("a shared weight would have to be stored twice")
    scale, shift = (_by_channel(rw, c, chain, linear.axis) for c in (step.scale, step.shift))
    step = Affine(result, scale, shift).after(bias) if bias else Affine(result, scale, shift)
    if (
        before.op_type == "MatMul"
        and rw.rank(result) != 2
        and step.shifts
        and (bias or step.scales)
    ):
        value = linear.with_outputs(replace(step, shift=np.zeros(())))
        value = rw.op.Add(value, stored(step.shift, rw.dtype(result)))
    else:
        value = linear.with_outputs(step)
    for view in chain:
        value = rw.copy(view, value).outputs[0]
    return value


def _by_channel(rw: Rewriter, constant: Array, chain: list[Node], axis: int) -> Array:
    """`constant`, which broadcasts after `chain`, for the channels on `axis` before it."""
    source, result = rw.shape(operand(chain[0])), rw.shape(chain[-1].outputs[0])
    if constant.size == 1:
        return constant.reshape(())
    # Walk back with the map of the constant's own elements.
    picks = IndexMap.of(constant.shape).repeated(result)
    for view in reversed(chain):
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


@rule(op(*PRODUCTS)(op(*AFFINE)(name="before"), ..., name="after"))
def into_weights_after(rw: Rewriter, before: Node, after: Node) -> Replacement:
    """All the readers of the scaled value take the step over, or none does."""
    step, scaled = movable_affine(rw, before), operand(after)
    if step is None:
        return None
    if scaled.is_graph_output() or any(position for _, position in scaled.uses()):
        return Decline("the scaled value is used elsewhere")
    linears = [_product(rw, reader) for reader in readers(scaled)]
    if step.scales and not all(is_free_to_change(rw, linear.weight) for linear in linears):
        return Decline("a shared weight would have to be stored twice")
    return {linear.node.outputs[0]: linear.with_inputs(step) for linear in linears}


def _product(rw: Rewriter, node: Node) -> Linear:
    if node.graph is not rw.graph or not rw.producer(node.outputs[0], *PRODUCTS):
        raise Decline("the scaled value is used elsewhere")
    return linear_of(rw, node)
