"""Detection of out-of-bounds reads and writes, which numba does not check by default."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.arrays import Array, aligned_full
from minigrad.runtime import jit
from minigrad.testing.base import CheckFailure, are_arrays_equal, flatten_to_arrays

# Elements before and after each array. An access that is slightly out of bounds hits them, and corrupts no other data.
PADDING_SIZE = 64

# Padding values, as (for float arrays, for other arrays). The integers are small because they may be used as indices.
_PRIMARY_FILL = (3, 1)
_ALTERNATE_FILL = (-7, 0)


def copy_with_padding(array: Array, fill_value: float) -> tuple[Array, Array]:
    """Return a copy of `array`, and the buffer that holds it between two runs of `fill_value`."""
    buffer = aligned_full((array.size + 2 * PADDING_SIZE,), fill_value, array.dtype)
    array_copy = buffer[PADDING_SIZE:-PADDING_SIZE].reshape(array.shape, order="F" if np.isfortran(array) else "C")
    array_copy[...] = array
    return array_copy, buffer


def check_call_bounds(kernel: Any, arguments: Sequence[Any]) -> None:
    """Raise `CheckFailure` if `kernel` accesses memory outside its arrays. It is called on copies of `arguments`.

    The padding detects what numba's bounds check cannot: an access in a callee that was compiled without that check.
    """
    shapes = ", ".join(f"{name} {array.shape}" for name, array in _get_array_arguments(kernel, arguments).items())
    try:
        primary_outputs = _call_with_padding(kernel, arguments, _PRIMARY_FILL)
        alternate_outputs = _call_with_padding(kernel, arguments, _ALTERNATE_FILL)
        if hasattr(kernel, "targetoptions"):
            _call_with_padding(get_bounds_checked_kernel(kernel), arguments, _PRIMARY_FILL)
    except IndexError:
        raise CheckFailure(f"an array index is out of bounds, with shapes {shapes}.") from None
    if are_arrays_equal(primary_outputs, alternate_outputs):
        return
    is_deterministic = are_arrays_equal(primary_outputs, _call_with_padding(kernel, arguments, _PRIMARY_FILL))
    if is_deterministic:
        raise CheckFailure(f"the result depends on memory adjacent to an array, with shapes {shapes}.")


@functools.cache
def get_bounds_checked_kernel(kernel: Any) -> Any:
    """Return the variant of the numba function `kernel` that has `boundscheck=True`."""
    return kernel if kernel.targetoptions.get("boundscheck") else jit.clone_kernel(kernel, boundscheck=True)


def get_argument_names(function: Any, argument_count: int) -> list[str]:
    """Return a name for each positional argument of `function`, or "argument 2" for one that has none."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    return [names[i] if i < len(names) else f"argument {i}" for i in range(argument_count)]


def _call_with_padding(kernel: Any, arguments: Sequence[Any], fill_values: tuple[int, int]) -> dict[int, Array]:
    """Call `kernel` on padded copies. Return its results and the final contents of its arrays, keyed by index."""
    float_fill, integer_fill = fill_values
    arrays = _get_array_arguments(kernel, arguments)
    copies_by_id = {}
    buffers = {}
    for name, array in arrays.items():
        if id(array) not in copies_by_id:
            fill_value = float_fill if array.dtype.kind in "fc" else integer_fill
            array_copy, buffer = copy_with_padding(array, fill_value)
            array_copy.flags.writeable = array.flags.writeable
            copies_by_id[id(array)] = array_copy
            buffers[name] = (buffer, fill_value)

    result = kernel(*(copies_by_id.get(id(argument), argument) for argument in arguments))

    for name, (buffer, fill_value) in buffers.items():
        size = arrays[name].size
        indices = np.flatnonzero(buffer != fill_value) - PADDING_SIZE
        invalid_indices = indices[(indices < 0) | (indices >= size)]
        if invalid_indices.size:
            raise CheckFailure(f"the kernel wrote to index {invalid_indices[0]} of {name}, which has {size} elements.")
    return dict(enumerate([*flatten_to_arrays(result), *copies_by_id.values()]))


def _get_array_arguments(kernel: Any, arguments: Sequence[Any]) -> dict[str, Array]:
    names = get_argument_names(kernel, len(arguments))
    return {
        name: argument
        for name, argument in zip(names, arguments, strict=True)
        if isinstance(argument, np.ndarray) and argument.dtype.kind in "biufc"
    }
