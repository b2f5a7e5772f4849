import pytest
from graphopt_passes import graphopt_passes
from graphopt_passes.targets import TARGETS

import graphopt
from tests.passes.fuse.formulas import HALF, given, model, op
from tests.support import operators


class Runtime:
    """A plugin that supplies a target whose Mish is single precision only, and has no Softplus."""

    @graphopt.hookimpl
    def graphopt_targets(self):
        def single_precision(rw, node):
            return None if rw.dtype(node.inputs[0]) == graphopt.DataType.FLOAT else "it is half"

        target = graphopt.Target(
            "small",
            passes=["fuse-activations"],
            opset=18,
            operators={"Mish": [single_precision]},
            avoids={"Softplus": "it has no Softplus"},
            notes={"Mish": "Mish needs firmware 2"},
        )
        return [target]


def for_small(y):
    return graphopt.optimize(model(y, opset=13), plugins=[Runtime()], target="small")


def mish(x):
    return x * op.Tanh(op.Softplus(x))


def test_a_target_raises_the_opset_and_adds_its_note():
    result = for_small(mish(given("x", "N")))
    assert operators(result.model) == {"Mish": 1}
    assert result.model.opset_import[0].version == 18
    assert "Mish needs firmware 2" in result.report.notes


@pytest.mark.parametrize(
    ("y", "reason"),
    [
        (mish(given("x", "N", dtype=HALF)), "it is half"),
        (op.Log(op.Exp(given("x", "N")) + 1.0), "it has no Softplus"),
    ],
)
def test_what_a_target_rules_out_is_kept_with_the_reason(y, reason):
    result = for_small(y)
    assert operators(result.model) == operators(model(y))
    (hint,) = result.report.hints
    assert f"kept for small ({reason})" in hint.message


def test_only_listed_operators_of_other_domains_are_written():
    target = graphopt.Target("some", operators={"com.microsoft::GroupNorm": []})
    assert target.writes("Gelu")
    assert target.writes("com.microsoft::GroupNorm")
    assert not target.writes("com.microsoft::Gelu")


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_built_in_targets_name_passes_that_exist(target):
    assert set(target.passes) <= {found.name for found in graphopt_passes()}
