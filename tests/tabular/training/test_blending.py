"""Blend weights, compared with SciPy's non-negative least squares."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

from minigrad.tabular.training.blending import fit_regression_blend
from tests.tabular.helpers import compute_rms


@given(seed=st.integers(0, 999), max_exponent=st.integers(0, 5))
def test_regression_blend_matches_nnls_error(seed, max_exponent):
    rng = np.random.default_rng(seed)
    errors = rng.normal(size=(4, 2000)) * 10 ** rng.uniform(-0.5, max_exponent, (4, 1)) + rng.normal(size=2000)
    weights = fit_regression_blend(errors, np.zeros(2000), np.ones(2000))
    # The NNLS solution is optimal up to a constant factor, so it is normalized to sum to 1.
    nnls_weights, _ = optimize.nnls(np.vstack([errors.T, np.ones(4)]), np.append(np.zeros(2000), 1))
    assert weights.sum() == pytest.approx(1)
    assert compute_rms(weights @ errors) < 1.04 * compute_rms(nnls_weights / nnls_weights.sum() @ errors)
