"""Known update rules, with the variants of each that occur in libraries and tutorials.

Each `_compute_*_direction` function takes the gradient `g`, the mutable `state`, the hyperparameters `config`, the step
number `t` and the `flags` of the active variants. It returns the direction `d` of the update `w -= lr * d`. Each
hyperparameter is a column vector of candidate values, so one call evaluates all candidates.
"""

from collections.abc import Callable, Container, Mapping
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from minigrad.arrays import Array

type State = SimpleNamespace
type Config = SimpleNamespace
type Flags = Container[str]

STATE_NAMES = ("m", "V", "U", "a", "V_max")


class Variant(NamedTuple):
    """A modification of a rule: a mistake, a library's convention, or another published rule."""

    description: str  # follows "with" in the name of a match
    is_mistake: bool = True
    rule_name: str | None = None  # replaces the family's name in the name of a match


class RuleFamily(NamedTuple):
    """A base rule and its variants, which are keyed by the flags that `compute_direction` tests."""

    name: str
    compute_direction: Callable[[Array, State, Config, int, Flags], Array]
    hyperparameter_names: tuple[str, ...]
    variants: Mapping[str, Variant]


def _update_average(average: Array, value: Array, beta: Array, slot_name: str, flags: Flags) -> Array:
    average_weight = beta
    value_weight = 1 - beta
    if "swapped_weights" in flags or f"{slot_name}_swapped_weights" in flags:
        average_weight, value_weight = value_weight, average_weight
    weighted_value = value if f"{slot_name}_unweighted" in flags else value_weight * value
    state_factor = 0 if "stateless" in flags else 1
    return average_weight * average * state_factor + weighted_value


def _compute_square(g: Array, flags: Flags) -> Array:
    return np.abs(g) if "abs" in flags else g * g


def _compute_denominator(V: Array, eps: Array, flags: Flags) -> Array:
    if "no_sqrt" in flags:
        return V + eps
    if "eps_in_sqrt" in flags:
        return np.sqrt(V + eps)
    return np.sqrt(V) + eps


def _compute_sgd_direction(g: Array, state: State, config: Config, t: int, flags: Flags) -> Array:
    if "sign" in flags:
        return np.sign(g)
    if "lr_in_sqrt" in flags:
        return g / np.sqrt(abs(config.lr) + config.eps)
    return g


def _compute_momentum_direction(g: Array, state: State, config: Config, t: int, flags: Flags) -> Array:
    increment = (1 - config.beta1) * g if "average" in flags else g
    previous_m = state.m
    state.m = config.beta1 * state.m + increment
    if "undamped_lookahead" in flags:
        return 2 * state.m - previous_m
    if "stale_m" in flags:
        direction = previous_m
    elif "nesterov" in flags:
        direction = increment + config.beta1 * state.m
    else:
        direction = state.m
    if "sign" in flags:
        return np.sign(direction)
    return direction * abs(config.lr) if "lr_twice" in flags else direction


def _compute_lion_direction(g: Array, state: State, config: Config, t: int, flags: Flags) -> Array:
    previous_m = state.m
    state.m = config.beta2 * state.m + (1 - config.beta2) * g
    m = state.m if "m_updated_first" in flags else previous_m
    return np.sign(config.beta1 * m + (1 - config.beta1) * g)


def _compute_adagrad_direction(g: Array, state: State, config: Config, t: int, flags: Flags) -> Array:
    previous_V = state.V + (0.1 if "nonzero_initial_V" in flags and t == 1 else 0)
    state.V = previous_V + _compute_square(g, flags)
    V = previous_V if "stale_V" in flags else state.V
    return g / _compute_denominator(V, config.eps, flags)


def _compute_adadelta_direction(g: Array, state: State, config: Config, t: int, flags: Flags) -> Array:
    previous_V = state.V
    state.V = _update_average(state.V, g * g, config.beta2, "V", flags)
    V = previous_V if "stale_V" in flags else state.V
    direction = g * np.sqrt((state.U + config.eps) / (V + config.eps))
    state.U = _update_average(state.U, direction * direction, config.beta2, "U", flags)
    return direction


def _compute_rmsprop_direction(g: Array, state: State, config: Config, t: int, flags: Flags) -> Array:
    previous_V = state.V + (1 if "nonzero_initial_V" in flags and t == 1 else 0)
    state.V = _update_average(previous_V, _compute_square(g, flags), config.beta2, "V", flags)
    state.a = _update_average(state.a, g, config.beta2, "a", flags)
    V = previous_V if "stale_V" in flags else state.V
    if "centered" in flags:
        V = V - state.a**2
    if "bias_correction" in flags:
        V = V / (1 - config.beta2**t)
    momentum = config.beta1 if "momentum" in flags else 0
    state.m = momentum * state.m + g / _compute_denominator(V, config.eps, flags)
    return state.m


def _compute_bias_corrections(config: Config, t: int, flags: Flags) -> tuple[Array | float, Array | float]:
    """Return Adam's divisors `c1` and `c2`, for `m` and `V`."""
    if "t_plus_one" in flags:
        exponent = t + 1
    elif "no_exponent" in flags:
        exponent = 1
    else:
        exponent = t
    c1 = 1 - config.beta1**exponent
    c2 = 1 - config.beta2**exponent
    if "swapped_corrections" in flags:
        c1, c2 = c2, c1
    if "c1_for_V" in flags:
        c2 = c1
    if "uncorrected" in flags or "m_uncorrected" in flags:
        c1 = 1
    if "uncorrected" in flags or "V_uncorrected" in flags:
        c2 = 1
    if "inverted_corrections" in flags:
        return 1 / c1, 1 / c2
    if "c2_outside_sqrt" in flags:
        return c1, c2 * c2
    return c1, c2


def _compute_adam_direction(g: Array, state: State, config: Config, t: int, flags: Flags) -> Array:
    c1, c2 = _compute_bias_corrections(config, t, flags)
    previous_m = state.m
    previous_V = state.V
    state.m = _update_average(state.m, g, config.beta1, "m", flags)
    if "V_from_m" in flags:
        square = _compute_square(state.m, flags)
    elif "adabelief" in flags:
        square = _compute_square(g - state.m, flags)
    else:
        square = _compute_square(g, flags)
    state.V = _update_average(state.V, square, config.beta1 if "beta1_for_V" in flags else config.beta2, "V", flags)
    if "adabelief" in flags:
        state.V = state.V + config.eps

    m = (previous_m if "stale_m" in flags else state.m) / c1
    V = previous_V if "stale_V" in flags else state.V
    if "amsgrad" in flags:
        state.V_max = np.maximum(state.V_max, V)
        V = state.V_max
    elif "corrected_amsgrad" in flags:
        state.V_max = np.maximum(state.V_max, V / c2)
        V = state.V_max * c2
    if "nesterov" in flags:
        m = config.beta1 * state.m / (1 - config.beta1 ** (t + 1)) + (1 - config.beta1) * g / c1
    if "corrected_state" in flags:
        state.m = state.m / c1
        state.V = state.V / c2
    if "eps_before_correction" in flags:
        return m * np.sqrt(c2) / _compute_denominator(V, config.eps, flags)
    return m / _compute_denominator(V / c2, config.eps, flags)


def _compute_adamax_direction(g: Array, state: State, config: Config, t: int, flags: Flags) -> Array:
    state.m = _update_average(state.m, g, config.beta1, "m", flags)
    if "eps_outside_max" in flags:
        state.V = np.maximum(config.beta2 * state.V, np.abs(g))
        denominator = state.V + config.eps
    else:
        state.V = np.maximum(config.beta2 * state.V, np.abs(g) + config.eps)
        denominator = state.V
    c1 = 1 if "uncorrected" in flags else 1 - config.beta1**t
    return state.m / c1 / denominator


def _make_convention(description: str) -> Variant:
    return Variant(description, is_mistake=False)


def _make_named_variant(rule_name: str) -> Variant:
    return Variant("", is_mistake=False, rule_name=rule_name)


_STALE_M = {"stale_m": Variant("the previous step's m")}
_STALE_V = {"stale_V": Variant("the previous step's V, which excludes the current gradient")}
_DENOMINATOR_MISTAKES = {"no_sqrt": Variant("V in place of √V"), **_STALE_V, "abs": Variant("|g| in place of g² in V")}
_AVERAGING_MISTAKES = {
    "V_unweighted": Variant("no factor 1 − β on g² in V"),
    "swapped_weights": Variant("β and 1 − β swapped"),
    "stateless": Variant("state that does not persist between steps"),
}
_EPS_IN_SQRT = {"eps_in_sqrt": _make_convention("eps inside the root (as in optax)")}
_UNCORRECTED = {"uncorrected": Variant("no bias correction")}

# If several families or variants match, the first one is reported.
RULE_FAMILIES = (
    RuleFamily(
        "SGD",
        _compute_sgd_direction,
        ("eps",),
        {
            "sign": _make_named_variant("signSGD"),
            "lr_in_sqrt": Variant("lr in place of V under the root", rule_name="Adagrad"),
        },
    ),
    RuleFamily(
        "Momentum",
        _compute_momentum_direction,
        ("beta1",),
        {
            "nesterov": _make_named_variant("NAG"),
            "sign": _make_named_variant("Signum"),
            "average": _make_convention("a running mean in place of a sum"),
            "undamped_lookahead": Variant("a lookahead to θ + v in place of θ + γv", rule_name="NAG"),
            "lr_twice": Variant("lr applied twice"),
            **_STALE_M,
        },
    ),
    RuleFamily(
        "Lion", _compute_lion_direction, ("beta1", "beta2"), {"m_updated_first": Variant("m updated before the step")}
    ),
    RuleFamily(
        "Adagrad",
        _compute_adagrad_direction,
        ("eps",),
        {
            **_EPS_IN_SQRT,
            "nonzero_initial_V": _make_convention("V starting at 0.1 (as in TensorFlow 1 and optax)"),
            **_DENOMINATOR_MISTAKES,
        },
    ),
    RuleFamily(
        "Adadelta",
        _compute_adadelta_direction,
        ("beta2", "eps"),
        {**_STALE_V, "swapped_weights": _AVERAGING_MISTAKES["swapped_weights"]},
    ),
    RuleFamily(
        "RMSprop",
        _compute_rmsprop_direction,
        ("beta1", "beta2", "eps"),
        {
            **_EPS_IN_SQRT,
            "nonzero_initial_V": _make_convention("V starting at 1 (as in TensorFlow 1)"),
            "momentum": _make_convention("momentum"),
            "centered": _make_convention("a centered V"),
            "bias_correction": _make_convention("bias correction"),
            **_DENOMINATOR_MISTAKES,
            **_AVERAGING_MISTAKES,
        },
    ),
    RuleFamily(
        "Adam",
        _compute_adam_direction,
        ("beta1", "beta2", "eps"),
        {
            "eps_before_correction": _make_convention("eps added before V is corrected (as in TensorFlow 1)"),
            "amsgrad": _make_named_variant("AMSGrad"),
            "corrected_amsgrad": Variant(
                "the maximum taken after V is corrected (as in optax)", is_mistake=False, rule_name="AMSGrad"
            ),
            "nesterov": Variant("a constant momentum (as in optax)", is_mistake=False, rule_name="NAdam"),
            "adabelief": _make_named_variant("AdaBelief"),
            **_UNCORRECTED,
            "eps_in_sqrt": Variant("eps inside the root"),
            **_DENOMINATOR_MISTAKES,
            **_STALE_M,
            "V_uncorrected": Variant("no bias correction of V"),
            "m_uncorrected": Variant("no bias correction of m"),
            "t_plus_one": Variant("t one too high, as if it were counted from 0"),
            "no_exponent": Variant("1 − β in place of 1 − βᵗ"),
            "swapped_corrections": Variant("the two bias corrections swapped"),
            "c1_for_V": Variant("β₁ in V's bias correction"),
            "c2_outside_sqrt": Variant("V's bias correction outside the root"),
            "inverted_corrections": Variant("the bias corrections used as factors instead of divisors"),
            "corrected_state": Variant("the corrected m and V stored as its state"),
            "beta1_for_V": Variant("β₁ in V's running mean"),
            "V_from_m": Variant("m² in place of g² in V"),
            "m_unweighted": Variant("no factor 1 − β on g in m"),
            "m_swapped_weights": Variant("β₁ and 1 − β₁ swapped"),
            "V_swapped_weights": Variant("β₂ and 1 − β₂ swapped"),
            **_AVERAGING_MISTAKES,
        },
    ),
    RuleFamily(
        "Adamax",
        _compute_adamax_direction,
        ("beta1", "beta2", "eps"),
        {"eps_outside_max": _make_convention("eps added to V"), **_UNCORRECTED},
    ),
)
