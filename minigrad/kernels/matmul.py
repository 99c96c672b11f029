"""Launch and partition matrix products, for the `@` operator and the `Linear` layer. The kernel is in `gemm.py`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.arrays import FLOAT_TYPES, Array, DType
from minigrad.kernels.copying import as_contiguous, get_constant_array
from minigrad.kernels.gemm import gemm
from minigrad.kernels.gemm_microkernels import NO_EPILOGUE
from minigrad.runtime import jit
from minigrad.runtime.hardware import VECTOR_BYTES
from minigrad.runtime.launch import allocate_buffer, get_active_recorder, launch
from minigrad.runtime.threads import MIN_MULTIPLIES_FOR_THREADING, call_in_parallel, split_range

# Below this partition size, dispatch to a worker thread costs more than the multiplications.
MIN_MULTIPLIES_PER_THREAD = 32_768

_EMPTY_ARRAYS = {dtype: np.empty(0, dtype) for dtype in FLOAT_TYPES}  # passed for an absent bias or gate
_ascontiguousarray = np.ascontiguousarray  # saves an attribute lookup on the eager fast path


class GemmArguments(NamedTuple):
    """The arguments of the `gemm` kernel, whose docstring gives their shapes."""

    c: Array
    a: Array
    b: Array
    bias: Array
    gate: Array
    transpose_a: bool
    transpose_b: bool
    epilogue: int
    batch_count: int
    row_offset: int
    column_start: int
    column_stop: int

    @property
    def shape(self) -> tuple[int, int]:
        """The shape `(m, n)` of one matrix of `c`."""
        return len(self.c) // self.batch_count, self.c.shape[1]

    @property
    def is_bias_free(self) -> bool:
        """Whether nothing is added to `a @ b`."""
        return self.bias.size == 0


def multiply_matrices(
    a: Array, b: Array, bias: Array | None = None, transpose_a: bool = False, transpose_b: bool = False
) -> Array:
    """Return `a @ b + bias` for 2-D arrays, transposing `a` or `b` first if requested. Shapes are not validated."""
    m = a.shape[transpose_a]
    n = b.shape[not transpose_b]
    dtype = a.dtype
    empty = _EMPTY_ARRAYS.get(dtype)
    if empty is None:
        raise TypeError(f"matrix multiplication in a layer requires float32 or float64, got {dtype}")
    if get_active_recorder() is None and m * b.size < MIN_MULTIPLIES_FOR_THREADING:  # the fast path of an eager step
        c = np.empty((m, n), dtype)
        a = _ascontiguousarray(a)
        b = _ascontiguousarray(b)
        bias = empty if bias is None else bias.ravel()
        _get_entry_point(dtype)(c, a, b, bias, empty, transpose_a, transpose_b, NO_EPILOGUE, 1, 0, 0, n)
        return c
    c = allocate_buffer((m, n), dtype)
    bias = empty if bias is None else as_contiguous(bias)
    arguments = (c, as_contiguous(a), as_contiguous(b), bias, empty, transpose_a, transpose_b, NO_EPILOGUE, 1, 0, 0, n)
    _launch_gemm(arguments, m * b.size)
    return c


def multiply_batched(a: Array, b: Array) -> Array:
    """Return `a @ b` for shapes `(*batch, m, k)` and `(*batch, k, n)`. Transposed views are not copied."""
    transpose_a = not a.flags.c_contiguous and a.mT.flags.c_contiguous
    transpose_b = not b.flags.c_contiguous and b.mT.flags.c_contiguous
    stored_a = a.mT if transpose_a else a
    stored_b = b.mT if transpose_b else b
    if a.ndim == 2:
        return multiply_matrices(stored_a, stored_b, None, transpose_a, transpose_b)
    *batch_shape, m, k = a.shape
    n = b.shape[-1]
    batch_count = math.prod(batch_shape)
    empty = _EMPTY_ARRAYS[a.dtype]
    c = allocate_buffer((*batch_shape, m, n), a.dtype)
    matrices = [as_contiguous(x).reshape(batch_count * x.shape[-2], x.shape[-1]) for x in (c, stored_a, stored_b)]
    if batch_count:
        _launch_gemm((*matrices, empty, empty, transpose_a, transpose_b, NO_EPILOGUE, batch_count, 0, 0, n), c.size * k)
    return c


class MatmulKernels:
    """The kernel launches of the op `a @ b`."""

    needs_grad: Sequence[bool]

    def launch_forward(self, a: Array, b: Array) -> Array:
        """Return `a @ b`."""
        return multiply_batched(a, b)

    def launch_backward(self, grad: Array, a: Array, b: Array) -> list[Array | None]:
        """Return `grad @ b.mT` and `a.mT @ grad`, or None for a gradient that is not required."""
        needs_da, needs_db = self.needs_grad
        da = multiply_batched(grad, b.mT) if needs_da else None
        db = multiply_batched(a.mT, grad) if needs_db else None
        return [da, db]

    def reads_input(self, index: int, needs_grad: Sequence[bool]) -> bool:
        """Return whether the backward pass reads input `index`. It reads a factor only for the other's gradient."""
        return index < 2 and needs_grad[1 - index]


class AffineKernels:
    """The kernel launches of the `Linear` op. The bias is fused into the product, and no transpose is materialized.

    Shapes: `x` is `(row_count, in_features)`, `weight` is `(out_features, in_features)`, and `bias` is
    `(out_features,)`. Tests compare the results with the definition in tensor ops.
    """

    needs_grad: Sequence[bool]
    reads_input = MatmulKernels.reads_input

    def launch_forward(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        """Return `x @ weight.T + bias`."""
        return multiply_matrices(x, weight, bias, False, True)

    def launch_backward(self, grad: Array, x: Array, weight: Array, bias: Array | None = None) -> list[Array | None]:
        """Return `grad @ weight`, `grad.T @ x` and, with a bias, `ones @ grad`, which sums the rows of `grad`."""
        needs_grad = self.needs_grad
        row_count = len(grad)
        is_small = row_count * weight.size < MIN_MULTIPLIES_FOR_THREADING
        if bias is not None and needs_grad[1] and is_small and get_active_recorder() is None:
            return _compute_small_affine_gradients(np.ascontiguousarray(grad), x, weight, needs_grad[0])
        dx = multiply_matrices(grad, weight) if needs_grad[0] else None
        dweight = multiply_matrices(grad, x, None, True) if needs_grad[1] else None
        if bias is None:
            return [dx, dweight]
        dbias = multiply_matrices(get_constant_array((1, row_count), 1, grad.dtype), grad)[0] if needs_grad[2] else None
        return [dx, dweight, dbias]


def _compute_small_affine_gradients(grad: Array, x: Array, weight: Array, needs_dx: bool) -> list[Array | None]:
    """Make the same three kernel calls with one Python setup, which costs more than a small product."""
    row_count, out_features = grad.shape
    in_features = x.shape[1]
    dtype = grad.dtype
    kernel = _get_entry_point(dtype)
    empty = _EMPTY_ARRAYS[dtype]
    dx = None
    if needs_dx:
        dx = np.empty((row_count, in_features), dtype)
        kernel(dx, grad, np.ascontiguousarray(weight), empty, empty, False, False, NO_EPILOGUE, 1, 0, 0, in_features)
    dweight = np.empty((out_features, in_features), dtype)
    dbias = np.empty((1, out_features), dtype)
    ones = get_constant_array((1, row_count), 1, dtype)
    kernel(dweight, grad, np.ascontiguousarray(x), empty, empty, True, False, NO_EPILOGUE, 1, 0, 0, in_features)
    kernel(dbias, ones, grad, empty, empty, False, False, NO_EPILOGUE, 1, 0, 0, out_features)
    return [dx, dweight, dbias.ravel()]


@functools.cache
def _get_entry_point(dtype: DType) -> Callable[..., None]:
    """Return `gemm` specialized for C-contiguous arrays of `dtype`. It does not check its argument types."""
    empty = _EMPTY_ARRAYS[dtype]
    matrix = np.empty((0, 1), dtype)
    return jit.compile_entry_point(gemm, matrix, matrix, matrix, empty, empty, False, False, NO_EPILOGUE, 0, 0, 0, 0)


def _launch_gemm(arguments: tuple[Any, ...], multiply_count: int) -> None:
    if get_active_recorder() is None and multiply_count >= MIN_MULTIPLIES_FOR_THREADING:
        call_in_parallel(gemm, arguments, _partition_gemm)
    else:
        launch(gemm, arguments, 1, _partition_gemm, multiply_count)


def _partition_gemm(arguments: tuple[Any, ...], thread_count: int) -> list[tuple[Any, ...]]:
    """Partition `c` by matrix, row or column, to minimize the data transferred between cores.

    Other kernels are partitioned by row, so a thread's cache already has its rows of a batch or of a weight matrix.
    """
    product = GemmArguments(*arguments)
    m, n = product.shape
    lane_count = VECTOR_BYTES // product.c.itemsize
    # Reading b costs about as much as computing `lane_count` additional rows.
    if (m + lane_count) * product.b.size < MIN_MULTIPLIES_PER_THREAD * thread_count:
        return [arguments]
    if product.batch_count > 1:
        batch_ranges = split_range(product.batch_count, min(product.batch_count, thread_count))
        return [_slice_rows(product, start * m, stop * m) for start, stop in batch_ranges]
    can_split_rows = m >= lane_count * thread_count
    can_split_columns = n >= lane_count * thread_count
    prefers_rows = product.transpose_a or product.b.size <= product.a.size + product.c.size
    if can_split_rows and (prefers_rows or not can_split_columns):
        return [_slice_rows(product, start, stop) for start, stop in split_range(m, thread_count)]
    if can_split_columns:
        return [(*arguments[:-2], start, stop) for start, stop in split_range(n, thread_count, lane_count)]
    return [arguments]


def _slice_rows(product: GemmArguments, start: int, stop: int) -> tuple[Any, ...]:
    """Return the arguments for rows `start:stop` of `c`, as views, so that dependency analysis sees exact ranges."""

    def slice_proportionally(x: Array) -> Array:
        return x[len(x) * start // len(product.c) : len(x) * stop // len(product.c)]

    partition = product._replace(c=slice_proportionally(product.c), gate=slice_proportionally(product.gate))
    if product.bias.size > product.column_stop:  # the bias is a full matrix
        partition = partition._replace(bias=slice_proportionally(product.bias))
    if product.batch_count > 1:
        partition = partition._replace(
            a=slice_proportionally(product.a),
            b=slice_proportionally(product.b),
            batch_count=len(partition.c) // product.shape[0],
        )
    elif product.transpose_a:
        partition = partition._replace(row_offset=start)
    else:
        partition = partition._replace(a=slice_proportionally(product.a))
    return tuple(partition)
