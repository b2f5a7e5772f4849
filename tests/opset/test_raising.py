import numpy as np
import onnx
import pytest

from graphopt.base.errors import InputError
from graphopt.files.load import load
from graphopt.files.save import to_proto
from graphopt.files.tensors import FileTensor
from graphopt.opset.conversion import at_opset

X = np.random.default_rng(0).standard_normal((2, 4, 5, 6)).astype(np.float32)

BODIES = [
    (6, "y = Relu(x)"),
    (7, "y = Upsample<scales=[1.0,1.0,2.5,1.5]>(x)"),
    (7, 'y = Upsample<scales=[1.0,1.0,2.0,3.0], mode="linear">(x)'),
    (7, "s = Constant<value=float[4]{1,2,3,4}>() y = BatchNormalization<spatial=1>(x,s,s,s,s)"),
    (7, "y, mask = Dropout<ratio=0.3>(x)"),
    (9, "y = Slice<starts=[1,0], ends=[3,-1], axes=[1,3]>(x)"),
    (9, "y, i = TopK<k=2, axis=1>(x)"),
    (9, "i = ArgMax<axis=1>(x) u = ReduceMin<axes=[1]>(x) y = Scatter<axis=1>(x, i, u)"),
    (10, "y = Clip<max=0.5>(x)"),
    (10, "h = Cast<to=10>(x) c = Clip<min=4.0, max=5.0>(h) y = Cast<to=1>(c)"),
    (10, "y = Pad<pads=[0,0,1,2,0,0,0,1], value=1.5>(x)"),
    (10, 'y = Pad<pads=[0,0,1,2,0,0,0,1], mode="reflect", value=0.0>(x)'),
    (10, "s = Constant<value=float[4]{1,1,0.7,0.6}>() y = Resize(x, s)"),
    (10, "s = Constant<value=float[4]{1,1,0.7,1.6}>() y = Resize(x, s)"),
    (10, 's = Constant<value=float[4]{1,1,0.7,1.6}>() y = Resize<mode="linear">(x, s)'),
    (
        10,
        "r = Constant<value=float[1,4]{0.5,1,4,3}>() b = Constant<value=int64[1]{1}>()"
        " y = RoiAlign<output_height=2, output_width=2>(x, r, b)",
    ),
    (
        11,
        "e = Constant<value=float[0]{}>() s = Constant<value=int64[4]{2,4,7,3}>()"
        " y = Resize(x, e, e, s)",
    ),
    (11, "y = Softmax(x)"),
    (11, "y = Softmax<axis=3>(x)"),
    (11, "y = LogSoftmax<axis=-2>(x)"),
    (11, "y = Hardmax<axis=2>(x)"),
    (11, "m = ReduceMean<axes=[2,3]>(x) y = Softmax(m)"),
    (11, "a, y = Split<axis=1, split=[1,3]>(x)"),
    (11, "a, y = Split<axis=1>(x)"),
    (11, "u = Unsqueeze<axes=[0,2]>(x) s = Squeeze<axes=[0]>(u) y = ReduceSum<axes=[2]>(s)"),
    (17, "a = Constant<value=int64[1]{4}>() u = Unsqueeze(x, a) y = DFT(u)"),
    (
        16,
        "s = Constant<value=int64[4]{2,6,10,2}>() g = Reshape(x, s)"
        ' y = GridSample<mode="bicubic">(x, g)',
    ),
    (
        18,
        "s = Constant<value=float[2]{2,3}>() b = Constant<value=float[2]{-1,5}>()"
        " y = GroupNormalization<num_groups=2>(x, s, b)",
    ),
]


def model_of(opset, body, functions=""):
    model = onnx.parser.parse_model(f"""
        <ir_version: {8 if functions else 4}, opset_import: ["" : {opset}, "local" : 1]>
        main (float[n,4,h,w] x) => (float[?] y) {{ {body} }} {functions}""")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def assert_upgrades(model, version, run):
    upgraded = to_proto(at_opset(load(model), version))
    assert upgraded.opset_import[0].version == version
    [expected], [found] = run(model, x=X), run(upgraded, x=X)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, strict=True)
    declared = onnx.helper.make_tensor_value_info("y", 1, [None] * found.ndim)
    upgraded.graph.output[0].CopyFrom(declared)
    onnx.checker.check_model(upgraded, full_check=True)
    return upgraded


@pytest.mark.parametrize(("opset", "body"), BODIES)
def test_outputs_are_the_same_at_every_later_opset(opset, body, run):
    for version in (10, 11, 12, 13, 18, 21):
        if version > opset:
            assert_upgrades(model_of(opset, body), version, run)


def test_softmax_on_the_last_axis_stays_one_node(run):
    upgraded = assert_upgrades(model_of(11, "y = Softmax<axis=3>(x)"), 13, run)
    assert [node.op_type for node in upgraded.graph.node] == ["Softmax"]


def test_functions_subgraphs_and_metadata_are_kept(run):
    model = model_of(
        11,
        """c = Constant<value=bool{1}>()
        y = If(c) <then_branch = a () => (float[?,?,?,?] t) { t = local.f<over=[2], axis=1>(x) },
                   else_branch = b () => (float[?,?,?,?] e) { e = ReduceMax<axes=[0]>(x) }>""",
        """<domain: "local", opset_import: ["" : 11]> f <over, axis> (v) => (r) {
            m = ReduceMean<axes: ints = @over>(v)
            r = Softmax<axis: int = @axis>(m) }""",
    )
    model.graph.input[0].metadata_props.add(key="unit", value="volt")
    model.graph.quantization_annotation.add(tensor_name="x").quant_parameter_tensor_names.add(
        key="SCALE_TENSOR", value="c"
    )
    upgraded = assert_upgrades(model, 21, run)
    assert [function.name for function in upgraded.functions] == ["f"]
    assert upgraded.ir_version == 10
    assert upgraded.graph.input == model.graph.input
    assert upgraded.graph.quantization_annotation == model.graph.quantization_annotation


def test_a_function_whose_spelling_depends_on_the_call_is_inlined(run):
    model = model_of(
        13,
        "a = local.f<over=[1]>(x) b = local.f(x) y = Add(a, b)",
        """<domain: "local", opset_import: ["" : 13]> f <over> (v) => (r) {
            r = ReduceMean<axes: ints = @over>(v) }""",
    )
    assert not assert_upgrades(model, 18, run).functions


def test_weights_stay_in_their_file_and_the_argument_is_unchanged(make_model, tmp_path):
    onnx.save(make_model(), tmp_path / "m.onnx")
    model = load(tmp_path / "m.onnx")
    upgraded = at_opset(model, 23)
    assert isinstance(upgraded.graph.initializers["w"].const_value, FileTensor)
    assert model.opset_imports[""] == 18


@pytest.mark.parametrize(
    ("opset", "body", "version", "message"),
    [
        (13, "y = Relu(x)", 999, "newer than onnx"),
        (6, "y = Add(x, x)", 13, "too old"),
        (7, "d, y = Dropout(x)", 13, "Dropout node 'd' cannot be brought to opset 13"),
    ],
)
def test_refusals(opset, body, version, message):
    with pytest.raises(InputError, match=message):
        at_opset(load(model_of(opset, body)), version)
