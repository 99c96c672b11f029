"""Detection of training values that are so extreme that they must be typos or missing-value sentinels."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.tabular.io.warning_log import WarningLog
from minigrad.tabular.preprocessing.columns import RELATIVE_TOLERANCE
from minigrad.tabular.preprocessing.dataset import is_nonnegative_skewed

# The minimum distance from an outlier to the inliers, as a multiple of the inliers' range.
MIN_GAP_RATIO = 10
# A skewed target needs a larger distance, since a very large insurance claim or sale may be valid.
MIN_SKEWED_GAP_RATIO = 100
# Below this magnitude, the difference of two targets cannot overflow.
MAX_TARGET_MAGNITUDE = 1e305

# Matches the repr of a float that consists of nines, such as 999.0 or 99.99.
_SENTINEL_PATTERN = re.compile(r"9{2,}\.(0|9+)")
_DROPPED_OUTLIER_WARNING = (
    "In {column}, {count} value{s} had to be excluded from training and scores as extreme outliers: {rows}."
)
_RETAINED_OUTLIER_WARNING = (
    "In {column}, {count} value{s} far from all other values will strongly influence the model: {rows}. "
    "If that is a code for a missing value, pass it to --missing."
)


def find_inlier_slice(sorted_values: Array, max_outliers: int, gap_ratio: float = MIN_GAP_RATIO) -> slice:
    """Return the slice of `sorted_values` that holds the inliers.

    Each end may have up to `max_outliers` outliers, or up to 10% of the values if all are sentinels such as 9999.
    """

    def count_outliers(values: Array) -> int:
        sentinel_count = _count_values_above_gap(values, len(values) // 10, MIN_GAP_RATIO)
        if sentinel_count:
            candidates = set(values[-sentinel_count:].tolist())
            if all(_SENTINEL_PATTERN.fullmatch(repr(abs(value))) for value in candidates):
                return sentinel_count
        return _count_values_above_gap(values, min(max_outliers, len(values) // 10), gap_ratio)

    return slice(count_outliers(-sorted_values[::-1]), len(sorted_values) - count_outliers(sorted_values))


@np.errstate(over="ignore", invalid="ignore")
def _count_values_above_gap(sorted_values: Array, max_count: int, gap_ratio: float) -> int:
    """Return how many of the `max_count` largest values lie above a gap of `gap_ratio` times the range below it."""
    upper_tail = sorted_values[len(sorted_values) - max_count - 1 :]
    lower_bound = sorted_values[max_count]
    larger_values = sorted_values[sorted_values > lower_bound]
    if not larger_values.size:
        return 0
    spans = upper_tail[:-1] - lower_bound
    # A long-tailed distribution has wide gaps, so the threshold grows with the span relative to the median.
    tail_ratios = spans / (larger_values[len(larger_values) // 2] - lower_bound)
    is_gap = np.diff(upper_tail) > np.maximum(gap_ratio, tail_ratios) * spans
    is_gap &= spans > RELATIVE_TOLERANCE * np.abs(upper_tail[:-1])
    return max_count - int(is_gap.argmax()) if is_gap.any() else 0


def find_target_outliers(y: Array, name: str, row_labels: Sequence[Any], warning_log: WarningLog) -> Array:
    """Return a mask of the regression targets to drop, and record warnings for those and for other extreme values.

    Outliers are too few to learn from, and the squared error of one would dominate the loss and the score.
    """
    sorted_y = np.sort(y)

    def find_values_outside(inliers: slice) -> Array:
        return (y < sorted_y[inliers.start]) | (y > sorted_y[inliers.stop - 1])

    typical_slice = find_inlier_slice(sorted_y, len(y) // 50)
    gap_ratio = MIN_SKEWED_GAP_RATIO if is_nonnegative_skewed(sorted_y[typical_slice]) else MIN_GAP_RATIO
    is_outlier = find_values_outside(find_inlier_slice(sorted_y, 3 + len(y) // 10_000, gap_ratio))
    magnitude = np.abs(y[~is_outlier]).max()
    if magnitude > MAX_TARGET_MAGNITUDE:
        raise ValueError(
            f"target {name!r} has a value of magnitude {magnitude:g}, expected at most {MAX_TARGET_MAGNITUDE:g}"
        )
    is_extreme = find_values_outside(typical_slice) & ~is_outlier
    warning_log.add(_DROPPED_OUTLIER_WARNING, list(itertools.compress(row_labels, is_outlier)), name)
    warning_log.add(_RETAINED_OUTLIER_WARNING, list(itertools.compress(row_labels, is_extreme)), name)
    return is_outlier
