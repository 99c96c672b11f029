"""The `Module` base class, which finds its parameters and submodules in its attributes, and `Sequential`."""

import textwrap
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol, Self, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minigrad.arrays import INT64, Array, DType, as_numeric_array
from minigrad.autograd.grad_mode import functional_inplace, inference_mode, is_grad_enabled, local_training_flags
from minigrad.autograd.tensor import Operand, Tensor, as_tensor, get_array, is_tensor, to_user_array
from minigrad.introspection import CONTAINER_TYPES, DICT_TYPES
from minigrad.kernels.copying import copy_aligned
from minigrad.nn import inference
from minigrad.seeding import Seed, get_generator

_mode_override_lock = threading.RLock()


class Parameter(Tensor):
    """A tensor that a module trains. It holds a copy of `data`. Set `requires_grad = False` to freeze it."""

    def __init__(self, data: Operand, requires_grad: bool = True, dtype: DTypeLike | None = None) -> None:
        super().__init__(data, requires_grad, dtype)
        self._array = copy_aligned(self._array, self.shape, self.dtype)


class _HasForward[Output](Protocol):
    """Lets a type checker infer the result of `model(x)` from the subclass's `forward`."""

    @property
    def dtype(self) -> DType | None: ...

    def forward(self, *inputs: Any, **options: Any) -> Output: ...


class Module:
    """Base class of layers and models.

    To write one, define `forward`, which may return a tuple, and store layers and `Parameter`s in attributes. They may
    be nested in lists, tuples, dicts, frozendicts and mapping proxies. Calling `super().__init__()` is optional.

    Attributes:
        epochs_trained: The number of epochs that `fit` has run. With the seed, it determines each epoch's row order
            and dropout masks.
        mixes_rows: Whether, in evaluation mode, a row's output depends on the other rows of its batch. `predict` and
            validation then evaluate all rows at once.
        uses_batch_statistics: Whether, in training mode, this layer itself computes statistics over the batch.
    """

    epochs_trained = 0
    mixes_rows = False
    uses_batch_statistics = False
    _buffer_names: tuple[str, ...] = ()

    def forward(self, *inputs: Any, **options: Any) -> Any:
        """Compute the output. A subclass defines this, and callers use `module(x)`."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__[Output](self: _HasForward[Output], *inputs: Any, **options: Any) -> Output:
        """Call `forward`. An array as first input becomes a tensor: int64 for integers, else the module's dtype."""
        if inputs and type(inputs[0]) is not Tensor and not is_tensor(inputs[0]) and hasattr(inputs[0], "__array__"):
            is_integer = get_array(inputs[0]).dtype.kind in "iu"
            inputs = (as_tensor(inputs[0], INT64 if is_integer else self.dtype), *inputs[1:])
        if is_grad_enabled() or functional_inplace.get():
            return self.forward(*inputs, **options)
        with inference_mode():
            return self.forward(*inputs, **options)

    @overload
    def predict(self: _HasForward[Tensor], X: ArrayLike) -> Array: ...
    @overload
    def predict(self, X: ArrayLike) -> Any: ...
    def predict(self: Any, X: ArrayLike) -> Any:
        """Compute the outputs for `X` in evaluation mode, without a tape.

        Rows are evaluated 512 at a time to bound memory, unless a row's output depends on other rows. That is detected
        by evaluating a few rows in two batches, which can miss rare interactions: set `mixes_rows = True` for those.

        Several threads may call this on one model. Evaluation mode applies only to the calling thread, so if `forward`
        starts threads, run their work in a `contextvars.copy_context()`. Calls are serialized if a module overrides
        `train` or `eval`.

        Args:
            X: The inputs, with one row per example.

        Returns:
            A NumPy array, or a tuple of arrays if `forward` returns a tuple.
        """
        inputs = to_user_array(get_array(X, "X"))
        with self.use_eval_mode():
            return inference.evaluate_model(self, inputs)

    # Modes

    @property
    def training(self) -> bool:
        """Whether the module is in training mode. Inside `predict`, the value is local to the calling thread."""
        local_flags = local_training_flags.get()
        if local_flags is not None and id(self) in local_flags:
            return local_flags[id(self)]
        return vars(self).get("training", True)

    @training.setter
    def training(self, mode: bool) -> None:
        local_flags = local_training_flags.get()
        if local_flags is not None and id(self) in local_flags:
            local_flags[id(self)] = mode
        else:
            vars(self)["training"] = mode

    def train(self, mode: bool = True) -> Self:
        """Set training mode, which enables dropout and batch statistics, on this module and all submodules."""
        modules = self.modules()
        for module in modules:
            module.training = mode
        for module in reversed(modules[1:]):  # children first, so that a parent's override takes precedence
            if type(module).train is not Module.train and self not in module.modules():
                module.train(mode)
        return self

    def eval(self) -> Self:
        """Set evaluation mode, which disables dropout and batch statistics, on this module and all submodules."""
        return self.train(False)

    @contextmanager
    def use_eval_mode(self) -> Iterator[None]:
        """Use evaluation mode and no tape in the block. Other threads see no change of mode."""
        modules = self.modules()
        flags = (local_training_flags.get() or {}) | dict.fromkeys(map(id, modules), False)
        overriding_modules = [module for module in modules if _has_mode_override(type(module))]
        if not overriding_modules:
            with local_training_flags.set(flags), inference_mode():
                yield
            return
        # An overridden `train` may set attributes that threads share, so it runs under a lock and is then undone.
        with _mode_override_lock:
            flags |= {id(module): module.training for module in modules}
            previous_flags = flags.copy()
            with local_training_flags.set(flags):
                try:
                    self.eval()
                    with inference_mode():
                        yield
                finally:
                    for module in overriding_modules:
                        module.train(previous_flags[id(module)])

    # Parameters and submodules

    def modules(self) -> list[Module]:
        """Return this module and all of its submodules, each once."""
        unique_modules = {id(member): member for _, member in iterate_members("", self) if isinstance(member, Module)}
        return list(unique_modules.values())

    def named_parameters(self, remove_duplicate: bool = True) -> list[tuple[str, Tensor]]:
        """Return `(name, parameter)` pairs. With `remove_duplicate`, a shared parameter has only its first name."""
        pairs: dict[Tensor | str, tuple[str, Tensor]] = {}
        for name, member in iterate_members("", self):
            if isinstance(member, Tensor):
                pairs.setdefault(member if remove_duplicate else name, (name, member))
        return list(pairs.values())

    def parameters(self) -> list[Tensor]:
        """Return the parameters of this module and its submodules, each once, including frozen ones."""
        return [parameter for _, parameter in self.named_parameters()]

    @property
    def dtype(self) -> DType | None:
        """The dtype of the first float parameter, or None if there is none."""
        for _, member in iterate_members("", self):
            if isinstance(member, Tensor) and member.dtype.kind == "f":
                return member.dtype
        return None

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradient of every parameter to None or, if `set_to_none` is false, to zeros."""
        for parameter in self.parameters():
            parameter.zero_grad(set_to_none)

    def register_buffer(self, name: str, array: ArrayLike) -> None:
        """Store a copy of `array` as the attribute `name`, which is part of `state_dict` but is not trained."""
        setattr(self, name, as_numeric_array(array, name).copy())
        self._buffer_names += (name,)

    def get_members(self) -> Iterable[tuple[Any, Any]]:
        """Return the `(name, value)` pairs that are searched for parameters and submodules."""
        return vars(self).copy().items()  # a `forward` in another thread may add an attribute

    # State that `forward` modifies

    def get_random_counters(self) -> list[Array]:
        """Return the random generator states that this layer itself advances in `forward`, as uint64 arrays."""
        return []

    def get_running_statistics(self) -> list[Array]:
        """Return the buffers that this layer itself updates in `forward` during training."""
        return []

    def reseed(self, seed: Seed) -> None:
        """Reset the random generator states of this layer itself from `seed`."""
        for counter in self.get_random_counters():
            counter[0] = get_generator(seed).bit_generator.random_raw()

    # Saving and loading

    def get_state_arrays(self) -> dict[str, Array]:
        """Return the arrays of the parameters and buffers by name, without copying them."""
        arrays = {}
        for name, member in iterate_members("", self):
            if isinstance(member, Tensor):
                arrays[name] = member.data
                continue
            for buffer_name in member._buffer_names:
                # `forward` may have replaced the buffer with a NumPy scalar or a tensor.
                buffer = vars(member)[buffer_name] = np.asarray(getattr(member, buffer_name))
                arrays[f"{name}.{buffer_name}" if name else buffer_name] = buffer
        return arrays

    def state_dict(self) -> dict[str, Array]:
        """Return copies of the parameters and buffers, with PyTorch's names and layouts.

        For example, `MLP([4, 8, 3])` has `0.weight`, of shape (8, 4).
        """
        return {name: array.copy() for name, array in self.get_state_arrays().items()}

    def load_state_dict(self, state: Mapping[str, ArrayLike]) -> None:
        """Copy the arrays of `state` into the parameters and buffers.

        Raises:
            ValueError: If a name or a shape does not match. Nothing is loaded in that case.
        """
        arrays = self.get_state_arrays()
        missing_keys = sorted(arrays.keys() - state.keys())
        unexpected_keys = sorted(state.keys() - arrays.keys())
        if missing_keys or unexpected_keys:
            raise ValueError(f"state_dict keys do not match: missing {missing_keys}, unexpected {unexpected_keys}")
        values = {name: as_numeric_array(state[name], name).astype(array.dtype) for name, array in arrays.items()}
        for name, value in values.items():
            if value.shape != arrays[name].shape:
                raise ValueError(f"{name} must have shape {arrays[name].shape}, got {value.shape}")
        for name, value in values.items():
            arrays[name][...] = value

    def settings(self) -> str:
        """Return the text that `repr` shows between the parentheses, like PyTorch's `extra_repr`."""
        return ""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.settings()})"


class Sequential(Module):
    """Applies `layers` in order, passing each output to the next layer.

    It supports `len`, iteration, indexing and slicing. In `state_dict`, a layer's name is its index.
    """

    def __init__(self, *layers: Module) -> None:
        for index, layer in enumerate(layers):
            if not isinstance(layer, Module):
                raise TypeError(f"Sequential takes modules, one per argument; argument {index} is {layer!r}")
        self.layers = list(layers)

    def forward(self, x: Any) -> Tensor:
        first_input = x[0] if type(x) is tuple and x else x  # a preceding module may return several tensors
        if not isinstance(first_input, Tensor):
            x = as_tensor(x, INT64 if get_array(x).dtype.kind in "iu" else None)
        for layer in self.layers:
            x = layer(x)
        return x

    def get_members(self) -> Iterable[tuple[Any, Any]]:
        attributes = vars(self).copy()
        return [*enumerate(attributes.pop("layers")), *attributes.items()]

    @overload
    def __getitem__(self, index: int) -> Module: ...
    @overload
    def __getitem__(self, index: slice) -> Sequential: ...
    def __getitem__(self, index: int | slice) -> Module:
        return Sequential(*self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __iter__(self) -> Iterator[Module]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def settings(self) -> str:
        return "\n" + textwrap.indent("".join(f"{layer!r},\n" for layer in self.layers), "    ")


_TRAVERSED_TYPES: tuple[Any, ...] = (Module, *CONTAINER_TYPES)


def _has_mode_override(module_class: type[Module]) -> bool:
    return (
        module_class.train is not Module.train
        or module_class.eval is not Module.eval
        or module_class.training is not Module.training
    )


def iterate_members(name: str, value: Any, ancestor_ids: tuple[int, ...] = ()) -> Iterator[tuple[str, Module | Tensor]]:
    """Yield every module and parameter in `value`, under each dotted name that it has, with `name` as the prefix."""
    if isinstance(value, Module):
        yield name, value
        members = value.get_members()
    else:
        members = value.items() if isinstance(value, DICT_TYPES) else enumerate(value)
    ancestor_ids += (id(value),)  # a layer may refer back to its parent
    for key, member in members:
        if isinstance(member, Tensor):
            if isinstance(member, Parameter) or (member.requires_grad and member.op is None):
                yield f"{name}.{key}" if name else str(key), member
        elif type(member) is not int and isinstance(member, _TRAVERSED_TYPES) and id(member) not in ancestor_ids:
            yield from iterate_members(f"{name}.{key}" if name else str(key), member, ancestor_ids)
