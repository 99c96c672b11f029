"""Passes that reduce memory traffic: dead-code elimination, copy elision, sparse gradient clearing and buffer reuse."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from minigrad.arrays import Array, get_base_id
from minigrad.compiler.passes.dataflow import (
    Dataflow,
    Memory,
    collect_arrays,
    get_written_arrays,
    rebase_view,
    replace_arrays,
)
from minigrad.kernels.copying import copy_flat
from minigrad.kernels.indexing import scatter_add, scatter_add_incremental
from minigrad.runtime.launch import Call

# Only this many of the most recently freed buffers of a size class are searched for one that is large enough.
_MAX_REUSE_CANDIDATES = 8


def eliminate_dead_calls(calls: Sequence[Call], memory: Memory) -> list[Call]:
    """Remove each call that cannot raise and that writes only buffers which nothing reads."""
    live_ids = set(memory.persistent_ids)
    live_calls = []
    for call in reversed(calls):
        target_ids = map(get_base_id, get_written_arrays(call))
        if call.may_raise or any(target in live_ids or target not in memory.buffers for target in target_ids):
            live_ids.update(map(get_base_id, collect_arrays(call.arguments)))
            live_calls.append(call)
    return live_calls[::-1]


def elide_copies(calls: Sequence[Call], memory: Memory) -> list[Call]:
    """Replace a copy by its source if neither is written while the copy is in use.

    The tape copies each weight that it reads, and most of those copies qualify.
    """
    dataflow = Dataflow(calls, memory)
    sources: dict[int, Array] = {}  # by the allocation id of the elided copy

    def is_redundant(index: int, copy: Array, source: Array) -> bool:
        is_compatible = copy.dtype == source.dtype and source.flags.writeable
        if not (is_compatible and memory.is_temporary(get_base_id(copy)) and dataflow.find_producer(copy) == index):
            return False
        last_use = dataflow.use_indices[get_base_id(copy)][-1]
        return not dataflow.is_written_between(source, index, last_use)

    def redirect_to_source(array: Array) -> Array:
        allocation_id = get_base_id(array)
        if allocation_id not in sources:
            return array
        return rebase_view(array, memory.buffers[allocation_id], sources[allocation_id])

    remaining_calls = []
    for index, original_call in enumerate(calls):
        call = replace_arrays(original_call, redirect_to_source)
        if call.kernel is copy_flat and is_redundant(index, *call.arguments):
            copy, source = call.arguments
            sources[get_base_id(copy)] = source
        else:
            remaining_calls.append(call)
    return remaining_calls


def clear_only_used_rows(calls: Sequence[Call], memory: Memory) -> Sequence[Call]:
    """Make the cost of an embedding's gradient proportional to the batch size instead of the table size.

    If only the scatter writes the gradient, it is still zero except in the rows of the previous step.
    """
    scatter_indices = [index for index, call in enumerate(calls) if call.kernel is scatter_add]
    if not scatter_indices:
        return calls
    dataflow = Dataflow(calls, memory)
    new_calls = list(calls)
    for index in scatter_indices:
        out, values, row_indices = calls[index].arguments
        if len(out) > 2 * len(row_indices) and dataflow.find_producer(out) == index:
            out[...] = 0
            memory.persistent_ids.add(get_base_id(out))
            previous_row_indices = np.zeros_like(row_indices)
            arguments = (out, previous_row_indices, values, row_indices)
            new_calls[index] = Call(scatter_add_incremental, arguments, 2, *calls[index][3:])
    return new_calls


def reuse_buffers(calls: Sequence[Call], memory: Memory) -> list[Call]:
    """Move each temporary into the most recently freed buffer of similar size, which may still be in the CPU cache."""
    ids_by_call = [dict.fromkeys(map(get_base_id, collect_arrays(call.arguments))) for call in calls]
    last_uses = {allocation_id: index for index, ids in enumerate(ids_by_call) for allocation_id in ids}
    # The buffer that holds each allocation. None marks an allocation that is neither moved nor freed.
    assignments: dict[int, Array | None] = {}
    free_lists: dict[int, list[Array]] = defaultdict(list)  # by size class

    def acquire_buffer(original: Array) -> Array:
        free_list = free_lists[_get_size_class(original)]
        for index in range(len(free_list))[::-1][:_MAX_REUSE_CANDIDATES]:
            if free_list[index].nbytes >= original.nbytes:
                return free_list.pop(index)
        return original

    def relocate_array(array: Array) -> Array:
        allocation_id = get_base_id(array)
        target = assignments[allocation_id]
        if target is None or target is memory.buffers[allocation_id]:
            return array
        return rebase_view(array, memory.buffers[allocation_id], target)

    new_calls = []
    for index, (call, allocation_ids) in enumerate(zip(calls, ids_by_call, strict=True)):
        written_ids = set(map(get_base_id, get_written_arrays(call)))
        for allocation_id in allocation_ids:
            if allocation_id not in assignments:
                is_movable = allocation_id in written_ids and memory.is_temporary(allocation_id)
                assignments[allocation_id] = acquire_buffer(memory.buffers[allocation_id]) if is_movable else None
        new_calls.append(replace_arrays(call, relocate_array))
        for allocation_id in allocation_ids:
            buffer = assignments[allocation_id]
            if buffer is not None and last_uses[allocation_id] == index:
                free_lists[_get_size_class(buffer)].append(buffer)
    return new_calls


def _get_size_class(array: Array) -> int:
    """Return the exponent of the power of two that `array.nbytes` rounds up to."""
    return (array.nbytes - 1).bit_length()
