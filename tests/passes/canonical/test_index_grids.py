import numpy as np
import pytest

from tests.support import operators, optimized, parse

NUMBERS = {"zero": 0, "one": 1, "two": 2, "first": [0], "second": [1], "last": [-1]}
RANGES = """s = Shape(x)  b = Gather(s, zero)  n = Gather(s, one)
            rows = Range(zero, b, one)  columns = Range(zero, n, one)
            down = Unsqueeze(rows, second)  across = Unsqueeze(columns, first)"""
STACK = """g0 = Expand({}, size)  g1 = Expand({}, size)  u0 = Unsqueeze(g0, last)
           u1 = Unsqueeze(g1, last)  at = Concat<axis = -1>(u0, u1)"""


def after(body, inputs="float[B,N] x"):
    weights = {name: np.int64(number) for name, number in NUMBERS.items()}
    return operators(
        optimized(parse(f"g ({inputs}) => (float[] y) {{ {RANGES} {body} }}", **weights))
    )


def test_a_flat_gather_of_everything_is_a_view():
    body = """starts = Mul(down, n)  at = Add(starts, across)  flat = Flatten<axis = 2>(x)
              y = Gather(flat, at)"""
    assert after(body) == {"Unsqueeze": 1}


def test_a_flat_gather_in_another_order_stays():
    body = """starts = Mul(across, b)  at = Add(starts, down)  flat = Reshape(x, last)
              y = Gather(flat, at)"""
    assert after(body)["Gather"]


def test_a_gather_nd_of_everything_goes():
    body = f"size = Identity(s) {STACK.format('down', 'across')} h = GatherND(x, at) y = Tanh(h)"
    assert after(body) == {"Tanh": 1}


def test_a_gather_nd_that_repeats_a_column_stays():
    body = f"size = Identity(s) {STACK.format('down', 'zero')} y = GatherND(x, at)"
    assert after(body)["GatherND"] == 1


@pytest.mark.parametrize(("column", "slices"), [("zero", 1), ("one", 2), ("two", 1)])
def test_assigning_a_column_is_a_concat(column, slices):
    body = f"size = Shape(v) {STACK.format('down', column)} y = ScatterND(x, at, v)"
    counts = after(body, "float[B,3] x, float[B,1] v")
    assert counts.pop("Concat") == 1
    assert counts in ({"Slice": slices}, {"Split": 1})


def test_a_scatter_that_adds_stays():
    body = f"""size = Shape(v) {STACK.format("down", "one")}
               y = ScatterND<reduction = "add">(x, at, v)"""
    assert after(body, "float[B,3] x, float[B,1] v")["ScatterND"] == 1
