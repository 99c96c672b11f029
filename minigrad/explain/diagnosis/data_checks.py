"""Checks of input and target scaling. Default initializations and learning rates assume values of order 1."""

from collections.abc import Iterator, Sequence

import numpy as np

from minigrad.arrays import Array
from minigrad.display.formatting import compute_rms, format_quantity
from minigrad.explain.batches import DatasetBatch
from minigrad.explain.diagnosis.context import DiagnosisContext
from minigrad.explain.diagnosis.findings import Finding, join_cases
from minigrad.explain.diagnosis.network_checks import find_layer_nodes

MAX_RMS = 20
# The minimum standard deviation, relative to max(1, |mean|).
MIN_RELATIVE_STD = 0.005


def check_data_scale(context: DiagnosisContext) -> Iterator[Finding]:
    """Detect badly scaled input columns and regression targets.

    Inputs are checked as the first layer receives them where possible, because the model may standardize them itself.
    """
    layers_per_graph = [find_layer_nodes(graph) for graph in context.initial_graphs]
    input_nodes = [layers[0].inputs[0] for layers in layers_per_graph if layers]
    if context.objective is not None:
        batch = context.training_set.batches[0]
        assert isinstance(batch, DatasetBatch)
        X = batch.dataset.X[batch.row_indices]
        features = X.reshape(len(X), -1)
        # Integer inputs with a trainable op before the first layer are probably embedding indices.
        if X.dtype.kind == "f" or not input_nodes or input_nodes[0].grad is None:
            if input_nodes and input_nodes[0].value.shape == features.shape:
                features = input_nodes[0].value
            yield from _check_input_columns(features, context.feature_names)
    elif input_nodes and input_nodes[0].op is None and len({node.value.shape[1:] for node in input_nodes}) == 1:
        features = np.concatenate([np.atleast_2d(node.value) for node in input_nodes])
        yield from _check_input_columns(features.reshape(len(features), -1), None)

    predictions = context.training_set.predictions
    if predictions is not None and predictions.task == "regression":
        yield from _check_target_columns(predictions.targets.reshape(len(predictions.targets), -1))


def _check_input_columns(X: Array, feature_names: Sequence[str] | None) -> Iterator[Finding]:
    labels = [f"column {i}" if feature_names is None else f"column '{feature_names[i]}'" for i in range(X.shape[1])]
    cases = _describe_badly_scaled_columns(X, labels)
    if cases:
        yield Finding(
            "badly_scaled_column",
            f"{join_cases(cases)} The best learning rate for a weight depends on the squared scale of its input, "
            "so no single learning rate suits both this scale and values of order 1.",
            "Standardize the non-constant columns: X = (X - X.mean(axis=0)) / X.std(axis=0). "
            "Use the same means and standard deviations at prediction time.",
        )


def _check_target_columns(y: Array) -> Iterator[Finding]:
    labels = ["the target"] if y.shape[1] == 1 else [f"target column {i}" for i in range(y.shape[1])]
    cases = _describe_badly_scaled_columns(y, labels)
    if cases:
        yield Finding(
            "badly_scaled_target",
            f"{join_cases(cases)} A newly initialized model has outputs of order 1, "
            "so most of the training is spent on learning the scale.",
            "Train on (y - y.mean()) / y.std(), and apply the inverse transform to the predictions.",
        )


def _describe_badly_scaled_columns(matrix: Array, labels: Sequence[str]) -> list[str]:
    cases = []
    for label, values in zip(labels, matrix.T, strict=True):
        column = values.astype(np.float64)
        mean = column.mean()
        std = column.std()
        # A sparse column, such as a rare one-hot category or a border pixel, has a low variance but is harmless.
        is_mostly_constant = (column == np.median(column)).mean() >= 0.5
        has_low_variance = std < MIN_RELATIVE_STD * max(1, abs(mean)) and not is_mostly_constant
        if compute_rms(column) > MAX_RMS or has_low_variance:
            cases.append(f"{label} has mean {format_quantity(mean)} and standard deviation {format_quantity(std)}")
    return cases
