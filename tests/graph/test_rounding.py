"""n * 16000 / 44100 is 480 for n = 1323, and n * (16000 / 44100) is a little more."""

import numpy as np
import pytest

from tests.deployed import optimized_rightly
from tests.support import operators, parse

FEEDS = {"x": np.array([1323, 441], np.float32), "yes": np.array(True)}
SCALED = "a = Mul(x, up) b = Div(a, down)"
STEP = "y = Ceil(m)"
FUNCTIONS = {
    "scale": """up = Constant<value_float = 16000.0>() down = Constant<value_float = 44100.0>()
        a = Mul(x, up) y = Div(a, down)""",
    "step": "y = Ceil(x)",
    "peak": "y = ReduceMax(x)",
}


def choice(then):
    return f"""If(yes) <then_branch = t () => (float[2] u) {{ {then} }},
        else_branch = e () => (float[2] v) {{ v = Neg(x) }}>"""


def loop(state, body, outputs="float[2] next"):
    return f"""Loop(twice, yes, {state}) <body = l (int64 i, bool on, float[2] s)
        => (bool more, {outputs}) {{ more = Identity(on) {body} }}>"""


def model(body, output="float[N] y"):
    functions = " ".join(
        f'<domain: "local", opset_import: ["" : 17]> {name} (x) => (y) {{ {nodes} }}'
        for name, nodes in FUNCTIONS.items()
        if f"local.{name}" in body
    )
    return parse(f"""<ir_version: 8, opset_import: ["" : 17, "local" : 1]>
        g (float[2] x, bool yes) => ({output})
        <float up = {{16000}}, float down = {{44100}}, float most = {{480}}, int64 zero = {{0}},
         int64 twice = {{2}}, float[2,2] swap = {{0,1,1,0}}, int64[1] one = {{1}},
         int64[2] pads = {{1,0}}>
        {{ {body} }} {functions}""")


NEGATED = " ".join(f"n{n + 1} = Neg(n{n})" for n in range(40))
LATE_STEP = loop("x", "c = Ceil(s) a = Mul(x, up) next = Div(a, down)", "float[2] next, float[2] c")
AHEAD_OF_A_STEP = {
    "maximum": f"{SCALED} m = ReduceMax(b) {STEP}",
    "mean": f"{SCALED} m = ReduceMean(b) {STEP}",
    "running sum": f"{SCALED} m = CumSum(b, zero) {STEP}",
    "largest": f"{SCALED} m, at = TopK(b, one) {STEP}",
    "padding": f"{SCALED} m = Pad(b, pads) {STEP}",
    "small product": f"{SCALED} m = MatMul(b, swap) {STEP}",
    "sequence": f"{SCALED} q = SequenceConstruct(b, x) m = SequenceAt(q, zero) {STEP}",
    "long way": f"{SCALED} n0 = Abs(b) {NEGATED} y = Ceil(n40)",
    "out of a branch": f"m = {choice('a = Mul(x, up) u = Div(a, down)')} {STEP}",
    "into a branch": f"{SCALED} y = {choice('u = Ceil(b)')}",
    "into a loop": f"{SCALED} y = {loop('b', 'next = Ceil(s)')}",
    "out of a loop": f"m = {loop('x', 'a = Mul(x, up) next = Div(a, down)')} {STEP}",
    "around a loop": f"last, all = {LATE_STEP} y = ReduceMin<axes=[0], keepdims=0>(all)",
    "into a scan": f"""{SCALED} y = Scan(b) <num_scan_inputs = 1,
        body = s (float item) => (float c) {{ c = Ceil(item) }}>""",
    "out of a function": f"m = local.scale(x) {STEP}",
    "into a function": f"{SCALED} y = local.step(b)",
    "through a function": f"{SCALED} m = local.peak(b) {STEP}",
    "comparison ahead of a size": f"{SCALED} c = LessOrEqual(b, most) y = Compress(x, c)",
}


@pytest.mark.parametrize("name", AHEAD_OF_A_STEP)
def test_nothing_is_regrouped_ahead_of_a_step(name):
    left = operators(optimized_rightly(model(AHEAD_OF_A_STEP[name]), FEEDS))
    assert (left["Mul"], left["Div"]) == (1, 1)


def test_nor_once_a_function_is_inlined():
    before = model("b = local.scale(x) m = local.peak(b) y = local.step(m)")
    assert operators(optimized_rightly(before, FEEDS, enable="inline-functions"))["Div"] == 1


@pytest.mark.parametrize(
    "rest",
    [
        "y = Sin(b)",
        "s = Shape(b) f = Cast<to=1>(s) c = Ceil(f) y = Pow(b, c)",
        "c = Greater(b, x) y = Where(c, b, x)",
        f"y = {choice('c = Ceil(x) u = Max(b, c)')}",
    ],
)
def test_other_arithmetic_is(rest):
    assert "Div" not in operators(optimized_rightly(model(f"{SCALED} {rest}"), FEEDS))
