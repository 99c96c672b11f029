"""Saving training state in memory and restoring it, for rollback after an error, dry runs and profiling."""

import functools
import random
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from minigrad import nn, seeding
from minigrad.arrays import Array
from minigrad.autograd.tensor import Tensor, get_array
from minigrad.interrupts import defer_interrupts
from minigrad.kernels import copying
from minigrad.kernels.random import snapshot_numba_rng
from minigrad.optim import Optimizer
from minigrad.optim.attributes import encode_attributes, restore_attributes


class Snapshot:
    """Saved copies of mutable state. Call the `save_` methods, and later `restore`, any number of times.

    As a context manager, it restores on exit. Arrays are copied by kernel launches, so `mg.compile` can record both
    the saving and the restoring.

    Args:
        previous: A snapshot that is no longer needed. Its buffers are reused for the same arrays.
    """

    def __init__(self, previous: Snapshot | None = None) -> None:
        self._arrays: dict[int, tuple[Array, Array]] = {}  # each original array and its copy, by the original's id
        self._reusable_arrays = {} if previous is None else previous._arrays
        self._namespaces: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._restore_callbacks: list[Callable[[], object]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with defer_interrupts():
            self.restore()

    def save_arrays(self, arrays: Iterable[Array]) -> None:
        """Save the contents of `arrays`, which must be writable."""
        for array in arrays:
            entry = self._reusable_arrays.pop(id(array), None)
            if entry is None:
                entry = (array, copying.copy(array))
            else:
                entry[1][...] = array
            self._arrays[id(array)] = entry

    def save_namespace(self, namespace: dict[str, Any]) -> None:
        """Save which object each key of `namespace`, such as `vars(layer)`, refers to. The objects are not copied."""
        self._namespaces.append((namespace, dict(namespace)))

    def save_attribute(self, owner: object, name: str) -> None:
        """Save which object the attribute `name` of `owner` refers to."""
        self.add_restore_callback(functools.partial(setattr, owner, name, getattr(owner, name)))

    def save_contents(self, value: object) -> None:
        """Save the state of `value` if it is a writable array or a random generator, and otherwise do nothing."""
        if isinstance(value, np.ndarray) and value.flags.writeable:
            self.save_arrays([value])
        elif isinstance(value, np.random.Generator):
            self.save_attribute(value.bit_generator, "state")
        elif isinstance(value, np.random.RandomState):
            self.add_restore_callback(functools.partial(value.set_state, value.get_state(legacy=False)))
        elif isinstance(value, random.Random):
            self.add_restore_callback(functools.partial(value.setstate, value.getstate()))

    def save_objects(self, owners: Iterable[object]) -> None:
        """Save the attributes of each of `owners`, and the contents of those that are arrays or random generators."""
        for owner in owners:
            self.save_namespace(vars(owner))
            for value in vars(owner).values():
                self.save_contents(value)

    def save_optimizer(self, optimizer: Optimizer) -> None:
        """Save the slots, step counts, group list and custom attributes of `optimizer` and of those it wraps."""
        chain = optimizer.unwrap_chain()
        states = [state for group in optimizer.get_all_groups() for state in group.states.values()]
        self.save_arrays([array for state in states for array in state.arrays if array is not None])
        update_counts = [state.t.value for state in states]
        step_count = optimizer.steps
        groups = list(optimizer.param_groups)
        training_weights = optimizer.get_base_optimizer()._training_weights
        custom_attributes = list(map(encode_attributes, chain))

        def restore_optimizer() -> None:
            optimizer.param_groups[:] = groups
            optimizer.get_base_optimizer()._training_weights = training_weights
            for member, attributes in zip(chain, custom_attributes, strict=True):
                restore_attributes(member, attributes)
            optimizer.steps = step_count
            for state, update_count in zip(states, update_counts, strict=True):
                state.t.value = update_count

        self.add_restore_callback(restore_optimizer)

    def save_numba_random_state(self) -> None:
        """Save the state of the generators behind `np.random` and `random` inside user kernels."""
        self.add_restore_callback(snapshot_numba_rng())

    def save_global_random_state(self) -> None:
        """Save the global generators of minigrad, NumPy, numba and the `random` module."""
        self.save_numba_random_state()
        self.add_restore_callback(functools.partial(np.random.set_state, np.random.get_state()))
        self.add_restore_callback(functools.partial(random.setstate, random.getstate()))
        self.save_contents(seeding.get_generator(None))
        self.save_contents(seeding.global_counter)

    def add_restore_callback(self, callback: Callable[[], object]) -> None:
        """Make `restore` call `callback`, for state that no `save_` method covers."""
        self._restore_callbacks.append(callback)

    def get_saved_array(self, array: Array) -> Array | None:
        """Return the saved copy of `array`, or None if it was not saved."""
        entry = self._arrays.get(id(array))
        return None if entry is None else entry[1]

    def restore(self, all_attributes: bool = True) -> None:
        """Restore the saved state. Without `all_attributes`, a namespace gets back only its arrays."""
        for namespace, saved_items in self._namespaces:
            if all_attributes:
                namespace.clear()
                namespace.update(saved_items)
            else:
                namespace.update({key: value for key, value in saved_items.items() if isinstance(value, np.ndarray)})
        for callback in self._restore_callbacks:
            callback()
        for array, saved_array in self._arrays.values():
            copying.assign(array, saved_array)


class ModelWeights(NamedTuple):
    """Values for a model's parameters and buffers, which can be inspected, interpolated and loaded."""

    parameters: dict[Tensor, Array]
    buffers: list[tuple[nn.Module, str, Array]]

    @staticmethod
    def copy_from(parameters: Iterable[Tensor], modules: Iterable[nn.Module]) -> ModelWeights:
        """Copy the current values of `parameters`, and of the buffers of `modules`."""
        buffers = [
            (module, name, get_array(getattr(module, name)).copy())
            for module in modules
            for name in module._buffer_names
        ]
        return ModelWeights({parameter: get_array(parameter).copy() for parameter in parameters}, buffers)

    def load(self) -> None:
        """Write these values into the parameters, and into each buffer that is still a writable array of its shape."""
        for parameter, values in self.parameters.items():
            parameter.data[...] = values
        for module, name, values in self.buffers:
            buffer = getattr(module, name)
            if isinstance(buffer, np.ndarray) and buffer.shape == values.shape and buffer.flags.writeable:
                buffer[...] = values
