"""Pairs that differ only on inputs that a random draw seldom gives."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import graphopt
from graphopt import cli
from tests.support import normal, parse, propose, run

FOLDER = Path(__file__).parent / "rare"
NAMES = sorted(path.name.removesuffix(".a.onnxtxt") for path in FOLDER.glob("*.a.onnxtxt"))
ML = '<ir_version: 10, opset_import: ["" : 17, "ai.onnx.ml" : 3]>'
FAR_INSIDE = """g (float[1,16] x) => (y) <float level = {%s}, float k = {0.001}> {
    h = MatMul(x, w) s = Sin(h) %s }"""


def pair(name):
    return [FOLDER / f"{name}.{side}.onnxtxt" for side in "ab"]


@pytest.mark.parametrize("name", NAMES)
def test_an_input_is_found_that_shows_the_difference(name):
    found = graphopt.verify(*pair(name))
    assert found.verdict == "rejected"
    a, b = (onnx.parser.parse_model(path.read_text()) for path in pair(name))
    [expected] = run(a, found.difference.inputs)
    if found.difference.actual != "an error":
        assert not np.array_equal(run(b, found.difference.inputs)[0], expected)


@pytest.mark.parametrize("name", ["sequence_cut_to_three", "optional_absent_fails"])
def test_saved_inputs_show_the_difference_again(name, tmp_path):
    saved = tmp_path / "inputs.npz"
    assert cli.run(["verify", *map(str, pair(name)), "--save-inputs", str(saved)]) == 1
    assert graphopt.verify(*pair(name), inputs=saved).difference.kind == "given"


@pytest.mark.parametrize("name", ["confidence_threshold_moved", "tree_threshold_moved"])
def test_a_plugin_cannot_write_such_a_difference(name, tmp_path):
    sides = (onnx.parser.parse_model(path.read_text()) for path in pair(name))
    record, _ = propose(*sides, reproducers=tmp_path)
    assert (record.verdict, record.committed) == ("rejected", False)


def test_exact_arithmetic_excuses_no_flip():
    inputs = FOLDER / "excused_threshold_tie.npz"
    assert graphopt.verify(*pair("excused_threshold_tie"), inputs=inputs).difference.kind == "given"


@pytest.mark.parametrize(
    "tail",
    [
        "m = ReduceMean(s) y = Greater(m, level)",
        "m = ReduceMean(s) y = local.Above(m, level)",
        """m = ReduceMean(s) c = Less(m, k) y = If(c) <
            then_branch = t () => (bool[1,1] u) { u = Not(c) },
            else_branch = e () => (bool[1,1] v) { v = Greater(m, level) }>""",
    ],
)
def test_a_difference_that_no_input_shows_is_unchecked_and_named(tail):
    def model(level):
        header = '<ir_version: 10, opset_import: ["" : 17, "local" : 1]>'
        above = '<domain: "local", opset_import: ["" : 17]> Above (a, b) => (v) {v = Greater(a, b)}'
        return parse(header + FAR_INSIDE % (level, tail) + above, w=normal(16, 512))

    found = graphopt.verify(model(0.97), model(0.99))
    assert found.verdict == "unchecked"
    assert "Greater" in found.reason
    assert graphopt.verify(model(1.5), model(1.7))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("p = Sigmoid(x) y = Clip(p, zero, one)", "p = Sigmoid(x) y = Identity(p)"),
        ("p = Relu(x) q = Add(p, one) y = Abs(q)", "p = Relu(x) y = Add(p, one)"),
        ("p = Floor(x) y = Round(p)", "p = Floor(x) y = Identity(p)"),
        ("p = Neg(x) q = Relu(x) y = Sub(q, p)", "p = Neg(x) q = Relu(x) y = Add(q, x)"),
        # The same names for other values.
        ("p = Mul(x, two) q = Relu(p) y = Neg(q)", "p = Relu(x) q = Neg(p) y = Mul(q, two)"),
        # A later node hides the difference.
        ("p = Max(x, minus) y = Relu(p)", "p = Identity(x) y = Relu(p)"),
    ],
)
def test_a_difference_that_is_out_of_reach_passes(a, b):
    constants = "<float zero = {0}, float one = {1}, float two = {2}, float minus = {-50}>"
    models = (parse(f"g (float[N,4] x) => (float[N,4] y) {constants} {{ {e} }}") for e in (a, b))
    found = graphopt.verify(*models)
    assert found, found.reason


SOFTMAX = "float[N,16] x", "h = MatMul(x, w) s = Softmax(h) t = ReduceMax(s) y = Less(t, a)"
COUNTING = """y = Loop(%s, yes, x) <body = b (int64 i, bool c, float s) => (bool d, float o) {
    o = Add(s, a) d = Less(o, b) }>"""
OTHERWISE = {
    "renamed": (*SOFTMAX, "u = MatMul(x, w) z = Softmax(u) q = ReduceMax(z) y = Greater(b, q)"),
    "reworded": (
        *SOFTMAX,
        "h = MatMul(x, w) s = LogSoftmax(h) t = ReduceMax(s) k = Log(c) y = Less(t, k)",
    ),
    "score threshold": (
        "float[1,20,4] x, float[1,1,20] s",
        *(f'p = Sigmoid(s) y = NonMaxSuppression(x, p, many, "", {level})' for level in "ab"),
    ),
    "trip count": ("float x", COUNTING % "many", COUNTING % "fewer"),
    "column": ("int64[1,2] x", "y = Gather<axis=1>(table, x)", "y = Gather<axis=1>(other, x)"),
}


@pytest.mark.parametrize("name", OTHERWISE)
def test_other_rare_differences_do_not_pass(name):
    signature, *bodies = OTHERWISE[name]
    table = normal(2, 5000)
    constants = {
        "w": normal(16, 16) / 4,
        **dict(zip("abc", np.float32([0.81, 0.8101, 0.83]), strict=True)),
        **{"many": 100, "fewer": 90, "yes": True},
        **{"table": table, "other": table + (np.arange(5000) == 4321).astype(np.float32)},
    }
    assert not graphopt.verify(
        *(parse(f"g ({signature}) => (y) {{ {body} }}", **constants) for body in bodies)
    )


def test_two_keys_of_many_are_found():
    def model(values):
        table = f"keys_int64s = {[7**20 + 3 * n for n in range(900)]}, values_int64s = {values}"
        return parse(f"{ML} g (int64[1] x) => (y) {{ y = ai.onnx.ml.LabelEncoder<{table}>(x) }}")

    values = list(range(900))
    swapped = [*values[:500], 501, 500, *values[502:]]
    assert graphopt.verify(model(values), model(swapped)).verdict == "rejected"


def test_a_leaf_deep_in_a_tree_is_found():
    def model(last):
        depth = 12
        tests = [n if n < depth else 0 for n in range(2 * depth + 1)]
        inner, leaves = range(depth), range(depth, 2 * depth + 1)
        attributes = {
            "nodes_treeids": [0] * len(tests),
            "nodes_nodeids": [*inner, *leaves],
            "nodes_featureids": tests,
            "nodes_modes": ["BRANCH_LEQ"] * depth + ["LEAF"] * len(leaves),
            "nodes_values": [40.0] * (depth - 1) + [last] + [0.0] * len(leaves),
            "nodes_truenodeids": [depth + 1 + n for n in inner] + [0] * len(leaves),
            "nodes_falsenodeids": [n + 1 for n in inner] + [0] * len(leaves),
            "target_treeids": [0] * len(leaves),
            "target_nodeids": list(leaves),
            "target_ids": [0] * len(leaves),
            "target_weights": list(map(float, leaves)),
        }
        text = ", ".join(f"{name} = {each}" for name, each in attributes.items()).replace("'", '"')
        node = f"y = ai.onnx.ml.TreeEnsembleRegressor<n_targets = 1, {text}>(x)"
        return parse(f"{ML} g (float[1,{depth}] x) => (float[1,1] y) {{ {node} }}")

    assert graphopt.verify(model(-7.0), model(-7.5)).verdict == "rejected"


@pytest.mark.parametrize(
    "nothing", ["n = Neg(e) y = Sqrt(n)", "c = Less(e, zero) y = Compress(e, c)"]
)
def test_nan_and_empty_outputs_are_no_agreement(nothing):
    def model(first):
        return parse(f"g (float[N] x) => (y) <float zero = {{0}}> {{ {first} {nothing} }}")

    a, b = model("s = Cos(x) e = Exp(s)"), model("s = Sin(x) e = Exp(s)")
    found = graphopt.verify(a, b)
    assert (found.verdict, "nothing was compared" in found.reason) == ("unchecked", True)
    assert graphopt.verify(a, a)
