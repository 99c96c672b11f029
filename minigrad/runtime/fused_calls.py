"""Calls that contain other calls: chains and sequences.

`run_chain` and `run_sequence` define the semantics in Python. `call_table.py` has the native implementation.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from minigrad.arrays import Array, DType, aligned_empty
from minigrad.runtime.launch import Call, call_in_python
from minigrad.runtime.threads import slice_argument, split_element_range

# The number of elements that a chain processes per iteration. A few blocks fit in the L1 cache.
BLOCK_SIZE = 2048


class ScratchBuffer(NamedTuple):
    """A placeholder for an array that is read only inside its chain, and so needs memory for only one block."""

    buffer_id: int
    dtype: DType


def run_chain(size: int, *calls: Call) -> None:
    """Run elementwise `calls` on flat arrays of `size` elements, block by block, in a single pass over memory."""
    scratch_buffers = allocate_scratch_buffers(calls)
    for start in range(0, size, BLOCK_SIZE):
        for call in calls:
            call_in_python(slice_call(call, start, min(size, start + BLOCK_SIZE), scratch_buffers))


def run_sequence(*calls: Call) -> None:
    """Run `calls` in order. When the sequence is partitioned, threads synchronize only after the last call."""
    for call in calls:
        call_in_python(call)


def merge_calls(calls: Sequence[Call]) -> Call:
    """Return one call that runs `calls` in order. No partition may depend on the output of another thread."""
    if len(calls) == 1:
        return calls[0]
    total_cost = sum(call.cost for call in calls)
    return Call(run_sequence, tuple(calls), 0, partition_sequence, total_cost, recorded_index=calls[0].recorded_index)


def allocate_scratch_buffers(calls: tuple[Call, ...]) -> dict[ScratchBuffer, Array]:
    """Allocate one block for every distinct `ScratchBuffer` among the arguments of `calls`."""
    placeholders = {argument for call in calls for argument in call.arguments if isinstance(argument, ScratchBuffer)}
    return {placeholder: aligned_empty((BLOCK_SIZE,), placeholder.dtype) for placeholder in placeholders}


def slice_call(call: Call, start: int, stop: int, scratch_buffers: dict[ScratchBuffer, Array] | None = None) -> Call:
    """Restrict an elementwise `call` to elements `start:stop`, and replace placeholders with `scratch_buffers`."""
    arguments = []
    for argument in call.arguments:
        if scratch_buffers and isinstance(argument, ScratchBuffer):
            arguments.append(scratch_buffers[argument][: stop - start])
        else:
            arguments.append(slice_argument(argument, start, stop))
    return call._replace(arguments=tuple(arguments))


def partition_chain(arguments: tuple[Any, ...], thread_count: int) -> list[tuple[Any, ...]]:
    """Partition the arguments of `run_chain` by element range."""
    size, *calls = arguments
    return [
        (stop - start, *(slice_call(call, start, stop) for call in calls))
        for start, stop in split_element_range(size, thread_count)
    ]


def partition_sequence(calls: tuple[Call, ...], thread_count: int) -> list[tuple[Any, ...]]:
    """Partition the arguments of `run_sequence`.

    Thread i gets partition i of every call, as it would without merging, because that data may be in its cache.
    """
    calls_by_thread: list[list[Call]] = [[] for _ in range(thread_count)]
    for call in calls:
        for thread_calls, arguments in zip(calls_by_thread, call.partition_arguments(thread_count), strict=False):
            thread_calls.append(call._replace(arguments=arguments))
    return [tuple(thread_calls) for thread_calls in calls_by_thread if thread_calls]
