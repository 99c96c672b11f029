"""Fused LayerNorm and BatchNorm. Tests compare the kernels with their definition in tensor ops.

Both use the same kernels on a matrix. A *group* is the set of elements that are normalized together: a row for
LayerNorm (`axis=1`), and a column for BatchNorm (`axis=0`).
"""

import math
from collections.abc import Sequence

import numpy as np

from minigrad.arrays import FLOAT64, Array
from minigrad.kernels.copying import as_contiguous, get_constant_array
from minigrad.kernels.vector_loops import (
    Cursor,
    Loader,
    MatrixShape,
    Vector,
    branch_on_axis,
    fill_matrix,
    sum_columns,
    sum_rows,
)
from minigrad.runtime import jit
from minigrad.runtime.launch import allocate_buffer, launch
from minigrad.runtime.pointers import get_pointer
from minigrad.runtime.simd import Emitter, Index, Value, outlined_intrinsic

type Pointers = tuple[Value, ...]


class NormKernels:
    """The kernel launches of the normalization op, which computes statistics along `axis` of a matrix."""

    axis: int
    eps: float
    needs_grad: Sequence[bool]

    def launch_forward(self, x: Array, weight: Array | None = None, bias: Array | None = None) -> Array:
        """Return the normalized `x`, scaled by `weight` and shifted by `bias`, which have one value per column."""
        out = allocate_buffer(x.shape, x.dtype)
        group_count = x.shape[1 - self.axis]
        self.statistics = allocate_buffer((2, group_count), x.dtype)  # the means, and the inverse standard deviations
        self.moments = allocate_buffer((2, group_count), FLOAT64)  # the sums, and the sums of squared deviations
        inputs = (as_contiguous(x), _get_parameter(weight, 1, x), _get_parameter(bias, 0, x), self.axis, self.eps)
        launch(_normalize, (out, self.statistics, self.moments, *inputs), writes=3)
        return out

    def launch_backward(self, grad: Array, x: Array, weight: Array | None = None, *_: Array) -> list[Array]:
        """Return the gradients with respect to `x`, and to `weight` and `bias` if they are present."""
        dx = allocate_buffer(x.shape, x.dtype)
        dweight = allocate_buffer(x.shape[1:], x.dtype)
        dbias = allocate_buffer(x.shape[1:], x.dtype)
        scratch = (allocate_buffer(self.statistics.shape, x.dtype), allocate_buffer((2, max(x.shape)), FLOAT64))
        inputs = (as_contiguous(grad), as_contiguous(x), _get_parameter(weight, 1, x), self.statistics, self.axis)
        launch(_normalize_backward, (dx, dweight, dbias, *scratch, *inputs), writes=5)
        return [dx, dweight, dbias][: len(self.needs_grad)]

    def update_running_statistics(
        self, mean: Array, variance: Array, batch_count: Array, row_count: int, momentum: float | None
    ) -> None:
        """Update BatchNorm's running `mean`, `variance` and `batch_count` in place, from the batch of `launch_forward`.

        With `momentum=None` the result is a cumulative average, in which all batches have equal weight.
        """
        momentum = math.nan if momentum is None else float(momentum)
        arguments = (mean, variance, batch_count.reshape(1), self.moments, row_count, momentum)
        launch(_update_running_statistics, arguments, writes=3)


def _get_parameter(parameter: Array | None, default: float, x: Array) -> Array:
    """Return `parameter` as a contiguous array or, if it is None, a row filled with `default`."""
    return get_constant_array(x.shape[1:], default, x.dtype) if parameter is None else as_contiguous(parameter)


@jit.kernel
def _normalize(
    out: Array, statistics: Array, moments: Array, x: Array, weight: Array, bias: Array, axis: int, eps: float
) -> None:
    # out, x: (row_count, column_count); statistics, moments: (2, group_count); weight, bias: (column_count,)
    group_count = statistics.shape[1]
    inverse_size = 1 / x.shape[axis]
    mean = get_pointer(statistics, 0)
    inverse_std = get_pointer(statistics, group_count)
    _sum_groups(get_pointer(x, 0), get_pointer(moments, 0), axis, x.shape)
    for i in range(group_count):
        statistics[0, i] = moments[0, i] / x.shape[axis]
    _sum_squared_deviations(get_pointer(x, 0), mean, get_pointer(moments, group_count), axis, x.shape)
    out_of_range_count = 0
    for i in range(group_count):
        statistics[1, i] = 1 / np.sqrt(moments[1, i] * inverse_size + eps)
        out_of_range_count += (moments[1, i] + eps < 1e-280) | (moments[1, i] > 1e280)
    for i in range(group_count if out_of_range_count else 0):
        if moments[1, i] + eps < 1e-280 or moments[1, i] > 1e280:  # squares may underflow or overflow: rescale
            square_sum = 0.0
            scale = 2.0**-600 if moments[1, i] > 1 else 2.0**600
            for j in range(x.shape[axis]):
                square_sum += (((x[i, j] if axis else x[j, i]) - statistics[0, i]) * scale) ** 2
            statistics[1, i] = scale / np.sqrt(square_sum * inverse_size + eps * scale * scale)
    parameters = (get_pointer(weight, 0), get_pointer(bias, 0))
    _fill_output(get_pointer(out, 0), get_pointer(x, 0), mean, inverse_std, parameters, axis, x.shape)


@jit.kernel
def _normalize_backward(
    dx: Array,
    dweight: Array,
    dbias: Array,
    corrections: Array,
    sums: Array,
    grad: Array,
    x: Array,
    weight: Array,
    statistics: Array,
    axis: int,
) -> None:
    """Compute dx = (g − mean(g) − x̂·mean(g·x̂)) / std, where x̂ is the standardized x and g = grad·weight."""
    # dx, grad, x: (row_count, column_count); dweight, dbias, weight: (column_count,)
    # corrections: scratch for mean(g) and mean(g·x̂), (2, group_count); sums: float64 scratch, (2, max(x.shape))
    group_count = statistics.shape[1]
    inverse_size = 1 / x.shape[axis]
    inputs = (
        get_pointer(grad, 0),
        get_pointer(x, 0),
        get_pointer(weight, 0),
        get_pointer(statistics, 0),
        get_pointer(statistics, group_count),
    )
    sum_pointers = (get_pointer(sums, 0), get_pointer(sums, sums.shape[1]))
    _sum_parameter_gradients(inputs, sum_pointers, axis, x.shape)
    for j in range(len(dbias)):
        dbias[j], dweight[j] = sums[0, j], sums[1, j]
    if axis:
        _sum_row_corrections(inputs, sum_pointers, x.shape)
    for term in range(2):
        for i in range(group_count):  # for axis 0, `weight` is constant within a group, so the column sums are reused
            corrections[term, i] = inverse_size * sums[term, i] * (1 if axis else weight[i])
    _fill_input_gradient(
        get_pointer(dx, 0), inputs, (get_pointer(corrections, 0), get_pointer(corrections, group_count)), axis, x.shape
    )


@jit.kernel
def _update_running_statistics(
    mean: Array, variance: Array, batch_count: Array, moments: Array, row_count: int, momentum: float
) -> None:
    # mean, variance: (column_count,); batch_count: (1,); moments: (2, column_count). NaN encodes `momentum=None`.
    batch_count[0] += 1
    weight = 1 / batch_count[0] if math.isnan(momentum) else momentum
    for j in range(len(mean)):
        mean[j] += weight * (moments[0, j] / row_count - mean[j])
        variance[j] += weight * (moments[1, j] / (row_count - 1) - variance[j])  # unbiased, as in PyTorch


def _standardize_input(cursor: Cursor, load_per_group: Loader, x: Value, mean: Value, inverse_std: Value) -> Vector:
    return (cursor.load(x) - load_per_group(cursor, mean)) * load_per_group(cursor, inverse_std)


@outlined_intrinsic
def _sum_groups(emitter: Emitter, x: Value, sums: Value, axis: Index, shape: MatrixShape) -> None:
    for sum_along_axis, _ in branch_on_axis(emitter, axis):
        sum_along_axis(emitter, [sums], shape, lambda cursor: [cursor.load(x)])


@outlined_intrinsic
def _sum_squared_deviations(
    emitter: Emitter, x: Value, mean: Value, sums: Value, axis: Index, shape: MatrixShape
) -> None:
    def compute_terms(cursor: Cursor) -> list[Vector]:
        deviation = (cursor.load(x) - load_per_group(cursor, mean)).to_float64()
        return [deviation * deviation]

    for sum_along_axis, load_per_group in branch_on_axis(emitter, axis):  # noqa: B007
        sum_along_axis(emitter, [sums], shape, compute_terms)


@outlined_intrinsic
def _fill_output(
    emitter: Emitter,
    out: Value,
    x: Value,
    mean: Value,
    inverse_std: Value,
    parameters: Pointers,
    axis: Index,
    shape: MatrixShape,
) -> None:
    weight, bias = parameters

    def compute_output(cursor: Cursor) -> Vector:
        x_hat = _standardize_input(cursor, load_per_group, x, mean, inverse_std)
        return x_hat * cursor.load_per_column(weight) + cursor.load_per_column(bias)

    for _, load_per_group in branch_on_axis(emitter, axis):  # noqa: B007
        fill_matrix(emitter, out, shape, compute_output)


@outlined_intrinsic
def _sum_parameter_gradients(
    emitter: Emitter, inputs: Pointers, sums: Pointers, axis: Index, shape: MatrixShape
) -> None:
    """Store the column sums of grad and grad·x̂ in `sums`."""
    grad, x, _, mean, inverse_std = inputs

    def compute_terms(cursor: Cursor) -> list[Vector]:
        return [
            cursor.load(grad),
            cursor.load(grad).scale_nonzero(_standardize_input(cursor, load_per_group, x, mean, inverse_std)),
        ]

    for _, load_per_group in branch_on_axis(emitter, axis):  # noqa: B007
        sum_columns(emitter, sums, shape, compute_terms)


@outlined_intrinsic
def _sum_row_corrections(emitter: Emitter, inputs: Pointers, sums: Pointers, shape: MatrixShape) -> None:
    """Store the row sums of g and g·x̂ in `sums`."""
    grad, x, weight, mean, inverse_std = inputs

    def compute_terms(cursor: Cursor) -> list[Vector]:
        g = cursor.load(grad) * cursor.load_per_column(weight)
        return [g, g.scale_nonzero(_standardize_input(cursor, Cursor.load_per_row, x, mean, inverse_std))]

    sum_rows(emitter, sums, shape, compute_terms)


@outlined_intrinsic
def _fill_input_gradient(
    emitter: Emitter, dx: Value, inputs: Pointers, corrections: Pointers, axis: Index, shape: MatrixShape
) -> None:
    grad, x, weight, mean, inverse_std = inputs

    def compute_gradient(cursor: Cursor) -> Vector:
        mean_g = load_per_group(cursor, corrections[0])
        mean_g_x_hat = load_per_group(cursor, corrections[1])
        x_hat = _standardize_input(cursor, load_per_group, x, mean, inverse_std)
        correction = mean_g + mean_g_x_hat.scale_nonzero(x_hat)
        g = cursor.load(grad) * cursor.load_per_column(weight)
        return (g - correction).scale_nonzero(load_per_group(cursor, inverse_std))

    for _, load_per_group in branch_on_axis(emitter, axis):  # noqa: B007
        fill_matrix(emitter, dx, shape, compute_gradient)
