"""The real CUDA kernels. `make test-gpu` runs these on a machine that has a GPU."""

import pytest

import graphopt
from tests.gpu.kernel_cases import KERNEL_CASES, by_definition, with_rule
from tests.gpu.networks import residual_block, wrong_sigmoid

pytestmark = pytest.mark.usefixtures("cuda")


@pytest.mark.parametrize("model", KERNEL_CASES)
def test_a_definition_agrees_with_its_kernel(model):
    comparison = graphopt.verify(by_definition(model), model, provider="cuda")
    assert comparison, comparison.reason
    assert comparison.definitions == ()
    assert model.graph.node[0].op_type in comparison.placement.device


def test_a_model_built_on_the_cpu_holds_on_the_real_kernels():
    model = residual_block()
    built = graphopt.optimize(model, target="ort-cuda", provider="cpu").model
    comparison = graphopt.verify(model, built, provider="cuda")
    assert comparison, comparison.reason
    assert {"NhwcConv", "GroupNorm"} <= comparison.placement.device.keys()


def test_auto_checks_each_rewrite_on_cuda():
    report = graphopt.optimize(residual_block(), target="ort-cuda", strict=True).report
    assert report.provider == "cuda"
    assert report.after.operators["com.microsoft::NhwcConv"] == 2


def test_a_wrong_rewrite_is_rejected():
    report = with_rule(residual_block(), wrong_sigmoid, provider="cuda").report
    assert [record.verdict for record in report.rewrites] == ["rejected"]
