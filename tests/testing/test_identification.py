"""The `identity` check identifies known rules, conventions and common mistakes from their steps."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigrad.testing.identification import identify_rule
from minigrad.testing.optimizer_harness import RuleUnderTest
from minigrad.testing.runner import run_check
from tests.testing.faulty_kernels import make_rule_from_source

ADAM_SOURCE = """
def update_weights(w, g, m, V, lr, b1, b2, eps, decay, t):
    m[:] = b1 * m + (1 - b1) * g
    V[:] = b2 * V + (1 - b2) * g * g
    m_hat, V_hat = m / (1 - b1**t), V / (1 - b2**t)
    w -= lr * m_hat / (np.sqrt(V_hat) + eps)
"""
RMSPROP_SOURCE = """
def update_weights(w, g, m, V, lr, b1, b2, eps, decay, t):
    previous_V = V.copy()
    V[:] = b2 * V + (1 - b2) * g * g
    w -= lr * g / (np.sqrt(V) + eps)
"""
HYPERPARAMETERS = {"lr": 0.002, "b1": 0.85, "b2": 0.98, "eps": 3e-8, "decay": 0}


def run_identity_check(rule, reference=None):
    result, _ = run_check(RuleUnderTest.from_rule(rule, reference, {}), "identity")
    return result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "replacements", "expected_match"),
    [
        (ADAM_SOURCE, ("m / (1 - b1**t), V / (1 - b2**t)", "m, V"), "Adam, with no bias correction"),
        (ADAM_SOURCE, ("np.sqrt(V_hat) + eps", "V_hat + eps"), "Adam, with V in place of √V"),
        (ADAM_SOURCE, ("np.sqrt(V_hat) + eps", "np.sqrt(V_hat + eps)"), "Adam, with eps inside the root"),
        (ADAM_SOURCE, ("**t", "**(t + 1)"), "Adam, with t one too high, as if it were counted from 0"),
        (ADAM_SOURCE, ("**t", ""), "Adam, with 1 − β in place of 1 − βᵗ"),
        (ADAM_SOURCE, ("V / (1 - b2**t)", "V"), "Adam, with no bias correction of V"),
        (
            ADAM_SOURCE,
            ("    w -=", "    m[:], V[:] = m_hat, V_hat\n    w -="),
            "Adam, with the corrected m and V stored as",
        ),
        (ADAM_SOURCE, ("    m[:] =", "    b1, b2 = b2, b1\n    m[:] ="), "Adam, with β₁ and β₂ swapped"),
        (ADAM_SOURCE, ("[:] =", " ="), "Adam, with state that does not persist"),
        (ADAM_SOURCE, ("w -=", "w +="), "Adam, with the sign of the step flipped"),
        (
            ADAM_SOURCE,
            ("    m[:] =", "    g = g - decay * w\n    m[:] ="),
            "Adam, with the sign of the weight decay flipped",
        ),
        (ADAM_SOURCE, ("b2**t", "b1**t"), "Adam, with β₁ in V's bias correction"),
        (
            ADAM_SOURCE,
            ("m_hat / (np.sqrt(V_hat) + eps)", "(m_hat / np.sqrt(V_hat) + eps)"),
            "Adam, with no eps in the divisor",
        ),
        (ADAM_SOURCE, (" + eps", ""), "Adam, with no eps"),
        (
            ADAM_SOURCE,
            ("m / (1 - b1**t), V / (1 - b2**t)", "m, V", ") + eps", " + eps)"),
            "no bias correction and eps inside",
        ),
        (RMSPROP_SOURCE, ("np.sqrt(V)", "V"), "RMSprop, with V in place of √V"),
        (RMSPROP_SOURCE, ("np.sqrt(V)", "np.sqrt(previous_V)"), "RMSprop, with the previous step's V"),
        (RMSPROP_SOURCE, ("g * g", "np.abs(g)"), "RMSprop, with |g| in place of g²"),
        (RMSPROP_SOURCE, ("(1 - b2) * g", "g"), "RMSprop, with no factor 1 − β on g²"),
        (RMSPROP_SOURCE, ("b2 * V + (1 - b2)", "(1 - b2) * V + b2"), "RMSprop, with β and 1 − β swapped"),
        (
            RMSPROP_SOURCE,
            ("b2 * V + (1 - b2)", "V + 1", "sqrt(V)", "sqrt(previous_V)"),
            "Adagrad, with the previous step's V",
        ),
        (RMSPROP_SOURCE, ("sqrt(V) + eps", "sqrt(lr + eps)"), "Adagrad, with lr in place of V under the root"),
        (
            RMSPROP_SOURCE,
            ("    w -= lr * g / (np.sqrt(V) + eps)", "    w -= m\n    m[:] = b1 * m - lr * g\n    w += 2 * m"),
            "NAG, with a lookahead to θ + v",
        ),
    ],
)
def test_identity_check_fails_and_names_mistake(source, replacements, expected_match):
    result = run_identity_check(make_rule_from_source(source, HYPERPARAMETERS, replacements))
    assert expected_match in (result.match or ""), result
    assert not result.passed
    assert result.match in result.detail


@pytest.mark.parametrize(
    ("source", "replacements", "expected_match"),
    [
        (ADAM_SOURCE, (), "Adam"),
        (ADAM_SOURCE, ("w -= lr * m_hat", "w *= 1 - lr * 0.01\n    w -= lr * m_hat"), "AdamW"),
        (
            ADAM_SOURCE,
            ("m_hat / (np.sqrt(V_hat) + eps)", "m_hat * np.sqrt(1 - b2**t) / (np.sqrt(V) + eps)"),
            "Adam, with eps added before V is corrected (as in TensorFlow 1)",
        ),
        (RMSPROP_SOURCE, (), "RMSprop"),
        (RMSPROP_SOURCE, ("V) + eps", "V + eps)"), "RMSprop, with eps inside the root (as in optax)"),
        (RMSPROP_SOURCE, ("b2 * V + (1 - b2)", "V + 1"), "Adagrad"),
        (RMSPROP_SOURCE, ("g / (np.sqrt(V) + eps)", "np.tanh(g)"), None),
    ],
)
def test_identity_check_passes_and_names_known_rule(source, replacements, expected_match):
    result = run_identity_check(make_rule_from_source(source, HYPERPARAMETERS, replacements))
    assert (result.passed, result.match) == (True, expected_match)


@given(st.floats(1e-4, 0.5), st.floats(0.5, 0.95), st.floats(0.96, 0.9999), st.floats(1e-10, 1e-4))
def test_identify_rule_infers_renamed_and_hardcoded_hyperparameters(lr, b1, b2, eps):
    replacements = (
        *("lr, b1, b2, eps, decay, t", "alpha, rho, t"),
        *("lr", "alpha"),
        *("b1", "rho"),
        *("b2", repr(b2)),
        *("eps", repr(eps)),
    )
    rule = make_rule_from_source(ADAM_SOURCE, {"alpha": lr, "rho": b1}, replacements)
    subject = RuleUnderTest.from_rule(rule, None, {})
    with np.errstate(all="ignore"):
        assert identify_rule(subject) == ("Adam", False)


def test_identity_check_passes_mistake_shared_by_reference():
    rule = make_rule_from_source(ADAM_SOURCE, HYPERPARAMETERS, ("m / (1 - b1**t), V / (1 - b2**t)", "m, V"))
    result = run_identity_check(rule, rule.kernel)
    assert result.passed
    assert "common mistake" in result.detail
