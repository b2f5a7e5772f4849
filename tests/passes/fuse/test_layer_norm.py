import numpy as np
import pytest

import graphopt
from tests.passes.fuse.formulas import DOUBLE, FLOAT, HALF, declines, fused, given, model, named, op
from tests.support import normal

X = given("x", "N", "L", 8)
SCALE, BIAS = normal(8, seed=1), normal(8, seed=2)
EPSILON = 1e-3


def standardized(x, *axes):
    centred = x - x.mean(*axes)
    return centred / op.Sqrt((centred**2).mean(*axes) + EPSILON)


def over_rms(x, *axes):
    return x * op.Reciprocal(op.Sqrt((x**2).mean(*axes) + EPSILON))


def as_tensorflow(x):
    mean = x.mean(2)
    centred = x - mean
    factor = op.Reciprocal(op.Sqrt((centred * centred).mean(2) + EPSILON)) * SCALE
    return x * factor + (BIAS - mean * factor)


def as_flax(x):
    mean, square = (op.ReduceSum(each, [2], keepdims=0) * 0.125 for each in (x, x * x))
    variance = op.Unsqueeze(op.Max(0.0, square - mean * mean), [2])
    return (x - op.Unsqueeze(mean, [2])) * ((variance + EPSILON) ** -0.5 * SCALE) + BIAS


def reordered(x):
    centred = x - x.mean(-1)
    return BIAS + SCALE * (1.0 / (EPSILON + (centred * centred).mean(2)) ** 0.5 * centred)


@pytest.mark.parametrize(
    "y",
    named(
        torch=standardized(X, -1) * SCALE + BIAS,
        tensorflow=as_tensorflow(X),
        flax=as_flax(X),
        reordered=reordered(X),
        no_affine=standardized(X, 2),
        two_axes=standardized(given("x", "N", 3, 8), 1, 2) * SCALE + normal(3, 8),
        parameters_are_inputs=standardized(X, -1) * given("scale", 8) + given("bias", 8),
        half=standardized(given("x", "N", 8, dtype=HALF), -1) * SCALE + BIAS,
        single_core=standardized(given("x", "N", 8, dtype=HALF).to(FLOAT), 1).to(HALF) * SCALE,
    ),
)
def test_layer_norm(y):
    assert fused(y) == {"LayerNormalization": 1}


@pytest.mark.parametrize(
    "y",
    named(
        llama=SCALE * over_rms(X, -1),
        divided=X / op.Sqrt((X * X).mean(2) + EPSILON) * SCALE,
        summed=X * (op.ReduceSumSquare(X, [-1]) / 8.0 + EPSILON) ** -0.5,
        scale_is_input=over_rms(X, -1) * given("scale", 8),
        single_core=SCALE * over_rms(given("x", "N", 8, dtype=HALF).to(FLOAT), -1).to(HALF),
    ),
)
def test_rms_norm(y):
    assert fused(y) == {"RMSNormalization": 1}


def test_rms_norm_has_no_bias():
    assert fused(over_rms(X, -1) * SCALE + BIAS) == {"RMSNormalization": 1, "Add": 1}


def test_a_scale_on_another_axis_stays_outside():
    y = standardized(given("x", "N", 8, 8), -1) * normal(8, 1)
    assert fused(y) == {"LayerNormalization": 1, "Mul": 1}


def near_misses():
    square = given("x", 8, 8, 8)
    centred = X - X.mean(-1)
    variance = (centred**2).mean(-1)
    deviation = op.Sqrt(variance + EPSILON)
    rms = op.Sqrt((X**2).mean(-1) + EPSILON)
    no_variance, no_square = "not that of a variance", "not that of a mean square"
    return [
        ("layer", no_variance, [standardized(square, 1)]),
        ("rms", no_square, [over_rms(square, 1)]),
        ("rms", no_square, [square / op.Sqrt((square**2).mean(2, keepdims=0) + EPSILON)]),
        ("layer", no_variance, [centred / (op.Sqrt(variance) + EPSILON)]),
        ("layer", no_variance, [centred / op.Sqrt(variance * (8 / 7) + EPSILON)]),
        ("rms", no_square, [X / op.Sqrt((X**4).mean(-1) + EPSILON)]),
        ("rms", no_square, [X / op.Sqrt((X**2).mean(-1) + np.linspace(0.1, 1, 8))]),
        ("rms", no_square, [given("other", "N", "L", 8) / rms]),
        ("layer", "used elsewhere", [centred / deviation, centred]),
        ("rms", no_square, [centred / deviation, centred]),
        ("rms", "used elsewhere", [X / rms, rms]),
        ("layer", "in double", [standardized(given("x", "N", 8, dtype=DOUBLE), -1)]),
    ]


@pytest.mark.parametrize(("kind", "reason", "outputs"), near_misses())
def test_near_misses(kind, reason, outputs):
    declines(f"fuse-{kind}-norm", reason, *outputs)


def test_a_mean_over_another_axis_is_not_part_of_the_norm():
    x = given("x", "N", 8, 8)
    assert fused(over_rms(x - x.mean(1), 2)) == {"ReduceMean": 1, "Sub": 1, "RMSNormalization": 1}


def test_hints_count_the_patterns():
    y = over_rms(op.Sin(over_rms(X, -1)), -1)
    (hint,) = graphopt.optimize(model(y, opset=18)).report.hints
    assert hint.message == "2 RMSNorm patterns found; `--opset 23` fuses them"
    assert hint.opset == 23
