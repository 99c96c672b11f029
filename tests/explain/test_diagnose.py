"""`explain.diagnose`, which checks a model without a recorded training run."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import minigrad as mg
from minigrad import explain, nn, optim
from minigrad.explain.diagnosis.context import DiagnosisContext
from minigrad.explain.diagnosis.curvature import measure_stability
from minigrad.explain.dry_run import build_objective
from tests.helpers import HeavyBall, assert_same_state, fit_model, make_blobs, make_small_mlp

DIGITS = mg.datasets.load_digits()


def run_diagnose(model, X, y, loss=nn.cross_entropy, optimizer=None, **options):
    return explain.diagnose(model, X, y, loss=loss, optimizer=optimizer or optim.Adam(model.parameters()), **options)


def get_finding_kinds(*arguments, **options):
    return [finding.kind for finding in run_diagnose(*arguments, **options)]


def parse_recommended_lr(finding):
    return float(re.search(r"about ([\d.]+),", finding.remedy)[1])


def make_linear_regression(seed=0, dtype=np.float64):
    """Return a linear model, X, y, and the largest Hessian eigenvalue of the mean squared error."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(200, 30)) * rng.uniform(0.5, 2, 30)
    y = X[:, 0] + rng.normal(size=200)
    design_matrix = np.column_stack([X, np.ones(200)])
    curvature = np.linalg.eigvalsh(2 * design_matrix.T @ design_matrix / 200)[-1]
    return nn.Linear(30, 1, seed=seed, dtype=dtype), X, y, curvature


def compute_stability(model, X, y, loss, optimizer):
    objective = build_objective(model, X, y, loss, optimizer)
    with DiagnosisContext(model, optimizer, objective).activate() as context:
        return measure_stability(context)


@given(st.integers(0, 1000), st.sampled_from([np.float32, np.float64]))
def test_curvature_equals_largest_hessian_eigenvalue(seed, dtype):
    model, X, y, curvature = make_linear_regression(seed, dtype)
    (finding,) = run_diagnose(model, X, y, nn.mse_loss, optim.SGD(model.parameters(), lr=10))
    assert float(re.search(r"L = ([\d.]+),", finding.evidence)[1]) == pytest.approx(curvature, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer_class", "hyperparameters", "compute_max_lr"),
    [
        (optim.SGD, {}, lambda L: 2 / L),
        (optim.SGD, {"weight_decay": 3}, lambda L: 2 / (L + 3)),
        (optim.SGD, {"momentum": 0.8, "dampening": 0.5}, lambda L: 7.2 / L),
        (optim.SGD, {"momentum": 0.8, "nesterov": True}, lambda L: 3.6 / 2.6 / L),
        (optim.Momentum, {}, lambda L: 3.8 / L),
        (optim.Momentum, {"average": True}, lambda L: 38 / L),
        (optim.NAG, {}, lambda L: 3.8 / 2.8 / L),
        (optim.NAG, {"average": True}, lambda L: 38 / 2.8 / L),
        (optim.ProximalGD, {"l2": 3}, lambda L: 2 / (L - 3)),
    ],
)
@pytest.mark.parametrize("factor", [0.95, 1.05])
def test_diagnose_reports_high_lr_exactly_when_training_diverges(
    optimizer_class, hyperparameters, compute_max_lr, factor
):
    model, X, y, curvature = make_linear_regression()
    optimizer = optimizer_class(model.parameters(), lr=factor * compute_max_lr(curvature), **hyperparameters)
    kinds = get_finding_kinds(model, X, y, nn.mse_loss, optimizer)
    losses = fit_model(model, (X, y), loss=nn.mse_loss, optimizer=optimizer, batch_size=None, epochs=300).loss
    assert kinds == (["learning_rate_too_high"] if factor > 1 else [])
    assert (losses[-1] > losses[0]) == (factor > 1)


def test_recommended_lr_resolves_finding_and_converges():
    model = nn.MLP([64, 32, 10], seed=0)
    optimizer = optim.SGD(model.parameters(), lr=20)
    (finding,) = run_diagnose(model, *DIGITS, optimizer=optimizer)
    optimizer.lr = parse_recommended_lr(finding)
    assert run_diagnose(model, *DIGITS, optimizer=optimizer) == []
    assert fit_model(model, DIGITS, optimizer=optimizer, epochs=10).loss[-1] < 0.2


def test_diagnose_uses_lr_of_each_parameter_group():
    model, X, y, _ = make_linear_regression()
    optimizer = optim.SGD([{"params": [model.weight], "lr": 0.01}, {"params": [model.bias], "lr": 0.9}])
    assert get_finding_kinds(model, X, y, nn.mse_loss, optimizer) == []  # the bias has curvature 2
    optimizer.param_groups[1]["lr"] = 1.1
    assert get_finding_kinds(model, X, y, nn.mse_loss, optimizer) == ["learning_rate_too_high"]


@pytest.mark.slow
@pytest.mark.parametrize("optimizer_class", [optim.Adam, optim.RMSprop, optim.Adagrad, optim.Lion, HeavyBall])
def test_diagnose_checks_other_optimizers_with_trial_steps_and_undoes_them(optimizer_class):
    model = nn.MLP([64, 32, 10], seed=0)
    initial_state = model.state_dict()
    optimizer = optimizer_class(model.parameters(), lr=10)
    (finding,) = run_diagnose(model, *DIGITS, optimizer=optimizer)
    assert finding.kind == "learning_rate_too_high"
    assert optimizer.steps == 0
    assert_same_state(model, initial_state)
    optimizer.lr = parse_recommended_lr(finding)
    assert run_diagnose(model, *DIGITS, optimizer=optimizer) == []
    assert fit_model(model, DIGITS, optimizer=optimizer, batch_size=128, epochs=10).loss[-1] < 0.3


def test_diagnose_uses_peak_lr_of_finished_schedule():
    model, X, y, curvature = make_linear_regression()
    optimizer = optim.SGD(model.parameters(), lr=optim.schedules.cosine(3 / curvature, total_steps=10))
    optimizer.steps = 10
    (finding,) = run_diagnose(model, X, y, nn.mse_loss, optimizer)
    assert f"The learning rate is {3 / curvature:.6g}." in finding.evidence


@pytest.mark.slow
@given(st.integers(0, 1000), st.sampled_from(["tanh", "relu"]))
def test_mlp_curvature_matches_finite_difference_hessian(seed, activation):
    model = nn.MLP([4, 2, 3], activation, seed=seed, dtype=np.float64)
    X, y = make_blobs(30, seed)

    def compute_perturbed_gradient(parameter, index, perturbation):
        parameter.data[index] += perturbation
        grads = mg.grad(nn.cross_entropy(model(X), y), model.parameters())
        parameter.data[index] -= perturbation
        return np.concatenate([grad.data.ravel() for grad in grads])

    hessian = [
        (compute_perturbed_gradient(parameter, index, 1e-7) - compute_perturbed_gradient(parameter, index, -1e-7))
        / 2e-7
        for parameter in model.parameters()
        for index in np.ndindex(parameter.shape)
    ]
    stability = compute_stability(model, X, y, nn.cross_entropy, optim.SGD(model.parameters()))
    assert stability.curvature == pytest.approx(np.linalg.eigvalsh(hessian)[-1], rel=1e-5)


@pytest.mark.parametrize(
    ("optimizer_class", "hyperparameters"),
    [(optim.Adam, {"betas": (0.8, 1 - 1e-12)}), (optim.RMSprop, {"alpha": 1 - 1e-12})],
)
@pytest.mark.parametrize("limit_ratio", [0.9, 1.1])
def test_adaptive_optimizer_with_constant_second_moment_diverges_above_limit(
    optimizer_class, hyperparameters, limit_ratio, rng
):
    model, X, y, _ = make_linear_regression()
    optimizer = optimizer_class(model.parameters(), lr=1.0, **hyperparameters)
    for parameter in model.parameters():
        optimizer.state[parameter] = {"t": 10**14, "V": 1e12 * rng.uniform(1, 100, parameter.shape)}
    optimizer.lr = limit_ratio / compute_stability(model, X, y, nn.mse_loss, optimizer).limit_ratio
    losses = fit_model(model, (X, y), loss=nn.mse_loss, optimizer=optimizer, batch_size=None, epochs=300).loss
    assert (max(losses) > 1e6) == (limit_ratio > 1)


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_diagnose_detects_dead_units(activation):
    def build_model(activation):
        model = nn.MLP([64, 32, 32, 10], activation, seed=0)
        model[2].bias.data[:28] = -50
        return model

    (finding,) = run_diagnose(build_model(activation), *DIGITS)
    assert finding.kind == "dead_units"
    assert re.search(r"hidden layer 2, 2[89] of 32", finding.evidence)
    assert get_finding_kinds(build_model("leaky_relu"), *DIGITS) == []


def test_diagnose_detects_dead_units_only_after_high_lr():
    for lr, expects_dead_units in [(1, True), (0.01, False)]:
        model = nn.MLP([64, 32, 32, 10], seed=0)
        fit_model(model, DIGITS, optimizer=optim.Adam(model.parameters(), lr=lr))
        assert ("dead_units" in get_finding_kinds(model, *DIGITS)) == expects_dead_units


@pytest.mark.parametrize("activation", ["tanh", "sigmoid"])
def test_diagnose_detects_saturated_units(activation):
    model = nn.MLP([64, 32, 10], activation, seed=0)
    assert get_finding_kinds(model, *DIGITS) == []
    model[0].weight.data *= 40
    assert get_finding_kinds(model, *DIGITS) == ["saturated_units"]


@pytest.mark.slow
def test_diagnose_detects_vanishing_gradients():
    layer_sizes = [64, *[32] * 12, 10]
    assert get_finding_kinds(nn.MLP(layer_sizes, "sigmoid", seed=0), *DIGITS) == ["vanishing_gradients"]
    assert get_finding_kinds(nn.MLP(layer_sizes, "relu", seed=0), *DIGITS) == []


def test_diagnose_detects_exploding_gradients():
    model = nn.MLP([64, *[32] * 8, 10], seed=0)
    assert get_finding_kinds(model, *DIGITS) == []
    for layer in model[::2]:
        layer.weight.data *= 3
    assert get_finding_kinds(model, *DIGITS) == ["exploding_gradients"]


class FakeDataFrame:
    """The subset of the DataFrame interface that `diagnose` uses."""

    def __init__(self, values, columns):
        self.values = values
        self.columns = columns

    def __array__(self, dtype=None, copy=None):
        return self.values


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "shift"), [(1000, 0), (1e-4, 0), (1, 2000), (0.01, 10)])
def test_diagnose_names_badly_scaled_column(scale, shift):
    X, y = make_blobs(200)
    X[:, 2] = X[:, 2] * scale + shift
    names = ["a", "b", "<i>price\x1b", "d"]
    assert run_diagnose(make_small_mlp(), X, y)[0].evidence.startswith("Column 2 has")
    for findings in (
        run_diagnose(make_small_mlp(), X, y, feature_names=names),
        run_diagnose(make_small_mlp(), FakeDataFrame(X, names), y),
    ):
        assert findings[0].kind == "badly_scaled_column"
        assert r"Column '<i>price\x1b' has" in str(findings)
        assert "&lt;i&gt;price" in findings._repr_html_()
    assert get_finding_kinds(make_small_mlp(), (X - X.mean(axis=0)) / X.std(axis=0), y) == []


def test_diagnose_accepts_model_that_standardizes_its_input():
    X, y = make_blobs(200)
    model = nn.Sequential(nn.BatchNorm1d(4, dtype=np.float64), make_small_mlp())
    assert get_finding_kinds(model, 1000 * X, y) == []


@pytest.mark.parametrize(("scale", "shift"), [(1e5, 0), (1e-4, 0), (1, 300)])
@pytest.mark.parametrize("loss", [nn.mse_loss, lambda prediction, target: abs(prediction[:, 0] - target).mean()])
def test_diagnose_detects_badly_scaled_target(scale, shift, loss):
    model, X, y, _ = make_linear_regression()
    y = y * scale + shift
    assert get_finding_kinds(model, X, y, loss) == ["badly_scaled_target"]
    assert get_finding_kinds(model, X, (y - y.mean()) / y.std(), loss) == []


def test_diagnose_ignores_scale_of_class_labels(rng):
    assert get_finding_kinds(nn.MLP([4, 16, 200], seed=0), make_blobs(500)[0], rng.integers(200, size=500)) == []


@pytest.mark.parametrize(("offset", "direction"), [(-1, "forward"), (0, "backward")])
def test_not_finite_finding_names_the_op(offset, direction):
    def make_sqrt_loss(offset):
        return lambda prediction, target: (prediction.mean() - prediction.mean() + offset).sqrt()

    model, X, y, _ = make_linear_regression()
    (finding,) = run_diagnose(model, X, y, make_sqrt_loss(offset))
    assert finding.kind == "not_finite"
    assert re.search(f"In the {direction} pass, this starts at loss = Sqrt", finding.evidence)
    assert get_finding_kinds(model, X, y, make_sqrt_loss(1e-8)) == []


def generate_valid_configurations(seed):
    """Yield (model, (X, y), loss) combinations that should train without problems."""
    rng = np.random.default_rng(seed)
    points = rng.uniform(-1, 1, (300, 2))
    features = rng.normal(size=(300, 6))
    features[:, 4] = rng.random(300) < 0.01  # a rare one-hot category
    features[:, 5] = 1
    yield nn.MLP([64, 64, 10], dropout=0.2, seed=seed), DIGITS, nn.cross_entropy
    yield nn.MLP([64, *[32] * 5, 10], "gelu", norm="layer", seed=seed), DIGITS, nn.cross_entropy
    yield nn.MLP([4, 8, 3], norm="batch", seed=seed), make_blobs(100, seed), nn.cross_entropy
    xor_labels = points.prod(axis=1) > 0
    yield nn.MLP([2, 16, 16, 1], "tanh", seed=seed), (points, xor_labels), nn.binary_cross_entropy_with_logits
    yield nn.MLP([2, 32, 32, 1], seed=seed), (abs(points), points[:, 0] ** 2), nn.l1_loss
    yield nn.MLP([6, 32, 32, 1], "sigmoid", seed=seed), (features, np.sin(features[:, 0])), nn.mse_loss


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_diagnose_has_no_false_positives_before_or_after_training(seed):
    for model, (X, y), loss in generate_valid_configurations(seed):
        optimizer = optim.Adam(model.parameters(), lr=3e-3) if seed % 2 else optim.SGD(model.parameters(), lr=0.003)
        assert run_diagnose(model, X[:400], y[:400], loss, optimizer) == []
        fit_model(model, (X[:400], y[:400]), loss=loss, optimizer=optimizer, epochs=15)
        assert run_diagnose(model, X[:400], y[:400], loss, optimizer) == []


def test_diagnose_validates_input_like_fit():
    X, y = make_blobs()
    with pytest.raises(ValueError, match="feature_names must contain 4 names, got 1"):
        run_diagnose(make_small_mlp(), X, y, feature_names=["a"])
    X[7, 2] = np.nan
    with pytest.raises(ValueError, match=r"7.*2"):
        run_diagnose(make_small_mlp(), X, y)
