"""The HTML training report of a table model."""

import numpy as np

from minigrad.arrays import Array
from minigrad.display.formatting import escape_unprintable, format_number, format_quantity
from minigrad.display.html import HtmlPage, Tile
from minigrad.display.sections import Section
from minigrad.explain.diagnosis.context import DiagnosisContext
from minigrad.explain.diagnosis.diagnose import run_checks
from minigrad.explain.diagnosis.findings import Diagnosis, Finding
from minigrad.explain.error_examples import MAX_DISPLAYED_FEATURES, InputFormatter, join_features
from minigrad.explain.html_report import Report
from minigrad.explain.prediction_plots import (
    PredictionMap,
    PredictionSummary,
    summarize_classification,
    summarize_regression,
)
from minigrad.tabular.metrics import Score
from minigrad.tabular.model import TableModel
from minigrad.tabular.preprocessing.columns import Column, Features, get_numeric_feature_names
from minigrad.tabular.preprocessing.dataset import split_into_chunks
from minigrad.tabular.training.config import MemberConfig
from minigrad.tabular.training.pipeline import TrainingResult

# A model whose error is not this fraction below the baseline is reported as no better than the baseline.
_MIN_RELATIVE_IMPROVEMENT = 0.01


def build_table_report(model: TableModel, result: TrainingResult) -> HtmlPage:
    """Return the report on the first target.

    The scores and predictions are those of the full ensemble, in the table's units. The diagnosis, curves and steps
    are those of one saved member, which is retrained with monitoring.
    """
    cross_validation = result.cross_validation
    score = result.target_model.validation
    best_models = cross_validation.fold_models[cross_validation.blend_weights.argmax()]
    member_fit = best_models.first_result.job.fit_member(monitor=True)
    full_history = best_models.first_result.history
    numeric_names = [escape_unprintable(name) for name in get_numeric_feature_names(model.columns)]
    one_hot_names = [
        f"{escape_unprintable(column.name)} is '{escape_unprintable(category)}'"
        for column in model.columns
        for category in column.categories
    ]
    prediction_summary = _build_prediction_summary(model, result, numeric_names)
    member_count = len(cross_validation.ensemble.members)
    tiles = _build_score_tiles(score, prediction_summary)
    tiles.append(Tile("Networks", str(member_count), "blended in the saved model"))
    caption = _describe_member(model, best_models.config, len(member_fit.history.loss), len(full_history.loss))
    target_names = ", ".join(target_model.target.name for target_model in model.target_models)

    context = DiagnosisContext.from_fit(member_fit.objective, member_fit.optimizer, member_fit.history)
    context.feature_names = member_fit.member.encoder.get_input_names(numeric_names, one_hot_names)
    with context.activate():
        diagnosis = _adapt_diagnosis_to_ensemble(run_checks(context), score)
        sections = [*model.build_sections(), Section("The networks", caption)]
        report = Report(context, prediction_summary, diagnosis, sections, full_history)
        return report.render_page(f"Predicting {target_names}", tiles)


def _describe_member(model: TableModel, config: MemberConfig, stop_epoch: int, epoch_count: int) -> str:
    """Return the paragraph that says which member the rest of the report describes."""
    target_name = escape_unprintable(model.target.name)
    if model.target.classes is None:
        loss_description = f"computed on a standardized target, so it is not in the units of {target_name}"
    elif config.label_smoothing:
        loss_description = "the cross-entropy, with label smoothing"
    else:
        loss_description = "the cross-entropy"
    member_count = len(model.target_models[0].predictor.ensemble.members)
    member_text = "1 network" if member_count == 1 else f"{member_count} networks"
    caption = (
        f"The model blends {member_text}. The diagnosis, curves and steps below are those of one network with the "
        f"largest blend weight, as it was saved: after epoch {stop_epoch} of {epoch_count}. Its inputs are encoded "
        f"features, and its loss is {loss_description}."
    )
    if len(model.target_models) > 1:
        return f"The rest of this report describes {target_name}. {caption}"
    return caption


def _build_score_tiles(score: Score | None, prediction_summary: PredictionSummary) -> list[Tile]:
    tiles = [prediction_summary.score] if prediction_summary.score else []
    if score is not None and score.metric == "balanced accuracy":
        tiles.insert(0, Tile("Balanced accuracy", f"{score.value:.1%}", f"the baseline is {score.baseline:.1%}"))
    if score is not None and score.log_loss is not None:
        tiles.append(
            Tile(
                "Log-loss",
                format_quantity(score.log_loss),
                f"the baseline is {format_quantity(score.baseline_log_loss)}",
            )
        )
    return tiles


def _adapt_diagnosis_to_ensemble(diagnosis: Diagnosis, score: Score | None) -> Diagnosis:
    """Replace the findings on one member's performance with a check of the ensemble's `score`, in place.

    A single member's performance is not informative, since it was stopped at its best epoch and is then blended.
    """
    diagnosis[:] = [finding for finding in diagnosis if finding.kind not in ("overfitting", "no_better_than_baseline")]
    if score is None or not (score.metric == "RMSE" or score.log_loss):
        return diagnosis
    error = score.log_loss or score.value
    baseline_error = score.baseline_log_loss or score.baseline
    if error > (1 - _MIN_RELATIVE_IMPROVEMENT) * baseline_error > 0:
        score_text = " ".join([f"{score}.", *score.format_probability_metrics()])
        suggestion = "Check that the target is the correct column, and that the features are predictive of it."
        finding = Finding("no_better_than_baseline", score_text, suggestion)
        diagnosis.append(finding.mark_as_symptom(diagnosis[0]) if diagnosis else finding)
    return diagnosis


def _build_prediction_summary(model: TableModel, result: TrainingResult, numeric_names: list[str]) -> PredictionSummary:
    """Return the plots and worst rows of the validation set, or of the training set if no rows were held out."""
    predictor = result.target_model.predictor
    target = model.target

    def predict_rows(features: Features) -> Array:
        chunks = split_into_chunks(np.arange(len(features.numeric)), target.output_count)
        return np.concatenate(
            [predictor.decode_outputs(predictor.compute_outputs(features.take(chunk))) for chunk in chunks]
        )

    def predict_grid(points: Array) -> Array:
        return predict_rows(Features(points, np.empty((len(points), 0), np.int16)))

    dataset, predictions, score = result.evaluation
    subset_name = "validation"
    if score is None:
        dataset = result.cross_validation.dataset
        predictions = predict_rows(dataset.features)
        subset_name = "training"
    # Exclude the rows of unknown classes, whose class index is -1.
    has_valid_target = dataset.y >= (0 if target.classes else -np.inf)
    dataset = dataset.take(has_valid_target)
    predictions = predictions[has_valid_target]
    caption = f"{len(dataset):,} {subset_name} rows"

    has_two_numeric_columns = len(model.columns) == len(numeric_names) == 2
    prediction_map = (
        PredictionMap(predict_grid, dataset.features.numeric, numeric_names) if has_two_numeric_columns else None
    )
    formatter = InputFormatter(
        lambda row: _format_row(dataset.features, row, model.columns, numeric_names), show_row_index=False
    )
    if target.classes is None:
        if len(model.target_models) > 1:
            caption += f" of {escape_unprintable(target.name)}"
        return summarize_regression(dataset.y, predictions, formatter, caption, prediction_map)
    class_names = list(map(escape_unprintable, target.classes))
    return summarize_classification(
        dataset.y.astype(np.intp), predictions, None, class_names, formatter, caption, prediction_map
    )


def _format_row(features: Features, row_index: int, columns: list[Column], numeric_names: list[str]) -> str:
    """Return the features of one row as a list of `name = value` entries."""
    entries = []
    for name, value in zip(numeric_names, features.numeric[row_index, :MAX_DISPLAYED_FEATURES].tolist(), strict=False):
        entries.append(f"{name} = {'none' if np.isnan(value) else format_number(value)}")
    categorical_columns = [column for column in columns if column.kind == "category"]
    for column, code in zip(categorical_columns, features.categorical[row_index], strict=True):
        category = column.categories[code] if 0 <= code < len(column.categories) else "other"
        entries.append(escape_unprintable(f"{column.name} = {category or 'none'}"))
    return join_features(entries, len(numeric_names) + len(categorical_columns))
