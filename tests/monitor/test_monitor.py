"""The per-layer measurements of `fit(monitor=True)`."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.autograd.hooks import is_dry_run
from minigrad.compiler.dependencies import DependencyScanner
from minigrad.monitor import step_log
from tests.helpers import assert_same_state, fit_model, make_blobs, make_small_mlp


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_monitor_changes_neither_execution_mode_nor_result(compile, dtype):
    monitored_model, reference_model = (make_small_mlp(dropout=0.2, norm="batch", dtype=dtype) for _ in range(2))
    options = {"data": make_blobs(601), "batch_size": 4, "epochs": 4, "compile": compile, "clip_norm": 1}
    monitored_history = fit_model(monitored_model, monitor=True, **options)
    reference_history = fit_model(reference_model, **options)
    assert_same_state(monitored_model, reference_model)
    assert (monitored_history.compiled, monitored_history.loss) == (compile, reference_history.loss)
    assert reference_history.layers == {}
    assert list(monitored_history.layers) == ["0", "1", "4"]
    assert monitored_history.layers["0"].step == list(range(1, 601, 3))


def test_layer_norms_match_manual_loop(compile):
    model = make_small_mlp()
    X, y = make_blobs(40)
    layer = fit_model(make_small_mlp(), (X, y), epochs=1, shuffle=False, compile=compile, monitor=True).layers["2"]
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    expected_norms = []
    for start in (0, 16, 32):
        optimizer.zero_grad()
        nn.cross_entropy(model(X[start : start + 16]), y[start : start + 16]).backward()
        w = np.append(model[2].weight.data, model[2].bias.data)
        g = np.append(model[2].weight.grad, model[2].bias.grad)
        optimizer.step()
        update = np.append(model[2].weight.data, model[2].bias.data) - w
        expected_norms.append(np.linalg.norm([g, update, w], axis=1))
    np.testing.assert_allclose(np.transpose([layer.grad_norm, layer.update_norm, layer.weight_norm]), expected_norms)


def test_effective_rate_of_sgd_equals_lr_and_frozen_layer_is_omitted():
    model = make_small_mlp()
    model[0].weight.requires_grad = model[0].bias.requires_grad = False
    optimizer = optim.SGD(model.parameters(), lr=lambda t: 0.1 / t)
    layers = fit_model(model, optimizer=optimizer, monitor=True, callback=lambda history: None).layers
    assert list(layers) == ["2"]
    np.testing.assert_allclose(layers["2"].effective_rate, 0.1 / np.arange(1, 13))


def test_early_stopped_run_is_measured_in_every_epoch():
    history = fit_model(make_small_mlp(), epochs=100_000, monitor=True, callback=lambda history: len(history.loss) == 3)
    assert history.layers["0"].step == [1, 5, 9]


def test_diverged_run_retains_measurements(compile):
    model = make_small_mlp()
    X, _ = make_blobs(400)
    optimizer = optim.SGD(model.parameters(), lr=1000)
    with pytest.raises(mg.DivergenceError) as error_info:
        fit_model(model, (X, X[:, :3]), loss=nn.mse_loss, optimizer=optimizer, monitor=True, compile=compile)
    norms = error_info.value.history.layers["2"].grad_norm
    assert norms[2] > 1000 * norms[0]


def test_history_seconds_excludes_monitor_overhead(monkeypatch, compile):
    clock = SimpleNamespace(seconds=0.0)
    original_compute_norm = step_log.compute_global_norm

    def compute_norm_slowly(arrays):
        clock.seconds += 1
        return original_compute_norm(arrays)

    def compute_loss_slowly(prediction, target):
        if is_dry_run.get():
            clock.seconds += 1
        return nn.cross_entropy(prediction, target)

    monkeypatch.setattr(time, "perf_counter", lambda: clock.seconds)
    monkeypatch.setattr(step_log, "compute_global_norm", compute_norm_slowly)
    # Disable the dependency scan, which would reject a loss that reads `clock`.
    monkeypatch.setattr(DependencyScanner, "add_roots", lambda *_: None)
    assert (
        fit_model(make_small_mlp(), loss=compute_loss_slowly, monitor=True, compile=compile).seconds
        == 0
        < clock.seconds
    )
