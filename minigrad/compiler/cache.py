"""The recordings of one compiled function: finding the one that is valid for a call, or making a new one."""

import collections
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from minigrad.arrays import get_base_id
from minigrad.autograd.grad_mode import functional_inplace, is_grad_enabled, local_training_flags
from minigrad.autograd.tensor import Tensor
from minigrad.compiler.arguments import ArgumentKey, Arguments, InputSpec, TreeStructure
from minigrad.compiler.eager import run_eager_step
from minigrad.compiler.executor import Executor
from minigrad.compiler.fast_path import MISS, FastPath, build_fast_path
from minigrad.compiler.guards import compute_digest
from minigrad.compiler.recording import Recording, RecordingRequest, find_error_line, find_first_difference
from minigrad.compiler.replay import Replay
from minigrad.compiler.tracers import ConcretizationRequired
from minigrad.runtime.launch import CompileError

MAX_RECORDINGS = 16
# A recording is verified against a new one at these call counts, and then at each doubling. The intervals are long
# because recording takes as long as about a hundred calls.
FIRST_VERIFICATION_CALL = 256
SECOND_VERIFICATION_CALL = 32_768
# Generating a fast path takes as long as many calls, so it is done only for a recording that is reused.
MIN_CALLS_FOR_FAST_PATH = 3
# After this many changes to an array that left the recording unchanged, only kernels are assumed to read the array.
_MAX_BENIGN_ARRAY_CHANGES = 3


def get_recording_modes() -> tuple[bool, ...]:
    """Return the thread-local modes that change what a step records. They are part of the cache key."""
    return is_grad_enabled(), functional_inplace.get(), local_training_flags.get() is None


@dataclass(eq=False)
class CacheEntry:
    """One recording, with its generated code and its usage counts."""

    # These three are the cache key.
    structure: TreeStructure
    argument_keys: tuple[ArgumentKey, ...]
    modes: tuple[bool, ...]

    constants: list[Any]  # kept alive because `argument_keys` contains their ids
    copied_tensors: list[Tensor]
    replay: Replay
    executor: Executor
    fast_path: FastPath | None = None
    call_count: int = 0
    slow_call_count: int = 0  # single calls that needed a cache lookup
    next_verification_call: int = FIRST_VERIFICATION_CALL
    benign_change_counts: collections.Counter[int] = field(default_factory=collections.Counter)  # by the array's id


class RecordingCache:
    """An LRU cache of the recordings of `function`. It is not thread-safe."""

    def __init__(self, function: Callable[..., Any], guard_roots: Sequence[Any] | None) -> None:
        self.entries: list[CacheEntry] = []  # most recently used first
        self.recording_count = 0  # excludes recordings that only verify another one
        self._function = function
        self._guard_roots = guard_roots
        self._constant_float_indices: dict[TreeStructure, frozenset[int]] = {}  # float arguments that Python reads
        # These three map ids to tensors.
        self._specialized_tensors: dict[int, Tensor] = {}  # arguments that the step also captures
        self._rebound_tensors: dict[int, Tensor] = {}  # captured tensors whose array was replaced once
        self._copied_tensors: dict[int, Tensor] = {}  # captured tensors whose array is replaced repeatedly

    def run_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Replay a single call, recording it first if necessary, and return the step's return value."""
        if not kwargs:
            modes = get_recording_modes()
            for entry in self.entries:
                fast_path = entry.fast_path
                if fast_path and entry.modes == modes and entry.call_count + 1 < entry.next_verification_call:
                    result = fast_path(args)
                    if result is not MISS:
                        entry.call_count += 1
                        if entry is not self.entries[0]:
                            self._move_to_front(entry)
                        return result
        arguments = Arguments(args, kwargs, is_scan=False)
        entry = self.resolve_entry(arguments)
        entry.slow_call_count += 1
        if entry.slow_call_count == MIN_CALLS_FOR_FAST_PATH:
            entry.fast_path = build_fast_path(entry.executor, arguments, entry.argument_keys)
        return entry.executor.run_step(arguments.leaves)

    # Lookup

    def resolve_entry(self, arguments: Arguments, step: int = 0) -> CacheEntry:
        """Return the entry that is valid for `arguments`, recording one if necessary, and count one call of it.

        `step` is the index of the next step of a scan.
        """
        request = self._make_request(arguments)
        modes = get_recording_modes()
        key = (arguments.structure, request.argument_keys, modes)
        for entry in self.entries:
            if (entry.structure, entry.argument_keys, entry.modes) != key:
                continue
            if not entry.executor.check_guards(arguments.leaves, arguments.is_scan):
                continue
            captured_ids = entry.replay.captured_tensor_ids
            has_captured_argument = not captured_ids.isdisjoint(map(id, arguments.leaves))
            if has_captured_argument and self._specialize_tensors(request, captured_ids):
                return self.resolve_entry(arguments, step)
            if not entry.replay.recording.guards.array_digests or self._revalidate_arrays(entry, request):
                break
        else:
            self._evict_rebound_entries()
            recording = self._try_recording(request, step)
            if recording is None:
                return self.resolve_entry(arguments, step)
            entry = self._add_entry(request, modes, recording)
        self._move_to_front(entry)
        entry.call_count += 1
        if entry.call_count >= entry.next_verification_call and self._guard_roots is not None:
            verification_request = replace(request, copied_tensors=entry.copied_tensors)
            reason = "its recording has changed, and no guard detected the change"
            self._verify_recording(entry.replay.recording, verification_request, reason)
            entry.next_verification_call = max(SECOND_VERIFICATION_CALL, 2 * entry.next_verification_call)
        return entry

    def _move_to_front(self, entry: CacheEntry) -> None:
        if self.entries[0] is not entry:
            self.entries = [entry, *(other for other in self.entries if other is not entry)]

    def _evict_recording(self, recording: Recording) -> None:
        self.entries = [entry for entry in self.entries if entry.replay.recording is not recording]

    def _make_request(self, arguments: Arguments) -> RecordingRequest:
        constant_float_indices = self._constant_float_indices.get(arguments.structure, ())
        keys = arguments.compute_keys(constant_float_indices, self._specialized_tensors)
        return RecordingRequest(self._function, arguments, keys, self._copied_tensors.values(), self._guard_roots)

    def _specialize_tensors(self, request: RecordingRequest, captured_ids: Container[int]) -> bool:
        """Treat the tensor arguments in `captured_ids` as constants from now on, and return whether there are any.

        A tensor that is both an argument and, for example, a parameter of the optimizer must remain a single tensor.
        """
        tensors = {
            id(leaf): leaf
            for leaf, key in zip(request.arguments.leaves, request.argument_keys, strict=True)
            if id(leaf) in captured_ids and type(key) is InputSpec and key.kind == "tensor"
        }
        if request.arguments.is_scan or not tensors:
            return False
        self._specialized_tensors |= tensors
        return True

    def _revalidate_arrays(self, entry: CacheEntry, request: RecordingRequest) -> bool:
        """Return whether `entry` is valid for the current contents of its guarded arrays.

        Kernels read an array at each replay, but Python may also have computed a constant from it. Only a new recording
        can reveal that.
        """
        recording = entry.replay.recording
        guards = recording.guards
        changed_arrays = guards.find_changed_arrays()
        if not changed_arrays:
            return True
        if any(get_base_id(array) not in entry.replay.accessed_ids for array in changed_arrays):
            return False
        new_recording = replace(request, copied_tensors=entry.copied_tensors).record_step()
        if find_first_difference(recording, new_recording) is not None:
            self._evict_recording(recording)
            return False
        entry.benign_change_counts.update(map(id, changed_arrays))
        guards.array_digests = [
            (array, compute_digest(array))
            for array, _ in guards.array_digests
            if entry.benign_change_counts[id(array)] < _MAX_BENIGN_ARRAY_CHANGES
        ]
        return True

    def _evict_rebound_entries(self) -> None:
        """Evict the entries that access an array which an assignment to `.data` has replaced.

        A tensor that is rebound again is copied in by later recordings, so that it no longer invalidates them.
        """
        tensors = {id(tensor): tensor for entry in self.entries for tensor in entry.replay.find_rebound_tensors()}
        self.entries = [entry for entry in self.entries if not entry.replay.find_rebound_tensors()]
        self._copied_tensors |= {
            id(tensor): tensor for tensor in tensors.values() if id(tensor) in self._rebound_tensors
        }
        if tensors:
            self._rebound_tensors = tensors

    # Recording

    def _try_recording(self, request: RecordingRequest, step: int) -> Recording | None:
        """Record the step. Return None if that reclassified an argument or a tensor, so that the caller must retry."""
        arguments = request.arguments
        constant_indices = self._constant_float_indices.get(arguments.structure, frozenset())
        float_indices = {
            index for index, key in enumerate(request.argument_keys) if type(key) is InputSpec and key.kind == "float"
        }
        try:
            recording = request.record_step(narrow_guards=True)
        except ConcretizationRequired as concretization:
            self._constant_float_indices[arguments.structure] = constant_indices | concretization.argument_indices
            return None
        except Exception as error:
            if float_indices:  # the code may need real floats instead of tracers
                self._constant_float_indices[arguments.structure] = constant_indices | float_indices
                try:
                    self._try_recording(self._make_request(arguments), step)
                except BaseException as retry_error:
                    self._constant_float_indices[arguments.structure] = constant_indices
                    raise retry_error from retry_error.__cause__
                return None
            if isinstance(error, AttributeError | TypeError | KeyError):
                if self._specialize_tensors(request, request.visited_ids):
                    return None
                cause = f"with its array arguments traced as tensors, it raised {type(error).__name__}: {error}"
                raise CompileError(cause, find_error_line(error)) from error
            if isinstance(error, IndexError) and (not arguments.is_scan or step < arguments.count_steps()):
                # The eager step raises the same error, and has the side effects that precede it.
                run_eager_step(self._function, arguments, arguments.get_step_leaves(step))
            raise
        assigned_tensors = {
            id(external.tensor): external.tensor
            for external in recording.final_effects.assigned_arrays
            if not external.is_copied_in
        }
        self._copied_tensors |= assigned_tensors
        if self._specialize_tensors(request, request.visited_ids) or assigned_tensors:
            return None
        if self._guard_roots is not None:
            self._verify_recording(recording, request, "its constants or ops differ between two recordings")
        return recording

    def _add_entry(self, request: RecordingRequest, modes: tuple[bool, ...], recording: Recording) -> CacheEntry:
        replay = Replay(recording)
        guards = recording.guards
        guards.array_digests = [
            (array, digest)
            for array, digest in guards.array_digests
            if get_base_id(array) not in replay.written_external_ids
        ]
        keyed_leaves = zip(request.arguments.leaves, request.argument_keys, strict=True)
        constants = [leaf for leaf, argument_key in keyed_leaves if type(argument_key) is tuple]
        new_entry = CacheEntry(
            structure=request.arguments.structure,
            argument_keys=request.argument_keys,
            modes=modes,
            constants=constants,
            copied_tensors=replay.get_copied_tensors(),
            replay=replay,
            executor=Executor(replay),
        )
        self.entries = [new_entry, *self.entries][:MAX_RECORDINGS]
        self.recording_count += 1
        self._release_unused_tensors()
        return new_entry

    def _release_unused_tensors(self) -> None:
        """Drop the references to tensors that no entry uses, so that they can be garbage collected."""
        used_ids = {id(value) for entry in self.entries for value in (*entry.constants, *entry.copied_tensors)}
        self._specialized_tensors = {key: value for key, value in self._specialized_tensors.items() if key in used_ids}
        self._copied_tensors = {key: value for key, value in self._copied_tensors.items() if key in used_ids}

    def _verify_recording(self, recording: Recording, request: RecordingRequest, reason: str) -> None:
        """Record `request` again. If the result differs from `recording`, evict that and raise `CompileError`."""
        call_index = find_first_difference(recording, request.record_step())
        if call_index is not None:
            self._evict_recording(recording)
            cause = f"{reason}: it may read a clock, an iterator, a file or random numbers. Pass that as an argument"
            raise CompileError(cause, request.find_call_line(call_index))
