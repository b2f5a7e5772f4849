"""What many tests need: small models from text, and plain ONNX Runtime as the judge."""

import os
from collections import Counter

import numpy as np
import onnx

import graphopt

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def parse(graph, opset=17, **weights):
    """A model from the text of a graph. Each keyword adds an initializer."""
    ir_version = 8 if opset < 19 else 10 if opset < 23 else 11
    header = f'<ir_version: {ir_version}, opset_import: ["" : {opset}]>'
    model = onnx.parser.parse_model(graph if "opset_import" in graph[:200] else header + graph)
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def operators(model):
    """How often each operator occurs, in bodies and functions too. Constants are left out."""
    counts = Counter()
    graphs = [model.graph, *model.functions]
    for graph in graphs:
        for node in graph.node:
            counts[node.op_type] += 1
            graphs.extend(attribute.g for attribute in node.attribute if attribute.HasField("g"))
    del counts["Constant"]
    return counts


def run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    providers = ["CPUExecutionProvider"]
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers).run(
        None, feeds
    )


def random_feeds(model, sizes=(2, 3, 5, 7), seed=0):
    """Seeded inputs. Dynamic dimensions take `sizes` in the order in which they appear."""
    rng, chosen, feeds = np.random.default_rng(seed), {}, {}
    defaults = {tensor.name for tensor in model.graph.initializer}
    for info in model.graph.input:
        if info.name in defaults:
            continue
        shape = [
            dim.dim_value
            if dim.HasField("dim_value")
            else chosen.setdefault(
                dim.dim_param or (info.name, axis), sizes[len(chosen) % len(sizes)]
            )
            for axis, dim in enumerate(info.type.tensor_type.shape.dim)
        ]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        values = rng.standard_normal(shape) if dtype.kind == "f" else rng.integers(0, 2, shape)
        feeds[info.name] = np.asarray(values, dtype)
    return feeds


def assert_same_outputs(before, after, feeds):
    for expected, actual in zip(run(before, feeds), run(after, feeds), strict=True):
        expected, actual = np.asarray(expected), np.asarray(actual)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind != "f":
            np.testing.assert_array_equal(actual, expected)
            continue
        tolerance = 1e-2 if expected.dtype == np.float16 else 2e-5
        scale = np.abs(expected[np.abs(expected) < 1e30]).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)


def optimized(model, feeds=None, **options):
    """Optimize, requiring that nothing is rejected and that plain runs of both models agree."""
    result = graphopt.optimize(model, **options)
    assert not result.report.problems
    assert [record for record in result.report.rewrites if record.verdict != "verified"] == []
    samples = [feeds] if feeds else [random_feeds(model), random_feeds(model, (1, 8, 6), seed=1)]
    for sample in samples:
        assert_same_outputs(model, result.model, sample)
    return result.model
