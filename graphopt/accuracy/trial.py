"""Running a model on sample after sample, as it is or as it would be after some replacements."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace as changed
from functools import cached_property
from typing import Any, Self

import onnx
import onnx_ir as ir

from graphopt.base.errors import CheckError, InputError, UncheckedError
from graphopt.check.claim import Side, declared_type
from graphopt.check.execute import programs
from graphopt.check.execute.context import Context
from graphopt.check.inputs.captures import Captures
from graphopt.graph.builder import detach
from graphopt.graph.change import is_draft
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import reads, upstream
from graphopt.graph.editor import Editor
from graphopt.ort import jobs
from graphopt.ort.arrays import Feeds, Stored
from graphopt.ort.session import LoadError, Program, RunError
from graphopt.ort.threads import CORES
from graphopt.ort.worker import WorkerError

_keys = itertools.count()


class SampleError(InputError):
    def __init__(self, number: int, cause: str) -> None:
        super().__init__(f"the model fails on sample {number} ({cause}); remove or repair it")
        self.cause = cause


class Trial:
    """A session, open from its first run to the end of a `with` statement.

    Random operators repeat their draws.
    """

    def __init__(
        self,
        context: Context,
        program: Program,
        samples: Sequence[Feeds] | Mapping[int, Feeds],
        *,
        deployed: bool = True,
    ) -> None:
        self._context, self._program, self._samples = context, program, samples
        self._backend = changed(context.backend(threads=CORES), deployed=deployed, spinning=False)
        self._key, self._is_open = next(_keys), False

    @cached_property
    def digest(self) -> bytes:
        """Of all that it computes with, for a program that has no file."""
        return self._context.recall.digest((self._program, self._backend))

    def run(self, sample: int) -> list[Any]:
        """The values on one sample."""
        return self.run_on(self._samples[sample], sample)

    def run_on(self, feeds: Feeds, sample: int) -> list[Any]:
        """The same for `feeds` that follow from a sample."""
        named, self._is_open = self._program.named(feeds), True
        try:
            return self._context.call(jobs.run_open, self._key, self._program, self._backend, named)
        except LoadError as error:
            raise CheckError(f"ONNX Runtime cannot load the lossy model: {error}") from None
        except RunError as error:
            raise SampleError(sample + 1, str(error)) from None
        except WorkerError as error:
            raise UncheckedError(f"accuracy cannot be measured: {error}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_open:
            self._context.call(jobs.close, self._key)
        self._is_open = False


def open_trial(
    editor: Editor,
    context: Context,
    samples: Sequence[Feeds],
    values: Sequence[ir.Value],
    replace: Mapping[ir.Value, ir.Value],
) -> Trial:
    with _replaced(editor, values, replace) as side:
        return Trial(context, programs.measured(side, context), samples)


def open_suffix(
    editor: Editor,
    context: Context,
    captures: Captures,
    samples: Sequence[int],
    replace: Mapping[ir.Value, ir.Value],
) -> Trial | None:
    """A trial of the outputs that runs only what follows the replacements, from captured values.

    None where that would not give what the whole model does.
    """
    graph = editor.model.graph
    with _replaced(editor, list(graph.outputs), replace) as side:
        if side.seeds or any(old.graph is not graph for old in replace):
            return None
        nodes, leaves = _suffix(side)
        inputs = {f"x{at}": leaf for at, leaf in enumerate(leaves)}
        feeds = {}
        for sample in samples:
            found = captures.values(leaves, sample)
            if found is None or not all(hasattr(each, "dtype") for each in found):
                return None
            feeds[sample] = dict(zip(inputs, found, strict=True))
        types = [_type_like([each[name] for each in feeds.values()]) for name in inputs]
        side = changed(side, inputs=inputs, types=types, nodes=nodes)
        return Trial(context, programs.measured(side, context), feeds)


def _suffix(side: Side) -> tuple[list[ir.Node], list[ir.Value]]:
    """The drafts and all that follows from them, and the other values that those need."""
    nodes, leaves, fresh = [], dict[ir.Value, None](), set[ir.Value]()
    for node in side.nodes:
        if is_draft(node.outputs[0]) or not fresh.isdisjoint(reads(node)):
            nodes.append(node)
            leaves.update((value, None) for value in reads(node) if value not in fresh)
            fresh.update(node.outputs, (side.stands_for.get(y, y) for y in node.outputs))
    leaves.update((value, None) for value in side.outputs if value not in fresh)
    return nodes, [value for value in leaves if constant_tensor(value) is None]


@contextmanager
def _replaced(
    editor: Editor, values: Sequence[ir.Value], replace: Mapping[ir.Value, ir.Value]
) -> Iterator[Side]:
    whole, graph = Side.whole(editor.model, editor.shapes), editor.model.graph
    replace = {old: _freshly_made(new) for old, new in replace.items()}
    stands_for = {new: old for old, new in replace.items()}

    def nodes_of(body: ir.Graph, results: Sequence[ir.Value]) -> list[ir.Node]:
        return _needed(_running_order(body, results, replace), results, stands_for)

    try:
        yield changed(
            whole,
            types=list(map(_ranked_type, graph.inputs)),
            nodes=nodes_of(graph, values),
            bodies={body: nodes_of(body, body.outputs) for body in graph.subgraphs()},
            outputs=values,
            stands_for=stands_for,
        )
    finally:
        detach([node for new in replace.values() if (node := new.producer())])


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
