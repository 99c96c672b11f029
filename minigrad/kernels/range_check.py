"""Validate array values with a kernel, so that a replay repeats the check on every step."""

from collections.abc import Callable
from typing import Any

from minigrad.arrays import Array
from minigrad.kernels.copying import as_contiguous
from minigrad.runtime import jit
from minigrad.runtime.launch import launch


def check_range(values: Array, low: float, high: float, raise_error: Callable[[Array], Any]) -> None:
    """Call `raise_error(values)` if any value is NaN or outside `[low, high]`. It should name the invalid value."""
    shape = values.shape
    arguments = (as_contiguous(values).ravel(), float(low), float(high))
    launch(
        _check_range, arguments, writes=0, error_handler=lambda flat_values, *_: raise_error(flat_values.reshape(shape))
    )


@jit.kernel
def _check_range(values: Array, low: float, high: float) -> None:
    valid_count = 0
    for i in range(values.size):  # counting vectorizes, unlike an early exit
        valid_count += (values[i] >= low) & (values[i] <= high)
    if valid_count < values.size:
        raise ValueError("a value is NaN or outside the range [low, high]")
