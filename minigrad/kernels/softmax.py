"""Fused softmax, log-softmax and cross-entropy along the last axis.

Tests compare every kernel with its definition in tensor ops.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.arrays import FLOAT64, Array
from minigrad.kernels.copying import as_contiguous
from minigrad.kernels.reductions import fill_row_sums
from minigrad.kernels.scalar_math import ONE, cast_like, exp, get_flush_threshold, log, multiply_no_nan
from minigrad.kernels.vector_loops import Cursor, MatrixShape, Vector, fill_matrix, find_row_maxima, sum_rows
from minigrad.runtime import jit
from minigrad.runtime.launch import allocate_buffer, launch
from minigrad.runtime.pointers import get_pointer
from minigrad.runtime.simd import Emitter, Value, outlined_intrinsic


class SoftmaxKernels:
    """The kernel launches of the softmax op, or of the log-softmax op if `is_log` is true."""

    is_log: bool
    output: Array

    def launch_forward(self, x: Array) -> Array:
        """Return the softmax or log-softmax of `x` along its last axis."""
        out = allocate_buffer(x.shape, x.dtype)
        row_count = x.size // x.shape[-1]
        scratch = (
            allocate_buffer((x.size,), x.dtype),
            allocate_buffer((row_count,), x.dtype),
            allocate_buffer((row_count,), FLOAT64),
        )
        launch(_softmax, (out.ravel(), *scratch, as_contiguous(x).ravel(), self.is_log), writes=4)
        return out

    def launch_backward(self, grad: Array, x: Array) -> list[Array]:
        """Return the gradient with respect to `x`, computed from the saved output."""
        dx = allocate_buffer(x.shape, x.dtype)
        row_count = x.size // x.shape[-1]
        probabilities = allocate_buffer((x.size if self.is_log else 0,), x.dtype)
        scratch = (probabilities, allocate_buffer((row_count,), x.dtype), allocate_buffer((row_count,), FLOAT64))
        inputs = (as_contiguous(grad).ravel(), self.output.ravel(), self.is_log)
        launch(_softmax_backward, (dx.ravel(), *scratch, *inputs), writes=4)
        return [dx]


class CrossEntropyKernels:
    """The kernel launches of the cross-entropy op.

    The gradient is the softmax minus the target distribution, so the forward pass saves the softmax's terms.
    """

    smoothing: float
    check_labels: Callable[[Array, int], None]

    def launch_forward(self, logits: Array, labels: Array) -> Array:
        """Return the loss of every row, for shapes `(row_count, class_count)` and `(row_count,)`."""
        shape = labels.shape
        self.exponentials = allocate_buffer((logits.size + shape[0],), logits.dtype)
        losses = allocate_buffer(shape, logits.dtype)
        sums = allocate_buffer(shape, FLOAT64)
        arguments = (losses, self.exponentials, sums, as_contiguous(logits), as_contiguous(labels), self.smoothing)
        launch(_cross_entropy, arguments, 3, None, 0, self._raise_label_error)
        return losses

    def launch_backward(self, grad: Array, logits: Array, labels: Array) -> list[Array | None]:
        """Return the gradient with respect to `logits`, and None for `labels`."""
        dlogits = allocate_buffer(logits.shape, logits.dtype)
        arguments = (dlogits, as_contiguous(grad), self.exponentials, as_contiguous(labels), self.smoothing)
        launch(_cross_entropy_backward, arguments)
        return [dlogits, None]

    @classmethod
    def _raise_label_error(cls, *arguments: Any) -> None:
        *_, logits, labels, _ = arguments
        cls.check_labels(labels, logits.shape[1])


@jit.kernel
def _softmax(out: Array, exponentials: Array, row_values: Array, sums: Array, x: Array, is_log: bool) -> None:
    # out, exponentials, x: (row_count * column_count,); row_values, sums: (row_count,)
    shape = (len(sums), x.size // max(1, len(sums)))
    _subtract_maxima_safely(get_pointer(exponentials, 0), get_pointer(row_values, 0), get_pointer(x, 0), shape)
    for k in range(exponentials.size):  # one flat loop vectorizes better than many short rows
        exponentials[k] = exp(exponentials[k])
    fill_row_sums(get_pointer(exponentials, 0), get_pointer(sums, 0), shape)
    if is_log:  # `row_values` still contains the maxima, so the log-sums reuse the start of `exponentials`
        for i in range(len(sums)):
            exponentials[i] = log(x.dtype.type(sums[i]))
        _fill_log_softmax(
            get_pointer(out, 0), get_pointer(x, 0), get_pointer(row_values, 0), get_pointer(exponentials, 0), shape
        )
    else:
        for i in range(len(sums)):
            row_values[i] = sums[i]
        _divide_rows(get_pointer(out, 0), get_pointer(exponentials, 0), get_pointer(row_values, 0), shape)


@jit.kernel
def _softmax_backward(
    dx: Array, probabilities: Array, corrections: Array, sums: Array, grad: Array, y: Array, is_log: bool
) -> None:
    """Compute dx = y·(grad − Σ grad·y), or dx = grad − exp(y)·Σ grad if `is_log` is true."""
    # dx, grad, y: (row_count * column_count,); probabilities: the same, or empty; corrections, sums: (row_count,)
    shape = (len(sums), y.size // max(1, len(sums)))
    if is_log:
        fill_row_sums(get_pointer(grad, 0), get_pointer(sums, 0), shape)
    else:
        _sum_row_products(get_pointer(grad, 0), get_pointer(y, 0), get_pointer(sums, 0), shape)
    for i in range(len(sums)):
        corrections[i] = sums[i]
    if is_log:
        for k in range(y.size):
            probabilities[k] = exp(y[k])
        _fill_log_softmax_gradient(
            get_pointer(dx, 0), get_pointer(grad, 0), get_pointer(probabilities, 0), get_pointer(corrections, 0), shape
        )
    else:
        _fill_softmax_gradient(
            get_pointer(dx, 0), get_pointer(grad, 0), get_pointer(y, 0), get_pointer(corrections, 0), shape
        )


@jit.kernel
def _cross_entropy(
    losses: Array, exponentials: Array, sums: Array, logits: Array, labels: Array, smoothing: float
) -> None:
    # losses, sums, labels: (row_count,)
    # exponentials: (logits.size + row_count,), for exp(logits − row maximum) followed by every row's 1 / sum
    row_count, class_count = logits.shape
    valid_count = 0
    for i in range(row_count):
        valid_count += (labels[i] >= 0) & (labels[i] < class_count) & (labels[i] == np.floor(labels[i]))
    if valid_count < row_count:
        raise ValueError("cross_entropy labels must be integers in [0, class_count)")
    # `losses` temporarily contains the row maxima.
    _subtract_maxima(get_pointer(exponentials, 0), get_pointer(losses, 0), get_pointer(logits, 0), logits.shape)
    for i in range(row_count):
        losses[i] = -multiply_no_nan(cast_like(losses[i], 1 - smoothing), logits[i, np.uint64(labels[i])] - losses[i])
    if smoothing:
        fill_row_sums(get_pointer(exponentials, 0), get_pointer(sums, 0), logits.shape)
        for i in range(row_count):
            losses[i] -= smoothing / class_count * sums[i]
    for k in range(logits.size):  # an exponential whose square would be nearly subnormal becomes 0
        logit = exponentials[k]
        exponentials[k] = exp(cast_like(logit, -math.inf) if logit < np.log(get_flush_threshold(logit)) / 2 else logit)
    fill_row_sums(get_pointer(exponentials, 0), get_pointer(sums, 0), logits.shape)
    for i in range(row_count):
        row_sum = cast_like(losses[i], sums[i])
        losses[i] += log(row_sum)
        exponentials[np.uint64(logits.size + i)] = ONE / row_sum


@jit.kernel
def _cross_entropy_backward(dlogits: Array, grad: Array, exponentials: Array, labels: Array, smoothing: float) -> None:
    # grad, labels: (row_count,); exponentials: as written by `_cross_entropy`
    row_count, class_count = dlogits.shape
    real = dlogits.dtype.type
    off_target = real(smoothing / class_count)
    on_target = real(1 - smoothing + smoothing / class_count)
    scales = get_pointer(exponentials, dlogits.size)
    _fill_off_target_gradient(
        get_pointer(dlogits, 0), get_pointer(grad, 0), get_pointer(exponentials, 0), scales, off_target, dlogits.shape
    )
    for i in range(row_count):  # overwrite the entry of the true class
        label = np.uint64(labels[i])
        dlogits[i, label] = multiply_no_nan(
            grad[i], scales[i] * exponentials[np.uint64(i * class_count) + label] - on_target
        )


@outlined_intrinsic
def _subtract_maxima(emitter: Emitter, out: Value, maxima: Value, x: Value, shape: MatrixShape) -> None:
    """Store the row maxima of `x` in `maxima`, and `x - maxima` in `out`, so that `exp(out)` cannot overflow."""
    find_row_maxima(emitter, maxima, x, shape)
    fill_matrix(emitter, out, shape, lambda cursor: cursor.load(x) - cursor.load_per_row(maxima))


def _compute_shifted_logits(cursor: Cursor, x: Value, maxima: Value) -> Vector:
    """Return `x - maxima`, with inf − inf defined as 0."""
    logits = cursor.load(x)
    maximum = cursor.load_per_row(maxima)
    return (logits - maximum).zero_where_equal(logits, maximum)


@outlined_intrinsic
def _subtract_maxima_safely(emitter: Emitter, out: Value, maxima: Value, x: Value, shape: MatrixShape) -> None:
    """Like `_subtract_maxima`, with inf − inf defined as 0."""
    find_row_maxima(emitter, maxima, x, shape)
    fill_matrix(emitter, out, shape, lambda cursor: _compute_shifted_logits(cursor, x, maxima))


@outlined_intrinsic
def _fill_log_softmax(
    emitter: Emitter, out: Value, x: Value, maxima: Value, log_sums: Value, shape: MatrixShape
) -> None:
    def compute_output(cursor: Cursor) -> Vector:
        return _compute_shifted_logits(cursor, x, maxima) - cursor.load_per_row(log_sums)

    fill_matrix(emitter, out, shape, compute_output)


@outlined_intrinsic
def _divide_rows(emitter: Emitter, out: Value, x: Value, divisors: Value, shape: MatrixShape) -> None:
    fill_matrix(emitter, out, shape, lambda cursor: cursor.load(x) / cursor.load_per_row(divisors))


@outlined_intrinsic
def _sum_row_products(emitter: Emitter, a: Value, b: Value, sums: Value, shape: MatrixShape) -> None:
    sum_rows(emitter, [sums], shape, lambda cursor: [cursor.load(a).multiply_no_nan(cursor.load(b))])


@outlined_intrinsic
def _fill_softmax_gradient(
    emitter: Emitter, dx: Value, grad: Value, y: Value, corrections: Value, shape: MatrixShape
) -> None:
    def compute_gradient(cursor: Cursor) -> Vector:
        return cursor.load(y).multiply_no_nan(cursor.load(grad) - cursor.load_per_row(corrections))

    fill_matrix(emitter, dx, shape, compute_gradient)


@outlined_intrinsic
def _fill_log_softmax_gradient(
    emitter: Emitter, dx: Value, grad: Value, probabilities: Value, corrections: Value, shape: MatrixShape
) -> None:
    def compute_gradient(cursor: Cursor) -> Vector:
        return cursor.load(grad) - cursor.load(probabilities).multiply_no_nan(cursor.load_per_row(corrections))

    fill_matrix(emitter, dx, shape, compute_gradient)


@outlined_intrinsic
def _fill_off_target_gradient(
    emitter: Emitter, out: Value, grad: Value, exponentials: Value, scales: Value, target: Value, shape: MatrixShape
) -> None:
    """Store `grad * (softmax - target)` in `out`, for the scalar `target` probability of the incorrect classes."""

    def compute_gradient(cursor: Cursor) -> Vector:
        row_grad = cursor.load_per_row(grad)
        return row_grad.multiply_no_nan(cursor.load(exponentials) * cursor.load_per_row(scales) - cursor.splat(target))

    fill_matrix(emitter, out, shape, compute_gradient)
