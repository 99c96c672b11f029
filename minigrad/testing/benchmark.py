"""Benchmarks of a kernel's time per element, against its NumPy reference and the memory bandwidth limit."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minigrad import optim
from minigrad.arrays import Array, aligned_full
from minigrad.display.formatting import escape_unprintable, format_number
from minigrad.display.sections import Displayable, Section
from minigrad.runtime import jit
from minigrad.runtime.launch import Call, CompileError
from minigrad.runtime.program import Program
from minigrad.testing.base import CheckFailure, Subject, sample_normal
from minigrad.testing.example_arguments import (
    Arguments,
    copy_arguments,
    get_axis_lengths,
    has_float_dtype,
    resize_arguments,
)
from minigrad.testing.function_checks import FunctionUnderTest
from minigrad.testing.isolation import IsolatedRunner
from minigrad.testing.machine_code import CodeAnalysis, analyze_kernel
from minigrad.testing.optimizer_harness import Reference, RuleUnderTest, Trial
from minigrad.validation import check_integer

DEFAULT_SIZES = (1_000, 30_000, 1_000_000, 10_000_000)  # from L1 cache to main memory
IN_CACHE_SIZE = 30_000
_MAX_SIZE = 10**8
_SECONDS_PER_ROUND = 0.003
_ROUND_COUNT = 5
_MAX_REPEAT_COUNT = 5000

type Workload = Callable[[int], Any]  # takes a repeat count
type Timer = Callable[[int], Any]  # takes a repeat count, and returns the elapsed seconds
type Measurement = tuple[CodeAnalysis, list[Timing]]


class Timing(NamedTuple):
    """The times at one array size, in nanoseconds per element.

    Attributes:
        size: The number of elements.
        kernel: The time of the kernel.
        reference: The time of the NumPy reference, or None if there is no reference.
        memory: The time to read and write the kernel's arrays at `gigabytes_per_second`.
        gigabytes_per_second: The memory bandwidth of `a += b` at this size, measured in the same run.
    """

    size: int
    kernel: float
    reference: float | None
    memory: float
    gigabytes_per_second: float


@dataclass(repr=False)
class KernelSpeed(Displayable):
    """The timings of a kernel and the properties of its machine code. It prints as a table.

    Attributes:
        name: The name of the optimizer or function.
        timings: For each `size`, the nanoseconds per element of the `kernel`, of the `reference`, and of the `memory`
            transfers alone.
        compile_seconds: The compile time, which `timings` excludes.
        vectorised: Whether at least one arithmetic loop uses SIMD instructions. None if there is no single kernel to
            analyze, as for a shaped rule.
        widens: Whether the kernel converts float32 to float64, which halves the elements per instruction.
        allocates: Whether the kernel allocates arrays.
        hints: A suggested fix for each of these performance problems.
        dtype: The name of the float dtype that was timed, or an empty string if no argument has one.
    """

    name: str
    timings: list[Timing]
    compile_seconds: float
    vectorised: bool | None
    widens: bool
    allocates: bool
    hints: list[str]
    dtype: str

    @property
    def in_cache_timing(self) -> Timing:
        """The timing at the size nearest 30,000, which fits in a CPU cache, so that the kernel is compute-bound."""
        return min(self.timings, key=lambda timing: abs(timing.size - IN_CACHE_SIZE))

    @property
    def ns_per_element(self) -> float:
        """The kernel's nanoseconds per element at the size nearest 30,000."""
        return self.in_cache_timing.kernel

    def build_sections(self) -> Iterator[Section]:
        """Yield the table of timings for display."""
        header = ("Elements", "Kernel", "NumPy reference", "Memory only", "at GB/s")
        rows = [
            (f"{size:,}", *("" if value is None else format_number(value, 3) for value in values))
            for size, *values in self.timings
        ]
        analysis = " ".join(self.hints)
        if not analysis and self.vectorised:
            analysis = "The kernel is vectorized, and has none of the common performance problems."
        title = " ".join(f"{escape_unprintable(self.name)}: nanoseconds per {self.dtype} element".split())
        yield Section(title, f"Compilation took {self.compile_seconds:.2f} s. {analysis}", header, rows)


def bench_kernel(
    optimizer_class: type[optim.Optimizer],
    reference: Reference | None = None,
    *,
    sizes: Sequence[int] | None = None,
    **hyperparameters: Any,
) -> KernelSpeed:
    """Time an optimizer's kernel on one core in float32, and analyze its LLVM IR. Run it on an idle machine.

    The kernel is recompiled for the analysis, bypassing numba's cache. A shaped rule has no single kernel, so its
    compiled step is timed on square matrices.

    Args:
        optimizer_class: An optimizer class, as for `check_kernel`.
        reference: A NumPy reference to time too, as for `check_kernel`. A built-in rule has a default.
        sizes: The element counts to time, each from 1 to 100 million. The default is 1,000, 30,000, 1 million and 10
            million, or the first two of those for a rule with no kernel.
        **hyperparameters: Arguments for the optimizer's constructor.

    Returns:
        The timings and the analysis.

    Raises:
        TypeError: If `optimizer_class` is not an optimizer class, or `reference` is not callable.
        ValueError: If `sizes` or a hyperparameter is invalid.
        RuntimeError: If the kernel raises, crashes or times out, or `NUMBA_DISABLE_JIT` is set.
    """
    return benchmark_rule(RuleUnderTest.from_rule(optimizer_class, reference, hyperparameters), sizes)


def bench_function(
    function: Callable[..., Any], reference: Callable[..., Any], *arguments: Any, sizes: Sequence[int] | None = None
) -> KernelSpeed:
    """Time an `@njit` function and its NumPy reference, and analyze the function's LLVM IR.

    Times are per element of the largest array, and include about a microsecond for each call from Python.

    Args:
        function: The function to time.
        reference: A NumPy function with the same arguments.
        *arguments: Example arguments. They are copied, and never modified.
        sizes: Lengths for the longest axis, each from 1 to 100 million. By default only the example is timed.

    Returns:
        The timings and the analysis.

    Raises:
        TypeError: If `function` or `reference` is not a function.
        ValueError: If `sizes` is invalid, or is passed when `arguments` has no array.
        RuntimeError: If the function raises, crashes or times out, or `NUMBA_DISABLE_JIT` is set.
    """
    subject = FunctionUnderTest(function, reference, arguments)
    lengths = [] if sizes is None else _validate_sizes(sizes)
    if lengths and not get_axis_lengths(arguments):
        raise ValueError("sizes requires at least one array in arguments")
    dtype = next((argument.dtype.name for argument in arguments if has_float_dtype(argument)), "")
    return _run_benchmark(subject, functools.partial(_measure_function, lengths), dtype)


def benchmark_rule(subject: RuleUnderTest, sizes: Sequence[int] | None) -> KernelSpeed:
    """Benchmark `subject` at `sizes`, or at the default sizes if that is None."""
    if sizes is None:
        # The cost of a matrix rule is superlinear in its size, so the large sizes would take minutes.
        sizes = DEFAULT_SIZES if subject.kernel else DEFAULT_SIZES[:2]
    return _run_benchmark(subject, functools.partial(_measure_rule, _validate_sizes(sizes)), "float32")


def _validate_sizes(sizes: Sequence[int]) -> list[int]:
    sizes = [check_integer("each of sizes", size, 1) for size in sizes]
    if not sizes or max(sizes) > _MAX_SIZE:
        raise ValueError(f"sizes must list one or more sizes of up to {_MAX_SIZE:,}, got {sizes}")
    return sizes


def _run_benchmark(subject: Subject, measure_subject: Callable[[Any], Measurement], dtype: str) -> KernelSpeed:
    if jit.DISABLED:
        raise RuntimeError("there is no machine code to time while NUMBA_DISABLE_JIT is set")
    try:
        with IsolatedRunner() as runner:
            analysis, timings = runner.run_job(measure_subject, subject)
    except CheckFailure as failure:
        raise RuntimeError(f"cannot time {subject.name}: {failure}") from None
    return KernelSpeed(
        name=subject.name,
        timings=timings,
        compile_seconds=analysis.compile_seconds,
        vectorised=analysis.is_vectorized,
        widens=analysis.widens_floats,
        allocates=analysis.allocates_memory,
        hints=analysis.hints,
        dtype=dtype,
    )


def _measure_rule(sizes: Sequence[int], subject: RuleUnderTest) -> Measurement:
    trial = subject.create_trial(sample_normal(2, 2), np.float32)
    if subject.kernel is not None:
        analysis = analyze_kernel(subject.kernel, trial.get_kernel_arguments())
    else:
        compile_seconds = _time_workload(lambda _: _make_step_workload(subject, trial)(1), 1)
        analysis = CodeAnalysis(compile_seconds, None, False, False, [])
    return analysis, [_time_rule(subject, size) for size in sizes]


def _measure_function(lengths: Sequence[int], subject: FunctionUnderTest) -> Measurement:
    arguments = subject.arguments
    examples = [resize_arguments(arguments, get_axis_lengths(arguments)[0], length) for length in lengths]
    returns_value = subject.function(*copy_arguments(arguments)) is not None
    analysis = CodeAnalysis(0.0, None, False, False, [])
    if hasattr(subject.function, "py_func"):
        analysis = analyze_kernel(subject.function, arguments, returns_value)
    return analysis, [_time_function(subject, example) for example in examples or [arguments]]


def _time_rule(subject: RuleUnderTest, requested_size: int) -> Timing:
    shape = (requested_size,) if subject.kernel else (math.isqrt(requested_size),) * 2
    size = math.prod(shape)
    rng = np.random.default_rng(0)
    trial = subject.create_trial(rng.standard_normal(shape, np.float32), np.float32)
    trial.run_steps([rng.standard_normal(size, np.float32)] * 2)
    trial.t = 10  # after any initialization steps
    w, g, *state_and_hyperparameters, t = trial.get_kernel_arguments()
    workloads = [_make_step_workload(subject, trial)]
    reference = subject.reference
    if reference is not None:
        g = trial.make_gradient_function() if trial.optimizer.needs_closure else g
        workloads.append(
            lambda step_count: [reference(w, g, *state_and_hyperparameters, t + step) for step in range(step_count)]
        )
    timers = [functools.partial(_time_workload, workload) for workload in workloads]
    # `w` and each state array are read and written, and `g` is read.
    byte_count = 2 * sum(array.nbytes for array in (w, *trial.get_state().values())) + w.nbytes
    return _measure_timing(size, timers, byte_count)


def _make_step_workload(subject: RuleUnderTest, trial: Trial) -> Workload:
    """Return a workload that calls the kernel, or else the compiled step, or else the eager step."""
    if subject.kernel is not None:
        program = Program([Call(subject.kernel, tuple(trial.get_kernel_arguments()))])
        return lambda step_count: program.run_with_threads(1, step_count)
    compiled_step = trial.compile_step()
    gradient = trial.g.flatten()
    try:
        compiled_step.scan(np.empty(0))
    except CompileError, TypeError:
        return lambda step_count: trial.run_steps([gradient] * step_count)
    return lambda step_count: compiled_step.scan(np.empty(step_count))


def _time_function(subject: FunctionUnderTest, arguments: Arguments) -> Timing:
    """Time the function and its reference on `arguments`.

    A function that modifies its arguments gets new copies for each call, or a sort would receive sorted input.
    """
    arguments_after_call = copy_arguments(arguments)
    subject.function(*arguments_after_call)
    arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]
    written_byte_count = sum(
        original.nbytes
        for original, result in zip(arguments, arguments_after_call, strict=True)
        if isinstance(original, np.ndarray) and original.tobytes() != result.tobytes()
    )

    def time_calls(function: Callable[..., Any], repeat_count: int) -> float:
        if written_byte_count and repeat_count > 1:
            return sum(time_calls(function, 1) for _ in range(repeat_count))
        call_arguments = copy_arguments(arguments) if written_byte_count else arguments_after_call
        start_time = time.perf_counter()
        for _ in range(repeat_count):
            function(*call_arguments)
        return time.perf_counter() - start_time

    size = max([1, *(array.size for array in arrays)])
    timers = [functools.partial(time_calls, function) for function in (subject.function, subject.reference)]
    return _measure_timing(size, timers, written_byte_count + sum(array.nbytes for array in arrays))


def _measure_timing(size: int, timers: Sequence[Timer], byte_count: int) -> Timing:
    """Run `timers`, for the kernel and optionally the reference, together with a memory bandwidth benchmark."""
    bandwidth_program = Program([Call(_add_in_place, tuple(aligned_full((size,), 1, np.float32) for _ in range(2)))])
    min_times = _measure_min_times([functools.partial(bandwidth_program.run_with_threads, 1), *timers])
    add_ns, kernel_ns, *reference_ns = (seconds / size * 1e9 for seconds in min_times)
    bandwidth = 3 * 4 / add_ns  # `_add_in_place` reads two float32 values per element, and writes one
    return Timing(size, kernel_ns, reference_ns[0] if reference_ns else None, byte_count / size / bandwidth, bandwidth)


def _time_workload(workload: Workload, repeat_count: int) -> float:
    start_time = time.perf_counter()
    workload(repeat_count)
    return time.perf_counter() - start_time


def _measure_min_times(timers: Sequence[Timer]) -> list[float]:
    """Return each timer's minimum seconds per repeat. They are interleaved, so system load affects all equally."""
    estimates = [min(timer(1), timer(1)) for timer in timers]
    repeat_counts = [max(1, min(round(_SECONDS_PER_ROUND / seconds), _MAX_REPEAT_COUNT)) for seconds in estimates]
    round_count = _ROUND_COUNT if max(estimates) < 10 * _SECONDS_PER_ROUND else 1
    samples = [
        [timer(repeat_count) / repeat_count for timer, repeat_count in zip(timers, repeat_counts, strict=True)]
        for _ in range(round_count)
    ]
    return np.min(samples, axis=0).tolist()


@jit.kernel
def _add_in_place(destination: Array, source: Array) -> None:
    for i in range(destination.size):
        destination[i] += source[i]
