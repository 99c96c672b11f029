"""Helpers for running a model and an optimizer without lasting side effects."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike

from minigrad import nn
from minigrad.autograd.hooks import suspend_step_hooks
from minigrad.distributed.sync_replicas import unwrap_replicas
from minigrad.optim import Optimizer
from minigrad.snapshot import Snapshot
from minigrad.train.data import prepare_training_data
from minigrad.train.objective import Loss, Objective, get_training_dtype

# The number of log-spaced steps at which a schedule is evaluated to find its peak.
_SCHEDULE_SAMPLE_COUNT = 200


def build_objective(model: nn.Module, X: ArrayLike, y: ArrayLike, loss: Loss, optimizer: Optimizer) -> Objective:
    """Validate the arguments as `fit` does, and return the training objective."""
    dtype = get_training_dtype(model, optimizer)
    if not callable(loss):
        raise TypeError(f"loss must be a function, such as nn.mse_loss, got {loss!r}")
    return Objective(model, loss, prepare_training_data(X, y, None, dtype), None)


def clone_optimizer(optimizer: Optimizer, restore_peak_lr: bool = False, reset_state: bool = False) -> Optimizer:
    """Return a copy of `optimizer` that has its own state but updates the same parameters.

    With `restore_peak_lr`, a schedule that has decayed to 0 is replaced by its peak value. With `reset_state`, the copy
    is in the state before its first step.
    """
    optimizer = unwrap_replicas(optimizer)
    clone = copy.deepcopy(optimizer, {id(parameter): parameter for parameter in optimizer.parameters()})
    if restore_peak_lr and is_schedule_finished(clone):
        sample_steps = np.geomspace(1, max(1, clone.steps), _SCHEDULE_SAMPLE_COUNT)
        for group in clone.param_groups:
            group["lr"] = max(group.get_lr(round(step)) for step in sample_steps)
    if reset_state:
        clone.get_base_optimizer()._training_weights = None
        clone.steps = 0
        clone.state.clear()
    return clone


def is_schedule_finished(optimizer: Optimizer) -> bool:
    """Return whether the optimizer has taken a step and the next learning rate of every group is 0."""
    return optimizer.steps > 0 and not any(group.get_lr(optimizer.steps + 1) for group in optimizer.param_groups)


@contextmanager
def dry_run(model: nn.Module, optimizer: Optimizer | None) -> Iterator[None]:
    """Restore the parameters, gradients, buffers, modes and random state on exit, and suspend any monitors.

    The block uses `model` itself, not a copy, because a loss or a `forward` may hold references to its layers.
    """
    parameters = {*model.parameters(), *(optimizer.parameters() if optimizer else ())}
    with Snapshot() as snapshot, suspend_step_hooks():
        snapshot.save_global_random_state()
        snapshot.save_objects([*model.modules(), *parameters])
        yield
