"""However a run stops, the model has the documented weights, and its checkpoint resumes exactly."""

import functools
import itertools
import json
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open

import minigrad as mg
from minigrad import nn, optim
from minigrad.train import checkpoint
from tests.helpers import assert_same_run, assert_same_state, fit_model, make_blobs, make_small_mlp


@pytest.fixture(autouse=True, scope="module")
def default_sigint_handler():
    # A background job starts with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def make_linear_data(scale=1.0, slope=1.0, row_count=64):
    X = np.linspace(-scale, scale, row_count)[:, None]
    return X, slope * X


def test_diverged_run_restores_best_weights(compile):
    model = nn.Linear(1, 1, seed=0)
    data = make_linear_data()
    options = {"loss": nn.mse_loss, "validation": data, "patience": 50, "compile": compile}
    with pytest.raises(mg.DivergenceError, match="best epoch, 1") as error_info:
        fit_model(model, data, optimizer=optim.SGD(model.parameters(), lr=50), epochs=50, batch_size=32, **options)
    losses = error_info.value.history.val_loss
    assert losses[-1] > 1e20 * losses[0]
    assert np.mean((model.predict(data[0]) - data[1]) ** 2) == pytest.approx(losses[0], rel=1e-5)


@pytest.mark.parametrize(
    "optimizer_type", [optim.Adam, optim.AdamW, optim.NAdam, optim.Adadelta, optim.RMSprop, optim.Adagrad]
)
def test_mean_square_overflow_raises_divergence_error(optimizer_type, compile):
    model = nn.Linear(1, 1, seed=0)
    reference_model = nn.Linear(1, 1, seed=0)
    with pytest.raises(mg.DivergenceError, match=r"V for weight has overflowed float32.*scale.*1e\+11.*2e\+11"):
        fit_model(
            model,
            make_linear_data(1e11, 2),
            loss=nn.mse_loss,
            optimizer=optimizer_type(model.parameters()),
            compile=compile,
        )
    assert_same_state(model, reference_model)


@pytest.mark.parametrize("gradient", [1e18, 1e19, 1.8e19, 1.9e19, 1e20, 1e21])
def test_adam_updates_below_overflow_limit_and_raises_above_it(gradient):
    """The first update has size lr unless V/c₂ = g² exceeds the largest float32, even while V is finite."""
    model = nn.Linear(1, 1, bias=False, gain=0)
    options = {
        "loss": lambda prediction, y: prediction.sum(),
        "optimizer": optim.Adam(model.parameters(), lr=0.5),
        "epochs": 1,
    }
    if gradient**2 < float(np.finfo(np.float32).max):
        fit_model(model, ([[gradient]], [0]), **options)
        assert model.weight.item() == pytest.approx(-0.5)
    else:
        with pytest.raises(mg.DivergenceError, match="overflowed"):
            fit_model(model, ([[gradient]], [0]), **options)


def test_intentional_infinity_is_not_divergence():
    class MaskedLinear(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.mask

    class RunningMinimumSGD(optim.Rule):
        lr: float = 0.1
        slots = (optim.Slot("min_abs_grad", start=np.inf),)

        def update(self, w, g, min_abs_grad):
            return w - self.lr * g, min(min_abs_grad, abs(g)) if g != 0 else min_abs_grad

    model = MaskedLinear(4, 4, seed=0)
    model.register_buffer("mask", np.array([0, 0, 0, -np.inf], np.float32))
    history = fit_model(model, optimizer=RunningMinimumSGD(model.parameters()))
    assert history.loss[-1] < history.loss[0]


class NormalizingModel(nn.Module):
    """A model that rebinds its buffers instead of updating them in place, and counts its steps."""

    def __init__(self):
        self.mlp = make_small_mlp()
        self.step_count = 0
        self.register_buffer("mean", np.zeros(4))
        self.register_buffer("std", np.ones(()))

    def forward(self, x):
        if self.training:
            self.step_count += 1
            self.mean = 0.9 * self.mean + 0.1 * x.data.mean(axis=0)
            self.std = 0.9 * self.std + 0.1 * x.data.std()
            x = x + mg.randn(*x.shape) / self.step_count
        return self.mlp((x - self.mean) / self.std)


def make_failing_loss(step, error_type=ZeroDivisionError):
    """Return a cross-entropy loss that raises `error_type` in training step number `step`."""
    call_counter = itertools.count(1)

    def compute_loss(logits, y):
        if logits.requires_grad and next(call_counter) == step:
            raise error_type
        return nn.cross_entropy(logits, y)

    return compute_loss


@pytest.mark.parametrize("patience", [None, 9])
@pytest.mark.parametrize("error_type", [ZeroDivisionError, KeyboardInterrupt, SystemExit])
def test_model_that_rebinds_buffers_is_rolled_back_and_resumed(path, error_type, patience):
    def run_fit(model, step=None, **options):
        mg.manual_seed(0)
        fit_model(
            model,
            loss=make_failing_loss(step, error_type),
            validation=make_blobs(20, seed=1),
            patience=patience,
            **options,
        )
        return model

    stopped_model = NormalizingModel()
    with pytest.raises(error_type):
        run_fit(stopped_model, step=11, checkpoint=path)
    if patience or error_type is ZeroDivisionError:
        assert_same_state(stopped_model, run_fit(NormalizingModel(), epochs=2))
    assert_same_state(
        run_fit(NormalizingModel(), epochs=5, checkpoint=path, resume=True), run_fit(NormalizingModel(), epochs=5)
    )


def test_optimizer_that_rebinds_weights_is_rolled_back():
    class RebindingSGD(optim.SGD):
        def step(self):
            for parameter in self.parameters():
                parameter.data = parameter.data - 0.1 * parameter.grad

    model = make_small_mlp()
    expected_model = make_small_mlp()
    with pytest.raises(ZeroDivisionError):
        fit_model(model, optimizer=RebindingSGD(model.parameters()), loss=make_failing_loss(11))
    fit_model(
        expected_model, optimizer=RebindingSGD(expected_model.parameters()), loss=make_failing_loss(None), epochs=2
    )
    assert_same_state(model, expected_model)


def test_best_weights_include_external_parameters(path):
    def run_fit(**options):
        model = make_small_mlp()
        scale = nn.Parameter(1.0)
        epoch_scales = []
        optimizer = optim.Adam([*model.parameters(), scale], lr=0.3)
        options |= {
            "validation": make_blobs(20, seed=1),
            "patience": 99,
            "callback": lambda _: epoch_scales.append(scale.item()),
        }
        history = fit_model(
            model, optimizer=optimizer, loss=lambda logits, y: nn.cross_entropy(logits * scale, y), **options
        )
        return scale.item(), history, epoch_scales

    scale, history, epoch_scales = run_fit(epochs=12)
    assert scale == epoch_scales[history.best_epoch - 1] != epoch_scales[-1]
    run_fit(epochs=11, checkpoint=path)
    assert run_fit(epochs=12, checkpoint=path, resume=True) == (scale, history, epoch_scales[-1:])


def test_incompatible_best_weights_raise_and_remain_in_checkpoint(path):
    def append_layer(history):
        if len(history.loss) == 2:
            model.layers.append(nn.Linear(3, 3, gain=50, seed=0, dtype=np.float64))

    model = make_small_mlp()
    best_model = make_small_mlp()
    with pytest.raises(ValueError, match="changed since its best epoch"):
        fit_model(model, validation=make_blobs(), patience=1, callback=append_layer, checkpoint=path)
    fit_model(best_model, epochs=2)
    loaded_model = make_small_mlp()
    mg.load(path, loaded_model, check_layers=False)
    assert_same_state(loaded_model, best_model)


def test_best_weights_are_restored_when_final_save_fails(path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError("no space")

    def fill_disk(history):
        if len(history.loss) == 5:
            monkeypatch.setattr(checkpoint.storage, "write_file", raise_disk_full)

    def run_fit(model, **options):
        optimizer = optim.Adam(model.parameters(), lr=0.3)
        return fit_model(model, optimizer=optimizer, epochs=5, validation=make_blobs(20, seed=1), patience=9, **options)

    model = make_small_mlp()
    expected_model = make_small_mlp()
    assert run_fit(expected_model).best_epoch < 5
    with pytest.raises(OSError, match="no space"):
        run_fit(model, callback=fill_disk, checkpoint=path)
    assert_same_state(model, expected_model)


def test_ctrl_c_is_deferred_during_final_save(path, monkeypatch):
    original_write = checkpoint.storage.write_file

    def interrupt_and_write(path, contents, **options):
        if len(contents.metadata["history"]["loss"]) == 3:
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        original_write(path, contents, **options)

    monkeypatch.setattr(checkpoint, "MIN_SAVE_INTERVAL_SECONDS", 1e9)
    monkeypatch.setattr(checkpoint.storage, "write_file", interrupt_and_write)
    model = make_small_mlp()
    with pytest.raises(KeyboardInterrupt):
        fit_model(model, checkpoint=path)
    loaded_model = make_small_mlp()
    mg.load(path, loaded_model)
    assert_same_state(loaded_model, model)


def test_run_without_completed_epoch_writes_no_checkpoint(path):
    with pytest.raises(ZeroDivisionError):
        fit_model(make_small_mlp(), loss=make_failing_loss(2), checkpoint=path)
    assert not path.exists()


# Property-based tests over generated runs

CALLBACK_CHANGES = {
    "halve lr": lambda model, optimizer: setattr(optimizer, "lr", optimizer.lr / 2),
    "new schedule": lambda model, optimizer: setattr(optimizer, "lr", optim.schedules.inverse_time(0.2, 0.1)),
    "decay": lambda model, optimizer: setattr(optimizer, "weight_decay", optimizer.weight_decay + 0.01),
    "freeze": lambda model, optimizer: setattr(model[0].weight, "requires_grad", not model[0].weight.requires_grad),
    "dropout": lambda model, optimizer: setattr(model[-2], "p", model[-2].p + 0.1),
    "slope": lambda model, optimizer: setattr(model[-3], "negative_slope", model[-3].negative_slope + 0.1),
    "shrink": lambda model, optimizer: np.multiply(model[-1].weight.data, 0.5, out=model[-1].weight.data),
    "noise": lambda model, optimizer: np.add(model[-1].bias.data, mg.randn(3).data, out=model[-1].bias.data),
    "add a group": lambda model, optimizer: (
        len(optimizer.param_groups) == 1 and optimizer.add_param_group({"params": [model[-1].bias], "lr": 0.1})
    ),
}
LEARNING_RATES = [0.3, optim.schedules.cosine(0.3, total_steps=99, warmup_steps=5), lambda t: 0.3 / t**0.5]
ERROR_BY_STOP_MODE = {
    "return True": None,
    "raise in callback": ZeroDivisionError,
    "Ctrl-C in callback": KeyboardInterrupt,
    "Ctrl-C in a step": KeyboardInterrupt,
    "raise in a step": ZeroDivisionError,
    "diverge in a step": mg.DivergenceError,
}
EPOCHS = 6


@dataclass
class RunSpec:
    optimizer_type: type
    lr: object
    norm: str | None
    options: dict
    changes: list  # Pairs of an epoch and the key in `CALLBACK_CHANGES` that the callback applies after it.

    def build_model_and_optimizer(self):
        mg.manual_seed(0)
        model = make_small_mlp(activation="leaky_relu", dropout=0.1, norm=self.norm)
        return model, self.optimizer_type(model.parameters()[:-1], lr=self.lr)

    def run_fit(self, model, optimizer, stop_mode=None, epoch=None, weight_log=None, **options):
        """Call `fit`, and stop it at `epoch`. `weight_log` collects the weights before and after each callback."""

        def apply_changes(history):
            current_epoch = len(history.loss)
            weights_before_callback = model.state_dict()
            for change_epoch, change_name in self.changes:
                if change_epoch == current_epoch:
                    CALLBACK_CHANGES[change_name](model, optimizer)
            if weight_log is not None:
                weight_log.append([weights_before_callback, model.state_dict()])
            if (stop_mode, epoch) == ("raise in callback", current_epoch):
                raise ZeroDivisionError
            if (stop_mode, epoch) == ("Ctrl-C in callback", current_epoch):
                signal.raise_signal(signal.SIGINT)
            return (stop_mode, epoch) == ("return True", current_epoch)

        def compute_loss(logits, y):
            is_last_batch = len(y) == 2
            if logits.requires_grad and model.epochs_trained - 1 == epoch and is_last_batch:
                if stop_mode == "Ctrl-C in a step":
                    signal.raise_signal(signal.SIGINT)
                if stop_mode == "raise in a step":
                    raise ZeroDivisionError
                if stop_mode == "diverge in a step":
                    return nn.cross_entropy(logits, y) * np.inf
            return nn.cross_entropy(logits, y)

        options |= self.options | {"validation": make_blobs(20, seed=1), "epochs": EPOCHS}
        return fit_model(model, optimizer=optimizer, loss=compute_loss, callback=apply_changes, **options)


run_specs = st.builds(
    RunSpec,
    st.sampled_from([optim.Adam, optim.RMSprop, functools.partial(optim.SGD, momentum=0.9)]),
    st.sampled_from(LEARNING_RATES),
    st.sampled_from([None, "batch", "layer"]),
    st.fixed_dictionaries(
        {
            "patience": st.sampled_from([None, 2, 99]),
            "batch_size": st.sampled_from([12, 16, 48]),
            "shuffle": st.booleans(),
            "seed": st.sampled_from([0, 7, None]),
            "clip_norm": st.sampled_from([None, 0.5, np.inf]),
            "monitor": st.booleans(),
        }
    ),
    st.lists(st.tuples(st.integers(1, EPOCHS), st.sampled_from(list(CALLBACK_CHANGES))), max_size=5),
)


@pytest.mark.slow
@settings(max_examples=150)
@given(run_specs, st.sampled_from(list(ERROR_BY_STOP_MODE)), st.integers(1, EPOCHS - 1), st.booleans())
def test_stopped_run_has_documented_weights_and_resumes_exactly(spec, stop_mode, epoch, reuses_objects):
    uninterrupted_run = spec.build_model_and_optimizer()
    weight_log = []
    expected_history = spec.run_fit(*uninterrupted_run, weight_log=weight_log)
    ends_before_stop = len(expected_history.loss) < epoch + stop_mode.endswith("in a step")
    epoch = min(epoch, len(expected_history.loss))

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "run"
        stopped_run = spec.build_model_and_optimizer()
        if ends_before_stop or stop_mode == "return True":
            spec.run_fit(*stopped_run, None if ends_before_stop else stop_mode, epoch, checkpoint=path)
        else:
            with pytest.raises(ERROR_BY_STOP_MODE[stop_mode]):
                spec.run_fit(*stopped_run, stop_mode, epoch, checkpoint=path)

        if spec.options["patience"] is not None:
            best_weights = weight_log[np.argmin(expected_history.val_loss[:epoch])][0]
            assert_same_state(stopped_run[0], best_weights)
            loaded_model, _ = spec.build_model_and_optimizer()
            mg.load(path, loaded_model, check_layers=False)
            assert_same_state(loaded_model, best_weights)
        elif stop_mode != "Ctrl-C in a step":
            assert_same_state(stopped_run[0], weight_log[epoch - 1][1])
        with safe_open(path, "numpy") as file:
            metadata = json.loads(file.metadata()["minigrad"], parse_constant=pytest.fail)
        assert metadata["history"]["loss"] == expected_history.loss[:epoch]

        # If the callback replaced a user-defined schedule and then raised, the stopped optimizer has lost it.
        may_have_lost_schedule = spec.lr is LEARNING_RATES[-1] and stop_mode.endswith("in callback")
        resumed_run = stopped_run if reuses_objects and not may_have_lost_schedule else spec.build_model_and_optimizer()
        mg.manual_seed(1)
        assert spec.run_fit(*resumed_run, checkpoint=path, resume=True) == expected_history
    assert_same_run(resumed_run, uninterrupted_run)


@pytest.mark.slow
@pytest.mark.parametrize("patience", [None, 99])
def test_ctrl_c_at_any_line_of_compiled_run_leaves_exact_checkpoint(path, patience):
    """Python can handle a signal between any two lines, so raise one at each line of the loop and the checkpointer."""

    def run_fit(interrupt_index=None, **options):
        model = make_small_mlp(dropout=0.1)
        line_counter = itertools.count()
        optimizer = optim.Adam(model.parameters(), lr=0.3)

        def trace_lines(frame, event, _):
            if event == "line" and model.epochs_trained == 2 and next(line_counter) == interrupt_index:
                signal.raise_signal(signal.SIGINT)
            return trace_lines if frame.f_code.co_name in traced_functions else None

        def halve_lr(history):
            optimizer.lr = optimizer.lr / 2

        sys.settrace(trace_lines)
        try:
            options |= {"validation": make_blobs(20, seed=1), "patience": patience, "epochs": 4}
            return (
                model,
                optimizer,
                fit_model(model, optimizer=optimizer, callback=halve_lr, **options),
                next(line_counter),
            )
        finally:
            sys.settrace(None)

    traced_functions = {
        "_run_epochs",
        "run_callback",
        "train_epoch",
        "commit_epoch",
        "on_epoch_end",
        "on_callback_end",
        "save_state",
    }
    *expected_run, line_count = run_fit(checkpoint=path.with_name("uninterrupted"))
    assert line_count > 40
    for line_index in range(line_count - 4):
        path.unlink(missing_ok=True)
        with pytest.raises(KeyboardInterrupt):
            run_fit(line_index, checkpoint=path)
        assert_same_run(run_fit(checkpoint=path, resume=True)[:3], expected_run)
