"""The per-epoch results of `fit`, and the error that carries them when training diverges."""

from dataclasses import dataclass, field
from typing import Any

from minigrad.monitor.monitor import Monitor
from minigrad.monitor.step_log import LayerHistory


class _MonitorSlot:
    """Stores `monitor` in a slot, outside `vars()` and pickles, because it references tapes and the model."""

    __slots__ = ("monitor",)
    monitor: Monitor


@dataclass
class History(_MonitorSlot):
    """The results of a call to `fit`. Each list has one entry per epoch.

    After a resume it covers the entire run. In a notebook it is displayed as learning curves. A pickled or copied
    history loses the step snapshots that `fit(monitor=True)` stores for `explain.report`.

    Attributes:
        loss: The mean training loss over rows, accumulated while the weights were changing.
        val_loss: The mean loss over the validation rows after the epoch. Empty without `validation`.
        lr: The first parameter group's learning rate at the last step of the epoch.
        compiled: Whether the steps ran compiled.
        eager_reason: Why the steps were not compiled, or None if they were.
        best_epoch: The epoch with the lowest `val_loss`, counted from 1, or None without `validation`.
        steps: The number of optimizer steps in the completed epochs.
        seconds: The duration of those steps, excluding recording, monitoring and validation. `==` ignores it.
        layers: With `monitor=True`, a `LayerHistory` for each layer name, with the lists `step`, `grad_norm`,
            `update_norm`, `weight_norm` and `effective_rate`. They include the steps of an epoch that diverged.
        metrics: For each name in the `metrics` of `fit`, its value on the validation rows after the epoch.
    """

    loss: list[float] = field(default_factory=list)
    val_loss: list[float] = field(default_factory=list)
    lr: list[float] = field(default_factory=list)
    compiled: bool = False
    eager_reason: str | None = None
    best_epoch: int | None = None
    steps: int = 0
    seconds: float = field(default=0.0, compare=False)
    layers: dict[str, LayerHistory] = field(default_factory=dict, repr=False)
    metrics: dict[str, list[float]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def _repr_html_(self) -> str:
        from minigrad.display import (
            curves,
            html,  # Imported lazily, because Matplotlib is slow to load.
        )

        execution_mode = "compiled" if self.compiled else "eager"
        summary = f"{len(self.loss):,} epochs and {self.steps:,} steps, {execution_mode}."
        if self.loss:
            summary += f" The last training loss is {self.loss[-1]:.3g}."
        return html.render_template(
            "history.html", summary=summary, charts=map(curves.render_chart, curves.plot_history(self))
        )


class DivergenceError(ArithmeticError):
    """Raised by `fit` when a loss or a weight is no longer finite, or when the optimizer's state overflows.

    For example, a float32 gradient of 1.8e19 overflows Adam's mean squared gradient, after which that weight would
    never change again. The model and the optimizer are restored to the last completed epoch. With `patience`, the
    model has the weights of the best epoch.

    Attributes:
        history: The `History` of the epochs that completed before the divergence.
        symptom: The start of the message, which names the epoch and the value that diverged, without any advice.
    """

    def __init__(self, message: str, history: History, symptom: str = "") -> None:
        super().__init__(message, history)  # Unpickling passes `args` to the constructor, so it needs both.
        self.history = history
        self.symptom = symptom or message

    def __str__(self) -> str:
        return str(self.args[0])
