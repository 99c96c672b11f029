"""Permutation importance of the feature columns."""

from collections.abc import Sequence

import numpy as np

from minigrad.tabular.preprocessing.columns import Column, Features
from minigrad.tabular.preprocessing.dataset import sample_indices, split_into_chunks
from minigrad.tabular.training.cross_validation import CrossValidationResult

# The approximate number of rows to predict, summed over all columns.
_PREDICTION_BUDGET = 20_000


def compute_importance(result: CrossValidationResult, columns: Sequence[Column]) -> dict[str, float]:
    """Return the mean squared change in the out-of-fold outputs when each column is permuted, normalized to sum 1."""
    sample_size = int(np.clip(_PREDICTION_BUDGET // len(columns), 32, 2000))
    row_indices = sample_indices(np.arange(len(result.dataset)), sample_size)
    original_features = result.dataset.features.take(row_indices)
    permuted_features = result.dataset.features.take(np.roll(row_indices, 1))
    numeric_count = original_features.numeric.shape[1]
    categorical_count = original_features.categorical.shape[1]
    # For each feature, the index of the column that produced it.
    source_columns = Features(np.empty((1, numeric_count)), np.empty((1, categorical_count)))
    for column_index, view in enumerate(source_columns.split_by_column(columns)):
        view[:] = column_index

    original_outputs = result.predict_out_of_fold(row_indices)
    row_width = max(numeric_count + categorical_count, original_outputs[0].size)
    squared_changes = []
    for chunk in split_into_chunks(np.arange(len(columns)), len(row_indices) * row_width):
        # Stack one copy of the sample for each column in `chunk`, with that column permuted.
        stacked_arrays = []
        for sources, permuted_values, values in zip(source_columns, permuted_features, original_features, strict=True):
            copies = np.where(sources == chunk[:, None, None], permuted_values, values)
            stacked_arrays.append(copies.reshape(len(chunk) * len(row_indices), values.shape[1]))
        outputs = result.predict_out_of_fold(np.tile(row_indices, len(chunk)), Features(*stacked_arrays))
        outputs = outputs.reshape(len(chunk), *original_outputs.shape)
        changes = (outputs - original_outputs) / result.ensemble.target_scale
        squared_changes += (changes**2).reshape(len(chunk), -1).sum(axis=1).tolist()

    total_change = sum(squared_changes)
    fractions = np.divide(squared_changes, total_change) if total_change else np.full(len(columns), 1 / len(columns))
    return dict(zip((column.name for column in columns), fractions.tolist(), strict=True))
