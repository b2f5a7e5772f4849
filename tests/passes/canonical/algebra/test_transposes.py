import numpy as np
import pytest

from tests.passes.canonical.algebra.cases import graph, left_of, stays

IMAGE = "float[N,4,6,2] x"
TO_FIRST = "t = Transpose<perm=[0,3,1,2]>(x)"
TO_LAST = "y = Transpose<perm=[0,2,3,1]>(r)"


@pytest.mark.parametrize(
    ("between", "left", "opset"),
    [
        ("r = Relu(t)", "Relu", 7),
        ("a = Mul(t, w2x1x1); r = PRelu(a, w4x6)", "Mul PRelu", 17),
        ("a = Sigmoid(t); r = Mul(t, a)", "Mul Sigmoid", 17),
        ("a = Tanh(t); r = Concat<axis=-3>(t, a)", "Concat Tanh", 17),
        ("a, b = Split<axis=1>(t); r = Sub(b, a)", "Split Sub", 13),
        ("r = Slice(t, [0,1], [END,2])", "Slice", 17),
        ("r = Slice<starts=[0,1], ends=[1,2]>(t)", "Slice", 9),
        ('r = Pad<mode="edge">(t, [0,1,2,0,0,0,1,3])', "Pad", 17),
        ("r = Pad<pads=[0,1,2,0,0,0,1,3], value=2.0>(t)", "Pad", 9),
        ("r = Pad(t, [1,2], 3.0, [-1])", "Pad", 18),
        ("r = Tile(t, [1,2,1,3])", "Tile", 17),
        ("r = Gather<axis=2>(t, [3,0,0])", "Gather", 17),
        ("r = Softmax<axis=1>(t)", "Softmax", 13),
        ("r = Softmax<axis=1>(t)", "Softmax", 11),
        ("r = ReduceSum(t, [1,2])", "ReduceSum", 17),
        ("r = ArgMin<axis=1>(t)", "ArgMin", 17),
        ("r = CumSum(t, 2)", "CumSum", 17),
        ("r = LpNormalization<axis=1>(t)", "LpNormalization", 17),
    ],
)
def test_transposes_cancel_across(between, left, opset):
    assert left_of(graph(IMAGE, f"{TO_FIRST}; {between}; {TO_LAST}", opset)) == left


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_is_given_its_images_planar(mode):
    body = f"""t = Transpose<perm=[0,2,3,1]>(x); r = Resize<mode="{mode}">(t, "", [1.,2.,3.,1.]);
               y = Transpose<perm=[0,3,1,2]>(r)"""
    assert left_of(graph(IMAGE, body)) == "Resize"


@pytest.mark.parametrize(
    ("inputs", "body", "left"),
    [
        (IMAGE, f"{TO_FIRST}; y = Transpose(t)", "Transpose"),
        ("float[N,1,1] x", "t = Transpose<perm=[0,2,1]>(x); y = Abs(t)", "Abs"),
        (
            "float[N,3,1,5] x",
            "t = Transpose<perm=[0,2,3,1]>(x); a = Squeeze(t, [1]); y = Unsqueeze(a, [3])",
            "Transpose",
        ),
        (
            IMAGE,
            f"{TO_FIRST}; a = ReduceMax<axes=[2], keepdims=0>(t); y = Transpose<perm=[0,2,1]>(a)",
            "ReduceMax",
        ),
        (
            f"{IMAGE}, float[N,4,6,2] z",
            f"{TO_FIRST}; u = Transpose<perm=[0,3,1,2]>(z); y = Add(t, u)",
            "Add Transpose",
        ),
        (
            "float[N,2,5,4] x",
            "a = Reshape(x, [-1,5,4]); t = Transpose<perm=[0,2,1]>(a); y = Reshape(t, [-1,2,4,5])",
            "Transpose",
        ),
        (
            "float[N,6,5] x",
            "t = Transpose<perm=[0,2,1]>(x); a = Reshape(t, [0,5,2,3]); y = Transpose(a)",
            "Reshape Transpose",
        ),
        (IMAGE, f"{TO_FIRST}; r = Relu(t); {TO_LAST}; y1 = Exp(r)", "Exp Relu Transpose"),
    ],
)
def test_transposes_merge(inputs, body, left):
    assert left_of(graph(inputs, body)) == left


def test_a_transpose_that_stays_anyway_serves_the_region_too():
    body = f"""t = Transpose<perm=[0,2,3,1]>(z); y1 = Conv(t, w2x4x1x1);
               u = Transpose<perm=[0,3,1,2]>(x); r = Add(u, z); {TO_LAST}"""
    assert left_of(graph(f"{IMAGE}, float[N,2,4,6] z", body)) == "Add Conv Transpose"


def test_a_reduction_over_all_axes_is_not_computed_twice():
    body = f"{TO_FIRST}; m = ReduceMax(t); r = Sub(t, m); {TO_LAST}"
    assert left_of(graph(IMAGE, body)).count("ReduceMax") == 1


def test_sequence_first_layers_lose_their_transposes():
    body = """t = Transpose<perm=[1,0,2]>(x); a = LayerNormalization(t, w4); b = MatMul(a, w4x3);
              y = Transpose<perm=[1,0,2]>(b)"""
    assert left_of(graph("float[N,T,4] x", body)) == "LayerNormalization MatMul"


def test_a_tensorflow_block_keeps_only_its_outer_transposes():
    body = f"""{TO_FIRST}; a = Conv(t, w3x2x1x1); b = Transpose<perm=[0,2,3,1]>(a);
               c = Mul(b, w3); d = Add(c, w1x3); e = Relu(d); f = Pad(e, [0,1,1,0,0,1,1,0]);
               g = Transpose<perm=[0,3,1,2]>(f); r = Conv(g, w2x3x3x3); {TO_LAST}"""
    assert left_of(graph(IMAGE, body)) == "Conv Conv Relu Transpose Transpose"


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        (f"{TO_FIRST}; r = Softmax<axis=2>(t); {TO_LAST}", 11),
        (f"{TO_FIRST}; a = ReduceMean<axes=[3]>(t); r = Sub(t, a); {TO_LAST}", 13),
        (f'{TO_FIRST}; r = Resize<mode="cubic">(t, "", [1.,1.,2.,2.]); {TO_LAST}', 17),
        (f"{TO_FIRST}; a = Reshape(t, [0,3,2,8]); y = Transpose<perm=[0,1,3,2]>(a)", 17),
        (
            "a = Reshape(x, [0,2,2,12]); t = Transpose<perm=[0,2,1,3]>(a); y = Flatten(t)",
            17,
        ),
        (f"{TO_FIRST}; y = Tile(t, [1,1,4,4])", 17),
        (f"{TO_FIRST}; y1 = Exp(t); y2 = Abs(t); y3 = Relu(t)", 17),
    ],
)
def test_transposes_stay_where_moving_them_would_cost(body, opset):
    assert stays(graph(IMAGE, body, opset))


def test_a_large_shared_constant_is_not_stored_twice():
    body = "t = Transpose(x); r = Mul(t, table); y = Transpose(r); y1 = Add(z, table)"
    table = np.arange(600, dtype=np.float32).reshape(20, 30)
    assert stays(graph("float[30,20] x, float[20,30] z", body, table=table))
