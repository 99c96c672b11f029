"""From the same initial weights, `fit` matches the PyTorch results that data/record_pytorch.py generated."""

import functools
import inspect
import json

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.helpers import DATA_DIRECTORY, assert_same_state

REFERENCE_DATA = json.loads((DATA_DIRECTORY / "pytorch_fits.json").read_text())
REFERENCE_RUNS = REFERENCE_DATA["runs"]


def build_layer(class_name, arguments, dtype):
    layer_type = getattr(nn, class_name)
    if "dtype" in inspect.signature(layer_type).parameters:
        return layer_type(**arguments, dtype=dtype)
    return layer_type(**arguments)


@pytest.mark.parametrize(("dtype", "atol"), [(np.float64, 1e-8), (np.float32, 1e-4)])
@pytest.mark.parametrize("name", REFERENCE_RUNS)
def test_fit_matches_pytorch(name, dtype, atol, compile):
    run = REFERENCE_RUNS[name]
    model = nn.Sequential(*(build_layer(*layer_spec, dtype) for layer_spec in run["layers"]))
    model.load_state_dict(run["start"])
    optimizer_name, hyperparameters = run["optimizer"]
    history = mg.fit(
        model,
        run["X"],
        run["y"],
        loss=functools.partial(getattr(nn, run["loss"]), **run["loss_options"]),
        optimizer=getattr(optim, optimizer_name)(model.parameters(), **hyperparameters),
        epochs=REFERENCE_DATA["epochs"],
        batch_size=REFERENCE_DATA["batch_size"],
        shuffle=False,
        sample_weight=run["sample_weight"],
        clip_norm=run["clip_norm"],
        compile=None if compile else False,
    )
    assert history.compiled == compile
    assert_same_state(model, {name: np.array(value) for name, value in run["end"].items()}, atol)
    np.testing.assert_allclose(history.loss, run["losses"], rtol=0, atol=atol)
    np.testing.assert_allclose(model.predict(run["X"]), run["prediction"], rtol=0, atol=atol)


def test_reference_data_covers_every_layer_and_loss():
    covered_names = {run["loss"] for run in REFERENCE_RUNS.values()} | {
        name for run in REFERENCE_RUNS.values() for name, _ in run["layers"]
    }
    covered_names |= {"Embedding", "Flatten"}  # Covered by test_pytorch_steps.py.
    assert set(nn.__all__) - covered_names == {"Module", "Parameter", "Sequential", "MLP", "Dropout", "Scale"}
