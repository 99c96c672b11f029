"""Comparison of optimizer trajectories on a function of two variables."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from minigrad.arrays import as_numeric_array
from minigrad.autograd.tensor import Tensor
from minigrad.display.formatting import escape_unprintable, format_array_preview, format_quantity
from minigrad.display.html import HtmlPage
from minigrad.display.plotting import save_figure
from minigrad.display.sections import Displayable, Section
from minigrad.explain.race_plots import ContourGrid, evaluate_grid, plot_race, render_animation
from minigrad.explain.surfaces import SURFACES, Bounds, Surface
from minigrad.explain.trajectories import Run, run_optimizer
from minigrad.io.files import FilePath
from minigrad.optim.registry import HyperparametersOrLr, OptimizerOrName, parse_optimizer_list
from minigrad.validation import check_integer, get_choice

DEFAULT_OPTIMIZERS = ("SGD", "Momentum", "NAG", "RMSprop", "Adam")
MAX_STEPS = 10_000


@dataclass(repr=False, eq=False)
class Race(Displayable):
    """The result of `race`. It prints as a table and renders as an animation in Jupyter.

    Attributes:
        surface: The function, with the starting point, bounds and step count that were used.
        runs: One `Run` per optimizer, with `name`, `lr`, `tuned`, `diverged`, `overflowed`, `path` and `values`.
    """

    surface: Surface
    runs: list[Run]

    def build_sections(self) -> Iterator[Section]:
        """Yield the table of final values and points."""
        rows = [
            (
                run.label,
                "overflow" if run.overflowed else format_quantity(run.values[-1]),
                format_array_preview(run.path[-1]),
            )
            for run in self.runs
        ]
        yield Section(self.surface.title, self.summary, ("Optimizer", "Final f", "Final point"), rows)

    @property
    def summary(self) -> str:
        """A caption with the step count, the starting point and the optimizers whose learning rate was tuned."""
        text = f"{self.surface.steps} steps from {format_array_preview(self.runs[0].path[0])}."
        tuned_names = [run.name for run in self.runs if run.tuned]
        if not tuned_names:
            return text
        if len(tuned_names) == len(self.runs):
            subject = "Each learning rate"
        else:
            subject = f"The learning rate of {', '.join(tuned_names)}"
        return f"{text} {subject} is tuned to minimize f quickly without exceeding its initial value."

    def figure(self) -> Figure:
        """Plot the trajectories over the function's contours, next to the convergence curves.

        Returns:
            A Matplotlib figure. A run that ends outside the bounds is marked at the edge of the plot.
        """
        return plot_race(self._grid, self.runs, self.surface.title)

    def render_page(self) -> HtmlPage:
        """Render the race as an animation with a step slider.

        Returns:
            A self-contained HTML page.
        """
        return render_animation(self._grid, self.runs, self.surface.title, self.summary)

    def save(self, path: FilePath) -> None:
        """Write the animation or the figure to a file.

        Args:
            path: The output file. `.html` selects the animation, and `.png`, `.svg` or `.pdf` selects the figure.
        """
        if Path(path).suffix.lower() in (".html", ".htm"):
            self.render_page().save(path)
        else:
            save_figure(self.figure(), path)

    def _repr_html_(self) -> str:
        return self.render_page()._repr_html_()

    @cached_property
    def _grid(self) -> ContourGrid:
        return evaluate_grid(self.surface, self.runs)


def race(
    f: Callable[[Tensor], Tensor] | str,
    x0: ArrayLike | None = None,
    optimizers: Iterable[OptimizerOrName | tuple[OptimizerOrName, HyperparametersOrLr]]
    | Mapping[OptimizerOrName, HyperparametersOrLr] = DEFAULT_OPTIMIZERS,
    *,
    steps: int | None = None,
    bounds: Bounds | None = None,
    title: str | None = None,
) -> Race:
    """Run several optimizers on a function of two variables from the same starting point.

    An optimizer without a specified `lr` gets a tuned one, and its other hyperparameters keep their defaults. The
    search tries powers of ten and refines the best to an eighth of a decade. Among the runs that stay within the bounds
    and never exceed the initial value, it selects the lowest mean of `f`, with step t weighted by t³.

    A `ShapedRule` receives the point as a 1×2 matrix, because Muon on a vector is just AdamW. One LBFGS step includes
    all evaluations of its line search, and its learning rate is not tuned.

    Args:
        f: A function from a tensor of shape `(2,)` to a scalar. The built-in functions `"valley"`, `"saddle"`,
            `"rosenbrock"` and `"minima"` have their own defaults for `x0`, `steps` and `bounds`.
        x0: The starting point, as two numbers.
        optimizers: Optimizer names, optimizer classes or line searches. Each can be paired with its hyperparameters,
            as in `("sgd", {"lr": 0.1})`, or with just a learning rate. A mapping of such pairs is also accepted.
        steps: The number of steps, at most 10,000. The default for a user-defined function is 100.
        bounds: The plot range, as `((left, right), (bottom, top))`. By default it fits the trajectories.
        title: The plot title. The default is the function's name.

    Returns:
        The race, with one entry in `runs` per optimizer.

    Raises:
        ValueError: If `f` or an optimizer name is unknown, or `x0`, `steps`, `bounds` or a hyperparameter is invalid.
    """
    surface = Surface(f, getattr(f, "__name__", "f").strip("<>")) if callable(f) else get_choice("f", f, SURFACES)
    if x0 is None:
        x0 = surface.start
    start = None if x0 is None else as_numeric_array(x0, "x0").astype(np.float64)
    if start is None or start.shape != (2,):
        raise ValueError(f"x0 must be two numbers, because the plot is two-dimensional, got {x0!r}")
    steps = surface.steps if steps is None else check_integer("steps", steps, 1)
    if steps > MAX_STEPS:
        raise ValueError(f"steps must be at most {MAX_STEPS:,}, got {steps:,}")
    if bounds is not None:
        _validate_bounds(bounds)
    elif surface.bounds and all(lower < x < upper for x, (lower, upper) in zip(start, surface.bounds, strict=True)):
        bounds = surface.bounds

    surface = Surface(surface.f, escape_unprintable(title or surface.title), (start[0], start[1]), bounds, steps)
    runs = [
        run_optimizer(surface, method, hyperparameters) for method, hyperparameters in parse_optimizer_list(optimizers)
    ]
    return Race(surface, runs)


def _validate_bounds(bounds: Bounds) -> None:
    limits = as_numeric_array(bounds, "bounds").astype(np.float64)
    if limits.shape != (2, 2) or not np.isfinite(limits).all() or (limits[:, 0] >= limits[:, 1]).any():
        raise ValueError(f"bounds must be ((left, right), (bottom, top)), each finite and increasing, got {bounds!r}")
