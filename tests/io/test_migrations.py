"""Files of every format version still load without loss. The fixtures in tests/data must never be regenerated."""

import json
import shutil

import numpy as np
import pytest
from safetensors import safe_open

import minigrad as mg
from minigrad import nn, optim, tabular
from minigrad.io.storage import FORMAT_VERSION
from tests.helpers import DATA_DIRECTORY, fit_model, make_small_mlp

FORMAT_DIRECTORIES = {version: DATA_DIRECTORY / f"format_{version}" for version in range(1, FORMAT_VERSION + 1)}
VERSION_1_RUNS = DATA_DIRECTORY / "format_1_runs"
VERSION_1_TABLES = DATA_DIRECTORY / "format_1_tables"


def get_format_directories(min_version):
    return [directory for version, directory in FORMAT_DIRECTORIES.items() if version >= min_version]


def load_expected_values(directory):
    """Return the results that were recorded when the files in `directory` were written."""
    return json.loads((directory / "expected.json").read_text())


TRAINING_DATA = tuple(np.array(load_expected_values(FORMAT_DIRECTORIES[1])[name]) for name in ("X", "y"))


def build_model_and_optimizer(lr=0.01, seed=1, **hyperparameters):
    model = make_small_mlp(dropout=0.2, norm="batch", seed=seed)
    return model, optim.Adam(model.parameters(), lr=lr, **hyperparameters)


def run_fit(model, optimizer, epochs, **options):
    """Train with the data and options of the runs that wrote the checkpoints."""
    options |= {"validation": TRAINING_DATA, "patience": 9, "monitor": True}
    return fit_model(model, TRAINING_DATA, optimizer=optimizer, epochs=epochs, **options)


def make_resume_options(checkpoint_path, tmp_path):
    """Return the `fit` options that resume from a copy of `checkpoint_path`, since `fit` overwrites the file."""
    return {"checkpoint": shutil.copy(checkpoint_path, tmp_path), "resume": True}


@pytest.fixture(params=FORMAT_DIRECTORIES.values(), ids=lambda directory: directory.name)
def format_directory(request):
    return request.param


def test_fixture_version_matches_directory_name(format_directory):
    for name in ("weights", "with_optimizer", "checkpoint", "table"):
        with safe_open(format_directory / f"{name}.safetensors", "numpy") as file:
            assert f"format_{file.metadata()['minigrad_format_version']}" == format_directory.name


@pytest.mark.parametrize("name", ["weights", "with_optimizer", "checkpoint"])
def test_load_restores_model_and_optimizer(format_directory, name):
    model, optimizer = build_model_and_optimizer()
    has_optimizer = name != "weights"
    mg.load(format_directory / f"{name}.safetensors", model, optimizer if has_optimizer else None)
    np.testing.assert_allclose(model.predict(np.eye(4)), load_expected_values(format_directory)["outputs"], rtol=1e-9)
    assert model.epochs_trained == 3
    assert optimizer.steps == (12 if has_optimizer else 0)


def test_table_model_reproduces_recorded_probabilities(format_directory):
    model = tabular.load(format_directory / "table.safetensors")
    probabilities = model.predict_proba(FORMAT_DIRECTORIES[1] / "table.csv")
    np.testing.assert_allclose(probabilities, load_expected_values(format_directory)["probabilities"], atol=1e-5)
    assert "3 categories" in str(model)


@pytest.mark.filterwarnings("ignore:In ")  # Warnings about missing values and rare categories.
@pytest.mark.parametrize("target", ["paid", "fare"])
@pytest.mark.parametrize(
    ("model_directory", "table_name"),
    [
        (VERSION_1_TABLES, "trips_de.csv"),
        (VERSION_1_TABLES, "trips.csv"),
        *((directory, "trips.csv") for directory in get_format_directories(min_version=3)),
    ],
)
def test_table_model_parses_all_cell_formats_before_and_after_resaving(model_directory, target, table_name, tmp_path):
    original_path = model_directory / f"{target}.safetensors"
    resaved_path = tmp_path / "resaved"
    tabular.load(original_path).save(resaved_path)
    expected = load_expected_values(model_directory)[f"{target} on {table_name}"]
    for path in (original_path, resaved_path):
        model = tabular.load(path)
        predict = model.predict if target == "fare" else model.predict_proba
        np.testing.assert_allclose(predict(VERSION_1_TABLES / table_name), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.filterwarnings("ignore:In ")
def test_multi_target_model_preserves_extrapolation_intervals_and_summary():
    model = tabular.load(FORMAT_DIRECTORIES[4] / "several.safetensors")
    expected = load_expected_values(FORMAT_DIRECTORIES[4])["several"]
    table = {"day": ["2021-06-01", "2026-01-02", None], "x": [1.5, 40, 1e9], "shop id": ["s1", "s2", "new"]}
    np.testing.assert_allclose([model.predict(table), *model.predict_interval(table)], expected["ends"], rtol=1e-4)
    assert model.importance == pytest.approx(expected["importance"])
    assert "on unseen groups of 'shop id'" in str(model)


def test_version_1_table_model_has_no_importance_or_intervals():
    model = tabular.load(VERSION_1_TABLES / "fare.safetensors")
    assert model.importance == {}
    with pytest.raises(ValueError, match="retrain it"):
        model.predict_interval(VERSION_1_TABLES / "trips.csv")


def test_checkpoint_resumes_only_with_matching_hyperparameters(format_directory, tmp_path):
    options = make_resume_options(format_directory / "checkpoint.safetensors", tmp_path)
    with pytest.raises(ValueError, match=r"lr in group 0 was 0\.01"):
        run_fit(*build_model_and_optimizer(lr=0.02), 4, **options)
    with pytest.raises(ValueError, match="eps in group 0 was 1e-08"):
        run_fit(*build_model_and_optimizer(eps=0.1), 4, **options)
    for epochs in (4, 5):  # The first iteration rewrites the checkpoint in the current format version.
        model, optimizer = build_model_and_optimizer()
        history = run_fit(model, optimizer, epochs, **options)
        assert history.loss[:3] == load_expected_values(format_directory)["loss"]
        assert len(history.loss) == epochs
        assert optimizer.steps == 4 * epochs
    uninterrupted_history = run_fit(*build_model_and_optimizer(seed=0), 5)
    assert history.loss == pytest.approx(uninterrupted_history.loss, rel=1e-9)


def test_resume_rejects_extra_param_group(format_directory, tmp_path):
    model, optimizer = build_model_and_optimizer()
    optimizer.add_param_group({"params": [nn.Parameter(1.0)]})
    options = make_resume_options(format_directory / "checkpoint.safetensors", tmp_path)
    with pytest.raises(ValueError, match="parameter"):
        run_fit(model, optimizer, 4, callback=lambda _: None, **options)
    assert len(optimizer.param_groups) == 2


OPTIMIZER_NAMES = ["Lion", "LBFGS", "Muon", "ScheduleFreeAdamW", "Prodigy", "SOAP", "averaged+sam+adam", "Counting"]


class Counting(optim.SGD):
    """SGD with state in its attributes. The names of the class and its attributes are stored in the checkpoint."""

    def __init__(self, params):
        super().__init__(params, lr=0.1)
        self.count = 0
        self.sizes = [np.zeros(1)]

    def step(self):
        self.count += 1
        self.sizes[0] += 1 / self.count
        self.lr = 0.1 / self.sizes[0].item()
        super().step()


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZER_NAMES)
def test_checkpoint_resumes_with_shaped_shared_or_wrapped_state(name, tmp_path):
    directory = DATA_DIRECTORY / "format_3_rules"
    model = make_small_mlp(activation="tanh")
    hyperparameters = {"max_iter": 2} if name == "LBFGS" else {}
    optimizer = optim.find_rule(name, {"Counting": Counting})(model.parameters(), **hyperparameters)
    if name == "LBFGS":
        optimizer.history_size = 3
    history = run_fit(model, optimizer, 5, **make_resume_options(directory / f"{name}.safetensors", tmp_path))
    assert history.val_loss == pytest.approx(load_expected_values(directory)[name], rel=1e-6)


def fit_with_schedule(epochs, total_steps=24, **options):
    model, optimizer = build_model_and_optimizer(optim.schedules.cosine(0.1, total_steps=total_steps))
    return run_fit(model, optimizer, epochs, clip_norm=np.inf, **options)


def fit_with_callback(epochs, lr=0.1, **options):
    """Train with a callback that modifies the optimizer, a stochastic loss, and a metric that is NaN."""

    def update_optimizer(history):
        optimizer.lr /= 2
        optimizer.weight_decay += 0.01
        if len(history.loss) == 1:
            optimizer.add_param_group({"params": [model[0].weight], "lr": 0.05})

    def noisy(logits, y):  # The checkpoints store the name of the loss function.
        return nn.cross_entropy(logits + mg.randn(*logits.shape), y)

    mg.manual_seed(0)
    model, _ = build_model_and_optimizer()
    optimizer = optim.Adam(model.parameters()[1:], lr)
    metrics = {"mean": lambda prediction, y: prediction.mean(), "none": lambda *_: np.nan}
    return run_fit(model, optimizer, epochs, loss=noisy, callback=update_optimizer, metrics=metrics, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "directory", [VERSION_1_RUNS, *get_format_directories(min_version=2)], ids=lambda directory: directory.name
)
@pytest.mark.parametrize(
    ("checkpoint_name", "run_fit", "mismatched_options"),
    [("scheduled", fit_with_schedule, {"total_steps": 48}), ("steered", fit_with_callback, {"lr": 0.3})],
    ids=["schedule", "callback"],
)
def test_resume_with_varying_hyperparameters_matches_uninterrupted_run(
    directory, checkpoint_name, run_fit, mismatched_options, tmp_path
):
    options = make_resume_options(directory / f"{checkpoint_name}.safetensors", tmp_path)
    expected = load_expected_values(directory)[checkpoint_name]
    for epochs in (4, 6):
        with pytest.raises(ValueError, match="lr in group 0"):
            run_fit(epochs, **mismatched_options, **options)
        history = run_fit(epochs, **options)
        assert history.val_loss == pytest.approx(expected["val_loss"][:epochs], rel=1e-6)
    assert history.metrics.get("mean", []) == pytest.approx(expected["mean"], rel=1e-6)
    assert np.isnan(history.metrics.get("none", [])).sum() == len(expected["mean"])
