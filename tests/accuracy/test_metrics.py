from dataclasses import replace

import numpy as np
import pytest

from graphopt.accuracy.metrics import SQNR_LIMIT, Accuracy, AccuracyMeter


def measured(*pairs):
    meter = AccuracyMeter(["y"])
    for expected, actual in pairs:
        meter.add([expected], [actual])
    return meter.outputs()[0]


def test_samples_are_pooled_by_power():
    loud, quiet = np.array([[30.0, 0.0]]), np.array([[0.0, 10.0], [0.0, 0.0]])
    output = measured((loud, loud), (quiet, quiet + np.array([[0, 0], [0, 1]])))
    assert output.sqnr == pytest.approx(30)
    assert output.cosine == pytest.approx((1000 / 1001) ** 0.5)
    assert output.agreement == pytest.approx(2 / 3)


def test_infinities_in_the_same_places_are_no_error():
    x = np.array([1.0, -np.inf, np.nan])
    assert measured((x, x)).sqnr == SQNR_LIMIT


@pytest.mark.parametrize("actual", [np.array([1.0, np.nan]), np.ones(3), [np.ones(2)]])
def test_what_cannot_be_compared_misses_any_budget(actual):
    assert replace(measured((np.ones(2), actual)), min_sqnr=-100).shortfall


def test_integers_have_an_agreement_and_no_sqnr():
    output = measured((np.array([1, 2, 3, 4]), np.array([1, 2, 3, 0])))
    assert (output.sqnr, output.agreement) == (None, 0.75)
    assert Accuracy(20, "inputs", 1, [output]).is_met


def test_sequences_are_measured_by_their_elements():
    assert measured(([np.ones(4)], [np.full(4, 1.1)])).sqnr == pytest.approx(20)
