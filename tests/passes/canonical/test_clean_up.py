import numpy as np
import pytest

from tests.support import normal, operators, optimized, parse

ONLY = {"passes": ["clean-up"]}


def cleaned(nodes, **weights):
    return optimized(parse(f"g (float[N,3] x) => (float[N,3] y) {{ {nodes} }}", **weights), **ONLY)


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Identity(x)",
        "a = Dropout(x)",
        "a = Concat<axis = 0>(x)",
        "a = Mul(ones, x)",
        "a = Sub(x, zero)",
        "n = Neg(x) a = Neg(n)",
        "unused = Exp(x) more = Add(unused, ones) a = Sum(x)",
    ],
)
def test_what_does_nothing_goes(nodes):
    after = cleaned(f"{nodes} y = Tanh(a)", ones=np.ones(3, np.float32), zero=np.float32(0))
    assert operators(after) == {"Tanh": 1}
    assert not after.graph.initializer


@pytest.mark.parametrize(
    ("nodes", "number"), [("a = Sub(k, x)", 0), ("a = Div(k, x)", 1), ("a = Add(x, k)", 1e-12)]
)
def test_what_only_looks_neutral_stays(nodes, number):
    assert operators(cleaned(f"{nodes} y = Tanh(a)", k=np.float32(number))).total() == 2


def test_equal_weights_and_then_equal_nodes_merge():
    weight = normal(3, 3)
    after = cleaned("a = MatMul(x, u) b = MatMul(x, v) y = Add(a, b)", u=weight, v=weight.copy())
    assert operators(after) == {"MatMul": 1, "Add": 1}
    assert len(after.graph.initializer) == 1


def test_weights_that_differ_in_one_element_stay_apart():
    weight = normal(3, 300)
    other = weight.copy()
    other[0, 0] += 1
    nodes = "a = MatMul(x, u) y = Gemm<transB = 1>(a, v)"
    assert len(cleaned(nodes, u=weight, v=other).graph.initializer) == 2


def test_equal_outputs_keep_their_names():
    after = optimized(parse("g (float[N] x) => (a, b) { a = Exp(x) b = Exp(x) }"), **ONLY)
    assert [info.name for info in after.graph.output] == ["a", "b"]
    assert operators(after) == {"Exp": 1, "Identity": 1}
