"""Fitting and calibration of the conformal prediction intervals of `minigrad.tabular.intervals`."""

from dataclasses import replace

import numpy as np

from minigrad.arrays import Array
from minigrad.tabular.intervals import IntervalModel, append_predictions
from minigrad.tabular.preprocessing.columns import Features
from minigrad.tabular.preprocessing.dataset import Dataset
from minigrad.tabular.training.config import MemberConfig, Recipe
from minigrad.tabular.training.cross_validation import EnsembleTrainer

ERROR_MODEL_CONFIG = MemberConfig((32,), bin_count=4, weight_decay=0.5, has_log_link=True, steps=400)
_MAX_STORED_ERRORS = 3999
# This fraction of the mean absolute error is added to each error scale. Otherwise a rare error divided by a scale
# near 0 would be arbitrarily large.
_MIN_RELATIVE_ERROR_SCALE = 0.02


def fit_interval_model(dataset: Dataset, out_of_fold_predictions: Array, seed: int) -> IntervalModel:
    """Train an error model on the out-of-fold errors of `dataset`, and calibrate it on the same rows."""
    errors = dataset.y - out_of_fold_predictions
    error_scales = np.abs(errors) + (_MIN_RELATIVE_ERROR_SCALE * np.abs(errors).mean() or 1e-300)
    error_dataset = replace(
        dataset, features=append_predictions(dataset.features, out_of_fold_predictions), y=error_scales
    )
    result = EnsembleTrainer(Recipe(folds=3), seed).train_ensemble(error_dataset, [ERROR_MODEL_CONFIG])
    result.ensemble.min_prediction = float(error_scales.min())
    predicted_scales = result.predict_out_of_fold(np.arange(len(dataset)))
    return IntervalModel(result.ensemble, _summarize_errors(errors / predicted_scales))


def recalibrate_intervals(model: IntervalModel, features: Features, predictions: Array, y_true: Array) -> IntervalModel:
    """Return `model` with its normalized errors recomputed on another set of held-out rows."""
    error_scales = model.predict_error_scales(features, predictions)
    return model._replace(normalized_errors=_summarize_errors((y_true - predictions) / error_scales))


def _summarize_errors(normalized_errors: Array) -> Array:
    """Return the sorted errors, or `_MAX_STORED_ERRORS` evenly spaced quantiles if there are more."""
    if len(normalized_errors) <= _MAX_STORED_ERRORS:
        return np.sort(normalized_errors)
    probabilities = np.arange(1, _MAX_STORED_ERRORS + 1) / (_MAX_STORED_ERRORS + 1)
    return np.quantile(normalized_errors, probabilities, method="weibull")
