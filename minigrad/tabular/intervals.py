"""Prediction intervals by normalized conformal prediction.

An error model predicts the magnitude of each row's error, and each held-out error is divided by that error scale. If
90% of these normalized errors lie between a and b, the 90% interval of a new row extends from a to b times its error
scale around its prediction.
"""

import math
from typing import NamedTuple

import numpy as np

from minigrad.arrays import Array
from minigrad.tabular.ensemble import Ensemble
from minigrad.tabular.preprocessing.columns import Features
from minigrad.validation import Range

_COVERAGE_RANGE = Range(0, 1, "()")


class IntervalModel(NamedTuple):
    """A fitted conformal interval predictor.

    Attributes:
        error_model: Predicts the mean absolute error from the features and the point prediction.
        normalized_errors: The held-out errors divided by their predicted scales, in ascending order.
    """

    error_model: Ensemble
    normalized_errors: Array

    def compute_quantiles(self, coverage: float) -> tuple[float, float]:
        """Return the lower and upper quantiles of `normalized_errors` for `coverage`, extended to include 0.

        A new error is equally likely to fall in each of the n + 1 intervals that n held-out errors delimit, which
        the Weibull quantile method accounts for.
        """
        tail_probability = (1 - _COVERAGE_RANGE.check("coverage", coverage)) / 2
        error_count = len(self.normalized_errors)
        if tail_probability * (error_count + 1) < 1 - 1e-9:
            max_coverage = math.floor(1e4 * (1 - 2 / (error_count + 1))) / 1e4
            raise ValueError(
                f"coverage must be at most {max_coverage} with {error_count:,} held-out errors, got {coverage}"
            )
        probabilities = [tail_probability, 1 - tail_probability]
        low, high = np.quantile(self.normalized_errors, probabilities, method="weibull").tolist()
        return min(low, 0.0), max(high, 0.0)

    def predict_error_scales(self, features: Features, predictions: Array) -> Array:
        """Return the predicted mean absolute error of each row."""
        return self.error_model.predict(append_predictions(features, predictions))

    def compute_bounds(self, features: Features, predictions: Array, coverage: float) -> tuple[Array, Array]:
        """Return the lower and upper bound of each row's interval."""
        low, high = self.compute_quantiles(coverage)
        error_scales = self.predict_error_scales(features, predictions)
        return predictions + low * error_scales, predictions + high * error_scales


def append_predictions(features: Features, predictions: Array) -> Features:
    """Return the features of the error model: `features` with `predictions` as the last numeric feature."""
    return Features(np.column_stack([features.numeric, predictions]), features.categorical)
