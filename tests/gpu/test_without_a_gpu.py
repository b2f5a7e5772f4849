"""What can be said about GPUs on any machine."""

from dataclasses import replace

import pytest
from graphopt_passes.targets.definitions.cuda import CUDA_DEFINITIONS

import graphopt
from graphopt.check.claim import Side
from graphopt.check.execute.context import Context
from graphopt.check.execute.writer import Writer
from graphopt.files.load import load
from graphopt.graph.shapes import Shapes
from graphopt.ort.devices import cuda_driver, is_device_fault
from graphopt.ort.session import LoadError
from graphopt.plugins.registry import load_registry
from tests.cuda_support import lowered, parse_cuda
from tests.gpu.kernel_cases import KERNEL_CASES, by_definition
from tests.support import assert_same_outputs, normal, parse, random_feeds

RELU = "g (float[2] x) => (float[2] y) { y = Relu(x) }"
without_cuda = pytest.mark.skipif(cuda_driver() is not None, reason="this machine has CUDA")


@pytest.mark.parametrize("model", KERNEL_CASES)
def test_a_definition_agrees_with_a_spelling_of_its_own(model):
    assert_same_outputs(lowered(model), by_definition(model), random_feeds(model))


def test_every_definition_has_a_case():
    tested = {case.values[0].graph.node[0].op_type for case in KERNEL_CASES}
    assert tested == {known.op_type for known in CUDA_DEFINITIONS}


def test_no_definition_vouches_for_a_node_that_the_kernel_refuses():
    model = parse_cuda(
        """g (float[1,2,2,6] x) => (float[1,2,2,6] y) {
            y = com.microsoft.GroupNorm <groups = 2, activation = 0> (x, k, k)
        }""",
        k=normal(6),
    )
    comparison = graphopt.verify(model, model, provider="cpu")
    assert comparison.verdict == "unchecked"
    assert "6 channels in 2 groups" in comparison.reason


def test_the_weight_of_nhwc_conv_reaches_the_runtime_as_an_initializer():
    graph = "g (float[1,4,4,64] x) => (y) { y = com.microsoft.NhwcConv(x, w) }"
    as_on_cuda = [replace(each, providers=("cpu",)) for each in load_registry().definitions]
    model, context = load(parse_cuda(graph, w=normal(64, 3, 3, 64))), Context("cpu", 0, as_on_cuda)
    program = Writer(Side.whole(model, Shapes(model)), context).program()
    assert [weight.shape for weight in program.constants.values()] == [(64 * 3 * 3 * 64 * 4,)]
    # With that data the model loads as far as the search for a kernel, and without it not.
    for given, reaches_kernel in ((program, True), (replace(program, constants={}), False)):
        with pytest.raises(LoadError) as refusal:
            context.run(given, context.backend(), [])
        assert ("NOT_IMPLEMENTED" in str(refusal.value)) == reaches_kernel


@without_cuda
def test_a_named_provider_that_does_not_run_is_exit_3_with_what_to_install():
    with pytest.raises(graphopt.UncheckedError, match=r"driver.*\[cuda\]") as refusal:
        graphopt.optimize(parse(RELU), provider="cuda")
    assert refusal.value.exit_code == 3


@without_cuda
def test_auto_says_that_it_used_the_cpu():
    report = graphopt.optimize(parse(RELU)).report
    assert (report.provider, report.model_check.placement) == ("cpu", None)
    assert any("ran on the CPU" in note for note in report.notes)


@pytest.mark.parametrize(
    ("message", "is_fault"),
    [
        ("CUDA failure 700: an illegal memory access was encountered", True),
        ("CUDNN failure 4000: CUDNN_STATUS_INTERNAL_ERROR", True),
        ("CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED", True),
        ("numbers_storage_buffers_ <= limits_.maxStorageBuffersPerShaderStage was false", True),
        ("GroupNorm in CUDA does not support the input: n=1", False),
        ("Attempting to broadcast an axis by a dimension other than 1", False),
    ],
)
def test_faults_of_the_device_are_told_from_those_of_the_model(message, is_fault):
    assert is_device_fault(message) == is_fault
