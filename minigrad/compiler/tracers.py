"""Tracers: tensors that replace array and float arguments while a step is recorded, and keep their semantics."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd import elementwise, indexing
from minigrad.autograd.tape import Operation
from minigrad.autograd.tensor import Tensor, as_tensor, broadcast_to, get_array, is_tensor
from minigrad.kernels import copying
from minigrad.runtime.launch import CompileError


class CompiledBoundary(Operation):
    """The op of a tensor whose tape is on the other side of a compiled function. Its backward pass raises."""

    has_hidden_inputs = True

    def backward(self, grad: Any, *inputs: Any, **_: Any) -> NoReturn:
        """Raise `CompileError`, because the gradient would be incomplete."""
        raise CompileError(
            "a gradient would have to propagate into or out of a compiled function, which keeps no tape; "
            "compute the gradient inside the function, or call .detach() on the tensor"
        )

    backward_on_arrays = backward  # the default would create tensors through `inputs`, which is empty


def mark_boundary(tensor: Tensor) -> None:
    """Make `tensor` a non-leaf that requires grad, and through which backpropagation raises."""
    CompiledBoundary().append_to_tape((), [], (), tensor)


class ArrayTracer(Tensor):
    """The tracer of a NumPy array. Operations between tracers follow NumPy's promotion, view and in-place rules."""

    is_array_tracer = True
    _is_aliased = True

    def __init__(self, array: Array, is_scalar: bool = False) -> None:
        self._array = array
        self.is_scalar_tracer = is_scalar

    def _wrap_result(self, result: Tensor, *other_operands: Any) -> ArrayTracer:
        return ArrayTracer(result._array, is_scalar=result.ndim == 0)

    def _finish_inplace_op(self, result: Tensor) -> Tensor:
        if self.requires_grad:
            return super()._finish_inplace_op(result)
        return result if self.is_scalar_tracer or is_tensor(result) else self._overwrite_values(result)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        """Handle `array * tracer` and the other operators. Reject any other ufunc call, which is not recordable."""
        if method == "__call__" and not options and ufunc in _REFLECTED_METHOD_NAMES and operands[1] is self:
            return getattr(self, _REFLECTED_METHOD_NAMES[ufunc])(operands[0])
        if "out" in options:
            raise CompileError(
                "it updates a NumPy array from a tensor, which a replay would not repeat; store that state in a tensor"
            )
        raise CompileError(f"it calls np.{ufunc.__name__} on a tensor, and NumPy would not run in a replay")

    def __setitem__(self, key: Any, value: Any) -> None:
        indices = key if isinstance(key, tuple) else (key,)
        if all(map(indexing.is_basic_index, indices)):
            copying.assign(self._array[indexing.normalize_basic_index(indices)], get_array(value))
        elif getattr(key, "dtype", None) == np.bool_ and key.shape == self.shape and get_array(value).ndim == 0:
            result = elementwise.where(
                as_tensor(key, bool), as_tensor(value, self.dtype), Tensor.from_array(self._array)
            )
            copying.assign(self._array, result._array)
        else:
            raise CompileError("it assigns to an array through an index array; use a slice, or mg.where")

    def astype(self, dtype: Any) -> Tensor:
        """Return a copy with `dtype`, as `ndarray.astype` does."""
        if self.requires_grad:
            return super().astype(dtype)
        return self._wrap_result(Tensor(self, dtype=dtype))

    def copy(self) -> Tensor:
        """Return a copy, as `ndarray.copy` does."""
        return self.astype(self.dtype)

    def fill(self, value: Any) -> None:
        """Set every element to `value`, as `ndarray.fill` does."""
        self[...] = value

    def flatten(self) -> Tensor:
        """Return a one-dimensional copy, as `ndarray.flatten` does."""
        return self.reshape(-1).astype(self.dtype)

    def ravel(self) -> Tensor:
        """Return a one-dimensional view where possible, as `ndarray.ravel` does."""
        return self.reshape(-1)


class ConcretizationRequired(BaseException):
    """Python needs the value of a float argument, so the step must be recorded again with that value as a constant."""

    def __init__(self, argument_indices: frozenset[int]) -> None:
        super().__init__(argument_indices)
        self.argument_indices = argument_indices


class FloatTracer(ArrayTracer):
    """The tracer of a float argument, a learning rate, or arithmetic on those.

    `argument_indices` lists the float arguments that its value depends on.
    """

    __class__ = property(lambda self: float)  # makes `isinstance(tracer, float)` true

    def __init__(self, array: Array, argument_indices: frozenset[int] = frozenset()) -> None:
        self._array = array
        self.is_scalar_tracer = True
        self.argument_indices = argument_indices

    def _wrap_result(self, result: Tensor, *other_operands: Any) -> ArrayTracer:
        if not all(isinstance(operand, int | float) for operand in other_operands):
            return super()._wrap_result(result)
        other_indices = [operand.argument_indices for operand in other_operands if type(operand) is FloatTracer]
        return FloatTracer(result._array, self.argument_indices.union(*other_indices))

    def item(self, *_: Any) -> NoReturn:
        """Raise `ConcretizationRequired`, or `CompileError` if the value depends on no argument."""
        if self.argument_indices:
            raise ConcretizationRequired(self.argument_indices)
        raise CompileError("Python reads a number that changes between steps, which would be recorded as a constant")

    __bool__ = __round__ = __hash__ = item

    def __repr__(self) -> str:
        return self.item() if self.argument_indices else "<being recorded>"


def _get_promotion_operand(x: Any) -> Any:
    """Return what represents `x` in `np.result_type`. A Python scalar is weakly typed, so it is passed as a value."""
    if type(x) is FloatTracer:
        return 0.0 if x.dtype == np.float64 else x.dtype
    return x if type(x) in (bool, int, float) else get_array(x).dtype


def _make_binary_operator(name: str) -> Callable[[ArrayTracer, Any], Any]:
    tensor_method = getattr(Tensor, name)

    def apply_operator(self: ArrayTracer, other: Any) -> Any:
        if is_tensor(self) or is_tensor(other) or other is None or isinstance(other, str):
            return tensor_method(self, other)
        dtype = np.result_type(_get_promotion_operand(self), _get_promotion_operand(other))
        a = as_tensor(self, dtype)
        b = as_tensor(other, dtype)
        if a.ndim and b.ndim and "matmul" not in name:  # unlike tensors, arrays broadcast a column against a vector
            shape = np.broadcast_shapes(a.shape, b.shape)
            a = broadcast_to(a, shape)
            b = broadcast_to(b, shape)
        is_integer_power = name == "__pow__" and type(other) is int
        return self._wrap_result(tensor_method(a, other if is_integer_power else b), other)

    return apply_operator


def _make_inplace_operator(binary_name: str) -> Callable[[ArrayTracer, Any], Any]:
    return lambda self, other: self._finish_inplace_op(getattr(self, binary_name)(other))


def _make_array_method(name: str) -> Callable[..., Any]:
    tensor_method = getattr(Tensor, name)

    def call_method(self: ArrayTracer, *args: Any, **kwargs: Any) -> Any:
        if is_tensor(self) or (name == "clip" and any(map(is_tensor, [*args, *kwargs.values()]))):
            return tensor_method(self, *args, **kwargs)
        # Ops do not copy the array of this temporary tensor, so a slice or a transpose is a view, as in NumPy.
        return self._wrap_result(tensor_method(Tensor.from_array(self._array), *args, **kwargs))

    return call_method


_ARITHMETIC_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.true_divide,
    "pow": np.power,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
# For each ufunc, the method of its right operand that computes it.
_REFLECTED_METHOD_NAMES: dict[np.ufunc, str] = {
    **{ufunc: f"__r{name}__" for name, ufunc in _ARITHMETIC_UFUNCS.items()},
    np.less: "__gt__",
    np.less_equal: "__ge__",
    np.greater: "__lt__",
    np.greater_equal: "__le__",
    np.equal: "__eq__",
    np.not_equal: "__ne__",
}
_ARRAY_METHOD_NAMES = (
    *("__getitem__", "__neg__", "__abs__", "__invert__", "clip", "reshape", "squeeze", "transpose", "swapaxes"),
    *("sum", "mean", "var", "std", "max", "min", "argmax", "argmin", "any", "all", "cumsum"),
)

for _name in _REFLECTED_METHOD_NAMES.values():
    setattr(ArrayTracer, _name, _make_binary_operator(_name))
for _name in _ARITHMETIC_UFUNCS:
    setattr(ArrayTracer, f"__{_name}__", _make_binary_operator(f"__{_name}__"))
    setattr(ArrayTracer, f"__i{_name}__", _make_inplace_operator(f"__{_name}__"))
for _name in _ARRAY_METHOD_NAMES:
    setattr(ArrayTracer, _name, _make_array_method(_name))
