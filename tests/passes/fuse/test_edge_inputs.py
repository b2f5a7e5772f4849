"""Fused kernels where the pattern is more forgiving: hidden NaN, empty axes, and CUDA's habits."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import graphopt
from graphopt.testing import assert_does_not_fire
from tests.deployed import optimized_rightly
from tests.passes.fuse.formulas import BOOL, HALF, INT64, declines, given, model, named, node_of, op
from tests.passes.fuse.test_attention import (
    KEEP,
    LOWEST,
    K,
    Q,
    attend,
    attend_without_nan,
    inputs,
    product,
    sized_feeds,
    split,
)
from tests.support import normal, operators, parse, run

CASES = Path(__file__).with_name("cases")
CUDA = {"target": "ort-cuda", "provider": "cpu"}


def case(name):
    return onnx.parser.parse_model((CASES / f"{name}.onnxtxt").read_text())


@pytest.mark.parametrize("name", ["attention_cosine_zero_padding", "attention_no_detections"])
def test_cases(name):
    optimized_rightly(case(name), dict(np.load(CASES / f"{name}.npz")))


@pytest.mark.parametrize("target", ["ort-cpu", "ort-cuda"])
def test_a_memory_that_a_given_input_leaves_empty(target):
    feeds = dict(np.load(CASES / "attention_empty_memory.npz"))
    options = {"inputs": feeds, "target": target, "provider": "cpu"}
    assert "Softmax" in operators(
        optimized_rightly(case("attention_empty_memory"), feeds, **options)
    )


def unit(x):
    return x / op.Sqrt(op.ReduceSumSquare(x, [-1]))


PAIRS = given("keep", "B", 1, "S", "T", dtype=BOOL)


@pytest.mark.parametrize("options", [{}, CUDA], ids=["Attention", "MultiHeadAttention"])
@pytest.mark.parametrize(
    ("y", "padding"),
    [
        pytest.param(attend(op.Where(KEEP, product(unit(Q), unit(K)), LOWEST)), 0, id="0 / 0"),
        pytest.param(attend(op.Where(KEEP, product(), LOWEST)), np.nan, id="NaN"),
        pytest.param(attend(op.Where(op.Not(PAIRS), LOWEST, product())), np.inf, id="infinity"),
        pytest.param(attend(op.Where(KEEP, product(), LOWEST)), 1e35, id="huge"),
    ],
)
def test_what_a_selection_hides_stays_hidden(y, padding, options):
    before = model(y)
    feeds = sized_feeds(before, B=2, S=3, T=5)
    feeds["keep"][:] = True
    feeds["keep"][0, ..., 3:] = feeds["keep"][1] = False
    feeds["k"][0, 3:] = feeds["k"][1] = feeds["q"][1] = padding
    assert np.isfinite(run(before, feeds)[0]).all()
    assert "Softmax" not in operators(optimized_rightly(before, feeds, **options))


def test_keys_that_share_their_source_with_the_values_need_no_zeros():
    x = op.Log(given("x", "B", "T", 24))
    q, k, v = (split(x @ normal(24, 24, seed=seed)) for seed in range(3))
    left = operators(optimized_rightly(model(attend(op.Where(KEEP, product(q, k), LOWEST), v))))
    assert (left["Attention"], left["Where"]) == (1, 1)


@pytest.mark.parametrize(
    ("y", "reason"),
    [
        (attend(op.Where(PAIRS, product(Q, op.Log(K)), LOWEST)), "from some queries only"),
        (attend_without_nan(product(unit(Q), K)), "for which the model gives zeros"),
    ],
)
def test_a_nan_that_zeros_cannot_keep_out(y, reason):
    declines("fuse-attention", reason, y)


def chosen(x, axis):
    return op.Compress(x, given("which", "C", dtype=BOOL), axis=axis)


def attention_over(q, k):
    return op.Softmax(product(q, k), axis=-1) @ k


X = given("x", "B", 2, "S", 4)


@pytest.mark.parametrize(
    "y",
    named(
        batch=attention_over(*[chosen(X, 0)] * 2),
        queries=attention_over(chosen(X, 2), X),
        keys=attention_over(X, chosen(X, 2)),
        all_but_the_first=attention_over(X, op.Slice(X, [1], [1 << 62], [2])),
        a_count=attention_over(X, op.Slice(X, [0], given("n", 1, dtype=INT64), [2])),
    ),
)
def test_attention_over_an_axis_that_may_be_empty(y):
    declines("fuse-attention", "may be empty", y)


def test_group_norm_of_a_batch_that_may_be_empty():
    x = chosen(given("x", "N", 4, 3), 0)
    unit = op.InstanceNormalization(x.reshape(0, 2, 6), np.ones(2), np.zeros(2))
    declines("fuse-group-norm", "may be empty", unit.reshape(0, 4, 3))


def test_a_gelu_gate_on_rows_that_may_be_empty():
    graph = """g (float[n,2,2560] all, bool[n] which) => (float[?,2,1280] y) {
        x = Compress<axis = 0>(all, which) biased = Add(bias, x)
        left, right = Split <axis = -1, num_outputs = 2> (biased)
        gate = Gelu(right) y = Mul(gate, left) }"""
    before = parse(graph, 20, bias=normal(2560))
    assert_does_not_fire("fuse-split-gelu", before, because="fails on an empty tensor", **CUDA)


def test_the_last_rows_of_a_position_bias_in_both_branches():
    """As in a merged T5 decoder. For no tokens bias[-n:] would be all rows, but Reshape fails."""
    branch = """() => (float[1,N,4] y{0}) {{
        q{0} = Reshape(x, rows) kt{0} = Transpose<perm=[0,2,1]>(k) s{0} = MatMul(q{0}, kt{0})
        last{0} = Slice(bias, back, end, zero) t{0} = Add(s{0}, last{0})
        p{0} = Softmax(t{0}) y{0} = MatMul(p{0}, k) }}"""
    before = parse(
        f"""g (float[1,N,4] x, float[1,P,4] past, bool c) => (float[1,N,4] y)
        <int64[1] zero = {{0}}, int64[1] open = {{-1}}, int64[1] four = {{4}},
         int64[1] end = {{9223372036854775807}}> {{
            n = Shape<start=1, end=2>(x) back = Neg(n) rows = Concat<axis=0>(open, n, four)
            k = Concat<axis=1>(past, x) flat = ReduceSum<keepdims=0>(k, zero)
            turned = Transpose(flat) bias = MatMul(flat, turned)
            y = If(c) <then_branch = a {branch.format(1)},
                       else_branch = b {branch.format(2)}> }}""",
        23,
    )
    feeds = sized_feeds(before, N=2, P=3)
    assert operators(optimized_rightly(before, feeds))["Attention"] == 2


def bias_of(after, feeds):
    after.graph.output.add(name=node_of(after, "MultiHeadAttention")[0].input[5])
    return run(after, feeds)[-1]


@pytest.mark.parametrize(
    "before",
    named(
        chosen=case("cuda_masked_row_nan"),
        computed=model(attend(product() + (1.0 - PAIRS.to(onnx.TensorProto.FLOAT)) * LOWEST)),
        floored=model(attend(op.Max(product() + op.Where(PAIRS, 0.0, -np.inf), LOWEST))),
    ),
)
def test_cuda_can_multiply_the_bias_by_log2_e(before):
    feeds = sized_feeds(before, B=2, S=3, T=3)
    feeds["keep"][0, 0, 1] = False
    bias = bias_of(optimized_rightly(before, feeds, **CUDA), feeds)
    assert -1e30 < bias.min() < -1e28


@pytest.mark.parametrize("options", [{}, {"float16": True, "min_sqnr": 20}])
def test_cuda_gets_the_usual_scale_where_there_is_no_bias(options):
    before = case("cuda_t4_scale_ignored")
    feeds = sized_feeds(before, B=2, S=3, T=5)
    if options:
        after = graphopt.optimize(before, inputs=feeds, **options, **CUDA).model
    else:
        after = optimized_rightly(before, feeds, **CUDA)
    assert node_of(after, "MultiHeadAttention")[1]["scale"] == 0.25


def test_float16_queries_are_not_scaled_up():
    q, k, v = inputs(HALF)
    after = graphopt.optimize(model(attend(product(q, k), v)), strict=True, **CUDA).model
    assert operators(after) == {"Attention": 1}


@pytest.mark.parametrize(("test", "fused"), [("Greater", 1), ("Equal", 0)])
def test_an_empty_sample_counts_only_in_the_branch_that_it_takes(test, fused):
    before = parse(
        f"""g (float[1,3,4] q, float[1,T,4] k) => (float[1,3,4] y) <int64[1] zero = {{0}}> {{
            count = Shape<start=1, end=2>(k) c = {test}(count, zero)
            y = If(c) <else_branch = b () => (float[1,3,4] e) {{ e = Relu(q) }},
                then_branch = a () => (float[1,3,4] o) {{ kt = Transpose<perm=[0,2,1]>(k)
                    s = MatMul(q, kt) p = Softmax(s) o = MatMul(p, k) }}> }}""",
        23,
    )
    feeds = sized_feeds(before, T=0)
    assert operators(optimized_rightly(before, feeds, inputs=feeds))["Attention"] == fused


def test_a_pad_that_fills_an_empty_axis_stays_before_its_conv():
    y = op.Conv(op.Pad(chosen(given("x", 1, 2, "L"), 2), [0, 0, 2, 0, 0, 2]), normal(2, 2, 3))
    declines("fold-pads", "may be empty", y)
