"""Variants of a user's example arguments, with another float dtype or other axis lengths."""

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minigrad.arrays import Array

type Arguments = tuple[Any, ...]

_MAX_REPR_LENGTH = 39


def has_float_dtype(value: Any) -> bool:
    """Return whether `value` is a floating-point NumPy array or scalar."""
    return isinstance(value, np.ndarray | np.floating) and value.dtype.kind == "f"


def copy_arguments(arguments: Sequence[Any], dtype: DTypeLike | None = None) -> Arguments:
    """Return a deep copy of `arguments`, with floats cast to `dtype`. An array that is passed twice stays aliased."""
    casts_by_id = {}
    if dtype is not None:
        casts_by_id = {id(argument): argument.astype(dtype) for argument in arguments if has_float_dtype(argument)}
    return copy.deepcopy(tuple(casts_by_id.get(id(argument), argument) for argument in arguments))


def format_arguments(arguments: Sequence[Any]) -> str:
    """Format `arguments` for a message, with each array as its dtype and shape."""
    labels = []
    for argument in arguments:
        label = f"{argument.dtype}{list(argument.shape)}" if isinstance(argument, np.ndarray) else repr(argument)
        labels.append(label if len(label) <= _MAX_REPR_LENGTH else "…")
    return f"({', '.join(labels)})"


def get_axis_lengths(arguments: Sequence[Any]) -> list[int]:
    """Return the distinct nonzero axis lengths of the arrays in `arguments`, in descending order."""
    return sorted({length for array in _get_arrays(arguments) for length in array.shape if length}, reverse=True)


def iterate_resized_arguments(arguments: Sequence[Any], lengths: Sequence[int]) -> Iterator[Arguments]:
    """Yield `arguments` with one axis length at a time replaced by each of `lengths`.

    The order of the lengths of vectors, such as a signal and its filter, is preserved. The caller must skip the
    variants that are invalid for its function.
    """
    vector_lengths = {len(array) for array in _get_arrays(arguments) if array.ndim == 1}
    for old_length, new_length in itertools.product(get_axis_lengths(arguments), lengths):
        preserves_order = all((length - old_length) * (length - new_length) >= 0 for length in vector_lengths)
        if new_length != old_length and (old_length not in vector_lengths or preserves_order):
            yield resize_arguments(arguments, old_length, new_length)


def resize_arguments(arguments: Sequence[Any], old_length: int, new_length: int) -> Arguments:
    """Resize every axis of `old_length` to `new_length`, and replace each integer argument that equals `old_length`.

    Values are sampled from the original arrays, so positive arrays stay positive and sorted vectors stay sorted.
    """
    arrays = _get_arrays(arguments)
    rng = np.random.default_rng([old_length, new_length])
    permutations = [rng.permutation(old_length) for _ in range(math.ceil(new_length / old_length))]
    indices = np.concatenate(permutations)[:new_length]
    if any(array.shape == (old_length,) and has_float_dtype(array) and (np.diff(array) > 0).all() for array in arrays):
        indices.sort()

    resized_by_id = {id(array): _take_along_matching_axes(array, old_length, indices) for array in arrays}
    for array in resized_by_id.values():
        # An integer array may hold indices into the resized axis, which must stay in bounds.
        if array.dtype.kind in "iu" and new_length <= array.max(initial=0) < old_length:
            array %= new_length
    return tuple(
        new_length if type(argument) is int and argument == old_length else resized_by_id.get(id(argument), argument)
        for argument in arguments
    )


def _get_arrays(arguments: Sequence[Any]) -> list[Array]:
    return [argument for argument in arguments if isinstance(argument, np.ndarray)]


def _take_along_matching_axes(array: Array, axis_length: int, indices: Array) -> Array:
    array = array.copy("K")
    for axis in np.flatnonzero(np.array(array.shape) == axis_length):
        array = array.take(indices, axis)
    return array
