"""Each reference definition, put in the place of its operator, against ONNX Runtime's kernel."""

import numpy as np
import onnx_ir as ir
import pytest
from graphopt_passes.targets.definitions.standard import STANDARD_DEFINITIONS, multi_head_attention

import graphopt
from graphopt.graph.shapes import Shapes
from graphopt.toolkit import upstream
from tests.cuda_support import parse_cuda
from tests.passes.fuse.formulas import BOOL, HALF, INT64, given, model, named, op
from tests.support import assert_same_outputs, normal, operators, parse, random_feeds, run

X = given("x", "B", 4, "S", 6)
Q, K = given("q", "B", "S", 24), given("k", "B", "T", 12)
HEADS = {"q_num_heads": 4, "kv_num_heads": 2}


def table(*shape):
    return [given(name, *shape) for name in ("cos", "sin")]


class Decomposing:
    """A plugin whose one pass replaces operators by their definitions."""

    @graphopt.hookimpl
    def graphopt_passes(self):
        functions = {
            known.op_type: known.function for known in STANDARD_DEFINITIONS if not known.domain
        }

        @graphopt.rule(graphopt.op(*functions)(name="node"))
        def decompose(rw, node):
            return functions[node.op_type](rw, node)

        return [graphopt.Pass("decompose", [decompose])]


def decomposed(before):
    after = graphopt.optimize(before, plugins=[Decomposing()], passes=["decompose"]).model
    assert operators(after).keys().isdisjoint(known.op_type for known in STANDARD_DEFINITIONS)
    return after


@pytest.mark.parametrize(
    "y",
    named(
        group_norm=op.GroupNormalization(X, normal(4), normal(4, seed=1), num_groups=2),
        layer_norm=op.LayerNormalization(X, normal(6), normal(6, seed=1), epsilon=0.1),
        rms_norm=op.RMSNormalization(given("x", "B", 2, 8, dtype=HALF), normal(2, 8), axis=1),
        gelu=op.Gelu(X),
        tanh_gelu=op.Gelu(X, approximate="tanh"),
        mish=op.Mish(X),
        rotary=op.RotaryEmbedding(X, *table("B", "S", 3)),
        rotary_by_position=op.RotaryEmbedding(
            Q,
            *table(9, 2),
            given("positions", "B", "S", dtype=INT64),
            num_heads=4,
            interleaved=1,
            rotary_embedding_dim=4,
        ),
        causal_attention=op.Attention(X, X, X, is_causal=1),
        masked_attention=op.Attention(
            Q, K, K, given("keep", "S", "T", dtype=BOOL), softcap=2.0, scale=0.3, **HEADS
        ),
    ),
)
def test_definitions_agree_with_the_kernels(y):
    before = model(y)
    assert_same_outputs(before, decomposed(before), random_feeds(before))


def test_attention_with_a_cache_and_a_row_of_the_lowest_float():
    mask = normal(3, 7)
    mask[1] = np.finfo(np.float32).min
    new, past = given("k", "B", 3, 12), given("past", "B", 2, 4, 6)
    before = model(op.Attention(given("q", "B", 3, 24), new, new, mask, past, past, **HEADS))
    before.graph.node[-1].output.extend(["present_key", "present_value"])
    for name in before.graph.node[-1].output[1:]:
        before.graph.output.add(name=name, type=before.graph.input[2].type)
        before.graph.output[-1].type.tensor_type.shape.dim[2].dim_value = 7
    assert_same_outputs(before, decomposed(before), random_feeds(before))


@pytest.mark.parametrize("target", ["portable", "ort-cpu", "ort-cuda"])
def test_layer_norm_before_its_opset_has_the_standards_defaults(target):
    before = parse(
        """g (float[B,S,8] x, float[B,S,8] skip) => (float[B,S,8] y) <float two = {2}> {
            total = Add(x, skip) unit = LayerNormalization(total, k, b) y = Mul(unit, two) }""",
        13,
        k=normal(8),
        b=normal(8, seed=1),
    )
    assert_same_outputs(before, decomposed(before), random_feeds(before))
    result = graphopt.optimize(before, target=target, provider="cpu", strict=True)
    assert not result.report.problems
    assert_same_outputs(before, result.model, random_feeds(before))


def multi_head(keys, dtype="float", settings="", bias=", , , bias"):
    return parse_cuda(
        f"""g ({dtype}[1,2,32] q, {dtype}[1,{keys},32] k, {dtype}[1,1,2,{keys}] bias)
            => ({dtype}[1,2,32] y) {{
            y = com.microsoft.MultiHeadAttention<num_heads = 2 {settings}>(q, k, k {bias}) }}"""
    )


def by_definition(before, feeds):
    loaded = ir.from_proto(before)
    rw, node = graphopt.Builder(loaded, Shapes(loaded)), loaded.graph[0]
    [y] = multi_head_attention.function(rw, node)
    nodes, leaves = upstream([y], lambda value: True)
    loaded.graph.extend(nodes)
    for number, leaf in enumerate(each for each in leaves if each.const_value is not None):
        leaf.name = f"constant{number}"
        loaded.graph.register_initializer(leaf)
    loaded.graph.outputs.append(y)
    return run(ir.to_proto(loaded), feeds)[1]


@pytest.mark.parametrize(("keys", "is_nan"), [(255, False), (256, True)])
def test_multi_head_attention_overflows_where_a_cuda_kernel_does(keys, is_nan):
    before = multi_head(keys)
    feeds = random_feeds(before)
    feeds["bias"][0, 0, 0] = feeds["bias"][0, 0, 1, :9] = np.finfo(np.float32).min
    assert np.isnan(by_definition(before, feeds)).any(axis=2).tolist() == [[is_nan, False]]


def test_multi_head_attention_has_no_meaning_at_a_scale_that_a_cuda_kernel_ignores():
    with pytest.raises(graphopt.Decline, match="ignore its scale"):
        by_definition(multi_head(4, "float16", ", scale = 1.0", bias=""), {})
