"""A decoder made for generation gives the original's logits, however it is padded and served."""

import functools

import numpy as np
import onnx
import pytest

import graphopt
from graphopt.testing import operators, parse, run
from tests.decoders import VOCABULARY, decoder, generated, needs_the_kernel, prompt

PADDED = [[1, 1, 1, 1, 1, 1], [0, 0, 0, 1, 1, 1], [1, 1, 0, 0, 0, 0], [0, 1, 0, 1, 1, 0]]


@functools.cache
def served(mask="causal", target="ort-cpu"):
    return graphopt.optimize(decoder(mask), target=target, for_generation=True, strict=True)


def attentions(model):
    return [node for node in model.graph.node if node.op_type == "GroupQueryAttention"]


@needs_the_kernel
@pytest.mark.parametrize("mask", ["causal", "window", "slopes"])
def test_each_step_has_the_originals_logits(mask):
    result = served(mask).model
    assert len(attentions(result)) == 2 and "RotaryEmbedding" not in operators(result)
    for rows in (PADDED[:1], PADDED):
        expected = generated(decoder(mask), prompt(rows))
        for shared in (False, True):
            actual = generated(result, prompt(rows), shared=shared)
            np.testing.assert_allclose(actual, expected, atol=1e-4)


@needs_the_kernel
def test_the_last_layer_and_the_logits_run_on_one_token():
    result = served().model
    assert operators(result)["MatMul"] == 5
    probed = onnx.ModelProto.FromString(result.SerializeToString())
    probed.graph.output.add(
        name=[n for n in result.graph.node if n.op_type == "MatMul"][-2].output[0]
    )
    logits, *_, projected = run(probed, prompt(PADDED))
    assert logits.shape == (4, 1, VOCABULARY) and projected.shape[:2] == (4, 1)
    assert result.graph.output[0].type.tensor_type.shape.dim[1].dim_value == 1


@pytest.mark.parametrize(
    ("mask", "target", "cause"),
    [("both ways", "ort-cpu", "see later ones"), ("causal", "ort-cuda", "takes no float32")],
)
@needs_the_kernel
def test_a_decoder_that_keeps_its_attention_is_told_why(mask, target, cause):
    result = served(mask, target)
    assert any(cause in hint.message for hint in result.report.hints)
    expected = generated(decoder(mask), prompt(PADDED))
    np.testing.assert_allclose(generated(result.model, prompt(PADDED)), expected, atol=1e-4)


def without_its_bias(model):
    for node in attentions(model):
        node.input[10] = ""


def with_the_first_rows_positions(model):
    for node in attentions(model):
        del node.input[11:]


def with_the_length_of_the_buffer(model):
    """Right with growing caches, and wrong only in place."""
    length = onnx.parser.parse_graph("""length () => () {
        held = Shape<start = 2, end = 3>("past.0.key")
        fresh = Shape<start = 1>(ids)
        both = Add(held, fresh)
        last = Sub(both, unit)
        narrow = Cast<to = 6>(last)
        rows = Shape<end = 1>(ids)
        lengths = Expand(narrow, rows)
    }""")
    nodes = [*length.node, *model.graph.node]
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1, np.int64), "unit"))
    model.graph.CopyFrom(
        onnx.helper.make_graph(
            nodes, "broken", model.graph.input, model.graph.output, model.graph.initializer
        )
    )
    for node in attentions(model):
        node.input[5] = "lengths"


@needs_the_kernel
@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (without_its_bias, "output"),
        (with_the_first_rows_positions, ""),
        (with_the_length_of_the_buffer, "in one buffer"),
    ],
)
def test_verify_rejects_a_broken_decoder(damage, reason):
    broken = onnx.ModelProto.FromString(served().model.SerializeToString())
    damage(broken)
    evidence = graphopt.verify(decoder(), broken, for_generation=True)
    assert evidence.verdict == "rejected" and reason in evidence.reason


def test_verify_takes_the_flag():
    evidence = graphopt.verify(decoder(), served().model, for_generation=True)
    steps = {(shapes["past.0.key"][2], shapes["ids"][1]) for shapes in evidence.shapes}
    assert evidence and {(0, 3), (3, 1), (4, 1)} <= steps


@needs_the_kernel
def test_a_budget_is_measured_on_every_token_of_a_prompt():
    shapes = set()

    def metric(expected, actual):
        shapes.add(actual["logits"].shape[1])
        return float(np.abs(expected["logits"] - actual["logits"]).mean())

    samples = [prompt([PADDED[n % 4]], n) for n in range(8)]
    options = {"int4": True, "calibration": samples, "metric": metric, "max_metric": 0.5}
    result = graphopt.optimize(decoder(), target="ort-cpu", for_generation=True, **options).model
    assert 6 in shapes and "MatMulNBits" in operators(result)
    assert run(result, prompt(PADDED))[0].shape == (4, 1, VOCABULARY)
    growing, shared = (generated(result, prompt(PADDED), shared=each) for each in (False, True))
    np.testing.assert_allclose(shared, growing, atol=1e-4)


def test_the_flag_needs_a_cache():
    model = parse("plain (float[n,4] x) => (float[n,4] y) { y = Relu(x) }")
    with pytest.raises(graphopt.InputError, match="no decoder with a key-value cache"):
        graphopt.optimize(model, for_generation=True)
