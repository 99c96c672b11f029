"""Detection of the numeric features in which a regression target is linear, for extrapolation.

When one feature is fixed at its median, the residuals show that feature's partial effect. The relation counts as
linear if a line fits these residuals about as well as the ensemble did, including at both ends of the range.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from minigrad.arrays import Array
from minigrad.tabular.io.dates import DATE_FEATURE_NAMES
from minigrad.tabular.preprocessing.columns import Features
from minigrad.tabular.preprocessing.dataset import compute_mean_and_std, sample_indices
from minigrad.tabular.preprocessing.ranges import FeatureRanges
from minigrad.tabular.training.cross_validation import CrossValidationResult

_MIN_ROWS = 10
_MAX_ROWS = 1500
_MAX_CANDIDATES = 32
# The ensemble may divide an effect arbitrarily among features with a higher correlation, so they are fixed together.
_COLLINEARITY_THRESHOLD = 0.97
_MIN_T_STATISTIC = 5
# The maximum lack of fit, as a fraction of the effect that the line explains.
_MAX_RELATIVE_FIT_ERROR = 0.25


class _LinearFit(NamedTuple):
    slope: float
    t_statistic: float


_NO_LINEAR_FIT = _LinearFit(0.0, 0.0)


def fit_extrapolation(ranges: FeatureRanges, result: CrossValidationResult) -> FeatureRanges:
    """Return `ranges` with the slope and the extrapolation limit of each linear feature."""
    row_indices = sample_indices(np.arange(len(result.dataset)), _MAX_ROWS)
    target_scale = result.ensemble.target_scale
    features = result.dataset.features.take(row_indices)
    y = result.dataset.y[row_indices] / target_scale
    residuals = y - result.predict_out_of_fold(row_indices) / target_scale
    slopes = ranges.slopes.copy()
    extrapolation_limits = ranges.extrapolation_limits.copy()

    for feature_signs in _group_collinear_features(features.numeric, y, ranges.date_indices):
        z = np.mean([sign * _standardize_column(features.numeric[:, i]) for i, sign in feature_signs.items()], axis=0)
        is_present = ~np.isnan(z)
        if is_present.sum() < _MIN_ROWS:
            continue
        z = z[is_present]
        median_row = np.flatnonzero(is_present)[np.abs(z - np.median(z)).argmin()]

        # A date's trend is fitted without seasonality, by also fixing its day of the year. If the date spans a year,
        # the trend is fitted again with seasonality.
        date_indices = [i for i in feature_signs if i in ranges.date_indices]
        fixed_index_sets = [[*feature_signs, *(i + 1 for i in date_indices)]]
        if any(ranges.has_full_year(i) for i in date_indices):
            fixed_index_sets.append(list(feature_signs))
        fits = []
        for fixed_indices in fixed_index_sets:
            numeric = features.numeric.copy()
            numeric[:, fixed_indices] = numeric[median_row, fixed_indices]
            predictions = result.predict_out_of_fold(row_indices, Features(numeric, features.categorical))
            effects = y - predictions / target_scale
            fits.append(_fit_line(z - z.mean(), effects[is_present], residuals[is_present]))
        best_fit = max(fits, key=lambda fit: fit.t_statistic)

        for i, sign in feature_signs.items():
            _, feature_std = _compute_column_statistics(features.numeric[:, i])
            with np.errstate(over="ignore"):
                slopes[i] = sign * best_fit.slope / len(feature_signs) * target_scale / feature_std
                # A larger t-statistic leaves less undetected curvature, so the line is extrapolated further.
                extrapolation_limits[i] = best_fit.t_statistic / 2 * np.ptp(ranges.observed_bounds[:, i])
    return ranges._replace(slopes=np.where(np.isfinite(slopes), slopes, 0), extrapolation_limits=extrapolation_limits)


def _compute_column_statistics(column: Array) -> tuple[float, float]:
    """Return the mean and the standard deviation of the non-missing values."""
    return compute_mean_and_std(column[~np.isnan(column)])


def _standardize_column(column: Array) -> Array:
    mean, std = _compute_column_statistics(column)
    return column / std - mean / std


def _group_collinear_features(numeric: Array, y: Array, date_indices: Array) -> Iterator[dict[int, float]]:
    """Yield groups of collinear features, in descending order of their correlation with `y`.

    Each group maps a feature index to the sign of its correlation with the group's first feature.
    """
    date_components = {i + offset for i in date_indices.tolist() for offset in range(1, len(DATE_FEATURE_NAMES))}
    unit_vectors = {}
    for i, column in enumerate(numeric.T):
        # Any two points lie on a line, so a feature needs more than three unique values to show linearity.
        if i not in date_components and len(np.unique(column[~np.isnan(column)])) > 3:
            z = np.nan_to_num(_standardize_column(column))
            unit_vectors[i] = z / np.linalg.norm(z)

    pending_indices = sorted(unit_vectors, key=lambda i: -abs(unit_vectors[i] @ (y - y.mean())))[:_MAX_CANDIDATES]
    while pending_indices:
        first_index = pending_indices[0]
        feature_signs = {}
        for i in pending_indices:
            correlation = unit_vectors[i] @ unit_vectors[first_index]
            if abs(correlation) > _COLLINEARITY_THRESHOLD or i == first_index:
                feature_signs[i] = float(np.sign(correlation))
        pending_indices = [i for i in pending_indices if i not in feature_signs]
        yield feature_signs


def _fit_line(z: Array, effects: Array, ensemble_residuals: Array) -> _LinearFit:
    """Regress `effects` on the standardized feature `z`. Return `_NO_LINEAR_FIT` unless the relation is linear."""
    slope = np.mean(z * (effects - effects.mean())) / max(z.var(), 1e-9)
    residuals = effects - effects.mean() - slope * z
    residual_std = max(residuals.std(), 1e-9)
    t_statistic = abs(slope) * np.sqrt(len(z)) / residual_std
    excess_variance = residuals.var() - ensemble_residuals.var()
    if t_statistic < _MIN_T_STATISTIC or excess_variance > (_MAX_RELATIVE_FIT_ERROR * slope) ** 2:
        return _NO_LINEAR_FIT

    # Saturation in the outer 5% of the range barely changes the variance, so each tail is tested separately.
    order = np.argsort(z)
    tail_count = max(1, len(z) // 20)
    tolerance = 3 * residual_std / np.sqrt(tail_count) + _MAX_RELATIVE_FIT_ERROR * abs(slope) * np.ptp(z) / 10
    for tail_indices in (order[:tail_count], order[-tail_count:]):
        if abs(residuals[tail_indices].mean()) > tolerance:
            return _NO_LINEAR_FIT
    return _LinearFit(float(slope), float(t_statistic))
