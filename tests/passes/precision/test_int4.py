import numpy as np
import onnx
import pytest

import graphopt
from tests.passes.precision.helpers import samples, sqnr
from tests.support import normal, operators, parse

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
        sqnr(model, quantized(model, min_sqnr=10, **{given: alike[:8]}).model, alike[8:])
        for given in ("inputs", "calibration")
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
