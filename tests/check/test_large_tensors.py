"""Probes of large tensors are cut down where they can be. That must hide no fault."""

import numpy as np
import pytest

import graphopt
from graphopt import Pass, op, rule
from tests.support import normal, parse

IMAGE = "g (float[N,4,{0},{0}] x) => (y) {{ {1} }}"


def verdict(model, pattern, replacement, **options):
    """What the check of the rewrite itself says, before the whole model has its turn."""

    @rule(pattern)
    def proposal(rw, x, node):
        return replacement(rw, x, node)

    plugins = [Pass("trial", [proposal])]
    report = graphopt.optimize(model, plugins=plugins, passes="trial", **options).report
    assert "whole model" not in report.rewrites[0].reason
    return report.rewrites[0].verdict


@pytest.mark.parametrize(
    ("size", "expected"),
    [(101, "verified"), (103, "verified"), (100, "rejected"), (102, "rejected")],
)
def test_padding_that_is_right_only_for_odd_sizes(size, expected):
    body = 'y = Conv<strides = [2, 2], auto_pad = "SAME_UPPER">(x, w)'
    model = parse(IMAGE.format(size, body), w=normal(4, 4, 3, 3))

    def explicit(rw, x, node):
        if "pads" in node.attributes:
            return None
        return rw.op.Conv(x, node.inputs[1], strides=[2, 2], pads=[1, 1, 1, 1])

    assert verdict(model, op.Conv("x", "_", name="node"), explicit) == expected


def test_a_constant_that_is_wrong_in_one_corner():
    ones = np.ones((100, 100), np.float32)
    ones[0, 0] = 1.01
    model = parse(IMAGE.format(100, "y = Mul(x, ones)"), ones=ones)
    pattern = op.Mul("x", "_", name="node")
    assert verdict(model, pattern, lambda rw, x, _: rw.op.Identity(x)) == "rejected"


def test_a_broadcast_that_fits_only_a_short_axis():
    model = parse("g (float[1,8,100,100] x) => (y) { y = Mul(x, k) }", k=np.full((8, 1, 1), 2, "f"))

    def along_the_width(rw, x, node):
        return rw.op.Mul(x, np.full(8, 2, "f")) if rw.rank(node.inputs[1]) > 1 else None

    assert verdict(model, op.Mul("x", "_", name="node"), along_the_width) == "rejected"


def test_a_slice_that_cuts_only_large_tensors():
    model = parse(IMAGE.format(100, "y = Neg(x)"))

    def cut(rw, x, _):
        return rw.op.Mul(rw.op.Slice(x, [0], [99], [3]), -1)

    assert verdict(model, op.Neg("x", name="node"), cut) == "rejected"


def test_a_fault_that_takes_a_large_tensor_and_a_batch():
    model = parse(IMAGE.format(100, "y = ReduceMean<axes = [1, 2, 3]>(x)"))

    def over_the_batch(rw, x, _):
        return rw.op.Div(rw.op.ReduceSum(x), 4 * 100 * 100)

    inputs = {"x": normal(1, 4, 100, 100)}
    pattern = op.ReduceMean("x", name="node")
    assert verdict(model, pattern, over_the_batch, inputs=inputs) == "rejected"


def test_a_fault_that_takes_extreme_values():
    model = parse(IMAGE.format(100, "y = Relu(x)"))
    pattern = op.Relu("x", name="node")
    assert verdict(model, pattern, lambda rw, x, _: rw.op.Clip(x, 0, 1e5)) == "rejected"
