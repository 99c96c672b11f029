"""User-defined ops: any function written in NumPy, or a scalar formula that numba compiles."""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import numpy as np

from minigrad.arrays import Array, as_numeric_array
from minigrad.autograd.elementwise import Elementwise, map_elements, multiply_no_nan
from minigrad.autograd.tape import ArrayGradients, Gradients, Operation
from minigrad.autograd.tensor import Operand, Tensor, as_float_tensor, as_tensor, get_default_dtype
from minigrad.kernels.elementwise_loop import Formula
from minigrad.runtime.launch import is_reference_mode, raise_if_recording
from minigrad.runtime.user_kernels import get_captured_globals


def apply(op: Operation, *operands: Operand) -> Tensor:
    """Run the forward rule of a user-defined op, and record it on the tape if an operand requires grad.

    Args:
        op: An instance of a subclass of `mg.Op`, `mg.Unary` or `mg.Binary`. It may be reused.
        operands: Tensors, arrays or numbers.
    """
    if op.inputs:  # this instance already records an earlier application
        op = copy.copy(op)
    if not isinstance(op, Op):
        convert_operand = as_float_tensor if isinstance(op, Elementwise) else as_tensor
        return op.apply(*map(convert_operand, operands))
    raise_if_recording(f"the op {op.name} is written in NumPy and has no kernel; write it in tensor ops or as mg.Unary")
    with np.errstate(all="ignore"):  # kernels do not warn about inf and NaN either
        result = Operation.apply(op, *map(as_tensor, operands))
    output = as_numeric_array(result._array, f"the result of {op.name}")
    result._array = op.output = output.astype(get_default_dtype(output.dtype), "C")
    return result


class OnceDifferentiable(Operation):
    """An op whose backward rule does not consist of tensor ops, so that a second derivative must raise."""

    def backward_on_tape(self, grad: Tensor, result: Tensor) -> Gradients:
        run_backward = self.backward_on_arrays if is_reference_mode() else self.launch_backward
        arrays = run_backward(grad._array, *self.values)
        input_grads = [None if array is None else Tensor.from_array(array) for array in arrays]
        dependencies = [x for x in (grad, *self.inputs) if x.requires_grad]
        dependency_values = [x._array for x in dependencies]
        for input_grad in input_grads:
            if input_grad is not None:
                op = _FirstDerivative(self.name)
                op.append_to_tape(dependencies, [True] * len(dependencies), dependency_values, input_grad)
        return input_grads


@dataclass(eq=False)
class _FirstDerivative(Operation):
    op_name: str

    @property
    def name(self) -> str:
        return f"{self.op_name}Gradient"

    def backward(self, grad: Tensor, *inputs: Tensor) -> Gradients:
        raise RuntimeError(
            f"{self.op_name} has no second derivative, since its backward rule does not consist of tensor ops: "
            "write the function in tensor ops, or exclude it from the function that is differentiated twice"
        )


class Op(OnceDifferentiable):
    """Base class for an op that is written in NumPy. It runs only eagerly, and has only a first derivative.

    Define `forward(*arrays)`, which returns an array, and `backward(grad, *arrays)`, which returns one gradient per
    input. Neither may modify its arguments. Pass an instance to `mg.apply`:

        class Cumsum(mg.Op):
            def forward(self, x):
                return np.cumsum(x)

            def backward(self, grad, x):
                return (np.cumsum(grad[::-1])[::-1],)

        y = mg.apply(Cumsum(), x)
    """

    def backward_on_arrays(self, grad: Array, *values: Array) -> ArrayGradients:
        raise_if_recording(f"the backward rule of {self.name} is written in NumPy and has no kernel")
        with np.errstate(all="ignore"):
            input_grads: Any = self.backward(grad.copy(), *values)
        if not isinstance(input_grads, Sequence):
            input_grads = (input_grads,)
        if len(input_grads) != len(self.inputs):
            raise ValueError(f"{self.name}.backward must return {len(self.inputs)} gradients, got {len(input_grads)}")
        return [
            self._check_gradient(input_grad, value) if needs_grad and input_grad is not None else None
            for value, needs_grad, input_grad in zip(self.values, self.needs_grad, input_grads, strict=True)
        ]

    def _check_gradient(self, input_grad: Any, value: Array) -> Array:
        if np.shape(input_grad) != value.shape:
            raise ValueError(
                f"{self.name}.backward returned a gradient of shape {np.shape(input_grad)} "
                f"for an input of shape {value.shape}"
            )
        return np.array(input_grad, value.dtype, order="C")


class _UserElementwise(OnceDifferentiable, Elementwise):
    """An elementwise op whose formulas accept only scalars."""

    def __init__(self, *options: float) -> None:
        self.options = options

    def _check_operands(self, *values: Array) -> None:
        if len(values) != len(self.derivatives):
            raise TypeError(f"{self.name} takes {len(self.derivatives)} operands, got {len(values)}")
        a = values[0]
        b = values[-1]
        if a.shape != b.shape or a.dtype != b.dtype:
            raise ValueError(
                f"{self.name} requires operands of one shape and dtype, "
                f"got {a.shape} {a.dtype} and {b.shape} {b.dtype}; convert them with mg.broadcast(a, b)"
            )

    def forward(self, *values: Array) -> Array:
        self._check_operands(*values)
        if is_reference_mode():
            return super().forward(*values)
        get_captured_globals(type(self).value, *self.derivatives).check()
        return super().launch_forward(*values)

    def backward_on_arrays(self, grad: Array, *values: Array) -> ArrayGradients:
        input_grads: list[Array | None] = []
        for derivative, needs_grad in zip(self.derivatives, self.needs_grad, strict=True):
            if needs_grad:
                local_derivatives = map_elements(derivative, (*values, self.output), self.options)
                input_grads.append(map_elements(multiply_no_nan, (grad, local_derivatives)))
            else:
                input_grads.append(None)
        return input_grads

    def launch_forward(self, *values: Array) -> Array:
        return self.forward(*values)  # so that a subclass's override of `forward` applies in every mode

    def launch_backward(self, grad: Array, *values: Array) -> ArrayGradients:
        if _raise_missing_derivative in itertools.compress(self.derivatives, self.needs_grad):
            _raise_missing_derivative()
        return super().launch_backward(grad, *values)


class Unary(_UserElementwise):
    """Base class for an elementwise op of one input. It can be compiled, and has only a first derivative.

    Define the static methods `value(x)`, which returns y, and `slope(x, y)`, which returns dy/dx. Both take scalars,
    and numba compiles them. Pass an instance to `mg.apply`.

    numba freezes the globals that the methods read, so changing one later raises. Pass such a number to the
    constructor instead: each method then receives it as a last argument.
    """

    slope: ClassVar[Formula]
    derivatives = property(lambda self: (_get_derivative(self, "slope"),), doc="The tuple `(slope,)`.")


class Binary(_UserElementwise):
    """Base class for an elementwise op of two inputs. It can be compiled, and has only a first derivative.

    Define the static methods `value(a, b)`, which returns y, `slope_a(a, b, y)` for ∂y/∂a, and `slope_b(a, b, y)` for
    ∂y/∂b. The operands must have one shape and dtype: write `mg.apply(op, *mg.broadcast(a, b))`. Each method receives
    the constructor's arguments last, as for `mg.Unary`.
    """

    slope_a: ClassVar[Formula]
    slope_b: ClassVar[Formula]
    derivatives = property(
        lambda self: (_get_derivative(self, "slope_a"), _get_derivative(self, "slope_b")),
        doc="The tuple `(slope_a, slope_b)`.",
    )


def _get_derivative(op: Operation, name: str) -> Formula:
    return getattr(type(op), name, _raise_missing_derivative)


def _raise_missing_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("the op defines no slope method for an operand that requires grad")
