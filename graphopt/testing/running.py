"""Running models in this process, in ONNX Runtime on the CPU with its optimizations off."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

Feeds = Mapping[str, Any]

_MASK_MAGNITUDE = 1e30


def run(model: onnx.ModelProto, feeds: Feeds) -> list[Any]:
    """The outputs of `model`, in order."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    providers = ["CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers)
    return list(session.run(None, dict(feeds)))


def random_feeds(
    model: onnx.ModelProto, sizes: Sequence[int] = (2, 3, 5, 7), seed: int = 0
) -> dict[str, Any]:
    """Seeded inputs: normal floats, and 0 or 1 for other types. Open sizes take `sizes` in turn."""
    rng = np.random.default_rng(seed)
    chosen: dict[object, int] = {}
    defaults = {tensor.name for tensor in model.graph.initializer}
    feeds = {}
    for info in model.graph.input:
        if info.name in defaults:
            continue
        shape = []
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                shape.append(dim.dim_value)
            else:
                symbol = dim.dim_param or (info.name, axis)
                shape.append(chosen.setdefault(symbol, sizes[len(chosen) % len(sizes)]))
        dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        values = rng.standard_normal(shape) if dtype.kind == "f" else rng.integers(0, 2, shape)
        feeds[info.name] = np.asarray(values, dtype)
    return feeds


def assert_same_outputs(before: onnx.ModelProto, after: onnx.ModelProto, feeds: Feeds) -> None:
    """Floats must agree to 2e-5 of each output's scale (float16: 1e-2), and all else exactly."""
    outputs = zip(before.graph.output, run(before, feeds), run(after, feeds), strict=True)
    for info, expected, actual in outputs:
        _assert_same(expected, actual, f"output {info.name!r}")


def _assert_same(expected: Any, actual: Any, label: str) -> None:
    if isinstance(expected, list):
        np.testing.assert_equal(len(actual), len(expected), f"the length of {label}")
        for pair in zip(expected, actual, strict=True):
            _assert_same(*pair, label)
        return
    expected, actual = np.asarray(expected), np.asarray(actual)
    np.testing.assert_equal((actual.dtype, actual.shape), (expected.dtype, expected.shape), label)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, label)
        return
    tolerance = 1e-2 if expected.dtype == np.float16 else 2e-5
    magnitudes = np.abs(expected.astype(np.float64))
    scale = magnitudes[magnitudes < _MASK_MAGNITUDE].max(initial=0)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * scale, err_msg=label)
