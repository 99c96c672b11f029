"""Classification metrics, compared with scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from minigrad import tabular
from minigrad.tabular.metrics import ClassificationAccumulator


@given(seed=st.integers(0, 999), class_count=st.integers(2, 6), split_index=st.integers(0, 300))
def test_classification_accumulator_matches_sklearn_for_any_chunking(seed, class_count, split_index):
    rng = np.random.default_rng(seed)
    y_true = np.append(np.arange(class_count), rng.geometric(0.5, 300 - class_count).clip(1, class_count) - 1)
    one_hot_labels = np.eye(class_count)[y_true]
    probabilities = np.exp(rng.normal(size=(300, class_count)) + one_hot_labels)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    predictions = probabilities.argmax(axis=1)
    accumulator = ClassificationAccumulator(class_count)
    for chunk in (slice(split_index), slice(split_index, None)):
        accumulator.add(y_true[chunk].astype(float), probabilities[chunk], predictions[chunk])
    score = accumulator.compute_score()

    precision, recall, *_ = metrics.precision_recall_fscore_support(
        y_true, predictions, average=None, zero_division=np.nan
    )
    np.testing.assert_allclose(np.array([score.precision, score.recall], float), [precision, recall])
    class_priors = np.tile(np.bincount(y_true) / 300, (300, 1))
    expected_losses = [metrics.log_loss(y_true, probabilities), metrics.log_loss(y_true, class_priors)]
    np.testing.assert_allclose([score.log_loss, score.baseline_log_loss], expected_losses)
    assert score.auc == pytest.approx(metrics.roc_auc_score(one_hot_labels, probabilities), abs=1e-3)


@pytest.mark.slow
def test_cli_reports_probability_metrics_for_imbalanced_classes(rng, run_cli):
    y = rng.random(3000) < 0.04
    x = rng.normal(size=3000) + y
    pd.DataFrame({"x": x, "y": y}).to_csv("imbalanced.csv", index=False)
    training_output = run_cli("train", "imbalanced.csv", "--target", "y", "--out", "model", "--epochs", 4)
    prediction_output = run_cli("predict", "model", "imbalanced.csv")
    for output in (training_output, prediction_output):
        assert all(metric in output.lower() for metric in ("log-loss", "auc", "recall", "precision"))
    assert tabular.load("model").validation.auc == pytest.approx(metrics.roc_auc_score(y, x), abs=0.02)
