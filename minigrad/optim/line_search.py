"""Line searches: minimization of a function φ of one variable, such as the step size in φ(η) = f(x − η·∇f).

The three exact searches shrink an interval [a, b] that contains a single minimum until its width is `tol`. They differ
only in where they evaluate φ next. At a smooth minimum, rounding in φ limits their accuracy to about half of a float's
digits, whatever `tol` is. Every search treats a NaN or infinite value of φ as larger than any finite value.
"""

import math
from collections.abc import Callable

from minigrad.validation import FINITE, POSITIVE, Range

type ScalarFunction = Callable[[float], float]

# 1 − 0.618…, at full precision: with three digits, the evaluation points would drift from the golden ratio.
__all__ = ["armijo", "bracket", "fibonacci", "golden_section", "parabolic"]

_GOLDEN_FRACTION = (3 - math.sqrt(5)) / 2


def golden_section(phi: ScalarFunction, a: float, b: float, tol: float = 1e-8) -> float:
    """Minimize `phi` on [a, b] by golden-section search.

    Each iteration reuses one interior point, so one evaluation shrinks the interval to 0.618 of its width.

    Args:
        phi: A function with a single minimum in the interval.
        a: The lower bound.
        b: The upper bound.
        tol: The width of the final interval, greater than 0.

    Returns:
        The minimizer, to within `tol`.

    Raises:
        ValueError: If the interval or `tol` is invalid, or `phi` is not finite at any evaluated point.
    """
    interval = _SearchInterval(phi, a, b, tol)
    interval.initialize_at(_GOLDEN_FRACTION)
    while not interval.has_converged():
        interval.shrink_by_trial(_GOLDEN_FRACTION * interval.get_offset_to_far_bound())
    return interval.estimate_minimizer()


def fibonacci(phi: ScalarFunction, a: float, b: float, tol: float = 1e-8) -> float:
    """Minimize `phi` on [a, b] by Fibonacci search.

    It uses the fewest evaluations that guarantee `tol`: n, where Fₙ ≥ (b − a)/tol and F₀ = F₁ = 1.

    Args:
        phi: A function with a single minimum in the interval.
        a: The lower bound.
        b: The upper bound.
        tol: The width of the final interval, greater than 0.

    Returns:
        The minimizer, to within `tol`.

    Raises:
        ValueError: If the interval or `tol` is invalid, or `phi` is not finite at any evaluated point.
    """
    interval = _SearchInterval(phi, a, b, tol)
    F = [1, 1, 2]
    while F[-1] < min((b - a) / tol, 1e300):
        F.append(F[-1] + F[-2])
    interval.initialize_at(F[-3] / F[-1])
    for k in range(len(F) - 1, 2, -1):
        # The interior points are at Fₖ₋₂/Fₖ and Fₖ₋₁/Fₖ of the interval, so they are Fₖ₋₃/Fₖ apart.
        interval.shrink_by_trial(F[k - 3] / F[k - 1] * interval.get_offset_to_far_bound())
    # At k = 2 both interior points would be the midpoint, so offset the last one.
    interval.shrink_by_trial(0.1 * interval.get_offset_to_far_bound())
    return interval.estimate_minimizer()


def parabolic(phi: ScalarFunction, a: float, b: float, tol: float = 1e-8) -> float:
    """Minimize `phi` on [a, b] by Brent's method, which needs far fewer evaluations if `phi` is smooth.

    Each iteration evaluates the vertex of the parabola through the three best points, or takes a golden-section step.

    Args:
        phi: A function with a single minimum in the interval.
        a: The lower bound.
        b: The upper bound.
        tol: The width of the final interval, greater than 0.

    Returns:
        The minimizer, to within `tol`.

    Raises:
        ValueError: If the interval or `tol` is invalid, or `phi` is not finite at any evaluated point.
    """
    interval = _SearchInterval(phi, a, b, tol)
    interval.initialize_at(_GOLDEN_FRACTION)
    last_step_size = math.inf
    second_last_step_size = math.inf
    while not interval.has_converged():
        step = _compute_step_to_vertex(sorted(interval.evaluations)[:3])
        min_step_size = interval.get_resolution() / 3
        if abs(step) < min_step_size:  # x is at the vertex, so tighten the farther bound
            step = math.copysign(min_step_size, interval.get_offset_to_far_bound())
        # Parabolic steps that do not halve every two iterations, as at a kink, might never converge.
        if not (abs(step) < second_last_step_size / 2 and interval.a < interval.x + step < interval.b):
            step = _GOLDEN_FRACTION * interval.get_offset_to_far_bound()
        second_last_step_size = last_step_size
        last_step_size = abs(step)
        interval.shrink_by_trial(step)
    return interval.x


def armijo(phi: ScalarFunction, slope: float, step: float = 1.0, sufficient: float = 0.1) -> float:
    """Find a step size by backtracking: halve `step` until φ(step) < φ(0) + sufficient·step·slope.

    Args:
        phi: The objective as a function of the step size.
        slope: The derivative of `phi` at 0, which must be ≤ 0.
        step: The first step size to try, greater than 0.
        sufficient: The required fraction of the decrease that `slope` predicts, in (0, 1).

    Returns:
        The first of step, step/2, … that satisfies the condition, or 0 if none does.

    Raises:
        ValueError: If `slope`, `step` or `sufficient` is out of range.
    """
    slope = Range(-math.inf, 0, "[]").check("slope", slope)
    step = POSITIVE.check("step", step)
    sufficient = Range(0, 1, "()").check("sufficient", sufficient)
    initial_value = _evaluate_or_inf(phi, 0.0)
    while step > 0 and not _evaluate_or_inf(phi, step) < initial_value + sufficient * step * slope:
        step /= 2
    return step


def bracket(phi: ScalarFunction, step: float = 1.0) -> tuple[float, float]:
    """Find an interval that contains a minimum of `phi` at a positive argument, by halving or doubling `step`.

    Args:
        phi: The objective as a function of the step size.
        step: The first step size to try, greater than 0.

    Returns:
        The bounds (a, b), or (0, 0) if no step size decreases `phi`.

    Raises:
        ValueError: If `step` is not positive.
    """
    descent_step = armijo(phi, 0.0, step)
    if descent_step < step:
        return 0.0, 2 * descent_step
    a = 0.0
    value = _evaluate_or_inf(phi, step)
    while math.isfinite(4 * step):
        next_value = _evaluate_or_inf(phi, 2 * step)
        if next_value >= value:
            break
        a = step
        step = 2 * step
        value = next_value
    return a, 2 * step


class _SearchInterval:
    """An interval a ≤ x ≤ b, where x is the best point so far. Each trial point next to x tightens one bound."""

    def __init__(self, phi: ScalarFunction, a: float, b: float, tol: float) -> None:
        self.phi = phi
        self.tol = POSITIVE.check("tol", tol)
        self.a = FINITE.check("a", a)
        self.b = FINITE.check("b", b)
        if not 0 <= self.b - self.a < math.inf:
            raise ValueError(f"the interval requires a ≤ b and a finite width, got a={a!r} and b={b!r}")
        self.evaluations: list[tuple[float, float]] = []  # (φ(point), point)

    def initialize_at(self, fraction: float) -> None:
        """Set x to the point at `fraction` of the interval, or to another point if φ is not finite there."""
        self.x = self.a + fraction * (self.b - self.a)
        self.best_value = self._evaluate_point(self.x)
        if self.best_value == math.inf:
            self._find_finite_point()

    def shrink_by_trial(self, step: float) -> None:
        """Evaluate φ at x + step. The better of the two points becomes x, and the worse one a bound."""
        trial_point = self.x + step
        if trial_point == self.x:
            return
        value = self._evaluate_point(trial_point)
        new_bound = trial_point
        if value < self.best_value:
            new_bound = self.x
            self.x = trial_point
            self.best_value = value
        if new_bound < self.x:
            self.a = new_bound
        else:
            self.b = new_bound

    def get_offset_to_far_bound(self) -> float:
        """Return the signed distance from x to the farther of a and b."""
        return max(self.b - self.x, self.a - self.x, key=abs)

    def get_resolution(self) -> float:
        """Return `tol`, or the smallest width that floats near x can resolve if that is larger."""
        return max(self.tol, 8 * math.ulp(self.x))

    def has_converged(self) -> bool:
        """Return whether the width of the interval is within the resolution."""
        return self.b - self.a <= self.get_resolution()

    def estimate_minimizer(self) -> float:
        """Return the midpoint, or x if φ is not finite at a bound, since the midpoint may be outside its domain."""
        has_non_finite_bound = (math.inf, self.a) in self.evaluations or (math.inf, self.b) in self.evaluations
        return self.x if has_non_finite_bound else self.a + (self.b - self.a) / 2

    def _evaluate_point(self, point: float) -> float:
        value = _evaluate_or_inf(self.phi, point)
        self.evaluations.append((value, point))
        return value

    def _find_finite_point(self) -> None:
        """Move from x toward each bound alternately until φ is finite, and restrict the interval to that side."""
        initial_x = self.x
        fraction = 1.0
        while fraction * (self.b - self.a) > self.tol:
            fraction *= _GOLDEN_FRACTION
            for bound in (self.a, self.b):
                point = bound + fraction * (initial_x - bound)
                value = self._evaluate_point(point)
                if value < math.inf:
                    self.x = point
                    self.best_value = value
                    self.a, self.b = sorted((bound, bound + fraction / _GOLDEN_FRACTION * (initial_x - bound)))
                    return
        raise ValueError(f"phi is NaN or infinite at every evaluated point between a={self.a} and b={self.b}")


def _evaluate_or_inf(phi: ScalarFunction, point: float) -> float:
    value = float(phi(point))
    return value if math.isfinite(value) else math.inf


def _compute_step_to_vertex(evaluations: list[tuple[float, float]]) -> float:
    """Return the offset from the first of three points to the minimum of their parabola, or NaN if it has none."""
    if len({point for _, point in evaluations}) < 3:
        return math.nan
    (f0, x0), (f1, x1), (f2, x2) = evaluations
    slope1 = (f1 - f0) / (x1 - x0)
    slope2 = (f2 - f0) / (x2 - x0)
    curvature = (slope2 - slope1) / (x2 - x1)
    return (x1 - x0 - slope1 / curvature) / 2 if 0 < curvature < math.inf else math.nan
