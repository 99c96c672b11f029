"""Steps that proceed once enough gradients have arrived, so that the slowest workers act as backups.

A worker tags its gradient with the version of the weights that it used. Rank 0 aggregates the first gradients of the
current version, drops stale ones, and sends the new weights to all workers. Every send is nonblocking, so no rank waits
for a slow worker.
"""

from typing import Any

from minigrad.arrays import Array
from minigrad.distributed.communicator import Communicator, RankError

# The optimizer's step count and the weights after a step.
type WeightUpdate = tuple[int, list[Array]]


class BackupWorkers:
    """One rank's side of the point-to-point protocol between rank 0 and the workers. A None message signals an exit."""

    def __init__(self, communicator: Communicator, required_count: int) -> None:
        self.comm = communicator.comm
        self.rank = communicator.rank
        self.required_count = required_count  # Gradients per step, including rank 0's.
        self.peers = set(range(1, communicator.size)) if self.rank == 0 else {0}
        self.exited_peers: set[int] = set()
        self.pending_sends: list[Any] = []
        self.weight_version = 0  # The number of steps that this rank's weights include.
        self.exchange_count = 0
        self.dropped_count = 0
        communicator.send_exit_message = lambda: self._send_message(None)
        communicator.has_all_exit_messages = self._has_all_exit_messages

    def collect_gradients(self, local_gradient: Array) -> Array:
        """On rank 0, return the sum of `local_gradient` and the first `required_count − 1` current gradients."""
        gradient_sum = local_gradient.copy()
        gradient_count = 1
        while gradient_count < self.required_count or self.comm.iprobe():
            needs_gradients = gradient_count < self.required_count
            if needs_gradients and len(self.peers - self.exited_peers) < self.required_count - 1:
                raise RankError(
                    f"ranks {sorted(self.exited_peers)} have exited, "
                    f"so a step cannot aggregate {self.required_count} gradients"
                )
            message = self._receive_message()
            if message is None:
                continue
            weight_version, gradient = message
            if weight_version == self.weight_version and needs_gradients:
                gradient_sum = gradient_sum + gradient
                gradient_count += 1
            else:
                self.dropped_count += 1
        return gradient_sum

    def publish_update(self, update: WeightUpdate) -> None:
        """On rank 0, send the result of a step to every worker."""
        self.weight_version += 1
        self._send_message((self.weight_version, self.dropped_count, update))

    def exchange_gradient(self, gradient: Array) -> WeightUpdate | None:
        """On a worker, send `gradient`, and return the latest update, or None if no new one has arrived.

        The n-th call blocks only until step n is complete. So a loop of n calls ends with the same weights on every
        rank, although a slow worker skips some intermediate versions.
        """
        self._send_message((self.weight_version, gradient))
        self.exchange_count += 1
        update = None
        while self.weight_version < self.exchange_count or self.comm.iprobe():
            if self.exited_peers:
                raise RankError(
                    f"rank 0 has exited after {self.weight_version} steps, so rank {self.rank} cannot continue"
                )
            message = self._receive_message()
            if message is not None:
                self.weight_version, self.dropped_count, update = message
        return update

    def _send_message(self, message: Any) -> None:
        self.pending_sends = [request for request in self.pending_sends if not request.Test()]
        self.pending_sends += [self.comm.isend((self.rank, message), peer) for peer in self.peers]

    def _receive_message(self) -> Any:
        peer, message = self.comm.recv()
        if message is None:
            self.exited_peers.add(peer)
        return message

    def _has_all_exit_messages(self) -> bool:
        while self.comm.iprobe():
            self._receive_message()
        return self.exited_peers == self.peers and all(request.Test() for request in self.pending_sends)
