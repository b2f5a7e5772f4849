import itertools

import pytest

from tests import support
from tests.passes.canonical.algebra.cases import END, assert_stays, graph, left_of

X = "float[N,6,M] x"


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("a = Slice(x, [1], [5], [1]); y = Slice(a, [-3], [-1], [-2])", "Slice"),
        ("a = Slice(x, [1], [5], [1]); y = Slice(a, [-1], [-9], [2], [-1])", "Slice"),
        ("a = Slice(x, [2], [3], [1]); y = Squeeze(a, [1])", "Gather"),
        ("a = Slice(x, [-1], [END], [2]); y = Squeeze(a, [2])", "Gather"),
        ("a = Gather<axis=1>(x, 2); y = Unsqueeze(a, [1])", "Gather"),
        ("a = Abs(x); b = Concat<axis=1>(a, x); y = Slice(b, [7], [9], [1])", "Slice"),
        ("a = Abs(x); b = Concat<axis=1>(a, x); y = Slice(b, [0], [6], [1])", "Abs"),
        ("a = Abs(x); b = Concat<axis=2>(a, x); y = Concat<axis=-1>(x, b)", "Abs Concat"),
        ("a, b = Split<axis=1>(x, [2,4]); y = Concat<axis=1>(x, a, b)", "Concat"),
        (
            "a = Slice(x, [1], [3], [1]); b = Slice(x, [3], [5], [1]); y = Concat<axis=1>(a, b)",
            "Slice",
        ),
        ("y1 = Slice(x, [2], [END], [1]); y2 = Slice(x, [0], [-4], [1])", "Split"),
        ("y1 = Gather<axis=1>(x, [0,1]); y2 = Gather<axis=1>(x, [2,3,4,-1])", "Split"),
    ],
)
def test_slices_merge(body, left):
    assert left_of(graph(X, body)) == left


@pytest.mark.parametrize("opset", [7, 11, 13, 18])
def test_siblings_become_a_split_at_every_opset(opset):
    body = "y1 = Gather<axis=1>(x, [0]); y2 = Gather<axis=1>(x, [1,2])"
    assert left_of(graph("float[N,3] x", body, opset)) == "Split"


def test_gathers_of_single_indices_become_a_split_only_if_that_is_shorter():
    gathers = "a = Gather(x, 0); b = Gather(x, 1)"
    reshaped = f"{gathers}; y1 = Reshape(a, [-1,2]); y2 = Reshape(b, [-1,3])"
    assert left_of(graph("float[2,N,6] x", reshaped)) == "Reshape Reshape Split"
    assert_stays(
        graph("float[2,N,6] x", f"{gathers}; y = Sub(a, b)"), "slices-to-split", "no fewer nodes"
    )


def test_two_windows_of_a_dynamic_axis_are_right_at_every_size():
    windows = [(0, 3, 1), (1, END, 1), (1, -1, 1), (2, 9, 2), (-3, END, 1)]
    lines = []
    for index, pair in enumerate(itertools.product(windows, repeat=2)):
        first, second = (f"[{start}], [{end}], [1], [{step}]" for start, end, step in pair)
        lines.append(f"a{index} = Slice(x, {first}); y{index} = Slice(a{index}, {second})")
    model = graph("float[2,M] x", ";".join(lines))
    result = support.optimized(model)
    for size in range(12):
        support.assert_same_outputs(model, result, {"x": support.normal(2, size)})
    assert sum(node.input[0] == "x" for node in result.graph.node) > len(windows)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (
            "a = Slice(x, [0], [3], [2]); y = Slice(a, [-2], [END], [2])",
            "counted from an unknown end",
        ),
        (
            "a = Abs(x); b = Concat<axis=1>(a, x); y = Slice(b, [5], [7], [1])",
            "spans several parts",
        ),
        (
            "a = Abs(x); b = Concat<axis=1>(a, x); y = Concat<axis=2>(b, b)",
            "no part is a Concat along its axis",
        ),
        ("a, b = Split<axis=1>(x, [2,4]); y = Concat<axis=1>(b, a)", "pieces in order"),
        ("a, b = Split<axis=1>(x, [3,3]); y = Concat<axis=2>(a, b)", "its Split has axis=1"),
        (
            "y1 = Slice(x, [0], [3], [1]); y2 = Slice(x, [2], [6], [1])",
            "do not take all of the axis",
        ),
        (
            "y1 = Slice(x, [0], [2], [1]); y2 = Slice(x, [2], [5], [1])",
            "do not take all of the axis",
        ),
        ("y1 = Slice(x, [0], [1], [2]); y2 = Slice(x, [1], [END], [2])", "nothing matches"),
    ],
)
def test_near_misses_stay(body, reason):
    subject = "slices-to-split" if "y2" in body else "merge-chains"
    assert_stays(graph(X, body), subject, reason)


def test_slices_merge_where_bounds_are_attributes():
    body = "a = Slice<starts=[1], ends=[5], axes=[1]>(x); y = Slice<starts=[0,1], ends=[1,9]>(a)"
    assert left_of(graph(X, body, 9)) == "Slice"
