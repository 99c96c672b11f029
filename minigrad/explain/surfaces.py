"""The built-in two-dimensional test functions for `race`."""

from collections.abc import Callable
from typing import NamedTuple

from minigrad.autograd.tensor import Tensor

type Bounds = tuple[tuple[float, float], tuple[float, float]]  # ((x_min, x_max), (y_min, y_max))


class Surface(NamedTuple):
    """An objective function of two variables, with its default starting point, plot bounds and step count."""

    f: Callable[[Tensor], Tensor]
    title: str
    start: tuple[float, float] | None = None
    bounds: Bounds | None = None
    steps: int = 100


def evaluate_valley(point: Tensor) -> Tensor:
    """Evaluate an ill-conditioned quadratic, with condition number 50."""
    x, y = point
    return (x * x + 50 * y * y) / 2


def evaluate_saddle(point: Tensor) -> Tensor:
    """Evaluate a saddle function. The quartic term bounds it below, so that optimizers can be ranked by convergence."""
    x, y = point
    return (x * x - y * y) / 2 + y**4 / 4


def evaluate_rosenbrock(point: Tensor) -> Tensor:
    """Evaluate the Rosenbrock function, whose minimum is at (1, 1)."""
    x, y = point
    return 100 * (y - x * x) ** 2 + (1 - x) ** 2


def evaluate_himmelblau(point: Tensor) -> Tensor:
    """Evaluate Himmelblau's function, which has four global minima."""
    x, y = point
    return (x * x + y - 11) ** 2 + (x + y * y - 7) ** 2


SURFACES = {
    "valley": Surface(evaluate_valley, "A narrow valley", (-4, 1), ((-4.5, 2), (-1.6, 1.6)), 60),
    "saddle": Surface(evaluate_saddle, "A saddle", (-1.5, 0.001), ((-1.8, 1.3), (-1.5, 1.5)), 40),
    "rosenbrock": Surface(evaluate_rosenbrock, "Rosenbrock's curved valley", (-1.2, 1), ((-1.8, 1.8), (-0.8, 2)), 300),
    "minima": Surface(evaluate_himmelblau, "Himmelblau's four minima", (-0.2, -1.0), ((-5, 5), (-5, 5)), 60),
}
