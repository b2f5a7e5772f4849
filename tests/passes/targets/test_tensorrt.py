from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphopt
from graphopt import cli
from tests.support import normal, operators, parse

_PAIRS = """g (float[1,4] x) => (float[1,4] y, float[1,4] z) {
    q1 = QuantizeLinear(x, s, zero) d1 = DequantizeLinear(q1, s, zero) y = Relu(d1)
    q2 = QuantizeLinear(x, s, zero) d2 = DequantizeLinear(q2, s, zero) z = Sigmoid(d2)
}"""


@pytest.mark.parametrize(("target", "pairs"), [("tensorrt", 2), ("portable", 1)])
def test_each_consumer_keeps_its_own_pair(target, pairs):
    model = parse(_PAIRS, s=np.float32(0.05), zero=np.int8(0))
    counts = operators(graphopt.optimize(model, target=target, strict=True).model)
    assert counts["QuantizeLinear"] == counts["DequantizeLinear"] == pairs


@pytest.mark.parametrize(
    ("graph", "opset", "named"),
    [
        ("g (float[2,3,3] x) => (float[2] y) { y = Det(x) }", 17, "no Det"),
        ("g (int16[3] x) => (int16[3] y) { y = Abs(x) }", 17, "Abs does not take the type int16"),
        ("g (float[3] x) => (float[3] y) { y = Relu(x) }", 25, "add --opset 24"),
        (
            """g (float[3,3] x, bool c) => (float y) { y = If(c) <
                then_branch = a () => (float p) { p = Det(x) },
                else_branch = b () => (float q) { q = ReduceMax <keepdims = 0> (x) }> }""",
            17,
            "no Det",
        ),
        (
            "g (float[1,2,3,4] x) => (float[1,2,3,4] y) { y = Attention<softcap=3.0> (x, x, x) }",
            23,
            "softcap",
        ),
    ],
)
def test_what_the_model_came_with_is_screened(graph, opset, named, tmp_path, capsys):
    onnx.save(parse(graph, opset=opset), source := tmp_path / "model.onnx")
    command = ["optimize", str(source), "-o", str(tmp_path / "out.onnx"), "--target", "tensorrt"]
    assert cli.run([*command, "--strict"]) == 1
    assert not (tmp_path / "out.onnx").exists()
    capsys.readouterr()
    assert cli.run(command) == 0
    assert named in capsys.readouterr().err


CASES = Path(__file__).parent / "cases"
with_tensorrt = pytest.mark.skipif(not find_spec("tensorrt_rtx_libs"), reason="needs TensorRT")


def built(model, **options):
    result = graphopt.optimize(model, target="tensorrt", strict=True, **options)
    assert [check.verdict for check in result.report.runtimes] == ["built"]
    return result.model


def test_the_screen_knows_what_only_tensorrt_itself_refuses():
    report = graphopt.optimize(CASES / "tensorrt_screen_gaps.onnxtxt", target="tensorrt").report
    screened = " ".join(problem for problem in report.problems if "will refuse" in problem)
    for named in ("type uint8", "not_larger", "half_pixel_symmetric", "GridSample", "TopK"):
        assert named in screened


@with_tensorrt
def test_pixels_are_cast_before_they_are_rearranged():
    nodes = built(CASES / "tensorrt_take_pixels.onnxtxt", take_pixels="rgb").graph.node
    assert nodes[0].op_type == "Cast"


@with_tensorrt
def test_rows_that_fill_no_block_of_64_get_8_bits():
    model = built(CASES / "tensorrt_int4_blocks.onnxtxt", int4=True, min_sqnr=15)
    assert onnx.TensorProto.INT8 in {tensor.data_type for tensor in model.graph.initializer}


@with_tensorrt
def test_a_row_of_zeros_has_a_scale_in_float16():
    model = built(CASES / "tensorrt_zero_scale.onnxtxt", int4=True, float16=True, min_sqnr=12)
    arrays = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    scales = [arrays[n.input[1]] for n in model.graph.node if n.op_type == "DequantizeLinear"]
    assert scales and all((each.astype(np.float16) > 0).all() for each in scales)


@with_tensorrt
@pytest.mark.parametrize("name", ["?", "N"])
def test_unrelated_sizes_get_names_of_their_own(name):
    model = parse(
        "g (float[A,2,A,A] x, float[B,4] z) => (y) { p = GlobalAveragePool(x) y = Relu(p) }"
    )
    for dim in model.graph.input[0].type.tensor_type.shape.dim:
        if dim.dim_param:
            dim.dim_param = name
    feeds = {"x": normal(1, 2, 5, 7), "z": normal(1, 4)}
    x, z = (
        [d.dim_param for d in v.type.tensor_type.shape.dim]
        for v in built(model, inputs=feeds).graph.input
    )
    assert len({x[0], x[2], x[3]}) == 3 and z[0] == "B"


@with_tensorrt
def test_attention_is_written_where_it_will_be_in_float16():
    model = parse(
        """g (float[1,2,8,32] q, float[1,2,8,32] k) => (float[1,2,8,32] y) {
        t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, k) }""",
        opset=23,
    )
    samples = [{"q": normal(1, 2, 8, 32, seed=n), "k": normal(1, 2, 8, 32)} for n in range(8)]
    after = built(model, enable="fuse-attention", float16=True, calibration=samples)
    assert "Attention" in operators(after)


@with_tensorrt
def test_attention_with_a_float32_mask_and_a_nan_guard_builds_in_float16():
    model = parse(
        """g (float[1,2,16,64] q, float[1,2,64,33] k, float[1,2,33,64] v, bool[1,1,16,33] seen)
            => (float[1,2,16,64] y) {
            s = MatMul(q, k) mask = Where(seen, zero, lowest) t = Add(s, mask) p = Softmax(t)
            void = IsNaN(p) guarded = Where(void, zero, p) y = MatMul(guarded, v) }""",
        opset=17,
        zero=np.float32(0),
        lowest=np.float32(-np.inf),
    )
    shapes = {"q": (1, 2, 16, 64), "k": (1, 2, 64, 33), "v": (1, 2, 33, 64)}
    feeds = {name: normal(*shape, seed=at) / 4 for at, (name, shape) in enumerate(shapes.items())}
    feeds["seen"] = np.tri(16, 33, dtype=bool)[None, None]
    nodes = built(model, float16=True, inputs=feeds).graph.node
    assert [node.op_type for node in nodes[-5:]] == ["Cast", "IsNaN", "Where", "MatMul", "Cast"]
