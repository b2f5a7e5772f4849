import numpy as np
import pytest

from tests import support
from tests.passes.canonical.algebra.cases import assert_stays, graph, left_of

X, XZ = "float[N,4] x", "float[N,4] x, float[N,4] z"
NORM = "w4, w4, w4, [0.5,1.0,2.0,3.0]"


@pytest.mark.parametrize(
    ("inputs", "body", "left"),
    [
        (X, "a = Mul(x, 2.0); b = Div(a, w4); y = Neg(b)", "Mul"),
        (X, "a = Add(x, 2.0); y = Sub(a, w4)", "Add"),
        (X, "a = Sub(3.0, x); b = Mul(a, w4); c = Add(b, 1.0); y = Div(c, 7.0)", "Add Mul"),
        (
            X,
            f"a = BatchNormalization(x, {NORM}); b = Mul(a, w4); y = Add(b, 1.0)",
            "BatchNormalization",
        ),
        (XZ, "a = Neg(z); y = Add(a, x)", "Sub"),
        (XZ, "a = Reciprocal(z); y = Mul(a, x)", "Div"),
        (f"{XZ}, bool[N,4] c", "n = Not(c); y = Where(n, x, z)", "Where"),
        (f"{X}, float[N,1] z", "e = Expand(z, [1,4]); y = Sub(x, e)", "Sub"),
        (X, "s = ReduceSum<keepdims=0>(x, [1]); y = Div(s, 4.0)", "ReduceMean"),
        (X, "m = MatMul(x, w4x3); y = Add(w3, m)", "Gemm"),
        (XZ, "m = MatMul(x, w4x4); y = Add(m, z)", "Gemm"),
        (XZ, "t = Transpose(z); y = MatMul(x, t)", "Gemm"),
        (X, "t = Transpose(x); y = Gemm<transA=1, alpha=2.0>(t, w4x3, w3)", "Gemm"),
        (
            "float[N,3,4] x",
            "r = Reshape(x, [-1,4]); g = Gemm(r, w4x5, w5); y = Reshape(g, [-1,3,5])",
            "Add MatMul",
        ),
        (
            "float[N,2,5,5] x",
            "a = Conv<pads=[1,1,1,1]>(x, w4x2x3x3, w4); y = Conv(a, w3x4x1x1)",
            "Conv",
        ),
    ],
)
def test_arithmetic_shortens(inputs, body, left):
    assert left_of(graph(inputs, body)) == left


@pytest.mark.parametrize(
    ("inputs", "body", "reason"),
    [
        (X, "a = Add(x, 12582912.0); y = Sub(a, 12582912.0)", "two shifts cancel"),
        (X, "a = Add(x, 3.0); y = Sub(a, 3.0)", "two shifts cancel"),
        (X, "a = Mul(x, -3.4028235e38); y = Mul(a, 0.5)", "may overflow"),
        ("float[3,4] x", "a = Mul(x, w3x1); y = Mul(a, w4)", "would be larger"),
        (X, "y1 = Mul(x, 2.0); y = Mul(y1, 3.0)", "used elsewhere"),
        ("int64[N,4] x", "a = Mul(x, 7); y = Div(a, 2)", "is not float"),
        (
            "float[N,1] x, float[N,1] z",
            "e = Expand(z, [1,4]); y = Sub(x, e)",
            "no other operand has",
        ),
        (X, "s = ReduceSum(x, [1]); y = Div(s, 3.0)", "not one over the count"),
    ],
)
def test_near_misses_stay(inputs, body, reason):
    assert_stays(graph(inputs, body), "simplify-arithmetic", reason)


@pytest.mark.parametrize(
    ("inputs", "body", "reason"),
    [
        ("int64[N,4] x, int64[4,3] z", "m = MatMul(x, z); y = Add(m, [1,2,3])", "a is not float"),
        ("float[1,4] x, float[N,3] z", "m = MatMul(x, w4x3); y = Add(m, z)", "addend is larger"),
        (
            "float[N,2,4] x",
            "m = MatMul(x, w4x3); y = Add(m, w3)",
            "a is not known to have the shape",
        ),
        ("float[N,8,5,5] x", "a = Conv(x, w1x8x1x1); y = Conv(a, w8x1x1x1)", "would be larger"),
        (
            "float[N,2,5,5] x",
            "a = Conv(x, w4x2x1x1, w4); y = Conv<pads=[1,1,1,1]>(a, w3x4x1x1)",
            "strides or pads",
        ),
    ],
)
def test_products_that_stay(inputs, body, reason):
    assert_stays(graph(inputs, body), "merge-products", reason)


def test_a_gemm_needs_a_bias_before_opset_11():
    assert_stays(
        graph(XZ, "t = Transpose(z); y = MatMul(x, t)", 9), "merge-products", "needs a bias"
    )


def test_integer_steps_merge_even_where_they_wrap_around():
    big = np.int32(2**30 + 3)
    model = graph("int32[3] x", "a = Mul(x, k); y = Mul(a, k)", k=big)
    assert left_of(model, {"x": np.array([-5, 1, 77], np.int32)}) == "Mul"


def test_a_gated_residual_goes_over_the_image_once():
    body = "p = GlobalAveragePool(x); g = Sigmoid(p); m = Mul(x, g); y = Add(x, m)"
    result = support.optimized(graph("float[N,2,H,W] x", body))
    assert [node.op_type for node in result.graph.node][-2:] == ["Add", "Mul"]


def test_a_one_hot_product_is_a_look_up_that_gives_zeros_outside_the_table():
    body = """u = Unsqueeze(x, [-1]); e = Equal(u, [0,1,2]); c = Cast<to=1>(e); m = MatMul(c, w3x4);
              a = Add(m, w4); t = Tanh(a); y = Mul(a, t)"""
    feeds = {"x": np.array([[-4, -1, 0], [2, 3, 2**32 + 1]])}
    assert left_of(graph("int64[N,3] x", body), feeds) == "Cast Cast Clip Gather"


def test_a_table_is_not_stored_twice():
    assert_stays(
        graph("int64[N] x", "y1 = Gather(w3x4, x); y = Tanh(y1)"),
        "simplify-arithmetic",
        "more than one table",
    )
    assert_stays(
        graph("int64[2] x", "g = Gather(w3x4, x); y = Mul(g, w2x4)"),
        "simplify-arithmetic",
        "more than one table",
    )


def test_zeros_that_add_an_axis_are_not_merged_away():
    body = f"a = Add(x, zero); y = BatchNormalization(a, {NORM})"
    assert_stays(
        graph("float[4,4] x", body, zero=np.zeros((1, 1, 1), np.float32)),
        "simplify-arithmetic",
        "neither a scalar",
    )


def test_a_difference_that_is_meant_to_cancel_stays():
    body = "e = Exp(x); m = Mul(e, 1.67); s = Sub(m, 1.67); y = Mul(s, 1.05)"
    assert support.operators(support.optimized(graph(X, body))).total() == 4
