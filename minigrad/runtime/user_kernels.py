"""Validate and launch user-defined kernels.

A replay runs kernels without any checks, so the kernel contract is enforced here. A kernel must write only to its
declared outputs, index within bounds, return None, and read no global that has changed since it was compiled.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import numba
import numpy as np
from numba.types import Array

from minigrad.introspection import iterate_code_objects
from minigrad.runtime import jit
from minigrad.runtime.code_origin import is_library_code, is_minigrad_function
from minigrad.runtime.launch import dereference_argument, get_active_recorder, launch
from minigrad.runtime.references import Binding, iterate_bindings, resolve_lazy_imports

type LaunchHook = Callable[[Any, tuple[Any, ...]], None]

_launch_hook: ContextVar[LaunchHook | None] = ContextVar("launch_hook", default=None)


@contextmanager
def use_launch_hook(hook: LaunchHook) -> Iterator[None]:
    """Call `hook(kernel, arguments)` before every eager launch of a user kernel inside the `with` block.

    `minigrad.testing` uses this to run its checks on copies of the arguments.
    """
    token = _launch_hook.set(hook)
    try:
        yield
    finally:
        _launch_hook.reset(token)


def launch_user_kernel(kernel: Any, arguments: tuple[Any, ...], output_count: int) -> None:
    """Launch `kernel` with bounds checks, and with all but its first `output_count` arguments read-only."""
    if is_minigrad_function(getattr(kernel, "__wrapped__", kernel)):
        return launch(kernel, arguments, output_count)
    get_captured_globals(kernel).check()
    checked_kernel = _enable_bounds_checks(kernel)
    arguments = (*arguments[:output_count], *map(make_read_only, arguments[output_count:]))
    if not jit.DISABLED:
        _compile_and_validate(checked_kernel, arguments, output_count)
    hook = _launch_hook.get()
    if hook is not None and get_active_recorder() is None:
        hook(checked_kernel, arguments)
    launch(checked_kernel, arguments, output_count, error_handler=_make_error_handler(kernel))


def make_read_only(argument: Any) -> Any:
    """Return a read-only view of an array, or any other `argument` unchanged. numba rejects writes to such a view."""
    if isinstance(argument, np.ndarray):
        argument = argument.view()
        argument.flags.writeable = False
    return argument


def _compile_and_validate(kernel: Any, arguments: tuple[Any, ...], output_count: int) -> None:
    """Compile `kernel` immediately, so that an error is raised at the user's call site and not during a replay."""
    signature = tuple(kernel.typeof_pyval(dereference_argument(argument)) for argument in arguments)
    try:
        if signature not in kernel.overloads:
            kernel.compile(signature)
    except Exception as error:
        # If the kernel compiles with writable arrays, the cause was a write to an input. Otherwise this raises.
        kernel.compile(tuple(type_.copy(readonly=False) if isinstance(type_, Array) else type_ for type_ in signature))
        raise ValueError(
            f"the kernel {kernel.__name__} may write only to its first {output_count} arguments, "
            "but it writes to a read-only input"
        ) from error
    if kernel.overloads[signature].signature.return_type != numba.none:
        raise ValueError(f"the kernel {kernel.__name__} returns a value instead of writing to its arguments")


@functools.cache
def _enable_bounds_checks(kernel: Any) -> Any:
    """Return `kernel` with bounds checks enabled, unless it sets `boundscheck` explicitly."""
    kernel = jit.as_kernel(kernel)
    if jit.DISABLED or kernel.targetoptions.get("boundscheck") is not None:
        return kernel
    return jit.clone_kernel(kernel, boundscheck=True)


@functools.cache
def _make_error_handler(kernel: Any) -> Callable[..., None]:
    """Return a handler that adds the kernel name and the array shapes to numba's out-of-bounds error."""

    def raise_index_error(*arguments: Any) -> None:
        error = sys.exception()
        # numba has no exception subclass for a failed bounds check, and a kernel may raise its own IndexError.
        if isinstance(error, IndexError) and "out of bounds" in str(error):
            shapes = ", ".join(str(argument.shape) for argument in arguments if isinstance(argument, np.ndarray))
            raise IndexError(f"index out of bounds in kernel {kernel.__name__}; array shapes are {shapes}") from None

    return raise_index_error


class CapturedGlobals:
    """A snapshot of the globals and closure variables that user-defined `functions` and their callees read.

    numba compiles these values into the machine code as constants, and ignores later assignments.
    """

    def __init__(self, *functions: Any) -> None:
        for function in functions:
            resolve_lazy_imports(function)
        self._snapshots: list[tuple[str, Callable[[], Any], Any]] = []
        if jit.DISABLED:
            return
        visited: set[Any] = set()
        for function in functions:
            for description, get_value in _iterate_captured_bindings(function, visited):
                self._snapshots.append((description, get_value, _to_comparable(get_value())))

    def check(self) -> None:
        """Raise RuntimeError if a captured value has changed. During a recording, also check before every replay."""
        if not self._snapshots:
            return
        if (recorder := get_active_recorder()) is not None:
            recorder.add_replay_check(self.check)
        for description, get_value, captured_value in self._snapshots:
            current_value = _to_comparable(get_value())
            if current_value is not captured_value and current_value != captured_value:
                raise RuntimeError(
                    f"{description} has changed since numba compiled it as a constant, so the old value would be used. "
                    "Pass it as an op option or an optimizer hyperparameter, or redefine the op or optimizer."
                )


@functools.cache
def get_captured_globals(*functions: Any) -> CapturedGlobals:
    """Return the snapshot that was taken at the first call with these `functions`."""
    return CapturedGlobals(*functions)


def _iterate_captured_bindings(function: Any, visited: set[Any]) -> Iterator[Binding]:
    """Yield the non-local data that `function` and its callees read, named as in the error message."""
    function = getattr(function, "py_func", function)
    if not inspect.isfunction(function) or function in visited or is_library_code(function.__code__):
        return
    visited.add(function)
    # Use the opcodes, so that the attribute in `w.size` is not mistaken for an unrelated global named `size`.
    global_names = set()
    attribute_names = set()
    for code in iterate_code_objects(function.__code__):
        for instruction in dis.get_instructions(code):
            if instruction.opname == "LOAD_GLOBAL":
                global_names.add(instruction.argval)
            elif instruction.opname == "LOAD_ATTR":
                attribute_names.add(instruction.argval)
    for name, get_value in iterate_bindings(function, global_names, attribute_names, lambda module: module is np):
        value = get_value()
        if callable(value):
            yield from _iterate_captured_bindings(value, visited)
        elif not isinstance(value, ModuleType):
            yield Binding(f"{name}, which {function.__qualname__} reads,", get_value)


def _to_comparable(value: Any) -> Any:
    """Convert `value` so that `!=` compares array contents and treats NaN as equal to itself."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes()
    if isinstance(value, tuple):
        return tuple(map(_to_comparable, value))
    return value.hex() if isinstance(value, float) else value
