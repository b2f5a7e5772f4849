"""The model that is being edited, or a part of it, as it would be after some replacements."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace as changed
from functools import lru_cache

import onnx
import onnx_ir as ir

from graphopt.accuracy.trial import Trial
from graphopt.check.claim import Side, declared_type
from graphopt.check.execute import programs
from graphopt.check.execute.context import Context, weight_bytes
from graphopt.check.inputs.captures import Captures
from graphopt.graph.builder import detach
from graphopt.graph.change import is_draft
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import nested, reads, upstream
from graphopt.graph.editor import Editor
from graphopt.ort.arrays import Feeds, Stored

Replacements = Mapping[ir.Value, ir.Value]

# A session keeps a packed copy of each matrix, which pays over many runs if there is room for it.
_MOST_PACKED_BYTES = 1 << 30
_WORTH_SKIPPING_BYTES = 256 << 20


class Trials:
    """Opens them on `samples`. `seeds` are those of the random nodes of the original.

    edits: how many values have been replaced so far.
    """

    def __init__(
        self,
        editor: Editor,
        context: Context,
        samples: Sequence[Feeds],
        seeds: Mapping[ir.Node, int],
    ) -> None:
        self.edits = 0
        self._editor, self._context, self._samples, self._seeds = editor, context, samples, seeds
        self._graph = editor.model.graph
        self._captures = lru_cache(1)(lambda _: Captures(editor, context, samples))
        editor.on_replace.append(self._count_edit)

    def whole(
        self, values: Sequence[ir.Value], replace: Replacements, *, is_brief: bool = False
    ) -> Trial:
        with self._replaced(values, replace) as side:
            return self._trial(side, self._samples, is_brief)

    def following(self, replace: Replacements, samples: Sequence[int]) -> Trial | None:
        """The outputs, from only what follows the replacements."""
        if any(old.graph is not self._graph for old in replace):
            return None
        with self._replaced(list(self._graph.outputs), replace) as side:
            return self._part(side, _after_drafts(side), samples, is_brief=True)

    def from_the_first_of(self, values: Sequence[ir.Value], samples: Sequence[int]) -> Trial | None:
        """`values`, without the many layers before them. Those run once for all such trials."""
        sources = set(upstream(values, is_draft)[1])
        with self._replaced(values, {}) as side:
            nodes = side.nodes
            start = next((at for at, n in enumerate(nodes) if sources.intersection(n.outputs)), 0)
            if weight_bytes(nodes[:start]) < _WORTH_SKIPPING_BYTES:
                return None
            return self._part(side, nodes[start:], samples, is_brief=False)

    def _count_edit(self, *_: ir.Value) -> None:
        self.edits += 1

    def _part(
        self, side: Side, nodes: Sequence[ir.Node], samples: Sequence[int], *, is_brief: bool
    ) -> Trial | None:
        """`nodes` on captured values, unless that would not give what all of `side` does."""
        if side.seeds:
            return None
        for value in _float_matrices(side.nodes):
            self._context.align(value)
        leaves = _leaves(side, nodes)
        inputs, feeds = {f"x{at}": leaf for at, leaf in enumerate(leaves)}, {}
        for sample in samples:
            found = self._captures(self.edits).values(leaves, sample)
            if found is None or not all(hasattr(each, "dtype") for each in found):
                return None
            feeds[sample] = dict(zip(inputs, found, strict=True))
        types = [_type_like([each[name] for each in feeds.values()]) for name in inputs]
        trial = self._trial(changed(side, inputs=inputs, types=types, nodes=nodes), feeds, is_brief)
        return trial if trial.loads() else None  # ONNX Runtime infers less about a part.

    def _trial(
        self, side: Side, samples: Sequence[Feeds] | Mapping[int, Feeds], is_brief: bool
    ) -> Trial:
        context = self._context
        matrices = _float_matrices(side.nodes) if context.provider == "cpu" else {}
        if is_brief or sum(matrices.values()) > _MOST_PACKED_BYTES:
            side = changed(side, fed=matrices)
        return Trial(context, programs.measured(side, context), samples)

    @contextmanager
    def _replaced(self, values: Sequence[ir.Value], replace: Replacements) -> Iterator[Side]:
        replace = {old: _freshly_made(new) for old, new in replace.items()}
        stands_for = {new: old for old, new in replace.items()}

        def nodes_of(body: ir.Graph, results: Sequence[ir.Value]) -> list[ir.Node]:
            return _needed(_running_order(body, results, replace), results, stands_for)

        try:
            yield changed(
                Side.whole(self._editor.model, self._editor.shapes, like=self._seeds),
                types=list(map(_ranked_type, self._graph.inputs)),
                nodes=nodes_of(self._graph, values),
                bodies={body: nodes_of(body, body.outputs) for body in self._graph.subgraphs()},
                outputs=values,
                stands_for=stands_for,
            )
        finally:
            detach([node for new in replace.values() if (node := new.producer())])


def _float_matrices(nodes: Sequence[ir.Node]) -> dict[ir.Value, int]:
    """The bytes of each weight that a product takes as it is, whatever ONNX Runtime optimizes."""
    found = {}
    for node in nested(nodes):
        if node.op_type in ("Gemm", "MatMul"):
            x, weight, *_ = node.inputs
            source, tensor = x.producer() if x else None, constant_tensor(weight)
            is_quantized = source is not None and source.op_type == "DequantizeLinear"
            if weight and tensor and tensor.dtype is ir.DataType.FLOAT and not is_quantized:
                found[weight] = tensor.nbytes
    return found


def _after_drafts(side: Side) -> list[ir.Node]:
    """The drafts and all that follows from them."""
    nodes, fresh = [], set[ir.Value]()
    for node in side.nodes:
        if is_draft(node.outputs[0]) or not fresh.isdisjoint(reads(node)):
            nodes.append(node)
            fresh.update(node.outputs, (side.stands_for.get(y, y) for y in node.outputs))
    return nodes


def _leaves(side: Side, nodes: Sequence[ir.Node]) -> list[ir.Value]:
    """What `nodes` and the outputs need from the rest of `side`."""
    leaves, own = dict[ir.Value, None](), set[ir.Value]()
    for node in nodes:
        leaves.update((value, None) for value in reads(node) if value not in own)
        own.update(node.outputs, (side.stands_for.get(y, y) for y in node.outputs))
    leaves.update((value, None) for value in side.outputs if value not in own)
    return [value for value in leaves if constant_tensor(value) is None]


def _freshly_made(value: ir.Value) -> ir.Value:
    """A node of its own, after which the replaced value is read under the new name."""
    return ir.Node("", "Identity", [value]).outputs[0]


def _running_order(
    graph: ir.Graph, values: Sequence[ir.Value], replace: Mapping[ir.Value, ir.Value]
) -> list[ir.Node]:
    """The graph's nodes, each followed by the drafts that replace it."""
    order: dict[ir.Node, None] = {}

    def add_drafts(results: Sequence[ir.Value]) -> None:
        nodes, _ = upstream(results, lambda v: is_draft(v) and v.producer() not in order)
        order.update(dict.fromkeys(nodes))

    add_drafts([replace[value] for value in graph.initializers.values() if value in replace])
    for node in graph:
        order[node] = None
        add_drafts([replace[value] for value in node.outputs if value in replace])
    add_drafts(values)
    return list(order)


def _needed(
    order: Sequence[ir.Node], values: Sequence[ir.Value], stands_for: Mapping[ir.Value, ir.Value]
) -> list[ir.Node]:
    """The nodes that `values` rest on. A replacement, unlike later nodes, reads the old value."""
    wanted, nodes = set(values), []
    for node in reversed(order):
        for output in node.outputs:
            if (old := stands_for.get(output)) is not None and old in wanted:
                wanted.remove(old)
                wanted.add(output)
        if wanted.intersection(node.outputs) and constant_tensor(node.outputs[0]) is None:
            wanted.update(reads(node))
            nodes.append(node)
    return nodes[::-1]


def _ranked_type(value: ir.Value) -> onnx.TypeProto:
    """ONNX Runtime changes the layout only of values whose rank it knows."""
    if isinstance(value.type, ir.TensorType) and value.shape is not None:
        return onnx.helper.make_tensor_type_proto(value.type.dtype, [None] * len(value.shape))
    return declared_type(value)


def _type_like(arrays: Sequence[Stored]) -> onnx.TypeProto:
    """With the lengths that all have, since ONNX Runtime fails on sizes of an unknown number."""
    axes = zip(*(each.shape for each in arrays), strict=False)
    shape = [first if all(n == first for n in rest) else None for first, *rest in axes]
    return onnx.helper.make_tensor_type_proto(ir.DataType.from_numpy(arrays[0].dtype), shape)
