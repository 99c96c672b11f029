"""`MLP`: seeding, initialization and argument validation."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.nn.mlp import ACTIVATIONS
from tests.helpers import assert_same_state, make_leaf


def test_seed_and_manual_seed_determine_initial_weights():
    assert_same_state(nn.MLP([4, 3], seed=1), nn.MLP([4, 3], seed=1))
    mg.manual_seed(5)
    first_model = nn.MLP([4, 3])
    second_model = nn.MLP([4, 3])
    mg.manual_seed(5)
    assert_same_state(nn.MLP([4, 3]), first_model)
    assert (first_model[0].weight.data != second_model[0].weight.data).all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_initialization_preserves_activation_and_gradient_scale(activation, rng):
    x = make_leaf(rng.normal(size=(64, 128)), np.float32)
    y = nn.MLP([128] * 9, activation, seed=0)(x)
    y.backward(rng.normal(size=y.shape))
    assert 0.01 < y.data.std(axis=0).mean() < 3
    assert 0.01 < x.grad.std() < 3


@pytest.mark.parametrize(
    ("build_model", "message"),
    [
        (lambda: nn.MLP([4]), "sizes"),
        (lambda: nn.MLP([4, 0, 2]), "sizes.*got 0"),
        (lambda: nn.MLP([4, 2], activation="rleu"), "relu.*got 'rleu'"),
        (lambda: nn.MLP([4, 2], norm="group"), "batch, layer"),
        (lambda: nn.MLP([4, 2], dropout=1), r"\[0, 1\), got 1"),
        (lambda: nn.MLP([4, 2], dtype=np.int32), "float32 or float64"),
    ],
)
def test_mlp_rejects_invalid_argument(build_model, message):
    with pytest.raises(ValueError, match=message):
        build_model()
