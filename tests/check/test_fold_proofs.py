"""Folds are proved from the nodes alone, and no wrong one is."""

import numpy as np
import pytest

import graphopt
from graphopt.check.compare.sampling import Sampling
from tests.support import normal, parse, propose

W, B = normal(4, 2, 3, 3), normal(4, seed=1)
K, C = normal(4, 1, 1, seed=2), normal(4, 1, 1, seed=3)
SCALED, SHIFTED = W * K[..., None], np.float32(np.float64(B) * K.ravel() + C.ravel())
AFFINE = "p = Conv<group=2>(x, w, b) q = Mul(k, p) y = Add(q, c)"
ALONE = "y = Conv<group=2>(x, w, b)"


def model(body, **arrays):
    return parse(f"g (float[N,4,H,W] x) => (y) {{ {body} }}", opset=17, **arrays)


def method(old, new, **arrays):
    before = model(old, **{"w": W, "b": B, "k": K, "c": C} | arrays)
    record, _ = propose(before, new)
    return record.method if record.committed else record.verdict


def test_a_right_fold_is_proved():
    assert method(AFFINE, model(ALONE, w=SCALED, b=SHIFTED)) == "proved"


def one_off(array, factor):
    changed = array.copy()
    changed.flat[-1] *= factor
    return changed


@pytest.mark.parametrize(
    ("body", "weight", "bias"),
    [
        (ALONE, one_off(SCALED, 1.001), SHIFTED),
        (ALONE, SCALED, one_off(SHIFTED, 1.001)),
        (ALONE, SCALED, B + C.ravel()),
        (ALONE, W * K[::-1, None], SHIFTED),
        ("y = Conv<group=2>(x, w)", SCALED, SHIFTED),
        ("y = Conv<group=2, pads=[1,0,0,0], dilations=[2,1]>(x, w, b)", SCALED, SHIFTED),
    ],
)
def test_a_wrong_fold_is_rejected(body, weight, bias):
    assert method(AFFINE, model(body, w=weight, b=bias)) == "rejected"


def test_a_scale_of_the_input_goes_to_its_group():
    old = "s = Mul(x, k) y = Conv<group=2>(s, w, b)"
    right = W * K.reshape(2, 1, 2, 1, 1).repeat(2, 1).reshape(4, 2, 1, 1)
    assert method(old, model(ALONE, w=right, b=B)) == "proved"
    assert method(old, model(ALONE, w=SCALED, b=B)) == "rejected"


def test_shifts_that_round_and_results_that_are_floored_are_not_proved():
    rounding = "p = Conv<group=2>(x, w, b) q = Add(p, c) y = Sub(q, c)"
    assert method(rounding, model(ALONE, w=W, b=B), c=np.float32(2**23)) != "proved"
    floored = model("p = Conv<group=2>(x, w) q = Mul(p, k) y = Floor(q)", w=W, k=K)
    rule = graphopt.rule(graphopt.op.Mul(graphopt.op.Conv("x", "w"), "k"))
    plugin = graphopt.Pass("fold", [rule(lambda rw, x: rw.op.Conv(x, SCALED, group=2))])
    records = graphopt.optimize(floored, plugins=[plugin], passes=["fold"]).report.rewrites
    assert records and "proved" not in [record.method for record in records]


@pytest.mark.parametrize(
    ("shape", "layer", "weight"),
    [
        ("N,4,5,5", "Conv<pads=[1,1,1,1]>", (4, 4, 3, 3)),
        ("N,4,5", "ConvTranspose<group=2>", (4, 2, 3)),
        ("N,4", "Gemm<transB=1, alpha=2.0>", (4, 4)),
        ("N,4", "MatMul", (4, 4)),
    ],
)
def test_batch_norm_is_folded_by_proof(shape, layer, weight):
    body = f"p = {layer}(x, w) y = BatchNormalization(p, b, c, b, v)"
    arrays = {"w": normal(*weight), "b": B, "c": C.ravel(), "v": abs(B)}
    before = parse(f"g (float[{shape}] x) => (y) {{ {body} }}", opset=17, **arrays)
    [record] = graphopt.optimize(before, strict=True).report.rewrites
    assert record.method == "proved"


def heads(body, **arrays):
    return parse(f"g (float[N,4] x, float[2,N,2] z) => (y) {{ {body} }}", opset=17, **arrays)


def verdict(old, new):
    record, _ = propose(old, new)
    return record.method if record.committed else record.verdict


def test_a_factor_is_proved_through_views_and_across_a_product():
    body = """p = MatMul(x, w) q = Add(p, b) r = Reshape(q, split) t = Transpose<perm=[1,0,2]>(r)
        a = Mul(t, k) u = Transpose<perm=[0,2,1]>(z) v = Mul(u, k) y = MatMul(a, v)"""
    arrays = {"w": normal(4, 4), "b": B, "split": np.array([-1, 2, 2]), "k": np.float32(0.3)}
    result = graphopt.optimize(heads(body, **arrays), strict=True)
    assert "Mul" not in [node.op_type for node in result.model.graph.node]
    assert {record.method for record in result.report.rewrites} == {"proved"}


@pytest.mark.parametrize(
    ("perm", "factor", "bias"), [("1,0", 1.001, 1), ("1,0", 1, 2), ("0,1", 1, 1)]
)
def test_a_wrong_fold_through_a_view_is_rejected(perm, factor, bias):
    def square(body, **arrays):
        return parse(
            f"g (float[4,4] x) => (y) {{ p = MatMul(x, w) q = Add(p, b) {body} }}", **arrays
        )

    old = square("t = Transpose<perm=[1,0]>(q) y = Mul(t, k)", w=normal(4, 4), b=B, k=np.float32(3))
    new = square(f"y = Transpose<perm=[{perm}]>(q)", w=normal(4, 4) * 3 * factor, b=B * 3 * bias)
    assert verdict(old, new) == "rejected"


def test_a_factor_for_each_row_after_a_transpose_is_not_taken_for_the_channels():
    head = "g (float[4,4] x) => (y) { p = MatMul(x, w)"
    old = parse(f"{head} t = Transpose(p) y = Mul(t, k) }}", w=normal(4, 4), k=B)
    assert verdict(old, parse(f"{head} y = Transpose(p) }}", w=normal(4, 4) * B)) == "rejected"


@pytest.mark.parametrize(
    ("new", "gain", "outcome"),
    [
        ("MatMul(a, z)", 6, "proved"),
        ("MatMul(a, z)", 6.01, "rejected"),
        ("MatMul(z, a)", 6, "rejected"),
    ],
)
def test_factors_on_both_operands(new, gain, outcome):
    def product(body, **numbers):
        arrays = {name: np.float32(number) for name, number in numbers.items()}
        return parse(f"g (float[4,4] x, float[4,4] z) => (y) {{ {body} }}", **arrays)

    old = product("a = Mul(x, s) b = Div(z, t) y = MatMul(a, b)", s=3, t=0.5)
    assert verdict(old, product(f"a = Mul(x, s) y = {new}", s=gain)) == outcome


@pytest.mark.parametrize(
    ("step", "number", "outcome"),
    [("Add(c, x)", 0, "proved"), ("Div(x, c)", 1, "proved"), ("Sub(c, x)", 0, "rejected"),
     ("Div(c, x)", 1, "rejected"), ("Mul(x, c)", 0, "rejected")],
)  # fmt: skip
def test_neutral_operands(step, number, outcome):
    old = model(f"s = {step} y = Relu(s)", c=np.float32(number))
    assert verdict(old, model("y = Relu(x)")) == outcome


def test_regions_that_differ_only_in_weights_that_pass_through_are_run_once(monkeypatch):
    layers = (f"p{at} = Pad(y{at}, pads) y{at + 1} = Conv(p{at}, w{at}, b{at})" for at in range(3))
    arrays = {f"w{at}": normal(4, 4, 3, 3, seed=at) for at in range(3)}
    arrays |= {f"b{at}": normal(4, seed=at) for at in range(3)}
    signature = "g (float[1,4,6,6] y0) => (y3)"
    chain = parse(f"{signature} {{ {' '.join(layers)} }}", pads=np.tile([0, 0, 1, 1], 2), **arrays)
    regions, sample = [], Sampling._sample_region
    monkeypatch.setattr(Sampling, "_sample_region", lambda *a: regions.append(a) or sample(*a))
    report = graphopt.optimize(chain, strict=True).report
    assert (report.after.nodes, len(regions)) == (3, 1)
