import pytest

from tests.passes.canonical.algebra.cases import assert_stays, graph, left_of
from tests.support import normal


@pytest.mark.parametrize(
    ("inputs", "body", "left"),
    [
        ("float[N,4,6] x", "a = Reshape(x, [-1,3,4]); y = Reshape(a, [0,0,2,2])", "Reshape"),
        ("float[N,M] x", "a = Unsqueeze(x, [0]); y = Unsqueeze(a, [-1])", "Unsqueeze"),
        ("float[N,1,M] x", "a = Squeeze(x, [1]); b = Unsqueeze(a, [1]); y = Abs(b)", "Abs"),
        ("float[N,2,3] x", "a = Flatten(x); y = Unsqueeze(a, [2])", "Reshape"),
        ("float[N,4,1,1] x", "a = Transpose<perm=[0,2,3,1]>(x); y = Flatten(a)", "Squeeze"),
        (
            "float[N,M,3] x",
            "a = ReduceMax<axes=[1], keepdims=0>(x); y = Unsqueeze(a, [1])",
            "ReduceMax",
        ),
        ("float[N,M,3] x", "a = ArgMax<axis=-1>(x); y = Squeeze(a, [2])", "ArgMax"),
        (
            "float[N,6] x",
            "a = Reshape(x, [-1,2,3]); b = Tanh(a); c = Mul(2.5, b); y = Flatten(c)",
            "Mul Tanh",
        ),
        (
            "float[N,1,1,8] x",
            'a = Squeeze(x, [1]); b = Pad<mode="reflect">(a, [0,0,2,0,0,3]); y = Unsqueeze(b, [2])',
            "Pad",
        ),
    ],
)
def test_views_merge(inputs, body, left):
    assert left_of(graph(inputs, body)) == left


def test_a_computed_target_is_applied_to_the_source():
    body = """t = Shape(z); a = Flatten<axis=0>(x); y = Reshape<allowzero=1>(a, t)"""
    feeds = {"x": normal(2, 6), "z": normal(3, 4)}
    assert left_of(graph("float[N,M] x, float[A,B] z", body), feeds) == "Reshape Shape"


def test_views_merge_where_axes_are_attributes():
    model = graph("float[N,M] x", "a = Unsqueeze<axes=[0]>(x); y = Unsqueeze<axes=[3]>(a)", 7)
    assert left_of(model) == "Unsqueeze"


@pytest.mark.parametrize(
    ("inputs", "body", "reason"),
    [
        (
            "float[N,M,4] x",
            "a = Unsqueeze(x, [0]); y = Reshape(a, [1,0,0,2,2])",
            "may copy another size",
        ),
        (
            "float[N,2,3] x",
            "a = Transpose<perm=[0,2,1]>(x); y = Flatten(a)",
            "reorders the elements",
        ),
        (
            "float[N,3,3] x",
            "a = ReduceMax<axes=[1], keepdims=0>(x); y = Unsqueeze(a, [2])",
            "more than keep or drop",
        ),
        (
            "float[N,6] x",
            "a = Reshape(x, [-1,2,3]); b = Mul(a, w3); y = Flatten(b)",
            "combines tensors",
        ),
        (
            "float[N,8] x",
            "a = Unsqueeze(x, [1]); b = Pad(a, [0,1,0,0,0,0]); y = Flatten(b)",
            "not axes of the source",
        ),
    ],
)
def test_views_that_do_something_stay(inputs, body, reason):
    subject = "cancel-transposes" if "b = " in body else "merge-chains"
    assert_stays(graph(inputs, body), subject, reason)


@pytest.mark.parametrize(("axis", "goes"), [(-1, True), (1, False)])
def test_attention_with_one_head_loses_that_axis(axis, goes):
    body = f"""u = Unsqueeze(q, [1]); r = Unsqueeze(k, [2]); t = Transpose<perm=[0,2,3,1]>(r);
               s = MatMul(u, t); p = Softmax<axis={axis}>(s); w = Unsqueeze(v, [1]);
               m = MatMul(p, w); y = Squeeze(m, [1])"""
    model = graph("float[N,T,4] q, float[N,T,4] k, float[N,T,3] v", body)
    assert (left_of(model) == "MatMul MatMul Softmax Transpose") == goes


@pytest.mark.parametrize("opset", [17, 18])
@pytest.mark.parametrize("keepdims", [0, 1])
def test_a_reduction_does_without_the_squeeze_before_it(opset, keepdims):
    mean = (
        "ReduceMean<axes=[1], keepdims={}>(s)" if opset < 18 else "ReduceMean<keepdims={}>(s, [1])"
    )
    body = f"s = Squeeze(x, [1]); y = {mean.format(keepdims)}"
    assert left_of(graph("float[N,1,T] x", body, opset)) == "ReduceMean"


def test_a_squeeze_stays_where_the_kept_axis_is_elsewhere():
    model = graph("float[1,N,T] x", "s = Squeeze(x, [0]); y = ReduceMax<axes=[1]>(s)")
    assert_stays(model, "merge-chains", "no one reduction")
