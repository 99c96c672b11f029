"""Optimizers against external references: other libraries' recorded runs, textbook recurrences and known solutions."""

import json
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import nn, optim
from tests.helpers import DATA_DIRECTORY, PROJECT_ROOT, make_leaf

# Float64 runs of PyTorch and TensorFlow: `trajectory[k]` is w after `grads[k]`.
REFERENCE_RUNS = json.loads((DATA_DIRECTORY / "optimizer_trajectories.json").read_text())


def compute_trajectory(optimizer_class, grads, initial_weights=REFERENCE_RUNS["w0"], dtype=np.float64, **options):
    w = make_leaf(initial_weights, dtype)
    path = []
    optimizer = optimizer_class([w], **options)
    for w.grad in grads:
        optimizer.step()
        path.append(w.data.copy())
    return np.array(path)


@pytest.mark.parametrize("case", REFERENCE_RUNS["cases"], ids=lambda case: f"{case['optimizer']}{list(case['kwargs'])}")
def test_trajectory_matches_recorded_reference_run(case):
    optimizer_class = getattr(optim, case["optimizer"])
    options = case["kwargs"]
    assert_allclose(
        compute_trajectory(optimizer_class, REFERENCE_RUNS["grads"], **options),
        case["trajectory"],
        rtol=case["rtol"],
        atol=1e-12,
    )
    float32_trajectory = compute_trajectory(optimizer_class, REFERENCE_RUNS["grads"], dtype=np.float32, **options)
    assert_allclose(float32_trajectory, case["trajectory"], rtol=2e-5, atol=2e-6)
    if optimizer_class is optim.Adam and options.get("amsgrad"):
        options = {name: value for name, value in options.items() if name != "amsgrad"}
        assert_allclose(
            compute_trajectory(optim.AMSGrad, REFERENCE_RUNS["grads"], **options), case["trajectory"], rtol=case["rtol"]
        )


def test_optimizer_has_citation_equations_and_manual_entry():
    assert len(optim.rules()) == 22
    for optimizer_class in (*optim.rules().values(), optim.SAM, optim.Averaged):
        assert re.search(r"(19|20)\d\d.*[←=]", optimizer_class.__doc__, re.DOTALL), optimizer_class
        assert f"`{optimizer_class.__name__}`" in (PROJECT_ROOT / "docs" / "reference/optimizers.md").read_text("utf-8")


@pytest.mark.parametrize("optimizer_class", [optim.Adam, optim.NAdam, optim.RAdam])
def test_decoupled_weight_decay_scales_weights_without_changing_step(optimizer_class):
    undecayed_trajectory = np.vstack(
        [REFERENCE_RUNS["w0"], compute_trajectory(optimizer_class, REFERENCE_RUNS["grads"], lr=0.1)]
    )
    decayed_trajectory = compute_trajectory(
        optimizer_class, REFERENCE_RUNS["grads"], lr=0.1, weight_decay=0.5, decoupled_weight_decay=True
    )
    assert_allclose(
        decayed_trajectory,
        0.95 * np.vstack([REFERENCE_RUNS["w0"], decayed_trajectory[:-1]]) + np.diff(undecayed_trajectory, axis=0),
        atol=1e-14,
    )


# The objective is not quadratic, so the trajectory depends on the point at which each gradient is evaluated.
INITIAL_WEIGHTS = np.array([1.3, -0.7])
STEP_COUNT = 60


def compute_objective(x):
    return (x**4).sum() / 4 + (x[0] * x[1]).sin()


def compute_gradient(x):
    return x**3 + np.cos(x[0] * x[1]) * x[::-1]


def get_decaying_lr(t):
    return 0.1 / np.sqrt(t)


def generate_iterates(optimizer_class, **options):
    """Yield the textbook iterate and the parameter's value after each step."""
    w = make_leaf(INITIAL_WEIGHTS)
    optimizer = optimizer_class([w], lr=get_decaying_lr, **options)
    for _ in range(STEP_COUNT):
        optimizer.zero_grad()
        compute_objective(w).backward()
        optimizer.step()
        yield optimizer.iterates()[0], w.data


@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("optimizer_class", [optim.Momentum, optim.NAG])
def test_momentum_and_nag_match_textbook_recurrence(optimizer_class, average):
    theta = INITIAL_WEIGHTS
    v = 0
    m = 0
    gamma = 0.8
    lookahead_coefficient = gamma if optimizer_class is optim.NAG else 0
    for t, (iterate, parameter) in enumerate(generate_iterates(optimizer_class, gamma=gamma, average=average), start=1):
        g = compute_gradient(theta + lookahead_coefficient * v)
        if average and optimizer_class is optim.Momentum:
            m = gamma * m + (1 - gamma) * g
            v = -get_decaying_lr(t) * m
        else:
            v = gamma * v - get_decaying_lr(t) * (1 - gamma if average else 1) * g
        theta = theta + v
        assert_allclose(iterate, theta, rtol=1e-11)
        assert_allclose(parameter, theta + lookahead_coefficient * v, rtol=1e-11)


@pytest.mark.parametrize("optimizer_class", [optim.Adagrad, optim.RMSprop, optim.Adam])
def test_eps_in_sqrt_matches_textbook_recurrence(optimizer_class):
    theta = INITIAL_WEIGHTS
    m = 0
    V = 0
    eps = 0.3
    for t, (iterate, _) in enumerate(generate_iterates(optimizer_class, eps=eps, eps_in_sqrt=True), start=1):
        g = compute_gradient(theta)
        if optimizer_class is optim.Adam:
            m = 0.9 * m + 0.1 * g
            V = 0.999 * V + 0.001 * g**2
            direction = m / (1 - 0.9**t) / np.sqrt(V / (1 - 0.999**t) + eps)
        else:
            V = V + g**2 if optimizer_class is optim.Adagrad else 0.99 * V + 0.01 * g**2
            direction = g / np.sqrt(V + eps)
        theta = theta - get_decaying_lr(t) * direction
        assert_allclose(iterate, theta, rtol=1e-11)


def test_averaged_momentum_equals_sgd_with_scaled_lr():
    averaged_trajectory = compute_trajectory(optim.Momentum, REFERENCE_RUNS["grads"], lr=0.5, average=True)
    assert_allclose(
        averaged_trajectory, compute_trajectory(optim.SGD, REFERENCE_RUNS["grads"], lr=0.05, momentum=0.9), rtol=1e-11
    )


@pytest.mark.parametrize("scale", [1e-3, 1, 100])
def test_adam_step_equals_lr_for_constant_gradient(scale):
    path = compute_trajectory(optim.Adam, np.full((500, 1), scale), initial_weights=[0], betas=(0.5, 0.9), eps=0)
    assert_allclose(np.diff(path[:, 0], prepend=0), -0.001, rtol=1e-11)


def test_centered_rmsprop_is_finite_for_zero_variance():
    grads = np.tile(np.linspace(0.1, 9, 50), (300, 1))
    assert np.isfinite(
        compute_trajectory(optim.RMSprop, grads, np.zeros(50), np.float32, alpha=0.7, centered=True)
    ).all()


def test_ftrl_handles_tiny_gradients_with_zero_accumulator():
    path = compute_trajectory(optim.FTRL, [[0, 1e-30]], [0, 0], np.float32, lr=0.1, initial_accumulator_value=0)
    assert_array_equal(path, 0)


@pytest.mark.parametrize(
    ("optimizer_class", "options"),
    [
        (optim.SGD, {"momentum": 0.9, "dampening": 1}),
        (optim.Adadelta, {"rho": 0}),
        (optim.Adadelta, {"rho": 1}),
        (optim.Adam, {"betas": (0, 0)}),
        (optim.RAdam, {"betas": (0, 0)}),
    ],
)
def test_optimizer_accepts_boundary_hyperparameters(optimizer_class, options):
    assert compute_trajectory(optimizer_class, np.ones((9, 1)), [0], **options)[-1] < 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch_size", "lr", "epochs", "atol"),
    [
        (None, 0.3, 200, 1e-12),
        *((size, optim.schedules.cosine(0.01, total_steps=60_000), 600 * size, 1e-3) for size in (1, 10)),
    ],
    ids=["batch", "stochastic", "mini-batch"],
)
def test_sgd_reaches_least_squares_solution_at_any_batch_size(batch_size, lr, epochs, atol, rng):
    X = rng.normal(size=(100, 3))
    y = X @ [2, -1, 0.5] + 3 + rng.normal(size=100)
    model = nn.Linear(3, 1, dtype=np.float64)
    optimizer = optim.SGD(model.parameters(), lr=lr)
    mg.fit(model, X, y, loss=nn.mse_loss, optimizer=optimizer, epochs=epochs, batch_size=batch_size)
    solution = np.linalg.lstsq(np.column_stack([X, np.ones(100)]), y)[0]
    assert_allclose([*model.weight.data[0], *model.bias.data], solution, atol=atol, rtol=0)


CLASSIC_OPTIMIZER_NAMES = [
    "SGD",
    "Momentum",
    "NAG",
    "Adagrad",
    "Adadelta",
    "RMSprop",
    "Adam",
    "Adamax",
    "NAdam",
    "AMSGrad",
]


@pytest.mark.parametrize("name", [*CLASSIC_OPTIMIZER_NAMES, "AdamW", "RAdam"])
def test_documented_lr_learns_digits(name):
    manual_text = (PROJECT_ROOT / "docs" / "reference/optimizers.md").read_text("utf-8")
    lr = float(re.search(rf"^\| `{name}` \|[^|]+\| ([\d.]+) \| [\d.]+% \|$", manual_text, re.MULTILINE)[1])
    (X, y), (X_test, y_test) = mg.datasets.split_digits()
    model = nn.MLP([64, 64, 10], seed=0)
    mg.fit(model, X, y, loss=nn.cross_entropy, optimizer=getattr(optim, name)(model.parameters(), lr=lr), epochs=30)
    assert (model.predict(X_test).argmax(axis=1) == y_test).mean() > 0.95


@pytest.mark.parametrize("name", ["ProximalGD", "ProximalAdagrad", "AdagradDA", "FTRL"])
def test_proximal_optimizer_recovers_exact_zeros(name, rng):
    X = rng.normal(size=(1024, 30))
    true_weights = np.zeros(30)
    true_weights[[3, 11, 20]] = 2, -3, 1
    model = nn.Linear(30, 1, bias=False, gain=0, dtype=np.float64)
    l1 = 60 if name == "FTRL" else 0.2  # FTRL's l1 is relative to the sum of all steps' losses
    optimizer = getattr(optim, name)(model.parameters(), lr=0.1 if name == "ProximalGD" else 1, l1=l1)
    mg.fit(
        model,
        X,
        X @ true_weights + 0.1 * rng.normal(size=1024),
        loss=nn.mse_loss,
        optimizer=optimizer,
        epochs=40,
        batch_size=128,
    )
    assert_array_equal(model.weight.data[0] == 0, true_weights == 0)
    assert_allclose(model.weight.data[0], true_weights, atol=0.5)
