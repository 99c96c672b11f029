"""The report's summary of predictions: a score, a confusion matrix or residuals, and a map for two-input models."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure

from minigrad.arrays import Array
from minigrad.autograd.tensor import Tensor
from minigrad.display.curves import Chart, render_chart
from minigrad.display.formatting import compute_rms, format_quantity, truncate_names, validate_names
from minigrad.display.html import Tile
from minigrad.display.plotting import add_legend, create_axes, get_color, style_axes, truncate_to_width
from minigrad.display.sections import Section
from minigrad.explain.batches import Predictions
from minigrad.explain.error_examples import (
    ErrorExamples,
    InputFormatter,
    select_largest_errors,
    select_misclassified_examples,
)

MAX_DISPLAYED_CLASSES = 30
MAX_SCATTER_POINTS = 2000
_MAX_LISTED_CONFUSIONS = 15
_GRID_SIZE = 200
_SMALL_SCREEN_WIDTH = 36  # in digits


class ConfusionMatrix(NamedTuple):
    """Row counts by true class (first index) and predicted class (second index), with properties for the template."""

    class_names: list[str]
    counts: list[list[int]]

    @property
    def column_names(self) -> list[str]:
        """The class names, shortened for the column headers."""
        return truncate_names(self.class_names, 20)

    @property
    def has_long_names(self) -> bool:
        """Whether the column headers must be rotated."""
        return max(map(len, self.class_names)) > 2

    @property
    def header_width(self) -> float:
        """The width of the row headers, in em."""
        return min(1 + 0.65 * max(map(len, self.class_names)), 8)

    @property
    def is_wide(self) -> bool:
        """Whether the matrix is too wide for a small screen."""
        cell_width = 1 + len(str(np.max(self.counts)))
        return len(self.class_names) * cell_width + 1.5 * self.header_width > _SMALL_SCREEN_WIDTH

    @property
    def fallback_table(self) -> Section:
        """The most frequent errors, which replace a wide matrix on a small screen."""
        errors = [
            (count, true_label, predicted_label)
            for true_label, row in enumerate(self.counts)
            for predicted_label, count in enumerate(row)
            if count and true_label != predicted_label
        ]
        rows = [
            (self.class_names[true_label], self.class_names[predicted_label], f"{count:,}")
            for count, true_label, predicted_label in sorted(errors, reverse=True)[:_MAX_LISTED_CONFUSIONS]
        ]
        contents = "These are its most frequent errors." if rows else "It contains no errors."
        return Section("", f"The full matrix needs a wider screen. {contents}", ("True", "Predicted", "Rows"), rows)


class PredictionMap(NamedTuple):
    """The data for plotting the predictions of a model with two input features."""

    predict: Callable[[Array], Array]
    X: Array
    feature_names: Sequence[str]


class PredictionSummary(NamedTuple):
    """The parts of a report that describe predictions. A part that does not apply to the task is None or empty."""

    data_description: str = ""  # such as "80 held-out rows"
    score: Tile | None = None
    confusion_matrix: ConfusionMatrix | None = None
    residual_charts: Sequence[Chart] = ()
    map_chart: Chart | None = None
    examples: ErrorExamples | None = None


def summarize_predictions(
    predictions: Predictions | None,
    data_description: str,
    class_names: Sequence[str] | None,
    feature_names: Sequence[str] | None,
    predict: Callable[[Array], Array] | None,
    show_row_index: bool,
) -> PredictionSummary:
    """Return the score and plots for the task. `predict` is None unless the model accepts `predictions.inputs`."""
    if predictions is None:
        return PredictionSummary()
    X, outputs, targets, task = predictions
    formatter = InputFormatter.from_array(X, feature_names, show_row_index)
    has_two_features = X.shape[1:] == (2,) and np.isfinite(X).all()
    prediction_map = None
    if predict is not None and has_two_features and _accepts_floats(predict, X) and targets.size == len(X):
        prediction_map = PredictionMap(predict, X, feature_names or ["column 0", "column 1"])

    class_count = predictions.class_count
    if not class_count:
        y_pred = Tensor(outputs).sigmoid().data if task == "logistic" else outputs
        return summarize_regression(
            targets.astype(float), y_pred.reshape(targets.shape), formatter, data_description, prediction_map
        )

    def predict_labels(inputs: Array) -> Array:
        assert predict is not None
        return predictions._replace(outputs=predict(inputs)).predicted_labels

    if prediction_map is not None:
        prediction_map = prediction_map._replace(predict=predict_labels)
    names = validate_names("class_names", class_names, class_count) or [str(label) for label in range(class_count)]
    logits = Tensor(outputs)
    confidence = logits.softmax().max(axis=1) if task == "multiclass" else logits.abs().sigmoid()
    return summarize_classification(
        predictions.true_labels,
        predictions.predicted_labels,
        confidence.data.ravel(),
        names,
        formatter,
        data_description,
        prediction_map,
    )


def _accepts_floats(predict: Callable[[Array], Array], X: Array) -> bool:
    """Return False for a model whose inputs are embedding indices, which cannot be evaluated on a continuous grid."""
    try:
        predict(X[:2].astype(np.float32))
    except TypeError, IndexError:
        return False
    return True


def summarize_classification(
    y_true: Array,
    y_pred: Array,
    confidence: Array | None,
    class_names: Sequence[str],
    formatter: InputFormatter,
    data_description: str,
    prediction_map: PredictionMap | None,
) -> PredictionSummary:
    """Return the accuracy, the confusion matrix, the decision boundary and the misclassified examples."""
    accuracy = (y_true == y_pred).mean()
    baseline_accuracy = np.bincount(y_true).max() / len(y_true)
    map_chart = None
    if prediction_map is not None:
        map_chart = render_chart(_plot_decision_boundary(prediction_map, y_true, class_names))
    return PredictionSummary(
        data_description,
        Tile("Accuracy", f"{accuracy:.1%}", f"on {data_description}; the baseline is {baseline_accuracy:.1%}"),
        _compute_confusion_matrix(y_true, y_pred, class_names),
        map_chart=map_chart,
        examples=select_misclassified_examples(formatter, y_true, y_pred, confidence, class_names, data_description),
    )


def summarize_regression(
    y_true: Array, y_pred: Array, formatter: InputFormatter, data_description: str, prediction_map: PredictionMap | None
) -> PredictionSummary:
    """Return the RMSE, the residual plots, the prediction map and the examples with the largest errors."""
    target_mean = (y_true / len(y_true)).sum(axis=0)  # divide first, so that the sum cannot overflow
    caption = f"on {data_description}; the baseline is {format_quantity(compute_rms(y_true - target_mean))}"
    return PredictionSummary(
        data_description,
        Tile("Root mean square error", format_quantity(compute_rms(y_pred - y_true)), caption),
        residual_charts=[render_chart(figure) for figure in _plot_residuals(y_true, y_pred)],
        map_chart=None if prediction_map is None else render_chart(_plot_regression_map(prediction_map, y_true)),
        examples=select_largest_errors(formatter, y_true, y_pred, data_description),
    )


def _compute_confusion_matrix(y_true: Array, y_pred: Array, class_names: Sequence[str]) -> ConfusionMatrix:
    """Count label pairs. Classes beyond the `MAX_DISPLAYED_CLASSES` most frequent share the last row and column."""
    class_counts = np.bincount(y_true, minlength=len(class_names))
    displayed_labels = np.sort(np.argsort(-class_counts, kind="stable")[:MAX_DISPLAYED_CLASSES])
    index_by_label = np.full(len(class_names), len(displayed_labels))
    index_by_label[displayed_labels] = np.arange(len(displayed_labels))
    displayed_names = [class_names[label] for label in displayed_labels]
    if len(class_names) > MAX_DISPLAYED_CLASSES:
        displayed_names.append(f"{len(class_names) - MAX_DISPLAYED_CLASSES:,} others")
    counts = np.zeros((len(displayed_names), len(displayed_names)), int)
    np.add.at(counts, (index_by_label[y_true], index_by_label[y_pred]), 1)
    return ConfusionMatrix(truncate_names(displayed_names, 60), counts.tolist())


def _plot_residuals(y_true: Array, y_pred: Array) -> list[Figure]:
    indices = _sample_indices(y_true.size)
    y_true = y_true.ravel()[indices]
    y_pred = y_pred.ravel()[indices]

    target_axes = create_axes()
    target_axes.scatter(y_pred, y_true, s=9, alpha=0.5, linewidths=0)
    target_axes.axline((y_true[0], y_true[0]), slope=1, color="0.3", linewidth=1)
    residual_axes = create_axes()
    residual_axes.scatter(y_pred, y_true - y_pred, s=9, alpha=0.5, linewidths=0)
    residual_axes.axhline(0, color="0.3", linewidth=1)
    for axes in (target_axes, residual_axes):
        axes.locator_params(axis="x", nbins=4)
    return [
        style_axes(target_axes, "Target against prediction", "prediction", "target"),
        style_axes(residual_axes, "Residuals", "prediction", "target − prediction"),
    ]


def _plot_decision_boundary(prediction_map: PredictionMap, y_true: Array, class_names: Sequence[str]) -> Figure:
    class_count = len(class_names)
    has_legend = class_count <= MAX_DISPLAYED_CLASSES
    figure, axes = _create_map_axes(prediction_map, legend_height=0.2 * class_count if has_legend else 0)
    extent, grid_labels = _predict_on_grid(prediction_map)
    class_colors = [get_color(label) for label in range(class_count)]
    color_options: dict[str, Any] = {"cmap": ListedColormap(class_colors), "vmin": -0.5, "vmax": class_count - 0.5}
    axes.imshow(grid_labels, extent=extent, origin="lower", aspect="auto", alpha=0.25, **color_options)
    _scatter_rows(axes, prediction_map.X, y_true, **color_options)
    if has_legend:
        handles = [axes.plot([], [], "o", color=class_color)[0] for class_color in class_colors]
        add_legend(axes, handles, class_names)
    return figure


def _plot_regression_map(prediction_map: PredictionMap, y_true: Array) -> Figure:
    figure, axes = _create_map_axes(prediction_map)
    extent, grid_values = _predict_on_grid(prediction_map)
    color_norm = Normalize(y_true.min(), y_true.max())
    image = axes.imshow(grid_values, extent=extent, origin="lower", aspect="auto", norm=color_norm)
    _scatter_rows(axes, prediction_map.X, y_true, norm=color_norm)
    figure.colorbar(image, label="prediction (points: target)")
    return figure


def _create_map_axes(prediction_map: PredictionMap, legend_height: float = 0) -> tuple[Figure, Axes]:
    axes = create_axes(3.9 + legend_height)
    figure = style_axes(axes, "Prediction", *truncate_to_width(prediction_map.feature_names, 30))
    axes.locator_params(axis="x", nbins=5)
    return figure, axes


def _predict_on_grid(prediction_map: PredictionMap) -> tuple[tuple[float, float, float, float], Array]:
    """Return the extent of a grid that covers the inputs, and the prediction at every grid point."""
    minimum = np.nanmin(prediction_map.X, axis=0).astype(float)
    maximum = np.nanmax(prediction_map.X, axis=0).astype(float)
    margin = np.where(maximum > minimum, (maximum - minimum) / 10, np.maximum(1, np.abs(maximum) / 10))
    xs, ys = np.linspace(minimum - margin, maximum + margin, _GRID_SIZE).T
    grid_points = np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2)
    grid_values = prediction_map.predict(grid_points).reshape(_GRID_SIZE, _GRID_SIZE)
    return (xs[0], xs[-1], ys[0], ys[-1]), grid_values


def _scatter_rows(axes: Axes, X: Array, y_true: Array, **color_options: Any) -> None:
    indices = _sample_indices(len(X))
    axes.scatter(
        X[indices, 0], X[indices, 1], c=y_true[indices], s=16, edgecolors="white", linewidths=0.4, **color_options
    )


def _sample_indices(row_count: int) -> Array:
    return np.random.default_rng(0).choice(row_count, min(row_count, MAX_SCATTER_POINTS), replace=False)
