import onnx_ir as ir
import pytest

from graphopt.accuracy.ranges import inputs_of_unknown_range
from graphopt.accuracy.split import Split
from tests.support import normal, parse


def split_of(count, branch=lambda number: None):
    return Split.of([{"n": n} for n in range(count)], "held-out", lambda feeds: branch(feeds["n"]))


def unseen(split):
    return [split.samples[at]["n"] for at in split.unseen]


@pytest.mark.parametrize(("count", "aside"), [(3, 1), (7, 1), (32, 8), (1000, 16)])
def test_each_sample_is_in_one_part(count, aside):
    split = split_of(count)
    assert (len(split.unseen), split.source) == (aside, "held-out")
    assert sorted([*split.fitting, *split.held_out, *unseen(split)]) == list(range(count))


def test_the_figure_is_called_held_out_only_while_it_is():
    split, seen = split_of(32), []
    while split:
        seen.append((len(split.unseen), split.source))
        assert set(unseen(split)).isdisjoint(split.held_out) == (split.source == "held-out")
        split = split.after_miss()
    assert seen == [*((count, "held-out") for count in (8, 4, 2, 1)), (1, "steering")]


def test_a_rare_branch_is_in_every_part():
    split = split_of(32, lambda number: number < 3)
    assert all(min(part) < 3 for part in (split.fitting, split.held_out, unseen(split)))
    assert split_of(32, lambda number: number < 1).source == "calibration"


@pytest.mark.parametrize(
    ("kind", "body", "is_unknown"),
    [
        ("float", "y = MatMul(x, w)", True),
        ("int16", "f = Cast <to = 1> (x) y = MatMul(f, w)", True),
        ("uint8", "f = Cast <to = 1> (x) y = MatMul(f, w)", False),
        ("int64", "e = Gather(w, x) y = MatMul(e, w)", False),
        ("int64", "m = Cast <to = 1> (x) e = Gather(w, x) k = Mul(m, e) y = MatMul(k, w)", False),
    ],
)
def test_which_inputs_have_an_unknown_range(kind, body, is_unknown):
    model = parse(f"g ({kind}[4] x) => (float[] y) {{ {body} }}", w=normal(4, 4))
    assert inputs_of_unknown_range(ir.from_proto(model)) == ["x"] * is_unknown
