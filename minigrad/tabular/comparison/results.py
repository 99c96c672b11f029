"""The result of `compare`, as a printed ranking and as a figure. Matplotlib is imported only for the figure."""

from __future__ import annotations  # `inspect.signature` could not evaluate `Figure` otherwise

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from minigrad.display.formatting import escape_unprintable, format_number, format_quantity, truncate_names
from minigrad.display.sections import Displayable, Section
from minigrad.io.files import FilePath

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass
class OptimizerResult:
    """The result of one optimizer in a `Comparison`. `minigrad compare --json` prints all of its attributes.

    Attributes:
        optimizer: The class name followed by any hyperparameters, such as "SGD, momentum=0.9". A repeated entry has a
            suffix such as " (2)".
        lr: The peak learning rate with the best validation score.
        mean: The mean of `scores`.
        spread: The sample standard deviation of `scores`.
        clearly_behind: Whether the test error differs significantly from that of the first-ranked optimizer.
        at_edge: Whether `lr` is the lowest or highest of `rates`. If so, increase the `rates` argument of `compare`.
        diverged: The number of seeds that diverged at `lr`.
        scores: The test accuracy or RMSE at `lr`, for each seed.
        rates: The learning rates that were evaluated, in ascending order.
        rate_scores: The validation score for each of `rates`, or None if that run diverged.
        curves: The validation loss after each epoch, for each seed.
    """

    optimizer: str
    lr: float
    mean: float
    spread: float
    clearly_behind: bool
    at_edge: bool
    diverged: int
    scores: list[float] = field(repr=False)
    rates: list[float] = field(repr=False)
    rate_scores: list[float | None] = field(repr=False)
    curves: list[list[float]] = field(repr=False)


@dataclass(repr=False)
class Comparison(Displayable):
    """A ranking of optimizers, returned by `compare`. Printing it shows the ranking and the conclusion.

    Attributes:
        ranking: One `OptimizerResult` per optimizer, best mean test score first.
        metric: "accuracy" for classification, or "RMSE" for regression.
        method: A description of the model and the data splits, preceded by any warnings about the table's rows.
    """

    ranking: list[OptimizerResult]
    metric: str
    method: str

    @property
    def winner(self) -> str | None:
        """The name of the first-ranked optimizer if all others are `clearly_behind`, or else None.

        It is also None if only one optimizer was evaluated.
        """
        best_result, *other_results = self.ranking
        if other_results and all(result.clearly_behind for result in other_results):
            return best_result.optimizer
        return None

    @property
    def verdict(self) -> str:
        """One sentence that names the winner, or states why there is none."""
        best_name, *tied_names = (
            escape_unprintable(result.optimizer) for result in self.ranking if not result.clearly_behind
        )
        if self.winner is not None:
            return f"{best_name} is the clear winner."
        if not tied_names:
            return f"There is no clear winner: {best_name} was the only optimizer."
        tied_text = " and ".join(tied_names) if len(tied_names) < 3 else f"{len(tied_names)} of the others"
        return f"There is no clear winner: {best_name}'s lead over {tied_text} could be chance."

    def build_sections(self) -> Iterator[Section]:
        """Yield the sections of the printed output: the ranking table and the conclusion."""
        rows = [
            (
                escape_unprintable(result.optimizer),
                format_number(result.lr),
                self._format_score(result),
                _format_flags(result),
            )
            for result in self.ranking
        ]
        yield Section("Ranking", self.method, ("Optimizer", "Best rate", f"Test {self.metric}", ""), rows)
        yield Section("Verdict", self.verdict)

    def figure(self) -> Figure:
        """Return a Matplotlib figure of the comparison.

        Its three panels show the learning curves at the best learning rate, the validation score against the learning
        rate, and the test score of each seed.
        """
        from minigrad.display.plotting import NotebookFigure

        figure = NotebookFigure(figsize=(11, 4.4), layout="constrained")
        curve_axes, lr_axes, score_axes = figure.subplots(1, 3, width_ratios=(4, 4, 2.4))
        _plot_learning_curves(curve_axes, self.ranking)
        _plot_lr_search(lr_axes, self.ranking, self.metric)
        _plot_test_scores(score_axes, self.ranking, self.metric)
        return figure

    def save(self, path: FilePath) -> None:
        """Write the result of `figure()` to a file.

        Args:
            path: The output file. Its suffix selects the format: `.png`, `.svg` or `.pdf`.
        """
        from minigrad.display.plotting import save_figure

        save_figure(self.figure(), path)

    def _format_score(self, result: OptimizerResult) -> str:
        if self.metric == "accuracy":
            return f"{result.mean:.2%} +- {result.spread:.2%}"
        return f"{format_quantity(result.mean, 4)} +- {format_quantity(result.spread, 2)}"


def _format_flags(result: OptimizerResult) -> str:
    flags = []
    if result.clearly_behind:
        flags.append("clearly behind")
    if result.at_edge:
        flags.append("best rate at the edge of the range")
    if result.diverged:
        flags.append(f"diverged in {result.diverged} of {len(result.scores)} seeds")
    return "; ".join(flags)


def _plot_learning_curves(axes: Axes, ranking: list[OptimizerResult]) -> None:
    from minigrad.display.plotting import get_color, mask_for_log_axis, style_axes

    for rank, result in enumerate(ranking):
        # Runs that diverged early have shorter curves, and are excluded from the median.
        epoch_count = max(map(len, result.curves), default=0)
        if epoch_count:
            complete_curves = [curve for curve in result.curves if len(curve) == epoch_count]
            median_losses = mask_for_log_axis(np.median(complete_curves, axis=0))
            axes.semilogy(range(1, epoch_count + 1), median_losses, color=get_color(rank))
    style_axes(axes, "Learning curves at the best learning rate", "epoch", "validation loss, median over seeds")


def _plot_lr_search(axes: Axes, ranking: list[OptimizerResult], metric: str) -> None:
    from minigrad.display.plotting import get_color, style_axes

    for rank, result in enumerate(ranking):
        scores = np.array(result.rate_scores, float)
        axes.semilogx(result.rates, scores, ".-", color=get_color(rank), linewidth=1)
        axes.plot(result.lr, scores[result.rates.index(result.lr)], "o", color=get_color(rank), mec="white", ms=9)

    # The y-axis limits ignore the worst 20% of the scores, which would otherwise dominate the scale.
    all_scores = [score for result in ranking for score in result.rate_scores if score is not None]
    if all_scores and np.ptp(all_scores) > 0:
        best_score, cutoff_score = np.quantile(all_scores, [1, 0.2] if metric == "accuracy" else [0, 0.8])
        score_range = best_score - cutoff_score
        if score_range:
            axes.set_ylim(*sorted([best_score + score_range / 10, cutoff_score - score_range / 5]))
    style_axes(axes, "Score by learning rate", "peak learning rate", f"validation {metric}")


def _plot_test_scores(axes: Axes, ranking: list[OptimizerResult], metric: str) -> None:
    from minigrad.display.plotting import escape_mathtext, get_color, style_axes

    for rank, result in enumerate(ranking):
        axes.plot(result.scores, [rank] * len(result.scores), "o", color=get_color(rank), alpha=0.45, ms=5)
        axes.plot(result.mean, rank, "|", color=get_color(rank), ms=16, mew=2.5)
    labels = list(
        map(escape_mathtext, truncate_names([escape_unprintable(result.optimizer) for result in ranking], 40))
    )
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    for rank, tick_label in enumerate(axes.get_yticklabels()):
        tick_label.set_color(get_color(rank))
    style_axes(axes, "Score per seed", f"test {metric}")
