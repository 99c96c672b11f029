"""Detection of two causes of optimistic validation scores: target leakage and repeated identifiers.

Both use one statistic. With the rows sorted by a column, it is the mean difference between the targets of adjacent
rows, relative to the expected difference between the targets of two random rows.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from minigrad.arrays import Array
from minigrad.tabular.preprocessing.column_inference import ID_NAME_PATTERN
from minigrad.tabular.preprocessing.columns import Column
from minigrad.tabular.preprocessing.dataset import Dataset, compute_mean_and_std, sample_indices
from minigrad.tabular.preprocessing.integer_targets import normalize_column_name
from minigrad.tabular.preprocessing.splitting import MIN_ROWS_TO_SPLIT, compute_duplicate_ids

_MAX_SAMPLE_ROWS = 20_000
_TIME_NAME_PATTERN = re.compile(r"(.+ )?(year|yr|season|timestamp|time|date|epoch|ts)")
_ENTITY_NAME_PATTERN = re.compile(
    r"(patient|subject|participant|person|student|customer|client|user|member|employee|account|household|family|animal"
    r"|player|speaker|author|device|machine|unit|session|store|shop|school|hospital|site|firm|company)"
    r"( ?(id|no|nr|num|number|code|name|key))?"
)


class IdentifierCandidate(NamedTuple):
    """A column that may identify groups of rows. `values` has a number per row, or NaN for a missing value."""

    name: str
    values: Array
    is_text: bool


def find_leaks(dataset: Dataset, columns: Sequence[Column], class_labels: Sequence[object]) -> dict[str, str]:
    """Return a description of the leak for each column that alone determines the target, by column name."""
    # Duplicates are removed, since a row and its duplicate have equal targets when sorted by any column.
    _, unique_rows = np.unique(compute_duplicate_ids(dataset), return_index=True)
    sample = dataset.take(sample_indices(unique_rows, _MAX_SAMPLE_ROWS))
    if len(sample) < MIN_ROWS_TO_SPLIT or (len(columns) == 1 and not dataset.class_count):
        return {}
    # For the missingness test, a regression target has two classes: zero and nonzero.
    class_indices = (sample.y if sample.class_count else sample.y != 0).astype(np.intp)
    class_names = list(map(repr, class_labels)) or ["0", "not 0"]

    leaks = {}
    for column, values in zip(columns, sample.features.split_by_column(columns), strict=True):
        description = _describe_missingness_leak(column, values[:, 0], class_indices, class_names)
        if description:
            leaks[column.name] = description
        elif _has_value_leak(column, values[:, 0], sample):
            leaks[column.name] = "it alone determines the target"
    return leaks


def _has_value_leak(column: Column, values: Array, dataset: Dataset) -> bool:
    """Return whether rows that are adjacent by `values` have nearly equal targets."""
    is_present = ~np.isnan(values)
    if 2 * is_present.sum() < len(values):
        return False
    is_classification = bool(dataset.class_count)
    y = _rank_targets(dataset.y[is_present], is_classification)
    differences, is_tie = _compute_adjacent_differences(values[is_present], y, is_classification)
    if column.kind == "category":
        # Category codes are unordered, so only rows of the same category are compared.
        differences = differences[is_tie]
    elif is_classification:
        # Even a perfect predictor has one transition between each pair of consecutive classes.
        differences = np.sort(differences)[: max(1, len(differences) + 1 - len(np.unique(y)))]
    elif is_time_column(column, values):
        # A trend over time is not leakage.
        return False

    baseline = _compute_baseline_difference(y, is_classification)
    if is_classification:
        return bool(len(differences) * baseline >= 12 and differences.mean() <= 0.05 * baseline)
    return bool(len(differences) >= 12 and differences.mean() <= (0.005 + 6 / len(differences) ** 2) * baseline)


def _describe_missingness_leak(
    column: Column, values: Array, class_indices: Array, class_names: Sequence[str]
) -> str | None:
    """Return a description if the column is present, or missing, almost only in the rows of one class."""
    is_missing = values == column.category_codes.get("", -2) if column.kind == "category" else np.isnan(values)
    conditions = {"non-empty": ~is_missing, "empty": is_missing}
    if len(class_names) == 2 and not is_missing.any():
        # A default value may then represent a missing one: 0, or the most frequent category.
        default_value = column.categories[0] if column.categories else 0
        conditions[f"other than {default_value!r}"] = values != 0

    for condition, mask in conditions.items():
        row_count = int(mask.sum())
        if not 10 <= row_count < len(class_indices):
            continue
        majority_class = int(np.bincount(class_indices[mask]).argmax())
        majority_count = (class_indices[mask] == majority_class).sum()
        class_prior = (class_indices == majority_class).mean()
        is_pure = row_count - majority_count <= 0.02 * row_count * (1 - class_prior)
        is_significant = class_prior**row_count < 1e-6
        has_enough_recall = majority_count >= class_prior * len(class_indices) / 3
        if is_pure and is_significant and has_enough_recall:
            qualifier = "only" if majority_count == row_count else "almost only"
            return f"it is {condition} {qualifier} where the target is {class_names[majority_class]}"
    return None


def is_time_column(column: Column, values: Array) -> bool:
    """Return whether the column is a date, or a number with a time-like name in the range of years or Unix times."""
    if column.kind != "number" or not _TIME_NAME_PATTERN.fullmatch(normalize_column_name(column.name)):
        return column.kind == "date"
    median = np.nanmedian(values)
    return bool(1800 < median < 2200 or 1e8 < median < 1e19)


def find_repeated_identifier(dataset: Dataset, candidates: Iterable[IdentifierCandidate]) -> IdentifierCandidate | None:
    """Return the candidate most likely to identify groups of rows, with near-equal values merged, or None."""
    is_classification = bool(dataset.class_count)
    shuffled_rows = sample_indices(np.arange(len(dataset)), len(dataset))
    y = _rank_targets(dataset.y[shuffled_rows], is_classification)
    matches = []
    for name, raw_values, is_text in candidates:
        values = _merge_rounded_values(raw_values)
        _, group_sizes = np.unique(values[~np.isnan(values)], return_counts=True)
        group_count = len(group_sizes)
        if group_count < 5 or group_sizes[group_sizes > 1].sum() < len(values) / 4:
            continue
        if group_sizes.max() > len(values) / 4:
            continue
        differences, is_tie = _compute_adjacent_differences(values[shuffled_rows], y, is_classification)
        baseline = _compute_baseline_difference(y, is_classification)
        within_ratio = differences[is_tie].mean() / baseline
        between_ratio = differences[~is_tie].mean() / baseline

        # An age or an hour also predicts the target, but there consecutive values have similar targets, which gives
        # a low `between_ratio`.
        threshold = 0.5 if group_count >= 20 else 0.1
        has_distinct_groups = group_count >= 10 and within_ratio < min(between_ratio, 1) * threshold
        has_balanced_groups = is_tie.mean() >= 0.4 and group_sizes.max() <= 20 * np.median(group_sizes)
        has_group_structure = has_distinct_groups and has_balanced_groups and between_ratio > 0.6
        has_id_name = bool(
            ID_NAME_PATTERN.fullmatch(name) or _ENTITY_NAME_PATTERN.fullmatch(normalize_column_name(name))
        )
        if has_id_name or has_group_structure or (is_text and group_count >= 50):
            cost = within_ratio - has_id_name / 2 - is_text / 10
            matches.append((cost, IdentifierCandidate(name, values, is_text)))
    if not matches:
        return None
    _, best_candidate = min(matches, key=lambda match: match[0])
    return best_candidate


@np.errstate(over="ignore", invalid="ignore")
def _merge_rounded_values(values: Array) -> Array:
    """Map non-integer values that are far closer than the typical spacing to one ID, to match rounded duplicates."""
    if not (values % 1 > 0).any():
        return values
    unique_values = np.unique(values[~np.isnan(values)])
    spacings = np.diff(unique_values)
    if len(spacings) < 20:
        return values
    cluster_starts = unique_values[np.append(True, spacings > np.quantile(spacings, 0.75) / 50)]
    return np.where(np.isnan(values), np.nan, np.searchsorted(cluster_starts, values, side="right"))


def _rank_targets(y: Array, is_classification: bool) -> Array:
    """Replace regression targets with their ranks, so that a long tail cannot dominate the statistic."""
    return y if is_classification else pd.Series(y).rank().to_numpy()


def _compute_adjacent_differences(values: Array, y: Array, is_classification: bool) -> tuple[Array, Array]:
    """Sort the rows by `values`. For each adjacent pair, return the target difference and whether the values tie."""
    order = np.argsort(values, kind="stable")
    sorted_y = y[order]
    # Clipping keeps the difference from overflowing.
    is_tie = np.diff(values[order].clip(-1e307, 1e307)) == 0
    if is_classification:
        return np.diff(sorted_y) != 0, is_tie
    _, std = compute_mean_and_std(sorted_y)
    return np.diff(sorted_y / std) ** 2, is_tie


def _compute_baseline_difference(y: Array, is_classification: bool) -> float:
    """Return the expected target difference of two random rows, or NaN if `y` is constant."""
    if not is_classification:
        return 2.0 if y.min() < y.max() else np.nan
    gini_impurity = 1 - float(((np.bincount(y.astype(np.intp)) / len(y)) ** 2).sum())
    return gini_impurity or np.nan
