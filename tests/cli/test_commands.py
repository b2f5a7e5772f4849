import json
import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

from graphopt import cli
from graphopt.testing import operators, parse

OPTIMIZE = ["optimize", "a.onnx", "-o", "out.onnx"]
WRONG_PLUGIN = """
import graphopt

def wrong(graph):
    print("chatter")
    for node in graph.nodes:
        node.op = node.op.replace("Relu", "Abs")

@graphopt.hookimpl
def graphopt_passes():
    return [graphopt.surgeon_pass("wrong", wrong)]
"""


def save(name, nodes, domain="acme"):
    header = f'<ir_version: 8, opset_import: ["": 17, "{domain}": 1]>'
    onnx.save(parse(f"{header} g (float[N,4] x) => (float[N,4] y) {{ {nodes} }}"), name)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("a.onnx", "i = Identity(x)  y = Relu(i)")
    Path("wrong.py").write_text(WRONG_PLUGIN)


@pytest.fixture
def graphopt(capsys):
    return lambda *arguments: (cli.run(arguments), *capsys.readouterr())


def test_optimize_ends_with_a_summary_in_plain_text(graphopt, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    code, out, err = graphopt(*OPTIMIZE, "--provider", "cpu")
    assert (code, operators(onnx.load("out.onnx"))) == (0, {"Relu": 1})
    rows = [line.split() for line in out.splitlines()]
    assert ["Nodes", "2", "1", "-50%"] in rows
    assert "clean-up (1)" in out and len((out + err).splitlines()) <= 20
    assert "Whole model: verified" in out
    assert "on the cpu provider" in out
    assert "checking the whole model" in err
    assert "\x1b" not in out + err


def test_verbose_adds_the_tables(graphopt):
    rows = [line.split() for line in graphopt(*OPTIMIZE, "-v")[1].splitlines()]
    assert ["clean-up", "1", "0", "0", "0"] in rows and ["Identity", "1", "0", "-1"] in rows


def test_quiet_prints_nothing_when_all_is_well(graphopt):
    assert graphopt(*OPTIMIZE, "--quiet") == (0, "", "")


def test_json_is_all_of_standard_output_and_equals_the_report_file(graphopt):
    code, out, err = graphopt(*OPTIMIZE, "--json", "--plugin", "wrong.py", "--report", "r.json")
    report = json.loads(out)
    assert (code, report) == (0, json.loads(Path("r.json").read_text()))
    assert [(r["pass"], r["verdict"]) for r in report["rewrites"]] == [
        ("wrong", "rejected"),
        ("clean-up", "verified"),
    ]
    assert "chatter" in err
    assert "warning: rewrite 1 of wrong/wrong was rejected" in err


def test_a_reproducer_reproduces(graphopt, monkeypatch):
    graphopt(*OPTIMIZE, "--plugin", "wrong.py")
    [reproducer] = Path("out.onnx.reproducers").iterdir()
    monkeypatch.chdir(reproducer)
    assert graphopt("verify", "before.onnx", "after.onnx", "--inputs", "inputs.npz")[0] == 1


def test_strict_writes_the_report_but_not_the_model(graphopt):
    assert graphopt(*OPTIMIZE, "--plugin", "wrong.py", "--strict", "--report", "r.md")[0] == 1
    assert "rejected" in Path("r.md").read_text()
    assert not Path("out.onnx").exists()


def test_strict_exits_3_where_the_model_cannot_run(graphopt):
    save("a.onnx", "y = acme.Op(x)")
    code, _, err = graphopt(*OPTIMIZE, "--quiet")
    assert code == 0
    assert "warning: the whole model was not checked" in err
    assert graphopt(*OPTIMIZE, "--strict")[0] == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["optimize", "absent.onnx", "-o", "out.onnx"], "absent.onnx"),
        (["optimize", "wrong.py", "-o", "out.onnx"], "wrong.py"),
        (["optimize", "a.onnx"], "--output"),
        (["optimise", "a.onnx"], "optimise"),
        ([*OPTIMIZE, "--strct"], "--strict"),
        ([*OPTIMIZE, "--passes", "cleanup"], "did you mean 'clean-up'"),
        ([*OPTIMIZE, "--target", "ort_cpu"], "did you mean 'ort-cpu'"),
        ([*OPTIMIZE, "--provider", "gpu"], "no provider 'gpu'"),
        ([*OPTIMIZE, "--opset", "new"], "--opset"),
        ([*OPTIMIZE, "--seed", "-1"], "--seed"),
        ([*OPTIMIZE, "--fold-limit", "lots"], "cannot read the size"),
        ([*OPTIMIZE, "--set", "depth"], "PASS.OPTION=VALUE"),
        ([*OPTIMIZE, "--report", "r.txt"], ".json, .md or .html"),
        ([*OPTIMIZE, "--inputs", "absent.npz"], "absent.npz"),
        ([*OPTIMIZE, "--custom-ops", "absent.so"], "no operator library"),
        ([*OPTIMIZE, "--custom-ops", "wrong.py"], "cannot load the operator library"),
        (["verify", "a.onnx", "absent.onnx"], "absent.onnx"),
        (["inspect", "absent.onnx"], "absent.onnx"),
    ],
)
def test_bad_usage_is_one_line_and_leaves_the_output_alone(graphopt, arguments, message):
    Path("out.onnx").write_text("earlier")
    code, out, err = graphopt(*arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert Path("out.onnx").read_text() == "earlier"


def test_debug_shows_the_traceback(graphopt):
    assert "Traceback" in graphopt("inspect", "absent.onnx", "--debug")[2]


def test_verify_shows_the_output_the_input_and_both_values(graphopt):
    assert graphopt("verify", "a.onnx", "a.onnx")[0] == 0
    save("b.onnx", "y = Abs(x)")
    code, out, _ = graphopt("verify", "a.onnx", "b.onnx", "--save-inputs", "x.npz")
    lowest = np.load("x.npz")["x"].min()
    assert code == 1
    assert "Output y differs" in out
    assert "A gives    0.0" in out
    assert f"B gives    {-lowest!s}" in out
    assert "x: float32[" in out
    assert json.loads(graphopt("verify", "a.onnx", "b.onnx", "--json")[1])["verdict"] == "rejected"


def test_verify_names_a_plugin_that_failed(graphopt):
    Path("broken.py").write_text("raise OSError")
    code, out, _ = graphopt("verify", "a.onnx", "a.onnx", "--plugin", "broken.py")
    assert code == 0
    assert "broken.py was left out" in out


def test_verify_exits_3_for_an_unknown_operator(graphopt):
    save("b.onnx", "y = acme.Op(x)")
    assert graphopt("verify", "b.onnx", "b.onnx")[0] == 3


@pytest.mark.skipif(not find_spec("onnxruntime_extensions"), reason="needs an operator library")
def test_custom_ops_let_the_whole_model_be_checked(graphopt):
    from onnxruntime_extensions import get_library_path

    save("a.onnx", "i = Identity(x)  y, z = ai.onnx.contrib.NegPos(i)", "ai.onnx.contrib")
    assert graphopt(*OPTIMIZE, "--strict")[0] == 3
    assert graphopt(*OPTIMIZE, "--strict", "--custom-ops", get_library_path())[0] == 0
    assert graphopt("verify", "a.onnx", "out.onnx", "--custom-ops", get_library_path())[0] == 0


def test_passes_lists_origins_and_survives_a_broken_plugin(graphopt):
    Path("broken.py").write_text("raise OSError")
    code, out, err = graphopt("passes", "--plugin", "wrong.py", "--plugin", "broken.py")
    rows = {line.split()[0]: line.split()[1:4] for line in out.splitlines() if line}
    assert (code, rows["wrong"][0], rows["clean-up"][::2]) == (0, "wrong.py", ["graphopt", "all"])
    assert "broken.py was left out" in err


def test_help_and_version_load_no_heavy_library():
    script = (
        "import sys; from graphopt import cli; cli.run(['optimize', '-h']); cli.run(['--version']);"
        "assert not {'numpy', 'onnx', 'onnxruntime'} & sys.modules.keys()"
    )
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert b"--target" in shown
    assert b"\ngraphopt 0." in shown


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_nothing_behind(stop, tmp_path):
    waiting = 'print("waiting", flush=True); __import__("time").sleep(60)'
    Path("wrong.py").write_text(WRONG_PLUGIN.replace('print("chatter")', waiting))
    (scratch := tmp_path / "scratch").mkdir()
    with subprocess.Popen(
        [sys.executable, "-m", "graphopt", *OPTIMIZE, "--quiet", "--plugin", "wrong.py"],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stderr.readline() == "waiting\n"
        process.send_signal(stop)
        assert (process.stderr.read(), process.wait()) == ("graphopt: interrupted\n", 130)
    assert not Path("out.onnx").exists()
    assert not list(scratch.iterdir())
