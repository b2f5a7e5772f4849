import numpy as np
import onnx
from hypothesis import assume, given, settings

import graphopt
from tests.graph.shapes.facts_in_runs import runs, session
from tests.graph.shapes.generated import SIZES, feeds_at, models


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(models())
def test_generated_shape_arithmetic(before):
    samples = list(runs(before, map(feeds_at, SIZES)))
    assume(samples)
    result = graphopt.optimize(before)

    assert not result.report.problems
    assert [record for record in result.report.rewrites if record.verdict != "verified"] == []
    onnx.checker.check_model(result.model)
    after = session(result.model)
    for observer, arrays in samples:
        graph = observer.model.graph
        outputs = after.run(None, {value.name: arrays[value] for value in graph.inputs})
        for value, actual in zip(graph.outputs, outputs, strict=True):
            np.testing.assert_allclose(actual, arrays[value], atol=1e-5, strict=True)
    assert graphopt.optimize(result.model).report.rewrites == []
