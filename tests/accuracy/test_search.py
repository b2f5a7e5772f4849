"""The search, on forms whose errors are known exactly."""

import logging
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import graphopt
from graphopt import Pass, op, rule
from graphopt.toolkit import Candidate, Form, Search, form_rule
from tests.support import normal, operators, parse, run

COUNT = 12


def lanes():
    """Each of its Abs nodes makes one column of the output."""
    body = " ".join(f"a{at} = Abs(x{at})" for at in range(COUNT))
    split, joined = (", ".join(f"{stem}{at}" for at in range(COUNT)) for stem in "xa")
    return parse(
        f"""g (float[N,{COUNT}] x) => (float[N,{COUNT}] y) {{
            {split} = Split <axis = 1> (x) {body} y = Concat <axis = 1> ({joined}) }}"""
    )


@rule(op.Abs("x"))
def drop_abs(rw, x):
    return x


def positive(count):
    return [{"x": 1 + np.abs(normal(4, COUNT, seed=seed))} for seed in range(count)]


def optimize(model, lossy, samples, **options):
    options = {"plugins": [lossy], "passes": [lossy.name], "min_sqnr": 30, "strict": True} | options
    result = graphopt.optimize(model, calibration=samples, **options)
    assert graphopt.verify(model, result.model, inputs=samples, min_sqnr=options["min_sqnr"])
    return result


@pytest.mark.parametrize("culprit", [0, 7])
def test_a_culprit_that_the_measured_sample_hides_is_found_by_trials(culprit):
    samples = positive(8)
    samples[1]["x"][:, culprit] *= -1
    result = optimize(lanes(), Pass("drop", [drop_abs], lossy=True), samples)
    forms = [layer.form for layer in result.report.accuracy.layers]
    assert forms == ["float" if at == culprit else "drop" for at in range(COUNT)]


def test_after_a_miss_on_unseen_samples_more_stays_in_float():
    samples = positive(8)
    for unseen in (3, 7):
        samples[unseen]["x"][:, 5] *= -1
    result = optimize(lanes(), Pass("drop", [drop_abs], lossy=True), samples)
    assert operators(result.model)["Abs"] == 1
    assert (result.report.accuracy.source, result.report.accuracy.samples) == ("held-out", 1)


class Louder(Form):
    """It builds with twice the error of its drafts, as if the file were rounded otherwise."""

    def __init__(self, rw):
        super().__init__(rw, "louder")
        self.candidates = {n: Candidate("louder", [n]) for n in rw.graph if n.op_type == "Abs"}
        self.factor = 1.04

    def draft(self, items):
        return {node.outputs[0]: self.rw.op.Mul(node.inputs[0], self.factor) for node in items}

    def build(self, items):
        self.factor = 1.08
        return super().build(items)


def test_a_file_that_misses_the_budget_is_made_again():
    @form_rule
    def louder(rw):
        yield Louder(rw)

    ones = {"x": np.ones((1, COUNT), np.float32)}
    result = optimize(lanes(), Pass("louder", [louder], lossy=True), [ones] * 4)
    assert operators(result.model)["Mul"] == result.report.count("verified") > 0
    assert len(result.report.accuracy.layers) == COUNT


def test_a_plugin_that_changes_arithmetic_needs_real_samples():
    with pytest.raises(graphopt.UncheckedError, match="the pass drop converts arithmetic"):
        optimize(lanes(), Pass("drop", [drop_abs], lossy=True), None)


@pytest.mark.parametrize(
    ("budget", "forms"), [(15, ["12 bits"] * 2), (30, ["16 bits", "12 bits"]), (55, None)]
)
def test_the_form_in_the_docs_spends_its_budget(budget, forms):
    page = (Path(__file__).parents[2] / "docs" / "precision.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], names := {})
    model = parse(
        "g (float[N,8] x) => (float[N,8] y) { a = MatMul(x, w) b = MatMul(x, v) y = Add(a, b) }",
        w=normal(8, 8),
        v=normal(8, 8, seed=1) / 20,
    )
    samples = [{"x": normal(16, 8, seed=seed)} for seed in range(8)]
    result = optimize(model, names["graphopt_passes"]()[0], samples, min_sqnr=budget)
    assert [it.form for it in result.report.accuracy.layers] == (forms or ["float", "16 bits"])
    assert not np.array_equal(run(model, samples[0]), run(result.model, samples[0]))


def test_a_layer_is_measured_on_what_follows_it_as_on_the_whole_model(monkeypatch):
    """Sizes, a shortcut and an output come from before the layers."""
    model = parse(
        """g (float[N,8,H,W] x) => (float[N,8,A,B] y, float[N,8,H,W] early) {
            early = Relu(x) size = Shape <start = 2> (early) a = Conv(early, u) b = Add(a, x)
            c = Conv(b, v) lead = Shape <end = 2> (c) twice = Add(size, size)
            sizes = Concat <axis = 0> (lead, twice) y = Resize(c, , , sizes) }""",
        u=normal(8, 8, 1, 1),
        v=normal(8, 8, 1, 1, seed=1),
    )
    samples = [{"x": normal(1, 8, 4, 4 + at % 3, seed=at)} for at in range(12)]

    def sensitivities():
        result = graphopt.optimize(model, int8="static", calibration=samples, strict=True)
        return [layer.sqnr for layer in result.report.accuracy.layers]

    quickly = sensitivities()
    monkeypatch.setattr("graphopt.accuracy.trials.Trials.following", lambda *_: None)
    assert len(quickly) == 2 and quickly == pytest.approx(sensitivities(), abs=0.1)


@pytest.mark.parametrize(("pooled", "runs"), [(sum, 8 + 12 + 3), (max, 8 + 12 + 12)])
def test_both_halves_of_a_group_run_unless_shares_add_up(pooled, runs):
    """There are 8 groups, and 12 splits."""
    shares, measured = {item: 1 + item % 5 / 10 for item in range(64)}, []

    class Known:
        def score(self, replace, _):
            measured.append(replace)
            share = np.array([pooled(map(shares.get, replace))])
            return SimpleNamespace(
                shares=lambda: share, accuracy=lambda *_: SimpleNamespace(worst=None)
            )

    search = Search(Known(), list(shares), dict.fromkeys, dict.fromkeys)
    search.measure([0], 32)
    assert len(measured) == runs
    assert pooled is max or search.predicted(shares) == pytest.approx(sum(shares.values()))


def deep_network():
    layers = " ".join(f"a{n} = MatMul(x{n}, w{n}) x{n + 1} = Add(a{n}, x{n})" for n in range(4))
    weights = {f"w{n}": normal(96, 96, seed=n) / 10 for n in range(4)}
    return parse(f"g (float[N,96] x0) => (float[N,96] x4) {{ {layers} }}", **weights)


def test_a_large_model_is_fitted_in_groups_as_a_small_one_is_at_once(monkeypatch, caplog):
    samples = [{"x0": normal(64, 96, seed=at)} for at in range(12)]

    def written():
        result = graphopt.optimize(
            deep_network(), int4=True, target="ort-cpu", calibration=samples, min_sqnr=15
        )
        return result.model.SerializeToString()

    at_once = written()
    monkeypatch.setattr("graphopt_passes.precision.int4.matrices._BYTES_OF_PRODUCTS", 1)
    monkeypatch.setattr("graphopt.accuracy.trials._WORTH_SKIPPING_BYTES", 1)
    monkeypatch.setattr("graphopt.accuracy.trials._MOST_PACKED_BYTES", 1)
    with caplog.at_level(logging.INFO, "graphopt"):
        assert written() == at_once
    groups = (each.progress for each in caplog.records if each.msg == "fitting groups of layers")
    assert max(groups) == (4, 4)


def test_a_trial_that_clearly_misses_ends_early(caplog):
    samples = [{"x0": normal(8, 96, seed=at)} for at in range(32)]
    with caplog.at_level(logging.INFO, "graphopt"):
        result = graphopt.optimize(deep_network(), int4=True, calibration=samples, min_sqnr=40)
    assert [each.progress for each in caplog.records if each.msg == "trial 1"] == [(0, 6)]
    assert result.report.accuracy.is_met


def test_layers_are_checked_behind_a_resize_whose_sizes_were_captured_earlier():
    model = parse(
        """g (float[N,8,H,W] x) => (float[N,8,A,B] y) {
            size = Shape <start = 2> (x) twice = Add(size, size)
            lead = Shape <end = 2> (x) sizes = Concat <axis = 0> (lead, twice)
            r = Resize(x, , , sizes) a = Conv(r, u) t = Tanh(a)
            front = Shape <end = 2> (t) again = Concat <axis = 0> (front, size)
            s = Resize(t, , , again) y = Conv(s, v) }""",
        u=normal(8, 8, 1, 1) / 4,
        v=normal(8, 8, 1, 1, seed=1),
    )
    samples = [{"x": normal(1, 8, 4, 4, seed=at)} for at in range(8)]
    options = {"int8": "weights", "passes": ["int8"], "calibration": samples, "strict": True}
    layers = graphopt.optimize(model, **options).report.accuracy.layers
    assert [layer.form for layer in layers] == ["weights"] * 2
