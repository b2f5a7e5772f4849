import numpy as np
import pytest

from graphopt.testing import assert_does_not_fire
from tests.support import assert_same_outputs, normal, operators, optimized, parse


def ranks_of_conv_weights(model):
    weights = {tensor.name: len(tensor.dims) for tensor in model.graph.initializer}
    return [weights[node.input[1]] for node in model.graph.node if node.op_type == "Conv"]


def on_cpu(model, name):
    return optimized(model, passes=[name])


def fires_unless(reason, model, name):
    """The result of the pass; or None, once it has declined for `reason`."""
    return assert_does_not_fire(name, model, because=reason) if reason else on_cpu(model, name)


@pytest.mark.parametrize(
    ("attributes", "weight"),
    [
        ("pads=[2,1], strides=[2]", (8, 16, 3)),
        ("dilations=[2], pads=[4,4]", (8, 16, 5)),
        ('auto_pad="SAME_LOWER", strides=[3]', (8, 16, 4)),
        ("group=16, pads=[1,1]", (16, 1, 3)),
    ],
)
def test_conv1d_becomes_2d(attributes, weight):
    graph = f"g (float[N,16,L] x) => (float[N,?,?] y) {{ y = Conv<{attributes}>(x, w, b) }}"
    model = parse(graph, w=normal(*weight), b=normal(weight[0]))
    assert ranks_of_conv_weights(on_cpu(model, "conv1d-as-2d")) == [4]


def test_a_chain_of_conv1d_enters_and_leaves_2d_once():
    model = parse(
        """g (float[N,8,L] x) => (float[N,8,L] y) {
            a = Conv<pads=[1,1]>(x, w)
            gate = Sigmoid(a)
            b = Mul(a, gate)
            y = Conv(b, v)
        }""",
        w=normal(8, 8, 3),
        v=normal(8, 8, 1),
    )
    counts = operators(on_cpu(model, "conv1d-as-2d"))
    assert counts == {"Unsqueeze": 1, "Conv": 2, "Sigmoid": 1, "Mul": 1, "Squeeze": 1}


def test_a_per_channel_constant_is_not_carried_into_2d():
    model = parse(
        """g (float[N,8,L] x) => (float[N,8,L] y) {
            a = Conv<pads=[1,1]>(x, w)
            b = Mul(a, scale)
            y = Conv<pads=[1,1]>(b, w)
        }""",
        w=normal(8, 8, 3),
        scale=normal(8, 1),
    )
    assert operators(on_cpu(model, "conv1d-as-2d"))["Squeeze"] == 2


@pytest.mark.parametrize(
    ("attributes", "width", "reason"),
    [
        ("strides=[4], pads=[2,2]", 8, None),
        ("strides=[2], pads=[0,1], output_padding=[1]", 6, None),
        ("strides=[2], pads=[3,0]", 8, None),
        ("strides=[2], output_padding=[1]", 4, "longer than its taps reach"),
        ("strides=[2]", 5, "whole strides"),
        ("strides=[2], dilations=[2]", 4, "dilated"),
        ('strides=[2], auto_pad="SAME_UPPER"', 4, "depends on the size"),
    ],
)
def test_conv_transpose_1d(attributes, width, reason):
    graph = f"g (float[N,16,L] x) => (float[N,8,?] y) {{ y = ConvTranspose<{attributes}>(x,w,b) }}"
    model = parse(graph, w=normal(16, 8, width), b=normal(8))
    if result := fires_unless(reason, model, "conv1d-as-2d"):
        assert_same_outputs(model, result, {"x": normal(0, 16, 5)})
        assert "ConvTranspose" not in operators(result)


@pytest.mark.parametrize(
    ("coordinates", "rounding", "scale", "reason"),
    [
        ("asymmetric", "floor", 2, None),
        ("asymmetric", "round_prefer_floor", 2, None),
        ("half_pixel", "round_prefer_ceil", 2, None),
        ("pytorch_half_pixel", "round_prefer_floor", 2, None),
        ("half_pixel", "floor", 2, "repeat each pixel twice"),
        ("asymmetric", "ceil", 2, "repeat each pixel twice"),
        ("asymmetric", "floor", 2.2, "repeat each pixel twice"),
        ("asymmetric", "floor", 3, "repeat each pixel twice"),
    ],
)
def test_conv_before_upsampling(coordinates, rounding, scale, reason):
    model = parse(
        f"""g (float[N,64,4,3] x) => (float[N,4,?,?] y) {{
            big = Resize<coordinate_transformation_mode="{coordinates}", nearest_mode="{rounding}">
                (x, , scales)
            y = Conv<pads=[1,1,1,1]>(big, w, b)
        }}""",
        scales=np.float32([1, 1, scale, scale]),
        w=normal(4, 64, 3, 3),
        b=normal(4),
    )
    if result := fires_unless(reason, model, "conv-before-upsampling"):
        assert "Resize" not in operators(result)


def shifted_between_convs(shift):
    return parse(
        """g (float[N,8,8,8] x) => (float[N,8,8,8] y) {
            a = Conv(x, w)
            b = HardSwish(a)
            c = Mul(scale, b)
            d = Add(c, shift)
            y = Conv<pads=[1,1,1,1]>(d, v)
        }""",
        w=normal(8, 8, 1, 1),
        v=normal(8, 8, 3, 3),
        scale=normal(1),
        shift=normal(*shift),
    )


@pytest.mark.parametrize("shift", [(1,), (8, 1, 1), (1, 8, 1, 1)])
def test_a_shift_between_convs_becomes_a_conv(shift):
    result = optimized(shifted_between_convs(shift), target="ort-cpu")
    assert operators(result) == {"Conv": 3, "HardSwish": 1}


@pytest.mark.parametrize("shift", [(8,), (8, 1)])
def test_a_shift_along_the_image_stays(shift):
    assert_does_not_fire("shift-as-conv", shifted_between_convs(shift), because="another axis")


def test_odd_input_channels_are_padded_and_then_reach_2d():
    graph = "g (float[N,17,L] x) => (float[N,16,L] y) { y = Conv<pads=[1,1]>(x, w) }"
    result = optimized(parse(graph, w=normal(16, 17, 3)), target="ort-cpu")
    assert [16, 20, 1, 3] in [tensor.dims for tensor in result.graph.initializer]


@pytest.mark.parametrize(
    ("outputs", "width", "pixels"), [(1, 24, 12), (3, 8, 4), (8, 6, 2), (8, 7, 1)]
)
def test_few_outputs_are_computed_for_several_pixels(outputs, width, pixels):
    graph = (
        f"g (float[N,16,H,{width}] x) => (float[N,?,H,?] y) {{ y = Conv<pads=[1,2,1,0]>(x,w,b) }}"
    )
    model = parse(graph, w=normal(outputs, 16, 3, 3), b=normal(outputs))
    shapes = [tensor.dims for tensor in on_cpu(model, "fill-channel-blocks").graph.initializer]
    assert [outputs * pixels, 16, 3, 2 + pixels] in shapes


@pytest.mark.parametrize(("height", "reason"), [(16, None), (17, "even"), (4, "too small")])
def test_winograd_needs_an_even_height_and_a_large_image(height, reason):
    graph = f"g (float[1,128,{height},16] x) => (float[] y) {{ y = Conv<pads=[1,1,1,1]>(x,w,b) }}"
    model = parse(graph, w=normal(128, 128, 3, 3), b=normal(128))
    if result := fires_unless(reason, model, "winograd-conv"):
        assert operators(result)["Conv"] == 8


def test_other_types_than_float32_have_no_blocked_kernel():
    graph = "g (float16[N,16,L] x) => (float16[N,8,L] y) { y = Conv<pads=[1,1]>(x, w) }"
    model = parse(graph, w=normal(8, 16, 3, dtype=np.float16))
    assert_does_not_fire("conv1d-as-2d", model, because="not a float32 constant")
