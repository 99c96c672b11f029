"""Rendering of a race as a static Matplotlib figure and as an HTML animation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from minigrad.arrays import Array
from minigrad.autograd.grad_mode import inference_mode
from minigrad.autograd.tensor import Tensor
from minigrad.display.formatting import format_quantity, truncate_names
from minigrad.display.html import HtmlPage, render_template
from minigrad.display.plotting import (
    NotebookFigure,
    encode_data_url,
    escape_mathtext,
    get_color,
    mask_for_log_axis,
    style_axes,
)
from minigrad.explain.surfaces import Surface
from minigrad.explain.trajectories import Run

_GRID_SIZE = 100
_CONTOUR_LEVEL_COUNT = 16
# The distance from the plot's edge to the marker of an out-of-bounds point, in axes coordinates.
_MARKER_MARGIN = 0.02


class Rectangle(NamedTuple):
    """A rectangle in SVG user units."""

    left: int
    top: int
    width: int
    height: int


_SVG_VIEW_BOX = Rectangle(0, 0, 700, 530)
_SVG_PLOT_AREA = Rectangle(84, 12, 596, 460)


class ContourGrid(NamedTuple):
    """The objective on a regular grid. Methods return axes coordinates, in which the grid spans [0, 1]."""

    xs: Array
    ys: Array
    values: Array  # shape (len(ys), len(xs))

    def normalize_path(self, run: Run) -> Array:
        """Return `run.path` in axes coordinates. Very distant points are scaled toward the center to stay drawable."""
        origin = np.array([self.xs[0], self.ys[0]])
        extent = np.array([np.ptp(self.xs), np.ptp(self.ys)])
        center_offsets = np.clip(run.path - origin, -1e100, 1e100) / extent - 0.5
        distances = np.abs(center_offsets).max(axis=1, keepdims=True)
        return 0.5 + center_offsets / np.maximum(1, distances / 100)

    def compute_polyline(self, run: Run) -> Array:
        """Return the line to draw. A diverged run ends at its first out-of-bounds point, so it cannot hide others."""
        points = self.normalize_path(run)
        outside_indices = np.flatnonzero(_is_out_of_bounds(points))
        return points[: outside_indices[0] + 1] if run.diverged and outside_indices.size else points

    def compute_marker_positions(self, run: Run) -> Array:
        """Return the marker position at every step. Out-of-bounds points are clipped to the nearest edge."""
        points = self.normalize_path(run)
        polyline = self.compute_polyline(run)
        if len(polyline) > 1 and run.diverged and _is_out_of_bounds(polyline)[-1]:
            # The marker of a diverged run stays where its line crosses the edge.
            last_in_bounds_point = polyline[-2]
            direction = polyline[-1] - last_in_bounds_point
            edge_distances = np.where(direction > 0, 1 - last_in_bounds_point, last_in_bounds_point)
            crossing_fraction = (edge_distances / (abs(direction) + 1e-300)).min()
            points[len(polyline) - 1 :] = last_in_bounds_point + crossing_fraction * direction
            return np.clip(points, _MARKER_MARGIN, 1 - _MARKER_MARGIN)
        clipped_points = np.clip(points, _MARKER_MARGIN, 1 - _MARKER_MARGIN)
        return np.where(_is_out_of_bounds(points)[:, None], clipped_points, points)


def _is_out_of_bounds(points: Array) -> Array:
    return np.abs(points - 0.5).max(axis=1) > 0.5


def _get_final_status(grid: ContourGrid, run: Run) -> str:
    if run.overflowed:
        return "overflowed"
    return "out of bounds" if _is_out_of_bounds(grid.normalize_path(run))[-1] else ""


@inference_mode()
def evaluate_grid(surface: Surface, runs: Sequence[Run]) -> ContourGrid:
    """Evaluate `surface.f` on a grid that covers `surface.bounds` or, if that is None, the runs."""
    lower_bounds, upper_bounds = _fit_bounds(runs) if surface.bounds is None else np.array(surface.bounds, float).T
    xs, ys = np.linspace(lower_bounds, upper_bounds, _GRID_SIZE).T
    return ContourGrid(xs, ys, np.array([[surface.f(Tensor([x, y])).item() for x in xs] for y in ys]))


def _fit_bounds(runs: Sequence[Run]) -> tuple[Array, Array]:
    """Return the lower and upper corners of a box around all paths, using only the start of a diverged run."""
    points = np.vstack([run.path[:1] if run.diverged else run.path for run in runs])
    minimum = points.min(axis=0)
    maximum = points.max(axis=0)
    extent = maximum - minimum
    margin = 0.15 * np.maximum(extent, extent.max() / 2)
    fallback_margin = np.maximum(1, 2.5 * np.abs(maximum))  # used if no optimizer moved
    margin = np.where(margin > 1e-9 * np.abs(maximum), margin, fallback_margin)
    return minimum - margin, maximum + margin


def plot_race(grid: ContourGrid, runs: Sequence[Run], title: str) -> Figure:
    """Plot the trajectories over the contours, next to the convergence curves."""
    figure = NotebookFigure(figsize=(10.5, 5 + 0.08 * len(runs)), layout="constrained")
    contour_axes, convergence_axes = figure.subplots(1, 2, width_ratios=(3, 2))
    x0 = runs[0].path[0]
    _draw_contours(contour_axes, grid, x0)
    contour_axes.annotate("start", tuple(x0), (-6, 8), textcoords="offset points", ha="center")
    style_axes(contour_axes, title, "x", "y")

    min_value = min(run.values[0] if run.diverged else run.values.min() for run in runs)
    transform = contour_axes.transAxes
    handles = []
    labels = []
    for index, run in enumerate(runs):
        style = {"color": get_color(index), "linestyle": ":" if run.diverged else "-", "linewidth": 1.3}
        polyline = grid.compute_polyline(run)
        handles += contour_axes.plot(*polyline.T, transform=transform, marker=".", markersize=3.5, **style)
        status = _get_final_status(grid, run)
        if run.diverged:
            marker = "X"
        elif status:
            marker = "D"
        else:
            marker = "o"
        x, y = grid.compute_marker_positions(run)[-1]
        contour_axes.plot(x, y, marker, transform=transform, color=get_color(index), mec="white", ms=9, zorder=4)
        labels.append(f"{run.label}: {status}" if status else run.label)
        convergence_axes.plot(mask_for_log_axis(run.values - min_value), **style)

    initial_gap = runs[0].values[0] - min_value
    if initial_gap > 0:
        y_min = max(convergence_axes.dataLim.y0, initial_gap * 1e-12) / 3
        convergence_axes.set(yscale="log", ylim=(y_min, initial_gap * 30))
    style_axes(convergence_axes, "f minus the lowest value reached", "step")
    figure.legend(
        handles,
        list(map(escape_mathtext, truncate_names(labels, 64))),
        loc="outside lower center",
        ncols=5 if max(map(len, labels)) < 22 else 2,
        frameon=False,
    )
    return figure


def render_animation(grid: ContourGrid, runs: Sequence[Run], title: str, summary: str) -> HtmlPage:
    """Render the animation. Tick labels are SVG text, not part of the image, so CSS can enlarge them on a phone."""
    width = _SVG_PLOT_AREA.width
    height = _SVG_PLOT_AREA.height
    background = Figure(figsize=(width / 100, height / 100))
    axes = background.add_axes((0, 0, 1, 1))
    _draw_contours(axes, grid, runs[0].path[0])
    axes.set_axis_off()

    def convert_to_svg(points: Array) -> list[tuple[float, float]]:
        return [(round(x * width, 1), round((1 - y) * height, 1)) for x, y in points.tolist()]

    trajectories = [
        {
            "label": run.label,
            "color": get_color(index),
            "diverged": run.diverged,
            "overflowed": run.overflowed,
            "points": convert_to_svg(grid.compute_polyline(run)),
            "markerPositions": convert_to_svg(grid.compute_marker_positions(run)),
            "outOfBounds": _is_out_of_bounds(grid.normalize_path(run)).astype(int).tolist(),
            "objectiveValues": [format_quantity(value) for value in run.values],
        }
        for index, run in enumerate(runs)
    ]
    html = render_template(
        "race.html",
        title=title,
        summary=summary,
        trajectories=trajectories,
        step_count=max(len(run.path) + run.overflowed for run in runs) - 1,
        background_url=encode_data_url(background),
        view_box=_SVG_VIEW_BOX,
        area=_SVG_PLOT_AREA,
        x_ticks=_compute_ticks(grid.xs),
        y_ticks=_compute_ticks(grid.ys),
        start_point=convert_to_svg(grid.normalize_path(runs[0]))[0],
    )
    return HtmlPage(html)


def _compute_ticks(coordinates: Array) -> dict[str, float]:
    """Map every tick label to its axes coordinate. Labels use the fewest digits, from 3, that keep them distinct."""
    minimum = coordinates[0]
    maximum = coordinates[-1]
    candidates = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(minimum, maximum)
    ticks = [tick for tick in candidates if minimum <= tick <= maximum]
    digits = 3
    while digits < 16 and len({f"{tick:.{digits}g}" for tick in ticks}) < len(ticks):
        digits += 1
    return {f"{tick + 0.0:.{digits}g}": round((tick - minimum) / np.ptp(coordinates), 4) for tick in ticks}


def _draw_contours(axes: Axes, grid: ContourGrid, x0: Array) -> None:
    values = np.ma.masked_invalid(grid.values)
    # Quantile levels work for any function. Squaring concentrates them near the minimum, where the runs differ.
    quantiles = np.linspace(0, 1, _CONTOUR_LEVEL_COUNT) ** 2
    levels = np.unique(np.quantile(values.compressed(), quantiles)) if values.count() else np.empty(0)
    if len(levels) > 2:
        fill_colors = [str(gray) for gray in np.linspace(1, 0.8, len(levels) - 1)]
        axes.contourf(grid.xs, grid.ys, values, levels, colors=fill_colors)
        axes.contour(grid.xs, grid.ys, values, levels[1:-1], colors="0.62", linewidths=0.5, linestyles="-")
    axes.plot(*x0, "ks", markersize=6, zorder=3)
    axes.set(xlim=grid.xs[[0, -1]], ylim=grid.ys[[0, -1]])
