"""No budget is met for lack of evidence."""

from pathlib import Path

import numpy as np
import pytest

import graphopt
from graphopt import cli
from graphopt.report.lossy import accuracy_sentence
from tests.support import normal, parse, run

CASES = Path(__file__).parent / "cases"
FEEDS = {"x": normal(200, 8)}


def model(outputs, body, gain=1.0):
    header = '<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 3]>'
    return parse(
        f"{header} g (float[N,8] x) => ({outputs}) {{ h = Mul(x, gain) {body} }}",
        gain=np.float32([gain] + [1] * 7),
        far=np.float32(1e3),
        zero=np.float32(0),
    )


_LABELS = "ArgMax <axis = 1, keepdims = 0> (h)"


@pytest.mark.parametrize(
    ("outputs", "body"),
    [
        ("int64[N] y", f"y = {_LABELS}"),
        ("bool[N,8] y", "y = Greater(h, x)"),
        ("string[N] y", f"k = {_LABELS} y = Cast <to = 8> (k)"),
        ("seq(int64[N]) y", f"k = {_LABELS} y = SequenceConstruct(k, k)"),
    ],
)
def test_labels_are_bounded_where_no_float_is(outputs, body):
    a, b = model(outputs, body), model(outputs, body, 2)
    assert "short of 99.00%" in graphopt.verify(a, b, inputs=FEEDS, min_sqnr=60).reason
    assert graphopt.verify(a, b, inputs=FEEDS, min_agreement=0.8)


@pytest.mark.parametrize(
    ("outputs", "body"),
    [
        ("float[N,8] y", "y = Identity(h)"),
        (
            "seq(map(int64, float)) y",
            "y = ai.onnx.ml.ZipMap <classlabels_int64s = [7, 6, 5, 4, 3, 2, 1, 0]> (h)",
        ),
    ],
)
def test_agreement_of_scores_is_that_of_their_top_class(outputs, body):
    x = FEEDS["x"]
    share = np.mean(x.argmax(1) == (x * np.float32([2] + [1] * 7)).argmax(1))
    a, b = model(outputs, body), model(outputs, body, 2)
    assert graphopt.verify(a, b, inputs=FEEDS, min_agreement=share)
    assert not graphopt.verify(a, b, inputs=FEEDS, min_agreement=share + 0.001)


def test_labels_beside_a_float_are_bounded_on_request():
    a, b = (model("float[N,8] h, int64[N] y", f"y = {_LABELS}", gain) for gain in (1, 2))
    assert "--min-agreement" in graphopt.verify(a, b, inputs=FEEDS, min_sqnr=5).notes[0]
    assert not graphopt.verify(a, b, inputs=FEEDS, min_sqnr=5, min_agreement={"y": 0.99})
    assert not graphopt.verify(a, b, inputs=FEEDS, min_sqnr={"*": 5, "y": 5})


def test_selections_of_other_lengths_do_not_agree():
    body = "m = Greater(h, x) y = NonZero(m)"
    a, b = (model("int64[2,M] y", body, gain) for gain in (1, 2))
    assert graphopt.verify(a, b, inputs=FEEDS, min_agreement=0.1).verdict == "rejected"


@pytest.mark.parametrize("budget", [{"max_kl": 0.01}, {"min_agreement": 0.99}])
def test_a_limit_on_classes_does_not_cover_a_single_score(budget):
    a, b = (model("float[N,1] y", "y = ReduceMax <axes = [1]> (h)", gain) for gain in (1, 9))
    assert "short of 20 dB" in graphopt.verify(a, b, inputs=FEEDS, **budget).reason


@pytest.mark.parametrize(
    ("outputs", "body"),
    [
        ("float[N,8] y", "d = Sub(h, far) y = Sqrt(d)"),
        ("float[N,8] x2, int64[2,M] y", "x2 = Neg(x) m = Greater(h, far) y = NonZero(m)"),
    ],
)
@pytest.mark.parametrize("budget", [{"min_sqnr": 20}, {"max_kl": 0.1}])
def test_nan_and_empty_outputs_are_no_agreement(outputs, body, budget):
    found = graphopt.verify(model(outputs, body), model(outputs, body, 2), inputs=FEEDS, **budget)
    assert (found.verdict, found.accuracy.is_met) == ("unchecked", False)
    assert "'y' is empty or NaN" in found.reason


def test_a_lossy_run_with_nothing_to_compare_needs_allow_unchecked():
    blind = parse(
        "g (float[N,64] x) => (float[N,64] y) { h = MatMul(x, w) d = Sub(h, far) y = Sqrt(d) }",
        w=normal(64, 64),
        far=np.float32(1e3),
    )
    options = {"int4": True, "calibration": {"x": normal(8, 64)}}
    with pytest.raises(graphopt.UncheckedError, match="empty or NaN"):
        graphopt.optimize(blind, **options)
    report = graphopt.optimize(blind, allow_unchecked=True, **options).report
    assert {each.verdict for each in report.rewrites if each.pass_name == "int4"} == {"unchecked"}


@pytest.mark.parametrize(
    ("condition", "reason"),
    [("Less(s, zero)", "in a branch that no sample takes"), ("IsNaN(s)", "no input runs")],
)
def test_verify_does_not_pass_a_branch_that_no_sample_takes(condition, reason):
    def branching(operator):
        return model(
            "float[N,8] y",
            f"""s = ReduceMin <keepdims = 0> (x) c = {condition}
            y = If (c) <then_branch = rare () => (float[N,8] p) {{ p = {operator}(h) }},
                        else_branch = usual () => (float[N,8] q) {{ q = Tanh(h) }}>""",
        )

    options = {"inputs": {"x": abs(FEEDS["x"])}, "min_sqnr": 20}
    found = graphopt.verify(branching("Identity"), branching("Cos"), **options)
    assert found.verdict == "unchecked"
    assert reason in found.reason
    assert graphopt.verify(branching("Sin"), branching("Sin"), **options)


def test_labels_that_weights_would_change_are_refused():
    with pytest.raises(graphopt.CheckError):
        graphopt.optimize(CASES / "labels_only_int4.onnxtxt", int4=True, min_sqnr=60, strict=True)


def test_a_mask_keeps_its_elements():
    path, samples = CASES / "lossy_only_mask.onnxtxt", CASES / "lossy_only_mask.npz"
    result = graphopt.optimize(path, int4=True, min_sqnr=90, strict=True, calibration=samples)
    feeds, exact = dict(np.load(samples)), graphopt.optimize(path, passes=[]).model
    assert np.mean(run(result.model, feeds)[0] == run(exact, feeds)[0]) >= 0.99
    assert "the budget of 99% agreement is met" in accuracy_sentence(result.report.accuracy)


@pytest.mark.parametrize(
    ("options", "method", "said"),
    [
        ({"calibration": {"x": normal(8, 64)}}, "measured", "on 2 held-out samples."),
        ({"inputs": {"x": normal(8, 64)}}, "measured", "on 2 held-out samples."),
        ({"inputs": {"x": normal(1, 64)}}, "sampled", "too few"),
        ({}, "sampled", "not measured on real data"),
    ],
)
def test_only_unseen_real_samples_make_a_rewrite_measured(options, method, said):
    dense = parse("g (float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    report = graphopt.optimize(dense, int8="weights", strict=True, **options).report
    assert {each.method for each in report.rewrites if each.pass_name == "int8"} == {method}
    assert said in accuracy_sentence(report.accuracy)


@pytest.mark.parametrize(
    ("gate", "said"),
    [("min-agreement = 0.5", ""), ("min-agreement = 1", "short of"), ("min-sqnr = 9", "no output")],
)
def test_gates_on_labels(gate, said, tmp_path, capsys):
    (config := tmp_path / "graphopt.toml").write_text(
        f"""int4 = true
        min-agreement = 0.8
        inputs = '{CASES / "lossy_only_mask.npz"}'
        gates.{gate}
        models = [{{model = '{CASES / "lossy_only_mask.onnxtxt"}', output = "b.onnx"}}]"""
    )
    assert cli.run(["build", "--config", str(config)]) == bool(said)
    assert said in "".join(capsys.readouterr())


@pytest.mark.parametrize("form", [{"float16": True, "target": "ort-cuda"}, {"int8": "dynamic"}])
def test_arithmetic_on_floats_of_unknown_range_needs_real_samples(form):
    dense = parse("g (float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    with pytest.raises(graphopt.UncheckedError, match="range of the input 'x'"):
        graphopt.optimize(dense, **form)
    report = graphopt.optimize(dense, allow_unchecked=True, **form).report
    assert {each.verdict for each in report.rewrites if each.pass_name in form} == {"unchecked"}


def test_token_ids_have_a_known_range_and_are_still_not_real_data():
    embedded = parse(
        "g (int64[N] ids) => (float[N,64] y) { e = Gather(table, ids) y = MatMul(e, w) }",
        table=normal(32, 64),
        w=normal(64, 64),
    )
    accuracy = graphopt.optimize(
        embedded, float16=True, target="ort-cuda", strict=True
    ).report.accuracy
    assert "float16" in [layer.form for layer in accuracy.layers]
    assert "not measured on real data" in accuracy_sentence(accuracy)
