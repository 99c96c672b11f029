"""The line searches, against SciPy and their theoretical evaluation counts."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar

from minigrad.optim.line_search import armijo, bracket, fibonacci, golden_section, parabolic

parametrize_searches = pytest.mark.parametrize("search", [golden_section, fibonacci, parabolic])

OBJECTIVES = {
    "smooth": (lambda x: math.exp(x) - 2 * x, -1, 3),
    "cosine": (math.cos, 1, 6),
    "flat minimum": (lambda x: (x - 0.3) ** 6, -2, 1),
    "kink": (lambda x: abs(x - 0.7), 0, 5),
    "asymmetric kink": (lambda x: max(100 * (x - 2), 2 - x), -1, 3),
    "cusp": (lambda x: math.sqrt(abs(x + 1)), -4, 0),
    "lower bound": (math.exp, 1, 2),
    "upper bound": (lambda x: (x - 9) ** 2, 1, 2),
}


def record_calls(phi):
    def recording_phi(x):
        recording_phi.evaluated_points.append(x)
        return phi(x)

    recording_phi.evaluated_points = []
    return recording_phi


@parametrize_searches
@pytest.mark.parametrize("name", OBJECTIVES)
def test_search_matches_scipy(search, name):
    phi, a, b = OBJECTIVES[name]
    expected = minimize_scalar(phi, bounds=(a, b), method="bounded", options={"xatol": 1e-10}).x
    phi = record_calls(phi)
    actual = search(phi, a, b)
    assert type(actual) is float
    assert actual == pytest.approx(expected, abs=1e-7)
    assert a <= min(phi.evaluated_points) <= max(phi.evaluated_points) <= b
    assert len(phi.evaluated_points) < 90


@parametrize_searches
@settings(max_examples=200)
@given(
    a=st.floats(-100, 100),
    width=st.floats(0, 100),
    relative_location=st.floats(-0.2, 1.2),
    power=st.floats(0.5, 4),
    right_side_scale=st.floats(0.01, 100),
    digit_count=st.integers(-3, 11),
)
def test_search_result_is_within_tol(search, a, width, relative_location, power, right_side_scale, digit_count):
    b = a + width
    minimizer = min(max(a + relative_location * width, a), b)
    actual = search(
        lambda x: abs(x - minimizer) ** power * (right_side_scale if x > minimizer else 1), a, b, 10.0**-digit_count
    )
    assert abs(actual - minimizer) <= 10.0**-digit_count


@pytest.mark.parametrize(
    ("width", "tol", "evaluation_count"), [(1, 0.5, 2), (8, 1, 5), (8.1, 1, 6), (1, 0.01, 11), (1, 1e-8, 39)]
)
def test_fibonacci_uses_theoretical_evaluation_count(width, tol, evaluation_count):
    phi = record_calls(lambda x: abs(x - 0.3))
    fibonacci(phi, 0, width, tol)
    assert len(phi.evaluated_points) == evaluation_count


def test_search_evaluates_expected_initial_points():
    phi = record_calls(abs)
    fibonacci(phi, 0, 13, 1)
    assert phi.evaluated_points[:5] == pytest.approx([5, 8, 3, 2, 1])
    phi = record_calls(abs)
    golden_section(phi, 0, 1)
    assert phi.evaluated_points[:3] == pytest.approx([0.381966011, 0.618033989, 0.236067977])
    assert len(phi.evaluated_points) == 1 + math.ceil(math.log(1e-8, 0.618033989))


def test_parabolic_converges_quickly_on_smooth_function():
    phi = record_calls(OBJECTIVES["smooth"][0])
    parabolic(phi, -1, 3, 1e-6)
    assert len(phi.evaluated_points) <= 14


@parametrize_searches
@pytest.mark.parametrize(("minimizer", "a", "b"), [(1e9 + 0.3, 1e9, 1e9 + 1), (0, -1, 2)])
def test_search_terminates_with_tol_below_float_resolution(search, minimizer, a, b):
    assert search(lambda x: abs(x - minimizer), a, b, 1e-320) == pytest.approx(minimizer, rel=1e-14, abs=1e-14)


@parametrize_searches
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("a", "b"), [(-1, 9), (-100, 3), (-1e6, 1.5)])
def test_search_treats_nan_as_infinity(search, sign, a, b):
    def phi(x):
        return sign * x - math.log(sign * x) if sign * x > 0 else math.nan

    assert search(phi, *sorted((sign * a, sign * b))) == pytest.approx(sign, abs=1e-7)


@parametrize_searches
def test_search_stays_inside_domain_at_boundary_minimum(search):
    assert 0 <= search(lambda x: x if x >= 0 else math.nan, -1, 2) <= 2e-8


@parametrize_searches
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((abs, 2, 1), "a ≤ b"),
        ((abs, 0, math.inf), "b must"),
        ((abs, 0, 1, 0), "tol"),
        ((lambda x: math.nan, 0, 1), "NaN"),
    ],
)
def test_search_rejects_invalid_arguments(search, arguments, message):
    with pytest.raises(ValueError, match=message):
        search(*arguments)


def test_armijo_halves_step_until_sufficient_decrease():
    # (1 − η)² < 1 − 2·c·η holds for η < 2·(1 − c).
    assert armijo(lambda step: (1 - step) ** 2, -2, 15.2, sufficient=1e-4) == 1.9
    assert armijo(lambda step: (1 - step) ** 2, -2, 15.2, sufficient=0.1) == 0.95
    assert armijo(lambda step: -step if step < 0.3 else np.nan, -1) == 0.25
    assert armijo(lambda step: step, -1) == 0


@given(exponent=st.floats(-8, 8))
def test_bracket_contains_minimum_at_any_scale(exponent):
    minimizer = 10**exponent
    a, b = bracket(lambda step: abs(step - minimizer))
    assert a <= minimizer <= b <= 4 * minimizer
