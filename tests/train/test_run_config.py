"""A checkpoint resumes only the run that wrote it, and restores the changes that callbacks made."""

import functools
import json
from fractions import Fraction

import numpy as np
import pytest
from safetensors import safe_open

import minigrad as mg
from minigrad import nn, optim
from minigrad.optim.schedules import cosine, step_decay
from tests.helpers import assert_same_run, assert_same_state, fit_model, make_blobs, make_small_mlp


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def build_run(
    optimizer_type=optim.Adam,
    activation=None,
    p=0.1,
    norm_options=(),
    freeze_bias=False,
    extra_layers=(),
    second_group=None,
    **hyperparameters,
):
    """Return a model and its optimizer. `second_group` holds the hyperparameters of an optional second group."""
    mg.manual_seed(0)
    hidden_layers = nn.BatchNorm1d(8, **dict(norm_options)), activation or nn.LeakyReLU(), nn.Dropout(p)
    model = nn.Sequential(nn.Linear(4, 8), *hidden_layers, nn.Linear(8, 3), *extra_layers)
    model[0].bias.requires_grad = not freeze_bias
    parameters = model.parameters()
    groups = [{"params": parameters[:2]}, {"params": parameters[2:], **second_group}] if second_group else parameters
    return model, optimizer_type(groups, **{"lr": 0.01} | hyperparameters)


def run_fit(model, optimizer, **options):
    return model, optimizer, fit_model(model, optimizer=optimizer, **options)


def assert_resume_rejected(path, message, components, **options):
    """Check that resuming with `components`, a model and an optimizer, raises and modifies nothing."""
    model, _ = components
    original_bytes = path.read_bytes()
    original_states = [component.state_dict() for component in components]
    original_repr = repr(components)
    with pytest.raises(ValueError, match=message):
        run_fit(*components, checkpoint=path, resume=True, **options)
    assert (path.read_bytes(), repr(components), model.epochs_trained) == (original_bytes, original_repr, 0)
    for component, original_state in zip(components, original_states, strict=True):
        assert_same_state(component, original_state)


@pytest.mark.parametrize(
    ("saved_options", "resumed_options", "message"),
    [
        ({}, {"lr": 0.1}, "lr in group 0 was 0.01 in the saved run, but is 0.1"),
        ({}, {"betas": (0.8, 0.999)}, r"betas in group 0 was \[0.9, 0.999\]"),
        ({}, {"weight_decay": 0.1}, "weight_decay"),
        ({}, {"amsgrad": True}, "amsgrad"),
        ({}, {"maximize": True}, "maximize"),
        ({}, {"optimizer_type": optim.SGD}, "optimizer was 'Adam' in the saved run, but is 'SGD'"),
        ({}, {"second_group": {"eps": 1e-8}}, "parameter groups"),
        ({"second_group": {"lr": 0.1}}, {"second_group": {"lr": 0.2}}, "lr in group 1 was 0.1"),
        ({"lr": cosine(0.1, total_steps=12)}, {"lr": cosine(0.1, total_steps=24)}, "schedule.*=12.*=24"),
        ({"lr": step_decay(0.1, every_steps=9)}, {"lr": step_decay(0.1, every_steps=10)}, "every_steps=9"),
        ({}, {"lr": cosine(0.01, total_steps=12)}, "was 0.01 in the saved run, but is the schedule cosine"),
        ({"lr": cosine(0.01, total_steps=12)}, {}, "was the schedule cosine.*is 0.01"),
        ({"lr": lambda t: 0.1 / t}, {"lr": lambda t: 0.1 / t**2}, "0.05 at step 2 of the schedule.*0.025"),
        ({"lr": lambda t: 0.01 if t != 7 else 0}, {}, "0.0 at step 7"),
        ({}, {"lr": lambda t: 0.01 if t < 11 else 0}, "0.01 at step 11"),
        ({}, {"activation": nn.Tanh()}, "layer 2 was 'LeakyReLU' in the saved run, but is 'Tanh'"),
        ({}, {"activation": nn.LeakyReLU(0.2)}, "negative_slope of layer 2 was 0.01"),
        ({}, {"p": 0.5}, "p of layer 3 was 0.1 in the saved run, but is 0.5"),
        ({}, {"norm_options": {"momentum": None}}, "momentum of layer 1"),
        ({}, {"norm_options": {"eps": 0.1}}, "eps of layer 1"),
        ({}, {"freeze_bias": True}, r"requires_grad of 0\.bias was True"),
        ({}, {"extra_layers": [nn.Dropout()]}, "number of layers was 5"),
        ({"extra_layers": [nn.Tanh()]}, {}, "layer 5 was 'Tanh'"),
    ],
)
def test_resume_rejects_different_optimizer_schedule_or_layer(path, saved_options, resumed_options, message):
    run_fit(*build_run(**saved_options), epochs=2, checkpoint=path)
    assert_resume_rejected(path, message, build_run(**resumed_options))


def compute_tempered_loss(logits, y, temperature=1.0, log_path=None):
    return nn.cross_entropy(logits / temperature, y)


@pytest.mark.parametrize(
    ("loss", "keywords", "message"),
    [
        (
            nn.cross_entropy,
            {"label_smoothing": 0.1},
            "label_smoothing of the loss was 0.0 in the saved run, but is 0.1",
        ),
        (nn.cross_entropy, {"reduction": "sum"}, "reduction of the loss"),
        (compute_tempered_loss, {"temperature": 2}, "temperature of the loss was 1.0"),
    ],
)
def test_resume_rejects_different_loss_keywords(path, loss, keywords, message):
    run_fit(*build_run(), epochs=2, loss=loss, checkpoint=path)
    assert_resume_rejected(path, message, build_run(), loss=functools.partial(loss, **keywords))


def test_resume_accepts_equivalent_configuration(path):
    lr_table = np.linspace(0.1, 0.01, 12).tolist()  # The schedule raises IndexError after the last step.
    run_fit(
        *build_run(lr=lambda t: lr_table[t - 1], weight_decay=0), epochs=2, loss=compute_tempered_loss, checkpoint=path
    )
    loss = functools.partial(compute_tempered_loss, temperature=1, log_path="another.txt")
    resumed_run = run_fit(
        *build_run(lr=lambda t: lr_table[:][t - 1], weight_decay=0.0), loss=loss, checkpoint=path, resume=True
    )
    assert_same_run(resumed_run, run_fit(*build_run(lr=lambda t: lr_table[t - 1]), loss=compute_tempered_loss))


@pytest.mark.parametrize("lr", [np.float32(0.1), Fraction(1, 10)])
def test_resume_accepts_schedule_with_any_numeric_type(path, lr):
    schedule = cosine(lr, total_steps=np.int64(12))
    run_fit(*build_run(lr=schedule), epochs=2, checkpoint=path)
    assert_same_run(run_fit(*build_run(lr=schedule), checkpoint=path, resume=True), run_fit(*build_run(lr=schedule)))


def test_callback_overrides_persist_across_several_resumes(path, compile):
    def build_and_fit(epochs, **options):
        model, optimizer = build_run()
        loss = functools.partial(nn.cross_entropy, label_smoothing=0.0)
        group = optimizer.param_groups[0]

        def apply_changes(history):
            if len(history.loss) == 1:
                model[0].weight.requires_grad = False
                model[3].p = 0.4
                model[1].momentum = None
                optimizer.betas = (0.5, 0.9)
                loss.keywords["label_smoothing"] = 0.2
            group["lr"] /= 2

        return run_fit(model, optimizer, epochs=epochs, loss=loss, callback=apply_changes, compile=compile, **options)

    for epochs in (1, 2, 4):
        assert_same_run(build_and_fit(epochs, checkpoint=path, resume=True), build_and_fit(epochs))
    assert_resume_rejected(path, "lr in group 0 was 0.01 in the saved run, but", build_run(lr=0.005))


def test_resume_restores_only_attributes_that_run_changed(path):
    class AnnealedMLP(nn.MLP):
        temperature = 1.0

        def forward(self, x):
            return super().forward(x) / self.temperature

    class RampedLoss:
        def __call__(self, logits, y):
            self._call_count = getattr(self, "_call_count", 0) + 1
            return nn.cross_entropy(logits, y) * self._call_count

    def build_and_fit(epochs, **options):
        model = AnnealedMLP([4, 8, 3], seed=0)
        model.name = f"up to {epochs}"

        def lower_temperature(history):
            if len(history.loss) == 1:
                model.temperature = 0.5

        return run_fit(
            model,
            optim.SGD(model.parameters(), 0.01),
            epochs=epochs,
            loss=RampedLoss(),
            callback=lower_temperature,
            **options,
        )

    for epochs in (1, 2, 4):
        resumed_run = build_and_fit(epochs, checkpoint=path, resume=True)
        assert_same_run(resumed_run, build_and_fit(epochs))
        assert resumed_run[0].name == f"up to {epochs}"


@pytest.mark.parametrize(
    ("change", "fixed_options", "message"),
    [
        (
            lambda model, _: model.layers.__setitem__(2, nn.Tanh()),
            {"activation": nn.Tanh()},
            "layer 2 changed to 'Tanh'",
        ),
        (
            lambda _, optimizer: setattr(optimizer, "lr", lambda t: 1 / t),
            {"lr": lambda t: 1 / t},
            "saved with a schedule",
        ),
    ],
)
def test_resume_requires_code_that_callback_added(path, change, fixed_options, message):
    def build_and_fit(**options):
        model, optimizer = build_run()

        def apply_changes(history):
            model[3].p = 0.3
            if len(history.loss) == 1:
                change(model, optimizer)

        return run_fit(model, optimizer, callback=apply_changes, **options)

    build_and_fit(epochs=2, checkpoint=path)
    assert_resume_rejected(path, message, build_run())
    assert_same_run(run_fit(*build_run(**fixed_options), checkpoint=path, resume=True), build_and_fit())


def test_resume_accepts_model_dependent_schedule_and_rejects_callback_mutated_one(path):
    def build_and_fit(**options):
        model = make_small_mlp()
        return run_fit(model, optim.Adam(model.parameters(), lambda t: 0.1 * 0.5**model.epochs_trained), **options)

    build_and_fit(epochs=2, checkpoint=path)
    assert_same_run(build_and_fit(checkpoint=path, resume=True), build_and_fit())

    path.unlink()
    current_lr = [0.1]
    run_fit(
        *build_run(lr=lambda t: current_lr[0]),
        epochs=2,
        checkpoint=path,
        callback=lambda _: current_lr.insert(0, current_lr[0] / 2),
    )
    assert_resume_rejected(path, "lr in group 0 changed to 0.025", build_run(lr=lambda t: 0.1))


def test_resume_restores_rng_of_noisy_optimizer(path):
    class Langevin(optim.SGD):
        def step(self):
            super().step()
            for parameter in self.parameters():
                parameter.data += 0.01 * mg.randn(*parameter.shape).data

    run_fit(*build_run(Langevin), epochs=2, checkpoint=path)
    assert_same_run(run_fit(*build_run(Langevin), checkpoint=path, resume=True), run_fit(*build_run(Langevin)))


def test_checkpoint_with_non_finite_values_is_valid_json(path):
    options = {"clip_norm": np.inf, "validation": make_blobs(), "metrics": {"not finite": lambda *_: -np.inf}}
    run_fit(*build_run(), epochs=2, checkpoint=path, **options)
    with safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["minigrad"], parse_constant=pytest.fail)["kind"] == "checkpoint"
    assert_same_run(run_fit(*build_run(), checkpoint=path, resume=True, **options), run_fit(*build_run(), **options))


def test_chdir_in_callback_does_not_move_checkpoint(tmp_path, monkeypatch):
    other_directory = tmp_path / "other"
    other_directory.mkdir()
    (other_directory / "run").write_text("unrelated content")
    monkeypatch.chdir(tmp_path)
    run_fit(*build_run(), checkpoint="run", callback=lambda _: monkeypatch.chdir(other_directory))
    assert (other_directory / "run").read_text() == "unrelated content"
    assert (tmp_path / "run").exists()


def test_resume_accepts_extended_learning_rate_table(path):
    lr_table = np.linspace(0.1, 0.01, 12).tolist()
    run_fit(
        *build_run(lr=lambda t: lr_table[:8][t - 1]), checkpoint=path, callback=lambda history: len(history.loss) == 2
    )
    assert_same_run(
        run_fit(*build_run(lr=lambda t: lr_table[t - 1]), checkpoint=path, resume=True),
        run_fit(*build_run(lr=lambda t: lr_table[t - 1])),
    )
