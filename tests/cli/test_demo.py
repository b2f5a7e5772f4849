import onnx

from graphopt import cli
from graphopt.testing import assert_same_outputs, operators, random_feeds


def test_the_demo_shows_each_kind_of_pass(tmp_path, capsys):
    assert cli.run(["demo", "-o", str(tmp_path), "--provider", "cpu"]) == 0
    shown = capsys.readouterr().out
    kinds = ["clean-up", "inline-branches", "fold-shapes", "fold-scales", "fuse-attention"]
    kinds += ["conv-before-upsampling", "channels-last", "int8 (", "float16 (", "half-right ("]
    assert [kind for kind in kinds if kind not in shown] == []
    assert shown.count("was rejected") == 1
    assert "Erf -> Tanh was rejected" in shown

    original = onnx.load(tmp_path / "demo.onnx")
    for name in ("portable", "ort-cpu", "plugin"):
        result = onnx.load(tmp_path / f"{name}.onnx")
        assert "Pow" not in operators(result)
        assert_same_outputs(original, result, random_feeds(original, (2, 19, 24)))
