"""Fitting of the blend weights of the member configurations on their out-of-fold outputs."""

from collections.abc import Callable

import numpy as np

from minigrad import nn
from minigrad.arrays import Array
from minigrad.autograd.tensor import Tensor
from minigrad.optim.minimize import minimize

# The L2 penalty toward uniform weights. It is divided by the row count, so it matters only for small tables.
_REGULARIZATION_STRENGTH = 2.0
# A configuration with a smaller fraction of the total weight does not justify its inference time.
_MIN_WEIGHT_FRACTION = 0.04


def fit_regression_blend(outputs: Array, y: Array, sample_weights: Array) -> Array:
    """Return the blend weights, summing to 1, that minimize the squared error. `outputs` has shape (configs, rows)."""
    errors = outputs - y
    uniform_weight = 1 / len(outputs)
    gram_matrix = (errors * sample_weights) @ errors.T
    gram_matrix = gram_matrix / max(gram_matrix.trace(), 1e-300) + 1e-12

    def compute_objective(x: Tensor) -> Tensor:
        weights = x.softmax()
        log_error = (weights @ gram_matrix @ weights).log() / 2
        return log_error + _REGULARIZATION_STRENGTH / len(y) * ((weights - uniform_weight) ** 2).sum()

    # Inverse-variance weights are optimal if the errors are uncorrelated.
    initial_x = -np.log(gram_matrix.diagonal())
    solution = _minimize_objective(compute_objective, initial_x)
    return _prune_small_weights(Tensor(solution).softmax().data)


def fit_classification_blend(logits: Array, labels: Array, sample_weights: Array) -> tuple[Array, Array]:
    """Return the blend weights and the per-class logit offsets that minimize the log-loss.

    `logits` has shape (configs, rows, classes). The weights need not sum to 1: their sum is an inverse temperature,
    which calibrates the probabilities.
    """
    config_count, row_count, class_count = logits.shape
    flat_logits = Tensor.from_array(logits.reshape(config_count, -1))

    def compute_objective(x: Tensor) -> Tensor:
        weights = x[:config_count].exp()
        offsets = x[config_count:]
        blended_logits = (weights @ flat_logits).reshape(row_count, class_count) + offsets
        loss = nn.cross_entropy(blended_logits, labels, sample_weights)
        penalty = _REGULARIZATION_STRENGTH * ((weights - 1 / config_count) ** 2).sum() + (offsets**2).sum()
        return loss + penalty / row_count

    initial_x = np.append(np.full(config_count, -np.log(config_count)), np.zeros(class_count))
    solution = _minimize_objective(compute_objective, initial_x)
    return _prune_small_weights(np.exp(solution[:config_count])), solution[config_count:]


def _minimize_objective(objective: Callable[[Tensor], Tensor], initial_x: Array) -> Array:
    return minimize(objective, initial_x, "lbfgs", gtol=2e-5, max_steps=40).x


def _prune_small_weights(weights: Array) -> Array:
    """Set the weights below `_MIN_WEIGHT_FRACTION` of the sum to 0, and rescale the others to preserve the sum."""
    pruned_weights = weights * (weights >= _MIN_WEIGHT_FRACTION * weights.sum())
    return pruned_weights * (weights.sum() / pruned_weights.sum())
