import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphopt
from graphopt import cli
from tests.support import normal, operators, parse


def dense(name="x", seed=0):
    text = f"g (float[{name}_rows,32] {name}) => (float[?,32] {name}_out) "
    body = f"{{ i = Identity({name}) {name}_out = MatMul(i, w) }}"
    return parse(text + body, w=normal(32, 32, seed=seed))


def listing(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/unet").mkdir(parents=True)
    onnx.save(dense("x"), "in/a.onnx")
    onnx.save(
        dense("z"), "in/unet/model.onnx", save_as_external_data=True, location="model.onnx_data"
    )
    Path("in/unet/config.json").write_text("{}")


def test_a_cache_of_links_becomes_a_folder_of_files(capsys):
    Path("snapshot/unet").mkdir(parents=True)
    Path("blobs").mkdir()
    for at, (name, content) in enumerate(listing("in").items()):
        Path(f"blobs/{at}").write_bytes(content)
        Path("snapshot", name).symlink_to(Path(f"blobs/{at}").absolute())
    reports = "--report r.json --report r.md --report r.html"
    assert cli.run(f"optimize snapshot/ -o out/ {reports}".split()) == 0
    assert listing("out").keys() == {*listing("in"), ".graphopt"}
    assert not any(path.is_symlink() for path in Path("out").rglob("*"))
    assert operators(onnx.load("out/unet/model.onnx")) == {"MatMul": 1}
    report = json.loads(Path("r.json").read_text())
    assert (report["before"]["nodes"], report["after"]["nodes"]) == (4, 2)
    assert [record["model"] for record in report["rewrites"]] == list(report["models"])
    for shown in (capsys.readouterr().out, Path("r.md").read_text(), Path("r.html").read_text()):
        assert "unet/model.onnx" in shown
    assert cli.run("verify snapshot out".split()) == 0


def test_verify_names_the_model_that_differs_or_is_missing():
    shutil.copytree("in", "other")
    onnx.save(dense("x", seed=1), "other/a.onnx")
    evidence = graphopt.verify("in", "other")
    assert evidence.reason.startswith("a.onnx: ") and evidence.difference
    assert [bool(each) for each in evidence.models.values()] == [False, True]
    Path("other/a.onnx").unlink()
    assert graphopt.verify("in", "other").reason == "only A has the model a.onnx"


def test_names_and_samples_go_to_the_models_that_have_them():
    result = graphopt.optimize("in", dim={"z_rows": 3}, inputs={"x": normal(2, 32)})
    graphs = [each.model.graph for each in result.models.values()]
    assert [graph.input[0].type.tensor_type.shape.dim[0].dim_value for graph in graphs] == [0, 3]
    assert [part.model_check.given_samples for part in result.report.models.values()] == [1, 0]
    assert "unet/model.onnx has no samples from --inputs" in result.report.notes[0]
    for part, name in (("a", "x"), ("unet", "z")):
        Path("samples", part).mkdir(parents=True)
        np.savez(f"samples/{part}/0.npz", **{name: normal(2, 32)})
    rows = graphopt.verify("in", "in", inputs="samples", min_sqnr={"x_out": 50}).accuracy
    assert rows.source == "inputs" and [row.min_sqnr for row in rows.outputs] == [50, 20]


def test_an_option_for_one_kind_of_model_leaves_the_others_alone():
    text = "g (float[1,3,4,5] x) => (float[1,2,4,5] y) { y = Conv(x, w) }"
    onnx.save(parse(text, w=normal(2, 3, 1, 1)), "in/b.onnx")
    graph = graphopt.optimize("in", io_layout="nhwc").models["b.onnx"].model.graph
    assert [dim.dim_value for dim in graph.input[0].type.tensor_type.shape.dim] == [1, 4, 5, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in -o in/small", "inside the input"),
        ("in -o in", "inside the input"),
        ("in/unet -o in", "the input is read from there"),
        ("in -o mine", "it holds .notes, which graphopt did not write"),
        ("in -o out.onnx", "the result of a folder is a folder"),
        ("in -o out --report out/r.md", "inside a model's folder"),
        ("in -o out --reproducers out/r", "inside a model's folder"),
        ("in -o out --dim z_row=2", "did you mean 'z_rows'"),
        ("in -o out --io-layout nhwc", "is a 4-D image"),
        ("in -o out --inputs missing.npz", "no such file"),
        ("mine -o out", "holds no .onnx file"),
    ],
)
def test_a_refusal_changes_nothing(arguments, message, capsys):
    Path("mine").mkdir()
    Path("mine/.notes").write_text("mine")
    before = listing(".")
    assert cli.run(["optimize", *arguments.split()]) == 2
    assert message in capsys.readouterr().err and listing(".") == before


def test_if_one_model_fails_nothing_is_replaced_and_reproducers_stay_outside(capsys):
    graphopt.optimize("in").save("out")
    earlier = listing("out")
    onnx.save(dense("x", seed=1), "in/a.onnx")
    onnx.save(parse("g (float[4] x) => (float[4] y) { y = Sin(x) }"), "in/z.onnx")
    Path("wrong.py").write_text(
        "import graphopt\nfrom graphopt import op\n"
        "@graphopt.rule(op.Sin(graphopt.value('x')))\n"
        "def cosine(rw, x): return rw.op.Cos(x)\n"
        "@graphopt.hookimpl\n"
        "def graphopt_passes(): return [graphopt.Pass('wrong', [cosine])]\n"
    )
    assert cli.run("optimize in -o out --plugin wrong.py --enable wrong --strict".split()) == 1
    assert "z.onnx: a rewrite of wrong was rejected" in capsys.readouterr().err
    assert listing("out") == earlier and list(Path("out.reproducers/z").glob("*/before.onnx"))


def test_a_result_adds_its_side_files():
    result = graphopt.optimize("in")
    result.models["unet/model.onnx"]._side_files = [lambda path: {"serve.json": path.name}]
    result.save("out")
    result.save("out")
    assert Path("out/unet/serve.json").read_text() == "model.onnx"


def test_inspect_and_bench_show_each_model(capsys):
    assert cli.run("inspect in --brief --json --dim x_rows=2".split()) == 0
    models = json.loads(capsys.readouterr().out)["models"]
    types = [each["inputs"][0]["type"] for each in models.values()]
    assert types == ["float32[2,32]", "float32[z_rows,32]"]
    rows = graphopt.bench("in", "in", seconds=0).models
    assert [Path(row.model).name for row in rows if row.speedup] == ["a.onnx", "model.onnx"]


def test_build_gates_the_whole_and_notices_any_file(capsys):
    entry = '[[models]]\nmodel = "in"\noutput = "out"\ngates = {{ {} }}'
    Path("graphopt.toml").write_text(entry.format('max-nodes = 1, allowed-operators = ["Add"]'))
    assert cli.run(["build"]) == 1 and not Path("out").exists()
    complaints = capsys.readouterr().err
    assert "it has 2 nodes" in complaints and "unet/model.onnx: it has MatMul" in complaints
    Path("graphopt.toml").write_text(entry.format("max-nodes = 2, min-sqnr = 60"))
    assert cli.run(["build"]) == cli.run(["build", "--check"]) == 0
    Path("in/unet/config.json").rename("in/unet/other.json")
    assert cli.run(["build", "--check"]) == 1
