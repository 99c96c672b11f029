"""A sampling profiler for the kernel calls of a step. Each repetition starts from the same state, which is restored."""

import collections
import threading
import time
from collections.abc import Sequence

from minigrad.arrays import Array, get_base_id
from minigrad.compiler.arguments import Arguments
from minigrad.compiler.executor import copy_inputs
from minigrad.compiler.passes.dataflow import deduplicate_views, get_written_arrays
from minigrad.compiler.replay import Replay
from minigrad.runtime import thread_pool
from minigrad.runtime.launch import Call, CallRecorder, record_launches
from minigrad.runtime.program import Program
from minigrad.runtime.staging import is_staging_call
from minigrad.snapshot import Snapshot

PROFILE_SECONDS = 0.2  # for one list of calls, which gives a few thousand samples
_SAMPLE_INTERVAL_SECONDS = 2e-5


def measure_call_seconds(replay: Replay, calls: Sequence[Call], arguments: Arguments) -> list[float]:
    """Return the duration of each of `calls` on one thread. Several threads would be in different calls at a time."""
    copy_inputs(replay, arguments.leaves)
    for staging_buffer in replay.get_incoming_buffers():
        staging_buffer[1:] = staging_buffer[0]
    with Snapshot() as snapshot:
        snapshot.save_arrays(_find_persistent_writes(replay, calls))
        with record_launches(CallRecorder()) as reset_calls:
            snapshot.restore()
        program = Program([*reset_calls, *calls], 1, replay.progress)
        try:
            sample_counts, seconds_per_step = _sample_program(program, replay.max_chunk_steps)
        except Exception:
            failed_call = program.current_call
            if failed_call.error_handler is not None:
                failed_call.error_handler(*failed_call.arguments)
            raise
    total_samples = max(1, sample_counts.total())
    call_indices = range(len(reset_calls), len(program.calls))
    return [seconds_per_step * sample_counts[index] / total_samples for index in call_indices]


def _find_persistent_writes(replay: Replay, calls: Sequence[Call]) -> list[Array]:
    """Return the distinct arrays that `calls` write and that outlive the step."""
    written_arrays = (array for call in calls if not is_staging_call(call) for array in get_written_arrays(call))
    return deduplicate_views(array for array in written_arrays if not replay.memory.is_temporary(get_base_id(array)))


def _sample_program(program: Program, max_chunk_steps: int) -> tuple[collections.Counter[int], float]:
    """Run `program` repeatedly, and return the number of samples for each call index and the seconds per step."""
    sample_counts = collections.Counter[int]()
    progress = program.progress
    stop_event = threading.Event()
    chunk_size = 0
    total_steps = 0
    total_seconds = 0.0

    def collect_samples() -> None:
        while not stop_event.is_set():
            completed_steps, call_index = progress.tolist()
            if completed_steps < chunk_size:  # otherwise the main thread is between two chunks
                sample_counts[call_index] += 1
            time.sleep(_SAMPLE_INTERVAL_SECONDS)

    with thread_pool.run_in_background(collect_samples, [()], stop=stop_event.set):
        while total_seconds < PROFILE_SECONDS:
            start_time = time.perf_counter()
            progress[0] = 0
            chunk_size = min(max_chunk_steps, total_steps + 1)
            program.run(chunk_size)
            total_steps += chunk_size
            total_seconds += time.perf_counter() - start_time
    return sample_counts, total_seconds / total_steps
