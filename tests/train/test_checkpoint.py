"""Writing checkpoints, and resuming from them after a stop, a kill or a failed write."""

import os
import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.train import checkpoint
from tests.helpers import (
    PROJECT_ROOT,
    assert_same_run,
    assert_same_state,
    fit_model,
    make_blobs,
    make_small_mlp,
    run_python,
)


def run_fit(path=None, epochs=6, model_seed=0, **options):
    model = make_small_mlp(dropout=0.2, norm="batch", seed=model_seed)
    optimizer = optim.AdamW(model.parameters(), lr=optim.schedules.exponential(0.3, 0.5, every_steps=100))
    options = {"validation": make_blobs(20, seed=1), "patience": 1000} | options
    return model, optimizer, fit_model(model, optimizer=optimizer, epochs=epochs, checkpoint=path, **options)


def run_in_new_process(code, *arguments):
    code = f"import sys; from tests.train.test_checkpoint import *; {code}"
    return run_python("-c", code, *arguments, PYTHONPATH=PROJECT_ROOT)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.slow
def test_resume_in_new_process_is_bit_exact(path, compile):
    run_in_new_process(f"run_fit(sys.argv[1], epochs=5, compile={compile})", path)
    assert run_fit(epochs=5)[2].best_epoch < 5  # The best weights differ from the last weights.
    assert_same_run(run_fit(path, 10, model_seed=1, resume=True, compile=compile), run_fit(epochs=10, compile=compile))


def test_checkpoint_stores_best_weights_under_state_dict_names(path):
    best_model, _, _ = run_fit(path, epochs=5)
    loaded_model = make_small_mlp(dropout=0.2, norm="batch")
    mg.load(path, loaded_model)
    assert_same_state(loaded_model, best_model)


@pytest.mark.parametrize("options", [{}, {"patience": 2}, {"patience": None, "validation": None, "monitor": True}])
def test_resume_starts_new_run_and_leaves_finished_run_unchanged(path, options):
    expected = run_fit(epochs=30, **options)
    for _ in range(2):
        assert_same_run(run_fit(path, epochs=30, resume=True, **options), expected)


def test_resume_without_seed_uses_saved_seed(path):
    mg.manual_seed(1)
    expected = run_fit(seed=None)
    mg.manual_seed(1)
    run_fit(path, seed=None, callback=lambda history: len(history.loss) == 2)
    assert_same_run(run_fit(path, seed=None, resume=True), expected)


def test_checkpoint_never_overwrites_unrelated_file(path):
    mg.save(path, make_small_mlp())
    original_bytes = path.read_bytes()
    with pytest.raises(FileExistsError, match="resume=True"):
        run_fit(path)
    with pytest.raises(ValueError, match="not a checkpoint"):
        run_fit(path, resume=True)
    assert path.read_bytes() == original_bytes


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"batch_size": 8}, "batch_size was 16 in the saved run, but is 8"),
        ({"seed": 5}, "seed"),
        ({"data": make_blobs(seed=3)}, "training data checksum"),
        ({"validation": make_blobs(20, seed=2)}, "validation data checksum"),
        ({"patience": None}, "patience"),
        ({"loss": lambda logits, y: nn.cross_entropy(logits, y)}, "loss"),
    ],
)
def test_resume_rejects_checkpoint_of_different_run(path, overrides, message):
    run_fit(path, epochs=2)
    original_bytes = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        run_fit(path, resume=True, **overrides)
    assert path.read_bytes() == original_bytes


def test_fit_rejects_invalid_checkpoint_path_before_training(path):
    model = make_small_mlp()
    with pytest.raises(FileNotFoundError, match=r"directory .* does not exist"):
        fit_model(model, checkpoint=path / "run")
    with pytest.raises(ValueError, match="requires checkpoint"):
        fit_model(model, resume=True)
    assert model.epochs_trained == 0


def test_save_interval_scales_with_save_duration(path, monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    saved_epochs = []

    def write_slowly(path, contents, best_effort):
        saved_epochs.append(len(contents.metadata["history"]["loss"]))
        clock.seconds += 1

    def advance_clock(history):
        clock.seconds += 1

    monkeypatch.setattr(checkpoint.time, "perf_counter", lambda: clock.seconds)
    monkeypatch.setattr(checkpoint.storage, "write_file", write_slowly)
    run_fit(path, epochs=50, callback=advance_clock)
    assert saved_epochs == [1, 21, 41, 50]


def kill_and_resume_runs(directory):
    """Kill and resume 50 runs, and print how many had written a checkpoint."""
    # Save after every epoch, so that most kills occur during a write.
    checkpoint.MIN_SAVE_INTERVAL_SECONDS = 0
    checkpoint.MAX_SAVE_TIME_FRACTION = np.inf
    checkpoint_count = 0
    run_fit(f"{directory}/warmup", epochs=2)
    start_time = time.perf_counter()
    expected = run_fit(f"{directory}/uninterrupted", epochs=20)
    run_seconds = time.perf_counter() - start_time
    for trial, delay in enumerate(np.random.default_rng(0).uniform(0, run_seconds, 50)):
        path = f"{directory}/{trial}"
        child_pid = os.fork()
        if child_pid == 0:
            run_fit(path, epochs=20)
            os._exit(0)
        time.sleep(delay)
        os.kill(child_pid, signal.SIGKILL)
        os.waitpid(child_pid, 0)
        checkpoint_count += os.path.exists(path)
        assert_same_run(run_fit(path, epochs=20, resume=True), expected)
    print(checkpoint_count)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
def test_resume_after_kill_at_50_random_times_gives_same_result(tmp_path):
    assert int(run_in_new_process("kill_and_resume_runs(sys.argv[1])", tmp_path).stdout) > 0


@pytest.mark.slow
def test_truncated_write_preserves_previous_checkpoint(path):
    pytest.importorskip("resource")
    run_fit(path, epochs=2)
    original_bytes = path.read_bytes()
    code = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))"
    run_in_new_process(f"{code}; pytest.raises(OSError, run_fit, sys.argv[1], resume=True).match('too large')", path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (original_bytes, [path])
    assert_same_run(run_fit(path, resume=True), run_fit())
