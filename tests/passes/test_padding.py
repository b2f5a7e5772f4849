"""Skipping padded tokens: each kind of mask and of head, on every way of padding a batch."""

import numpy as np
import onnx
import pytest

import graphopt
from graphopt.testing import assert_same_outputs, normal, operators, parse, run

WIDTH = 8
LOWEST = "-3.4028235e38"
# Each makes `bias` of `keys`, the mask as floats of [batch, 1, 1, tokens].
MASKS = {
    "added": f"hidden = Sub(one, keys)\n low = Constant<value_float = {LOWEST}>()\n"
    "bias = Mul(hidden, low)",
    "ten thousand": "hidden = Sub(one, keys)\n low = Constant<value_float = -1e4>()\n"
    "bias = Mul(hidden, low)",
    "infinite": "shown = Cast<to = 9>(keys)\n low = Div(minus, zero)\n"
    "bias = Where(shown, zero, low)",
    "window": f"""column = Unsqueeze(places, at1)
        offset = Sub(places, column)
        distance = Abs(offset)
        near = LessOrEqual(distance, i1)
        real = Cast<to = 9>(keys)
        shown = And(near, real)
        low = Constant<value_float = {LOWEST}>()
        bias = Where(shown, zero, low)""",
}
# Each makes `y` of the last layer's `h`.
HEADS = {
    "first": "y = Gather<axis = 1>(h, i0)",
    "mean": """weights = Unsqueeze(floats, at2)
        weighted = Mul(h, weights)
        y = ReduceSum<keepdims = 0>(weighted, at1)""",
    "product": "weights = Unsqueeze(floats, at1)\n y = MatMul(weights, h)",
    "max": """weights = Unsqueeze(floats, at2)
        padding = Equal(weights, zero)
        filled = Where(padding, minus, h)
        y = ReduceMax<axes = [1], keepdims = 0>(filled)""",
    "own place": "place = ArgMax<axis = 1>(ids)\n y = GatherND<batch_dims = 1>(h, place)",
    "flattened": """place = ArgMax<axis = 1, keepdims = 0>(ids)
        batch = Gather(sizes, i0)
        rows = Range(i0, batch, i1)
        starts = Mul(rows, length)
        index = Add(starts, place)
        flat = Flatten<axis = 2>(h)
        y = Gather(flat, index)""",
    "tokens": "y = Identity(h)",
    "all": "[average] y = ReduceMean<axes = [1], keepdims = 0>(h)",
}
LAYER = """
    q{n} = MatMul(x{n}, wq{n})
    k{n} = MatMul(x{n}, wk{n})
    v{n} = MatMul(x{n}, wv{n})
    qs{n} = Reshape(q{n}, split)
    ks{n} = Reshape(k{n}, split)
    vs{n} = Reshape(v{n}, split)
    qh{n} = Transpose<perm = [0, 2, 1, 3]>(qs{n})
    kh{n} = Transpose<perm = [0, 2, 3, 1]>(ks{n})
    vh{n} = Transpose<perm = [0, 2, 1, 3]>(vs{n})
    scores{n} = MatMul(qh{n}, kh{n})
    masked{n} = Add(scores{n}, bias)
    shares{n} = Softmax<axis = -1>(masked{n})
    mixed{n} = MatMul(shares{n}, vh{n})
    back{n} = Transpose<perm = [0, 2, 1, 3]>(mixed{n})
    merged{n} = Reshape(back{n}, merge)
    o{n} = MatMul(merged{n}, wo{n})
    sum{n} = Add(o{n}, x{n})
    x{next} = LayerNormalization(sum{n}, gain)
"""
ROWS = {
    "right": [1, 1, 1, 0, 0, 0, 0],
    "left, and so a masked first token": [0, 0, 0, 0, 1, 1, 1],
    "holes": [1, 0, 1, 0, 0, 1, 0],
    "no real token": [0] * 7,
    "no padding": [1] * 7,
    "a two": [1, 2, 1, 0, 0, 0, 0],
    "negative": [-1] * 7,
}


def encoder(mask="added", head="first", loudness=0.4, sizes="batch,tokens"):
    shape = {"tokens": f"{sizes},{WIDTH}", "product": f"?,1,{WIDTH}"}.get(head, f"?,{WIDTH}")
    names = [f"w{kind}{n}" for n in range(2) for kind in "qkvo"]
    return parse(
        f"""encoder (int64[{sizes}] ids, int64[{sizes}] mask) => (float[{shape}] y)
        <float one = {{1}}, float zero = {{0}}, float minus = {{-100}}, int64 i0 = {{0}},
         int64 i1 = {{1}}, int64[1] at1 = {{1}}, int64[1] at2 = {{2}}, int64[2] inner = {{1, 2}},
         int64[4] split = {{0, 0, 2, 4}}, int64[3] merge = {{0, 0, 8}}> {{
            sizes = Shape(ids)
            length = Gather(sizes, i1)
            places = Range(i0, length, i1)
            floats = Cast<to = 1>(mask)
            keys = Unsqueeze(floats, inner)
            {MASKS[mask]}
            embedded = Gather(table, ids)
            x0 = LayerNormalization(embedded, gain)
            {LAYER.format(n=0, next=1)}
            {LAYER.format(n=1, next=2)}
            h = Identity(x2)
            {HEADS[head]}
        }}""",
        table=normal(20, WIDTH),
        gain=1 + normal(WIDTH) / 4,
        **{name: normal(WIDTH, WIDTH, seed=n) * loudness for n, name in enumerate(names)},
    )


def batch(*rows):
    mask = np.array(rows or list(ROWS.values()))
    return {"ids": np.random.default_rng(0).integers(0, 20, mask.shape), "mask": mask}


def optimized(model, **options):
    return graphopt.optimize(model, **{"target": "ort-cpu", "strict": True} | options)


def computed_tokens(model, feeds):
    """How many rows the packed layers get."""
    probed = onnx.ModelProto.FromString(model.SerializeToString())
    [places] = [node.output[0] for node in probed.graph.node if node.op_type == "NonZero"]
    probed.graph.output.add(name=places)
    return run(probed, feeds)[-1].shape[1]


@pytest.mark.parametrize(
    ("mask", "head", "options"),
    [
        *(("added", head, {}) for head in ("first", "product", "own place", "flattened")),
        ("window", "first", {}),
        ("window", "mean", {}),
        ("ten thousand", "max", {}),
        ("infinite", "mean", {}),
        ("window", "first", {"opset": 17}),
    ],
)
def test_it_is_exact_for_every_way_of_padding(mask, head, options):
    model = encoder(mask, head)
    result = optimized(model, **options)
    assert not any("one name" in note for note in result.report.model_check.notes)
    for feeds in (batch(), *map(batch, ROWS.values())):
        assert_same_outputs(model, result.model, feeds)
    sentences = batch(ROWS["right"], ROWS["no padding"])
    sentences["ids"][:, 1] = 19
    assert computed_tokens(result.model, sentences) == 10


def test_one_row_of_the_mask_may_stand_for_all():
    model, feeds = encoder(), batch(*[ROWS["right"]] * 3)
    result = optimized(model, opset=17).model
    assert_same_outputs(model, result, feeds | {"mask": feeds["mask"][:1]})


def test_a_second_run_finds_nothing_to_say():
    again = optimized(optimized(encoder()).model)
    assert not again.report.hints and operators(again.model)["NonZero"] == 1


def test_fixed_sizes_at_which_the_length_is_also_the_width():
    model, feeds = encoder(head="mean", sizes="1,8"), batch([1, 1, 1, 0, 0, 0, 0, 0])
    result = optimized(model, skip_padding=True).model
    assert_same_outputs(model, result, feeds)
    assert computed_tokens(result, feeds) == 3


def test_a_node_that_reads_the_padding_is_named():
    result = optimized(encoder(head="all"))
    assert "NonZero" not in operators(result.model)
    assert ["ReduceMean 'average'" in hint.message for hint in result.report.hints] == [True]


def test_scores_that_may_show_through_the_mask_keep_the_padding():
    result = optimized(encoder("ten thousand", loudness=40))
    assert "NonZero" not in operators(result.model)
    assert any("through its mask of -10000" in hint.message for hint in result.report.hints)


def test_outputs_for_each_token_need_the_flag():
    model, feeds = encoder(head="tokens"), batch(*list(ROWS.values())[:5])
    plain = optimized(model)
    assert [hint.flags for hint in plain.report.hints] == ["--skip-padding"]
    result = optimized(model, skip_padding=True).model
    [expected], [actual] = run(model, feeds), run(result, feeds)
    is_real = feeds["mask"] == 1
    np.testing.assert_allclose(actual[is_real], expected[is_real], atol=1e-5)
    assert not actual[~is_real].any()
    assert computed_tokens(result, batch(ROWS["right"])) == 3
    assert graphopt.verify(model, result, skip_padding=True)
    assert graphopt.verify(model, result).verdict == "rejected"
    assert graphopt.verify(model, plain.model, skip_padding=True).verdict == "rejected"


def test_it_combines_with_int8():
    samples = [
        batch(ROWS["right"], ROWS["holes"]) | {"ids": batch()["ids"][n : n + 2]} for n in range(6)
    ]
    options = {"int8": "dynamic", "calibration": samples, "min_sqnr": 10}
    result = optimized(encoder(head="mean"), **options).model
    assert operators(result)["NonZero"] == 1 and operators(result)["Gemm"] == 0
    assert any("Quantize" in name or "Integer" in name for name in operators(result))


def test_the_flag_needs_a_mask():
    model = parse("plain (float[n,4] x) => (float[n,4] y) { y = Relu(x) }")
    with pytest.raises(graphopt.InputError, match="no input is an attention mask"):
        graphopt.optimize(model, skip_padding=True)
