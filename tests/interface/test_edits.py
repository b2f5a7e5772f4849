import numpy as np
import onnx
import pytest

import graphopt
from graphopt import cli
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


def fixed(body, n, output="?,?", **weights):
    arrays = {name: np.array(each) for name, each in weights.items()}
    return parse(f"g (float[{n},6,4] x) => (float[{output}] y) {{ {body} }}", **arrays)


def baked(n):
    return {
        "flat": fixed("y = Reshape(x, s)", n, s=[n, -1]),
        "token": fixed(
            "c = Concat <axis = 1> (t, x) y = Add(c, p)",
            n,
            "?,?,?",
            t=np.repeat(normal(1, 1, 4), n, 0),
            p=np.repeat(normal(1, 7, 4), n, 0),
        ),
        "heads": fixed(
            """r = Reshape(x, split) t = Transpose <perm = [0, 2, 1, 3]> (r) h = Reshape(t, fold)
            b = Add(h, bias) m = Softmax(b) y = Reshape(m, back)""",
            n,
            split=[n, 6, 2, 2],
            fold=[2 * n, 6, 2],
            bias=np.tile(normal(2, 6, 2), (n, 1, 1)),
            back=[n, 24],
        ),
        "sequence-first": fixed(
            """t = Transpose <perm = [1, 0, 2]> (x) r = Reshape(t, rows) g = Gemm(r, w)
            b = Reshape(g, back) y = Transpose <perm = [1, 0, 2]> (b)""",
            n,
            "?,?,?",
            rows=[6 * n, 4],
            w=normal(4, 5),
            back=[6, n, 5],
        ),
        "resize": fixed("y = Resize(x, , , s)", n, "?,?,?", s=[n, 6, 8]),
        "state": fixed(
            """t = Transpose <perm = [1, 0, 2]> (x) all, h = RNN <hidden_size = 3> (t, w, r, , , h0)
            y = Squeeze(h, zero)""",
            n,
            w=normal(1, 3, 4),
            r=normal(1, 3, 3),
            h0=np.zeros((1, n, 3), np.float32),
            zero=[0],
        ),
    }


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("case", baked(1))
def test_a_freed_batch_gives_each_item_the_originals_result(case, n):
    model, x = baked(n)[case], normal(5, 6, 4)
    after = graphopt.optimize(model, dynamic="x:0=batch", strict=True).model
    alone = [run(model, {"x": np.stack([item] * n)})[0][0] for item in x]
    np.testing.assert_allclose(run(after, {"x": x})[0], alone, atol=1e-5)
    assert after.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert graphopt.verify(model, after, dynamic=["x:0=batch"])


@pytest.mark.parametrize(
    "node",
    [
        "[mixer] m = Softmax <axis = 0> (x)",
        "[mixer] m = ReduceMean <axes = [0]> (x)",
        "[mixer] m = CumSum(x, zero)",
        "[mixer] m = Gather(x, zero)",
    ],
)
def test_a_node_that_mixes_items_is_named(node):
    model = fixed(f"{node} y = Add(x, m)", 1, "?,?,?", zero=0)
    with pytest.raises(graphopt.CheckError, match="'mixer' mixes the items"):
        graphopt.optimize(model, dynamic="x:0=batch")


def test_items_that_the_model_treats_differently_are_not_freed():
    model = fixed("y = Add(x, p)", 2, "?,?,?", p=normal(2, 6, 4))
    model.graph.node.insert(0, onnx.helper.make_node("Slice", ["x", "a", "b", "z", "a"], ["r"]))
    model.graph.node[1].input[0] = "r"
    for name, number in (("a", -1), ("b", -(2**62)), ("z", 0)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([number]), name))
    with pytest.raises(graphopt.CheckError, match="item"):
        graphopt.optimize(model, dynamic="x:0=batch")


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
