"""Gather and scatter-add rows by index, which are the forward and backward passes of an embedding."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minigrad.arrays import Array
from minigrad.kernels.copying import as_contiguous
from minigrad.runtime import jit
from minigrad.runtime.launch import allocate_buffer, get_active_recorder, launch
from minigrad.runtime.threads import split_range


def take_rows(x: Array, indices: Array, dtype: DTypeLike | None = None) -> Array:
    """Return `x[indices]` without checking bounds. A 1-D or 2-D `x` may have any layout, and is not copied."""
    if get_active_recorder() is None:  # `take` is faster than indexing, but would first copy a strided array
        return np.asarray(x.take(indices, 0) if x.flags.carray else x[indices], dtype, "C")
    row_size = math.prod(x.shape[1:])
    out = allocate_buffer((*indices.shape, *x.shape[1:]), x.dtype if dtype is None else dtype)
    arguments = (out.reshape(indices.size, row_size), x.reshape(len(x), row_size), indices.ravel())
    launch(_take_rows, arguments, partitioner=_partition_rows)
    return out


def scatter_add_rows(x: Array, indices: Array, row_count: int) -> Array:
    """Return `row_count` rows of zeros, with `x[i]` added to row `indices[i]`. Repeated indices accumulate."""
    shape = (row_count, *x.shape[indices.ndim :])
    is_eager = get_active_recorder() is None
    out = np.zeros(shape, x.dtype) if is_eager else allocate_buffer(shape, x.dtype)  # the OS maps zero pages lazily
    row_size = math.prod(shape[1:])
    out_matrix = out.reshape(row_count, row_size)
    x = as_contiguous(x).reshape(indices.size, row_size)
    indices = indices.ravel()
    if is_eager:
        scatter_add_incremental(out_matrix, indices[:0].copy(), x, indices)
    else:
        launch(scatter_add, (out_matrix, x, indices))
    return out


def compute_flat_indices(outer_indices: Array, indices: Array, size: int, axis: int) -> Array:
    """Return `outer_indices * size + indices`, which extends a flat index by one axis of length `size`.

    As in NumPy, negative `indices` count from the end, and out-of-bounds ones raise an IndexError that names `axis`.
    """
    out = allocate_buffer(indices.shape, np.int64)
    arguments = (out.ravel(), as_contiguous(outer_indices).ravel(), as_contiguous(indices).ravel(), size, axis)
    launch(_compute_flat_indices, arguments, error_handler=_raise_index_error)
    return out


@jit.kernel
def _take_rows(out: Array, x: Array, indices: Array) -> None:
    # out: (index_count, row_size); x: (row_count, row_size); indices: (index_count,)
    if out.shape[1] <= 2:  # vector loop setup would cost more than a row, so iterate by column
        for j in range(out.shape[1]):
            for i in range(len(out)):
                out[i, j] = x[np.uint64(indices[i]), j]
        return
    for i in range(len(out)):
        row = np.uint64(indices[i])
        for j in range(out.shape[1]):
            out[i, j] = x[row, j]


def _partition_rows(arguments: tuple[Any, ...], thread_count: int) -> list[tuple[Any, ...]]:
    out, x, indices = arguments
    row_ranges = split_range(len(out), thread_count if out.shape[1] > 1 else 1)
    return [(out[start:stop], x, indices[start:stop]) for start, stop in row_ranges]


@jit.inline
def _accumulate_rows(out: Array, x: Array, indices: Array) -> None:
    for i in range(len(x)):
        row = np.uint64(indices[i])
        for j in range(out.shape[1]):
            out[row, j] += x[i, j]


@jit.kernel
def scatter_add(out: Array, x: Array, indices: Array) -> None:
    """Zero `out`, and then add `x[i]` to `out[indices[i]]` for every i."""
    # out: (row_count, row_size); x: (index_count, row_size); indices: (index_count,)
    for k in range(out.size):
        out.flat[k] = 0
    _accumulate_rows(out, x, indices)


@jit.kernel
def scatter_add_incremental(out: Array, previous_indices: Array, x: Array, indices: Array) -> None:
    """Like `scatter_add`, but zero only the rows in `previous_indices`, which is then overwritten with `indices`.

    All other rows of `out` must already be zero.
    """
    for i in range(len(previous_indices)):
        row = np.uint64(previous_indices[i])
        previous_indices[i] = indices[i]
        for j in range(out.shape[1]):
            out[row, j] = 0
    _accumulate_rows(out, x, indices)


@jit.kernel
def _compute_flat_indices(out: Array, outer_indices: Array, indices: Array, size: int, axis: int) -> None:
    # All arrays: (index_count,). `axis` is used only by `_raise_index_error`.
    invalid_count = 0
    for i in range(out.size):
        index = np.int64(indices[i])
        invalid_count += (indices[i] < -size) | (indices[i] >= size)
        out[i] = outer_indices[i] * size + (index + size if index < 0 else index)
    if invalid_count:
        raise IndexError("an index is out of bounds")


def _raise_index_error(out: Array, outer_indices: Array, indices: Array, size: int, axis: int) -> None:
    invalid_index = indices[(indices < -size) | (indices >= size)][0]
    raise IndexError(f"index {invalid_index} is out of bounds for axis {axis} with size {size}") from None
