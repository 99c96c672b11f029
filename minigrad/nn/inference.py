"""Evaluation of a model on many rows, in chunks that bound the memory.

Chunked evaluation equals full-batch evaluation only if each row's output depends on that row alone. So the chunks
overlap, and if a row's output differs between two of them, the model is evaluated on the full batch instead.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad.arrays import Array

if TYPE_CHECKING:
    from minigrad.nn.module import Module

CHUNK_ROWS = 512  # large enough to amortize Python's overhead per op
OVERLAP_ROWS = 8

type Outputs = Array | tuple[Array, ...]
type ForwardFunction = Callable[[Array], Any]


def evaluate_model(model: Module, inputs: Array) -> Outputs:
    """Return `model(inputs)` as arrays, computed in chunks where that gives the same result."""
    can_chunk = isinstance(inputs, np.ndarray) and inputs.ndim > 1 and not needs_single_batch(model, len(inputs))
    outputs = _evaluate_in_chunks(model, inputs, CHUNK_ROWS) if can_chunk else None
    return _convert_to_arrays(model(inputs)) if outputs is None else outputs


def needs_single_batch(model: Module, row_count: int) -> bool:
    """Return whether `row_count` rows fit in one chunk, or a submodule of `model` declares `mixes_rows`."""
    return row_count <= CHUNK_ROWS or any(module.mixes_rows for module in model.modules())


def has_row_interaction(forward: ForwardFunction, row_count: int) -> bool:
    """Test on a few evenly spaced rows whether outputs depend on other rows. `forward` takes row indices."""
    row_indices = np.linspace(0, row_count - 1, 3 * OVERLAP_ROWS).astype(np.int64)
    return _evaluate_in_chunks(forward, row_indices, 2 * OVERLAP_ROWS) is None


def _evaluate_in_chunks(forward: ForwardFunction, inputs: Array, chunk_size: int) -> Outputs | None:
    """Return the concatenated outputs of the chunks, or None if the rows turn out to interact."""
    try:
        first_outputs = _convert_to_arrays(forward(inputs[:chunk_size]))
    except ValueError:  # the model may need all rows, as a product with an adjacency matrix does
        return None
    if any(output.shape[:1] != (chunk_size,) for output in _as_tuple(first_outputs)):  # a reduction over the rows
        return None
    results = [np.resize(output, (len(inputs), *output.shape[1:])) for output in _as_tuple(first_outputs)]
    stride = chunk_size - OVERLAP_ROWS
    for start in range(stride, len(inputs) - OVERLAP_ROWS, stride):
        outputs = _as_tuple(_convert_to_arrays(forward(inputs[start : start + chunk_size])))
        for result, output in zip(results, outputs, strict=True):
            destination = result[start : start + chunk_size]
            if output.shape != destination.shape or not _is_close(destination[:OVERLAP_ROWS], output[:OVERLAP_ROWS]):
                return None
            destination[...] = output
    return tuple(results) if isinstance(first_outputs, tuple) else results[0]


def _is_close(expected: Array, actual: Array) -> bool:
    """Compare up to rounding, which in a matrix product may depend on the row's index."""
    if np.array_equal(expected, actual):
        return True
    if expected.dtype.kind != "f":
        return False
    tolerance = 100 * np.finfo(expected.dtype).eps * np.abs(expected).max(initial=0, where=np.isfinite(expected))
    return np.allclose(expected, actual, rtol=0, atol=tolerance, equal_nan=True)


def _convert_to_arrays(output: Any) -> Outputs:
    return tuple(tensor.data for tensor in output) if isinstance(output, tuple) else output.data


def _as_tuple(outputs: Outputs) -> tuple[Array, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)
