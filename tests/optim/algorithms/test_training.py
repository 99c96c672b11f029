"""Optimizers with shaped state, a closure or evaluation weights, in `fit`, saved files and traces."""

import copy
import pickle
import runpy

import numpy as np
import pytest

import minigrad as mg
from minigrad import explain, nn, optim
from tests.helpers import (
    PROJECT_ROOT,
    assert_same_run,
    assert_same_state,
    fit_model,
    make_blobs,
    make_leaf,
    make_small_mlp,
)

EXAMPLE_NAMESPACE = runpy.run_path(PROJECT_ROOT / "examples" / "shaped_rules.py")
EXAMPLE_CLASSES = {name: EXAMPLE_NAMESPACE[name] for name in ("LAMB", "Adafactor")}
AVERAGING_NAMES = ["ScheduleFreeAdamW", "Averaged", "sam+schedulefreeadamw", "averaged+sam+muon"]
OPTIMIZER_NAMES = ["Lion", "LBFGS", "Muon", "Prodigy", "SOAP", "SAM", *AVERAGING_NAMES, *EXAMPLE_CLASSES]
VALIDATION_DATA = make_blobs(20, seed=1)

parametrize_optimizers = pytest.mark.parametrize("name", OPTIMIZER_NAMES)
parametrize_averaging_optimizers = pytest.mark.parametrize("name", AVERAGING_NAMES)


def build_model_and_optimizer(name, **options):
    model = make_small_mlp(**{"dropout": 0.2, "norm": "batch"} | options)
    hyperparameters = {"LBFGS": {"max_iter": 3}, "Prodigy": {"estim_lr0": 0.01}}.get(name, {"lr": 0.02})
    return model, optim.find_rule(name, EXAMPLE_CLASSES)(model.parameters(), **hyperparameters)


def fit_setup(setup, **options):
    return fit_model(setup[0], optimizer=setup[1], **{"validation": VALIDATION_DATA} | options)


@pytest.mark.slow
@parametrize_optimizers
def test_fit_compiles_by_default_and_matches_eager(name):
    compiled_setup = build_model_and_optimizer(name)
    eager_setup = build_model_and_optimizer(name)
    history = fit_setup(compiled_setup, epochs=4)
    assert history.compiled
    assert history.val_loss == pytest.approx(fit_setup(eager_setup, epochs=4, compile=False).val_loss, rel=1e-9)
    assert_same_state(compiled_setup[0], eager_setup[0], atol=1e-8)


@pytest.mark.slow
@parametrize_optimizers
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_training_continues_exactly_after_refit_load_copy_and_resume(name, dtype, tmp_path):
    uninterrupted_setup, refit_setup, loaded_setup = (build_model_and_optimizer(name, dtype=dtype) for _ in range(3))
    fit_setup(uninterrupted_setup, epochs=6)
    fit_setup(refit_setup, epochs=2)
    mg.save(tmp_path / "saved", *refit_setup)
    mg.load(tmp_path / "saved", *loaded_setup)
    copied_setup = copy.deepcopy(refit_setup) if name in EXAMPLE_CLASSES else pickle.loads(pickle.dumps(refit_setup))
    for setup in (refit_setup, loaded_setup, copied_setup):
        fit_setup(setup, epochs=4)
        assert_same_run(setup, uninterrupted_setup)
    for epochs in (1, 3, 6, 6):
        resumed_setup = build_model_and_optimizer(name, dtype=dtype)
        fit_setup(resumed_setup, epochs=epochs, checkpoint=tmp_path / "run", resume=True)
    assert_same_run(resumed_setup, uninterrupted_setup)
    loaded_model = build_model_and_optimizer(name, dtype=dtype)[0]
    mg.load(tmp_path / "run", loaded_model)
    assert_same_state(loaded_model, uninterrupted_setup[0])


@pytest.mark.slow
@parametrize_optimizers
def test_failed_epoch_rolls_back_and_checkpoint_resumes(name, tmp_path):
    def compute_failing_loss(prediction, y):
        if failing_setup[0].epochs_trained == 3 and not failing_setup[0].training:
            raise OSError
        return nn.cross_entropy(prediction, y)

    failing_setup, stopped_setup, resumed_setup, uninterrupted_setup = (
        build_model_and_optimizer(name) for _ in range(4)
    )
    with pytest.raises(OSError):  # noqa: PT011
        fit_setup(failing_setup, loss=compute_failing_loss, epochs=4, checkpoint=tmp_path / "run")
    fit_setup(stopped_setup, epochs=2, compile=False)
    assert_same_run(failing_setup, stopped_setup)
    failing_setup = stopped_setup
    fit_setup(resumed_setup, loss=compute_failing_loss, epochs=4, checkpoint=tmp_path / "run", resume=True)
    fit_setup(uninterrupted_setup, epochs=4, compile=False)
    assert_same_run(resumed_setup, uninterrupted_setup)


@pytest.mark.slow
@parametrize_optimizers
def test_trace_step_matches_next_step_without_side_effects(name):
    model, optimizer = setup = build_model_and_optimizer(name, dropout=0)
    fit_setup(setup, epochs=3, compile=False)
    setup_before = copy.deepcopy(setup)
    (X, y) = make_blobs(16)
    trace = explain.trace_step(model.train(), X, y, loss=nn.cross_entropy, optimizer=optimizer)
    assert_same_run(setup, setup_before)
    assert f"{optimizer.display_name} at t = 13" in str(trace)
    fit_model(model, (X, y), optimizer=optimizer, epochs=1, shuffle=False, compile=False)
    optimizer.train()
    assert_same_state(
        {key: parameter_trace.w_next for key, parameter_trace in trace.parameters.items()},
        {key: parameter.data for key, parameter in model.named_parameters()},
    )


@pytest.mark.slow
@parametrize_optimizers
def test_report_and_monitor_support_optimizer(name, tmp_path):
    model, optimizer = setup = build_model_and_optimizer(name)
    history = fit_setup(setup, monitor=True)
    assert history.layers["0"].update_norm[-1] > 0
    explain.report(
        tmp_path / "r.html", model, *make_blobs(), loss=nn.cross_entropy, optimizer=optimizer, history=history
    )
    assert f"{optimizer.display_name} at t" in (tmp_path / "r.html").read_text("utf-8")


@parametrize_optimizers
def test_fit_detects_divergence(name):
    model, optimizer = setup = build_model_and_optimizer(name, norm=None)
    with pytest.raises(mg.DivergenceError):
        fit_setup(setup, loss=lambda prediction, y: (prediction * 0).sum().sqrt() + prediction.sum() * np.nan)
    assert_same_state(model, build_model_and_optimizer(name, norm=None)[0])
    assert optimizer.steps == 0


# Evaluation weights


def build_step_function(model, optimizer):
    X, y = make_blobs(16)

    def closure():
        optimizer.zero_grad()
        loss = nn.cross_entropy(model(X), y)
        loss.backward()
        return loss

    return lambda: optimizer.step(closure)


@parametrize_averaging_optimizers
def test_fit_validates_and_ends_with_eval_weights(name):
    (model, optimizer) = build_model_and_optimizer(name)
    callback_losses = []

    def record_validation_loss(*_):
        callback_losses.append(
            nn.cross_entropy(mg.tensor(model.predict(VALIDATION_DATA[0])), VALIDATION_DATA[1]).item()
        )

    history = fit_setup((model, optimizer), callback=record_validation_loss)
    record_validation_loss()
    assert callback_losses == pytest.approx([*history.val_loss, history.val_loss[-1]], rel=1e-12)
    optimizer.train()
    record_validation_loss()
    assert callback_losses[-1] != pytest.approx(callback_losses[-2])


@pytest.mark.parametrize("name", [*AVERAGING_NAMES, "Adam"])
def test_step_raises_in_eval_mode_and_train_restores_exactly(name, compile):
    toggled_setup = build_model_and_optimizer(name)
    reference_setup = build_model_and_optimizer(name)
    step_functions = [build_step_function(*toggled_setup), build_step_function(*reference_setup)]
    if compile:
        step_functions = list(map(mg.compile, step_functions))
    for _ in range(3):
        for _ in range(2):
            toggled_setup[1].eval()
        with pytest.raises(RuntimeError, match=r"optimizer\.train\(\) first"):
            step_functions[0]()
        for _ in range(2):
            toggled_setup[1].train()
        for run_step in step_functions:
            run_step()
    assert_same_run(toggled_setup, reference_setup)


@parametrize_averaging_optimizers
def test_train_preserves_weights_modified_in_eval_mode(name):
    model, optimizer = setup = build_model_and_optimizer(name)
    fit_setup(setup)
    model[0].weight.data[...] = 0.5
    optimizer.train()
    assert (model[0].weight.data == 0.5).all()
    fit_setup(setup, epochs=1)
    assert np.abs(model[0].weight.data - 0.5).max() < 0.2


@parametrize_averaging_optimizers
def test_early_stopping_restores_best_eval_weights(name):
    model, _ = setup = build_model_and_optimizer(name)
    # With wrong validation labels, the first epoch is the best.
    X = VALIDATION_DATA[0]
    y = (VALIDATION_DATA[1] + 1) % 3
    history = fit_setup(setup, validation=(X, y), patience=2, epochs=9)
    assert len(history.loss) > history.best_epoch
    assert nn.cross_entropy(mg.tensor(model.predict(X)), y).item() == pytest.approx(min(history.val_loss), rel=1e-12)


# Closures


@pytest.mark.parametrize("optimizer_class", optim.rules().values())
def test_step_returns_closure_loss(optimizer_class):
    model = make_small_mlp()
    expected = nn.cross_entropy(model(make_blobs(16)[0]), make_blobs(16)[1]).item()
    with mg.no_grad():
        assert build_step_function(model, optimizer_class(model.parameters(), lr=0.01))().item() == expected


def test_second_closure_call_reuses_dropout_masks_and_batch_statistics(compile):
    (adam_model, adam) = build_model_and_optimizer("Adam")
    (sam_model, wrapped_adam) = build_model_and_optimizer("Adam")
    fit_setup((adam_model, adam), compile=compile)
    fit_setup((sam_model, optim.SAM(wrapped_adam, rho=0)), compile=compile)
    assert_same_state(sam_model, adam_model)


def test_fit_rejects_clip_norm_with_lbfgs():
    with pytest.raises(ValueError, match="clip_norm must be None with LBFGS"):
        fit_setup(build_model_and_optimizer("LBFGS"), clip_norm=1)


# Wrappers


def test_wrapper_delegates_only_undeclared_hyperparameters(compile):
    w = make_leaf([3.0])
    inner_optimizer = optim.Adadelta([w], rho=0.5)
    optimizer = optim.Averaged(optim.SAM(inner_optimizer, rho=0.1))
    optimizer.lr = 2
    optimizer.rho = 0.2
    optimizer.eps = 0.25
    optimizer.decay = 0
    assert (inner_optimizer.lr, inner_optimizer.rho, inner_optimizer.eps, optimizer.optimizer.rho) == (
        2,
        0.5,
        0.25,
        0.2,
    )

    def run_eager_step():
        return optimizer.step(lambda: (w * w / 2).sum().backward())

    run_step = mg.compile(run_eager_step) if compile else run_eager_step
    for optimizer.rho in (0.2, 1.0):
        w_before = w.item()
        run_step()
        assert w.grad == pytest.approx(w_before + optimizer.rho)
    assert (optimizer.steps, sorted(optimizer.state[w])) == (2, ["U", "V", "average", "t"])
    assert optimizer.state[w]["average"] == w.data


def test_wrapper_update_reads_lr_of_wrapped_step(compile):
    class DecayWrapper(optim.Wrapper):
        def update(self, w, g, state, t):
            return w * (1 - self.lr)

    w = make_leaf(1.0)
    optimizer = DecayWrapper(DecayWrapper(optim.SGD([w], lr=lambda t: [0.5, 0.25][t - 1])))
    w.grad = np.zeros(())
    run_step = mg.compile(optimizer.step) if compile else optimizer.step
    run_step()
    run_step()
    assert w.data == (0.5 * 0.75) ** 2


def test_wrapper_averages_and_resumes_group_added_by_callback(tmp_path):
    def train_with_added_group(epochs, **options):
        model = make_small_mlp()
        optimizer = optim.Averaged(optim.Adam(model[0].parameters(), lr=0.05), decay=0.5)

        def callback(history):
            if len(history.loss) == 1:
                optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.01})

        fit_model(model, optimizer=optimizer, epochs=epochs, callback=callback, **options)
        return model, optimizer

    train_with_added_group(2, checkpoint=tmp_path / "run")
    model, optimizer = train_with_added_group(4, checkpoint=tmp_path / "run", resume=True)
    assert_same_run((model, optimizer), train_with_added_group(4))
    assert (optimizer.state[model[2].weight]["average"] == model[2].weight.data).all()


def test_resume_rejects_different_wrapper_or_hyperparameter(tmp_path):
    options = {"checkpoint": tmp_path / "run", "resume": True}
    fit_setup(build_model_and_optimizer("SAM"), **options)
    with pytest.raises(ValueError, match=r"optimizer was 'SAM\(Adam\)'"):
        fit_setup(build_model_and_optimizer("Adam"), **options)
    modified_setup = build_model_and_optimizer("SAM")
    modified_setup[1].rho = 0.1
    with pytest.raises(ValueError, match=r"rho of SAM\(Adam\) was 0\.05"):
        fit_setup(modified_setup, **options)
