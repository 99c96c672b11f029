"""Loss functions: values, derivatives, sample weights and validation of targets."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import minigrad as mg
from minigrad import nn
from tests.autograd.helpers import SEEDS, assert_op_matches, make_inputs
from tests.helpers import make_leaf

ELEMENTWISE_LOSSES = [nn.mse_loss, nn.l1_loss, nn.huber_loss, nn.binary_cross_entropy_with_logits]


@pytest.mark.slow
@pytest.mark.parametrize("loss", ELEMENTWISE_LOSSES)
@given(shape=hnp.array_shapes(max_side=4), seed=SEEDS)
def test_elementwise_loss_derivatives_match_finite_differences(loss, shape, seed):
    prediction, target, weights = make_inputs(seed, shape, shape, shape[:1])
    assert mg.gradcheck(lambda p, t, w: loss(p, t.sigmoid(), w.abs()), prediction, target, weights, order=2)


@pytest.mark.parametrize("loss", ELEMENTWISE_LOSSES)
def test_column_prediction_pairs_with_vector_target(loss):
    column = np.array([[1.0], [2.0], [3.0]])
    target = np.array([0, 0.5, 1])
    assert loss(column, target).item() == loss(column[:, 0], target).item()


def test_mse_loss_is_zero_for_column_equal_to_target():
    assert nn.mse_loss([[1], [2], [3]], [1, 2, 3]).item() == 0


@pytest.mark.parametrize("loss", ELEMENTWISE_LOSSES)
@pytest.mark.parametrize("shape", [(1, 3), (3, 2), (2,), ()])
def test_shape_mismatch_error_names_both_shapes(loss, shape):
    with pytest.raises(ValueError, match=r"\(3, 1\)") as exc_info:
        loss(np.ones((3, 1)), np.ones(shape))
    assert str(shape) in str(exc_info.value)


def test_sample_weight_scales_rows_without_normalization():
    assert nn.mse_loss([[1, 1], [2, 2]], np.zeros((2, 2)), sample_weight=[10, 1]).item() == (20 + 8) / 4


@pytest.mark.parametrize("weights", [[1], [[1], [1]], [1, -1], [1, np.nan]])
def test_invalid_sample_weight_raises(weights):
    with pytest.raises(ValueError, match="sample_weight must"):
        nn.mse_loss([1, 2], [1, 2], weights)


@pytest.mark.parametrize("loss", [*ELEMENTWISE_LOSSES, nn.cross_entropy])
def test_loss_reductions_are_consistent(loss, rng):
    prediction = rng.normal(size=(4, 3))
    weights = np.arange(4.0)
    target = np.array([0, 2, 1, 1]) if loss is nn.cross_entropy else rng.random((4, 3))
    losses = loss(prediction, target, weights, reduction="none").data
    assert losses.shape == target.shape
    expected_row_losses = [weights[i] * loss(prediction[[i]], target[[i]]).item() for i in range(4)]
    assert_allclose(losses.reshape(4, -1).mean(1), expected_row_losses)
    assert loss(prediction, target, weights, reduction="sum").item() == pytest.approx(losses.sum())


def test_unknown_reduction_raises():
    with pytest.raises(ValueError, match="reduction"):
        nn.mse_loss([1], [1], reduction="avg")


@pytest.mark.slow
@given(row_count=st.integers(1, 5), class_count=st.integers(1, 20), smoothing=st.sampled_from([0, 0.2, 1]), seed=SEEDS)
def test_cross_entropy_matches_scipy(row_count, class_count, smoothing, seed):
    labels = np.random.default_rng(seed).integers(class_count, size=row_count)
    target = (1 - smoothing) * np.eye(class_count)[labels] + smoothing / class_count
    assert_op_matches(
        lambda logits: nn.cross_entropy(logits, labels, label_smoothing=smoothing),
        lambda logits: -(target * special.log_softmax(logits, 1)).sum(1).mean(),
        *make_inputs(seed, (row_count, class_count)),
    )


@pytest.mark.parametrize("label", [-1, 3, 1.5, np.nan])
def test_cross_entropy_error_names_invalid_label(label):
    with pytest.raises(ValueError, match=rf"0 to 2.*got {label}.* in row 1"):
        nn.cross_entropy(np.zeros((2, 3)), [0, label])


def test_cross_entropy_rejects_one_hot_labels():
    with pytest.raises(ValueError, match=r"got \(3, 3\) and \(3, 3\)"):
        nn.cross_entropy(np.zeros((3, 3)), np.eye(3))


def test_binary_cross_entropy_rejects_negative_target():
    with pytest.raises(ValueError, match="between 0 and 1, got -1"):
        nn.binary_cross_entropy_with_logits([0, 0], [1, -1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_loss_is_finite_for_large_logits(dtype):
    logits = make_leaf([[1e4, -1e4], [1e4, -1e4]], dtype)
    loss = nn.cross_entropy(logits, [0, 1])
    loss.backward()
    assert loss.item() == 1e4
    assert_array_equal(logits.grad, [[0, 0], [0.5, -0.5]])

    logits = make_leaf([1e4, -1e4, 1e4, -1e4], dtype)
    loss = nn.binary_cross_entropy_with_logits(logits, [1, 0, 0, 1])
    loss.backward()
    assert loss.item() == 5e3
    assert_array_equal(logits.grad, [0, 0, 0.25, -0.25])


def test_negative_infinite_logit_masks_class():
    logits = make_leaf([[0, 0, -np.inf]])
    loss = nn.cross_entropy(logits, [0])
    loss.backward()
    assert loss.item() == pytest.approx(np.log(2))
    assert_array_equal(logits.grad, [[-0.5, 0.5, 0]])


@pytest.mark.parametrize("column", range(3))
def test_cross_entropy_propagates_nan_logit(column):
    logits = np.zeros((1, 3))
    logits[0, column] = np.nan
    assert np.isnan(nn.cross_entropy(logits, [0]).item())
