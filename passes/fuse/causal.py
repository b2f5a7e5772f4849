"""Recognizing the mask that hides exactly the keys after each query."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphopt import Array, Dim, Node, Rewriter, Value, analysis, op, through
from graphopt.toolkit import VIEWS, operand

from ..common.reshaping import Shape, padded, without_ones
from .cores import filling_of
from .masks import MASKED
from .scores import Bias, Fill

_COUNT = through(op(*VIEWS), op.Range("start", "_", "step"))
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Equal": np.equal,
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    "Not": np.logical_not,
    "And": np.logical_and,
    "Where": np.where,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
}
# A key's position less the query's: below, on and above the diagonal.
_OFFSETS = np.array([-1, 0, 1])


def is_causal(rw: Rewriter, masks: Sequence[Bias | Fill], sizes: Shape) -> bool:
    """Whether all that `masks` do is causal masking, of scores with as many keys as queries."""
    if len(masks) != 1 or sizes[-2] != sizes[-1]:
        return False
    (mask,) = masks
    with np.errstate(all="ignore"):
        zones = _zones(rw, mask.value, sizes[-1])
    if zones is None:
        return False
    if isinstance(mask, Fill):
        return list(zones == mask.keeps) == [True, True, False]
    return not zones[:2].any() and float(zones[2]) * mask.factor <= MASKED


@analysis(otherwise=None)
def _zones(rw: Rewriter, value: Value, node: Node | None, length: Dim) -> Array | None:
    """The three numbers that fill `value` below, on and above the diagonal, if that is all."""
    if (array := rw.constant(value)) is not None:
        return _constant_zones(array, length)
    if node is None or (zones := _node_zones(rw, node, length)) is None:
        return None
    is_square = padded(rw.shape(value), 2)[-2:] == (length, length)
    return zones if is_square or (zones == zones[0]).all() else None


def _constant_zones(array: Array, length: Dim) -> Array | None:
    if array.size and (array == array.flat[0]).all():
        return np.full(3, array.flat[0])
    if array.shape[-2:] != (length, length) or length == 1 or not array.size:
        return None
    first = array.reshape(-1, *array.shape[-2:])[0]
    zones = first[[1, 0, 0], [0, 0, 1]]
    positions = np.arange(len(first))
    return zones if (array == zones[1 + np.sign(positions - positions[:, None])]).all() else None


def _node_zones(rw: Rewriter, node: Node, length: Dim) -> Array | None:
    if node.op_type == "ConstantOfShape":
        return np.full(3, filling_of(rw, node))
    if node.op_type in _COMPARISONS:
        axes = [_counted_axis(rw, operand(node, at), length) for at in (0, 1)]
        if axes in ([-1, -2], [-2, -1]):
            differences = _OFFSETS if axes == [-1, -2] else -_OFFSETS
            return np.asarray(_COMPARISONS[node.op_type](differences, 0))
    if node.op_type in _ELEMENTWISE:
        inputs = [_zones(rw, operand(node, at), length) for at in range(len(node.inputs))]
        is_known = all(zones is not None for zones in inputs)
        return np.asarray(_ELEMENTWISE[node.op_type](*inputs)) if is_known else None
    if node.op_type not in ("Trilu", "Cast", "Expand", *VIEWS):
        return None
    if (zones := _zones(rw, operand(node), length)) is None:
        return None
    if node.op_type == "Trilu":
        return _triangle(rw, node, zones, length)
    return zones.astype(rw.dtype(node.outputs[0]).numpy())


def _triangle(rw: Rewriter, trilu: Node, zones: Array, length: Dim) -> Array | None:
    direction = 1 if rw.attribute(trilu, "upper") else -1
    shift = rw.constant(trilu.inputs[1]) if any(trilu.inputs[1:]) else np.array(0)
    if shift is None or shift.item() * direction not in (0, 1):
        return None
    return np.where(_OFFSETS * direction >= shift.item() * direction, zones, np.zeros_like(zones))


def _counted_axis(rw: Rewriter, value: Value, length: Dim) -> int | None:
    """The axis, from the end, along which `value` holds 0, 1, 2, ..., if it holds nothing else."""
    shape = rw.shapes.shape(value) or ()
    if without_ones(shape) != (length,) or (count := rw.match(_COUNT, value)) is None:
        return None
    start, step = (rw.shapes.contents(count[name]) for name in ("start", "step"))
    return shape.index(length) - len(shape) if (start, step) == ((0,), (1,)) else None
