"""`mg.compile`, and the callable that it returns."""

import copy
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Self, overload

import numpy as np

from minigrad.autograd.hooks import is_dry_run, op_hooks, step_hooks
from minigrad.compiler.arguments import Arguments, TreeStructure
from minigrad.compiler.cache import RecordingCache
from minigrad.compiler.dry_run import collect_output_arrays, perform_dry_run
from minigrad.compiler.eager import run_eager_step, stack_results
from minigrad.compiler.listing import Listing, build_listing
from minigrad.compiler.recording import Recording
from minigrad.interrupts import InterruptGuard
from minigrad.runtime.launch import is_reference_mode, raise_if_recording


def compile[**P, R](function: Callable[P, R]) -> CompiledFunction[P, R]:
    """Compile a function of tensors, so that its kernels run with no Python code between them.

    The first call records the function: its Python code runs, and each kernel call is stored. Every call then replays
    that recording. The result and the side effects equal those of the eager function, up to rounding. Side effects
    include weights, `.grad`, optimizer state and learning rates, running statistics, training modes, in-place updates
    and random streams. Other Python code, such as `print`, runs only during recording. Inside
    `mg.reference_mode()`, calls and scans run eagerly.

    Arguments may be nested in tuples, lists, dicts and frozendicts:

    - A tensor, or an array of floats, integers or booleans, is passed as a tensor. One that represents an array keeps
      NumPy's dtypes, views and in-place updates. A new value with the same shape and dtype reuses the recording.
    - A float is passed as a zero-dimensional tensor. A new value reuses the recording, unless Python needs the value,
      as in `if beta > 0`.
    - Any other object, including an integer or a `Parameter`, is passed unchanged, and each value has its own
      recording. So pass a step number as `float(t)`.

    Results are tensors or None, nested in the same ways. A returned number or array becomes a tensor. A later call
    never overwrites a result. The tape does not cross the function's boundary, so compute gradients inside it.

    New weights, new values in an array that an op reads, and a new learning rate need no new recording. A change to
    another hyperparameter, a module's attribute or mode, `requires_grad`, or a global or closure variable that the
    function reads causes one. The 16 most recently used recordings are kept. Changes to files, the environment,
    iterators and other libraries' objects are not detected. As a safeguard, a recording is compared with a new one
    at its 256th call, at its 32,768th, and at each doubling after that.

    Args:
        function: The function, method or other callable to compile.

    Returns:
        A `CompiledFunction` with the signature of `function`. Calling it raises `mg.CompileError` if a replay could
        not reproduce the function: for example if it branches on a tensor's value, passes a tensor to NumPy, samples
        from NumPy or `random`, modifies a Python variable or container, or builds a layer or an optimizer.

    Raises:
        TypeError: If `function` is not callable.
    """
    if not callable(function):
        raise TypeError(f"mg.compile requires a function or other callable, got {function!r}")
    return CompiledFunction(function)


class CompiledFunction[**P, R]:
    """A function that replays recordings of its kernel calls. Create one with `mg.compile`.

    It can be used as a method, and called from several threads, which run one at a time. A copy or an unpickled
    instance starts without recordings.
    """

    def __init__(self, function: Callable[P, R], guard_roots: Sequence[Any] | None = ()) -> None:
        """Wrap `function`.

        Args:
            function: The callable to compile.
            guard_roots: Objects that `function` reads in ways that the dependency scan cannot find. None disables
                guards, which is valid only if the recording depends on nothing but the arguments' shapes and dtypes.
        """
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._recording_cache = RecordingCache(function, guard_roots)
        self._lock = threading.RLock()  # a recording's buffers serve one call at a time

    @property
    def recordings(self) -> int:
        """The number of recordings made so far, excluding those that only verify another one.

        Recording takes as long as several hundred calls. If this keeps growing, pass what changes as an argument.
        """
        return self._recording_cache.recording_count

    @recordings.setter
    def recordings(self, count: int) -> None:
        self._recording_cache.recording_count = count

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run one step, recording it first if no cached recording is valid.

        An invalid index or label stops the step where the eager function would stop, with the same error.

        Raises:
            CompileError: If a replay could not reproduce the function.
        """
        # Inside another compiled step or its dry run, or under `detect_nan`, every op must be observable. Reference
        # mode has no kernels to record.
        if op_hooks.get() or is_dry_run.get() or is_reference_mode():
            arguments = Arguments(args, kwargs, is_scan=False)
            return self.call_eagerly(arguments, arguments.leaves)
        active_hooks = step_hooks.get()
        if not active_hooks:
            with self._lock:
                return self._recording_cache.run_call(args, kwargs)
        due_hooks = [hook for hook in active_hooks if not hook.count_skippable_calls(self)]
        with self._lock:
            if due_hooks:
                arguments = Arguments(args, kwargs, is_scan=False)
                entry = self._recording_cache.resolve_entry(arguments)
                perform_dry_run(self, entry.replay, arguments, 0, due_hooks)
            result = self._recording_cache.run_call(args, kwargs)
        for hook in active_hooks:
            hook.on_compiled_calls(self, collect_output_arrays(result), 1)
        return result

    def scan(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run one step for each index along the first axis of the array and tensor arguments.

        If a step raises, the effects of the earlier steps remain. Ctrl-C stops a scan between two steps, within about
        50 ms.

        Args:
            *args: The function's arguments. Each array or tensor has shape `(steps, ...)`, and step i receives its
                slice i. Any other argument, including a `Parameter`, is passed to every step.
            **kwargs: Keyword arguments, treated in the same way.

        Returns:
            The function's return value, with the tensors of all steps stacked along a new first axis.

        Raises:
            ValueError: If there is no array or tensor argument, if their first axes differ in length, or if the
                steps' outputs differ in structure, shape or dtype.
            CompileError: If a replay could not reproduce the function.
        """
        arguments = Arguments(args, kwargs, is_scan=True)
        step_count = arguments.count_steps()
        if step_count and (op_hooks.get() or is_dry_run.get() or is_reference_mode()):
            results = [self.call_eagerly(arguments, arguments.get_step_leaves(step)) for step in range(step_count)]
            return stack_results(results)
        active_hooks = step_hooks.get()
        with self._lock, InterruptGuard() as interrupts:
            entry = self._recording_cache.resolve_entry(arguments)
            first_recording = entry.replay.recording
            stacked_outputs = [
                np.empty((step_count, *output.array.shape), output.array.dtype)
                for output in first_recording.outputs
                if output is not None
            ]
            step = 0
            while step < step_count:
                if step and not entry.replay.can_run_in_chunks:
                    entry = self._recording_cache.resolve_entry(arguments, step)
                    _check_stackable(first_recording, entry.replay.recording, step)
                skip_counts = {hook: hook.count_skippable_calls(self) for hook in active_hooks}
                chunk_size = max(1, min(step_count - step, entry.executor.compute_chunk_size(), *skip_counts.values()))
                interrupts.enter_critical_section()
                due_hooks = [hook for hook in active_hooks if not skip_counts[hook]]
                if due_hooks:
                    perform_dry_run(self, entry.replay, arguments, step, due_hooks)
                chunk_outputs = entry.executor.run_chunk(arguments.leaves, step, chunk_size)
                for stacked_output, chunk_output in zip(stacked_outputs, chunk_outputs, strict=True):
                    stacked_output[step : step + chunk_size] = chunk_output
                for hook in active_hooks:
                    hook.on_compiled_calls(self, chunk_outputs, chunk_size)
                interrupts.exit_critical_section()
                step += chunk_size
            return entry.replay.recording.build_return_value(stacked_outputs)

    def program(self, *args: P.args, **kwargs: P.kwargs) -> Listing:
        """List the kernel calls of one step, before and after optimization, with the time that each takes.

        The step is repeated on one thread for 0.4 s, each time from the same state, while another thread samples
        which call is running. So the percentages vary by about one point. Afterward the weights, gradients, optimizer
        state and random streams are unchanged, but a function passed to `mg.launch_numpy` has been called.

        Args:
            *args: The function's arguments for one step.
            **kwargs: Its keyword arguments.

        Returns:
            A `Listing`, which prints as two tables.

        Raises:
            CompileError: If a replay could not reproduce the function, or if another step is being recorded.
        """
        raise_if_recording("it calls .program() on a compiled function")
        arguments = Arguments(args, kwargs, is_scan=False)
        with self._lock:
            return build_listing(self._recording_cache.resolve_entry(arguments).replay, arguments)

    def call_eagerly(self, arguments: Arguments, leaves: list[Any]) -> R:
        """Run the function's Python code on `leaves`, nested as in `arguments`. This is internal to the compiler."""
        return run_eager_step(self._function, arguments, leaves)

    @overload
    def __get__(self, instance: None, instance_type: type | None = None) -> Self: ...

    @overload
    def __get__[T, **Q](
        self: CompiledFunction[Concatenate[T, Q], R], instance: T, instance_type: type | None = None
    ) -> CompiledMethod[Q, R]: ...

    def __get__(self, instance: Any, instance_type: type | None = None) -> Any:
        return self if instance is None else CompiledMethod(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledFunction[P, R]:
        return CompiledFunction(copy.deepcopy(self._function, memo))

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        is_module_attribute = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_module_attribute else (CompiledFunction, (self._function,))

    def __repr__(self) -> str:
        return f"mg.compile({self._function!r})"


class CompiledMethod[**P, R](functools.partial[R]):
    """A `CompiledFunction` that is bound to an instance."""

    if TYPE_CHECKING:  # an override at run time would add a Python frame to every call

        @property
        def func(self) -> CompiledFunction[..., R]: ...

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def scan(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call `CompiledFunction.scan` with the instance as the first argument."""
        return self.func.scan(*self.args, *args, **kwargs)

    def program(self, *args: P.args, **kwargs: P.kwargs) -> Listing:
        """Call `CompiledFunction.program` with the instance as the first argument."""
        return self.func.program(*self.args, *args, **kwargs)


def _check_stackable(first_recording: Recording, recording: Recording, step: int) -> None:
    """Raise ValueError if the outputs of `recording`, which runs scan step `step`, differ from those of step 0."""
    expected_structure, expected_types = _get_output_signature(first_recording)
    actual_structure, actual_types = _get_output_signature(recording)
    if (actual_structure, actual_types) != (expected_structure, expected_types):
        raise ValueError(
            "scan outputs must have the same structure, shapes and dtypes at every step: "
            f"step 0 returned {expected_types}, step {step} returned {actual_types}"
        )


def _get_output_signature(recording: Recording) -> tuple[TreeStructure, list[Any]]:
    types = [None if output is None else (output.array.shape, output.array.dtype) for output in recording.outputs]
    return recording.output_structure, types
