"""`minimize`: minimization of a scalar function with an optimizer or a line search."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import Array
from minigrad.autograd.grad_mode import inference_mode
from minigrad.autograd.gradients import value_and_grad
from minigrad.autograd.tensor import Tensor
from minigrad.optim.algorithms.lbfgs import LBFGS
from minigrad.optim.algorithms.sgd import SGD
from minigrad.optim.line_search import armijo, bracket, fibonacci, golden_section, parabolic
from minigrad.optim.optimizer import Optimizer
from minigrad.optim.registry import find_rule
from minigrad.optim.traits import get_base_class
from minigrad.validation import NON_NEGATIVE, check_integer, get_choice

type _Objective = Callable[[Tensor], Tensor]

# The keys are the valid values of `line_search`.
LINE_SEARCHES: dict[str, Callable[..., float]] = {
    "golden_section": golden_section,
    "fibonacci": fibonacci,
    "parabolic": parabolic,
    "armijo": armijo,
}
_LINE_SEARCH_FAILURE = "the line search found no lower point"


@dataclass
class MinimizeResult:
    """The result of `minimize`.

    Attributes:
        x: The final point, in the shape of `x0`.
        fun: The value of f at `x`.
        jac: The gradient of f at `x`.
        nit: The number of steps taken.
        success: Whether the norm of `jac` is at most `gtol`.
        overflowed: Whether the run stopped because the next step was not finite.
        message: The reason for stopping, and the final gradient norm.
        path: `x0` and the point after each step, of shape `(nit + 1, *x.shape)`.
        values: The value of f at each point of `path`.
    """

    x: Array
    fun: float
    jac: Array
    nit: int
    success: bool
    overflowed: bool
    message: str
    path: Array = field(repr=False)
    values: Array = field(repr=False)


class Point(NamedTuple):
    """A point with the value and the gradient of the objective there."""

    x: Array
    value: float
    grad: Array

    def is_finite(self) -> bool:
        """Return whether `x`, `value` and `grad` are all finite."""
        return bool(math.isfinite(self.value) and np.isfinite(self.x).all() and np.isfinite(self.grad).all())

    def compute_grad_norm(self) -> float:
        """Return the L2 norm of `grad`."""
        return Tensor.from_array(self.grad).norm().item()


def _evaluate_point(f: _Objective, x: Array) -> Point:
    return Point(np.asarray(x), *value_and_grad(f)(x))


@np.errstate(over="ignore", invalid="ignore")
def minimize(
    f: Callable[[Tensor], Tensor],
    x0: ArrayLike,
    optimizer: str | type[Optimizer] = "sgd",
    line_search: str | None = None,
    gtol: float = 1e-6,
    ftol: float | None = None,
    max_steps: int = 10_000,
    **hyperparameters: Any,
) -> MinimizeResult:
    """Minimize a scalar function of one tensor, in float64.

    The run stops when `gtol`, `ftol` or `max_steps` is reached, or when no finite step remains.

    Args:
        f: The objective, a function from a tensor to a scalar tensor.
        x0: The initial point, of any shape.
        optimizer: An optimizer class, or its case-insensitive name. With "lbfgs", each step is one L-BFGS iteration.
            An optimizer that averages its weights reports the average.
        line_search: "golden_section", "fibonacci", "parabolic" or "armijo". It replaces `lr`, and is valid only with
            "sgd". If neither is passed, "sgd" uses "armijo".
        gtol: Stop with success once the gradient norm is at most this. The gradient is that of `f` alone, without the
            optimizer's penalty or weight decay.
        ftol: Stop once a step changes `f` by less than this. That alone does not count as success, because the
            iterates may oscillate between points of equal value.
        max_steps: The maximum number of steps.
        **hyperparameters: The optimizer's hyperparameters, such as `lr`.

    Returns:
        The final point with its value and gradient, the reason for stopping, and every point visited.

    Raises:
        ValueError: If an argument is invalid, or `x0`, `f(x0)` or its gradient is not finite.
    """
    gtol = NON_NEGATIVE.check("gtol", gtol)
    max_steps = check_integer("max_steps", max_steps, 0)
    ftol = 0 if ftol is None else NON_NEGATIVE.check("ftol", ftol)
    point = _evaluate_point(f, Tensor(x0, dtype=np.float64).data)
    if not point.is_finite():
        raise ValueError(f"x0, f and its gradient must be finite at the start, got {point}")
    iterates, exhaustion_reason = _create_iterator(f, point, find_rule(optimizer), line_search, hyperparameters)

    path = [point.x]
    values = [point.value]
    stop_reason = None
    overflowed = False
    while stop_reason is None and point.compute_grad_norm() > gtol:
        if len(path) > max_steps:
            stop_reason = f"it reached max_steps={max_steps}"
            break
        next_point = next(iterates, None)
        if next_point is None:
            stop_reason = exhaustion_reason
        elif not next_point.is_finite():
            stop_reason = "the next step makes f or its gradient NaN or infinite; lower the learning rate"
            overflowed = True
        else:
            if abs(next_point.value - point.value) < ftol:
                stop_reason = f"f changed by less than ftol={ftol:g}"
            point = next_point
            path.append(point.x)
            values.append(point.value)

    grad_norm = point.compute_grad_norm()
    success = grad_norm <= gtol
    if success:
        message = f"Converged. The gradient's norm is {grad_norm:.3g}, within gtol={gtol:g}."
    else:
        message = f"Stopped, because {stop_reason}. The gradient's norm is {grad_norm:.3g}, above gtol={gtol:g}."
    return MinimizeResult(
        x=point.x,
        fun=point.value,
        jac=point.grad,
        nit=len(path) - 1,
        success=success,
        overflowed=overflowed,
        message=message,
        path=np.array(path),
        values=np.array(values),
    )


def _create_iterator(
    f: _Objective,
    initial_point: Point,
    optimizer_class: type[Optimizer],
    line_search: str | None,
    hyperparameters: dict[str, Any],
) -> tuple[Iterator[Point], str]:
    """Return an iterator over the points after `initial_point`, and the stop reason to report if it is exhausted."""
    if line_search is None and (optimizer_class is not SGD or "lr" in hyperparameters):
        x = Tensor(initial_point.x, requires_grad=True)
        optimizer = build_point_optimizer(optimizer_class, x, hyperparameters)
        iterates = _iterate_optimizer(f, initial_point, optimizer)
        if isinstance(optimizer, LBFGS):
            return iterates, _LINE_SEARCH_FAILURE
        return iterates, "the schedule's learning rate has reached zero"
    if optimizer_class is not SGD:
        raise ValueError(f"line_search is valid with optimizer='sgd' only, got {optimizer_class.__name__}")
    if hyperparameters:
        raise ValueError(
            f"a line search selects the step size, so it cannot use {', '.join(hyperparameters)}: "
            "pass lr, and no line_search"
        )
    search = get_choice("line_search", "armijo" if line_search is None else line_search, LINE_SEARCHES)
    return _iterate_steepest_descent(f, initial_point, search), _LINE_SEARCH_FAILURE


def build_point_optimizer(optimizer_class: type[Optimizer], x: Tensor, hyperparameters: dict[str, Any]) -> Optimizer:
    """Return an optimizer for the single parameter `x`.

    LBFGS defaults to one iteration per step and no tolerances, so that the caller sees each iterate and decides when to
    stop.
    """
    if issubclass(get_base_class(optimizer_class), LBFGS):
        hyperparameters = {"max_iter": 1, "max_eval": 26, "tolerance_grad": 0, "tolerance_change": 0} | hyperparameters
    return optimizer_class([x], **hyperparameters)


def _iterate_optimizer(f: _Objective, point: Point, optimizer: Optimizer) -> Iterator[Point]:
    (w,) = optimizer.parameters()

    def closure() -> float:
        # With NAG or weight averaging, the parameter differs from the reported iterate.
        parameter_point = point if np.array_equal(w.data, point.x) else _evaluate_point(f, w.data)
        w.grad = parameter_point.grad.copy()
        return parameter_point.value

    while optimizer.steps < optimizer.last_step:
        if optimizer.needs_closure:
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
        previous_x = point.x
        point = _evaluate_point(f, optimizer.iterates()[0])
        if isinstance(optimizer, LBFGS) and np.array_equal(point.x, previous_x):
            return
        yield point


def _iterate_steepest_descent(f: _Objective, point: Point, search: Callable[..., float]) -> Iterator[Point]:
    """Yield steepest descent iterates. Each search starts from the previous step size, and never modifies `point`."""
    # The first step size must be large enough to change x in floating point.
    step = max(0.5, 1e-8 * float(np.abs(point.x).max()) / point.compute_grad_norm())
    for step_index in itertools.count():
        phi = _build_line_function(f, point, is_gradient_verified=step_index > 0)
        trial_step = min(2 * step, 1e300)
        if search is armijo:
            step = armijo(phi, -float(np.vdot(point.grad, point.grad)), trial_step)
        else:
            a, b = bracket(phi, trial_step)
            step = search(phi, a, b, 1e-8 * b) if b > 1e-300 else 0.0
            if not phi(step) < 0:  # [a, b] had several minima, and the search converged to one above φ(0)
                step = armijo(phi, 0.0, trial_step)
        if step == 0:
            return
        point = _evaluate_point(f, point.x - step * point.grad)
        yield point


def _build_line_function(f: _Objective, origin: Point, is_gradient_verified: bool) -> Callable[[float], float]:
    """Return φ(η) = f(x − η·g) − f(x), with x and g from `origin`.

    Near a minimum, the change in f is lost to rounding long before the gradient is small. It is then estimated by the
    trapezoidal rule from the gradients at both ends, but only once a step has shown that −g is a descent direction.
    """
    noise_threshold = 1e-11 * abs(origin.value) if is_gradient_verified else 0

    def phi(step: float) -> float:
        x = origin.x - step * origin.grad
        if np.array_equal(x, origin.x):
            return 0.0
        with inference_mode():
            change = f(Tensor(x)).item() - origin.value
        if abs(change) < noise_threshold:
            estimate = float(np.vdot(x - origin.x, origin.grad + _evaluate_point(f, x).grad)) / 2
            return estimate if abs(estimate) < noise_threshold else change
        return change

    return phi
