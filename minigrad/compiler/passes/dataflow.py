"""Dataflow analysis for the passes: the arrays that each call reads and writes, and the allocations that hold them.

An allocation id identifies an array together with all of its views. A buffer is an allocation that the recording owns.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.arrays import Array, get_address, get_base_id
from minigrad.compiler.attribute_names import KERNEL_PRESERVES_GRAD
from minigrad.runtime.launch import Call, ScalarRef


class Memory(NamedTuple):
    """The buffers of a recording. Every other allocation outlives the step."""

    buffers: Mapping[int, Array]  # by allocation id
    persistent_ids: set[int]  # buffers that Python reads or fills, or that carry values from one step to the next

    def is_temporary(self, allocation_id: int) -> bool:
        """Return whether the allocation is a buffer whose contents are needed only within one step."""
        return allocation_id in self.buffers and allocation_id not in self.persistent_ids

    def is_full_buffer(self, array: Array) -> bool:
        """Return whether `array` is a C-contiguous view, of any shape, of an entire nonempty buffer."""
        buffer = self.buffers.get(get_base_id(array))
        return buffer is not None and array.flags.c_contiguous and array.nbytes == buffer.nbytes > 0


def collect_arrays(arguments: Iterable[Any]) -> list[Array]:
    """Return the arrays in `arguments`, including those of scalar references and nested calls."""
    arrays = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            arrays.append(argument)
        elif type(argument) is ScalarRef:
            arrays.append(argument.array)
        elif type(argument) is Call:
            arrays += collect_arrays(argument.arguments)
    return arrays


def get_written_arrays(call: Call) -> list[Array]:
    """Return the arrays that `call` writes, or that its nested calls write."""
    if call.arguments and type(call.arguments[-1]) is Call:
        return [array for inner in call.arguments if type(inner) is Call for array in get_written_arrays(inner)]
    outputs, _ = split_arguments(call)
    return collect_arrays(outputs)


def deduplicate_views(arrays: Iterable[Array]) -> list[Array]:
    """Return one array for each distinct combination of address, shape and strides."""
    return list({(get_address(array), array.shape, array.strides): array for array in arrays}.values())


def is_parameter_update(call: Call) -> bool:
    """Return whether `call` runs a `Rule`'s generated kernel, whose second argument, the gradient, is read-only."""
    return hasattr(call.kernel, KERNEL_PRESERVES_GRAD)


def split_arguments(call: Call) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Return the arguments that `call` writes, and those that it only reads."""
    outputs = call.arguments[: call.writes]
    inputs = call.arguments[call.writes :]
    if is_parameter_update(call):
        return (outputs[0], *outputs[2:]), (outputs[1], *inputs)
    return outputs, inputs


class AccessSet:
    """The arrays that a group of calls writes, and all the arrays that it reads or writes."""

    def __init__(self, *calls: Call) -> None:
        self.written_arrays = [array for call in calls for array in get_written_arrays(call)]
        self.accessed_arrays = collect_arrays(calls)

    def update(self, other: AccessSet) -> None:
        """Add the accesses of `other`."""
        self.written_arrays += other.written_arrays
        self.accessed_arrays += other.accessed_arrays

    def find_conflicts(self, other: AccessSet) -> Iterator[tuple[Array, Array]]:
        """Yield each pair of possibly overlapping arrays, the first written by one set and the second in the other."""
        for writer, accessor in ((self, other), (other, self)):
            for written_array in writer.written_arrays:
                for accessed_array in accessor.accessed_arrays:
                    if np.may_share_memory(written_array, accessed_array):
                        yield written_array, accessed_array


def replace_arrays(call: Call, replace_array: Callable[[Array], Any]) -> Call:
    """Return a copy of `call` with `replace_array` applied to each array argument, also in nested calls."""
    arguments = []
    for argument in call.arguments:
        if isinstance(argument, np.ndarray):
            arguments.append(replace_array(argument))
        elif type(argument) is Call:
            arguments.append(replace_arrays(argument, replace_array))
        else:
            arguments.append(argument)
    return Call(call.kernel, tuple(arguments), *call[2:])


def rebase_view(view: Array, old_base: Array, new_base: Array) -> Array:
    """Return a view of `new_base` with the offset, shape and strides that `view` has in `old_base`."""
    # Reading an array's address is slow, so the common case of offset 0 is detected without it.
    has_zero_offset = view.size == 0 or (view.nbytes == old_base.nbytes and view.flags.forc)
    offset = 0 if has_zero_offset else get_address(view) - get_address(old_base)
    new_view = np.ndarray(view.shape, view.dtype, new_base, offset, view.strides)
    if not view.flags.writeable:
        new_view.flags.writeable = False
    return new_view


class Dataflow:
    """For each allocation, the indices of the calls that access it and of those that write it."""

    def __init__(self, calls: Sequence[Call], memory: Memory) -> None:
        self.memory = memory
        self.use_indices: dict[int, list[int]] = defaultdict(list)  # an index appears once for each argument
        # External allocations may overlap, so all writes to them are stored under the key None.
        self._writes: dict[int | None, list[tuple[int, Array]]] = defaultdict(list)
        for index, call in enumerate(calls):
            for array in collect_arrays(call.arguments):
                self.use_indices[get_base_id(array)].append(index)
            for array in get_written_arrays(call):
                self._get_candidate_writes(array).append((index, array))

    def _get_candidate_writes(self, array: Array) -> list[tuple[int, Array]]:
        allocation_id = get_base_id(array)
        return self._writes[allocation_id if allocation_id in self.memory.buffers else None]

    def find_producer(self, array: Array) -> int | None:
        """Return the index of the only call that writes the buffer `array`, if it fills it before any other use."""
        if not self.memory.is_full_buffer(array):
            return None
        writes = self._get_candidate_writes(array)
        if len(writes) != 1:
            return None
        index, written_array = writes[0]
        is_first_use = self.use_indices[get_base_id(array)][0] == index
        return index if is_first_use and self.memory.is_full_buffer(written_array) else None

    def is_written_between(self, array: Array, start: int, end: int) -> bool:
        """Return whether a call with `start < index <= end` may write to `array`."""
        writes = self._get_candidate_writes(array)
        first = bisect.bisect_right(writes, start, key=lambda write: write[0])
        last = bisect.bisect_right(writes, end, key=lambda write: write[0])
        return any(np.may_share_memory(array, written_array) for _, written_array in writes[first:last])
