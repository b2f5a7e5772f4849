import math

import pytest

from tests.passes.fuse.formulas import (
    DOUBLE,
    FLOAT,
    HALF,
    declines,
    fused,
    given,
    model,
    named,
    node_of,
    op,
)
from tests.support import operators, optimized, parse

X, X16 = given("x", "N", 16), given("x", "N", 16, dtype=HALF)
ROOT_2, ROOT_2_OVER_PI = math.sqrt(2), math.sqrt(2 / math.pi)


def gelu(x, root=ROOT_2, half=0.5):
    return x * (op.Erf(x / root) + 1.0) * half


def cubic(x, factor=0.044715):
    return ROOT_2_OVER_PI * (x + factor * x**3)


def softmax(x, peak_axis, sum_axis):
    exp = op.Exp(x - op.ReduceMax(x, [peak_axis]))
    return exp / op.ReduceSum(exp, [sum_axis])


@pytest.mark.parametrize(
    "y",
    named(
        torch=gelu(X),
        reordered=(0.5 * X) * (1.0 + op.Erf((1 / ROOT_2) * X)),
        cumulative=X * (0.5 + op.Erf(X / ROOT_2) / 2.0),
        half=gelu(X16),
        single_core=gelu(X16.to(FLOAT)).to(HALF),
    ),
)
def test_gelu(y):
    result = optimized(model(y))
    assert operators(result) == {"Gelu": 1}
    assert node_of(result, "Gelu")[1] == {}


@pytest.mark.parametrize(
    "y",
    named(
        power=0.5 * X * (1.0 + op.Tanh(cubic(X))),
        factored=X * 0.5 * (op.Tanh(0.79788456 * X * (1.0 + 0.044715 * X * X)) + 1.0),
        sigmoid=X * op.Sigmoid(2.0 * cubic(X)),
    ),
)
def test_tanh_gelu(y):
    result = optimized(model(y))
    assert operators(result) == {"Gelu": 1}
    assert node_of(result, "Gelu")[1] == {"approximate": b"tanh"}


def test_a_gate_on_booleans_is_not_mistaken_for_a_gelu():
    graph = """g (bool[4] b) => (float[4] y) <float k = {3.0}> {
        x = Cast<to = 1>(b) scaled = Mul(x, k) y = Erf(scaled) }"""
    assert operators(optimized(parse(graph, 20))) == {"Cast": 1, "Mul": 1, "Erf": 1}


def test_gelu_among_other_products():
    assert fused(gelu(X * given("a", 16)) * given("b", 16)) == {"Gelu": 1, "Mul": 2}


@pytest.mark.parametrize(
    "y",
    named(
        plain=op.Log(1.0 + op.Exp(X)),
        stable=op.Relu(X) + op.Log(op.Exp(-op.Abs(X)) + 1.0),
        threshold=op.Where(op.Greater(X, 20.0), X, op.Softplus(X)),
    ),
)
def test_softplus(y):
    assert fused(y) == {"Softplus": 1}


@pytest.mark.parametrize("soft", [op.Softplus(X), op.Log(op.Exp(X) + 1.0)])
def test_mish(soft):
    assert fused(op.Tanh(soft) * X) == {"Mish": 1}


@pytest.mark.parametrize("axis", [0, -1])
def test_softmax(axis):
    assert fused(softmax(X, axis, axis)) == {"Softmax": 1}


@pytest.mark.parametrize(("axis", "nodes"), [(1, 1), (0, 3)])
def test_softmax_needs_no_shift_along_its_own_axis(axis, nodes):
    assert fused(op.Softmax(X - op.ReduceMax(X, [axis]), axis=1)).total() == nodes


def near_misses():
    erf, exp, soft = op.Erf(X / ROOT_2), op.Exp(X), op.Softplus(X)
    other = given("other", "N", 16)
    return [
        ("the gate has another argument", [gelu(X, root=1.4142)]),
        ("the formula around it is another", [gelu(X, half=0.51)]),
        ("the gate has another argument", [0.5 * X * (1.0 + op.Tanh(cubic(X, 0.0447)))]),
        ("the formula around it is another", [other * (erf + 1.0) * 0.5]),
        ("used elsewhere", [X * (erf + 1.0) * 0.5, erf]),
        ("a constant broadcasts the result", [gelu(X, half=[[[0.5]]])]),
        ("nothing matches", [op.Log(exp + 2.0)]),
        ("used elsewhere", [op.Log(exp + 1.0), exp]),
        ("does not compute in double", [op.Log(op.Exp(given("x", 4, dtype=DOUBLE)) + 1.0)]),
        ("differs from x at the threshold", [op.Where(op.Greater(X, 5.0), X, soft)]),
        ("the formula around it is another", [other * op.Tanh(soft)]),
        ("used elsewhere", [X * op.Tanh(soft), soft]),
        ("not over the same single axis", [softmax(X, 0, 1)]),
        ("can decide a whole number", [op.Floor(op.ReduceMax(gelu(X)))]),
    ]


@pytest.mark.parametrize(("reason", "outputs"), near_misses())
def test_near_misses(reason, outputs):
    declines("fuse-activations", reason, *outputs)
