"""`verify` under a budget. A branch that no sample takes has not been compared."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from graphopt.accuracy.branches import bodies_run, idle_bodies
from graphopt.accuracy.budget import Budget
from graphopt.accuracy.decoding import Decoder
from graphopt.accuracy.split import flipped
from graphopt.accuracy.trial import Trial
from graphopt.check.claim import Side, Within
from graphopt.check.compare.reference import Reference
from graphopt.check.evidence import Evidence, Verdict
from graphopt.check.execute import programs
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import Structure, reads
from graphopt.graph.editor import Editor
from graphopt.graph.structural_hash import common_nodes
from graphopt.ort.arrays import Feeds


def verify_within(reference: Reference, side: Side, budget: Budget) -> Evidence:
    """Measure on the samples, and then on other inputs for the branches that those leave out."""
    samples, source = reference.samples_at_hand()
    evidence = reference.measure(side, Within(samples, source, budget))
    if not evidence or not any(
        next(each.model.graph.subgraphs(), None) for each in (reference, side)
    ):
        return evidence
    editors, context = [Editor(reference.model), Editor(side.model)], reference.context
    idle = {body: each for each in editors for body in idle_bodies(each, context, samples)}
    others = []
    for feeds in _further_inputs(reference, samples) if idle else ():
        own = ((each, [body for body in idle if idle[body] is each]) for each in editors)
        if run := [body for each, left in own for body in bodies_run(each, context, feeds, left)]:
            others.append(feeds)
            idle = {body: each for body, each in idle.items() if body not in run}
    if others:
        further = reference.measure(side, Within(others, "synthetic", budget))
        if further.verdict is Verdict.REJECTED:
            reason = f"in a branch that no sample takes, {further.reason}; give inputs that take it"
            return replace(evidence, verdict=Verdict.UNCHECKED, reason=reason)
    for body, editor in idle.items():
        owner = editor.order.owner[body]
        other = side.model if editor is editors[0] else reference.model
        is_by_shape = owner.inputs[0] is not None and owner.inputs[0] in Structure()
        if not is_by_shape and not any(_is_copy(body, each) for each in other.graph.subgraphs()):
            reason = (
                f"no input runs the body '{body.name}' of the {owner.op_type} "
                f"'{owner.name or owner.outputs[0].name}', in which they differ; give one that does"
            )
            return replace(evidence, verdict=Verdict.UNCHECKED, reason=reason)
    return evidence


def _further_inputs(reference: Reference, samples: Sequence[Feeds]) -> list[Feeds]:
    """The samples with their flags flipped, which are nearly real, and then made-up ones."""
    old, context = reference.side, reference.context
    with Trial(context, programs.plain(old, context), [], deployed=False) as trial:
        found = list(flipped(samples, trial, Decoder.of(old.model, old.shapes)))
    made_up = (each for each in reference.samples if each.probe.kind != "given")
    return found + [reference.feeds(each) for each in made_up if not each.probe.is_empty]


def _is_copy(body: ir.Graph, other: ir.Graph) -> bool:
    def inputs(graph: ir.Graph) -> dict[str, ir.Value]:
        values = (value for node in graph for value in reads(node))
        outer = (v for v in values if v.graph is not graph and constant_tensor(v) is None)
        return {value.name or "": value for value in (*graph.inputs, *outer)}

    return (
        len(common_nodes(body, other, inputs(body), inputs(other), {})) == len(body) == len(other)
    )
