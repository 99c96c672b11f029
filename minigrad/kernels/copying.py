"""Copy, cast and fill arrays of any layout, in a way that can be recorded.

Transposing, slicing and broadcasting only create views. A kernel that needs contiguous input calls `as_contiguous`.
"""

import functools

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from minigrad.arrays import Array, DType, Shape, aligned_full, get_address, is_supported_dtype
from minigrad.runtime import jit
from minigrad.runtime.launch import Call, allocate_buffer, get_active_recorder, launch
from minigrad.runtime.threads import partition_elements

# A new tensor of this size is likely to be updated in place, which is about 10% faster on aligned memory.
_MIN_ELEMENTS_FOR_ALIGNMENT = 2**16


def copy(x: Array, dtype: DTypeLike | None = None) -> Array:
    """Return a C-contiguous copy of `x`, cast to `dtype` if that is not None."""
    if get_active_recorder() is None:
        if dtype is None:
            return x.copy()
        return x.astype(dtype, "C") if x.size < _MIN_ELEMENTS_FOR_ALIGNMENT else aligned_full(x.shape, x, dtype)
    out = allocate_buffer(x.shape, x.dtype if dtype is None else dtype)
    _launch_copy(out, x)
    return out


def copy_aligned(x: Array, shape: Shape, dtype: DTypeLike) -> Array:
    """Return a copy of `x` that is broadcast to `shape` and aligned to a cache line, for use as a parameter."""
    return aligned_full(shape, x, dtype) if get_active_recorder() is None else copy(broadcast_view(x, shape), dtype)


def as_contiguous(x: Array) -> Array:
    """Return `x` if it is C-contiguous, and otherwise a contiguous copy."""
    return x if x.flags.c_contiguous else copy(x)


def full(shape: Shape, value: float, dtype: DTypeLike) -> Array:
    """Return a new array filled with `value`. A replay fills it again on every step."""
    return copy(broadcast_view(np.array(value, dtype), shape)) if shape else make_scalar(value, dtype)


@functools.lru_cache(maxsize=128)
def get_constant_array(shape: Shape, value: float, dtype: DType) -> Array:
    """Return a cached array filled with `value`. Callers must not write to it."""
    return np.full(shape, value, dtype)


def make_scalar(value: float, dtype: DTypeLike) -> Array:
    """Return a new 0-D array that contains `value`."""
    return np.array(value, dtype) if get_active_recorder() is None else copy(np.array(value, dtype))


def broadcast_view(x: Array, shape: Shape) -> Array:
    """Return `x` broadcast to `shape`. This is faster than `np.broadcast_to`, and does not validate the shapes."""
    if x.ndim == 0:
        return np.ndarray(shape, x.dtype, x, 0, (0,) * len(shape))
    x = as_contiguous(x)
    strides = [0 if size == 1 else stride for size, stride in zip(x.shape, x.strides, strict=True)]
    return np.ndarray(shape, x.dtype, x, 0, (*(0,) * (len(shape) - x.ndim), *strides))


def assign(target: Array, x: Array) -> None:
    """Perform `target[...] = x`, with broadcasting. The arrays may overlap."""
    if get_active_recorder() is None:
        target[...] = x
    else:
        x = copy(x) if np.may_share_memory(target, x) else x
        _launch_copy(target, x if x.shape == target.shape else np.broadcast_to(x, target.shape))


def find_broadcast_row(call: Call, column_count: int) -> Array | None:
    """If `call` copies one row of `column_count` elements into every row of a matrix, return that row."""
    if call.kernel is not _copy_strided:
        return None
    out, x, _, _, layout = call.arguments
    is_broadcast = layout.tolist() == [[out.size // column_count, column_count, 0], [column_count, 1, 1]]
    return x if is_broadcast and x.dtype == out.dtype and x.flags.writeable else None


def find_transpose_output(call: Call, x: Array, batch_count: int) -> Array | None:
    """If `call` transposes every matrix in `x`, of shape `(batch_count * m, n)`, return the flat output array."""
    if call.kernel is not _copy_strided:
        return None
    out, source, _, _, layout = call.arguments
    m = len(x) // batch_count
    n = x.shape[1]
    transpose_layout = [[n, m, 1], [m, 1, n]]
    if batch_count != 1:
        transpose_layout.insert(0, [batch_count, m * n, m * n])
    is_transpose = layout.tolist() == transpose_layout
    return out if is_transpose and get_address(source) == get_address(x) and source.dtype == out.dtype else None


def _launch_copy(target: Array, x: Array) -> None:
    if not (is_supported_dtype(x.dtype) and x.flags.aligned and not any(stride % x.itemsize for stride in x.strides)):
        x = x.astype(target.dtype)  # numba cannot read this dtype or layout, so `x` is recorded as a constant
    if target.flags.c_contiguous and x.flags.c_contiguous:
        launch(copy_flat, (target.ravel(), x.ravel()), partitioner=partition_elements)
    elif target.size:
        target_span, target_start = _get_memory_span(target)
        x_span, x_start = _get_memory_span(x)
        launch(_copy_strided, (target_span, x_span, target_start, x_start, _compute_layout(target, x)))


def _get_memory_span(x: Array) -> tuple[Array, int]:
    """Return a flat view from the lowest to the highest address of `x`, and the index of its first element there."""
    ascending_view = np.flip(x, tuple(axis for axis, stride in enumerate(x.strides) if stride < 0))
    length = 1 + sum((size - 1) * abs(stride) for size, stride in zip(x.shape, x.strides, strict=True)) // x.itemsize
    start_index = (get_address(x) - get_address(ascending_view)) // x.itemsize
    return as_strided(ascending_view, (length,), (x.itemsize,)), start_index


def _compute_layout(target: Array, x: Array) -> Array:
    """Return `(size, target stride, x stride)` in elements for at least two axes, merging contiguous axes."""
    axes = [[1, 0, 0], [1, 0, 0]]
    for size, target_stride, x_stride in zip(x.shape, target.strides, x.strides, strict=True):
        strides = [target_stride // target.itemsize, x_stride // x.itemsize]
        if size > 1 and axes[-1][1:] == [size * stride for stride in strides]:
            axes[-1] = [axes[-1][0] * size, *strides]
        elif size > 1:
            axes.append([size, *strides])
    return np.array(axes[min(2, len(axes) - 2) :], np.int64)


@jit.kernel
def copy_flat(out: Array, x: Array) -> None:
    """Copy `x` into `out`, casting if necessary. Both have shape `(size,)`."""
    for i in range(out.size):
        out[i] = x[i]


@jit.kernel
def _copy_strided(out: Array, x: Array, out_start: int, x_start: int, layout: Array) -> None:
    # out, x: flat spans from `_get_memory_span`; layout: (axis_count, 3), whose last two axes form a matrix
    row_count = layout[-2, 0]
    column_count = layout[-1, 0]
    out_stride = layout[-1, 1]
    x_stride = layout[-1, 2]
    matrix_count = 1
    for axis in range(len(layout) - 2):
        matrix_count *= layout[axis, 0]
    for matrix_index in range(matrix_count):
        out_offset = out_start
        x_offset = x_start
        quotient = matrix_index
        for axis in range(len(layout) - 3, -1, -1):  # unravel `matrix_index` over the leading axes
            axis_index = quotient % layout[axis, 0]
            quotient = quotient // layout[axis, 0]
            out_offset += axis_index * layout[axis, 1]
            x_offset += axis_index * layout[axis, 2]
        if column_count <= 4 < row_count:  # loop setup would cost more than a row, so iterate by column
            for j in range(column_count):
                for i in range(row_count):
                    value = x[np.uint64(x_offset + i * layout[-2, 2] + j * x_stride)]
                    out[np.uint64(out_offset + i * layout[-2, 1] + j * out_stride)] = value
            continue
        for _ in range(row_count):
            if out_stride == 1 and x_stride == 1:
                for j in range(column_count):
                    out[np.uint64(out_offset + j)] = x[np.uint64(x_offset + j)]
            elif out_stride == 1 and x_stride == 0:
                fill_value = x[x_offset]
                for j in range(column_count):
                    out[np.uint64(out_offset + j)] = fill_value
            else:
                for j in range(column_count):
                    out[np.uint64(out_offset + j * out_stride)] = x[np.uint64(x_offset + j * x_stride)]
            out_offset += layout[-2, 1]
            x_offset += layout[-2, 2]
