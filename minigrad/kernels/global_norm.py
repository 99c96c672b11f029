"""Compute and clip the global norm: the L2 norm of several arrays, treated as one vector."""

import math
from collections.abc import Sequence

from minigrad.arrays import FLOAT64, Array
from minigrad.kernels.copying import as_contiguous
from minigrad.kernels.reductions import fill_l2_norm
from minigrad.runtime import jit
from minigrad.runtime.launch import allocate_buffer, launch


def compute_global_norm(arrays: Sequence[Array]) -> Array:
    """Return the global norm of `arrays` as a 0-D float64 array."""
    array_norms = allocate_buffer((len(arrays), 1), FLOAT64)
    sums = allocate_buffer((1,), FLOAT64)
    global_norm = allocate_buffer((1, 1), FLOAT64)
    for index, array in enumerate(arrays):
        arguments = (array_norms[index : index + 1], sums, as_contiguous(array).reshape(1, array.size, 1), 1.0, 0.0)
        launch(fill_l2_norm, arguments, writes=2)
    launch(fill_l2_norm, (global_norm, sums, array_norms[None], 1.0, 0.0), writes=2)
    return global_norm.reshape(())


def clip_by_global_norm(x: Array, global_norm: Array, max_norm: float) -> Array:
    """Return `x * min(1, max_norm / global_norm)` as a new array."""
    out = allocate_buffer(x.shape, x.dtype)
    launch(_clip_by_norm, (out.ravel(), x.ravel(), global_norm, max_norm))
    return out


@jit.kernel
def _clip_by_norm(out: Array, x: Array, global_norm: Array, max_norm: float) -> None:
    # out, x: (size,); global_norm: ()
    factor = max_norm / (float(global_norm[()]) + 1e-6)  # 1e-6 as in PyTorch
    factor = 1.0 if factor > 1 or math.isinf(max_norm) else factor
    for i in range(x.size):
        out[i] = factor * x[i]  # in float64, because `factor` may underflow in float32
