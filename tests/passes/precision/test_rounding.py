import numpy as np
from graphopt_passes.precision.compensation import damped_root
from graphopt_passes.precision.int8.rounding import round_for_inputs, round_to_nearest
from graphopt_passes.precision.int8.saturation import Levels
from graphopt_passes.precision.int8.statistics import Moments, Parts

from tests.support import normal

# Longer than one block of products.
LENGTH = 401
EXACT = normal(2, 6, LENGTH) * 20


def rounded(fitted, judged, biased=False):
    moments = Parts(Moments.of(fitted), Moments.of(judged))
    return round_for_inputs(EXACT, Levels(), np.ones((2, 6)), moments, np.ones((2, LENGTH)), biased)


def error(patches, result):
    correction = 0 if result.correction is None else result.correction.reshape(2, 1, 6)
    return np.std(patches @ (EXACT - result.levels).swapaxes(1, 2) - correction)


def test_compensation_lowers_the_error_on_correlated_inputs():
    fitted, judged, unseen = (normal(2, 300, 20, seed=s) @ normal(20, LENGTH) for s in range(3))
    result = rounded(fitted, judged)
    assert result.is_compensated
    assert error(unseen, result) < 0.5 * error(unseen, round_to_nearest(EXACT, Levels()))


def test_compensation_is_dropped_where_it_only_fits_the_samples():
    result = rounded(normal(2, 30, LENGTH), normal(2, 200, LENGTH))
    np.testing.assert_array_equal(result.levels, np.rint(EXACT))


def test_the_bias_takes_up_the_mean_error():
    fitted, judged, unseen = (5 + normal(2, 30, LENGTH, seed=seed) for seed in range(3))
    result = rounded(fitted, judged, biased=True)
    assert result.correction is not None
    assert error(unseen, result) < 0.3 * error(unseen, round_to_nearest(EXACT, Levels()))


def test_the_root_in_single_precision_is_that_of_lapack_even_with_equal_loud_features():
    inputs = np.random.default_rng(0).standard_normal((2, 100, 500), np.float32)
    inputs[..., :3] = inputs[..., :1] * 3000
    products = inputs.swapaxes(1, 2) @ inputs
    ridge = 0.01 * np.trace(products, axis1=1, axis2=2)[:, None, None] / 500 * np.eye(500)
    expected = np.linalg.cholesky(products + ridge, upper=True)
    np.testing.assert_allclose(np.triu(damped_root(products, 0.01)), expected, 1e-4, 1e-3)
