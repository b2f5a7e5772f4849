"""The kernel table and the placement, against the real CUDA provider on stand-in libraries."""

import json
import shutil
import subprocess
import sys
from importlib.resources import files

import numpy as np
import onnx
import onnxruntime
import pytest

import graphopt
from tests.gpu import stand_ins
from tests.support import normal, operators, parse

pytestmark = pytest.mark.skipif(
    not (shutil.which("gcc") and all(path.exists() for path in stand_ins.PROVIDERS)),
    reason="needs gcc and the GPU wheel for Linux",
)
_SIZE = "s = Shape(past) n = Gather(s, one) r = Range(zero, n, one)"
_NUMBERS = {"zero": np.int64(0), "one": np.int64(1)}


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    stand_ins.build(folder := tmp_path_factory.mktemp("stand-ins"))
    return folder


@pytest.fixture
def placed(libraries, tmp_path):
    def place(model, **options):
        result = graphopt.optimize(model, target="ort-cuda", provider="cpu", strict=True, **options)
        result.save(tmp_path / "placed.onnx")
        return result, json.loads(stand_ins.ask(libraries, "place", tmp_path / "placed.onnx"))

    return place


def test_the_table_is_the_providers_own(libraries):
    table = (files("graphopt_passes.common") / "cuda_kernels.txt").read_text("utf-8")
    if onnxruntime.__version__ not in table.partition("\n")[0]:
        pytest.skip("the table is of another version")
    assert stand_ins.ask(libraries, "kernels") == table


@pytest.mark.parametrize("opset", [17, 22])
def test_the_opset_is_one_in_which_every_node_has_a_kernel(placed, opset):
    model = parse(
        """g (float[N,4,8,8] x) => (float[N,4,4,4] y) {
            p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)
            q = Mul(p, p) m = ReduceMean(q, last) e = Add(m, eps) r = Sqrt(e) y = Div(p, r)
        }""".replace("(q, last)", "<axes = [-1]> (q)" if opset < 18 else "(q, last)"),
        opset=opset,
        last=np.array([-1]),
        eps=np.float32(1e-5),
    )
    result, where = placed(model)
    assert result.report.after.opset <= 21
    assert (where["cpu"], where["copies"]) == ({}, [])
    assert any("no kernel for MaxPool" in note for note in result.report.notes)
    assert any("can be captured" in note for note in result.report.notes)


@pytest.mark.parametrize(
    "body",
    [
        f"{_SIZE} y = Mul(r, n)",
        f"{_SIZE} f = Cast <to = 1> (n) p = Relu(past) d = Div(p, f) y = Cast <to = 7> (d)",
        "i = Cast <to = 6> (past) c = Clip(i, low, high) y = Cast <to = 7> (c)",
    ],
)
def test_copies_are_removed(placed, body):
    model = parse(
        f"g (float[B,P] past) => (y) {{ {body} }}", low=np.int32(-1), high=np.int32(1), **_NUMBERS
    )
    model = onnx.shape_inference.infer_shapes(model)
    kept, where = placed(model, skip="avoid-copies")
    assert where["copies"] and any("cannot be captured" in note for note in kept.report.notes)
    result, where = placed(model)
    assert not where["copies"] and any("can be captured" in note for note in result.report.notes)


def test_the_report_names_the_nodes_left_on_the_cpu(placed):
    model = parse("g (float[N,3,3] x) => (float[N] y) { r = Relu(x) [volume] y = Det(r) }")
    result, where = placed(model)
    assert where["cpu"] == {"Det": 1}
    assert "left on the CPU, because CUDA has no Det at opset 17: volume" in result.report.notes


def test_an_encoder_layer_takes_seven_kernels_and_its_mask(placed):
    projections = " ".join(
        f"""{n}0 = MatMul(x, w{n}) {n}1 = Add({n}0, b{n}) {n}2 = Reshape({n}1, heads)
        {n} = Transpose <perm = {perm}> ({n}2)"""
        for n, perm in zip("qkv", ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
    )
    model = parse(
        f"""g (float[B,S,16] x, bool[B,1,S,S] keep) => (float[B,S,16] y)
        <float zero = {{0}}, float low = {{-3.4028235e38}}> {{ {projections}
            mask = Where(keep, zero, low)
            s = MatMul(q, k) m = Add(s, mask) p = Softmax(m) o = MatMul(p, v)
            t = Transpose <perm = [0, 2, 1, 3]> (o) f = Reshape(t, flat)
            a0 = MatMul(f, wo) a1 = Add(a0, bo) a2 = Add(a1, x) a = LayerNormalization(a2, bq, bk)
            u0 = MatMul(a, wu) u1 = Add(u0, bu) u = Gelu(u1)
            d0 = MatMul(u, wd) d1 = Add(d0, bd) d2 = Add(d1, a) y = LayerNormalization(d2, bq, bk)
        }}""",
        opset=20,
        heads=np.array([0, 0, 2, 8]),
        flat=np.array([0, 0, 16]),
        **{f"w{n}": normal(16, 16, seed=at) / 4 for at, n in enumerate("qkvoud")},
        **{f"b{n}": normal(16, seed=at) for at, n in enumerate("qkvoud")},
    )
    result, where = placed(model)
    kernels = {"Attention": 1, "MatMul": 3, "SkipLayerNormalization": 2, "BiasGelu": 1, "Where": 1}
    assert operators(result.model) == where["cuda"] == kernels


def test_bench_binds_its_tensors_and_says_what_forbids_capture(libraries, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(libraries))
    script = """
import sys, numpy as np
from graphopt.ort.session import Backend
from graphopt.ort.timing_job import Entry, time_models
entry = Entry("model", sys.argv[1], {"x": np.ones((2, 3, 3), np.float32)})
print(len(time_models([entry], Backend("cuda", deployed=True, captured=True), 0, 2)[0].run_seconds))
"""
    for body, shown in (("y = Identity(x)", "2"), ("r = Relu(x) y = Det(r)", "graph capture")):
        onnx.save(parse(f"g (float[2,3,3] x) => (y) {{ {body} }}"), tmp_path / "m.onnx")
        command = [sys.executable, "-c", script, tmp_path / "m.onnx"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert shown in (done.stderr if done.returncode else done.stdout[:1])
    with pytest.raises(graphopt.InputError, match="add --provider cuda"):
        graphopt.bench(tmp_path / "m.onnx", cuda_graph=True)
