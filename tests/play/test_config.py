"""Parsing, validating and changing a run's configuration."""

import pytest

from minigrad.play.config import RunConfig
from tests.play.helpers import BUILTIN_SPECS, RecordingController


def test_link_fields_round_trip_with_stable_names():
    fields = {
        "data": "moons",
        "points": "50",
        "noise": "0.5",
        "layers": "5, 3",
        "activation": "tanh",
        "start": "low biases",
        "seed": "7",
        "batch_size": "all",
        "optimizer": "SGD",
        "rival": "Momentum",
        "experiment": "high_rate",
        "optimizer.lr": "0.2",
        "rival.lr": "0.07",
    }
    assert RunConfig.from_fields(fields, BUILTIN_SPECS).to_fields().items() >= fields.items()


def test_reselected_optimizer_restores_its_hyperparameters():
    controller = RecordingController({"optimizer.lr": "0.002", "optimizer.weight_decay": "0.5"})
    original_fields = controller.build_frame()["fields"]
    controller.set_fields({"optimizer": "AdamW"})
    assert controller.build_frame()["fields"]["optimizer.weight_decay"] == "0.01"
    controller.set_fields({"optimizer": "Adam"})
    assert controller.build_frame()["fields"] == original_fields


@pytest.mark.parametrize(
    ("fields", "error_pattern"),
    [
        ({"layers": "1 2 3 4 5 6 7"}, "6 hidden layers"),
        ({"layers": "257"}, "from 1 to 256, got '257'"),
        ({"layers": "256, 256, 256"}, "at most 100,000 weights, got 132,866"),
        ({"layers": "8.5"}, "must be an integer"),
        ({"batch_size": "0"}, "batch size must be"),
        ({"points": "9" * 900}, "from 4 to 2,000"),
        ({"noise": "nan"}, "noise must be"),
        ({"data": "../x"}, "data must be one of"),
        ({"data": "table"}, "no table is loaded"),
        ({"optimizer": ""}, "optimizer must be one of"),
        ({"optimizer.lr": "-1"}, "lr must be a number in"),
        ({"optimizer.lr": "0,05"}, "as the decimal separator"),
        ({"optimizer.lr": "1e999"}, "lr must be a number"),
        ({"optimizer.lr": "__import__('os').getpid()"}, "lr must be a number"),
        ({"optimizer.betas": "0.9"}, "betas must be 2 numbers"),
        ({"optimizer.params": "1"}, "no hyperparameter 'params'"),
        ({"optimizer": "LBFGS", "optimizer.max_iter": "1e9"}, "at most 100"),
        ({"color": "red"}, "unknown setting 'color'"),
        ({"seed": 1}, "must be a string"),
    ],
)
def test_invalid_field_raises_and_leaves_run_unchanged(fields, error_pattern):
    controller = RecordingController()
    controller.run_steps(2)
    original_frame = controller.build_frame()
    with pytest.raises(ValueError, match=error_pattern):
        controller.set_fields(fields)
    assert controller.build_frame() == original_frame
