import numpy as np
import onnx
import pytest

import graphopt
from graphopt import cli
from graphopt.interface import io_layout, pixels
from graphopt.interface.wrapping import rename_ports
from graphopt.run import interface
from tests.support import normal, parse, run


def chain():
    return parse(
        """g (float[N,4] x, float[N,4] z) => (int64[N] best) {
            hidden = Tanh(x) scores = Add(hidden, z)
            [pick] best = ArgMax <axis = 1, keepdims = 0> (scores)
        }"""
    )


FEEDS = {"x": normal(3, 4), "z": normal(3, 4, seed=1)}


def names(values):
    return [value.name for value in values]


def test_a_cut_gives_the_originals_inner_values():
    options = {"outputs": "scores", "start_at": "hidden", "rename": {"scores": "z", "z": "bias"}}
    after = graphopt.optimize(chain(), inputs=FEEDS, strict=True, **options).model
    assert (names(after.graph.input), names(after.graph.output)) == (["hidden", "bias"], ["z"])
    onnx.checker.check_model(after, full_check=True)
    [z] = run(after, {"hidden": FEEDS["x"], "bias": FEEDS["z"]})
    np.testing.assert_array_equal(z, FEEDS["x"] + FEEDS["z"])
    assert graphopt.verify(chain(), after, inputs=FEEDS, **options).given_samples == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--outputs score", "did you mean 'scores'"),
        ("--outputs pick", "did you mean 'best'"),
        ("--start-at best", "is an output"),
        ("--outputs hidden --start-at scores", "no value 'scores'"),
        ("--rename x=z", "two ports the name 'z'"),
        ("--rename y=z", "no input or output 'y'"),
        ("--dynamic x=batch", "INPUT:AXIS=NAME"),
        ("--dynamic x:0=batch", "no fixed axis 0"),
        ("--opset 9", "choose 11 or higher"),
    ],
)
def test_bad_edits_are_explained(flags, message, tmp_path, capsys):
    onnx.save(chain(), source := tmp_path / "model.onnx")
    assert cli.run(["optimize", str(source), "-o", str(tmp_path / "out.onnx"), *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_find_lists_values_with_their_types(tmp_path, capsys):
    onnx.save(chain(), source := tmp_path / "model.onnx")
    assert cli.run(["inspect", str(source), "--find", "*s*e*"]) == 0
    assert capsys.readouterr().out == "scores  float32[N,4]  Add\n"


def test_edits_are_config_keys_and_gates_see_them(tmp_path):
    onnx.save(
        parse("g (float[1,4] x) => (float[1,4] y) { h = Tanh(x) y = Neg(h) }"), tmp_path / "a.onnx"
    )
    np.savez(tmp_path / "a.npz", x=normal(1, 4))
    (config := tmp_path / "graphopt.toml").write_text(
        """dynamic = "x:0=batch"
        outputs = ["h"]
        rename = {x = "input"}
        inputs = "a.npz"
        gates.min-sqnr = 90
        models = [{model = "a.onnx", output = "b.onnx"}]"""
    )
    assert cli.run(["build", "--config", str(config)]) == 0
    assert run(onnx.load(tmp_path / "b.onnx"), {"input": normal(5, 4)})[0].shape == (5, 4)


@pytest.mark.parametrize(
    ("module", "name", "broken", "options"),
    [
        (io_layout, "PERM_TO", {1: (0, 3, 2, 1), 3: (0, 3, 2, 1)}, {"io_layout": "nhwc"}),
        (pixels, "PERM_TO", {1: (0, 3, 2, 1), 3: (0, 2, 3, 1)}, {"take_pixels": "rgb"}),
        (
            interface,
            "rename_ports",
            lambda model, _: rename_ports(model, {"y": "b", "z": "a"}),
            {"rename": {"y": "a", "z": "b"}},
        ),
    ],
)
def test_a_broken_edit_of_ports_is_caught(module, name, broken, options, monkeypatch):
    model = parse(
        """g (float[1,3,4,4] x) => (float[1,3,2,2] y, float[1,3,2,2] z) {
            y = Conv(x, w) z = Neg(y) }""",
        w=normal(3, 3, 3, 3),
    )
    assert graphopt.optimize(model, **options).report.model_check
    monkeypatch.setattr(module, name, broken)
    with pytest.raises(graphopt.CheckError, match="with its ports changed, the model differs"):
        graphopt.optimize(model, **options)


def halves(factor):
    def apply(model):
        return parse(
            "g (float[N,4] twice) => (float[N,4] y) { y = Mul(twice, k) }", k=np.float32(factor)
        )

    before = parse(
        "m (float[N,4] twice) => (float[N,4] x) { x = Div(twice, k) }", 13, k=np.float32(2)
    )
    return graphopt.Edit("halves", inputs={"x": before}, apply=apply)


def test_a_plugins_edit_is_held_to_its_map():
    model = parse("g (float[N,4] x) => (float[N,4] y) { y = Mul(x, k) }", k=np.float32(6))
    after = graphopt.optimize(model, plugins=[halves(3)], strict=True).model
    assert names(after.graph.input) == ["twice"]
    assert graphopt.verify(model, after, plugins=[halves(3)])
    with pytest.raises(graphopt.CheckError, match="after the edit halves, the model differs"):
        graphopt.optimize(model, plugins=[halves(3.01)])


def test_a_map_alone_is_attached():
    after = parse(
        """m (int64[N] best) => (int64[N] best_1, bool[N] any) {
            best_1 = Neg(best) any = Cast <to = 9> (best) }"""
    )
    result = graphopt.optimize(chain(), plugins=[graphopt.Edit("more", outputs={"best": after})])
    assert names(result.model.graph.output) == ["best_1", "any"]
    np.testing.assert_array_equal(run(result.model, FEEDS)[0], -run(chain(), FEEDS)[0])
