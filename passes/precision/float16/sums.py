"""The sums that a node makes, and the axes along which values are known to add up to 1."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from graphopt import Decline, Node, Rewriter, Value
from graphopt.toolkit import VIEWS

from ...common.axes import operand, reduced_axes
from ...common.permutation import perm_of

PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "FusedMatMul", "Gemm", "MatMul", "NhwcConv")
# The power in which each sums its elements.
REDUCING = {
    **dict.fromkeys(("ReduceSum", "ReduceMean", "ReduceL1", "ReduceLogSum"), 1),
    **dict.fromkeys(("ReduceL2", "ReduceSumSquare"), 2),
}
_SCATTERS = ("ScatterElements", "ScatterND")
_OVER_EVERYTHING = ("DFT", "GlobalLpPool", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
SUMMING = (*PRODUCTS, *REDUCING, *_SCATTERS, *_OVER_EVERYTHING, "CumSum", "ReduceProd")
_KEEPING_SHARES = ("Cast", "Dropout", "Identity", "Mul", "Slice", "Where")


class Summed(NamedTuple):
    """An operand, and those of its axes, counted from the end, that go into one sum."""

    value: Value
    axes: Sequence[int]


def terms_of(rw: Rewriter, node: Node, shares: Mapping[Value, int]) -> float:
    """How many times one term a sum of `node` can be. It is infinite over a dynamic axis.

    `shares` holds for some values the axis along which they add up to at most 1.
    """
    if node.op_type not in SUMMING:
        return 1
    if node.op_type in PRODUCTS and any(map(rw.tensor, node.inputs[:2])):
        return 1  # The samples show what a trained weight makes of its fixed number of terms.
    try:
        counts = [
            math.prod(rw.shape(value)[axis] for axis in axes if shares.get(value) != axis)
            for value, axes in _summed(rw, node)
        ]
    except Decline:
        return math.inf
    return min((count for count in counts if isinstance(count, int)), default=math.inf)


def _summed(rw: Rewriter, node: Node) -> list[Summed]:
    kind, first = node.op_type, operand(node)

    def every(value: Value, start: int = 0) -> Summed:
        return Summed(value, range(start - rw.rank(value), 0))

    if kind.startswith("Reduce"):
        return [Summed(first, [axis - rw.rank(first) for axis in reduced_axes(rw, node)])]
    if kind == "CumSum":
        return [Summed(first, [rw.attribute(node, "axis") % rw.rank(first) - rw.rank(first)])]
    if kind in _SCATTERS:
        is_summing = rw.attribute(node, "reduction") in ("add", "mul")
        return [every(operand(node, 2)) if is_summing else Summed(first, ())]
    if kind == "Einsum":
        return _contracted(node, rw.attribute(node, "equation").replace(" ", ""))
    if "Conv" in kind:
        return [every(operand(node, 1), start=kind != "ConvTranspose")]
    if kind in PRODUCTS:
        second = operand(node, 1)
        is_across = rw.attribute(node, "transB") or rw.rank(second) == 1
        left = Summed(first, [-2 if rw.attribute(node, "transA") else -1])
        return [left, Summed(second, [-1 if is_across else -2])]
    return [every(first)]


def _contracted(node: Node, equation: str) -> list[Summed]:
    """Only an operand that has all the summed labels says how many terms there are."""
    left, arrow, result = equation.partition("->")
    if not arrow:
        result = "." + "".join(label for label in left if left.count(label) == 1)
    summed = set(left) - {*result, ","}
    tails = (labels.rpartition(".")[2] for labels in left.split(","))
    return [
        Summed(operand(node, at), [tail.rindex(label) - len(tail) for label in sorted(summed)])
        for at, tail in enumerate(tails)
        if summed <= set(tail)
    ]


def share_axis(rw: Rewriter, node: Node, shares: Mapping[Value, int]) -> int | None:
    """The axis, from the end, along which the result of `node` holds the shares of a Softmax."""
    axis = next((shares[value] for value in filter(None, node.inputs) if value in shares), None)
    try:
        if node.op_type == "Softmax":
            rank = rw.rank(operand(node))
            return int(rw.attribute(node, "axis") % rank - rank)
        if axis is None or node.op_type in _KEEPING_SHARES:
            return axis
        before, after = rw.shape(operand(node)), rw.shape(node.outputs[0])
        if node.op_type == "Transpose":
            return list(perm_of(rw, node)).index(axis + len(before)) - len(before)
        if node.op_type in VIEWS:
            tail = before[axis], math.prod(before[axis:])
            places = range(-1, -len(after) - 1, -1)
            return next((at for at in places if (after[at], math.prod(after[at:])) == tail), None)
    except Decline:
        pass
    return None
