"""The monitor, which observes a training loop through hooks, without changing its result.

It is notified of every backward pass, optimizer step and compiled call. From those events it infers the step
boundaries, and fills its `StepLog`.
"""

import math
import sys
import time
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from minigrad import nn
from minigrad.arrays import Array
from minigrad.autograd.hooks import Hook, is_dry_run
from minigrad.autograd.tensor import Tensor, get_array
from minigrad.compiler.guards import compute_digest
from minigrad.monitor.step_log import StepLog
from minigrad.optim import Optimizer
from minigrad.runtime.launch import StepCounter

# The maximum number of backward passes that are inspected in one step with gradient accumulation.
MAX_INSPECTED_PASSES = 8
# A dry run costs as much as an eager step, so a compiled loop is measured at longer intervals.
_COMPILED_INTERVAL_SCALE = 6


class _CallProfile(NamedTuple):
    """What one call of a compiled function did in its latest dry run."""

    recording_count: int
    event_count: int
    backward_count: int
    step_count: int
    loss_index: int | None  # The index of the loss among the function's results, if it returns the loss.


class _DryRunStart(NamedTuple):
    """The monitor's counters at the start of a dry run."""

    training_time: float  # `time.perf_counter()` minus `overhead_seconds`.
    mode_event_count: int
    backward_count: int
    step_count: int


class LossOverflow(NamedTuple):
    """The first loss that was not finite."""

    step: int
    previous_loss: float
    loss: Tensor | None  # It retains its tape. None if the step was compiled.


class Monitor(StepLog, Hook):
    """A hook that detects the steps of an eager or compiled training loop, and logs them.

    Attributes:
        backward_count: The number of backward passes.
        optimizer_step_count: The number of steps of `optimizer`. It is 0 if the loop updates the weights manually.
        first_overflow: The first loss that was not finite, if any.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        super().__init__(model, optimizer)
        self.backward_count = 0
        self.optimizer_step_count = 0
        self.first_overflow: LossOverflow | None = None
        self._mode_event_count = 0
        self._step_backward_count = 0  # In the current step.
        self._step_loss = 0.0  # The sum over those backward passes.
        self._latest_loss = math.nan
        self._uses_backward = False  # If True, calls of `mg.grad` are not training passes.
        self._call_profiles = weakref.WeakKeyDictionary[Any, _CallProfile]()
        self._dry_run_start: _DryRunStart | None = None

    def bind_parameters(self) -> None:
        """Collect the current parameters, and select the optimizer and the parameter that signal a step."""
        super().bind_parameters()
        self._outermost_optimizer = self.optimizer and self.optimizer.unwrap_chain()[-1]
        self._step_counter = self.optimizer.param_groups[0].steps if self.optimizer else StepCounter()
        self._needs_closure = self.optimizer is not None and self.optimizer.needs_closure
        # One parameter is enough to detect an update. The last one is usually small, with a nonzero gradient.
        trainable_parameters = [parameter for parameter in self.parameter_names if parameter.requires_grad]
        self._sentinel = (trainable_parameters or self.parameters)[-1]
        self._sentinel_digest = compute_digest(get_array(self._sentinel))

    # Eager loops

    def on_gradient(self, loss: Tensor, targets: Sequence[Tensor] | None) -> None:
        """Record `loss` before `loss.backward()`, or before `mg.grad` with respect to `targets`."""
        if targets is None:
            self._uses_backward = True
        elif self._uses_backward or not any(target is self._sentinel for target in targets):
            return
        if not self.optimizer_step_count:
            self.detect_manual_step()
        if self.mode_log.pending_forwards:
            self.mode_log.record_backward(loss)
        if self._uncommitted_measurement is not None:  # One dry run contains several steps.
            self._commit_measurement(self._uncommitted_measurement)
        loss_array = get_array(loss)
        if loss_array.size != 1:
            self._is_loss_additive = False
            self.has_reached_model = True
        elif not (self._needs_closure and self._step_backward_count):  # Later closure calls are at other weights.
            if self.steps + 1 >= self._next_measured_step:
                if self._step_backward_count < MAX_INSPECTED_PASSES:
                    self._inspect_backward(loss, accumulates_grad=targets is None)
                else:
                    self.has_truncated_step = True
            loss_value = loss_array.item()
            self._step_loss += loss_value
            if not math.isfinite(loss_value) and self.first_overflow is None:
                self.first_overflow = LossOverflow(self.steps + 1, self._latest_loss, loss)
            self._latest_loss = loss_value
        self._step_backward_count += 1
        self.backward_count += 1

    def on_step(self, optimizer: Optimizer) -> None:
        """End the current step if `optimizer` is the monitored one."""
        if optimizer is self._outermost_optimizer:
            self.optimizer_step_count += 1
            self._end_steps(1, has_gradients=True)

    def on_training_mode(self, layer: nn.Module, output: Tensor) -> None:
        """Record that `layer` applied its training-only behavior to produce `output`."""
        if id(layer) in self.mode_log.module_ids:
            self._mode_event_count += 1
        self.mode_log.record_forward(layer, output, self.steps)

    def detect_manual_step(self) -> None:
        """End the current step if the sentinel parameter has changed. A manual update emits no event."""
        if self.optimizer_step_count or self._needs_closure:
            return
        previous_digest = self._sentinel_digest
        self._sentinel_digest = compute_digest(get_array(self._sentinel))
        if self._step_backward_count and previous_digest != self._sentinel_digest:
            self._end_steps(1, has_gradients=False)

    def _end_steps(self, step_count: int, has_gradients: bool) -> None:
        self.steps += step_count
        if self._step_backward_count and self._is_loss_additive:
            self._interval_loss_sum += self._step_loss
            self._interval_step_count += step_count
        self._step_backward_count = 0
        self._step_loss = 0.0
        if self.steps >= self._next_measured_step:
            self._end_interval(step_count, has_gradients)
            # After a dry run, the commit waits for the real call, whose updated weights are the ones to store.
            if self._uncommitted_measurement is not None and not is_dry_run.get():
                self._commit_measurement(self._uncommitted_measurement)

    # Compiled loops

    def count_skippable_calls(self, function: Any) -> int:
        """Return how many calls of the compiled `function` may run unobserved. With 0, the next has a dry run."""
        profile = self._call_profiles.get(function)
        steps_until_measurement = self._next_measured_step - self.steps - 1
        if profile is None or profile.recording_count != function.recordings:
            call_count = 0
        elif profile.step_count:
            call_count = max(steps_until_measurement, 0) // profile.step_count
        elif steps_until_measurement <= 0 and profile.event_count and self._step_backward_count < MAX_INSPECTED_PASSES:
            call_count = 0
        else:
            call_count = sys.maxsize
        self._counter_before_calls = self._step_counter.value
        self._dry_run_start = None
        if call_count and profile:
            self._active_profile = profile
        else:
            self.detect_manual_step()
            training_time = time.perf_counter() - self.overhead_seconds
            self._dry_run_start = _DryRunStart(training_time, self._mode_event_count, self.backward_count, self.steps)
        return call_count

    def on_dry_run(self, function: Any, results: Sequence[Array]) -> None:
        """Store the profile of `function` at the end of its dry run, before that is rolled back."""
        start = self._dry_run_start
        assert start is not None
        self.detect_manual_step()
        backward_count = self.backward_count - start.backward_count
        step_count = self.steps - start.step_count
        event_count = self._mode_event_count - start.mode_event_count + backward_count + step_count
        loss_index = None
        if backward_count == 1 or (backward_count and self._needs_closure):
            loss_index = self._find_loss_index(results)
        profile = _CallProfile(function.recordings, event_count, backward_count, step_count, loss_index)
        self._call_profiles[function] = profile
        if backward_count:
            self._interval_scale = _COMPILED_INTERVAL_SCALE
        self.overhead_seconds = time.perf_counter() - start.training_time

    def on_compiled_calls(self, function: Any, results: Sequence[Array], call_count: int) -> None:
        """Update the counters after `call_count` real calls of `function`. The `results` of a scan are stacked."""
        if self._dry_run_start is not None:  # The dry run has already emitted this call's events.
            self._sentinel_digest = compute_digest(get_array(self._sentinel))
            if self._uncommitted_measurement is not None:
                self._commit_measurement(self._uncommitted_measurement)
            return
        profile = self._active_profile
        if profile.backward_count and not (self._needs_closure and self._step_backward_count):
            if profile.loss_index is not None and profile.loss_index < len(results):
                self._record_losses(results[profile.loss_index].ravel().tolist())
            else:
                self._is_loss_additive = False
        if profile.backward_count and self._step_backward_count >= MAX_INSPECTED_PASSES and not self._needs_closure:
            self.has_truncated_step = True
        self._step_backward_count += call_count * profile.backward_count
        self.backward_count += call_count * profile.backward_count
        step_count = call_count * profile.step_count
        if self.optimizer_step_count:  # Read the counter, because an argument may have selected another recording.
            step_count = self._step_counter.value - self._counter_before_calls
            self.optimizer_step_count += step_count
        if step_count > 0:
            self._end_steps(step_count, has_gradients=False)

    def _find_loss_index(self, results: Sequence[Array]) -> int | None:
        for index, result in enumerate(results):
            if result.size == 1 and result.item() == self._latest_loss:
                return index
        return None

    def _record_losses(self, losses: list[float]) -> None:
        loss_sum = sum(losses)
        self._step_loss += loss_sum
        if not math.isfinite(loss_sum) and self.first_overflow is None:
            overflow_index = next((i for i, loss in enumerate(losses) if not math.isfinite(loss)), 0)
            previous_loss = losses[overflow_index - 1] if overflow_index else self._latest_loss
            self.first_overflow = LossOverflow(self.steps + overflow_index + 1, previous_loss, None)
        self._latest_loss = losses[-1]
