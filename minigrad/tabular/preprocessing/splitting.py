"""Assignment of rows to folds.

A held-out row whose duplicate, or another row of whose group, is in the training set inflates the validation score.
Such rows form a *split group*, which is always assigned to a single fold.
"""

import numpy as np
import pandas as pd

from minigrad.arrays import Array
from minigrad.tabular.preprocessing.dataset import Dataset

MIN_ROWS_TO_SPLIT = 30
TIME_SPLIT_FRACTION = 0.2
# The fold index of a row that is never held out.
NO_FOLD = -1
_MAX_MERGE_ITERATIONS = 20


def compute_split_groups(dataset: Dataset) -> Array:
    """Return each row's split group ID. Duplicate rows share an ID, and so do the rows of one of `dataset.groups`."""
    duplicate_ids = compute_duplicate_ids(dataset)
    if dataset.groups is None:
        return duplicate_ids
    group_ids = pd.factorize(dataset.groups)[0]
    merged_ids = group_ids
    for _ in range(_MAX_MERGE_ITERATIONS):
        # Each group takes the minimum ID of the groups with which it has a duplicate row in common.
        duplicate_minimums = pd.Series(merged_ids).groupby(duplicate_ids).transform("min")
        next_ids = duplicate_minimums.groupby(group_ids).transform("min").to_numpy()
        if np.array_equal(next_ids, merged_ids):
            break
        merged_ids = next_ids
    # Holding out a merged group with over half of the rows would leave too few rows for training.
    if np.bincount(merged_ids).max() > len(merged_ids) / 2:
        return group_ids
    return pd.factorize(merged_ids)[0]


def compute_duplicate_ids(dataset: Dataset) -> Array:
    """Return an ID for each row that is equal for duplicate rows.

    If the features have few possible combinations, equal rows occur by chance, at prediction time too. Those rows
    are not treated as duplicates.
    """
    row_count = len(dataset)
    feature_ids = np.zeros(row_count, np.int64)
    # The expected number of rows equal to each row, if the columns were independent.
    expected_counts = np.full(row_count, float(row_count))
    for column in (*dataset.features.numeric.T, *dataset.features.categorical.T):
        value_ids = pd.factorize(column, use_na_sentinel=False)[0]
        feature_ids = pd.factorize(feature_ids * row_count + value_ids)[0]
        expected_counts *= np.bincount(value_ids)[value_ids] / row_count
        if feature_ids.max() == row_count - 1:
            return feature_ids

    row_ids = pd.factorize(feature_ids * row_count + pd.factorize(dataset.y)[0])[0]
    equal_feature_counts = np.bincount(feature_ids)[feature_ids]
    equal_row_counts = np.bincount(row_ids)[row_ids]
    has_duplicates = np.bincount(feature_ids, equal_row_counts > 1)[feature_ids] > 0
    is_frequent = equal_feature_counts > max(5, row_count / 50)
    has_mixed_targets = equal_row_counts < equal_feature_counts
    has_few_combinations = feature_ids.max() + 1 < MIN_ROWS_TO_SPLIT
    is_expected_repeat = is_frequent & (has_mixed_targets | has_few_combinations)
    is_duplicate = has_duplicates & ~is_expected_repeat & (expected_counts < 3)
    return pd.factorize(np.where(is_duplicate, feature_ids, row_count + np.arange(row_count)))[0]


def assign_folds(dataset: Dataset, split_groups: Array, fold_count: int, rng: np.random.Generator) -> Array:
    """Return each row's fold index. Split groups are assigned round-robin, sorted by class and by descending size."""
    group_sizes = np.bincount(split_groups)
    group_labels = np.zeros(len(group_sizes), np.intp)
    if dataset.class_count:
        group_labels[split_groups] = dataset.y
    order = np.lexsort((rng.permutation(len(group_sizes)), -group_sizes, group_labels))
    group_folds = np.empty(len(group_sizes), np.intp)
    group_folds[order] = np.arange(len(order)) % fold_count
    return group_folds[split_groups]


def assign_validation_folds(dataset: Dataset, split_groups: Array, fold_count: int, rng: np.random.Generator) -> Array:
    """Return each row's cross-validation fold index, or `NO_FOLD` for a row that cannot be held out.

    No row of a small table is held out, nor is a row of a class that has only one split group.
    """
    can_hold_out = np.ones(len(dataset), bool)
    if dataset.class_count and dataset.groups is None:
        labels = dataset.y.astype(np.intp)
        groups_per_class = np.bincount(np.unique(split_groups * dataset.class_count + labels) % dataset.class_count)
        can_hold_out = ~np.isin(split_groups, split_groups[groups_per_class[labels] == 1])

    fold_indices = np.full(len(dataset), NO_FOLD)
    has_enough_rows = can_hold_out.sum() >= max(MIN_ROWS_TO_SPLIT, fold_count)
    if fold_count > 1 and has_enough_rows and np.ptp(split_groups[can_hold_out]):
        eligible_groups = pd.factorize(split_groups[can_hold_out])[0]
        fold_indices[can_hold_out] = assign_folds(dataset.take(can_hold_out), eligible_groups, fold_count, rng)
    return fold_indices


def find_latest_rows(times: Array, groups: Array | None) -> Array:
    """Return a mask of the latest `TIME_SPLIT_FRACTION` of the rows.

    Rows with equal times are never separated. With `groups`, each row takes the median time of its group.
    """
    if groups is not None:
        times = pd.Series(times).groupby(groups).transform("median").to_numpy()
    valid_times = times[~np.isnan(times)]
    if not valid_times.size:
        return np.zeros(len(times), bool)
    threshold = np.quantile(valid_times, 1 - TIME_SPLIT_FRACTION, method="higher")
    return times >= threshold if threshold > valid_times.min() else times > threshold
