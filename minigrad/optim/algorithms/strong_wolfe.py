"""The line search of L-BFGS: Nocedal and Wright, "Numerical Optimization", 2006, algorithms 3.5 and 3.6.

It finds a step size that satisfies the strong Wolfe conditions: sufficient decrease of f, and sufficient reduction of
the magnitude of its directional derivative. The safeguards are PyTorch's, so that both take the same steps.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from minigrad.arrays import Array

_SUFFICIENT_DECREASE_COEFFICIENT = 1e-4  # c₁
_CURVATURE_COEFFICIENT = 0.9  # c₂


class Trial(NamedTuple):
    """An evaluation of f at one step size along the search direction."""

    step: float
    value: float  # inf if f or its derivative is not finite
    derivative: float  # along the search direction
    grad: Array


def search_strong_wolfe(
    evaluate_step: Callable[[float], Trial], origin: Trial, step: float, max_retries: int, tol: float
) -> Trial:
    """Return the best trial of at most 1 + `max_retries` evaluations. Stop at a bracket narrower than `tol`."""

    def lacks_sufficient_decrease(trial: Trial) -> bool:
        return trial.value > origin.value + _SUFFICIENT_DECREASE_COEFFICIENT * trial.step * origin.derivative

    def satisfies_curvature_condition(trial: Trial) -> bool:
        return abs(trial.derivative) <= -_CURVATURE_COEFFICIENT * origin.derivative

    # Bracketing phase: increase the step size until the last two trials bracket a minimum.
    previous_trial = origin
    trial = evaluate_step(step)
    for retry_count in range(max_retries):
        has_overshot = lacks_sufficient_decrease(trial) or (retry_count > 1 and trial.value >= previous_trial.value)
        if not has_overshot and satisfies_curvature_condition(trial):
            return trial
        if has_overshot or trial.derivative >= 0:
            break
        min_step = trial.step + 0.01 * (trial.step - previous_trial.step)
        step = _minimize_cubic(previous_trial, trial, min_step, 10 * trial.step)
        previous_trial = trial
        trial = evaluate_step(step)
    else:
        return origin if origin.value <= trial.value else trial

    # Zoom phase: shrink the bracket, whose ends are ordered by their value of f.
    low, high = sorted([previous_trial, trial], key=lambda end: end.value)
    was_near_bound = False
    for _ in range(retry_count, max_retries):
        left, right = sorted([low.step, high.step])
        if right - left < tol:
            break
        step = _minimize_cubic(low, high, left, right)
        margin = 0.1 * (right - left)
        is_near_bound = min(right - step, step - left) < margin
        # Repeated trials next to a bound would barely shrink the bracket.
        if is_near_bound and (was_near_bound or not left < step < right):
            step = right - margin if right - step < step - left else left + margin
            is_near_bound = False
        was_near_bound = is_near_bound
        trial = evaluate_step(step)
        if lacks_sufficient_decrease(trial) or trial.value >= low.value:
            low, high = sorted([low, trial], key=lambda end: end.value)
        elif satisfies_curvature_condition(trial):
            return trial
        else:
            if trial.derivative * (high.step - low.step) >= 0:
                high = low
            low = trial
    return low


@np.errstate(all="ignore")
def _minimize_cubic(a: Trial, b: Trial, left: float, right: float) -> float:
    """Return the minimizer of the cubic that interpolates `a` and `b`, clipped to [left, right], or the midpoint."""
    a, b = sorted([a, b], key=lambda trial: trial.step)
    d1 = a.derivative + b.derivative - 3 * np.float64(a.value - b.value) / (a.step - b.step)
    d2 = np.sqrt(d1 * d1 - a.derivative * b.derivative)
    step = b.step - (b.step - a.step) * ((b.derivative + d2 - d1) / (b.derivative - a.derivative + 2 * d2))
    return (left + right) / 2 if np.isnan(step) else min(max(float(step), left), right)
