import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings

from graphopt.files.load import load
from graphopt.graph.shapes import Shapes, Size
from tests.graph.shapes.facts_in_runs import Observer, runs
from tests.graph.shapes.generated import SIZES, feeds_at, models

HEADER = '<ir_version: 10, opset_import: ["" : 20, "com.microsoft" : 1, "local" : 1]>\n'


def parse(inputs, body, constants="", output="float[] y", functions=""):
    constants = f"<{constants}>" if constants else ""
    text = f"{HEADER} g ({inputs}) => ({output}) {constants} {{ {body} }} {functions}"
    return onnx.parser.parse_model(text)


def facts(*parts, **keywords):
    model = load(parse(*parts, **keywords))
    values = ir.convenience.create_value_mapping(model.graph)
    return Shapes(model), values, model


def shape_of_y(*parts, **keywords):
    shapes, values, _ = facts(*parts, **keywords)
    return str(shapes.shape(values["y"]))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(models())
def test_facts_of_generated_graphs_hold_in_runs(model):
    for observer, arrays in runs(model, map(feeds_at, SIZES)):
        assert observer.false_facts(arrays) == []


def test_a_false_fact_would_be_noticed():
    observer = Observer(parse("float[N,N] x", "y = Relu(x)"))
    assert observer.false_facts(observer.run({"x": np.ones((2, 3), np.float32)}))


KERNEL = "float[1,1,3] w = {1, 1, 1}"
WINDOWS = [
    "Conv<strides = [2], pads = [1, 0]>(x, w)",
    "Conv<dilations = [2]>(x, w)",
    'Conv<strides = [3], auto_pad = "SAME_LOWER">(x, w)',
    "ConvTranspose<strides = [2], pads = [1, 1], output_padding = [1]>(x, w)",
    'ConvTranspose<strides = [4], auto_pad = "SAME_UPPER">(x, w)',
    "MaxPool<kernel_shape = [3], strides = [2]>(x)",
    "MaxPool<kernel_shape = [1], strides = [2], ceil_mode = 1>(x)",
    "AveragePool<kernel_shape = [3], strides = [2], pads = [1, 1], ceil_mode = 1>(x)",
    'AveragePool<kernel_shape = [2], strides = [3], auto_pad = "SAME_UPPER">(x)',
    "Resize(x, , scales)",
]


@pytest.mark.parametrize("call", WINDOWS)
def test_windows_have_the_runtime_s_length_on_short_inputs_too(call):
    model = parse("float[1,1,L] x", f"y = {call}", f"{KERNEL}, float[3] scales = {{1, 1, 1.5}}")
    samples = [{"x": np.ones((1, 1, length), np.float32)} for length in range(12)]
    results = list(runs(model, samples))
    assert len(results) >= 7
    for observer, arrays in results:
        assert observer.shapes.shape(observer.values[-1])[2].symbols == {"L"}
        assert observer.false_facts(arrays) == []


@pytest.mark.parametrize("name", ["?", '"?"', "-1"])
def test_unnamed_sizes_are_unrelated(name):
    shapes, values, _ = facts(f"float[{name},{name}] x", "y = Relu(x)")
    rows, columns = shapes.shape(values["y"])
    assert isinstance(rows, Size) and rows != columns


def test_annotations_are_not_inferred_from():
    body = "h = Tanh(x) y = Relu(h)"
    assert shape_of_y("float[N,3] x", body, "float[1,3] h", "float[1,3] y") == "(N, 3)"


def test_an_unknown_operator_gives_only_its_annotated_type():
    shapes, values, _ = facts("float[N] x", "y = local.Mystery(x)", output="int32[4] y")
    assert (shapes.dtype(values["y"]), shapes.shape(values["y"])) == (ir.DataType.INT32, None)


def test_an_overridable_input_is_not_a_constant():
    shapes, values, _ = facts("float[6] x, int64[2] s = {2, 3}", "y = Reshape(x, s)")
    assert shapes.contents(values["s"]) is None
    assert all(isinstance(dim, Size) for dim in shapes.shape(values["y"]))


def test_a_computed_reshape_entry_may_be_zero():
    shapes, values, _ = facts("float[N,M] x, float[A,B] like", "s = Shape(like) y = Reshape(x, s)")
    sizes = {"N": 4, "M": 3, "A": 0, "B": 3}
    assert [dim.evaluate(sizes) for dim in shapes.shape(values["y"])] == [4, 3]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("d = Sub(s, twelve) y = Div(d, two)", "(-3,)"),
        ("d = Sub(s, twelve) y = Mod<fmod = 1>(d, two)", "(-1,)"),
        ("d = Mul(s, hundred) c = Cast<to = 3>(d) y = Cast<to = 7>(c)", "None"),
        ("c = Cast<to = 2>(n) y = Cast<to = 7>(c)", "None"),
        ("c = Cast<to = 6>(n) y = Cast<to = 7>(c)", "(N,)"),
        ("c = Cast<to = 9>(s) y = Cast<to = 7>(c)", "(1,)"),
    ],
)
def test_integer_semantics(body, expected):
    constants = "int64[1] twelve = {12}, int64[1] two = {2}, int64[1] hundred = {100}"
    body = f"n = Shape<end = 1>(x) s = Shape<start = 1>(x) {body}"
    shapes, values, _ = facts("float[N,5] x", body, constants, "int64[1] y")
    assert str(shapes.contents(values["y"])) == expected


def test_minimums_are_learned_from_nodes_that_would_fail():
    shapes, _, _ = facts("float[N,1,L] x", "y = Conv(x, w)", KERNEL)
    assert (shapes.minimum("N"), shapes.minimum("L")) == (0, 3)


def test_a_zero_that_reshape_replaces_teaches_no_minimum():
    body = "p = Shape<start = 2, end = 3>(x) t = Concat<axis = 0>(open, p, width) y = Reshape(x, t)"
    shapes, _, _ = facts("float[B,2,P,4] x", body, "int64[1] open = {-1}, int64[1] width = {4}")
    assert shapes.minimum("P") == 0


def test_a_branch_teaches_no_minimum():
    body = """y = If(c) <then_branch = a () => (float[] p) { p = Conv(x, w) },
                         else_branch = b () => (float[] q) { q = Neg(x) }>"""
    shapes, values, _ = facts("float[N,1,L] x, bool c", body, KERNEL)
    assert shapes.minimum("L") == 0
    assert shapes.shape(values["y"])[2].symbols.isdisjoint("L")


def test_a_loop_keeps_only_the_lengths_that_no_iteration_changes():
    body = """y = Loop(n, , x) <body = step (int64 i, bool go, float[1,3] state)
        => (bool on, float[] out) {
        on = Identity(go)  out = Concat<axis = 0>(state, x) }>"""
    shapes, values, _ = facts("float[1,3] x, int64 n", body)
    for name in ("y", "state"):
        rows, columns = shapes.shape(values[name])
        assert isinstance(rows, Size) and columns == 3


def test_each_call_of_a_function_has_its_own_shapes():
    function = """<domain: "local", opset_import: ["" : 20]>
        Twice <along> (v) => (out) { out = Concat<axis: int = @along>(v, v) }"""
    body = "h = local.Twice<along = 0>(x) y = local.Twice<along = 1>(h)"
    shapes, values, model = facts("float[N,3] x", body, functions=function)
    (twice,) = model.functions.values()
    assert str(shapes.shape(values["y"])) == "(2*N, 6)"
    rows, columns = shapes.shape(twice.inputs[0])
    assert rows.symbols.isdisjoint("N") and columns == 3


@pytest.mark.parametrize(
    ("inputs", "call", "expected"),
    [
        ("float[N,H,W,3] x, float[8,1,1,3] w", "NhwcConv<strides = [1, 1]>(x, w)", "(N, H, W, 8)"),
        (
            "float[B,S,8] x, float[B,T,8] k, float[B,T,4] v",
            "MultiHeadAttention(x, k, v)",
            "(B, S, 4)",
        ),
        ("float[B,S,8] x, float[8,24] w", "Attention<num_heads = 2>(x, w)", "(B, S, 8)"),
        ("float[B,S,8] x, float[B,T,8] k", "FusedMatMul<transB = 1>(x, k)", "(B, S, T)"),
    ],
)
def test_contrib_operators(inputs, call, expected):
    assert shape_of_y(inputs, f"y = com.microsoft.{call}") == expected


def test_a_long_chain_of_drafts_needs_no_recursion():
    shapes, values, _ = facts("float[N,3] x", "y = Relu(x)")
    value = values["x"]
    for _ in range(3000):
        value = ir.node("Transpose", [value]).outputs[0]
    assert str(shapes.shape(value)) == "(N, 3)"


def test_merging_twins_relates_what_depends_on_them():
    body = "a = NonZero(x) b = NonZero(x) n = Neg(b) y = Add(a, n)"
    shapes, values, _ = facts("float[N] x", body, output="int64[] y")
    assert shapes.shape(values["y"]) != shapes.shape(values["a"])
    shapes.replacing(values["b"], values["a"])
    values["b"].replace_all_uses_with(values["a"])
    assert shapes.shape(values["y"]) == shapes.shape(values["a"])


def test_a_symbol_keeps_its_meaning_when_its_node_is_derived_again():
    body = "t = Concat<axis = 0>(a, b) r = Reshape<allowzero = 1>(x, t) y = Transpose(r)"
    shapes, values, _ = facts("float[] x, int64[1] a, int64[1] b", body)
    _, columns = shapes.shape(values["r"])
    five = ir.Value(const_value=ir.tensor([5]))
    shapes.replacing(values["a"], five)
    values["a"].replace_all_uses_with(five)
    assert shapes.shape(values["y"]) == (columns, 5)


def test_a_replacement_inherits_facts():
    shapes, values, _ = facts("float[N,3] x", "h = Relu(x) y = Neg(h)")
    fused = ir.node("Mystery", [values["x"]], domain="local").outputs[0]
    shapes.replacing(values["h"], fused)
    assert str(shapes.shape(fused)) == "(N, 3)"


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ("[?,?]", "[N,6]"),
        ("[rows,width]", "[rows,6]"),
        ("[1,5]", "[N,6]"),
        ("[M,6]", "[N,6]"),
        ("[2,2,2]", "[N,6]"),
    ],
)
def test_outputs_get_the_best_true_annotation(declared, expected):
    body = "h = Relu(x) y = Concat<axis = 1>(h, h)"
    shapes, values, _ = facts(
        "float[N,3] x, float[M] u", body, "float[1,3] h", f"float{declared} y"
    )
    shapes.annotate()
    assert (str(values["y"].shape), str(values["h"].shape)) == (expected, "[N,3]")
