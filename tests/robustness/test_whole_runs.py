"""What a run of the command leaves behind, however it ends."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import psutil
import pytest

from graphopt.cli import run as run_command
from tests.support import assert_same_outputs, normal, operators, parse

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

COMMAND = [sys.executable, "-c", "import graphopt.cli as cli; cli.main()"]

# Python imports this at start-up, in the command and in its worker alike.
WATCH = """
import os, sys

def watch(event, arguments):
    if event.startswith("socket.") or (event == "import" and arguments[0] == "onnxruntime"):
        with open(os.environ["WATCH_LOG"], "a") as log:
            print(event, os.environ.get("ORT_DISABLE_TELEMETRY"), file=log)

sys.addaudithook(watch)
"""
PAUSE = """
import pathlib, time, graphopt

def pause(model):
    pathlib.Path(__file__).with_suffix(".reached").touch()
    time.sleep(100)

@graphopt.hookimpl
def graphopt_passes():
    return [graphopt.model_pass("pause", pause)]
"""


def dense():
    graph = "g (float[n,80] x) => (float[n,80] y) { i = Identity(x) y = MatMul(i, w) }"
    return parse(graph, w=normal(80, 80))


@pytest.fixture
def model(tmp_path):
    for name in ("models", "temporary"):
        (tmp_path / name).mkdir()
    path = tmp_path / "models" / "m.onnx"
    onnx.save(dense(), path, save_as_external_data=True, location="m.onnx.data")
    return path


def start(model, *flags, **environment):
    """Optimizes `model` in place."""
    return subprocess.Popen(
        [*COMMAND, "optimize", model, "-o", model, *flags],
        env=os.environ | {"TMPDIR": str(model.parents[1] / "temporary")} | environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_run_in_place_leaves_no_litter_and_opens_no_socket(model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WATCH)
    log = tmp_path / "log"
    process = start(model, PYTHONPATH=str(tmp_path), WATCH_LOG=str(log), ORT_DISABLE_TELEMETRY="0")
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    assert operators(onnx.load(model)) == {"MatMul": 1}
    assert_same_outputs(dense(), onnx.load(model), {"x": normal(2, 80)})
    assert sorted(files_in(model.parent)) == ["m.onnx", "m.onnx.data"]
    assert not list((tmp_path / "temporary").iterdir())
    assert log.read_text().splitlines() == ["import 1"], "ORT once, with telemetry off; no socket"


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_stopped_run_changes_nothing_and_takes_its_worker_along(name, model, tmp_path):
    before = files_in(model.parent)
    (tmp_path / "pause.py").write_text(PAUSE)
    process = start(model, "--plugin", tmp_path / "pause.py", "--enable", "pause")
    while not (tmp_path / "pause.reached").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    [worker] = psutil.Process(process.pid).children()
    process.send_signal(getattr(signal, name))
    _, errors = process.communicate()
    assert files_in(model.parent) == before
    assert ends(worker)
    if name == "SIGTERM":
        assert (process.returncode, errors.splitlines()[-1]) == (130, "graphopt: interrupted")
        assert not list((tmp_path / "temporary").iterdir())


def ends(process):
    """A process whose parent was killed stays a zombie where nothing reaps orphans."""
    for _ in range(600):
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


@pytest.mark.parametrize(
    "arguments",
    [
        ["missing.onnx"],
        ["empty.onnx"],
        ["cut.onnx"],
        ["."],
        ["m.onnx", "--inputs", "wrong.npz"],
        ["m.onnx", "--inputs", "empty.onnx"],
        ["m.onnx", "--shape", "x=1x3"],
        ["m.onnx", "--opset", "99"],
    ],
    ids=" ".join,
)
def test_bad_input_is_one_line_and_leaves_an_earlier_output(arguments, model, monkeypatch, capsys):
    monkeypatch.chdir(model.parent)
    model.with_name("empty.onnx").touch()
    model.with_name("cut.onnx").write_bytes(model.read_bytes()[:-9])
    model.with_name("out.onnx").write_bytes(b"earlier")
    np.savez("wrong.npz", image=normal(1, 80))
    before = files_in(model.parent)
    assert run_command(["optimize", *arguments, "-o", "out.onnx"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("graphopt: error: ")
    assert files_in(model.parent) == before
