import numpy as np
import pytest

from tests.passes.fuse.formulas import HALF, declines, given, model, named, node_of, op
from tests.support import normal, operators, optimized

X = given("x", "B", 2, "L", 8)
ANGLES = given("angles", 1, 1, "L", 4)
COS, SIN = op.Cos(ANGLES), op.Sin(ANGLES)


def join(*parts):
    return op.Concat(*parts, axis=-1)


def weave(a, b, width=8):
    return join(op.Unsqueeze(a, [-1]), op.Unsqueeze(b, [-1])).reshape(0, 0, 0, width)


def rotate_half(x, angles, half=4):
    doubled = join(angles, angles)
    return x * op.Cos(doubled) + join(-x[half:], x[:half]) * op.Sin(doubled)


def turned(a, b):
    return a * COS - b * SIN, b * COS + a * SIN


def attributes_of(y):
    result = optimized(model(y))
    assert "Mul" not in operators(result)
    return node_of(result, "RotaryEmbedding")[1]


@pytest.mark.parametrize(
    "y",
    named(
        whole=rotate_half(X, ANGLES),
        halves=join(*turned(X[:4], X[4:])),
        angles_for_each_sequence=rotate_half(X, given("angles", "B", 1, "L", 4)),
        half=rotate_half(given("x", "B", 2, "L", 8, dtype=HALF), given("a", "L", 4, dtype=HALF)),
    ),
)
def test_halves(y):
    assert attributes_of(y) == {}


def test_constant_tables():
    x, angles = given("x", "B", 2, 5, 8), np.tile(normal(5, 4), 2)
    assert attributes_of(x * np.cos(angles) + np.sin(angles) * join(x[4:] * -1.0, x[:4])) == {}


def pair_members(x):
    return [op.Gather(x.reshape(0, 0, 0, 4, 2), at, axis=-1) for at in (0, 1)]


@pytest.mark.parametrize(
    "y",
    named(
        whole=X * weave(COS, COS) + weave(-X[1::2], X[::2]) * weave(SIN, SIN),
        halves=weave(*turned(X[::2], X[1::2])),
        complex_numbers=weave(*turned(*pair_members(X))),
    ),
)
def test_interleaved(y):
    assert attributes_of(y) == {"interleaved": 1}


def test_only_the_start_of_each_head():
    y = join(rotate_half(X[:4], given("angles", "L", 2), half=2), X[4:])
    assert attributes_of(y) == {"rotary_embedding_dim": 4}


def test_positions_before_heads():
    y = rotate_half(given("x", "B", "L", 3, 8), given("angles", "L", 1, 4))
    assert attributes_of(y) == {"num_heads": 3}


def test_it_moves_before_the_head_split():
    x = given("x", "B", "L", 24).reshape(0, 0, 3, 8).transpose(0, 2, 1, 3)
    assert attributes_of(rotate_half(x, ANGLES)) == {"num_heads": 3}


def near_misses():
    cos, sin = join(COS, COS), join(SIN, SIN)
    free = given("table", "L", 8)
    swapped = join(-X[4:], X[:4])
    other = given("other", "B", 2, "L", 8)
    return [
        ("may get different angles", [X * free + swapped * sin]),
        ("nothing matches", [X * cos + join(X[4:], -X[:4]) * sin]),
        ("not joined as they were cut", [X * cos + join(-X[:4], X[4:]) * sin]),
        ("not joined as they were cut", [X * cos + join(-X[3:], X[:3]) * sin]),
        ("not those of the other term", [other * cos + swapped * sin]),
        ("not joined as they were cut", [weave(*turned(X[:4], X[4:]))]),
        ("may get different angles", [X * weave(COS, COS) + swapped * weave(SIN, SIN)]),
        ("each head has angles of its own", [rotate_half(X, given("angles", 2, "L", 4))]),
        ("used elsewhere", [X * cos + swapped * sin, swapped]),
    ]


@pytest.mark.parametrize(("reason", "outputs"), near_misses())
def test_near_misses(reason, outputs):
    declines("fuse-rotary", reason, *outputs)
