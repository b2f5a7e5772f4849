import numpy as np
import pytest

from tests.passes.canonical.algebra.cases import assert_stays, graph, left_of

X = "float[41] x"
FEEDS = {"x": np.linspace(-10, 10, 41, dtype=np.float32)}
GATE = "a = Add(x, 3.0); g = Clip(a, 0.0, 6.0)"


@pytest.mark.parametrize(("opset", "left"), [(12, "HardSigmoid Mul"), (14, "HardSwish")])
@pytest.mark.parametrize(
    "body",
    [
        f"{GATE}; m = Mul(x, g); y = Div(m, 6.0)",
        f"{GATE}; s = Mul(0.16666667, g); y = Mul(s, x)",
        f"{GATE}; s = Div(x, 6.0); y = Mul(g, s)",
        "a = Add(3.0, x); r = Relu(a); g = Min(r, 6.0); m = Mul(g, x); y = Div(m, [6.0])",
        "s = Div(x, 6.0); a = Add(s, 0.5); g = Clip(a, 0.0, 1.0); y = Mul(x, g)",
    ],
)
def test_hard_swish_takes_its_shortest_form(body, opset, left):
    assert left_of(graph(X, body, opset), FEEDS, target="ort-cpu", opset=opset) == left
    portable = left_of(graph(X, body, opset), FEEDS)
    assert portable == left if opset >= 14 else "Clip" in portable


def test_hard_swish_where_the_bounds_are_attributes():
    body = "a = Add(x, 3.0); g = Clip<min=0.0, max=6.0>(a); m = Mul(x, g); y = Div(m, 6.0)"
    assert left_of(graph(X, body, 7), FEEDS, target="ort-cpu", opset=7) == "HardSigmoid Mul"


@pytest.mark.parametrize(("name", "dtype", "left"), [
    ("float16", np.float16, "HardSwish"), ("double", np.float64, "Add Clip Div Mul"),
])  # fmt: skip
def test_hard_swish_is_written_only_where_there_is_a_kernel(name, dtype, left):
    model = graph(f"{name}[41] x", f"{GATE}; m = Mul(x, g); y = Div(m, 6.0)", dtype=dtype)
    assert left_of(model, {"x": FEEDS["x"].astype(dtype)}) == left


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (
            "a = Add(x, 2.0); g = Clip(a, 0.0, 6.0); m = Mul(x, g); y = Div(m, 6.0)",
            "HardSigmoid Mul",
        ),
        (f"{GATE}; z = Abs(x); m = Mul(z, g); y = Div(m, 6.0)", "Abs HardSigmoid Mul"),
        ("a = Relu(x); y = Relu(a)", "Relu"),
        ("a = Relu(x); y = Clip(a, -1.0, 4.0)", "Clip"),
        ("a = Max(x, -2.0); y = Min(3.0, a)", "Clip"),
        ("a = Max(x, -inf); y = Abs(a)", "Abs"),
    ],
)
def test_other_clamps(body, left):
    assert left_of(graph(X, body), FEEDS, target="ort-cpu", opset=17) == left


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (f"{GATE}; m = Mul(x, g); y = Div(m, 6.001)", "does not run from 0 to 1"),
        (f"{GATE}; m = Mul(x, g); y = Div(m, 6.0); y1 = Abs(g)", "used elsewhere"),
        (
            "a = Add(x, 12582912.0); b = Sub(a, 12582912.0); y = Clip(b, 0.0, 1.0)",
            "offset would lose precision",
        ),
        ("a = Add(x, 3.0); g = Clip(a, 1.0, 6.0); y = Div(g, 6.0)", "does not start at 0"),
        ("g = HardSigmoid(x); y = Mul(x, g)", "not that of a HardSwish"),
        ("a = Max(x, 2.0); y = Min(a, 1.0)", "no one Clip"),
    ],
)
def test_near_misses_stay(body, reason):
    assert_stays(graph(X, body), "shorten-activations", reason, FEEDS)
