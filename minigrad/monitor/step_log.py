"""The data that a monitor records about training steps.

Most steps record only the loss. A few *measured* steps also record each layer's norms, and store the weights and the
tape, from which `explain` later computes everything else.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minigrad import nn
from minigrad.arrays import Array
from minigrad.autograd.gradients import compute_gradient_arrays
from minigrad.autograd.hooks import suspend_step_hooks
from minigrad.autograd.tape import tape
from minigrad.autograd.tensor import Tensor, get_array
from minigrad.kernels import global_norm
from minigrad.monitor.mode_log import ModeLog
from minigrad.monitor.step_snapshots import StepSnapshot, StepSnapshotList
from minigrad.optim import Optimizer
from minigrad.snapshot import ModelWeights

# A step counts in `discarded_grad_step_count` if at least this many earlier gradients were computed and then cleared.
_MIN_DISCARDED_PASSES = 3


@dataclass
class LayerHistory:
    """The norms of one layer at the measured steps of a run.

    Each list has one entry per measured step. Each norm is the L2 norm over all trainable parameters of the layer.

    Attributes:
        step: The step number within the run, counted from 1.
        grad_norm: The norm of the gradient that the optimizer received, after any clipping.
        update_norm: The norm of the change in the weights.
        weight_norm: The norm of the weights before the update.
    """

    step: list[int] = field(default_factory=list)
    grad_norm: list[float] = field(default_factory=list)
    update_norm: list[float] = field(default_factory=list)
    weight_norm: list[float] = field(default_factory=list)

    @property
    def effective_rate(self) -> list[float]:
        """`update_norm / grad_norm`: the learning rate at which SGD would move as far. NaN for a zero gradient."""
        return [
            update_norm / grad_norm if grad_norm else math.nan
            for update_norm, grad_norm in zip(self.update_norm, self.grad_norm, strict=True)
        ]


@dataclass(eq=False)
class _Measurement:
    """The data of a measured step, collected from its first backward pass until the weights are updated."""

    weights_before: ModelWeights
    learning_rates: list[float]
    stale_grad_parameters: set[Tensor]  # Parameters that began the step with a nonzero `.grad`.
    discarded_pass_count: int  # Earlier backward passes in this step whose gradients were cleared.
    losses: list[Tensor] = field(default_factory=list)
    grad_norms: dict[str, float] = field(default_factory=dict)
    step: int = 0


class StepLog:
    """Schedules and stores the measurements of a run. Its subclass `Monitor` detects the step boundaries.

    Attributes:
        measure_interval: If set, `layers` records the first step and then every `measure_interval`-th step.
        final_step: The last step of the run, which is always measured, or 0 if it is unknown.
        steps: The number of completed steps.
        initial_weights: The weights before the first step, or None before `bind_parameters`.
        stale_grad_counts: Per parameter, the number of measured steps that began with an earlier step's gradient.
        missing_grad_counts: Per parameter, the number of measured steps with no gradient at the update.
        discarded_grad_step_count: The number of measured steps that computed and then cleared several gradients.
        has_reached_model: Whether any inspected backward pass reached a parameter of the model.
        has_truncated_step: Whether any step had more backward passes than were stored.
        is_finite: Whether the losses of the last measured step were finite.
        overhead_seconds: The time spent on measurements.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        self.model = model
        self.optimizer = optimizer
        self.measure_interval: int | None = None
        self.final_step = 0

        self.steps = 0
        self.measured_step_count = 0
        self.initial_weights: ModelWeights | None = None
        self.layers: dict[str, LayerHistory] = {}
        self.step_snapshots = StepSnapshotList()
        self.mode_log = ModeLog(model)
        self.stale_grad_counts = Counter[Tensor]()
        self.missing_grad_counts = Counter[Tensor]()
        self.discarded_grad_step_count = 0
        self.has_reached_model = False
        self.has_truncated_step = False
        self.is_finite = True
        self.overhead_seconds = 0.0

        self._next_measured_step = 1
        self._interval_scale = 3
        self._active_measurement: _Measurement | None = None  # Its step is in progress.
        self._uncommitted_measurement: _Measurement | None = None  # Its step has ended, but is not yet stored.
        self._loss_points: list[tuple[int, float]] = []
        self._interval_loss_sum = 0.0  # Since the last entry of `_loss_points`.
        self._interval_step_count = 0
        self._is_loss_additive = True  # Whether a step's loss is the sum over all of its backward passes.

    def bind_parameters(self) -> None:
        """Collect the current parameters and buffers of the model and the optimizer. Call it before any step."""
        self.parameter_names = {parameter: name for name, parameter in self.model.named_parameters()}
        optimizer_parameters = self.optimizer.parameters() if self.optimizer else []
        self.parameters = list(dict.fromkeys([*self.parameter_names, *optimizer_parameters]))
        self._modules_with_buffers = [module for module in self.model.modules() if module._buffer_names]
        self._parameters_by_layer: dict[str, list[Tensor]] = {}
        for parameter, name in self.parameter_names.items():
            self._parameters_by_layer.setdefault(get_layer_name(name), []).append(parameter)
        if self.initial_weights is None:
            self.initial_weights = self.copy_weights()
        self._next_measured_step = min(max(self._next_measured_step, self.steps + 1), self._choose_next_measured_step())

    def copy_weights(self) -> ModelWeights:
        """Return a copy of the current parameters and buffers."""
        return ModelWeights.copy_from(self.parameters, self._modules_with_buffers)

    @property
    def loss_curve(self) -> list[tuple[int, float]]:
        """Pairs of a step number and the mean loss since the previous pair."""
        points = list(self._loss_points)
        if self._interval_step_count:
            points.append((self.steps, self._interval_loss_sum / self._interval_step_count))
        return points

    def _inspect_backward(self, loss: Tensor, accumulates_grad: bool) -> None:
        """Add `loss` to the active measurement, just before its backward pass in a step that is due for one."""
        start_time = time.perf_counter()
        tape_tensors = tape(loss)
        if self.parameter_names.keys().isdisjoint(tape_tensors):  # The loss belongs to another model.
            self._is_loss_additive = False
            return
        self.has_reached_model = True
        parameters_with_grad = set()
        if accumulates_grad:
            parameters_with_grad = {
                parameter
                for parameter in self.parameters
                if parameter._grad is not None and np.count_nonzero(parameter._grad)
            }
        measurement = self._active_measurement
        if measurement is not None and (parameters_with_grad or not accumulates_grad):
            measurement.stale_grad_parameters &= parameters_with_grad
        else:
            measurement = self._start_measurement(tape_tensors, parameters_with_grad)
        measurement.losses.append(loss)
        self.overhead_seconds += time.perf_counter() - start_time

    def _start_measurement(self, tape_tensors: Iterable[Tensor], stale_grad_parameters: set[Tensor]) -> _Measurement:
        discarded_pass_count = 0
        if self._active_measurement is not None:  # The gradients of an earlier pass in this step were cleared.
            self._is_loss_additive = False
            discarded_pass_count = self._active_measurement.discarded_pass_count
            # If another model is on the tape, as a GAN's discriminator is, the earlier pass may have trained that one.
            if all(
                tensor in self.parameter_names
                for tensor in tape_tensors
                if isinstance(tensor, nn.Parameter) and tensor.requires_grad
            ):
                discarded_pass_count += 1
        weights = self.copy_weights()
        groups = self.optimizer.param_groups if self.optimizer else []
        learning_rates = [group.get_lr(group.steps.value + 1) for group in groups]
        self._active_measurement = _Measurement(weights, learning_rates, stale_grad_parameters, discarded_pass_count)
        if self.steps == 0:  # The loop may have initialized the weights after `bind_parameters`.
            self.initial_weights = weights
        return self._active_measurement

    def _end_interval(self, step_count: int, has_gradients: bool) -> None:
        """Add a point to the loss curve after `step_count` steps that included `_next_measured_step`."""
        start_time = time.perf_counter()
        if self._active_measurement is not None and step_count == 1:
            self._measure_gradients(self._active_measurement, has_gradients)
        self._loss_points = self.loss_curve
        self._interval_loss_sum = 0.0
        self._interval_step_count = 0
        self._active_measurement = None
        self._next_measured_step = self._choose_next_measured_step()
        self.overhead_seconds += time.perf_counter() - start_time

    def _measure_gradients(self, measurement: _Measurement, has_gradients: bool) -> None:
        if not self._is_loss_additive:
            self._interval_loss_sum = sum(get_array(loss).item() for loss in measurement.losses)
            self._interval_step_count = 1
        grads = self._collect_gradients(measurement.losses, has_gradients)
        for layer_name, parameters in self._parameters_by_layer.items():
            layer_grads = [grads[parameter] for parameter in parameters if parameter in grads]
            if layer_grads:
                measurement.grad_norms[layer_name] = compute_global_norm(layer_grads)
            if not measurement.grad_norms.get(layer_name):
                self.missing_grad_counts.update(parameters)
            elif len(layer_grads) < len(parameters):
                self.missing_grad_counts.update([parameter for parameter in parameters if parameter not in grads])
        if measurement.stale_grad_parameters:
            self.stale_grad_counts.update(measurement.stale_grad_parameters & grads.keys())
        if measurement.discarded_pass_count >= _MIN_DISCARDED_PASSES:
            self.discarded_grad_step_count += 1
        measurement.step = self.steps
        self.measured_step_count += 1
        self._uncommitted_measurement = measurement
        self.mode_log.record_measured_step(self.steps)

    def _collect_gradients(self, losses: list[Tensor], has_gradients: bool) -> dict[Tensor, Array]:
        """Return the step's gradients: from `.grad` if `has_gradients`, and otherwise recomputed from `losses`."""
        if has_gradients and self.optimizer is not None:
            parameters = self.optimizer.parameters()
            return {parameter: parameter._grad for parameter in parameters if parameter._grad is not None}
        parameters = [parameter for parameter in self.parameters if parameter.requires_grad]
        with suspend_step_hooks():
            grads_per_loss = [compute_gradient_arrays(loss, parameters) for loss in losses]
        summed_grads: Iterable[Any] = map(sum, zip(*grads_per_loss, strict=True))
        return dict(zip(parameters, summed_grads, strict=True))

    @np.errstate(all="ignore")  # The run may be diverging.
    def _commit_measurement(self, measurement: _Measurement) -> None:
        """Store `measurement`, now that the parameters hold the weights after its step."""
        self._uncommitted_measurement = None
        if measurement.step != self.steps:  # One call ran several steps, so these weights are from a later one.
            return
        start_time = time.perf_counter()
        snapshot = StepSnapshot(
            self.steps, measurement.weights_before, self.copy_weights(), measurement.losses, measurement.learning_rates
        )
        if (self.steps - 1) % (self.measure_interval or 1) == 0:
            self._append_layer_norms(snapshot, measurement.grad_norms)
        if self.is_finite:  # Steps after the first overflow give no further information.
            self.step_snapshots.add_snapshot(snapshot)
        self.is_finite = all(math.isfinite(get_array(loss).item()) for loss in snapshot.losses)
        self.overhead_seconds += time.perf_counter() - start_time

    def _append_layer_norms(self, snapshot: StepSnapshot, grad_norms: dict[str, float]) -> None:
        old_weights = snapshot.weights_before.parameters
        new_weights = snapshot.weights_after.parameters
        for layer_name, grad_norm in grad_norms.items():
            if layer_name not in self.layers:
                self.layers[layer_name] = LayerHistory()
            layer = self.layers[layer_name]
            parameters = [parameter for parameter in self._parameters_by_layer[layer_name] if parameter.requires_grad]
            updates = [new_weights[parameter] - old_weights[parameter] for parameter in parameters]
            layer.step.append(snapshot.step)
            layer.grad_norm.append(grad_norm)
            layer.update_norm.append(compute_global_norm(updates))
            layer.weight_norm.append(compute_global_norm([old_weights[parameter] for parameter in parameters]))

    def _choose_next_measured_step(self) -> int:
        """Return the next step to measure. The interval grows with `steps`, so the overhead per step tends to zero."""
        steps = self.steps
        interval = max(1, min(steps // 2, self._interval_scale * math.isqrt(steps)), steps // 24)
        next_step = steps + interval
        if self.final_step > steps:
            next_step = min(next_step, self.final_step)
        if self.measure_interval is not None:
            next_step = min(next_step, steps + 1 + -steps % self.measure_interval)
        return next_step


def get_layer_name(parameter_name: str) -> str:
    """Return the name of the layer that owns a parameter: `0` for both `0.weight` and `0.bias`."""
    return parameter_name.rpartition(".")[0] or parameter_name


def compute_global_norm(arrays: Iterable[Array]) -> float:
    """Return the L2 norm over all elements of `arrays`."""
    arrays = list(arrays)
    sum_of_squares = sum([float(np.vdot(array, array)) for array in arrays])
    if 1e-25 < sum_of_squares < 1e35:
        return math.sqrt(sum_of_squares)
    # The kernel has a higher call overhead, but its squares neither overflow nor underflow.
    return global_norm.compute_global_norm(list(map(np.asarray, arrays))).item()
