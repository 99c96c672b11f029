"""The tensor names and metadata keys of new model files and checkpoints.

They are part of the file format. The expected values are literals, so that renaming an identifier cannot change them.
"""

import json

import pytest
from safetensors import safe_open

import minigrad as mg
from minigrad import nn, optim
from minigrad.optim import schedules
from tests.helpers import fit_model, make_blobs

WEIGHT_NAMES = {"0.weight", "0.bias", "1.running_mean", "1.running_var", "1.num_batches_tracked", "1.weight", "1.bias"}
MODEL_KEYS = ["kind", "epochs_trained", "layers", "dropout_counters"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


def build_model():
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(0.1))


def read_header(path):
    """Return the tensor names and the parsed JSON metadata of a file."""
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
        assert set(metadata) == {"minigrad_format_version", "minigrad", "minigrad_crc32"}
        return set(file.keys()), json.loads(metadata["minigrad"])


def test_save_writes_model_keys(path):
    mg.save(path, build_model())
    tensor_names, metadata = read_header(path)
    assert tensor_names == WEIGHT_NAMES
    assert list(metadata) == MODEL_KEYS
    assert metadata["kind"] == "model"


def test_save_writes_layer_class_names_and_settings(path):
    layers_with_settings = [nn.BatchNorm1d(2), nn.Dropout(0.5), nn.GELU(), nn.LayerNorm(2), nn.LeakyReLU(0.25)]
    other_layers = [nn.Embedding(2, 2), nn.Flatten(), nn.Linear(2, 2), nn.ReLU(), nn.Scale(2), nn.Sigmoid(), nn.Tanh()]
    mg.save(path, nn.Sequential(*layers_with_settings, *other_layers))
    _, metadata = read_header(path)
    assert metadata["layers"] == {
        "": {"class": None},
        "0": {"class": "BatchNorm1d", "eps": 1e-5, "momentum": 0.1, "track_running_stats": True},
        "1": {"class": "Dropout", "p": 0.5},
        "2": {"class": "GELU", "approximate": "none"},
        "3": {"class": "LayerNorm", "eps": 1e-5, "normalized_shape": [2]},
        "4": {"class": "LeakyReLU", "negative_slope": 0.25},
        "5": {"class": "Embedding"},
        "6": {"class": "Flatten"},
        "7": {"class": "Linear"},
        "8": {"class": "ReLU"},
        "9": {"class": "Scale"},
        "10": {"class": "Sigmoid"},
        "11": {"class": "Tanh"},
    }


def test_save_writes_optimizer_keys(path):
    model = nn.Linear(4, 3, bias=False)
    adam = optim.Adam([model.weight, nn.Parameter(1.0)])
    adam.history_buffer = mg.zeros(2).data
    optimizer = optim.Averaged(adam)
    for parameter in optimizer.parameters():
        parameter.grad = parameter.data.copy()
    optimizer.step()
    optimizer.eval()
    mg.save(path, model, optimizer)
    tensor_names, metadata = read_header(path)
    optimizer_names = ["0/m", "0/V", "1/m", "1/V", "wrapper/0/0/average", "wrapper/0/1/average"]
    optimizer_names += ["attributes/0", "set_aside/0", "set_aside/1"]
    assert tensor_names == {
        "weight",
        "minigrad/parameter/1",
        *(f"minigrad/optimizer/{name}" for name in optimizer_names),
    }
    assert list(metadata) == [*MODEL_KEYS, "optimizer"]
    optimizer_keys = {"optimizer", "param_groups", "steps", "t", "parameters", "attributes", "wrappers", "set_aside"}
    assert set(metadata["optimizer"]) == optimizer_keys
    assert set(metadata["optimizer"]["wrappers"][0]) == {"param_groups", "t"}
    assert metadata["optimizer"]["parameters"] == ["weight", "minigrad/parameter/1"]


def test_checkpoint_writes_run_keys(path):
    model = build_model()
    optimizer = optim.Adam(model.parameters()[:1], lr=0.01)

    def change_run(history):
        model[2].p = 0.2
        model.temperature = 0.5

    fit_model(
        model,
        optimizer=optimizer,
        epochs=1,
        validation=make_blobs(20, seed=1),
        patience=2,
        metrics={"zero": lambda *_: 0.0},
        monitor=True,
        callback=change_run,
        checkpoint=path,
        compile=False,
    )
    tensor_names, metadata = read_header(path)
    last_weight_names = {f"minigrad/last/{name}" for name in WEIGHT_NAMES}
    assert tensor_names == WEIGHT_NAMES | last_weight_names | {"minigrad/optimizer/0/m", "minigrad/optimizer/0/V"}
    run_keys = ["random_stream", "history", "owes_callback", "settings", "at_start", "as_left", "attributes"]
    assert list(metadata) == [*MODEL_KEYS, "optimizer", *run_keys]
    assert metadata["kind"] == "checkpoint"
    history = metadata["history"]
    assert list(history) == ["loss", "val_loss", "lr", "best_epoch", "steps", "seconds", "layers", "metrics"]
    assert list(history["layers"]["0"]) == ["step", "grad_norm", "update_norm", "weight_norm"]
    assert metadata["at_start"] == {"p of layer 2": 0.1}
    assert metadata["attributes"] == [["outermost layer", "temperature", 0.5], ["layer 2", "p", 0.2]]
    assert set(metadata["settings"]) == {
        "batch_size",
        "shuffle",
        "seed",
        "clip_norm",
        "loss",
        "dtype",
        "use of patience",
        "checksum of the training rows",
        "checksum of the validation rows",
        "reduction of the loss",
        "label_smoothing of the loss",
        "outermost layer",
        "layer 0",
        "layer 1",
        "eps of layer 1",
        "momentum of layer 1",
        "track_running_stats of layer 1",
        "layer 2",
        "p of layer 2",
        "number of layers",
        "requires_grad of 0.weight",
        "requires_grad of 0.bias",
        "requires_grad of 1.weight",
        "requires_grad of 1.bias",
        "optimizer",
        "parameter groups",
        "lr in group 0",
        "betas in group 0",
        "eps in group 0",
        "weight_decay in group 0",
        "amsgrad in group 0",
        "decoupled_weight_decay in group 0",
        "eps_in_sqrt in group 0",
        "maximize in group 0",
    }


def test_checkpoint_writes_wrapper_hyperparameter_keys(path):
    model = build_model()
    fit_model(
        model, optimizer=optim.SAM(optim.SGD(model.parameters(), lr=0.01)), epochs=1, checkpoint=path, compile=False
    )
    _, metadata = read_header(path)
    assert {key: value for key, value in metadata["settings"].items() if "SAM" in f"{key} {value}"} == {
        "optimizer": "SAM(SGD)",
        "rho of SAM(SGD)": 0.05,
    }


@pytest.mark.parametrize(
    ("schedule", "expected_name", "expected_arguments"),
    [
        (schedules.step_decay(0.1, every_steps=2), "step_decay", ["lr", "factor", "every_steps"]),
        (schedules.exponential(0.1, every_steps=2), "exponential", ["lr", "factor", "every_steps"]),
        (schedules.inverse_time(0.1), "inverse_time", ["lr", "decay", "every_steps"]),
        (schedules.cosine(0.1, total_steps=9), "cosine", ["lr", "total_steps", "warmup_steps", "final_lr"]),
    ],
)
def test_checkpoint_writes_schedule_keys(path, schedule, expected_name, expected_arguments):
    model = build_model()
    fit_model(model, optimizer=optim.SGD(model.parameters(), lr=schedule), epochs=1, checkpoint=path, compile=False)
    _, metadata = read_header(path)
    saved_lr = metadata["settings"]["lr in group 0"]
    assert list(saved_lr) == ["steps", "rates", "schedule", "arguments"]
    assert saved_lr["schedule"] == expected_name
    assert list(saved_lr["arguments"]) == expected_arguments
