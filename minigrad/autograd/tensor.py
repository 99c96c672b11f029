"""The `Tensor` class, and the conversion of operands to tensors.

Backward needs each op's inputs as they were during forward, so it never reads an array that user code can modify. A
tensor whose array user code can reach is *aliased*, and an op that reads it stores a copy. A result starts unaliased,
and switches to a copy of its array when `.data` is first read.

The last section of this file connects tensors to `mg.compile`. Eager code does not depend on it.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike, DTypeLike

from minigrad import torch_hints
from minigrad.arrays import (
    FLOAT32,
    FLOAT64,
    FLOAT_TYPES,
    INT64,
    Array,
    BorrowedGradient,
    DType,
    Shape,
    as_numeric_array,
    get_base_id,
    is_supported_dtype,
)
from minigrad.autograd import elementwise, indexing, ops
from minigrad.autograd.grad_mode import functional_inplace, is_grad_enabled
from minigrad.autograd.hooks import op_hooks, step_hooks
from minigrad.autograd.ops import Axis, normalize_axes, resolve_reduction
from minigrad.autograd.tape import Operation, backpropagate
from minigrad.kernels import copying, elementwise_loop
from minigrad.runtime.launch import get_active_recorder, is_reference_mode, raise_if_recording

type Operand = Tensor | ArrayLike
type BinaryOperator = Callable[[Tensor, Operand], Tensor]

_SCALAR_TYPES = {int, float, np.float32}  # operands of these types never promote a float tensor
_get_shape_and_dtype = operator.attrgetter("shape", "dtype")
_add_arrays = elementwise_loop.build_elementwise_function(vars(elementwise.add)["value"], 2)


def reject_torch_keywords[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Make `function` raise an error that names the minigrad equivalent of a PyTorch argument, such as `dim=`."""
    positional_keyword = torch_hints.POSITIONAL_KEYWORDS.get(function.__name__)

    @functools.wraps(function)
    def call_checked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if positional_keyword and len(args) > 1:
            torch_hints.raise_keyword_error(function.__name__, [*dict(kwargs), positional_keyword])
        if kwargs and not torch_hints.KEYWORDS.keys().isdisjoint(kwargs):
            torch_hints.raise_keyword_error(function.__name__, kwargs)
        return function(*args, **kwargs)

    return call_checked


def _make_operators(function: Callable[..., Tensor]) -> tuple[BinaryOperator, BinaryOperator, BinaryOperator]:
    """Return the methods for `x + y`, `y + x` and `x += y`, where `function` implements the operator."""
    return function, lambda x, y: function(y, x), lambda x, y: x._finish_inplace_op(function(x, y))


def _make_comparison(function: Callable[..., Tensor]) -> Callable[[Tensor, Any], Any]:
    def compare_elements(x: Tensor, y: Any) -> Any:
        if y is None or isinstance(y, str):
            return NotImplemented
        return to_user_array(function(x, y)._array)

    return compare_elements


def _matmul(*operands: Operand) -> Tensor:
    a, b = promote_operands(operands, "if")
    if a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0] and a.dtype.kind == "f":
        return ops.MatMul().apply(a, b)
    if a.ndim == 0 or b.ndim == 0 or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    if a.dtype.kind != "f":
        return _matmul(a.astype(FLOAT64), b).astype(a.dtype)
    if b.ndim == 1:
        return _matmul(a, b.reshape(b.size, 1)).reshape(a.shape[:-1])
    if a.ndim == 1:
        return _matmul(a.reshape(1, a.size), b).reshape(b.shape[:-2] + b.shape[-1:])
    if a.ndim > b.ndim == 2:  # one large product is faster than a batch of small ones
        rows = a.reshape(math.prod(a.shape[:-1]), len(b))
        return _matmul(rows, b).reshape(a.shape[:-1] + b.shape[-1:])
    batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if b.ndim > 2 else ()
    return ops.MatMul().apply(broadcast_to(a, batch_shape + a.shape[-2:]), broadcast_to(b, batch_shape + b.shape[-2:]))


def _power(base: Any, exponent: Any) -> Tensor:
    """Return base**exponent. Integers stay integers only if `exponent` is a non-negative Python int."""
    kinds = "if" if isinstance(exponent, int) and exponent >= 0 else "f"
    return elementwise.power(*promote_operands((base, exponent), kinds))


def _make_array_property(name: str, docstring: str) -> Any:
    """Return a property for an attribute of the array. `attrgetter` avoids a Python call on this hot path."""
    return property(operator.attrgetter(f"_array.{name}"), doc=docstring)


@torch_hints.add_method_hints
class Tensor:
    """An n-dimensional array that can track gradients. Create one with `mg.tensor`.

    Tensors follow NumPy's semantics, and support `+ - * / // % ** @ & | ^ ~`, unary minus and indexing, with an array
    or a number on either side. Outside a compiled function, comparisons return NumPy boolean arrays. Only float32 and
    float64 tensors have gradients. Arithmetic with an integer, a boolean or a Python number keeps float32.
    Integer and boolean tensors can be used as indices, and a float index raises `IndexError`.

    Shapes `(N, 1)` and `(N,)` do not broadcast together, because in a loss that silently gives an N×N matrix. A zero
    gradient contributes nothing, even against an infinite derivative, except in the matrix product.

    Under `mg.no_grad()`, `p *= 0.5` and similar operators modify a leaf in place. Elsewhere they create a new tensor,
    or raise for a leaf that requires grad. In a module's `forward` or a loss they always create a new tensor.

    Attributes:
        requires_grad: Whether ops on this tensor are recorded on the tape.
        op: The op that created this tensor, or None for a leaf.
    """

    __array_priority__ = 100  # NumPy then defers `array * tensor` to `Tensor.__rmul__`

    op: Operation | None = None
    requires_grad = False
    retains_grad = False
    # While `mg.compile` records a function, tensor subclasses represent its arrays and floats.
    is_array_tracer = False
    is_scalar_tracer = False
    _array: Array
    _grad: Any = None
    _is_aliased = False

    def __init__(self, data: Operand, requires_grad: bool = False, dtype: DTypeLike | None = None) -> None:
        array = get_array(data)
        if dtype is None:
            dtype = array.dtype if is_tensor(data) else get_default_dtype(array.dtype)
        self._array = copying.copy(array, check_tensor_dtype(dtype))
        self._is_aliased = True
        self.requires_grad = bool(requires_grad)
        if requires_grad and self.dtype.kind != "f":
            raise ValueError(f"only a tensor of floats can require grad, got dtype {self.dtype}")

    @staticmethod
    def from_array(array: Array) -> Tensor:
        """Wrap `array` in a tensor without copying it. The caller must not modify `array` afterward."""
        result = object.__new__(Tensor)
        result._array = array
        return result

    # Values

    shape: Shape = _make_array_property("shape", "The size of each axis.")
    dtype: DType = _make_array_property("dtype", "The NumPy dtype of the elements.")
    ndim: int = _make_array_property("ndim", "The number of axes.")
    size: int = _make_array_property("size", "The number of elements.")

    def get_storage(self) -> Array:
        """Return the writable array that holds this tensor's values, for a kernel to update in place."""
        array = get_array(self)
        if not self._is_aliased:
            array = self._array = copying.copy(array)
            self._is_aliased = True
        return array

    @property
    def data(self) -> Array:
        """The values, as a NumPy array that can be modified or assigned: `p.data -= 0.1 * p.grad`.

        `backward()` uses the values from the forward pass, even if they have been overwritten since.
        """
        return to_user_array(self.get_storage())

    @data.setter
    def data(self, value: Operand) -> None:
        array = get_array(value)
        if array is self.get_storage():  # `p.data -= step` has already written in place
            return
        if array.ndim and array.shape != self.shape:
            raise ValueError(f"data must keep the tensor's shape {self.shape}, got {array.shape}")
        self._array = copying.copy_aligned(array, self.shape, self.dtype)

    def numpy(self) -> Array:
        """Return the values as a NumPy array that shares memory with this tensor, like `.data`."""
        return self.data

    def item(self) -> Any:
        """Return the value of a one-element tensor as a Python float, int or bool."""
        raise_if_recording("it reads a tensor's value, which would be frozen; return the tensor, or use mg.where")
        if self.size != 1:
            raise ValueError(f"item() requires a tensor of one element, got shape {self.shape}")
        return self._array.item()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        raise_if_recording("it passes a tensor to NumPy, as an argument or an index; NumPy would not run in a replay")
        if self.requires_grad and is_grad_enabled() and not (self.op and self.op.has_hidden_inputs):
            raise TypeError("NumPy would drop this tensor's gradient: use its methods, mg.stack, or its .data")
        return np.array(self.data, dtype, copy=copy)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        raise_if_recording(
            "it indexes an array or a list with a tensor; index a tensor, or pass the rows as an argument"
        )
        return operator.index(self._array)

    def __bool__(self) -> bool:
        raise_if_recording("it branches on a tensor's value, which would be frozen; use mg.where")
        return bool(self._array)

    def __getstate__(self) -> object:
        raise_if_recording("it copies or pickles a tensor, whose values would be frozen; use .detach()")
        return vars(self) | {"_grad": self.grad}

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        if is_recording():
            return f"tensor(<being recorded>, shape={self.shape}, dtype={self.dtype})"
        fields = [np.array2string(self._array, separator=", ", prefix="tensor("), f"dtype={self.dtype}"]
        if self.op:
            fields.append(f"op={self.op.name}")
        elif self.requires_grad:
            fields.append("requires_grad=True")
        return f"tensor({', '.join(fields)})"

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else repr(self)

    # Gradients

    @property
    def grad(self) -> Array | None:
        """The accumulated gradient, as a NumPy array of this tensor's shape, or None. It can be assigned."""
        return _read_grad(self)

    @grad.setter
    def grad(self, value: Operand | None) -> None:
        _write_grad(self, value)

    def get_checked_grad(self) -> Array | None:
        """Return `.grad` with this tensor's shape and dtype, in C order. Kernels do no bounds checks."""
        grad: Any = _read_grad(self, copy_borrowed=False)
        array = self._array
        if type(grad) is np.ndarray and grad.dtype == array.dtype and grad.shape == array.shape and grad.flags.carray:
            return grad
        return None if grad is None else conform_gradient(_read_grad(self), array)

    @reject_torch_keywords
    def backward(self, grad: Operand | None = None) -> None:
        """Add the gradient of this tensor to the `.grad` of every leaf that it depends on.

        Gradients accumulate until `zero_grad()`. The tape is kept, so a second call adds the same gradient again.

        Args:
            grad: The gradient of the final objective with respect to this tensor, with the same shape. It is optional
                for a tensor of one element.

        Raises:
            RuntimeError: If this tensor does not require grad.
        """
        if not self.requires_grad:
            raise RuntimeError(
                "this tensor does not require grad: it was computed under no_grad(), or no input has requires_grad=True"
            )
        for hook in step_hooks.get():
            hook.on_gradient(self, None)
        new_grads = []
        base_ids = set()
        for x, array in backpropagate(self, make_initial_gradient(self, grad)).items():
            previous_grad = _read_grad(x, copy_borrowed=False)
            if previous_grad is not None:
                array = self.add_gradients(array, conform_gradient(previous_grad, array))
            # An op may return one array for several inputs, as Add does, but each `.grad` needs its own memory.
            base_id = None if is_reference_mode() else get_base_id(array)
            if base_id is None or base_id in base_ids or not array.flags.c_contiguous:
                array = copying.copy(array)
            base_ids.add(base_id)
            new_grads.append((x, array))
        for x, array in new_grads:  # assigned last, so that an error leaves every `.grad` unchanged
            x._grad = array

    @staticmethod
    def add_gradients(a: Array, b: Array) -> Array:
        """Return the sum of two gradient arrays. It runs as an op only for op hooks and in reference mode."""
        if op_hooks.get() or is_reference_mode():
            return (Tensor.from_array(a) + Tensor.from_array(b))._array
        return _add_arrays((a, b))

    def retain_grad(self) -> None:
        """Make `backward()` fill `.grad` of this tensor, although it is not a leaf."""
        self.retains_grad = True

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset `.grad` to None or, if `set_to_none` is false and a gradient exists, to zeros."""
        _write_grad(self, None if set_to_none or self.grad is None else np.zeros(self.shape, self.dtype))

    def detach(self) -> Tensor:
        """Return a copy of this tensor that is not on the tape."""
        return Tensor(self, dtype=self.dtype)

    # Elementwise ops

    @staticmethod
    def prepare_operands(operands: Sequence[Any], kinds: str) -> Sequence[Tensor]:
        """Return the operands of an elementwise op as tensors of one dtype and shape. Constant scalars stay 0-d."""
        # Fast path for two float tensors of equal shape and dtype, or a float tensor and a number.
        a = operands[0]
        b = operands[-1]
        x, y = (b, a) if type(a) in _SCALAR_TYPES else (a, b)
        is_float_tensor = isinstance(x, Tensor) and x._array.dtype.kind == kinds[-1] == "f" and not x.is_array_tracer
        if is_float_tensor and len(operands) == 2:
            if type(y) in _SCALAR_TYPES:
                y = Tensor.from_array(copying.make_scalar(y, x._array.dtype))
                return (x, y) if x is a else (y, x)
            is_true_tensor = isinstance(y, Tensor) and not y.is_array_tracer
            if is_true_tensor and _get_shape_and_dtype(x._array) == _get_shape_and_dtype(y._array):
                return operands

        tensors = promote_operands(operands, kinds)
        shapes = {x.shape for x in tensors if x.ndim or x.requires_grad}
        if len(shapes) < 2:
            return tensors
        shape = ops.broadcast_shapes(*shapes)
        return [broadcast_to(x, shape) if x.ndim or x.requires_grad else x for x in tensors]

    def _finish_inplace_op(self, result: Tensor) -> Tensor:
        """Return the tensor that `x += y` binds to x, so that `for p in params: p -= step` updates the parameters."""
        is_parameter = self.requires_grad or type(self) is not Tensor
        is_functional = is_grad_enabled() or functional_inplace.get() or result.shape != self.shape
        if self.op is not None or (is_functional and not is_parameter):
            return result
        if is_grad_enabled():
            raise RuntimeError(
                "cannot change a parameter, or a leaf that requires grad, in place outside no_grad(): "
                "write p.data -= step to update it, or y = y + x to compute with it"
            )
        return self._overwrite_values(result)

    def _overwrite_values(self, result: Tensor) -> Tensor:
        is_castable = result.dtype is self.dtype or np.can_cast(result.dtype, self.dtype, "same_kind")
        if result.shape != self.shape or not is_castable:
            raise ValueError(
                f"a result of shape {result.shape} and dtype {result.dtype} cannot be written in place to a tensor "
                f"of shape {self.shape} and dtype {self.dtype}: write x = x + y"
            )
        copying.assign(self.get_storage(), result._array)
        return self

    __add__, __radd__, __iadd__ = _make_operators(elementwise.add)
    __sub__, __rsub__, __isub__ = _make_operators(elementwise.subtract)
    __mul__, __rmul__, __imul__ = _make_operators(elementwise.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _make_operators(elementwise.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _make_operators(elementwise.floor_divide)
    __mod__, __rmod__, __imod__ = _make_operators(elementwise.modulo)
    __pow__, __rpow__, __ipow__ = _make_operators(_power)
    __matmul__, __rmatmul__, __imatmul__ = _make_operators(_matmul)
    __and__, __rand__, __iand__ = _make_operators(elementwise.bitwise_and)
    __or__, __ror__, __ior__ = _make_operators(elementwise.bitwise_or)
    __xor__, __rxor__, __ixor__ = _make_operators(elementwise.bitwise_xor)

    __lt__ = _make_comparison(elementwise.less)
    __le__ = _make_comparison(elementwise.less_equal)
    __gt__ = _make_comparison(lambda x, y: elementwise.less(y, x))
    __ge__ = _make_comparison(lambda x, y: elementwise.less_equal(y, x))
    __eq__ = _make_comparison(elementwise.equal)
    __ne__ = _make_comparison(elementwise.not_equal)
    __hash__ = object.__hash__

    def __neg__(self) -> Tensor:
        return elementwise.negative(self)

    def __invert__(self) -> Tensor:
        return elementwise.invert(self)

    def __abs__(self) -> Tensor:
        return elementwise.absolute(self)

    def abs(self) -> Tensor:
        """Return the absolute value of each element. The derivative at 0 is 0."""
        return elementwise.absolute(self)

    def sign(self) -> Tensor:
        """Return −1, 0 or 1 for each element, according to its sign. The derivative is 0."""
        return elementwise.sign(self)

    def exp(self) -> Tensor:
        """Return the exponential of each element."""
        return elementwise.exp(self)

    def expm1(self) -> Tensor:
        """Return exp(x) − 1 for each element, with full precision near 0."""
        return elementwise.expm1(self)

    def log(self) -> Tensor:
        """Return the natural logarithm of each element."""
        return elementwise.log(self)

    def log1p(self) -> Tensor:
        """Return log(1 + x) for each element, with full precision near 0."""
        return elementwise.log1p(self)

    def sqrt(self) -> Tensor:
        """Return the square root of each element."""
        return elementwise.sqrt(self)

    def sin(self) -> Tensor:
        """Return the sine of each element, in radians."""
        return elementwise.sin(self)

    def cos(self) -> Tensor:
        """Return the cosine of each element, in radians."""
        return elementwise.cos(self)

    def tanh(self) -> Tensor:
        """Return the hyperbolic tangent of each element."""
        return elementwise.tanh(self)

    def sigmoid(self) -> Tensor:
        """Return 1/(1 + exp(−x)) for each element."""
        return elementwise.sigmoid(self)

    def relu(self) -> Tensor:
        """Return max(x, 0) for each element. The derivative at 0 is 0."""
        return elementwise.relu(self)

    def softplus(self) -> Tensor:
        """Return log(1 + exp(x)) for each element, without overflow."""
        return elementwise.softplus(self)

    def clip(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        """Limit each element to [min, max]. A bound may be None. An element equal to a bound keeps its gradient."""
        x = self if min is None else elementwise.maximum(self, min, 1)
        return x if max is None else elementwise.minimum(x, max, 1)

    def astype(self, dtype: DTypeLike) -> Tensor:
        """Return the values as `dtype`, or this tensor if it has that dtype. A float cast is differentiable."""
        return self if dtype == self.dtype else ops.Cast(check_tensor_dtype(dtype)).apply(self)

    # Reductions

    @reject_torch_keywords
    def sum(self, axis: Axis = None, keepdims: bool = False) -> Tensor:
        """Return the sum of the elements. Floats accumulate in float64, and other dtypes in int64.

        Args:
            axis: The axis or axes to reduce. None reduces all.
            keepdims: Whether each reduced axis remains, with size 1.
        """
        return ops.Sum(*resolve_reduction(self.shape, axis, keepdims)).apply(self)

    @reject_torch_keywords
    def mean(self, axis: Axis = None, keepdims: bool = False) -> Tensor:
        """Return the arithmetic mean of the elements.

        Args:
            axis: The axis or axes to reduce. None reduces all.
            keepdims: Whether each reduced axis remains, with size 1.
        """
        return ops.Mean(*resolve_reduction(self.shape, axis, keepdims)).apply(as_float_tensor(self))

    @reject_torch_keywords
    def var(self, axis: Axis = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
        """Return the variance of the elements.

        Args:
            axis: The axis or axes to reduce. None reduces all.
            keepdims: Whether each reduced axis remains, with size 1.
            ddof: The divisor is the number of elements minus `ddof`. The result is NaN unless that is positive.
        """
        deviations = self - self.mean(axis, keepdims=True)
        divisor = self._count_degrees_of_freedom(axis, ddof)
        variance = (deviations * (deviations / divisor)).sum(axis, keepdims)  # dividing first avoids overflow
        return variance if divisor > 0 else variance + math.nan

    @reject_torch_keywords
    def std(self, axis: Axis = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
        """Return the standard deviation of the elements.

        Args:
            axis: The axis or axes to reduce. None reduces all.
            keepdims: Whether each reduced axis remains, with size 1.
            ddof: The divisor is the number of elements minus `ddof`. The result is NaN unless that is positive.
        """
        op = ops.RootSumSquares(
            *resolve_reduction(self.shape, axis, keepdims), self._count_degrees_of_freedom(axis, ddof)
        )
        return op.apply(self - self.mean(axis, keepdims=True))

    def _count_degrees_of_freedom(self, axis: Axis, ddof: int) -> float:
        term_count = math.prod(self.shape[i] for i in normalize_axes(axis, self.ndim))
        return term_count - ddof if term_count > ddof else math.nan

    @reject_torch_keywords
    def norm(self, *, axis: Axis = None, keepdims: bool = False) -> Tensor:
        """Return the Euclidean norm of the elements. The gradient at 0 is 0.

        Args:
            axis: The axis or axes to reduce. None reduces all.
            keepdims: Whether each reduced axis remains, with size 1.
        """
        return ops.RootSumSquares(*resolve_reduction(self.shape, axis, keepdims), 1).apply(as_float_tensor(self))

    @reject_torch_keywords
    def max(self, axis: Axis = None, keepdims: bool = False) -> Tensor:
        """Return the maximum of the elements. Tied elements receive equal fractions of the gradient.

        Args:
            axis: The axis or axes to reduce. None reduces all.
            keepdims: Whether each reduced axis remains, with size 1.
        """
        return ops.Max(*resolve_reduction(self.shape, axis, keepdims)).apply(self)

    @reject_torch_keywords
    def min(self, axis: Axis = None, keepdims: bool = False) -> Tensor:
        """Return the minimum of the elements. Tied elements receive equal fractions of the gradient.

        Args:
            axis: The axis or axes to reduce. None reduces all.
            keepdims: Whether each reduced axis remains, with size 1.
        """
        return ops.Min(*resolve_reduction(self.shape, axis, keepdims)).apply(self)

    @reject_torch_keywords
    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Tensor:
        """Return the index of the first maximum, as int64.

        Args:
            axis: The axis to reduce. With None, the index is into the flattened tensor.
            keepdims: Whether each reduced axis remains, with size 1.
        """
        return ops.ArgMax(*resolve_reduction(self.shape, axis, keepdims), is_min=False).apply(self)

    @reject_torch_keywords
    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Tensor:
        """Return the index of the first minimum, as int64.

        Args:
            axis: The axis to reduce. With None, the index is into the flattened tensor.
            keepdims: Whether each reduced axis remains, with size 1.
        """
        return ops.ArgMax(*resolve_reduction(self.shape, axis, keepdims), is_min=True).apply(self)

    @reject_torch_keywords
    def any(self, axis: Axis = None, keepdims: bool = False) -> Tensor:
        """Return whether any element is nonzero, as a boolean tensor.

        Args:
            axis: The axis or axes to reduce. None reduces all.
            keepdims: Whether each reduced axis remains, with size 1.
        """
        return self.astype(bool).sum(axis, keepdims).astype(bool)

    @reject_torch_keywords
    def all(self, axis: Axis = None, keepdims: bool = False) -> Tensor:
        """Return whether every element is nonzero, as a boolean tensor.

        Args:
            axis: The axis or axes to reduce. None reduces all.
            keepdims: Whether each reduced axis remains, with size 1.
        """
        return ~(~self.astype(bool)).any(axis, keepdims)

    @reject_torch_keywords
    def logsumexp(self, axis: Axis = None, keepdims: bool = False) -> Tensor:
        """Return log Σ exp(x), without overflow.

        Args:
            axis: The axis or axes to reduce. None reduces all.
            keepdims: Whether each reduced axis remains, with size 1.
        """
        shifted_x, row_max = ops.subtract_max(self, axis)
        sums = shifted_x.exp().sum(axis, keepdims)
        return sums.log() + row_max.reshape(sums.shape)

    @reject_torch_keywords
    def cumsum(self, axis: int | None = None) -> Tensor:
        """Return the cumulative sum along `axis`, or over the flattened tensor if `axis` is None."""
        if axis is None:
            return self.flatten().cumsum(0)
        return ops.CumSum(*normalize_axes(axis, self.ndim)).apply(self)

    @reject_torch_keywords
    def softmax(self, axis: Axis = -1) -> Tensor:
        """Return exp(x) / Σ exp(x) along `axis`, with the shape of this tensor."""
        return ops.Softmax(axis).apply_or_compose(self)

    @reject_torch_keywords
    def log_softmax(self, axis: Axis = -1) -> Tensor:
        """Return the logarithm of the softmax along `axis`, without overflow or underflow."""
        return ops.LogSoftmax(axis).apply_or_compose(self)

    # Shapes

    def __getitem__(self, key: Any) -> Tensor:
        return indexing.index_tensor(self, key)

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """Return the same elements in `shape`, given as integers or as one sequence. One size may be −1."""
        return ops.Reshape(unpack_shape(shape)).apply(self)

    @reject_torch_keywords
    def flatten(self) -> Tensor:
        """Return all elements along one axis, in C order."""
        return self.reshape(-1)

    @reject_torch_keywords
    def squeeze(self, axis: Axis = None) -> Tensor:
        """Remove `axis`, which must have size 1. With None, remove every axis of size 1."""
        return self.reshape(self._array.squeeze(axis).shape)  # type: ignore[arg-type]

    def transpose(self, *axes: int | Sequence[int] | None) -> Tensor:
        """Permute the axes into the order `axes`, as in NumPy. Without arguments, reverse them.

        Raises:
            ValueError: If two axes are given as in PyTorch, where they would be swapped. Use `swapaxes` for that.
        """
        if len(axes) == 2 and (self.ndim != 2 or normalize_axes(unpack_shape(axes), 2) == (0, 1)):
            raise ValueError(
                f"transpose{axes} would not swap two axes: as in NumPy, it takes the new order of all axes. "
                f"Write .swapaxes{axes}, or .T for a matrix"
            )
        if axes in ((), (None,)):
            return ops.Transpose(tuple(reversed(range(self.ndim)))).apply(self)
        return ops.Transpose(normalize_axes(unpack_shape(axes), self.ndim)).apply(self)

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        """Exchange `axis1` and `axis2`."""
        axes = list(range(self.ndim))
        i = normalize_axis_index(axis1, self.ndim)
        j = normalize_axis_index(axis2, self.ndim)
        axes[i], axes[j] = j, i
        return ops.Transpose(tuple(axes)).apply(self)

    @property
    def T(self) -> Tensor:
        """The tensor with its axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        """The tensor with its last two axes exchanged: the transpose of each matrix in a batch."""
        return self.swapaxes(-2, -1)


def tensor(data: Operand, requires_grad: bool = False, dtype: DTypeLike | None = None) -> Tensor:
    """Create a leaf tensor that holds a copy of `data`.

    Args:
        data: A number, a nested sequence, an array or a tensor.
        requires_grad: Whether `backward()` computes a gradient for this tensor. It requires a float dtype.
        dtype: float32, float64, an integer type or bool. By default a tensor or a float32 array keeps its dtype, and
            anything else becomes float64.
    """
    return Tensor(data, requires_grad, dtype)


# Conversion of operands


def is_tensor(x: object) -> bool:
    """Return whether `x` is a tensor, and not a tracer that represents an array or a number."""
    return isinstance(x, Tensor) and (x.requires_grad or not x.is_array_tracer)


def as_tensor(x: Any, dtype: DTypeLike | None = None) -> Tensor:
    """Convert `x` to a tensor of `dtype`. Unlike `tensor`, this keeps a tensor on its tape."""
    if isinstance(x, Tensor) and (x.requires_grad or not x.is_array_tracer):
        return x if dtype is None or dtype is x._array.dtype else x.astype(dtype)
    if type(x) in (int, float):
        return Tensor.from_array(copying.make_scalar(x, dtype or FLOAT64))
    array = get_array(x)
    return Tensor.from_array(copying.copy(array, get_default_dtype(array.dtype) if dtype is None else dtype))


def as_float_tensor(x: Operand) -> Tensor:
    """Convert `x` to a tensor, and to float64 unless it already has a float dtype."""
    x = x if type(x) is Tensor else as_tensor(x)
    return x if x._array.dtype.kind == "f" else x.astype(FLOAT64)


def get_default_dtype(dtype: DType) -> DType:
    """Return the tensor dtype for data of `dtype`, if none is requested: float32 for float32, otherwise float64."""
    return FLOAT32 if dtype.type is np.float32 else FLOAT64


def check_tensor_dtype(dtype: DTypeLike) -> DType:
    """Return `dtype` as a NumPy dtype, or raise `ValueError` if tensors do not support it."""
    dtype = np.dtype(dtype)
    if dtype in FLOAT_TYPES or is_supported_dtype(dtype):
        return dtype
    raise ValueError(f"dtype must be float32 or float64, an integer type or bool, got {dtype}")


def promote_operands(operands: Sequence[Any], kinds: str = "bif") -> list[Tensor]:
    """Convert `operands` to tensors of a common dtype, which is a float unless one of them is a tensor.

    `kinds` lists the dtype kinds that the op computes in: b for bool, i for integer, f for float.
    """
    dtypes = {x._array.dtype if is_tensor(x) else None for x in operands if type(x) not in _SCALAR_TYPES}
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    if dtype is None or dtype.kind != "f" or "f" not in kinds:
        operands = [x if isinstance(x, Tensor | Real) else as_numeric_array(x, "an operand") for x in operands]
        array_dtypes = []
        scalars = []
        for x in operands:
            if isinstance(x, Real) or getattr(x, "is_scalar_tracer", False):
                scalars.append(get_array(x).dtype.type(0).item())
            else:
                array_dtypes.append(x.dtype)
        if "f" in kinds and not any(map(is_tensor, operands)):
            kinds = "f"
        dtype = _find_common_dtype(array_dtypes, scalars, kinds)
    return [as_tensor(x, dtype) for x in operands]


def _find_common_dtype(dtypes: Sequence[DType], scalars: Sequence[Any], kinds: str) -> DType:
    """Return the dtype to compute in. Float dtypes take precedence, so no number or integer promotes float32."""
    float_dtypes = [dtype for dtype in dtypes if dtype.kind == "f"]
    if float_dtypes:
        dtype = FLOAT32 if np.result_type(*float_dtypes) == FLOAT32 else FLOAT64
    else:
        dtype = np.result_type(*dtypes, *scalars) if dtypes or scalars else FLOAT64
    if dtype.kind == "f" and "f" not in kinds:
        raise TypeError(f"the operators & | ^ and ~ require booleans or integers, got {dtype}")
    if dtype.kind.replace("u", "i") in kinds:
        return dtype
    return INT64 if "i" in kinds else FLOAT64


def broadcast_to(x: Tensor, shape: Shape) -> Tensor:
    """Broadcast `x` to a `shape` that is known to be compatible."""
    return x if x.shape == shape else ops.Broadcast(shape).apply(x)


def unpack_shape(arguments: tuple[Any, ...]) -> Shape:
    """Return the sizes in the arguments of `f(2, 3)` or `f((2, 3))`."""
    if len(arguments) != 1 or type(arguments[0]) is int:
        return arguments
    is_sequence = type(arguments[0]) is tuple or np.ndim(arguments[0]) == 1
    return tuple(arguments[0]) if is_sequence else arguments


def conform_gradient(grad: Operand, value: Array) -> Array:
    """Return `grad` as a C-contiguous array with the dtype of `value`, after checking that their shapes are equal."""
    array = get_array(grad, "grad")
    if array.shape != value.shape:
        raise ValueError(f"grad must have the tensor's shape {value.shape}, got {array.shape}")
    return array if array.dtype == value.dtype and array.flags.carray else copying.copy(array, value.dtype)


def make_initial_gradient(result: Tensor, grad: Operand | None) -> Array:
    """Return the gradient that backpropagation starts from: a copy of `grad`, or 1 for a one-element `result`."""
    if grad is not None:
        return copying.copy(conform_gradient(grad, result._array))
    if result.size != 1:
        raise ValueError(f"a gradient requires a scalar or a grad argument, got a tensor of shape {result.shape}")
    return copying.full(result.shape, 1, result.dtype)


# Access to values and gradients. `recorder` is None unless `mg.compile` is recording a function.


def is_recording() -> bool:
    """Return whether `mg.compile` is recording a function, in which case tensors have no values yet."""
    return get_active_recorder() is not None


def get_array(x: Operand, name: str = "data") -> Array:
    """Return the values of `x` for reading, without a copy. The caller must not modify the array.

    Unlike `.data`, this does not make the tensor aliased. `name` identifies `x` in error messages.
    """
    if not isinstance(x, Tensor):
        return x if type(x) is np.ndarray and x.dtype.kind in "biuf" else as_numeric_array(x, name)
    recorder = get_active_recorder()
    if recorder is not None:
        recorder.capture_tensor(x)
    return x._array


def to_user_array(array: Array) -> Any:
    """Return `array` or, during a recording, a tracer that represents it."""
    recorder = get_active_recorder()
    return array if recorder is None else recorder.make_array_tracer(array)


def _read_grad(x: Tensor, copy_borrowed: bool = True) -> Any:
    recorder = get_active_recorder()
    if recorder is not None:
        return recorder.read_grad(x)
    if copy_borrowed and type(x._grad) is BorrowedGradient:
        x._grad = np.array(x._grad)
    return x._grad


def _write_grad(x: Tensor, value: Any) -> None:
    recorder = get_active_recorder()
    x._grad = value if recorder is None else recorder.assign_grad(x, value)
