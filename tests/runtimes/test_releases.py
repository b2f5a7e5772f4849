"""`--ort-version`. Under `make test-old-runtime`, the results run in ONNX Runtime 1.17 too."""

import os

import numpy as np
import pytest

import graphopt
from tests.support import normal, operators, parse

OLD_PYTHON = os.environ.get("GRAPHOPT_OLD_PYTHON")
IN_THE_OLDEST = [f"onnxruntime={OLD_PYTHON}"] if OLD_PYTHON else []


def encoder(opset=17):
    return parse(
        """g (int64[N,8] ids) => (float[N,8,64] y) <int64[4] heads = {0, 8, 2, 32},
            int64[3] whole = {0, 8, 64}> {
        x = Gather(table, ids) p = MatMul(x, w) r = Reshape(p, heads)
        q = Transpose<perm=[0,2,1,3]>(r) k = Transpose<perm=[0,2,3,1]>(r)
        s = MatMul(q, k) a = Softmax(s) c = MatMul(a, q)
        t = Transpose<perm=[0,2,1,3]>(c) m = Reshape(t, whole) y = MatMul(m, v) }""",
        opset=opset,
        table=normal(50, 64),
        w=normal(64, 64) / 20,
        v=normal(64, 64, seed=1),
    )


SAMPLES = [{"ids": np.random.default_rng(n).integers(50, size=(2, 8))} for n in range(8)]


def test_the_report_names_the_first_release_that_loads_the_result():
    assert graphopt.optimize(encoder()).report.oldest_onnxruntime == "1.17"
    assert graphopt.optimize(encoder(), target="ort-cpu").report.oldest_onnxruntime == "1.23"
    report = graphopt.optimize(encoder(), target="ort-cpu", int4=True, opset=17, min_sqnr=10).report
    assert report.oldest_onnxruntime == "1.23"  # The table's look-up, and not the opset.


@pytest.mark.parametrize("opset", [17, 23])
@pytest.mark.parametrize("form", [{}, {"int8": "auto"}, {"int4": True}, {"float16": True}])
def test_a_result_is_held_to_the_release(opset, form):
    budget = {"calibration": SAMPLES, "min_sqnr": 10} if form else {}
    settings = {"target": "ort-cpu", "ort_version": "1.17", "runtimes": IN_THE_OLDEST}
    result = graphopt.optimize(encoder(opset), strict=True, **settings, **form, **budget)
    assert result.report.oldest_onnxruntime == "1.17" and result.model.ir_version <= 9
    assert len(result.report.runtimes) == len(IN_THE_OLDEST) and all(result.report.runtimes)
    assert not [hint for hint in result.report.hints if hint.opset]
    assert not form or result.model.ByteSize() < 0.7 * encoder().ByteSize()


@pytest.mark.skipif(not OLD_PYTHON, reason="needs ONNX Runtime 1.17")
def test_an_older_runtime_implies_its_version():
    result = graphopt.optimize(encoder(), target="ort-cpu", runtimes=IN_THE_OLDEST, strict=True)
    assert result.report.runtimes[0].version.startswith("1.17")
    assert "Attention" not in operators(result.model)


def test_an_operator_that_the_release_only_expands_is_not_written():
    model = parse(
        """g (float[N,8] x) => (y) <float root = {1.4142135}, float one = {1}, float half = {0.5}> {
        a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half) }""",
        opset=20,
    )
    old, new = (graphopt.optimize(model, ort_version=each).model for each in ("1.17", "1.18"))
    assert "Gelu" not in operators(old) and "Gelu" in operators(new)


def test_the_opset_is_one_at_which_the_release_has_the_kernels():
    model = parse("g (float[1,1,4,4] x) => (y) { y = LpNormalization(x) }", opset=22)
    assert graphopt.optimize(model).report.oldest_onnxruntime == "1.25"
    assert graphopt.optimize(model, ort_version="1.21.1").report.after.opset == 21


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ort_version": "1.16"}, "1.17 or later"),
        ({"ort_version": "new"}, "write X.Y"),
        ({"ort_version": 1.2}, "1.20"),
        ({"ort_version": "1.17", "opset": 21}, "opsets up to 20"),
        ({"ort_version": "1.17", "int4": True}, "another precision"),
    ],
)
def test_what_no_release_can_serve_is_refused(options, message):
    with pytest.raises(graphopt.InputError, match=message):
        graphopt.optimize(encoder(), **options)


def test_what_the_model_came_with_is_named():
    model = parse("g (int8[3] x) => (int8[3] y) { y = Max(x, x) }", opset=17)
    need = graphopt.optimize(model, passes=[]).report.oldest_onnxruntime
    with pytest.raises(graphopt.InputError, match=rf"Max-13 input0=int8.*--ort-version {need}"):
        graphopt.optimize(model, passes=[], ort_version="1.17")
