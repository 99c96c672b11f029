"""`mg.save` and `mg.load`: round trips, PyTorch compatibility, and mismatched or corrupt files."""

import errno
import json
import os
import struct
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import minigrad as mg
from minigrad import nn, optim, tabular
from minigrad.train.layer_config import get_setting_names
from tests.helpers import (
    CLOSURE_FREE_RULES,
    DATA_DIRECTORY,
    assert_same_state,
    fit_model,
    make_bird_table,
    make_blobs,
    make_small_mlp,
)

FORMAT_1_DIRECTORY = DATA_DIRECTORY / "format_1"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def build_model_and_optimizer(optimizer_type=optim.Adam, **options):
    model = make_small_mlp(**{"dropout": 0.2, "norm": "batch"} | options)
    return model, optimizer_type(model.parameters(), lr=0.01)


def assert_load_rejected(path, message, model, optimizer=None):
    original_weights = model.state_dict()
    original_optimizer_state = optimizer and optimizer.state_dict()
    original_epoch_count = model.epochs_trained
    with pytest.raises(ValueError, match=message) as error_info:
        mg.load(path, model, optimizer)
    assert path.name in str(error_info.value)
    assert_same_state(model, original_weights)
    assert_same_state(optimizer, original_optimizer_state)
    assert model.epochs_trained == original_epoch_count


@pytest.mark.slow
@pytest.mark.parametrize("optimizer_type", CLOSURE_FREE_RULES.values())
def test_loaded_model_and_optimizer_continue_identically(optimizer_type, path):
    saved_model, saved_optimizer = build_model_and_optimizer(optimizer_type)
    loaded_model, loaded_optimizer = build_model_and_optimizer(optimizer_type, seed=1)
    fit_model(saved_model, optimizer=saved_optimizer)
    mg.save(path, saved_model, saved_optimizer)
    mg.load(str(path), loaded_model, loaded_optimizer)
    X, y = make_blobs()
    for model, optimizer in ((saved_model, saved_optimizer), (loaded_model, loaded_optimizer)):
        optimizer.train()
        nn.cross_entropy(model.train()(X), y).backward()
        optimizer.step()
        fit_model(model, optimizer=optimizer)
    assert_same_state(loaded_model, saved_model)
    assert_same_state(loaded_optimizer, saved_optimizer)


def test_save_includes_external_parameter_with_optimizer(path):
    def build_with_scale(value):
        model = make_small_mlp()
        scale = nn.Parameter(value)
        return model, optim.SGD([*model.parameters(), scale])

    mg.save(path, *build_with_scale(3.0))
    model, optimizer = build_with_scale(1.0)
    mg.load(path, model, optimizer)
    assert optimizer.parameters()[-1].item() == 3


def test_pytorch_file_loads_and_saves_with_same_arrays(path):
    """PyTorch wrote both reference files. It can load any file with the same names, dtypes and values."""
    model = nn.MLP([4, 8, 3], norm="batch", dropout=0.2)
    pytorch_results = load_file(FORMAT_1_DIRECTORY / "pytorch_outputs.safetensors")
    mg.load(FORMAT_1_DIRECTORY / "pytorch.safetensors", model)
    np.testing.assert_allclose(model.predict(pytorch_results["X"]), pytorch_results["outputs"], atol=1e-5)
    mg.save(path, model)
    actual_arrays = load_file(path)
    expected_arrays = load_file(FORMAT_1_DIRECTORY / "pytorch.safetensors")
    assert {name: array.dtype for name, array in actual_arrays.items()} == {
        name: array.dtype for name, array in expected_arrays.items()
    }
    assert_same_state(actual_arrays, expected_arrays)


class Swish(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


class Block(nn.Module):
    def __init__(self, *layers):
        for index, layer in enumerate(layers):
            setattr(self, str(index), layer)


def build_model(*hidden_layers, container=nn.Sequential):
    return container(nn.Linear(4, 8), *hidden_layers, nn.Linear(8, 3))


@pytest.mark.parametrize(
    ("saved_layer", "other_layer", "message"),
    [
        (nn.ReLU(), nn.Tanh(), "layer 1 is ReLU in the file, but Tanh in the model"),
        (nn.LeakyReLU(0.1), nn.LeakyReLU(0.2), r"LeakyReLU\(negative_slope=0.1\).*0.2"),
        (nn.GELU(), nn.GELU("tanh"), "approximate='none'"),
        (nn.LayerNorm(8), nn.LayerNorm(8, eps=1e-3), "eps=1e-05"),
        (nn.LayerNorm(8), nn.BatchNorm1d(8, track_running_stats=False), "LayerNorm.*BatchNorm1d"),
        (Swish(), nn.ReLU(), "Swish"),
        (nn.Dropout(), nn.Sigmoid(), "Sigmoid"),
    ],
)
def test_load_rejects_different_layers_unless_check_layers_is_false(path, saved_layer, other_layer, message):
    saved_model = build_model(saved_layer)
    model = build_model(other_layer)
    mg.save(path, saved_model)
    assert_load_rejected(path, f"{message}.*only the weights.*check_layers=False", model)
    with pytest.raises(ValueError, match="check_layers must"):
        mg.load(path, model, check_layers="no")
    mg.load(path, model, check_layers=False)
    assert_same_state(model, saved_model)


def test_load_rejects_extra_or_missing_final_layer(path):
    mg.save(path, nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()))
    assert_load_rejected(path, "layer 1 is Sigmoid in the file", nn.Sequential(nn.Linear(4, 1)))
    mg.save(path, nn.Sequential(nn.Linear(4, 1)))
    assert_load_rejected(path, "but Sigmoid in the model", nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()))


@pytest.mark.parametrize(
    "equivalent_model",
    [
        build_model(nn.BatchNorm1d(8, momentum=0.5), nn.ReLU(inplace=True), nn.Dropout(0.9)),
        build_model(nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), container=Block),
        nn.Sequential(*build_model(nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout()), nn.Dropout()),
    ],
)
def test_load_accepts_model_with_equivalent_predictions(path, equivalent_model):
    saved_model = nn.MLP([4, 8, 3], norm="batch", dropout=0.2)
    mg.save(path, saved_model)
    mg.load(path, equivalent_model)
    assert_same_state(equivalent_model, saved_model)


def test_load_skips_layer_check_without_layer_metadata():
    for name in ("pytorch", "weights"):
        path = FORMAT_1_DIRECTORY / f"{name}.safetensors"
        model = nn.MLP([4, 8, 3], "tanh", 0.2, "batch")
        mg.load(path, model)
        np.testing.assert_allclose(model[0].weight.data, load_file(path)["0.weight"], rtol=1e-6)


def test_layer_config_covers_every_layer_setting():
    # The shapes of the weights determine these attributes.
    size_names = {"in_features", "out_features", "num_features", "num_embeddings", "embedding_dim"}
    arguments = {nn.Linear: (2, 2), nn.Embedding: (2, 2), nn.LayerNorm: (2,), nn.BatchNorm1d: (2,), nn.MLP: ([2, 2],)}
    arguments[nn.Scale] = (2,)
    layer_types = [member for member in vars(nn).values() if isinstance(member, type) and issubclass(member, nn.Module)]
    for layer_type in layer_types:
        layer = layer_type(*arguments.get(layer_type, ()))
        attribute_names = {name for name, value in vars(layer).items() if isinstance(value, float | int | str | tuple)}
        assert attribute_names - size_names - {"_buffer_names"} == set(get_setting_names(layer))


def build_two_layer_model(is_tied):
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
    if is_tied:
        model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(("stored_name", "alias_name"), [("0.weight", "1.weight"), ("1.weight", "0.weight")])
def test_load_reads_tied_weights_from_pytorch_save_model(path, stored_name, alias_name):
    weight = np.arange(9, dtype=np.float32).reshape(3, 3)
    for metadata, is_tied in (
        ({alias_name: stored_name}, True),
        ({alias_name: stored_name, "note": stored_name}, False),
        (None, True),
    ):
        save_file({stored_name: weight}, path, metadata)
        model = build_two_layer_model(is_tied)
        mg.load(path, model)
        assert_same_state(model, {stored_name: weight, alias_name: weight})
    assert_load_rejected(path, "missing", build_two_layer_model(is_tied=False))


def test_load_rejects_different_values_for_tied_weight(path):
    mg.save(path, build_two_layer_model(is_tied=False))
    assert_load_rejected(path, r"0\.weight and 1\.weight differ", build_two_layer_model(is_tied=True))


def test_load_preserves_param_group_identity(path):
    model, optimizer = build_model_and_optimizer()
    group = optimizer.param_groups[0]
    mg.save(path, model, optimizer)
    mg.load(path, model, optimizer)
    group["lr"] = 0.5
    assert optimizer.lr == 0.5


@pytest.fixture(scope="module")
def saved_path(tmp_path_factory):
    model, optimizer = build_model_and_optimizer()
    path = tmp_path_factory.mktemp("saved") / "model.safetensors"
    fit_model(model, optimizer=optimizer)
    mg.save(path, model, optimizer)
    return path


@given(st.floats(0, 1, exclude_max=True))
def test_load_rejects_truncated_file(saved_path, fraction):
    content = saved_path.read_bytes()
    truncated_path = saved_path.with_name("partial")
    truncated_path.write_bytes(content[: int(fraction * len(content))])
    assert_load_rejected(truncated_path, "truncated", *build_model_and_optimizer())


def test_bit_flip_never_changes_loaded_state(saved_path, path, rng):
    expected_model, expected_optimizer = build_model_and_optimizer()
    content = saved_path.read_bytes()
    mg.load(saved_path, expected_model, expected_optimizer)
    rejected_count = 0
    for byte_index in rng.choice(len(content), 300, replace=False):
        model, optimizer = build_model_and_optimizer()
        corrupt_content = bytearray(content)
        corrupt_content[byte_index] ^= 1 << rng.integers(8)
        path.write_bytes(corrupt_content)
        try:
            mg.load(path, model, optimizer)
        except ValueError:
            rejected_count += 1
        else:
            assert_same_state(model, expected_model)
            assert_same_state(optimizer, expected_optimizer)
    assert rejected_count > 290


def test_load_rejects_newer_format_version(saved_path, path):
    with safe_open(saved_path, "numpy") as file:
        save_file(load_file(saved_path), path, file.metadata() | {"minigrad_format_version": "99"})
    assert_load_rejected(path, "format version '99'.*newer minigrad", *build_model_and_optimizer())


def test_load_rejects_other_file_types(path):
    header = json.dumps({"0.weight": {"dtype": "BF16", "shape": [1], "data_offsets": [0, 2]}}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + b"\0\0")
    assert_load_rejected(path, "float32|keys do not match", make_small_mlp())
    path.write_text("a,b\n1,2\n")
    assert_load_rejected(path, "not a safetensors file", make_small_mlp())
    tabular.train(make_bird_table(), "kind", epochs=1, folds=1).save(path)
    assert_load_rejected(path, "tabular.load", make_small_mlp())
    mg.save(path, make_small_mlp())
    with pytest.raises(ValueError, match=r"mg\.load"):
        tabular.load(path)
    with pytest.raises(FileNotFoundError):
        mg.load(path.with_name("none"), make_small_mlp())


def test_load_with_mismatch_modifies_nothing(saved_path, path):
    assert_load_rejected(
        saved_path, r"must have shape \(9, 4\), got \(8, 4\)", nn.MLP([4, 9, 3], norm="batch", dropout=0.2)
    )
    assert_load_rejected(saved_path, "missing", make_small_mlp())
    assert_load_rejected(saved_path, "SGD", *build_model_and_optimizer(optim.SGD))
    model, optimizer = build_model_and_optimizer()
    assert_load_rejected(saved_path, "saved optimizer has the parameters", model, optim.Adam(model.parameters()[::-1]))
    mg.save(path, build_model_and_optimizer(seed=1)[0])
    assert_load_rejected(path, "no optimizer", model, optimizer)


def test_save_on_full_disk_preserves_previous_file(path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    mg.save(path, make_small_mlp())
    original_bytes = path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*model\.safetensors"):
        mg.save(path, make_small_mlp(seed=1))
    assert (path.read_bytes(), list(path.parent.iterdir())) == (original_bytes, [path])


@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX symlinks and permissions")
def test_save_preserves_symlink_and_permissions(path):
    link = path.with_name("link")
    path.touch(0o600)
    link.symlink_to(path)
    mg.save(link, make_small_mlp())
    assert link.is_symlink()
    assert (path.stat().st_mode & 0o777, len(load_file(path))) == (0o600, 4)
