import itertools

import numpy as np
import onnx
import pytest

import graphopt
from graphopt.files.load import load
from graphopt.files.save import to_proto
from graphopt.opset.conversion import at_opset
from graphopt.testing import assert_same_outputs, normal, operators, parse, random_feeds, run


def model_of(opset, inputs, body, **weights):
    model = parse(f"g ({inputs}) => (y) {{ {body} }}", opset, **weights)
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def assert_lowers(model, opset, *samples):
    after = to_proto(at_opset(load(model), opset))
    assert after.opset_import[0].version == opset
    if after.graph.output[0].type.tensor_type.HasField("shape"):
        onnx.checker.check_model(after, full_check=True)
    for feeds in samples or [random_feeds(model)]:
        assert_same_outputs(model, after, feeds)
    return after


NEWER = {
    "LayerNormalization(x, v, v)": 17,
    "RMSNormalization(x, v)": 23,
    "GroupNormalization <num_groups = 2> (x, v, v)": 21,
    "Attention <is_causal = 1> (x, x, x)": 23,
    'Gelu <approximate = "tanh"> (x)': 20,
    "Mish(x)": 18,
    "HardSwish(x)": 14,
    "Celu <alpha = 2.0> (x)": 12,
    "Softmax <axis = 1> (x)": 13,
    "LogSoftmax(x)": 13,
    "Trilu <upper = 0> (x, one)": 14,
    "ReduceMean(x, axes)": 18,
    "ReduceSum <keepdims = 0> (x, axes)": 13,
    "Unsqueeze(x, axes)": 13,
    "Pad(x, pads, , axes)": 18,
    "Resize <axes = [2, 3]> (x, , scales)": 18,
    "Shape <start = -2> (x)": 15,
    "CastLike(x, one)": 15,
    "GreaterOrEqual(x, v)": 16,
}


@pytest.mark.parametrize("node", NEWER)
def test_newer_operators_are_lowered(node):
    weights = {"v": normal(4), "one": np.int64(1), "axes": np.array([1]), "pads": np.array([1, 2])}
    model = parse(
        f"g (float[N,4,S,4] x) => (y) {{ y = {node} }}",
        opset=NEWER[node],
        scales=np.float32([2, 2]),
        **weights,
    )
    model = onnx.shape_inference.infer_shapes(model)
    after = graphopt.optimize(model, opset=11, strict=True).model
    assert after.opset_import[0].version == 11
    onnx.checker.check_model(after, full_check=True)
    assert_same_outputs(model, after, random_feeds(model))


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (14, "i = Cast <to = 6> (x) y = Relu(i)"),
        (14, "i = Cast <to = 3> (x) k = Constant <value = int8 {100}> () y = Mul(i, k)"),
        (13, "b = Cast <to = 9> (x) y = Pad(b, pads)"),
        (20, "b = IsNaN(x) y = ReduceMin(b, one)"),
        (18, "y = ReduceL1 <noop_with_empty_axes = 1> (x)"),
        (18, "y = ReduceSum <noop_with_empty_axes = 1> (x, one)"),
        (18, "a, b, y = Split <axis = 1, num_outputs = 3> (x)"),
        (19, 'y = Pad <mode = "wrap"> (x, pads)'),
        (19, 'y = Pad <mode = "wrap"> (x, long, , one)'),
        (19, 'y = Pad <mode = "wrap"> (x, crop, , one)'),
        (18, "y = CenterCropPad <axes = [1]> (x, one)"),
        (18, "u = Unsqueeze(x, one) y = GroupNormalization <num_groups = 1> (u, gain, gain)"),
        (13, "y = Dropout <seed = 1> (x)"),
        (12, "y = Constant <value_ints = [1, 2]> ()"),
        (17, "g = ReduceMax <axes = [0]> (x) y, mean, spread = LayerNormalization(x, g)"),
    ],
)
def test_newer_uses_of_old_operators_are_lowered(opset, body):
    lists = {"one": [1], "pads": [1, 2, 0, 1], "long": [9, 17], "crop": [-2, 3]}
    model = model_of(opset, "float[N,S] x", body, gain=normal(1), **lists)
    assert_lowers(model, 11, *({"x": 3 * normal(2, length)} for length in (6, 7, 8)))


@pytest.mark.parametrize("target", [(0, 3, 2), (3, 0, 2), (2, 3, 0), (0, 0, 5), (1, 3, 2)])
def test_a_zero_in_a_computed_shape_is_still_a_size(target):
    model = model_of(14, "float[A,B] x, int64[3] to", "y = Reshape <allowzero = 1> (x, to)")
    x = normal(2, np.prod(target) // 2)
    assert_lowers(model, 13, {"x": x, "to": np.array(target)})


@pytest.mark.parametrize(
    "equation",
    [
        "bqc,bchw->bqhw",
        "bhqd,bhkd->bhqk",
        "bnhd,hdo->bno",
        "ab,bc,cd->da",
        "...qd,...kd->...qk",
        "...a,a",
        "cb,ba",
        "a,b->ba",
        "ab,ab->",
        "abc,cd->a",
        "aba->b",
        "aab,bc->ca",
        "ab->ba",
    ],
)
def test_einsum(equation):
    terms = equation.partition("->")[0].replace("...", "xy").split(",")
    inputs = ", ".join(f"float[{','.join(term)}] x{at}" for at, term in enumerate(terms))
    names = ", ".join(f"x{at}" for at in range(len(terms)))
    model = model_of(12, inputs, f'y = Einsum <equation = "{equation}"> ({names})')
    assert "Reshape" not in operators(assert_lowers(model, 11))


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [0, 1])
def test_grid_sample(mode, padding, aligned):
    settings = f'mode = "{mode}", padding_mode = "{padding}", align_corners = {aligned}'
    model = model_of(
        20, "float[N,2,H,W] x, float[N,P,Q,2] at", f"y = GridSample <{settings}> (x, at)"
    )
    assert_lowers(model, 11, {"x": normal(2, 2, 4, 5), "at": normal(2, 6, 7, 2)})


def test_grid_sample_in_a_volume():
    model = model_of(20, "float[N,2,3,4,5] x, float[N,3,2,4,3] at", "y = GridSample(x, at)")
    assert "GridSample" not in operators(assert_lowers(model, 19))


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("ratio", [0, 1, 2])
def test_roi_align_of_boxes_of_any_size(mode, ratio):
    settings = f'mode = "{mode}", sampling_ratio = {ratio}, output_height = 2, output_width = 3'
    model = model_of(
        16,
        "float[2,3,9,9] x, float[R,4] boxes, int64[R] items",
        f"y = RoiAlign <{settings}, spatial_scale = 0.5> (x, boxes, items)",
    )
    whole, small, thin, flat = [1, 3, 13, 11], [4, 4, 5, 4.5], [2, 1, 2.5, 15], [9, 9, 8, 12]
    random = np.random.default_rng(0).uniform([-3, -3, 4, 4], [4, 4, 22, 22], (20, 4))
    boxes = np.float32([whole, small, thin, flat, *random])
    feeds = {"x": normal(2, 3, 9, 9), "boxes": boxes, "items": np.arange(len(boxes)) % 2}
    none = feeds | {"boxes": boxes[:0], "items": np.arange(0)}
    assert_lowers(model, 11, feeds, none)


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
@pytest.mark.parametrize(
    ("node", "indices", "updates"),
    [
        ("ScatterND <{}>", (9, 1), (9, 4)),
        ("ScatterND <{}>", (2, 8, 2), (2, 8)),
        ("ScatterElements <{}, axis = -1>", (2, 9), (2, 9)),
    ],
)
def test_scatters_combine_repeated_indices(reduction, node, indices, updates):
    sizes = [",".join(map(str, shape)) for shape in (indices, updates)]
    node = node.format(f'reduction = "{reduction}"')
    inputs = f"float[N,4] x, int64[{sizes[0]}] i, float[{sizes[1]}] u"
    model = model_of(18, inputs, f"y = {node} (x, i, u)")
    feeds = {"x": normal(3, 4), "u": normal(*updates)}
    mixed = np.random.default_rng(0).integers(-3, 3, indices)
    assert_lowers(model, 11, feeds | {"i": mixed}, feeds | {"i": 0 * mixed})


def test_a_scatter_takes_any_number_of_updates_and_keeps_infinity_in_its_place():
    inputs = "float[3,2] x, int64[M,1] i, float[M,2] u"
    model = model_of(16, inputs, 'y = ScatterND <reduction = "add"> (x, i, u)')
    updates = normal(100, 2)
    updates[0] = np.inf
    feeds = {"x": normal(3, 2), "i": np.arange(100)[:, None] % 2, "u": updates}
    assert_lowers(model, 13, feeds, feeds | {"i": feeds["i"][:0], "u": updates[:0]})


@pytest.mark.parametrize(
    "pool", ["MaxPool <", "LpPool <", "AveragePool <", "AveragePool <count_include_pad = 1,"]
)
def test_ceil_mode_keeps_its_windows_at_every_length(pool):
    for kernel, stride, before, after in itertools.product((1, 2, 3), (2, 3), (0, 1), (0, 2)):
        if max(before, after) < kernel:
            settings = f"kernel_shape = [{kernel}], strides = [{stride}], pads = [{before},{after}]"
            model = model_of(22, "float[1,2,L] x", f"y = {pool} ceil_mode = 1, {settings}> (x)")
            after = assert_lowers(model, 11, *({"x": normal(1, 2, n)} for n in (3, 4, 5)))
            for length in (3, 4, 5):  # The old standard must count the windows as the runtime does.
                after.graph.input[0].type.tensor_type.shape.dim[2].dim_value = length
                inferred = onnx.shape_inference.infer_shapes(after).graph.output[0].type.tensor_type
                [y] = run(model, {"x": normal(1, 2, length)})
                assert inferred.shape.dim[2].dim_value == y.shape[2]


def test_ceil_mode_with_dilations():
    settings = "ceil_mode = 1, kernel_shape = [2], dilations = [2], strides = [3], pads = [0, 1]"
    model = model_of(22, "float[1,2,L] x", f"y = MaxPool <{settings}> (x)")
    assert_lowers(model, 11, *({"x": normal(1, 2, length)} for length in (3, 4, 5, 6)))


@pytest.mark.parametrize("opset", [19, 11])
@pytest.mark.parametrize(
    ("settings", "shape"),
    [("axis = 0", (5,)), ("axis = -2, block_size = 2", (3, 4)), ("block_size = 3", (5, 2))],
)
def test_quantization_by_axis_and_by_block(settings, shape, opset):
    model = model_of(
        21,
        "float[5,4] x",
        f"q = QuantizeLinear <{settings}> (x, s, z) y = DequantizeLinear <{settings}> (q, s, z)",
        s=np.abs(normal(*shape)) / 50,
        z=(9 * normal(*shape)).astype(np.int8),
    )
    assert_lowers(model, opset)


@pytest.mark.parametrize("dtype", [onnx.TensorProto.INT4, onnx.TensorProto.UINT16])
@pytest.mark.parametrize(("settings", "shape"), [("axis = 0", (4,)), ("block_size = 2", (4, 2))])
def test_weights_of_newer_widths_are_widened(dtype, settings, shape):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(dtype)
    model = model_of(
        21,
        "float[N,4] x",
        f"w = DequantizeLinear <{settings}> (q, s, z) y = MatMul(x, w)",
        q=(np.arange(16).reshape(4, 4) % 7).astype(dtype),
        s=normal(*shape),
        z=np.full(shape, 3).astype(dtype),
    )
    assert assert_lowers(model, 19).ir_version == 9


def test_nodes_in_bodies_and_functions_are_lowered():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 19, "local" : 1]>
        g (float[N,4] x, bool c) => (float[?,?] y) <int64[4] pads = {0, 1, 0, 2}> {
            y = If(c) <then_branch = a () => (float[?,?] t) { t = local.f(x, pads) },
                       else_branch = b () => (float[?,?] e) { e = HardSwish(x) }> }
        <domain: "local", opset_import: ["" : 19]>
        f (v, pads) => (r) { r = Pad <mode = "wrap"> (v, pads) }""")
    samples = ({"x": normal(2, 4), "c": np.array(taken)} for taken in (True, False))
    after = assert_lowers(model, 11, *samples)
    assert (after.ir_version, len(after.opset_import)) == (6, 1)


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("BitwiseNot(axes)", "does not exist before opset 18"),
        ("ReduceMax(x, axes)", "'axes' is not a constant"),
        ("ArgMax <select_last_index = 1> (x)", "no attribute 'select_last_index'"),
        ("Cast <to = 16> (x)", "takes no bfloat16"),
        ("Pow(axes, x)", "takes no int64"),
        ("Resize <antialias = 1> (x, , x)", "no attribute 'antialias'"),
    ],
)
def test_what_cannot_be_lowered_is_named(node, reason):
    model = model_of(18, "float[2] x, int64[1] axes", f"[new] y = {node}")
    with pytest.raises(graphopt.InputError, match=f"'new' cannot be lowered.*{reason}"):
        at_opset(load(model), 11)


def test_a_sequence_where_only_tensors_went_is_refused():
    body = "s = SequenceConstruct(x) [new] t = Identity(s) y = ConcatFromSequence <axis = 0> (t)"
    with pytest.raises(graphopt.InputError, match=r"cannot be lowered.*new.*seq"):
        at_opset(load(model_of(14, "float[2] x", body)), 13)
