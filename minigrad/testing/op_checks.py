"""The check suite for user-defined ops, whose gradients are compared with finite differences."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from minigrad.arrays import FLOAT_TYPES, Array
from minigrad.autograd.custom_ops import Op, apply
from minigrad.autograd.finite_differences import gradcheck
from minigrad.autograd.grad_mode import enable_grad, no_grad
from minigrad.autograd.gradients import check_tensor_result
from minigrad.autograd.tape import Operation
from minigrad.autograd.tensor import Tensor
from minigrad.compiler.function import CompiledFunction
from minigrad.runtime.launch import CompileError
from minigrad.runtime.user_kernels import use_launch_hook
from minigrad.testing.base import (
    CheckFailure,
    CheckOutcome,
    CheckSuite,
    Skipped,
    Subject,
    has_parallel_kernel,
    make_compile_failure,
    sample_normal,
)
from minigrad.testing.bounds import check_call_bounds
from minigrad.testing.example_arguments import (
    Arguments,
    copy_arguments,
    format_arguments,
    has_float_dtype,
    iterate_resized_arguments,
)

_TEST_LENGTHS = (1, 2, 9, 17)
_MAX_GRADCHECK_ELEMENTS = 400
_DIRECTION_COUNT = 8


class OpUnderTest(Subject):
    """An op, or a function of tensors, with a copy of its example arguments."""

    precompile_runs_user_code = True

    def __init__(self, op: Any, arguments: Sequence[Any]) -> None:
        self.op: Any = op() if isinstance(op, type) and issubclass(op, Operation) else op
        if not (isinstance(self.op, Operation) or callable(self.op)):
            raise TypeError(f"op must be an op, or a function of tensors, got {op!r}")
        values = (argument.data if isinstance(argument, Tensor) else argument for argument in arguments)
        self.arguments = copy_arguments(
            [np.array(value, float) if isinstance(value, list) else value for value in values]
        )
        self.float_indices = [
            index
            for index, argument in enumerate(self.arguments)
            if has_float_dtype(argument) and isinstance(argument, np.ndarray)
        ]
        if not self.float_indices:
            raise ValueError(
                f"check_op requires example arguments with a float array, got {format_arguments(self.arguments)}"
            )
        self.name = self.op.name if isinstance(self.op, Operation) else getattr(op, "__name__", "op")
        self.is_parallel = has_parallel_kernel(*getattr(op, "kernels", ()))

    def precompile_kernels(self) -> None:
        """Compile the forward and backward kernels for each float dtype, by running a scan of zero steps."""
        if self.is_parallel:  # compiling a parallel kernel would start its thread pool
            return
        for dtype in FLOAT_TYPES:
            with suppress(Exception):  # a check raises the same error, and reports it
                arguments = copy_arguments(self.arguments, dtype)
                empty_batches = [np.empty((0, *array.shape), dtype) for array in self.get_float_arrays(arguments)]
                CompiledFunction(self.make_forward_backward(arguments), None).scan(*empty_batches)

    def get_float_arrays(self, arguments: Arguments) -> list[Array]:
        """Return the float arrays in `arguments`, which are the differentiable inputs."""
        return [arguments[index] for index in self.float_indices]

    def make_forward(self, arguments: Arguments) -> Callable[..., Tensor]:
        """Return the op as a function of one tensor per float array, with the other `arguments` fixed."""

        def run_forward(*tensors: Tensor) -> Tensor:
            tensors_by_index = dict(zip(self.float_indices, tensors, strict=True))
            operands = [tensors_by_index.get(index, argument) for index, argument in enumerate(arguments)]
            result = apply(copy.copy(self.op), *operands) if isinstance(self.op, Operation) else self.op(*operands)
            return check_tensor_result(result, self.name)

        return run_forward

    def make_forward_backward(self, arguments: Arguments) -> Callable[..., list[Any]]:
        """Return a function from the float arrays to the op's result, followed by the gradient of each array."""

        @enable_grad()
        def run_forward_backward(*arrays: Array) -> list[Any]:
            tensors = [Tensor(array, requires_grad=True) for array in arrays]
            result = self.make_forward(arguments)(*tensors)
            result.backward(1 + sample_normal(*result.shape) / 4)
            return [result.detach(), *(x.grad if x.grad is not None else 0 * x.data for x in tensors)]

        return run_forward_backward

    def compute_outputs(self, arguments: Arguments) -> list[Array]:
        """Return the op's result on `arguments`, followed by the gradient of each float array."""
        return list(map(np.asarray, self.make_forward_backward(arguments)(*self.get_float_arrays(arguments))))

    def iterate_resized_examples(self) -> Iterator[Arguments]:
        """Yield the example in float64 at each other length that the op accepts and that has a finite result."""
        examples = iterate_resized_arguments(copy_arguments(self.arguments, np.float64), _TEST_LENGTHS)
        for seed, example in enumerate(examples):
            # Resizing repeats values, and an op such as max is not differentiable at a tie.
            arguments = _perturb_arguments(example, self.float_indices, seed)
            try:
                with no_grad():
                    result = self.make_forward(arguments)(*map(Tensor, self.get_float_arrays(arguments)))
            except ValueError, AssertionError:  # the op rejects this shape
                continue
            except IndexError:  # the checks report this error
                result = Tensor(0.0)
            if np.isfinite(result.data).all():
                yield arguments


def check_execution(subject: OpUnderTest) -> None:
    """Check that the forward and backward passes run on the example."""
    subject.compute_outputs(subject.arguments)


def check_gradients(subject: OpUnderTest) -> None:
    """Check that the gradients match finite differences on the example."""
    if not any(array.any() for array in subject.compute_outputs(subject.arguments)):
        raise CheckFailure(
            "the result and the gradients are all 0 on this example, so the comparison is uninformative.",
            "In a kernel, `y = ...` only rebinds the name: write y[i] or y[:].",
        )
    _compare_with_finite_differences(subject, copy_arguments(subject.arguments, np.float64))


def check_lengths(subject: OpUnderTest) -> CheckOutcome:
    """Check that the gradients match finite differences at other axis lengths."""
    examples = list(subject.iterate_resized_examples())
    for arguments in examples:
        _compare_with_finite_differences(subject, arguments)
    return None if examples else Skipped("the op accepts no other length")


def check_float_types(subject: OpUnderTest) -> None:
    """Check that float32 inputs give a float32 result, and outputs close to the float64 outputs."""
    float32_arguments = copy_arguments(subject.arguments, np.float32)
    float32_outputs = subject.compute_outputs(float32_arguments)
    float64_outputs = subject.compute_outputs(copy_arguments(float32_arguments, np.float64))
    if float32_outputs[0].dtype != np.float32:
        raise CheckFailure(f"with float32 arguments, the result is {float32_outputs[0].dtype}, expected float32.")
    _assert_outputs_close(subject, float32_outputs, float64_outputs, 1e-3, ("in float32", "in float64"))


def check_bounds(subject: OpUnderTest) -> None:
    """Check that the op's kernels do not read or write outside their arrays."""
    examples = [subject.arguments, *subject.iterate_resized_examples()]
    with use_launch_hook(check_call_bounds):
        for arguments in examples:
            subject.compute_outputs(arguments)


def check_inputs_unchanged(subject: OpUnderTest) -> None:
    """Check that neither pass writes to the op's inputs, which the tape may share with other ops."""
    arguments = copy_arguments(subject.arguments)
    arrays = subject.get_float_arrays(arguments)
    with enable_grad():
        # Multiplying by 1 gives non-leaf tensors, which ops receive without a defensive copy.
        tensors = [Tensor(array, requires_grad=True) * 1 for array in arrays]
        result = subject.make_forward(arguments)(*tensors)
        result.backward(np.ones(result.shape))
    for index, tensor, array in zip(subject.float_indices, tensors, arrays, strict=True):
        if not np.array_equal(tensor.data, array, equal_nan=True):
            raise CheckFailure(f"the op modifies argument {index}.")


def check_compiled_replay(subject: OpUnderTest) -> CheckOutcome:
    """Check that compiled outputs match eager outputs, including in a replay with other values."""
    if isinstance(subject.op, Op):
        return Skipped("an mg.Op is written in NumPy and cannot be compiled; use mg.op_from_kernels for that")
    for dtype in FLOAT_TYPES:
        example = copy_arguments(subject.arguments, dtype)
        eps = float(np.spacing(dtype.type(1)))
        compiled_function = CompiledFunction(subject.make_forward_backward(example), None)
        for arguments in (example, _perturb_arguments(example, subject.float_indices, 1), example):
            try:
                compiled_outputs = [output.data for output in compiled_function(*subject.get_float_arrays(arguments))]
            except CompileError as error:
                raise make_compile_failure(error) from None
            eager_outputs = subject.compute_outputs(arguments)
            _assert_outputs_close(
                subject, compiled_outputs, eager_outputs, 64 * eps, ("when compiled", "in eager mode")
            )
    return None


OP_CHECKS: CheckSuite = {
    "runs": check_execution,
    "gradients": check_gradients,
    "lengths": check_lengths,
    "float_types": check_float_types,
    "bounds": check_bounds,
    "inputs_unchanged": check_inputs_unchanged,
    "compiled": check_compiled_replay,
}


def _perturb_arguments(arguments: Arguments, float_indices: list[int], seed: int) -> Arguments:
    """Return a copy with each float scaled by 0.99 to 1, which keeps it within the domain of most functions."""
    arguments = copy_arguments(arguments)
    for index in float_indices:
        arguments[index][...] *= np.random.default_rng([seed, index]).uniform(0.99, 1, arguments[index].shape)
    return arguments


def _compare_with_finite_differences(subject: OpUnderTest, arguments: Arguments) -> None:
    run_forward = subject.make_forward(arguments)
    arrays = subject.get_float_arrays(arguments)
    try:
        if sum(array.size for array in arrays) <= _MAX_GRADCHECK_ELEMENTS:
            gradcheck(run_forward, *arrays, rtol=1e-4, atol=1e-7)
            return
        # Each element costs two calls, so large arrays are checked along a few random directions.
        bases = [sample_normal(x.size, _DIRECTION_COUNT, seed=i) / np.sqrt(x.size) for i, x in enumerate(arrays)]

        def run_in_subspace(*coordinates: Tensor) -> Tensor:
            operands = zip(arrays, bases, coordinates, strict=True)
            return run_forward(*(x + (basis @ offset).reshape(x.shape) for x, basis, offset in operands))

        gradcheck(run_in_subspace, *np.zeros((len(arrays), _DIRECTION_COUNT)), rtol=1e-4, atol=1e-6)
    except AssertionError as error:
        raise CheckFailure(f"with {format_arguments(arguments)}, {error}.") from None


def _assert_outputs_close(
    subject: OpUnderTest,
    actual_outputs: list[Array],
    expected_outputs: list[Array],
    relative_tolerance: float,
    mode_labels: tuple[str, str],
) -> None:
    """Compare two results of `compute_outputs`. The tolerance is relative to each array's largest finite element."""
    labels = ["the result", *(f"the gradient of argument {index}" for index in subject.float_indices)]
    actual_mode, expected_mode = mode_labels
    for label, actual, expected in zip(labels, actual_outputs, expected_outputs, strict=True):
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        is_close = np.isclose(actual, expected, rtol=0, atol=relative_tolerance * (scale + 1e-3), equal_nan=True)
        if not is_close.all():
            i = is_close.argmin()
            raise CheckFailure(
                f"element {i} of {label} is {actual.flat[i]!s} {actual_mode}, and {expected.flat[i]!s} {expected_mode}."
            )
