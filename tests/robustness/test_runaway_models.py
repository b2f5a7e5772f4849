"""Tiny models that would exhaust the machine, or crash ONNX Runtime, if they were run."""

import platform
import sys

import pytest

import graphopt
from tests.support import operators, parse

HUGE = "<int64[2] size = {10000000, 10000000}, int64 zero = {0}, int64 one = {1}>"


def optimize_around(body, weights=HUGE):
    """The no-op after `body` must still go, while the whole model is reported as unchecked."""
    model = parse(f"""g (float[2] x) => (float[2] y, float[2] z) {weights} {{
        {body} y = Add(x, r) i = Identity(x) z = Relu(i) }}""")
    result = graphopt.optimize(model)
    assert "Identity" not in [node.op_type for node in result.model.graph.node]
    assert result.report.model_check.verdict == "unchecked"
    assert not result.report.problems
    assert result.model.ByteSize() < 2 * model.ByteSize()
    return result


@pytest.mark.skipif(sys.platform != "linux", reason="memory is capped on Linux only")
@pytest.mark.parametrize(
    "body",
    [
        "h = ConstantOfShape(size) r = ReduceSum(h)",
        "n = ReduceProd<keepdims=0>(size) h = Range(zero, n, one) m = ReduceMax(h) r = Cast<to=1>(m)",  # noqa: E501
    ],
)
def test_a_huge_tensor(body):
    assert "out of memory" in optimize_around(body).report.model_check.reason


def test_an_endless_loop(monkeypatch):
    graphopt.optimize(parse("g (float x) => (float y) { y = Neg(x) }"))  # starts the worker
    monkeypatch.setenv("GRAPHOPT_TIME_LIMIT", "4")
    result = optimize_around(
        """r = Loop("", yes, start) <body = b (int64 n, bool c, float[2] v) => (bool d, float[2] w) {
            d = Or(c, c) w = Sin(v) }>""",  # noqa: E501
        "<bool yes = {1}, float[2] start = {1, 2}>",
    )
    assert "more than 4 s" in result.report.model_check.reason
    assert operators(result.model)["Loop"] == 1


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="only x86 traps on it")
def test_a_crash_in_onnx_runtime():
    result = optimize_around(
        "q = Div(least, minus) r = Cast<to=1>(q)",
        "<int32[1] least = {-2147483648}, int32[1] minus = {-1}>",
    )
    assert "crashed" in result.report.model_check.reason
