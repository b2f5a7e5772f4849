"""Whole runs against the real runtimes. Drivers of the tests' own stand for faulty ones."""

import json
import socket
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphopt
from graphopt import cli, op
from tests.support import normal, operators, parse

EXAMPLE = Path(__file__).parents[2] / "examples/graphopt-example/graphopt_example.py"
MODULES = {"openvino": "openvino", "opencv": "cv2", "tensorrt": "tensorrt_rtx_libs"}
REAL_DRIVER = (
    Path(sys.modules["graphopt"].__file__).parents[1] / "passes/runtimes/in_onnxruntime.py"
)


def needs(name):
    return pytest.mark.skipif(not find_spec(MODULES.get(name, name)), reason=f"needs {name}")


def network():
    return parse(
        """g (float[N,3,8,8] x) => (float[N,4,8,8] y) {
        c = Conv<pads=[1,1,1,1]>(x, w) n = BatchNormalization(c, s, b, b, s) y = Relu(n) }""",
        opset=17,
        w=normal(4, 3, 3, 3),
        s=np.float32([1, 2, 3, 4]),
        b=normal(4),
    )


def dense():
    graph = "g (float[N,64] x) => (float[N,64] y) { p = MatMul(x, w) y = Relu(p) }"
    return parse(graph, opset=17, w=normal(64, 64))


@pytest.fixture
def faulty(tmp_path):
    """A plugin with the runtime `faulty`: ONNX Runtime, with `code` run after each inference."""

    def plugin(code, at_start=""):
        driver = tmp_path / "driver.py"
        driver.write_text(f"""
import os, runpy, time, onnx
{at_start}
real = runpy.run_path({str(REAL_DRIVER)!r})
version = lambda: "1.0"
def load(path, settings):
    run, operators = real["load"](path, settings), [n.op_type for n in onnx.load(path).graph.node]
    def wrapped(feeds):
        y = run(feeds)
        {code}
        return y
    return wrapped
""")
        file = tmp_path / "plugin.py"
        file.write_text(f"""
import graphopt
@graphopt.hookimpl
def graphopt_runtimes():
    return [graphopt.Runtime("faulty", {str(driver)!r})]
""")
        return {"plugins": [file], "runtimes": ["faulty"]}

    return plugin


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("onnxruntime", "verified"),
        pytest.param("openvino", "verified", marks=needs("openvino")),
        pytest.param("opencv", "verified", marks=needs("opencv")),
        pytest.param("tract", "verified", marks=needs("tract")),
        pytest.param("tensorrt", "built", marks=needs("tensorrt")),
    ],
)
def test_a_result_is_checked_in_each_runtime(name, verdict):
    settings = {"plugins": [EXAMPLE], "runtimes": [name], "strict": True}
    [check] = graphopt.optimize(network(), **settings).report.runtimes
    assert (check.name, check.verdict, check.original_fault) == (name, verdict, "")
    assert check.version and (check.samples > 1) == (verdict == "verified")


def test_the_summary_and_the_reports_have_version_verdict_and_speed(tmp_path, capsys):
    onnx.save(network(), source := tmp_path / "m.onnx")
    np.savez(inputs := tmp_path / "x.npz", x=normal(1, 3, 8, 8))
    flags = ["--runtime", f"onnxruntime={sys.executable}", "--inputs", inputs]
    flags += [
        part for kind in ("json", "md", "html") for part in ("--report", tmp_path / f"r.{kind}")
    ]
    assert cli.run(list(map(str, ["optimize", source, "-o", tmp_path / "o.onnx", *flags]))) == 0
    [check] = json.loads((tmp_path / "r.json").read_text())["runtimes"]
    printed, sentence = capsys.readouterr().out, f"In onnxruntime {check['version']}: verified on"
    assert f"Speed-up over the original in onnxruntime {check['version']}, on 1 thread" in printed
    for text in (printed, (tmp_path / "r.md").read_text(), (tmp_path / "r.html").read_text()):
        assert sentence in text and "from release 1.17 on" in text


@graphopt.rule(op.Relu("x"))
def relu_by_sequences(rw, x):
    both = rw.op.SequenceConstruct(rw.op.Max(x, 0.0), x)
    return rw.op.SequenceAt(both, np.array(0))


@needs("opencv")
def test_a_rewrite_that_opencv_cannot_load_is_taken_back(tmp_path):
    settings = {"plugins": [graphopt.Pass("odd", [relu_by_sequences])], "skip": "unpack-sequences"}
    assert "SequenceAt" in operators(graphopt.optimize(network(), **settings).model)
    result = graphopt.optimize(network(), runtimes="opencv", reproducers=tmp_path, **settings)
    assert list(operators(result.model)) == ["Conv", "Relu"] and all(result.report.runtimes)
    [record] = [record for record in result.report.rewrites if not record.committed]
    assert record.pass_name == "odd" and "in opencv" in record.reason
    folder = Path(record.reproducer)
    assert "--runtime opencv" in (folder / "README.txt").read_text()
    replayed = graphopt.verify(folder / "before.onnx", folder / "after.onnx", runtimes="opencv")
    assert replayed.verdict == "rejected" and "at fault is SequenceConstruct" in replayed.reason


def test_other_numbers_take_back_every_rewrite_of_the_rule(faulty):
    lines = " ".join(f"x{n + 1} = Max(a{n}, zero) a{n + 1} = Sin(x{n + 1})" for n in range(25))
    model = parse(f"g (float[4] a0) => (float[4] a25) {{ {lines} }}", zero=np.float32(0))
    as_relu = graphopt.rule(op.Max("x", graphopt.const("zero")))(lambda rw, x: rw.op.Relu(x))
    settings = faulty("y[0] += 0.01 * ('Relu' in operators)")
    settings["plugins"].append(graphopt.Pass("as-relu", [as_relu]))
    result = graphopt.optimize(model, passes=["as-relu"], **settings)
    assert "Relu" not in operators(result.model) and result.report.count("rejected") == 25


def test_a_crash_on_the_result_alone_is_bisected_too(faulty):
    settings = faulty("'BatchNormalization' in operators or os.abort()")
    result = graphopt.optimize(network(), **settings)
    assert "BatchNormalization" in operators(result.model)
    assert "crashed" in result.report.rewrites[0].reason


def test_the_node_at_fault_in_the_original_is_named_and_cured(faulty):
    settings = faulty("assert 'BatchNormalization' not in operators, 'unknown layer'")
    [check] = graphopt.optimize(network(), strict=True, **settings).report.runtimes
    assert check and "unknown layer" in check.original_fault
    assert "the node at fault is BatchNormalization 'n'" in check.original_fault


def test_a_model_that_loads_neither_before_nor_after_is_not_written(faulty):
    settings = faulty("assert 'Relu' not in operators")
    with pytest.raises(graphopt.UncheckedError, match=r"like the original.*at fault is Relu 'y'"):
        graphopt.optimize(network(), **settings)
    report = graphopt.optimize(network(), allow_unchecked=True, **settings).report
    assert report.runtimes[0].verdict == "unchecked" and "Relu" in report.problems[0]


def test_two_models_that_are_both_wrong_there_are_not_verified(faulty):
    comparison = graphopt.verify(network(), network(), **faulty("y[0] = y[0] * float('nan')"))
    assert comparison.verdict == "unchecked"
    assert "other numbers" in comparison.runtimes[0].original_fault


@pytest.mark.parametrize(
    "fault", ["assert 'MatMulInteger' not in operators", "y[0] *= 'MatMulInteger' not in operators"]
)
def test_a_lossy_rewrite_that_breaks_the_runtime_is_taken_back(faulty, fault):
    samples = [{"x": normal(8, 64) + n} for n in range(8)]
    result = graphopt.optimize(dense(), int8="dynamic", calibration=samples, **faulty(fault))
    assert "MatMulInteger" not in operators(result.model) and all(result.report.runtimes)
    assert "with its MatMulInteger" in result.report.rewrites[-1].reason


def test_a_budget_is_held_in_the_runtime(faulty):
    small = graphopt.optimize(dense(), int8="weights").model
    assert graphopt.verify(dense(), small, min_sqnr=30, **faulty("pass")).runtimes[0].accuracy
    noisy = faulty("y[0] *= 1 + 0.1 * (len(operators) > 2)")
    comparison = graphopt.verify(dense(), small, min_sqnr=30, **noisy)
    assert comparison.verdict == "rejected" and "short of 30 dB" in comparison.reason


@pytest.mark.parametrize(
    ("code", "at_start", "message"),
    [
        ("pass", "import no_such_runtime", "faulty is not installed"),
        ("pass", "os.abort()", "faulty does not start"),
        ("os.abort()", "", "it crashed"),
        ("time.sleep(99)", "", "gave no answer in 3 s"),
    ],
)
def test_a_runtime_that_fails_is_exit_3(
    faulty, tmp_path, capsys, monkeypatch, code, at_start, message
):
    monkeypatch.setenv("GRAPHOPT_TIME_LIMIT", "3" if "sleep" in code else "40")
    onnx.save(network(), source := tmp_path / "m.onnx")
    flags = ["--plugin", faulty(code, at_start)["plugins"][0], "--runtime", "faulty", "-q"]
    assert cli.run(list(map(str, ["optimize", source, "-o", tmp_path / "o.onnx", *flags]))) == 3
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "o.onnx").exists()


def test_an_interpreter_that_is_not_there_and_a_name_that_is_not_known(tmp_path):
    with pytest.raises(graphopt.UncheckedError, match="cannot start"):
        graphopt.optimize(network(), runtimes=f"onnxruntime={tmp_path}/python")
    with pytest.raises(graphopt.InputError, match="openvino"):
        graphopt.optimize(network(), runtimes="open-vino")


def test_no_runtime_opens_a_connection(faulty):
    with socket.create_server(("127.0.0.1", 0)) as server:
        call = f"import socket; socket.create_connection({server.getsockname()})"
        with pytest.raises(graphopt.UncheckedError, match="no runtime open a connection"):
            graphopt.optimize(network(), **faulty("pass", call))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_targets_runtime_may_be_missing(faulty):
    class Plugin:
        @graphopt.hookimpl
        def graphopt_targets(self):
            return [graphopt.Target("mine", runtimes=["faulty"])]

    plugins = [*faulty("pass", "import no_such_runtime")["plugins"], Plugin()]
    report = graphopt.optimize(network(), target="mine", plugins=plugins, strict=True).report
    assert not report.runtimes and any("not checked in faulty" in note for note in report.notes)


def test_bench_times_in_each_runtime(tmp_path, faulty):
    onnx.save(network(), path := tmp_path / "m.onnx")
    settings = faulty("pass")
    settings["runtimes"].append("onnxruntime")
    rows = graphopt.bench(path, path, seconds=0, **settings).models
    assert [row.runtime.split()[0] for row in rows] == ["faulty"] * 2 + ["onnxruntime"] * 2
    assert [row.speedup is None for row in rows] == [True, False] * 2
    with pytest.raises(graphopt.InputError, match="cannot time"):
        graphopt.bench(path, runtimes=["tensorrt"])


def test_a_stamp_records_the_runtimes_and_follows_their_versions(tmp_path, faulty, monkeypatch):
    faulty("pass")
    onnx.save(network(), tmp_path / "m.onnx")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    (tmp_path / "bin/python").chmod(0o755)
    (tmp_path / "graphopt.toml").write_text("""plugins = ["plugin.py"]
        runtimes = ["faulty=bin/python"]
        models = [{model = "m.onnx", output = "o.onnx"}]""")
    monkeypatch.chdir(tmp_path / "bin")
    assert cli.run(["build", "-q"]) == 0
    assert json.loads((tmp_path / "o.onnx.stamp").read_text())["the runtimes"] == "faulty 1.0"
    assert cli.run(["build", "--check"]) == 0
    (driver := tmp_path / "driver.py").write_text(driver.read_text().replace('"1.0"', '"1.1"'))
    assert cli.run(["build", "--check"]) == 1
