"""Layer normalization and batch normalization."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from minigrad.arrays import FLOAT64, Array, Shape, check_float_dtype
from minigrad.autograd.hooks import step_hooks
from minigrad.autograd.ops import RootSumSquares
from minigrad.autograd.tape import Fused
from minigrad.autograd.tensor import Operand, Tensor, as_tensor, get_array
from minigrad.kernels.normalization import NormKernels
from minigrad.nn.module import Module, Parameter
from minigrad.runtime.launch import is_reference_mode
from minigrad.validation import FRACTION, NON_NEGATIVE, check_integer


@dataclass(eq=False)
class Normalize(NormKernels, Fused):
    """weight·(x − mean)/√(variance + eps) + bias for a matrix x, with statistics along `axis`."""

    axis: int
    eps: float

    def compose(self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        mean = x.mean(self.axis, keepdims=True)
        deviations = x - mean
        std = RootSumSquares((self.axis,), mean.shape, x.shape[self.axis], self.eps).apply(deviations)
        y = deviations / std
        y = y if weight is None else y * weight[None]
        return y if bias is None else y + bias[None]

    @property
    def name(self) -> str:
        return "BatchNorm" if self.axis == 0 else "LayerNorm"


class _NormalizationLayer(Module):
    def __init__(self, shape: Shape, eps: float, has_weight: bool, has_bias: bool, dtype: DTypeLike) -> None:
        self.eps = NON_NEGATIVE.check("eps", eps)
        self._dtype = check_float_dtype(dtype)
        self.weight = Parameter(np.ones(shape, dtype)) if has_weight else None
        self.bias = Parameter(np.zeros(shape, dtype)) if has_weight and has_bias else None

    def _apply_op(self, op: Normalize, rows: Tensor) -> Tensor:
        width = rows.shape[1]
        weight = np.ones(width) if self.weight is None and self.bias is not None else self.weight
        parameters = [as_tensor(parameter, rows.dtype) for parameter in (weight, self.bias) if parameter is not None]
        return op.apply(rows, *[_reshape_if_needed(parameter, width) for parameter in parameters])


def _reshape_if_needed(x: Tensor, *shape: int) -> Tensor:
    return x if x.shape == shape else x.reshape(shape)


class LayerNorm(_NormalizationLayer):
    """Standardizes each example by its own mean and variance, over the last axes.

    Args:
        normalized_shape: The size of the last axis, or the sizes of the last axes.
        eps: Added to the variance.
        elementwise_affine: Whether to learn a weight and a bias of `normalized_shape`.
        bias: Whether to learn the bias, if `elementwise_affine` is true.
        dtype: float32 or float64. Inputs are cast to it.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        self.normalized_shape = tuple(check_integer("normalized_shape", size, 1) for size in sizes)
        super().__init__(self.normalized_shape, eps, elementwise_affine, bias, dtype)

    def forward(self, x: Operand) -> Tensor:
        x = as_tensor(x, self._dtype)
        shape = self.normalized_shape
        if x.shape[-len(shape) :] != shape:
            raise ValueError(f"{self} requires inputs whose shape ends in {shape}, got {x.shape}")
        rows = _reshape_if_needed(x, math.prod(x.shape[: -len(shape)]), math.prod(shape))
        y = self._apply_op(Normalize(1, float(self.eps)), rows)
        return _reshape_if_needed(y, *x.shape)

    def settings(self) -> str:
        return f"{list(self.normalized_shape)}"


class BatchNorm1d(_NormalizationLayer):
    """Standardizes each feature by batch statistics in training mode, and by running statistics in evaluation mode.

    Inputs have shape `(rows, num_features)` or `(rows, num_features, length)`.

    Args:
        num_features: The size of axis 1 of the input.
        eps: Added to the variance.
        momentum: The weight of the latest batch in the running statistics. None weights all batches equally.
        affine: Whether to learn a weight and a bias per feature.
        track_running_stats: Whether to keep running statistics. If false, evaluation also uses batch statistics.
        dtype: float32 or float64. Inputs are cast to it.
    """

    uses_batch_statistics = True
    running_mean: Array
    running_var: Array
    num_batches_tracked: Array

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.num_features = check_integer("num_features", num_features, 1)
        self.momentum = None if momentum is None else FRACTION.check("momentum", momentum)
        self.track_running_stats = track_running_stats
        super().__init__((num_features,), eps, affine, True, dtype)
        if track_running_stats:
            self.register_buffer("running_mean", np.zeros(num_features, dtype))
            self.register_buffer("running_var", np.ones(num_features, dtype))
            self.register_buffer("num_batches_tracked", np.zeros((), np.int64))

    def forward(self, x: Operand) -> Tensor:
        x = as_tensor(x, self._dtype)
        if x.ndim not in (2, 3) or x.shape[1] != self.num_features:
            raise ValueError(f"{self} requires inputs of shape (rows, {self.num_features}[, length]), got {x.shape}")

        if self.track_running_stats and not self.training:
            self._check_running_statistics()
            shape = (1, self.num_features, 1)[: x.ndim]
            mean = as_tensor(self.running_mean, x.dtype).reshape(shape)
            variance = as_tensor(self.running_var, x.dtype).reshape(shape)
            y = (x - mean) / (variance + self.eps).sqrt()
            y = y if self.weight is None else y * self.weight.reshape(shape)
            return y if self.bias is None else y + self.bias.reshape(shape)

        row_count = len(x) * math.prod(x.shape[2:])
        if row_count < 2:
            raise ValueError(f"{self} requires at least 2 rows to compute batch statistics, got shape {x.shape}")
        rows = x if x.ndim == 2 else x.mT.reshape(row_count, self.num_features)
        op = Normalize(0, float(self.eps))
        y = self._apply_op(op, rows)
        if self.track_running_stats:
            self._update_running_statistics(op, rows)
            for hook in step_hooks.get():
                hook.on_training_mode(self, y)
        return y if x.ndim == 2 else y.reshape(len(x), -1, self.num_features).mT

    def _update_running_statistics(self, op: Normalize, rows: Tensor) -> None:
        self._check_running_statistics()
        if not is_reference_mode():  # the kernel reuses the sums that `op` has computed
            op.update_running_statistics(
                self.running_mean, self.running_var, self.num_batches_tracked, len(rows), self.momentum
            )
            return
        values = get_array(rows).astype(FLOAT64)
        self.num_batches_tracked[...] += 1
        weight = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
        with np.errstate(all="ignore"):
            self.running_mean[...] += weight * (values.mean(axis=0) - self.running_mean)
            self.running_var[...] += weight * (values.var(axis=0, ddof=1) - self.running_var)

    def _check_running_statistics(self) -> None:
        if not np.shape(self.running_mean) == np.shape(self.running_var) == (self.num_features,):
            raise ValueError(f"the running statistics of {self} must have shape ({self.num_features},)")

    def get_running_statistics(self) -> list[Array]:
        return [self.running_mean, self.running_var, self.num_batches_tracked] if self.track_running_stats else []

    @property
    def mixes_rows(self) -> bool:  # type: ignore[override]
        """Whether evaluation uses batch statistics, so that a row's output depends on the other rows."""
        return not self.track_running_stats

    def settings(self) -> str:
        return f"{self.num_features}"
