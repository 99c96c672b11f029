"""The recorder of a step, which tracks the external tensors, gradients, counters and learning rates that it uses.

No kernel runs during recording, and every change that the step makes to that state is undone afterward. A replay
applies the changes as effects.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from minigrad.arrays import FLOAT64, Array, get_base_id
from minigrad.autograd.hooks import Hook
from minigrad.autograd.tape import Operation, tape
from minigrad.autograd.tensor import Tensor, conform_gradient, is_tensor
from minigrad.compiler import attribute_names
from minigrad.compiler.dependencies import DependencyScanner
from minigrad.compiler.guards import AttributeRef, Guards, compute_digest
from minigrad.compiler.tracers import ArrayTracer, FloatTracer
from minigrad.kernels import copying
from minigrad.optim.param_groups import ParamGroup
from minigrad.runtime.launch import Call, CallRecorder, ScalarRef, StepCounter

_SAVED_TENSOR_ATTRIBUTES = (
    attribute_names.TENSOR_ARRAY,
    attribute_names.TENSOR_IS_ALIASED,
    attribute_names.TENSOR_GRAD,
)


@dataclass(eq=False)
class ExternalTensor:
    """A tensor that outlives the step: an argument, or a tensor that the function captures."""

    tensor: Tensor  # for an argument, its tracer
    array: Array  # the memory that the recorded kernels access
    saved_attributes: dict[str, Any]  # restored on `tensor` after recording
    is_copied_in: bool = False  # if true, `array` is a buffer of the recording, filled before each replay
    argument_index: int | None = None  # None for a captured tensor
    uses_grad: bool = False  # whether the step reads or assigns `.grad`
    reads_grad: bool = False  # whether it reads `.grad` before assigning it
    incoming_grad: Array | None = None  # the buffer for the gradient that the tensor has before the step


class Effects(NamedTuple):
    """The changes to Python state that the step has made before the kernel call at `call_index`."""

    call_index: int
    grads: dict[ExternalTensor, Array | None]
    assigned_arrays: dict[ExternalTensor, Array]  # for tensors whose `.data` was assigned
    requires_grad: dict[ExternalTensor, bool]  # for arguments only
    assigned_flags: list[tuple[AttributeRef, Any]]
    counter_increments: dict[StepCounter, int]
    assigned_lrs: list[tuple[ParamGroup, Array]]


class LearningRateInput(NamedTuple):
    """A learning rate that is written to `array` before each replay."""

    group: ParamGroup
    step_offset: int  # the number of earlier steps of this group's optimizer in the recording
    array: Array


class ConstantRead(NamedTuple):
    """An external array that the kernel call at `call_index` reads, with its digest at the time of that call."""

    call_index: int
    array: Array
    digest: bytes


class StepRecorder(CallRecorder, Hook):
    """The full `Recorder`. It tracks the step's external state, and guards its dependencies if `is_guarded` is true."""

    observes_ops = True

    def __init__(self, is_guarded: bool) -> None:
        super().__init__()
        self.is_guarded = is_guarded
        self.guards = Guards()
        self.scanner = DependencyScanner(self.guards)
        self.external_tensors: dict[int, ExternalTensor] = {}  # by the id of the tensor
        self.ancestor_ids: set[int] = set()  # of the captured tensors, and of all tensors on their tapes
        self.counter_refs: dict[StepCounter, list[ScalarRef]] = {}  # one for each increment of the counter
        self.lr_inputs: dict[tuple[int, int], LearningRateInput] = {}  # by `(id(group), step_offset)`
        self.partial_effects: list[Effects] = []  # one for each call that may raise
        self.replay_checks: dict[Callable[[], None], None] = {}  # an ordered set
        self.constant_reads: list[ConstantRead] = []
        self._assigned_lrs: dict[int, tuple[ParamGroup, Array]] = {}  # by the id of the group
        self._intermediates: dict[int, Tensor] = {}  # created by the step, and kept alive so that ids stay unique

    def add_call(self, call: Call) -> None:
        """Append `call` to the recording."""
        if call.may_raise:
            self.partial_effects.append(self.collect_effects())
        if self.is_guarded:
            for argument in call.arguments[call.writes :]:
                if isinstance(argument, np.ndarray) and not self.owns_array(argument):
                    self.constant_reads.append(ConstantRead(call.recorded_index, argument, compute_digest(argument)))
        super().add_call(call)

    def owns_array(self, array: Array) -> bool:
        """Return whether `array` is a buffer of this recording, or a view of one."""
        return get_base_id(array) in self.buffers

    def collect_effects(self) -> Effects:
        """Return the changes to Python state that the step has made so far."""
        grads = {}
        assigned_arrays = {}
        requires_grad = {}
        for external in self.external_tensors.values():
            tensor = external.tensor
            if external.uses_grad:
                grads[external] = tensor._grad
            if tensor._array is not external.array:
                assigned_arrays[external] = tensor._array
            is_argument = external.argument_index is not None
            if is_argument and tensor.requires_grad != external.saved_attributes[attribute_names.TENSOR_REQUIRES_GRAD]:
                requires_grad[external] = tensor.requires_grad
        return Effects(
            call_index=len(self.calls),
            grads=grads,
            assigned_arrays=assigned_arrays,
            requires_grad=requires_grad,
            assigned_flags=self.guards.find_changed_attributes(),
            counter_increments={counter: len(refs) for counter, refs in self.counter_refs.items()},
            assigned_lrs=list(self._assigned_lrs.values()),
        )

    def restore_state(self) -> None:
        """Undo the step's changes to external tensors and to guarded state."""
        for external in self.external_tensors.values():
            vars(external.tensor).update(external.saved_attributes)
        self.guards.restore_state()
        self._intermediates.clear()

    def narrow_guards(self, executed_code: Container[CodeType]) -> None:
        """Rebuild the guards from `executed_code` only. The first scan had to enter every method with a used name."""
        externals = self.external_tensors.values()
        tracers = [external.tensor for external in externals if external.argument_index is not None]
        self.guards = Guards()
        DependencyScanner(self.guards, executed_code, excluded_objects=tracers).add_roots(*self.scanner.roots)

    # Tensors

    def capture_tensor(self, tensor: Tensor) -> ExternalTensor | None:
        """Track `tensor` as external and return its entry, or return None if the step created it."""
        if id(tensor) not in self.external_tensors:
            if tensor.is_array_tracer or id(tensor) in self._intermediates or self.owns_array(tensor._array):
                return None
            self._register_external(tensor)
            self.ancestor_ids.update(map(id, tape(tensor)))
            self.add_guards(tensor)
        return self.external_tensors[id(tensor)]

    def register_copied_tensor(self, tensor: Tensor, argument_index: int | None = None) -> ExternalTensor:
        """Record `tensor` against a private buffer, so that it may have a different array at each replay."""
        external = self._register_external(tensor)
        external.is_copied_in = True
        external.argument_index = argument_index
        if argument_index is None:
            tensor._array = external.array = self.allocate_buffer(tensor.shape, tensor.dtype)
            self.add_guards(tensor)
        else:
            external.saved_attributes[attribute_names.TENSOR_REQUIRES_GRAD] = tensor.requires_grad
            self.scanner.visited[id(tensor)] = tensor
        tensor._is_aliased = True
        return external

    def _register_external(self, tensor: Tensor) -> ExternalTensor:
        """Save the tensor's state on first use only: later, it may hold an uninitialized buffer of the recording."""
        if id(tensor) not in self.external_tensors:
            saved_attributes = {name: getattr(tensor, name) for name in _SAVED_TENSOR_ATTRIBUTES}
            self.external_tensors[id(tensor)] = ExternalTensor(tensor, tensor._array, saved_attributes)
        return self.external_tensors[id(tensor)]

    def on_forward(self, op: Operation, inputs: Sequence[Tensor], values: Sequence[Array], result: Tensor) -> None:
        """Track the external `inputs` of an op, and mark its `result` as an intermediate."""
        for x in inputs:
            self.capture_tensor(x)
        self.mark_intermediate(result)

    def mark_intermediate(self, tensor: Tensor) -> None:
        """Mark `tensor` as created by the step, even if it is a view of external memory."""
        self._intermediates[id(tensor)] = tensor

    def read_grad(self, tensor: Tensor) -> ArrayTracer | None:
        """Return a tracer for `tensor.grad`, or None if it has no gradient."""
        external = self.capture_tensor(tensor)
        if external is not None and not external.uses_grad:
            external.uses_grad = external.reads_grad = True
            if tensor._grad is not None:
                tensor._grad = external.incoming_grad = self.allocate_buffer(tensor.shape, tensor.dtype)
        return None if tensor._grad is None else ArrayTracer(tensor._grad)

    def assign_grad(self, tensor: Tensor, value: Any) -> Array | None:
        """Record the assignment `tensor.grad = value`, and return the array to store as the gradient."""
        external = self.capture_tensor(tensor)
        if external is not None:
            external.uses_grad = True
        if value is None:
            return None
        array = conform_gradient(value, tensor._array)
        return array if not is_tensor(value) and self.owns_array(array) else copying.copy(array)

    def make_array_tracer(self, array: Array) -> ArrayTracer:
        """Return a tracer that represents `array` to the step's Python code."""
        return ArrayTracer(array)

    def make_scalar_tracer(self, array: Array) -> FloatTracer:
        """Return a tracer that represents the zero-dimensional `array` as a float."""
        return FloatTracer(array)

    # Optimizers

    def advance_counter(self, counter: StepCounter) -> ScalarRef:
        """Record an increment of `counter`, and return a reference to its incremented value in each replay."""
        value_ref = ScalarRef(np.zeros(1, np.int64))
        self.counter_refs.setdefault(counter, []).append(value_ref)
        return value_ref

    def get_lr_buffer(self, group: ParamGroup) -> Array:
        """Return the buffer that will hold the learning rate of the next step of `group`."""
        if id(group) in self._assigned_lrs:
            return self._assigned_lrs[id(group)][1]
        self.add_guards(group)
        has_schedule = callable(group.data.get("lr"))
        step_offset = len(self.counter_refs.get(group.steps, ())) if has_schedule else 0
        key = (id(group), step_offset)
        if key not in self.lr_inputs:
            self.lr_inputs[key] = LearningRateInput(group, step_offset, self.allocate_buffer((), FLOAT64))
        return self.lr_inputs[key].array

    def assign_lr(self, group: ParamGroup, lr: Array) -> None:
        """Record the assignment `group["lr"] = lr`."""
        self.add_guards(group)
        self._assigned_lrs[id(group)] = (group, lr)

    # Other dependencies

    def add_guards(self, value: Any) -> None:
        """Guard `value` and every object that is reachable from it, unless the recording is unguarded."""
        if self.is_guarded:
            self.scanner.add_roots(value)

    def add_replay_check(self, check: Callable[[], None]) -> None:
        """Register `check` to be called before each replay. It raises if the replay must not run."""
        self.replay_checks[check] = None
