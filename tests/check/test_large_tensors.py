"""Probes of large tensors are cut down where they can be. That must hide no fault."""

import numpy as np
import onnx
import pytest

import graphopt
from graphopt import Pass, op, rule
from graphopt.files import walk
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


@pytest.mark.parametrize("place", ["graph", "body", "function"])
def test_a_large_file_runs_with_its_weights_mapped_wherever_they_lie(place, tmp_path):
    product = "w = Constant<value = float[1] {0}>() y = MatMul(x, w)"
    inner = product.replace("y =", "p =")
    body = {
        "graph": product,
        "body": f"""y = If(c) <then_branch = a () => (float[N,1500] p) {{ {inner} }},
            else_branch = b () => (float[N,1500] q) {{ q = Relu(x) }}>""",
        "function": "y = local.Product(x)",
    }[place]
    text = f"""<ir_version: 8, opset_import: ["" : 17, "local" : 1]>
        g (float[N,1500] x, bool c) => (float[N,1500] y) {{ {body} }}"""
    if place == "function":
        text += f'<domain: "local", opset_import: ["" : 17]> Product (x) => (y) {{ {product} }}'
    weight = np.random.default_rng(0).standard_normal((1500, 1500), np.float32)
    for name, factor in (("right", 1), ("wrong", 1.01)):
        model = onnx.parser.parse_model(text)
        [constant] = walk.tensor_protos(model)
        constant.CopyFrom(onnx.numpy_helper.from_array(weight * np.float32(factor)))
        onnx.save(model, tmp_path / f"{name}.onnx")

    assert graphopt.optimize(tmp_path / "right.onnx", strict=True).report.model_check
    assert graphopt.verify(tmp_path / "right.onnx", tmp_path / "wrong.onnx").verdict == "rejected"
