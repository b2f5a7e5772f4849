"""Replacing all of a graph's dynamic shape arithmetic with a shorter program."""

from collections.abc import Iterable, Iterator

from graphopt import Node, Rewrite, Rewriter, Value, graph_rule

from .planning import Plan
from .survey import Survey, survey


@graph_rule
def compute_sizes_once(rw: Rewriter) -> Iterator[Rewrite]:
    """Propose the plan if it saves nodes, or reads shapes earlier with as many."""
    found = survey(rw)
    if not found.results or rw.opset < 7:
        return
    plans = [Plan(rw, found, whole_shapes=choice) for choice in (False, True)]
    best = min(plans, key=lambda plan: _change(found, plan))
    if _change(found, best) < (0, 0):
        yield Rewrite(best.draft())


def _change(found: Survey, plan: Plan) -> tuple[int, int]:
    """How the plan changes the count of nodes, and how late in the graph shapes are read."""
    removed = _left_unused(plan)
    read_before = [node.inputs[0] for node in removed if node.op_type == "Shape"]
    read_after = [step.inputs[0] for step in plan.steps if step.op_type == "Shape"]

    def lateness(tensors: Iterable[object]) -> int:
        return sum(found.places.get(tensor, 0) for tensor in tensors if isinstance(tensor, Value))

    added = len(plan.steps) + _repeated_outputs(plan)
    return added - len(removed), lateness(read_after) - lateness(read_before)


def _repeated_outputs(plan: Plan) -> int:
    """The graph outputs that would need an Identity, since another has their value."""
    outputs = [new for old, new in plan.results.items() if old.is_graph_output()]
    return len(outputs) - len({new for new in outputs if not isinstance(new, Value)})


def _left_unused(plan: Plan) -> list[Node]:
    needed = {*plan.results.values(), *(operand for step in plan.steps for operand in step.inputs)}
    gone: dict[Node, None] = {}

    def is_unused(value: Value) -> bool:
        if value in needed or value in plan.results:
            return value not in needed
        return not value.is_graph_output() and all(use.node in gone for use in value.uses())

    pending = [value.producer() for value in plan.results]
    while pending:
        node = pending.pop()
        if node is None or node in gone or node.op_type == "Constant":
            continue
        if all(map(is_unused, node.outputs)):
            gone[node] = None
            pending += [value.producer() for value in node.inputs if value is not None]
    return list(gone)
