"""`explain.watch` monitors any style of training loop without changing its results."""

import copy
import dataclasses
import gc
import itertools
import json
import pickle
import tracemalloc
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba import njit

import minigrad as mg
from minigrad import explain, nn, optim
from minigrad.monitor import step_snapshots
from tests.helpers import assert_same_state, fit_model, make_blobs, make_small_mlp

# 40 batches of 16 rows.
X, Y = (array.reshape(40, 16, *array.shape[1:]) for array in make_blobs(640))


def make_train_step(model, optimizer, build_result=lambda loss: loss):
    def train_step(x, y):
        optimizer.zero_grad()
        loss = nn.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return build_result(loss)

    return train_step


def run_standard_loop(model, optimizer, decorator=lambda f: f):
    train_step = decorator(make_train_step(model, optimizer))
    return [train_step(x, y).item() for x, y in zip(X, Y, strict=True)]


def run_scan_loop(model, optimizer):
    train_step = make_train_step(model, optimizer, lambda loss: {"doubled_loss": loss * 2, "loss": loss})
    return mg.compile(train_step).scan(X, Y)["loss"].data


def run_accumulation_loop(model, optimizer, decorator=lambda f: f):
    @decorator
    def accumulate_gradient(x, y):
        loss = nn.cross_entropy(model(x), y) / 2
        loss.backward()
        return loss

    losses = []
    for x, y in zip(X, Y, strict=True):
        losses.append(accumulate_gradient(x[:8], y[:8]).item() + accumulate_gradient(x[8:], y[8:]).item())
        optim.clip_grad_norm(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return losses


def run_manual_update_loop(model, optimizer, decorator=lambda f: f):
    @decorator
    def train_step(x, y):
        loss = nn.cross_entropy(model(x), y)
        loss.backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
            parameter.grad = None
        return loss

    return [train_step(x, y).item() for x, y in zip(X, Y, strict=True)]


def run_functional_grad_loop(model, optimizer):
    losses = []
    for x, y in zip(X, Y, strict=True):
        loss = nn.cross_entropy(model(x), y)
        losses.append(loss.item())
        for parameter, grad in zip(model.parameters(), mg.grad(loss, model.parameters()), strict=True):
            parameter.grad = grad.data
        optimizer.step()
    return losses


def run_closure_loop(model, optimizer):
    def run_forward_backward(x, y):
        optimizer.zero_grad()
        loss = nn.cross_entropy(model(x), y)
        loss.backward()
        return loss

    return [optimizer.step(partial(run_forward_backward, x, y)).item() for x, y in zip(X, Y, strict=True)]


def run_two_model_loop(model, optimizer):
    other_model = nn.Linear(4, 1, seed=0)
    other_optimizer = optim.SGD(other_model.parameters(), lr=0.01)
    losses = []
    for x, y in zip(X, Y, strict=True):
        other_optimizer.zero_grad()
        nn.mse_loss(other_model(x), x[:, 0] + 10).backward()
        other_optimizer.step()
        losses.append(make_train_step(model, optimizer)(x, y).item())
    return losses


LOOPS = {
    "eager": run_standard_loop,
    "compiled": partial(run_standard_loop, decorator=mg.compile),
    "scan": run_scan_loop,
    "accumulation": run_accumulation_loop,
    "accumulation, compiled": partial(run_accumulation_loop, decorator=mg.compile),
    "manual update": run_manual_update_loop,
    "manual update, compiled": partial(run_manual_update_loop, decorator=mg.compile),
    "mg.grad": run_functional_grad_loop,
    "closure": run_closure_loop,
    "two models": run_two_model_loop,
}


@pytest.mark.slow
@pytest.mark.parametrize("loop_name", LOOPS)
def test_watch_records_loop_without_changing_results(loop_name):
    is_manual = loop_name.startswith("manual update")

    def run_training(is_watched):
        model = make_small_mlp(dropout=0.2, norm="batch")
        optimizer = optim.Adam(model.parameters(), lr=optim.schedules.cosine(0.03, total_steps=100))
        if loop_name == "closure":
            optimizer = optim.SAM(optimizer)
        with explain.watch(model, optimizer, validation=make_blobs(seed=1)) if is_watched else nullcontext() as watch:
            losses = list(LOOPS[loop_name](model, optimizer))
            # Reading the findings must not affect the steps that follow.
            findings = watch.findings if is_watched else None
            if loop_name == "closure":
                run_closure_loop(model, optimizer)
            elif not is_manual:
                run_standard_loop(model, optimizer)
        return watch, findings, losses, [model, optimizer, [parameter.grad for parameter in model.parameters()]]

    watch, findings, losses, state = run_training(is_watched=True)
    _, _, expected_losses, expected_state = run_training(is_watched=False)
    assert losses == expected_losses
    assert_same_state(state, expected_state)
    assert findings == watch.findings == []
    assert watch.steps == (40 if is_manual else 80)
    logged_steps = [0, *(step for step in watch.losses if step <= 40)]
    assert len(logged_steps) > 8
    for start, stop in itertools.pairwise(logged_steps):
        averaged_losses = losses[stop - 1 : stop] if loop_name == "two models" else losses[start:stop]
        assert watch.losses[stop] == pytest.approx(np.mean(averaged_losses))


def test_watch_reuses_existing_recording_and_rarely_runs_eagerly():
    model = make_small_mlp()
    optimizer = optim.Adam(model.parameters())
    train_step = mg.compile(make_train_step(model, optimizer))
    for _ in range(5):
        train_step(X[0], Y[0])
    original_call = train_step.call_eagerly
    eager_call_count = 0

    def count_eager_call(*arguments):
        nonlocal eager_call_count
        eager_call_count += 1
        return original_call(*arguments)

    train_step.call_eagerly = count_eager_call
    with explain.watch(model, optimizer) as watch:
        for i in range(3000):
            train_step(X[i % 40], Y[i % 40])
    assert watch.steps == 3000
    assert train_step.recordings == 1
    assert 20 < eager_call_count < 40


def test_watch_counts_multiple_steps_per_compiled_call():
    model = make_small_mlp()
    optimizer = optim.SGD(model.parameters(), lr=300)
    train_step = make_train_step(model, optimizer)
    take_four_steps = mg.compile(lambda xs, ys: [train_step(xs[i], ys[i]) for i in range(4)])
    with explain.watch(model, optimizer) as watch:
        take_four_steps.scan(X.reshape(10, 4, 16, 4), Y.reshape(10, 4, 16))
    assert watch.steps == 40
    assert watch.findings[0].kind == "learning_rate_too_high"


def test_watch_records_losses_if_step_returns_none():
    model = make_small_mlp()
    reference_model = make_small_mlp()
    optimizer = optim.Adam(model.parameters())
    with explain.watch(model, optimizer) as watch:
        mg.compile(make_train_step(model, optimizer, lambda loss: None)).scan(X, Y)
    expected_losses = run_standard_loop(reference_model, optim.Adam(reference_model.parameters()))
    assert watch.losses == pytest.approx({step: expected_losses[step - 1] for step in watch.losses})
    assert len(watch.losses) > 8


def test_dry_run_of_compiled_step_undoes_all_side_effects():
    @njit
    def add_noise(w):
        w[0] += 0.01 * np.random.normal()

    @njit
    def seed_numba():
        np.random.seed(0)

    def run_training(is_watched):
        model = make_small_mlp()
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        loss_sum = mg.zeros(())
        loss_log = []
        counters = np.zeros(2)
        mg.manual_seed(1)
        seed_numba()

        def log_loss(value):
            loss_log.append(float(value))

        @mg.compile
        def train_step(x, y, counters):
            model.train()
            loss = make_train_step(model, optimizer)(x + mg.randn(x.shape, dtype=np.float64), y)
            loss_sum.data += loss.data
            counters += 1
            optimizer.lr = optimizer.lr * 0.99
            mg.launch(add_noise, model[0].bias.data)
            mg.launch_numpy(log_loss, loss.data, writes=0)

        with explain.watch(model, optimizer) if is_watched else nullcontext():
            for x, y in zip(X, Y, strict=True):
                model.eval()
                train_step(x, y, counters)
        return [model.state_dict(), optimizer.lr, loss_sum.item(), loss_log, counters, model.training]

    assert_same_state(run_training(is_watched=True), run_training(is_watched=False))


def test_watch_preserves_error_and_state_of_failing_compiled_step():
    def run_training(is_watched):
        model = make_small_mlp()
        optimizer = optim.Adam(model.parameters())
        train_step = mg.compile(make_train_step(model, optimizer))
        labels = Y[:3].copy()
        labels[2] = 7  # out of range in the third batch
        with (
            pytest.raises(ValueError, match="7") as exception_info,
            explain.watch(model, optimizer) if is_watched else nullcontext(),
        ):
            train_step.scan(X[:3], labels)
        return [str(exception_info.value), model.state_dict(), optimizer.steps]

    assert_same_state(run_training(is_watched=True), run_training(is_watched=False))


def test_watch_around_fit_matches_fit_monitor(compile):
    model = make_small_mlp()
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    with explain.watch(model, optimizer) as watch:
        history = fit_model(model, optimizer=optimizer, compile=compile, monitor=True)
    assert history.loss == fit_model(make_small_mlp(), compile=compile).loss
    assert watch.steps == history.steps == 12
    expected_norms = dict(zip(history.layers["0"].step, history.layers["0"].update_norm, strict=True))
    assert watch.layers["0"].update_norm == [expected_norms[step] for step in watch.layers["0"].step]


def test_monitored_history_is_serializable():
    history = fit_model(make_small_mlp(), monitor=True)
    assert pickle.loads(pickle.dumps(history)) == copy.deepcopy(history) == history
    assert json.loads(json.dumps(dataclasses.asdict(history))).keys() == vars(history).keys()


@pytest.mark.slow
def test_watch_memory_does_not_grow_with_step_count():
    model = make_small_mlp()
    optimizer = optim.Adam(model.parameters())
    train_step = mg.compile(make_train_step(model, optimizer))
    batches = (np.tile(X, (75, 1, 1)), np.tile(Y, (75, 1)))
    train_step.scan(*batches)
    allocated_bytes = []
    tracemalloc.start()
    with explain.watch(model, optimizer):
        for scan_count in (1, 10):
            for _ in range(scan_count):
                train_step.scan(*batches)
            gc.collect()
            allocated_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert allocated_bytes[1] < 1.25 * allocated_bytes[0] < 2e6


@given(st.lists(st.integers(1, 10**6), min_size=1, max_size=80, unique=True), st.sampled_from([1, 2**23, 2**30]))
def test_step_snapshots_span_run_within_memory_limit(steps, byte_count):
    steps = sorted(steps)
    snapshots = step_snapshots.StepSnapshotList()
    for step in steps:
        snapshot = step_snapshots.StepSnapshot(step, None, None, [], [])
        snapshot.nbytes = byte_count
        snapshots.add_snapshot(snapshot)
    assert len(snapshots) == min(len(steps), {1: 32, 2**23: 16, 2**30: 2}[byte_count])
    head_count = 1 if byte_count == 2**30 else 3
    retained_steps = [snapshot.step for snapshot in (*snapshots[:head_count], snapshots[-1])]
    assert retained_steps == [*steps[:head_count], steps[-1]]


def test_watch_can_be_reentered_and_ignores_steps_outside_block():
    model = make_small_mlp()
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    watch = explain.watch(model, optimizer, validation=make_blobs(seed=1))
    with pytest.raises(RuntimeError, match="has not started"):
        watch.findings  # noqa: B018
    for _ in range(2):
        with watch:
            run_standard_loop(model, optimizer)
            explain.trace_step(model, X[0], Y[0], loss=nn.cross_entropy, optimizer=optimizer)
    run_standard_loop(model, optimizer)
    model[0].weight.data[...] = 0
    assert watch.steps == 80
    assert watch.findings == []
    assert not model[0].weight.data.any()


def test_watch_without_steps_reports_that_none_was_observed(tmp_path):
    model = make_small_mlp()
    with explain.watch(model, optim.Adam(model.parameters()), validation=make_blobs()) as watch:
        pass
    assert watch.findings == []
    assert "No training step of this model was observed" in str(watch)
    assert "No training step of this model was observed" in watch.report(tmp_path / "report.html").html


@pytest.mark.parametrize(
    ("options", "error_type", "pattern"),
    [
        ({"model": len}, TypeError, "nn.Module"),
        ({"optimizer": optim.Adam}, TypeError, "instance"),
        ({"loss": "mse"}, TypeError, "function"),
        ({"validation": X[0]}, ValueError, "pair"),
        ({"validation": (X[0], Y[0, :5])}, ValueError, "same number of rows"),
        ({"validation": (X[0, :, :3], Y[0])}, ValueError, r"\(rows, 4\)"),
        ({"validation": (X[0], Y[0] + 1)}, ValueError, "pass loss="),
        ({"validation": (X[0], Y[0] + 1), "loss": nn.cross_entropy}, ValueError, "3"),
    ],
)
def test_watch_rejects_invalid_arguments_before_training(options, error_type, pattern):
    model = make_small_mlp()
    with pytest.raises(error_type, match=pattern):
        explain.watch(**{"model": model, "optimizer": optim.Adam(model.parameters())} | options)
