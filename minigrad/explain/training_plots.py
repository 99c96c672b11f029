"""The report's summary of optimization: learning curves, the loss along one step, and the curvature."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from minigrad.display import curves
from minigrad.display.curves import Chart, render_chart, use_log_scale
from minigrad.display.formatting import format_quantity
from minigrad.display.html import Tile
from minigrad.display.plotting import create_axes, get_color, style_axes
from minigrad.explain.batches import Batch
from minigrad.explain.diagnosis.context import DiagnosisContext, Evaluation, EvaluationSet
from minigrad.explain.diagnosis.curvature import measure_stability
from minigrad.explain.diagnosis.learning_rate_checks import compute_interpolated_losses
from minigrad.snapshot import ModelWeights
from minigrad.train.history import History

# The multiples of a step at which its loss profile is evaluated.
STEP_MULTIPLES = np.linspace(-1, 3, 41)
_MAX_PLOTTED_LOSS = 1e100


class LossProfile(NamedTuple):
    """A plot of the loss along the direction of one step."""

    figure: Chart
    caption: str


class CurvatureSummary(NamedTuple):
    """The curvature and the stability limit, as headline tiles and as text."""

    tiles: list[Tile]
    caption: str


def plot_learning_curves(context: DiagnosisContext, full_history: History | None) -> list[Figure]:
    """Plot the loss and accuracy by epoch for a `fit` run, or by step for a watched loop.

    If the model was restored from an earlier epoch, `full_history` also contains the losses of the later epochs.
    """
    history = context.history
    monitor = context.monitor
    has_losses = bool(history.loss) if history else bool(monitor and monitor.loss_curve)
    if not context.training_set.batches or not has_losses:
        return []
    baseline = (context.validation_set or context.training_set).baseline

    if history is not None:
        unit = "epoch"
        steps_per_unit = history.steps / len(history.loss) or 1
        evaluations = [evaluation for evaluation in context.evaluations if evaluation.step <= history.steps]
        restored_epoch = len(history.loss) if full_history else None
        figures = curves.plot_history(full_history or history, baseline.loss, restored_epoch)
    else:
        assert monitor is not None
        unit = "step"
        steps_per_unit = 1
        evaluations = [evaluation for evaluation in context.evaluations if evaluation.step < context.step_count]
        evaluations.append(context.final_evaluation)
        validation_losses = [evaluation.validation and evaluation.validation.loss for evaluation in evaluations]
        losses: dict[str, Any] = {"training": tuple(zip(*monitor.loss_curve, strict=True))}
        losses |= _build_series(evaluations, {"validation": validation_losses}, steps_per_unit)
        figures = [curves.plot_losses(losses, unit, baseline.loss)]

    accuracies = {
        "training": [evaluation.training.accuracy for evaluation in evaluations],
        "validation": [evaluation.validation and evaluation.validation.accuracy for evaluation in evaluations],
    }
    accuracy_series = _build_series(evaluations, accuracies, steps_per_unit)
    if accuracy_series:
        figures.insert(1, curves.plot_accuracies(accuracy_series, unit, baseline.accuracy or math.nan))
    return figures


def _build_series(
    evaluations: Sequence[Evaluation], values_by_label: dict[str, Any], steps_per_unit: float
) -> dict[str, Any]:
    """Return (x, y) data by label, omitting any series that is empty or has a missing value."""
    times = [evaluation.step / steps_per_unit for evaluation in evaluations]
    return {label: (times, values) for label, values in values_by_label.items() if values and None not in values}


def plot_loss_profile(
    context: DiagnosisContext,
    batch: Batch,
    start_weights: ModelWeights,
    end_weights: ModelWeights,
    step_description: str,
) -> LossProfile | None:
    """Plot the loss of `batch` along the line through both sets of weights. Return None if it starts non-finite."""
    with context.use_weights(start_weights):
        losses = np.array(
            compute_interpolated_losses(EvaluationSet([batch]), start_weights, end_weights, STEP_MULTIPLES.tolist())
        )
    start_loss, end_loss = losses[np.isin(STEP_MULTIPLES.round(6), (0, 1))]
    if not math.isfinite(start_loss):
        return None

    axes = create_axes()
    plotted_losses = np.where(losses < _MAX_PLOTTED_LOSS, losses, np.nan)
    axes.plot(STEP_MULTIPLES, plotted_losses, color=get_color(0))
    for multiple, loss, label in ((0, start_loss, "before"), (1, end_loss, "after")):
        axes.plot(multiple, loss if loss < _MAX_PLOTTED_LOSS else np.nan, "o", color="0.15", zorder=3)
        axes.annotate(label, (multiple, loss), (0, 9), textcoords="offset points", ha="center")
    axes.margins(y=0.15)
    if 0 < 100 * losses.min() < np.nanmax(plotted_losses, initial=0):
        use_log_scale(axes)
    axes.grid(color="0.92")
    figure = style_axes(axes, "Loss along the step", "multiple of the step")

    digits = 3 if abs(end_loss - start_loss) > 0.01 * abs(start_loss) else 6
    caption = (
        f"{step_description} changes the loss of its own batch "
        f"from {format_quantity(start_loss, digits)} to {format_quantity(end_loss, digits)}. "
    )
    if losses.min() < losses.max():
        caption += _describe_minimum(STEP_MULTIPLES[losses.argmin()])
    return LossProfile(render_chart(figure), caption)


def _describe_minimum(best_multiple: float) -> str:
    if best_multiple == STEP_MULTIPLES[0]:
        return "It is not a descent direction for this batch, which can happen with momentum."
    if best_multiple == STEP_MULTIPLES[-1]:
        return (
            "The loss is still decreasing at three times the step. That is normal for small batches, "
            "because the learning rate must also suit the other batches."
        )
    return f"The minimum along this line is at {best_multiple + 0.0:.1f} times the step."


def summarize_curvature(context: DiagnosisContext) -> CurvatureSummary | None:
    """Return the curvature section of the report, or None if the curvature cannot be measured."""
    stability = measure_stability(context)
    if stability is None:
        return None
    tiles = [Tile("Largest curvature", format_quantity(stability.curvature), "the Hessian's largest eigenvalue")]
    if stability.curvature_limit > 0:
        if not stability.has_fixed_limit:
            subtitle = f"with {stability.optimizer_name}'s per-weight scaling"
            tiles.append(Tile("Preconditioned", format_quantity(stability.preconditioned_curvature), subtitle))
        subtitle = f"for {stability.optimizer_name} at lr = {format_quantity(stability.lr)}"
        tiles.append(Tile("Stability limit", format_quantity(stability.curvature_limit), subtitle))
    if stability.limit_ratio > 0:
        percentage = f"{format_quantity(100 * stability.limit_ratio, 2)}%"
        tiles.append(Tile("Fraction of the limit", percentage, "steps are stable below 100%"))
    caption = stability.description
    if 0.5 < stability.limit_ratio < 2:
        caption += " Successful runs are often near the limit, because training increases the curvature up to it."
    return CurvatureSummary(tiles, caption)
