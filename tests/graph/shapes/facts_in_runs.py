"""Holding derived facts against what ONNX Runtime computes."""

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from graphopt.files.load import load
from graphopt.files.save import to_proto
from graphopt.graph.shapes import Shapes, Size

REFUSALS = (errors.Fail, errors.InvalidArgument, errors.InvalidGraph, errors.RuntimeException)


def session(proto):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.enable_mem_reuse = False
    return ort.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])


def runs(model, samples):
    """An observer and its arrays, for each sample on which the model runs."""
    try:
        observer = Observer(model)
    except REFUSALS:
        return
    for feeds in samples:
        try:
            arrays = observer.run(feeds)
        except REFUSALS:
            continue
        if not observer.reshapes_ambiguously(arrays):
            yield observer, arrays


class Observer:
    """Runs a model with every value of its main graph as an output."""

    def __init__(self, source):
        self.model = load(source)
        self.shapes = Shapes(self.model)
        self.values = [value for node in self.model.graph for value in node.outputs if value.name]
        proto = to_proto(self.model)
        del proto.graph.output[:], proto.graph.value_info[:]
        proto.graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in self.values)
        self.session = session(proto)

    def run(self, feeds):
        arrays = {
            value: feeds[value.name] for value in self.model.graph.inputs if value.name in feeds
        }
        return arrays | dict(zip(self.values, self.session.run(None, feeds), strict=True))

    def reshapes_ambiguously(self, arrays):
        """Whether a Reshape of this run is one of the two kinds that docs/shapes.md sets aside."""
        targets = (
            (arrays[node.inputs[1]].tolist(), node.attributes.get_int("allowzero"))
            for node in self.model.graph
            if node.op_type == "Reshape" and node.inputs[1] in arrays
        )
        return any(
            (0 in target and -1 in target) or (not allow_zero and target.count(0) > 1)
            for target, allow_zero in targets
        )

    def false_facts(self, arrays):
        """A description of each fact that the arrays of one run contradict."""
        sizes, wrong = {}, []
        for value, array in arrays.items():
            if isinstance(array, np.ndarray) and not self._holds(value, array, sizes):
                facts = (
                    self.shapes.dtype(value),
                    self.shapes.shape(value),
                    self.shapes.contents(value),
                )
                wrong.append(
                    f"{value.producer()}: {facts} is {array.dtype}{array.shape} at {sizes}"
                )
        least = self.shapes.minimum
        return wrong + [f"{name} < {least(name)}" for name in sizes if sizes[name] < least(name)]

    def _holds(self, value, array, sizes):
        dtype, shape = self.shapes.dtype(value), self.shapes.shape(value)
        if dtype is not None and dtype.numpy() != array.dtype:
            return False
        if shape is not None and not _fit(shape, array.shape, sizes):
            return False
        contents = self.shapes.contents(value)
        return contents is None or _fit(contents, array.ravel().tolist(), sizes)


def _fit(dims, numbers, sizes):
    """Whether `dims` are `numbers`. A symbol takes its value from where it is first seen alone."""
    if len(dims) != len(numbers):
        return False
    for dim, number in zip(dims, numbers, strict=True):
        if not isinstance(dim, Size):
            if dim != number:
                return False
        elif unseen := dim.symbols - sizes.keys():
            if dim.name in unseen:
                sizes[dim.name] = number
        elif dim.evaluate(sizes) != number:
            return False
    return True
