import numpy as np
import onnx
import pytest

import graphopt
from tests.support import assert_same_outputs, normal, operators, optimized, parse, random_feeds

PASSES = ["clean-up", "fold-shapes", "fold-constants", "share-sizes"]
SIZES = """s = Shape(x)  a = Gather(s, i0)  b = Gather(s, i1)  c = Gather(s, i2)"""
CONSTANTS = {f"i{n}": [n] for n in range(5)} | {"minus": [-1], "end": [2**63 - 1]}


def model(inputs, body, outputs="float[] y", opset=17, **weights):
    text = f"g ({inputs}) => ({outputs}) {{ {SIZES} {body} }}"
    return parse(text, opset, **CONSTANTS, **weights)


def simplified(before, *sizes, **options):
    """The optimized model, which also agrees with the original at each of `sizes`."""
    after = optimized(before, passes=PASSES, **options)
    for each in sizes:
        assert_same_outputs(before, after, random_feeds(before, each))
    return after


def constant_input(after, op_type, position=1):
    (node,) = (node for node in after.graph.node if node.op_type == op_type)
    (tensor,) = (each for each in after.graph.initializer if each.name == node.input[position])
    return onnx.numpy_helper.to_array(tensor).tolist()


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("t = Concat<axis = 0>(a, b, i2, i2)", [0, 0, 2, 2]),
        ("t = Concat<axis = 0>(a, b, minus, i1, i1)", [0, 0, 4, 1, 1]),
        ("n = Mul(a, b) t = Concat<axis = 0>(n, i2, i2)", [-1, 2, 2]),
    ],
)
def test_reshape_targets_become_constant(target, expected):
    after = simplified(model("float[B,S,4] x", f"{target} y = Reshape(x, t)"))
    assert operators(after) == {"Reshape": 1}
    assert constant_input(after, "Reshape") == expected


def test_an_empty_batch_rules_out_minus_one():
    before = model("float[B,4,S] x", "t = Concat<axis = 0>(a, i2, i2, c) y = Reshape(x, t)")
    assert operators(simplified(before, (0, 3)))["Shape"]


def test_minus_one_is_written_where_an_empty_batch_fails_anyway():
    body = "t = Concat<axis = 0>(a, i2, i2, c) y = Reshape(x, t) first = Gather(x, i0)"
    after = simplified(model("float[B,4,S] x", body, "float[] y, float[] first"))
    assert constant_input(after, "Reshape") == [0, 2, 2, -1]


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("n = Mul(b, c) t = Concat<axis = 0>(a, n)", "Flatten"),
        ("t = Concat<axis = 0>(i1, a, b, c)", "Unsqueeze"),
    ],
)
def test_reshaping_by_axes_serves_empty_tensors(target, expected):
    before = model("float[A,B,C] x", f"{target} y = Reshape<allowzero = 1>(x, t)")
    assert operators(simplified(before, (0, 2, 3), (2, 0, 3))) == {expected: 1}


def test_an_empty_cache_keeps_working():
    body = """t = Concat<axis = 0>(a, b, i2, i2)  heads = Reshape(x, t)
              y = Concat<axis = 1>(heads, new)"""
    before = model("float[B,past,4] x, float[B,1,2,2] new", body)
    assert operators(simplified(before, (2, 0))) == {"Reshape": 1, "Concat": 1}


def test_an_empty_selection_keeps_working():
    body = """big = Greater(x, limit)  places = NonZero(big)  rows = Transpose(places)
              count = Shape<end = 1>(rows)  t = Concat<axis = 0>(count, i1, i3)
              y = Reshape<allowzero = 1>(rows, t)"""
    before = model("float[A,B,C] x", body, "int64[] y", limit=np.float32(1))
    after = simplified(before)
    assert "Shape" not in operators(after)
    assert_same_outputs(before, after, {"x": np.zeros((2, 3, 4), np.float32)})


def test_the_chain_around_expand_goes():
    body = """t = Concat<axis = 0>(a, minus, i4)  rank = Shape(t)
              ones = ConstantOfShape<value = int64[1] {1}>(rank)  keep = Mul(ones, minus)
              is_kept = Equal(t, keep)  target = Where(is_kept, ones, t)  y = Expand(x, target)"""
    after = simplified(model("float[B,S,1] x", body), (0, 2))
    assert operators(after) == {"Expand": 1}
    assert constant_input(after, "Expand") == [1, 1, 4]


@pytest.mark.parametrize(
    "no_op",
    [
        "h = Expand(x, s)",
        "h = Reshape(x, s)",
        "h = Slice(x, i0, b, i1)",
        "h = Slice(x, i0, end, i0)",
        "h = CastLike(x, x)",
        "z = Sub(s, s) pads = Concat<axis = 0>(z, z) h = Pad(x, pads)",
        "ones = Div(s, s) h = Tile(x, ones)",
        "none = Slice(x, b, b, i1) h = Concat<axis = 1>(none, x)",
    ],
)
def test_no_ops_go(no_op):
    assert operators(simplified(model("float[B,S,4] x", f"{no_op} y = Tanh(h)"))) == {"Tanh": 1}


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        ("y = Slice(x, i0, i4, i1)", "Slice"),
        ("far = Neg(end) y = Slice(x, minus, far, i1, minus)", "Slice"),
        ("pads = Constant<value_ints = [0, 0, 1, 0, 0, -1]>() y = Pad(x, pads)", "Pad"),
        ("t = Concat<axis = 0>(b, a, c) y = Reshape(x, t)", "Reshape"),
    ],
)
def test_lookalikes_of_no_ops_stay(body, kept):
    assert operators(simplified(model("float[B,S,4] x", body)))[kept] == 1


def test_positions_are_counted_from_the_end():
    body = "last = Sub(b, i1) y = Gather<axis = 1>(x, last) z = Slice(x, i0, last, i1)"
    after = simplified(model("float[B,S,4] x", body, "float[] y, float[] z"))
    assert operators(after) == {"Gather": 1, "Slice": 1}


def test_a_start_that_may_be_negative_stays_computed():
    before = model("float[B,S,4] x", "start = Sub(b, i4) y = Slice(x, start, end, i1)")
    assert operators(simplified(before, (2, 3), (2, 5)))["Sub"] == 1


def test_a_fill_is_left_to_broadcasting():
    before = model("float[B,S,4] x", "f = ConstantOfShape<value = float[1] {3}>(s) y = Div(f, x)")
    assert operators(simplified(before)) == {"Div": 1}


@pytest.mark.parametrize("opset", [13, 17])
def test_each_size_is_computed_once_from_the_earliest_tensor(opset):
    layer = """flat{n} = Reshape(h{m}, rows)  p{n} = MatMul(flat{n}, w)  s{n} = Shape(h{m})
               lead{n} = Slice(s{n}, i0, i2)  t{n} = Concat<axis = 0>(lead{n}, i4)
               h{n} = Reshape(p{n}, t{n})"""
    body = "h0 = Tanh(x) " + " ".join(layer.format(n=n + 1, m=n) for n in range(4))
    before = model("float[B,S,4] x", body, "float[] h4", opset, rows=[-1, 4], w=normal(4, 4))
    after = simplified(before)
    assert operators(after) == {"Tanh": 1, "Shape": 1, "Reshape": 8, "MatMul": 4}
    assert [node.input for node in after.graph.node if node.op_type == "Shape"] == [["x"]]


def test_reading_a_shape_earlier_does_not_block_a_fold():
    text = """g (float[N,2,H,W] x) => (float[] y) {
        a = Conv(x, w)  b = BatchNormalization(a, k, k, k, k)  s = Shape(b)
        f = Flatten(b)  p = Softmax(f)  y = Reshape(p, s) }"""
    before = parse(text, w=normal(3, 2, 2, 2), k=np.float32([1, 2, 3]))
    assert "BatchNormalization" not in operators(optimized(before))


def test_fixed_sizes_leave_no_arithmetic():
    body = """n = Mul(a, b)  f = Cast<to = 1>(n)  root = Sqrt(f)  k = Cast<to = 7>(root)
              t = Concat<axis = 0>(k, minus)  r = Reshape(x, t)  u = Shape(r)  y = Expand(r, u)"""
    feeds = {"x": normal(2, 8, 4)}
    after = optimized(model("float[B,S,4] x", body), feeds, dim={"B": 2, "S": 8})
    assert operators(after) == {"Reshape": 1}
    assert [dim.dim_value for dim in after.graph.output[0].type.tensor_type.shape.dim] == [4, 16]


def test_a_kept_node_stays():
    before = model("float[B,S,4] x", "t = Concat<axis = 0>(a, b, i2, i2) y = Reshape(x, t)")
    before.graph.node[1].name = "batch"
    after = graphopt.optimize(before, keep=["batch"]).model
    assert "batch" in [node.name for node in after.graph.node]


@pytest.mark.parametrize("operator", ["Max", "Min", "Sum", "Mean"])
def test_operators_with_many_operands_broadcast_a_fill_value(operator):
    model = parse(
        f"""g (float[N,4] x) => (float[N,4] y) {{
            shape = Shape(x)  fill = ConstantOfShape<value = float[1] {{2}}>(shape)
            y = {operator}(x, fill) }}"""
    )
    result = graphopt.optimize(model, passes="fold-shapes,clean-up", strict=True)
    assert operators(result.model)["ConstantOfShape"] == 0
