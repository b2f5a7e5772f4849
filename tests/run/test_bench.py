import json

import numpy as np
import onnx
import pytest

import graphopt
from graphopt.cli import run
from tests.support import normal, parse

DOUBLE = "g (float[N,4] x) => (float[N,4] y) { y = Add(x, x) }"


@pytest.fixture
def saved(tmp_path):
    def save(name, graph, **weights):
        onnx.save(parse(graph, **weights), tmp_path / name)
        return tmp_path / name

    return save


def test_every_model_is_timed_on_the_given_inputs(saved):
    a, b = saved("a.onnx", DOUBLE), saved("b.onnxtxt", DOUBLE)
    result = graphopt.bench(a, b, inputs={"x": normal(7, 4)}, seconds=0)
    first, second = result.models
    assert (result.rounds, result.provider, result.threads) == (6, "cpu", 1)
    assert (first.speedup, first.size) == (None, a.stat().st_size)
    assert second.shapes == first.shapes == {"x": [7, 4]}
    assert second.speedup.low <= second.speedup.ratio <= second.speedup.high
    assert 0 < second.quartiles[0] <= second.median <= second.quartiles[1]


def test_inputs_are_made_up_at_the_sizes_asked_for(saved):
    other = "g (int64[N] ids) => (int64[N] y) { y = Neg(ids) }"
    result = graphopt.bench(
        saved("a.onnx", DOUBLE), saved("b.onnx", other), dim={"N": 9}, seconds=0
    )
    assert [row.shapes for row in result.models] == [{"x": [9, 4]}, {"ids": [9]}]


def test_a_model_that_fails_on_the_inputs_is_named(saved):
    picky = "g (float[N,4] x) => (float[8] y) { y = Reshape(x, shape) }"
    models = saved("a.onnx", DOUBLE), saved("picky.onnx", picky, shape=np.int64([8]))
    with pytest.raises(graphopt.InputError, match=r"cannot run .*picky\.onnx"):
        graphopt.bench(*models, inputs={"x": normal(3, 4)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 0}, "--threads"),
        ({"seconds": float("nan")}, "--seconds"),
        ({"inputs": {"x": normal(1, 4)}, "dim": {"N": 2}}, "leave out --dim"),
        ({"provider": "gpu"}, "provider"),
    ],
)
def test_bad_usage(saved, options, message):
    with pytest.raises(graphopt.InputError, match=message):
        graphopt.bench(saved("a.onnx", DOUBLE), **options)


def test_the_command_prints_a_table_or_json(saved, capsys):
    path = str(saved("a.onnx", DOUBLE))
    arguments = ["bench", path, path, "--shape", "x=5,4", "--seconds", "0", "--threads", "2"]
    assert run(arguments) == 0
    text = capsys.readouterr().out
    assert "Speed-up" in text
    assert "6 interleaved rounds on cpu, 2 threads" in text
    assert "Made-up inputs: x [5, 4]" in text
    assert run([*arguments, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["models"]
    assert set(rows[1]["speedup"]) == {"ratio", "low", "high", "within_noise"}
