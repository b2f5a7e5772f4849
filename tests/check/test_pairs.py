"""Pairs of models that differ on purpose, and pairs that are rightly equal."""

import pytest

import graphopt
from tests.check.pairs import RIGHT, WITNESS, WRONG
from tests.support import propose


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_pair_is_rejected_on_its_witness(name):
    assert graphopt.verify(*WRONG[name], inputs=WITNESS[name]).verdict == "rejected"


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_pair_is_rejected_unaided(name):
    assert graphopt.verify(*WRONG[name]).verdict == "rejected"


# These differ only in an annotation, which is no part of a rewrite.
@pytest.mark.parametrize("name", [name for name in WRONG if not name.startswith("optimized_only")])
def test_a_wrong_rewrite_is_not_written(name, tmp_path):
    record, _ = propose(*WRONG[name], reproducers=tmp_path)
    assert (record.verdict, record.committed) == ("rejected", False)


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_pair_passes(name):
    comparison = graphopt.verify(*RIGHT[name])
    assert comparison, comparison.reason
    record, report = propose(*RIGHT[name])
    assert record.verdict == "verified", record.reason
    assert report.model_check, report.model_check.reason
