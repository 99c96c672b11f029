"""The keys of a table model file and of `minigrad train --json` are a public format."""

import json

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open

from minigrad import tabular
from tests.helpers import DATA_DIRECTORY, run_python

TRAINING_OPTIONS = {"epochs": 1, "folds": 2, "layers": [4]}
SCORE_KEYS = [
    "metric",
    "value",
    "baseline",
    "rows",
    "log_loss",
    "baseline_log_loss",
    "auc",
    "class_rows",
    "recall",
    "precision",
]
SPLIT_KEYS = ["the latest rows by 'day'", "unseen groups of 'patient'"]
COLUMN_FORMAT_KEYS = ["decimal", "marks", "unit", "percent", "date_order", "first_year", "has_short_years", "zone"]
NETWORK_KEYS = ["0.weight", "0.bias", "2.weight", "2.bias"]
ENCODER_KEYS = ["median", "mean", "spread", "source", "foot", "top", "offset", "height", "flagged", "categories"]
RANGE_KEYS = ["seen", "expected", "credible", "slope", "reach", "dates"]


def make_table():
    """Return a table with a date, a repeated identifier, two regression targets and a binary target."""
    x = np.random.default_rng(0).normal(size=60)
    table = pd.DataFrame({"x": x, "day": pd.date_range("2020", periods=60), "patient": list("abcdef") * 10})
    return table.assign(u=x + 1, v=np.sin(x), label=x > 0)


def read_model_file(model, path):
    """Save `model`, and return the file's tensor keys and JSON metadata."""
    model.save(path)
    with safe_open(path, "numpy") as file:
        return set(file.keys()), json.loads(file.metadata()["minigrad"])


def check_ensemble_metadata(metadata):
    """Check the metadata keys of an ensemble and of its members."""
    assert list(metadata) == ["members", "centre", "scale", "floor", "offsets"]
    for member in metadata["members"]:
        assert list(member) == ["sizes", "activation", "gives_log", "share", "encoder", "is_robust"]


def get_ensemble_tensor_keys(metadata, prefix):
    """Return the expected tensor keys of an ensemble with one hidden layer."""
    keys = set()
    for index, member in enumerate(metadata["members"]):
        keys |= {f"{prefix}{index}/net/{key}" for key in NETWORK_KEYS}
        keys |= {f"{prefix}{member['encoder']}/encoder/{key}" for key in ENCODER_KEYS}
    return keys


@pytest.mark.parametrize(("target", "ignore"), [(["u", "v"], ["label"]), (["label"], ["u", "v"])])
def test_save_writes_expected_keys(target, ignore, tmp_path):
    model = tabular.train(make_table(), target, ignore=ignore, **TRAINING_OPTIONS)
    tensor_keys, metadata = read_model_file(model, tmp_path / "model")

    assert list(metadata) == ["kind", "goals", "columns", "accounts", "notes", "missing"]
    assert metadata["kind"] == "table model"
    assert [column["kind"] for column in metadata["columns"]] == ["number", "date", "category"]
    for column in metadata["columns"]:
        assert list(column) == ["name", "kind", "has_gaps", "writing", "categories"]
        assert list(column["writing"]) == COLUMN_FORMAT_KEYS

    expected_tensor_keys = set()
    assert len(metadata["goals"]) == len(target)
    for prefix, entry in zip(["", "target 1/"], metadata["goals"], strict=False):
        assert list(entry) == ["target", "predictor", "validation", "method", "stricter", "importance", "leaks"]
        assert list(entry["target"]) == ["name", "classes", "writing"]
        assert list(entry["target"]["writing"]) == COLUMN_FORMAT_KEYS
        assert list(entry["stricter"]) == SPLIT_KEYS
        for score in (entry["validation"], *entry["stricter"].values()):
            assert list(score) == SCORE_KEYS

        predictor = entry["predictor"]
        assert list(predictor) == ["ensemble", "class_weights", "spread"]
        check_ensemble_metadata(predictor["ensemble"])
        expected_tensor_keys |= get_ensemble_tensor_keys(predictor["ensemble"], prefix)
        expected_tensor_keys |= {f"{prefix}ranges/{key}" for key in RANGE_KEYS}
        if model.task == "regression":
            check_ensemble_metadata(predictor["spread"])
            expected_tensor_keys |= get_ensemble_tensor_keys(predictor["spread"], f"{prefix}spread/")
            expected_tensor_keys.add(f"{prefix}ratios")
    assert tensor_keys == expected_tensor_keys

    loaded_model = tabular.load(tmp_path / "model")
    assert read_model_file(loaded_model, tmp_path / "copy") == (tensor_keys, metadata)
    assert str(loaded_model) == str(model)


def test_train_command_prints_expected_json_keys(run_cli):
    make_table().drop(columns=["u", "v"]).to_csv("table.csv", index=False)
    run_cli("train", "table.csv", "--target", "label", "--out", "model", "--epochs", 1, "--layers", 4, "--json")
    result = json.loads(run_cli.last_result.stdout)
    assert set(result) >= {"target", "validation", "stricter", "leaks", "task", "classes", "importance", "columns"}
    assert list(result["stricter"]) == SPLIT_KEYS
    for score in (result["validation"], *result["stricter"].values()):
        assert list(score) == SCORE_KEYS


@pytest.mark.slow
def test_load_and_predict_do_not_import_training():
    code = """
import sys
from minigrad import tabular
import minigrad.tabular.batch_prediction

model = tabular.load(sys.argv[1])
rows = {"day": ["2021-06-01"], "x": [1.5], "shop id": ["s1"]}
model.predict(rows)
model.predict_interval(rows)
print([name for name in sys.modules if name.startswith(("minigrad.tabular.training", "minigrad.tabular.comparison"))])
"""
    assert run_python("-c", code, DATA_DIRECTORY / "format_4" / "several.safetensors").stdout.strip() == "[]"
