"""Whether one model computes what another does: as a whole, and wherever the two differ."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from graphopt.check.claim import Side
from graphopt.check.compare.reference import Reference
from graphopt.check.evidence import Evidence, Verdict
from graphopt.run.differences import Differences, Doubt

log = logging.getLogger("graphopt")

_NAMED_NODES = 4


def verify_equal(reference: Reference, new: Side) -> Evidence:
    """Random inputs seldom reach one key of a table or one side of a threshold.

    So a region that differs on inputs of its own is a doubt, which only a whole input can confirm.
    """
    evidence = reference.compare(new)
    if evidence.verdict is Verdict.REJECTED or not reference.samples:
        return evidence
    log.info("checking where the models differ")
    if not (doubts := list(Differences(reference, new.model))):
        return evidence
    log.info("looking for an input that shows the difference")
    hints = [
        {v.name or "": item for v, item in doubt.counterexample.items() if _is_input(v, reference)}
        for doubt in doubts
    ]
    shown = reference.search(new, list(filter(None, hints)))
    if shown.verdict is Verdict.REJECTED:
        return replace(
            evidence, verdict=shown.verdict, reason=shown.reason, difference=shown.difference
        )
    return replace(evidence, verdict=Verdict.UNCHECKED, reason=_explained(doubts[0]))


def _is_input(value: ir.Value, reference: Reference) -> bool:
    return value.is_graph_input() and value.name in reference.side.inputs


def _explained(doubt: Doubt) -> str:
    sides = f"{_named(doubt.old)} in the first model and {_named(doubt.new)} in the second"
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
