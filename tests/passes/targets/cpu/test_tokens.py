import numpy as np
import onnx
import pytest

import graphopt
from graphopt.ort.session import onnxruntime
from graphopt.testing import assert_does_not_fire, assert_fires
from tests.support import assert_same_outputs, normal, operators, optimized, parse

SMALL_LAYERS = {"linear-as-conv.min_weights": 256}


def gated_feed_forward():
    return parse(
        """g (float[N,S,16] x) => (float[N,S,16] y) {
            product = MatMul(x, w_gate)
            gate = Add(b, product)
            open = Sigmoid(gate)
            active = Mul(gate, open)
            up = MatMul(x, w_up)
            hidden = Mul(active, up)
            y = MatMul(hidden, w_down)
        }""",
        w_gate=normal(16, 32),
        w_up=normal(16, 32, seed=1),
        w_down=normal(32, 16),
        b=normal(32),
    )


def as_onnxruntime_runs_it(model, path):
    options = onnxruntime().SessionOptions()
    options.optimized_model_filepath = str(path)
    options.log_severity_level = 4
    onnxruntime().InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return operators(onnx.load(path))


def test_a_feed_forward_block_becomes_convs_with_one_way_in_and_out():
    model = gated_feed_forward()
    result = optimized(model, target="ort-cpu", pass_options=SMALL_LAYERS)
    counts = operators(result)
    assert (counts["Conv"], counts["Transpose"], counts["MatMul"], counts["Add"]) == (3, 2, 0, 0)
    for batch, length in [(2, 130), (3, 127), (2, 0), (0, 5), (0, 200)]:
        assert_same_outputs(model, result, {"x": normal(batch, length, 16)})
    again = graphopt.optimize(result, target="ort-cpu", pass_options=SMALL_LAYERS)
    assert again.report.rewrites == []


def test_small_layers_stay_matrix_products():
    assert_does_not_fire("linear-as-conv", gated_feed_forward(), because="the matrix is small")


@pytest.mark.parametrize(
    ("attributes", "weight", "bias", "reason"),
    [
        ("transB=1", (32, 16), (32,), None),
        ("transB=0", (16, 32), (32,), None),
        ("alpha=0.5", (16, 32), (32,), "it scales"),
        ("transB=0", (16, 32), (1,), "not one number for each output"),
    ],
)
def test_gemm(attributes, weight, bias, reason):
    graph = f"g (float[N,16] x) => (float[N,32] y) {{ y = Gemm<{attributes}>(x, w, b) }}"
    model = parse(graph, w=normal(*weight), b=normal(*bias))
    if reason:
        assert_does_not_fire("linear-as-conv", model, because=reason, pass_options=SMALL_LAYERS)
    else:
        assert "Conv" in operators(assert_fires("linear-as-conv", model, pass_options=SMALL_LAYERS))


def test_onnxruntime_writes_no_skip_layer_norm(tmp_path):
    model = parse(
        """g (float[N,S,8] x, float[N,S,8] skip) => (float[N,S,8] y) {
            sum = Add(x, skip)
            y = LayerNormalization(sum, scale, shift)
        }""",
        scale=normal(8),
        shift=normal(8, seed=1),
    )
    result = optimized(model, target="ort-cpu")
    assert "SkipLayerNormalization" in as_onnxruntime_runs_it(model, tmp_path / "before.onnx")
    assert "SkipLayerNormalization" not in as_onnxruntime_runs_it(result, tmp_path / "after.onnx")


def last_layer(selection, outputs="", attention="", norm_axis=-1):
    return parse(
        f"""g (float[N,S,8] x, float[N,1,S,S] mask) => (float[] y {outputs}) {{
            q = MatMul(x, w)
            mixed = Attention<q_num_heads=2, kv_num_heads=2 {attention}>(q, x, x, mask)
            residual = Add(x, mixed)
            normed = LayerNormalization<axis={norm_axis}>(residual, scale)
            hidden = MatMul(normed, v)
            active = Tanh(hidden)
            all = Add(active, residual)
            y = {selection}
        }}""",
        opset=23,
        w=normal(8, 8),
        v=normal(8, 8, seed=1),
        scale=normal(8),
        first=np.int64(0),
        last=np.int64([-1]),
        end=np.int64([2**63 - 1]),
        tokens=np.int64([1]),
        three=np.int64([3]),
    )


def selected_values(model):
    """What the Gathers and Slices read once they have been hoisted."""
    nodes = optimized(model, passes=["hoist-selection"]).graph.node
    return {node.input[0] for node in nodes if node.op_type in ("Gather", "Slice")}


@pytest.mark.parametrize(
    "selection",
    ["Gather<axis=1>(all, first)", "Gather<axis=-2>(all, last)", "Slice(all, last, end, tokens)"],
)
def test_one_token_is_selected_before_the_last_layer(selection):
    assert selected_values(last_layer(selection)) == {"x", "mask"}


@pytest.mark.parametrize(
    ("changes", "selected"),
    [
        ({"attention": ", is_causal=1"}, {"x", "mixed"}),
        ({"outputs": ", float[N,S,8] normed"}, {"normed", "residual"}),
        ({"outputs": ", float[N,S,8] active"}, {"all"}),
        ({"norm_axis": 1}, {"normed", "residual"}),
    ],
)
def test_a_selection_stops_at_what_needs_every_token(changes, selected):
    assert selected_values(last_layer("Gather<axis=1>(all, last)", **changes)) == selected


@pytest.mark.parametrize(
    "selection", ["Gather<axis=2>(all, first)", "Slice(all, three, end, tokens)"]
)
def test_a_feature_or_a_slice_that_may_be_empty_stays(selection):
    assert selected_values(last_layer(selection)) == {"all"}


def test_a_layer_may_have_any_number_of_outputs():
    model = parse("g (float[N,S,16] x) => (float[N,S,37] y) { y = MatMul(x, w) }", w=normal(16, 37))
    result = optimized(model, target="ort-cpu", pass_options=SMALL_LAYERS)
    assert operators(result)["Conv"] == 1
    assert_same_outputs(model, result, {"x": normal(2, 3, 16)})


def test_a_layer_in_a_body_stays_a_product():
    model = parse(
        """g (float[N,S,16] x, bool c) => (float[N,S,32] y) { y = If(c) <
            then_branch = a () => (float[N,S,32] p) { p = MatMul(x, w) },
            else_branch = b () => (float[N,S,32] q) { q = MatMul(x, v) }> }""",
        w=normal(16, 32),
        v=normal(16, 32, seed=1),
    )
    assert_does_not_fire("linear-as-conv", model, because="in a body", pass_options=SMALL_LAYERS)


def attention(queries, keys, settings=""):
    return parse(
        f"""<ir_version: 11, opset_import: ["" : 23]>
        g (float[B,2,{queries},16] q, float[B,2,{keys},16] k, float[B,2,{keys},16] v)
            => (float[B,2,{queries},16] y) {{ y = Attention{settings}(q, k, v) }}"""
    )


def scales(model):
    return [a.f for node in model.graph.node for a in node.attribute if a.name == "scale"]


@pytest.mark.parametrize("settings", ["", "<scale = 0.5>", "<scale = 0.5, softcap = 2.0>"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 200), ("Q", "K")])
def test_a_decoders_attention_gets_scaled_queries(queries, keys, settings):
    model = attention(queries, keys, settings)
    result = optimized(model, target="ort-cpu")
    assert scales(result) == [1.0]
    k, v = normal(3, 2, 200, 16, seed=1), normal(3, 2, 200, 16, seed=2)
    assert_same_outputs(model, result, {"q": normal(3, 2, 1, 16), "k": k, "v": v})


@pytest.mark.parametrize(
    ("queries", "keys", "scale", "reason"),
    [
        (2, "K", 0.5, "one query"),
        (1, 8, 0.5, "many keys"),
        (1, "K", 2.0, "might overflow"),
        (1, "K", 0.12499999, "no power of two"),
    ],
)
def test_other_attention_keeps_its_scale(queries, keys, scale, reason):
    model = attention(queries, keys, f"<scale = {scale}>")
    assert_does_not_fire("scale-queries", model, because=reason)


def test_self_attention_keeps_its_scale():
    model = parse(
        """<ir_version: 11, opset_import: ["" : 23]>
        g (float[B,2,S,16] x) => (float[B,2,S,16] y) { y = Attention<scale = 0.5>(x, x, x) }"""
    )
    assert_does_not_fire("scale-queries", model, because="one query and many keys")


@pytest.mark.parametrize(("tokens", "kernel"), [(None, "MatMul"), (5, "MatMul"), (1, "Conv")])
def test_an_output_layer_is_a_conv_only_for_single_tokens(tokens, kernel):
    model = parse("g (float[N,T,16] x) => (y) { y = MatMul(x, w) }", opset=17, w=normal(16, 512))
    result = graphopt.optimize(
        model,
        target="ort-cpu",
        inputs=tokens and {"x": normal(2, tokens, 16)},
        pass_options={"linear-as-conv.min_weights": 1},
        strict=True,
    )
    assert operators(result.model).keys() & {"Conv", "MatMul"} == {kernel}
