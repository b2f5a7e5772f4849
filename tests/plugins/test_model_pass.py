"""How the result of a ModelProto function is split into regions."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings

import graphopt
from graphopt.testing import (
    assert_preserves_meaning,
    assert_same_outputs,
    normal,
    operators,
    parse,
    random_feeds,
)
from graphopt.testing.strategies import examples

TRAPS = Path(__file__).parents[1] / "traps"
HEAD = "g (float[N,4] x) => (float[N,4] y) <float two = {2}, float three = {3}, float six = {6}>"


def edited(before, after, tmp_path, **options):
    """Run a pass that answers `after` to the original, and leaves any later model alone."""
    answers = [after]
    plugin = graphopt.model_pass("edit", lambda model: answers.pop() if answers else model)
    result = graphopt.optimize(
        before, passes=["edit"], plugins=[plugin], reproducers=tmp_path, **options
    )
    assert not result.report.problems
    assert_same_outputs(before, result.model, random_feeds(before))
    return result


def verdicts(result):
    return sorted(str(record.verdict) for record in result.report.rewrites)


def sequence(result):
    return " ".join(node.op_type for node in result.model.graph.node)


V, R = "verified", "rejected"
CASES = {
    "nothing": ("a = Relu(x) y = Neg(a)", "a = Relu(x) y = Neg(a)", [], "Relu Neg"),
    "renamed": ("a = Relu(x) y = Neg(a)", "b = Relu(x) y = Neg(b)", [], "Relu Neg"),
    "names swapped": (
        "a = Relu(x) b = Sin(a) y = Neg(b)",
        "b = Relu(x) a = Sin(b) y = Neg(a)",
        [],
        "Relu Sin Neg",
    ),
    "default spelled out": ("y = LeakyRelu(x)", "y = LeakyRelu<alpha = 0.01>(x)", [], "LeakyRelu"),
    "attribute": ("y = LeakyRelu(x)", "y = LeakyRelu<alpha = 0.02>(x)", [R], "LeakyRelu"),
    "constant": ("y = Mul(x, two)", "y = Mul(x, three)", [R], "Mul"),
    "neighbours": (
        "a = Mul(x, two) y = Relu(a)",
        "a = Add(x, x) y = Abs(a)",
        [R, V],
        "Add Relu",
    ),
    "bypass before a wrong node": (
        "a = Identity(x) y = Mul(a, two)",
        "y = Mul(x, three)",
        [R, V],
        "Mul",
    ),
    "all renamed": (
        "a = Mul(x, two) b = Sin(a) c = Relu(b) y = Neg(c)",
        "p = Add(x, x) q = Sin(p) r = Abs(q) y = Neg(r)",
        [R, V],
        "Add Sin Relu Neg",
    ),
    "one bypass, two readers": (
        "a = Identity(x) b = Sin(a) c = Cos(a) y = Add(b, c)",
        "b = Sin(x) c = Cos(x) y = Add(b, c)",
        [V],
        "Sin Cos Add",
    ),
    "one wrong bypass, two readers": (
        "a = Relu(x) b = Sin(a) c = Cos(a) y = Add(b, c)",
        "b = Sin(x) c = Cos(x) y = Add(b, c)",
        [R],
        "Relu Sin Cos Add",
    ),
    "producer takes the name": ("a = Sin(x) y = Identity(a)", "y = Sin(x)", [V], "Sin"),
    "merged into a node of the same kind": (
        "a = Mul(x, two) y = Mul(a, three)",
        "y = Mul(x, six)",
        [V],
        "Mul",
    ),
    "right because of what is upstream": (
        "a = Sigmoid(x) b = Relu(a) y = Neg(b)",
        "a = Sigmoid(x) y = Neg(a)",
        [V],
        "Sigmoid Neg",
    ),
    "common subexpression": (
        "a = Sin(x) b = Sin(x) y = Add(a, b)",
        "a = Sin(x) y = Add(a, a)",
        [V],
        "Sin Add",
    ),
    "dead node": ("a = Sin(x) y = Neg(x)", "y = Neg(x)", [V], "Neg"),
    "a scale moved across a node": (
        "a = Mul(x, two) b = Relu(a) c = Mul(b, three) y = Sin(c)",
        "a = Mul(x, six) b = Relu(a) c = Identity(b) y = Sin(c)",
        [V],
        "Mul Relu Identity Sin",
    ),
    "a moved scale, then a wrong edit": (
        "a = Mul(x, two) b = Relu(a) c = Mul(b, three) d = Sin(c) y = Neg(d)",
        "a = Mul(x, six) b = Relu(a) c = Identity(b) d = Sin(c) y = Abs(d)",
        [R, V],
        "Mul Relu Identity Sin Neg",
    ),
    "order swapped, names kept": (
        "a = Neg(x) y = Sin(a)",
        "a = Sin(x) y = Neg(a)",
        [V],
        "Sin Neg",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_regions(name, tmp_path):
    before, after, expected, nodes = CASES[name]
    result = edited(parse(f"{HEAD} {{ {before} }}"), parse(f"{HEAD} {{ {after} }}"), tmp_path)
    assert (verdicts(result), sequence(result)) == (expected, nodes)
    assert len(list(tmp_path.iterdir())) == expected.count(R)


def test_a_weight_changed_under_its_name_is_rejected(tmp_path):
    text = "g (float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }"
    weight = normal(32, 32)
    result = edited(parse(text, w=weight), parse(text, w=weight * np.float32(1.01)), tmp_path)
    assert verdicts(result) == [R]


def test_edits_inside_bodies_are_separate(tmp_path):
    text = """g (float[N,4] x, bool c) => (float[N,4] y) <float two = {2}> {
      y = If(c) <then_branch = t () => (float[N,4] a) { a = %s },
                 else_branch = e () => (float[N,4] b) { b = %s }>
    }"""
    before, after = text % ("Mul(x, two)", "Relu(x)"), text % ("Add(x, x)", "Abs(x)")
    result = edited(parse(before), parse(after), tmp_path)
    assert verdicts(result) == [R, V]
    assert operators(result.model) == {"If": 1, "Add": 1, "Relu": 1}


FUNCTION = """<ir_version: 8, opset_import: ["": 17, "local": 1]>
g (float[N,4] x) => (float[N,4] y) { y = local.F(x) }
<domain: "local", opset_import: ["": 17]> F (p) => (q) { %s }"""


def test_edits_inside_functions_land(tmp_path):
    before, after = FUNCTION % "i = Identity(p) q = Neg(i)", FUNCTION % "q = Neg(p)"
    assert operators(edited(parse(before), parse(after), tmp_path).model) == {"F": 1, "Neg": 1}


def test_a_function_that_the_pass_adds_is_spelled_out(tmp_path):
    before = parse("g (float[N,4] x) => (float[N,4] y) <float two = {2}> { y = Mul(x, two) }")
    result = edited(before, parse(FUNCTION % "q = Add(p, p)"), tmp_path)
    assert (sequence(result), len(result.model.functions)) == ("Add", 0)


@pytest.mark.parametrize(
    "after",
    [
        "g (float[N,4] x) => (float[N,4] z) { a = Add(x, x) z = Neg(a) }",
        "g (float[N,4] input) => (float[N,4] y) { a = Add(input, input) y = Neg(a) }",
        "g (float[1,4] x) => (float[1,4] y) { a = Add(x, x) y = Neg(a) }",
        "g (float[N,4] x) => (float[N,4] y, float[N,4] a) { a = Add(x, x) y = Neg(a) }",
    ],
)
def test_a_changed_interface_is_rejected_and_the_rest_lands(after, tmp_path):
    before = parse("g (float[N,4] x) => (float[N,4] y) <float k = {2}> { a = Mul(x,k) y = Neg(a) }")
    result = edited(before, parse(after), tmp_path)
    assert (verdicts(result), sequence(result)) == ([R, V], "Add Neg")
    assert "interface" in result.report.rewrites[0].reason
    assert result.model.graph.input == before.graph.input
    assert result.model.graph.output == before.graph.output


def test_reading_a_new_input_is_rejected(tmp_path):
    before = parse("g (float[N,4] x) => (float[N,4] y) { y = Neg(x) }")
    after = parse("g (float[N,4] x, float[N,4] z) => (float[N,4] y) { y = Neg(z) }")
    assert verdicts(edited(before, after, tmp_path)) == [R, R]


def test_an_overridable_input_cannot_be_folded(tmp_path):
    text = "g (float[N,4] x, float k) => (float[N,4] y) <float k = {2}> { y = %s }"
    result = edited(parse(text % "Mul(x, k)"), parse(text % "Add(x, x)"), tmp_path)
    assert verdicts(result) == [R]


def test_metadata_and_opset_of_the_result_are_ignored(tmp_path):
    before = parse(f"{HEAD} {{ y = Mul(x, two) }}")
    before.doc_string = "kept"
    after = onnx.helper.make_model(parse(f"{HEAD} {{ y = Add(x, x) }}").graph, doc_string="lost")
    model = edited(before, after, tmp_path).model
    assert (model.doc_string, model.opset_import) == ("kept", before.opset_import)
    assert operators(model) == {"Add": 1}


def test_a_rejected_edit_that_is_made_in_every_round_is_reported_once(tmp_path):
    def edit(model):
        for node in model.graph.node:
            node.op_type = {"Relu": "Abs", "Sum": "Add"}.get(node.op_type, node.op_type)
        return model

    model = parse(f"{HEAD} {{ a = Sum(x, x) y = Relu(a) }}")
    plugins = [graphopt.model_pass("edit", edit)]
    result = graphopt.optimize(model, plugins=plugins, reproducers=tmp_path)
    assert sorted(r.verdict for r in result.report.rewrites if r.pass_name == "edit") == [R, V]


def test_the_function_sees_inferred_shapes():
    seen = {}

    def look(model):
        seen.update((info.name, info.type.tensor_type.shape) for info in model.graph.value_info)
        return model

    model = parse("g (float[N,4] x) => (float[4,N] y) <float[9,9] a> {a = Transpose(x) y = Neg(a)}")
    graphopt.optimize(model, passes=["look"], plugins=[graphopt.model_pass("look", look)])
    assert [dim.dim_param or dim.dim_value for dim in seen["a"].dim] == [4, "N"]


@pytest.mark.parametrize(
    "trap",
    [
        "constant_graph_outputs",
        "identity_input_to_output",
        "if_constant_colliding_names",
        "initializer_as_input_overridable",
        "local_function_attribute_reference",
        "omitted_optional_inputs",
        "random_twins_not_merged",
    ],
)
def test_passes_that_change_nothing_propose_nothing(trap):
    path = TRAPS / f"{trap}.onnxtxt"
    plugins = [
        graphopt.model_pass("same", lambda model: model),
        graphopt.surgeon_pass("round-trip", lambda graph: None),
    ]
    report = graphopt.optimize(path, passes=["same", "round-trip"], plugins=plugins).report
    assert (report.rewrites, report.problems) == ([], [])


@pytest.mark.parametrize(("limit", "expected"), [(None, []), (100_000, [V])])
def test_large_new_constants_need_a_fold_limit(limit, expected, tmp_path):
    text = "g (float[N,128] x) => (float[N,128] y) { %s y = MatMul(x, w) }"
    row, size = normal(1, 128), np.array([128, 128])
    before = parse(text % "w = Expand(row, size)", row=row, size=size)
    result = edited(before, parse(text % "", w=row.repeat(128, 0)), tmp_path, fold_limit=limit)
    assert verdicts(result) == expected
    assert ["--fold-limit" in hint.message for hint in result.report.hints] == [True] * (not limit)


@settings(max_examples=5, deadline=None, derandomize=True, database=None)
@given(examples())
def test_the_regions_of_a_right_result_add_up_to_it(example):
    right = graphopt.optimize(example.model, inputs=example.samples).model
    answers = [right]
    plugin = graphopt.model_pass("edit", lambda model: answers.pop() if answers else model)
    options = {"passes": ["edit"], "plugins": [plugin], "inputs": example.samples}
    result = assert_preserves_meaning(example.model, example.samples[0], **options)
    assert operators(result) == operators(right)
