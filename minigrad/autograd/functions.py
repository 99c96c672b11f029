"""Functions that create, combine and index tensors. Each operand may also be an array or a number."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minigrad.arrays import BOOL, INT64, Array, Shape
from minigrad.autograd import elementwise, ops
from minigrad.autograd.indexing import RowwiseFlatIndex
from minigrad.autograd.ops import Axis, normalize_axes
from minigrad.autograd.tensor import (
    Operand,
    Tensor,
    as_tensor,
    broadcast_to,
    check_tensor_dtype,
    get_array,
    promote_operands,
    reject_torch_keywords,
    unpack_shape,
)
from minigrad.kernels.copying import broadcast_view
from minigrad.kernels.range_check import check_range
from minigrad.validation import check_integer


def abs(x: Operand) -> Tensor:
    """Return the absolute value of each element. The derivative at 0 is 0."""
    return as_tensor(x).abs()


def sign(x: Operand) -> Tensor:
    """Return −1, 0 or 1 for each element, according to its sign. The derivative is 0."""
    return as_tensor(x).sign()


def exp(x: Operand) -> Tensor:
    """Return the exponential of each element."""
    return as_tensor(x).exp()


def expm1(x: Operand) -> Tensor:
    """Return exp(x) − 1 for each element, with full precision near 0."""
    return as_tensor(x).expm1()


def log(x: Operand) -> Tensor:
    """Return the natural logarithm of each element."""
    return as_tensor(x).log()


def log1p(x: Operand) -> Tensor:
    """Return log(1 + x) for each element, with full precision near 0."""
    return as_tensor(x).log1p()


def sqrt(x: Operand) -> Tensor:
    """Return the square root of each element."""
    return as_tensor(x).sqrt()


def sin(x: Operand) -> Tensor:
    """Return the sine of each element, in radians."""
    return as_tensor(x).sin()


def cos(x: Operand) -> Tensor:
    """Return the cosine of each element, in radians."""
    return as_tensor(x).cos()


def tanh(x: Operand) -> Tensor:
    """Return the hyperbolic tangent of each element."""
    return as_tensor(x).tanh()


def sigmoid(x: Operand) -> Tensor:
    """Return 1/(1 + exp(−x)) for each element."""
    return as_tensor(x).sigmoid()


def relu(x: Operand) -> Tensor:
    """Return max(x, 0) for each element. The derivative at 0 is 0."""
    return as_tensor(x).relu()


def softplus(x: Operand) -> Tensor:
    """Return log(1 + exp(x)) for each element, without overflow."""
    return as_tensor(x).softplus()


def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Limit each element to [min, max]. A bound may be None. An element equal to a bound keeps its gradient."""
    return as_tensor(x).clip(min, max)


def broadcast(*operands: Operand) -> list[Tensor]:
    """Return the operands as tensors of one dtype and one shape."""
    tensors = promote_operands(operands)
    shape = ops.broadcast_shapes(*(x.shape for x in tensors))
    return [broadcast_to(x, shape) for x in tensors]


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """Select from `a` where `condition` is true, and from `b` elsewhere. The three arguments broadcast together.

    The unselected element receives no gradient, so `where(x > 0, x.log(), 0)` has no NaN in its gradient.
    """
    a, b = promote_operands((a, b))
    return elementwise.where(as_tensor(condition, BOOL).astype(a.dtype), a, b)


def maximum(a: Operand, b: Operand) -> Tensor:
    """Return the elementwise maximum of `a` and `b`. At a tie, each receives half of the gradient."""
    return elementwise.maximum(*promote_operands((a, b)), 0.5)


def minimum(a: Operand, b: Operand) -> Tensor:
    """Return the elementwise minimum of `a` and `b`. At a tie, each receives half of the gradient."""
    return elementwise.minimum(*promote_operands((a, b)), 0.5)


def zeros(*shape: int | Sequence[int], dtype: DTypeLike = np.float64, requires_grad: bool = False) -> Tensor:
    """Create a leaf tensor of zeros. `shape` is several integers or one sequence."""
    return Tensor(broadcast_view(np.zeros(()), check_shape(shape)), requires_grad, dtype)


def ones(*shape: int | Sequence[int], dtype: DTypeLike = np.float64, requires_grad: bool = False) -> Tensor:
    """Create a leaf tensor of ones. `shape` is several integers or one sequence."""
    return Tensor(broadcast_view(np.ones(()), check_shape(shape)), requires_grad, dtype)


def check_shape(arguments: tuple[Any, ...]) -> Shape:
    """Return the shape in the arguments of `f(2, 3)` or `f((2, 3))`, after validating each size."""
    return tuple(check_integer("each size in shape", size, 0) for size in unpack_shape(arguments))


@reject_torch_keywords
def concatenate(tensors: Iterable[Operand], axis: int = 0) -> Tensor:
    """Join `tensors` along an existing `axis`. Their other axes must have equal sizes."""
    inputs = promote_operands(list(tensors))
    if not inputs:
        raise ValueError("concatenate requires at least one tensor")
    first_shape = inputs[0].shape
    (axis,) = normalize_axes(axis, len(first_shape))
    leading_shape = first_shape[:axis]
    trailing_shape = first_shape[axis + 1 :]
    for x in inputs:
        if x.ndim != len(first_shape) or x.shape[:axis] != leading_shape or x.shape[axis + 1 :] != trailing_shape:
            raise ValueError(f"cannot concatenate shapes {first_shape} and {x.shape} along axis {axis}")
    offsets = [0, *itertools.accumulate(x.shape[axis] for x in inputs)]
    output_shape = (*leading_shape, offsets[-1], *trailing_shape)
    return ops.Concatenate(output_shape, _make_slice_keys(offsets, axis)).apply(*inputs)


@reject_torch_keywords
def stack(tensors: Iterable[Operand], axis: int = 0) -> Tensor:
    """Join `tensors`, which must have one shape, along a new `axis`."""
    inputs = promote_operands(list(tensors))
    shapes = {x.shape for x in inputs}
    if len(shapes) != 1:
        raise ValueError(f"stack requires one or more tensors of one shape, got {sorted(shapes)}")
    (shape,) = shapes
    (axis,) = normalize_axes(axis, len(shape) + 1)
    keys = [(*(slice(None),) * axis, i, ...) for i in range(len(inputs))]
    return ops.Concatenate((*shape[:axis], len(inputs), *shape[axis:]), keys).apply(*inputs)


@reject_torch_keywords
def split(x: Operand, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Split `x` along `axis`, as `np.split` does.

    Args:
        x: The tensor to split.
        indices_or_sections: The number of equal sections, or the indices at which to split.
        axis: The axis to split along.
    """
    x = as_tensor(x)
    (axis,) = normalize_axes(axis, x.ndim)
    size = x.shape[axis]
    if type(indices_or_sections) is not int and np.ndim(indices_or_sections):
        offsets = [0, *np.asarray(indices_or_sections, INT64).tolist(), size]
    else:
        section_count = check_integer("the number of sections", indices_or_sections, 1)
        if size % section_count:
            raise ValueError(f"an axis of size {size} does not split into {section_count} equal sections")
        offsets = [size // section_count * i for i in range(section_count + 1)]
    return [x[key] for key in _make_slice_keys(offsets, axis)]


def _make_slice_keys(offsets: Sequence[int], axis: int) -> list[ops.BasicIndex]:
    return [(*(slice(None),) * axis, slice(start, stop)) for start, stop in itertools.pairwise(offsets)]


@reject_torch_keywords
def expand_dims(x: Operand, axis: Axis) -> Tensor:
    """Insert an axis of size 1 at each index in `axis`."""
    x = as_tensor(x)
    return x.reshape(np.expand_dims(x._array, axis).shape)  # type: ignore[arg-type]


@reject_torch_keywords
def take_along_axis(x: Operand, indices: Operand, axis: int | None = -1) -> Tensor:
    """Select elements along `axis`, as in NumPy: `take_along_axis(x, i, 1)[row, j]` is `x[row, i[row, j]]`.

    Args:
        x: The tensor to select from.
        indices: Integers, with as many axes as `x`.
        axis: The axis that `indices` refers to. None selects from the flattened tensor.
    """
    x = as_tensor(x).flatten() if axis is None else as_tensor(x)
    indices = as_integer_tensor(indices, "indices")
    if indices.ndim != x.ndim:
        raise ValueError(f"indices must have as many axes as x, got shapes {indices.shape} and {x.shape}")
    (axis,) = normalize_axes(axis or 0, x.ndim)
    if axis == x.ndim - 1 and indices.shape[:-1] == x.shape[:-1] and indices.size:  # fast path: no broadcasting
        return ops.Take().apply(ops.Reshape((-1,)).apply(x), RowwiseFlatIndex(x.shape[-1], axis).apply(indices))
    key: list[Any] = list(np.indices(x.shape, sparse=True))
    key[axis] = indices
    return x[tuple(key)]


def one_hot(labels: Operand, num_classes: int, dtype: DTypeLike = np.int64) -> Tensor:
    """Encode integer `labels` from 0 to `num_classes` − 1 as a tensor of shape `(*labels.shape, num_classes)`."""
    labels = as_integer_tensor(labels, "labels")
    num_classes = check_integer("num_classes", num_classes, 1)
    check_indices(labels, num_classes, ValueError, "labels")
    class_indices = np.arange(num_classes).reshape((1,) * labels.ndim + (-1,))
    return elementwise.equal(labels[..., None], class_indices).astype(check_tensor_dtype(dtype))


def as_integer_tensor(x: Operand, name: str) -> Tensor:
    """Convert `x` to an int64 tensor, or raise `TypeError` if it does not hold integers."""
    dtype = get_array(x, name).dtype
    if dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {dtype}: create them with dtype=np.int64, or use .astype")
    return as_tensor(x, INT64)


def check_indices(x: Tensor, size: int, error_type: type[Exception], name: str) -> None:
    """Raise `error_type` unless every element of `x` is in [0, size). A compiled function repeats the check."""

    def raise_range_error(values: Array) -> None:
        invalid_value = values[(values < 0) | (values >= size)][0]
        raise error_type(f"{name} must be from 0 to {size - 1}, got {invalid_value}") from None

    check_range(get_array(x), 0, size - 1, raise_range_error)
