"""One epoch of `fit`: shuffle, run the steps, validate, and append the results to the history."""

import copy
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd.hooks import step_hooks, use_hooks
from minigrad.autograd.tensor import as_tensor
from minigrad.interrupts import InterruptGuard
from minigrad.kernels.random import fill_permutation
from minigrad.monitor.monitor import Monitor
from minigrad.optim import Optimizer
from minigrad.optim.eval_weights import find_optimizers_with_eval_weights, suspend_eval_mode
from minigrad.runtime.launch import CompileError
from minigrad.train.data import plan_batches
from minigrad.train.divergence import DivergenceDetector
from minigrad.train.executors import CompiledExecutor, CompiledGradientExecutor, EagerExecutor
from minigrad.train.history import History
from minigrad.train.objective import Objective
from minigrad.train.process_group import ProcessGroup
from minigrad.train.rollback import RollbackPoint
from minigrad.train.user_code import find_user_code, has_user_methods

# Steps run in chunks of about this duration. Ctrl-C is handled, and progress is reported, between chunks.
TARGET_CHUNK_SECONDS = 0.05
MAX_CHUNK_STEPS = 4096
# The monitor measures each layer at about this many steps of a run.
MEASUREMENTS_PER_RUN = 200

type Metric = Callable[[Any, Any], float]
# Called with the number of completed epochs, which may be fractional.
type ProgressCallback = Callable[[float], None]


class EpochResult(NamedTuple):
    """The values that one epoch appends to the `History`."""

    loss: float
    val_loss: float | None
    lr: float
    metrics: dict[str, float]
    seconds: float


@dataclass
class Trainer:
    """The options and the mutable state of one call to `fit`."""

    objective: Objective
    optimizer: Optimizer
    history: History
    batch_size: int
    shuffle: bool
    seed: int
    clip_norm: float | None
    restores_best_weights: bool
    monitor: Monitor | None
    metrics: dict[str, Metric]
    process_group: ProcessGroup
    must_compile: bool  # If False, a user-defined update rule that cannot be recorded falls back to eager execution.

    def __post_init__(self) -> None:
        self.model = self.objective.model
        self.row_count = len(self.objective.training.X)
        self.row_order = np.arange(self.row_count, dtype=np.int64)
        self.best_weights: dict[str, Array] | None = None
        self.is_mid_epoch = False  # While True, `rollback_point` holds the last completed epoch.

    def prepare_epochs(self, total_epochs: int) -> None:
        """Build the batch plan and the executor for the current model and optimizer.

        This is called again after every callback, which may have changed either.
        """
        layers = self.model.train().modules()
        self.random_layers = [layer for layer in layers if layer.get_random_counters()]
        needs_multiple_rows = any(layer.uses_batch_statistics for layer in layers)
        self.batch_plan = plan_batches(self.row_count, self.batch_size, merge_single_row=needs_multiple_rows)
        self.steps_per_epoch = sum(batch_count for _, batch_count in self.batch_plan)
        self._check_schedule_length(total_epochs - len(self.history.loss))
        if self.monitor is not None:
            self._configure_monitor(self.monitor, total_epochs)
        self.steps_per_chunk = 1
        has_user_code = find_user_code(self.objective) is not None
        runs_user_code = has_user_code or has_user_methods(self.optimizer)
        self.rollback_point = RollbackPoint(self.objective, self.optimizer, runs_user_code)
        self.divergence_detector = DivergenceDetector(
            self.objective, self.optimizer, self.history, self.rollback_point, self.restores_best_weights
        )
        self.executor = self._build_executor(has_user_code)

    def train_epoch(self, interrupts: InterruptGuard, report_progress: ProgressCallback) -> EpochResult:
        """Train and validate one epoch. It is incomplete until the result is passed to `commit_epoch`."""
        self.rollback_point.save_state()
        self.is_mid_epoch = True
        self.optimizer.train()
        self._seed_epoch()
        start_time = self._read_training_clock()
        with nullcontext() if self.monitor is None else use_hooks(*step_hooks.get(), self.monitor):
            loss = self._run_steps(interrupts, report_progress)
        self.process_group.synchronize_buffers(self.model)
        seconds = self._read_training_clock() - start_time
        self.divergence_detector.check_arrays()
        self.load_eval_weights()
        val_loss = None
        if self.objective.validation is not None:
            val_loss = self.objective.compute_mean_loss(self.objective.validation)
            self.divergence_detector.check_loss("validation loss", val_loss)
        lr = self.optimizer.param_groups[0].get_lr(self.optimizer.steps)
        return EpochResult(loss, val_loss, lr, self._compute_metrics(), seconds)

    def commit_epoch(self, result: EpochResult) -> None:
        """Append `result` to the history, and copy the weights if this is the best epoch so far."""
        history = self.history
        # A resumed run may have had different metrics, so missing values are padded with NaN.
        for name in history.metrics | result.metrics:
            metric_values = history.metrics.setdefault(name, [math.nan] * len(history.loss))
            metric_values.append(result.metrics.get(name, math.nan))
        history.loss.append(result.loss)
        history.lr.append(result.lr)
        history.steps += self.steps_per_epoch
        history.seconds += result.seconds
        if result.val_loss is not None:
            history.val_loss.append(result.val_loss)
            if history.best_epoch is None or result.val_loss < history.val_loss[history.best_epoch - 1]:
                history.best_epoch = len(history.loss)
        if self.restores_best_weights and history.best_epoch == len(history.loss):
            external_parameters = self.rollback_point.external_parameters
            external_weights = {name: parameter.data.copy() for name, parameter in external_parameters.items()}
            self.best_weights = self.model.state_dict() | external_weights
        self.is_mid_epoch = False

    def load_eval_weights(self) -> None:
        """Call `optimizer.eval()` if it has evaluation weights. Any other optimizer stays ready for manual steps."""
        if find_optimizers_with_eval_weights(self.optimizer):
            self.optimizer.eval()

    def _configure_monitor(self, monitor: Monitor, total_epochs: int) -> None:
        # Measure at least once per epoch, because the run may stop long before `total_epochs`.
        measure_interval = total_epochs * self.steps_per_epoch // MEASUREMENTS_PER_RUN
        monitor.measure_interval = max(1, min(self.steps_per_epoch, measure_interval))
        monitor.steps = self.history.steps
        monitor.layers = self.history.layers
        monitor.final_step = self.history.steps + (total_epochs - len(self.history.loss)) * self.steps_per_epoch
        self.history.monitor = monitor
        monitor.bind_parameters()

    def _build_executor(self, has_user_code: bool) -> EagerExecutor:
        step = self.process_group.step_type(self.objective, self.optimizer, self.clip_norm)
        if not self.history.compiled:
            return EagerExecutor(step)
        batch_sizes = [batch_size for batch_size, _ in self.batch_plan]
        if not self.optimizer.compiles:
            return CompiledGradientExecutor(step, batch_sizes, has_user_code)
        try:
            with suspend_eval_mode(self.optimizer):
                return CompiledExecutor(step, batch_sizes, has_user_code)
        except CompileError as error:
            if self.must_compile:
                raise
            self.history.compiled = False
            self.history.eager_reason = f"in {self.optimizer.display_name}, {error.args[0]}"
            return EagerExecutor(step)

    def _check_schedule_length(self, remaining_epochs: int) -> None:
        completed_steps = self.optimizer.steps
        final_step = completed_steps + remaining_epochs * self.steps_per_epoch
        if final_step > self.optimizer.last_step:
            raise ValueError(
                f"the schedule's learning rate is zero after step {self.optimizer.last_step}, but this run would end "
                f"at step {final_step}: {completed_steps} completed steps, plus {remaining_epochs} epochs of "
                f"{self.steps_per_epoch} steps. Pass total_steps={final_step}, or train for fewer epochs."
            )

    def _seed_epoch(self) -> None:
        """Derive the dropout masks and the row order from `seed` and `model.epochs_trained` alone."""
        should_shuffle = self.shuffle and self.batch_size < self.row_count
        if should_shuffle or self.random_layers:
            rng = np.random.default_rng([self.seed, self.model.epochs_trained])
            rank = self.process_group.rank
            for layer in self.random_layers:
                layer.reseed(rng)
                if rank != 0:  # Each rank samples different masks.
                    counter = layer.get_random_counters()[0]
                    layer.reseed(np.random.default_rng([rank, int(counter[0])]))
            if should_shuffle:
                fill_permutation(self.row_order, np.uint64(rng.bit_generator.random_raw()))
        self.model.epochs_trained += 1

    def _run_steps(self, interrupts: InterruptGuard, report_progress: ProgressCallback) -> float:
        """Run all steps of the epoch in chunks, and return the mean loss over rows."""
        full_batch_size, _ = self.batch_plan[0]
        mean_loss = 0.0
        row_offset = 0
        for batch_size, remaining_steps in self.batch_plan:
            loss_sum = 0.0
            while remaining_steps:
                step_count = min(remaining_steps, self.steps_per_chunk)
                start_time = time.perf_counter()
                row_indices = self.row_order[row_offset : row_offset + step_count * batch_size]
                interrupts.enter_critical_section()
                loss_sum = self.executor.run_steps(row_indices.reshape(step_count, batch_size), loss_sum)
                interrupts.exit_critical_section()
                self.divergence_detector.check_loss("loss", loss_sum)
                if batch_size == full_batch_size:  # A shorter last batch would underestimate the time per step.
                    elapsed_seconds = max(time.perf_counter() - start_time, 1e-6)
                    target_step_count = int(step_count * TARGET_CHUNK_SECONDS / elapsed_seconds)
                    self.steps_per_chunk = max(1, min(target_step_count, MAX_CHUNK_STEPS))
                row_offset += step_count * batch_size
                remaining_steps -= step_count
                report_progress(len(self.history.loss) + row_offset / self.row_count)
            mean_loss += loss_sum * (batch_size / self.row_count)
        return mean_loss

    def _read_training_clock(self) -> float:
        """Return a timestamp in seconds that excludes the monitor's overhead."""
        overhead_seconds = 0 if self.monitor is None else self.monitor.overhead_seconds
        return time.perf_counter() - overhead_seconds

    def _compute_metrics(self) -> dict[str, float]:
        validation_data = self.objective.validation
        if not self.metrics or validation_data is None:
            return {}
        prediction = self.model.predict(validation_data.X)
        metric_values = {}
        for name, metric in self.metrics.items():
            # Pass copies, so that a metric that mutates its arguments cannot affect the next one.
            value = metric(copy.deepcopy(prediction), validation_data.y.copy())
            if np.shape(value) != () and getattr(value, "size", 0) != 1:
                raise ValueError(f"the metric {name!r} must return a scalar, got shape {np.shape(value)}")
            metric_values[name] = as_tensor(value, np.float64).item()
        return metric_values
