import onnx
import pytest
from graphopt_passes.targets import TARGETS

from tests import generated, support


def test_generated_models_are_valid_and_run_on_their_samples():
    def runs(example):
        onnx.checker.check_model(example.model, full_check=True)
        for sample in example.samples:
            outputs = support.run(example.model, sample)
            ranks = [len(value.type.tensor_type.shape.dim) for value in example.model.graph.output]
            assert [output.ndim for output in outputs] == ranks

    generated.for_examples(runs, count=60, start=0, dtypes=["float32", "float16"])


@pytest.mark.parametrize(("start", "target"), list(enumerate(t.name for t in TARGETS)))
def test_generated_models_survive_every_target(start, target):
    generated.for_examples(lambda example: generated.check(example, target), count=6, start=start)
