"""Folds are proved from the nodes alone, and no wrong one is."""

import numpy as np
import pytest

import graphopt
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
