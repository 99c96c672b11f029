"""Views of an optimizer's state arrays: dicts for `optimizer.state`, and tensors for the optimizer's own methods.

Both refer to the arrays that kernels update and checkpoints save, so every assignment takes effect.
"""

import weakref
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from minigrad.arrays import Array, as_numeric_array, get_address
from minigrad.autograd.tensor import Tensor, get_array
from minigrad.kernels import copying
from minigrad.kernels.scalar_math import flush
from minigrad.optim.param_groups import ParamGroup
from minigrad.runtime import jit
from minigrad.runtime.launch import get_active_recorder, launch, raise_if_recording
from minigrad.runtime.threads import partition_elements
from minigrad.validation import check_integer

# The tensor that currently aliases each state array, for as long as a caller holds a reference to it.
_slot_tensors: weakref.WeakValueDictionary[tuple[int, int], Tensor] = weakref.WeakValueDictionary()


class _DictView[Key](MutableMapping[Key, Any]):
    """A mutable mapping that also has `copy` and the `|` operator, like `dict`."""

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def copy(self) -> dict[Key, Any]:
        """Return a shallow copy as a dict."""
        return dict(self)

    def __or__(self, other: Mapping[Key, Any]) -> dict[Key, Any]:
        return {**self, **other}

    def __ror__(self, other: Mapping[Key, Any]) -> dict[Key, Any]:
        return {**other, **self}

    def __repr__(self) -> str:
        return repr(dict(self))


class ParameterState(_DictView[str]):
    """One parameter's update count "t" and state arrays by name. An assigned value is validated and then copied.

    Args:
        groups: The parameter's group in the base optimizer, and in each wrapper.
        parameter: The parameter.
    """

    def __init__(self, groups: Sequence[ParamGroup], parameter: Tensor) -> None:
        self._groups = groups
        self._parameter = parameter
        self._update_counters = [group.states[parameter].t for group in groups]

    def _get_arrays(self) -> dict[str, Array]:
        arrays = {}
        for group in self._groups:
            arrays.update(group.get_named_state(self._parameter))
        return arrays

    def __iter__(self) -> Iterator[str]:
        return iter(["t", *self._get_arrays()])

    def __getitem__(self, name: str) -> Any:
        raise_if_recording("it reads the optimizer's state, which would be frozen")
        return self._update_counters[0].value if name == "t" else self._get_arrays()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        value = self.validate_entry(name, value)
        if name == "t":
            for counter in self._update_counters:
                counter.value = value
        else:
            self[name][...] = value

    def __delitem__(self, name: str) -> None:
        raise TypeError(f"cannot delete the state entry {name!r}; assign a new value, or clear() the parameter's state")

    def clear(self) -> None:
        """Reset the update count and every array to their values before the first step."""
        self["t"] = 0
        for group in self._groups:
            for slot, array in zip(group.slots, group.states[self._parameter].arrays, strict=True):
                if array is not None:
                    array[...] = group.get_initial_value(slot)

    def copy_entries(self) -> dict[str, Any]:
        """Return a deep copy, which later steps do not modify."""
        return {name: value if name == "t" else value.copy() for name, value in self.items()}

    def validate_entry(self, name: str, value: Any) -> Any:
        """Return `value` converted to the type of the entry `name`, or raise a ValueError if it cannot be assigned."""
        if name not in self:
            raise ValueError(f"unknown state entry {name!r}; expected one of {', '.join(self)}")
        if name == "t":
            return check_integer("t", value, 0)
        current_array = self[name]
        with np.errstate(over="ignore"):
            array = as_numeric_array(value, name).astype(current_array.dtype)
        if array.shape != current_array.shape:
            raise ValueError(f"{name} must have shape {current_array.shape}, got {array.shape}")
        is_valid = np.isfinite(array) | (array == current_array)  # a running minimum may be initialized to inf
        if not is_valid.all():
            raise ValueError(f"{name} must be finite in {array.dtype}, got {array[~is_valid].flat[0]}")
        return array


class OptimizerState(_DictView[Tensor]):
    """A mapping from each parameter to its `ParameterState`. Deleting an entry resets it, as in PyTorch."""

    def __init__(self, groups: Sequence[ParamGroup]) -> None:
        self._groups = groups

    def __iter__(self) -> Iterator[Tensor]:
        return iter({parameter: None for group in self._groups for parameter in group.states})

    def __getitem__(self, parameter: Tensor) -> ParameterState:
        groups = [group for group in self._groups if parameter in group.states]
        if not groups:
            raise KeyError("the tensor is not a parameter of this optimizer")
        return ParameterState(groups, parameter)

    def __setitem__(self, parameter: Tensor, entries: Mapping[str, Any]) -> None:
        state = self[parameter]
        values = {name: state.validate_entry(name, value) for name, value in entries.items()}
        state.clear()
        state.update(values)

    def __delitem__(self, parameter: Tensor) -> None:
        self[parameter].clear()

    def pop(self, parameter: Tensor, *default: Any) -> Any:
        """Reset the state of `parameter` and return a copy of its previous state, or `default` if it is unknown."""
        if default and parameter not in self:
            return default[0]
        previous_state = self[parameter].copy_entries()
        del self[parameter]
        return previous_state

    def clear(self) -> None:
        """Reset the state of every parameter."""
        for parameter in self:
            del self[parameter]


class Slots:
    """One parameter's slots as attributes, in a form that a compiled step can use.

    `state.m` is a tensor, a number if the slot is scalar, or None if it is disabled. `state.m = value` copies `value`
    into the slot, and flushes subnormal values to zero.
    """

    _arrays: dict[str, Array | None]
    _scalar_names: set[str]

    def __init__(self, group: ParamGroup, parameter: Tensor, shared: bool = False) -> None:
        slots = [slot for slot in group.slots if slot.shared == shared]
        arrays = group.get_named_state(parameter)
        vars(self).update(
            _arrays={slot.name: arrays.get(slot.name) for slot in slots},
            _scalar_names={slot.name for slot in slots if slot.scalar},
        )

    def __getattr__(self, name: str) -> Any:
        array = self._get_slot_array(name)
        if array is None:
            return None
        recorder = get_active_recorder()
        if name in self._scalar_names:
            return array[()] if recorder is None else recorder.make_scalar_tracer(copying.copy(array))
        key = _make_alias_key(array)
        tensor = _slot_tensors.get(key)
        if tensor is None:
            tensor = Tensor.from_array(array)
            tensor._is_aliased = True
            _slot_tensors[key] = tensor
        if recorder is not None:
            recorder.mark_intermediate(tensor)
        return tensor

    def __setattr__(self, name: str, value: Any) -> None:
        array = self._get_slot_array(name)
        if array is None:
            raise AttributeError(f"slot {name} is disabled for this parameter")
        new_array = get_array(value, name)
        if new_array.ndim and new_array.shape != array.shape:
            raise ValueError(
                f"slot {name} has shape {array.shape}, got {new_array.shape}; declare the Slot with shape="
            )
        key = _make_alias_key(array)
        alias = _slot_tensors.get(key)
        if alias is not None and alias is not value:
            # After `old = state.m; state.m = new`, `old` must keep its values, so it gets its own copy.
            alias._array = copying.copy(array)
            del _slot_tensors[key]
        store_flushed(array, new_array)

    def _get_slot_array(self, name: str) -> Array | None:
        arrays = vars(self).get("_arrays", {})  # absent while the object is being copied or unpickled
        if name not in arrays:
            raise AttributeError(f"unknown slot {name}; declared slots: {', '.join(arrays) or 'none'}")
        return arrays[name]


def store_flushed(target: Array, values: Array) -> None:
    """Set `target[...] = values`, flushing nearly subnormal values to zero."""
    if values.shape != target.shape:
        values = copying.broadcast_view(values, target.shape)
    values = copying.as_contiguous(values) if values.dtype == target.dtype else copying.copy(values, target.dtype)
    launch(_store_values, (target.reshape(-1), np.ravel(values)), partitioner=partition_elements)


def _make_alias_key(array: Array) -> tuple[int, int]:
    return get_address(array), id(get_active_recorder())


@jit.kernel
def _store_values(target: Array, values: Array) -> None:
    for i in range(target.size):
        target[i] = flush(values[i])
