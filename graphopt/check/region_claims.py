"""The claim that a change makes: its region, on the values and shapes of real runs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir

from graphopt.check.claim import Equal, Side, tensor_type
from graphopt.check.compare.reference import Reference
from graphopt.check.inputs.boundaries import domains_of
from graphopt.check.inputs.captures import Captures, type_of
from graphopt.check.inputs.planning import Planner
from graphopt.check.inputs.probes import Probe
from graphopt.check.inputs.sizing import Sizing, leading_symbols
from graphopt.check.region import Region, Regions
from graphopt.graph.change import Change
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import reads
from graphopt.graph.editor import Editor
from graphopt.graph.shapes import Shapes, Size
from graphopt.ort.arrays import Shape, Stored

_EFFORT = 1.5e9
_GUESSED_SHAPES: list[Shape] = [(), (5,), (3, 4), (2, 3, 4), (2, 3, 4, 5)]


class RegionClaims:
    """States claims about one editor's model, which starts out as a copy of the `reference`."""

    def __init__(self, editor: Editor, reference: Reference) -> None:
        self._editor, self._shapes, self._seed = editor, editor.shapes, reference.context.seed
        self._regions, self._premises = Regions(), reference.premises
        self._leading = leading_symbols(editor.model, editor.shapes)
        feeds = list(map(reference.feeds, reference.ordinary_samples))
        self._captures = Captures(editor, reference.context, feeds, reference.surveys)
        # All runs give shapes. Values take a further run, so a heavy model gives them once.
        self._valued_runs = len(feeds) if reference.is_light() else 1

    def sides(self, change: Change) -> tuple[Side, Side]:
        """The old side's outputs go on past the new side's, with those that it must compute too."""
        region, runs = self._regions.of(change), self._captures.reaching(change.graph)
        inputs = {f"x{position}": value for position, value in enumerate(region.inputs)}
        types = [self._type(value, region, runs) for value in region.inputs]
        outputs = [*region.old_outputs, *region.witnesses]
        old = Side(
            self._editor.model, self._shapes, inputs, types, region.old_nodes, outputs
        ).seeded()
        return old, replace(old, nodes=region.new_nodes, outputs=region.new_outputs).seeded(
            old.seeds
        )

    def equality(self, old: Side, new: Side, graph: ir.Graph) -> Equal:
        runs = self._captures.reaching(graph)
        domains, sizing = domains_of([old, new]), self._sizing(old)
        pinned = [
            n for n in old.inputs if n not in domains or domains[n].is_size or n in sizing.contents
        ]
        planner = Planner([old, new], sizing, domains, self._seed)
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
        return Equal(sizing, domains, known, capture, _EFFORT, premises=self._premises)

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
        drawn = _symbols(side.inputs.values(), shapes)
        is_complete = len(axes) == len(side.inputs) and drawn.isdisjoint(_found_out(side))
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


def _symbols(values: Iterable[ir.Value], shapes: Shapes) -> set[str]:
    facts = ((*(shapes.shape(value) or ()), *(shapes.contents(value) or ())) for value in values)
    return {name for dims in facts for d in dims if isinstance(d, Size) for name in d.symbols}


def _found_out(side: Side) -> Iterator[str]:
    """The sizes that nodes of `side` decide in a run. An input cannot be given any other."""
    for node in side.nodes:
        new = _symbols(node.outputs, side.shapes) - _symbols(reads(node), side.shapes)
        yield from (name for name in new if not side.shapes.is_of_inputs(name))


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
