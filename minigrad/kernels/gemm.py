"""The matrix multiplication kernel: cache blocking and packing around the loops in `gemm_microkernels.py`.

It computes c (m, n) = a (m, k) @ b (k, n). The micro-kernel multiplies a few rows of a by a *panel* of b, and keeps
the resulting *tile* of c in registers until it is complete. A *block* of panels is packed to fit the L2 cache, and is
multiplied by every *strip* of rows of a.

Inside the kernel, an operand is a tuple `(pointer, stride along m or n, stride along k)`, with strides in elements.
"""

from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.kernels import gemm_microkernels as microkernels
from minigrad.kernels.gemm_microkernels import NO_EPILOGUE, PANEL_DEPTH, PANEL_VECTORS, RELU, RELU_GRAD
from minigrad.kernels.scalar_math import ZERO
from minigrad.runtime import jit
from minigrad.runtime.hardware import VECTOR_BYTES
from minigrad.runtime.pointers import (
    ALIGNMENT,
    allocate_on_stack,
    cast_to_pointer,
    free,
    get_lane_count,
    get_pointer,
    malloc,
    offset_pointer,
)

_BLOCK_ROW_BYTES = 1024  # with PANEL_DEPTH rows, a block of b is 256 KB
_STRIP_HEIGHT = 96  # the number of rows of a that are multiplied by all panels of a block in turn
_MAX_UNPACKED_STRIDE_BYTES = 512  # rows with a larger stride map to few cache sets, so they are packed
# Packed operands go on the stack up to this size, and otherwise on the heap, since a thread's stack may be small.
_MAX_STACK_VECTORS = 16 * 1024 // VECTOR_BYTES
_TRANSPOSED_BUFFER_VECTORS = _BLOCK_ROW_BYTES // 8


def _gemm(
    c: Array,
    a: Array,
    b: Array,
    bias: Array,
    gate: Array,
    transpose_a: bool,
    transpose_b: bool,
    epilogue: int,
    batch_count: int,
    row_offset: int,
    column_start: int,
    column_stop: int,
) -> None:
    """Compute columns `column_start:column_stop` of `c = epilogue(a @ b + bias)`. All arrays are C-contiguous.

    Args:
        c: Shape `(batch_count * m, n)`. In c, a and b, the matrices of a batch are concatenated along axis 0.
        a: Shape `(batch_count * m, k)`, or `(batch_count * k, m)` if `transpose_a` is true.
        b: Shape `(batch_count * k, n)`, or `(batch_count * n, k)` if `transpose_b` is true.
        bias: Shape `(n,)`, `(c.size,)`, or `(0,)` for no bias.
        gate: Shape `(c.size,)` for the `RELU_GRAD` epilogue, and otherwise unused.
        transpose_a: Whether `a` is stored transposed.
        transpose_b: Whether `b` is stored transposed.
        epilogue: `NO_EPILOGUE`, `RELU` or `RELU_GRAD`.
        batch_count: The number of products.
        row_offset: For a row partition with a transposed `a`, the column of `a` that corresponds to row 0 of `c`.
        column_start: The first column of `c` to compute.
        column_stop: The end of that column range, exclusive.
    """
    m = len(c)
    n = c.shape[1]
    k = len(a) if transpose_a else a.shape[1]
    if batch_count > 1:
        m = m // batch_count
        k = k // batch_count if transpose_a else k
    bias_stride = n if bias.size > n else 0
    for batch in range(batch_count):
        c_offset = batch * m * n + column_start
        if transpose_a:
            a_operand = (get_pointer(a, batch * m * k + row_offset), 1, a.shape[1])
        else:
            a_operand = (get_pointer(a, batch * m * k), k, 1)
        if transpose_b:
            b_operand = (get_pointer(b, (batch * n + column_start) * k), k, 1)
        else:
            b_operand = (get_pointer(b, batch * k * n + column_start), 1, n)
        bias_operand = (get_pointer(bias, batch * m * bias_stride + column_start), bias_stride, int(bias.size > 0))
        sizes = (m, k, column_stop - column_start)
        gate_pointer = get_pointer(gate, c_offset)
        c_pointer = get_pointer(c, c_offset)
        if k > 0 and (n == 1 or m == 1):
            _multiply_vector(c_pointer, a_operand, b_operand, sizes, n == 1, bias_operand, gate_pointer, epilogue)
        else:
            _multiply_blocks(c, (c_pointer, n), a_operand, b_operand, sizes, bias_operand, gate_pointer, epilogue)


@jit.inline
def _multiply_vector(c: Any, a: Any, b: Any, sizes: Any, is_column: bool, bias: Any, gate: Any, epilogue: int) -> None:
    """Compute a product whose result is one row or one column. The two cases have the same memory layout."""
    m, k, n = sizes
    bias_pointer, bias_row_stride, has_bias = bias
    vector, matrix, size = (b, a, m) if is_column else (a, b, n)
    matrix_pointer, outer_stride, depth_stride = matrix
    if depth_stride == 1 and outer_stride == k > 1:
        microkernels.dot_rows(c, vector[0], matrix_pointer, k, size)
    else:
        microkernels.sum_weighted_rows(c, vector[0], (matrix_pointer, depth_stride), k, size)
    if has_bias or epilogue != NO_EPILOGUE:
        bias_stride = -1
        if has_bias:
            bias_stride = bias_row_stride if is_column else 1
        microkernels.apply_epilogue(c, size, (bias_pointer, bias_stride), gate, epilogue)


@jit.inline
def _multiply_blocks(prototype: Array, c: Any, a: Any, b: Any, sizes: Any, bias: Any, gate: Any, epilogue: int) -> None:
    """Compute a general product with cache blocking. The array `prototype` supplies only the element type."""
    m, k, n = sizes
    c_pointer, c_stride = c
    bias_pointer, bias_stride, has_bias = bias
    lane_count = get_lane_count(prototype)
    max_unpacked_stride = lane_count * (_MAX_UNPACKED_STRIDE_BYTES // VECTOR_BYTES)
    panel_width = PANEL_VECTORS * lane_count
    block_width = lane_count * (_BLOCK_ROW_BYTES // VECTOR_BYTES)

    # A narrow c would leave most lanes idle, so compute cᵀ = bᵀ @ aᵀ instead. The sums are identical.
    transposed_c = allocate_on_stack(prototype, _TRANSPOSED_BUFFER_VECTORS)  # (original n, block_width)
    is_transposed = (2 if a[1] == 1 else 4) * n <= lane_count and 2 * n <= m and 4 * n <= k
    if is_transposed:
        a, b = b, a
        m, n = n, m
    a_pointer, a_row_stride, a_depth_stride = a
    b_pointer, b_column_stride, b_depth_stride = b

    # One scratch buffer contains the packed block of b, followed by the packed strip of a.
    packed_depth = min(PANEL_DEPTH, _round_up(k, lane_count))
    block_size = packed_depth * min(_round_up(n, lane_count), block_width if m > _STRIP_HEIGHT else panel_width)
    strip_size = packed_depth * _STRIP_HEIGHT if a_depth_stride > max_unpacked_stride and n > panel_width else 0
    packed_block = allocate_on_stack(prototype, _MAX_STACK_VECTORS)
    heap_address = 0
    if block_size + strip_size > _MAX_STACK_VECTORS * lane_count:
        heap_address = malloc((block_size + strip_size) * prototype.itemsize + ALIGNMENT)
        if not heap_address:
            raise MemoryError("cannot allocate the scratch buffer of a matrix product")
        packed_block = cast_to_pointer(prototype, _round_up(heap_address, ALIGNMENT))
    packed_strip = offset_pointer(packed_block, block_size)

    for block_start in range(0, n, block_width):
        block_stop = min(n, block_start + block_width)
        for p in range(0, max(k, 1), PANEL_DEPTH):
            depth = min(PANEL_DEPTH, k - p)
            is_final_pass = p + PANEL_DEPTH >= k and not is_transposed
            addend_flags = (int(p > 0), has_bias if is_final_pass else 0)
            pass_epilogue = epilogue if is_final_pass else NO_EPILOGUE
            for i in range(0, m, _STRIP_HEIGHT):
                height = min(_STRIP_HEIGHT, m - i)
                strip = (offset_pointer(a_pointer, i * a_row_stride + p * a_depth_stride), a_row_stride, a_depth_stride)
                if a_depth_stride > max_unpacked_stride and block_stop - block_start > panel_width:
                    microkernels.pack_panel((packed_strip, _STRIP_HEIGHT), (strip[0], a_depth_stride), depth, height)
                    strip = (packed_strip, 1, _STRIP_HEIGHT)
                for j in range(block_start, block_stop, panel_width):
                    width = min(panel_width, block_stop - j)
                    source = offset_pointer(b_pointer, j * b_column_stride + p * b_depth_stride)
                    # With a single strip no panel is reused, so all panels are packed at offset 0.
                    panel_offset = (j - block_start) * packed_depth if m > _STRIP_HEIGHT else 0
                    panel = (offset_pointer(packed_block, panel_offset), _round_up(width, lane_count))
                    if (
                        b_column_stride == 1
                        and width % lane_count == 0
                        and (b_depth_stride <= max_unpacked_stride or m <= 6)
                    ):
                        panel = (source, b_depth_stride)  # read b in place, without packing
                    elif i == 0 and b_column_stride == 1:
                        microkernels.pack_panel(panel, (source, b_depth_stride), depth, width)
                    elif i == 0:
                        microkernels.pack_panel_transposed(panel, (source, b_column_stride), depth, width)
                    c_offset = i * c_stride + j
                    panel_bias = (offset_pointer(bias_pointer, i * bias_stride + j), bias_stride)
                    if is_transposed:
                        out = (offset_pointer(transposed_c, j - block_start), block_width)
                    else:
                        out = (offset_pointer(c_pointer, c_offset), c_stride)
                    epilogue_arguments = (addend_flags, panel_bias, offset_pointer(gate, c_offset), pass_epilogue)
                    microkernels.multiply_panel(out, strip, panel, (height, depth, width), epilogue_arguments)

        for j in range(m if is_transposed else 0):  # copy `transposed_c` into c, with the bias and the epilogue
            for i in range(block_start, block_stop):
                value = transposed_c[j * block_width + i - block_start]
                if has_bias or epilogue == RELU_GRAD:  # adding ZERO converts −0 to +0, as in the micro-kernel
                    value += bias_pointer[i * bias_stride + j] if has_bias else ZERO
                if epilogue == RELU:
                    is_masked = value <= ZERO
                else:
                    is_masked = epilogue == RELU_GRAD and gate[i * c_stride + j] <= ZERO
                c_pointer[i * c_stride + j] = ZERO if is_masked else value
    if heap_address:
        free(heap_address)


@jit.inline
def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _gemm_numpy(
    c: Array,
    a: Array,
    b: Array,
    bias: Array,
    gate: Array,
    transpose_a: bool,
    transpose_b: bool,
    epilogue: int,
    batch_count: int,
    *_: int,
) -> None:
    """Compute `_gemm` with NumPy, for `NUMBA_DISABLE_JIT=1`. Calls are never partitioned in that mode."""
    a = a.reshape(batch_count, len(a) // batch_count, a.shape[1])
    b = b.reshape(batch_count, len(b) // batch_count, b.shape[1])
    c[:] = ((a.mT if transpose_a else a) @ (b.mT if transpose_b else b)).reshape(c.shape)
    if bias.size:
        c += bias.reshape(-1, c.shape[1])
    if epilogue != NO_EPILOGUE:
        np.putmask(c, (c if epilogue == RELU else gate.reshape(c.shape)) <= 0, 0)


gemm = jit.kernel(_gemm_numpy if jit.DISABLED else _gemm)
