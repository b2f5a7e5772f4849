import json
import shlex

import onnx
import pytest

from graphopt import cli
from graphopt.commands.inspect.cost import arithmetic_cost
from graphopt.files.load import load
from graphopt.testing import normal, parse


@pytest.mark.parametrize(
    ("source", "node", "weight", "expected"),
    [
        ("1,4,8,8", "Conv<group = 2>", (6, 2, 3, 3), 6 * 6 * 6 * 2 * 3 * 3),
        ("1,4,8,8", "ConvTranspose<strides = [2, 2]>", (4, 6, 2, 2), 4 * 8 * 8 * 6 * 2 * 2),
        ("2,3,4", "MatMul", (4, 5), 2 * 3 * 4 * 5),
        ("4,3", "Gemm<transA = 1>", (4, 5), 3 * 4 * 5),
        ("batch,length,4", "MatMul", (4, 5), 1 * 128 * 4 * 5),
    ],
)
def test_multiply_adds(source, node, weight, expected):
    model = parse(f"g (float[{source}] x) => (y) {{ y = {node}(x, w) }}", w=normal(*weight))
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    assert list(arithmetic_cost(load(model)).multiply_adds.values()) == [expected]


def test_sizes_without_names_are_told_by_their_place():
    model = parse("g (float[?,length,4] x) => (float[?,length,4] y) { y = Relu(x) }")
    assert arithmetic_cost(load(model)).assumed == {"x[0]": 1, "length": 128}


def test_inspect_gives_facts_and_flags_that_work(tmp_path, capsys):
    text = """g (float[batch,16,8,8] x) => (float[batch,64,6,6] y) {
        i = Identity(x)  y = Conv(i, w, b)
    }"""
    onnx.save(parse(text, b=normal(64), w=normal(64, 16, 3, 3)), path := str(tmp_path / "a.onnx"))
    assert cli.run(["inspect", path, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["inputs"] == [{"name": "x", "type": "float32[batch,16,8,8]", "has_default": False}]
    assert [weight["name"] for weight in found["largest_weights"]] == ["w", "b"]
    assert found["advice"][0]["finding"].startswith("2 nodes become 1")
    flags = [advice["flag"] for advice in found["advice"]]
    assert flags == ["", "--dim batch=N", "--int8 auto", "--target ort-cuda --layout nhwc"]
    for flag in flags:
        arguments = shlex.split(flag.replace("=N", "=2"))
        assert cli.run(["optimize", path, "-o", str(tmp_path / "b.onnx"), "-q", *arguments]) == 0

    assert cli.run(["inspect", path, "--brief", "--dim", "batch=10"]) == 0
    shown = capsys.readouterr().out
    assert "Cost: 3.32 M multiply-adds" in shown
    assert "--int8" not in shown
