"""The coverage and width of prediction intervals."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tests.helpers import make_bird_table
from tests.tabular.helpers import make_normal_table, train_medium


@pytest.mark.slow
def test_predict_interval_reaches_coverage_and_scales_with_noise(rng):
    table = pd.DataFrame({"x": rng.uniform(0, 1, 8000), "is_noisy": rng.choice(["yes", "no"], 8000)})
    table["y"] = np.sin(6 * table.x) + rng.normal(size=8000) * np.where(table.is_noisy == "yes", 1, 0.1)
    model = train_medium(table[:3000], "y", epochs=10)
    test_table = table[3000:]
    for coverage in (0.5, 0.9):
        low, high = model.predict_interval(test_table, coverage)
        widths = pd.Series(high - low, test_table.index).groupby(test_table.is_noisy).mean()
        assert test_table.y.between(low, high).mean() == pytest.approx(coverage, abs=0.03)
        np.testing.assert_allclose(widths, np.multiply([0.2, 2], stats.norm.ppf(0.5 + coverage / 2)), rtol=0.2)


def test_predict_interval_is_calibrated_on_noisier_validation_table(rng):
    def make_table(noise_std):
        table = make_normal_table(rng, 600, "a")
        return table.assign(y=table.a + noise_std * rng.normal(size=600))

    training_table = make_table(noise_std=1)
    validation_table = make_table(noise_std=3)
    test_table = make_table(noise_std=3)
    low, high = train_medium(training_table, "y", validation=validation_table, epochs=8).predict_interval(test_table)
    assert test_table.y.between(low, high).mean() == pytest.approx(0.9, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "options", "coverage", "message"),
    [
        ("kind", {}, 0.9, "intervals require a regression model"),
        ("mass", {"folds": 1}, 0.9, "no held-out errors"),
        ("mass", {}, 90, r"coverage must be a number in \(0, 1\)"),
        ("mass", {}, 0.99, "at most 0.9834 with 120 held-out errors"),
    ],
)
def test_predict_interval_rejects_unsupported_model_or_coverage(target, options, coverage, message):
    with pytest.raises(ValueError, match=message):
        train_medium(make_bird_table(), target, epochs=1, **options).predict_interval(make_bird_table(), coverage)
