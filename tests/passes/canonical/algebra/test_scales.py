import numpy as np
import pytest

from tests import support
from tests.passes.canonical.algebra.cases import assert_stays, graph, left_of

IMAGE, ROWS, TOKENS = "float[N,4,5,5] x", "float[N,4] x", "float[N,T,4] x"
NORM = "w4, w4, w4, [0.5,1.0,2.0,3.0]"
PADDED = "Conv<pads=[1,1,1,1]>"


@pytest.mark.parametrize(
    ("inputs", "body", "left"),
    [
        (IMAGE, "c = Conv<group=2>(x, w6x2x3x3); a = Mul(w6x1x1, c); y = Sub(2.0, a)", "Conv"),
        (IMAGE, "c = Conv(x, w2x4x1x1, w2); a = Neg(c); y = Div(a, w1x2x1x1)", "Conv"),
        (IMAGE, "c = ConvTranspose<group=2>(x, w4x2x2x2); y = Mul(c, w4x1x1)", "ConvTranspose"),
        (IMAGE, "a = Mul(x, w4x1x1); b = Add(a, 0.5); y = Conv<group=2>(b, w6x2x3x3)", "Conv"),
        (IMAGE, f"a = BatchNormalization(x, {NORM}); y = Conv(a, w2x4x3x3, w2)", "Conv"),
        (IMAGE, f"a = Mul(x, w4x1x1); b = Add(a, 0.5); y = {PADDED}(b, w2x4x3x3)", "Add Conv"),
        (IMAGE, "a = Mul(x, w4x1x1); y = ConvTranspose<group=2>(a, w4x3x2x2)", "ConvTranspose"),
        (IMAGE, "a = Add(x, 2.0); y1 = Conv(a, w2x4x1x1); y2 = Conv(a, w3x4x2x2)", "Conv Conv"),
        (
            IMAGE,
            "a = InstanceNormalization(x, w4, [0.,0.,0.,0.]); y = Mul(a, w4x1x1)",
            "InstanceNormalization",
        ),
        (ROWS, "g = Gemm<alpha=0.5, beta=2.0, transB=1>(x, w3x4, w3); y = Mul(g, w1x3)", "Gemm"),
        (ROWS, "a = Sub(x, w4); y = Gemm<alpha=0.5, beta=2.0>(a, w4x4, w1x4)", "Gemm"),
        (ROWS, f"m = MatMul(x, w4x4); y = BatchNormalization(m, {NORM})", "Gemm"),
        (TOKENS, "m = MatMul(x, w4x3); a = Add(m, w3); y = Mul(a, w1x3)", "Add MatMul"),
        (TOKENS, "a = Mul(x, w4); y = MatMul(a, w4x3)", "MatMul"),
        (TOKENS, "a = LayerNormalization(x, w4); y = Add(a, w1x4)", "LayerNormalization"),
        (
            TOKENS,
            "m = MatMul(x, w4x6); a = Add(m, w6); t = Transpose(a); y = Div(t, 8.0)",
            "Add MatMul Transpose",
        ),
        (
            IMAGE,
            """c = Conv(x, w5x4x1x5); s = Squeeze(c, [3]); t = Transpose<perm=[0,2,1]>(s);
               y = Add(t, w5)""",
            "Conv Squeeze Transpose",
        ),
        (IMAGE, "c = Conv(x, w2x4x1x1); r = Relu(c); y = Mul(r, 3.0)", "Conv Relu"),
        (
            IMAGE,
            "a = Mul(x, -2.0); p = GlobalAveragePool(a); y = Conv(p, w2x4x1x1)",
            "Conv GlobalAveragePool",
        ),
        (
            "float[N,4] x, float[4,M] z",
            "m = MatMul(x, w4x4); r = Relu(m); p = MatMul(r, z); y = Mul(p, 0.5)",
            "MatMul MatMul Relu",
        ),
        (
            "float[N,4] x, float[4,M] z",
            "a = Mul(x, 0.5); b = Div(z, 3.0); y = MatMul(a, b)",
            "MatMul Mul",
        ),
    ],
)
def test_scales_and_shifts_fold(inputs, body, left):
    assert left_of(graph(inputs, body)) == left


@pytest.mark.parametrize(
    ("inputs", "body", "reason"),
    [
        (IMAGE, f"a = Add(x, 0.5); y = {PADDED}(a, w2x4x3x3)", "reach the padding"),
        (
            IMAGE,
            'a = Add(x, 0.5); y = Conv<auto_pad="SAME_UPPER">(a, w2x4x3x3)',
            "reach the padding",
        ),
        (IMAGE, "a = Add(x, 0.5); y = ConvTranspose(a, w4x2x2x2)", "reach the padding"),
        (IMAGE, "c = Conv(x, w5x4x1x1); y = Mul(c, w5)", "neither a scalar nor one number"),
        (
            IMAGE,
            "c = Conv(x, w5x4x1x5); s = Squeeze(c, [3]); y = Add(s, w5)",
            "varies along another axis",
        ),
        (
            "float[N,4,T] x",
            "a = InstanceNormalization(x, w4, w4); y = Mul(a, w4x1)",
            "loses a bias to rounding",
        ),
        (
            "float[N,4,T] x",
            "a = InstanceNormalization(x, w4, [0.,0.,0.,0.]); y = Add(a, w4x1)",
            "loses a bias to rounding",
        ),
        (IMAGE, "c = Conv(x, w1x4x1x1); y = Mul(c, w3x1x1)", "neither a scalar nor one number"),
        (IMAGE, "c = Conv(x, w2x4x1x1); y = Mul(c, w1x1x2x1x1)", "adds axes"),
        (IMAGE, "c = Conv(x, w2x4x1x1); y = Div(2.0, c)", "nothing matches"),
        (IMAGE, "y1 = Conv(x, w2x4x1x1); y = Mul(y1, 2.0)", "used elsewhere"),
        (IMAGE, "c = Conv(x, w2x4x1x1); r = Relu(c); y = Mul(r, -3.0)", "negative scale"),
        ("float[N,1,5,5] x", "a = Mul(x, w3x1x1); y = Conv(a, w2x3x1x1)", "may add channels"),
        ("float[4,4] x", "a = Mul(x, w4); y = Gemm<transA=1>(a, w4x3)", "are its rows"),
        (
            "float[N,4,4] x",
            f"m = MatMul(x, w4x4); y = BatchNormalization(m, {NORM})",
            "neither a scalar nor one number",
        ),
        ("float[4] x", "m = MatMul(x, w4x3); y = Mul(m, w1x3)", "adds axes"),
    ],
)
def test_near_misses_stay(inputs, body, reason):
    assert_stays(graph(inputs, body), "fold-scales", reason)


@pytest.mark.parametrize("factor", [1e5, 1e-5])
def test_float16_weights_are_not_scaled_out_of_range(factor):
    weight = np.full((4, 3), 30000 if factor > 1 else 1e-3, np.float16)
    scale = np.float16(4 if factor > 1 else 1e-4)
    model = graph("float16[N,4] x", "m = MatMul(x, w); y = Mul(m, k)", w=weight, k=scale)
    magnitude = 1e-2 if factor > 1 else 1e4
    assert_stays(
        model, "fold-scales", "do not fit float16", {"x": np.full((2, 4), magnitude, np.float16)}
    )


def test_reading_the_shape_does_not_stand_in_the_way():
    body = "c = Conv<strides=[2,2]>(x, w2x4x1x1); y1 = Shape(c); y = Mul(c, w2x1x1)"
    assert left_of(graph("float[N,4,H,W] x", body)) == "Conv Shape"


def test_a_large_shared_weight_changes_only_if_all_scale_it_alike():
    body = "a = MatMul(x, w32x32); y1 = Mul(a, 2.0); b = MatMul(z, w32x32); y2 = Mul(b, {})"
    inputs = "float[N,32] x, float[M,32] z"
    assert_stays(graph(inputs, body.format(3.0)), "fold-scales", "stored twice")
    result = support.optimized(graph(inputs, body.format(2.0)))
    assert support.operators(result) == {"MatMul": 2}
    assert len(result.graph.initializer) == 1


@pytest.mark.parametrize(
    "body",
    [
        "d = Div(x, 1.4142135); e = Erf(d); a = Add(e, 1.0); m = Mul(x, a); r = Mul(m, 0.5)",
        """m = ReduceMean<axes=[-1]>(x); d = Sub(x, m); p = Pow(d, 2.0);
           v = ReduceMean<axes=[-1]>(p); e = Add(v, 1e-5); s = Sqrt(e); n = Div(d, s);
           g = Mul(n, w4); r = Add(g, w4)""",
    ],
)
def test_patterns_that_the_runtime_fuses_keep_their_constants(body):
    assert_stays(
        graph(TOKENS, f"{body}; y = MatMul(r, w4x3)", 13), "fold-scales", "ONNX Runtime fuses"
    )
