"""An exported graph gives the same results in ONNX Runtime as `TableModel.predict`."""

import functools
import sys

import numpy as np
import onnx
import pandas as pd
import pytest

from minigrad import tabular
from minigrad.nn.mlp import ACTIVATIONS
from minigrad.tabular.io.warning_log import WarningLog
from tests.helpers import DATA_DIRECTORY, make_bird_table
from tests.tabular.export.helpers import run_onnx

# These are the warnings about missing values, unknown categories and out-of-range values.
pytestmark = pytest.mark.filterwarnings("ignore:In ")
train_briefly = functools.partial(tabular.train, epochs=6, folds=2)


def export_to_bytes(model, directory):
    """Export `model`, validate the file with the ONNX checker, and return its contents."""
    path = directory / "model.onnx"
    model.export(path)
    onnx.checker.check_model(path, full_check=True)
    return path.read_bytes()


@pytest.fixture
def edge_case_table():
    """A table with missing values, unknown categories, category variants, out-of-range values and outliers."""
    table = make_bird_table(seed=1)
    table.loc[:5, "island"] = ["Atlantis", None, " DREAM ", "far,  far.", "I\u0302le verte", "n/a"]
    table.loc[3:9, "length"] = [np.nan, 90, 5, 1e9, -1e300, 200, 52]
    table.loc[8:11, "seen"] = pd.to_datetime([None, "2012-12-31 23:30", "2001-01-01 00:00", "2008-02-29 12:00"])
    return table


@pytest.mark.slow
@pytest.mark.parametrize("class_weight", [None, {"auk": 1e4}])
def test_exported_classifier_matches_predict(class_weight, edge_case_table, tmp_path):
    model = train_briefly(make_bird_table(), "kind", class_weight=class_weight)
    labels, probabilities = run_onnx(export_to_bytes(model, tmp_path), edge_case_table)
    np.testing.assert_allclose(probabilities, model.predict_proba(edge_case_table), atol=1e-5)
    assert labels.tolist() == model.predict(edge_case_table).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("target", "ignore"), [("mass", ["price"]), (["mass", "price"], [])])
def test_exported_regression_includes_log_link_and_extrapolation(target, ignore, edge_case_table, tmp_path):
    table = make_bird_table(400).assign(price=lambda table: np.exp(table.length / 6))
    model = tabular.train(table.drop(columns="kind"), target, ignore=ignore, folds=2, epochs=40)
    predictors = [target_model.predictor for target_model in model.target_models]
    assert predictors[0].ranges.slopes.any()
    assert target == "mass" or any(member.has_log_link for member in predictors[1].ensemble.members)
    (predictions,) = run_onnx(export_to_bytes(model, tmp_path), edge_case_table)
    np.testing.assert_allclose(predictions, model.predict(edge_case_table), rtol=1e-4, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("day_count", [200, 800])
def test_exported_regression_extrapolates_dates(day_count, tmp_path):
    table = pd.DataFrame({"day": pd.date_range("2020-03-01", periods=day_count), "y": np.arange(day_count) / 3})
    model = tabular.train(table, "y", folds=2, epochs=60)
    assert model.target_models[0].predictor.ranges.slopes[0] == pytest.approx(1 / 3, rel=0.05)
    test_table = pd.DataFrame({"day": [*pd.date_range("2015", "2030", freq="500h"), pd.NaT, pd.Timestamp("1700")]})
    (predictions,) = run_onnx(export_to_bytes(model, tmp_path), test_table)
    np.testing.assert_allclose(predictions, model.predict(test_table), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_export_supports_every_activation_with_only_numeric_or_categorical_features(activation, tmp_path):
    table = make_bird_table()[["mass", "kind" if len(activation) % 2 else "length"]]
    model = train_briefly(table, "mass", activation=activation, layers=[8], folds=1)
    (predictions,) = run_onnx(export_to_bytes(model, tmp_path), table)
    np.testing.assert_allclose(predictions, model.predict(table), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("labels", [[1, 2], [False, True], [0.5, 1.5]])
def test_export_preserves_label_dtype_and_avoids_name_collisions(labels, rng, tmp_path):
    table = pd.DataFrame(rng.normal(size=(40, 4)), columns=["prediction", "v1", "new_v1", "größe (m²)"])
    model = train_briefly(table.assign(y=labels * 20), "y", folds=1)
    model_bytes = export_to_bytes(model, tmp_path)
    np.testing.assert_array_equal(run_onnx(model_bytes, table)[0], model.predict(table), strict=True)
    assert [len(output) for output in run_onnx(model_bytes, table[:0])] == [0, 0]


@pytest.mark.parametrize("name", ["format_1_tables/paid", "format_1_tables/fare", "format_3/paid"])
def test_export_supports_older_format_versions(name, tmp_path):
    model = tabular.load(DATA_DIRECTORY / f"{name}.safetensors")
    table_path = DATA_DIRECTORY / "format_1_tables" / "trips.csv"
    ((chunk, features),) = model.read_chunks(table_path, WarningLog())
    inputs = {
        column.name: chunk.find_column(column.name).values if column.categories else values[:, 0]
        for column, values in zip(model.columns, features.split_by_column(model.columns), strict=True)
    }
    expected = model.predict(table_path) if model.task == "regression" else model.predict_proba(table_path)
    outputs = run_onnx(export_to_bytes(model, tmp_path), pd.DataFrame(inputs))
    np.testing.assert_allclose(outputs[-1], expected, rtol=1e-4, atol=1e-5)


def test_export_command_overwrites_only_minigrad_graphs_and_requires_onnx(run_cli, tmp_path, monkeypatch):
    train_briefly(make_bird_table(), "kind", epochs=1, out="model")
    for _ in range(2):
        run_cli("export", "model", "--out", "model.onnx")
    assert [graph_input.name for graph_input in onnx.load("model.onnx").graph.input] == list(
        make_bird_table().columns[1:]
    )

    (tmp_path / "external.onnx").write_bytes(onnx.helper.make_model(onnx.GraphProto()).SerializeToString())
    assert "did not write it" in run_cli("export", "model", "--out", "external.onnx", status=2)
    assert "overwrite" in run_cli("export", "model", "--out", "model", status=2)

    for module_name in [name for name in sys.modules if name.startswith("minigrad.tabular.export")]:
        monkeypatch.delitem(sys.modules, module_name)
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert ".[onnx]" in run_cli("export", "model", "--out", "new.onnx", status=2)
