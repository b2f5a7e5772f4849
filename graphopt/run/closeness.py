"""`verify` under a budget. A branch that no sample takes has not been compared."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from graphopt.accuracy.branches import bodies_run, idle_bodies, is_chosen_by_shape
from graphopt.accuracy.budget import Budget
from graphopt.accuracy.decoders import decoder_of
from graphopt.accuracy.split import flipped
from graphopt.accuracy.trial import Trial
from graphopt.check.claim import Side, Within
from graphopt.check.compare.reference import Reference
from graphopt.check.evidence import Evidence, Verdict
from graphopt.check.execute import programs
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import reads
from graphopt.graph.editor import Editor
from graphopt.graph.value_table import common_nodes
from graphopt.ort.arrays import Feeds


def verify_within(reference: Reference, side: Side, budget: Budget) -> Evidence:
    """Measure on the samples, and then on other inputs for the branches that those leave out."""
    samples, source = reference.samples_at_hand()
    evidence = reference.measure(side, Within(samples, source, budget))
    if not evidence or not [*reference.model.graph.subgraphs(), *side.model.graph.subgraphs()]:
        return evidence
    idle = _IdleBodies(reference, side, samples)
    # A sample with a flag flipped is as real as before. Lossy models owe nothing to made-up ones.
    for others, verdict in ((_flipped, Verdict.REJECTED), (_made_up, Verdict.UNCHECKED)):
        takers = list(filter(idle.wake, others(reference, samples))) if idle.bodies else []
        if takers and not (further := reference.measure(side, Within(takers, "synthetic", budget))):
            reason = f"in a branch that no sample takes, {further.reason}; give inputs that take it"
            verdict = verdict if further.verdict is Verdict.REJECTED else further.verdict
            return replace(evidence, verdict=verdict, reason=reason, accuracy=further.accuracy)
    doubt = idle.difference()
    return replace(evidence, verdict=Verdict.UNCHECKED, reason=doubt) if doubt else evidence


class _IdleBodies:
    """The bodies of both models that have not run yet."""

    def __init__(self, reference: Reference, side: Side, samples: Sequence[Feeds]) -> None:
        self._context, self._editors = (
            reference.context,
            (Editor(reference.model), Editor(side.model)),
        )
        self.bodies = {
            body: editor
            for editor in self._editors
            for body in idle_bodies(editor, self._context, samples)
        }

    def wake(self, feeds: Feeds) -> bool:
        """Whether any of them runs on `feeds`. It is then no longer idle."""
        before = len(self.bodies)
        for editor in self._editors:
            own = [body for body, owner in self.bodies.items() if owner is editor]
            for body in bodies_run(editor, self._context, feeds, own):
                del self.bodies[body]
        return len(self.bodies) < before

    def difference(self) -> str | None:
        """A body that the other model lacks is dead code if only shapes could choose it."""
        old, new = self._editors
        for body, editor in self.bodies.items():
            owner, other = editor.order.owner[body], (new if editor is old else old).model.graph
            is_dead = editor is old and is_chosen_by_shape(owner)
            if not (is_dead or any(_is_copy(body, each) for each in other.subgraphs())):
                return (
                    f"no input runs the body '{body.name}' of the {owner.op_type} "
                    f"'{owner.name or owner.outputs[0].name}', in which they differ; "
                    "give one that does"
                )
        return None


def _flipped(reference: Reference, samples: Sequence[Feeds]) -> list[Feeds]:
    old, context = reference.side, reference.context
    with Trial(context, programs.plain(old, context), [], deployed=False) as trial:
        return list(flipped(samples, trial, decoder_of(old.model, old.shapes)))


def _made_up(reference: Reference, samples: Sequence[Feeds]) -> list[Feeds]:
    made_up = (each for each in reference.samples if each.probe.kind != "given")
    return [reference.feeds(each) for each in made_up if not each.probe.is_empty]


def _is_copy(body: ir.Graph, other: ir.Graph) -> bool:
    def inputs(graph: ir.Graph) -> dict[str, ir.Value]:
        values = (value for node in graph for value in reads(node))
        outer = (v for v in values if v.graph is not graph and constant_tensor(v) is None)
        return {value.name or "": value for value in (*graph.inputs, *outer)}

    both = (*inputs(body).items(), *inputs(other).items())
    return len(common_nodes(body, other, both, {})) == len(body) == len(other)
