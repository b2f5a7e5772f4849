import numpy as np
import onnx
import pytest

import graphopt
from tests.passes.precision.helpers import IN_HALF, case, samples, sqnr
from tests.support import normal, operators, parse, run

TABLE = normal(200, 64) / 4


def language_model(width=64):
    table = TABLE[:, :width].copy()
    return parse(
        """g (int64[N,T] ids) => (float[N,T,200] logits) {
            e = Gather(table, ids) a = MatMul(e, w) b = Add(a, c) h = Tanh(b)
            logits = MatMul(h, tied) }""",
        table=table,
        tied=table.T.copy(),
        w=normal(width, width) / 4,
        c=normal(width),
    )


def texts(count=8, seed=0):
    return [{"ids": each} for each in np.random.default_rng(seed).integers(0, 200, (count, 2, 40))]


def quantized(model, **options):
    result = graphopt.optimize(model, int4=True, strict=True, provider="cpu", **options)
    onnx.checker.check_model(result.model, full_check=True)
    return result


def forms(result):
    return [layer.form for layer in result.report.accuracy.layers]


@pytest.mark.parametrize("width", [64, 48])
@pytest.mark.parametrize(
    ("target", "operator"),
    [
        ("ort-cpu", "MatMulNBits"),
        ("ort-cuda", "MatMulNBits"),
        ("portable", "DequantizeLinear"),
        ("tensorrt", "DequantizeLinear"),
    ],
)
def test_embeddings_are_included_and_tied_weights_are_stored_once(target, operator, width):
    model = language_model(width)
    result = quantized(model, target=target, calibration=texts(), min_sqnr=14)
    if (target, width) == ("tensorrt", 48):  # It takes only whole blocks of 64.
        assert forms(result) == ["int8"] * 3
        return
    assert forms(result) == ["int4"] * 3 and operators(result.model)[operator] >= 2
    assert sum(len(tensor.raw_data) > 4000 for tensor in result.model.graph.initializer) == 1
    assert result.model.ByteSize() < 0.15 * model.ByteSize()
    assert sqnr(model, result.model, texts(seed=1)) > 14


@pytest.mark.parametrize("target", ["ort-cpu", "portable", "tensorrt"])
def test_sensitive_matrices_get_8_bits(target):
    model = language_model()
    result = quantized(model, target=target, calibration=texts(), min_sqnr=33)
    assert "int8" in forms(result) and "float" not in forms(result)
    assert sqnr(model, result.model, texts(seed=1)) > 33


def test_calibration_lets_rounding_make_up_for_its_error():
    model = parse("g (float[N,64] x) => (float[N,32] y) { y = MatMul(x, w) }", w=normal(64, 32))
    alike = [{"x": normal(64, 8, seed=seed) @ normal(8, 64)} for seed in range(12)]
    plain, fitted = (
        sqnr(model, quantized(model, min_sqnr=10, calibration=given).model, alike[8:])
        for given in (None, alike[:8])
    )
    assert fitted > plain + 6


def test_it_combines_with_float16():
    result = quantized(
        language_model(), target="ort-cuda", float16=True, inputs=texts(), min_sqnr=14
    )
    kinds = {tensor.data_type for tensor in result.model.graph.initializer}
    assert onnx.TensorProto.FLOAT not in kinds and operators(result.model)["MatMulNBits"] == 2


_BRANCHES = """y = If(c) <then_branch = a () => (float[N,64] p) { p = MatMul(x, w) },
    else_branch = b () => (float[N,64] q) { r = Relu(x) q = MatMul(r, v) }>"""
_LOOP = """n = Constant <value = int64 {2}> ()
    y = Loop(n, , x) <body = a (int64 i, bool go, float[N,64] s)
    => (bool on, float[N,64] t) { on = Identity(go) u = MatMul(s, w) t = Tanh(u) }>"""
_WEIGHT = normal(64, 64) / 8
HARD_TO_REACH = {
    "if": ("float[N,64] x, bool c", "float[N,64]", _BRANCHES, {"w": _WEIGHT, "v": -_WEIGHT.T}),
    "loop": ("float[N,64] x", "float[N,64]", _LOOP, {"w": _WEIGHT}),
    "half": ("float16[N,64] x", "float16[N,64]", "y = MatMul(x, w)", {"w": np.float16(_WEIGHT)}),
    "cast": (
        "float[N,64] x",
        "float[N,64]",
        "f = Cast <to = 1> (w) y = MatMul(x, f)",
        {"w": np.float16(_WEIGHT)},
    ),
    "rank-3": ("float[3,N,64] x", "float[3,N,32]", "y = MatMul(x, w)", {"w": normal(3, 64, 32)}),
    "first": ("float[64,N] x", "float[64,N]", "y = MatMul(w, x)", {"w": _WEIGHT}),
}


@pytest.mark.parametrize("target", ["portable", "ort-cpu"])
@pytest.mark.parametrize("form", ["int8=weights", "int8=auto", "int8=static", "int4", "float16"])
@pytest.mark.parametrize("case", HARD_TO_REACH)
def test_every_weight_is_reached(case, form, target):
    inputs, output, body, weights = HARD_TO_REACH[case]
    model = parse(f"g ({inputs}) => ({output} y) {{ {body} }}", opset=21, **weights)
    name, _, mode = form.partition("=")
    options = {name: mode or True, "calibration": samples(model), "min_sqnr": 14, "target": target}
    result = graphopt.optimize(model, **options)
    if form == "float16" and case in ("half", "cast"):
        assert result.model.ByteSize() < 1.1 * model.ByteSize()
        return
    assert not result.report.problems and not result.report.count("rejected")
    assert result.model.ByteSize() < 0.65 * model.ByteSize()
    assert sqnr(model, result.model, samples(model, seed=50)) > 14


@pytest.mark.parametrize("options", [{"int8": "auto"}, {"int4": True}])
def test_quantizing_nothing_is_a_warning_and_fails_when_strict(options):
    model = parse("g (float[N,4] x) => (float[N,4] y) { y = Relu(x) }")
    [problem] = graphopt.optimize(model, **options).report.problems
    assert "no layer with constant weights" in problem
    with pytest.raises(graphopt.CheckError, match="quantized nothing"):
        graphopt.optimize(model, strict=True, **options)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_table_has_an_even_number_of_blocks_in_a_row(is_tied):
    """CUDA counts the zero points through the whole table, where the CPU pads each row."""
    model = language_model(32) if is_tied else case("cuda_int4_table_odd_blocks")[0]
    inputs = [{"ids": each["ids"] % 48} for each in texts()]
    after = quantized(model, target="ort-cuda", inputs=inputs, min_sqnr=14).model
    shapes = {tensor.name: tensor.dims for tensor in after.graph.initializer}
    [lookup] = [node for node in after.graph.node if node.op_type == "GatherBlockQuantized"]
    assert shapes[lookup.input[2]][1] == 2 * shapes[lookup.input[3]][1]
    assert sqnr(model, after, inputs) > 14


@pytest.mark.parametrize("target", ["portable", "ort-cpu"])
def test_float_weights_behind_quantized_activations(target):
    model, feeds, _ = case("qat_opset21_reshape")
    assert forms(quantized(model, target=target, inputs=feeds)) == ["int4"]


def test_loud_features_are_multiplied_in_float_where_8_bits_are_not_enough():
    offset = np.where(np.arange(64) == 5, 500, 0).astype(np.float32)
    weight = normal(64, 200)
    model = parse(
        "g (float[N,64] x) => (float[N,200] y) { m = MatMul(x, w) y = Sub(m, mean) }",
        w=weight,
        mean=offset @ weight,
    )
    loud = [{"x": feeds["x"] + offset} for feeds in samples(model, 12)]
    result = quantized(model, target="ort-cpu", calibration=loud[:8], min_sqnr=35)
    [layer] = result.report.accuracy.layers
    assert (layer.form, layer.techniques) == ("int8", ("outliers in float",))
    assert sqnr(model, result.model, loud[8:]) > 35


def test_a_matrix_that_8_bits_would_ruin_does_not_keep_the_others_from_4():
    model = parse(
        """g (float[N,64] x) => (float[N,64] y) {
            a = MatMul(x, fragile) s = Sin(a) b = MatMul(s, w) t = Tanh(b) y = MatMul(t, v) }""",
        fragile=normal(64, 64) * 30,
        w=normal(64, 64, seed=1) / 8,
        v=normal(64, 64, seed=2),
    )
    result = quantized(model, calibration=samples(model), min_sqnr=14)
    assert forms(result) == ["float", "int4", "int4"]


@pytest.mark.parametrize("options", [{"int8": "weights"}, {"int4": True}, IN_HALF])
def test_a_branch_that_no_sample_takes_stays_float(options):
    body = f"t = ReduceMax <keepdims = 0> (x) c = Less(t, far) {_BRANCHES}"
    weights = {"w": _WEIGHT, "v": -_WEIGHT.T, "far": np.float32(100)}
    model = parse(f"g (float[N,64] x) => (float[N,64] y) {{ {body} }}", opset=21, **weights)
    result = graphopt.optimize(model, calibration=samples(model), min_sqnr=14, **options)
    near, far = ({"x": normal(4, 64) * loudness} for loudness in (1, 1000))
    assert not np.array_equal(run(model, near)[0], run(result.model, near)[0])
    np.testing.assert_array_equal(run(model, far)[0], run(result.model, far)[0])
    assert "no sample reaches it" in [layer.reason for layer in result.report.accuracy.layers]


@pytest.mark.parametrize("options", [{"int8": "auto"}, {"int4": True}, {"float16": True}])
def test_without_samples_only_weights_are_converted(options):
    model = parse("g (float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", w=_WEIGHT)
    after = graphopt.optimize(model, target="ort-cpu", **options).model
    x = normal(4, 64) * np.where(np.arange(64) == 3, 1e6, 1).astype(np.float32)
    quiet, mixed = (run(after, {"x": each})[0] for each in (x * (abs(x) < 9), x))
    loud = run(after, {"x": x * (abs(x) >= 9)})[0]
    assert after.ByteSize() < 0.6 * model.ByteSize()
    np.testing.assert_allclose(mixed - loud, quiet, atol=0.5)


@pytest.mark.parametrize("options", [{"int8": "dynamic"}, IN_HALF])
def test_without_samples_arithmetic_is_refused(options):
    model = parse("g (float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", w=_WEIGHT)
    with pytest.raises(graphopt.UncheckedError, match="range of the input 'x'"):
        graphopt.optimize(model, **options)
    assert graphopt.optimize(model, allow_unchecked=True, **options).report.count("unchecked")
