"""The training pipeline of one target: fit a predictor, then compute its scores, intervals and feature importance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from minigrad.arrays import Array
from minigrad.tabular.intervals import IntervalModel
from minigrad.tabular.io.warning_log import WarningLog
from minigrad.tabular.metrics import Score
from minigrad.tabular.predictor import Predictor, TargetModel
from minigrad.tabular.preprocessing.columns import Features, get_range_warning_names
from minigrad.tabular.preprocessing.dataset import Dataset
from minigrad.tabular.preprocessing.leakage import find_leaks
from minigrad.tabular.preprocessing.prepare import PreparedTable, SplitKey
from minigrad.tabular.preprocessing.ranges import clip_dataset, record_range_warnings
from minigrad.tabular.preprocessing.splitting import MIN_ROWS_TO_SPLIT, find_latest_rows
from minigrad.tabular.serialization import GROUP_SPLIT_KEY_PREFIX, TIME_SPLIT_KEY_PREFIX
from minigrad.tabular.training.class_weights import ClassWeight, compute_class_weights
from minigrad.tabular.training.config import MemberConfig
from minigrad.tabular.training.cross_validation import CrossValidationResult, EnsembleTrainer
from minigrad.tabular.training.evaluation import Evaluation, evaluate_dataset, evaluate_out_of_fold
from minigrad.tabular.training.extrapolation import fit_extrapolation
from minigrad.tabular.training.importance import compute_importance
from minigrad.tabular.training.intervals import fit_interval_model, recalibrate_intervals

_MIN_CALIBRATION_ROWS = 50
# Limits on the additional training for detected time and group columns.
_MAX_TIME_SPLITS = 2
_MAX_SPLIT_FOLDS = 4

_OUT_OF_FOLD_METHOD = (
    "Each row was predicted by networks that were not trained on {}, although it was used to tune them."
)
_VALIDATION_TABLE_METHOD = "These are the rows of the validation table."
_TIME_SPLIT_METHOD = (
    "These are the latest rows by {!r}, predicted from the earlier rows only. "
    "The model itself was then trained on all rows."
)
_SINGLETON_CLASS_WARNING = "Classes of a single row, or of copies of one, were trained on but not validated: {rows}."


class TrainingResult(NamedTuple):
    """A trained target model, its cross-validation result, and the evaluation that gave its validation score."""

    target_model: TargetModel
    cross_validation: CrossValidationResult
    evaluation: Evaluation


def fit_predictor(
    dataset: Dataset, trainer: EnsembleTrainer, class_weights: list[float] | None, configs: Sequence[MemberConfig] = ()
) -> tuple[Predictor, CrossValidationResult]:
    """Fit the feature ranges, the ensemble and, for regression, the linear extrapolation."""
    ranges, clipped_dataset = clip_dataset(dataset)
    result = trainer.train_ensemble(clipped_dataset, configs)
    if not dataset.class_count:
        ranges = fit_extrapolation(ranges, result)
    return Predictor(result.ensemble, ranges, class_weights), result


@dataclass(frozen=True)
class _SplitEvaluator:
    """Trains a new predictor on a time split or a group split, and scores it. Empty `configs` selects the defaults."""

    trainer: EnsembleTrainer
    class_weights: list[float] | None
    is_balanced: bool
    configs: Sequence[MemberConfig] = ()

    def evaluate_time_split(self, dataset: Dataset, is_latest: Array) -> Evaluation:
        """Train on the earlier rows, and score the rows that `is_latest` selects."""
        predictor, _ = fit_predictor(dataset.take(~is_latest), self.trainer, self.class_weights, self.configs)
        return evaluate_dataset(predictor, dataset.take(is_latest), self.is_balanced)

    def evaluate_group_split(self, dataset: Dataset, groups: Array) -> Evaluation:
        """Cross-validate with each of `groups` in a single fold."""
        grouped_dataset = replace(dataset, groups=groups)
        predictor, result = fit_predictor(grouped_dataset, self.trainer, self.class_weights, self.configs)
        return evaluate_out_of_fold(predictor, result, self.is_balanced)


def train_target_model(
    table: PreparedTable,
    target_index: int,
    trainer: EnsembleTrainer,
    class_weight: ClassWeight,
    validation_set: Dataset | None,
    warning_log: WarningLog,
) -> TrainingResult:
    """Train and evaluate the model of one target, and record warnings about its rows in `warning_log`."""
    target = table.targets[target_index]
    is_usable = table.find_usable_rows(target_index, warning_log)
    dataset = table.make_dataset(target_index).take(is_usable)
    class_weights = compute_class_weights(class_weight, target.classes, dataset.y, None)
    is_balanced = class_weight == "balanced"
    time_key = next((key for key in table.time_keys if key.is_explicit), None)
    _check_split_keys(time_key, table.group_key, dataset, is_usable)

    predictor, result = fit_predictor(dataset, trainer, class_weights)
    if target_index == 0 and predictor.ranges is not None:
        feature_names = get_range_warning_names(table.columns)
        record_range_warnings([predictor.ranges], table.features.numeric, feature_names, table.row_labels, warning_log)
    is_cross_validated = result.validation_indices.size > 0
    if is_cross_validated and dataset.class_count:
        is_unvalidated = is_usable.copy()
        is_unvalidated[np.flatnonzero(is_usable)[result.validation_indices]] = False
        warning_log.add(_SINGLETON_CLASS_WARNING, table.get_row_labels(is_unvalidated))

    out_of_fold_evaluation = evaluate_out_of_fold(predictor, result, is_balanced)
    evaluator = _SplitEvaluator(trainer, class_weights, is_balanced)
    if validation_set is not None:
        evaluation = evaluate_dataset(predictor, validation_set, is_balanced)
        method = _VALIDATION_TABLE_METHOD
    elif time_key is not None:
        is_latest = find_latest_rows(time_key.values[is_usable], dataset.groups)
        evaluation = evaluator.evaluate_time_split(dataset, is_latest)
        method = _TIME_SPLIT_METHOD.format(time_key.name)
    else:
        evaluation = out_of_fold_evaluation
        method = _OUT_OF_FOLD_METHOD.format("it" if dataset.groups is None else "any row of its group")
    if is_cross_validated and not dataset.class_count:
        predictor.interval_model = _fit_intervals(predictor, out_of_fold_evaluation, evaluation, trainer.seed)

    target_model = TargetModel(target, predictor, evaluation.score, method)
    target_model.importance = compute_importance(result, table.columns)
    target_model.leaks = find_leaks(result.dataset, table.columns, target.classes or ())
    if is_cross_validated and validation_set is None:
        # To save time, splits by detected columns train only the best configuration, with fewer folds.
        recipe = replace(trainer.recipe, folds=min(trainer.recipe.folds, _MAX_SPLIT_FOLDS))
        evaluator = replace(evaluator, trainer=replace(trainer, recipe=recipe), configs=[result.best_config])
        target_model.time_split_scores = _score_time_splits(
            table, dataset, is_usable, evaluator, target_model.importance
        )
        target_model.group_split_scores = _score_group_splits(table, dataset, is_usable, evaluator)
    return TrainingResult(target_model, result, evaluation)


def _check_split_keys(
    time_key: SplitKey | None, group_key: SplitKey | None, dataset: Dataset, is_usable: Array
) -> None:
    """Raise `ValueError` if an explicit time or group column leaves no rows to hold out."""
    if time_key and not find_latest_rows(time_key.values[is_usable], dataset.groups).any():
        unit = "rows" if dataset.groups is None else "groups"
        raise ValueError(f"cannot split by time={time_key.name!r}: all {unit} have the same time")
    if group_key and group_key.is_explicit and not np.ptp(group_key.values[is_usable]):
        raise ValueError(f"cannot split by group={group_key.name!r}: it has only one group, expected at least 2")


def _fit_intervals(
    predictor: Predictor, out_of_fold_evaluation: Evaluation, evaluation: Evaluation, seed: int
) -> IntervalModel:
    """Fit intervals on the out-of-fold errors, and recalibrate them on `evaluation` if it has enough other rows.

    A validation table or a time split resembles future rows more closely than the folds do.
    """
    interval_model = fit_interval_model(out_of_fold_evaluation.dataset, out_of_fold_evaluation.predictions, seed)
    if evaluation is out_of_fold_evaluation or len(evaluation.dataset) < _MIN_CALIBRATION_ROWS:
        return interval_model
    features = predictor.clip_features(evaluation.dataset.features)
    return recalibrate_intervals(interval_model, features, evaluation.predictions, evaluation.dataset.y)


def _score_time_splits(
    table: PreparedTable, dataset: Dataset, is_usable: Array, evaluator: _SplitEvaluator, importance: dict[str, float]
) -> dict[str, Score]:
    """Return the score on the latest rows for each of the most important detected time columns."""
    detected_keys = sorted(
        (key for key in table.time_keys if not key.is_explicit), key=lambda key: -importance[key.name]
    )
    scores = {}
    for key in detected_keys[:_MAX_TIME_SPLITS]:
        is_latest = find_latest_rows(key.values[is_usable], dataset.groups)
        if is_latest.any() and (~is_latest).sum() >= MIN_ROWS_TO_SPLIT:
            score = evaluator.evaluate_time_split(dataset, is_latest).score
            if score is not None:
                scores[f"{TIME_SPLIT_KEY_PREFIX}{key.name!r}"] = score
    return scores


def _score_group_splits(
    table: PreparedTable, dataset: Dataset, is_usable: Array, evaluator: _SplitEvaluator
) -> dict[str, Score]:
    """Return the score on unseen groups of the detected identifier, if there is one."""
    key = table.group_key
    if key is None or key.is_explicit:
        return {}
    # At prediction time, an unseen identifier sets no one-hot input. In a held-out fold it would set an input with
    # untrained weights, so the identifier's codes are replaced with -1.
    is_identifier = [column.name == key.name for column in table.columns if column.kind == "category"]
    features = Features(dataset.features.numeric, np.where(is_identifier, -1, dataset.features.categorical))
    score = evaluator.evaluate_group_split(replace(dataset, features=features), key.values[is_usable]).score
    return {} if score is None else {f"{GROUP_SPLIT_KEY_PREFIX}{key.name!r}": score}
