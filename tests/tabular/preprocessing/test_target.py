"""Inference of a target's task and class labels."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigrad import tabular
from minigrad.tabular.preprocessing.integer_targets import infer_integer_task
from tests.helpers import make_bird_table
from tests.tabular.helpers import train_small, write_csv


@pytest.mark.slow
@pytest.mark.parametrize(
    "labels", [[1, 2, 3], [-1, 0, 1], [0.5, 1.5, 1.5], [True, False, False], ["007", "7", "None"], ["NA", "EU", "=1+1"]]
)
def test_predicted_labels_keep_original_values_and_types(labels, tmp_path):
    table = make_bird_table()
    table["kind"] = table.kind.map(dict(zip(["auk", "tern", "gull"], labels, strict=True)))
    for source in (table, write_csv(table, tmp_path)):
        predictions = train_small(source, "kind", epochs=30).predict(source).tolist()
        assert set(map(repr, predictions)) == set(map(repr, labels))
        assert np.mean(np.array(predictions, object) == table.kind) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("labels", [["None", "1", "2"], ["90071992547409920", "90071992547409921", "1"]])
def test_labels_not_representable_as_floats_stay_distinct(labels, tmp_path):
    model = train_small(write_csv(make_bird_table().assign(kind=labels * 40), tmp_path), "kind")
    assert sorted(map(str, model.classes)) == sorted(labels)


@pytest.mark.slow
def test_rows_with_missing_target_are_dropped_and_counted(tmp_path):
    table = make_bird_table().astype({"mass": object})
    table.loc[:2, "kind"] = ""
    table.loc[:4, "mass"] = ["", "NA", "", "NA", ""]
    for target, missing_count in (("kind", 3), ("mass", 5)):
        model = train_small(write_csv(table, tmp_path), target)
        assert f"Excluded {missing_count} rows with no target" in str(model)
        assert model.validation.rows == 120 - missing_count


@pytest.mark.slow
def test_integer_target_reports_inferred_task_and_accepts_override():
    table = make_bird_table().assign(kilos=lambda table: table.mass // 1000)
    assert re.search(r"classification.*--task regression", dict(train_small(table, "kilos").column_summaries)["kilos"])
    assert re.search(r"regression.*--task classification", dict(train_small(table, "mass").column_summaries)["mass"])
    assert train_small(table, "kilos", task="regression").predict(table).dtype == float
    assert set(train_small(table, "mass", task="classification").classes) == set(table.mass)


def test_infer_integer_task_rarely_treats_counts_as_classes(rng):
    """By chance, the largest value of a count can be as frequent as a last class. A count-like name always decides."""
    means = rng.uniform(0.3, 3, 1000)
    row_counts = rng.integers(200, 5000, 1000)
    overdispersion_flags = rng.random(1000) < 0.5
    error_count = 0
    for mean, row_count, is_overdispersed in zip(means, row_counts, overdispersion_flags, strict=True):
        rates = mean * (rng.gamma(2, 0.5, row_count) if is_overdispersed else 1)
        counts = rng.poisson(rates, row_count).astype(float)
        assert infer_integer_task("claims", counts) == infer_integer_task("NumFires", counts) == "regression"
        error_count += infer_integer_task("y", counts) == "classification"
    assert error_count <= 3


@given(seed=st.integers(0, 999), class_count=st.integers(2, 20), first_code=st.integers(0, 1), skew=st.floats(0, 2))
def test_infer_integer_task_never_treats_class_codes_as_counts(seed, class_count, first_code, skew):
    frequencies = np.arange(1, class_count + 1) ** -skew
    rng = np.random.default_rng(seed)
    codes = first_code + rng.choice(class_count, 1000, p=frequencies / frequencies.sum()).astype(float)
    neutral_names = ("y", "target", "num", "outcomes", "diabetes", "sales_channel")
    assert {infer_integer_task(name, codes) for name in neutral_names} <= {"classification", "ambiguous"}
    class_like_names = ("Class", "labels", "status", "FaultType")
    assert {infer_integer_task(name, codes) for name in class_like_names} == {"classification"}
    assert skew > 0.3 or infer_integer_task("y", codes) == "classification"


def test_infer_integer_task_reports_high_cardinality_codes_as_ambiguous(rng):
    codes = rng.integers(40, size=900)
    scores = rng.binomial(80, 0.5, 900)
    tasks = [infer_integer_task(name, codes) for name in ("label", "zip_code", "age")]
    assert tasks == ["ambiguous", "ambiguous", "regression"]
    assert infer_integer_task("label", scores) == "regression"


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (["mass", "kind"], {}, "column 'kind'.*must all be numeric"),
        (["mass", "length"], {"task": "classification"}, "must all be numeric"),
        (["mass", "Mass"], {}, "without duplicates"),
        ([], {}, "at least one"),
    ],
)
def test_train_rejects_invalid_target_list(target, options, message):
    with pytest.raises(ValueError, match=message):
        tabular.train(make_bird_table(), target, **options)
