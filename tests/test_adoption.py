"""What a team meets as it installs graphopt and puts it in a build."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from packaging.requirements import Requirement

import graphopt
from graphopt import cli
from graphopt.files import limits, wire
from tests.support import normal, parse, run

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))[
    "project"
]
X = {"x": normal(2, 64)}


def layer():
    graph = (
        "g (float[N,64] x) => (float[N,64] y) { m = MatMul(x, w) i = Identity(m) y = Mul(i, k) }"
    )
    return parse(graph, w=normal(64, 64), k=np.float32(3))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(layer(), "model.onnx")
    np.savez("x.npz", **X)
    return tmp_path


def command(*arguments, **environment):
    full = [sys.executable, "-B", "-m", "graphopt", *arguments]
    return subprocess.run(full, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.parametrize(
    ("system", "machine"),
    [("linux", "x86_64"), ("linux", "aarch64"), ("win32", "AMD64"), ("darwin", "arm64")],
)
def test_no_platform_gets_both_wheels_even_with_the_cuda_extra(system, machine):
    wanted = map(Requirement, [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["cuda"]])
    place = {"sys_platform": system, "platform_machine": machine}
    names = {each.name for each in wanted if not each.marker or each.marker.evaluate(place)}
    assert len(names & {"onnxruntime", "onnxruntime-gpu"}) == 1


def test_both_wheels_together_get_a_remedy(folder, monkeypatch, capsys):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (record := folder / f"{name}-1.32.0.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {name}\nVersion: 1.32.0\n")
    monkeypatch.syspath_prepend(folder)
    assert cli.run(["verify", "model.onnx", "model.onnx", "--provider", "cpu"]) == 0
    assert capsys.readouterr().err.count("pip uninstall -y onnxruntime onnxruntime-gpu") == 1


def configure(settings=""):
    models = 'models = [{model = "model.onnx", output = "out.onnx", report = "report.json"}]'
    Path("graphopt.toml").write_text(f"{settings}\n{models}")


def test_a_stamp_follows_the_code_behind_a_plugin(folder):
    (helpers := folder / "helpers").mkdir()
    (helpers / "__init__.py").write_text("def later():\n    from . import deep\n")
    (helpers / "deep.py").write_text("LIMIT = 1\n")
    Path("plugin.py").write_text(
        "import graphopt, helpers\n"
        "@graphopt.hookimpl\n"
        "def graphopt_passes(): return [graphopt.Pass('mine', [])]\n"
    )
    configure('plugin = ["plugin.py"]\nenable = ["mine"]')
    assert [command("build", *flag).returncode for flag in ([], ["--check"])] == [0, 0]
    (helpers / "deep.py").write_text("LIMIT = 2\n")
    assert "the code that plugins import changed" in command("build", "--check").stderr
    shutil.rmtree(helpers)
    broken = command("build", "--check")
    assert broken.returncode == 1 and "No module named 'helpers'" in broken.stderr


def test_a_stamp_follows_linked_samples_and_ignores_litter(folder):
    (store := folder / "store").mkdir()
    (data := folder / "data").mkdir()
    (data / "test_data_set_0").symlink_to(store)
    (sample := store / "input_0.pb").write_bytes(
        onnx.numpy_helper.from_array(X["x"]).SerializeToString()
    )
    configure('calibration = "data"\nint8 = "weights"')
    assert cli.run(["build"]) == 0
    (data / ".DS_Store").write_text("litter")
    assert cli.run(["build", "--check"]) == 0
    sample.write_bytes(onnx.numpy_helper.from_array(-X["x"]).SerializeToString())
    assert cli.run(["build", "--check"]) == 1


def test_a_report_is_that_of_the_last_run(folder):
    def problems_after(settings):
        configure(settings)
        cli.run(["build"])
        return json.loads(Path("report.json").read_text())["problems"]

    assert not problems_after("")
    assert problems_after("gates.max-nodes = 0")
    assert not problems_after("")
    Path("model.onnx").write_text("damaged")
    assert cli.run(["build"]) == 2 and not Path("report.json").exists()


def test_a_copy_that_shares_the_data_file_survives_an_edit_in_place(folder):
    onnx.save(layer(), "model.onnx", save_as_external_data=True, location="model.onnx.data")
    shutil.copy("model.onnx", "model.bak")
    data = Path("model.onnx.data").read_bytes()
    for _ in range(2):
        assert cli.run(["optimize", "model.onnx", "-o", "model.onnx"]) == 0
    assert Path("model.onnx.data").read_bytes() == data
    assert len(list(folder.glob("*.data"))) == 2
    np.testing.assert_allclose(run(onnx.load("model.onnx"), X)[0], run(layer(), X)[0], atol=1e-4)


def test_a_report_holds_what_repeats_the_run(folder):
    flags = "--seed 7 --skip fold-scales --inputs x.npz --report r.json --report r.md"
    assert cli.run(["optimize", "model.onnx", "-o", "out.onnx", *flags.split()]) == 0
    report = json.loads(Path("r.json").read_text())
    assert report["options"] == {"seed": 7, "skip": ["fold-scales"], "inputs": "x.npz"}
    assert (report["seed"], report["versions"]["onnx"]) == (7, onnx.__version__)
    assert "Seed 7" in Path("r.md").read_text()
    graphopt.optimize("model.onnx", **report["options"]).save("again.onnx")
    assert Path("again.onnx").read_bytes() == Path("out.onnx").read_bytes()


def test_one_pattern_is_not_plural():
    graph = """g (float[N,8] x) => (float[N,8] y) { q = Mul(x, x) m = ReduceMean <axes = [-1]> (q)
        e = Add(m, eps) r = Sqrt(e) y = Div(x, r) }"""
    [hint] = graphopt.optimize(parse(graph, eps=np.float32(1e-5))).report.hints
    assert hint.message == "1 RMSNorm pattern found; `--opset 23` fuses it"


def test_a_warning_comes_once_and_its_reproducer_goes_with_its_cause(folder, capsys):
    Path("wrong.py").write_text(
        "import graphopt\n"
        "@graphopt.rule(graphopt.op.Mul('a', graphopt.const()))\n"
        "def drop(rw, a): return a\n"
        "@graphopt.hookimpl\n"
        "def graphopt_passes(): return [graphopt.Pass('wrong', [drop])]\n"
    )
    optimize = ["optimize", "model.onnx", "-o", "out.onnx", "-q"]
    assert cli.run([*optimize, "--plugin", "wrong.py", "--passes", "wrong"]) == 0
    assert capsys.readouterr().err.count("was rejected") == 1
    (root := Path("out.onnx.reproducers") / "mine.txt").write_text("kept")
    assert cli.run(optimize) == 0
    assert list(root.parent.iterdir()) == [root]


@pytest.mark.parametrize("per_node", [limits.MAX_ENTRIES * 3, 60])
def test_a_flood_of_attributes_is_counted_in_bulk(per_node, folder, monkeypatch):
    def field(number, content):
        return wire._header(number, len(content)) + content

    nodes = field(1, field(5, b"") * per_node) * (limits.MAX_ENTRIES * 3 // per_node)
    Path("flood.onnx").write_bytes(field(7, nodes))
    steps, read = iter(range(300_000)), wire._read_varint
    monkeypatch.setattr(wire, "_read_varint", lambda *where: (next(steps), read(*where))[1])
    with pytest.raises(graphopt.InputError, match="too many nodes, attributes and weights"):
        graphopt.optimize("flood.onnx")


def test_an_ort_cpu_run_ends_with_its_speed_up_and_writes_the_same_bytes(folder, capsys):
    optimize = ["optimize", "model.onnx", "--target", "ort-cpu", "--inputs", "x.npz", "-o"]
    assert cli.run([*optimize, "timed.onnx"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("Speed-up over the original")
    assert cli.run([*optimize, "plain.onnx", "--no-bench"]) == 0
    assert "Speed-up" not in capsys.readouterr().out
    assert Path("timed.onnx").read_bytes() == Path("plain.onnx").read_bytes()
