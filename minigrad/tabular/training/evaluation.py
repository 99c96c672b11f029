"""Scoring of a predictor on held-out rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from minigrad.arrays import Array
from minigrad.tabular.metrics import Score
from minigrad.tabular.predictor import Predictor
from minigrad.tabular.preprocessing.dataset import Dataset, split_into_chunks
from minigrad.tabular.training.cross_validation import CrossValidationResult


class Evaluation(NamedTuple):
    """An evaluation set, the prediction for each of its rows, and the score, which is None for an empty set."""

    dataset: Dataset
    predictions: Array
    score: Score | None


def evaluate_out_of_fold(predictor: Predictor, result: CrossValidationResult, is_balanced: bool) -> Evaluation:
    """Score each training row with the members that held it out. `is_balanced` selects balanced accuracy."""
    row_indices = result.validation_indices
    dataset = result.dataset.take(row_indices)
    return _evaluate_outputs(
        predictor, dataset, lambda chunk: result.predict_out_of_fold(row_indices[chunk]), is_balanced
    )


def evaluate_dataset(predictor: Predictor, dataset: Dataset, is_balanced: bool) -> Evaluation:
    """Score `dataset` with the full ensemble. `is_balanced` selects balanced accuracy."""
    return _evaluate_outputs(
        predictor, dataset, lambda chunk: predictor.compute_outputs(dataset.features.take(chunk)), is_balanced
    )


def _evaluate_outputs(
    predictor: Predictor, dataset: Dataset, compute_outputs: Callable[[Array], Array], is_balanced: bool
) -> Evaluation:
    """Score `dataset` in chunks, so that the rows × classes matrix of probabilities is never allocated."""
    accumulator = predictor.create_accumulator(is_balanced)
    # The empty array makes the concatenation valid for an empty dataset.
    chunk_predictions = [np.empty(0, np.intp)]
    row_width = dataset.features.numeric.shape[1] + (dataset.class_count or 1)
    for chunk in split_into_chunks(np.arange(len(dataset)), row_width):
        outputs = compute_outputs(chunk)
        predictions = predictor.decode_outputs(outputs)
        accumulator.add(dataset.y[chunk], outputs, predictions)
        chunk_predictions.append(predictions)
    return Evaluation(dataset, np.concatenate(chunk_predictions), accumulator.compute_score())
