"""An MPI communicator whose collective operations raise, instead of hanging, when a rank fails.

A rank that waits for a terminated rank blocks forever. Therefore an uncaught exception aborts the entire job, and every
collective operation starts with a *status barrier*, in which a rank that has failed or is exiting reports that status.
"""

import atexit
import functools
import gc
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.distributed.mpi_loader import load_mpi

_STATUS_OK = 0
_STATUS_FAILED = 1
_STATUS_EXITING = 2
# Run the garbage collector at every multiple of this many open communicators. MPICH's limit is 2,048.
_GC_INTERVAL = 256

_open_communicators: list[Communicator] = []


class RankError(RuntimeError):
    """Raised on a rank of `SyncReplicas` that needs another rank, when that rank has failed or exited."""


class Communicator:
    """A private duplicate of the MPI communicator `comm`, which is freed once every rank has released its `owner`.

    Attributes:
        send_exit_message: Called once when this rank closes, to notify peers that use point-to-point messages.
        has_all_exit_messages: Returns whether those peers have closed too.
    """

    def __init__(self, comm: Any, owner: object) -> None:
        self.mpi = load_mpi(uses_comm_world=comm is None)
        if _open_communicators and len(_open_communicators) % _GC_INTERVAL == 0:
            gc.collect()  # Release owners that are in reference cycles.
        _close_communicators([communicator for communicator in _open_communicators if communicator.owner_ref() is None])
        # A duplicate keeps these messages separate from the user's messages on `comm`.
        self.comm = (self.mpi.COMM_WORLD if comm is None else comm).Dup()
        self.rank = self.comm.Get_rank()
        self.size = self.comm.Get_size()
        self.owner_ref: Callable[[], object] = weakref.ref(owner)
        self.has_exited_rank = False
        self.send_exit_message: Callable[[], None] = lambda: None
        self.has_all_exit_messages: Callable[[], bool] = lambda: True
        # The status buffer is stored with the request, because MPI writes to it until the request completes.
        self._exit_barrier: tuple[Array | None, Any] | None = None
        _open_communicators.append(self)
        if self.size > 1:
            _install_exit_handlers(self.mpi)

    def wait_for_ranks(self) -> None:
        """Run a status barrier, and raise `RankError` if any rank has failed or is exiting."""
        statuses = self._exchange_statuses(_STATUS_OK)
        if statuses.any():
            failed_rank = statuses.argmax()
            reason = "has failed" if statuses[failed_rank] == _STATUS_FAILED else "has exited"
            raise RankError(f"rank {failed_rank} {reason}, so rank {self.rank} cannot continue")

    def report_failure(self) -> None:
        """Report a failure in the next status barrier. The other ranks raise `RankError`, unless they failed too."""
        self._exchange_statuses(_STATUS_FAILED)

    def broadcast(self, value: Any) -> Any:
        """Return rank 0's `value` on every rank."""
        self.wait_for_ranks()
        return self.comm.bcast(value)

    def all_gather(self, value: Any) -> list[Any]:
        """Return the `value` of every rank, in rank order."""
        self.wait_for_ranks()
        return self.comm.allgather(value)

    def all_reduce(self, array: Array) -> None:
        """Replace `array`, in place, with its sum over all ranks."""
        self.wait_for_ranks()
        self.comm.Allreduce(self.mpi.IN_PLACE, array)

    def try_close(self) -> bool:
        """Notify the other ranks of this rank's exit, once, and return whether all have responded. Never blocks."""
        if self._exit_barrier is None:
            if self.has_exited_rank:
                self._exit_barrier = (None, self.mpi.Request())
            else:
                self._exit_barrier = self._start_status_barrier(_STATUS_EXITING)
            self.send_exit_message()
        _, request = self._exit_barrier
        return self.has_all_exit_messages() and request.Test()

    def _exchange_statuses(self, status: int) -> Array:
        statuses, request = self._start_status_barrier(status)
        request.Wait()
        if statuses.any() and _STATUS_EXITING in statuses:
            self.has_exited_rank = True
        return statuses

    def _start_status_barrier(self, status: int) -> tuple[Array, Any]:
        """Start a nonblocking exchange of `status`, and return the buffer of all statuses with the MPI request."""
        if self.has_exited_rank:
            raise RankError(f"another rank has exited, so rank {self.rank} cannot continue")
        statuses = np.zeros(self.size, np.int32)
        statuses[self.rank] = status
        return statuses, self.comm.Iallreduce(self.mpi.IN_PLACE, statuses)


def _close_communicators(communicators: list[Communicator]) -> None:
    for communicator in communicators:
        if communicator.try_close():
            communicator.comm.Free()
            _open_communicators.remove(communicator)


@functools.cache
def _install_exit_handlers(mpi: Any) -> None:
    previous_excepthook = sys.excepthook

    def abort_job(*exception_info: Any) -> None:
        print(f"minigrad: rank {mpi.COMM_WORLD.Get_rank()} raised an exception; aborting the job.", file=sys.stderr)
        previous_excepthook(*exception_info)
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.5)  # Give mpiexec time to forward that output.
        mpi.COMM_WORLD.Abort(1)

    def close_all_communicators() -> None:
        # MPI may be finalized only after every message has been received.
        while _open_communicators and not mpi.Is_finalized():
            _close_communicators(list(_open_communicators))
            time.sleep(0.001)

    sys.excepthook = abort_job
    atexit.register(close_all_communicators)
