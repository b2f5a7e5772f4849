"""Moves the chosen nodes to channels last, a few at a time.

Each proposal has Transposes at its borders, so it equals what it replaces. The next one reads
from before those Transposes, which go when their last reader has moved.
"""

from collections.abc import Iterator, Sequence

from graphopt import Decline, Replacement, Rewrite, Rewriter, Value, graph_rule

from ..common.axes import operand
from ..common.permutation import perm_of, permute, permuted_constant, transposed
from .kernels import Kernels
from .regions import choose_steps
from .steps import Step, to_first, to_last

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
    for chain in _chains(rw, choose_steps(rw, kernels), set(kernels)):
        # An earlier proposal may have left these nodes unused, and so removed them.
        if not (alive := [step for step in chain if step.nodes[0].graph is not None]):
            continue
        rewrite = Rewrite(_converted(rw, alive), tentative=alive[0].long_sum)
        yield rewrite
        if rewrite.tentative and not rewrite.committed:
            reason = "long [sum keeps its|sums keep their] channels first, or rounding would change"
            yield Decline(reason, hint=True, at=alive[0].nodes[0])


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
    is_fed = not before.restores and any(value in before.outputs for value in step.inputs)
    return is_fed and all(rw.tensor(value) is not None for value in settings)


def _converted(rw: Rewriter, chain: Sequence[Step]) -> dict[Value, Value]:
    inside = {node for step in chain for node in step.nodes}
    moved: dict[tuple[Value, int], Value] = {}
    replace = {}
    for step in chain:
        rank = max(map(rw.rank, step.inputs))
        for value in step.inputs:
            if (value, rank) not in moved:
                moved[value, rank] = _with_channels_last(rw, value, rank)
        results = step.draft(*(moved[value, rank] for value in step.inputs))
        for old, new in zip(step.outputs, results, strict=True):
            moved[old, rw.rank(old)] = new
            if old.is_graph_output() or any(node not in inside for node in old.consumers()):
                replace[old] = new if step.restores else transposed(rw, new, to_first(rw.rank(old)))
    return replace


def _with_channels_last(rw: Rewriter, value: Value, rank: int) -> Value:
    """`value`, broadcast to `rank` axes, with axis 1 at the end; at no cost where that exists."""
    perm = to_last(rank)
    if (array := rw.constant(value)) is not None:
        return rw.value(permuted_constant(array, perm))
    if missing := rank - rw.rank(value):
        return transposed(rw, rw.op.Unsqueeze(value, axes=list(range(missing))), perm)
    if before := rw.producer(value, "Transpose"):
        return transposed(rw, operand(before), permute(perm_of(rw, before), perm))
    for node in value.consumers():
        is_twin = node.graph is rw.graph and rw.producer(node.outputs[0], "Transpose")
        if is_twin and perm_of(rw, node) == perm:
            return node.outputs[0]
    return transposed(rw, value, perm)
