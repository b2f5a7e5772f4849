"""What each kind of pattern matches and binds, and why it says that it does not."""

import onnx_ir as ir
import pytest

import graphopt
from graphopt import (
    Builder,
    DataType,
    analysis,
    attr,
    const,
    constraint,
    dims,
    exclusive,
    extractor,
    followed_by,
    only_used_by,
    op,
    optional,
    rule,
    scalar,
    through,
    used_by,
    value,
)
from graphopt.graph.shapes import Shapes
from graphopt.testing import assert_does_not_fire, assert_fires
from graphopt.toolkit import VIEWS
from tests.support import operators, parse


def model(body, opset=18, outputs="y"):
    constants = "<float two = {2}, float[4] b = {1,2,3,4}, int64[1] last = {-1}>"
    return parse(f"g (float[N,3,4] x) => ({outputs}) {constants} {{ {body} }}", opset)


def reader(body, **options):
    loaded = ir.from_proto(model(body, **options))
    values = {v.name: v for node in loaded.graph for v in node.outputs}
    return Builder(loaded, Shapes(loaded)), values


def match(pattern, body, at="y", **options):
    rw, values = reader(body, **options)
    return rw.match(pattern, values[at])


def kinds(nodes):
    return " ".join(node.op_type for node in nodes)


@pytest.mark.parametrize(
    ("shape", "fits"),
    [
        ((..., 4), True),
        (("_", 3, ...), True),
        (("n", ..., 3, 4), True),
        ((..., 3), False),
        (("_", "_"), False),
        ((..., "_", "_", "_", "_"), False),
        ((..., "n", "n"), False),
        (dims("_ *rest", fixed=False), True),
        (dims("n *rest", fixed=True), False),
        (("_", *dims("*rest", fixed=True)), True),
        (dims("*all", fixed=True), False),
    ],
)
def test_shapes(shape, fits):
    assert (match(op.Relu(value("x", shape=shape)), "y = Relu(x)") is not None) == fits


def test_sizes_are_shared_between_values():
    pattern = op.Add(value("x", shape=("*rows", "width")), const("bias", shape=("width",)))
    found = match(pattern, "y = Add(b, x)")
    assert (found["width"], found["rows"][1:], found["bias"].sum()) == (4, (3,), 10)
    assert match(pattern, "y = Add(two, x)") is None


def test_types():
    assert match(value("y", dtype=DataType.FLOAT), "y = Relu(x)")["y"].name == "y"
    assert match(value("y", dtype=[DataType.FLOAT16, DataType.INT8]), "y = Relu(x)") is None


@pytest.mark.parametrize(("axis", "fits"), [(-1, True), (2, True), (1, False), (-2, False)])
def test_axes_count_from_either_end(axis, fits):
    for wanted in (-1, 2):
        found = match(op.Softmax("x", axis=wanted), f"y = Softmax<axis={axis}>(x)")
        assert (found is not None) == fits


def test_attributes_are_bound():
    assert match(op.Unsqueeze(axes=attr("axes")), "y = Unsqueeze(x, last)")["axes"] == (3,)
    twice = op.Softmax(op.Softmax(axis=attr("axis")), axis=attr("axis"))
    assert match(twice, "s = Softmax<axis=-2>(x) y = Softmax<axis=1>(s)")["axis"] == 1
    assert match(twice, "s = Softmax<axis=-1>(x) y = Softmax<axis=1>(s)") is None


def test_outputs_are_those_of_one_node():
    splits = "a, c = Split<axis=2, num_outputs=2>(x) d, e = Split<axis=2, num_outputs=2>(x)"
    difference = op.Sub(*op.Split("x").outputs(2, shape=(..., "half")))
    assert match(difference, f"{splits} y = Sub(a, c)")["half"] == 2
    assert match(difference, f"{splits} y = Sub(c, a)") is None
    assert match(difference, f"{splits} y = Sub(a, e)") is None
    assert match(op.Split("x").any_output(), splits, at="e", outputs="e") is not None


CHAIN = "r = Relu(x) f = Flatten(r) m = Mul(two, f) u = Unsqueeze(m, last) y = Neg(u)"
STEP = op(*VIEWS) | op.Mul("previous", scalar("k"))


def test_paths_upstream():
    path = match(op.Neg(through(STEP, op.Relu, name="path")), CHAIN)["path"]
    assert kinds(path.nodes) == "Flatten Mul Unsqueeze"
    assert [each.name for each in path.values] == ["r", "f", "m", "u"]
    assert [step["k"] for step in path.steps] == [None, 2, None]
    assert match(op.Neg(through(op(*VIEWS), op.Relu)), CHAIN) is None
    assert match(op.Neg(through(STEP, "x")), CHAIN)["x"].name == "r"
    assert match(op.Neg(through(STEP, "x", nearest_first=True, at_least=1)), CHAIN)["x"].name == "m"


def test_paths_downstream():
    path = match(followed_by("_", STEP, name="path"), CHAIN, at="r")["path"]
    assert (kinds(path.nodes), path.values[-1].name) == ("Flatten Mul Unsqueeze", "u")


def test_searches_end_within_reach():
    steps = " ".join(f"v{n + 1} = Add(v{n}, v{n})" for n in range(2000))
    rw, values = reader(f"v0 = Relu(x) {steps} y = Neg(v2000)")
    path = rw.match(through(op.Add("previous", "_"), name="path"), values["v2000"])["path"]
    assert len(path.nodes) == 16
    visited = []

    @analysis(otherwise=False)
    def is_never_negative(rw, value, node):
        visited.append(value)
        return node.op_type == "Relu" or all(is_never_negative(rw, v) for v in node.inputs)

    assert is_never_negative(rw, values["v9"])
    assert len(visited) == 10
    assert not is_never_negative(rw, values["v2000"])


def test_users():
    body = "r = Relu(x) a = Mul(r, b) c = Mul(r, two) y = Add(a, c)"
    assert match(used_by("r", op.Mul("r", scalar("k"))), body, at="r")["k"] == 2
    assert match(used_by("r", op.Div), body, at="r") is None
    assert match(used_by("r", optional(op.Div(name="n"))), body, at="r")["n"] is None
    products = only_used_by("r", op.Mul("r", const()), name="users")
    assert kinds(match(products, body, at="r")["users"]) == "Mul Mul"
    assert match(products, body, at="r", outputs="y, r") is None
    assert match(only_used_by("r", op.Mul("r", scalar())), body, at="r") is None
    assert match(exclusive("_"), body, at="r") is None
    assert match(exclusive("_"), body, at="a") is not None


@extractor(op.Mul("x", scalar("k")) | op.Div("x", scalar("d")), operands=["x"])
def scaled(rw, k, d):
    return k if d is None else 1 / d


@constraint("it has few axes")
def many_axes(rw, value):
    return rw.rank(value) > 2


@rule(
    scaled(
        "b", through(op(*VIEWS), scaled("a", many_axes(value("x", shape=(..., 4)))), name="views")
    ),
    exclusive=True,
)
def merge_scales(rw, x, a, b, views):
    return rw.op.Mul(views.redraft(rw, x), a * b)


SCALES = graphopt.Pass("scales", [merge_scales])


def test_a_rule_made_of_parts():
    result = assert_fires(SCALES, model("a = Div(x, two) f = Flatten(a) y = Mul(two, f)"))
    assert operators(result) == {"Flatten": 1, "Mul": 1}


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("a = Div(x, two) c = Mul(two, a) y = Add(a, c)", "used elsewhere"),
        ("t = Transpose(x) a = Div(t, two) y = Mul(two, a)", "x is not known to have the shape"),
        ("f = Flatten<axis=2>(x) a = Div(f, two) y = Mul(two, a)", "few axes"),
        ("a = Div(x, b) y = Mul(two, a)", "nothing matches"),
    ],
)
def test_a_near_miss_says_why(body, reason):
    assert_does_not_fire(SCALES, model(body), because=reason)
    with pytest.raises(AssertionError, match=reason):
        assert_does_not_fire(SCALES, model(body), because="another reason")


@rule(op.Mul("x", op.Tanh(op.Softplus("x"))), hint="Mish")
def mish(rw, x):
    return rw.op.Mish(x)


@pytest.mark.parametrize(
    ("opset", "avoids", "message", "asks_for"),
    [
        (17, {}, "1 Mish pattern found; `--opset 18` fuses it", 18),
        (17, {"Mish": "it is slow"}, "1 Mish pattern found, and kept for mine (it is slow)", None),
        (18, {"Mish": "it is slow"}, "1 Mish pattern found, and kept for mine (it is slow)", None),
    ],
)
def test_hints(opset, avoids, message, asks_for):
    before = model("s = Softplus(x) t = Tanh(s) y = Mul(x, t)", opset)

    class Mine:
        @graphopt.hookimpl
        def graphopt_targets(self):
            return [graphopt.Target("mine", "", ["mish"], avoids=avoids)]

    plugins = [graphopt.Pass("mish", [mish]), Mine()]
    report = graphopt.optimize(before, plugins=plugins, target="mine").report
    [hint] = report.hints
    assert (hint.message[: len(message)], hint.opset) == (message, asks_for)
    assert not report.rewrites


def test_mistakes_in_a_pattern_are_named():
    with pytest.raises(TypeError, match="only one"):
        value("x", shape=(..., 3, "*rest"))
    with pytest.raises(TypeError, match="start with an operator"):
        rule(through(op.Cast, "x"))
    with pytest.raises(TypeError, match="does not bind"):
        extractor(op.Relu("x"))(lambda rw, y: y)
