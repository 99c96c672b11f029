"""`explain.detect_nan`."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import explain, nn, optim
from tests.helpers import assert_same_state, fit_model, make_blobs, make_leaf, make_small_mlp


def test_detect_nan_reports_op_and_line_in_forward_pass():
    pattern = (
        r"first appeared in the forward pass of Log, called from .*test_nan_detection.py, line \d+: .* from -1 to 2"
    )
    with pytest.raises(FloatingPointError, match=pattern), explain.detect_nan():
        (mg.tensor([0, 3]) - 1).log().exp()
    assert np.isnan(mg.tensor(-1.0).log().item())  # detection ends with the block


def test_detect_nan_reports_op_and_first_inf_in_backward_pass():
    x = make_leaf([0.0, 0.0])
    pattern = (
        r"backward pass of Broadcast, called from .*test_nan_detection.py"
        r".* first inf came from the backward pass of Sqrt"
    )
    with explain.detect_nan():
        loss = ((x.sum() + np.zeros(2)).sqrt() * [1, -1]).sum()
        with pytest.raises(FloatingPointError, match=pattern):
            loss.backward()


def test_detect_nan_reports_input_that_already_contained_nan():
    model = make_small_mlp()
    model[2].weight.data[0, 0] = np.nan
    pattern = r"reached .* Affine.*input 2 already contained"
    with pytest.raises(FloatingPointError, match=pattern), explain.detect_nan():
        model(make_blobs()[0])


def test_detect_nan_ignores_inf_that_causes_no_nan():
    with explain.detect_nan():
        assert (1 / (1 + mg.tensor(1000.0).exp())).item() == 0


def test_fit_under_detect_nan_runs_eagerly_with_identical_result():
    model = make_small_mlp()
    reference_model = make_small_mlp()
    with explain.detect_nan():
        assert "detect_nan" in fit_model(model).eager_reason
        with pytest.raises(mg.CompileError, match="detect_nan"):
            fit_model(make_small_mlp(), compile=True)
    fit_model(reference_model)
    assert_same_state(model, reference_model)


def test_fit_under_detect_nan_reports_op_and_restores_model():
    model = make_small_mlp()
    X, _ = make_blobs()
    initial_state = model.state_dict()
    optimizer = optim.SGD(model.parameters(), lr=1)
    with pytest.raises(FloatingPointError, match="Sqrt"), explain.detect_nan():
        fit_model(model, (X, X[:, :3]), optimizer=optimizer, loss=lambda z, y: nn.mse_loss(z.sqrt(), y))
    assert_same_state(model, initial_state)
