"""Outlier detection and out-of-range warnings."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigrad.tabular.io.warning_log import WarningLog
from minigrad.tabular.preprocessing.outliers import find_target_outliers
from minigrad.tabular.preprocessing.ranges import fit_ranges
from tests.helpers import make_bird_table
from tests.tabular.helpers import train_medium


@pytest.mark.parametrize(
    ("extreme_values", "is_dropped"), [([999999] * 30, True), ([-999] * 10, True), ([1e12], True), ([8e4, 12e4], False)]
)
def test_find_target_outliers_drops_sentinels_and_typos_but_not_long_tail(rng, extreme_values, is_dropped):
    y = rng.exponential(10 if is_dropped else 1000, 1000) * (rng.random(1000) < 0.2)
    warning_log = WarningLog()
    is_outlier = find_target_outliers(np.append(y, extreme_values), "y", range(1100), warning_log)
    assert is_outlier.tolist() == [False] * 1000 + [is_dropped] * len(extreme_values)
    assert ["excluded" in message for message in warning_log] == [is_dropped]


def test_predict_command_warns_only_for_out_of_range_rows(run_cli):
    train_medium(make_bird_table(), "kind", epochs=1, out="model")
    table = make_bird_table(seed=1)
    table.loc[[2, 3, 7], "length"] = 200
    table.loc[5, "seen"] = pd.Timestamp("2020")
    table.to_csv("new.csv", index=False)
    run_cli("predict", "model", "new.csv")
    messages = [line for line in run_cli.last_result.stderr.splitlines() if "range" in line]
    assert [(message.split(",")[0], message.split("reliable, in ")[1]) for message in messages] == [
        ("In 'length'", "rows 4 to 5, 9."),
        ("In 'seen'", "row 7."),
    ]


@given(
    seed=st.integers(0, 999),
    row_count=st.integers(100, 3000),
    distribution=st.sampled_from(["normal", "uniform", "exponential"]),
)
def test_samples_of_training_distribution_are_rarely_out_of_range(seed, row_count, distribution):
    training_values, new_values = getattr(np.random.default_rng(seed), distribution)(size=(2, row_count, 1))
    ranges = fit_ranges(training_values)
    assert ranges.find_out_of_range(new_values).sum() <= 1
    assert not ranges.find_outliers(training_values).any()
    skewed_y = np.exp(training_values[:, 0] / training_values.std())
    assert not find_target_outliers(skewed_y, "y", range(row_count), WarningLog()).any()
