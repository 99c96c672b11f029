"""The gradient norm in `clip_grad_norm` and `minimize` does not overflow."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad import optim
from tests.helpers import make_leaf


@pytest.mark.parametrize(("scale", "dtype"), [(1, np.float64), (1e160, np.float64), (1e37, np.float32)])
def test_clip_grad_norm_accepts_single_tensor_at_any_scale(scale, dtype):
    w = make_leaf([0, 0], dtype)
    w.grad = np.array([3, 4]) * scale
    assert optim.clip_grad_norm(w, 1.0) == pytest.approx(5 * scale)
    assert_allclose(w.grad, [0.6, 0.8], rtol=1e-6)


def test_minimize_reports_large_gradient_norm():
    assert "5e+160" in mg.minimize(lambda x: (x * [3e160, 4e160]).sum(), [0, 0], max_steps=0).message
