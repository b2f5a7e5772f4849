"""The passes here change the work a hundredfold, so no outcome depends on the machine's load."""

import numpy as np
import pytest

import graphopt
from graphopt import Pass, Target, hookimpl, op, rule
from tests.support import normal, operators, parse

NEGATE = "g (float[S,4] x) => (float[S,4] y) { y = Neg(x) }"
FIRST_ROW = "g (float[S,4] x) => (float[512] y) { all = MatMul(x, w)  y = Gather(all, first) }"


@rule(op.Neg("x"))
def waste(rw, x):
    copies = rw.op.Expand(rw.op.Mul(x, -1), [200, 1, 1])
    return rw.op.ReduceMax(copies, axes=[0], keepdims=0)


class Plugin:
    @hookimpl
    def graphopt_passes(self):
        return [Pass("waste", [waste])]

    @hookimpl
    def graphopt_targets(self):
        return [Target("tunable", tunable=["waste", "hoist-selection"])]


def tuned(model, **options):
    inputs = iter([{"x": normal(4000, 4)}])
    return graphopt.optimize(
        model, tune=True, inputs=inputs, target="tunable", plugins=[Plugin()], **options
    )


def test_a_pass_that_slows_the_model_is_turned_off():
    result = tuned(parse(NEGATE))
    assert operators(result.model) == {"Neg": 1}
    assert result.report.notes[-1].startswith("tuning turned waste off")


def test_a_pass_that_speeds_it_up_is_turned_on():
    result = tuned(parse(FIRST_ROW, w=normal(4, 512), first=np.int64(0)))
    assert result.model.graph.node[0].op_type == "Gather"
    assert result.report.notes[-1].startswith("tuning turned hoist-selection on")


def test_the_result_is_never_slower_than_the_original():
    result = tuned(parse(NEGATE), enable=["waste"])
    assert operators(result.model) == {"Neg": 1}
    assert "left the model as it was" in result.report.notes[-1]


def test_any_pass_can_be_turned_off():
    options = {"plugins": [Pass("waste", [waste])], "inputs": {"x": normal(4000, 4)}}
    result = graphopt.optimize(parse(NEGATE), tune=True, skip="simplify-arithmetic", **options)
    assert any(note.startswith("tuning turned waste off") for note in result.report.notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "ort-cpu"}, "give --inputs"),
        ({"inputs": {"x": normal(1, 4)}, "target": "ort-cpu", "threads": 0}, "--threads"),
    ],
)
def test_bad_usage(options, message):
    with pytest.raises(graphopt.InputError, match=message):
        graphopt.optimize(parse(NEGATE), tune=True, **options)


def test_a_model_with_custom_operators_is_timed_with_their_library():
    extensions = pytest.importorskip("onnxruntime_extensions")
    model = parse(
        """<ir_version: 8, opset_import: ["" : 17, "ai.onnx.contrib" : 1]>
        g (float[S,4] x) => (float[S,4] y, float[S,4] low, float[S,4] high) {
            y = Neg(x)  low, high = ai.onnx.contrib.NegPos(x) }"""
    )
    result = tuned(model, custom_ops=[extensions.get_library_path()])
    assert result.report.notes[-1].startswith("tuning turned waste off")
