"""The Python code around a replay: checking the guards, copying inputs in, running the program, applying the effects.

This code is generated for each recording, because loops over the recording's lists would take as long as a small
model's step. Each `_generate_*` method yields lines of source. Single calls, scans, error handling and the profiler
all use the same methods. To read a generated function, pass it to `inspect.getsource`.

In generated source, `leaves` holds the flattened arguments, and a scan runs `step_count` steps from `first_step`.
"""

import functools
import math
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from minigrad.arrays import Array, aligned_full, get_base_id
from minigrad.autograd.tensor import Tensor
from minigrad.compiler.attribute_names import COUNTER_VALUE, TENSOR_ARRAY, TENSOR_GRAD, TENSOR_REQUIRES_GRAD
from minigrad.compiler.codegen import FunctionBuilder
from minigrad.compiler.recorder import Effects, ExternalTensor, LearningRateInput
from minigrad.compiler.replay import Replay
from minigrad.compiler.tracers import CompiledBoundary, FloatTracer
from minigrad.runtime.launch import CompileError, StepCounter

# Python handles Ctrl-C only between the chunks of a scan, so this bounds the delay.
MAX_CHUNK_SECONDS = 0.05


class Executor:
    """The generated functions of one replay. Each is generated on first use."""

    def __init__(self, replay: Replay) -> None:
        self.replay = replay
        self._seconds_per_step = math.inf

    @functools.cached_property
    def check_guards(self) -> Callable[[Sequence[Any], bool], bool]:
        """A function of `(leaves, is_scan)` that returns whether the recording is valid, apart from array contents."""
        return _build_guard_function(self.replay)

    @functools.cached_property
    def run_step(self) -> Callable[[Sequence[Any]], Any]:
        """A function of `leaves` that runs a single call and returns the step's return value."""
        return _ReplayGenerator(self.replay, is_scan=False).build_step_function()

    @functools.cached_property
    def _chunk_function(self) -> Callable[[Sequence[Any], int, int], None]:
        return _ReplayGenerator(self.replay, is_scan=True).build_chunk_function()

    def compute_chunk_size(self) -> int:
        """Return the maximum number of steps for the next `run_chunk`."""
        if not self.replay.can_run_in_chunks:
            return 1
        return max(1, min(self.replay.max_chunk_steps, int(MAX_CHUNK_SECONDS / self._seconds_per_step)))

    def run_chunk(self, leaves: Sequence[Any], first_step: int, step_count: int) -> list[Array]:
        """Run `step_count` steps of a scan, and return the stacked outputs as views that the next run overwrites."""
        chunk_function = self._chunk_function
        start_time = time.perf_counter()
        chunk_function(leaves, first_step, step_count)
        self._seconds_per_step = max(time.perf_counter() - start_time, 1e-9) / step_count
        return [staging_buffer[:step_count] for staging_buffer in self.replay.output_buffers]


def copy_inputs(replay: Replay, leaves: Sequence[Any]) -> None:
    """Fill the buffers of `replay` for a single call, without running the program."""
    _ReplayGenerator(replay, is_scan=False).build_copy_in_function()(leaves)


def _build_guard_function(replay: Replay) -> Callable[[Sequence[Any], bool], bool]:
    builder = FunctionBuilder()
    conditions = []
    # A step that reads `.grad` was recorded either with or without a gradient.
    for external in replay.grad_input_tensors:
        if external.argument_index is None:
            has_no_grad = f"{builder.bind(external.tensor)}.{TENSOR_GRAD} is None"
        elif external.tensor.is_array_tracer:
            has_no_grad = "True"
        else:
            has_no_grad = f"is_scan or leaves[{external.argument_index}].{TENSOR_GRAD} is None"
        conditions.append(f"({has_no_grad})" if external.incoming_grad is None else f"not ({has_no_grad})")
    conditions += replay.recording.guards.generate_conditions(builder)
    for external in replay.direct_tensors:
        conditions.append(f"{builder.bind(external.tensor)}.{TENSOR_ARRAY} is {builder.bind(external.array)}")
    body = [
        "try:",
        f"    if {' and '.join(conditions) or 'True'}:",
        "        return True",
        "except KeyError:",
        "    pass",
        "return False",
    ]
    return builder.build_function("check_guards(leaves, is_scan)", body)


class _ReplayGenerator:
    """Generates one function of `replay`, for a scan or for a single call."""

    def __init__(self, replay: Replay, is_scan: bool) -> None:
        self._replay = replay
        self._recording = replay.recording
        self._is_scan = is_scan
        self._builder = FunctionBuilder()
        self._bind = self._builder.bind

    def build_step_function(self) -> Callable[..., Any]:
        """Return `run_step(leaves)`."""
        body = [*self._generate_run(), *self._generate_return()]
        return self._builder.build_function("run_step(leaves)", body)

    def build_chunk_function(self) -> Callable[..., None]:
        """Return `run_chunk(leaves, first_step, step_count)`."""
        return self._builder.build_function("run_chunk(leaves, first_step, step_count)", self._generate_run())

    def build_copy_in_function(self) -> Callable[..., None]:
        """Return `copy_inputs(leaves)`."""
        return self._builder.build_function("copy_inputs(leaves)", self._generate_copy_in())

    def build_recovery_function(self, partial_effects: Effects | None) -> Callable[..., None]:
        """Return `apply_effects(leaves, first_step, step_count)`, for an error after `step_count` completed steps."""
        body = [*self._generate_copy_out(), "if step_count:"]
        final_lines = list(self._generate_effects(self._recording.final_effects, "step_count"))
        body += [f"    {line}" for line in final_lines or ["pass"]]
        if partial_effects is not None:
            body += self._generate_effects(partial_effects)
        return self._builder.build_function("apply_effects(leaves, first_step, step_count)", body)

    def _generate_run(self) -> Iterator[str]:
        program = self._replay.program
        error_handler = functools.partial(_apply_partial_effects, self._replay, self._is_scan)
        yield from self._generate_copy_in()
        yield "try:"
        if self._is_scan:
            yield f"    {self._bind(program.run)}(step_count)"
        else:
            yield f"    {self._bind(program.make_step_function())}()"
        yield "except BaseException as error:"
        yield f"    {self._bind(error_handler)}(error, leaves, {'first_step' if self._is_scan else 0})"
        yield "    raise"
        yield from self._generate_copy_out()
        yield from self._generate_effects(self._recording.final_effects, "step_count" if self._is_scan else None)

    # Before the program runs

    def _generate_copy_in(self) -> Iterator[str]:
        replay = self._replay
        bind = self._bind
        for check in self._recording.replay_checks:
            yield f"{bind(check)}()"
        for index, staging_buffer in replay.input_buffers.items():
            yield from self._generate_input_copy(index, staging_buffer)
        for index in replay.input_buffers:
            yield from self._generate_overlap_check(index)
        for lr_input, staging_buffer in replay.lr_buffers:
            yield from self._generate_lr_copy(lr_input, staging_buffer)
        for external in replay.copy_in_tensors:
            yield f"{bind(external.array)}[...] = {bind(external.tensor)}.{TENSOR_ARRAY}"
        for external in replay.grad_input_tensors:
            tensor = self._generate_tensor_reference(external)
            if external.incoming_grad is not None and tensor is not None:
                yield f"{bind(external.incoming_grad)}[...] = {bind(Tensor.get_checked_grad)}({tensor})"
        if replay.counter_offsets:
            # For a few integers, `pack_into` is faster than assigning a list to the array.
            layout = struct.Struct(f"{len(replay.counter_values)}q")
            values = [self._generate_counter_value(counter, offset) for counter, offset in replay.counter_offsets]
            yield f"{bind(layout.pack_into)}({bind(replay.counter_values.data)}, 0, {', '.join(values)})"
        yield f"{bind(replay.progress.data)}[0] = 0"

    def _generate_input_copy(self, index: int, staging_buffer: Array) -> Iterator[str]:
        """Assign the array or float of argument `index` to the local `input_<index>`, and copy it to its buffer."""
        tracer = self._recording.inputs[index].tensor
        name = f"input_{index}"
        yield f"{name} = leaves[{index}]" if tracer.is_array_tracer else f"{name} = leaves[{index}].{TENSOR_ARRAY}"
        if not self._is_scan:
            yield f"{self._bind(staging_buffer[0, ...])}[...] = {name}"
        elif type(tracer) is FloatTracer:
            yield f"{self._bind(staging_buffer)}[:step_count] = {name}"
        else:
            yield f"{self._bind(staging_buffer)}[:step_count] = {name}[first_step : first_step + step_count]"

    def _generate_overlap_check(self, index: int) -> Iterator[str]:
        """Reject an argument that overlaps other memory of the step if either is written: its copy would be stale."""
        replay = self._replay
        bind = self._bind
        allocation_id = f"{bind(get_base_id)}(input_{index})"
        if index in replay.written_argument_indices:
            conditions = [f"{allocation_id} in {bind(replay.accessed_ids)}"]
            other_indices = [other_index for other_index in replay.input_buffers if other_index != index]
            conditions += [f"{bind(np.shares_memory)}(input_{index}, input_{other})" for other in other_indices]
        elif replay.written_external_ids and type(self._recording.inputs[index].tensor) is not FloatTracer:
            conditions = [f"{allocation_id} in {bind(replay.written_external_ids)}"]
        else:
            return
        yield f"if {' or '.join(conditions)}:"
        yield f"    {bind(_raise_overlap_error)}({index})"

    def _generate_lr_copy(self, lr_input: LearningRateInput, staging_buffer: Array) -> Iterator[str]:
        bind = self._bind
        group = lr_input.group
        step = self._generate_counter_value(group.steps, lr_input.step_offset + 1)
        if self._is_scan:
            stride = self._recording.final_effects.counter_increments.get(group.steps, 0)
            yield f"{bind(staging_buffer)}[:step_count] = {bind(group.get_lrs)}({step}, step_count, {stride})"
        else:
            yield f"lr = {bind(group.data)}.get('lr')"
            yield f"{bind(staging_buffer.data)}[0] = lr if type(lr) is float else {bind(group.get_lr)}({step})"

    def _generate_counter_value(self, counter: StepCounter, offset: int) -> str:
        value = f"{self._bind(counter)}.{COUNTER_VALUE}"
        return f"{value} + {offset}" if offset else value

    # After the program has run

    def _generate_copy_out(self) -> Iterator[str]:
        """Copy each buffer that the step updated in place back to the caller's array or tensor."""
        bind = self._bind
        for external in self._replay.copy_out_tensors:
            tensor = self._generate_tensor_reference(external)
            if external.tensor.is_array_tracer and external.argument_index is not None:
                subscript = "first_step" if self._is_scan else "..."
                yield f"leaves[{external.argument_index}][{subscript}] = {bind(external.array)}"
            elif tensor is not None and external not in self._recording.final_effects.assigned_arrays:
                yield f"{bind(Tensor.get_storage)}({tensor})[...] = {bind(external.array)}"

    def _generate_effects(self, effects: Effects, repeat_count: str | None = None) -> Iterator[str]:
        """Apply `effects` once, or as often as the expression `repeat_count` specifies."""
        bind = self._bind
        for counter, increment in effects.counter_increments.items():
            total_increment = increment if repeat_count is None else f"{increment} * {repeat_count}"
            yield f"{bind(counter)}.{COUNTER_VALUE} += {total_increment}"
        for external, grad in effects.grads.items():
            if tensor := self._generate_tensor_reference(external):
                yield f"{tensor}.{TENSOR_GRAD} = {self._generate_grad_value(effects, external, grad)}"
        for external, array in effects.assigned_arrays.items():
            if tensor := self._generate_tensor_reference(external):
                yield f"{bind(_rebind_storage)}({tensor}, {bind(array)})"
        for external, requires_grad in effects.requires_grad.items():
            if tensor := self._generate_tensor_reference(external):
                yield f"{tensor}.{TENSOR_REQUIRES_GRAD} = {bind(requires_grad)}"
        for attribute, value in effects.assigned_flags:
            yield f"{bind(attribute.set_value)}({bind(value)})"
        for group, lr in effects.assigned_lrs:
            yield f"{bind(group)}['lr'] = {bind(lr)}.item()"

    def _generate_grad_value(self, effects: Effects, external: ExternalTensor, grad: Array | None) -> str:
        if effects is self._recording.final_effects and external in self._replay.borrowed_grads:
            return self._bind(self._replay.borrowed_grads[external])
        return "None" if grad is None else f"{self._bind(grad)}.copy()"

    def _generate_return(self) -> Iterator[str]:
        recording = self._recording
        copies = [f"{self._bind(staging_buffer[0, ...])}.copy()" for staging_buffer in self._replay.output_buffers]
        if recording.output_structure is not None:
            yield f"return {self._bind(recording.build_return_value)}([{', '.join(copies)}])"
        elif (output := recording.outputs[0]) is not None:  # a single tensor needs no unflattening
            yield f"result = {self._bind(Tensor.from_array)}({copies[0]})"
            if output.requires_grad:  # `mark_boundary`, inlined
                append_to_tape = self._bind(CompiledBoundary.append_to_tape)
                yield f"{append_to_tape}({self._bind(CompiledBoundary)}(), (), (), (), result)"
            yield "return result"

    def _generate_tensor_reference(self, external: ExternalTensor) -> str | None:
        """Return an expression for the caller's tensor, or None for an array argument or a scan's temporary slice."""
        if external.argument_index is None:
            return self._bind(external.tensor)
        if external.tensor.is_array_tracer or self._is_scan:
            return None
        return f"leaves[{external.argument_index}]"


def _apply_partial_effects(
    replay: Replay, is_scan: bool, error: BaseException, leaves: Sequence[Any], first_step: int
) -> None:
    """Apply the effects of every completed step, and of the failed step up to the kernel that raised `error`."""
    # A KeyboardInterrupt is raised only between steps, so it has no failed call.
    failed_call = replay.program.current_call if isinstance(error, Exception) else None
    partial_effects = None
    if failed_call is not None:
        for effects in replay.recording.partial_effects:
            if effects.call_index <= failed_call.recorded_index:
                partial_effects = effects
    apply_effects = _ReplayGenerator(replay, is_scan).build_recovery_function(partial_effects)
    apply_effects(leaves, first_step, replay.progress.item(0))
    if failed_call is not None and failed_call.error_handler is not None:
        failed_call.error_handler(*failed_call.arguments)


def _rebind_storage(tensor: Tensor, array: Array) -> None:
    """Give `tensor` a new array with the values of `array`, as an assignment to `.data` does."""
    tensor._array = aligned_full(array.shape, array, array.dtype)
    tensor._is_aliased = True


def _raise_overlap_error(argument_index: int) -> None:
    raise CompileError(
        f"argument {argument_index} shares memory with another array, and the step writes to one of them; pass a copy"
    )
