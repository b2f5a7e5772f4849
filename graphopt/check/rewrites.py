"""The claim that a change makes: its region, on the values and shapes of real runs."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import onnx
import onnx_ir as ir

from graphopt.check.claim import Claim, Equal, Side, Within, tensor_type
from graphopt.check.compare.reference import Reference
from graphopt.check.evidence import Evidence, Method, Verdict
from graphopt.check.execute import programs
from graphopt.check.inputs.boundaries import domains_of
from graphopt.check.inputs.captures import Captures, type_of
from graphopt.check.inputs.planning import Planner
from graphopt.check.inputs.probes import Probe
from graphopt.check.inputs.sizing import Sizing, leading_symbols
from graphopt.check.prove.proof import is_proved
from graphopt.check.region import Region, Regions
from graphopt.check.reproducer import Reproducers
from graphopt.graph.change import Change
from graphopt.graph.constants import constant_tensor
from graphopt.graph.editor import Editor
from graphopt.ort.arrays import Feeds, Shape, Stored
from graphopt.ort.background import Background

_EFFORT = 1.5e9
_MEASURED_RUNS = 2
_GUESSED_SHAPES: list[Shape] = [(), (5,), (3, 4), (2, 3, 4), (2, 3, 4, 5)]


class RewriteChecks:
    """Checks changes to one editor's model, which starts out as a copy of the `reference`.

    With `lossy`, a change that states an error is held to that on those samples.
    """

    def __init__(
        self,
        editor: Editor,
        reference: Callable[[], Reference],
        reproducers: Reproducers,
        background: Background,
    ) -> None:
        self._editor, self._shapes, self._reproducers = editor, editor.shapes, reproducers
        self._original, self._background = reference, background
        self._fitting: Captures | None = None
        self._regions = Regions()
        self._leading = leading_symbols(editor.model, editor.shapes)

    @property
    def _reference(self) -> Reference:
        """Proofs do without it, so the passes need not wait until the original has run."""
        return self._original()

    @cached_property
    def _captures(self) -> Captures:
        reference = self._reference
        feeds = list(map(reference.feeds, reference.ordinary_samples))
        return self._following(Captures(self._editor, reference.context, feeds, reference.surveys))

    @cached_property
    def _valued_runs(self) -> int:
        """All runs give shapes. Values take a further run, so a heavy model gives them once."""
        return len(self._captures.runs) if self._reference.is_light() else 1

    def _following(self, captures: Captures) -> Captures:
        self._editor.on_replace.append(captures.hand_over)
        return captures

    def allow_lossy(self, samples: Sequence[Feeds]) -> None:
        self._fitting = self._following(Captures(self._editor, self._reference.context, samples))

    def check(self, change: Change, title: str, may_wait: bool) -> Evidence | Future[Evidence]:
        """If the evidence `may_wait`, its runs can go on while the model changes."""
        if change.error == math.inf and self._fitting is not None:
            return Evidence(Verdict.VERIFIED, method=Method.MEASURED)  # The budget alone judges it.
        if is_proved(change, self._editor.model, self._shapes):
            return Evidence(Verdict.VERIFIED, method=Method.PROVED)
        region = self._regions.of(change)
        runs = [run for run in self._captures.runs if self._captures.reaches(change.graph, run)]
        old, new = self._sides(region, runs)
        if change.error is not None and self._fitting is not None:
            evidence = self._measure(old, new, region, change.error, self._fitting)
        else:
            background = self._background if may_wait else None
            checking = self._reference.checker.begin(self._claim(old, new, runs), background)
            if may_wait and not checking.done():
                return checking
            evidence = checking.result()
        if evidence.difference is None or change.tentative:
            return evidence
        inputs, old = evidence.difference.inputs, replace(old, outputs=region.old_outputs)
        before, after = (
            programs.standalone(side, self._reference.context, inputs) for side in (old, new)
        )
        folder = self._reproducers.write(title, evidence.reason, (before, after), inputs)
        return replace(evidence, reproducer=folder)

    def _sides(self, region: Region, runs: Sequence[int]) -> tuple[Side, Side]:
        inputs = {f"x{position}": value for position, value in enumerate(region.inputs)}
        types = [self._type(value, region, runs) for value in region.inputs]
        outputs = [*region.old_outputs, *region.witnesses]
        old = Side(
            self._editor.model, self._shapes, inputs, types, region.old_nodes, outputs
        ).seeded()
        return old, replace(old, nodes=region.new_nodes, outputs=region.new_outputs).seeded(
            old.seeds
        )

    def _measure(
        self, old: Side, new: Side, region: Region, rms: float, captures: Captures
    ) -> Evidence:
        # What replaces an output inherits its value, so later checks get unrounded inputs too.
        graph = region.old_outputs[0].graph or self._editor.model.graph
        runs = [run for run in captures.runs if captures.reaches(graph, run)][:_MEASURED_RUNS]
        found = (captures.values([*region.inputs, *region.old_outputs], run) for run in runs)
        samples = [dict(zip(old.inputs, values, strict=False)) for values in found if values]
        if not samples:
            return Evidence(Verdict.UNCHECKED, reason="no sample reaches it")
        return self._reference.checker.check(Claim(old, new, Within(samples, rms=rms)))

    def _claim(self, old: Side, new: Side, runs: Sequence[int]) -> Claim:
        domains, sizing = domains_of([old, new]), self._sizing(old)
        pinned = [
            n for n in old.inputs if n not in domains or domains[n].is_size or n in sizing.contents
        ]
        planner = Planner([old, new], sizing, domains, self._reference.context.seed)
        real = dict(self._real_probes(old, pinned, runs, planner))
        data = {
            name: value
            for name, value in old.inputs.items()
            if name not in domains or not domains[name].shape_only
        }

        def capture() -> list[Probe]:
            probes = []
            for run in list(real)[: self._valued_runs] if data else ():
                if found := self._captures.values(list(data.values()), run):
                    fixed = {**real[run].fixed, **dict(zip(data, found, strict=True))}
                    shapes = {
                        **real[run].shapes,
                        **dict(zip(data, map(_shape_of, found), strict=True)),
                    }
                    probes.append(replace(real[run], kind="captured", shapes=shapes, fixed=fixed))
            return probes

        known = list({repr((p.shapes, p.fixed)): p for p in real.values()}.values())
        if not known and len(sizing.axes) < len(old.inputs):
            known = [planner.probe("signed", shapes) for shapes in self._guessed_layouts(old)]
        return Claim(old, new, Equal(sizing, domains, known, capture, _EFFORT))

    def _sizing(self, side: Side) -> Sizing:
        shapes = self._shapes
        axes = {
            name: dims
            for name, value in side.inputs.items()
            if (dims := shapes.shape(value)) is not None
        }
        contents = {
            name: np.array(items, object).reshape(axes[name])  # type: ignore[arg-type]
            for name, value in side.inputs.items()
            if (items := shapes.contents(value)) is not None
        }
        is_complete = len(axes) == len(side.inputs)
        return Sizing(axes, self._leading, cache(shapes.minimum), contents, is_complete)

    def _real_probes(
        self, side: Side, pinned: Sequence[str], runs: Sequence[int], planner: Planner
    ) -> Iterator[tuple[int, Probe]]:
        values = list(side.inputs.values())
        for run in runs:
            fixed = {}
            if pinned or (shapes := self._captures.shapes(values, run)) is None:
                if (found := self._captures.values(values, run)) is None:
                    continue
                shapes = tuple(map(_shape_of, found))
                fixed = {n: item for n, item in zip(side.inputs, found, strict=True) if n in pinned}
            layout = dict(zip(side.inputs, shapes, strict=True))
            yield run, planner.probe("signed", layout, fixed=fixed, cautious=False)

    def _type(self, value: ir.Value, region: Region, runs: Sequence[int]) -> onnx.TypeProto:
        if (dtype := self._shapes.dtype(value)) is not None:
            return tensor_type(dtype)
        for run in runs:
            if (found := self._captures.values([value], run)) and (
                known := type_of(value, found[0])
            ):
                return known
        # After an unknown operator: take the type of the weights that it meets.
        operands = (
            v for node in region.old_nodes if value in node.inputs for v in node.inputs if v
        )
        dtypes = [dtype for v in operands if (dtype := self._shapes.dtype(v)) is not None]
        return tensor_type(next((d for d in dtypes if d.is_floating_point()), ir.DataType.FLOAT))

    def _guessed_layouts(self, side: Side) -> list[dict[str, Shape]]:
        """For inputs of unknown rank, as after an unknown operator. Wrong guesses drop out."""
        choices = {name: self._guesses(value, side) for name, value in side.inputs.items()}
        turns = range(max(map(len, choices.values())))
        return [{name: found[at % len(found)] for name, found in choices.items()} for at in turns]

    def _guesses(self, value: ir.Value, side: Side) -> list[Shape]:
        known = self._shapes.shape(value)
        if (dims := value.shape if known is None else known) is not None:
            return [tuple(d if isinstance(d, int) and d >= 0 else n for d in dims) for n in (8, 1)]
        return [
            *(s for node in value.consumers() if node in side.nodes for s in _fitting(node)),
            *_GUESSED_SHAPES,
        ]


def _shape_of(content: Stored) -> Shape:
    return getattr(content, "shape", ())


def _fitting(node: ir.Node) -> Iterator[Shape]:
    """Shapes that suit the constant operands of `node`."""
    tensors = (constant_tensor(operand) for operand in node.inputs if operand)
    for shape in filter(None, (tuple(t.shape.numpy()) for t in tensors if t is not None)):
        if node.op_type in ("Conv", "ConvTranspose") and len(shape) > 2:
            groups = node.attributes.get_int("group", 1)
            channels = shape[1] * groups if node.op_type == "Conv" else shape[0]
            yield (2, channels, *(3 * size + 6 for size in shape[2:]))
        elif node.op_type in ("Gemm", "MatMul"):
            yield from ((3, size) for size in shape[-2:])
        else:
            yield from (shape, (2, *shape), (2, *shape, 3, 4))
