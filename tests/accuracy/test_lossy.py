import numpy as np
import pytest

import graphopt
from graphopt import Pass, Phase, Rewrite, const, op, rule
from tests.support import normal, operators, parse, random_feeds

WEIGHT = normal(32, 32) * np.geomspace(0.2, 5, 32, dtype=np.float32)


def product(weight=WEIGHT):
    return parse("net (float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }", w=weight)


def rounding_plugin(axis=1, stretch=1.0, levels=127):
    @rule(op.MatMul("x", const("weight"), name="node"))
    def round_weight(rw, x, weight, node):
        steps = np.abs(weight).max(0) / levels
        stored = np.rint(weight / steps).astype(np.int8)
        y = rw.op.MatMul(x, rw.op.DequantizeLinear(stored, steps * stretch, axis=axis))
        return Rewrite({node.outputs[0]: y}, error=float(np.sqrt(np.mean(steps**2) / 12 * 32)))

    class Plugin:
        @graphopt.hookimpl
        def graphopt_passes(self):
            return [Pass("round", [round_weight], phase=Phase.QUANTIZE)]

    return Plugin()


def optimize(plugin, tmp_path, **options):
    model = product()
    inputs = [random_feeds(model, seed=seed) for seed in range(4)]
    return graphopt.optimize(
        model, plugins=[plugin], inputs=inputs, reproducers=tmp_path, **options
    )


def test_a_rewrite_within_its_prediction_lands(tmp_path):
    result = optimize(rounding_plugin(), tmp_path, min_sqnr=30)
    assert operators(result.model)["DequantizeLinear"] == 1
    assert 40 < result.report.to_dict()["accuracy"]["outputs"][0]["sqnr"] < 50


@pytest.mark.parametrize("fault", [{"axis": 0}, {"stretch": 1.05}])
def test_a_wrong_axis_or_scale_is_rejected_whatever_the_budget(fault, tmp_path):
    result = optimize(rounding_plugin(**fault), tmp_path, min_sqnr=-50)
    [record] = result.report.rewrites
    assert record.verdict == "rejected" and record.reproducer
    assert not operators(result.model)["DequantizeLinear"]


def test_without_a_budget_nothing_lossy_lands(tmp_path):
    assert optimize(rounding_plugin(), tmp_path).report.count("rejected") == 1


def test_a_right_prediction_does_not_excuse_a_missed_budget(tmp_path):
    with pytest.raises(graphopt.CheckError, match=r"'y' reaches 1\d\.\d dB, short of 30 dB"):
        optimize(rounding_plugin(levels=5), tmp_path, min_sqnr=30)


def test_a_lossy_pass_that_crashes_does_not_pass_for_one_that_met_the_budget(tmp_path):
    with pytest.raises(graphopt.CheckError, match="pass round raised TypeError"):
        optimize(rounding_plugin(levels=None), tmp_path, min_sqnr=30)


def test_verify_holds_any_pair_to_a_budget():
    louder = product(WEIGHT * 1.01)
    comparison = graphopt.verify(product(), louder, min_sqnr=39)
    assert comparison and comparison.accuracy.outputs[0].sqnr == pytest.approx(40, abs=0.01)
    assert graphopt.verify(product(), louder, min_sqnr=41).verdict == "rejected"


def test_verify_rejects_a_model_that_fails_to_run():
    broken = parse(
        "net (float[N,32] x) => (float[N,32] y) <int64[2] s = {7, 999}> { y = Reshape(x, s) }"
    )
    assert graphopt.verify(product(), broken, min_sqnr=20).verdict == "rejected"


def test_verify_does_not_pass_integers_that_no_budget_bounds():
    a, b = (
        parse(f"net (float[N,9] x) => (int64[N,1] y) {{ y = {name}<axis=1>(x) }}")
        for name in ("ArgMax", "ArgMin")
    )
    assert graphopt.verify(a, b, min_sqnr=20).verdict == "rejected"
