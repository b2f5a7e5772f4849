import os

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

# ONNX Runtime reads this when it is imported, which some tests do themselves.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# No test may rest on an earlier one, or write to the cache of whoever runs it.
os.environ["GRAPHOPT_CACHE_SIZE"] = "0"


@pytest.fixture
def make_model():
    """Builds `y = x @ w + b`, with a weight large enough to stay in its file."""

    def make(seed=0, size=32):
        model = onnx.parser.parse_model(f"""
            <ir_version: 10, opset_import: ["" : 18]>
            dense (float[batch,{size}] x) => (float[batch,{size}] y) {{
                product = MatMul(x, w)
                y = Add(product, b)
            }}""")
        for node in model.graph.node:
            node.ClearField("domain")  # the parser sets it to "", which compares unequal to unset
        random = np.random.default_rng(seed)
        for name, shape in (("w", (size, size)), ("b", (size,))):
            array = random.standard_normal(shape).astype(np.float32)
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        return model

    return make


@pytest.fixture
def run():
    """Runs a model, or a model file, in plain ONNX Runtime."""
    import onnxruntime

    def run_model(model, **feeds):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
        session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        return session.run(None, feeds)

    return run_model
