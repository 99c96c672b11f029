"""Partition one kernel call across threads.

Partitions write disjoint elements, and compute every element exactly as the unpartitioned call would. So results do
not depend on the thread count.
"""

import itertools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from minigrad.runtime import jit
from minigrad.runtime.hardware import count_usable_cpus
from minigrad.runtime.launch import Partitioner
from minigrad.runtime.thread_pool import run_in_background

# The kernel calls of a small network are too short to benefit from more than four threads.
THREAD_COUNT = 1 if jit.DISABLED else min(4, count_usable_cpus())
# True in a thread whose sibling threads occupy the other cores, so that its compiled steps start no workers.
force_single_thread = ContextVar("force_single_thread", default=False)

# Below this partition size, dispatch to a worker thread costs more than the loop.
MIN_ELEMENTS_PER_THREAD = 4096
# Eager calls below these sizes run on one thread: starting a worker takes about 0.1 ms.
MIN_ELEMENTS_FOR_THREADING = 1_000_000
MIN_MULTIPLIES_FOR_THREADING = 32_000_000


def split_range(size: int, partition_count: int, alignment: int = 1) -> list[tuple[int, int]]:
    """Split `range(size)` into nearly equal `(start, stop)` pairs, where `start` is a multiple of `alignment`."""
    starts = [round(size * index / partition_count / alignment) * alignment for index in range(partition_count)]
    return list(itertools.pairwise([*starts, size]))


def split_element_range(size: int, thread_count: int) -> list[tuple[int, int]]:
    """Return every thread's `(start, stop)` for an elementwise call, or a single range if `size` is small.

    Boundaries are vector-aligned, so the scalar remainder loop gets the same elements as in the unpartitioned call.
    """
    partition_count = thread_count if size >= MIN_ELEMENTS_PER_THREAD * thread_count else 1
    return split_range(size, partition_count, alignment=256)


def slice_argument(argument: Any, start: int, stop: int) -> Any:
    """Return `argument[start:stop]` for an array with at least one axis, and any other `argument` unchanged."""
    return argument[start:stop] if isinstance(argument, np.ndarray) and argument.ndim else argument


def partition_elements(arguments: tuple[Any, ...], thread_count: int) -> list[tuple[Any, ...]]:
    """Partition an elementwise call on flat arrays of equal size. Scalars and 0-D arrays go to every partition."""
    return [
        tuple(slice_argument(argument, start, stop) for argument in arguments)
        for start, stop in split_element_range(arguments[0].size, thread_count)
    ]


def call_in_parallel(
    kernel: Callable[..., None], arguments: tuple[Any, ...], partitioner: Partitioner = partition_elements
) -> None:
    """Run `kernel` immediately on up to `THREAD_COUNT` threads, including the calling thread."""
    caller_arguments, *worker_arguments = partitioner(arguments, THREAD_COUNT)
    with run_in_background(kernel, worker_arguments):
        kernel(*caller_arguments)
