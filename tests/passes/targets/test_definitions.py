"""Each reference definition, put in the place of its operator, against ONNX Runtime's kernel."""

import numpy as np
import pytest
from graphopt_passes.targets.definitions.standard import STANDARD_DEFINITIONS

import graphopt
from tests.passes.fuse.formulas import BOOL, HALF, INT64, given, model, named, op
from tests.support import assert_same_outputs, normal, operators, random_feeds

X = given("x", "B", 4, "S", 6)
Q, K = given("q", "B", "S", 24), given("k", "B", "T", 12)
HEADS = {"q_num_heads": 4, "kv_num_heads": 2}


def table(*shape):
    return [given(name, *shape) for name in ("cos", "sin")]


class Spelling:
    """A plugin whose one pass replaces operators by their definitions."""

    @graphopt.hookimpl
    def graphopt_passes(self):
        functions = {
            known.op_type: known.function for known in STANDARD_DEFINITIONS if not known.domain
        }

        @graphopt.rule(graphopt.op(*functions)(name="node"))
        def spell(rw, node):
            return functions[node.op_type](rw, node)

        return [graphopt.Pass("spell", [spell])]


def spelled(before):
    after = graphopt.optimize(before, plugins=[Spelling()], passes=["spell"]).model
    assert before.graph.node[-1].op_type not in operators(after)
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
    assert_same_outputs(before, spelled(before), random_feeds(before))


def test_attention_with_a_cache_and_a_row_of_the_lowest_float():
    mask = normal(3, 7)
    mask[1] = np.finfo(np.float32).min
    new, past = given("k", "B", 3, 12), given("past", "B", 2, 4, 6)
    before = model(op.Attention(given("q", "B", 3, 24), new, new, mask, past, past, **HEADS))
    before.graph.node[-1].output.extend(["present_key", "present_value"])
    for name in before.graph.node[-1].output[1:]:
        before.graph.output.add(name=name, type=before.graph.input[2].type)
        before.graph.output[-1].type.tensor_type.shape.dim[2].dim_value = 7
    assert_same_outputs(before, spelled(before), random_feeds(before))
