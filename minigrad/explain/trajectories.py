"""The trajectory of one optimizer on a two-dimensional function, with learning rate tuning."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minigrad import optim
from minigrad.arrays import Array
from minigrad.autograd.tensor import Tensor
from minigrad.display.formatting import escape_unprintable, format_number
from minigrad.explain.surfaces import Surface
from minigrad.introspection import get_signature
from minigrad.optim.minimize import LINE_SEARCHES, minimize
from minigrad.optim.traits import get_base_class, get_traits

# Tuning evaluates lr = 10 ** exponent on this grid, extends the grid if the best value is at its end, and then refines
# the best exponent by these offsets.
_INITIAL_EXPONENTS = range(-6, 3)
_MAX_EXPONENT = 30
_REFINEMENT_OFFSETS = (1 / 2, 1 / 4, 1 / 8)


@dataclass(eq=False)
class Run:
    """The trajectory of one optimizer in a `Race`.

    Attributes:
        name: The name of the optimizer or line search.
        hyperparameters: The specified and tuned hyperparameters.
        tuned: Whether `race` selected the learning rate.
        diverged: Whether the run overflowed, or reached a new maximum of `f` in the last tenth of its steps.
        path: The starting point and the point after every step, with shape `(step_count + 1, 2)`.
        values: The value of `f` at every point of `path`.
        overflowed: Whether the step after the last point of `path` overflowed.
    """

    name: str
    hyperparameters: dict[str, Any]
    tuned: bool
    diverged: bool
    path: Array = field(repr=False)
    values: Array = field(repr=False)
    overflowed: bool = False

    @property
    def lr(self) -> Any:
        """The specified or tuned learning rate, or None if there is neither."""
        return self.hyperparameters.get("lr")

    @property
    def label(self) -> str:
        """The legend entry: the name, the hyperparameters, and whether the run diverged."""
        fields = [self.name]
        for name, value in self.hyperparameters.items():
            value_text = format_number(value, 3) if isinstance(value, float) else escape_unprintable(value)
            fields.append(f"{name}={value_text}")
        label = ", ".join(fields)
        return f"{label} (diverged)" if self.diverged else label


def run_optimizer(surface: Surface, method: Any, hyperparameters: Mapping[str, Any]) -> Run:
    """Minimize `surface.f` with an optimizer or a line search. An optimizer's `lr` is tuned unless it is specified."""
    algorithm: Any = method if method in LINE_SEARCHES.values() else optim.find_rule(method, LINE_SEARCHES)
    is_optimizer = isinstance(algorithm, type)
    method_arguments: dict[str, Any] = {"optimizer": algorithm} if is_optimizer else {"line_search": algorithm.__name__}
    # On a vector, Muon reduces to AdamW and SOAP to Adam, so a `ShapedRule` gets the point as a 1×2 matrix.
    uses_matrix = is_optimizer and issubclass(get_base_class(algorithm), optim.ShapedRule)
    x0 = np.array(surface.start).reshape((1, 2) if uses_matrix else (2,))

    def evaluate_objective(x: Tensor) -> Tensor:
        return surface.f(x[0] if uses_matrix else x)

    def run_trial(**tuned_values: Any) -> Run:
        result = minimize(
            evaluate_objective,
            x0,
            gtol=0,
            max_steps=surface.steps,
            **method_arguments,
            **tuned_values,
            **hyperparameters,
        )
        # Oscillation is not divergence: the maximum of f must be in the last tenth of the run.
        is_increasing = result.values.argmax() > 0.9 * result.nit and result.values.max() > result.values[0]
        return Run(
            name=escape_unprintable(algorithm.__name__),
            hyperparameters={**tuned_values, **hyperparameters},
            tuned=bool(tuned_values),
            diverged=result.overflowed or bool(is_increasing),
            path=result.path.reshape(-1, 2),
            values=result.values,
            overflowed=result.overflowed,
        )

    uses_line_search = not is_optimizer or get_traits(algorithm).uses_line_search
    if not uses_line_search and "lr" not in hyperparameters and "lr" in get_signature(algorithm).parameters:
        return _tune_lr(lambda exponent: run_trial(lr=float(format_number(10.0**exponent, 2))), surface)
    return run_trial()


def _tune_lr(run_with_exponent: Callable[[float], Run], surface: Surface) -> Run:
    runs: dict[float, Run] = {}

    def find_best_exponent(*new_exponents: float) -> float:
        for exponent in new_exponents:
            if exponent not in runs:
                runs[exponent] = run_with_exponent(exponent)
        return min(sorted(runs), key=lambda exponent: _compute_sort_key(runs[exponent], surface))

    best_exponent = find_best_exponent(*_INITIAL_EXPONENTS)
    while abs(best_exponent) < _MAX_EXPONENT and not {best_exponent - 1, best_exponent + 1} <= runs.keys():
        best_exponent = find_best_exponent(best_exponent - 1, best_exponent + 1)
    for offset in _REFINEMENT_OFFSETS:
        best_exponent = find_best_exponent(best_exponent - offset, best_exponent + offset)
    return runs[best_exponent]


@np.errstate(over="ignore")
def _compute_sort_key(run: Run, surface: Surface) -> tuple[bool, bool, float]:
    """Rank runs by the mean of f with step t weighted by t³, which rewards both speed and convergence.

    Runs that diverge, leave the bounds or exceed the initial value rank last, since any low mean is accidental.
    """
    if surface.bounds is None:
        x0 = run.path[0]
        radius = 1e4 * max(1, np.abs(x0).max())
        lower_bounds = x0 - radius
        upper_bounds = x0 + radius
    else:
        lower_bounds, upper_bounds = np.transpose(surface.bounds)
    is_out_of_bounds = ((run.path[1:] < lower_bounds) | (run.path[1:] > upper_bounds)).any()
    overshoots = is_out_of_bounds or run.values.max() > run.values[0]
    # A run that converged early repeats its last value.
    values = np.pad(run.values, (0, surface.steps + 1 - len(run.values)), "edge")
    return run.diverged, bool(overshoots), float(np.average(values, weights=np.arange(len(values)) ** 3))
