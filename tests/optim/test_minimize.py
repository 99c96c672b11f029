"""`mg.minimize`, with optimizers and with line searches."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import optim
from tests.helpers import HeavyBall

EXACT_SEARCHES = ["golden_section", "fibonacci", "parabolic"]
parametrize_searches = pytest.mark.parametrize("line_search", [*EXACT_SEARCHES, "armijo"])

A = np.array([[5.0, 1, 0], [1, 2, 0.5], [0, 0.5, 1]])
B = np.array([1.0, -2, 3])
SOLUTION = np.linalg.solve(A, B)


def compute_quadratic(x):
    return x @ A @ x / 2 - B @ x


def compute_half_square(x):
    return (x * x).sum() / 2


@pytest.mark.slow
@pytest.mark.parametrize("name", optim.rules())
def test_minimize_converges_with_every_optimizer(name):
    lr = optim.schedules.exponential(0.1, every_steps=1000) if name in ("RMSprop", "Lion") else 0.1
    lr = 2 if "Adagrad" in name or name == "FTRL" else lr
    decay_options = {"weight_decay": 0} if name in ("Lion", "Muon", "SOAP") else {}
    result = mg.minimize(compute_quadratic, np.zeros(3), name.upper(), lr=lr, gtol=1e-3, **decay_options)
    assert result.success
    assert np.linalg.norm(A @ result.x - B) <= 1e-3
    assert result.fun == pytest.approx(compute_quadratic(result.x), abs=1e-12)
    assert result.path.shape == (result.nit + 1, 3)
    assert_array_equal(result.path[[0, -1]], [np.zeros(3), result.x])


def test_minimize_accepts_user_optimizer():
    assert_allclose(mg.minimize(compute_quadratic, [0, 0, 0], HeavyBall, lr=0.1, beta=0.5).x, SOLUTION, atol=1e-5)


def test_minimize_reports_textbook_iterate_for_nag():
    result = mg.minimize(compute_half_square, 1, optim.NAG, lr=0.1, max_steps=2)
    assert_allclose(result.path, [1, 0.9, 0.729])
    assert_allclose([result.x, result.jac, result.fun], [0.729, 0.729, 0.729**2 / 2])


@pytest.mark.slow
@parametrize_searches
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-12, 0), (1e12, 0), (1, 1e9)])
def test_line_search_converges_at_any_scale(line_search, scale, offset):
    result = mg.minimize(
        lambda x: scale * compute_quadratic(x) + offset, np.zeros(3), line_search=line_search, gtol=1e-9 * scale
    )
    assert result.success
    assert result.nit < 150
    assert_allclose(result.x, SOLUTION, atol=2e-9)


@pytest.mark.parametrize("line_search", EXACT_SEARCHES)
def test_exact_line_search_takes_orthogonal_steps(line_search):
    path = mg.minimize(compute_quadratic, np.zeros(3), line_search=line_search, max_steps=10).path
    steps = np.diff(path, axis=0)
    steps /= np.linalg.norm(steps, axis=1, keepdims=True)
    assert len(steps) == 10
    assert_allclose((steps[1:] * steps[:-1]).sum(axis=1), 0, atol=1e-5)


def test_minimize_defaults_to_armijo():
    assert_array_equal(
        mg.minimize(compute_quadratic, B).path, mg.minimize(compute_quadratic, B, line_search="armijo").path
    )


@parametrize_searches
def test_line_search_backtracks_from_nan(line_search):
    result = mg.minimize(lambda x: 1000 * (x - x.log()), 2, line_search=line_search)
    assert result.success
    assert result.x == pytest.approx(1)


@parametrize_searches
def test_line_search_never_increases_multimodal_objective(line_search):
    def compute_multimodal(x):
        return x * x / 20 + (7 * x).sin()

    for x0 in np.linspace(-9, 9, 12):
        result = mg.minimize(compute_multimodal, x0, line_search=line_search)
        assert result.success
        assert (np.diff(compute_multimodal(mg.tensor(result.path)).data) < 1e-12).all()


@parametrize_searches
def test_failed_line_search_returns_copy_of_x0(line_search):
    def compute_with_negated_gradient(x):  # the value of compute_half_square, with the opposite gradient
        return 2 * compute_half_square(x.detach()) - compute_half_square(x)

    x0 = np.array([0.1, 0.7])
    result = mg.minimize(compute_with_negated_gradient, x0, line_search=line_search)
    assert (result.success, result.nit) == (False, 0)
    assert "no lower point" in result.message
    assert_array_equal(result.x, x0)
    assert not np.shares_memory(result.x, x0)


@parametrize_searches
def test_minimize_fails_on_unbounded_objective(line_search):
    result = mg.minimize(lambda x: -(x * x), 1, line_search=line_search, max_steps=30)
    assert not result.success
    assert np.isfinite(result.fun)


def test_minimize_does_not_report_success_for_ftol():
    result = mg.minimize(compute_half_square, 1, lr=2, ftol=1e-9)
    assert (result.success, result.nit, result.x) == (False, 1, -1)
    assert "ftol" in result.message


@pytest.mark.parametrize(
    ("options", "nit", "message"),
    [
        ({"lr": 0.01, "max_steps": 7}, 7, "max_steps=7"),
        ({"lr": 1e100}, 1, "lower the learning rate"),
        ({"lr": optim.schedules.cosine(0.01, total_steps=5)}, 5, "reached zero"),
    ],
)
def test_minimize_reports_stop_reason(options, nit, message):
    result = mg.minimize(compute_half_square, [1], **options)
    assert (result.success, result.nit) == (False, nit)
    assert message in result.message
    assert np.isfinite(result.path).all()


def test_minimize_success_depends_only_on_gradient_norm():
    assert mg.minimize(compute_half_square, [0], max_steps=0).success
    assert mg.minimize(compute_half_square, [1], lr=1, max_steps=1, ftol=10).success


def test_minimize_preserves_x0_shape_in_float64():
    result = mg.minimize(compute_half_square, np.ones((2, 3), np.float32))
    assert (result.x.shape, result.x.dtype) == ((2, 3), np.float64)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adma"}, "one of .*Adam.*got 'adma'"),
        ({"line_search": "newton"}, "one of golden_section, fibonacci, parabolic, armijo"),
        ({"optimizer": "adam", "line_search": "armijo"}, "'sgd' only"),
        ({"line_search": "armijo", "lr": 0.1}, "cannot use lr"),
        ({"momentum": 0.9}, "cannot use momentum: pass lr"),
        ({"lr": -1}, "lr must"),
        ({"gtol": -1}, "gtol"),
        ({"x0": [np.nan]}, "finite at the start"),
        ({"f": lambda x: (-x).log().sum()}, "finite at the start"),
        ({"f": lambda x: x}, "scalar"),
    ],
)
def test_minimize_rejects_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        mg.minimize(**{"f": compute_half_square, "x0": [1, 2], **options})
