"""Recording a step by running it once on tracers, and comparing two recordings."""

import gc
import random
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from minigrad.arrays import Array, get_address, get_base_id
from minigrad.autograd.hooks import suspend_step_hooks, use_hooks
from minigrad.autograd.tensor import Tensor, get_array
from minigrad.compiler.arguments import (
    ArgumentKey,
    Arguments,
    DuplicateInput,
    InputSpec,
    TreeStructure,
    compute_constant_key,
    flatten_tree,
    unflatten_tree,
)
from minigrad.compiler.guards import compute_digest
from minigrad.compiler.recorder import Effects, ExternalTensor, StepRecorder
from minigrad.compiler.tracers import ArrayTracer, FloatTracer, mark_boundary
from minigrad.kernels import copying
from minigrad.runtime.code_origin import is_library_frame
from minigrad.runtime.launch import Call, CompileError, ScalarRef, SourceLine, get_active_recorder, record_launches


class Output(NamedTuple):
    """A tensor that the step returns."""

    array: Array
    requires_grad: bool


class Recording(StepRecorder):
    """A recorder that has recorded a complete step."""

    inputs: dict[int, ExternalTensor]  # by argument index
    output_structure: TreeStructure
    outputs: list[Output | None]  # one for each leaf of the return value, which may be None
    final_effects: Effects
    unsupported_effect: str | None = None  # the error message, if the step has an effect that a replay cannot repeat

    def build_return_value(self, arrays: Iterable[Array]) -> Any:
        """Return the step's nested return value, given one array for each output that is not None."""
        array_iterator = iter(arrays)
        tensors = [
            None if output is None else _wrap_output(next(array_iterator), output.requires_grad)
            for output in self.outputs
        ]
        return unflatten_tree(self.output_structure, iter(tensors))


def _wrap_output(array: Array, requires_grad: bool) -> Tensor:
    tensor = Tensor.from_array(array)
    if requires_grad:
        mark_boundary(tensor)
    return tensor


@dataclass
class RecordingRequest:
    """A function, and the arguments and options to record it with."""

    function: Callable[..., Any]
    arguments: Arguments
    argument_keys: tuple[ArgumentKey, ...]
    copied_tensors: Iterable[Tensor]  # captured tensors to copy in before each replay
    guard_roots: Sequence[Any] | None  # guarded in addition to the function and its arguments. None disables guards
    visited_ids: Set[int] = frozenset()  # of every object that the latest attempt encountered

    def record_step(self, narrow_guards: bool = False) -> Recording:
        """Record the step without side effects. Raise `CompileError` if a replay could not reproduce it.

        `narrow_guards` restricts the guards to the code that ran, which is useful only if the recording is cached.
        """
        recording = self._attempt_recording(narrow_guards)
        if recording.unsupported_effect is not None:
            line = self._find_line(lambda recorder: recorder.guards.describe_unsupported_effect() is not None)
            raise CompileError(recording.unsupported_effect, line)
        for call_index, array, digest in recording.constant_reads:
            if compute_digest(array) != digest:
                cause = "it changes a NumPy array after an op has read it, so a replay would read only the final values"
                raise CompileError(cause, self.find_call_line(call_index))
        return recording

    def _attempt_recording(self, narrow_guards: bool = False) -> Recording:
        recording = Recording(is_guarded=self.guard_roots is not None)
        try:
            for tensor in self.copied_tensors:
                recording.register_copied_tensor(tensor)
            args, kwargs = unflatten_tree(self.arguments.structure, iter(self._create_tracers(recording)))
            if self.guard_roots is not None:
                recording.scanner.add_roots(self.function, *self.guard_roots, *args, *kwargs.values())
                recording.guards.add_random_state(lambda: (np.random.get_state(legacy=False), random.getstate()))
            with (
                record_launches(recording),
                use_hooks(recording),
                suspend_step_hooks(),
                _trace_executed_code(narrow_guards and recording.is_guarded) as executed_code,
            ):
                _record_outputs(recording, self.function(*args, **kwargs), self.function)
                _record_final_effects(recording)
            if recording.error is not None:
                raise recording.error
            recording.unsupported_effect = recording.guards.describe_unsupported_effect()
        except Exception as error:
            # NumPy or the step may have caught the original CompileError and raised a different exception.
            if recording.error is not None and recording.error is not error:
                raise recording.error from None
            raise
        finally:
            recording.restore_state()
            self.visited_ids = {*recording.scanner.visited, *recording.external_tensors, *recording.ancestor_ids}
        if executed_code:
            recording.narrow_guards(executed_code)
        return recording

    def _create_tracers(self, recording: Recording) -> list[Any]:
        """Return the argument leaves with each input replaced by a tracer, and fill `recording.inputs`."""
        recording.inputs = {}
        leaves = list(self.arguments.leaves)
        for index, key in enumerate(self.argument_keys):
            if isinstance(key, DuplicateInput):
                leaves[index] = leaves[key.first_index]
            elif isinstance(key, InputSpec):
                leaves[index] = self._create_tracer(index, key, recording.allocate_buffer(key.shape, key.dtype))
                recording.inputs[index] = recording.register_copied_tensor(leaves[index], index)
        return leaves

    def _create_tracer(self, index: int, spec: InputSpec, array: Array) -> Tensor:
        if spec.kind == "float":
            return FloatTracer(array, frozenset([index]))
        if spec.kind != "tensor":
            return ArrayTracer(array, is_scalar=spec.kind == "element")
        tracer = Tensor.from_array(array)
        tracer.requires_grad = spec.requires_grad
        tracer._grad = None if self.arguments.is_scan else self.arguments.leaves[index]._grad
        if not spec.is_leaf:
            mark_boundary(tracer)
        return tracer

    def find_call_line(self, call_index: int) -> SourceLine | None:
        """Return the line of user code that launches the kernel call at `call_index`."""
        return self._find_line(lambda recorder: len(recorder.calls) > call_index)

    def _find_line(self, predicate: Callable[[StepRecorder], bool]) -> SourceLine | None:
        """Record again under a trace function, and return the line of user code that makes `predicate` true."""
        last_line: SourceLine | None = None
        is_found = False

        def trace_line(frame: FrameType, event: str, _: Any) -> Any:
            nonlocal last_line, is_found
            recorder = get_active_recorder()
            if is_found or is_library_frame(frame) or not isinstance(recorder, StepRecorder):
                return None
            if predicate(recorder):
                is_found = True
                return None
            caller = frame.f_back
            if event == "return" and caller is not None and not is_library_frame(caller):
                frame = caller
            last_line = (frame.f_code.co_filename, frame.f_lineno)
            return trace_line

        previous_trace = sys.gettrace()
        was_gc_enabled = gc.isenabled()
        gc.disable()  # a finalizer can run at any point, and its line would be reported
        sys.settrace(trace_line)
        try:
            self._attempt_recording()
        finally:
            sys.settrace(previous_trace)
            if was_gc_enabled:
                gc.enable()
        return last_line


@contextmanager
def _trace_executed_code(is_enabled: bool) -> Iterator[set[CodeType]]:
    """Collect the code objects that run in the block. The set stays empty if a debugger uses `sys.settrace`."""
    executed_code: set[CodeType] = set()

    def trace_call(frame: FrameType, *_: Any) -> None:
        executed_code.add(frame.f_code)

    if is_enabled and sys.gettrace() is None:
        sys.settrace(trace_call)
    try:
        yield executed_code
    finally:
        if sys.gettrace() is trace_call:
            sys.settrace(None)
        else:
            executed_code.clear()


def _record_outputs(recording: Recording, return_value: Any, function: Callable[..., Any]) -> None:
    leaves: list[Any] = []
    recording.output_structure = flatten_tree(return_value, leaves)
    recording.outputs = []
    for leaf in leaves:
        if leaf is None:
            recording.outputs.append(None)
        elif isinstance(leaf, Tensor | np.ndarray | np.generic | int | float):
            requires_grad = isinstance(leaf, Tensor) and leaf.requires_grad
            recording.outputs.append(Output(copying.copy(get_array(leaf)), requires_grad))
        else:
            code = getattr(function, "__code__", None)
            cause = f"it returns a {type(leaf).__name__}; expected tensors or None, nested in tuples, lists or dicts"
            raise CompileError(cause, None if code is None else (code.co_filename, code.co_firstlineno))


def _record_final_effects(recording: Recording) -> None:
    """Set `final_effects`, and record the copies that make one step's final state the next scan step's input."""
    recording.final_effects = effects = recording.collect_effects()
    externals = recording.external_tensors.values()
    incoming_grad_ids = {
        get_base_id(external.incoming_grad) for external in externals if external.incoming_grad is not None
    }
    # A gradient that aliases an incoming one is copied first, because the second loop overwrites those buffers.
    for external, grad in effects.grads.items():
        if grad is not None and grad is not external.incoming_grad and get_base_id(grad) in incoming_grad_ids:
            effects.grads[external] = copying.copy(grad)
    for external, grad in effects.grads.items():
        if grad is not None and external.incoming_grad is not None and grad is not external.incoming_grad:
            copying.assign(external.incoming_grad, grad)
    for external, array in effects.assigned_arrays.items():
        if external.is_copied_in and external.argument_index is None:
            copying.assign(external.array, array)


def find_error_line(error: BaseException) -> SourceLine | None:
    """Return the innermost line of user code in the traceback of `error`."""
    lines = [
        (frame.f_code.co_filename, line_number)
        for frame, line_number in traceback.walk_tb(error.__traceback__)
        if not is_library_frame(frame)
    ]
    return lines[-1] if lines else None


def find_first_difference(old: Recording, new: Recording) -> int | None:
    """Return the index of the first call that differs in its kernel, dataflow or constants, or None."""
    new_buffer_ids: dict[int, int] = {}  # for each buffer of `old`, the corresponding buffer of `new`

    def is_same_argument(a: Any, b: Any, is_written: bool) -> bool:
        if isinstance(a, ScalarRef) and isinstance(b, ScalarRef):
            return not old.owns_array(a.array) or is_same_argument(a.array, b.array, False)
        if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
            return compute_constant_key(a) == compute_constant_key(b)
        if (a.shape, a.strides, a.dtype, old.owns_array(a)) != (b.shape, b.strides, b.dtype, new.owns_array(b)):
            return False
        if old.owns_array(a):
            old_offset = get_address(a) - get_address(old.buffers[get_base_id(a)])
            new_offset = get_address(b) - get_address(new.buffers[get_base_id(b)])
            is_same_buffer = new_buffer_ids.setdefault(get_base_id(a), get_base_id(b)) == get_base_id(b)
            return is_same_buffer and (old_offset == new_offset or not a.size)
        return get_address(a) == get_address(b) or (not is_written and np.array_equal(a, b, equal_nan=True))

    def is_same_call(old_call: Call, new_call: Call) -> bool:
        if old_call.kernel is not new_call.kernel:
            return False
        argument_pairs = enumerate(zip(old_call.arguments, new_call.arguments, strict=True))
        return all(is_same_argument(a, b, index < old_call.writes) for index, (a, b) in argument_pairs)

    for call_index, (old_call, new_call) in enumerate(zip(old.calls, new.calls, strict=False)):
        if not is_same_call(old_call, new_call):
            return call_index
    return None if len(old.calls) == len(new.calls) else min(len(old.calls), len(new.calls))
