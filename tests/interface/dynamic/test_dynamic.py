import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphopt
from graphopt.interface.dynamic import ties
from tests.support import normal, parse, run

CASES = Path(__file__).parent / "cases"


def case(name):
    text = (CASES / f"{name}.onnxtxt").read_text()
    return onnx.parser.parse_model(text), re.findall(r"--dynamic (\S+:\S+)", text)


def made_dynamic(model, flags):
    after = graphopt.optimize(model, dynamic=flags, strict=True).model
    onnx.checker.check_model(after, full_check=True)
    return after


def without_sizes(model):
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize(
    "name",
    """declared_but_baked inplace_scatter keras_loop multihead_attention scaler_mlp
    slice_last_step squeeze_all tree_regressor""".split(),
)
def test_the_batch_of_an_export_becomes_dynamic(name):
    model, flags = case(name)
    x = normal(3, *(dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim[1:]))
    alone = [run(model, {"x": item[None]})[0][0] for item in x]
    np.testing.assert_allclose(run(made_dynamic(model, flags), {"x": x})[0], alone, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "shape"), [("height_width", (1, 3, 5, 11)), ("sequence_length", (12, 1, 4))]
)
def test_a_length_gives_what_the_original_would_without_its_declared_sizes(name, shape):
    model, flags = case(name)
    after, feeds = made_dynamic(model, flags), {"x": normal(*shape)}
    np.testing.assert_allclose(run(after, feeds)[0], run(without_sizes(model), feeds)[0], atol=1e-5)


@pytest.mark.parametrize(("name", "constant"), [("position_table", "pos"), ("row_offsets", "off")])
def test_a_table_with_a_row_for_each_item_is_named(name, constant):
    model, flags = case(name)
    with pytest.raises(graphopt.CheckError, match=f"the constant '{constant}' of the Add"):
        graphopt.optimize(model, dynamic=flags)


@pytest.mark.parametrize("name", ["position_table", "row_offsets"])
def test_an_edit_that_keeps_one_row_of_a_table_is_caught_at_the_original_size(name, monkeypatch):
    """Each item alone gives just what this broken edit does."""
    monkeypatch.setattr(ties, "differing", lambda *_: None)
    model, flags = case(name)
    with pytest.raises(graphopt.CheckError, match="differs from the original at its own sizes"):
        graphopt.optimize(model, dynamic=flags)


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
        "time-major-table": fixed(
            """t = Transpose <perm = [1, 0, 2]> (x) r = Reshape(t, rows) a = Add(r, p)
            b = Reshape(a, back) y = Transpose <perm = [1, 0, 2]> (b)""",
            n,
            "?,?,?",
            rows=[6 * n, 4],
            p=np.repeat(normal(6, 4), n, 0),
            back=[6, n, 4],
        ),
        "scan": fixed(
            """h, y = Scan(h0, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_output_axes = [1], body = b (float[?,4] old, float[?,4] step)
            => (float[?,4] new, float[?,4] out) {
                a = Add(old, step) r = Reshape(a, s) new = Tanh(r) out = Neg(new) }>""",
            n,
            "?,?,?",
            h0=np.repeat(normal(1, 4), n, 0),
            s=[n, 4],
        ),
        "loop-results": fixed(
            f"""h, all = Loop(six, , h0) <body = b (int64 i, bool c, float[{n},4] old)
            => (bool d, float[{n},4] new, float[{n},4] out) {{ d = Identity(c)
                step = Gather <axis = 1> (x, i) new = Add(old, step) out = Tanh(new) }}>
            y = Transpose <perm = [1, 0, 2]> (all)""",
            n,
            "?,?,?",
            h0=np.zeros((n, 4), np.float32),
            six=6,
        ),
        "branch": fixed(
            """y = If(yes) <then_branch = t () => (float[?,?] a) { a = Reshape(x, s) },
            else_branch = e () => (float[?,?] b) { b = Flatten(x) }>""",
            n,
            yes=True,
            s=[n, 24],
        ),
        "expand": fixed("m = ReduceMax <axes = [1]> (x) y = Expand(m, s)", n, "?,?,?", s=[n, 6, 4]),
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
def test_a_dynamic_batch_gives_each_item_the_originals_result(case, n):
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
        '[mixer] m = Einsum <equation = "atf,btf->abf"> (x, x)',
        "[mixer] m = Gather(x, zero)",
    ],
)
def test_a_node_that_mixes_items_is_named(node):
    model = fixed(f"{node} y = Add(x, m)", 1, "?,?,?", zero=0)
    with pytest.raises(graphopt.CheckError, match="'mixer' mixes the items"):
        graphopt.optimize(model, dynamic="x:0=batch")


def test_axes_are_renumbered_behind_a_squeeze_of_the_lone_item():
    body = """s = Squeeze(x, zero) t = Transpose(s) m = Softmax <axis = 0> (t)
        c = Concat <axis = 1> (k, m) r = ReduceSum <keepdims = 0> (c, one) y = Unsqueeze(r, zero)"""
    model, x = fixed(body, 1, zero=[0], one=[1], k=normal(4, 2)), normal(3, 6, 4)
    alone = [run(model, {"x": item[None]})[0][0] for item in x]
    np.testing.assert_allclose(run(made_dynamic(model, "x:0=n"), {"x": x})[0], alone, atol=1e-6)


@pytest.mark.parametrize(
    ("body", "output", "message"),
    [
        ("[view] s = Squeeze(x) y = Relu(s)", "6,4", "Squeeze node 'view' drops"),
        ("[view] s = Reshape(x, rows) y = Relu(s)", "6,4", "Reshape node 'view' merges"),
    ],
)
def test_the_view_that_leaves_an_output_without_a_batch_is_named(body, output, message):
    with pytest.raises(graphopt.CheckError, match=message):
        graphopt.optimize(fixed(body, 1, output, rows=[6, 4]), dynamic="x:0=batch")


def test_a_classifier_with_labels_and_maps_takes_a_batch():
    model = parse(
        """<ir_version: 8, opset_import: ["" : 12, "ai.onnx.ml" : 1]>
        g (float[1,2] x) => (string[1] label, seq(map(string, float)) shares) {
            label, scores = ai.onnx.ml.LinearClassifier <classlabels_strings = ["a", "b"],
                coefficients = [1.0, -2.0, 0.5, 3.0], intercepts = [0.1, 0.2]> (x)
            shares = ai.onnx.ml.ZipMap <classlabels_strings = ["a", "b"]> (scores) }"""
    )
    x = normal(4, 2)
    labels, shares = run(graphopt.optimize(model, dynamic="x:0=batch").model, {"x": x})
    alone = [run(model, {"x": item[None]}) for item in x]
    assert list(labels) == [label[0] for label, _ in alone]
    assert shares == [pytest.approx(each[0]) for _, each in alone]


def test_views_follow_a_length():
    body = """r = Reshape(x, heads) t = Transpose <perm = [0, 2, 1, 3]> (r) q = Reshape(t, fold)
        k = Transpose <perm = [0, 2, 1]> (q) s = MatMul(q, k) u = Reshape(s, square)
        y = Softmax(u)"""

    def attention(n):
        sizes = {"heads": [1, n, 2, 2], "fold": [2, n, 2], "square": [1, 2, n, n]}
        return parse(f"g (float[1,{n},4] x) => (float[1,2,{n},{n}] y) {{ {body} }}", **sizes)

    after, feeds = made_dynamic(attention(6), "x:1=seq"), {"x": normal(1, 9, 4)}
    np.testing.assert_allclose(run(after, feeds)[0], run(attention(9), feeds)[0], atol=1e-6)


def test_an_upsampled_image_follows_the_one_that_it_joins():
    def block(h, w):
        return parse(
            f"""g (float[1,2,{h},{w}] x) => (float[1,2,{h},{w}] y) {{
                p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x) u = Resize(p, , , sizes)
                a = Add(x, u) f = Reshape(a, flat) s = Softmax(f) y = Reshape(s, sizes) }}""",
            sizes=[1, 2, h, w],
            flat=[1, 2, h * w],
        )

    after, feeds = made_dynamic(block(8, 8), ["x:2=h", "x:3=w"]), {"x": normal(1, 2, 7, 10)}
    np.testing.assert_allclose(run(after, feeds)[0], run(block(7, 10), feeds)[0], atol=1e-6)


_LOOP = """y = Loop(k, , zeros) <body = b (int64 i, bool c, float[1,4] old)
    => (bool d, float[1,4] new) { d = Identity(c) step = Gather <axis = 1> (x, i)
    new = Add(old, step) }>"""


@pytest.mark.parametrize(
    ("body", "rank", "k"),
    [
        ("f = Flatten(x) y = MatMul(f, k)", 2, normal(24, 3)),
        (
            "t = Transpose <perm = [0, 2, 1]> (x) s = MatMul(x, t) y = Add(s, k)",
            3,
            np.tri(6, dtype="f"),
        ),
        ("u = Unsqueeze(k, zero) y = Mul(x, u)", 3, normal(6, 4)),
        ("y = Gather <axis = 1> (x, k)", 2, 5),
        ("y = Slice(x, zero, k, one)", 3, [5]),
        ("y, z = Split <axis = 1> (x, k)", 3, [2, 4]),
        ("y = Reshape(x, k)", 4, [1, 2, 3, 4]),
        ("y = Reshape(x, k)", 4, [-1, 2, 3, 4]),
        ("r = Range(first, k, step) p = Gather(table, r) y = Add(x, p)", 3, 6),
        ("y, at = TopK <axis = 1> (x, k)", 3, [6]),
        ("y = Resize(x, , , k)", 3, [1, 12, 4]),
        ("s = ReduceSum(x, one) y = Div(s, k)", 3, np.float32(6)),
        ("y = LayerNormalization <axis = 1> (x, k)", 3, normal(6, 4)),
        (_LOOP, 2, 6),
    ],
)
def test_a_constant_that_is_tied_to_a_length_is_named(body, rank, k):
    others = {"zero": [0], "one": [1], "first": 0, "step": 1}
    model = fixed(
        body, 1, ",".join("?" * rank), k=k, zeros=normal(1, 4), table=normal(9, 4), **others
    )
    with pytest.raises(graphopt.CheckError, match=r"the constant 'k' of .* is tied"):
        graphopt.optimize(model, dynamic="x:1=seq")


def test_a_slice_that_limits_a_length_goes_on_doing_so():
    model = fixed("y = Slice(x, zero, limit, one)", 1, "?,?,?", zero=[0], limit=[8], one=[1])
    assert run(made_dynamic(model, "x:1=seq"), {"x": normal(1, 11, 4)})[0].shape == (1, 8, 4)


def test_a_named_batch_is_dynamic_where_the_original_would_run_but_merge_the_items():
    model = parse("g (float[N,2,4] x) => (float[N,8] y) { y = Reshape(x, s) }", s=[1, -1])
    x = normal(3, 2, 4)
    np.testing.assert_array_equal(run(made_dynamic(model, "x:0=N"), {"x": x})[0], x.reshape(3, 8))


def test_an_input_that_was_left_out_is_named():
    model = parse("g (float[2,4] x, float[2,4] z) => (float[2,4] y) { y = Add(x, z) }")
    with pytest.raises(graphopt.CheckError, match=r"the input 'z'.*--dynamic too"):
        graphopt.optimize(model, dynamic="x:0=batch")


def test_a_length_at_which_alone_the_model_runs_is_refused():
    model = parse(
        """<ir_version: 8, opset_import: ["" : 12, "ai.onnx.ml" : 1]>
        g (float[1,3] x) => (float[1,3] y) {
            y = ai.onnx.ml.Scaler <offset = [0.1, 0.2, 0.3], scale = [1.5, 2.0, 0.5]> (x) }"""
    )
    with pytest.raises(graphopt.CheckError, match="runs at no size but 3"):
        graphopt.optimize(model, dynamic="x:1=features")
