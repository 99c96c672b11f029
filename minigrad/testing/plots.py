"""Plots of kernel timings."""

import math
from collections.abc import Sequence

from matplotlib.figure import Figure

from minigrad.display.formatting import escape_unprintable
from minigrad.display.plotting import NotebookFigure, get_color, style_axes
from minigrad.testing.benchmark import KernelSpeed


def plot_speeds(speeds: Sequence[KernelSpeed]) -> Figure:
    """Return a figure with one log-log subplot of time against size per kernel."""
    column_count = min(4, len(speeds))
    row_count = math.ceil(len(speeds) / column_count)
    figure = NotebookFigure(figsize=(max(6, 2.8 * column_count), 1.6 + 2.2 * row_count), layout="constrained")
    subplots = figure.subplots(row_count, column_count, sharex=True, sharey=True, squeeze=False).ravel()
    for axes, speed in zip(subplots, speeds, strict=False):
        sizes = [timing.size for timing in speed.timings]
        series: list[tuple[str, str, list[float | None]]] = [
            ("kernel", "-", [timing.kernel for timing in speed.timings]),
            ("NumPy reference", "--", [timing.reference for timing in speed.timings]),
            ("memory only", ":", [timing.memory for timing in speed.timings]),
        ]
        for index, (label, line_style, times) in enumerate(series):
            axes.loglog(
                sizes, [time or math.nan for time in times], line_style, marker=".", color=get_color(index), label=label
            )
        style_axes(axes, escape_unprintable(speed.name))
    for axes in subplots[len(speeds) :]:
        axes.set_visible(False)
    figure.legend(handles=list(subplots[0].lines), loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel("elements", fontsize=10)
    figure.supylabel("nanoseconds per element", fontsize=10)
    return figure
