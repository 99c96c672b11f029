"""Random number kernels based on SplitMix64, where sample i is a hash of `seed + i * _INCREMENT`.

No sample depends on the previous one, so the loops vectorize. The generator state is `counter`, a uint64 array of shape
`(1,)`, which every `fill_*` kernel that takes it advances in place. All output arrays are 1-D.
"""

import ctypes
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.runtime import jit

_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIER_1 = np.uint64(0xBF58476D1CE4E5B9)
_MULTIPLIER_2 = np.uint64(0x94D049BB133111EB)
# numba's Mersenne Twister state: an index, 624 words, and a cached normal sample with its flag.
_NUMBA_STATE_BYTES = 4 + 624 * 4 + 4 + 8


@jit.register_jitable
def advance_seed(seed: Any, sample_count: int) -> Any:
    """Return the generator state `sample_count` samples after `seed`."""
    return seed + np.uint64(sample_count) * _INCREMENT


@jit.register_jitable
def sample_uniform(seed: Any, index: int) -> Any:
    """Return sample `index` of the stream that starts at `seed`, as a float64 in [0, 1)."""
    bits = advance_seed(seed, index)
    bits = (bits ^ (bits >> np.uint64(30))) * _MULTIPLIER_1
    bits = (bits ^ (bits >> np.uint64(27))) * _MULTIPLIER_2
    return np.int64(bits >> np.uint64(11)) * 2.0**-53


@jit.kernel
def fill_permutation(out: Array, seed: Any) -> None:
    """Fill `out` with a random permutation of `range(out.size)`, by the inside-out Fisher–Yates shuffle."""
    for i in range(out.size):
        j = np.uint64(sample_uniform(seed, i) * (i + 1))
        out[i] = out[j]
        out[j] = i


@jit.kernel
def fill_uniform(out: Array, counter: Array, level_count: float) -> None:
    """Fill `out` with uniform samples in [0, 1). They are multiples of `1 / level_count`, so none rounds up to 1."""
    seed = counter[0]
    for i in range(out.size):
        out[i] = np.floor(sample_uniform(seed, i) * level_count) / level_count
    counter[0] = advance_seed(seed, out.size)


@jit.kernel
def fill_normal(out: Array, counter: Array) -> None:
    """Fill `out` with standard normal samples, two at a time, by the Box–Muller transform."""
    seed = counter[0]
    for i in range(0, out.size, 2):
        radius = np.sqrt(-2 * np.log(1 - sample_uniform(seed, i)))
        angle = 2 * np.pi * sample_uniform(seed, i + 1)
        out[i] = radius * np.cos(angle)
        if i + 1 < out.size:
            out[i + 1] = radius * np.sin(angle)
    counter[0] = advance_seed(seed, out.size + out.size % 2)


@jit.kernel
def fill_integers(out: Array, counter: Array, low: int, value_count: int) -> None:
    """Fill `out` with uniform integers in `[low, low + value_count)`."""
    seed = counter[0]
    for i in range(out.size):
        out[i] = low + np.int64(sample_uniform(seed, i) * value_count)
    counter[0] = advance_seed(seed, out.size)


@jit.kernel
def fill_dropout_mask(mask: Array, counter: Array, p: float) -> None:
    """Fill `mask` with 0 with probability `p`, and otherwise with `1 / (1 - p)`, so that its mean is 1."""
    scale = mask.dtype.type(1 / (1 - p) if p < 1 else 0)
    zero = mask.dtype.type(0)
    seed = counter[0]
    for i in range(mask.size):
        mask[i] = zero if sample_uniform(seed, i) < p else scale
    counter[0] = advance_seed(seed, mask.size)


def snapshot_numba_rng() -> Callable[[], object]:
    """Save the state of numba's `np.random` and `random`, which user kernels use. Return a function that restores it.

    The state is copied as raw bytes, because numba's own setter discards the cached normal sample.
    """
    helperlib: Any = importlib.import_module("numba._helperlib")
    addresses = (helperlib.rnd_get_np_state_ptr(), helperlib.rnd_get_py_state_ptr())
    states = {address: ctypes.string_at(address, _NUMBA_STATE_BYTES) for address in addresses}

    def restore_states() -> None:
        for address, state in states.items():
            ctypes.memmove(address, state, _NUMBA_STATE_BYTES)

    return restore_states
