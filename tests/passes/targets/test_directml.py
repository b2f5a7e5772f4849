import onnx
import pytest

import graphopt
from tests.support import normal, operators, optimized, parse


def attention(guard="w = Identity(a)", mask="float[N,1,1,S] m", bias="b = Identity(m)"):
    return parse(
        f"""g (float[N,S,16] x, {mask}) => (float[N,S,16] y) <int64[4] heads = {{0, 0, 2, 8}},
            int64[3] whole = {{0, 0, 16}}, float zero = {{0}}, float hidden = {{-inf}}> {{
        q0 = MatMul(x, wq) k0 = MatMul(x, wk) v0 = MatMul(x, wv)
        q1 = Reshape(q0, heads) k1 = Reshape(k0, heads) v1 = Reshape(v0, heads)
        q = Transpose<perm=[0,2,1,3]>(q1) k = Transpose<perm=[0,2,3,1]>(k1)
        v = Transpose<perm=[0,2,1,3]>(v1) {bias}
        s = MatMul(q, k) t = Add(s, b) a = Softmax(t) {guard} c = MatMul(w, v)
        u = Transpose<perm=[0,2,1,3]>(c) y = Reshape(u, whole) }}""",
        opset=17,
        **{f"w{name}": normal(16, 16, seed=at) / 4 for at, name in enumerate("qkv")},
    )


def test_an_attention_bias_has_its_whole_batch_and_heads():
    model = onnx.shape_inference.infer_shapes(optimized(attention(), target="directml"))
    [node] = [node for node in model.graph.node if node.domain]
    model.graph.output.add(name=node.input[5])
    feeds = {"x": normal(3, 5, 16), "m": normal(3, 1, 1, 5)}
    assert graphopt.testing.run(model, feeds)[-1].shape == (3, 2, 5, 5)


@pytest.mark.parametrize("target", ["ort-cuda", "directml"])
def test_attention_behind_a_nan_guard_is_packed_and_keeps_its_rows_of_zeros(target):
    guard = "n = IsNaN(a) w = Where(n, zero, a)"
    model = attention(guard, "bool[N,1,1,S] m", "b = Where(m, zero, hidden)")
    mask = normal(3, 1, 1, 5) > 0
    mask[1] = False
    result = optimized(model, {"x": normal(3, 5, 16), "m": mask}, target=target)
    assert [n.op_type for n in result.graph.node if n.domain] == ["Attention"]
    assert "MatMul" not in operators(result) and result.opset_import[0].version == 17


@pytest.mark.parametrize(
    ("line", "opset"), [("y = Conv(x, w)", 21), ("y = GridSample(x, grid)", 19)]
)
def test_the_opset_is_one_with_kernels(line, opset):
    arrays = {"w": normal(2, 2, 1, 1), "grid": normal(1, 3, 3, 2)}
    model = parse(f"g (float[1,2,4,4] x) => (y) {{ {line} }}", opset=22, **arrays)
    assert graphopt.optimize(model, target="directml", strict=True).report.after.opset == opset


def test_what_stays_on_the_cpu_is_named():
    model = parse("g (float[4] x) => (float[4] y) { y = Gelu(x) }", opset=20)
    notes = " ".join(graphopt.optimize(model, target="directml").report.notes)
    assert "no such Gelu" in notes and "never run" in notes


@pytest.mark.parametrize(("rows", "count"), [(64, 1), (48, 0)])
def test_four_bits_need_whole_blocks(rows, count):
    graph = f"g (float[N,{rows}] x) => (y) {{ h = MatMul(x, w) y = MatMul(h, v) }}"
    model = parse(graph, w=normal(rows, 64), v=normal(64, 64))
    result = graphopt.optimize(model, target="directml", int4=True, min_sqnr=10, strict=True)
    assert operators(result.model)["MatMulNBits"] == count + 1
