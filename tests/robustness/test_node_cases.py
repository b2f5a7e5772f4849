"""A slice of ONNX's node test cases. `python -m benchmarks.node_cases` runs them all."""

from collections import Counter

import pytest

from benchmarks import node_cases

STRIDE = 47
LARGEST_NODE_COUNT = 12


@pytest.fixture(scope="module")
def cases():
    return list(node_cases.collect())


def test_a_slice_gives_the_expected_outputs_as_it_is_and_with_constant_inputs(cases):
    small = [case for case in cases if len(case.model.graph.node) <= LARGEST_NODE_COUNT]
    outcomes = Counter()
    for case in small[::STRIDE]:
        for form in (case, node_cases.with_constant_inputs(case)):
            try:
                outcomes[node_cases.judge(form)] += 1
            except node_cases.Wrong as error:
                pytest.fail(f"{form.name}: {error}")
    assert outcomes[node_cases.EXPECTED] > outcomes.total() / 2
    assert outcomes[node_cases.UNRUNNABLE] > 0


def test_the_judge_notices_a_wrong_result(cases, monkeypatch):
    by_name = {case.name: case for case in cases}
    optimize = node_cases.graphopt.optimize
    monkeypatch.setattr(
        node_cases.graphopt, "optimize", lambda *_, **__: optimize(by_name["test_neg"].model)
    )
    with pytest.raises(node_cases.Wrong, match="outputs differ"):
        node_cases.judge(by_name["test_abs"])
