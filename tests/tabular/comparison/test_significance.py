"""The paired t-test of `compare`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from minigrad.tabular.comparison.significance import compute_p_value, compute_t_tail_probability


@pytest.mark.slow
@given(st.floats(0, 30), st.floats(1, 500))
def test_t_tail_probability_matches_scipy(t, degrees_of_freedom):
    expected = 2 * stats.t.sf(t, degrees_of_freedom)
    assert compute_t_tail_probability(t, degrees_of_freedom) == pytest.approx(expected, rel=1e-3, abs=1e-12)


@pytest.mark.slow
def test_p_value_has_low_false_positive_rate_and_high_power(rng):
    for seed_std, row_std in [(1, 0), (0, 5), (1, 5)]:
        noise_samples = [seed_std * rng.normal(size=(5, 1)) + row_std * rng.normal(size=60) for _ in range(200)]
        assert np.mean([compute_p_value(noise) < 0.05 for noise in noise_samples]) < 0.1
        assert np.mean([compute_p_value(noise + 4) < 0.05 for noise in noise_samples]) > 0.9
