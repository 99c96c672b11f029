"""Types and helpers that the check suites for optimizers, functions and ops have in common."""

import linecache
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from minigrad.arrays import Array
from minigrad.runtime.launch import CompileError


class CheckFailure(Exception):
    """Raised by a check that fails.

    `hint` suggests a cause, and is omitted from the report if another check has identified the root cause. `match` is
    the name of the known update rule that the subject matches.
    """

    def __init__(self, message: str, hint: str = "", match: str | None = None) -> None:
        super().__init__(message, hint, match)
        self.message = message
        self.hint = hint
        self.match = match

    def __str__(self) -> str:
        return f"{self.message} {self.hint}".strip()


class Skipped(NamedTuple):
    """Returned by a check that does not apply to the subject."""

    reason: str


class Note(NamedTuple):
    """Returned by a check that passes with a message for the report."""

    text: str
    match: str | None = None


type CheckOutcome = Skipped | Note | None

# Maps the public name of each check to its function, in execution order.
type CheckSuite = Mapping[str, Callable[[Any], CheckOutcome]]


class Subject:
    """Base class for the optimizer, function or op under test."""

    # Checks whose failure can make other checks fail, in order of priority.
    root_cause_checks: ClassVar[tuple[str, ...]] = ("runs", "bounds")

    name: str
    is_parallel: bool
    precompile_runs_user_code = False  # recording a step calls user code, which may crash or never return

    def precompile_kernels(self) -> None:
        """Compile the kernels without running them, so that forked processes inherit the machine code."""


def has_parallel_kernel(*kernels: Any) -> bool:
    """Return whether any of `kernels` is compiled with `parallel=True`."""
    return any(getattr(kernel, "targetoptions", {}).get("parallel") for kernel in kernels)


def sample_normal(*shape: int, seed: int = 0) -> Array:
    """Return seeded standard normal float64 samples that are exactly representable in float32."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(np.float64)


def flatten_to_arrays(value: Any) -> list[Array]:
    """Return the scalars and arrays in nested tuples and lists, as a flat list of arrays."""
    if isinstance(value, tuple) or (isinstance(value, list) and value and not np.isscalar(value[0])):
        return [array for item in value for array in flatten_to_arrays(item)]
    return [] if value is None else [np.asarray(value)]


def are_arrays_equal(first: Mapping[Any, Array], second: Mapping[Any, Array]) -> bool:
    """Return whether each array in `first` equals the one with the same key in `second`. NaN equals NaN."""
    return all(np.array_equal(array, second[key], equal_nan=array.dtype.kind in "fc") for key, array in first.items())


def format_overrides(overrides: Mapping[str, object]) -> str:
    """Format hyperparameter overrides as a suffix for a message, such as ", with beta=0.5"."""
    return "".join(f", with {name}={value}" for name, value in overrides.items())


def make_compile_failure(error: CompileError) -> CheckFailure:
    """Return a failure with the cause and source line of `error`, without its advice to disable compilation."""
    cause, location = error.args
    message = f"cannot compile this step: {cause}."
    if location is not None:
        filename, line_number = location
        source_line = linecache.getline(filename, line_number).strip()
        message += f'\n  File "{filename}", line {line_number}\n    {source_line}'
    return CheckFailure(message)
