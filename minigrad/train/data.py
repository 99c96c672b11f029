"""Validation, batching and checksums of the arrays that `fit` trains on.

The arrays are validated once, and are copied only if the kernels cannot read their dtype or layout.
"""

import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import FLOAT_TYPES, Array, as_numeric_array
from minigrad.nn.losses import check_elements, check_weight_shape, check_weights

# `compute_checksum` converts about this many elements at a time, so that it never copies an entire array.
_CHECKSUM_CHUNK_ELEMENTS = 2**18


class ArrayDataset(NamedTuple):
    """Inputs, targets and optional sample weights, with one row per sample."""

    X: Array
    y: Array
    weights: Array | None = None


def prepare_training_data(
    X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None, dtype: np.dtype[Any]
) -> ArrayDataset:
    """Validate the training arrays for a model of float type `dtype`, and rescale `sample_weight` to mean 1."""
    dataset = _make_dataset(X, y, dtype, name_prefix="")
    return _attach_weights(dataset, sample_weight, dtype)


def parse_validation_data(validation: Any, dtype: np.dtype[Any]) -> ArrayDataset:
    """Convert a `validation` argument, `(X, y)` or `(X, y, sample_weight)`, to a validated dataset."""
    if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
        raise ValueError(f"validation must be a pair (X, y), or (X, y, sample_weight), got {type(validation).__name__}")
    dataset = _make_dataset(validation[0], validation[1], dtype, name_prefix="validation ")
    sample_weight = validation[2] if len(validation) == 3 else None
    return _attach_weights(dataset, sample_weight, dtype)


def prepare_validation_data(validation: Any, training_data: ArrayDataset, dtype: np.dtype[Any]) -> ArrayDataset:
    """Parse a `validation` argument, and check that its row shapes match those of `training_data`."""
    dataset = parse_validation_data(validation, dtype)
    for name, validation_array, training_array in (
        ("X", dataset.X, training_data.X),
        ("y", dataset.y, training_data.y),
    ):
        if validation_array.shape[1:] != training_array.shape[1:]:
            raise ValueError(
                f"validation {name} has shape {validation_array.shape}, but must match the shape of {name}, "
                f"{training_array.shape}, on every axis except the first"
            )
    return dataset


def validate_sample_weight(sample_weight: ArrayLike, row_count: int) -> Array:
    """Return `sample_weight` as a new float64 array of `row_count` finite, non-negative values, or raise."""
    weights = as_numeric_array(sample_weight, "sample_weight").astype(np.float64)
    check_weight_shape(weights.shape, row_count)
    check_weights(weights)
    return weights


def plan_batches(row_count: int, batch_size: int, merge_single_row: bool) -> list[tuple[int, int]]:
    """Split an epoch into `(batch_size, batch_count)` pairs: the full batches, then the remainder.

    With `merge_single_row`, a remainder of one row is merged into the last full batch.
    """
    full_batch_count, remainder = divmod(row_count, batch_size)
    if merge_single_row and remainder == 1 and full_batch_count > 0:
        full_batch_count -= 1
        remainder = batch_size + 1
    batch_plan = []
    if full_batch_count:
        batch_plan.append((batch_size, full_batch_count))
    if remainder:
        batch_plan.append((remainder, 1))
    return batch_plan


def compute_checksum(dataset: ArrayDataset | None, dtype: np.dtype[Any]) -> str | None:
    """Return the CRC-32 of the arrays of `dataset`, cast to `dtype`, as eight hex digits, or None for no dataset."""
    if dataset is None:
        return None
    crc = 0
    for array in dataset:
        if array is None:
            continue
        rows_per_chunk = max(1, _CHECKSUM_CHUNK_ELEMENTS * len(array) // max(array.size, 1))
        for start in range(0, len(array), rows_per_chunk):
            crc = zlib.crc32(array[start : start + rows_per_chunk].astype(dtype).tobytes(), crc)
    return f"{crc:08x}"


def _make_dataset(X: ArrayLike, y: ArrayLike, dtype: np.dtype[Any], name_prefix: str) -> ArrayDataset:
    X = as_numeric_array(X, f"{name_prefix}X")
    y = as_numeric_array(y, f"{name_prefix}y")
    if X.ndim == 0 or y.ndim == 0 or len(X) != len(y):
        raise ValueError(f"{name_prefix}X and y must have the same number of rows, got shapes {X.shape} and {y.shape}")
    if len(X) == 0:
        raise ValueError(f"{name_prefix}X and y have no rows: their shapes are {X.shape} and {y.shape}")
    return ArrayDataset(_prepare_array(X, dtype, f"{name_prefix}X"), _prepare_array(y, dtype, f"{name_prefix}y"))


def _attach_weights(dataset: ArrayDataset, sample_weight: ArrayLike | None, dtype: np.dtype[Any]) -> ArrayDataset:
    if sample_weight is None:
        return dataset
    weights = validate_sample_weight(sample_weight, len(dataset.X))
    if not weights.any():
        raise ValueError("sample_weight must be positive for at least one row, got all zeros")
    weights /= weights.max()  # Scale to at most 1 first, so that the mean cannot overflow.
    return dataset._replace(weights=(weights / weights.mean()).astype(dtype))


def _prepare_array(array: Array, dtype: np.dtype[Any], name: str) -> Array:
    """Check that `array` is finite in `dtype`, and convert it only if the gather kernel cannot read it."""
    is_float = array.dtype.kind == "f"
    if is_float:
        max_value = np.finfo(dtype).max
        check_elements(name, array, lambda chunk: np.abs(chunk) <= max_value, f"be finite in {dtype}")
    has_supported_dtype = array.dtype in FLOAT_TYPES or (not is_float and array.dtype.isnative)
    if not (has_supported_dtype and array.flags.aligned):
        return array.astype(dtype if is_float else np.int64)
    if array.ndim >= 3 and not array[0].flags.c_contiguous:  # The gather kernel reads a row as a flat vector.
        return np.ascontiguousarray(array)
    return array
