"""The NumPy implementation of `vector_loops.py`, for `NUMBA_DISABLE_JIT=1`.

A pointer is a flat view, a vector is the entire matrix, and the emitter argument is None.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.arrays import Array

__all__ = ["Cursor", "branch_on_axis", "fill_matrix", "find_row_maxima", "sum_columns", "sum_rows"]


class Vector(np.ndarray[Any, Any]):
    """An array with the methods of `vector_loops.Vector`."""

    def multiply_no_nan(self, other: Any) -> Any:
        """Return `self * other`, with 0 where either factor is 0."""
        return self.scale_nonzero(other).zero_where_equal(other, 0)

    def scale_nonzero(self, factor: Any) -> Any:
        """Return `self * factor`, with 0 where `self` is 0."""
        return (self * factor).zero_where_equal(self, 0)

    def zero_where_equal(self, a: Any, b: Any) -> Any:
        """Return `where(a == b, 0, self)`."""
        return np.where(a == b, 0, self).view(Vector)

    def to_float64(self) -> Any:
        """Return the array in float64."""
        return self.astype(np.float64)


class Cursor(NamedTuple):
    """A cursor that covers the entire matrix."""

    row_count: int
    column_count: int

    def load(self, matrix: Array) -> Any:
        """Return a view of shape `(row_count, column_count)`."""
        return matrix[: self.row_count * self.column_count].reshape(self).view(Vector)

    def load_per_row(self, values: Array) -> Any:
        """Return a view of shape `(row_count, 1)`."""
        return values[: self.row_count, None].view(Vector)

    def load_per_column(self, values: Array) -> Any:
        """Return a view of shape `(column_count,)`."""
        return values[: self.column_count].view(Vector)

    def splat(self, scalar: float) -> float:
        """Return `scalar`, which NumPy broadcasts."""
        return scalar


type MatrixShape = tuple[int, int]
type TermFunction = Callable[[Cursor], Sequence[Array]]


def fill_matrix(_: None, out: Array, shape: MatrixShape, compute_value: Callable[[Cursor], Array]) -> None:
    """Store `compute_value(cursor)` in the matrix `out`."""
    cursor = Cursor(*shape)
    cursor.load(out)[...] = compute_value(cursor)


def sum_rows(_: None, outputs: Sequence[Array], shape: MatrixShape, compute_terms: TermFunction) -> None:
    """Store the float64 row sums of `compute_terms(cursor)[k]` in `outputs[k]`."""
    for out, term in zip(outputs, compute_terms(Cursor(*shape)), strict=True):
        out[: shape[0]] = term.sum(1, np.float64)


def sum_columns(_: None, outputs: Sequence[Array], shape: MatrixShape, compute_terms: TermFunction) -> None:
    """Store the float64 column sums of `compute_terms(cursor)[k]` in `outputs[k]`."""
    for out, term in zip(outputs, compute_terms(Cursor(*shape)), strict=True):
        out[: shape[1]] = term.sum(0, np.float64)


def find_row_maxima(_: None, maxima: Array, x: Array, shape: MatrixShape) -> None:
    """Store the maximum of every row of `x` in `maxima`, ignoring NaN."""
    maxima[: shape[0]] = np.fmax.reduce(Cursor(*shape).load(x), 1, initial=-np.inf)


def branch_on_axis(_: None, axis: int) -> Iterator[tuple[Callable[..., None], Callable[..., Any]]]:
    """Yield once: the function that sums along `axis`, and the `Cursor` method that loads such a sum."""
    yield (sum_rows, Cursor.load_per_row) if axis else (sum_columns, Cursor.load_per_column)
