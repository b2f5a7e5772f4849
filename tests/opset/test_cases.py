"""Small models that an earlier conversion refused or got wrong. Each opens with its story."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import graphopt
from graphopt.testing import assert_same_outputs, parse, random_feeds, run

FOLDER = Path(__file__).parent / "cases"
IR_VERSIONS = {11: 6, 13: 7, 15: 8, 18: 8, 19: 9, 20: 9}
RUNNABLE = [path.stem for path in sorted(FOLDER.glob("*.npz"))]


def lowered(name):
    text = (FOLDER / f"{name}.onnxtxt").read_text()
    opset = int(re.search(r"# Flags: --opset (\d+)", text)[1])
    result = graphopt.optimize(FOLDER / f"{name}.onnxtxt", opset=opset)
    assert [r.reason for r in result.report.rewrites if r.verdict == "rejected"] == []
    assert [(each.domain, each.version) for each in result.model.opset_import] == [("", opset)]
    assert result.model.ir_version == IR_VERSIONS[opset]
    onnx.checker.check_model(result.model, full_check=True)
    return onnx.parser.parse_model(text), result.model


@pytest.mark.parametrize("name", [*RUNNABLE, "opset_keeps_new_ir"])
def test_the_result_is_the_originals(name):
    before, after = lowered(name)
    feeds = dict(np.load(FOLDER / f"{name}.npz")) if name in RUNNABLE else random_feeds(before)
    assert_same_outputs(before, after, feeds)


def test_a_gemm_of_three_axes():
    x = np.arange(12, dtype=np.float32).reshape(2, 3, 2)
    [y] = run(lowered("lower_gemm29")[1], {"x": x})
    np.testing.assert_array_equal(y, x @ [[1, 2], [3, 4]])


def test_the_hamming_window_keeps_its_coefficients():
    [y] = run(lowered("lower_hamming")[1], {"x": np.ones(8, np.float32)})
    np.testing.assert_allclose(y, np.hamming(9)[:8], atol=1e-6)


def test_scales_are_scalars_before_opset_13_and_weights_stay_integers():
    before, after = lowered("lower_per_axis_dequantize")
    assert_same_outputs(before, after, random_feeds(before))
    weights = {tensor.name: tensor for tensor in after.graph.initializer}
    [node] = (node for node in after.graph.node if node.op_type == "DequantizeLinear")
    assert weights[node.input[0]].data_type == onnx.TensorProto.INT8
    assert not weights[node.input[1]].dims


@pytest.mark.parametrize("zero", [0, -7])
@pytest.mark.parametrize("move", ["Reshape(d, rows)", "Slice(d, rows, rows)", "Transpose(d)"])
def test_int8_activations_that_are_moved_still_load_at_opset_21(move, zero):
    model = parse(
        f"""g (float[N,4] x) => (float[?,?] y) <float s = {{0.03}}, int8 z = {{{zero}}}> {{
            q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
            m = {move} t = Transpose(m) y = Sin(t) }}""",
        13,
        rows=np.array([-1, 2]),
    )
    after = graphopt.optimize(model, opset=21, strict=True).model
    onnxruntime.InferenceSession(after.SerializeToString(), providers=["CPUExecutionProvider"])
    assert_same_outputs(model, after, random_feeds(model))
