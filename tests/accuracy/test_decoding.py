"""An encoder-decoder in the three forms that Optimum exports, stepped as its callers do."""

import numpy as np
import pytest

import graphopt
from tests.support import normal, parse, run

_STATES = "int64[B,S] encoder_mask, int64[B,T] ids, float[B,S,8] states"
_PASTS = "float[B,P,8] own_past, float[B,S,8] cross_past"
_FIRST = """own{0} = MatMul(e, w) cross{0} = MatMul(states, w)
    seen{0} = Identity(cross{0}) all{0} = Identity(own{0})"""
_LATER = """k = MatMul(e, w) own{0} = Concat <axis = 1> (own_past, k) all{0} = Identity(own{0})
    seen{0} = Identity(cross_past) cross{0} = Identity(nothing)"""
_BRANCH = (
    "() => (float[B,U,8] own{0}, float[B,S,8] cross{0}, float[B,U,8] all{0}, float[B,S,8] seen{0})"
)


def decoder(form, own=1.0, cross=1.0):
    inputs, body = {
        "first": (_STATES, _FIRST.format("")),
        "later": (f"{_STATES}, {_PASTS}", _LATER.format("")),
        "merged": (
            f"{_STATES}, {_PASTS}, bool[1] has_past",
            f"""own, cross, all, seen = If (has_past) <
                then_branch = later {_BRANCH.format(1)} {{ {_LATER.format(1)} }},
                else_branch = first {_BRANCH.format(2)} {{ {_FIRST.format(2)} }}>""",
        ),
    }[form]
    crossed = ", float[B,S,8] cross_present" * (form != "later")
    return parse(
        f"""g ({inputs}) => (float[B,T,16] logits, float[B,U,8] own_present{crossed}) {{
            e = Gather(table, ids) {body}
            f = Cast <to = 1> (encoder_mask) m = Unsqueeze(f, last) kept = Mul(seen, m)
            a = ReduceSum(kept, one) b = ReduceSum(all, one) h = Sum(e, a, b)
            logits = MatMul(h, head)
            own_present = {"Neg" if own < 0 else "Identity"}(own)
            cross_present = {"Neg" if cross < 0 else "Identity"}(cross)
        }}""",
        table=normal(16, 8),
        w=normal(8, 8),
        head=normal(8, 16),
        nothing=np.zeros((0, 1, 8), np.float32),
        last=np.array([2]),
        one=np.array([1]),
    )


def step(form, is_first):
    """The encoder's mask is as long as the decoder's cache gets, and yet must not grow."""
    feeds = {
        "encoder_mask": np.ones((1, 3), int),
        "ids": np.array([[3]]),
        "states": normal(1, 3, 8),
    }
    if form != "first":
        feeds["own_past"] = normal(1, 0 if is_first else 2, 8)
        feeds["cross_past"] = normal(1, 0 if is_first else 3, 8, seed=1)
    return feeds | ({"has_past": np.array([not is_first])} if form == "merged" else {})


@pytest.mark.parametrize(
    ("form", "is_first", "fault", "row"),
    [
        ("merged", True, "own", "2 caches, by later logits"),
        ("merged", True, "cross", "2 caches, by later logits"),
        ("merged", False, "own", "2 caches, by later logits"),
        ("merged", False, "cross", "2 caches, by later logits"),
        ("later", False, "own", "1 cache, by later logits"),
        ("first", True, "cross", "cross_present"),
    ],
)
def test_negated_caches_are_caught(form, is_first, fault, row):
    right, feeds = decoder(form), step(form, is_first)
    wrong = decoder(form, **{fault: -1})
    np.testing.assert_array_equal(run(right, feeds)[0], run(wrong, feeds)[0])
    found = graphopt.verify(right, wrong, inputs=feeds, min_sqnr=20)
    assert found.verdict == "rejected"
    assert f"'{row}'" in found.reason


def test_a_decoder_does_not_diverge_from_itself():
    steps = [step("merged", True), step("merged", False)]
    model = decoder("merged")
    found = graphopt.verify(model, model, inputs=steps, max_kl={"logits": 0.01})
    assert found
    assert [row.labels for row in found.accuracy.outputs] == [2, 8]


def test_caches_that_the_next_step_ignores_are_measured_directly():
    def model(operator):
        return parse(
            f"""g (int64[B,T] ids, float[B,P,8] past) => (float[B,T,8] y, float[B,U,8] present) {{
                y = Gather(table, ids) k = {operator}(y)
                present = Concat <axis = 1> (past, k) }}""",
            table=normal(8, 8),
        )

    feeds = {"ids": [[1]], "past": normal(1, 1, 8)}
    found = graphopt.verify(model("Identity"), model("Neg"), inputs=feeds, min_sqnr=20)
    assert "'present'" in found.reason
