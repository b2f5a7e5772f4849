"""Rules as a plugin author meets them: where they run, what lands, and what is refused."""

from pathlib import Path

import numpy as np
import pytest

import graphopt
from graphopt import Decline, Pass, Rewrite, const, graph_rule, op, optional, rule
from tests.support import assert_same_outputs, normal, operators, parse, random_feeds

DOUBLED = "g (float[N,4] x) => (float[N,4] y) { d = Add(x, x) y = Tanh(d) }"


@rule(op.Add("x", "x"))
def doubling(rw, x):
    return rw.op.Mul(x, 2)


@rule(op.Add("x", "x"))
def tripling(rw, x):
    return rw.op.Mul(x, 3)


@rule(op.Mul("x", 2))
def undoubling(rw, x):
    return rw.op.Add(x, x)


def apply(model, *rules, **options):
    model = parse(model) if isinstance(model, str) else model
    return graphopt.optimize(model, plugins=[Pass("mine", rules)], passes=["mine"], **options)


def verdicts(result):
    return [record.verdict for record in result.report.rewrites]


@pytest.mark.parametrize(
    "text",
    [
        DOUBLED,
        """g (float[N,4] x, bool c) => (float[N,4] y) { y = If(c) <
            then_branch = a () => (float[N,4] p) { p = Add(x, x) },
            else_branch = b () => (float[N,4] q) { q = Tanh(x) }> }""",
        """g (float[N,4] x) => (float[N,4] y) <int64 n = {3}> { y = Loop(n, "", x) <
            body = b (int64 i, bool go, float[N,4] s) => (bool on, float[N,4] t)
            { on = Identity(go) t = Add(s, s) }> }""",
        """g (float[T,4] x) => (float[T,4] y) { y = Scan(x) <num_scan_inputs = 1,
            body = b (float[4] row) => (float[4] t) { t = Add(row, row) }> }""",
        """<ir_version: 8, opset_import: ["" : 17, "local" : 1]>
        g (float[N,4] x) => (float[N,4] y) { y = local.Twice(x) }
        <domain: "local", opset_import: ["" : 17]> Twice (v) => (w) { w = Add(v, v) }""",
    ],
    ids=["graph", "if", "loop", "scan", "function"],
)
def test_right_rules_land_and_wrong_ones_do_not(text, tmp_path):
    before = parse(text)
    right, wrong = apply(before, doubling), apply(before, tripling, reproducers=tmp_path)

    assert verdicts(right) == ["verified"]
    assert "Add" not in operators(right.model)
    assert_same_outputs(before, right.model, random_feeds(before))
    assert verdicts(wrong) == ["rejected"]
    assert operators(wrong.model) == operators(before)


def test_a_rejection_leaves_a_reproducer(tmp_path):
    [record] = apply(DOUBLED, tripling, reproducers=tmp_path).report.rewrites
    folder = Path(record.reproducer)
    again = graphopt.verify(
        folder / "before.onnx", folder / "after.onnx", inputs=folder / "inputs.npz"
    )
    assert again.verdict == "rejected"


def test_strict_turns_a_rejection_into_an_error(tmp_path):
    with pytest.raises(graphopt.CheckError, match="mine was rejected") as raised:
        apply(DOUBLED, tripling, strict=True, reproducers=tmp_path)
    assert raised.value.report.count("rejected") == 1


def test_rules_that_undo_each_other_are_stopped():
    result = apply(DOUBLED, doubling, undoubling)
    assert "never settles" in result.report.problems[0]
    assert operators(result.model) == {"Add": 1, "Tanh": 1}


def test_a_rule_that_always_grows_the_graph_is_stopped():
    @rule(op.Tanh("x"))
    def grow(rw, x):
        return rw.op.Tanh(rw.op.Identity(x))

    result = apply(DOUBLED, grow)
    assert "never settles" in result.report.problems[0]
    assert operators(result.model) == {"Add": 1, "Tanh": 1}


def test_keep_protects_nodes():
    model = parse(DOUBLED)
    model.graph.node[0].name = "block/add"
    assert operators(apply(model, doubling, keep=["block/*"]).model)["Add"] == 1


def test_a_declining_rule_leaves_no_trace_but_its_hint():
    @rule(op.Add("x", "_"))
    def hesitant(rw, x):
        rw.op.Neg(x)
        raise Decline("sums could go", hint=True)

    result = apply(DOUBLED, hesitant)
    assert operators(result.model) == {"Add": 1, "Tanh": 1}
    assert [hint.message for hint in result.report.hints] == ["1 sums could go"]


def test_a_cyclic_proposal_is_rejected():
    @graph_rule
    def knot(rw):
        add, tanh = rw.graph
        yield Rewrite({add.outputs[0]: rw.op.Atanh(tanh.outputs[0])})

    [record] = apply(DOUBLED, knot).report.rewrites
    assert (record.verdict, record.reason) == ("rejected", "it would make the graph cyclic")


def test_a_value_can_be_replaced_by_a_later_one():
    @graph_rule
    def use_the_later(rw):
        early, *_, late, _ = rw.graph
        if early.op_type == "Exp" == late.op_type:
            yield {early.outputs[0]: late.outputs[0]}

    before = parse("g (float[N] x) => (y) { a = Exp(x) n = Neg(a) b = Exp(x) y = Mul(n, b) }")
    result = apply(before, use_the_later)
    assert [node.op_type for node in result.model.graph.node] == ["Exp", "Neg", "Mul"]
    assert_same_outputs(before, result.model, random_feeds(before))


def test_patterns_bind_constants_options_and_either_order():
    seen = []

    @rule(op.Add(op.Gemm("x", const("weight"), optional("bias"), transB=1), "x") | op.Relu("x"))
    def look(rw, weight, bias):
        seen.append((weight.shape, bias))

    text = "g (float[N,4] x) => (y) { g = Gemm<transB = 1>(x, w) y = Add(x, g) }"
    apply(parse(text, w=normal(4, 4)), look)
    apply(parse(text.replace("= 1", "= 0"), w=normal(4, 4)), look)
    assert seen == [((4, 4), None)]


@pytest.mark.parametrize("two", [np.float32(2.0000002), np.full((1, 1, 1), 2, np.float32)])
def test_a_number_matches_only_exactly_and_without_new_axes(two):
    assert (
        verdicts(apply(parse("g (float[N,4] x) => (y) { y = Mul(x, k) }", k=two), undoubling)) == []
    )


def test_a_parameter_that_the_pattern_lacks_is_an_error():
    with pytest.raises(TypeError, match="does not bind"):
        rule(op.Relu("x"))(lambda rw, y: y)
