"""Moves the chosen nodes to channels last, a few at a time.

Each proposal has Transposes at its borders, so it equals what it replaces. The next one reads
from before those Transposes, which go when their last reader has moved.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from graphopt import Decline, Dim, Replacement, Rewrite, Rewriter, graph_rule

from ..common.permutation import Step, is_identity
from ..common.placement import COST_OF_A_TRANSPOSE, Region, Solver, elements
from .kernels import Kernels
from .steps import step_for

_STEPS_IN_A_PROPOSAL = 8


@graph_rule
def channels_last(rw: Rewriter) -> Iterator[Replacement]:
    if (rw.options.layout or rw.target.layouts[0]) != "nhwc":
        return
    finder, kernels = Kernels(rw), []
    for node in rw.graph:
        try:
            if step := finder.step_for(node):
                kernels.append(step)
        except Decline as why:
            reason = (
                f"{node.op_type} [node keeps its|nodes keep their] channels first: {why.reason}"
            )
            yield Decline(reason, hint=True, at=node)
    for chain in _chains(rw, _chosen(rw, kernels), set(kernels)):
        # An earlier proposal may have left these nodes unused, and so removed them.
        if not (alive := [step for step in chain if step.nodes[0].graph is not None]):
            continue
        rewrite = Rewrite(Region(rw, alive).draft(), tentative=alive[0].long_sum)
        yield rewrite
        if rewrite.tentative and not rewrite.committed:
            reason = "long [sum keeps its|sums keep their] channels first, or rounding would change"
            yield Decline(reason, hint=True, at=alive[0].nodes[0])


def _chosen(rw: Rewriter, kernels: Sequence[Step]) -> list[Step]:
    """`kernels` and the steps that should join them, in the order of the graph."""
    solver = Solver(rw, partial(step_for, rw), _cost, kernels)
    joining = [step for kernel in kernels for port in kernel.ports for step in solver.around(*port)]
    steps = {step.nodes[0]: step for step in (*kernels, *joining)}
    return [steps[node] for node in rw.graph if node in steps]


def _cost(shape: Sequence[Dim]) -> int:
    _, channels, *positions = shape
    if channels == 1 or all(size == 1 for size in positions):
        return 1  # No element moves, so a Reshape will do.
    return COST_OF_A_TRANSPOSE + elements(shape[1:])


def _chains(rw: Rewriter, steps: Sequence[Step], kernels: set[Step]) -> list[list[Step]]:
    """Runs of steps that feed each other, with a kernel only at the start."""
    chains: list[list[Step]] = []
    for step in steps:
        fits = chains and len(chains[-1]) < _STEPS_IN_A_PROPOSAL and step not in kernels
        if fits and _continues(rw, chains[-1][-1], step):
            chains[-1].append(step)
        else:
            chains.append([step])
    return chains


def _continues(rw: Rewriter, before: Step, step: Step) -> bool:
    if before.long_sum or step.long_sum:
        return False
    settings = [value for value in step.nodes[0].inputs if value and value not in step.inputs]
    is_fed = not is_identity(before.outgoing) and any(
        value in before.outputs for value in step.inputs
    )
    return is_fed and all(rw.tensor(value) is not None for value in settings)
