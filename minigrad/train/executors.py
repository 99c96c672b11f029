"""Executors, which run a sequence of training steps, and the choice between eager and compiled execution.

A recording captures only tensor ops, and drops any other side effect. Built-in layers have none, so they are compiled
by default. A user-defined `forward` may print or increment a counter, so it is compiled only with `compile=True`.
"""

import math
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd.hooks import op_hooks
from minigrad.compiler.function import CompiledFunction
from minigrad.optim import Optimizer
from minigrad.runtime.launch import CompileError, is_reference_mode
from minigrad.train.objective import Objective
from minigrad.train.step import TrainingStep
from minigrad.train.user_code import find_user_code, find_user_step, has_user_methods
from minigrad.validation import FLAG


class EagerExecutor:
    """Runs every step from Python, op by op."""

    def __init__(self, step: TrainingStep) -> None:
        self.step = step

    def run_steps(self, batches: Array, loss_sum: float) -> float:
        """Train on `batches`, row indices of shape (steps, batch size), and return `loss_sum` plus their losses."""
        for row_indices in batches:
            loss_sum += self.step(row_indices).item()
            if not math.isfinite(loss_sum):  # Stop now, so that user code is never called with NaN weights.
                break
        return loss_sum


class CompiledExecutor(EagerExecutor):
    """Runs a sequence of steps as one compiled scan."""

    def __init__(self, step: TrainingStep, batch_sizes: list[int], has_user_code: bool) -> None:
        guard_roots = None
        if has_user_code or has_user_methods(step.optimizer):
            guard_roots = (step.objective.model, step.objective.loss, step.optimizer)
        self.compiled_step = CompiledFunction(step.run_and_clear_gradients, guard_roots)
        _record_batch_sizes(self.compiled_step, batch_sizes)

    def run_steps(self, batches: Array, loss_sum: float) -> float:
        """Train on `batches` in one scan, and return `loss_sum` plus their losses."""
        losses = self.compiled_step.scan(batches).data.ravel().astype(np.float64)
        # `cumsum` adds sequentially, so the rounding does not depend on how the epoch is split into chunks.
        with np.errstate(all="ignore"):
            losses[0] += loss_sum
            return losses.cumsum().item(-1)


class CompiledGradientExecutor(EagerExecutor):
    """Runs an optimizer with data-dependent control flow from Python, and compiles only the gradient computation."""

    def __init__(self, step: TrainingStep, batch_sizes: list[int], has_user_code: bool) -> None:
        super().__init__(step)
        guard_roots = (step.objective.model, step.objective.loss) if has_user_code else None
        compiled_gradients = CompiledFunction(step.compute_gradients, guard_roots)
        _record_batch_sizes(compiled_gradients, batch_sizes)
        step.compute_gradients = compiled_gradients  # type: ignore[method-assign]


def _record_batch_sizes(function: CompiledFunction[..., Any], batch_sizes: list[int]) -> None:
    """Record `function` by scanning zero steps, so that any `CompileError` is raised before the first update."""
    for batch_size in batch_sizes:
        function.scan(np.empty((0, batch_size), np.int64))


def find_eager_reason(
    objective: Objective, optimizer: Optimizer, compile: bool | None, blocking_reason: str | None
) -> str | None:
    """Return the reason to train eagerly, or None to compile.

    `blocking_reason` is the process group's reason why compilation is impossible, if it has one. With `compile=True`
    it is raised as a `CompileError`.
    """
    if compile is not None and not FLAG.check("compile", compile):
        return "compile=False"
    if is_reference_mode():
        return "reference_mode() is active"
    if op_hooks.get():
        blocking_reason = "detect_nan() must inspect the output of every op"
    if blocking_reason is not None:
        if compile:
            raise CompileError(blocking_reason)
        return blocking_reason
    if compile:
        return None
    user_code_reason = find_user_code(objective) or find_user_step(optimizer)
    if user_code_reason is None:
        return None
    return f"{user_code_reason}; compile=True would be faster"
