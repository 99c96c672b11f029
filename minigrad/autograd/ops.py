"""Ops on entire arrays: the matrix product, shape changes, reductions and softmax.

Most come in pairs, where each is the backward rule of the other: `Sum` and `Expand`, `Slice` and `Pad`, `Take` and
`ScatterAdd`. The backward rules of `Reshape`, `Transpose`, `Cast` and `MatMul` use the same op.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from minigrad.arrays import FLOAT64, INT64, Array, DType, Shape
from minigrad.autograd.elementwise import is_greater, multiply_no_nan, safe_divide, safe_subtract
from minigrad.autograd.tape import ArrayGradients, Fused, Gradients, Operation
from minigrad.kernels import copying, matmul, reductions
from minigrad.kernels.indexing import scatter_add_rows, take_rows
from minigrad.kernels.softmax import SoftmaxKernels

if TYPE_CHECKING:
    from minigrad.autograd.tensor import Tensor

type Axis = int | Sequence[int] | None
type BasicIndex = tuple[Any, ...]  # integers, slices, None and an Ellipsis


class MatMul(matmul.MatmulKernels, Operation):
    """(..., m, k) @ (..., k, n), where the leading axes are equal."""

    def forward(self, a: Array, b: Array) -> Array:
        return a @ b

    def backward(self, grad: Tensor, a: Tensor, b: Tensor) -> Gradients:
        a_grad = grad @ b.mT if self.needs_grad[0] else None
        b_grad = a.mT @ grad if self.needs_grad[1] else None
        return a_grad, b_grad


# Shape and layout


@dataclass(eq=False)
class Reshape(Operation):
    """x.reshape(shape)"""

    shape: Shape
    is_view = True

    def forward(self, x: Array) -> Array:
        return copying.as_contiguous(x).reshape(self.shape)

    def backward(self, grad: Tensor, x: Tensor) -> Gradients:
        return (Reshape(x.shape).apply(grad),)


@dataclass(eq=False)
class Transpose(Operation):
    """x.transpose(axes)"""

    axes: Shape
    is_view = True

    def forward(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def backward(self, grad: Tensor, x: Tensor) -> Gradients:
        inverse_axes = tuple(map(self.axes.index, range(x.ndim)))
        return (Transpose(inverse_axes).apply(grad),)


@dataclass(eq=False)
class Cast(Operation):
    """x.astype(dtype)"""

    dtype: DType
    has_gradient = property(lambda self: self.dtype.kind == "f")

    @np.errstate(all="ignore")  # kernels do not warn about overflow either
    def forward(self, x: Array) -> Array:
        return copying.copy(x, self.dtype)

    def backward(self, grad: Tensor, x: Tensor) -> Gradients:
        return (grad.astype(x.dtype),)


@dataclass(eq=False)
class Slice(Operation):
    """x[key], for a basic index."""

    key: BasicIndex
    is_view = True

    def forward(self, x: Array) -> Array:
        return x[self.key]

    def backward(self, grad: Tensor, x: Tensor) -> Gradients:
        return (Pad(x.shape, [self.key]).apply(grad),)


@dataclass(eq=False)
class Pad(Operation):
    """An array of zeros, in which input i is assigned to the slice `keys[i]`."""

    shape: Shape
    keys: list[BasicIndex]

    def forward(self, *values: Array) -> Array:
        output = copying.full(self.shape, 0, values[0].dtype)
        for key, value in zip(self.keys, values, strict=True):
            copying.assign(output[key], value)
        return output

    def backward(self, grad: Tensor, *inputs: Tensor) -> Gradients:
        return [Slice(key).apply(grad) for key in self.keys]


class Concatenate(Pad):
    """A `Pad` whose slices cover the output. It is a separate class so that traces show this name."""


class Take(Operation):
    """x[indices], for integer indices that are known to be in range."""

    def forward(self, x: Array, indices: Array) -> Array:
        return x.take(indices, axis=0)

    def backward(self, grad: Tensor, x: Tensor, indices: Tensor) -> Gradients:
        return ScatterAdd(len(x)).apply(grad, indices), None

    def launch_forward(self, x: Array, indices: Array) -> Array:
        return take_rows(copying.as_contiguous(x), copying.as_contiguous(indices))

    def reads_input(self, index: int, needs_grad: Sequence[bool]) -> bool:
        return index == 1


@dataclass(eq=False)
class ScatterAdd(Operation):
    """`row_count` rows of zeros, in which x[i] is added to row indices[i]."""

    row_count: int

    def forward(self, x: Array, indices: Array) -> Array:
        output = np.zeros((self.row_count, *x.shape[indices.ndim :]), x.dtype)
        np.add.at(output, indices, x)
        return output

    def backward(self, grad: Tensor, x: Tensor, indices: Tensor) -> Gradients:
        return Take().apply(grad, indices), None

    def launch_forward(self, x: Array, indices: Array) -> Array:
        return scatter_add_rows(x, copying.as_contiguous(indices), self.row_count)


@dataclass(eq=False)
class Broadcast(Operation):
    """np.broadcast_to(x, shape)"""

    shape: Shape
    is_view = True

    def forward(self, x: Array) -> Array:
        view = copying.broadcast_view(x, self.shape)
        # Copying once here avoids a copy in each kernel that reads the result.
        return view if x.size == 1 else copying.as_contiguous(view)

    def backward(self, grad: Tensor, x: Tensor) -> Gradients:
        padded_shape = (1,) * (grad.ndim - x.ndim) + x.shape
        broadcast_axes = tuple(axis for axis, size in enumerate(padded_shape) if size != self.shape[axis])
        return (Sum(broadcast_axes, x.shape).apply(grad),)


@functools.lru_cache(maxsize=256)
def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return `np.broadcast_shapes(*shapes)`, but reject (n, 1) with (n,), which in a loss is a silent error."""
    for shape in shapes:
        if len(shape) == 1 and shape[0] > 1 and (shape[0], 1) in shapes:
            size = shape[0]
            raise ValueError(
                f"shapes ({size}, 1) and ({size},) would broadcast to ({size}, {size}), which is rarely intended. "
                "To pair them row by row, write column[:, 0] or vector.reshape(-1, 1). "
                "For every pair, write vector.reshape(1, -1)."
            )
    return np.broadcast_shapes(*shapes)


# Reductions


def normalize_axes(axis: Axis, ndim: int) -> Shape:
    """Return `axis` as a tuple of non-negative axes. None means all axes."""
    if type(axis) is int:
        return (normalize_axis_index(axis, ndim),)
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)


def resolve_reduction(shape: Shape, axis: Axis, keepdims: bool) -> tuple[Shape, Shape]:
    """Return the reduced axes and the output shape of a reduction of an array of `shape`."""
    if axis is None and not keepdims:
        return tuple(range(len(shape))), ()
    axes = normalize_axes(axis, len(shape))
    output_shape = [1 if i in axes else size for i, size in enumerate(shape) if keepdims or i not in axes]
    return axes, tuple(output_shape)


@dataclass(eq=False)
class Reduction(Operation):
    """Base class of the ops that reduce `axes`, giving an output of `shape`."""

    axes: Shape
    shape: Shape

    def expand_like(self, reduced_tensor: Tensor, x: Tensor) -> Tensor:
        """Repeat a tensor of the output shape along the reduced axes, to the shape of the input `x`."""
        return Expand(Sum(self.axes, self.shape), x.shape).apply(reduced_tensor)


class Sum(Reduction):
    """x.sum(axes)"""

    is_mean = False

    def forward(self, x: Array) -> Array:
        if x.dtype.kind != "f":
            return x.sum(self.axes, INT64).reshape(self.shape)
        sums = x.sum(self.axes, FLOAT64).reshape(self.shape)  # a float32 sum stops growing at 2**24 times its terms
        divisor = math.prod(x.shape[axis] for axis in self.axes) if self.is_mean else 1
        return (sums / divisor).astype(x.dtype)

    def backward(self, grad: Tensor, x: Tensor) -> Gradients:
        return (Expand(self, x.shape).apply(grad),)

    def launch_forward(self, x: Array) -> Array:
        return reductions.reduce_sum(x, self.axes, self.shape, self.is_mean)

    def launch_backward(self, grad: Array, x: Array) -> ArrayGradients:
        # Every loss ends in this op, so it skips the overhead of `Expand.apply`.
        return [reductions.broadcast_reduced(grad, x.shape, self.axes, self.is_mean)]


class Mean(Sum):
    """x.mean(axes)"""

    is_mean = True


@dataclass(eq=False)
class Expand(Operation):
    """The adjoint of `reduction`: repeats x along the reduced axes, and for a mean divides by the term count."""

    reduction: Sum
    shape: Shape

    def forward(self, x: Array) -> Array:
        axes = self.reduction.axes
        if self.reduction.is_mean:
            x = x / math.prod(self.shape[axis] for axis in axes)
        keepdims_shape = [1 if axis in axes else size for axis, size in enumerate(self.shape)]
        return np.broadcast_to(x.reshape(keepdims_shape), self.shape).copy()

    def backward(self, grad: Tensor, x: Tensor) -> Gradients:
        return (type(self.reduction)(self.reduction.axes, x.shape).apply(grad),)

    def launch_forward(self, x: Array) -> Array:
        return reductions.broadcast_reduced(x, self.shape, self.reduction.axes, self.reduction.is_mean)


@dataclass(eq=False)
class RootSumSquares(Reduction):
    """y = √(Σx²/divisor + eps): a norm or a standard deviation. As a single op, it avoids overflow in the squares."""

    divisor: float
    eps: float = 0
    uses_result = True

    def forward(self, x: Array) -> Array:
        scale = np.abs(x).max(self.axes, keepdims=True, initial=0)
        scale = np.where(np.isfinite(scale) & (scale > 0), scale, 1)
        root = scale * np.sqrt(np.square(x / scale).sum(self.axes, keepdims=True) / self.divisor)
        return np.hypot(root, math.sqrt(self.eps)).reshape(self.shape)

    def backward(self, grad: Tensor, x: Tensor, y: Tensor) -> Gradients:
        scaled_grad = self.expand_like(grad / self.divisor, x)
        return (multiply_no_nan(scaled_grad, safe_divide(x, self.expand_like(y, x))),)

    def launch_forward(self, x: Array) -> Array:
        return reductions.compute_l2_norm(x, self.axes, self.divisor, self.eps).reshape(self.shape)


class Max(Reduction):
    """x.max(axes)"""

    is_min = False
    uses_result = True

    def forward(self, x: Array) -> Array:
        return (x.min(self.axes) if self.is_min else x.max(self.axes)).reshape(self.shape)

    def backward(self, grad: Tensor, x: Tensor, y: Tensor) -> Gradients:
        extremum = self.expand_like(y, x)
        mask = is_greater(extremum, x, 1) if self.is_min else is_greater(x, extremum, 1)
        tie_count = Sum(self.axes, self.shape).apply(mask)  # tied elements receive equal fractions of the gradient
        return (multiply_no_nan(self.expand_like(grad / tie_count, x), mask),)

    def launch_forward(self, x: Array) -> Array:
        return reductions.find_extrema(x, self.axes, self.is_min)[0].reshape(self.shape)


class Min(Max):
    """x.min(axes)"""

    is_min = True


@dataclass(eq=False)
class ArgMax(Reduction):
    """The flat index of the maximum, or of the minimum, within the reduced axes."""

    is_min: bool
    has_gradient = False

    def forward(self, x: Array) -> Array:
        reduced_size = math.prod(x.shape[axis] for axis in self.axes)
        rows = np.moveaxis(x, self.axes, range(-len(self.axes), 0)).reshape(*self.shape, reduced_size)
        return rows.argmin(-1) if self.is_min else rows.argmax(-1)

    def launch_forward(self, x: Array) -> Array:
        return reductions.find_extrema(x, self.axes, self.is_min)[1].reshape(self.shape)


@dataclass(eq=False)
class CumSum(Operation):
    """x.cumsum(axis)"""

    axis: int

    def forward(self, x: Array) -> Array:
        return x.cumsum(self.axis, FLOAT64).astype(x.dtype) if x.dtype.kind == "f" else x.cumsum(self.axis, INT64)

    def backward(self, grad: Tensor, x: Tensor) -> Gradients:
        reversing_key = (*(slice(None),) * self.axis, slice(None, None, -1))
        return (grad[reversing_key].cumsum(self.axis)[reversing_key],)

    def launch_forward(self, x: Array) -> Array:
        return reductions.cumsum(x, self.axis)


# Softmax


@dataclass(eq=False)
class Softmax(SoftmaxKernels, Fused):
    """exp(x) / Σ exp(x), along `axis`."""

    axis: Axis
    is_log = False

    def compose(self, x: Tensor) -> Tensor:
        shifted_x, _ = subtract_max(x, self.axis)
        exponentials = shifted_x.exp()
        return exponentials / exponentials.sum(self.axis, keepdims=True)

    def apply_or_compose(self, x: Tensor) -> Tensor:
        """Apply the fused op to floats along the last axis, which the kernels support, and `compose` otherwise."""
        has_kernel = x.size and x.dtype.kind == "f" and normalize_axes(self.axis, x.ndim) == (x.ndim - 1,)
        return self.apply(x) if has_kernel else self.compose(x)


class LogSoftmax(Softmax):
    """x − log Σ exp(x), along `axis`."""

    is_log = True

    def compose(self, x: Tensor) -> Tensor:
        shifted_x, _ = subtract_max(x, self.axis)
        return shifted_x - shifted_x.exp().sum(self.axis, keepdims=True).log()


def subtract_max(x: Tensor, axis: Axis) -> tuple[Tensor, Tensor]:
    """Return x − max(x), whose exponential cannot overflow, and max(x). The shift cancels, so it is detached."""
    row_max = x.max(axis, keepdims=True).detach()
    return safe_subtract(x, row_max), row_max
