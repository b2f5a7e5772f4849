"""Each assertion has to be able to fail."""

import pytest

from graphopt import Pass, op, rule
from graphopt.testing import (
    assert_does_not_fire,
    assert_fires,
    assert_preserves_meaning,
    assert_same_outputs,
    parse,
    random_feeds,
)


def model_of(nodes):
    return parse(f"g (float[N,4] x) => (float[N,4] y) {{ {nodes} }}")


def replacing_sum_with(op_type):
    return Pass("mine", [rule(op.Sum("x", "x"))(lambda rw, x: rw.node(op_type, x, x).outputs)])


SUM, RELU = model_of("y = Sum(x, x)"), model_of("y = Relu(x)")
RIGHT, WRONG = replacing_sum_with("Add"), replacing_sum_with("Mul")
RAISING = Pass("mine", [rule(op.Sum("x", "x"))(lambda rw, x: 1 / 0)])


def test_they_hold_for_a_right_pass():
    assert assert_fires(RIGHT, SUM, times=1).graph.node[0].op_type == "Add"
    assert_does_not_fire(RIGHT, RELU)
    assert_preserves_meaning(SUM, plugins=[RIGHT])


@pytest.mark.parametrize(
    ("assertion", "message"),
    [
        (lambda **options: assert_fires(RIGHT, RELU), "did not fire"),
        (lambda **options: assert_fires(RIGHT, SUM, times=2), "fired 1 times, not 2"),
        (lambda **options: assert_fires(WRONG, SUM, **options), "was rejected"),
        (lambda **options: assert_does_not_fire(RIGHT, SUM), "was verified"),
        (lambda **options: assert_does_not_fire(WRONG, SUM, **options), "was rejected"),
        (lambda **options: assert_does_not_fire(RAISING, SUM), "ZeroDivisionError"),
        (lambda **options: assert_preserves_meaning(SUM, plugins=[WRONG], **options), "rejected"),
        (lambda **options: assert_same_outputs(SUM, RELU, random_feeds(SUM)), "output 'y'"),
    ],
)
def test_they_fail(assertion, message, tmp_path):
    with pytest.raises(AssertionError, match=message):
        assertion(reproducers=tmp_path)
