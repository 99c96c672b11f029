"""Parameter groups: parameters that share hyperparameters, with the optimizer state of each parameter."""

import math
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from minigrad.arrays import FLOAT64, Array, Shape, aligned_full
from minigrad.autograd.tensor import Tensor, as_tensor
from minigrad.kernels.range_check import check_range
from minigrad.runtime.launch import Recorder, ScalarRef, StepCounter, get_active_recorder, raise_if_recording
from minigrad.validation import FLAG, NON_NEGATIVE, Range, Validator

if TYPE_CHECKING:
    from minigrad.optim.optimizer import Optimizer

# A constant, or a schedule: a function of the step t, counted from 1.
type LearningRate = float | Callable[[int], float]


@dataclass(frozen=True)
class Slot:
    """Declaration of a state array that an optimizer stores between steps, by default with one element per weight.

    A disabled slot has no array: a kernel receives None, so that numba compiles out that branch, and `Rule.update`
    receives 0. A boolean hyperparameter that enables or disables a slot is not passed to the kernel.

    Attributes:
        name: The array's name in `optimizer.state` and in saved files.
        start: The initial value, or the name of the hyperparameter that holds it. That hyperparameter is not passed to
            the kernel.
        when: The name of a hyperparameter that must be true or nonzero for the slot to be enabled.
        unless: The name of a hyperparameter that must be false or zero for the slot to be enabled.
        scalar: Whether the slot is a single float64 per parameter.
        shape: For a `ShapedRule` only. A shape, or a function `(hyperparameters, parameter)` that returns a shape, or
            None to disable the slot for that parameter. For a shared slot the function receives the list of the first
            group's parameters. The default is the parameter's shape, or `()` for a shared slot.
        shared: For a `ShapedRule` only. Whether the whole optimizer has one array, `self.shared.<name>`.
            `optimizer.state` lists it under the first parameter.
    """

    name: str
    start: float | str = 0.0
    when: str | None = None
    unless: str | None = None
    scalar: bool = False
    shape: Shape | Callable[[Any, Any], Shape | None] | None = None
    shared: bool = False


@dataclass
class SlotStorage:
    """The state of one parameter: a flat array and its logical shape per slot, and the update count `t`."""

    arrays: list[Array | None]
    shapes: list[Shape | None]
    t: StepCounter = field(default_factory=StepCounter)


class ParamGroup(UserDict[str, Any]):
    """A dict of "params", hyperparameters and string labels, as in PyTorch. Every assignment is validated.

    Attributes:
        optimizer_class: The class that declares the slots and the hyperparameter limits.
        steps: The optimizer's step counter.
        owns_shared_slots: Whether the shared slots are stored with this group's first parameter.
        revision: A counter that is incremented by every change that invalidates a recording.
        states: The state of each parameter.
        constant_hyperparameters: The cached result of `get_kernel_hyperparameters`, or None if lr is a schedule.
    """

    def __init__(
        self,
        defaults: Mapping[str, Any],
        entries: Mapping[str, Any],
        optimizer_class: type[Optimizer],
        steps: StepCounter,
        owns_shared_slots: bool,
    ) -> None:
        self.optimizer_class = optimizer_class
        self.steps = steps
        self.owns_shared_slots = owns_shared_slots
        self.revision = 0
        self._validators: dict[str, Validator] = {"lr": NON_NEGATIVE, "maximize": FLAG, **optimizer_class.limits}
        self._hyperparameter_names = list(defaults)
        self._kernel_argument_names = select_kernel_hyperparameters(defaults, self.slots, optimizer_class.limits)
        self.states: dict[Tensor, SlotStorage] = {}
        self.data = {name: self._validate_hyperparameter(name, value) for name, value in defaults.items()}
        self._cache_constant_hyperparameters()
        self.update({name: value for name, value in entries.items() if name != "params"})

        parameters = _validate_parameters(entries["params"])
        self.data["params"] = parameters
        slot_count = len(self.slots)
        self.states = {parameter: SlotStorage([None] * slot_count, [None] * slot_count) for parameter in parameters}
        self._allocate_slots()

    # Hyperparameters

    def __getitem__(self, name: str) -> Any:
        if name == "lr":
            recorder = get_active_recorder()
            if recorder is not None and not callable(self.data[name]):
                return recorder.make_scalar_tracer(recorder.get_lr_buffer(self))
        return self.data[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "params":
            raise ValueError("a group's params are fixed; use add_param_group to add parameters")
        if name not in self._hyperparameter_names:
            if not isinstance(value, str):
                raise ValueError(
                    f"unknown hyperparameter {name!r}; expected one of {', '.join(self._hyperparameter_names)}"
                )
            self.data[name] = value  # a label, such as "name"
            return
        recorder = get_active_recorder()
        if recorder is not None and name == "lr" and not callable(value):
            recorder.assign_lr(self, self._record_lr_validation(value))
            return
        raise_if_recording(f"it sets the optimizer's {name}; set that between calls")
        old_value = self.data[name]
        new_value = self._validate_hyperparameter(name, value)
        # lr is an input of a recording, so only a switch between a constant and a schedule invalidates it.
        invalidates_recording = callable(old_value) != callable(new_value) if name == "lr" else old_value != new_value
        if invalidates_recording:
            self.revision += 1
        self.data[name] = new_value
        self._cache_constant_hyperparameters()
        self._allocate_slots()

    def __ior__(self, entries: Any) -> Self:  # type: ignore[override, misc]
        self.update(entries)  # `UserDict.__ior__` would bypass `__setitem__`
        return self

    def __delitem__(self, name: str) -> None:
        if name in ("params", *self._hyperparameter_names):
            raise ValueError(f"cannot delete {name} from a parameter group; only labels can be deleted")
        del self.data[name]

    def get_hyperparameters(self) -> dict[str, Any]:
        """Return the hyperparameters by name, without "params" and the labels."""
        return {name: self.data[name] for name in self._hyperparameter_names}

    def get_labels(self) -> dict[str, str]:
        """Return the string entries that are not hyperparameters, such as "name"."""
        reserved_names = ("params", *self._hyperparameter_names)
        return {name: value for name, value in self.data.items() if name not in reserved_names}

    def get_lr(self, step: int) -> float:
        """Return the validated learning rate at `step`, or NaN if the optimizer has no `lr`."""
        lr = self.data.get("lr", np.nan)
        if callable(lr):
            return self._validators["lr"].check(f"the schedule's lr at step {step}", lr(step))
        return lr

    def get_lrs(self, first_step: int, step_count: int, stride: int) -> float | Array:
        """Return the learning rates of `step_count` steps that are `stride` apart, as one float if lr is constant."""
        schedule = self.data.get("lr")
        if not callable(schedule) or step_count == 1:
            return self.get_lr(first_step)
        lrs = np.array([schedule(first_step + i * stride) for i in range(step_count)])
        is_numeric = lrs.dtype.kind in "iuf" and lrs.ndim == 1
        # Validating the extremes covers every value: argmin and argmax also locate a NaN.
        indices_to_validate = (lrs.argmin(), lrs.argmax()) if is_numeric else range(step_count)
        for i in indices_to_validate:
            self.get_lr(first_step + int(i) * stride)
        return lrs

    def get_kernel_hyperparameters(self) -> list[Any]:
        """Return the hyperparameter values for the next eager step, in the order of the kernel's arguments."""
        return self._build_kernel_arguments(self.get_lr(self.steps.value + 1))

    def record_kernel_hyperparameters(self, recorder: Recorder) -> list[Any]:
        """Return the kernel's hyperparameter arguments for a recording, where lr is an input of each replay."""
        return self._build_kernel_arguments(ScalarRef(recorder.get_lr_buffer(self)))

    def _cache_constant_hyperparameters(self) -> None:
        lr = self.data.get("lr")
        self.constant_hyperparameters = None if callable(lr) else self._build_kernel_arguments(lr)

    def _build_kernel_arguments(self, lr: Any) -> list[Any]:
        return [lr if name == "lr" else self.data[name] for name in self._kernel_argument_names]

    def _validate_hyperparameter(self, name: str, value: Any) -> Any:
        if name == "lr" and callable(value):
            return value
        return self._validators.get(name, NON_NEGATIVE).check(name, value)

    def _record_lr_validation(self, value: Any) -> Array:
        """Return `value` as a float64 scalar array, and record a range check of it for every replay."""
        validator = self._validators["lr"]
        lr = as_tensor(value, np.float64).reshape(())._array
        if isinstance(validator, Range):
            check_range(lr, *validator.closed_bounds, lambda invalid_lr: validator.check("lr", invalid_lr.item()))
        return lr

    # Gradients and state

    def get_descent_gradient(self, parameter: Tensor) -> Array | None:
        """Return the gradient of `parameter`, negated under `maximize` because update rules always minimize."""
        g = parameter.get_checked_grad()
        if g is not None and self.data["maximize"]:
            return (-Tensor.from_array(g))._array
        return g

    @property
    def slots(self) -> Sequence[Slot]:
        """The slots that the optimizer class declares."""
        return self.optimizer_class.slots

    def get_named_state(self, parameter: Tensor) -> dict[str, Array]:
        """Return views of the enabled state arrays of `parameter`, by slot name and in their logical shapes."""
        state = self.states[parameter]
        return {
            slot.name: array.reshape(shape)
            for slot, array, shape in zip(self.slots, state.arrays, state.shapes, strict=True)
            if array is not None
        }

    def get_initial_value(self, slot: Slot) -> float:
        """Return the value of `slot` before the first step."""
        return self.data[slot.start] if isinstance(slot.start, str) else slot.start

    def _allocate_slots(self) -> None:
        """Allocate the arrays that are newly enabled or whose shape has changed, and free the disabled ones."""
        for slot_index, slot in enumerate(self.slots):
            for parameter, state in self.states.items():
                shape = self._get_slot_shape(slot, parameter)
                if shape is None:
                    state.arrays[slot_index] = None
                elif shape != state.shapes[slot_index]:
                    dtype = self._get_slot_dtype(slot, parameter)
                    state.arrays[slot_index] = aligned_full((math.prod(shape),), self.get_initial_value(slot), dtype)
                state.shapes[slot_index] = shape

    def _is_slot_enabled(self, slot: Slot) -> bool:
        if slot.when is not None and not self.data[slot.when]:
            return False
        return not (slot.unless and self.data[slot.unless])

    def _get_slot_dtype(self, slot: Slot, parameter: Tensor) -> np.dtype[Any]:
        if slot.scalar:
            return FLOAT64
        parameters = self.states if slot.shared else [parameter]
        return np.result_type(*{tensor.dtype for tensor in parameters})

    def _get_slot_shape(self, slot: Slot, parameter: Tensor) -> Shape | None:
        """Return the shape of `slot` for `parameter`, or None if that parameter has no such array."""
        parameters = self.data["params"]
        if not self._is_slot_enabled(slot):
            return None
        if slot.shared and not (self.owns_shared_slots and parameter is parameters[0]):
            return None
        if slot.scalar:
            return ()
        if slot.shape is None:
            return () if slot.shared else parameter.shape
        shape: Any = slot.shape
        if callable(shape):
            hyperparameters = SimpleNamespace(**self.get_hyperparameters())
            shape = shape(hyperparameters, list(parameters) if slot.shared else parameter)
        # broadcast_shapes validates the shape, and converts an integer to a tuple.
        return None if shape is None else np.broadcast_shapes(shape)


def select_kernel_hyperparameters(
    names: Iterable[str], slots: Sequence[Slot], validators: Mapping[str, Validator]
) -> list[str]:
    """Return the `names` that are kernel arguments: all but `maximize`, slot flags and slots' initial values."""
    slot_flags = {name for slot in slots for name in (slot.when, slot.unless) if name and validators.get(name) is FLAG}
    excluded_names = {"maximize", *slot_flags, *(slot.start for slot in slots)}
    return [name for name in names if name not in excluded_names]


def _validate_parameters(params: Tensor | Iterable[Tensor]) -> tuple[Tensor, ...]:
    """Return `params` without duplicates, so that a tied weight is updated once per step."""
    tensors = [params] if isinstance(params, Tensor) else list(params)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"params must be tensors, such as model.parameters(), got {type(tensor).__name__}")
        if tensor.op is not None:
            raise ValueError(f"params must be leaf tensors, got the result of {tensor.op.name}")
        if tensor.dtype.kind != "f":
            raise ValueError(f"params must be tensors of floats, got dtype {tensor.dtype}")
    return tuple(dict.fromkeys(tensors))
