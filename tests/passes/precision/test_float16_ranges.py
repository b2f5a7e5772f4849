"""Inputs that the samples say nothing about: longer ones, and those with masked rows."""

import numpy as np
import onnx
import pytest

import graphopt
from tests.passes.precision.helpers import IN_HALF, case, in_half, sqnr
from tests.support import normal, operators, parse

LOWEST = np.finfo(np.float32).min


def converted(model, calibration, **options):
    result = graphopt.optimize(
        model, calibration=calibration, strict=True, provider="cpu", **IN_HALF, **options
    )
    onnx.checker.check_model(result.model, full_check=True)
    return result.model


def assert_holds(model, after, feeds):
    """Where float16 is rounded, and where a CPU hides that."""
    assert sqnr(model, in_half(after), [feeds]) > 35
    assert sqnr(model, after, [feeds]) > 35


def halves(model, op_type):
    inferred = onnx.shape_inference.infer_shapes(model).graph
    half = {v.name for v in inferred.value_info if v.type.tensor_type.elem_type == 10}
    return sum(node.op_type == op_type and node.input[0] in half for node in inferred.node)


@pytest.mark.parametrize(
    "name", ["f16_left_padded_causal", "float16_mask_input", "float16_pooling_by_matmul"]
)
def test_known_faults(name):
    model, feeds, calibration = case(name)
    after = converted(model, calibration)
    assert_holds(model, after, feeds)
    assert halves(after, "MatMul")


_SCAN = """s = Scan <num_scan_inputs = 1, body = b (float[1,8] old, float[8] row)
    => (float[1,8] new) { new = Add(old, row) }> (start, r)"""
SUMS = {
    "MatMul": "s = MatMul(m, r)",
    "Gemm": "t = Transpose(m) s = Gemm <transA = 1> (t, r)",
    "Einsum": 's = Einsum <equation = "bs,sd->bd"> (m, r)',
    "implicit Einsum": 's = Einsum <equation = "bs,sd"> (m, r)',
    "Einsum with a weight": 'e = Einsum <equation = "sd,dk->k"> (r, w) s = Reshape(e, row)',
    "Conv": """t = Transpose(r) a = Unsqueeze(t, one) k = Unsqueeze(m, one) c = Conv(a, k)
        s = Reshape(c, row)""",
    "ReduceSum": "s = ReduceSum(r, zero)",
    "CumSum": "c = CumSum(r, axis) s = Gather(c, last)",
    "ScatterND": """f = Transpose(m) z = Sub(f, f) at = Cast <to = 7> (z)
        s = ScatterND <reduction = "add"> (start, at, r)""",
    "Softmax across": "t = Transpose(m) p = Softmax(t) q = Transpose(p) s = MatMul(q, r)",
    "Scan": _SCAN,
}


@pytest.mark.parametrize("kind", SUMS)
def test_a_sum_over_a_dynamic_axis_stays_float32_until_it_is_divided(kind):
    model = parse(
        f"""g (float[S,8] x, float[1,S] m) => (float[1,8] y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] last = {{-1}}, int64 axis = {{0}},
         int64[2] row = {{1, 8}}, float[1,8] start = {{0, 0, 0, 0, 0, 0, 0, 0}}> {{
            h = MatMul(x, w) r = Relu(h) {SUMS[kind]} u = MatMul(s, v)
            n = ReduceSum(m, one) d = Div(u, n) y = MatMul(d, v) }}""",
        w=np.abs(normal(8, 8)) / 4,
        v=np.abs(normal(8, 8, seed=1)) / 8,
    )
    short, long = (
        {"x": np.abs(normal(size, 8)) * 30, "m": np.ones((1, size), np.float32)}
        for size in (8, 4096)
    )
    after = converted(model, short)
    assert_holds(model, after, long)
    assert halves(after, "MatMul") == 2
    bodies = [it.g for node in after.graph.node for it in node.attribute if it.HasField("g")]
    assert all(body.node[-1].op_type == "Add" for body in bodies)


def test_a_long_fixed_sum_has_room_for_a_fuller_mask():
    model = parse(
        """g (float[2048,8] x, float[1,2048] m) => (float[1,8] y) {
            h = MatMul(x, w) y = MatMul(m, h) }""",
        w=np.abs(normal(8, 8)),
    )
    full = {"x": np.abs(normal(2048, 8)) * 20, "m": np.ones((1, 2048), np.float32)}
    assert_holds(model, converted(model, full | {"m": np.eye(1, 2048, dtype=np.float32)}), full)


def attention(masking, inputs, heads=2):
    return parse(
        f"""g (float[N,T,16] x, {inputs}) => (float[N,T,16] y)
        <int64[4] split = {{0, 0, {heads}, {16 // heads}}}, int64[3] merge = {{0, 0, 16}},
         float zero = {{0}}, float one = {{1}}, float big = {{-1e9}}, float some = {{-10000}}> {{
            q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
            qs = Reshape(q, split) ks = Reshape(k, split) vs = Reshape(v, split)
            qt = Transpose <perm = [0,2,1,3]> (qs) kt = Transpose <perm = [0,2,3,1]> (ks)
            vt = Transpose <perm = [0,2,1,3]> (vs) a = MatMul(qt, kt) {masking}
            p = Softmax(b) o = MatMul(p, vt) ot = Transpose <perm = [0,2,1,3]> (o)
            r = Reshape(ot, merge) y = MatMul(r, wo) }}""",
        **{name: normal(16, 16, seed=at) / 5 for at, name in enumerate(["wq", "wk", "wv", "wo"])},
    )


CAUSAL = np.tri(6, dtype=bool)[None, None]
PADDED = np.arange(6).reshape(1, 1, 1, 6) >= 2
ALLOWED = CAUSAL & PADDED


def additive(allowed, number):
    return np.where(allowed, 0, number).astype(np.float32)


_INPUT = "b = Add(a, m)", "float[N,1,T,T] m"
MASKS = {
    "lowest input": (*_INPUT, {"m": additive(ALLOWED, LOWEST)}),
    "moderate input": (*_INPUT, {"m": additive(ALLOWED, -1e4)}),
    "infinite input": (*_INPUT, {"m": additive(CAUSAL, -np.inf)}),
    "for each head": (
        "b = Add(a, m)",
        "float[N,2,T,T] m",
        {"m": additive(np.concatenate([ALLOWED, CAUSAL], 1), -1e9)},
    ),
    "selected": ("w = Where(m, zero, big) b = Add(a, w)", "bool[N,1,T,T] m", {"m": ALLOWED}),
    "filled": ("b = Where(m, a, big)", "bool[N,1,T,T] m", {"m": ALLOWED}),
    "scaled": (
        "f = Cast <to = 1> (m) g = Sub(one, f) w = Mul(g, some) b = Add(a, w)",
        "int64[N,1,T,T] m",
        {"m": ALLOWED.astype(np.int64)},
    ),
    "two": (
        "w = Where(m, zero, big) u = Where(n, zero, big) c = Add(a, w) b = Add(c, u)",
        "bool[N,1,T,T] m, bool[N,1,1,T] n",
        {"m": CAUSAL, "n": PADDED},
    ),
}


@pytest.mark.parametrize(
    "options", [{}, {"opset": 23}, {"target": "ort-cuda"}], ids=["decomposed", "standard", "cuda"]
)
@pytest.mark.parametrize("kind", MASKS)
def test_masked_rows_are_right_though_no_sample_has_one(kind, options):
    *parts, masks = MASKS[kind]
    model, feeds = attention(*parts), {"x": normal(1, 6, 16), **masks}
    plain = {name: np.full_like(m, m.dtype != np.float32) for name, m in masks.items()}
    after = converted(model, feeds | plain, **options)
    counts = operators(after)
    if fused := [name for name in ("Attention", "MultiHeadAttention") if counts[name]]:
        assert halves(after, fused[0]) or halves(after, "Split")
    else:
        assert halves(after, "MatMul") == counts["MatMul"]
    assert sqnr(model, after, [feeds]) > 35
    assert graphopt.verify(model, after, inputs=feeds, min_sqnr=35, provider="cpu")
