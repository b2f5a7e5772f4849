import numpy as np
import onnx
import onnxruntime as ort
import pytest

import graphopt
from tests.passes.precision.helpers import samples, sqnr
from tests.support import normal, parse

_KERNELS = {"QLinearConv": 3, "MatMulInteger": 1, "DynamicQuantizeMatMul": 1}
_KERNELS |= {"MatMulIntegerToFloat": 1, "QLinearMatMul": 3, "QGemm": 3}


def network():
    """Odd and even channels, a group and a product, all with weights of one sign."""
    model = parse(
        """g (float[N,3,6,6] x) => (float[N,16] y) {
            s = Sigmoid(x) a = Conv(s, w1) b = Conv <group = 2> (a, w2) c = Conv(b, w3)
            f = Flatten(c) y = MatMul(f, w4) }""",
        w1=1 + normal(16, 3, 3, 3) / 9,
        w2=1 + normal(16, 8, 3, 3) / 9,
        w3=1 + normal(16, 16, 1, 1) / 9,
        w4=1 + normal(64, 16) / 9,
    )
    model.graph.node[2].name = "middle"
    return model


def largest_pairs(model, tmp_path):
    """Of each integer kernel that ONNX Runtime runs, the largest sum that it makes in 16 bits."""
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    graph = onnx.load(options.optimized_model_filepath).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in (node for node in graph.node if node.op_type in _KERNELS):
        weight = constants[node.input[_KERNELS[node.op_type]]].astype(int)
        rows = weight.T if weight.ndim == 2 else np.moveaxis(weight, 1, -1).reshape(len(weight), -1)
        rows = np.pad(rows, ((0, 0), (0, rows.shape[1] % 2)))
        yield 255 * np.abs(rows[:, ::2] + rows[:, 1::2]).max()


def quantized(model, **options):
    options = {"int8": "static", "calibration": samples(model), "strict": True} | options
    return graphopt.optimize(model, **options).model


@pytest.mark.parametrize(
    "options",
    [
        {"target": "ort-cpu"},
        {"target": "ort-cpu", "int8": "dynamic"},
        {"target": "portable"},
        {"target": "portable", "int8": "dynamic"},
        {"target": "portable", "keep": "middle"},
        {"target": "ort-cpu", "keep": "middle"},
        {"target": "ort-cpu", "keep": "middle", "opset": 12},
        {"target": "ort-cpu", "reduce_range": True},
    ],
    ids=str,
)
def test_no_input_can_saturate_a_layer(options, tmp_path):
    sums = list(largest_pairs(quantized(network(), **options), tmp_path))
    assert sums and 2**15 - 1000 < max(sums) < 2**15


def test_pairs_cost_less_accuracy_than_7_bits_do():
    model = parse("g (float[N,256] x) => (float[N,64] y) { y = MatMul(x, w) }", w=normal(256, 64))
    pairs, seven = (quantized(model, reduce_range=flag) for flag in (False, True))
    unseen = samples(model, seed=50)
    assert sqnr(model, pairs, unseen) > sqnr(model, seven, unseen) + 1


def test_full_range_gives_that_up(tmp_path):
    weight = np.ones((64, 16), np.float32)
    weight[2:] = 0.1
    model = parse("g (float[N,64] x) => (float[N,16] y) { y = MatMul(x, w) }", w=weight)
    # The first inputs are the lowest, so that this runs alike on any CPU.
    inputs = [{"x": np.abs(feeds["x"]) * (np.arange(64) > 1)} for feeds in samples(model)]
    after = quantized(model, target="ort-cpu", calibration=inputs, full_range=True)
    assert list(largest_pairs(after, tmp_path)) == [255 * 254]
