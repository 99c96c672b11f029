"""Monitoring and diagnosis of a user-written training loop."""

from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from minigrad import nn
from minigrad.autograd.hooks import add_hook, remove_hook
from minigrad.display.html import HtmlPage
from minigrad.display.sections import Displayable, Section
from minigrad.explain.diagnosis.context import DiagnosisContext, EvaluationSet
from minigrad.explain.diagnosis.diagnose import run_checks
from minigrad.explain.diagnosis.findings import Diagnosis
from minigrad.explain.dry_run import dry_run
from minigrad.explain.html_report import build_report
from minigrad.explain.loss_inference import infer_loss_from_tape, infer_loss_from_targets
from minigrad.io.files import FilePath
from minigrad.monitor.monitor import Monitor
from minigrad.monitor.step_log import LayerHistory
from minigrad.optim import Optimizer
from minigrad.runtime.launch import raise_if_recording
from minigrad.snapshot import ModelWeights
from minigrad.train.data import ArrayDataset, parse_validation_data
from minigrad.train.objective import Loss, Objective


def watch(
    model: nn.Module,
    optimizer: Optimizer | None,
    *,
    loss: Loss | None = None,
    validation: tuple[ArrayLike, ArrayLike] | None = None,
) -> Watch:
    """Create a context manager that monitors the training loop in its `with` block and diagnoses problems.

    The loop can be eager, compiled, scanned or a call to `fit`. It can accumulate gradients, use a closure and train
    other models too. Its results are bitwise identical to those of an unwatched loop, and it is a few percent slower.

    The watch stores up to 32 step snapshots spread over the run, each with its weights and its tape. It stores fewer,
    down to 2, to stay within 128 MB, and only the first 8 backward passes of a step. The checks run on these snapshots
    when `findings` is read.

    Limits:

    - Only the `with` block's own thread and the steps of `optimizer` are observed.
    - The checks use the weights in the model, so call `optimizer.eval()` inside the block for a rule that averages.
    - With `maximize=True`, the learning rate and the final loss are not checked.
    - Running BatchNorm in training mode to refresh its statistics is reported as an evaluation in training mode.
      The mode of a user-defined layer is not checked.
    - At every measured step, a compiled function also runs eagerly in a dry run, so a `print` in it runs too.
      A function passed to `launch_numpy` does not.

    Args:
        model: The model that the loop trains.
        optimizer: The optimizer that the loop steps, or None if the loop updates the weights manually.
        loss: The validation loss, called as `loss(model(X), y)`. It is inferred if the loop uses a built-in loss or an
            equivalent expression. For any other loss, the validation data is ignored unless this is given.
        validation: `(X, y)` that the loop does not train on. It is needed to detect overfitting and shuffled labels.

    Returns:
        The watch, to be used as `with explain.watch(model, optimizer) as run:`.

    Raises:
        TypeError: If `model` is not a module with parameters, `optimizer` is not an instance, or `loss` is not
            callable.
        ValueError: If the model and the loss cannot be evaluated on `validation`.
    """
    if not isinstance(model, nn.Module) or not model.parameters():
        raise TypeError(f"model must be an nn.Module with parameters, got {model!r}")
    if not isinstance(optimizer, Optimizer | None):
        raise TypeError(f"optimizer must be an instance, such as optim.Adam(model.parameters()), got {optimizer!r}")
    if not (loss is None or callable(loss)):
        raise TypeError(f"loss must be a function, such as nn.mse_loss, got {loss!r}")
    validation_data = None if validation is None else parse_validation_data(validation, np.dtype(model.dtype))
    return Watch(model, optimizer, loss, validation_data)


class Watch(Displayable):
    """The monitor of a training loop, as returned by `watch`. Printing it shows the findings.

    It can be read during or after the loop. Entering it again with `with run:` monitors further steps. The findings
    then cover all steps, so create a new watch after fixing the loop.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer | None, loss: Loss | None, validation_data: ArrayDataset | None
    ) -> None:
        self._monitor = Monitor(model, optimizer)
        self._loss_function = loss
        self._validation_data = validation_data
        self._is_active = False
        self._final_weights: ModelWeights | None = None
        self._cached_findings: Diagnosis | None = None
        if validation_data is not None:
            # Evaluate once, so that incompatible validation data raises an error before training.
            with dry_run(model, optimizer):
                loss_function = loss or infer_loss_from_targets(model, validation_data)
                Objective(model, loss_function, validation_data, None).compute_mean_loss(validation_data)

    def __enter__(self) -> Self:
        raise_if_recording("it starts a watch; put `with explain.watch(...)` around the loop that calls the step")
        if self._is_active:
            raise RuntimeError("this watch is already active: its `with` blocks cannot be nested")
        self._monitor.bind_parameters()
        add_hook(self._monitor)
        self._is_active = True
        self._final_weights = None
        self._cached_findings = None
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        remove_hook(self._monitor)
        if exception_type is not None:
            # An exception between forward and backward must not be reported as an evaluation in training mode.
            self._monitor.mode_log.pending_forwards.clear()
        self._monitor.detect_manual_step()
        self._is_active = False
        self._final_weights = self._monitor.copy_weights()

    @property
    def steps(self) -> int:
        """The number of steps observed so far."""
        return self._monitor.steps

    @property
    def losses(self) -> dict[int, float]:
        """The mean training loss since the previous entry, keyed by step, for a subset of the steps."""
        return dict(self._monitor.loss_curve)

    @property
    def layers(self) -> dict[str, LayerHistory]:
        """The measurements of every layer, as in `history.layers` after `fit(monitor=True)`."""
        return self._monitor.layers

    @property
    def findings(self) -> Diagnosis:
        """The detected problems, with the most likely root cause first.

        Raises:
            RuntimeError: If the watch has never been entered.
        """
        if self._cached_findings is not None:
            return self._cached_findings
        with self._build_context().activate() as context:
            findings = run_checks(context)
        if not self._is_active:
            self._cached_findings = findings
        return findings

    def report(
        self,
        path: FilePath,
        *,
        class_names: Sequence[str] | None = None,
        feature_names: Sequence[str] | None = None,
        title: str = "Training report",
    ) -> HtmlPage:
        """Write the HTML report of the watched run, as `explain.report` does for `fit`.

        Args:
            path: The output file.
            class_names: One name per class.
            feature_names: One name per input column.
            title: The title of the report.

        Returns:
            The report. Its `html` attribute is the file's content.

        Raises:
            RuntimeError: If the watch has never been entered.
            ValueError: If a list of names has the wrong length.
        """
        page = build_report(self._build_context(), class_names, feature_names, title)
        page.save(path)
        return page

    def build_sections(self) -> Iterable[Section]:
        """Return the display sections of `findings`."""
        return self.findings.build_sections()

    def _build_context(self) -> DiagnosisContext:
        monitor = self._monitor
        if monitor.initial_weights is None:
            raise RuntimeError("this watch has not started: put `with explain.watch(...) as run:` around the loop")
        model = monitor.model
        context = DiagnosisContext(model, monitor.optimizer, monitor=monitor, final_weights=self._final_weights)
        dataset = self._validation_data
        if dataset is None:
            return context

        loss_function = self._loss_function
        if loss_function is None:
            with context.activate():
                if monitor.step_snapshots:
                    loss_function = infer_loss_from_tape(monitor.step_snapshots[-1].losses[0], model, dataset)
                else:
                    loss_function = infer_loss_from_targets(model, dataset)
        if loss_function is None:
            context.skipped_checks_warning = (
                "The validation data was not used: the loop's loss is not a built-in one, so pass loss=."
            )
        else:
            context.validation_set = EvaluationSet.from_dataset(Objective(model, loss_function, dataset, None), dataset)
        return context
