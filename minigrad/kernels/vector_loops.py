"""Emit vector loops over a row-major matrix, to fill it or to reduce its rows or columns.

numba's auto-vectorizer adds setup code and a scalar remainder loop to every row, which dominate the time on the short
rows of a small network. These loops use a masked final vector instead.

The Python code here runs at compile time, and emits instructions.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir

from minigrad.kernels import vector_loops_numpy
from minigrad.runtime import jit
from minigrad.runtime.simd import Emitter, Index, Value

type MatrixShape = tuple[Index, Index]  # (row_count, column_count)


class Vector:
    """A vector of floats in the generated code. Its arithmetic operators emit instructions."""

    def __init__(self, emitter: Emitter, value: Value) -> None:
        self.emitter = emitter
        self.value = value

    def __add__(self, other: Vector) -> Vector:
        return Vector(self.emitter, self.emitter.builder.fadd(self.value, other.value))

    def __sub__(self, other: Vector) -> Vector:
        return Vector(self.emitter, self.emitter.builder.fsub(self.value, other.value))

    def __mul__(self, other: Vector) -> Vector:
        return Vector(self.emitter, self.emitter.builder.fmul(self.value, other.value))

    def __truediv__(self, other: Vector) -> Vector:
        return Vector(self.emitter, self.emitter.builder.fdiv(self.value, other.value))

    def multiply_no_nan(self, other: Vector) -> Vector:
        """Return `self * other`, with 0 where either factor is 0, even if the other is inf or NaN."""
        return self.scale_nonzero(other).zero_where_equal(other, Vector(self.emitter, self.value.type(None)))

    def scale_nonzero(self, factor: Vector) -> Vector:
        """Return `self * factor`, with 0 where `self` is 0. This needs one comparison fewer than `multiply_no_nan`."""
        return (self * factor).zero_where_equal(self, Vector(self.emitter, self.value.type(None)))

    def zero_where_equal(self, a: Vector, b: Vector) -> Vector:
        """Return `where(a == b, 0, self)`."""
        is_equal = self.emitter.builder.fcmp_ordered("==", a.value, b.value)
        return Vector(self.emitter, self.emitter.builder.select(is_equal, self.value.type(None), self.value))

    def to_float64(self) -> Vector:
        """Return the vector in float64, with the same lane count."""
        float64_type = ir.VectorType(ir.DoubleType(), self.emitter.lane_count)
        if self.value.type == float64_type:
            return self
        return Vector(self.emitter, self.emitter.builder.fpext(self.value, float64_type))


class Cursor(NamedTuple):
    """The current iteration of a loop: the vector of one row that starts at `[row, column]`."""

    emitter: Emitter
    shape: MatrixShape
    row: Index
    column: Index
    active_lanes: Index | None  # the number of lanes inside the matrix, or None for all

    def load(self, matrix: Value) -> Vector:
        """Load the current elements of `matrix`."""
        offset = self.row * self.shape[1] + self.column
        return Vector(self.emitter, self.emitter.load(matrix, offset, self.active_lanes))

    def load_per_row(self, values: Value) -> Vector:
        """Broadcast `values[row]`, where `values` has shape `(row_count,)`."""
        return Vector(self.emitter, self.emitter.load_broadcast(values, self.row))

    def load_per_column(self, values: Value) -> Vector:
        """Load the current columns of `values`, which has shape `(column_count,)`."""
        return Vector(self.emitter, self.emitter.load(values, self.column, self.active_lanes))

    def splat(self, scalar: Value) -> Vector:
        """Broadcast `scalar` to every lane."""
        return Vector(self.emitter, self.emitter.splat(scalar))

    def fill_inactive_lanes(self, x: Vector, fill_value: float) -> Vector:
        """Return `x` with `fill_value` in the lanes outside the matrix."""
        if self.active_lanes is None:
            return x
        mask = self.emitter.make_lane_mask(self.active_lanes)
        fill_vector = x.value.type([fill_value] * self.emitter.lane_count)
        return Vector(self.emitter, self.emitter.builder.select(mask, x.value, fill_vector))


type TermFunction = Callable[[Cursor], Sequence[Vector]]
type Loader = Callable[[Cursor, Value], Vector]  # `Cursor.load_per_row` or `Cursor.load_per_column`


def fill_matrix(emitter: Emitter, out: Value, shape: MatrixShape, compute_value: Callable[[Cursor], Vector]) -> None:
    """Emit a loop that stores `compute_value(cursor)` throughout the matrix `out`."""
    with emitter.for_range(shape[0]) as row:
        for column, active_lanes in _iterate_columns(emitter, shape[1]):
            result = compute_value(Cursor(emitter, shape, row, column, active_lanes))
            emitter.store(result.value, out, row * shape[1] + column, active_lanes)


def sum_rows(emitter: Emitter, outputs: Sequence[Value], shape: MatrixShape, compute_terms: TermFunction) -> None:
    """Emit a loop that sums `compute_terms(cursor)[k]` along every row into `outputs[k]`, a float64 `(row_count,)`."""
    with emitter.for_range(shape[0]) as row:
        accumulators = [emitter.create_variable(ir.DoubleType()) for _ in outputs]
        for column, active_lanes in _iterate_columns(emitter, shape[1]):
            cursor = Cursor(emitter, shape, row, column, active_lanes)
            for accumulator, term in zip(accumulators, compute_terms(cursor), strict=True):
                partial_sum = emitter.read(accumulator)
                masked_term = cursor.fill_inactive_lanes(term, 0).to_float64()
                emitter.write(accumulator, emitter.add(partial_sum, masked_term.value))
        for out, accumulator in zip(outputs, accumulators, strict=True):
            emitter.store_scalar(emitter.reduce_lanes(emitter.read(accumulator), emitter.add), out, row)


def sum_columns(emitter: Emitter, outputs: Sequence[Value], shape: MatrixShape, compute_terms: TermFunction) -> None:
    """Like `sum_rows`, but sum along every column, into float64 outputs of shape `(column_count,)`."""
    for column, active_lanes in _iterate_columns(emitter, shape[1]):
        accumulators = [emitter.create_variable(ir.DoubleType()) for _ in outputs]
        with emitter.for_range(shape[0]) as row:
            cursor = Cursor(emitter, shape, row, column, active_lanes)
            for accumulator, term in zip(accumulators, compute_terms(cursor), strict=True):
                emitter.write(accumulator, emitter.add(emitter.read(accumulator), term.to_float64().value))
        for out, accumulator in zip(outputs, accumulators, strict=True):
            emitter.store(emitter.read(accumulator), out, column, active_lanes)


def find_row_maxima(emitter: Emitter, maxima: Value, x: Value, shape: MatrixShape) -> None:
    """Emit a loop that stores the maximum of every row of `x` in `maxima`, of shape `(row_count,)`, ignoring NaN."""

    def select_maximum(a: Value, b: Value) -> Value:
        return emitter.builder.select(emitter.builder.fcmp_ordered(">", a, b), a, b)

    with emitter.for_range(shape[0]) as row:
        maximum = emitter.create_variable()
        emitter.write(maximum, emitter.vector_type([-math.inf] * emitter.lane_count))
        for column, active_lanes in _iterate_columns(emitter, shape[1]):
            cursor = Cursor(emitter, shape, row, column, active_lanes)
            elements = cursor.fill_inactive_lanes(cursor.load(x), -math.inf)
            emitter.write(maximum, select_maximum(elements.value, emitter.read(maximum)))
        emitter.store_scalar(emitter.reduce_lanes(emitter.read(maximum), select_maximum), maxima, row)


def branch_on_axis(emitter: Emitter, axis: Index) -> Iterator[tuple[Callable[..., None], Loader]]:
    """Emit the caller's loop body once for `axis == 0` and once for `axis == 1`.

    Yields the function that sums along that axis, and the `Cursor` method that loads such a sum.
    """
    with emitter.if_equal(axis, 0):
        yield sum_columns, Cursor.load_per_column
    with emitter.if_equal(axis, 1):
        yield sum_rows, Cursor.load_per_row


def _iterate_columns(emitter: Emitter, column_count: Index) -> Iterator[tuple[Index, Index | None]]:
    """Yield `(column, active_lanes)` twice: inside a loop over the full vectors, and for the masked remainder."""
    remainder_start = column_count // emitter.lane_count * emitter.lane_count
    with emitter.for_range(remainder_start, emitter.lane_count) as column:
        yield column, None
    with emitter.if_between(0, column_count - remainder_start, emitter.lane_count):
        yield remainder_start, column_count - remainder_start


if jit.DISABLED:
    globals().update({name: getattr(vector_loops_numpy, name) for name in vector_loops_numpy.__all__})
