"""The training range of each numeric feature, and the handling of values outside it.

A network's output is unreliable outside its training range, so features are clipped. If the target is linear in a
feature, the prediction is then extrapolated linearly. An outlier, such as an age of 99999, carries no information
and is treated as missing.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from minigrad.arrays import Array
from minigrad.tabular.io.dates import compute_day_of_year
from minigrad.tabular.io.warning_log import WarningLog
from minigrad.tabular.preprocessing.columns import RELATIVE_TOLERANCE, Features
from minigrad.tabular.preprocessing.dataset import Dataset
from minigrad.tabular.preprocessing.outliers import find_inlier_slice

DAYS_PER_YEAR = 365.2425
# A value this many range widths outside the training range is always an outlier.
OUTLIER_DISTANCE_RATIO = 100

_OUT_OF_RANGE_WARNING = (
    "In {column}, the value is outside the training range, so the prediction is less reliable, in {rows}."
)
_OUTLIER_WARNING = (
    "In {column}, the value is so far outside the training range that it was treated as missing, in {rows}."
)


class FeatureRanges(NamedTuple):
    """Bounds and extrapolation parameters of the numeric features.

    Each bounds array has shape (2, features): lower bounds in row 0 and upper bounds in row 1.

    Attributes:
        observed_bounds: The range of the inliers in training.
        expected_bounds: `observed_bounds` plus a margin, which should contain new samples of the same distribution.
        outlier_bounds: Values outside these bounds are treated as missing.
        slopes: The slope of the target in each feature if the relation is linear, and otherwise 0.
        extrapolation_limits: The maximum distance over which each feature's slope is extrapolated.
        date_indices: The indices of the features that are dates.
    """

    observed_bounds: Array
    expected_bounds: Array
    outlier_bounds: Array
    slopes: Array
    extrapolation_limits: Array
    date_indices: Array

    @property
    def clip_bounds(self) -> Array:
        """The bounds of the network inputs. A linear feature gets no margin, so that it is not extrapolated twice."""
        return np.where(self.slopes != 0, self.observed_bounds, self.expected_bounds)

    def find_outliers(self, numeric: Array) -> Array:
        """Return a mask of the values outside `outlier_bounds`."""
        return (numeric < self.outlier_bounds[0]) | (numeric > self.outlier_bounds[1])

    def find_out_of_range(self, numeric: Array) -> Array:
        """Return a mask of the values outside `expected_bounds`."""
        return (numeric < self.expected_bounds[0]) | (numeric > self.expected_bounds[1])

    def clip_features(self, features: Features) -> Features:
        """Clip numeric features to the training range, and replace outliers with NaN."""
        values = self._clip_to_bounds(features.numeric)
        values[self.find_outliers(features.numeric)] = np.nan
        return Features(values, features.categorical)

    @np.errstate(over="ignore", invalid="ignore")
    def compute_extrapolation(self, numeric: Array) -> Array:
        """Return the term that linear extrapolation adds to each row's prediction."""
        excess = (numeric - self._clip_to_bounds(numeric)).clip(-self.extrapolation_limits, self.extrapolation_limits)
        return np.where(self.find_outliers(numeric) | np.isnan(numeric), 0, excess * self.slopes).sum(axis=1)

    def has_full_year(self, date_index: int) -> bool:
        """Return whether the date feature at `date_index` spanned more than a year in training."""
        return bool(np.ptp(self.observed_bounds[:, date_index]) > DAYS_PER_YEAR + 1)

    def get_linear_date_indices(self) -> list[int]:
        """Return the indices of the date features that are extrapolated linearly."""
        return self.date_indices[self.slopes[self.date_indices] != 0].tolist()

    @np.errstate(invalid="ignore")
    def _clip_to_bounds(self, numeric: Array) -> Array:
        """Clip to `clip_bounds`, but shift a linear date by an integer number of years if training spanned a year.

        The day of the year of a linear date is recomputed from the result. The two features were always consistent
        in training, so the networks may have learned part of the trend from either.
        """
        clipped_values = numeric.clip(*self.clip_bounds)
        for i in self.get_linear_date_indices():
            if self.has_full_year(i):
                excess = numeric[:, i] - clipped_values[:, i]
                year_count = np.ceil(np.abs(excess) / DAYS_PER_YEAR)
                clipped_values[:, i] = numeric[:, i] - np.sign(excess) * np.ceil(year_count * DAYS_PER_YEAR)
            clipped_values[:, i + 1] = compute_day_of_year(np.floor(clipped_values[:, i]))
        return clipped_values


def fit_ranges(numeric: Array, date_indices: Sequence[int] = ()) -> FeatureRanges:
    """Compute the bounds of each column of `numeric`. All slopes are 0."""
    feature_count = numeric.shape[1]
    bounds = np.empty((3, 2, feature_count))
    for i, column in enumerate(numeric.T):
        sorted_values = np.sort(column[~np.isnan(column)])
        bounds[:, :, i] = _compute_bounds(sorted_values if sorted_values.size else np.zeros(1))
    return FeatureRanges(
        observed_bounds=bounds[0],
        expected_bounds=bounds[1],
        outlier_bounds=bounds[2],
        slopes=np.zeros(feature_count),
        extrapolation_limits=np.zeros(feature_count),
        date_indices=np.array(date_indices, np.int64),
    )


def clip_dataset(dataset: Dataset) -> tuple[FeatureRanges, Dataset]:
    """Fit feature ranges on a training set, and return them with a copy of the set whose outliers are NaN."""
    ranges = fit_ranges(dataset.features.numeric, dataset.date_indices)
    return ranges, replace(dataset, features=ranges.clip_features(dataset.features))


@np.errstate(over="ignore", invalid="ignore")
def _compute_bounds(sorted_values: Array) -> Array:
    """Return the observed, expected and outlier bounds of one feature, with shape (3, 2)."""
    inlier_slice = find_inlier_slice(sorted_values, max(3, len(sorted_values) // 100))
    inliers = sorted_values[inlier_slice]
    directions = np.array([-1, 1])
    observed_bounds = inliers[[0, -1]]
    width = inliers[-1] - inliers[0]

    is_constant = width <= RELATIVE_TOLERANCE * abs(inliers[-1])
    outlier_bounds = observed_bounds + directions * (np.inf if is_constant else OUTLIER_DISTANCE_RATIO * width)
    # If training had outliers, the bound is at most halfway to the nearest one.
    lower_outlier = sorted_values[inlier_slice.start - 1] if inlier_slice.start else -np.inf
    upper_outlier = sorted_values[inlier_slice.stop] if inlier_slice.stop < len(sorted_values) else np.inf
    midpoints = observed_bounds / 2 + np.array([lower_outlier, upper_outlier]) / 2
    outlier_bounds = outlier_bounds.clip(*midpoints)

    # New samples exceed the observed range by more if the tail is long or the training set is small.
    tail_count = max(len(inliers) // 20, min(10, len(inliers) // 2))
    tail_widths = np.abs(observed_bounds - inliers[[tail_count, -1 - tail_count]])
    margins = np.maximum(2 * tail_widths, width * (0.02 + 10 / len(inliers)))
    expected_bounds = observed_bounds + directions * (margins + RELATIVE_TOLERANCE * np.abs(observed_bounds))
    return np.array([observed_bounds, expected_bounds.clip(*outlier_bounds), outlier_bounds])


def record_range_warnings(
    target_ranges: Sequence[FeatureRanges],
    numeric: Array,
    feature_names: Sequence[str | None],
    row_labels: Sequence[Any],
    warning_log: WarningLog,
    outliers_only: bool = False,
) -> None:
    """Record a warning for each feature with values outside any of `target_ranges`, unless its name is None."""
    if not any(ranges.find_out_of_range(numeric).any() for ranges in target_ranges):
        return

    def record_warning(template: str, mask: Array) -> None:
        for i in np.flatnonzero(mask.any(axis=0)).tolist():
            name = feature_names[i]
            if name is not None:
                warning_log.add(template, [row_labels[row] for row in np.flatnonzero(mask[:, i]).tolist()], name)

    is_outlier = np.any([ranges.find_outliers(numeric) for ranges in target_ranges], axis=0)
    if not outliers_only:
        is_out_of_range = np.any([ranges.find_out_of_range(numeric) for ranges in target_ranges], axis=0)
        record_warning(_OUT_OF_RANGE_WARNING, is_out_of_range & ~is_outlier)
    record_warning(_OUTLIER_WARNING, is_outlier)
