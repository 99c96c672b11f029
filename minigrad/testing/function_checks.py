"""The check suite for any `@njit` function, which is compared with a NumPy reference that has the same arguments."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numba
import numpy as np

from minigrad.arrays import FLOAT_TYPES, Array
from minigrad.runtime import jit
from minigrad.runtime.references import resolve_lazy_imports
from minigrad.testing.base import (
    CheckFailure,
    CheckOutcome,
    CheckSuite,
    Note,
    Skipped,
    Subject,
    flatten_to_arrays,
    has_parallel_kernel,
    sample_normal,
)
from minigrad.testing.bounds import check_call_bounds, get_argument_names
from minigrad.testing.coverage import measure_coverage, run_uncompiled
from minigrad.testing.example_arguments import (
    Arguments,
    copy_arguments,
    format_arguments,
    has_float_dtype,
    iterate_resized_arguments,
)

_TEST_LENGTHS = (1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 64, 65, 129)
_MAX_ELEMENTS = 10**6
_MAX_UNCOMPILED_ELEMENTS = 5000
_RELATIVE_PERTURBATION = 1e-7


class _CallOutputs(NamedTuple):
    """The return values of a call and the final contents of its arguments, keyed by their labels in messages."""

    arrays: dict[str, Array]
    result_count: int


class FunctionUnderTest(Subject):
    """A function with its NumPy reference and a copy of its example arguments."""

    def __init__(self, function: Callable[..., Any], reference: Callable[..., Any], arguments: Sequence[Any]) -> None:
        if not callable(function) or isinstance(function, type) or not callable(reference):
            raise TypeError(f"function and reference must be functions, got {function!r} and {reference!r}")
        resolve_lazy_imports(function)
        self.function: Any = jit.kernel(function) if inspect.isfunction(function) else function
        self.reference = reference
        self.arguments = copy_arguments(arguments)
        self.name = getattr(function, "__name__", "function")
        self.is_parallel = has_parallel_kernel(function)

    def precompile_kernels(self) -> None:
        """Compile the function for the example's types and for each float dtype."""
        if self.is_parallel:  # compiling a parallel kernel would start its thread pool
            return
        for dtype in (None, *FLOAT_TYPES):
            with suppress(Exception):  # a check raises the same error, and reports it
                self.function.compile(tuple(map(numba.typeof, copy_arguments(self.arguments, dtype))))

    def accepts_arguments(self, arguments: Arguments) -> bool:
        """Return whether the reference accepts `arguments`, and they match any explicit signatures of the function."""
        try:
            if not getattr(self.function, "_can_compile", True):
                self.function.get_call_template(tuple(map(numba.typeof, arguments)), {})
                if not any(_has_matching_dtypes(signature, arguments) for signature in self.function.signatures):
                    return False
            self.reference(*copy_arguments(arguments))
        except Exception:
            return False
        return True

    def cast_to_supported_dtypes(self, arguments: Arguments) -> list[Arguments]:
        """Return float64 and float32 copies of `arguments`, omitting any that are not accepted."""
        examples = (copy_arguments(arguments, dtype) for dtype in reversed(FLOAT_TYPES))
        return [example for example in examples if self.accepts_arguments(example)]

    def iterate_resized_examples(self) -> Iterator[Arguments]:
        """Yield the example at each other length and float dtype for which the reference is defined."""
        requires_finite_outputs = self.accepts_arguments(self.arguments) and self._has_finite_outputs(self.arguments)
        for arguments in iterate_resized_arguments(self.arguments, _TEST_LENGTHS):
            if _count_elements(arguments) > _MAX_ELEMENTS:
                continue
            for example in self.cast_to_supported_dtypes(arguments):
                if self._has_finite_outputs(example) or not requires_finite_outputs:
                    yield example

    def _has_finite_outputs(self, arguments: Arguments) -> bool:
        """Return whether the reference's outputs are finite. A sample variance, for example, is NaN at length 1."""
        names = get_argument_names(self.function, len(arguments))
        outputs = _collect_outputs(self.reference, copy_arguments(arguments), names)
        return all(np.isfinite(array).all() for array in outputs.arrays.values() if array.dtype.kind in "fc")


def check_execution(subject: FunctionUnderTest) -> None:
    """Check that the function compiles and runs on the example."""
    subject.function(*copy_arguments(subject.arguments))


def check_reference(subject: FunctionUnderTest) -> CheckOutcome:
    """Check that, on the example, the return values and the writes to arguments match the reference."""
    _compare_with_reference(subject, subject.arguments)
    # An all-zero argument masks an accumulator that is never reset. That may be intended, so it is only a note.
    for index, name in enumerate(get_argument_names(subject.function, len(subject.arguments))):
        arguments = copy_arguments(subject.arguments)
        array = arguments[index]
        if has_float_dtype(array) and array.ndim and not array.any():
            array += 1
            try:
                _compare_with_reference(subject, arguments)
            except CheckFailure:
                return Note(
                    f"The function matches the reference only if {name} is initially zero. Should it reset {name}?"
                )
    return None


def check_float_types(subject: FunctionUnderTest) -> CheckOutcome:
    """Check that the function matches the reference in float64 and in float32."""
    if not any(map(has_float_dtype, subject.arguments)):
        return Skipped("the example has no float array")
    for arguments in subject.cast_to_supported_dtypes(subject.arguments):
        _compare_with_reference(subject, arguments)
    return None


def check_lengths(subject: FunctionUnderTest) -> CheckOutcome:
    """Check that the function matches the reference at the other axis lengths that the reference accepts."""
    examples = list(subject.iterate_resized_examples())
    for arguments in examples:
        _compare_with_reference(subject, arguments)
    return None if examples else Skipped("the reference accepts no other length")


def check_bounds(subject: FunctionUnderTest) -> None:
    """Check that the function does not read or write outside its arrays."""
    for arguments in (subject.arguments, *subject.iterate_resized_examples()):
        with suppress(ArithmeticError, ValueError, AssertionError):  # `check_lengths` reports these
            check_call_bounds(subject.function, arguments)


def check_coverage(subject: FunctionUnderTest) -> CheckOutcome:
    """List the statements of the function that the checks do not execute."""
    calls = [
        functools.partial(run_uncompiled, subject.function, arguments)
        for arguments in (subject.arguments, *subject.iterate_resized_examples())
        if _count_elements(arguments) <= _MAX_UNCOMPILED_ELEMENTS
    ]
    if not calls:
        return Skipped(f"every example has more than {_MAX_UNCOMPILED_ELEMENTS} elements, too many to trace in Python")
    return measure_coverage([subject.function], calls)


FUNCTION_CHECKS: CheckSuite = {
    "runs": check_execution,
    "reference": check_reference,
    "float_types": check_float_types,
    "lengths": check_lengths,
    "bounds": check_bounds,
    "branches": check_coverage,
}


def _compare_with_reference(subject: FunctionUnderTest, arguments: Arguments) -> None:
    """Compare with the reference in float64. Its sensitivity to perturbed inputs sets the rounding tolerance."""
    names = get_argument_names(subject.function, len(arguments))
    try:
        expected_outputs = _collect_outputs(subject.reference, copy_arguments(arguments, np.float64), names)
    except Exception as error:
        raise CheckFailure(f"the reference raised {type(error).__name__}: {error}") from None
    prefix = f"with {format_arguments(arguments)}, "
    try:
        actual_outputs = _collect_outputs(subject.function, copy_arguments(arguments), names)
    except Exception as error:
        error.add_note(prefix)
        raise
    if actual_outputs.arrays.keys() != expected_outputs.arrays.keys():
        raise CheckFailure(
            f"{prefix}the function returns {actual_outputs.result_count} values, "
            f"expected {expected_outputs.result_count} from the reference."
        )

    perturbed_outputs = list(_iterate_perturbed_outputs(subject, arguments, names))
    dtypes = [value.dtype for value in (*arguments, *actual_outputs.arrays.values()) if has_float_dtype(value)]
    eps = max((float(np.finfo(dtype).eps) for dtype in dtypes), default=np.finfo(np.float64).eps)
    for label, expected in expected_outputs.arrays.items():
        actual = actual_outputs.arrays[label]
        if actual.shape != expected.shape:
            raise CheckFailure(
                f"{prefix}{label} has shape {actual.shape}, expected {expected.shape} from the reference."
            )
        perturbed_arrays = [
            arrays[label] for arrays in perturbed_outputs if label in arrays and arrays[label].shape == expected.shape
        ]
        is_close = _compare_arrays(actual, expected, perturbed_arrays, eps)
        if not is_close.all():
            index = np.unravel_index(is_close.argmin(), expected.shape)
            element = f"{label}[{', '.join(map(str, index))}]" if index else label
            raise CheckFailure(
                f"{prefix}{element} is {actual[index]!s}, expected {expected[index]!s} from the reference."
            )


def _compare_arrays(actual: Array, expected: Array, perturbed_arrays: list[Array], eps: float) -> Array:
    """Return a mask of the elements of `actual` that match `expected` up to rounding."""
    is_equal = np.asarray(actual == expected)
    if actual.dtype.kind not in "fc" and expected.dtype.kind not in "fc":
        # In float32, a near tie may legitimately change an integer result such as an argmax.
        is_ill_conditioned = eps > _RELATIVE_PERTURBATION and any(
            (array != expected).any() for array in perturbed_arrays
        )
        return is_equal | is_ill_conditioned
    actual = actual.astype(np.result_type(actual, np.float64))
    expected = expected.astype(np.result_type(expected, np.float64))
    deviations = (np.nan_to_num(np.abs(array - expected), posinf=0).max(initial=0) for array in perturbed_arrays)
    rounding_error = 64 * max(deviations, default=0) * eps / _RELATIVE_PERTURBATION
    tolerance = eps ** (2 / 3) * np.nan_to_num(np.abs(expected), posinf=0) + rounding_error + 1e-37
    return is_equal | (np.abs(actual - expected) <= tolerance) | (np.isnan(actual) & np.isnan(expected))


def _iterate_perturbed_outputs(
    subject: FunctionUnderTest, arguments: Arguments, names: list[str]
) -> Iterator[dict[str, Array]]:
    for seed in range(3):
        perturbed_arguments = copy_arguments(arguments, np.float64)
        for index, argument in enumerate(perturbed_arguments):
            if has_float_dtype(argument) and argument.ndim:
                argument *= 1 + _RELATIVE_PERTURBATION * sample_normal(*argument.shape, seed=3 * index + seed)
        with suppress(Exception):  # the reference may require integer values, or values that sum to 1
            yield _collect_outputs(subject.reference, perturbed_arguments, names).arrays


def _collect_outputs(function: Callable[..., Any], arguments: Arguments, names: list[str]) -> _CallOutputs:
    results = flatten_to_arrays(function(*arguments))
    arrays = _label_arrays("result", results)
    for name, argument in zip(names, arguments, strict=True):
        if isinstance(argument, np.ndarray | tuple | list):
            arrays |= _label_arrays(f"the argument {name}", flatten_to_arrays(argument))
    return _CallOutputs(arrays, len(results))


def _label_arrays(label: str, arrays: list[Array]) -> dict[str, Array]:
    if len(arrays) == 1:
        return {label: arrays[0]}
    return {f"{label} {i}": array for i, array in enumerate(arrays)}


def _has_matching_dtypes(signature: Sequence[Any], arguments: Arguments) -> bool:
    return all(
        getattr(numba_type, "dtype", None) == numba.from_dtype(argument.dtype)
        for numba_type, argument in zip(signature, arguments, strict=True)
        if isinstance(argument, np.ndarray)
    )


def _count_elements(arguments: Arguments) -> int:
    return sum(argument.size for argument in arguments if isinstance(argument, np.ndarray))
