import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

import graphopt
from graphopt.testing import assert_does_not_fire, assert_fires, operators, parse


def half_right(graph):
    for node in graph.nodes:
        if node.op == "Div":
            node.op = "Mul"
            node.inputs[1] = gs.Constant("reciprocal", np.asarray(1 / node.inputs[1].values))
        if node.op == "Relu":
            node.op = "Abs"


def drop_identities(graph):
    for node in graph.nodes:
        if node.op == "Identity" and node.inputs[0].inputs:
            node.i().outputs = list(node.outputs)
            node.outputs.clear()
    return graph.cleanup().toposort()


def test_the_right_edit_lands_and_the_wrong_one_is_rejected(tmp_path):
    model = parse("""g (float[N,4] x) => (float[N,4] y) <float four = {4}> {
        a = Div(x, four)  y = Relu(a)
    }""")
    plugin = graphopt.surgeon_pass("half-right", half_right)
    result = graphopt.optimize(model, passes="half-right", plugins=[plugin], reproducers=tmp_path)
    rejected, verified = sorted(result.report.rewrites, key=lambda record: record.verdict)
    assert (rejected.verdict, rejected.added) == ("rejected", {"Abs": 1})
    assert (verified.verdict, verified.added) == ("verified", {"Mul": 1})
    assert operators(result.model) == {"Mul": 1, "Relu": 1}


def test_what_the_export_loses_stays_in_the_model():
    model = parse("""g (float[N,4] x, float gain) => (float[N,4] y)
    <float gain = {2}, float spare = {7}> { a = Mul(x, gain)  b = Identity(a)  y = Neg(b) }""")
    model.doc_string = "about the model"
    model.graph.input[0].doc_string = "about x"
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    for node in model.graph.node:
        node.doc_string = f"about {node.op_type}"
    result = assert_fires(graphopt.surgeon_pass("drop", drop_identities), model, times=1)
    assert [node.doc_string for node in result.graph.node] == ["about Mul", "about Neg"]
    assert (result.doc_string, result.metadata_props) == (model.doc_string, model.metadata_props)
    assert result.graph.input == model.graph.input
    assert [weight.name for weight in result.graph.initializer] == ["gain", "spare"]


@pytest.mark.parametrize(
    "text",
    [
        "g (optional(float[4]) x) => (bool y) { y = OptionalHasElement(x) }",
        "g (float[4] x) => (seq(float[4]) y) { y = SequenceConstruct(x, x) }",
        "g (float[4] x) => (float[1] y) { y = ReduceMax<axes: ints = []>(x) }",
        """<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 3]>
        g (float[1,2] x) => (seq(map(int64, float)) y) {
          y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(x)
        }""",
        """<ir_version: 10, opset_import: ["": 17, "local": 1]>
        g (float[4] x) => (float[4] y) { a = local.F:one(x)  y = local.F:two(a) }
        <domain: "local", overload: "one", opset_import: ["": 17]> F (p) => (q) { q = Neg(p) }
        <domain: "local", overload: "two", opset_import: ["": 17]> F (p) => (q) { q = Sin(p) }""",
    ],
    ids=["optional", "sequence", "empty list", "map", "overloads"],
)
def test_what_graphsurgeon_cannot_hold_is_no_edit(text):
    assert_does_not_fire(graphopt.surgeon_pass("nothing", lambda graph: None), parse(text))


def test_a_graph_that_was_neither_cleaned_up_nor_sorted_is_understood():
    def spell_out(graph):
        for node in [node for node in graph.nodes if node.op == "Sum"]:
            graph.nodes.append(gs.Node("Add", inputs=list(node.inputs), outputs=list(node.outputs)))
            node.outputs.clear()

    model = parse("g (float[N,4] x) => (float[N,4] y) { a = Sum(x, x)  y = Neg(a) }")
    result = assert_fires(graphopt.surgeon_pass("spell-out", spell_out), model, times=1)
    assert operators(result) == {"Add": 1, "Neg": 1}
