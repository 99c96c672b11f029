"""The JSON views of a dataset and of a model's predictions on it, from which the page renders its plots."""

import base64
from typing import Any, Literal

import numpy as np

import minigrad as mg
from minigrad.arrays import Array
from minigrad.display.formatting import escape_unprintable, format_quantity, truncate_names, unescape_spaces
from minigrad.play.datasets import Dataset
from minigrad.play.trainer import Metrics

View = dict[str, Any]
PlotType = Literal["boundary", "curve", "confusion", "residuals"]

MAX_BOUNDARY_CLASSES = 6  # the number of colors in the page's palette
_MAX_PLOTTED_POINTS = 400  # per split
_BOUNDARY_GRID_SIZE = 72
_CURVE_POINT_COUNT = 120
_WORST_EXAMPLE_COUNT = 6


def get_plot_type(dataset: Dataset) -> PlotType:
    """Return the plot type: "curve" or "residuals" for regression, "boundary" or "confusion" for classification."""
    if not dataset.classes:
        return "curve" if dataset.axis_count == 1 else "residuals"
    if dataset.axis_count == 2 and len(dataset.classes) <= MAX_BOUNDARY_CLASSES:
        return "boundary"
    return "confusion"


def build_dataset_view(dataset: Dataset) -> View:
    """Return the view of `dataset`, which is constant during a run."""
    plot_type = get_plot_type(dataset)
    view: View = {
        "plotType": plot_type,
        "inputNames": dataset.input_names,
        "classes": dataset.classes,
        "shortClassNames": truncate_names(dataset.classes, 18),
        "targetName": dataset.target_name,
        "trainingRowCount": len(dataset.X),
        "testRowCount": len(dataset.X_test),
        "isTable": dataset.table is not None,
    }
    if dataset.table:
        view["columnSummaries"] = [
            (escape_unprintable(name), unescape_spaces(summary)) for name, summary in dataset.table.accounts
        ]
        view["warnings"] = list(map(unescape_spaces, dataset.table.notes))
    if plot_type in ("boundary", "curve"):
        view["trainingPoints"] = _build_scatter_points(dataset, *dataset.training_sample)
        view["testPoints"] = _build_scatter_points(dataset, *dataset.test_sample)
        view["axisLimit"] = compute_axis_limit(dataset)
    return view


def build_metrics_view(dataset: Dataset, metrics: Metrics) -> View:
    """Return the loss and a formatted metric: the accuracy, or the RMSE in the target's original units."""
    if metrics.accuracy is not None:
        return {"loss": metrics.loss, "metricName": "accuracy", "metricText": f"{metrics.accuracy:.1%}"}
    target_scale = dataset.table.scale if dataset.table else 1
    return {"loss": metrics.loss, "metricName": "RMSE", "metricText": format_quantity(metrics.loss**0.5 * target_scale)}


@mg.no_grad()
def build_predictions_view(model: mg.nn.Module, dataset: Dataset) -> View:
    """Return the predictions of `model` in the form that the dataset's plot type needs."""
    return _VIEW_BUILDERS[get_plot_type(dataset)](model, dataset)


def compute_axis_limit(dataset: Dataset) -> float:
    """Return the limit of the plot's input axes, which range from -limit to +limit."""
    return 1.06 * max(float(np.abs(X[:_MAX_PLOTTED_POINTS]).max()) for X in (dataset.X, dataset.X_test)) or 1.0


def build_input_grid(dataset: Dataset, grid_size: int) -> Array:
    """Return model inputs at the cell centers of a grid with `grid_size` cells per axis, row by row from the top."""
    centers = ((np.arange(grid_size, dtype=np.float32) + 0.5) / grid_size * 2 - 1) * compute_axis_limit(dataset)
    axes = (centers, -centers)[: dataset.axis_count]
    coordinates = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, dataset.axis_count)
    indicator_count = dataset.X.shape[1] - dataset.axis_count
    return np.pad(coordinates, [(0, 0), (0, indicator_count)])  # the missing-value indicators are 0


def encode_int8(values: Array) -> str:
    """Quantize `values` from [-1, 1] to int8, and return the bytes in base64."""
    quantized_values = np.rint(127 * np.nan_to_num(values).clip(-1, 1)).astype(np.int8)
    return base64.b64encode(quantized_values.tobytes()).decode()


def _build_scatter_points(dataset: Dataset, X: Array, y: Array) -> list[list[float]]:
    """Return the coordinates of each plotted point, followed by its class index or its target."""
    targets = y[:_MAX_PLOTTED_POINTS]
    if not dataset.classes:
        targets = dataset.unscale_targets(targets)
    return np.column_stack([X[:_MAX_PLOTTED_POINTS, : dataset.axis_count], targets]).tolist()


def _build_boundary_view(model: mg.nn.Module, dataset: Dataset) -> View:
    probabilities = model(build_input_grid(dataset, _BOUNDARY_GRID_SIZE)).softmax().data
    return {"gridSize": _BOUNDARY_GRID_SIZE, "probabilities": encode_int8(probabilities)}


def _build_curve_view(model: mg.nn.Module, dataset: Dataset) -> View:
    X = build_input_grid(dataset, _CURVE_POINT_COUNT)
    return {"curve": np.column_stack([X[:, 0], dataset.unscale_targets(model(X).data)]).tolist()}


def _build_confusion_view(model: mg.nn.Module, dataset: Dataset) -> View:
    X, y_true = dataset.test_sample
    logits = model(X)
    y_pred = logits.data.argmax(axis=1)
    probabilities = logits.softmax().data
    losses = mg.nn.cross_entropy(logits, y_true, reduction="none").data
    worst_examples = []
    for i in np.argsort(-losses)[:_WORST_EXAMPLE_COUNT]:
        prediction = f"{dataset.classes[y_pred[i]]} ({probabilities[i, y_pred[i]]:.0%})"
        worst_examples.append(_build_example_view(dataset, i, dataset.classes[y_true[i]], prediction))
    class_count = len(dataset.classes)
    counts = np.bincount(y_true * class_count + y_pred, minlength=class_count**2)
    return {"confusionMatrix": counts.reshape(class_count, class_count).tolist(), "worstExamples": worst_examples}


def _build_residuals_view(model: mg.nn.Module, dataset: Dataset) -> View:
    assert dataset.table is not None  # no built-in regression dataset has more than one input
    X, y = dataset.test_sample
    y_true = dataset.unscale_targets(y)
    y_pred = dataset.unscale_targets(model(X).data[:, 0])
    residuals = y_true - y_pred
    # Targets whose mean is large relative to their scale, such as timestamps, need more significant digits.
    digit_count = min(15, 4 + int(np.log10(1 + abs(dataset.table.centre) / dataset.table.scale)))
    worst_examples = [
        _build_example_view(
            dataset, i, format_quantity(y_true[i], digit_count), format_quantity(y_pred[i], digit_count)
        )
        for i in np.argsort(-np.abs(residuals))[:_WORST_EXAMPLE_COUNT]
    ]
    points = np.column_stack([y_pred, residuals])[:_MAX_PLOTTED_POINTS]
    return {"residuals": points.tolist(), "worstExamples": worst_examples}


def _build_example_view(dataset: Dataset, row_index: int, target: str, prediction: str) -> View:
    view = {"target": target, "prediction": prediction}
    if dataset.image_size:
        return view | {"image": encode_int8(dataset.X_test[row_index]), "imageSize": dataset.image_size}
    assert dataset.table is not None
    return view | {"rowLabel": str(dataset.table.test_rows[row_index])}


_VIEW_BUILDERS = {
    "boundary": _build_boundary_view,
    "curve": _build_curve_view,
    "confusion": _build_confusion_view,
    "residuals": _build_residuals_view,
}
