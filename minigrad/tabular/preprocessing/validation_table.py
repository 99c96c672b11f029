"""Parsing of a separate validation table with the schema of the training table."""

import itertools
from dataclasses import replace

import numpy as np

from minigrad.tabular.io.options import ParseOptions
from minigrad.tabular.io.readers import TableSource, read_table
from minigrad.tabular.io.table import Table
from minigrad.tabular.preprocessing.columns import Features, parse_features
from minigrad.tabular.preprocessing.dataset import Dataset
from minigrad.tabular.preprocessing.outliers import find_target_outliers
from minigrad.tabular.preprocessing.prepare import PreparedTable
from minigrad.tabular.preprocessing.splitting import compute_duplicate_ids

_MISSING_TARGET_WARNING = "Excluded {count} row{s} with no value of {column}: {rows}."
_UNKNOWN_CLASS_WARNING = "In {column}, a class that is absent from the training data counts as an error, in {rows}."
_DUPLICATE_ROW_WARNING = "The score for {column} is inflated by {count} row{s} also in the training data: {rows}."


def read_validation_table(
    source: TableSource, training_table: PreparedTable, parse_options: ParseOptions
) -> tuple[list[Dataset], list[str]]:
    """Return a validation dataset for each target, and the warnings from reading `source`."""
    column_names = [column.name for column in training_table.columns]
    target_names = [target.name for target in training_table.targets]
    try:
        table = read_table(source, [*column_names, *target_names], parse_options)
        features, _ = parse_features(table, training_table.columns)
        datasets = [_make_dataset(table, features, training_table, index) for index in range(len(target_names))]
    except (ValueError, TypeError) as error:
        error_type = TypeError if isinstance(error, TypeError) else ValueError
        raise error_type(f"in the validation table: {error}") from None
    return datasets, [f"Of the validation table: {message}" for message in table.warning_log]


def _make_dataset(table: Table, features: Features, training_table: PreparedTable, target_index: int) -> Dataset:
    """Return the validation rows whose target is neither missing nor an outlier."""
    target = training_table.targets[target_index]
    y = target.parse_cells(table.require_columns([target.name])[0], table)
    is_missing = np.isnan(y)
    is_unknown_class = (y == -1) & bool(target.classes)
    if (is_missing | is_unknown_class).all():
        message = f"no row has a value of {target.name!r}"
        if is_unknown_class.any():
            message += " that occurs in the training table"
        raise ValueError(message)
    table.warning_log.add(_MISSING_TARGET_WARNING, table.filter_rows(is_missing).row_labels, target.name)
    table.warning_log.add(_UNKNOWN_CLASS_WARNING, table.filter_rows(is_unknown_class).row_labels, target.name)

    training_set = replace(training_table.make_dataset(target_index), groups=None)
    training_set = training_set.take(~np.isnan(training_set.y))
    row_indices = np.flatnonzero(~is_missing)
    row_count = len(row_indices)
    row_labels = [table.row_labels[row] for row in row_indices.tolist()]
    validation_set = replace(training_set, features=features, y=y).take(row_indices)

    # The validation rows come first in `combined_set`, so `row_labels` names them and no training row.
    combined_features = Features(
        np.concatenate([validation_set.features.numeric, training_set.features.numeric]),
        np.concatenate([validation_set.features.categorical, training_set.features.categorical]),
    )
    combined_set = replace(training_set, features=combined_features, y=np.append(validation_set.y, training_set.y))
    duplicate_ids = compute_duplicate_ids(combined_set)
    is_duplicate = np.isin(duplicate_ids[:row_count], duplicate_ids[row_count:])
    table.warning_log.add(_DUPLICATE_ROW_WARNING, list(itertools.compress(row_labels, is_duplicate)), target.name)
    if target.classes:
        return validation_set
    is_outlier = find_target_outliers(combined_set.y, target.name, row_labels, table.warning_log)
    return validation_set.take(~is_outlier[:row_count])
