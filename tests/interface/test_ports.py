import onnx
import pytest

from graphopt.base.errors import InputError
from graphopt.base.options import FLAGS
from graphopt.files.load import load
from graphopt.files.ports import describe
from graphopt.interface.cutting import keep_outputs
from graphopt.interface.ports import (
    fix_sizes,
    interface_differences,
)

parse_dims, parse_shapes = FLAGS["dim"].parse, FLAGS["shape"].parse

TEXT = """<ir_version: 8, opset_import: ["" : 17]>
    g (float[batch,3,?] "x:0", float[batch,length] m, bool c) => (float[batch,3,?] y, float[?,?] z) {
        y = Relu("x:0")
        n = Neg(m)
        z = If(c) <then_branch = a () => (t) { t = Abs(n) }, else_branch = b () => (e) { e = Exp(n) }>
    }"""  # noqa: E501


def parse(text=TEXT):
    return load(onnx.parser.parse_model(text))


@pytest.mark.parametrize("sizes", ["1,3,224", "1x3x224", "1X3X224", "[1, 3, 224]", "(1,3,224,)"])
def test_shapes_as_people_write_them(sizes):
    assert parse_shapes([f"x:0={sizes}"]) == {"x:0": (1, 3, 224)}
    assert parse_shapes([f"x:0:{sizes}"]) == {"x:0": (1, 3, 224)}


def test_dims_as_people_write_them():
    assert parse_dims(["a:0=1, b = 20", "past + 1=3"]) == {"a:0": 1, "b": 20, "past + 1": 3}


@pytest.mark.parametrize("parse_option", [parse_dims, parse_shapes])
@pytest.mark.parametrize("arguments", [["x"], ["x=-1"], ["x=1.5"], ["x=n"], ["x=1", "x=2"]])
def test_unreadable_options(parse_option, arguments):
    with pytest.raises(InputError):
        parse_option(arguments)


def test_a_shape_fixes_its_named_sizes_in_other_inputs_too():
    model = parse()
    fix_sizes(model, {"length": 5}, {"x:0": (2, 3, 9)})
    assert [describe(v) for v in model.graph.inputs] == ["float32[2,3,9]", "float32[2,5]", "bool[]"]


def test_a_shape_without_a_name_is_for_the_only_input(make_model):
    model = load(make_model())
    fix_sizes(model, {}, parse_shapes(["4x32"]))
    assert describe(model.graph.inputs[0]) == "float32[4,32]"


@pytest.mark.parametrize(
    ("dims", "shapes", "message"),
    [
        ({"bach": 1}, {}, "did you mean 'batch'"),
        ({"batch": -1}, {}, "not a size"),
        ({}, {"image": (1,)}, "choices are: x:0, m, c"),
        ({}, {"x:0": (1, 3)}, "keep its rank"),
        ({}, {"x:0": (1, 4, 9)}, "fixed sizes"),
        ({"batch": 2}, {"m": (1, 4)}, "contradicts --dim batch"),
        ({}, {"": (1, 4)}, "needs a name"),
    ],
)
def test_sizes_that_cannot_be_fixed(dims, shapes, message):
    with pytest.raises(InputError, match=message):
        fix_sizes(parse(), dims, shapes)


def test_dropped_outputs_take_their_nodes_along_but_not_their_inputs():
    model = parse()
    keep_outputs(model, ["y"])
    assert [node.op_type for node in model.graph] == ["Relu"]
    assert interface_differences(parse(), model) == ["the outputs are ['y'] instead of ['y', 'z']"]
    with pytest.raises(InputError, match="no output 'n'"):
        keep_outputs(model, ["n"])


@pytest.mark.parametrize(
    ("old", "new", "differences"),
    [
        ("float[?,?] z", "float[1,2] z", []),
        ("float[?,?] z", "double[?,?] z", ["output 'z' is float64[?,?] instead of float32[?,?]"]),
        ("length", "7", ["input 'm' is float32[batch,7] instead of float32[batch,length]"]),
        ("bool c", "bool c = {1}", ["input 'c' has gained a default"]),
    ],
)
def test_interface_differences(old, new, differences):
    assert interface_differences(parse(), parse(TEXT.replace(old, new))) == differences
