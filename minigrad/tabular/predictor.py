"""Inference for one target: feature clipping, the ensemble, linear extrapolation and the decision rule."""

from dataclasses import dataclass, field

import numpy as np

from minigrad.arrays import Array
from minigrad.tabular.ensemble import Ensemble
from minigrad.tabular.intervals import IntervalModel
from minigrad.tabular.metrics import ClassificationAccumulator, RegressionAccumulator, Score
from minigrad.tabular.preprocessing.columns import Features
from minigrad.tabular.preprocessing.ranges import FeatureRanges
from minigrad.tabular.preprocessing.target import Target


@dataclass
class Predictor:
    """The mapping from parsed features to the predictions of one target.

    Attributes:
        ensemble: The trained networks.
        ranges: The training ranges of the numeric features. None for a model file of format version 3 or earlier.
        class_weights: The factor of each class's probability when the predicted class is selected.
        interval_model: The prediction intervals of a cross-validated regression.
    """

    ensemble: Ensemble
    ranges: FeatureRanges | None = None
    class_weights: list[float] | None = None
    interval_model: IntervalModel | None = None

    def clip_features(self, features: Features) -> Features:
        """Clip `features` to the training ranges, if the model has them."""
        return features if self.ranges is None else self.ranges.clip_features(features)

    def compute_outputs(self, features: Features) -> Array:
        """Return probabilities with shape (rows, classes), or regression predictions with shape (rows,)."""
        outputs = self.ensemble.predict(self.clip_features(features))
        if self.ranges is None or not self.ranges.slopes.any():
            return outputs
        outputs = outputs + self.ranges.compute_extrapolation(features.numeric)
        min_prediction = self.ensemble.min_prediction
        return outputs if min_prediction is None else np.maximum(outputs, min_prediction)

    def decode_outputs(self, outputs: Array) -> Array:
        """Return the index of each row's class with the largest weighted probability, or regression outputs as is."""
        if outputs.ndim == 1:
            return outputs
        if self.class_weights is not None:
            outputs = outputs * self.class_weights
        return outputs.argmax(axis=1)

    def compute_interval(self, features: Features, predictions: Array, coverage: float) -> tuple[Array, Array]:
        """Return the lower and upper bounds around `predictions`. A non-negative target's bounds are at least 0."""
        assert self.interval_model is not None
        low, high = self.interval_model.compute_bounds(self.clip_features(features), predictions, coverage)
        if self.ensemble.min_prediction is not None:
            low = np.maximum(low, 0)
        return low, high

    def create_accumulator(self, is_balanced: bool = False) -> ClassificationAccumulator | RegressionAccumulator:
        """Return an empty metric accumulator for this predictor's task."""
        if self.ensemble.is_classifier:
            return ClassificationAccumulator(self.ensemble.output_count, is_balanced)
        return RegressionAccumulator(self.ensemble.target_center, self.ensemble.target_scale)


@dataclass
class TargetModel:
    """The predictor of one target, with its evaluation results.

    Attributes:
        target: The target's schema.
        predictor: The trained predictor.
        validation: The validation score, or None if no rows were held out.
        validation_method: A sentence that says which rows `validation` was computed on.
        time_split_scores: The scores on the latest rows by each detected time column, keyed by split name.
        group_split_scores: The score on unseen groups of a detected identifier, keyed by split name.
        importance: The normalized permutation importance of each feature column.
        leaks: A description of the suspected target leakage of each affected column.
    """

    target: Target
    predictor: Predictor
    validation: Score | None
    validation_method: str
    time_split_scores: dict[str, Score] = field(default_factory=dict)
    group_split_scores: dict[str, Score] = field(default_factory=dict)
    importance: dict[str, float] = field(default_factory=dict)
    leaks: dict[str, str] = field(default_factory=dict)

    @property
    def split_scores(self) -> dict[str, Score]:
        """The time-split scores followed by the group-split scores, keyed by split name."""
        return self.time_split_scores | self.group_split_scores
