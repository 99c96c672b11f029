"""The views of datasets and predictions, and their consistency with the exported model."""

import numpy as np
import pandas as pd
import pytest

import minigrad as mg
from minigrad import nn, tabular
from tests.helpers import make_bird_table
from tests.play.helpers import RecordingController


def test_confusion_view_matches_exported_model(tmp_path):
    controller = RecordingController({"data": "digits", "optimizer": "Averaged(Adam)"})
    _, (X, y) = mg.datasets.split_digits()
    controller.run_steps(300)
    original_view = controller.get_trainer_view()["predictions"]
    # SGD does not average weights, but the averaged ones must remain in use until it takes a step.
    controller.set_fields({"optimizer": "SGD"})
    model_path = tmp_path / "model"
    model_path.write_bytes(controller.download_file("exportModel"))
    model = nn.MLP([64, 16, 16, 10])
    mg.load(model_path, model)
    logits = model.predict(X)
    view = controller.get_trainer_view()["predictions"]
    assert view == original_view
    assert view["confusionMatrix"] == pd.crosstab(y, logits.argmax(axis=1)).to_numpy().tolist()
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(y)), y]
    assert [int(example["target"]) for example in view["worstExamples"]] == y[np.argsort(-losses)[:6]].tolist()


def test_residuals_view_uses_original_units_and_matches_exported_model(tmp_path):
    controller = RecordingController()
    table = make_bird_table()[["length", "depth", "kind", "mass"]]
    controller.upload_table("animals.csv", table)
    controller.run_steps(200)
    model_path = tmp_path / "model"
    model_path.write_bytes(controller.download_file("exportModel"))
    model = tabular.load(model_path)
    view = controller.get_trainer_view()
    example = view["predictions"]["worstExamples"][0]
    row = table.iloc[[int(example["rowLabel"]) - 2]]
    assert float(example["target"].replace(",", "")) == row.mass.item()
    assert float(example["prediction"].replace(",", "")) == pytest.approx(model.predict(row).item(), abs=0.6)
    rmse = float(view["testMetrics"]["metricText"])
    assert rmse == pytest.approx(model.validation_score, rel=0.01)
    assert rmse < table.mass.std() / 5


@pytest.mark.parametrize(
    ("columns", "plot_type"), [(["length", "depth", "kind"], "boundary"), (["depth", "mass"], "curve")]
)
def test_missing_value_indicator_is_not_a_plot_axis(columns, plot_type):
    controller = RecordingController()
    controller.upload_table("missing_values.csv", make_bird_table()[columns])
    view = controller.messages["dataset"]
    assert view["plotType"] == plot_type
    assert view["inputNames"][-1] == "depth is missing"
    assert len(view["trainingPoints"][0]) == len(columns)
    assert controller.build_frame()["network"]["layerSizes"][0] == len(columns)


def test_residuals_view_shows_all_digits_of_targets_with_large_mean():
    controller = RecordingController()
    table = make_bird_table()[["length", "kind"]].assign(time=1_700_000_000 + make_bird_table().mass)
    controller.upload_table("times.csv", table)
    for example in controller.get_trainer_view()["predictions"]["worstExamples"]:
        assert example["target"] == f"{table.time[int(example['rowLabel']) - 2]:,}"
