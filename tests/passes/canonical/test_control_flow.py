from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import assert_same_outputs, normal, operators, optimized, parse

TRAPS = Path(__file__).parents[2] / "traps"


def branching(condition, then="p = Tanh(x)", otherwise="q = Neg(x)", after="y = Abs(h)", **weights):
    text = f"""g (float[N,3,T] x) => (float[] y) {{
        {condition}
        h = If(c) <then_branch = a () => (float[] p) {{ {then} }},
                   else_branch = b () => (float[] q) {{ {otherwise} }}>
        {after} }}"""
    return parse(text, zero=[0], one=[1], two=[2], three=[3], **weights)


@pytest.mark.parametrize(
    ("condition", "taken"),
    [
        ("s = Shape(x) n = Gather(s, one) c = Equal(n, three)", "Tanh"),
        ("s = Shape(x) n = Size(s) c = Equal(n, two)", "Neg"),
        ("s = Shape(x) n = Gather(s, zero) c = Less(n, zero)", "Neg"),
    ],
)
def test_a_condition_that_follows_from_shapes(condition, taken):
    assert operators(optimized(branching(condition))) == {taken: 1, "Abs": 1}


IS_SINGLE = "n = Shape<start = 2>(x) c = Equal(n, one)"


def test_a_condition_on_a_dynamic_size_stays():
    before = branching(IS_SINGLE, "p = Squeeze(x, two)", "q = Identity(x)")
    after = optimized(before)
    assert operators(after)["If"] == 1
    assert_same_outputs(before, after, {"x": normal(2, 3, 1)})


def test_a_branch_after_which_the_model_fails_goes():
    after = "v = Unsqueeze(h, zero) y = RNN<hidden_size = 4>(v, w, r)"
    weights = {"w": normal(1, 4, 3), "r": normal(1, 4, 4)}
    before = branching(IS_SINGLE, "p = Squeeze(x, two)", "q = Identity(x)", after, **weights)
    assert not {"If", "Shape"} & set(operators(optimized(before, {"x": normal(2, 3, 1)})))


def test_bodies_are_simplified():
    then = "s = Shape(x) r = Reshape(x, s) p = Tanh(r)"
    assert "Reshape" not in operators(optimized(branching(IS_SINGLE, then)))


def test_a_loop_s_growing_state_is_not_taken_for_its_first_shape():
    before = parse(
        """g (float[1,3] x) => (float[] y, int64[] rows) {
        y, rows = Loop(n, , x) <body = step (int64 i, bool go, float[?,3] state)
            => (bool on, float[] out, int64[2] size) {
            on = Identity(go)  size = Shape(state)  out = Concat<axis = 0>(state, x) }> }""",
        n=np.int64(3),
    )
    assert operators(optimized(before))["Shape"] == 1


def sequences(body, outputs="float[] y"):
    text = f"g (float[N,5] x, float[N,5] z, int64 at) => ({outputs}) {{ {body} }}"
    numbers = {"zero": 0, "one": 1, "two": 2, "last": -1, "parts": [1, 4]}
    return parse(text, **{name: np.int64(number) for name, number in numbers.items()})


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            """e = SequenceEmpty() a = SequenceInsert(e, x) b = SequenceInsert(a, z, last)
               y = ConcatFromSequence<axis = -1, new_axis = 1>(b)""",
            {"Unsqueeze": 2, "Concat": 1},
        ),
        (
            "a = SequenceConstruct(x, z) b = SequenceErase(a) h = SequenceAt(b, last) y = Neg(h)",
            {"Neg": 1},
        ),
        (
            """a = SplitToSequence<axis = 1>(x, two) p = SequenceAt(a, zero) q = SequenceAt(a, last)
               y = Mul(p, q)""",
            {"Split": 1, "Mul": 1},
        ),
        (
            """a = SplitToSequence<axis = -1>(x, parts) p = SequenceAt(a, zero)
               q = SequenceAt(a, one) y = Add(p, q)""",
            {"Split": 1, "Add": 1},
        ),
        ("a = SplitToSequence<keepdims = 0>(x) y = SequenceAt(a, last)", {"Gather": 1}),
        ("a = SplitToSequence<axis = 1, keepdims = 0>(x) y = SequenceAt(a, at)", {"Gather": 1}),
    ],
)
def test_sequences_become_tensors(body, expected):
    assert operators(optimized(sequences(body))) == expected


def test_a_position_known_only_at_run_time_keeps_the_sequence():
    after = optimized(sequences("a = SequenceConstruct(x, z) y = SequenceAt(a, at)"))
    assert operators(after) == {"SequenceConstruct": 1, "SequenceAt": 1}


def test_functions_are_inlined_on_request_only():
    text = (TRAPS / "local_function_attribute_reference.onnxtxt").read_text()
    before = onnx.parser.parse_model(text)
    assert len(optimized(before).functions) == 2
    after = optimized(before, enable=["inline-functions"])
    assert not after.functions
    assert operators(after)["LeakyRelu"] == 3
    assert "Constant" not in [node.op_type for node in after.graph.node]


def test_a_range_on_vectors_still_loads_once_the_if_that_hid_them_is_gone():
    model = parse("""g (float[n] x) => (int64[?] y) <bool yes = {1}, int64 one = {1}> {
        end = If(yes) <then_branch = a () => (t) { t = Shape(x) },
                       else_branch = b () => (e) { e = Size(x) }>
        y = Range(one, end, one) }""")
    assert "If" not in operators(optimized(model))
