import numpy as np
import onnx
import pytest

import graphopt
from graphopt import cli
from tests.passes.precision.helpers import IN_HALF, case, in_half, samples, sqnr
from tests.support import normal, operators, parse

HALF = onnx.TensorProto.FLOAT16


def converted(model, budget=38, **options):
    usual = {"calibration": samples(model), "min_sqnr": budget, "provider": "cpu"}
    result = graphopt.optimize(model, strict=True, **IN_HALF | usual | options)
    onnx.checker.check_model(result.model, full_check=True)
    return result


def layers(middle="h = Relu(a)", inputs="", **weights):
    return parse(
        f"""g (float[N,64] x{inputs}) => (float[N,64] y) {{
            a = MatMul(x, w) {middle} y = MatMul(h, v) }}""",
        **{"w": normal(64, 64) / 8, "v": normal(64, 64, seed=1) / 8} | weights,
    )


def reasons(result):
    return " | ".join(layer.reason for layer in result.report.accuracy.layers)


@pytest.mark.parametrize("target", ["portable", "tensorrt", "ort-cuda"])
def test_it_takes_one_cast_at_each_end(target):
    model = layers()
    result = converted(model, target=target)
    assert operators(result.model) == {"Cast": 2, "MatMul": 2, "Relu": 1}
    assert result.model.ByteSize() < 0.53 * model.ByteSize()
    assert 38 < sqnr(model, in_half(result.model), samples(model, seed=50)) < 80


def test_the_default_budget_is_35_db():
    assert converted(layers(), None).report.accuracy.min_sqnr == 35


@pytest.mark.parametrize("target", ["portable", "ort-cpu", "openvino"])
def test_a_cpu_only_stores_its_weights_in_float16(target):
    after = converted(layers(), target=target, pass_options={}).model
    assert {tensor.data_type for tensor in after.graph.initializer} == {HALF}
    casts = {node.output[0] for node in after.graph.node if node.op_type == "Cast"}
    assert [n.input[1] in casts for n in after.graph.node if n.op_type == "MatMul"] == [True] * 2


@pytest.mark.parametrize("loudness", [30, 300])
def test_values_that_overflow_or_come_near_it_stay_wide(loudness):
    middle = "l = Mul(a, k) s = Mul(l, l) t = Add(s, k) r = Sqrt(t) h = Div(l, r)"
    model = layers(middle, k=np.float32(loudness * 1.5))
    result = converted(model, skip="fold-scales")
    louder = [{"x": feeds["x"] * 3} for feeds in samples(model, seed=50)]
    assert sqnr(model, in_half(result.model), louder) > 38
    assert "no headroom" in reasons(result)


def test_a_sensitive_node_is_found_and_left_wide():
    model = layers("b = Add(a, k) c = Softsign(b) d = Mul(c, b) h = Sub(d, k)", k=np.float32(1000))
    result = converted(model, 45)
    assert sqnr(model, in_half(result.model), samples(model, seed=50)) > 45
    assert "costs too much accuracy" in reasons(result)
    assert "float16" in {layer.form for layer in result.report.accuracy.layers}


def test_positions_beyond_the_samples_keep_their_precision():
    middle = "p = Cast <to = 1> (at) q = Mul(p, k) s = Sin(q) h = Add(a, s)"
    model = layers(middle, ", int64[N,1] at", k=np.abs(normal(64)))
    near = [feeds | {"at": np.ones((4, 1), np.int64)} for feeds in samples(model)]
    far = [feeds | {"at": np.full((4, 1), 5001)} for feeds in near]
    assert sqnr(model, in_half(converted(model, calibration=near).model), far) > 38


def test_a_mask_that_the_samples_never_use_stays_finite():
    middle = "f = Cast <to = 1> (hide) m = Mul(f, low) s = Add(a, m) h = Softmax(s)"
    model = layers(middle, ", bool[N,64] hide", low=np.finfo(np.float32).min)
    plain = [feeds | {"hide": np.zeros((4, 64), bool)} for feeds in samples(model)]
    after = in_half(converted(model, calibration=plain).model)
    assert sqnr(model, after, [plain[0] | {"hide": np.tri(4, 64, 20, bool)}]) > 38
    assert np.isfinite(sqnr(model, after, [plain[0] | {"hide": np.ones((4, 64), bool)}]))


def test_io_types_change_only_where_asked():
    model = layers()
    result = converted(model, io_type={"*": "float16"})
    assert "Cast" not in operators(result.model)
    assert graphopt.verify(model, result.model, io_type={"*": "float16"}, min_sqnr=38)
    graph = converted(model, io_type={"y": "float16"}).model.graph
    assert [v.type.tensor_type.elem_type == HALF for v in (*graph.input, *graph.output)] == [0, 1]
    with pytest.raises(graphopt.InputError, match="float input or output"):
        converted(model, io_type={"z*": "float16"})


def test_a_budget_out_of_reach_names_the_best_figure_and_overwrites_nothing(tmp_path, capsys):
    onnx.save(layers(), source := tmp_path / "model.onnx")
    (out := tmp_path / "out.onnx").write_text("earlier")
    np.savez(inputs := tmp_path / "inputs.npz", x=normal(8, 64))
    flags = ["--float16", "--min-sqnr", "y=120", "--inputs", str(inputs)]
    assert cli.run(["optimize", str(source), "-o", str(out), *flags]) == 1
    assert "the best that it reached is 7" in capsys.readouterr().err
    assert out.read_text() == "earlier"


@pytest.mark.parametrize(("target", "opset"), [("tensorrt", None), ("portable", 21)])
def test_no_cast_parts_a_quantized_operand_from_its_product(target, opset):
    model, feeds, _ = case("qat_float16_matmul")
    result = converted(model, 35, calibration=feeds, target=target, opset=opset)
    nodes = result.model.graph.node
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    assert [n.op_type for n in nodes if dequantized.intersection(n.input)] == ["MatMul"]
    assert "float16" in {layer.form for layer in result.report.accuracy.layers}


@pytest.mark.parametrize("form", [{"int4": True}, {"int8": "static"}, {"int8": "weights"}])
def test_nor_from_the_operands_that_the_same_run_quantizes(form):
    nodes = converted(layers(), 12, target="tensorrt", **form).model.graph.node
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    assert [n.op_type for n in nodes if dequantized.intersection(n.input)] == ["MatMul"] * 2
