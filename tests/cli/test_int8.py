import json

import numpy as np
import onnx
import pytest

from graphopt.cli import run
from tests.support import normal, parse


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = "net (float[N,32] x) => (float[N,16] y) { y = MatMul(x, w) }"
    onnx.save(parse(graph, w=normal(32, 16)), "m.onnx")
    (tmp_path / "samples").mkdir()
    for number in range(4):
        np.savez(f"samples/{number}.npz", x=normal(20 + number, 32))
    return tmp_path


def quantize(*flags):
    return run(["optimize", "m.onnx", "-o", "q.onnx", "--int8", "static", *flags])


def test_quantize_and_then_verify_to_a_budget(folder, capsys):
    assert quantize("--calibration", "samples", "--report", "r.json") == 0
    assert "budget of 20 dB is met on 1 held-out sample" in capsys.readouterr().out
    accuracy = json.loads((folder / "r.json").read_text())["accuracy"]
    assert [layer["form"] for layer in accuracy["layers"]] == ["static"]
    verify = ["verify", "m.onnx", "q.onnx", "--inputs", "samples", "--min-sqnr"]
    assert (run([*verify, "20"]), run([*verify, "60"])) == (0, 1)
    assert "short of 60 dB" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "code"), [([], 2), (["--calibration", "samples", "--min-sqnr", "90"], 1)]
)
def test_a_failure_writes_no_model(folder, flags, code):
    assert quantize(*flags) == code
    assert not (folder / "q.onnx").exists()
