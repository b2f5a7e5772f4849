import numpy as np
import onnx
import pytest

import graphopt
from graphopt import cli
from tests.support import operators, parse

_PAIRS = """g (float[1,4] x) => (float[1,4] y, float[1,4] z) {
    q1 = QuantizeLinear(x, s, zero) d1 = DequantizeLinear(q1, s, zero) y = Relu(d1)
    q2 = QuantizeLinear(x, s, zero) d2 = DequantizeLinear(q2, s, zero) z = Sigmoid(d2)
}"""


@pytest.mark.parametrize(("target", "pairs"), [("tensorrt", 2), ("portable", 1)])
def test_each_consumer_keeps_its_own_pair(target, pairs):
    model = parse(_PAIRS, s=np.float32(0.05), zero=np.int8(0))
    counts = operators(graphopt.optimize(model, target=target, strict=True).model)
    assert counts["QuantizeLinear"] == counts["DequantizeLinear"] == pairs


@pytest.mark.parametrize(
    ("graph", "opset", "named"),
    [
        ("g (float[2,3,3] x) => (float[2] y) { y = Det(x) }", 17, "no Det"),
        ("g (int16[3] x) => (int16[3] y) { y = Abs(x) }", 17, "Abs does not take the type int16"),
        ("g (float[3] x) => (float[3] y) { y = Relu(x) }", 25, "add --opset 24"),
        (
            """g (float[3,3] x, bool c) => (float y) { y = If(c) <
                then_branch = a () => (float p) { p = Det(x) },
                else_branch = b () => (float q) { q = ReduceMax <keepdims = 0> (x) }> }""",
            17,
            "no Det",
        ),
        (
            "g (float[1,2,3,4] x) => (float[1,2,3,4] y) { y = Attention<softcap=3.0> (x, x, x) }",
            23,
            "softcap",
        ),
    ],
)
def test_what_the_model_came_with_is_screened(graph, opset, named, tmp_path, capsys):
    onnx.save(parse(graph, opset=opset), source := tmp_path / "model.onnx")
    command = ["optimize", str(source), "-o", str(tmp_path / "out.onnx"), "--target", "tensorrt"]
    assert cli.run([*command, "--strict"]) == 1
    assert not (tmp_path / "out.onnx").exists()
    capsys.readouterr()
    assert cli.run(command) == 0
    assert named in capsys.readouterr().err
