import numpy as np
import onnxruntime
import pytest
from onnx import helper

import graphopt
from tests.passes.fuse.formulas import (
    BOOL,
    FLOAT,
    HALF,
    INT64,
    declines,
    fused,
    given,
    model,
    named,
    node_of,
    op,
)
from tests.support import assert_same_outputs, normal, operators, optimized, random_feeds

LOWEST = float(np.finfo(np.float32).min)
ONE_NODE = {"Attention": 1}


def sized_feeds(before, **sizes):
    dims = [dim for info in before.graph.input for dim in info.type.tensor_type.shape.dim]
    names = dict.fromkeys(dim.dim_param for dim in dims if dim.dim_param)
    return random_feeds(before, [sizes[name] for name in names])


def split(x, heads=4):
    return x.reshape(0, 0, heads, 6).transpose(0, 2, 1, 3)


def merge(y):
    return y.transpose(0, 2, 1, 3).reshape(0, 0, -1)


def inputs(dtype=FLOAT, keys="T", kv_heads=4):
    query = split(given("q", "B", "S", 24, dtype=dtype))
    key, value = (given(name, "B", keys, 6 * kv_heads, dtype=dtype) for name in "kv")
    return query, split(key, kv_heads), split(value, kv_heads)


Q, K, V = inputs()
KEEP = given("keep", "B", 1, 1, "T", dtype=BOOL)


def product(q=Q, k=K):
    return q @ k.transpose(0, 1, 3, 2)


def attend(scores, v=V):
    return merge(op.Softmax(scores, axis=-1) @ v)


def attend_without_nan(scores):
    weights = op.Softmax(scores, axis=-1)
    return merge(op.Where(op.IsNaN(weights), 0.0, weights) @ V)


def repeat(x, axis=2):
    copies = [1, 1, 1, 1, 1]
    copies[axis] = 2
    repeated = op.Expand(op.Unsqueeze(x, [axis]), copies)
    return op.Reshape(repeated, op.Concat([0, 4], op.Shape(x, start=2), axis=0))


@pytest.mark.parametrize(
    ("scores", "scale"),
    [
        pytest.param(product(), 1, id="none"),
        pytest.param(product() / 4.0, 0.25, id="on the scores"),
        pytest.param(product(0.25 * Q), 0.25, id="on the queries"),
        pytest.param((Q * 0.5) @ (K.transpose(0, 1, 3, 2) * 0.5), 0.25, id="on both operands"),
    ],
)
def test_the_scale_wherever_it_is(scores, scale):
    result = optimized(model(attend(scores)))
    assert operators(result) == ONE_NODE
    expected = {"q_num_heads": 4, "kv_num_heads": 4, "scale": scale}
    assert node_of(result, "Attention")[1] == expected


def folded(x):
    return op.Reshape(x, op.Concat([-1], op.Shape(x, start=2), axis=0))


def unfolded(x):
    return op.Reshape(x, op.Concat([-1, 4], op.Shape(x, start=1), axis=0))


def with_heads_in_the_batch(mask=None):
    scores = folded(Q) @ folded(K).transpose(0, 2, 1)
    scores = scores if mask is None else folded(unfolded(scores) + mask)
    return merge(unfolded(op.Softmax(scores, axis=-1) @ folded(V)))


def by_einsum():
    q, k, v = (given(name, "B", "S", 24).reshape(0, 0, 4, 6) for name in "qkv")
    weights = op.Softmax(op.Einsum(q, k, equation="...qhd,...khd->...hqk") * 0.5, axis=-1)
    return op.Einsum(weights, v, equation="bhqk,bkhd->bqhd").reshape(0, 0, 24)


def with_one_head():
    q, k, v = (given(name, "B", "S", 8) for name in "qkv")
    return op.Softmax(q @ k.transpose(0, 2, 1), axis=2) @ v


def already_split():
    q, k, v = (given(name, "B", 4, "S", 6) for name in "qkv")
    return op.Softmax(product(q, k), axis=-1) @ v


def in_half(softmax_type, core_type):
    q, k, v = (each.to(core_type) for each in inputs(HALF))
    weights = op.Softmax((product(q, k) * 0.25).to(softmax_type), axis=-1).to(core_type)
    return merge(weights @ v).to(HALF)


@pytest.mark.parametrize(
    "y",
    named(
        heads_in_the_batch=with_heads_in_the_batch(),
        einsum=by_einsum(),
        one_head=with_one_head(),
        already_split=already_split(),
        softcap=attend(op.Tanh(product() / 30.0) * 20.0),
        single_softmax=in_half(FLOAT, HALF),
    ),
)
def test_spellings(y):
    assert fused(y) == ONE_NODE


def test_a_core_in_single_precision_stays_so():
    assert fused(in_half(FLOAT, FLOAT))["Cast"] == 4


@pytest.mark.skipif(
    onnxruntime.__version__.startswith("1.30."), reason="this version cannot load the original"
)
def test_all_in_half_precision():
    assert fused(in_half(HALF, HALF)) == ONE_NODE


def test_one_projection_for_queries_keys_and_values():
    stacked = given("x", "B", "S", 72).reshape(0, 0, 3, 4, 6).transpose(2, 0, 3, 1, 4)
    q, k, v = (op.Gather(stacked, at) for at in range(3))
    assert fused(attend(product(q, k), v)).keys() <= {"Attention", "Slice", "Split"}


@pytest.mark.parametrize(("kv_heads", "share"), [(2, repeat), (1, lambda x: x)])
def test_grouped_keys_are_not_repeated(kv_heads, share):
    q, k, v = inputs(kv_heads=kv_heads)
    result = optimized(model(attend(product(q, share(k)), share(v))))
    assert operators(result) == ONE_NODE
    assert node_of(result, "Attention")[1]["kv_num_heads"] == kv_heads


def test_keys_that_are_tiled_stay_repeated():
    q, k, v = inputs(kv_heads=2)
    result = optimized(model(attend(product(q, repeat(k, axis=1)), repeat(v, axis=1))))
    assert operators(result)["Attention"] == 1
    assert operators(result)["Expand"] == 2


def with_cache(mask=None):
    q, *new = inputs(keys="S", kv_heads=2)
    pasts = (given(name, "B", 2, "P", 6) for name in ("past_key", "past_value"))
    k, v = (op.Concat(past, part, axis=-2) for past, part in zip(pasts, new, strict=True))
    scores = product(q, repeat(k))
    return model(attend(scores if mask is None else scores + mask, repeat(v)), k, v)


def test_the_cache_is_taken_in():
    before = with_cache()
    after = optimized(before)
    assert operators(after) == ONE_NODE
    assert_same_outputs(before, after, sized_feeds(before, B=2, S=3, P=0))


@pytest.mark.parametrize(("skip", "scale"), [([], 1), (["scale-queries"], 0.12499999)])
def test_a_decoder_gets_scaled_queries_whatever_its_scale(skip, scale):
    q = given("q", "B", 30, "S", 64)
    k, v = (given(name, "B", 30, "T", 64) for name in "kv")
    before = model(op.Softmax(product(q, k) * 0.12499999, axis=-1) @ v)
    result = graphopt.optimize(before, target="ort-cpu", skip=skip, strict=True)
    assert node_of(result.model, "Attention")[1]["scale"] == np.float32(scale)


def test_a_mask_whose_length_has_a_name_of_its_own():
    before = with_cache(op.Where(given("keep", "B", 1, 1, "total", dtype=BOOL), 0.0, LOWEST))
    feeds = sized_feeds(before, B=2, S=3, P=4, total=7)
    assert "Softmax" not in operators(optimized(before, feeds, inputs=feeds))


def test_a_mask_that_is_cut_to_the_length_of_the_cache():
    q, *new = inputs(keys="S")
    pasts = (given(name, "B", 4, "P", 6) for name in ("past_key", "past_value"))
    k, v = (op.Concat(past, part, axis=2) for past, part in zip(pasts, new, strict=True))
    mask = op.Where(given("keep", "B", 1, 1, 200, dtype=BOOL), 0.0, LOWEST)
    mask = op.Slice(mask, [0], op.Shape(k, start=2, end=3), [3])
    left = operators(optimized(model(attend(product(q, k) + mask, v), k, v)))
    assert (left["Attention"], left["Softmax"]) == (1, 0)


def test_tensorrt_gets_no_attention_that_it_cannot_build():
    assert "Attention" not in operators(optimized(with_cache(), target="tensorrt"))
    asked = {"target": "tensorrt", "enable": "fuse-attention"}
    assert "Attention" not in operators(optimized(with_cache(), **asked))  # No float32 kernel.


def test_ort_cpu_keeps_the_pattern_where_it_has_no_kernel():
    result = graphopt.optimize(model(attend(product()), opset=25), target="ort-cpu")
    assert "Attention" not in operators(result.model)
    assert "no kernel from opset 25" in result.report.hints[0].message


PADDING = (1.0 - given("keep", "B", 1, 1, "T", dtype=INT64).to(FLOAT)) * LOWEST
POSITIONS = given("bias", 1, 4, "S", "T")


@pytest.mark.parametrize(
    "y",
    named(
        additive=attend(product() + PADDING),
        added_first=attend(op.Where(KEEP, 0.0, LOWEST) + product()),
        before_the_scale=attend((product() + op.Where(KEEP, 0.0, -10000.0)) * 0.5),
        filled=attend(op.Where(KEEP, product(), LOWEST)),
        filled_where_true=attend(op.Where(op.Not(KEEP), -np.inf, product())),
        nan_becomes_zero=attend_without_nan(product() + op.Where(KEEP, 0.0, -np.inf)),
        lowest_and_no_nan=attend_without_nan(product() + op.Where(KEEP, 0.0, LOWEST)),
        position_bias=attend(op.Where(KEEP, product() + POSITIONS, LOWEST)),
        floored=attend(op.Max(product() + op.Where(KEEP, 0.0, -np.inf), LOWEST)),
        two_masks=attend(product() + op.Where(KEEP, 0.0, LOWEST) + POSITIONS),
        heads_in_the_batch=with_heads_in_the_batch(PADDING),
    ),
)
def test_masks_agree_on_padded_and_empty_rows(y):
    before = model(y)
    feeds = sized_feeds(before, B=4, S=3, T=5)
    rows = [[0, 0, 1, 1, 1], [1, 1, 1, 0, 0], [1, 1, 1, 1, 1], [0, 0, 0, 0, 0]]
    feeds["keep"] = np.array(rows, feeds["keep"].dtype).reshape(4, 1, 1, 5)
    assert "Softmax" not in operators(optimized(before, feeds))


@pytest.mark.parametrize("hidden", [LOWEST, -np.inf])
@pytest.mark.parametrize("finish", [attend, attend_without_nan])
def test_a_mask_that_is_an_input(finish, hidden):
    before = model(finish(product() + given("mask", "S", "T")))
    feeds = random_feeds(before)
    feeds["mask"][0], feeds["mask"][1, :2] = hidden, hidden
    feeds["mask"][2] = [LOWEST, -np.inf, LOWEST, -np.inf, -np.inf]
    assert "Softmax" not in operators(optimized(before, feeds))


@pytest.mark.parametrize("hidden", [-65504.0, -10000.0, -np.inf])
def test_a_half_precision_mask(hidden):
    q, k, v = inputs(HALF)
    before = model(attend(product(q, k) * 0.25 + op.Where(KEEP, 0.0, hidden).to(HALF), v))
    feeds = sized_feeds(before, B=2, S=3, T=5)
    feeds["keep"][0] = False
    assert "Softmax" not in operators(optimized(before, feeds))


def test_a_bias_of_zeros_is_dropped():
    assert fused(attend(product() + op.ConstantOfShape(op.Shape(Q[:1])) * 0.0)) == ONE_NODE


def test_a_mask_for_each_window():
    q, k, v = (split(given(name, 6, 5, 24)) for name in "qkv")
    scores = product(q, k).reshape(2, 3, 4, 5, 5) + normal(3, 1, 5, 5)
    assert fused(attend(scores.reshape(6, 4, 5, 5), v)) == ONE_NODE


def test_inside_a_branch():
    before = model(attend(product() + op.Where(KEEP, 0.0, LOWEST)))
    graph = before.graph
    taken = helper.make_graph(graph.node, "taken", [], graph.output)
    result = helper.make_value_info("y", graph.input[0].type)
    passed_on = helper.make_value_info("same", result.type)
    other = helper.make_graph([helper.make_node("Neg", ["q"], ["same"])], "other", [], [passed_on])
    choice = helper.make_node("If", ["c"], ["y"], then_branch=taken, else_branch=other)
    condition = helper.make_tensor_value_info("c", BOOL, [])
    graph.CopyFrom(
        helper.make_graph(
            [choice], "choice", [*graph.input, condition], [result], graph.initializer
        )
    )
    feeds = sized_feeds(before, B=2, S=3, T=5) | {"c": np.array(True)}
    assert operators(optimized(before, feeds))["Attention"] == 1


def causal_spellings():
    q = k = v = split(given("x", "B", "S", 24))
    scores = product(q, k)
    square = op.Shape(scores, start=2)
    count = op.Range(0, op.Gather(square, 0), 1)
    rows, columns = op.Unsqueeze(count, [1]), op.Unsqueeze(count, [0])
    hidden = op.Expand(np.float32(-np.inf), op.Gather(square, [0, 0]))
    fixed = [split(given(name, "B", 5, 24)) for name in "qkv"]
    yield attend(scores + op.Trilu(hidden, 1), v), True
    yield attend(op.Where(op.LessOrEqual(columns, rows), scores, LOWEST), v), True
    yield attend(product(*fixed[:2]) + np.triu(np.full((5, 5), LOWEST), 1), fixed[2]), True
    yield attend(scores + op.Trilu(hidden, 2), v), False
    yield attend(op.Where(op.LessOrEqual(rows, columns), scores, LOWEST), v), False
    yield attend(product(*fixed[:2]) + np.triu(np.full((5, 5), -1e4), 1), fixed[2]), False


@pytest.mark.parametrize(("y", "is_causal"), list(causal_spellings()))
def test_causal_masks(y, is_causal):
    result = optimized(model(y))
    assert ("is_causal" in node_of(result, "Attention")[1]) == is_causal
    assert not is_causal or operators(result) == ONE_NODE


def test_keys_that_are_longer_than_their_name_says_stay_masked_alike():
    q, k, v = inputs(keys="S")
    length = op.Gather(op.Shape(q, start=2), [0, 0])
    before = model(attend(product(q, k) + op.Trilu(op.Expand(np.float32(-np.inf), length), 1), v))
    optimized(before, {"q": normal(2, 1, 24), "k": normal(2, 5, 24), "v": normal(2, 5, 24, seed=1)})


def near_misses():
    scores = product()
    weights = op.Softmax(scores, axis=-1)
    return [
        ("its Softmax has axis=2", [merge(op.Softmax(scores, axis=2) @ V)]),
        ("weights are used elsewhere", [merge(weights @ V), weights]),
        ("scores or the weights are used elsewhere", [merge(weights @ V), op.Relu(scores)]),
        ("nothing matches", [merge(weights * given("mask", 4, 1, 1) @ V)]),
        ("used elsewhere", [merge(op.Where(op.IsNaN(weights), 1.0, weights) @ V)]),
        ("filled with -10000", [attend(op.Where(KEEP, scores, -10000.0))]),
        ("nothing matches", [attend(scores * normal(4, 1, 1))]),
        ("it feeds Floor", [op.Floor(attend(scores))]),
        ("only scaled and masked", [attend(op.Max(scores, -5.0))]),
        ("may be broadcast", [op.Softmax(scores + given("m", "C", 1, 1, 1), axis=-1) @ V]),
    ]


@pytest.mark.parametrize(("reason", "outputs"), near_misses())
def test_near_misses(reason, outputs):
    declines("fuse-attention", reason, *outputs)


@pytest.mark.parametrize("y", [attend(product()), attend(product() + PADDING)])
def test_cuda_gets_multi_head_attention_across_two_sequences(y):
    result = graphopt.optimize(model(y), target="ort-cuda", provider="cpu", strict=True)
    assert operators(result.model)["MultiHeadAttention"] == 1
    assert_same_outputs(model(y), result.model, random_feeds(model(y)))
