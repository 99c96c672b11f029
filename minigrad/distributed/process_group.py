"""`fit` on the ranks of a `SyncReplicas`: each rank trains on one shard of every batch, and all stop together."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from minigrad import nn
from minigrad.arrays import Array
from minigrad.autograd.tensor import Tensor
from minigrad.distributed.communicator import Communicator, RankError
from minigrad.train.data import compute_checksum
from minigrad.train.objective import Objective
from minigrad.train.process_group import ProcessGroup
from minigrad.train.step import TrainingStep
from minigrad.train.trainer import Trainer

if TYPE_CHECKING:
    from minigrad.distributed.sync_replicas import SyncReplicas

COMPILE_BLOCKING_REASON = "SyncReplicas exchanges gradients over MPI during each step"


class DataParallelStep(TrainingStep):
    """A step that sums the shards' gradients, weighted by row count, and applies the same update on every rank."""

    def __init__(self, objective: Objective, replicas: SyncReplicas, clip_norm: float | None) -> None:
        super().__init__(objective, replicas.optimizer, clip_norm)
        self.replicas = replicas
        self.min_shard_rows = 2 if _get_batch_statistics_layers(objective.model) else 1

    def run_forward_backward(self, row_indices: Array) -> Tensor:
        """Backpropagate this rank's shard of `row_indices`, all-reduce the gradients, and return the batch's loss."""
        row_count = len(row_indices)
        rank = self.replicas.rank
        shard_count = max(1, min(self.replicas.size, row_count // self.min_shard_rows))
        start = row_count * min(rank, shard_count) // shard_count
        stop = row_count * min(rank + 1, shard_count) // shard_count
        shard_loss = super().run_forward_backward(row_indices[start:stop]).item() if start < stop else 0.0
        return Tensor(self.replicas.average_gradients((stop - start) / row_count, shard_loss))


class MPIProcessGroup(ProcessGroup):
    """The process group of all ranks of a `SyncReplicas`."""

    compile_blocking_reason = COMPILE_BLOCKING_REASON
    step_type = DataParallelStep

    def __init__(self, replicas: SyncReplicas, communicator: Communicator) -> None:
        if replicas.replicas_to_aggregate != replicas.size:
            raise ValueError(
                f"fit requires every rank's shard of a batch, so replicas_to_aggregate must be {replicas.size}, "
                f"got {replicas.replicas_to_aggregate}; backup workers require a manual training loop"
            )
        self.replicas = replicas
        self.communicator = communicator
        self.rank = replicas.rank

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise `RankError` on the other ranks if the block raises on any rank."""
        try:
            yield
        except RankError:
            raise
        except BaseException:
            self.communicator.report_failure()
            raise
        self.communicator.wait_for_ranks()

    def broadcast[Value](self, value: Value) -> Value:
        """Return rank 0's `value` on every rank."""
        return self.communicator.broadcast(value)

    def synchronize_trainer(self, trainer: Trainer, stopping_criteria: object) -> None:
        """Check that all ranks have the same data and options, and copy rank 0's training state to the others."""
        objective = trainer.objective
        checksums = [
            compute_checksum(dataset, objective.dtype) for dataset in (objective.training, objective.validation)
        ]
        fingerprint = repr((checksums, trainer.batch_size, trainer.shuffle, trainer.clip_norm, stopping_criteria))
        if len(set(self.communicator.all_gather(fingerprint))) > 1:
            raise ValueError("every rank must pass the same data and options to fit, which shards each batch itself")
        model = trainer.model
        local_state = (model.state_dict(), model.epochs_trained, trainer.seed) if self.rank == 0 else None
        state_dict, model.epochs_trained, trainer.seed = self.communicator.broadcast(local_state)
        model.load_state_dict(state_dict)
        self.replicas.broadcast_state()

    def synchronize_buffers(self, model: nn.Module) -> None:
        """Replace each rank's BatchNorm statistics, which cover only its shards, with those of rank 0."""
        layers = _get_batch_statistics_layers(model)
        state_dicts = self.communicator.broadcast([layer.state_dict() for layer in layers])
        for layer, state_dict in zip(layers, state_dicts, strict=True):
            layer.load_state_dict(state_dict)

    def reduce_any(self, flag: bool) -> bool:
        """Return whether `flag` is true on any rank."""
        return any(self.communicator.all_gather(flag))


def _get_batch_statistics_layers(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if layer.uses_batch_statistics]
