import numpy as np

from tests.support import normal, operators, optimized, parse

ONLY = {"passes": ["fold-constants"]}


def folded(nodes, **weights):
    return optimized(parse(f"g (float[N,64] x) => (y) {{ {nodes} }}", **weights), **ONLY)


def test_a_large_step_between_small_values_is_no_obstacle():
    after = folded(
        "big = ConstantOfShape<value = float[1] {0.5}>(size) k = ReduceMax(big) y = Mul(x, k)",
        size=np.array([1000, 1000]),
    )
    assert operators(after) == {"Mul": 1}


def test_what_feeds_too_large_a_value_is_still_folded():
    after = folded(
        "size = Add(half, half) big = ConstantOfShape(size) y = MatMul(x, big)",
        half=np.array([32, 2000]),
    )
    assert operators(after) == {"ConstantOfShape": 1, "MatMul": 1}


def test_a_weight_that_is_replaced_does_not_count_as_growth():
    after = folded("t = Transpose(w) y = MatMul(x, t)", w=normal(1000, 64))
    assert operators(after) == {"MatMul": 1}
    assert len(after.graph.initializer) == 1


def test_the_limit_holds_for_all_folds_together():
    steps = " ".join(f"e{n} = Expand(k{n}, size) m{n} = MatMul(x, e{n})" for n in range(4))
    weights = {f"k{n}": np.float32(n + 2) for n in range(4)}
    after = folded(f"{steps} y = Sum(m0, m1, m2, m3)", size=np.array([64, 50]), **weights)
    assert operators(after)["Expand"] == 2
    assert after.ByteSize() < 32_000


def test_compactly_stored_weights_stay_compact():
    after = folded(
        "w = Cast<to = 1>(q) s = Mul(w, k) y = MatMul(x, s)",
        q=np.ones((64, 2), np.int8),
        k=np.float32(0.1),
    )
    assert operators(after)["Cast"] == 1
