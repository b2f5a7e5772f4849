import numpy as np
import pytest

import graphopt
from graphopt.files.load import load
from graphopt.interface.images import FIRST, LAST, find_images
from tests.support import normal, operators, parse, run

TO_LAST = (0, 2, 3, 1)


def conv_model(sizes="n,3,h,w_"):
    graph = f"""g (float[{sizes}] x) => (float[n,5,?,?] y, float[n,5] pooled) {{
        y = Conv(x, w)
        pooled = ReduceMax <axes = [2,3], keepdims = 0> (y)
    }}"""
    return parse(graph, w=normal(5, 3, 2, 2))


def sizes_of(info):
    return [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim]


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        (
            "(float[1,8,3,3] x, float[3,8,1,1] w) => (y) { y = Conv(x, w) }",
            {"x": FIRST, "y": FIRST},
        ),
        (
            """(uint8[1,3,9,8] x) => (y) { f = Cast <to = 1> (x)
            t = Transpose <perm = [0,3,1,2]> (f)
            p = MaxPool <kernel_shape = [2,2]> (t) y = Transpose <perm = [0,2,3,1]> (p) }""",
            {"x": LAST, "y": LAST},
        ),
        ("(float[n,h,w,3] x) => (y) { y = Relu(x) }", {"x": LAST, "y": LAST}),
        ("(float[n,8,h,w] x) => (y) { y = Relu(x) }", {"x": FIRST, "y": FIRST}),
        (
            """(float[n,3,s,4] past, float[n,3,1,4] new, float[n,1,1,t] mask) => (present, y) {
            present = Concat <axis = 2> (past, new) k = Transpose <perm = [0,1,3,2]> (present)
            scores = MatMul(new, k) y = Add(scores, mask) }""",
            {},
        ),
    ],
)
def test_images_are_told_by_the_operators_around_them(graph, expected):
    found = find_images(load(parse(f"g {graph}")))
    assert {value.name: axis for value, axis in found.items()} == expected


def test_images_change_their_layout_and_nothing_else_does():
    model, x = conv_model(), normal(2, 3, 6, 7)
    result = graphopt.optimize(model, io_layout="nhwc").model
    assert [info.name for info in (*result.graph.input, *result.graph.output)] == [
        "x",
        "y",
        "pooled",
    ]
    assert sizes_of(result.graph.input[0]) == ["n", "h", "w_", 3]
    (y, pooled), (new_y, new_pooled) = (
        run(model, {"x": x}),
        run(result, {"x": x.transpose(TO_LAST)}),
    )
    np.testing.assert_allclose(new_y, y.transpose(TO_LAST), atol=1e-5)
    np.testing.assert_allclose(new_pooled, pooled, atol=1e-5)


def test_the_same_layout_again_changes_nothing_and_the_other_undoes_it():
    nhwc = graphopt.optimize(conv_model(), io_layout="nhwc").model
    assert graphopt.optimize(nhwc, io_layout="NHWC").model.graph.input == nhwc.graph.input
    back = graphopt.optimize(nhwc, io_layout="nchw").model
    assert not operators(back)["Transpose"]
    assert graphopt.verify(conv_model(), back)


def test_transposes_are_absorbed_by_elementwise_operators():
    graph = "g (float[n,3,h,w] x) => (float[n,3,h,w] y) { d = Sub(x, mean) y = Relu(d) }"
    result = graphopt.optimize(parse(graph, mean=normal(3, 1, 1)), io_layout="nhwc")
    assert not operators(result.model)["Transpose"]


def test_an_input_that_is_an_output_too():
    model = parse("g (float[1,3,4,5] x) => (float[1,3,4,5] x, float[1,3,4,5] y) { y = Neg(x) }")
    x = normal(1, 4, 5, 3)
    same, negated = run(graphopt.optimize(model, io_layout="nhwc").model, {"x": x})
    np.testing.assert_array_equal([same, negated], [x, -x])


@pytest.mark.parametrize("shape", [(1, 3, 6, 7), (1, 6, 7, 3)])
def test_samples_may_have_either_layout(shape):
    result = graphopt.optimize(conv_model(), io_layout="nhwc", inputs={"x": normal(*shape)})
    assert result.report.model_check.shapes[0] == {"x": [1, 6, 7, 3]}


def test_verify_applies_the_permutation_only_when_told():
    model = conv_model("n,3,3,3")
    nhwc = graphopt.optimize(model, io_layout="nhwc").model
    assert graphopt.verify(model, nhwc, io_layout="nhwc")
    assert graphopt.verify(model, nhwc).verdict == "rejected"
    assert graphopt.verify(model, model, io_layout="nhwc").verdict == "rejected"


def test_a_model_without_images_is_refused():
    with pytest.raises(graphopt.InputError, match="4-D image"):
        graphopt.optimize(parse("g (float[2,3] x) => (y) { y = Relu(x) }"), io_layout="nhwc")


def test_an_unknown_layout_is_refused():
    with pytest.raises(graphopt.InputError, match="nhwc or nchw"):
        graphopt.optimize(conv_model(), io_layout="hwc")
