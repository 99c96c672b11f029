"""`Linear`, `Embedding`, `Flatten` and `Dropout`. tests/autograd/test_elementwise.py covers the activations."""

import copy
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import nn
from tests.autograd.helpers import SEEDS, make_inputs
from tests.helpers import assert_same_state, fit_model, make_leaf


@pytest.mark.parametrize("shape", [(4,), (2, 5, 4)])
def test_linear_maps_last_axis(shape, rng):
    layer = nn.Linear(4, 3, dtype=np.float64)
    x = rng.normal(size=shape)
    assert_allclose(layer(x).data, x @ layer.weight.data.T + layer.bias.data)


@pytest.mark.slow
@given(row_count=st.integers(2, 5), width=st.integers(1, 5), seed=SEEDS)
def test_linear_derivatives_match_finite_differences(row_count, width, seed):
    layer = nn.Linear(width, width, dtype=np.float64)

    def run_layer(x, weight, bias):
        layer.weight = weight
        layer.bias = bias
        return layer(x)

    inputs = make_inputs(seed, (row_count, width), layer.weight.shape, (width,))
    assert mg.gradcheck(run_layer, *inputs, order=2, rtol=1e-4)


@pytest.mark.parametrize(
    ("function", "error_type", "message"),
    [
        (lambda: nn.Linear(2.5, 2), ValueError, "in_features"),
        (lambda: nn.Dropout(-0.1), ValueError, r"\[0, 1\]"),
        (lambda: nn.Embedding(3, 2)([3]), IndexError, "from 0 to 2, got 3"),
        (lambda: nn.Embedding(3, 2)(np.array([-1])), IndexError, "got -1"),
        (lambda: nn.Embedding(3, 2)(np.ones(2)), TypeError, "must hold integers"),
        (lambda: nn.Flatten()(np.ones(2)), ValueError, r"\(rows, \.\.\.\)"),
    ],
)
def test_layer_rejects_invalid_argument(function, error_type, message):
    with pytest.raises(error_type, match=message):
        function()


def test_embedding_trains_on_uint8_indices():
    X = np.random.default_rng(0).integers(200, 256, size=(300, 2), dtype=np.uint8)
    models = [nn.Sequential(nn.Embedding(256, 4, seed=0), nn.Flatten(), nn.Linear(8, 2, seed=0)) for _ in range(2)]
    for model, compile_option in zip(models, (None, False), strict=True):
        assert fit_model(model, (X, X[:, 0] % 2), epochs=20, compile=compile_option).compiled == (
            compile_option is None
        )
    assert_same_state(*models)
    assert (model.predict(X).argmax(axis=1) == X[:, 0] % 2).all()
    assert_array_equal(model(X.tolist()).data, model.predict(X))


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_dropout_masks_are_independent_bernoulli_samples(p):
    layer = nn.Dropout(p)
    x = make_leaf(np.ones((500, 401)))
    first_output = layer(x)
    second_output = layer(x)
    first_output.sum().backward()
    assert_allclose(np.unique(first_output.data), [0, 1 / (1 - p)])
    assert_array_equal(x.grad, first_output.data)
    drop_mask = first_output.data == 0
    assert drop_mask.mean() == pytest.approx(p, abs=4 * np.sqrt(p * (1 - p) / x.size))
    for other_mask in (np.roll(drop_mask, 1, 0), np.roll(drop_mask, 1, 1), second_output.data == 0):
        assert abs(np.corrcoef(drop_mask.ravel(), other_mask.ravel())[0, 1]) < 4 / np.sqrt(x.size)


def test_dropout_handles_eval_mode_and_extreme_probabilities():
    x = np.ones(100)
    assert (nn.Dropout(0.5).eval()(x).data == 1).all()
    assert (nn.Dropout(0)(x).data == 1).all()
    assert (nn.Dropout(1)(x).data == 0).all()


def copy_from_original(layer):
    return [layer, *(copy.deepcopy(layer) for _ in range(3))]


def copy_from_previous_copy(layer):
    return list(itertools.accumulate(range(3), lambda previous, _: copy.deepcopy(previous), initial=layer))


@pytest.mark.parametrize("make_copies", [copy_from_original, copy_from_previous_copy])
def test_deep_copies_of_dropout_sample_independent_masks(make_copies):
    model = nn.Sequential(*make_copies(nn.Sequential(nn.Dropout(0.5, seed=0))))
    nonzero_fraction = (model(np.ones((100, 100))).data != 0).mean()
    assert nonzero_fraction == pytest.approx(0.5**4, abs=0.01)


def test_deep_copy_of_dropout_is_reproducible_and_preserves_original_masks():
    x = np.ones((10, 10))
    first_layer, second_layer, control_layer = (nn.Dropout(0.5, seed=0) for _ in range(3))
    assert_array_equal(copy.deepcopy(first_layer)(x).data, copy.deepcopy(second_layer)(x).data)
    assert_array_equal(first_layer(x).data, control_layer(x).data)
