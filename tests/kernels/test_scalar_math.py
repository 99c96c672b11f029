"""The float32 polynomial approximations, compared with float64 references."""

import numpy as np
import pytest
from scipy import special

import minigrad as mg
from minigrad import nn

# Every 997th float32 of either sign, including subnormals, followed by special values and the limits of exp.
POSITIVE_VALUES = np.arange(0, 0x7F800000, 997, dtype=np.uint32).view(np.float32)
SPECIAL_VALUES = np.float32([np.inf, -np.inf, np.nan, 88.72283, 88.72284, -103.97, -103.98])
X = np.concatenate([POSITIVE_VALUES, -POSITIVE_VALUES, SPECIAL_VALUES])
EPS = np.finfo(np.float32).eps
SMALLEST_SUBNORMAL = np.finfo(np.float32).smallest_subnormal


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "reference", "max_ulps", "atol"),
    [
        (mg.Tensor.exp, np.exp, 1.5, SMALLEST_SUBNORMAL),
        (mg.Tensor.log, np.log, 2, 0),
        (mg.Tensor.log1p, np.log1p, 3, SMALLEST_SUBNORMAL),
        (mg.Tensor.softplus, lambda x: np.logaddexp(0, x), 3, SMALLEST_SUBNORMAL),
        (mg.Tensor.tanh, np.tanh, 3, SMALLEST_SUBNORMAL),
        (mg.Tensor.sigmoid, special.expit, 3, 1e-38),
    ],
)
def test_approximation_is_accurate_across_float32_range(function, reference, max_ulps, atol):
    with np.errstate(all="ignore"):
        expected = reference(X.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(function(mg.tensor(X)).data, expected, rtol=max_ulps * EPS, atol=atol)


def test_gelu_is_accurate_in_tails():
    x = X[np.abs(X) < 12].astype(np.float64)
    expected = x * special.ndtr(x)
    error = np.abs(nn.GELU()(x.astype(np.float32)).data - expected)
    # Rounding x² alone causes an error of x²/2 ulps in exp(−x²/2).
    assert (error <= (5 + x * x / 2) * EPS * np.abs(expected) + SMALLEST_SUBNORMAL).all()
