"""The scikit-learn estimators."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils import estimator_checks

from minigrad import nn, tabular
from minigrad.estimators import MLPClassifier, MLPRegressor
from tests.helpers import make_bird_table, make_blobs
from tests.tabular.helpers import compute_rms

FAST_OPTIONS = {"folds": 2, "epochs": 15}
EXPECTED_FAILURES = {
    f"check_sample_weight_equivalence_on_{layout}_data": "repeating a row changes the mini-batches"
    for layout in ("dense", "sparse")
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning:sklearn")  # scikit-learn's checks cast NaN labels to integers.
@estimator_checks.parametrize_with_checks(
    [MLPClassifier(**FAST_OPTIONS), MLPRegressor(**FAST_OPTIONS)], expected_failed_checks=lambda _: EXPECTED_FAILURES
)
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [MLPClassifier(**FAST_OPTIONS), MLPRegressor(**FAST_OPTIONS)])
def test_estimator_validates_dataframe_column_names(estimator):
    estimator_checks.check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.slow
def test_classifier_on_dataframe_matches_tabular_train():
    table = make_bird_table()
    X = table.drop(columns="kind")
    classifier = pickle.loads(pickle.dumps(MLPClassifier(**FAST_OPTIONS).fit(X, table.kind)))
    expected = tabular.train(table, "kind", **FAST_OPTIONS).predict_proba(table)
    np.testing.assert_array_equal(classifier.predict_proba(X), expected)
    assert classifier.score(X, table.kind) > 0.95


@pytest.mark.slow
def test_classifier_works_in_multiprocess_grid_search():
    X, y = make_blobs(150)
    pipeline = make_pipeline(StandardScaler(), MLPClassifier((8,), dropout=0.1, optimizer="sgd", **FAST_OPTIONS))
    search = GridSearchCV(pipeline, {"mlpclassifier__lr": [1e-6, 0.3]}, cv=2, n_jobs=2).fit(X, np.array([-1, 5, 9])[y])
    assert search.best_params_ == {"mlpclassifier__lr": 0.3}
    assert set(search.predict(X)) == {-1, 5, 9}


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "expected"), [("mse", 1200), ("l1", 1000), (nn.l1_loss, 1000)])
def test_regressor_loss_selects_mean_or_median(loss, expected, rng):
    y = np.where(np.arange(1000) % 5, 1000, 2000)
    regressor = MLPRegressor(loss=loss, **FAST_OPTIONS).fit(rng.normal(size=(1000, 1)), y)
    assert regressor.predict([[0.0]]) == pytest.approx(expected, abs=70)


@pytest.mark.slow
def test_regressor_supports_multiple_targets(rng):
    X = rng.normal(size=(300, 2))
    y = np.column_stack([X.sum(axis=1), 100 * X[:, 0]])
    assert (compute_rms(MLPRegressor(epochs=30, folds=2).fit(X, y).predict(X) - y) < [0.1, 10]).all()


def test_sample_weight_shifts_mean_and_zero_weight_drops_row(rng):
    X = rng.normal(size=(600, 1))
    y = np.tile([0, 10, 1e9], 200)
    sample_weights = np.tile([1, 3, 0], 200)
    regressor = MLPRegressor(**FAST_OPTIONS).fit(X, y, sample_weights)
    assert regressor.predict([[0.0]]) == pytest.approx(7.5, abs=0.7)
    has_weight = sample_weights > 0
    subset_regressor = MLPRegressor(**FAST_OPTIONS).fit(X[has_weight], y[has_weight], sample_weights[has_weight])
    np.testing.assert_array_equal(regressor.predict(X), subset_regressor.predict(X))


@pytest.mark.slow
def test_classifier_gives_equal_results_for_sparse_and_dense_input():
    table = make_bird_table()
    X = table[["island", "kind"]]
    y = (table.kind == "auk") ^ (table.island == "Dream")
    sparse_pipeline = make_pipeline(OneHotEncoder(), MLPClassifier(**FAST_OPTIONS)).fit(X, y)
    dense_pipeline = make_pipeline(OneHotEncoder(sparse_output=False), MLPClassifier(**FAST_OPTIONS)).fit(X, y)
    assert sparse_pipeline.score(X, y) == 1
    np.testing.assert_array_equal(sparse_pipeline.predict_proba(X), dense_pipeline.predict_proba(X))


def test_fit_rejects_oversized_sparse_matrix_before_densifying():
    with pytest.raises(ValueError, match="1,000,000,000 elements"):
        MLPRegressor().fit(sparse.eye(10**5, format="csr"), np.arange(10**5))


@pytest.mark.slow
def test_estimator_warns_on_dropped_column_unknown_category_and_missing_value():
    table = make_bird_table()
    X = table[["island", "length"]].assign(ring=[f"R{i}" for i in range(120)], constant=1)
    with pytest.warns(
        UserWarning, match="'ring' is excluded: an ID|'constant' is excluded: constant"
    ) as warning_records:
        regressor = MLPRegressor(**FAST_OPTIONS).fit(X, table.mass)
    assert len(warning_records) == 2
    with pytest.warns(UserWarning, match="'Atlantis'"):
        regressor.predict(X.assign(island="Atlantis"))
    with pytest.warns(UserWarning, match="'x0', which had no missing value in training, there is no value in row 1"):
        regressor.fit(table[["length"]].to_numpy(), table.mass).predict([[30], [np.nan]])


def test_numpy_integer_hidden_layer_sizes_gives_one_layer():
    classifier = MLPClassifier(np.int64(8), **FAST_OPTIONS).fit(*make_blobs(60))
    assert {tuple(member.layer_sizes[1:]) for member in classifier.predictors_[0].ensemble.members} == {(8, 3)}
