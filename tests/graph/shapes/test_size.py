import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphopt.graph.shapes import Size, arithmetic, at_least, exact_quotient, maximum, minimum
from graphopt.graph.shapes.size import evaluate

N, M = Size.symbol("n"), Size.symbol("m")
POSITIVE = Size.symbol("p", low=1)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((N + 1) * (N - 1), N * N - 1),
        (N * M * 6 // (M * 2), 3 * N),
        ((4 * N + 3) // 2, 2 * N + 1),
        (((N + 1) // 2 + 1) // 2, (N + 3) // 4),
        ((6 * N + 1) % 3, 1),
        (maximum(N - 5, 0) + minimum(N, 5), N),
        (minimum(N // 2, N), N // 2),
        (arithmetic.broadcast(minimum(N, 512), N), N),
        (arithmetic.broadcast(arithmetic.broadcast(N, M), N), arithmetic.broadcast(M, N)),
        (arithmetic.is_equal(N * M, -1), 0),
    ],
)
def test_equal_sizes_have_one_form(left, right):
    assert left == right
    assert hash(left) == hash(right)


def test_constant_results_are_ints():
    assert type(N - N) is type((N + 3) - N) is type(2 * N // N) is int


def test_broadcasting_unrelated_sizes_gives_neither():
    assert arithmetic.broadcast(N, M) not in (N, M)


def test_comparisons_use_lower_bounds():
    assert at_least(2 * POSITIVE * POSITIVE - POSITIVE, 1)
    assert not at_least(2 * N * N - N, 1)
    assert not at_least(N, M)


def test_exact_quotient():
    assert exact_quotient(2 * N * N + N - 1, N + 1) == 2 * N - 1
    assert exact_quotient(3 * N, 2) is None


def test_a_name_that_looks_like_a_formula_is_a_symbol_of_its_own():
    assert (Size.symbol("n + 1") // 2).evaluate({"n + 1": 6}) == 3
    assert Size.symbol("n + 1") // 2 != (N + 1) // 2


# Each operation on sizes, and the same on numbers.
OPERATIONS = [
    *((function, function) for function in (operator.add, operator.sub, operator.mul)),
    *((function, function) for function in (operator.floordiv, operator.mod)),
    (maximum, max),
    (minimum, min),
    (arithmetic.is_less, operator.lt),
    (arithmetic.is_equal, operator.eq),
    (arithmetic.truncating_divide, lambda a, b: int(a / b)),
]
FORMULAS = st.recursive(
    st.sampled_from([N, M, POSITIVE]) | st.integers(-6, 6),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=7,
)


def compute(formula, sizes=None):
    if not isinstance(formula, tuple):
        return formula if sizes is None else evaluate(formula, sizes)
    (on_sizes, on_numbers), *operands = formula
    left, right = (compute(operand, sizes) for operand in operands)
    if left is None or right is None:
        return None
    return on_sizes(left, right) if sizes is None else on_numbers(left, right)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(FORMULAS)
def test_simplifying_keeps_the_value(formula):
    for n, m, p in [(0, 0, 1), (0, 3, 2), (1, 1, 1), (2, 7, 5), (13, 4, 9), (5, 0, 3)]:
        sizes = {"n": n, "m": m, "p": p}
        try:
            expected = compute(formula, sizes)
        except ZeroDivisionError:
            continue
        if (size := compute(formula)) is not None:
            assert evaluate(size, sizes) == expected
            assert not at_least(size, expected + 1)
            assert not at_least(expected - 1, size)
