"""Detection of forward passes that evaluate a model while it is still in training mode."""

import weakref
from typing import NamedTuple

from minigrad import nn
from minigrad.autograd.grad_mode import is_grad_enabled
from minigrad.autograd.tape import tape
from minigrad.autograd.tensor import Tensor

# The size limit of each collection in a `ModeLog`.
_MAX_ENTRIES = 256


class ForwardPass(NamedTuple):
    """A forward pass in training mode. It is unused if no backward pass goes through its output."""

    row_count: int
    completed_steps: int


class ModeLog:
    """Matches the forward passes of a model in training mode with the backward passes that use them."""

    def __init__(self, model: nn.Module) -> None:
        self.module_ids = {id(module) for module in model.modules()}
        # One layer identifies a forward pass, so only the first one that emits a training-mode event is tracked.
        self.tracked_layer: nn.Module | None = None
        # The passes since the last backward pass, each with a weak reference to the tracked layer's output.
        self.pending_forwards: list[tuple[weakref.ref[Tensor], ForwardPass]] = []
        self._training_batch_sizes: set[int] = set()
        self._unused_by_row_count: dict[int, ForwardPass] = {}  # The first unused pass of each batch size.
        self._has_definite_unused_pass = False  # False while each could be a batch that the loop skipped.
        self._last_unused_pass_step = -1
        self._steps_with_unused_pass = 0  # Among the measured steps.

    def record_forward(self, layer: nn.Module, output: Tensor, completed_steps: int) -> None:
        """Record that `layer` produced `output` in training mode."""
        if self.tracked_layer is None and id(layer) in self.module_ids:
            self.tracked_layer = layer
        if layer is not self.tracked_layer:
            return
        forward_pass = ForwardPass(len(output) if output.ndim else 1, completed_steps)
        if not is_grad_enabled():
            self._record_unused(forward_pass, is_definite=True)
        elif len(self.pending_forwards) < _MAX_ENTRIES:
            self.pending_forwards.append((weakref.ref(output), forward_pass))

    def record_backward(self, loss: Tensor) -> None:
        """Classify each pending forward pass as used by `loss` or unused. If none is on its tape, the last is used."""
        pending_forwards = self.pending_forwards
        self.pending_forwards = []
        used_indices = list(range(len(pending_forwards)))[-1:]
        if len(pending_forwards) > 1:
            tape_tensors = set(tape(loss))
            indices_on_tape = [i for i, (output_ref, _) in enumerate(pending_forwards) if output_ref() in tape_tensors]
            used_indices = indices_on_tape or used_indices
            unused_count = len(pending_forwards) - len(used_indices)
            for i, (_, forward_pass) in enumerate(pending_forwards):
                if i not in used_indices:
                    self._record_unused(forward_pass, is_definite=unused_count > 1)
        if len(self._training_batch_sizes) < _MAX_ENTRIES:
            for i in used_indices:
                _, forward_pass = pending_forwards[i]
                self._training_batch_sizes.add(forward_pass.row_count)

    def record_measured_step(self, step: int) -> None:
        """Count the measured step number `step` if it contained an unused forward pass."""
        if self._last_unused_pass_step == step - 1:
            self._steps_with_unused_pass += 1

    def find_evaluation_pass(self, measured_step_count: int, full_batch_size: int | None) -> ForwardPass | None:
        """Return an unused forward pass that appears to be an evaluation, or None.

        An unused pass of a training batch size in most steps is part of the algorithm, as in a GAN or Q-learning.
        Those algorithms sample new rows at every step, so that exception does not apply to `full_batch_size`, the
        row count of a loop that trains on the same rows at every step.
        """
        if full_batch_size in self._unused_by_row_count and self._has_definite_unused_pass:
            return self._unused_by_row_count[full_batch_size]
        if not self._training_batch_sizes:
            return None
        unused_passes = list(self._unused_by_row_count.values())
        unused_passes += [forward_pass for _, forward_pass in self.pending_forwards]
        other_size_passes = [
            forward_pass for forward_pass in unused_passes if forward_pass.row_count not in self._training_batch_sizes
        ]
        has_training_size_pass = len(other_size_passes) < len(unused_passes)
        if has_training_size_pass and 2 * self._steps_with_unused_pass > measured_step_count:
            return None
        if other_size_passes:
            return other_size_passes[0]
        if self._has_definite_unused_pass or len(self.pending_forwards) > 1:
            return next(iter(unused_passes), None)
        return None

    def _record_unused(self, forward_pass: ForwardPass, is_definite: bool) -> None:
        self._has_definite_unused_pass |= is_definite
        self._last_unused_pass_step = forward_pass.completed_steps
        if len(self._unused_by_row_count) < _MAX_ENTRIES:
            self._unused_by_row_count.setdefault(forward_pass.row_count, forward_pass)
