"""Whether one model computes what another does: as a whole, and wherever the two differ."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir

from graphopt.check.checker import OBSTACLES
from graphopt.check.claim import Side
from graphopt.check.compare.reference import Reference
from graphopt.check.evidence import Evidence, Verdict
from graphopt.run.verification.differences import Differences
from graphopt.run.verification.regions import Doubt
from graphopt.run.verification.search import find_rejection

log = logging.getLogger("graphopt")

_NAMED_NODES = 4


def verify_equal(reference: Reference, new: Side) -> Evidence:
    evidence = reference.compare(new)
    if evidence.verdict is Verdict.REJECTED:
        return evidence
    return where_they_differ(reference, new, evidence)


def where_they_differ(reference: Reference, new: Side, so_far: Evidence) -> Evidence:
    """Random inputs seldom reach one key of a table or one side of a threshold.

    So a region that differs on inputs of its own is a doubt, which only a whole input can confirm.
    """
    log.info("checking where the models differ")
    if not reference.samples:
        return so_far
    differences = Differences(reference, new.model)
    if not (doubts := list(differences)) and not differences.has_decisions:
        return so_far
    log.info("looking for an input that shows the difference")
    hints = [
        {v.name or "": item for v, item in doubt.counterexample.items() if _is_input(v, reference)}
        for doubt in doubts
    ]
    with suppress(*OBSTACLES):
        if (shown := find_rejection(reference, new, list(filter(None, hints)))) is not None:
            return replace(
                so_far, verdict=shown.verdict, reason=shown.reason, difference=shown.difference
            )
    if not doubts:
        return so_far
    reason = so_far.reason or _explained(doubts[0])
    return replace(so_far, verdict=Verdict.UNCHECKED, reason=reason)


def _is_input(value: ir.Value, reference: Reference) -> bool:
    return value.is_graph_input() and value.name in reference.side.inputs


def _explained(doubt: Doubt) -> str:
    old, new = map(_named, (doubt.region.old_nodes, doubt.region.new_nodes))
    sides = f"{old} in the first model and {new} in the second"
    if doubt.evidence.verdict is Verdict.UNCHECKED:
        return f"{sides} could not be compared: {doubt.evidence.reason}"
    return (
        f"{sides} differ on values of their own ({doubt.evidence.reason}), and no input of the "
        "model was found that shows it or rules it out; give --inputs that reach them"
    )


def _named(nodes: Sequence[ir.Node]) -> str:
    names = [f"{n.op_type} '{n.name or n.outputs[0].name}'" for n in nodes[-_NAMED_NODES:]]
    earlier = f" with {len(nodes) - len(names)} earlier nodes" * (len(nodes) > len(names))
    return ", ".join(names) + earlier if names else "no node"
