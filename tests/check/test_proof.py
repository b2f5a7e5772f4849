"""Proofs: what is proved, what must not be, and runs of proved rewrites at awkward sizes."""

import numpy as np
import pytest

import graphopt
from tests.generated import for_examples
from tests.support import assert_same_outputs, parse, propose, random_feeds, run

CONSTANTS = {
    **{f"v{number}": np.array([number]) for number in range(5)},
    "last": np.array([-1]),
    "end": np.array([2**62]),
    "halves": np.array([2, 2]),
    "split": np.array([0, 0, 2, 2]),
    "merge": np.array([0, 0, 4]),
    "open": np.array([0, -1, 4]),
    "w": np.arange(16, dtype=np.float32).reshape(4, 4),
    "wt": np.arange(16, dtype=np.float32).reshape(4, 4).T,
}
EQUAL = [
    ("t = Transpose<perm=[2,0,1]>(x) r = Relu(t) y = Transpose<perm=[1,2,0]>(r)", "y = Relu(x)"),
    ("a = Reshape(x, split) y = Reshape(a, merge)", "y = Identity(x)"),
    ("a = Slice(x, v1, v4, v2) y = Slice(a, v1, v2, v2)", "y = Slice(x, v2, v3, v2)"),
    ("y = Slice(x, v2, v4, v2)", "a, y = Split<axis=2>(x, halves)"),
    ("s = Shape(x) a = Gather(s, v1) y = Add(a, a)", "s = Shape<start=1,end=2>(x) y = Mul(s, v2)"),
    ("a = Concat<axis=1>(x, x) y = Concat<axis=1>(a, x)", "y = Concat<axis=1>(x, x, x)"),
    ("y = Transpose(w)", "y = Identity(wt)"),
]
UNPROVABLE = [
    ("y = Identity(x)", "y = Reshape(x, open)"),  # fails on an empty batch
    ("y = Slice(x, v0, v1, v1)", "y = Gather<axis=1>(x, v0)"),  # fails on an empty axis
    ("y = Slice(x, v0, end, v1)", "y = Slice(x, v0, v4, v1)"),
    ("a = Reshape(x, split) y = Transpose<perm=[0,1,3,2]>(a)", "y = Reshape(x, split)"),
    ("a = Relu(x) y = Sub(a, x)", "a = Relu(x) y = Sub(x, a)"),
    ("y = Transpose(w)", "y = Identity(w)"),
]


def model_of(nodes):
    return parse(f"g (float[N,S,4] x) => (y) {{ {nodes} }}", **CONSTANTS)


@pytest.mark.parametrize(("old", "new"), EQUAL)
def test_moves_and_sizes_are_proved(old, new):
    record, _ = propose(model_of(old), model_of(new))
    assert (record.verdict, record.method, record.probes) == ("verified", "proved", 0)


@pytest.mark.parametrize(("old", "new"), UNPROVABLE)
def test_a_near_miss_is_sampled_and_rejected(old, new, tmp_path):
    record, _ = propose(model_of(old), model_of(new), reproducers=tmp_path)
    assert (record.verdict, record.method) == ("rejected", "sampled")
    assert "whole model" not in record.reason


def test_proved_rewrites_hold_at_sizes_of_0_and_1_and_odd_ones():
    passes = ["clean-up", "fold-shapes", "share-sizes", "merge-chains", "cancel-transposes"]
    compared = []

    def check(example):
        result = graphopt.optimize(example.model, passes=[*passes, "slices-to-split"])
        if {record.method for record in result.report.rewrites} != {"proved"}:
            return
        for sizes in [(0, 3), (1,), (3, 1, 5), (7, 5, 3)]:
            feeds = random_feeds(example.model, sizes)
            try:
                run(example.model, feeds)
            except Exception:
                continue
            assert_same_outputs(example.model, result.model, feeds)
            compared.append(sizes)

    for_examples(check, count=60, start=7, max_steps=8, dtypes=["float32"])
    assert len(compared) > 40 and (0, 3) in compared
