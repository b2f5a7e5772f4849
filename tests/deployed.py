"""Judging a result as its users meet it: the full ONNX checker, and plain ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

import graphopt


def optimized_rightly(model, *samples, **options):
    """The result, if nothing was rejected and it equals `model`, with optimizations off and on."""
    result = graphopt.optimize(model, strict=True, **options)
    assert not result.report.problems
    assert [each.reason for each in result.report.rewrites if each.verdict != "verified"] == []
    onnx.checker.check_model(result.model, full_check=True)
    for level in ("ORT_DISABLE_ALL", "ORT_ENABLE_ALL"):
        before, after = (_session(each, level) for each in (model, result.model))
        for feeds in samples:
            for want, got in zip(before.run(None, feeds), after.run(None, feeds), strict=True):
                margin = {"float16": 2e-3, "float32": 1e-4}.get(want.dtype.name, 0)
                np.testing.assert_allclose(got, want, margin, margin, strict=True)
    return result.model


def _session(model, level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    providers = ["CPUExecutionProvider"]
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers)
