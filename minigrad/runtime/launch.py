"""Kernel launches, which either run immediately or are recorded for replay.

Ops allocate their outputs with `allocate_buffer` and compute them with `launch`. Inside `record_launches()` no kernel
runs: each call is appended to a list, with the arrays that it reads and writes. A compiled function replays that list,
so it runs the same kernels as the eager function.
"""

import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import DTypeLike

from minigrad.arrays import Array, Shape, aligned_empty, get_base_id
from minigrad.runtime.code_origin import is_library_frame

if TYPE_CHECKING:
    from minigrad.autograd.tensor import Tensor
    from minigrad.optim.param_groups import ParamGroup

type SourceLine = tuple[str, int]  # file name and line number
# Maps a call's arguments and a thread count to the arguments of partitions that may run concurrently.
type Partitioner = Callable[[tuple[Any, ...], int], list[tuple[Any, ...]]]


class CompileError(ValueError):
    """Raised when a function cannot be compiled, because a replay would differ from its Python code.

    The message gives the cause and the line of user code.
    """

    def __init__(self, cause: str, line: SourceLine | None = None) -> None:
        super().__init__(cause, line or find_user_line())
        recorder = _active_recorder.get()
        if recorder is not None and recorder.error is None:
            recorder.error = self  # the recording fails even if user code catches this exception

    def __str__(self) -> str:
        cause, line = self.args
        location = ""
        if line is not None:
            file_name, line_number = line
            source = linecache.getline(file_name, line_number).strip()
            location = f'\n  File "{file_name}", line {line_number}\n    {source}'
        return (
            f"cannot compile this step: {cause}.{location}\nIt runs without mg.compile, or in fit with compile=False."
        )


def find_user_line() -> SourceLine | None:
    """Return the location of the innermost stack frame that runs user code, or None if there is none."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and is_library_frame(frame):
        frame = frame.f_back
    return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)


class Call(NamedTuple):
    """One recorded kernel launch."""

    kernel: Callable[..., None]
    arguments: tuple[Any, ...]
    writes: int = 1  # the number of leading arguments that the kernel writes; it only reads the others
    partitioner: Partitioner | None = None
    cost: int = 0  # estimated run time, in multiplications
    # For a kernel that validates its input: called with the same arguments after a failure, to raise a detailed error.
    error_handler: Callable[..., None] | None = None
    recorded_index: int = -1  # index in the recording, before any optimization pass
    in_python: bool = False  # the replay calls `kernel` in Python if the last argument, a condition, is true

    @property
    def may_raise(self) -> bool:
        """Whether the call can raise an exception during a replay."""
        return self.error_handler is not None or self.in_python

    def partition_arguments(self, thread_count: int) -> list[tuple[Any, ...]]:
        """Return the arguments of each thread's partition of this call."""
        if self.partitioner is None or thread_count == 1:
            return [self.arguments]
        return self.partitioner(self.arguments, thread_count)


@dataclass(eq=False)
class ScalarRef:
    """A scalar argument that changes between replays. The kernel receives the current value of a one-element array."""

    array: Array


def dereference_argument(argument: Any) -> Any:
    """Return the value that a kernel receives for `argument`."""
    return argument.array.flat[0] if isinstance(argument, ScalarRef) else argument


def call_in_python(call: Call) -> None:
    """Run a recorded call from Python, outside the native replay loop."""
    arguments = call.arguments[:-1] if call.in_python else call.arguments
    values = [argument.array.item() if isinstance(argument, ScalarRef) else argument for argument in arguments]
    if call.kernel(*values) is not None:
        raise TypeError(f"{call.kernel.__name__} returns a value instead of writing to its arguments")


@dataclass(eq=False)
class StepCounter:
    """A mutable step count. During a recording, `Recorder.advance_counter` increments it, so it is not frozen."""

    value: int = 0


class Recorder(Protocol):
    """The interface through which kernels, tensors and optimizers report to the compiler during a recording."""

    calls: list[Call]
    error: CompileError | None

    def add_call(self, call: Call) -> None:
        """Append a kernel launch to the recording."""

    def allocate_buffer(self, shape: Shape, dtype: DTypeLike) -> Array:
        """Return an uninitialized array that belongs to the recording."""

    def capture_tensor(self, tensor: Tensor) -> object:
        """Register a tensor that the function reads or writes."""

    def mark_intermediate(self, tensor: Tensor) -> None:
        """Register a tensor as created by the function, whichever memory it refers to."""

    def read_grad(self, tensor: Tensor) -> Any:
        """Return a tracer for `tensor.grad`, or None."""

    def assign_grad(self, tensor: Tensor, value: Any) -> Array | None:
        """Record an assignment to `tensor.grad`, and return the array to store."""

    def make_array_tracer(self, array: Array, /) -> Any:
        """Return a tracer that user code can use like the NumPy array `array`."""

    def make_scalar_tracer(self, array: Array, /) -> Any:
        """Return a tracer that user code can use like the Python number in the 0-d `array`."""

    def advance_counter(self, counter: StepCounter, /) -> ScalarRef:
        """Record an increment of `counter`, and return a reference to the incremented value."""

    def get_lr_buffer(self, group: ParamGroup) -> Array:
        """Return the 0-d array that will hold the learning rate of the next step of `group`."""

    def assign_lr(self, group: ParamGroup, lr: Array, /) -> None:
        """Record an assignment to the learning rate of `group`."""

    def add_guards(self, value: Any, /) -> None:
        """Guard the Python state that is reachable from `value`."""

    def add_replay_check(self, check: Callable[[], None], /) -> None:
        """Register a function to call before each replay."""


class CallRecorder:
    """Collects kernel launches and their buffers. The compiler's subclass implements the rest of `Recorder`."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.buffers: dict[int, Array] = {}  # keyed by the id of the base array
        self.error: CompileError | None = None

    def add_call(self, call: Call) -> None:
        """Append a kernel launch to `calls`."""
        self.calls.append(call)

    def allocate_buffer(self, shape: Shape, dtype: DTypeLike) -> Array:
        """Return an uninitialized, aligned array, and register it in `buffers`."""
        array = aligned_empty(shape, dtype)
        self.buffers[get_base_id(array)] = array
        return array


_active_recorder: ContextVar[Recorder | None] = ContextVar("active_recorder", default=None)
reference_mode_enabled = ContextVar("reference_mode_enabled", default=False)

# Bound methods, because every eager op calls them and a Python wrapper would double their cost.
get_active_recorder: Callable[[], Recorder | None] = _active_recorder.get
is_reference_mode: Callable[[], bool] = reference_mode_enabled.get


def launch(
    kernel: Callable[..., None],
    arguments: tuple[Any, ...],
    writes: int = 1,
    partitioner: Partitioner | None = None,
    cost: int = 0,
    error_handler: Callable[..., None] | None = None,
) -> None:
    """Call `kernel(*arguments)`, or record the call if a recording is active. `Call` describes the parameters."""
    recorder = _active_recorder.get()
    if recorder is not None:
        recorder.add_call(Call(kernel, arguments, writes, partitioner, cost, error_handler, len(recorder.calls)))
        return
    try:
        kernel(*arguments)
    except ValueError, IndexError:
        if error_handler is not None:
            error_handler(*arguments)
        raise


def allocate_buffer(shape: Shape, dtype: DTypeLike) -> Array:
    """Return an uninitialized array for a kernel's output."""
    recorder = _active_recorder.get()
    return np.empty(shape, dtype) if recorder is None else recorder.allocate_buffer(shape, dtype)


def raise_if_recording(cause: str) -> None:
    """Raise `CompileError(cause)` if a recording is active."""
    if _active_recorder.get() is not None:
        raise CompileError(cause)


@contextmanager
def record_launches(recorder: CallRecorder) -> Iterator[list[Call]]:
    """Record every launch in the block instead of running it, and yield the list of calls.

    A bare `CallRecorder` supports only code that launches kernels on arrays. Reference mode is off in the block,
    because it launches no kernels.
    """
    with _active_recorder.set(cast(Recorder, recorder)), reference_mode_enabled.set(False):
        yield recorder.calls
