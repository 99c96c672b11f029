"""Sums, L2 norms, extrema and cumulative sums.

The input is reshaped to `(outer_size, reduced_size, inner_size)`, so that one kernel handles any set of axes.
"""

import functools
import math

import numpy as np

from minigrad.arrays import FLOAT64, INT64, Array, Shape
from minigrad.kernels import vector_loops
from minigrad.kernels.copying import as_contiguous
from minigrad.kernels.vector_loops import MatrixShape
from minigrad.runtime import jit
from minigrad.runtime.launch import allocate_buffer, launch
from minigrad.runtime.pointers import allocate_on_stack, get_pointer
from minigrad.runtime.simd import Emitter, Value, outlined_intrinsic

# In a larger array, iterating along a column would miss the cache on every access.
_MAX_ELEMENTS_FOR_COLUMN_LOOP = 65_536


def reduce_sum(x: Array, axes: Shape, output_shape: Shape, is_mean: bool) -> Array:
    """Return the sum or the mean of `x` over `axes`. Integers and booleans are summed in int64.

    Floats are accumulated in float64, because a float32 sum stops growing at 2**24 times the size of its terms.
    """
    if x.dtype.kind != "f":
        x = _reshape_to_3d(x, axes)
        out = allocate_buffer(output_shape, INT64)
        launch(_sum_integers, (out.reshape(x.shape[::2]), x))
    elif not output_shape:  # a fast path, because every loss ends in a full reduction
        out = allocate_buffer((), x.dtype)
        launch(_sum_all, (out, as_contiguous(x).ravel(), x.size if is_mean else 1))
    else:
        x = _reshape_to_3d(x, axes)
        out = allocate_buffer(output_shape, x.dtype)
        outer_size, reduced_size, inner_size = x.shape
        sums = allocate_buffer((outer_size if inner_size == 1 else inner_size,), FLOAT64)
        launch(_sum_axis, (out.ravel(), sums, x, reduced_size if is_mean else 1), 2)
    return out


def broadcast_reduced(x: Array, shape: Shape, axes: Shape, is_mean: bool) -> Array:
    """Return the gradient of `reduce_sum`: `x` repeated along `axes` to `shape`, divided by the count for a mean."""
    if not x.ndim:
        out = allocate_buffer(shape, x.dtype)
        launch(_broadcast_scalar, (out.ravel(), x, out.size if is_mean else 1))
        return out
    permutation, (outer_size, reduced_size, inner_size) = _plan_reduction(shape, axes)
    out = allocate_buffer((outer_size, reduced_size, inner_size), x.dtype)
    divisor = float(reduced_size) if is_mean else 1.0
    launch(_broadcast_axis, (out, as_contiguous(x).reshape(outer_size, inner_size), divisor))
    if permutation is None:
        return out.reshape(shape)
    return out.reshape([shape[axis] for axis in permutation]).transpose(np.argsort(permutation))


def compute_l2_norm(x: Array, axes: Shape, divisor: float, eps: float) -> Array:
    """Return √(Σx²/divisor + eps) over `axes`, with shape `(outer_size, inner_size)`.

    The result is accurate whenever it is representable, even if x² overflows or underflows.
    """
    x = _reshape_to_3d(x, axes)
    out = allocate_buffer(x.shape[::2], x.dtype)
    launch(fill_l2_norm, (out, allocate_buffer(x.shape[2:], FLOAT64), x, float(divisor), float(eps)), writes=2)
    return out


def find_extrema(x: Array, axes: Shape, is_minimum: bool) -> tuple[Array, Array]:
    """Return the maxima or minima over `axes`, and the indices of their first occurrences. NaN propagates.

    Both results have shape `(outer_size, inner_size)`.
    """
    x = _reshape_to_3d(x, axes)
    if x.shape[1] == 0:
        raise ValueError(f"cannot compute a maximum or minimum over an axis of size 0, with axes={axes}")
    out = allocate_buffer(x.shape[::2], x.dtype)
    indices = allocate_buffer(x.shape[::2], INT64)
    launch(_find_extrema, (out, indices, x, is_minimum), writes=2)
    return out, indices


def cumsum(x: Array, axis: int) -> Array:
    """Return the cumulative sum of `x` along `axis`, accumulated in float64 or int64."""
    x_3d = _reshape_to_3d(x, (axis,))
    is_float = x.dtype.kind == "f"
    out = allocate_buffer(x_3d.shape, x.dtype if is_float else INT64)
    launch(_cumsum, (out, allocate_buffer(x_3d.shape[2:], FLOAT64 if is_float else INT64), x_3d), writes=2)
    return out.reshape(x.shape)


def _reshape_to_3d(x: Array, axes: Shape) -> Array:
    permutation, shape = _plan_reduction(x.shape, axes)
    return as_contiguous(x if permutation is None else x.transpose(permutation)).reshape(shape)


@functools.lru_cache(maxsize=256)
def _plan_reduction(shape: Shape, axes: Shape) -> tuple[list[int] | None, Shape]:
    """Return the axis permutation that makes `axes` adjacent, or None if they already are, and the 3-D shape."""
    start = min(axes) if axes else len(shape)
    stop = max(axes) + 1 if axes else len(shape)
    if stop - start == len(axes):
        return None, (math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:]))
    outer_axes = [axis for axis in range(len(shape)) if axis not in axes]
    outer_size = math.prod(shape[axis] for axis in outer_axes)
    reduced_size = math.prod(shape[axis] for axis in axes)
    return outer_axes + sorted(axes), (outer_size, reduced_size, 1)


@outlined_intrinsic
def fill_row_sums(emitter: Emitter, x: Value, sums: Value, shape: MatrixShape) -> None:
    """Store the float64 sum of every row of `x` in `sums`. Kernels call it with pointers, and without `emitter`."""
    vector_loops.sum_rows(emitter, [sums], shape, lambda cursor: [cursor.load(x)])


@outlined_intrinsic
def _fill_column_sums(emitter: Emitter, x: Value, sums: Value, shape: MatrixShape) -> None:
    vector_loops.sum_columns(emitter, [sums], shape, lambda cursor: [cursor.load(x)])


@jit.kernel
def _sum_all(out: Array, x: Array, divisor: int) -> None:
    # out: (); x: (size,)
    sums = allocate_on_stack(np.float64(0), 1)
    fill_row_sums(get_pointer(x, 0), sums, (1, x.size))
    out[()] = sums[0] / divisor


@jit.kernel
def _broadcast_scalar(out: Array, x: Array, divisor: int) -> None:
    # out: (size,); x: ()
    value = x[()] / x.dtype.type(divisor)
    for i in range(out.size):
        out[i] = value


@jit.kernel
def _sum_axis(out: Array, sums: Array, x: Array, divisor: int) -> None:
    # out: (outer_size * inner_size,); sums: scratch, (outer_size,) if inner_size is 1 and otherwise (inner_size,)
    outer_size, reduced_size, inner_size = x.shape
    for i in range(1 if inner_size == 1 else outer_size):
        if inner_size == 1:
            fill_row_sums(get_pointer(x, 0), get_pointer(sums, 0), (outer_size, reduced_size))
        elif x.size <= _MAX_ELEMENTS_FOR_COLUMN_LOOP:
            matrix = get_pointer(x, i * reduced_size * inner_size)
            _fill_column_sums(matrix, get_pointer(sums, 0), (reduced_size, inner_size))
        else:  # the same sums, computed in memory order
            sums[:] = 0
            for j in range(reduced_size):
                for k in range(inner_size):
                    sums[k] += x[i, j, k]
        out_row = get_pointer(out, i * inner_size)
        for k in range(len(sums)):
            out_row[k] = sums[k] / divisor


@jit.kernel
def _sum_integers(out: Array, x: Array) -> None:
    # out: (outer_size, inner_size)
    outer_size, reduced_size, inner_size = x.shape
    for i in range(outer_size):
        for k in range(inner_size):
            out[i, k] = 0
        for j in range(reduced_size):
            for k in range(inner_size):
                out[i, k] += x[i, j, k]


@jit.kernel
def _broadcast_axis(out: Array, x: Array, divisor: float) -> None:
    # x: (outer_size, inner_size)
    outer_size, reduced_size, inner_size = out.shape
    cast_divisor = x.dtype.type(divisor)
    for i in range(outer_size):
        if inner_size == 1:
            value = x[i, 0] / cast_divisor
            for j in range(reduced_size):
                out[i, j, 0] = value
        else:
            for j in range(reduced_size):
                for k in range(inner_size):
                    out[i, j, k] = x[i, k] / cast_divisor


@jit.reduction_kernel
def fill_l2_norm(out: Array, sums: Array, x: Array, divisor: float, eps: float) -> None:
    """Store √(Σx²/divisor + eps) over axis 1 of the 3-D array `x` in `out`."""
    # out: (outer_size, inner_size); sums: float64 scratch, (inner_size,)
    outer_size, reduced_size, inner_size = x.shape
    for i in range(outer_size):
        if inner_size == 1:
            square_sum = np.float64(0)
            for j in range(reduced_size):
                square_sum += np.float64(x[i, j, 0]) ** 2
            sums[0] = square_sum
        else:
            for k in range(inner_size):
                sums[k] = 0
            for j in range(reduced_size):
                for k in range(inner_size):
                    sums[k] += np.float64(x[i, j, k]) ** 2
        for k in range(inner_size):
            square_sum = sums[k]
            scale = 1.0
            if square_sum + eps < 1e-280 or square_sum > 1e280:  # x² may underflow or overflow: rescale and sum again
                scale = 2.0**600 if square_sum > 1 else 2.0**-600
                square_sum = np.float64(0)
                for j in range(reduced_size):
                    square_sum += np.ldexp(np.float64(x[i, j, k]), -600 if scale > 1 else 600) ** 2
            out[i, k] = scale * np.sqrt(square_sum / divisor + (eps if scale == 1 else 0))


@jit.kernel
def _find_extrema(out: Array, indices: Array, x: Array, is_minimum: bool) -> None:
    # out, indices: (outer_size, inner_size)
    outer_size, reduced_size, inner_size = x.shape
    for i in range(outer_size):
        for k in range(inner_size):
            best_value = x[i, 0, k]
            best_index = 0
            nan_count = 0
            for j in range(reduced_size):
                value = x[i, j, k]
                is_better = value < best_value if is_minimum else value > best_value
                best_index += is_better * (j - best_index)  # branchless, because a branch would be mispredicted
                best_value = value if is_better else best_value
                nan_count += value != value
            for j in range(reduced_size - 1 if nan_count else -1, -1, -1):  # select the first NaN, if there is one
                best_index = j if x[i, j, k] != x[i, j, k] else best_index
            out[i, k] = x[i, best_index, k]
            indices[i, k] = best_index


@jit.kernel
def _cumsum(out: Array, sums: Array, x: Array) -> None:
    # out: the shape of x; sums: scratch, (inner_size,)
    outer_size, reduced_size, inner_size = x.shape
    for i in range(outer_size):
        for k in range(inner_size):
            sums[k] = 0
        for j in range(reduced_size):
            for k in range(inner_size):
                sums[k] += x[i, j, k]
                out[i, j, k] = sums[k]
