from pathlib import Path

import numpy as np
import onnx
import pytest

import graphopt
from tests.support import normal, operators, parse, random_feeds, run

TRAPS = Path(__file__).parents[2] / "traps"


def samples(model, count=8, first_seed=10):
    """Sizes differ from one sample to the next."""
    seeds = range(first_seed, first_seed + count)
    return [random_feeds(model, (2, 9 + seed % 3, 12), seed) for seed in seeds]


def sqnr(model, other, feeds):
    exact, lossy = (
        np.concatenate([run(side, each)[0] for each in feeds], axis=None) for side in (model, other)
    )
    return 10 * np.log10(np.sum(exact**2) / (np.sum((exact - lossy) ** 2) + 1e-20))


def quantized(model, mode="static", **options):
    """Quantize, requiring that nothing is rejected and that unseen samples fare about as well."""
    options.setdefault("calibration", samples(model))
    result = graphopt.optimize(model, int8=mode, strict=True, **options)
    onnx.checker.check_model(result.model, full_check=True)
    assert sqnr(model, result.model, samples(model, 4, 100)) > options.get("min_sqnr", 20) - 2
    return result


def forms(result):
    return [layer.form for layer in result.report.accuracy.layers]


def constants(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def residual_net(opset=17, width=16):
    return parse(
        """net (float[N,8,H,W] x) => (float[N,8,?,?] y) {
            a = Conv<pads=[1,1,1,1]>(x, w1, b1)
            r = Relu(a)
            p = MaxPool<kernel_shape=[2,2]>(r)
            c = Conv<pads=[1,1,1,1]>(p, w2)
            s = Add(c, p)
            t = Relu(s)
            y = Conv(t, w3)
        }""",
        opset,
        w1=normal(width, 8, 3, 3) / 8,
        b1=normal(width),
        w2=normal(width, width, 3, 3) / 12,
        w3=normal(8, width, 1, 1),
    )


def encoder(width=96, outlier=1.0):
    table = normal(40, width)
    table[:, 3] *= outlier
    w1 = normal(width, width) / 8
    w1[3] /= outlier
    return parse(
        """net (int64[N,T] ids, float[N,T,1] x) => (float[N,T,K] y) {
            e = Gather(table, ids)
            f = Mul(e, x)
            m = MatMul(f, w1)
            h = Add(m, b1)
            g = Tanh(h)
            y = MatMul(g, w2)
        }""",
        table=table,
        w1=w1,
        b1=normal(width),
        w2=normal(width, 128),
    )


def test_ort_cpu_stays_in_integers_from_the_first_conv_to_the_last():
    counts = operators(quantized(residual_net(), target="ort-cpu").model)
    assert (counts["QLinearConv"], counts["QLinearAdd"]) == (3, 1)
    assert (counts["QuantizeLinear"], counts["DequantizeLinear"]) == (1, 1)
    assert not counts["Conv"] and not counts["Relu"]


def test_portable_writes_standard_pairs_and_raises_the_opset_for_them():
    result = quantized(residual_net(opset=11))
    assert [(entry.domain, entry.version) for entry in result.model.opset_import] == [("", 13)]
    assert any("opset 11 to 13" in note for note in result.report.notes)
    assert (operators(result.model)["Conv"], operators(result.model)["QuantizeLinear"]) == (3, 6)


def test_tensorrt_gets_symmetric_int8_and_float_biases():
    model = quantized(residual_net(), target="tensorrt").model
    known = constants(model)
    zeros = [known[node.input[2]] for node in model.graph.node if "uantize" in node.op_type]
    assert len(zeros) == 11
    makers = {node.output[0]: node.op_type for node in model.graph.node}
    [add] = [node for node in model.graph.node if node.op_type == "Add"]
    assert sorted(makers[name] for name in add.input) == ["Conv", "DequantizeLinear"]
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
    [biased] = [n for n in model.graph.node if n.op_type == "Conv" and len(n.input) == 3]
    assert known[biased.input[2]].dtype == np.float32


@pytest.mark.parametrize(
    ("target", "mode", "operator"),
    [
        ("ort-cpu", "auto", "DynamicQuantizeMatMul"),
        ("ort-cpu", "static", "MatMulIntegerToFloat"),
        ("portable", "dynamic", "MatMulInteger"),
        ("portable", "auto", "QuantizeLinear"),
        ("portable", "weights", "MatMul"),
        ("ort-cuda", "weights", "MatMul"),
    ],
)
def test_products_take_the_form_of_the_target(target, mode, operator):
    model = encoder()
    result = quantized(model, mode, target=target)
    assert operators(result.model)[operator] == 2
    assert result.model.ByteSize() < 0.33 * model.ByteSize()


def test_gemm_keeps_its_factors_and_a_third_operand_that_is_no_bias():
    model = parse(
        """net (float[N,32] x, float[N,24] z) => (float[N,24] y) {
            h = Gemm<alpha=0.5, beta=2.0, transB=1>(x, w1, b)
            g = Tanh(h)
            y = Gemm(g, w2, z)
        }""",
        w1=normal(16, 32) / 4,
        b=normal(1, 16) / 4,
        w2=normal(16, 24),
    )
    assert forms(quantized(model, "dynamic", target="ort-cpu", min_sqnr=30)) == ["dynamic"] * 2


@pytest.mark.parametrize("target", ["ort-cpu", "portable"])
def test_grouped_dilated_and_transposed_convolutions(target):
    model = parse(
        """net (float[N,8,H,W] x) => (float[N,4,?,?] y) <float zero = {0}, float top = {2}> {
            a = Conv<group=2, dilations=[2,1], auto_pad="VALID">(x, w1)
            r = Clip(a, zero, top)
            d = Conv<group=12, strides=[2,2], auto_pad="SAME_UPPER">(r, w2)
            y = ConvTranspose<group=2>(d, w3)
        }""",
        w1=normal(12, 4, 3, 3) / 4,
        w2=normal(12, 1, 3, 3),
        w3=normal(12, 2, 2, 2),
    )
    assert forms(quantized(model, target=target, min_sqnr=28)) == ["static", "static", "weights"]


def test_an_outlier_channel_is_smoothed():
    result = quantized(encoder(outlier=300), "dynamic", target="ort-cpu", min_sqnr=30)
    product = result.report.accuracy.layers[1]
    assert product.form == "dynamic"
    assert "rescaled channels" in product.techniques


def test_a_feature_that_is_silent_in_calibration_is_not_lost():
    model = parse("net (float[N,T,64] x) => (float[N,T,8] y) { y = MatMul(x, w) }", w=normal(64, 8))
    loudness = np.where(np.arange(64) < 24, 1e-3, 1).astype(np.float32)
    quantized(model, "dynamic", calibration=[{"x": f["x"] * loudness} for f in samples(model)])


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(("min_sqnr", "muls"), [(10, 0), (30, 1)])
def test_a_rescaling_is_paid_for_only_if_the_budget_needs_it(min_sqnr, muls, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr("graphopt_passes.precision.int8._EFFORT", 0)
    loudness = np.where(np.arange(96) == 3, 30, 1).astype(np.float32)
    graph = "net (float[N,T,96] x) => (float[N,T,64] y) { y = MatMul(x, w) }"
    model = parse(graph, w=normal(96, 64) / loudness[:, None])
    calibration = [{"x": feeds["x"] * loudness} for feeds in samples(model)]
    options = {"target": "ort-cpu", "calibration": calibration, "min_sqnr": min_sqnr}
    result = graphopt.optimize(model, int8="dynamic", **options)
    assert operators(result.model)["Mul"] == muls


def test_ranges_that_vary_between_samples_get_headroom():
    model = parse("net (float[N,T,32] x) => (float[N,T,8] y) { y = MatMul(x, w) }", w=normal(32, 8))
    x = normal(2, 40, 32).clip(-1, 1)
    calibration = [{"x": x * loudness} for loudness in (1, 2, 3, 2, 1, 3, 2, 1)]
    result = graphopt.optimize(model, int8="static", calibration=calibration)
    assert sqnr(model, result.model, [{"x": x * 4}]) > 35


def test_the_sensitive_layer_stays_float_and_the_report_says_why():
    fragile = normal(64, 64)
    model = parse(
        """net (float[N,T,64] x) => (float[N,T,64] y) {
            a = MatMul(x, fragile)
            s = Sin(a)
            y = MatMul(s, sturdy)
        }""",
        fragile=fragile * 4,
        sturdy=normal(64, 64, seed=1),
    )
    accuracy = quantized(model, "dynamic", min_sqnr=30).report.accuracy
    first, second = accuracy.layers
    assert (first.form, second.form) == ("float", "dynamic")
    assert "accuracy" in first.reason and first.sqnr < 20 < second.sqnr
    assert (accuracy.source, accuracy.samples) == ("held-out", 2)
    assert accuracy.outputs[0].sqnr >= 30 and accuracy.outputs[0].cosine > 0.999


def test_auto_gives_no_integer_kernel_to_a_conv_that_it_would_slow_down():
    model = parse(
        "net (float[N,24,H,W] x) => (float[N,24,?,?] y) { y = Conv<group=24>(x, w) }",
        w=normal(24, 1, 3, 3),
    )
    [layer] = quantized(model, "auto", target="ort-cpu").report.accuracy.layers
    assert layer.form == "weights" and "slower" in layer.reason


def test_a_budget_out_of_reach_fails_with_the_best_figure():
    with pytest.raises(graphopt.CheckError, match=r"best that it reached is \d\d\.\d dB"):
        quantized(residual_net(), min_sqnr=90)


@pytest.mark.parametrize("target", ["ort-cpu", "portable", "tensorrt"])
def test_a_tiny_channel_with_a_large_shared_bias(target):
    model = onnx.parser.parse_model(
        (TRAPS / "quantize_tiny_channel_large_bias.onnxtxt").read_text()
    )
    assert forms(quantized(model, target=target, calibration=samples(model, 16))) == ["static"] * 2


def test_zero_and_constant_channels():
    w1, b1 = normal(8, 4, 1, 1), normal(8)
    w1[:3], b1[:3] = 0, [0, 2, -1]
    model = parse(
        """net (float[N,4,H,W] x) => (float[N,4,H,W] y) {
            a = Conv(x, w1, b1)
            r = Relu(a)
            b = Conv(r, w2)
            z = Conv(x, nothing)
            t = Tanh(z)
            y = Add(b, t)
        }""",
        w1=w1,
        b1=b1,
        w2=normal(4, 8, 1, 1),
        nothing=np.zeros((4, 4, 1, 1), np.float32),
    )
    assert set(forms(quantized(model, target="ort-cpu", min_sqnr=25))) == {"static"}


def test_a_shared_weight_is_stored_once():
    model = parse(
        """net (float[N,T,64] x) => (float[N,T,64] y) {
            a = MatMul(x, w)
            t = Tanh(a)
            y = MatMul(t, w)
        }""",
        w=normal(64, 64) / 8,
    )
    stored = constants(quantized(model, target="ort-cpu").model).values()
    assert [array.dtype for array in stored if array.ndim == 2] == [np.int8]


@pytest.mark.parametrize(
    ("head", "expected"),
    [("t = Transpose(table) y = MatMul(e, t)", ["weights"] * 2), ("y = Mul(e, table)", ["float"])],
)
def test_a_tied_table_is_quantized_for_all_its_readers_or_for_none(head, expected):
    graph = f"net (int64[N,1,1] ids) => (float[N,1,?,?] y) {{ e = Gather(table, ids) {head} }}"
    model = parse(graph, table=normal(40, 32))
    result = graphopt.optimize(model, int8="weights", fold_limit=0)
    assert forms(result) == expected
    assert bool(result.report.problems) == (expected == ["float"])


def test_a_sample_that_the_model_refuses_is_named():
    model = residual_net()
    calibration = [*samples(model, 2), {"x": normal(1, 8, 0, 0)}, *samples(model, 2)]
    with pytest.raises(graphopt.InputError, match="sample 3"):
        graphopt.optimize(model, int8="static", calibration=calibration)


@pytest.mark.parametrize(("target", "mode"), [("portable", "static"), ("ort-cpu", "weights")])
def test_a_quantized_model_passes_through(target, mode):
    once = quantized(residual_net(), mode, target=target).model
    again = graphopt.optimize(once, int8="auto", target=target, calibration=samples(once))
    assert operators(again.model) == operators(once)
    assert any("already quantized" in problem for problem in again.report.problems)


def test_an_input_in_bytes_does_not_make_a_model_quantized():
    model = parse(
        """net (uint8[N,T,32] x) => (float[N,T,8] y) <float scale = {0.5}> {
            f = DequantizeLinear(x, scale)
            y = MatMul(f, w)
        }""",
        w=normal(32, 8),
    )
    assert forms(quantized(model, "weights")) == ["weights"]


def test_without_data_the_report_admits_it():
    report = quantized(residual_net(), "auto", calibration=None).report
    assert report.accuracy.source == "synthetic"
    assert any("synthetic inputs only" in note for note in report.notes)


def test_keep_protects_a_layer():
    model = residual_net()
    model.graph.node[-1].name = "head"
    assert forms(quantized(model, keep="head")) == ["static", "static", "float"]


def test_the_same_samples_give_the_same_bytes():
    first, second = (quantized(residual_net(), target="ort-cpu").model for _ in range(2))
    assert first.SerializeToString() == second.SerializeToString()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"int8": "static"}, "--calibration"),
        ({"int8": "fast"}, "auto, dynamic, static, weights"),
        ({"int8": "auto", "target": "ort-cuda"}, "--int8 weights.*--target tensorrt"),
        ({"int8": "dynamic", "target": "tensorrt"}, "--int8 static"),
        ({"int8": "weights", "opset": 11, "target": "tensorrt"}, "--opset 13"),
        ({"int8": "auto", "min_sqnr": float("nan")}, "no budget"),
        ({"calibration": []}, "--int8"),
    ],
)
def test_what_cannot_be_served_is_refused(options, message):
    with pytest.raises(graphopt.InputError, match=message):
        graphopt.optimize(residual_net(opset=11), **options)


def test_nan_in_the_samples_is_refused():
    model = residual_net()
    calibration = samples(model)
    calibration[5]["x"][0, 0, 0, 0] = np.nan
    with pytest.raises(graphopt.InputError, match=r"sample 6 of 8 has NaN .* 'x'"):
        graphopt.optimize(model, int8="static", calibration=calibration)


def test_static_ranges_may_come_from_the_inputs():
    stem = TRAPS.parent / "accuracy" / "cases" / "int8_static_given_inputs"
    model = onnx.parser.parse_model(stem.with_suffix(".onnxtxt").read_text())
    result = graphopt.optimize(model, int8="static", inputs=stem.with_suffix(".npz"), strict=True)
    assert set(forms(result)) == {"static"}


@pytest.mark.parametrize(("target", "form"), [("ort-cpu", "dynamic"), ("portable", "weights")])
def test_a_sum_over_a_dynamic_axis_gets_no_fixed_range(target, form):
    model = parse(
        """net (float[N,T,32] x) => (float[N,1,8] y) <int64[1] time = {1}> {
            r = Relu(x) s = ReduceSum(r, time) y = MatMul(s, w) }""",
        w=normal(32, 8),
    )
    result = quantized(model, target=target)
    assert forms(result) == [form]
    assert sqnr(model, result.model, [{"x": normal(2, 500, 32)}]) > 30


def test_branches_that_share_a_weight_are_fitted_together():
    branch = "{0} () => (float[N,T,64] {0}y) {{ {0}x = {1}(loud) {0}y = MatMul({0}x, w) }}"
    model = parse(
        f"""net (float[N,T,64] x, bool[1] flag) => (float[N,T,64] y) {{
            loud = Mul(x, gains)
            y = If (flag) <then_branch = {branch.format("a", "Abs")},
                           else_branch = {branch.format("b", "Neg")}>
        }}""",
        gains=(gains := np.where(np.arange(64) == 3, 300, 1).astype(np.float32)),
        w=normal(64, 64) / gains[:, None],
    )
    result = quantized(model, "dynamic", target="ort-cpu", min_sqnr=30)
    layers = result.report.accuracy.layers
    assert ["rescaled channels" in layer.techniques for layer in layers] == [True, True]
    assert result.report.after.bytes < 2 * 64 * 64


@pytest.mark.parametrize("target", ["ort-cpu", "portable"])
def test_a_tied_embedding_is_stored_once(target):
    model = parse(
        """net (int64[N,T] ids) => (float[N,T,256] y) {
            e = Gather(table, ids) h = Tanh(e) t = Transpose(table) y = MatMul(h, t)
        }""",
        table=normal(256, 64),
    )
    result = quantized(model, "dynamic", target=target)
    assert forms(result) == ["weights", "dynamic"] and result.report.after.bytes < 1.5 * 256 * 64
