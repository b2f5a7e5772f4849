"""Transposes cancelled across the operators between them.

A region is rewritten when that leaves fewer Transposes, and they take no longer than before.
"""

from collections.abc import Iterable, Iterator
from functools import partial

from graphopt import Decline, Node, Replacement, Rewriter, graph_rule
from graphopt.toolkit import Crossing, Way, crossing_of, operand, perm_of

from ...common.permutation import Perm, Step, inverse, is_quick, step_through
from ...common.placement import (
    COST_OF_A_TRANSPOSE,
    Region,
    Solver,
    Transposed,
    elements,
    is_transpose,
)
from ...common.uses import is_free_to_change

_SLOW_TRANSPOSE_COST = 4
# ONNX Runtime has fast kernels for these, or fuses a decomposed norm, only along the last axis.
_BEST_AT_THE_END = "CumSum Hardmax LogSoftmax LpNormalization ReduceMean Softmax TopK".split()


@graph_rule
def cancel_transposes(rw: Rewriter) -> Iterator[Replacement]:
    solver = Solver(rw, partial(_step, rw), lambda shape: COST_OF_A_TRANSPOSE + elements(shape))
    for node in [node for node in rw.graph if is_transpose(rw, node)]:
        try:
            if node.graph is not None:
                yield _cancel_around(rw, node, solver)
        except Decline as reason:
            yield reason


def _cancel_around(rw: Rewriter, transpose: Node, solver: Solver) -> Replacement:
    perm = perm_of(rw, transpose)
    for start in ((transpose.outputs[0], inverse(perm)), (operand(transpose), perm)):
        region = Region(rw, solver.around(*start))
        old, new = region.transposes()
        is_gain = len(new) < len(old) and _time(rw, new) <= _time(rw, old)
        if is_gain and not region.reads_its_own_results():
            return region.draft()
    return None


def _time(rw: Rewriter, transposes: Iterable[Transposed]) -> int:
    return sum(
        elements(rw.shape(value)) * (1 if is_quick(perm) else _SLOW_TRANSPOSE_COST)
        for value, perm in transposes
    )


def _step(rw: Rewriter, node: Node, perm: Perm) -> Step | None:
    crossing = crossing_of(rw, node)
    if crossing is None or (step := step_through(rw, node, crossing, perm)) is None:
        return None
    if _is_slower(rw, node, crossing, perm) or rw.shapes.contents(node.outputs[0]):
        return None
    for value in step.inputs:
        if not (is_free_to_change(rw, value) if rw.tensor(value) else rw.rank(value) == len(perm)):
            return None
    return step


def _is_slower(rw: Rewriter, node: Node, crossing: Crossing, perm: Perm) -> bool:
    """Whether ONNX Runtime's CPU kernel does better on the axes as they are."""
    along = [at for at, axis in enumerate(crossing.inputs[0]) if axis.way is not Way.PLACEWISE]
    if node.op_type in ("Resize", "Upsample"):
        is_planar = len(perm) == 4 and set(along) <= set(perm[2:])
        return not is_planar or bool(rw.attribute(node, "antialias"))
    if node.op_type == "Gather":
        return perm.index(along[0]) > along[0]
    return node.op_type in _BEST_AT_THE_END and len(perm) - 1 in along and perm[-1] not in along
