"""The HTML report of a training run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minigrad import nn
from minigrad.arrays import Array
from minigrad.display import curves
from minigrad.display.formatting import escape_unprintable, format_quantity, resolve_feature_names, validate_names
from minigrad.display.html import HtmlPage, Tile, render_template
from minigrad.display.sections import Section
from minigrad.explain.batches import Batch, DatasetBatch, Predictions, compute_predictions
from minigrad.explain.diagnosis.context import DiagnosisContext
from minigrad.explain.diagnosis.diagnose import run_checks
from minigrad.explain.diagnosis.findings import Diagnosis
from minigrad.explain.dry_run import build_objective, clone_optimizer, is_schedule_finished
from minigrad.explain.graph import build_layouts, name_constants
from minigrad.explain.layer_names import get_display_name
from minigrad.explain.prediction_plots import PredictionSummary, summarize_predictions
from minigrad.explain.trace import Trace, trace_batch
from minigrad.explain.training_plots import plot_learning_curves, plot_loss_profile, summarize_curvature
from minigrad.io.files import FilePath
from minigrad.optim import Optimizer
from minigrad.snapshot import ModelWeights
from minigrad.train.data import prepare_validation_data
from minigrad.train.history import History
from minigrad.train.objective import Loss, get_loss_name

TRACE_BATCH_SIZE = 32


def report(
    path: FilePath,
    model: nn.Module,
    X: ArrayLike,
    y: ArrayLike,
    *,
    loss: Loss,
    optimizer: Optimizer,
    history: History,
    validation: tuple[ArrayLike, ArrayLike] | None = None,
    class_names: Sequence[str] | None = None,
    feature_names: Sequence[str] | None = None,
    title: str = "Training report",
) -> HtmlPage:
    """Write a self-contained HTML report of a completed `fit` run, without modifying the model or the optimizer.

    The report needs no network access and fits a phone screen. It contains:

    - the current score next to the baseline, which is the score of the best constant prediction;
    - the diagnosis and the learning curves;
    - a confusion matrix, in which classes beyond the 30 most frequent are pooled, or residual plots;
    - the decision boundary, if the model has two numeric inputs;
    - the 12 rows with the largest errors, including their inputs, so the file contains some of the data;
    - every layer's gradient and update norms over time;
    - the loss along the last measured step, from -1 to 3 times that step;
    - the Hessian's largest eigenvalue next to the optimizer's stability limit, from 20 exact Hessian-vector products
      on up to 2,048 rows. It is omitted if an op has no second derivative;
    - a trace of the next step, with its graph.

    Args:
        path: The output file.
        model: The trained model.
        X: The training inputs.
        y: The training targets.
        loss: The loss function of the run.
        optimizer: The optimizer of the run.
        history: The result of `fit`, or the history of its `DivergenceError`. The accuracy curve, the layer plots and
            the checks of past steps need `fit(monitor=True)`. A pickled or copied history has no step snapshots.
        validation: `(X, y)` to evaluate the predictions on. The default is the training data.
        class_names: One name per class.
        feature_names: One name per input column. The default is a DataFrame's column names.
        title: The title of the report.

    Returns:
        The report. Its `html` attribute is the file's content, and it renders in Jupyter.

    Raises:
        TypeError: If `history` is not a `History`, or `loss` is not callable.
        ValueError: If `fit` would reject the data, or a list of names has the wrong length.
    """
    objective = build_objective(model, X, y, loss, optimizer)
    if not isinstance(history, History):
        raise TypeError(
            f"history must be the History that fit returned, got {type(history).__name__}. "
            "For a custom training loop, use `with explain.watch(model, optimizer) as run:`, then run.report(path)"
        )
    if validation is not None:
        objective.validation = prepare_validation_data(validation, objective.training, objective.dtype)
    feature_names = resolve_feature_names(feature_names, X, objective.training.X[0].size)
    page = build_report(DiagnosisContext.from_fit(objective, optimizer, history), class_names, feature_names, title)
    page.save(path)
    return page


def build_report(
    context: DiagnosisContext, class_names: Sequence[str] | None, feature_names: Sequence[str] | None, title: str
) -> HtmlPage:
    """Activate `context`, evaluate and diagnose its model, and return the rendered report."""
    with context.activate():
        summary = _evaluate_predictions(context, class_names, feature_names)
        return Report(context, summary, run_checks(context)).render_page(title, _build_headline(context, summary))


def _evaluate_predictions(
    context: DiagnosisContext, class_names: Sequence[str] | None, feature_names: Sequence[str] | None
) -> PredictionSummary:
    """Summarize the predictions on the validation or training set, and store the validated `context.feature_names`."""
    evaluation_set = context.validation_set or context.training_set
    predictions = evaluation_set.predictions if evaluation_set.batches else None
    if predictions is None:
        return PredictionSummary()
    batch = evaluation_set.batches[0]
    # Constant targets on a tape, as in a GAN's generator loss, do not measure the model's quality.
    if not isinstance(batch, DatasetBatch) and not np.ptp(predictions.targets):
        return PredictionSummary()
    feature_names = validate_names("feature_names", feature_names, predictions.inputs[0].size)
    context.feature_names = feature_names

    if isinstance(batch, DatasetBatch):
        # The batch may be a sample, so predict on the full dataset.
        dataset = batch.dataset
        predictions = compute_predictions(context.model, dataset.X, dataset.y, predictions.task == "logistic")
        description = f"{len(dataset.X):,} {'held-out' if context.validation_set else 'training'} rows"
        return summarize_predictions(
            predictions, description, class_names, feature_names, context.model.predict, show_row_index=True
        )
    predictions = predictions.drop_duplicates()
    description = f"{len(predictions.targets):,} sampled training rows"
    predict = _get_predict_function(context.model, predictions)
    return summarize_predictions(predictions, description, class_names, feature_names, predict, show_row_index=False)


def _get_predict_function(model: nn.Module, predictions: Predictions) -> Callable[[Array], Array] | None:
    """Return `model.predict` if `predictions.inputs` is known to be the model's input, and otherwise None.

    A tape records the first linear layer's input. That is the model's input only if a `Sequential` starts with it.
    """
    starts_with_linear = type(model) in (nn.MLP, nn.Sequential) and isinstance(model.modules()[1], nn.Linear)
    if starts_with_linear and predictions.inputs.shape[1:] == model.parameters()[0].shape[1:]:
        return model.predict
    return None


def _build_headline(context: DiagnosisContext, summary: PredictionSummary) -> list[Tile]:
    tiles = [summary.score] if summary.score else []
    if context.training_set.batches:
        baseline_loss = context.training_set.baseline.loss
        subtitle = "at the final weights"
        if math.isfinite(baseline_loss):
            subtitle += f"; the baseline is {format_quantity(baseline_loss)}"
        tiles.append(Tile("Training loss", format_quantity(context.final_evaluation.training.loss), subtitle))
    history = context.history
    if history is None:
        tiles.append(Tile("Steps", f"{context.step_count:,}", "in a custom training loop"))
    else:
        execution_mode = "compiled" if history.compiled else "eager"
        tiles.append(Tile("Epochs", f"{len(history.loss):,}", f"{history.steps:,} steps, {execution_mode}"))
    return tiles


@dataclass
class Report:
    """The content of a report. Render it while `context` is active."""

    context: DiagnosisContext
    prediction_summary: PredictionSummary
    diagnosis: Diagnosis
    leading_sections: Sequence[Section] = ()
    full_history: History | None = None  # includes later epochs, if the model was restored from an earlier one

    def render_page(self, title: str, headline: list[Tile]) -> HtmlPage:
        """Render the report, with the `headline` tiles at the top."""
        context = self.context
        layer_log = context.history or context.monitor
        layer_histories = {
            get_display_name(name, context.layer_display_names): layer_history
            for name, layer_history in (layer_log.layers if layer_log else {}).items()
        }
        first_finding = self.diagnosis[0].title if self.diagnosis else "no problems found"
        html = render_template(
            "report.html",
            title=escape_unprintable(title),
            headline=[*headline, Tile("Findings", str(len(self.diagnosis)), first_finding)],
            configuration=self._describe_configuration(),
            leading_sections=self.leading_sections,
            diagnosis=self.diagnosis,
            time_unit="epoch" if context.history else "step",
            learning_curves=list(map(curves.render_chart, plot_learning_curves(context, self.full_history))),
            layer_charts=list(map(curves.render_chart, curves.plot_layer_histories(layer_histories))),
            is_monitored=context.monitor is not None,
            predictions=self.prediction_summary,
            curvature=summarize_curvature(context) if context.training_set.batches else None,
            **self._analyze_steps(),
        )
        return HtmlPage(html)

    def _describe_configuration(self) -> Section:
        context = self.context
        optimizer_text = repr(context.optimizer) if context.optimizer else "a manual update"
        rows = [("Model", repr(context.model)), ("Optimizer", optimizer_text)]
        if context.objective:
            rows.append(("Loss", get_loss_name(context.objective.loss)))
        weight_count = sum(parameter.size for parameter in context.model.parameters())
        return Section(f"Model ({weight_count:,} weights) and training configuration", "", ("", ""), rows)

    def _analyze_steps(self) -> dict[str, Any]:
        """Return the template variables for the trace of the next step and for the loss profile.

        The profile is of the last recorded step or, if there is none, of the traced step.
        """
        context = self.context
        variables: dict[str, Any] = {"loss_profile": None, "trace": None}
        if context.snapshot_batches:
            snapshot, batch = next(reversed(context.snapshot_batches.items()))
            qualifier = "last measured" if snapshot.step < context.step_count else "last"
            description = f"Step {snapshot.step:,}, the {qualifier} one,"
            variables["loss_profile"] = plot_loss_profile(
                context, batch, snapshot.weights_before, snapshot.weights_after, description
            )
        if context.optimizer is None or not context.training_set.batches:
            return variables

        batch, batch_description = self._select_trace_batch()
        caption = f"The next training step, on {batch_description}."
        if is_schedule_finished(context.optimizer):
            caption += " The schedule has decayed to 0, so the step uses its peak learning rate."
        trace = self._trace_next_step(batch, context.optimizer)
        variables |= {"trace": trace, "trace_caption": caption, "layouts": build_layouts(trace.graph)}
        if not context.snapshot_batches:
            traces = {parameter: trace.parameters[name] for name, parameter in context.model.named_parameters()}
            start_weights = ModelWeights({parameter: traces[parameter].w for parameter in traces}, [])
            end_weights = ModelWeights({parameter: traces[parameter].w_next for parameter in traces}, [])
            variables["loss_profile"] = plot_loss_profile(context, batch, start_weights, end_weights, "The next step")
        return variables

    def _select_trace_batch(self) -> tuple[Batch, str]:
        objective = self.context.objective
        if objective is None:
            return self.context.training_set.batches[0], "the last recorded batch"
        row_count = min(TRACE_BATCH_SIZE, len(objective.training.X))
        return DatasetBatch(objective, objective.training, np.arange(row_count)), f"the first {row_count} rows"

    def _trace_next_step(self, batch: Batch, optimizer: Optimizer) -> Trace:
        optimizer_copy = clone_optimizer(optimizer, restore_peak_lr=True)
        with self.context.use_weights():
            predictions = batch.get_predictions(batch.compute_loss("eval"))
            trace = trace_batch(self.context.model, lambda: batch.compute_loss("train"), optimizer_copy)
        if predictions is not None:
            name_constants(trace.graph, {"X": predictions.inputs, "y": predictions.targets})
        return trace
