from pathlib import Path

import numpy as np
import pytest

import graphopt
from tests.passes.fuse.formulas import (
    DOUBLE,
    FLOAT,
    HALF,
    declines,
    fused,
    given,
    node_of,
    op,
)
from tests.support import normal, operators, optimized, parse

ONE_NODE = {"GroupNormalization": 1}


def torch_export():
    text = Path(__file__).with_name("torch_group_norm.onnxtxt").read_text()
    return parse(text)


def by_instance_norm(x, groups=2, scale=None, bias=None):
    scale = np.ones(groups) if scale is None else scale
    bias = np.zeros(groups) if bias is None else bias
    unit = op.InstanceNormalization(x.reshape(0, groups, -1), scale, bias, epsilon=1e-3)
    return op.Reshape(unit, op.Shape(x))


def by_moments(grouped, *axes):
    centred = grouped - grouped.mean(*axes)
    return centred / op.Sqrt((centred * centred).mean(*axes) + 1e-3)


def affine(x, *shape):
    return x * normal(*shape, seed=1) + normal(*shape, seed=2)


def test_the_torch_export_becomes_one_node():
    result = optimized(torch_export(), opset=21)
    assert operators(result) == ONE_NODE
    assert node_of(result, "GroupNormalization")[1]["num_groups"] == 4


def test_an_older_opset_gets_a_hint_with_the_flag():
    report = graphopt.optimize(torch_export()).report
    assert [hint.message for hint in report.hints] == [
        "1 GroupNorm pattern found; `--opset 21` fuses it"
    ]


def test_portable_says_that_the_cpu_kernel_is_worse():
    notes = graphopt.optimize(torch_export(), opset=21).report.notes
    assert any("half the speed" in note for note in notes)


def test_ort_cpu_keeps_the_pattern_and_says_why():
    result = graphopt.optimize(torch_export(), target="ort-cpu", opset=21)
    assert operators(result.model)["InstanceNormalization"] == 1
    (hint,) = result.report.hints
    assert "kept for ort-cpu" in hint.message
    assert "--target portable" in hint.message


@pytest.mark.parametrize("dtype", [FLOAT, HALF])
@pytest.mark.parametrize("sizes", [("L",), ("H", "W"), (2, 3, 4)])
def test_ranks_and_types(sizes, dtype):
    x = given("x", "N", 6, *sizes, dtype=dtype)
    assert fused(affine(by_instance_norm(x), 6, *[1] * len(sizes))) == ONE_NODE


def test_inner_scale_and_bias_are_merged():
    inner = by_instance_norm(given("x", "N", 6, 3, 5), scale=normal(2), bias=normal(2, seed=3))
    assert fused(affine(inner, 1, 6, 1, 1)) == ONE_NODE


def test_without_affine():
    assert fused(by_instance_norm(given("x", "N", 6, "H", 5), groups=3)) == ONE_NODE


def test_a_float32_core_in_a_float16_model():
    x = given("x", "N", 6, 3, 5, dtype=HALF)
    assert fused(affine(by_instance_norm(x.to(FLOAT)), 6, 1, 1).to(HALF)) == ONE_NODE


@pytest.mark.parametrize(
    "normalize",
    [
        lambda x: by_moments(x.reshape(0, 2, -1), -1),
        lambda x: affine(by_moments(x.reshape(0, 2, 3, 4, 5), 2, 3, 4), 2, 3, 1, 1),
        lambda x: by_moments(x.reshape(-1, 60), 1),
        lambda x: op.LayerNormalization(x.reshape(0, 2, 60), np.ones(60)),
    ],
    ids=["flat groups", "scaled while grouped", "batch and groups in one axis", "LayerNorm"],
)
def test_from_mean_and_variance(normalize):
    x = given("x", "N", 6, 4, 5)
    assert fused(affine(op.Reshape(normalize(x), op.Shape(x)), 6, 1, 1)) == ONE_NODE


def test_ort_cpu_gets_instance_normalization_for_the_moments():
    x = given("x", "N", 6, "H", 5)
    left = fused(op.Reshape(by_moments(x.reshape(0, 2, -1), 2), op.Shape(x)), target="ort-cpu")
    assert left["InstanceNormalization"] == 1
    assert "GroupNormalization" not in left


def test_one_channel_to_a_group_is_instance_normalization():
    y = affine(by_moments(given("x", "N", 6, "H", "W"), 2, 3), 6, 1, 1)
    assert fused(y) == {"InstanceNormalization": 1}


def test_a_result_of_another_shape_keeps_a_reshape():
    unit = op.InstanceNormalization(
        given("x", "N", 6, 4, 5).reshape(0, 2, -1), [1.0] * 2, [0.0] * 2
    )
    assert fused(affine(unit.reshape(0, 6, 20), 6, 1)) == ONE_NODE | {"Reshape": 1}


def test_an_affine_on_another_axis_stays_outside():
    left = fused(affine(by_instance_norm(given("x", "N", 4, 2, 4)), 4))
    assert left == ONE_NODE | {"Mul": 1, "Add": 1}


def test_a_value_that_is_read_before_the_affine_ends_the_fusion():
    unit = by_instance_norm(given("x", "N", 4, 2, 4))
    assert fused(affine(unit, 4, 1, 1), unit) == ONE_NODE | {"Mul": 1, "Add": 1}


def near_misses():
    x = given("x", "N", 6, 4, 5)
    yield "whole groups of channels", [by_instance_norm(x, groups=4)]
    yield "over the last axes", [op.Reshape(by_moments(x.reshape(0, 2, 3, 20), 1, 3), op.Shape(x))]
    yield "whole groups", [op.Reshape(by_moments(x.reshape(0, 2, 12, 5), 3), op.Shape(x))]
    inner = op.InstanceNormalization(x.reshape(0, 2, -1), np.ones(2), np.zeros(2))
    yield "between two Reshapes", [op.Reshape(inner, op.Shape(x)), inner]
    wide = given("x", "N", 6, 4, 5, dtype=DOUBLE)
    yield "in double", [op.Reshape(by_moments(wide.reshape(0, 2, -1), 2), op.Shape(wide))]


@pytest.mark.parametrize(("reason", "outputs"), list(near_misses()))
def test_near_misses(reason, outputs):
    declines("fuse-group-norm", reason, *outputs)
