"""Loss functions, and the validation of their targets and sample weights."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from minigrad.arrays import FLOAT64, INT64, Array, Shape
from minigrad.autograd.elementwise import define_op, exp, log1p, maximum, minimum, multiply_no_nan, sigmoid
from minigrad.autograd.ops import Take
from minigrad.autograd.tape import Fused
from minigrad.autograd.tensor import Operand, Tensor, as_float_tensor, as_tensor, get_array
from minigrad.kernels.range_check import check_range
from minigrad.kernels.scalar_math import HALF, ONE, ZERO
from minigrad.kernels.softmax import CrossEntropyKernels
from minigrad.runtime.launch import is_reference_mode
from minigrad.validation import FRACTION, POSITIVE

type SampleWeight = Operand | None

_VALIDATION_CHUNK_ELEMENTS = 2**16


def cross_entropy(
    prediction: Operand,
    target: Operand,
    sample_weight: SampleWeight = None,
    *,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """Return the cross-entropy loss for classification, −log softmax(logits)[label].

    To set an option for `fit`, wrap the loss in `functools.partial`.

    Args:
        prediction: Logits, the raw scores before softmax, of shape `(rows, classes)`.
        target: Class indices from 0, of shape `(rows,)`.
        sample_weight: A non-negative weight per row, which multiplies that row's loss.
        label_smoothing: The fraction of the target probability that is spread uniformly over all classes.
        reduction: `"mean"` or `"sum"` of the weighted losses, or `"none"` to return one per row.
    """
    logits = as_float_tensor(prediction)
    target_array = get_array(target)
    labels = as_tensor(target_array, FLOAT64 if target_array.dtype.kind == "f" else INT64)
    if logits.ndim != 2 or labels.shape != logits.shape[:1]:
        raise ValueError(
            "cross_entropy requires logits of shape (rows, classes) and labels of shape (rows,), "
            f"got {logits.shape} and {labels.shape}"
        )
    if type(label_smoothing) is not float or label_smoothing != 0:  # the default needs no validation
        label_smoothing = FRACTION.check("label_smoothing", label_smoothing)
    losses = CrossEntropy(label_smoothing).apply(logits, labels)
    return _reduce_losses(losses, sample_weight, reduction)


@dataclass(eq=False)
class CrossEntropy(CrossEntropyKernels, Fused):
    """The op behind `cross_entropy`, which returns one loss per row."""

    smoothing: float

    def compose(self, logits: Tensor, labels: Tensor) -> Tensor:
        row_count, class_count = logits.shape
        if is_reference_mode():  # the forward kernel rejects invalid labels, and gives NaN for an infinite maximum
            self.check_labels(get_array(labels), class_count)
            logits = logits - logits.max(axis=1, keepdims=True).detach()
        log_probabilities = logits.log_softmax()
        flat_indices = as_tensor(np.arange(row_count) * class_count, INT64) + labels.astype(INT64)
        label_term = Take().apply(log_probabilities.reshape(-1), flat_indices)  # log_probabilities[i, labels[i]]
        uniform_term = log_probabilities.mean(axis=1)
        return -multiply_no_nan(1 - self.smoothing, label_term) - multiply_no_nan(self.smoothing, uniform_term)

    @staticmethod
    def check_labels(labels: Array, class_count: int) -> None:
        check_labels(labels, class_count)


def binary_cross_entropy_with_logits(
    prediction: Operand, target: Operand, sample_weight: SampleWeight = None, *, reduction: str = "mean"
) -> Tensor:
    """Return the logistic loss, −t·log σ(z) − (1 − t)·log(1 − σ(z)).

    Args:
        prediction: The logits z, the raw scores before the sigmoid.
        target: The probabilities t, from 0 to 1, with the shape of `prediction`. `(N,)` also matches `(N, 1)`.
        sample_weight: A non-negative weight per row, which multiplies that row's losses.
        reduction: `"mean"` or `"sum"` of the weighted losses, or `"none"` to return one per element.
    """
    prediction, target = _match_shapes(prediction, target)
    check_range(get_array(target), 0, 1, check_probabilities)
    return _reduce_losses(logistic_loss(prediction, target), sample_weight, reduction)


def mse_loss(
    prediction: Operand, target: Operand, sample_weight: SampleWeight = None, *, reduction: str = "mean"
) -> Tensor:
    """Return the mean squared error, (prediction − target)².

    Args:
        prediction: The model's output.
        target: The true values, with the shape of `prediction`. `(N,)` also matches `(N, 1)`.
        sample_weight: A non-negative weight per row, which multiplies that row's losses.
        reduction: `"mean"` or `"sum"` of the weighted losses, or `"none"` to return one per element.
    """
    prediction, target = _match_shapes(prediction, target)
    return _reduce_losses(square(prediction - target), sample_weight, reduction)


def l1_loss(
    prediction: Operand, target: Operand, sample_weight: SampleWeight = None, *, reduction: str = "mean"
) -> Tensor:
    """Return the mean absolute error, |prediction − target|.

    Args:
        prediction: The model's output.
        target: The true values, with the shape of `prediction`. `(N,)` also matches `(N, 1)`.
        sample_weight: A non-negative weight per row, which multiplies that row's losses.
        reduction: `"mean"` or `"sum"` of the weighted losses, or `"none"` to return one per element.
    """
    prediction, target = _match_shapes(prediction, target)
    return _reduce_losses((prediction - target).abs(), sample_weight, reduction)


def huber_loss(
    prediction: Operand,
    target: Operand,
    sample_weight: SampleWeight = None,
    *,
    delta: float = 1.0,
    reduction: str = "mean",
) -> Tensor:
    """Return the Huber loss, which is half the squared error up to `delta`, and linear beyond it.

    Args:
        prediction: The model's output.
        target: The true values, with the shape of `prediction`. `(N,)` also matches `(N, 1)`.
        sample_weight: A non-negative weight per row, which multiplies that row's losses.
        delta: The absolute error at which the loss becomes linear. It limits the gradient of an outlier.
        reduction: `"mean"` or `"sum"` of the weighted losses, or `"none"` to return one per element.
    """
    prediction, target = _match_shapes(prediction, target)
    losses = huber(prediction - target, POSITIVE.check("delta", delta))
    return _reduce_losses(losses, sample_weight, reduction)


square = define_op("Square", lambda error: error * error, lambda error, y: error + error)
huber = define_op(
    "Huber",
    lambda error, delta: delta * (abs(error) - HALF * delta) if abs(error) > delta else HALF * error * error,
    lambda error, y, delta: minimum(maximum(error, -delta, ONE), delta, ONE),
)
logistic_loss = define_op(
    "LogisticLoss",
    lambda z, t: multiply_no_nan(ONE - t if z > ZERO else -t, z) + log1p(exp(-abs(z))),  # exp(−|z|) cannot overflow
    lambda z, t, y: sigmoid(z) - t,
    lambda z, t, y: -z,
)


def _match_shapes(prediction: Operand, target: Operand) -> tuple[Tensor, Tensor]:
    prediction = as_float_tensor(prediction)
    target = as_tensor(target, prediction.dtype)
    if target.ndim == 1 and prediction.shape == (len(target), 1):
        return prediction, target.reshape(prediction.shape)
    if prediction.shape != target.shape:
        raise ValueError(f"the prediction has shape {prediction.shape} but the target has shape {target.shape}")
    return prediction, target


def _reduce_losses(losses: Tensor, sample_weight: SampleWeight, reduction: str) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if losses.size == 0 and reduction == "mean":
        raise ValueError(f"a loss requires at least one row, got shape {losses.shape}")
    if sample_weight is not None:
        weights = as_tensor(sample_weight, losses.dtype)
        check_weight_shape(weights.shape, len(losses) if losses.ndim else 1)
        check_range(get_array(weights), 0, sys.float_info.max, check_weights)
        if losses.ndim > 1:
            weights = weights.reshape(weights.shape + (1,) * (losses.ndim - 1))
        losses = losses * weights
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


# `fit` also applies these checks to the entire dataset, before it starts.


def check_elements(name: str, values: Array, is_valid: Callable[[Array], Array], requirement: str) -> None:
    """Raise a `ValueError` that names the first invalid element of `values`. Chunking keeps the memory constant."""
    values = np.atleast_1d(values)
    rows_per_chunk = max(1, _VALIDATION_CHUNK_ELEMENTS * len(values) // max(1, values.size))
    for start in range(0, len(values), rows_per_chunk):
        valid_mask = is_valid(values[start : start + rows_per_chunk])
        if valid_mask.all():
            continue
        row_offset, *columns = np.argwhere(~valid_mask)[0].tolist()
        row = start + row_offset
        location = f"row {row}, column {', '.join(map(str, columns))}" if columns else f"row {row}"
        raise ValueError(f"{name} must {requirement}, got {values[(row, *columns)]} in {location}") from None


def check_labels(labels: Array, class_count: int, name: str = "target") -> None:
    """Raise `ValueError` unless every label is an integer in [0, class_count)."""

    def is_valid_label(chunk: Array) -> Array:
        is_in_range = (chunk >= 0) & (chunk < class_count)
        return is_in_range & (chunk == np.floor(chunk)) if chunk.dtype.kind == "f" else is_in_range

    requirement = f"hold integer labels from 0 to {class_count - 1}, for {class_count} classes"
    check_elements(name, labels, is_valid_label, requirement)


def check_probabilities(target: Array, name: str = "target") -> None:
    """Raise `ValueError` unless every element of `target` is in [0, 1]."""
    check_elements(name, target, lambda chunk: (chunk >= 0) & (chunk <= 1), "lie between 0 and 1")


def check_weights(weights: Array) -> None:
    """Raise `ValueError` unless every sample weight is finite and non-negative."""
    check_elements(
        "sample_weight", weights, lambda chunk: (chunk >= 0) & np.isfinite(chunk), "be finite and not negative"
    )


def check_weight_shape(shape: Shape, row_count: int) -> None:
    """Raise `ValueError` unless `shape`, the shape of the sample weights, is `(row_count,)`."""
    if shape != (row_count,):
        raise ValueError(f"sample_weight must have one number per row, shape ({row_count},), got {shape}")
