"""One training step: the body of a manual training loop. `fit` runs it eagerly or under `mg.compile`."""

from collections.abc import Callable

from minigrad import nn
from minigrad.arrays import Array
from minigrad.autograd.tensor import Tensor
from minigrad.optim import Optimizer, clip_grad_norm
from minigrad.optim.traits import get_traits
from minigrad.snapshot import Snapshot
from minigrad.train.objective import Objective


class TrainingStep:
    """A callable that trains on one batch: zero the gradients, run forward and backward, clip, and update."""

    def __init__(self, objective: Objective, optimizer: Optimizer, clip_norm: float | None) -> None:
        if clip_norm is not None and get_traits(optimizer).uses_line_search:
            raise ValueError(
                f"clip_norm must be None with LBFGS, whose line search needs the unclipped gradient, got {clip_norm}"
            )
        self.objective = objective
        self.optimizer = optimizer
        self.clip_norm = clip_norm
        self.parameters = list(dict.fromkeys([*objective.model.parameters(), *optimizer.parameters()]))

    def __call__(self, row_indices: Array) -> Tensor:
        """Train on the rows `row_indices`, and return their loss before the update."""
        if self.optimizer.needs_closure:
            closure = BatchClosure(self.objective.model, lambda: self.compute_gradients(row_indices))
            self.optimizer.step(closure)
            if closure.first_loss is None:
                raise TypeError(
                    f"{self.optimizer.display_name} sets needs_closure, but its step did not call the closure"
                )
            return closure.first_loss
        loss = self.compute_gradients(row_indices)
        self.optimizer.step()
        return loss

    def compute_gradients(self, row_indices: Array) -> Tensor:
        """Set each parameter's `.grad` to the clipped gradient on the rows `row_indices`, and return their loss."""
        self.zero_grad()
        loss = self.run_forward_backward(row_indices)
        if self.clip_norm is not None:
            clip_grad_norm(self.optimizer.parameters(), self.clip_norm)
        return loss

    def zero_grad(self) -> None:
        """Clear the gradients of the model's and the optimizer's parameters."""
        for parameter in self.parameters:
            parameter.grad = None

    def run_forward_backward(self, row_indices: Array) -> Tensor:
        """Compute the loss of the rows `row_indices`, backpropagate it, and return it."""
        batch = self.objective.get_batch(self.objective.training, row_indices)
        loss = self.objective(*batch)
        loss.backward()
        return loss

    def run_and_clear_gradients(self, row_indices: Array) -> Tensor:
        """Run the step and then clear the gradients, so that a compiled replay has no `.grad` to copy out."""
        loss = self(row_indices)
        self.zero_grad()
        return loss


class BatchClosure:
    """The closure for an optimizer that evaluates several gradients per step.

    Every call evaluates the same function of the weights, because it reuses the dropout masks of the first call. Only
    the first call, which is at the unperturbed weights, updates running statistics.
    """

    def __init__(self, model: nn.Module, compute_gradients: Callable[[], Tensor]) -> None:
        self.compute_gradients = compute_gradients
        self.first_loss: Tensor | None = None
        layers = model.modules()
        self._initial_counters = Snapshot()
        self._initial_counters.save_arrays(counter for layer in layers for counter in layer.get_random_counters())
        self._running_statistics = [array for layer in layers for array in layer.get_running_statistics()]

    def __call__(self) -> Tensor:
        if self.first_loss is None:
            self.first_loss = self.compute_gradients()
            return self.first_loss
        self._initial_counters.restore()
        statistics_snapshot = Snapshot()
        statistics_snapshot.save_arrays(self._running_statistics)
        loss = self.compute_gradients()
        statistics_snapshot.restore()
        return loss
