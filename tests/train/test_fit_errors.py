"""For an invalid argument, `fit` raises an error that names the cause, and modifies nothing."""

import numpy as np
import pytest

from minigrad import nn, optim
from tests.helpers import assert_same_state, fit_model, make_blobs, make_small_mlp

X, y = make_blobs()


def replace_element(array, index, value):
    """Return a float64 copy of `array` with `value` at `index`."""
    array = array.astype(np.float64)
    array[index] = value
    return array


INVALID_ARGUMENTS = [
    ({"data": (replace_element(X, (49, 2), np.nan), y)}, "X must be finite.*nan in row 49, column 2"),
    ({"data": (replace_element(X, (7, 0), 1e39), y)}, "X must be finite in float32.*row 7, column 0"),
    ({"data": (X, replace_element(y, 48, np.inf))}, "y must be finite.*inf in row 48"),
    ({"data": (X, replace_element(y, 49, -1))}, "0 to 2.*got -1.0 in row 49"),
    ({"data": (X, replace_element(y, 49, 1.5))}, "got 1.5 in row 49"),
    ({"data": (X, y + 1)}, "3 classes, got 3"),
    ({"data": (X, y.astype(str))}, "y must hold real numbers"),
    ({"data": (X, y[:-1])}, r"\(50, 4\) and \(49,\)"),
    ({"data": (X[:0], y[:0])}, "no rows"),
    ({"data": (X[:, :3], y)}, r"\(rows, 4\), got \(\d+, 3\)"),
    ({"data": (X[:, 0], y), "batch_size": 4}, r"\(rows, 4\), got \(50,\).*reshape"),
    ({"loss": nn.mse_loss}, r"\(16, 3\).*\(16,\)"),
    ({"loss": nn.binary_cross_entropy_with_logits, "data": (X, X[:, :3])}, "y must lie between 0 and 1"),
    ({"validation": (X[:, :3], y)}, r"validation X has shape \(50, 3\)"),
    ({"validation": (X, y + 1)}, "validation y must hold integer labels"),
    ({"validation": (replace_element(X, (3, 1), np.nan), y)}, "validation X.*row 3, column 1"),
    ({"validation": X}, "validation must be a pair"),
    ({"sample_weight": np.ones(49)}, r"\(50,\), got \(49,\)"),
    ({"sample_weight": np.zeros(50)}, "all zeros"),
    ({"sample_weight": replace_element(np.ones(50), 5, -1)}, "not negative, got -1.0 in row 5"),
    ({"patience": 2}, "patience requires validation"),
    ({"epochs": -1}, "epochs"),
    ({"epochs": 2.5}, "epochs"),
    ({"batch_size": 0}, "batch_size"),
    ({"batch_size": 1}, "at least 2 rows"),
    ({"clip_norm": 0}, "clip_norm"),
    ({"seed": -1}, "seed"),
    ({"shuffle": "no"}, "shuffle"),
    ({"shuffle": 2}, "shuffle"),
    ({"compile": "yes"}, "compile"),
    ({"optimizer": optim.SGD(make_small_mlp().parameters())}, "none of this model's parameters"),
]


@pytest.mark.parametrize(("options", "message"), INVALID_ARGUMENTS)
def test_fit_rejects_invalid_value_without_side_effects(options, message, compile):
    model, reference_model = (make_small_mlp(norm="batch", dropout=0.1, dtype=np.float32) for _ in range(2))
    optimizer = optim.Adam(model.parameters())
    with pytest.raises(ValueError, match=message):
        fit_model(model, **{"optimizer": optimizer, "compile": compile, **options})
    assert_same_state(model, reference_model)
    assert_same_state(optimizer, optim.Adam(reference_model.parameters()))
    assert (model.training, model.epochs_trained) == (True, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": optim.Adam}, "optimizer must be an instance"),
        ({"loss": "mse"}, "must be functions"),
        ({"loss": lambda prediction, y: 1.0}, "loss must return a Tensor"),
    ],
)
def test_fit_rejects_argument_of_wrong_type(options, message):
    with pytest.raises(TypeError, match=message):
        fit_model(make_small_mlp(), **options)


def test_fit_rejects_non_scalar_loss(compile):
    with pytest.raises(ValueError, match="must return a scalar"):
        fit_model(make_small_mlp(), loss=lambda prediction, y: prediction * prediction, compile=compile)
