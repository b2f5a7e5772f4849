"""Checking and measuring a decoder that was made for generation.

What it leaves in its cache for a padded token is of no account, since no later step reads it. So
both models are compared behind a screen that sets those places to zero.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from graphopt.base.options import Options
from graphopt.check.checker import OBSTACLES
from graphopt.check.claim import Side
from graphopt.check.compare.reference import Reference
from graphopt.check.evidence import Evidence, Verdict
from graphopt.check.execute import programs
from graphopt.check.inputs.domains import Range
from graphopt.files.load import load
from graphopt.files.own_file import own_file
from graphopt.graph.builder import Builder
from graphopt.graph.dataflow import reads_shape_only, upstream
from graphopt.graph.editor import Editor
from graphopt.graph.reader import Reader
from graphopt.graph.shapes import Shapes
from graphopt.interface.generation import DecoderPorts, last_real
from graphopt.interface.wrapping import map_outputs
from graphopt.ort.arrays import Feeds
from graphopt.ort.in_place import differs_in_place
from graphopt.rewrite.proposal import Rewrite, resolve


class Served:
    """Compares models with the `original`; under `for_generation`, as a server would call them."""

    def __init__(self, original: Reference, options: Options) -> None:
        self._original, self._is_asked = original, options.for_generation
        self._screened: Reference | None = None

    def applies_to(self, new: Side) -> bool:
        """Whether `new` takes the length of its cache from its mask."""
        ports = DecoderPorts.of(Reader(new.model, new.shapes)) if self._is_asked else None
        return bool(ports and ports.mask and ports.is_updated_in_place())

    def compare(self, new: Side, effort: float, *, is_composed: bool = False) -> Evidence:
        """With growing caches as any model is compared, and then with shared buffers."""
        if not self.applies_to(new):
            return self._original.compare(new, effort, is_composed=is_composed)
        reference, screened = self._reference(), _screened(new.model)
        path = own_file(None, screened, reference.context.scratch)
        side = Side.whole(screened, Shapes(screened), path)
        evidence = reference.compare(side, effort, is_composed=is_composed)
        reference.context.scratch.discard(path)
        if not evidence:
            return evidence
        try:
            reason = self._in_shared_buffers(new)
        except OBSTACLES as error:
            return replace(evidence, verdict=Verdict.UNCHECKED, reason=str(error))
        if reason:
            return replace(evidence, verdict=Verdict.REJECTED, reason=reason)
        note = "each step was checked with growing caches, and with caches updated in place"
        return replace(evidence, notes=(*evidence.notes, note))

    def untie(self, inputs: Feeds) -> None:
        for reference in filter(None, (self._original, self._screened)):
            reference.untie(inputs)

    def _reference(self) -> Reference:
        if self._screened is None:
            reference = _reference_like(self._original, _screened(self._original.model))
            ports = DecoderPorts.of(Reader(self._original.model, self._original.side.shapes))
            if ports and ports.mask and (name := ports.mask.name or "") in reference.domains:
                reference.domains[name] = replace(reference.domains[name], range=Range(0, 1, True))
            self._screened = reference.explored()
        return self._screened

    def _in_shared_buffers(self, new: Side) -> str | None:
        reference, ports = self._reference(), DecoderPorts.of(Reader(new.model, new.shapes))
        assert ports is not None
        context, outputs = reference.context, list(new.outputs)
        caches = {past.name or "": outputs.index(present) for past, present in ports.caches.items()}
        samples = [reference.feeds(sample) for sample in reference.samples]
        program, backend = (
            programs.deployed(new, context),
            replace(context.backend(), optimized=True),
        )
        return context.call(differs_in_place, program, backend, samples, caches)


def _reference_like(original: Reference, model: ir.Model) -> Reference:
    given, source = original.samples_at_hand()
    path = own_file(None, model, original.context.scratch)
    return Reference(model, path, given if source == "inputs" else [], original.checker)


def _screened(model: ir.Model) -> ir.Model:
    """With zeros for padded tokens in the caches, and for the logits of a row with no real one."""
    model = load(model)
    rw = Builder(model, Shapes(model))
    ports = DecoderPorts.of(rw)
    if ports is None or ports.mask is None:
        return model
    # This refuses an empty batch, as the kernel does.
    real = rw.op.Cast(rw.op.Reshape(ports.mask, [0, 1, -1, 1]), to=int(ir.DataType.BOOL))
    step = ports.step_mask(rw)
    is_read = rw.op.GatherND(step, last_real(rw, step), batch_dims=1)
    shown = dict.fromkeys(ports.caches.values(), real) | dict.fromkeys(ports.logits(rw), is_read)
    zeros = {y: np.zeros((), (y.dtype or ir.DataType.FLOAT).numpy()) for y in shown}
    map_outputs(model, {y: rw.op.Where(where, y, zeros[y]) for y, where in shown.items()})
    return model


def for_every_token(original: Reference) -> Reference:
    """`original` with logits for every token again, so that a prompt is many samples."""
    editor = Editor(load(original.model))
    if not select_tokens(editor, every=True):
        return original
    editor.finish()
    return _reference_like(original, editor.model).explored()


def select_tokens(editor: Editor, *, every: bool) -> bool:
    """Let the logits be those of `every` token, or of the last. Says whether the model selects."""
    rw, graph = Builder(editor.model, editor.shapes), editor.model.graph
    ports = DecoderPorts.of(rw)
    if ports is None or ports.mask is None:
        return False

    def follows_mask_alone(index: ir.Value) -> bool:
        nodes, leaves = upstream([index], lambda value: not reads_shape_only(value.producer()))
        inputs = {leaf for leaf in leaves if leaf.is_graph_input()}
        return inputs == {ports.mask} and any(node.op_type == "ArgMax" for node in nodes)

    lookups = (node for node in graph if node.op_type == "GatherND")
    indices = [x for node in lookups if (x := node.inputs[1]) and follows_mask_alone(x)]
    if not indices:
        return False
    places = last_real(rw, step := ports.step_mask(rw))
    if every:
        count = rw.op.Gather(rw.op.Shape(step), 1)
        own = rw.op.Unsqueeze(rw.op.Range(np.int64(0), count, np.int64(1)), axes=[1])
        places = rw.op.Where(step, own, places)
    rewrite = Rewrite(dict.fromkeys(indices, places))
    editor.commit(resolve(rewrite, graph, rw, [], rw._drafts))
    editor.shapes.restart()
    return True
