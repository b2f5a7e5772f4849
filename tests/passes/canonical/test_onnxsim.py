"""The traps again, with onnxsim's rewrites among the proposals."""

from importlib.util import find_spec
from pathlib import Path

import onnx
import pytest

import graphopt
from graphopt.testing import assert_fires, assert_same_outputs, operators, parse, random_feeds

pytestmark = pytest.mark.skipif(not find_spec("onnxsim"), reason="needs the onnxsim extra")

TRAPS = sorted((Path(__file__).parents[2] / "traps").glob("*.onnxtxt"))
# What must survive although its loss would not show in the numbers of one run.
SURVIVORS = ("DequantizeLinear", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


@pytest.mark.parametrize("path", TRAPS, ids=lambda path: path.stem)
def test_trap_comes_out_right(path, tmp_path):
    before = onnx.parser.parse_model(path.read_text())
    result = graphopt.optimize(path, enable="onnxsim", reproducers=tmp_path)
    after = result.model

    assert not result.report.problems
    assert after.graph.input == before.graph.input
    assert after.metadata_props == before.metadata_props
    assert after.ByteSize() < before.ByteSize() + 32_000
    assert all(operators(after)[name] == operators(before)[name] for name in SURVIVORS)
    for seed, sizes in enumerate([(2, 3, 5, 7), (1, 4, 3, 2), (6, 1, 2, 9)]):
        assert_same_outputs(before, after, random_feeds(before, sizes, seed))


def test_each_region_is_a_rewrite_of_its_own():
    model = parse("""g (float[N,4] x) => (float[N,4] y) <float a = {2}, float b = {3}> {
        i = Identity(x)  s = Sin(i)  k = Add(a, b)  y = Pow(s, k)
    }""")
    assert operators(assert_fires("onnxsim", model, times=2)) == {"Sin": 1, "Pow": 1}
