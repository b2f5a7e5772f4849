import itertools
import random

import numpy as np
import onnxruntime
import pytest
from graphopt_passes.common.cut import Link, Side, cheapest_inside

import graphopt
from tests.cuda_support import attributes, hints, integers, optimized_for_cuda
from tests.support import normal, operators, parse

WEIGHTS = {"w": normal(4, 4, 3, 3) / 6, "v": normal(4, 4, 1, 1) / 2}


def between_convs(body, opset=23, **constants):
    """`body` computes b from a, and keeps four channels."""
    graph = f"""g (float[n,4,h,w_] x) => (float[?,?,?,?] y) {{
        a = Conv <pads = [1,1,1,1]> (x, w)
        {body}
        y = Conv(b, v)
    }}"""
    return parse(graph, opset, **WEIGHTS, **constants)


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("r = Relu(a) b = Add(r, x)", {}),
        ("b = PRelu(a, slope)", {"slope": normal(4, 1, 1)}),
        (
            "p, q = Split <axis = 1, num_outputs = 2> (a) r = Erf(p) b = Concat <axis = -3> (q, r)",
            {},
        ),
        ("b = Slice(a, one, far, last)", {"one": [1], "far": [99], "last": [-1]}),
        ('b = Pad <mode = "reflect"> (a, pads)', {"pads": integers(0, 0, 1, 0, 0, 0, 0, 2)}),
        ('b = Resize(a, "", scales)', {"scales": np.float32([1, 1, 2, 3])}),
        ('b = Resize <axes = [2, 3]> (a, "", scales)', {"scales": np.float32([2, 3])}),
        (
            's = Shape(a) sizes = Mul(s, by) b = Resize(a, "", "", sizes)',
            {"by": integers(1, 1, 2, 3)},
        ),
        ('b = Resize <axes = [-1, 2]> (a, "", "", sizes)', {"sizes": [5, 7]}),
        ("m = ReduceMax(a, axes) b = Sub(a, m)", {"axes": [1]}),
        ("b = Softmax <axis = 1> (a)", {}),
        ("p = GlobalAveragePool(a) q = Conv(p, v) s = Sigmoid(q) b = Mul(a, s)", {}),
        (
            "r = Relu(a) t = BatchNormalization(r, k, k, k, k) b = Tanh(t)",
            {"k": np.float32([1, 2, 3, 4])},
        ),
        (
            """s = Shape(a) flat = Reshape(a, rows) tokens = Transpose <perm = [0,2,1]> (flat)
            mixed = MatMul(tokens, m) back = Transpose <perm = [0,2,1]> (mixed)
            image = Reshape(back, s) b = Add(image, a)""",
            {"rows": [0, 0, -1], "m": normal(4, 4)},
        ),
        (
            """t = Transpose <perm = [0,2,3,1]> (a) u = LayerNormalization(t, k) r = Relu(u)
            b = Transpose <perm = [0,3,1,2]> (r)""",
            {"k": normal(4)},
        ),
    ],
)
def test_the_layout_passes_through(body, constants):
    counts = operators(optimized_for_cuda(between_convs(body, **constants)).model)
    assert (counts["Conv"], counts["Transpose"]) == (0, 2)


@pytest.mark.parametrize(
    "body",
    [
        "b = MaxPool <kernel_shape = [2,2]> (a)",
        'b = Resize <mode = "linear"> (a, "", scales)',
    ],
)
def test_transposes_stand_at_what_cuda_runs_only_with_the_channels_first(body):
    model = between_convs(body, scales=np.float32([1, 1, 2, 2]))
    counts = operators(optimized_for_cuda(model).model)
    assert (counts["NhwcConv"], counts["Transpose"]) == (2, 4)


@pytest.mark.parametrize(
    "pool",
    ["m = GlobalAveragePool(a)", "k = ReduceMean <keepdims = 0> (a, axes) m = Unsqueeze(k, axes)"],
)
def test_a_mean_over_a_large_image_is_taken_axis_by_axis(pool):
    model = between_convs(f"{pool} b = Sub(m, a)", axes=[2, 3])
    counts = operators(optimized_for_cuda(model, inputs={"x": normal(1, 4, 60, 80)}).model)
    assert (counts["ReduceMean"], counts["Transpose"]) == (2, 2)


def test_a_pool_whose_own_rounding_shows_stays_and_the_convs_are_converted():
    model = between_convs("m = GlobalAveragePool(a) b = Sub(m, a)")
    result = optimized_for_cuda(model, inputs={"x": 5 + normal(1, 4, 200, 300) / 1000})
    counts = operators(result.model)
    assert (counts["GlobalAveragePool"], counts["NhwcConv"]) == (1, 2)
    assert "1 long sum keeps" in hints(result)


def test_a_region_ends_where_the_fewest_values_cross():
    model = parse(
        """g (float[n,4,h,w_] x, float[n,4,h,w_] z) => (float[?,?,?,?] p, float[?,?,?,?] q) {
            both = Max(x, z)
            a = Conv(both, v)
            p = Relu(a)
            q = Tanh(a)
        }""",
        **WEIGHTS,
    )
    assert operators(optimized_for_cuda(model).model)["Transpose"] == 2


def test_of_two_borders_the_smaller_value_is_transposed():
    model = parse(
        """g (float[n,4,h,w_] x) => (float[?,?,?,?] y) {
            large = Resize(x, "", scales)
            y = Conv(large, v)
        }""",
        scales=np.float32([1, 1, 2, 2]),
        **WEIGHTS,
    )
    nodes = optimized_for_cuda(model).model.graph.node
    assert [node.op_type for node in nodes] == ["Transpose", "Resize", "NhwcConv", "Transpose"]


def test_a_computed_operand_of_lower_rank_follows():
    model = parse(
        """g (float[n,4,h,w_] x, float[4,1,1] gain, float[h,w_] mask) => (float[?,?,?,?] y) {
            a = Conv <pads = [1,1,1,1]> (x, w)
            b = Mul(a, gain)
            c = Mul(b, mask)
            y = Conv(c, v)
        }""",
        **WEIGHTS,
    )
    assert operators(optimized_for_cuda(model).model)["Transpose"] == 2


@pytest.mark.parametrize(
    "settings",
    ["group = 2, strides = [2,1], pads = [1,0,2,1]", 'group = 2, auto_pad = "SAME_LOWER"'],
)
def test_conv_keeps_its_attributes_and_gets_its_weight_as_ohwi(settings):
    weight = normal(6, 2, 3, 1)
    graph = f"g (float[n,4,h,w_] x) => (float[?,?,?,?] y) {{ y = Conv <{settings}> (x, w, b) }}"
    model = optimized_for_cuda(parse(graph, w=weight, b=normal(6))).model
    assert [6, 3, 1, 2] in [tensor.dims for tensor in model.graph.initializer]
    assert attributes(model, "NhwcConv")["kernel_shape"] == [3, 1]
    # ONNX Runtime holds the node against its schema and infers shapes before it seeks a kernel.
    with pytest.raises(Exception, match=r"NOT_IMPLEMENTED.*NhwcConv"):
        onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])


def test_a_shared_weight_is_permuted_once():
    model = between_convs("r = Relu(a) c = Conv <pads = [1,1,1,1]> (r, w) b = Relu(c)")
    weights = optimized_for_cuda(model).model.graph.initializer
    assert [tensor.dims for tensor in weights].count([4, 3, 3, 4]) == 1


@pytest.mark.parametrize(
    ("inputs", "weights", "reason"),
    [
        ("float[n,4,9] x", {"w": normal(4, 4, 3)}, "only 4-D"),
        ("float[n,4,5,5] x, float[4,4,3,3] w", {}, "constant weight"),
        ("float[n,4,5,5] x, float[4,4,3,3] w", {"w": normal(4, 4, 3, 3)}, "constant weight"),
    ],
)
def test_a_conv_beyond_the_kernel_stays_and_the_report_says_why(inputs, weights, reason):
    model = parse(f"g ({inputs}) => (y) {{ y = Conv(x, w) }}", **weights)
    result = optimized_for_cuda(model)
    assert operators(result.model) == {"Conv": 1}
    assert reason in hints(result)


def test_convs_in_branches_are_converted():
    model = parse(
        """g (float[n,4,h,w_] x, bool c) => (float[?,?,?,?] y) {
            a = Conv(x, v)
            y = If(c) <
                then_branch = t () => (float[?,?,?,?] p) { r = Relu(a) p = Conv(r, w) },
                else_branch = e () => (float[?,?,?,?] q) { q = Neg(a) }>
        }""",
        **WEIGHTS,
    )
    assert operators(optimized_for_cuda(model).model)["NhwcConv"] == 2


@pytest.mark.parametrize(("skip", "expected"), [([], "NhwcConv"), (["inline-functions"], "Conv")])
def test_convs_in_functions_are_converted_once_they_are_inlined(skip, expected):
    model = parse(
        """<ir_version: 11, opset_import: ["": 23, "local": 1]>
        g (float[n,2,h,w_] x) => (float[n,2,h,w_] y) { a = local.Block(x) y = local.Block(a) }
        <domain: "local", opset_import: ["": 23]>
        Block (x) => (y) { w = Constant <value = float[2,2,1,1] {1,2,3,4}> () y = Conv(x, w) }"""
    )
    counts = operators(optimized_for_cuda(model, skip=skip).model)
    assert {"Conv", "NhwcConv"} & counts.keys() == {expected}


def test_kept_nodes_stay_and_the_rest_is_converted():
    model = between_convs("[mine] b = Relu(a)")
    result = optimized_for_cuda(model, keep="mine").model
    assert operators(result) == {"NhwcConv": 2, "Relu": 1, "Transpose": 4}


def test_a_second_run_changes_nothing():
    once = optimized_for_cuda(between_convs("r = Relu(a) b = Add(r, x)")).model
    assert graphopt.optimize(once, target="ort-cuda", provider="cpu").report.rewrites == []


def test_nchw_writes_standard_convs():
    result = optimized_for_cuda(between_convs("b = Relu(a)"), layout="nchw")
    assert operators(result.model) == {"Conv": 2, "Relu": 1}


def test_nhwc_without_kernels_names_the_flags_that_work():
    with pytest.raises(graphopt.InputError, match=r"--target ort-cuda.*--io-layout nhwc"):
        graphopt.optimize(between_convs("b = Relu(a)"), layout="nhwc")


@pytest.mark.parametrize("seed", range(20))
def test_the_cut_is_the_cheapest_of_all(seed):
    rng = random.Random(seed)
    members = [*range(6), Side.INSIDE, Side.OUTSIDE]
    links = [Link(rng.sample(members, rng.randint(2, 3)), rng.randint(1, 9)) for _ in range(10)]

    def cost(inside):
        return sum(link.cost for link in links if len({m in inside for m in link.members}) == 2)

    choices = (itertools.combinations(range(6), count) for count in range(7))
    least = min(cost({Side.INSIDE, *chosen}) for chosen in itertools.chain(*choices))
    assert cost(cheapest_inside(links)) == least


@pytest.mark.parametrize("shift", [(1, 1, 1, 1), (1, 3, 1, 1), (1, 3, 2, 4)])
def test_a_constant_that_adds_an_axis_moves_the_channels(shift):
    model = parse(
        """g (float[3,4,4] x) => (float[1,2,2,4] y) {
            line = Conv(x, w1) image = Add(line, shift) y = Conv(image, w2) }""",
        w1=normal(2, 4, 1),
        shift=normal(*shift),
        w2=normal(2, 3, 1, 1),
    )
    report = graphopt.optimize(model, target="ort-cuda", provider="cpu").report
    assert {record.verdict for record in report.rewrites} == {"verified"}
    assert report.model_check
