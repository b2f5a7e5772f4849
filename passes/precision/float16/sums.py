"""The sums that a node makes, and the axes along which values are known to add up to 1."""

import math
from collections import defaultdict
from collections.abc import Mapping

from graphopt import Node, Rewriter, Value
from graphopt.toolkit import VIEWS, Axis, Way, crossing_of

PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "FusedMatMul", "Gemm", "MatMul", "NhwcConv")
# The power in which each sums its elements.
REDUCING = {
    **dict.fromkeys(("ReduceSum", "ReduceMean", "ReduceL1", "ReduceLogSum"), 1),
    **dict.fromkeys(("ReduceL2", "ReduceSumSquare"), 2),
}
_SCATTERS = ("ScatterElements", "ScatterND")
_LOSSES = ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
SUMMING = (
    *PRODUCTS,
    *REDUCING,
    *_SCATTERS,
    *_LOSSES,
    "CumSum",
    "DFT",
    "GlobalLpPool",
    "ReduceProd",
)
_KEEPING_SHARES = (*VIEWS, "Cast", "Dropout", "Identity", "Mul", "Slice", "Transpose", "Where")


def terms_of(rw: Rewriter, node: Node, shares: Mapping[Value, int]) -> float:
    """How many times one term a sum of `node` can be. It is infinite over a dynamic axis.

    `shares` holds for some values the axis along which they add up to at most 1.
    """
    kind = node.op_type
    if kind not in SUMMING or (kind in _SCATTERS and not _accumulates(rw, node)):
        return 1
    # The samples show what a trained weight makes of its fixed number of terms.
    has_weight = kind in PRODUCTS and any(map(rw.tensor, node.inputs[:2]))
    if has_weight and kind != "Einsum":
        return 1
    if (crossing := crossing_of(rw, node)) is None:
        return math.inf
    lengths: dict[Axis, set[object]] = defaultdict(set)
    for value, axes in crossing.operands(node)[2 * (kind in _SCATTERS) :]:
        for at, axis in enumerate(axes):
            if axis.way is Way.ACROSS:
                lengths[axis].add(None if shares.get(value) == at else rw.shape(value)[at])
    terms = math.prod(_count(each) for each in lengths.values() if None not in each)
    return 1 if has_weight and terms < math.inf else terms


def _count(lengths: set[object]) -> float:
    """An axis is fixed if any operand fixes it, but one of length 1 may be broadcast."""
    fixed = (length for length in lengths if isinstance(length, int) and length > 1)
    return next(fixed, 1 if lengths == {1} else math.inf)


def _accumulates(rw: Rewriter, scatter: Node) -> bool:
    return rw.attribute(scatter, "reduction") in ("add", "mul")


def share_axis(rw: Rewriter, node: Node, shares: Mapping[Value, int]) -> int | None:
    """The axis along which the result of `node` holds the shares that a Softmax gave."""
    is_kept = node.op_type in _KEEPING_SHARES and any(value in shares for value in node.inputs)
    if not (is_kept or node.op_type == "Softmax") or (crossing := crossing_of(rw, node)) is None:
        return None
    result = crossing.outputs[0]
    found = [axes[shares[value]] for value, axes in crossing.operands(node) if value in shares]
    found = found if is_kept else [axis for axis in result if axis.way is Way.ACROSS]
    return next((result.index(axis) for axis in found if axis in result), None)
