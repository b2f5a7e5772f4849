"""Verdicts in the awkward cases: unknown operators, faults that only the whole model shows."""

import numpy as np
import pytest

import graphopt
from graphopt import Pass, op, rule
from graphopt.ort.worker import WORKER
from tests.support import normal, operators, parse

UNKNOWN = """<ir_version: 8, opset_import: ["" : 17, "acme" : 1]>
g (float[N,2,8] x) => (float[N,2,8] y) {
    u = acme.Warp(x)
    c = Conv(u, w)
    y = BatchNormalization(c, p, p, p, p)
}"""


def unknown():
    return parse(UNKNOWN, w=normal(2, 2, 1), p=np.array([0.5, 2], np.float32))


def test_regions_are_checked_around_an_unknown_operator():
    result = graphopt.optimize(unknown())
    assert operators(result.model) == {"Warp": 1, "Conv": 1}
    assert result.report.count("verified") == len(result.report.rewrites)
    assert result.report.model_check.verdict == "unchecked"
    assert "custom operators" in result.report.model_check.reason
    with pytest.raises(graphopt.UncheckedError):
        graphopt.optimize(unknown(), strict=True)


@pytest.mark.parametrize(("allowed", "left"), [(False, 1), (True, 0)])
def test_an_unchecked_rewrite_lands_only_if_allowed(allowed, left):
    @rule(op("Warp", domain="acme")("x"))
    def drop(rw, x):
        return x

    plugins = [Pass("drop", [drop])]
    result = graphopt.optimize(unknown(), plugins=plugins, passes="drop", allow_unchecked=allowed)
    assert [record.verdict for record in result.report.rewrites] == ["unchecked"]
    assert operators(result.model)["Warp"] == left


def test_bisection_takes_back_what_only_the_whole_model_shows(tmp_path):
    # Each side of the rewrite gives zeros, but of another sign, and the division shows it.
    @rule(op.Mul("x", 0))
    def zeros(rw, x):
        return rw.op.Sub(x, x)

    model = parse(
        """g (float[N,4] x) => (y) <float zero = {0}, float one = {1}> {
            a = Identity(x) z = Mul(a, zero) d = Div(one, z) s = Sign(d) y = Identity(s) }"""
    )
    options = {"plugins": [Pass("zeros", [zeros])], "passes": "clean-up,zeros"}
    result = graphopt.optimize(model, reproducers=tmp_path, **options)

    [rejected] = [record for record in result.report.rewrites if record.verdict == "rejected"]
    assert (rejected.rule, rejected.committed) == ("zeros", False)
    assert "whole model" in rejected.reason
    assert operators(result.model) == {"Mul": 1, "Div": 1, "Sign": 1}
    assert result.report.model_check


def test_a_failed_verify_shows_the_output_the_input_and_both_values():
    a = parse("g (float[N,4] x) => (same, y) { same = Exp(x) y = Abs(x) }")
    b = parse("g (float[N,4] x) => (same, y) { same = Exp(x) y = Identity(x) }")
    comparison = graphopt.verify(a, b, inputs={"x": np.ones((1, 4), np.float32)})

    found = comparison.difference
    exposing = found.inputs["x"][found.index]
    assert not comparison
    assert (found.output, float(found.expected), float(found.actual)) == (
        "y",
        pytest.approx(-exposing),
        pytest.approx(exposing),
    )


def test_verify_rejects_a_frozen_batch():
    a = parse("g (float[N,4] x) => (y) { y = Exp(x) }")
    b = parse("g (float[1,4] x) => (y) { y = Exp(x) }")
    assert graphopt.verify(a, b, inputs={"x": normal(1, 4)}).verdict == "rejected"


def test_unseeded_random_models_can_be_compared():
    text = "g (float[N,8] x) => (y) {{ a = RandomNormalLike(x) b = RandomNormalLike(x) y = {} }}"
    original = parse(text.format("Add(a, b)"))
    assert graphopt.verify(original, parse(text.format("Add(b, a)")))
    assert not graphopt.verify(original, parse(text.format("Add(a, a)")))


def test_sizes_are_found_for_a_model_that_takes_few():
    model = parse(
        """g (float[N,L] x, float[M,S] past, float[K,T] mask) => (y) <int64[3] to = {0, -1, 32}> {
            both = Concat<axis = 1>(past, x) m = Mul(both, mask) r = Reshape(x, to)
            a = ReduceMax(r) y = Add(m, a) }"""
    )
    comparison = graphopt.verify(model, model)
    assert comparison
    assert len(comparison.shapes) > 1


def test_inputs_that_the_model_refuses_are_an_input_error():
    model = parse("g (float[N] x) => (y) <int64[2] to = {2, 3}> { y = Reshape(x, to) }")
    with pytest.raises(graphopt.InputError, match="does not run on the given inputs"):
        graphopt.optimize(model, inputs={"x": normal(5)})


def test_a_dead_worker_is_replaced():
    model = parse("g (float[N] x) => (y) { y = Exp(x) }")
    process = WORKER.start()
    process.kill()
    process.wait()
    assert graphopt.verify(model, model)


@pytest.mark.parametrize(("alpha", "verdict"), [(1.0, "verified"), (1.00002, "rejected")])
def test_a_kernels_order_of_summing_is_told_from_a_wrong_rewrite(alpha, verdict, tmp_path):
    # Gemm sums onto its bias, so over a long axis it is many ulps from MatMul and Add.
    @rule(op.Add(op.MatMul("x", "weight"), "bias"))
    def gemm(rw, x, weight, bias):
        return rw.op.Gemm(x, weight, bias, alpha=alpha)

    model = parse(
        "g (float[N,9216] x) => (y) { m = MatMul(x, w) y = Add(m, b) }",
        w=normal(9216, 8) * 1e-3,
        b=normal(8) * 10,
    )
    options = {"plugins": [Pass("gemm", [gemm])], "passes": "gemm", "reproducers": tmp_path}
    report = graphopt.optimize(model, **options).report
    assert [record.verdict for record in report.rewrites] == [verdict]
    assert report.model_check


def test_a_model_with_a_value_that_has_no_shape_is_still_checked():
    model = parse(
        """g (float[N,4] x) => (y) <int64 first = {0}> {
            rows = SplitToSequence(x) same = Identity(rows) row = SequenceAt(same, first)
            copy = Identity(row) y = Relu(copy) }"""
    )
    result = graphopt.optimize(model, passes="clean-up", strict=True)
    assert "Identity" not in operators(result.model)
    assert result.report.model_check.verdict == "verified"
