"""Choose between single-threaded and multithreaded replay by measuring both.

The faster option depends on the machine's load and on thread placement. Results are identical either way, so a
program uses the option that was last measured as faster, and periodically runs a short trial of the other.
"""

import math

MIN_SECONDS_FOR_THREADING = 0.0002  # a shorter run does not amortize waking the workers
TRIAL_SECONDS = 0.001
TRIAL_INTERVAL_FACTOR = 50  # the run time between trials, as a multiple of the expected cost of one trial


class ThreadAutotuner:
    """Timings of one program on one thread and on `max_thread_count` threads."""

    def __init__(self, max_thread_count: int) -> None:
        self.max_thread_count = max_thread_count
        # By thread count. The initial values make the first run multithreaded.
        self._seconds_per_step = {max_thread_count: 0.0, 1: math.inf}
        self._seconds_since_trial = 0.0

    def plan_run(self, step_count: int) -> tuple[int, int]:
        """Return a thread count, and how many of the next `step_count` steps to run with it."""
        seconds_per_step = self._seconds_per_step
        if step_count * seconds_per_step[1] < MIN_SECONDS_FOR_THREADING:
            return 1, step_count
        best_thread_count, trial_thread_count = sorted(seconds_per_step, key=seconds_per_step.__getitem__)
        best_seconds = seconds_per_step[best_thread_count]
        if not best_seconds:  # not measured yet
            return best_thread_count, step_count
        trial_step_count = min(step_count, math.ceil(TRIAL_SECONDS / best_seconds))
        cost_per_step = max(seconds_per_step[trial_thread_count] - best_seconds, best_seconds / 4)
        if self._seconds_since_trial < TRIAL_INTERVAL_FACTOR * trial_step_count * cost_per_step:
            return best_thread_count, step_count
        self._seconds_since_trial = 0
        return trial_thread_count, trial_step_count

    def record_timing(self, thread_count: int, step_count: int, seconds: float) -> None:
        """Record that `step_count` steps took `seconds` on `thread_count` threads."""
        self._seconds_since_trial += seconds
        self._seconds_per_step[thread_count] = seconds / step_count
        if thread_count > 1:
            # One thread is at most `thread_count` times slower. This bound is the estimate until it is measured.
            self._seconds_per_step[1] = min(self._seconds_per_step[1], thread_count * seconds / step_count)
