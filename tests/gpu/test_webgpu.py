"""The checks on a real GPU provider. `source .ci/vulkan-driver` gives it a software device."""

import pytest

import graphopt
from tests.gpu.kernel_cases import with_rule
from tests.gpu.networks import residual_block, wrong_sigmoid
from tests.support import assert_same_outputs, parse, random_feeds

pytestmark = pytest.mark.usefixtures("webgpu")


def test_right_rewrites_pass_and_the_nodes_run_on_the_device():
    model = residual_block()
    result = graphopt.optimize(model, provider="webgpu", strict=True)
    report = result.report
    assert "fold-batch-norm" in {record.pass_name for record in report.rewrites}
    assert (report.provider, report.model_check.provider) == ("webgpu", "webgpu")
    assert report.device
    assert len(report.model_check.placement.device["Conv"]) == 2
    assert "Conv" not in report.model_check.placement.cpu
    assert_same_outputs(model, result.model, random_feeds(model))


def test_a_wrong_rewrite_is_rejected():
    report = with_rule(residual_block(), wrong_sigmoid, provider="webgpu").report
    assert [record.verdict for record in report.rewrites] == ["rejected"]
    assert report.after.operators == report.before.operators


def test_a_cuda_model_is_checked_by_its_definitions():
    model = residual_block()
    for_cuda = graphopt.optimize(model, target="ort-cuda", provider="cpu").model
    comparison = graphopt.verify(model, for_cuda, provider="webgpu")
    assert comparison
    assert comparison.definitions == ("com.microsoft::GroupNorm", "com.microsoft::NhwcConv")


def test_the_report_names_the_nodes_that_fell_back_to_the_cpu():
    model = parse("g (float[4,3,3] x) => (float[4] y) { [here] a = Relu(x) [there] y = Det(a) }")
    report = graphopt.optimize(model, provider="webgpu").report.to_dict()
    assert report["model_check"]["placement"] == {
        "device": {"Relu": ["here"]},
        "cpu": {"Det": ["there"]},
    }


def test_a_failure_on_the_device_alone_is_unchecked_and_later_checks_go_on():
    @graphopt.rule(graphopt.op.Relu("x"))
    def by_way_of_pooling(rw, x):
        """Right, but WebGPU's MaxPool fails on this storage order."""
        return rw.op.Max(rw.op.MaxPool(x, kernel_shape=[1, 1], storage_order=1), 0)

    model = parse("g (float[1,2,3,3] x) => (float[1,2,3,3] y) { y = Relu(x) }")
    report = with_rule(model, by_way_of_pooling, provider="webgpu").report
    [record] = report.rewrites
    assert (record.verdict, record.committed) == ("unchecked", False)
    assert "device failed" in record.reason
    assert report.model_check
    rewritten = with_rule(model, by_way_of_pooling, provider="cpu").model
    assert graphopt.verify(model, rewritten, provider="webgpu").verdict == "unchecked"
