"""Running a model on sample after sample, as it is or as it would be after some replacements."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace as changed
from functools import cached_property
from typing import Any, Self

import onnx
import onnx_ir as ir

from graphopt.base.errors import CheckError, InputError, UncheckedError
from graphopt.base.types import Array
from graphopt.check.claim import Side, declared_type
from graphopt.check.execute import programs
from graphopt.check.execute.context import Context
from graphopt.graph.builder import detach
from graphopt.graph.change import is_draft
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import reads, upstream
from graphopt.graph.editor import Editor
from graphopt.ort import jobs
from graphopt.ort.arrays import Feeds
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
        samples: Sequence[Feeds],
        *,
        free: Mapping[ir.Value, str] | None = None,
        deployed: bool = True,
    ) -> None:
        self._context, self._program, self._samples = context, program, samples
        self._free = free or {}
        self._backend = changed(context.backend(threads=CORES), deployed=deployed, spinning=False)
        self._key, self._is_open = next(_keys), False

    @cached_property
    def digest(self) -> bytes:
        """Of all that it computes with, for a program that has no file."""
        return self._context.recall.digest((self._program, self._backend))

    def named(self, free: Mapping[ir.Value, Array]) -> dict[str, Array]:
        return {self._free[value]: array for value, array in free.items()}

    def run(self, sample: int, free: Mapping[ir.Value, Array] | None = None) -> list[Any]:
        """The values on one sample, with other data for any of the free constants."""
        return self.run_on(self._samples[sample], sample, free)

    def run_on(
        self, feeds: Feeds, sample: int, free: Mapping[ir.Value, Array] | None = None
    ) -> list[Any]:
        """The same for `feeds` that follow from a sample."""
        named, self._is_open = self._program.named({**feeds, **self.named(free or {})}), True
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
    free: Sequence[ir.Value],
) -> Trial:
    whole, graph = Side.whole(editor.model, editor.shapes), editor.model.graph
    names = {value: f"graphopt.free{at}" for at, value in enumerate(free)}
    replace = {old: _freshly_made(new) for old, new in replace.items()}
    stands_for = {new: old for old, new in replace.items()}

    def nodes_of(body: ir.Graph, results: Sequence[ir.Value]) -> list[ir.Node]:
        return _needed(_running_order(body, results, replace), results, stands_for)

    side = changed(
        whole,
        inputs={**whole.inputs, **{name: value for value, name in names.items()}},
        types=[*map(_ranked_type, graph.inputs), *map(_free_type, free)],
        nodes=nodes_of(graph, values),
        bodies={body: nodes_of(body, body.outputs) for body in graph.subgraphs()},
        outputs=values,
        stands_for=stands_for,
    )
    try:
        return Trial(context, programs.measured(side, context), samples, free=names)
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


def _free_type(value: ir.Value) -> onnx.TypeProto:
    if (tensor := value.const_value) is None:
        raise TypeError("only a drafted constant can be free")
    return onnx.helper.make_tensor_type_proto(tensor.dtype, [None] * len(tensor.shape) or None)
