"""The interface between `fit` and the processes of a run, with its trivial single-process implementation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from minigrad import nn
from minigrad.train.step import TrainingStep

if TYPE_CHECKING:
    from minigrad.train.trainer import Trainer


class ProcessGroup:
    """A group of one process. An optimizer such as `SyncReplicas` returns a subclass from `make_process_group()`."""

    rank = 0  # Only rank 0 shows progress and writes checkpoints.
    compile_blocking_reason: str | None = None
    step_type: Callable[..., TrainingStep] = TrainingStep

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise on every rank if the block raises on any rank."""
        yield

    def broadcast[Value](self, value: Value) -> Value:
        """Return rank 0's `value` on every rank."""
        return value

    def synchronize_trainer(self, trainer: Trainer, stopping_criteria: object) -> None:
        """Check that all ranks have the same data and options, and copy rank 0's training state to the others."""

    def synchronize_buffers(self, model: nn.Module) -> None:
        """Copy rank 0's running statistics to the other ranks, at the end of an epoch."""

    def reduce_any(self, flag: bool) -> bool:
        """Return whether `flag` is true on any rank."""
        return flag
