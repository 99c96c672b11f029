"""Random tensors, seeded by `mg.manual_seed`. Kernels generate the values, so each replay samples new ones."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minigrad import seeding
from minigrad.arrays import INT64, check_float_dtype
from minigrad.autograd.functions import check_shape
from minigrad.autograd.tensor import Tensor
from minigrad.kernels import random
from minigrad.runtime.launch import allocate_buffer, launch
from minigrad.validation import check_integer

_MAX_INTEGER_RANGE = 2**53  # each sample has 53 random bits


def randn(*shape: int | Sequence[int], dtype: DTypeLike = np.float32, requires_grad: bool = False) -> Tensor:
    """Sample a leaf tensor from the standard normal distribution. `shape` is several integers or one sequence.

    `mg.manual_seed` seeds it, and a compiled function samples new values in each call.
    """
    return Tensor(_sample_tensor(random.fill_normal, shape, check_float_dtype(dtype)), requires_grad)


def rand(*shape: int | Sequence[int], dtype: DTypeLike = np.float32, requires_grad: bool = False) -> Tensor:
    """Sample a leaf tensor uniformly from [0, 1). `shape` is several integers or one sequence.

    `mg.manual_seed` seeds it, and a compiled function samples new values in each call.
    """
    level_count = 2.0 ** (np.finfo(check_float_dtype(dtype)).nmant + 1)
    return Tensor(_sample_tensor(random.fill_uniform, shape, dtype, level_count), requires_grad)


def randint(low: int, high: int, shape: int | Sequence[int] = ()) -> Tensor:
    """Sample an int64 tensor uniformly from [low, high). `abs(low)` and `high - low` may be at most 2**53.

    `mg.manual_seed` seeds it, and a compiled function samples new values in each call.
    """
    low = check_integer("low", low, -_MAX_INTEGER_RANGE)
    value_count = check_integer("high", high, low + 1) - low
    if value_count > _MAX_INTEGER_RANGE or low > _MAX_INTEGER_RANGE:
        raise ValueError(f"low and high − low must be at most 2**53, got low={low} and high={high}")
    return Tensor(_sample_tensor(random.fill_integers, (shape,), INT64, low, value_count))


def _sample_tensor(kernel: Callable[..., None], shape: tuple[Any, ...], dtype: DTypeLike, *parameters: float) -> Tensor:
    output = allocate_buffer(check_shape(shape), dtype)
    launch(kernel, (output.ravel(), seeding.global_counter, *parameters), writes=2)
    return Tensor.from_array(output)
