import numpy as np
import pytest

from graphopt.run.spread import Speedup, paired_speedup


@pytest.mark.parametrize(("rounds", "low", "high"), [(6, 1, 6), (10, 2, 9), (100, 40, 61)])
def test_the_interval_is_that_of_the_sign_test_tables(rounds, low, high):
    speedup = paired_speedup(range(1, rounds + 1), [1] * rounds)
    assert speedup == Speedup((rounds + 1) / 2, low, high)


def test_drift_of_the_machine_cancels():
    drift = np.linspace(1, 3, 20)
    speedup = paired_speedup(1.1 * drift, drift)
    assert speedup.is_gain
    assert str(speedup) == "1.10x (1.10 to 1.10)"


def test_equal_models_are_rarely_told_apart():
    rng = np.random.default_rng(0)
    trials = [paired_speedup(*rng.lognormal(0, 0.3, (2, 30))) for _ in range(400)]
    assert sum(not speedup.within_noise for speedup in trials) <= 28


@pytest.mark.parametrize("speedup", [Speedup(1.01, 1.005, 1.015), Speedup(1.2, 0.9, 1.5)])
def test_a_small_or_unsure_difference_is_noise(speedup):
    assert "within noise" in str(speedup)
    assert not speedup.is_gain
