"""Helpers for the NumPy arrays that minigrad computes with: float32, float64, integers and booleans."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

type Array = NDArray[Any]
type Shape = tuple[int, ...]
type DType = np.dtype[Any]

FLOAT32, FLOAT64, INT64, BOOL = map(np.dtype, (np.float32, np.float64, np.int64, bool))
FLOAT_TYPES = (FLOAT32, FLOAT64)
_CACHE_LINE_BYTES = 64


class BorrowedGradient(np.ndarray[Any, Any]):
    """A view of a gradient in a compiled step's memory. Most are never read, so `.grad` copies it on first access."""


def check_float_dtype(dtype: DTypeLike) -> DType:
    """Return `dtype` as a NumPy dtype, or raise `ValueError` if it is not float32 or float64."""
    if np.dtype(dtype) not in FLOAT_TYPES:
        raise ValueError(f"dtype must be float32 or float64, got {np.dtype(dtype)}")
    return np.dtype(dtype)


def is_supported_dtype(dtype: DType) -> bool:
    """Return whether a tensor can have `dtype`."""
    return dtype in FLOAT_TYPES or (dtype.kind in "biu" and dtype.isnative)


def aligned_empty(shape: Shape, dtype: DTypeLike) -> Array:
    """Like `np.empty`, but aligned to a cache line, so that no vector load spans two. For long-lived arrays."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(byte_count + _CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, memory, -get_address(memory) % _CACHE_LINE_BYTES)


def aligned_full(shape: Shape, value: ArrayLike, dtype: DTypeLike) -> Array:
    """Like `np.full`, but aligned to a cache line."""
    array = aligned_empty(shape, dtype)
    array[...] = value
    return array


def get_address(array: Array) -> int:
    """Return the memory address of the first element of `array`."""
    return array.ctypes.data


def get_base_id(array: Array) -> int:
    """Return the id of the object that owns the memory of `array`. All views of an array give the same id."""
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return id(array)


def as_numeric_array(data: ArrayLike, name: str) -> Array:
    """Convert `data` to an array of real numbers, without a copy if possible. Errors refer to it as `name`."""
    try:
        array = np.asarray(data)
        if array.dtype == object and data is not None:
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        if type(error) not in (TypeError, ValueError):  # a subclass, such as CompileError, does not come from NumPy
            raise
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, got {type(data).__name__} of dtype {array.dtype}")
    return array
