"""Predictions outside the training range."""

import numpy as np
import pandas as pd
import pytest

from minigrad import tabular
from tests.tabular.helpers import train_medium


def predict_out_of_range(model, **columns):
    """Return the predictions for `columns`, and check that they issue an out-of-range warning."""
    with pytest.warns(UserWarning, match="outside the training range"):
        return model.predict(pd.DataFrame(columns))


@pytest.mark.slow
@pytest.mark.parametrize("noise_std", [0, 3])
def test_predict_extrapolates_linear_feature(rng, noise_std):
    x = rng.uniform(0, 10, 300)
    model = tabular.train(pd.DataFrame({"x": x, "y": 3 * x + noise_std * rng.normal(size=300)}), "y")
    np.testing.assert_allclose(predict_out_of_range(model, x=[-20, 30, 100]), [-60, 90, 300], rtol=0.1)


@pytest.mark.slow
def test_predict_extrapolates_only_linear_feature_despite_training_outliers(rng):
    feature_names = ["linear", "periodic", "saturating", "unused"]
    table = pd.DataFrame(rng.uniform(0, 10, (800, 4)), columns=feature_names)
    signal = 5 - 2 * table.linear + 3 * np.sin(table.periodic) + 2 * table.saturating.clip(0, 8.5)
    table["y"] = signal + rng.normal(size=800) / 4
    table.loc[3, "linear"] = 1e9
    table.loc[4, "y"] = -1e12
    model = tabular.train(table, "y")
    assert all(
        text in " ".join(model.notes)
        for text in ("treated as missing, in row 3", "excluded from training and scores as extreme outliers: row 4")
    )
    assert model.validation_score < 0.5

    center_row = dict.fromkeys(feature_names, 5)
    expected = 5 + 3 * np.sin(5)
    assert model.predict(center_row) == pytest.approx(expected, abs=0.3)
    predictions = predict_out_of_range(model, **center_row | {"linear": [60, 1e8]})
    assert predictions == pytest.approx([expected - 110, expected], abs=8)
    for name in ("periodic", "saturating", "unused"):
        assert np.abs(predict_out_of_range(model, **center_row | {name: [500, 1e300]}) - expected).max() < 10


@pytest.mark.slow
@pytest.mark.parametrize(("day_count", "seasonal_amplitude"), [(300, 0), (365, 0), (1096, 100)])
def test_predict_extrapolates_date_trend_across_year_boundary(rng, day_count, seasonal_amplitude):
    t = np.arange(day_count + 500)
    y_true = 100 + t + seasonal_amplitude * np.sin(2 * np.pi * t / 365.25)
    table = pd.DataFrame({"day": pd.date_range("2021-01-01", periods=len(t)), "y": y_true + rng.normal(0, 5, len(t))})
    model = tabular.train(table[:day_count], "y", folds=3)
    errors = predict_out_of_range(model, day=table.day[day_count:]) - y_true[day_count:]
    assert np.abs(errors).max() < 25


def test_collinear_features_divide_one_slope(rng):
    celsius = rng.uniform(0, 10, 400)
    table = pd.DataFrame({"c": celsius, "minus_f": -32 - 1.8 * celsius, "y": 3 * celsius + rng.normal(size=400)})
    assert predict_out_of_range(train_medium(table, "y"), c=[30], minus_f=[-86]) == pytest.approx(90, rel=0.05)
