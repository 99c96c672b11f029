"""The Poisson loss of log-link members."""

import numpy as np
import pytest
from scipy import stats

import minigrad as mg
from minigrad.tabular.training.losses import poisson_loss


def test_poisson_loss_equals_negative_log_likelihood_up_to_constant(rng):
    y = rng.poisson(2, 9).astype(float)
    sample_weights = rng.random(9)
    losses = [poisson_loss(mg.tensor(np.full((9, 1), z)), y, sample_weights).item() for z in (0.2, 1.5)]
    expected = [-np.mean(sample_weights * stats.poisson.logpmf(y, np.exp(z))) for z in (0.2, 1.5)]
    assert np.diff(losses) == pytest.approx(np.diff(expected))


def test_poisson_loss_gradient_is_finite_for_large_output():
    """A network with many inputs can have such outputs at initialization."""
    z = mg.tensor([[500]], requires_grad=True, dtype=np.float32)
    poisson_loss(z, np.zeros(1, "f")).backward()
    assert z.grad == pytest.approx(np.exp(10))
