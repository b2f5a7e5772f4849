"""The one question that the engine asks: does the new side give what the old side gives?"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx
import onnx_ir as ir

from graphopt.accuracy.budget import Budget
from graphopt.accuracy.decoding import Step
from graphopt.check.execute.jobs import Answers, Sample
from graphopt.check.inputs.domains import Domain
from graphopt.check.inputs.probes import Probe
from graphopt.check.inputs.sizing import Sizing
from graphopt.files.standins import restore_map
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import is_random, nested
from graphopt.graph.shapes import Shapes
from graphopt.ort.arrays import Feeds

_LABELS: list[Callable[[ir.Node], str | None]] = [
    lambda node: node.outputs[0].name,
    lambda node: node.name,
    lambda node: node.op_type,
]


@dataclass(frozen=True)
class Side:
    """`nodes` of `model`, from the named `inputs` to `outputs`.

    path: the file, if the side is a whole model. That is then what runs.
    measured: values whose shapes make one more output.
    seeds: one for each random node.
    stands_for: new values, and the old ones in whose place later nodes read them.
    bodies: the nodes that run in a body, where they are not its own.
    fed: weights that are fed like inputs, even where the others are constants.
    """

    model: ir.Model
    shapes: Shapes
    inputs: Mapping[str, ir.Value]
    types: Sequence[onnx.TypeProto]
    nodes: Sequence[ir.Node]
    outputs: Sequence[ir.Value]
    path: Path | None = None
    measured: Sequence[ir.Value] = ()
    seeds: Mapping[ir.Node, int] = field(default_factory=dict)
    stands_for: Mapping[ir.Value, ir.Value] = field(default_factory=dict)
    bodies: Mapping[ir.Graph, Sequence[ir.Node]] = field(default_factory=dict)
    fed: Container[ir.Value] = ()

    @staticmethod
    def whole(
        model: ir.Model,
        shapes: Shapes,
        path: Path | None = None,
        like: Mapping[ir.Node, int] | None = None,
    ) -> "Side":
        graph = model.graph
        inputs = {value.name or "": value for value in graph.inputs}
        nodes = [node for node in graph if constant_tensor(node.outputs[0]) is None]
        types = list(map(declared_type, inputs.values()))
        return Side(model, shapes, inputs, types, nodes, list(graph.outputs), path).seeded(
            like, is_whole=True
        )

    def seeded(
        self, like: Mapping[ir.Node, int] | None = None, *, is_whole: bool = False
    ) -> "Side":
        """With a seed for each random node: that of its counterpart in `like`, or one of its own.

        Counterparts are the same node, or have the same output, or name, or else the same turn.
        """
        known = dict(like or {})
        calls = (node for function in self.model.functions.values() for node in function)
        nodes = [node for node in nested([*self.nodes, *calls]) if is_random(node)]
        seeds = {node: known.pop(node) for node in nodes if node in known}
        for label in _LABELS:
            # In a region, a node that is in the graph already is a draw of its own.
            for node in (n for n in nodes if n not in seeds and (is_whole or n.graph is None)):
                if counterpart := next(
                    (o for o in known if label(o) and label(o) == label(node)), None
                ):
                    seeds[node] = known.pop(counterpart)
        spare = enumerate(nodes, len(like or ()) + 1)
        return replace(self, seeds={node: seeds.get(node, seed) for seed, node in spare})


@dataclass(frozen=True)
class Equal:
    """The same up to rounding.

    known: what the old side gave on real inputs, or else those inputs, yet to be run.
    capture: real values that take a run to get, and so are asked for only when they are needed.
    effort: the work that may go into further probes, in the units of `Work`.
    is_composed: the new side came of rewrites that were each verified.
    broadcasts: what the old side gave on inputs of the kind `BROADCAST`.
    ahead: what it gave on probes that are likely to be planned.
    premises: a digest of the original and its inputs, under which a later run may find the verdict.
    """

    sizing: Sizing
    domains: Mapping[str, Domain]
    known: Sequence[Sample] | Sequence[Probe]
    capture: Callable[[], Sequence[Probe]] = list
    effort: float = float("inf")
    is_composed: bool = False
    broadcasts: Sequence[Sample] = ()
    ahead: Answers = field(default_factory=dict)
    premises: bytes = b""


@dataclass(frozen=True)
class Within:
    """Close on real `samples`: by a budget for the outputs, or else by a root mean square.

    recorded: the old side's steps on each sample, if it has run already.
    """

    samples: Sequence[Feeds]
    source: str = "inputs"
    budget: Budget | None = None
    rms: float = 0.0
    recorded: Sequence[Sequence[Step]] = ()


@dataclass(frozen=True)
class Claim:
    old: Side
    new: Side
    relation: Equal | Within


def tensor_type(dtype: ir.DataType) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(dtype, shape=None)


def declared_type(value: ir.Value) -> onnx.TypeProto:
    """The type of an input, without its sizes."""
    proto = onnx.TypeProto()
    if value.type is not None:
        ir.serde.serialize_type_into(proto, value.type)
        restore_map(proto)
    return proto
