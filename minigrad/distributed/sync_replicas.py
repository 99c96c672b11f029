"""Synchronous data-parallel training.

See Chen, Pan, Monga, Bengio and Jozefowicz, "Revisiting Distributed Synchronous SGD", 2016.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd.tensor import Tensor
from minigrad.distributed.backup_workers import BackupWorkers
from minigrad.distributed.communicator import Communicator
from minigrad.distributed.process_group import COMPILE_BLOCKING_REASON, MPIProcessGroup
from minigrad.optim import Optimizer
from minigrad.optim.optimizer import Closure
from minigrad.optim.wrapper import DelegatingOptimizer
from minigrad.runtime.launch import raise_if_recording
from minigrad.validation import check_integer


class SyncReplicas(DelegatingOptimizer):
    """Wraps an optimizer so that it steps on the mean gradient of several MPI ranks.

        g = (g₁ + … + g_R)/R,  with R = `replicas_to_aggregate`, by default the number of ranks N

    With R = N, this equals one batch that is N times as large. With R < N, the spare ranks are *backup workers*: a step
    uses rank 0's gradient and the first R − 1 others that were computed at the current weights, and drops later ones.
    Only rank 0 then has the optimizer's state. Every rank starts from rank 0's weights and optimizer state.

    In `fit`, every rank must pass the same data and options. `batch_size` is the global batch, which is sharded across
    the ranks, so the result equals that of one process up to rounding, with two exceptions: each rank samples its own
    dropout masks, and BatchNorm normalizes each shard separately and keeps rank 0's running statistics. The steps run
    eagerly, and only rank 0 shows progress and accesses the checkpoint. `fit` does not support backup workers.

    An uncaught exception on any rank aborts the job. If a rank exits, or leaves `fit` with an error, any rank that
    needs it raises `RankError`.

    Args:
        optimizer: The optimizer to wrap. `SyncReplicas` must be the outermost wrapper.
        replicas_to_aggregate: The number of gradients per step, from 1 to the number of ranks. None means all ranks,
            which an optimizer that needs a closure requires.
        comm: The mpi4py communicator of the participating ranks, or None for `COMM_WORLD`. Each instance duplicates
            it, and frees the duplicate once every rank has released the instance.

    Attributes:
        rank: The rank of this process, counted from 0.
        size: The number of ranks.

    Raises:
        ImportError: If mpi4py or an MPI library is not installed.
        RuntimeError: If the MPI library does not match the launcher, as with the `mpi` extra on a cluster.
        TypeError: If `optimizer` is not an optimizer instance, or is itself a `SyncReplicas`.
        ValueError: If `replicas_to_aggregate` is invalid, or if it or the parameter shapes differ between ranks.
    """

    # Class attributes take precedence over wrapped hyperparameters of the same name.
    rank = 0
    size = 0

    def __init__(self, optimizer: Optimizer, replicas_to_aggregate: int | None = None, comm: Any = None) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, SyncReplicas):
            raise TypeError(f"optimizer must be an instance, such as optim.Adam(model.parameters()), got {optimizer!r}")
        communicator = Communicator(comm, self)
        super().__init__(optimizer)
        self._communicator = communicator
        self.rank = communicator.rank
        self.size = communicator.size
        required_count = self.size if replicas_to_aggregate is None else replicas_to_aggregate
        self.replicas_to_aggregate = check_integer("replicas_to_aggregate", required_count, 1)
        if required_count > self.size:
            raise ValueError(
                f"replicas_to_aggregate must be at most the number of ranks, {self.size}, got {required_count}"
            )
        has_backup_workers = required_count < self.size
        if has_backup_workers and optimizer.needs_closure:
            raise ValueError(
                f"{optimizer.display_name} evaluates several gradients per step, so it cannot use backup workers: "
                f"replicas_to_aggregate must be {self.size}, got {required_count}"
            )
        self._check_ranks_match(required_count)
        self._backup_workers = BackupWorkers(communicator, required_count) if has_backup_workers else None
        self.broadcast_state()

    @property
    def dropped(self) -> int:
        """The number of stale gradients that rank 0 had dropped by the latest step."""
        return 0 if self._backup_workers is None else self._backup_workers.dropped_count

    def step(self, closure: Closure | None = None) -> Any:
        """Update the weights with the unweighted mean of the ranks' gradients.

        Every rank must call this equally often, or loop until `steps` reaches the same number. All ranks then end with
        the same weights. With backup workers, a slow rank skips to the latest weights.

        Args:
            closure: A function that recomputes the loss and its gradients. If the wrapped optimizer needs a closure,
                each of its losses and gradients is averaged over all ranks.

        Returns:
            The closure's loss, or None without a closure.

        Raises:
            FloatingPointError: If this rank's gradient is not finite.
            RankError: If a rank that this step needs has failed or exited.
        """
        raise_if_recording(COMPILE_BLOCKING_REASON)
        self._raise_if_evaluating()
        if self.needs_closure:
            return self.optimizer.step(None if closure is None else self._make_averaging_closure(closure))
        loss = None if closure is None else self._compute_gradients(closure)
        gradient_buffer = self._pack_gradients(weight=1.0)
        if not np.isfinite(gradient_buffer).all():
            if self._backup_workers is None:
                self._communicator.report_failure()
            raise FloatingPointError(f"training diverged: rank {self.rank} has a gradient that is not finite")
        if self._backup_workers is None:
            self._communicator.all_reduce(gradient_buffer)
            self._apply_gradients(gradient_buffer / self.size)
        elif self.rank == 0:
            gradient_sum = self._backup_workers.collect_gradients(gradient_buffer)
            self._apply_gradients(gradient_sum / self.replicas_to_aggregate)
            self._backup_workers.publish_update((self.steps, [parameter.data for parameter in self.parameters()]))
        else:
            update = self._backup_workers.exchange_gradient(gradient_buffer)
            if update is not None:
                self.steps, weights = update
                self._set_weights(weights)
        return loss

    def make_process_group(self) -> MPIProcessGroup:
        """Return the process group through which `fit` distributes its run over the ranks."""
        return MPIProcessGroup(self, self._communicator)

    def average_gradients(self, weight: float, loss: float) -> float:
        """Replace each gradient with its weighted sum over the ranks. Every rank must call this.

        Args:
            weight: This rank's weight in the sum. The weights of all ranks should add up to 1.
            loss: This rank's loss.

        Returns:
            The weighted sum of the ranks' losses.
        """
        gradient_buffer = self._pack_gradients(weight, loss)
        self._communicator.all_reduce(gradient_buffer)
        self._unpack_gradients(gradient_buffer)
        return float(gradient_buffer[-1])

    def broadcast_state(self) -> None:
        """Copy rank 0's weights and optimizer state to every other rank. Every rank must call this."""
        local_state = None
        if self.rank == 0:
            local_state = ([parameter.data for parameter in self.parameters()], self.state_dict())
        weights, state_dict = self._communicator.broadcast(local_state)
        if self.rank != 0:
            self.load_state_dict(state_dict)
            self._set_weights(weights)

    def _check_ranks_match(self, required_count: int) -> None:
        parameter_specs = [(parameter.shape, parameter.dtype.name) for parameter in self.parameters()]
        configs = self._communicator.all_gather((required_count, parameter_specs))
        for rank, config in enumerate(configs):
            if config != configs[0]:
                raise ValueError(
                    "every rank must have the same replicas_to_aggregate and parameters: "
                    f"rank 0 has {configs[0]}, rank {rank} has {config}"
                )

    def _make_averaging_closure(self, closure: Closure) -> Closure:
        return lambda: Tensor(self.average_gradients(1 / self.size, float(closure())))

    def _pack_gradients(self, weight: float, loss: float = 0.0) -> Array:
        """Return one MPI message, scaled by `weight`: all gradients, a presence flag per gradient, and `loss`."""
        parameters = self.parameters()
        dtype = np.result_type(*{parameter.dtype for parameter in parameters})
        flat_grads = []
        for parameter in parameters:
            grad = parameter.get_checked_grad()
            flat_grads.append(np.zeros(parameter.size, dtype) if grad is None else grad.ravel())
        presence_flags = [parameter.grad is not None for parameter in parameters]
        gradient_buffer = np.concatenate([*flat_grads, presence_flags, [loss]], dtype=dtype)
        gradient_buffer *= weight
        return gradient_buffer

    def _unpack_gradients(self, gradient_buffer: Array) -> None:
        parameters = self.parameters()
        presence_flags = gradient_buffer[-1 - len(parameters) : -1]
        offset = 0
        for parameter, has_grad in zip(parameters, presence_flags, strict=True):
            flat_grad = gradient_buffer[offset : offset + parameter.size]
            parameter.grad = flat_grad.reshape(parameter.shape) if has_grad else None
            offset += parameter.size

    def _apply_gradients(self, gradient_buffer: Array) -> None:
        self._unpack_gradients(gradient_buffer)
        self.optimizer.step()

    def _set_weights(self, weights: list[Array]) -> None:
        for parameter, values in zip(self.parameters(), weights, strict=True):
            parameter.data[...] = values

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """Raise `ValueError`: groups must be added before wrapping, so that they start from rank 0's weights."""
        raise ValueError("add parameter groups before wrapping the optimizer, so that they start from rank 0's weights")

    def __repr__(self) -> str:
        return f"SyncReplicas({self.optimizer!r}, {self.replicas_to_aggregate} of {self.size} ranks)"


def unwrap_replicas(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer inside a `SyncReplicas`, or any other `optimizer` unchanged."""
    return optimizer.optimizer if isinstance(optimizer, SyncReplicas) else optimizer
