"""Parallel execution of training jobs, with a progress bar."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from minigrad.display.progress import track_progress
from minigrad.interrupts import use_stop_event
from minigrad.runtime.threads import THREAD_COUNT, force_single_thread


def run_in_threads[Result](jobs: Sequence[Callable[[], Result]], title: str, progress: bool | None) -> list[Result]:
    """Run `jobs` in a thread pool, and return their results in order. An exception or Ctrl-C cancels all jobs.

    Compiled training steps release the GIL, so the jobs run in parallel.
    """
    stop_event = threading.Event()

    def run_job(job: Callable[[], Result]) -> Result:
        force_single_thread.set(len(jobs) >= THREAD_COUNT)
        with use_stop_event(stop_event):
            return job()

    pool = ThreadPoolExecutor(THREAD_COUNT)
    try:
        return list(track_progress(pool.map(run_job, jobs), title, len(jobs), progress))
    finally:
        stop_event.set()
        pool.shutdown(cancel_futures=True)
