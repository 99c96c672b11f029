"""The effect of each argument of `fit`, in eager and compiled execution."""

import contextlib
import itertools
import signal
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn.mlp import ACTIVATIONS
from tests.helpers import assert_same_state, fit_model, make_blobs, make_small_mlp


@pytest.mark.parametrize("batch_size", [1, 16, 50, 999, None])
def test_fit_matches_manual_loop(batch_size, compile):
    X, y = make_blobs()
    expected_model = make_small_mlp()
    expected_optimizer = optim.Adam(expected_model.parameters(), lr=0.01)
    expected_losses = np.zeros(3)
    rows_per_batch = batch_size or 50
    for epoch, start in itertools.product(range(3), range(0, 50, rows_per_batch)):
        batch = slice(start, start + rows_per_batch)
        expected_optimizer.zero_grad()
        loss = nn.cross_entropy(expected_model(X[batch]), y[batch])
        loss.backward()
        expected_optimizer.step()
        expected_losses[epoch] += loss.item() * len(y[batch]) / 50

    model = make_small_mlp()
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    history = fit_model(model, optimizer=optimizer, batch_size=batch_size, shuffle=False, compile=compile)
    assert_same_state(model, expected_model)
    assert_same_state(optimizer, expected_optimizer)
    np.testing.assert_allclose(history.loss, expected_losses, rtol=1e-13)
    assert (history.compiled, history.lr, history.steps) == (compile, [0.01] * 3, expected_optimizer.steps)
    assert not any(module.training for module in model.modules())


@pytest.mark.slow
@given(
    hidden_sizes=st.lists(st.integers(1, 40), max_size=3),
    activation=st.sampled_from(list(ACTIVATIONS)),
    dropout=st.sampled_from([0, 0.3]),
    norm=st.sampled_from([None, "batch", "layer"]),
    dtype=st.sampled_from([np.float32, np.float64]),
    row_count=st.integers(2, 60),
    batch_size=st.integers(2, 40),
    clip_norm=st.sampled_from([None, 0.5]),
    has_weights=st.booleans(),
)
def test_eager_and_compiled_fit_are_bit_identical(
    hidden_sizes, activation, dropout, norm, dtype, row_count, has_weights, **options
):
    models = [nn.MLP([4, *hidden_sizes, 3], activation, dropout, norm, seed=0, dtype=dtype) for _ in range(2)]
    options |= {"sample_weight": np.arange(row_count) if has_weights else None, "validation": make_blobs(9, seed=1)}
    eager_history = fit_model(models[0], make_blobs(row_count), compile=False, **options)
    compiled_history = fit_model(models[1], make_blobs(row_count), **options)
    assert compiled_history.compiled
    assert_same_state(*models)
    np.testing.assert_allclose(
        [compiled_history.loss, compiled_history.val_loss], [eager_history.loss, eager_history.val_loss], rtol=1e-13
    )


def test_two_fits_equal_one_longer_fit(compile):
    single_fit_model = make_small_mlp(dropout=0.3)
    two_fit_model = make_small_mlp(dropout=0.3)
    optimizers = [optim.Adam(model.parameters(), lr=lambda t: 0.1 / t) for model in (single_fit_model, two_fit_model)]
    history = fit_model(single_fit_model, optimizer=optimizers[0], epochs=4, compile=compile)
    first_history, second_history = (
        fit_model(two_fit_model, optimizer=optimizers[1], epochs=2, compile=compile) for _ in range(2)
    )
    assert_same_state(two_fit_model, single_fit_model)
    assert first_history.loss + second_history.loss == pytest.approx(history.loss, rel=1e-13)
    assert first_history.lr + second_history.lr == history.lr == [0.1 / t for t in (4, 8, 12, 16)]


def test_shuffle_permutes_all_rows_in_each_epoch():
    seen_targets = []

    def record_targets_and_compute_loss(prediction, target):
        seen_targets.extend(target)
        return nn.mse_loss(prediction, target)

    model = nn.MLP([4, 1])
    data = (make_blobs()[0], np.arange(50))
    for seed in (0, 0, 1, None):
        fit_model(model, data, loss=record_targets_and_compute_loss, epochs=1, seed=seed)
    orders = np.reshape(seen_targets, (4, 50))
    assert (np.sort(orders) == np.arange(50)).all()
    assert len(np.unique(orders, axis=0)) == 4


def test_dropout_masks_have_expected_mean_and_never_repeat(compile):
    # With lr = 0 the loss is the mean of (mask/(1 − p))², whose expectation is 1/(1 − p).
    model = nn.Sequential(nn.Linear(1, 50), nn.Dropout(0.2))
    model.load_state_dict({"0.weight": np.zeros((50, 1)), "0.bias": np.ones(50)})
    data = (np.zeros((2000, 1)), np.zeros((2000, 50)))
    optimizer = optim.SGD(model.parameters(), lr=0)
    options = {"loss": nn.mse_loss, "optimizer": optimizer, "epochs": 2, "compile": compile}
    losses = fit_model(model, data, **options).loss + fit_model(model, data, **options).loss
    np.testing.assert_allclose(losses, 1.25, atol=4 * 0.625 / np.sqrt(2000 * 50))
    assert len(set(losses)) == 4


def test_disabled_dropout_does_not_trigger_rerecording():
    class CountingModel(nn.Module):
        def __init__(self):
            self.dropout = nn.Dropout(0)
            self.linear = nn.Linear(4, 3)

        def forward(self, x):
            next(call_counter)
            return self.linear(self.dropout(x))

    call_counts = []
    for epochs in (1, 9):
        call_counter = itertools.count()
        fit_model(CountingModel(), make_blobs(), epochs=epochs, compile=True)
        call_counts.append(next(call_counter))
    assert call_counts[0] == call_counts[1]


def test_integer_sample_weights_equal_repeated_rows(compile):
    X, y = make_blobs()
    repeats = np.arange(50) % 3
    weighted_model = make_small_mlp()
    repeated_model = make_small_mlp()
    fit_model(weighted_model, (X, y), sample_weight=1000 * repeats, batch_size=None, compile=compile)
    fit_model(repeated_model, (X.repeat(repeats, 0), y.repeat(repeats)), batch_size=None, compile=compile)
    assert_same_state(weighted_model, repeated_model, 1e-12)


@pytest.mark.parametrize(("norm", "expected_steps"), [("batch", 2), ("layer", 3)])
def test_single_row_remainder_is_merged_only_with_batch_norm(norm, expected_steps, compile):
    assert fit_model(make_small_mlp(norm=norm), make_blobs(33), epochs=1, compile=compile).steps == expected_steps


def test_val_loss_is_mean_over_all_rows_in_evaluation_mode(compile):
    model = make_small_mlp(dropout=0.5, norm="batch")
    X, y = make_blobs(1100, seed=1)
    history = fit_model(model, validation=(X, y), compile=compile)
    assert history.val_loss[-1] == pytest.approx(nn.cross_entropy(model.predict(X), y).item(), rel=1e-13)


@pytest.mark.parametrize(("epochs", "patience"), [(200, 3), (25, 100)])
def test_patience_restores_best_weights(epochs, patience, compile):
    model = make_small_mlp(norm="batch")
    X, y = make_blobs(seed=1)
    y[:15] = 0  # Wrong labels, so that the validation loss rises as the model becomes confident.
    history = fit_model(model, validation=(X, y), epochs=epochs, patience=patience, compile=compile)
    best_epoch = np.argmin(history.val_loss) + 1
    assert history.best_epoch == best_epoch < len(history.loss) == min(epochs, best_epoch + patience)
    assert nn.cross_entropy(model.predict(X), y).item() == pytest.approx(min(history.val_loss), rel=1e-13)


def test_callback_returning_true_stops_run(compile):
    assert (
        len(
            fit_model(make_small_mlp(), epochs=9, callback=lambda history: len(history.loss) == 2, compile=compile).loss
        )
        == 2
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda model, optimizer: setattr(optimizer, "lr", optimizer.lr / 2),
        lambda model, optimizer: optimizer.param_groups[0].update(betas=(0.5, 0.9), amsgrad=True),
        lambda model, optimizer: optimizer.load_state_dict(optim.Adam(model.parameters()).state_dict()),
        lambda model, optimizer: setattr(model[0].weight, "data", model[0].weight.data / 2),
        lambda model, optimizer: setattr(model[0].weight, "requires_grad", False),
        lambda model, optimizer: setattr(model[2], "p", 0.6),
        lambda model, optimizer: model.layers.append(nn.Tanh()),
    ],
)
def test_callback_changes_take_effect(change):
    def train_with_change(compile, change):
        model = make_small_mlp(dropout=0.1)
        optimizer = optim.Adam(model.parameters(), lr=0.01)
        fit_model(model, optimizer=optimizer, callback=lambda _: change(model, optimizer), compile=compile)
        return model

    compiled_model = train_with_change(True, change)
    assert_same_state(compiled_model, train_with_change(False, change))
    assert (compiled_model[3].bias.data != train_with_change(True, lambda *_: None)[3].bias.data).all()


def test_fit_updates_only_trainable_optimizer_parameters(compile):
    model = make_small_mlp()
    model[0].weight.requires_grad = False
    initial_weights = model.state_dict()
    fit_model(model, optimizer=optim.Adam(model.parameters()[:3]), compile=compile)
    updated_names = [name for name, array in model.state_dict().items() if (array != initial_weights[name]).any()]
    assert updated_names == ["0.bias", "2.weight"]


@pytest.mark.parametrize(
    "convert_array",
    [
        np.asfortranarray,
        lambda array: np.repeat(array, 2, axis=0)[::2],
        lambda array: array[::-1].copy()[::-1],
        lambda array: np.broadcast_to(array, array.shape),  # Read-only.
        lambda array: array.astype(np.uint8),
        lambda array: array.astype(np.float16),
        lambda array: array.astype(">f8"),
        lambda array: array.astype(object),
        lambda array: array.tolist(),
        mg.tensor,
    ],
)
def test_result_is_independent_of_data_layout_and_dtype(convert_array, compile):
    X, y = make_blobs()
    X = np.abs(X).round()
    expected_model = make_small_mlp()
    model = make_small_mlp()
    fit_model(expected_model, (X, y), compile=compile)
    fit_model(model, (convert_array(X), convert_array(y)), compile=compile)
    assert_same_state(model, expected_model)


def test_peak_memory_grows_only_by_row_index_array():
    def measure_peak_bytes(row_count):
        model = nn.MLP([4, 256, 3])
        data = make_blobs(row_count)
        tracemalloc.start()
        fit_model(model, data, validation=data, epochs=1)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_bytes(2000)  # Compile the kernels first.
    assert measure_peak_bytes(102_000) - measure_peak_bytes(2000) < 100_000 * 12


@pytest.mark.parametrize("validation", [None, make_blobs()])
def test_divergence_restores_last_finite_epoch(validation, compile):
    def build_run():
        model = make_small_mlp(dropout=0.1, dtype=np.float32)
        optimizer = optim.SGD(model.parameters(), lr=lambda t: 0.01 if t < 10 else 1e30, momentum=0.9)
        return {"model": model, "optimizer": optimizer, "compile": compile, "validation": validation}

    diverging_run = build_run()
    expected_run = build_run()
    with pytest.raises(mg.DivergenceError, match=r"epoch 3.*Lower the learning rate") as error_info:
        fit_model(**diverging_run, epochs=9)
    assert error_info.value.history.loss == pytest.approx(fit_model(**expected_run, epochs=2).loss, rel=1e-13)
    assert_same_state(diverging_run["model"], expected_run["model"])
    assert_same_state(diverging_run["optimizer"], expected_run["optimizer"])
    assert diverging_run["model"].epochs_trained == 2


def test_weight_overflow_in_last_step_raises_divergence_error(compile):
    model = make_small_mlp(dtype=np.float32)
    with pytest.raises(mg.DivergenceError, match=r"0\.weight is no longer finite"):
        fit_model(model, optimizer=optim.SGD(model.parameters(), lr=1e300), epochs=1, batch_size=None, compile=compile)


def test_ctrl_c_stops_long_epoch_between_steps(compile):
    def interrupt_at_step_20(t):
        if t == 20:
            signal.raise_signal(signal.SIGINT)
        return 0.01

    X, y = make_blobs(100_000)
    model = make_small_mlp()
    expected_model = make_small_mlp()
    optimizer = optim.Adam(model.parameters(), lr=interrupt_at_step_20)
    options = {"epochs": 1, "batch_size": 1, "shuffle": False}
    # A background job starts with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fit_model(model, (X, y), optimizer=optimizer, compile=compile, **options)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert 20 <= optimizer.steps < 10_000
    fit_model(expected_model, (X[: optimizer.steps], y[: optimizer.steps]), **options)
    assert_same_state(model, expected_model)


def test_progress_writes_eager_reason_to_stderr(capsys):
    fit_model(make_small_mlp())
    assert capsys.readouterr() == ("", "")
    fit_model(make_small_mlp(), loss=lambda logits, y: nn.cross_entropy(logits, y), progress=True)
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    assert "the loss <lambda> is user-defined" in stderr
    assert "epoch 3/3" in stderr


def test_progress_advances_within_epoch(monkeypatch):
    progress_values = []
    monkeypatch.setattr(
        "minigrad.display.progress.open_training_bar", lambda *_: contextlib.nullcontext(progress_values.append)
    )
    fit_model(make_small_mlp(), epochs=2, batch_size=40, progress=True)
    assert sorted(set(progress_values)) == [0.8, 1, 1.8, 2]
