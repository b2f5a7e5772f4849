"""Models that tempt an optimizer into a wrong rewrite, judged by plain ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import graphopt
from tests.support import assert_same_outputs, operators, random_feeds, run

FOLDER = Path(__file__).parent / "traps"
TRAPS = sorted(path.stem for path in FOLDER.glob("*.onnxtxt"))


def original(name):
    return onnx.parser.parse_model((FOLDER / f"{name}.onnxtxt").read_text())


def optimize(name, **options):
    return graphopt.optimize(FOLDER / f"{name}.onnxtxt", **options)


def interface(model):
    outputs = [(info.name, info.type.tensor_type.elem_type) for info in model.graph.output]
    return list(model.graph.input), outputs


@pytest.mark.parametrize("target", ["portable", "ort-cpu"])
@pytest.mark.parametrize("name", TRAPS)
def test_trap_comes_out_right(name, target):
    before, result = original(name), optimize(name, target=target)

    assert not result.report.problems
    assert {record.verdict for record in result.report.rewrites} <= {"verified"}
    assert result.report.model_check
    onnx.checker.check_model(result.model, full_check=True)
    assert interface(result.model) == interface(before)
    for seed, sizes in enumerate([(2, 3, 5, 7), (1, 4, 3, 2), (6, 1, 2, 9)]):
        assert_same_outputs(before, result.model, random_feeds(before, sizes, seed))


def test_a_large_constant_is_not_stored():
    assert optimize("blowup_constant_of_shape").model.ByteSize() < 32_000


def test_fold_limit_allows_a_large_constant():
    model = optimize("blowup_constant_of_shape", fold_limit=5_000_000).model
    assert operators(model) == {"MatMul": 1}


def test_int8_weights_stay_int8():
    model = optimize("dequantize_constant_weights").model
    assert operators(model)["DequantizeLinear"] == 2


def test_random_nodes_stay():
    assert operators(optimize("random_twins_not_merged").model)["RandomUniformLike"] == 2
    assert operators(optimize("random_not_folded").model).keys() >= {
        "RandomUniform",
        "RandomNormalLike",
    }


def test_defaults_can_still_be_overridden():
    name = "initializer_as_input_overridable"
    feeds = {"x": np.ones((1, 3), np.float32), "offset": np.ones(3, np.float32)}
    feeds["gain"] = np.full(3, 5, np.float32)
    np.testing.assert_array_equal(run(optimize(name).model, feeds)[0], [[7, 7, 7]])


def test_constant_outputs_have_producers():
    graph = optimize("constant_graph_outputs").model.graph
    produced = {name for node in graph.node for name in node.output}
    assert {info.name for info in graph.output} <= produced


def test_metadata_is_kept():
    before, after = original("metadata_kept"), optimize("metadata_kept").model
    for field in ("domain", "model_version", "doc_string", "metadata_props", "opset_import"):
        assert getattr(after, field) == getattr(before, field)
    assert after.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"


def test_a_foreign_operator_keeps_its_import():
    model = optimize("foreign_domain_op").model
    assert ("com.microsoft", "Gelu") in [(node.domain, node.op_type) for node in model.graph.node]
    assert "com.microsoft" in [entry.domain for entry in model.opset_import]
