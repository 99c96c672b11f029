"""Lazily computed measurements of a model and its training run, shared by all checks and by the report."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np

from minigrad import nn
from minigrad.arrays import Array
from minigrad.autograd.grad_mode import enable_grad
from minigrad.autograd.gradients import compute_gradient_arrays
from minigrad.autograd.hooks import suspend_op_hooks
from minigrad.autograd.tape import tape
from minigrad.autograd.tensor import Tensor
from minigrad.explain.batches import Batch, DatasetBatch, Mode, Predictions, TapeBatch, find_layer_outputs
from minigrad.explain.diagnosis.baseline import compute_baseline_loss
from minigrad.explain.dry_run import dry_run
from minigrad.explain.graph import Graph, record_batch_graph
from minigrad.explain.layer_names import build_display_names
from minigrad.monitor.monitor import Monitor
from minigrad.monitor.step_snapshots import StepSnapshot
from minigrad.optim import Optimizer
from minigrad.snapshot import ModelWeights
from minigrad.train.data import ArrayDataset
from minigrad.train.history import History
from minigrad.train.objective import Objective

MAX_EVALUATION_ROWS = 2048
# A classification baseline needs this many rows outside the majority class, or a quarter of the rows if that is fewer.
_MIN_MINORITY_ROWS = 10


class Metrics(NamedTuple):
    """A loss, and the accuracy if the task is classification."""

    loss: float
    accuracy: float | None


@dataclass
class EvaluationSet:
    """Batches to evaluate a model on. `predictions` and `baseline` are cached at the weights of their first access."""

    batches: Sequence[Batch]

    @staticmethod
    def from_dataset(objective: Objective, dataset: ArrayDataset) -> EvaluationSet:
        """Sample up to `MAX_EVALUATION_ROWS` rows of `dataset` into one batch."""
        row_count = len(dataset.X)
        row_indices = np.random.default_rng(0).choice(row_count, min(row_count, MAX_EVALUATION_ROWS), replace=False)
        return EvaluationSet([DatasetBatch(objective, dataset, np.sort(row_indices))])

    def compute_loss(self, mode: Mode = "eval") -> float:
        """Return the mean loss of the batches, or inf if it is not finite."""
        mean_loss = sum(batch.compute_loss(mode).item() for batch in self.batches) / len(self.batches)
        return mean_loss if math.isfinite(mean_loss) else math.inf

    def compute_metrics(self, mode: Mode = "eval") -> Metrics:
        """Return the mean loss, which is inf if it is not finite, and the accuracy."""
        losses = [batch.compute_loss(mode) for batch in self.batches]
        predictions = self._concatenate_predictions(losses)
        mean_loss = sum(loss.item() for loss in losses) / len(losses)
        accuracy = None
        if predictions is not None and predictions.class_count:
            accuracy = float((predictions.predicted_labels == predictions.true_labels).mean())
        return Metrics(mean_loss if math.isfinite(mean_loss) else math.inf, accuracy)

    @cached_property
    def predictions(self) -> Predictions | None:
        """The predictions for all batches, or None if the task is not recognized."""
        return self._concatenate_predictions([batch.compute_loss("eval") for batch in self.batches])

    @cached_property
    def baseline(self) -> Metrics:
        """The metrics of the best constant prediction. The loss is NaN if undefined, as for single-class labels."""
        accuracy = None
        if self.predictions is not None and self.predictions.class_count:
            class_counts = np.bincount(self.predictions.true_labels)
            row_count = class_counts.sum()
            accuracy = class_counts.max() / row_count
            if row_count - class_counts.max() < min(_MIN_MINORITY_ROWS, row_count / 4):
                return Metrics(math.nan, accuracy)
        return Metrics(compute_baseline_loss([batch.compute_loss("eval") for batch in self.batches]), accuracy)

    def _concatenate_predictions(self, losses: list[Tensor]) -> Predictions | None:
        """Return None if a batch has no predictions, or if the batches differ in task or in row shape."""
        results = [batch.get_predictions(loss) for batch, loss in zip(self.batches, losses, strict=True)]
        chunks = [result for result in results if result is not None]
        signatures = {
            (chunk.task, chunk.inputs.shape[1:], chunk.outputs.shape[1:], chunk.targets.shape[1:]) for chunk in chunks
        }
        if len(chunks) < len(losses) or len(signatures) != 1:
            return None
        return Predictions(
            np.concatenate([chunk.inputs for chunk in chunks]),
            np.concatenate([chunk.outputs for chunk in chunks]),
            np.concatenate([chunk.targets for chunk in chunks]),
            chunks[0].task,
        )


class Evaluation(NamedTuple):
    """The training and validation metrics after `step` steps."""

    step: int
    training: Metrics
    validation: Metrics | None


@dataclass
class DiagnosisContext:
    """A model and the available records of its run. Access the measurements only inside `activate()`."""

    model: nn.Module
    optimizer: Optimizer | None
    objective: Objective | None = None  # None if the training data is unknown, as in a watched loop
    validation_set: EvaluationSet | None = None
    monitor: Monitor | None = None
    history: History | None = None
    feature_names: Sequence[str] | None = None
    final_weights: ModelWeights | None = None  # defaults to the weights at the first `activate()`
    skipped_checks_warning: str = ""

    @staticmethod
    def from_fit(objective: Objective, optimizer: Optimizer, history: History) -> DiagnosisContext:
        """Create the context of a `fit` run. Its monitor is used only if it observed this model and optimizer."""
        monitor = getattr(history, "monitor", None)
        if not (monitor and monitor.model is objective.model and monitor.optimizer is optimizer):
            monitor = None
        validation_set = None
        if objective.validation is not None:
            validation_set = EvaluationSet.from_dataset(objective, objective.validation)
        return DiagnosisContext(objective.model, optimizer, objective, validation_set, monitor, history)

    @contextmanager
    def activate(self) -> Iterator[Self]:
        """Load the run's final weights into the model, and restore all model and random state on exit."""
        monitored_parameters = self.monitor.parameters if self.monitor else ()
        current_weights = ModelWeights.copy_from(
            {*self.model.parameters(), *monitored_parameters}, self.model.modules()
        )
        with dry_run(self.model, self.optimizer), suspend_op_hooks(), enable_grad(), np.errstate(all="ignore"):
            try:
                self.final_weights = self.final_weights or current_weights
                self.final_weights.load()
                if self.monitor is not None and self.monitor.initial_weights is not None:
                    # A parameter that was trained may have been frozen since.
                    for parameter, initial_value in self.monitor.initial_weights.parameters.items():
                        parameter.requires_grad |= not np.array_equal(initial_value, parameter.data)
                yield self
            finally:
                current_weights.load()

    @contextmanager
    def use_weights(self, weights: ModelWeights | None = None) -> Iterator[None]:
        """Load `weights`, or the final weights if None, and reload the final weights on exit."""
        assert self.final_weights is not None
        try:
            (weights or self.final_weights).load()
            yield
        finally:
            self.final_weights.load()

    @property
    def step_count(self) -> int:
        """The number of steps in the run."""
        return max(self.monitor.steps if self.monitor else 0, self.history.steps if self.history else 0)

    @property
    def is_maximizing(self) -> bool:
        """Whether any parameter group has `maximize=True`."""
        return self.optimizer is not None and any(group["maximize"] for group in self.optimizer.param_groups)

    @property
    def has_optimizer_steps(self) -> bool:
        """Whether the monitor observed a call to `optimizer.step`, as opposed to only manual updates."""
        return self.monitor is not None and self.monitor.optimizer_step_count > 0

    @cached_property
    def layer_display_names(self) -> dict[str, str]:
        """The display name of every layer, by `state_dict` prefix."""
        return build_display_names(self.model)

    @cached_property
    def snapshot_batches(self) -> dict[StepSnapshot, Batch]:
        """The batch of every step snapshot, in step order. It is empty if an op on the tape cannot be replayed."""
        if self.monitor is None:
            return {}
        parameters = set(self.monitor.parameters)
        batches: dict[StepSnapshot, Batch] = {
            snapshot: TapeBatch(snapshot.losses, parameters) for snapshot in self.monitor.step_snapshots
        }
        if batches:
            try:
                next(reversed(batches.values())).compute_loss("train")
            except NotImplementedError:
                return {}
        return batches

    @cached_property
    def training_set(self) -> EvaluationSet:
        """A sample of the training data or, if that is unknown, the batches of the latest snapshots."""
        if self.objective is not None:
            return EvaluationSet.from_dataset(self.objective, self.objective.training)
        cumulative_rows = np.cumsum([count_batch_rows(snapshot) for snapshot in reversed(self.snapshot_batches)])
        batch_count = 1 + np.searchsorted(cumulative_rows, MAX_EVALUATION_ROWS // 2)
        return EvaluationSet(list(reversed(self.snapshot_batches.values()))[:batch_count])

    @cached_property
    def final_graphs(self) -> list[Graph]:
        """The graph of every batch in `training_set`, at the final weights."""
        return self._record_graphs(None)

    @cached_property
    def initial_graphs(self) -> list[Graph]:
        """The graph of every batch in `training_set`, at the initial weights if those were recorded."""
        if self.monitor is None or self.monitor.initial_weights is None:
            return self.final_graphs
        return self._record_graphs(self.monitor.initial_weights)

    @cached_property
    def final_evaluation(self) -> Evaluation:
        """The metrics at the final weights."""
        return self._evaluate_model(self.step_count)

    @cached_property
    def evaluations(self) -> list[Evaluation]:
        """The metrics at the initial weights and after every snapshot."""
        if self.monitor is None or self.monitor.initial_weights is None or not self.snapshot_batches:
            return []
        initial_step = next(iter(self.snapshot_batches)).step - 1
        checkpoints = [(initial_step, self.monitor.initial_weights)]
        checkpoints += [(snapshot.step, snapshot.weights_after) for snapshot in self.snapshot_batches]
        evaluations = []
        for step, weights in checkpoints:
            with self.use_weights(weights):
                evaluations.append(self._evaluate_model(step))
        return evaluations

    @cached_property
    def loss_scale(self) -> float:
        """The unit of the relative loss thresholds: the baseline loss, or else the initial loss, or else 1."""
        candidates = (self.training_set.baseline.loss, abs(self.initial_graphs[0].nodes[-1].value.item()))
        return next((candidate for candidate in candidates if 0 < candidate < math.inf), 1.0)

    def compute_gradient_and_update(self, snapshot: StepSnapshot, parameters: Sequence[Tensor]) -> tuple[Array, Array]:
        """Return the gradient and the weight change of one step, as float64 vectors over `parameters`."""
        with self.use_weights(snapshot.weights_before):
            gradients = compute_gradient_arrays(self.snapshot_batches[snapshot].compute_loss("train"), parameters)
        updates = [
            snapshot.weights_after.parameters[parameter] - snapshot.weights_before.parameters[parameter]
            for parameter in parameters
        ]
        return _flatten_arrays(gradients), _flatten_arrays(updates)

    def _record_graphs(self, weights: ModelWeights | None) -> list[Graph]:
        with self.use_weights(weights):
            return [
                record_batch_graph(self.model, partial(batch.compute_loss, "train_no_dropout"))
                for batch in self.training_set.batches
            ]

    def _evaluate_model(self, step: int) -> Evaluation:
        training_metrics = self.training_set.compute_metrics()
        validation_metrics = self.validation_set.compute_metrics() if self.validation_set else None
        return Evaluation(step, training_metrics, validation_metrics)


def count_batch_rows(snapshot: StepSnapshot) -> int:
    """Return the number of rows in a step's batches, from the shape of the last layer's outputs. It is at least 1."""
    row_count = 0
    for loss in snapshot.losses:
        layer_outputs = find_layer_outputs(tape(loss))
        if layer_outputs:
            last_output = layer_outputs[-1]
            row_count += last_output.shape[0] if last_output.ndim > 1 else 1
    return row_count or 1


def _flatten_arrays(arrays: Sequence[Array]) -> Array:
    return np.concatenate([array.ravel() for array in arrays], dtype=float)
