"""Detection of repeated identifiers and target leakage."""

import numpy as np
import pandas as pd
import pytest

from minigrad.tabular.io.options import ParseOptions
from minigrad.tabular.preprocessing.leakage import find_leaks
from minigrad.tabular.preprocessing.prepare import prepare_table
from tests.tabular.helpers import make_noise_table


@pytest.mark.parametrize(
    "transform",
    [lambda table: table.round(4), lambda table: table.astype("f"), lambda table: table.assign(x3=-table.x3)],
)
def test_near_duplicates_are_detected_as_groups(rng, transform):
    table = make_noise_table(rng, 300).assign(y=rng.integers(2, size=300))
    group_ids = prepare_table(pd.concat([table, transform(table)]), "y", ParseOptions()).group_key.values
    assert (group_ids[:300] == group_ids[300:]).mean() > 0.95


@pytest.mark.parametrize(
    ("name", "values", "has_group_effect", "is_identifier"),
    [
        ("customer_id", np.arange(8), False, True),
        ("Subject", np.arange(40), False, True),
        ("ref", np.arange(100) * 37, True, True),
        ("ref", [f"r{i}" for i in range(300)], False, True),  # Every value is too rare to be a category.
        ("age", np.arange(100), False, False),
        ("color", list("abcdefgh"), True, False),
    ],
)
def test_prepare_table_detects_repeated_identifiers(rng, name, values, has_group_effect, is_identifier):
    value_indices = np.arange(900) % len(values)
    y = rng.normal(size=len(values))[value_indices] if has_group_effect else value_indices + rng.normal(size=900)
    table = make_noise_table(rng, 900).assign(y=y, **{name: np.array(values)[value_indices]})
    group_key = prepare_table(table, "y", ParseOptions()).group_key
    assert (group_key and group_key.name) == (name if is_identifier else None)


@pytest.mark.parametrize(
    ("make_column", "is_classification", "expected_description"),
    [
        (lambda y, rng: np.where(y, rng.normal(size=600), np.nan), True, "non-empty only where the target is True"),
        (lambda y, rng: np.where(y & (rng.random(600) < 0.6), "refund", ""), True, "non-empty only where"),
        (lambda y, rng: np.where(y, np.nan, rng.normal(size=600)), True, "only where the target is False"),
        (lambda y, rng: 7000 + rng.integers(1, 9, 600).cumsum(), True, "alone"),
        (lambda y, rng: pd.date_range("2020", periods=600), True, "alone"),
        (lambda y, rng: np.where(y ^ (np.arange(600) % 200 == 7), "closed", "open"), True, "alone"),
        (lambda y, rng: np.exp(y), False, "alone"),
        (lambda y, rng: np.where(rng.random(600) < 0.1, np.nan, y), False, "alone"),
        (lambda y, rng: y * rng.random(600) * (rng.random(600) < 0.7), True, "other than 0 only where"),
        (lambda y, rng: y + rng.normal(size=600) / 2, True, None),
        (lambda y, rng: y + rng.normal(size=600) / 4, False, None),
        (lambda y, rng: np.where(rng.random(600) < 0.3 + 0.4 * y, 1.5, np.nan), True, None),
    ],
)
def test_find_leaks_flags_columns_that_determine_target(rng, make_column, is_classification, expected_description):
    y = np.arange(600) >= 450 if is_classification else rng.normal(size=600)
    table = make_noise_table(rng, 600).assign(y=y, extra=make_column(y, rng))
    prepared_table = prepare_table(pd.concat([table] * 2), "y", ParseOptions())
    leaks = find_leaks(prepared_table.make_dataset(), prepared_table.columns, prepared_table.targets[0].classes or ())
    assert list(leaks) == (["extra"] if expected_description else [])
    assert not expected_description or expected_description in leaks["extra"]
