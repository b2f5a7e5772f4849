import pytest

from graphopt.testing import assert_does_not_fire
from tests.support import normal, operators, optimized, parse

KERNELS = {
    "big": normal(8, 8, 3, 3),
    "small": normal(8, 8, 1, 1),
    "other": normal(8, 8, 3, 3, seed=1),
}
WEIGHTS = KERNELS | {"b": normal(8), "m": normal(6, 6), "n": normal(6, 6, seed=1)}
PADDED = "Conv <pads = [1, 1, 1, 1]>"


def branches(body):
    return parse(f"g (float[N,8,H,6] x) => (float[N,8,?,?] y) {{ {body} }}", **WEIGHTS)


@pytest.mark.parametrize(
    ("first", "second", "left"),
    [
        (f"{PADDED} (x, big)", "Conv(x, small, b)", {"Conv": 1}),
        ("Conv(x, small, b)", f"{PADDED} (x, big, b)", {"Conv": 1}),
        ("Conv(x, big)", "Conv(x, other)", {"Conv": 1}),
        ("MatMul(x, m)", "MatMul(x, n)", {"MatMul": 1}),
    ],
)
def test_summed_branches_are_one_if_one_kernel_lies_within_the_other(first, second, left):
    assert operators(optimized(branches(f"p = {first} q = {second} y = Add(p, q)"))) == left


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("pads = [2, 2, 0, 0]", "does not lie within the other"),
        ("pads = [2, 2, 2, 2], dilations = [2, 2]", "step differently"),
    ],
)
def test_other_summed_branches_stay(settings, reason):
    model = branches(f"p = Conv <{settings}> (x, big) q = {PADDED} (x, other) y = Add(p, q)")
    assert_does_not_fire("merge-products", model, because=reason)


@pytest.mark.parametrize(
    ("first", "second", "products"),
    [
        ("Conv(x, big)", "Conv(x, other, b)", 1),
        ("MatMul(x, m)", "MatMul(x, n)", 1),
        (f"{PADDED} (x, big)", "Conv(x, small)", 2),
    ],
)
def test_parallel_products_of_one_kind_are_one(first, second, products):
    model = branches(f"p = {first} q = {second} y = Mul(p, q)")
    counts = operators(optimized(model, enable="merge-parallel"))
    assert counts["Conv"] + counts["MatMul"] == products
