"""Validation scores estimate the performance on new rows, under cross-validation and under time and group splits."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from minigrad import tabular
from tests.helpers import make_bird_table
from tests.tabular.helpers import make_noise_table, train_medium, train_small


def make_patient_table(rng, patient_ids, visit_count=10):
    """Return repeated visits of patients, whose target is random but constant for each patient."""
    patient_count = len(patient_ids)
    patients = make_noise_table(rng, patient_count).assign(who=patient_ids, y=rng.integers(2, size=patient_count))
    visits = pd.concat([patients] * visit_count, ignore_index=True)
    return visits.assign(pulse=rng.normal(size=len(visits)))


def make_trend_table(rng, row_count=500):
    """Return a daily series with a cubic trend."""
    days = pd.date_range("2020-01-01", periods=row_count)
    table = make_noise_table(rng, row_count, 1)
    return table.assign(day=days, y=(np.arange(row_count) / 50) ** 3 + rng.normal(size=row_count))


def test_validation_score_on_noise_is_near_chance(rng):
    table = pd.DataFrame(rng.normal(size=(400, 20))).assign(y=rng.integers(2, size=400))
    assert train_small(table, "y", epochs=30).validation.value < 0.6


@pytest.mark.slow
def test_epoch_selection_does_not_bias_score_of_small_table():
    models = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        models.append(tabular.train(make_noise_table(rng, 40, 10).assign(y=rng.permutation(40) % 4), "y"))
    assert np.mean([model.validation.log_loss for model in models]) == pytest.approx(np.log(4), abs=0.06)
    assert "fewer than 100 rows" in str(models[0])


@pytest.mark.slow
@pytest.mark.parametrize("ignore", [[], ["who"]])
def test_detected_identifier_adds_group_split_score(rng, ignore):
    model = train_medium(make_patient_table(rng, [f"P{i}" for i in range(100)]), "y", ignore=ignore)
    assert model.validation_score > 0.85
    group_score = model.target_models[0].group_split_scores["unseen groups of 'who'"]
    assert group_score.value == pytest.approx(0.5, abs=0.13)
    assert "on unseen groups of 'who'\naccuracy" in str(model)


@pytest.mark.slow
def test_group_option_sets_validation_score_and_excludes_column(rng):
    table = make_patient_table(rng, range(100))
    model = train_medium(table, "y", group="who")
    assert model.validation_score == pytest.approx(0.5, abs=0.13)
    assert model.target_models[0].split_scores == {}
    assert len(model.predict(table.drop(columns="who"))) == 1000


@pytest.mark.slow
def test_time_split_score_matches_error_on_future_rows(rng):
    table = make_trend_table(rng)
    table["born"] = pd.Timestamp("1950") + pd.to_timedelta(rng.integers(9000, size=500), "D")
    with pytest.warns(UserWarning, match="'day', the value is outside the training range"):
        future_predictions = train_medium(table[:400], "y").predict(table[400:])
    future_rmse = metrics.root_mean_squared_error(table.y[400:], future_predictions)
    shuffled_table = table.sample(frac=1, random_state=0)

    default_model = train_medium(shuffled_table, "y")
    (target_model,) = default_model.target_models
    assert default_model.validation_score < future_rmse / 5
    assert target_model.time_split_scores["the latest rows by 'day'"].value == pytest.approx(future_rmse, rel=0.3)
    assert target_model.leaks == {}

    time_split_model = train_medium(shuffled_table, "y", time="day")
    assert time_split_model.validation_score == pytest.approx(future_rmse, rel=0.3)
    assert time_split_model.validation.rows == 100
    # The final model is also trained on the latest rows.
    assert time_split_model.predict(table[450:451]) == pytest.approx(table.y[450], rel=0.1)


@pytest.mark.slow
def test_time_split_handles_target_that_is_skewed_only_in_latest_rows(rng):
    table = make_noise_table(rng, 600, 2).assign(day=pd.date_range("2020", periods=600))
    log_growth = np.maximum(np.arange(600) - 480, 0) / 40
    table["y"] = 10 * np.exp((table.x0 + table.x1) / 10 + log_growth + rng.normal(size=600) / 50)
    (score,) = tabular.train(table, "y").target_models[0].split_scores.values()
    expected_rmse = metrics.root_mean_squared_error(table.y[480:], (table.y / np.exp(log_growth))[480:])
    assert score.value == pytest.approx(expected_rmse, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "start", "step"), [("Year", 1900, 0.25), ("timestamp", 1.6e9, 3600)])
def test_year_or_unix_time_adds_time_split_score(rng, name, start, step):
    times = start + np.floor(step * np.arange(500))
    table = make_trend_table(rng).drop(columns="day").assign(**{name: times}, year_built=1950)
    (target_model,) = train_medium(table, "y", epochs=5).target_models
    assert list(target_model.split_scores) == [f"the latest rows by {name!r}"]
    assert target_model.leaks == {}


@pytest.mark.slow
def test_validation_table_is_scored_but_not_trained_on():
    training_table = make_bird_table()
    validation_table = make_bird_table(seed=1)
    validation_table.loc[:9, "kind"] = ["dodo"] * 9 + [None]
    model = train_medium(training_table, "kind", validation=validation_table)
    assert model.validation_score == (model.predict(validation_table) == validation_table.kind).sum() / 119
    assert "absent from the training data counts as an error, in rows 0 to 8" in " ".join(model.notes)
    expected = train_medium(training_table, "kind").predict_proba(validation_table)
    np.testing.assert_array_equal(model.predict_proba(validation_table), expected)

    validation_table = pd.concat([training_table[:4], make_bird_table(seed=1)], ignore_index=True)
    validation_table.loc[9, "mass"] = 10**12
    model = train_medium(training_table, "mass", validation=validation_table)
    assert model.validation.rows == 123
    assert model.validation_score < 200
    assert all(
        text in " ".join(model.notes) for text in ("also in the training data: rows 0 to 3", "extreme outliers: row 9")
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": "kind"}, "a column other than the target"),
        ({"group": "flock"}, "no column 'flock'"),
        ({"group": ["island", "seen"]}, "name of one column"),
        ({"group": "constant"}, "only one group"),
        ({"group": "blank"}, "which is empty"),
        ({"time": "island"}, "dates or numbers"),
        ({"time": "constant"}, "the same time"),
        ({"time": "seen", "validation": make_bird_table()}, "mutually exclusive"),
        ({"validation": make_bird_table().drop(columns="kind")}, "in the validation table.*no column 'kind'"),
        ({"validation": make_bird_table().assign(kind=None)}, "in the validation table.*no row has a value"),
    ],
)
def test_train_rejects_invalid_validation_options(options, message):
    with pytest.raises(ValueError, match=message):
        tabular.train(make_bird_table().assign(constant=1, blank=None), "kind", **options)


@pytest.mark.slow
def test_importance_matches_fraction_of_variance(rng):
    table = make_noise_table(rng, 1500, 3).assign(side=rng.choice(["left", "right"], 1500), constant=1)
    model = train_medium(table.assign(y=table.x2 * 2 + table.x0 + 2 * 3**0.5 * (table.side == "left")), "y")
    assert list(model.importance) == ["x2", "side", "x0", "x1"]
    assert list(model.importance.values()) == pytest.approx([4 / 8, 3 / 8, 1 / 8, 0], abs=0.04)


@pytest.mark.slow
def test_cli_json_and_report_include_split_scores_leaks_and_importance(rng, run_cli, tmp_path):
    table = make_patient_table(rng, range(40)).assign(day=pd.date_range("2020", periods=400))
    table["<b>"] = table.y.where(table.y == 1)
    table.rename(columns={"who": "patient"}).to_csv("table.csv", index=False)
    command = ["train", "table.csv", "--target", "y", "--out", "model", "--epochs", 5]
    run_cli(*command, "--json", "--report", "report.html")
    result = json.loads(run_cli.last_result.stdout)
    html = (tmp_path / "report.html").read_text("utf-8")
    assert list(result["stricter"]) == ["the latest rows by 'day'", "unseen groups of 'patient'"]
    assert "<b>" in result["leaks"]
    assert result["importance"] == tabular.load("model").importance
    assert all(text in html for text in ("Importance", "Recall", "&lt;b&gt;&#39; is a likely leak", "unseen groups"))
    assert "any row of its group" in " ".join(run_cli(*command, "--group", "patient").split())
    assert "on 80 rows" in run_cli(*command, "--time", "day")
    assert "the validation table" in run_cli(*command, "--validation", "table.csv", "--report", "report.html")
