"""Prediction, saving and the printed summary of a `TableModel`."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest

from minigrad import tabular
from minigrad.tabular.training import parallel
from tests.helpers import make_bird_table
from tests.tabular.helpers import make_normal_table, train_small, write_csv


@pytest.fixture(scope="module")
def classifier():
    return tabular.train(make_bird_table(), "kind")


@pytest.mark.slow
def test_classifier_predicts_labels_and_probabilities(classifier):
    test_table = make_bird_table(seed=1)
    probabilities = classifier.predict_proba(test_table)
    assert (classifier.predict(test_table) == test_table.kind).mean() > 0.97
    assert classifier.classes[probabilities.argmax(axis=1)].tolist() == classifier.predict(test_table).tolist()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert classifier.validation.baseline == make_bird_table().kind.value_counts(normalize=True).max()


@pytest.mark.slow
def test_model_is_identical_after_retraining_loading_and_pickling(classifier, tmp_path, monkeypatch):
    expected = classifier.predict_proba(make_bird_table())
    monkeypatch.setattr(parallel, "THREAD_COUNT", 1)
    classifier.save(tmp_path / "model")
    path = write_csv(make_bird_table(), tmp_path)
    models = [tabular.train(path, "kind"), tabular.load(tmp_path / "model"), pickle.loads(pickle.dumps(classifier))]
    for model in models:
        np.testing.assert_array_equal(model.predict_proba(path), expected)
        assert str(model) == str(classifier)
    other_seed_probabilities = train_small(path, "kind", seed=1).predict_proba(path)
    assert (other_seed_probabilities != train_small(path, "kind").predict_proba(path)).any()


def test_predict_matches_columns_by_name_and_treats_rows_independently(classifier):
    table = make_bird_table(seed=1)
    expected = classifier.predict_proba(table)
    reordered_table = table.drop(columns="kind").iloc[:, ::-1].assign(extra="x", island=table.island.str.upper())
    np.testing.assert_array_equal(classifier.predict_proba(reordered_table.rename(columns=str.title)), expected)
    np.testing.assert_allclose(classifier.predict_proba(table[7:8]), expected[7:8], atol=1e-7)
    assert classifier.predict_proba(table[:0]).shape == (0, 3)
    with pytest.raises(ValueError, match="no column 'length', 'mass'"):
        classifier.predict(table.drop(columns=["length", "mass"]))


def test_predict_warns_on_unknown_categories_missing_values_and_outliers(classifier):
    table = make_bird_table(seed=1).assign(island="Atlantis", seen=None, depth=np.nan)
    with pytest.warns(UserWarning, match="'Atlantis'|'seen', which had no missing value") as warning_records:
        assert (classifier.predict(table) == table.kind).mean() > 0.95
    assert len(warning_records) == 2
    with pytest.warns(UserWarning, match="treated as missing"):
        assert np.isfinite(classifier.predict_proba(make_bird_table().assign(length=-1e308, mass=1e308))).all()


def test_predict_matches_reformatted_integer_codes(rng):
    zones = rng.integers(1, 4, 200)
    table = pd.DataFrame({"zone": [f"0{zone}" for zone in zones], "y": zones == 2})
    model = train_small(table, "y", categorical="zone")
    for codes in (["01", "02"], [1, 2], [1.0, 2.0], ["1.0", "2,0"]):
        assert model.predict(pd.DataFrame({"zone": codes})).tolist() == [False, True]


def test_save_and_report_never_overwrite_training_table(tmp_path):
    path = write_csv(make_bird_table(), tmp_path)
    original_bytes = path.read_bytes()
    with pytest.raises(ValueError, match="trained on"):
        train_small(path, "kind").save(path)
    with pytest.raises(ValueError, match="overwrite"):
        train_small(path, "kind", report=path)
    assert path.read_bytes() == original_bytes


@pytest.mark.slow
def test_multi_target_model_agrees_between_python_and_cli(rng, run_cli):
    table = make_normal_table(rng, 400, "ab").eval("u = 1000 * a\nv = b * b / 1000")
    table += rng.normal(size=(400, 4)) * [0, 0, 50, 5e-5]
    table.loc[:99, "v"] = np.nan
    table.to_csv("table.csv", index=False)
    summary = run_cli("train", "table.csv", "--target", "u", "--target", "v", "--out", "model", "--report", "page.html")
    model = tabular.load("model")
    assert [column.name for column in model.columns] == ["a", "b"]
    assert "Validation for v" in summary
    assert [score.rows for score in model.validation] == [400, 300]
    np.testing.assert_allclose(model.validation_score, [50, 6e-5], rtol=0.6)
    assert list(model.importance.values()) == pytest.approx([0.5, 0.5], abs=0.02)

    run_cli("predict", "model", "table.csv", "--interval", 0.8)
    cli_output = pd.read_csv(io.StringIO(run_cli.last_result.stdout))
    low, high = model.predict_interval(table, 0.8)
    for suffix, expected in {"": model.predict(table), "_low": low, "_high": high}.items():
        actual = cli_output[[f"prediction_u{suffix}", f"prediction_v{suffix}"]]
        np.testing.assert_allclose(actual * [1, 1e6], expected * [1, 1e6], atol=0.01)
    assert run_cli.last_result.stderr.count("Score for") == 2
