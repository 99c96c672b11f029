"""Learning curves and per-layer curves. Each is a separate narrow figure, and the HTML lays them out side by side."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter
from numpy.lib.stride_tricks import sliding_window_view

from minigrad.arrays import Array
from minigrad.display.formatting import format_quantity
from minigrad.display.plotting import add_legend, create_axes, encode_data_url, get_color, mask_for_log_axis, style_axes

if TYPE_CHECKING:
    from minigrad.monitor.step_log import LayerHistory
    from minigrad.train.history import History

# Maps a legend label to the x values (steps or epochs) and the y values of a line.
type Series = Mapping[str, tuple[Sequence[float], Sequence[float]]]

# For a model with more layers, only the first and the last MAX_PLOTTED_LAYERS // 2 are plotted.
MAX_PLOTTED_LAYERS = 12

# Lines with at least this many points are drawn without markers.
_MIN_POINTS_WITHOUT_MARKERS = 30

# Maps an attribute of LayerHistory to the title of its figure.
_LAYER_METRIC_TITLES = {"grad_norm": "Gradient norm", "update_norm": "Update size", "effective_rate": "Effective rate"}


class Chart(NamedTuple):
    """A rendered figure for an HTML `<img>` element: `title` is its alt text, and `url` its data URL."""

    title: str
    url: str


def render_chart(figure: Figure) -> Chart:
    """Render `figure` as a `Chart` with the title of its first axes."""
    return Chart(figure.axes[0].get_title("left"), encode_data_url(figure))


def plot_history(history: History, baseline: float = np.nan, restored_epoch: int | None = None) -> list[Figure]:
    """Plot the losses, each metric and, unless it is constant, the learning rate against the epoch.

    Args:
        history: The result of `fit`. If it has no epochs, no figures are returned.
        baseline: The loss at which to draw a horizontal line, or NaN for no line.
        restored_epoch: The epoch whose weights the model has. It is marked in place of `history.best_epoch`.
    """
    epochs = range(1, len(history.loss) + 1)
    if not epochs:
        return []
    annotation = None
    if restored_epoch:
        annotation = (restored_epoch, f"restored epoch, {restored_epoch}")
    elif history.best_epoch:
        annotation = (history.best_epoch, f"best epoch, {history.best_epoch}")
    losses = {"training": history.loss, "validation": history.val_loss}
    loss_series = {name: (epochs[-len(values) :], values) for name, values in losses.items() if values}
    figures = [plot_losses(loss_series, "epoch", baseline, annotation)]

    metrics = dict(history.metrics)
    if max(history.lr) > min(history.lr):
        metrics["Learning rate"] = history.lr
    for name, values in metrics.items():
        axes = _plot_series({name: (epochs, values)})
        figures.append(_style_time_axes(axes, name, "epoch"))
    return figures


def plot_losses(series: Series, xlabel: str, baseline: float, annotation: tuple[int, str] | None = None) -> Figure:
    """Plot losses, on a log scale if all are positive. `annotation` is the x value and label of a vertical line."""
    axes = _plot_series(series, baseline)
    if annotation is not None:
        x, label = annotation
        axes.axvline(x, color="0.5", linestyle=":", label=label)
    losses = np.concatenate([np.empty(0), *(values for _, values in series.values())])
    if (losses[np.isfinite(losses)] > 0).all() and not baseline <= 0:  # A NaN baseline permits the log scale.
        use_log_scale(axes)
    add_legend(axes)
    return _style_time_axes(axes, "Loss", xlabel)


def plot_accuracies(series: Series, xlabel: str, baseline: float) -> Figure:
    """Plot accuracies on an axis from 0% to 100%, with a horizontal line at `baseline` unless it is NaN."""
    axes = _plot_series(series, baseline)
    axes.set_ylim(-0.02, 1.02)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(axes)
    return _style_time_axes(axes, "Accuracy", xlabel)


def plot_layer_histories(layer_histories: Mapping[str, LayerHistory]) -> list[Figure]:
    """Return one figure per layer metric, with each layer's values and running median. The keys are legend labels."""
    layers = list(layer_histories.items())
    if not layers:
        return []
    if len(layers) > MAX_PLOTTED_LAYERS:
        half_count = MAX_PLOTTED_LAYERS // 2
        layers = layers[:half_count] + layers[-half_count:]
    figures = []
    for metric_name, title in _LAYER_METRIC_TITLES.items():
        axes = create_axes(3 + 0.1 * len(layers))
        for index, (label, layer_history) in enumerate(layers):
            steps = layer_history.step
            values = mask_for_log_axis(getattr(layer_history, metric_name))
            color = get_color(index)
            axes.plot(steps, values, color=color, linewidth=0.6, alpha=0.3)
            axes.plot(steps, _compute_running_median(values), color=color, marker=_get_marker(len(steps)), label=label)
        use_log_scale(axes)
        add_legend(axes)
        figures.append(_style_time_axes(axes, title, "step"))
    return figures


def use_log_scale(axes: Axes) -> None:
    """Make the y axis logarithmic, unless `axes` has no data or its data is not positive."""
    y_min, y_max = axes.dataLim.intervaly
    if 0 < y_min <= y_max:
        # Without this margin, autoscaling would magnify the rounding errors of a constant series.
        axes.set_ylim(y_min / 2, y_max * 2)
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if y_max < 30 * y_min else (1,), numticks=7))
        # The default formatter uses superscript exponents, which are too small to read.
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: format_quantity(value)))
        axes.yaxis.set_minor_formatter(NullFormatter())


def _plot_series(series: Series, baseline: float = np.nan) -> Axes:
    axes = create_axes()
    for index, (label, (x_values, y_values)) in enumerate(series.items()):
        clipped_values = np.where(np.isfinite(y_values), np.clip(y_values, -1e100, 1e100), np.nan)
        axes.plot(x_values, clipped_values, marker=_get_marker(len(y_values)), color=get_color(index), label=label)
    if np.isfinite(baseline):
        axes.axhline(baseline, color="0.3", linestyle="--", linewidth=1, label="baseline")
    return axes


def _get_marker(point_count: int) -> str:
    return "." if point_count < _MIN_POINTS_WITHOUT_MARKERS else ""


def _compute_running_median(values: Array) -> Array:
    window_radius = min(len(values) // 30, 10)
    padded_values = np.pad(values, window_radius, "reflect")
    return np.median(sliding_window_view(padded_values, 2 * window_radius + 1), axis=1)


def _style_time_axes(axes: Axes, title: str, xlabel: str) -> Figure:
    """Add integer x ticks and a grid to `axes`, apply `style_axes`, and return the figure."""
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: format_quantity(value)))
    axes.grid(color="0.92")
    return style_axes(axes, title, xlabel)
