"""User-defined kernels on tensors: launched from an update rule, or paired as an op. Both can be compiled."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, cast

import numpy as np

from minigrad.arrays import BOOL, Array, Shape
from minigrad.autograd.custom_ops import OnceDifferentiable
from minigrad.autograd.grad_mode import is_grad_enabled
from minigrad.autograd.hooks import is_dry_run
from minigrad.autograd.tape import ArrayGradients
from minigrad.autograd.tensor import Tensor, as_tensor, get_array, promote_operands
from minigrad.introspection import get_signature
from minigrad.kernels import copying
from minigrad.runtime.launch import Call, ScalarRef, get_active_recorder, is_reference_mode
from minigrad.runtime.user_kernels import launch_user_kernel, make_read_only
from minigrad.validation import check_integer

_BACKWARD_SIGNATURE = (
    "a gradient for each of the {} arrays of floats, dy, y, then the op's arguments. "
    "mg.tensor converts indices to floats, unless it is given dtype=np.int64"
)


def launch(kernel: Callable[..., None], *arguments: Any, writes: int = 1, flat: bool = False) -> None:
    """Call an `@njit` kernel on tensors, eagerly or as part of a compiled step. No gradient passes through it.

    Args:
        kernel: A function that returns nothing. It runs with bounds checks, unless it sets `boundscheck=False`.
        arguments: A tensor arrives as a C-contiguous array. A number, a tuple of numbers and None arrive unchanged.
        writes: The number of leading arguments that the kernel modifies in place. The others are read-only.
        flat: Whether each array arrives with one axis instead of its own shape.
    """
    _run_kernel(kernel, _convert_arguments(arguments, writes, flat), writes)


def launch_numpy(function: Callable[..., object], *arguments: Any, writes: int = 1, when: Any = True) -> None:
    """Call a NumPy function on tensors. A compiled step returns to Python for the call, so it suits infrequent work.

    Args:
        function: A function that returns nothing.
        arguments: A tensor arrives as a C-contiguous array. A number, a tuple of numbers and None arrive unchanged.
        writes: The number of leading arguments that the function modifies in place. The others are read-only.
        when: A boolean, or a boolean tensor of one element. The function is called only if it is true.
    """
    arguments = _protect_inputs(_convert_arguments(arguments, writes, flat=False), writes)
    recorder = get_active_recorder()
    if recorder is not None:
        condition = as_tensor(when, BOOL).reshape(())._array
        kernel = cast(Any, function)
        recorder.add_call(
            Call(kernel, (*arguments, condition), writes, recorded_index=len(recorder.calls), in_python=True)
        )
    elif when and not is_dry_run.get():  # a dry run could not undo the function's side effects
        _call_function(function, arguments)


def _run_kernel(kernel: Any, arguments: tuple[Any, ...], writes: int) -> None:
    if not is_reference_mode():
        launch_user_kernel(kernel, arguments, writes)
        return
    with np.errstate(all="ignore"):
        _call_function(getattr(kernel, "py_func", kernel), _protect_inputs(arguments, writes))


def _protect_inputs(arguments: tuple[Any, ...], writes: int) -> tuple[Any, ...]:
    return (*arguments[:writes], *map(make_read_only, arguments[writes:]))


def _call_function(function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    if function(*arguments) is not None:
        raise TypeError(f"{function.__name__} returns a value instead of writing to its arguments")


def op_from_kernels(
    forward: Callable[..., None],
    backward: Callable[..., None],
    *,
    shape: Shape | Callable[..., Shape] | None = None,
    flat: bool = False,
) -> Callable[..., Tensor]:
    """Create an op from two kernels. It can be compiled, and has only a first derivative.

    The arrays that a kernel fills start at 0, and all other arrays are read-only. Float arrays are cast to one dtype.
    Integer arrays and numbers arrive unchanged. A kernel must take exactly the arguments below, return nothing, and
    read no global that later changes. An index out of bounds raises `IndexError`, unless the kernel is declared with
    `@njit(boundscheck=False)`. The bounds check does not cover functions that the kernel calls.

    Args:
        forward: `forward(y, *arguments)` fills the output y.
        backward: `backward(*gradients, dy, y, *arguments)` fills one gradient for each float array in `arguments`,
            given dy, the gradient of y.
        shape: The shape of y, or a function from the arguments to it. By default, the shape of the first float array.
        flat: Whether the kernels receive each array with one axis instead of its own shape.

    Returns:
        A function from tensors, arrays and numbers to a tensor.
    """
    for kernel in (forward, backward):
        if not inspect.isfunction(getattr(kernel, "py_func", kernel)):
            raise TypeError(f"forward and backward must be functions, with or without @njit, got {kernel!r}")

    def apply_op(*args: Any, **kwargs: Any) -> Tensor:
        if kwargs:
            args = get_signature(forward).bind(None, *args, **kwargs).args[1:]
        arguments = [value if _is_constant(value) else _convert_operand(value) for value in args]
        float_indices = [i for i, value in enumerate(arguments) if not _is_constant(value) and value.dtype.kind == "f"]
        if not float_indices:
            raise TypeError(f"{forward.__name__} requires at least one array of floats, which sets the result's dtype")
        float_tensors = promote_operands([arguments[i] for i in float_indices])
        for i, tensor in zip(float_indices, float_tensors, strict=True):
            arguments[i] = tensor
        _check_parameter_count(forward, 1 + len(arguments), "y, then the op's arguments")
        backward_signature = _BACKWARD_SIGNATURE.format(len(float_indices))
        _check_parameter_count(backward, len(float_indices) + 2 + len(arguments), backward_signature)

        if shape is None:
            output_shape = float_tensors[0].shape
        else:
            output_shape = np.broadcast_shapes(shape(*arguments) if callable(shape) else shape)
        constants = {i: _convert_input(value) for i, value in enumerate(arguments) if _is_constant(value)}
        operands = [value for i, value in enumerate(arguments) if i not in constants]
        return _KernelOp(forward, backward, output_shape, flat, constants).apply(*operands)

    apply_op.__name__ = apply_op.__qualname__ = forward.__name__.removesuffix("_forward")
    apply_op.__doc__ = forward.__doc__
    vars(apply_op)["kernels"] = (forward, backward)
    return apply_op


@dataclass(eq=False)
class _KernelOp(OnceDifferentiable):
    forward_kernel: Any
    backward_kernel: Any
    shape: Shape
    flat: bool
    constants: dict[int, Any]  # keyed by argument index

    @property
    def name(self) -> str:
        return self.forward_kernel.__name__.removesuffix("_forward")

    def forward(self, *values: Array) -> Array:
        dtype = next(value.dtype for value in values if value.dtype.kind == "f")
        y = copying.full(self.shape, 0, dtype)
        self._call_kernel(self.forward_kernel, [y], [], values)
        return y

    def backward_on_arrays(self, grad: Array, *values: Array) -> ArrayGradients:
        input_grads = [copying.full(x.shape, 0, x.dtype) if x.dtype.kind == "f" else None for x in values]
        outputs = [input_grad for input_grad in input_grads if input_grad is not None]
        self._call_kernel(self.backward_kernel, outputs, [grad, self.output], values)
        return [array if needs_grad else None for array, needs_grad in zip(input_grads, self.needs_grad, strict=True)]

    def _call_kernel(
        self, kernel: Any, outputs: list[Array], leading_inputs: list[Array], values: tuple[Array, ...]
    ) -> None:
        value_iterator = iter(values)
        argument_count = len(values) + len(self.constants)
        op_arguments = [
            self.constants[i] if i in self.constants else next(value_iterator) for i in range(argument_count)
        ]
        arguments = tuple(_make_contiguous(value, self.flat) for value in (*outputs, *leading_inputs, *op_arguments))
        _run_kernel(kernel, arguments, len(outputs))


def _convert_arguments(arguments: tuple[Any, ...], writes: int, flat: bool) -> tuple[Any, ...]:
    if check_integer("writes", writes, 0) > len(arguments):
        raise ValueError(f"writes must be at most the number of arguments, {len(arguments)}, got {writes}")
    if is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in arguments):
        raise RuntimeError("no gradient passes through a launch: call it under no_grad(), or use mg.op_from_kernels")
    values = [*map(_convert_output, arguments[:writes]), *map(_convert_input, arguments[writes:])]
    return tuple(_make_contiguous(value, flat) for value in values)


def _convert_output(value: Any) -> Any:
    if value is None:
        return None
    array = value.get_storage() if isinstance(value, Tensor) and not value.is_scalar_tracer else value
    if not (isinstance(array, np.ndarray) and array.flags.carray):
        raise TypeError(f"a kernel's output must be a tensor, or a writeable array in C order, got {value!r}")
    return array


def _convert_input(value: Any) -> Any:
    if not _is_constant(value):
        return get_array(value, "a kernel's argument")
    if isinstance(value, Tensor):  # a scalar tracer, whose value changes between replays
        return ScalarRef(value._array)
    if isinstance(value, tuple):  # a replay requires the items to have one type
        return tuple(np.array(value).tolist())
    return value


def _make_contiguous(argument: Any, flat: bool) -> Any:
    if not isinstance(argument, np.ndarray):
        return argument
    return copying.as_contiguous(argument).reshape(-1) if flat else copying.as_contiguous(argument)


def _is_constant(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_scalar_tracer and not value.requires_grad
    is_number_tuple = isinstance(value, tuple) and all(isinstance(item, Real) for item in value)
    return value is None or isinstance(value, Real | np.bool_) or is_number_tuple


def _convert_operand(value: Any) -> Tensor:
    """Convert `value` to a tensor. Integers keep their dtype, so that a kernel can index with them."""
    dtype = get_array(value, "a kernel's argument").dtype
    return as_tensor(value, None if dtype.kind == "f" else dtype)


def _check_parameter_count(kernel: Any, expected_count: int, expected_signature: str) -> None:
    code = inspect.unwrap(kernel).__code__
    names = code.co_varnames[: code.co_argcount]
    if names and len(names) != expected_count:
        raise ValueError(
            f"{kernel.__name__} takes ({', '.join(names)}), "
            f"but would be called with {expected_count} arguments: {expected_signature}"
        )
