import numpy as np
import pytest

import graphopt
from graphopt.testing import assert_does_not_fire
from tests.cuda_support import attributes, hints, optimized_for_cuda, parse_cuda
from tests.deployed import optimized_rightly
from tests.support import normal, operators, parse, random_feeds


def declines(pass_name, reason, model):
    options = {"target": "ort-cuda", "provider": "cpu", "passes": None, "strict": True}
    assert_does_not_fire(pass_name, model, because=reason, **options)


def exported_group_norm(sizes="n,8,h,w", groups=4, after="y = Identity(z)", dtype="float"):
    """As torch.nn.GroupNorm is exported. `after` goes on from its result, z."""
    _, channels, *positions = sizes.split(",")
    per_channel, stored = (int(channels), *[1] * len(positions)), {"float": "f4"}.get(dtype, "f2")
    graph = f"""g ({dtype}[{sizes}] x) => ({dtype}[{sizes}] y) {{
        rows = Reshape(x, grouped)
        unit = InstanceNormalization <epsilon = 1e-3> (rows, ones, zeros)
        shape = Shape(x)
        back = Reshape(unit, shape)
        scaled = Mul(back, gamma)
        z = Add(scaled, beta)
        {after}
    }}"""
    return parse(
        graph,
        13,
        grouped=[0, groups, -1],
        ones=np.ones(groups, stored),
        zeros=np.zeros(groups, stored),
        gamma=normal(*per_channel, dtype=stored),
        beta=normal(*per_channel, seed=1, dtype=stored),
    )


def test_group_norm_on_channels_last_images_is_one_node():
    model = exported_group_norm("1,8,64,64")
    result = graphopt.optimize(model, target="ort-cuda", io_layout="nhwc", provider="cpu")
    assert operators(result.model) == {"GroupNorm": 1}
    assert "com.microsoft::GroupNorm" in result.report.model_check.definitions


@pytest.mark.parametrize("sizes", ["n,8,l", "n,8,h,w", "n,8,d,h,w"])
def test_group_norm_takes_in_silu_at_any_rank(sizes):
    model = exported_group_norm(sizes, after="gate = Sigmoid(z) y = Mul(gate, z)")
    result = optimized_for_cuda(model).model
    assert attributes(result, "GroupNorm")["activation"] == 1
    assert not operators(result)["Sigmoid"]


def test_group_norm_in_float16_gets_float32_parameters():
    result = optimized_for_cuda(exported_group_norm(dtype="float16")).model
    assert operators(result)["GroupNorm"] == 1
    assert {tensor.data_type for tensor in result.graph.initializer} == {graphopt.DataType.FLOAT}


@pytest.mark.parametrize(
    "after",
    [
        "gate = Sigmoid(x) y = Mul(z, gate)",
        "gate = Sigmoid(z) silu = Mul(z, gate) y = Add(silu, z)",
        "gate = Sigmoid(z) silu = Mul(z, gate) y = Sub(silu, gate)",
    ],
)
def test_near_misses_of_silu_stay_outside(after):
    result = optimized_for_cuda(exported_group_norm(after=after)).model
    assert attributes(result, "GroupNorm")["activation"] == 0


@pytest.mark.parametrize(
    ("sizes", "groups", "options", "reason"),
    [
        ("n,12,h,w", 4, {}, "even number of channels in a group, not 3"),
        ("n,514,2,2", 1, {}, "at most 512"),
        ("n,8,h,w", 4, {"layout": "nchw"}, "--layout nhwc"),
    ],
)
def test_group_norm_beyond_the_kernel_stays_and_the_report_says_why(sizes, groups, options, reason):
    result = optimized_for_cuda(exported_group_norm(sizes, groups), **options)
    counts = operators(result.model)
    assert (counts["InstanceNormalization"], counts["Transpose"]) == (1, 0)
    assert reason in hints(result)


@pytest.mark.parametrize(
    ("skip", "fused"), [("n,4,h,w", 1), ("n,4,1,1", 1), ("1,4,1,1", 0), ("n,4,h,1", 0)]
)
@pytest.mark.parametrize("last", ["Conv(z, v)", "Mul(z, total)"])
def test_skip_group_norm_takes_only_the_shapes_of_its_kernel(skip, fused, last):
    graph = f"""g (float[n,4,h,w] x, float[{skip}] given) => (float[n,4,h,w] y) {{
        a = Conv(x, v)
        skip = Conv(given, u)
        total = Add(skip, a)
        z = GroupNormalization <num_groups = 2> (total, k, k)
        y = {last}
    }}"""
    model = parse(graph, 21, v=normal(4, 4, 1, 1), u=normal(4, 4, 1, 1, seed=1), k=normal(4))
    counts = operators(optimized_for_cuda(model).model)
    assert (counts["SkipGroupNorm"], counts["GroupNorm"]) == (fused, 1 - fused)


def test_a_diffusion_block_needs_no_node_between_its_sum_and_its_group_norm():
    graph = """g (float[n,8,6,4] x, float[n,8] time) => (float[n,24,8] y) {
        a = Conv(x, v)
        spread = Unsqueeze(time, positions)
        total = Add(a, spread)
        flat = Reshape(total, rows)
        z = GroupNormalization <num_groups = 2> (flat, k, k)
        y = Transpose <perm = [0,2,1]> (z)
    }"""
    model = parse(graph, 21, v=normal(8, 8, 1, 1), k=normal(8), positions=[2, 3], rows=[0, 8, 24])
    nodes = [node.op_type for node in optimized_for_cuda(model).model.graph.node]
    assert nodes == ["Transpose", "NhwcConv", "SkipGroupNorm", "Reshape"]


def residual(norm, sizes="n,s,8", skip=None, dtype="float"):
    """Unless `skip` gives it sizes as an input, the addend is computed from x."""
    given, computed = (f", {dtype}[{skip}] skip", "") if skip else ("", "skip = Sin(x)")
    graph = f"""g ({dtype}[{sizes}] x {given}) => ({dtype}[{sizes}] y) {{
        {computed}
        total = Add(x, skip)
        {norm}
    }}"""
    stored = "f4" if dtype == "float" else "f2"
    return parse(graph, 23, k=normal(8, dtype=stored), b=normal(8, seed=1, dtype=stored))


@pytest.mark.parametrize(
    ("norm", "fused"),
    [
        ("y = LayerNormalization <epsilon = 0.01> (total, k, b)", "SkipLayerNormalization"),
        ("z = LayerNormalization(total, k) y = Mul(z, total)", "SkipLayerNormalization"),
        ("z = RMSNormalization(total, k) y = Mul(z, total)", "SkipSimplifiedLayerNormalization"),
    ],
)
def test_a_residual_sum_joins_its_normalization(norm, fused):
    counts = operators(optimized_for_cuda(residual(norm)).model)
    assert (counts[fused], counts["Add"]) == (1, 0)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"sizes": "n,h,w,8"}, "takes 2 or 3 axes"), ({"skip": "n,1,8"}, "to have the shape")],
)
def test_a_residual_sum_beyond_the_kernel_stays(settings, reason):
    declines("fuse-skip-norm", reason, residual("y = LayerNormalization(total, k, b)", **settings))


def test_an_addend_that_is_larger_than_its_names_say_still_broadcasts():
    model = residual("y = LayerNormalization(total, k, b)", skip="n,s,8")
    feeds = {"x": normal(1, 5, 8), "skip": normal(2, 5, 8)}
    optimized_rightly(model, feeds, target="ort-cuda", provider="cpu")


def gated(width=2560, halves="left, right", approximate="none", result="y = Mul(gate, left)"):
    graph = f"""g (float[n,2,{width}] x) => (float[n,2,?] y) {{
        biased = Add(bias, x)
        {halves} = Split <axis = -1, num_outputs = 2> (biased)
        gate = Gelu <approximate = "{approximate}"> (right)
        {result}
    }}"""
    return parse(graph, 20, bias=normal(width))


def test_bias_split_gelu():
    assert operators(optimized_for_cuda(gated()).model) == {"BiasSplitGelu": 1}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"halves": "right, left"}, "nothing matches"),
        ({"approximate": "tanh"}, "approximate=tanh"),
        ({"width": 64}, "only for the widths"),
        ({"result": "gated = Mul(gate, left) y = Sub(gated, right)"}, "used elsewhere"),
    ],
)
def test_near_misses_of_the_gelu_gate(settings, reason):
    declines("fuse-split-gelu", reason, gated(**settings))


def projected(weights, sources="xxx"):
    q, k, v = sources
    graph = f"""g (float[n,s,8] x, float[n,s,8] z) => (float[n,s,8] y) {{
        {weights.format(q=q, k=k, v=v)}
        y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, v) }}"""
    matrices = {name: normal(8, 8, seed=seed) for seed, name in enumerate(("wq", "wk", "wv"))}
    return parse_cuda(graph, **matrices, b=normal(8), w=normal(8, 24), wide=normal(24))


APART = "p = MatMul({q}, wq) q = Add(b, p) k = MatMul({k}, wk) v = MatMul({v}, wv)"
TOGETHER = "p = MatMul(x, w) a = Add(p, wide) k, q, v = Split<axis = -1, num_outputs = 3>(a)"


@pytest.mark.parametrize("weights", [APART, TOGETHER])
def test_self_attention_takes_in_its_projections(weights):
    result = optimized_rightly(
        before := projected(weights), random_feeds(before), target="ort-cuda", provider="cpu"
    )
    assert operators(result) == {"Attention": 1}


def test_attention_over_another_value_does_not():
    declines("fuse-biases", "nothing matches", projected(APART, "xzz"))


def test_a_float16_residual_sum_joins_its_normalization():
    model = residual("y = LayerNormalization(total, k, b)", dtype="float16")
    assert operators(optimized_for_cuda(model).model) == {"Sin": 1, "SkipLayerNormalization": 1}


def test_the_bias_leaves_a_convolution_when_asked():
    model = parse(
        "g (float[n,4,h,w] x) => (float[n,4,h,w] y) { c = Conv(x, k, b) y = Relu(c) }",
        opset=23,
        k=normal(4, 4, 1, 1),
        b=normal(4),
    )
    result = graphopt.optimize(
        model, target="ort-cuda", provider="cpu", enable="split-conv-bias", strict=True
    )
    [conv] = [node for node in result.model.graph.node if node.op_type == "NhwcConv"]
    assert (len(conv.input), operators(result.model)["Add"]) == (2, 1)
