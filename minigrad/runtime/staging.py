"""Calls that transfer per-step data in a replay.

A staging buffer has one row per step. Step i reads row i of every input buffer and writes row i of every output
buffer, where i is `progress[0]`, the number of completed steps.
"""

import numpy as np

from minigrad.arrays import Array
from minigrad.runtime import jit
from minigrad.runtime.launch import Call


def make_row_read_call(value: Array, staging_buffer: Array, progress: Array) -> Call:
    """Return the call for `value[...] = staging_buffer[progress[0]]`."""
    return Call(_copy_row, (_view_bytes(value), _view_bytes(staging_buffer), 0, value.nbytes, value.nbytes, progress))


def make_row_write_call(staging_buffer: Array, value: Array, progress: Array) -> Call:
    """Return the call for `staging_buffer[progress[0]] = value`."""
    return Call(_copy_row, (_view_bytes(staging_buffer), _view_bytes(value), value.nbytes, 0, value.nbytes, progress))


def is_staging_call(call: Call) -> bool:
    """Return whether `call` reads or writes a row of a staging buffer."""
    return call.kernel is _copy_row


def _view_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)  # so that one compiled kernel handles every dtype


@jit.kernel
def _copy_row(out: Array, x: Array, out_stride: int, x_stride: int, byte_count: int, progress: Array) -> None:
    out_offset = progress[0] * out_stride
    x_offset = progress[0] * x_stride
    for i in range(byte_count):
        out[np.uint64(out_offset + i)] = x[np.uint64(x_offset + i)]


@jit.kernel
def advance_counters(counters: Array, increments: Array) -> None:
    """Add `increments` to the step `counters` in place. Both have shape `(counter_count,)`."""
    for i in range(counters.size):
        counters[i] += increments[i]
