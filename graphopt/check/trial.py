"""Running a model on sample after sample, as it is or as it would be after some replacements."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace as changed
from typing import Any, Self

import onnx
import onnx_ir as ir

from graphopt.base.errors import CheckError, InputError, UncheckedError
from graphopt.base.types import Array
from graphopt.check import trial_job
from graphopt.check.fragment import Fragment, Fragments, declared_type, input_name
from graphopt.check.lab import Lab
from graphopt.check.traits import paired_seeds, random_nodes
from graphopt.graph.change import is_draft
from graphopt.graph.constants import constant_tensor
from graphopt.graph.dataflow import reads, upstream
from graphopt.ort.arrays import Feeds, Mapped
from graphopt.ort.session import LoadError, Program, RunError
from graphopt.ort.threads import CORES
from graphopt.ort.worker import WorkerError

_keys = itertools.count()


class SampleError(InputError):
    def __init__(self, number: int, cause: str) -> None:
        super().__init__(f"the model fails on sample {number} ({cause}); remove or repair it")
        self.cause = cause


class Trial:
    """An open session, to be used in a `with` statement. Random operators repeat their draws."""

    def __init__(
        self,
        lab: Lab,
        program: Program,
        samples: Sequence[Feeds],
        *,
        free: Mapping[ir.Value, str] | None = None,
        deployed: bool = True,
    ) -> None:
        self._lab, self._program, self._samples = lab, program, samples
        self._free = free or {}
        self._backend = changed(lab.backend(threads=CORES), deployed=deployed, spinning=False)
        self._key = next(_keys)

    def run(self, sample: int, free: Mapping[ir.Value, Array] | None = None) -> list[Any]:
        """The values on one sample, with other data for any of the free constants."""
        feeds = dict(self._program.named(self._samples[sample]))
        feeds |= {self._free[value]: array for value, array in (free or {}).items()}
        try:
            return self._lab.call(
                trial_job.run_open, self._key, self._program, self._backend, feeds
            )
        except LoadError as error:
            raise CheckError(f"ONNX Runtime cannot load the lossy model: {error}") from None
        except RunError as error:
            raise SampleError(sample + 1, str(error)) from None
        except WorkerError as error:
            raise UncheckedError(f"accuracy cannot be measured: {error}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lab.call(trial_job.close, self._key)


def open_trial(
    fragments: Fragments,
    samples: Sequence[Feeds],
    values: Sequence[ir.Value],
    replace: Mapping[ir.Value, ir.Value],
    free: Sequence[ir.Value],
) -> Trial:
    graph, lab = fragments.model.graph, fragments.lab
    inputs = {value: _ranked_type(value) for value in graph.inputs}
    inputs |= {value: _free_type(value) for value in free}
    stands_for = {new: old for old, new in replace.items()}
    nodes = _needed(_running_order(graph, values, replace), values, stands_for)
    seeds = paired_seeds(random_nodes(graph), [])
    seeds = {node: seeds[node] for node in random_nodes(nodes) if node in seeds}
    spelled = lab.definitions.stand_ins(nodes)
    program = fragments.program(Fragment(inputs, nodes, values, (), spelled, seeds, stands_for))
    names = {value: input_name(at) for at, value in enumerate(inputs)}
    defaults = {
        name: lab.store_weight(value, value.const_value)
        for value, name in names.items()
        if value.const_value is not None
    }
    program = _with_constant_weights(program)
    program = changed(program, weights=defaults, input_names=fragments.input_names())
    return Trial(lab, program, samples, free=names)


def _running_order(
    graph: ir.Graph, values: Sequence[ir.Value], replace: Mapping[ir.Value, ir.Value]
) -> list[ir.Node]:
    """The graph's nodes, each followed by the drafts that replace it."""
    order: dict[ir.Node, None] = {}

    def add_drafts(results: Sequence[ir.Value]) -> None:
        nodes, _ = upstream(results, lambda v: is_draft(v) and v.producer() not in order)
        order.update(dict.fromkeys(nodes))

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


def _with_constant_weights(program: Program) -> Program:
    """Turn the weights from inputs into constants, so that the deployed kernels are chosen."""
    assert isinstance(program.model, bytes)
    model = onnx.ModelProto.FromString(program.model)
    inputs = [info for info in model.graph.input if info.name not in program.weights]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    mapped = dict(program.constants)
    for name, weight in program.weights.items():
        if isinstance(weight, Mapped):
            mapped[name] = weight
            dtype = onnx.helper.np_dtype_to_tensor_dtype(weight.dtype)
            tensor = model.graph.initializer.add(name=name, data_type=dtype, dims=weight.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=name)
        else:
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return Program(model.SerializeToString(), random=program.random, constants=mapped)
