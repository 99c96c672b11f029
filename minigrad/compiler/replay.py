"""A recording prepared for execution: its optimized program, its staging buffers, and the memory that it accesses."""

import functools
from collections.abc import Iterator

import numpy as np

from minigrad.arrays import Array, BorrowedGradient, get_base_id
from minigrad.autograd.tensor import Tensor
from minigrad.compiler.passes import optimize_calls
from minigrad.compiler.passes.dataflow import Memory, collect_arrays, deduplicate_views, get_written_arrays
from minigrad.compiler.passes.fusion import merge_thread_stages
from minigrad.compiler.recorder import ExternalTensor
from minigrad.compiler.recording import Recording
from minigrad.runtime.launch import Call, ScalarRef
from minigrad.runtime.program import Program
from minigrad.runtime.staging import advance_counters, make_row_read_call, make_row_write_call
from minigrad.runtime.threads import THREAD_COUNT, force_single_thread

# A scan runs in chunks of steps. These limit the staging buffers, which have one row for each step of a chunk.
MAX_CHUNK_STEPS = 4096
MAX_CHUNK_BYTES = 2**20
# Below this many multiplications per thread, moving data between cores costs more than another core saves.
MIN_COST_PER_THREAD = 3_000_000


class Replay:
    """The program of one recording, and the buffers through which Python exchanges values with it.

    Step i of a chunk reads its inputs and learning rates from row i of their staging buffers, and writes its outputs
    to row i of the output buffers. `executor.py` generates the code that fills the buffers and runs the program.
    """

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.progress = np.zeros(2, np.int64)  # the number of completed steps, and the current row of the call table
        self._classify_memory()
        self.can_run_in_chunks = self._is_valid_after_step()
        self.borrowed_grads = dict(self._find_borrowed_grads())

        load_calls, store_calls = self._allocate_staging_buffers()
        self.unoptimized_calls = [*load_calls, *self._allocate_counters(), *recording.calls, *store_calls]
        self.memory = Memory(recording.buffers, set(map(get_base_id, self._iterate_persistent_arrays())))
        self.optimized_calls = optimize_calls(self.unoptimized_calls, self.memory)

        core_count = 1 if force_single_thread.get() else THREAD_COUNT
        total_cost = sum(call.cost for call in self.optimized_calls)
        thread_count = max(1, min(core_count, total_cost // MIN_COST_PER_THREAD))
        calls = merge_thread_stages(self.optimized_calls, thread_count) if thread_count > 1 else self.optimized_calls
        self.program = Program(calls, thread_count, self.progress)

    def _classify_memory(self) -> None:
        """Determine which allocations the step accesses, and which external tensors must be copied in or out."""
        recording = self.recording
        externals = recording.external_tensors.values()
        captured_tensors = [external for external in externals if external.argument_index is None]
        written_ids = {get_base_id(array) for call in recording.calls for array in get_written_arrays(call)}

        # Ids of allocations.
        self.accessed_ids = {get_base_id(array) for call in recording.calls for array in collect_arrays(call.arguments)}
        self.written_external_ids = written_ids - recording.buffers.keys()
        # Ids of tensors.
        self.captured_tensor_ids = {id(external.tensor) for external in captured_tensors} | recording.ancestor_ids

        self.direct_tensors = [external for external in externals if not external.is_copied_in]
        self.copy_in_tensors = [
            external
            for external in captured_tensors
            if external.is_copied_in and get_base_id(external.array) in self.accessed_ids
        ]
        self.copy_out_tensors = [
            external for external in externals if external.is_copied_in and get_base_id(external.array) in written_ids
        ]
        self.grad_input_tensors = [external for external in externals if external.reads_grad]
        self.written_argument_indices = {
            external.argument_index for external in self.copy_out_tensors if external.argument_index is not None
        }
        self.copies_tensors = bool(self.copy_in_tensors or self.copy_out_tensors or self.grad_input_tensors)

    def _is_valid_after_step(self) -> bool:
        """Return whether the recording still applies after one step, so that the next step needs no Python code."""
        effects = self.recording.final_effects
        if effects.assigned_flags or self.written_argument_indices:
            return False
        input_group_ids = {id(lr_input.group) for lr_input in self.recording.lr_inputs.values()}
        if any(id(group) in input_group_ids for group, _ in effects.assigned_lrs):
            return False
        return all(
            (effects.grads[external] is None) == (external.incoming_grad is None)
            for external in self.grad_input_tensors
            if external.argument_index is None
        )

    def _find_borrowed_grads(self) -> Iterator[tuple[ExternalTensor, BorrowedGradient]]:
        """Yield the gradients that `.grad` can refer to without a copy.

        The next replay overwrites their memory, so it must be certain to reassign `.grad` as well, even if it raises.
        """
        recording = self.recording
        first_write_indices = {
            get_base_id(array): call.recorded_index
            for call in reversed(recording.calls)
            for array in get_written_arrays(call)
        }
        for external, grad in recording.final_effects.grads.items():
            is_argument = external.argument_index is not None
            if grad is None or is_argument or external.reads_grad or not recording.owns_array(grad):
                continue
            write_index = first_write_indices.get(get_base_id(grad), 0)
            later_effects = (effects for effects in recording.partial_effects if effects.call_index >= write_index)
            if external in next(later_effects, recording.final_effects).grads:
                yield external, grad.view(BorrowedGradient)

    def _allocate_staging_buffers(self) -> tuple[list[Call], list[Call]]:
        """Allocate the staging buffers, and return the calls that load a step's inputs and store its outputs."""
        inputs = self.recording.inputs
        lr_inputs = self.recording.lr_inputs.values()
        input_arrays = [external.array for external in inputs.values()] + [lr_input.array for lr_input in lr_inputs]
        output_arrays = [output.array for output in self.recording.outputs if output is not None]
        bytes_per_step = sum(array.nbytes for array in (*input_arrays, *output_arrays))
        self.max_chunk_steps = max(1, min(MAX_CHUNK_STEPS, MAX_CHUNK_BYTES // max(1, bytes_per_step)))

        def allocate_buffer(array: Array) -> Array:
            return np.empty((self.max_chunk_steps, *array.shape), array.dtype)

        self.input_buffers = {index: allocate_buffer(external.array) for index, external in inputs.items()}
        self.lr_buffers = [(lr_input, allocate_buffer(lr_input.array)) for lr_input in lr_inputs]
        self.output_buffers = [allocate_buffer(array) for array in output_arrays]

        load_calls = [
            make_row_read_call(array, staging_buffer, self.progress)
            for array, staging_buffer in zip(input_arrays, self.get_incoming_buffers(), strict=True)
        ]
        store_calls = [
            make_row_write_call(staging_buffer, array, self.progress)
            for array, staging_buffer in zip(output_arrays, self.output_buffers, strict=True)
        ]
        return load_calls, store_calls

    def _allocate_counters(self) -> list[Call]:
        """Place all counter references in `counter_values`, and return the call, if any, that increments them."""
        increments = self.recording.final_effects.counter_increments
        refs = [
            (counter, ordinal, ref)
            for counter, counter_refs in self.recording.counter_refs.items()
            for ordinal, ref in enumerate(counter_refs, 1)
        ]
        self.counter_values = np.zeros(len(refs), np.int64)
        # Each step starts by adding `strides`, so an element is initialized to one stride below its first value.
        self.counter_offsets = [(counter, ordinal - increments[counter]) for counter, ordinal, _ in refs]
        strides = np.array([increments[counter] for counter, _, _ in refs], np.int64)
        for index, (_, _, ref) in enumerate(refs):
            ref.array = self.counter_values[index : index + 1]
        return [Call(advance_counters, (self.counter_values, strides))] if refs else []

    def _iterate_persistent_arrays(self) -> Iterator[Array]:
        """Yield the arrays that Python reads or fills, which the passes must not eliminate or reuse."""
        recording = self.recording
        for effects in (*recording.partial_effects, recording.final_effects):
            yield from (grad for grad in effects.grads.values() if grad is not None)
            yield from effects.assigned_arrays.values()
            yield from (lr for _, lr in effects.assigned_lrs)
        for external in recording.external_tensors.values():
            if external.incoming_grad is not None:
                yield external.incoming_grad
            if external.is_copied_in:
                yield external.array
        for call in recording.calls:
            yield from (argument.array for argument in call.arguments if isinstance(argument, ScalarRef))

    @functools.cached_property
    def written_external_arrays(self) -> list[Array]:
        """The distinct arrays that the step writes and that the recording does not own."""
        written_arrays = (array for call in self.recording.calls for array in get_written_arrays(call))
        return deduplicate_views(array for array in written_arrays if get_base_id(array) in self.written_external_ids)

    def get_incoming_buffers(self) -> list[Array]:
        """Return the staging buffers of the inputs, followed by those of the learning rates."""
        return [*self.input_buffers.values(), *(staging_buffer for _, staging_buffer in self.lr_buffers)]

    def get_copied_tensors(self) -> list[Tensor]:
        """Return the distinct captured tensors that a replay copies in or assigns a new array to."""
        externals = dict.fromkeys([*self.copy_in_tensors, *self.recording.final_effects.assigned_arrays])
        return [external.tensor for external in externals if external.argument_index is None]

    def find_rebound_tensors(self) -> list[Tensor]:
        """Return the captured tensors whose array is no longer the one that the program accesses."""
        return [external.tensor for external in self.direct_tensors if external.tensor._array is not external.array]
