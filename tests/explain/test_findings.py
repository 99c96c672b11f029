"""Findings of `explain.watch`: a bug injected into a training loop must be reported first, with a remedy that works."""

import re

import numpy as np
import pytest

import minigrad as mg
from minigrad import explain, nn, optim
from tests.helpers import HeavyBall

(X, Y), VALIDATION = mg.datasets.split_digits()
X_VALIDATION, Y_VALIDATION = VALIDATION
STANDARD_CALLS = ("zero_grad", "backward", "step")


def run_watched_loop(
    model=None,
    optimizer_class=optim.Adam,
    lr=0.01,
    *,
    step_count=150,
    calls=STANDARD_CALLS,
    optimizer=None,
    loss_function=nn.cross_entropy,
    data=(X, Y),
    validation=VALIDATION,
    batch_size=32,
    compile=False,
    after_step=None,
):
    """Train under `explain.watch`, and return the watch and the validation accuracy.

    Every step runs `calls` in order: "backward", the name of an optimizer method, or a function of the model.
    """
    model = model or nn.MLP([64, 32, 10], seed=0)
    optimizer = optimizer or optimizer_class(model.parameters(), lr=lr)
    inputs, targets = data
    rng = np.random.default_rng(0)

    def train_step(x, y):
        loss = loss_function(model(x), y)
        for call in calls:
            if call == "backward":
                loss.backward()
            elif isinstance(call, str):
                getattr(optimizer, call)()
            else:
                call(model)
        return loss

    if compile:
        train_step = mg.compile(train_step)
    with explain.watch(model, optimizer, validation=validation) as watch:
        for step in range(1, step_count + 1):
            indices = rng.integers(len(inputs), size=batch_size)
            train_step(inputs[indices], targets[indices])
            if after_step is not None:
                after_step(model, step)
    return watch, (model.predict(X_VALIDATION).argmax(axis=1) == Y_VALIDATION).mean()


def get_findings(*arguments, **options):
    watch, _ = run_watched_loop(*arguments, **options)
    return watch.findings


def get_finding_kinds(*arguments, **options):
    return [finding.kind for finding in get_findings(*arguments, **options)]


def parse_recommended_lr(finding):
    return float(re.search(r"to about ([\d.e-]*\d)", finding.remedy)[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer_class", "lr"), [(optim.SGD, 0.1), (optim.Adam, 1e-3), (optim.RMSprop, 0.01), (optim.Muon, 0.02)]
)
def test_correct_loop_has_no_findings(optimizer_class, lr):
    model = nn.MLP([64, 32, 10], dropout=0.1, seed=0)
    assert get_finding_kinds(model, optimizer_class, lr, step_count=300, compile=True) == []


@pytest.mark.slow
def test_missing_zero_grad_is_reported_before_its_symptoms(compile):
    model = nn.MLP([64, 32, 32, 10], seed=0)
    watch, accuracy = run_watched_loop(
        model, step_count=400, calls=("backward", "step"), compile=compile, validation=None
    )
    root_cause, *symptoms = watch.findings
    assert root_cause.kind == "gradients_not_reset"
    assert accuracy < 0.5
    assert "dead_units" in [symptom.kind for symptom in symptoms]
    assert all("Gradients not reset" in symptom.remedy and "leaky" not in symptom.remedy for symptom in symptoms)


def test_zero_grad_per_epoch_or_on_one_layer_is_reported():
    def zero_grad_per_epoch(model, step):
        if step % 40 == 0:
            model.zero_grad()

    assert get_finding_kinds(calls=("backward", "step"), after_step=zero_grad_per_epoch)[0] == "gradients_not_reset"
    finding = get_findings(calls=(lambda model: model[2].zero_grad(), "backward", "step"))[0]
    assert "in 0.weight, 0.bias." in finding.evidence.replace("0.bias, 0.weight", "0.weight, 0.bias")


@pytest.mark.slow
@pytest.mark.parametrize("calls", [("backward", "step", "zero_grad"), ("zero_grad", *["backward"] * 12, "step")])
def test_other_valid_call_orders_have_no_findings(calls, compile):
    assert get_finding_kinds(calls=calls, compile=compile, step_count=60) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("calls", "pattern"),
    [
        (("zero_grad", "backward"), "no step followed"),
        (("zero_grad", "step"), r"backward\(\) was never called"),
        (("backward", "zero_grad", "step"), "were cleared before the step"),
        (("backward", lambda model: model.zero_grad(set_to_none=False), "step"), "were cleared before the step"),
    ],
)
def test_missing_or_misordered_call_is_reported(calls, pattern, compile):
    finding = get_findings(calls=calls, compile=compile, step_count=40)[0]
    assert finding.kind == "parameters_not_updated"
    assert re.search(pattern, finding.evidence)


class DetachedHiddenLayer(nn.Sequential):
    def forward(self, x):
        return self[2](self[1](self[0](x)).detach())


def test_parameters_not_updated_finding_names_the_parameters():
    def collect_evidence(model, parameters):
        findings = get_findings(model, optimizer=optim.Adam(parameters, lr=0.01), step_count=40)
        return [finding.evidence for finding in findings if finding.kind == "parameters_not_updated"]

    model = nn.MLP([64, 32, 10])
    other_model = nn.MLP([64, 32, 10])
    assert "does not contain any of this model's" in collect_evidence(model, other_model.parameters())[0]
    assert "does not contain 0.weight, 0.bias," in collect_evidence(model, model[2].parameters())[0]
    detached_model = DetachedHiddenLayer(*other_model)
    assert "No gradient reaches 0.weight, 0.bias," in collect_evidence(detached_model, other_model.parameters())[0]
    model[0].weight.requires_grad = model[0].bias.requires_grad = False
    assert collect_evidence(model, model.parameters()) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer_class", "lr", "activation", "batch_size"),
    [
        (optim.Adam, 1, "relu", 32),
        (optim.Adam, 1, "tanh", 32),
        (optim.SGD, 10, "relu", 32),
        (optim.SGD, 1e6, "gelu", 32),
        (optim.Lion, 0.3, "relu", 32),
        (HeavyBall, 3, "relu", 32),
        (optim.SGD, 3, "relu", 1),
    ],
)
def test_high_lr_is_reported_and_recommended_lr_converges(optimizer_class, lr, activation, batch_size):
    def train_with_lr(lr):
        model = nn.MLP([64, 32, 32, 10], activation, seed=0)
        step_count = 1500 if batch_size == 1 else 250
        return run_watched_loop(
            model, optimizer_class, lr, batch_size=batch_size, step_count=step_count, compile=True, validation=None
        )

    watch, accuracy = train_with_lr(lr)
    assert watch.findings[0].kind == "learning_rate_too_high"
    assert accuracy < 0.6
    watch, accuracy = train_with_lr(parse_recommended_lr(watch.findings[0]))
    assert watch.findings == []
    assert accuracy > 0.85


@pytest.mark.slow
@pytest.mark.parametrize(("optimizer_class", "lr"), [(optim.Adam, 1e-4), (optim.SGD, 1e-3), (optim.Adagrad, 1e-10)])
def test_low_lr_is_reported_and_recommended_lr_converges(optimizer_class, lr):
    watch, accuracy = run_watched_loop(optimizer_class=optimizer_class, lr=lr, compile=True)
    assert watch.findings[0].kind == "learning_rate_too_low"
    assert accuracy < 0.6
    recommended_lr = parse_recommended_lr(watch.findings[0])
    watch, accuracy = run_watched_loop(optimizer_class=optimizer_class, lr=recommended_lr, compile=True)
    assert watch.findings == []
    assert accuracy > 0.9


def test_zero_lr_is_reported():
    finding = get_findings(lr=0.0, step_count=40)[0]
    assert finding.kind == "learning_rate_too_low"
    assert finding.evidence.startswith("The learning rate was 0 ")


def test_lr_of_manual_update_is_inferred():
    def update_manually(model):
        for parameter in model.parameters():
            parameter.data -= 1e-3 * parameter.grad

    finding = get_findings(calls=("zero_grad", "backward", update_manually))[0]
    assert finding.kind == "learning_rate_too_low"
    assert "At lr = 0.001," in finding.evidence


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss_function", "is_reported"),
    [
        (lambda z, y: nn.cross_entropy(z.softmax(), y), True),
        (lambda z, y: nn.cross_entropy(z.exp() / z.exp().sum(axis=1, keepdims=True), y), True),
        (lambda z, y: -z.softmax().log_softmax()[np.arange(32), y].mean(), True),
        (lambda z, y: nn.binary_cross_entropy_with_logits(z.sigmoid(), np.eye(10)[y]), True),
        (lambda z, y: nn.cross_entropy(z.log_softmax(), y), False),
        (lambda z, y: -z.softmax().log()[np.arange(32), y].mean(), False),
    ],
)
def test_double_softmax_is_reported(loss_function, is_reported):
    kinds = get_finding_kinds(loss_function=loss_function, validation=None, step_count=80)
    assert kinds[:1] == (["softmax_twice"] if is_reported else [])


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize(("value", "include_biases"), [(0, True), (0.1, True), (0.1, False)])
def test_constant_initialization_is_reported_as_identical_units(activation, value, include_biases):
    model = nn.MLP([64, 32, 32, 10], activation, seed=0)
    for parameter in model.parameters() if include_biases else model.parameters()[::2]:
        parameter.data[...] = value
    initial_findings = explain.diagnose(model, X, Y, loss=nn.cross_entropy, optimizer=optim.SGD(model.parameters()))
    assert get_finding_kinds(model, step_count=40)[0] == initial_findings[0].kind == "identical_units"


def test_zero_initialized_output_layer_has_no_findings():
    model = nn.MLP([64, 32, 10], seed=0)
    model[2].weight.data[...] = model[2].bias.data[...] = model[0].bias.data[...] = 0
    assert explain.diagnose(model, X, Y, loss=nn.cross_entropy, optimizer=optim.SGD(model.parameters())) == []
    assert get_finding_kinds(model) == []


def make_evaluation_callback(evaluate, row_count=449, interval=50):
    def run_periodically(model, step):
        if step % interval == 0:
            evaluate(model, X_VALIDATION[:row_count])

    return run_periodically


def call_model(model, x):
    return model(x)


def call_in_eval_mode(model, x):
    model.eval()(x)
    model.train()


@pytest.mark.slow
@pytest.mark.parametrize("model_options", [{"dropout": 0.3}, {"norm": "batch"}])
@pytest.mark.parametrize(
    ("after_step", "is_reported"),
    [
        (make_evaluation_callback(call_model), True),
        (make_evaluation_callback(call_model, interval=100), True),
        (make_evaluation_callback(mg.no_grad()(call_model), row_count=32), True),
        (make_evaluation_callback(lambda model, x: [model(chunk) for chunk in np.split(x, 3)], row_count=96), True),
        (make_evaluation_callback(mg.compile(call_model)), True),
        (make_evaluation_callback(lambda model, x: model.predict(x)), False),
        (make_evaluation_callback(call_in_eval_mode), False),
        # A generator's forward pass for a GAN's discriminator step.
        (make_evaluation_callback(mg.no_grad()(call_model), row_count=32, interval=1), False),
        # A last training forward pass that is followed by `break`.
        (make_evaluation_callback(call_model, row_count=32, interval=100), False),
    ],
)
def test_evaluation_in_training_mode_is_reported(model_options, after_step, is_reported):
    model = nn.MLP([64, 32, 10], seed=0, **model_options)
    kinds = get_finding_kinds(model, step_count=100, after_step=after_step, compile="norm" in model_options)
    assert kinds == (["evaluated_in_training_mode"] if is_reported else [])


def test_two_forward_passes_in_one_loss_are_not_reported_as_evaluation():
    model = nn.MLP([64, 32, 10], dropout=0.2, seed=0)
    assert get_finding_kinds(model, loss_function=lambda z, y: nn.cross_entropy(z, y) + 1e-3 * model(X[:7]).var()) == []


def test_shuffled_labels_are_reported_as_no_better_than_baseline():
    (finding,) = get_findings(data=(X, np.random.default_rng(0).permutation(Y)), step_count=600, compile=True)
    class_frequencies = np.bincount(Y_VALIDATION) / len(Y_VALIDATION)
    assert finding.kind == "no_better_than_baseline"
    assert f"has a loss of {-class_frequencies @ np.log(class_frequencies):.3g}." in finding.evidence
    assert f"gives {class_frequencies.max():.1%}" in finding.evidence


@pytest.mark.parametrize(
    ("loss_function", "compute_expected_loss"),
    [
        (nn.mse_loss, lambda y: y.var()),
        (nn.l1_loss, lambda y: np.abs(y - np.median(y)).mean()),
        (lambda z, y: (z[:, 0].exp() - y * z[:, 0]).mean(), lambda y: y.mean() - y.mean() * np.log(y.mean())),
    ],
)
def test_baseline_is_loss_of_best_constant_prediction(loss_function, compute_expected_loss, rng):
    model = nn.MLP([64, 4, 1], seed=0)
    y = rng.exponential(0.5, 449)
    optimizer = optim.SGD(model.parameters(), lr=1e-9)
    with explain.watch(model, optimizer, loss=loss_function, validation=(X[:449], y)) as watch:
        for _ in range(30):
            optimizer.zero_grad()
            loss_function(model(X[:32]), y[:32]).backward()
            optimizer.step()
    reported_loss = float(re.search(r"has a loss of ([\d.]+\d)", watch.findings[-1].evidence)[1])
    assert reported_loss == pytest.approx(compute_expected_loss(y), rel=0.01)


def test_overfitting_remedy_gives_early_stopping_step():
    noisy_labels = np.where(np.arange(200) % 4, Y[:200], np.roll(Y, 1)[:200])
    watch, overfit_accuracy = run_watched_loop(data=(X[:200], noisy_labels), step_count=1500, compile=True)
    (finding,) = watch.findings
    assert finding.kind == "overfitting"
    best_step = int(re.search(r"Stop after step (\d+)", finding.remedy)[1])
    watch, accuracy = run_watched_loop(data=(X[:200], noisy_labels), step_count=best_step, compile=True)
    assert watch.findings == []
    assert accuracy > overfit_accuracy + 0.05


def test_problem_present_at_initialization_is_root_cause():
    model = nn.MLP([64, 32, 32, 10], seed=0)
    model[2].bias.data[:] = -50
    root_cause, symptom = get_findings(model)
    assert root_cause.kind == "dead_units"
    assert "leaky_relu" in root_cause.remedy
    assert symptom.kind == "no_better_than_baseline"
    assert get_finding_kinds(data=(1000 * X, Y), validation=None)[0] == "badly_scaled_column"


def test_nan_in_data_is_not_reported_as_high_lr(compile):
    X_with_nan = X.copy()
    row_in_step_50 = np.random.default_rng(0).integers(len(X), size=(50, 32))[-1, 0]
    X_with_nan[row_in_step_50, 5] = np.nan
    findings = get_findings(data=(X_with_nan, Y), lr=1e-3, step_count=80, compile=compile)
    assert [finding.kind for finding in findings] == ["not_finite", "no_better_than_baseline"]
    assert "np.isfinite" in findings[0].remedy


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss_function", "is_inferable"),
    [
        (lambda z, y: nn.mse_loss(z, np.eye(10)[y]), False),
        (lambda z, y: nn.cross_entropy(z, y, sample_weight=1 + y), False),
        (lambda z, y: -z.log_softmax()[np.arange(32), y].mean(), True),
        (lambda z, y: nn.cross_entropy(z, y, reduction="sum"), True),
        (lambda z, y: nn.cross_entropy(z, y) / 8, True),
    ],
)
def test_validation_data_is_used_only_if_loss_can_be_inferred(loss_function, is_inferable):
    watch, _ = run_watched_loop(loss_function=loss_function, step_count=200)
    assert watch.findings == []
    assert ("pass loss=" in str(watch)) == (not is_inferable)


@pytest.mark.slow
def test_recommended_lr_for_pretrained_model_is_not_negligible():
    model = nn.MLP([64, 32, 10], seed=0)
    run_watched_loop(model, compile=True)
    finding = get_findings(model, lr=1, compile=True)[0]
    assert finding.kind == "learning_rate_too_high"
    assert 1e-4 <= parse_recommended_lr(finding) <= 0.03


def test_schedule_that_decays_too_fast_is_reported():
    finding = get_findings(lr=optim.schedules.step_decay(0.01, 0.5, every_steps=1))[0]
    assert finding.kind == "learning_rate_too_low"
    assert "schedule" in finding.remedy


def test_baseline_check_skips_single_class_and_loss_without_targets():
    assert get_finding_kinds(data=(X, 0 * Y), lr=1e-3, validation=None) == []
    assert get_finding_kinds(loss_function=lambda z, y: -z[:, 0].mean(), validation=None, step_count=40, lr=1e-3) == []


def test_increasing_objective_is_not_reported_with_maximize():
    model = nn.MLP([64, 32, 10], seed=0)
    optimizer = optim.Adam(model.parameters(), lr=0.01, maximize=True)
    assert get_finding_kinds(model, optimizer=optimizer, loss_function=lambda z, y: -nn.cross_entropy(z, y)) == []


def test_structural_loop_bugs_are_reported():
    def describe_first_finding(loop_body, use_optimizer=True):
        model = nn.MLP([64, 32, 10], dropout=0.2, seed=0)
        optimizer = optim.SGD(model.parameters(), lr=0.1) if use_optimizer else None
        with explain.watch(model, optimizer) as watch:
            initial_loss = nn.cross_entropy(model(X[:99]), Y[:99])
            for step in range(40):
                model.zero_grad()
                loop_body(model, optimizer, nn.cross_entropy(model(X[:99]), Y[:99]), initial_loss, step)
        # Freezing a model after it has trained must not affect the findings.
        for parameter in model.parameters():
            parameter.requires_grad = loop_body is backpropagate_other_model
        return f"{watch.findings[0].kind}: {watch.findings[0].remedy}"

    def step_once_per_epoch(model, optimizer, loss, initial_loss, step):
        loss.backward()
        if step % 5 == 4:
            optimizer.step()

    def reuse_initial_loss(model, optimizer, loss, initial_loss, step):
        initial_loss.backward()
        optimizer.step()

    def backpropagate_other_model(model, optimizer, loss, initial_loss, step):
        nn.cross_entropy(nn.Linear(64, 10)(X[:9]), Y[:9]).backward()
        optimizer.step()

    def update_with_wrong_sign(model, optimizer, loss, initial_loss, step):
        loss.backward()
        for parameter in model.parameters():
            parameter.data += 0.01 * parameter.grad

    def evaluate_every_step(model, optimizer, loss, initial_loss, step):
        loss.backward()
        optimizer.step()
        with mg.no_grad():
            model.forward(X_VALIDATION[:99])

    assert describe_first_finding(step_once_per_epoch).startswith(
        "parameters_not_updated: Call optimizer.step() inside"
    )
    assert describe_first_finding(reuse_initial_loss).startswith("gradients_not_reset: Compute")
    assert describe_first_finding(backpropagate_other_model).startswith(
        "parameters_not_updated: If you created a new model"
    )
    assert describe_first_finding(update_with_wrong_sign, use_optimizer=False).startswith("steps_go_uphill")
    assert describe_first_finding(evaluate_every_step).startswith("evaluated_in_training_mode")
