"""Validation metrics with their constant-prediction baselines, accumulated over chunks of rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minigrad.arrays import Array

# Limits of the AUC histograms: bins per class, and classes × bins.
_MAX_BINS_PER_CLASS = 2**15
_MAX_TOTAL_BINS = 2**18
_MAX_LOG_ODDS = 25


class Score(NamedTuple):
    """The metrics of a model on a set of rows, as in `TableModel.validation`.

    The attributes from `log_loss` on are set only for classification.

    Attributes:
        metric: `"accuracy"`, `"balanced accuracy"` (the mean recall of the classes) or `"RMSE"`.
        value: The accuracy, from 0 to 1, or the root mean squared error in the target's units.
        baseline: The metric for always predicting the majority class, or the mean, of the same rows.
        rows: The number of rows that were scored.
        log_loss: The mean negative log-probability of the true class. Lower is better.
        baseline_log_loss: The log-loss of always predicting the class frequencies.
        auc: The one-vs-rest ROC AUC, averaged over the classes. Random predictions give 0.5. It is computed from
            32,768 bins of log-odds, or fewer above 8 classes.
        class_rows: The number of rows of each class, in the order of `TableModel.classes`.
        recall: The recall of each class, or None for a class with no rows.
        precision: The precision of each class, or None for a class that was never predicted.
    """

    metric: str
    value: float
    baseline: float
    rows: int
    log_loss: float | None = None
    baseline_log_loss: float | None = None
    auc: float | None = None
    class_rows: Sequence[int] = ()
    recall: Sequence[float | None] = ()
    precision: Sequence[float | None] = ()

    def __str__(self) -> str:
        row_text = "1 row" if self.rows == 1 else f"{self.rows:,} rows"
        if self.metric == "RMSE":
            baseline_text = f"always predicting the mean gives {_format_rmse(self.baseline)}"
            return f"RMSE {_format_rmse(self.value)} on {row_text}; {baseline_text}"
        baseline_text = f"always predicting the majority class gives {self.baseline:.1%}"
        return f"{self.metric} {self.value:.1%} on {row_text}; {baseline_text}"

    def format_probability_metrics(self) -> list[str]:
        """Return one sentence each for the log-loss and the AUC, omitting a metric that is None."""
        sentences = []
        if self.log_loss is not None:
            sentences.append(f"Log-loss {self.log_loss:.3f}; the class frequencies give {self.baseline_log_loss:.3f}.")
        if self.auc is not None:
            sentences.append(f"AUC {self.auc:.3f}; random predictions give 0.5.")
        return sentences


def _format_rmse(value: float) -> str:
    """Round to four significant digits, and format with thousands separators."""
    rounded_value = float(f"{value:.4g}")
    return f"{rounded_value:,.12g}"


class RegressionAccumulator:
    """Running sums for the RMSE. Values are standardized with `center` and `scale`, so that squares cannot overflow."""

    def __init__(self, center: float, scale: float) -> None:
        self.center = center
        self.scale = scale
        # The row count, and the sums of the targets, the squared targets and the squared errors.
        self.sums = np.zeros(4)

    @np.errstate(over="ignore", invalid="ignore")
    def add(self, y_true: Array, outputs: Array, predictions: Array) -> None:
        """Add a chunk of rows, skipping those where `y_true` is NaN. `outputs` is only used for classification."""
        has_target = ~np.isnan(y_true)
        y_true = y_true[has_target]
        standardized_targets = y_true / self.scale - self.center / self.scale
        errors = predictions[has_target] / self.scale - y_true / self.scale
        self.sums += [
            len(standardized_targets),
            standardized_targets.sum(),
            (standardized_targets**2).sum(),
            (errors**2).sum(),
        ]

    def compute_score(self) -> Score | None:
        """Return the score of all rows added so far, or None if none had a target."""
        row_count = int(self.sums[0])
        if not row_count:
            return None
        _, mean, mean_square, mean_squared_error = (self.sums / row_count).tolist()
        variance = max(0.0, mean_square - mean * mean)
        return Score("RMSE", mean_squared_error**0.5 * self.scale, variance**0.5 * self.scale, row_count)


class ClassificationAccumulator:
    """Running counts for the classification metrics. `is_balanced` selects balanced accuracy as the main metric."""

    def __init__(self, class_count: int, is_balanced: bool = False) -> None:
        self.is_balanced = is_balanced
        self.unknown_class_count = 0
        self.log_loss_sum = 0.0
        self.true_counts = np.zeros(class_count, np.int64)
        self.correct_counts = np.zeros(class_count, np.int64)
        self.predicted_counts = np.zeros(class_count, np.int64)
        # For the AUC, histograms of each class's predicted log-odds: index 0 for negative rows, 1 for positive rows.
        bin_count = min(_MAX_BINS_PER_CLASS, _MAX_TOTAL_BINS // class_count)
        self.histograms = np.zeros((2, class_count, bin_count), np.int64)

    def add(self, y_true: Array, outputs: Array, predictions: Array) -> None:
        """Add a chunk of rows.

        Args:
            y_true: Each row's class index, with -1 for an unknown class and NaN for a missing target.
            outputs: The predicted probabilities, with shape (rows, classes).
            predictions: Each row's predicted class index.
        """
        _, class_count, bin_count = self.histograms.shape
        self.unknown_class_count += int((y_true == -1).sum())
        self.predicted_counts += np.bincount(predictions[~np.isnan(y_true)], minlength=class_count)

        has_label = y_true >= 0
        labels = y_true[has_label].astype(np.intp)
        self.true_counts += np.bincount(labels, minlength=class_count)
        self.correct_counts += np.bincount(labels[predictions[has_label] == labels], minlength=class_count)

        probabilities = outputs[has_label].clip(1e-15, 1 - 1e-15)
        self.log_loss_sum -= np.log(probabilities[np.arange(len(labels)), labels]).sum()
        log_odds = np.log(probabilities / (1 - probabilities))
        bin_indices = ((log_odds / _MAX_LOG_ODDS + 1) * bin_count / 2).clip(0, bin_count - 1).astype(np.intp)
        is_positive = (labels[:, None] == np.arange(class_count)).astype(np.intp)
        np.add.at(self.histograms, (is_positive, np.arange(class_count), bin_indices), 1)

    def compute_score(self) -> Score | None:
        """Return the score of all rows added so far, or None if none had a target."""
        labeled_count = int(self.true_counts.sum())
        row_count = labeled_count + self.unknown_class_count
        if not row_count:
            return None
        has_rows = self.true_counts > 0
        supports = self.true_counts[has_rows]
        if self.is_balanced and labeled_count:
            metric = "balanced accuracy"
            value = float(np.mean(self.correct_counts[has_rows] / supports))
            baseline = 1 / len(supports)
        else:
            metric = "accuracy"
            value = int(self.correct_counts.sum()) / row_count
            baseline = max(int(self.true_counts.max()), self.unknown_class_count) / row_count
        if not labeled_count:
            return Score(metric, value, baseline, row_count)
        return Score(
            metric,
            value,
            baseline,
            row_count,
            log_loss=float(self.log_loss_sum / labeled_count),
            baseline_log_loss=float(supports @ np.log(labeled_count / supports) / labeled_count),
            auc=self._compute_auc(),
            class_rows=self.true_counts.tolist(),
            recall=_divide_counts(self.correct_counts, self.true_counts),
            precision=_divide_counts(self.correct_counts, self.predicted_counts),
        )

    def _compute_auc(self) -> float | None:
        """Return the mean one-vs-rest AUC of the classes with positive and negative rows. A tie counts as half."""
        has_both_outcomes = (self.histograms.sum(axis=2) > 0).all(axis=0)
        negatives, positives = self.histograms[:, has_both_outcomes].astype(float)
        concordant_pairs = (positives * (negatives.cumsum(axis=1) - negatives / 2)).sum(axis=1)
        if not len(concordant_pairs):
            return None
        return float(np.mean(concordant_pairs / (positives.sum(axis=1) * negatives.sum(axis=1))))


def _divide_counts(numerators: Array, denominators: Array) -> list[float | None]:
    """Divide elementwise, with None where the denominator is 0."""
    pairs = zip(numerators.tolist(), denominators.tolist(), strict=True)
    return [numerator / denominator if denominator else None for numerator, denominator in pairs]
