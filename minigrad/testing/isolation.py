"""Execution of code that may crash or hang, in a forked or a spawned child process."""

import faulthandler
import gc
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable
from multiprocessing import Pipe
from typing import Any, Self

import numba

from minigrad.testing import jobs
from minigrad.testing.base import CheckFailure, Subject
from minigrad.testing.pickling import serialize_object
from minigrad.testing.watchdog import exit_with_parent
from minigrad.testing.worker import Worker

# CPU time, not wall-clock time, so that system load cannot fail a check.
CPU_TIMEOUT_SECONDS = 60.0


class IsolatedRunner:
    """A context manager that runs jobs in child processes. With `precompile`, it first compiles each subject.

    A fork is cheap, so each job gets its own. A spawned worker must import and compile, so it is reused until a job
    fails or the subject changes. Even a job that passes may corrupt memory, so a failure is reported only from a
    worker's first job. A later job that fails is retried in a new worker.
    """

    def __init__(self, precompile: bool = False) -> None:
        self._precompile = precompile
        self._precompiled_subject: Subject | None = None
        self._worker: Worker | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_worker()

    def run_job[Result](self, job: Callable[[Any], Result], subject: Subject) -> Result:
        """Return `job(subject)`. Raise `CheckFailure` if it raises, crashes or times out. `job` must be picklable."""
        outcome = self._run_forked(job, subject) if can_fork(subject) else self._run_spawned(job, subject)
        if isinstance(outcome, CheckFailure):
            raise outcome
        return outcome

    def _run_forked(self, job: jobs.Job, subject: Subject) -> Any:
        if self._precompile and subject is not self._precompiled_subject:
            if not subject.precompile_runs_user_code or _run_in_fork(jobs.precompile_subject, subject) is None:
                subject.precompile_kernels()  # in the parent, so that every fork inherits the machine code
            self._precompiled_subject = subject
        outcome = _run_in_fork(job, subject)
        if isinstance(outcome, jobs.Crash) and _has_started_openmp():  # `is_parallel` misses a parallel helper
            subject.is_parallel = True
            return self._run_spawned(job, subject)
        return outcome

    def _run_spawned(self, job: jobs.Job, subject: Subject) -> Any:
        try:
            payload = serialize_object(subject)
        except Exception as error:
            raise _make_pickling_error(subject, error) from error
        if self._worker is not None and self._worker.payload != payload:
            self._close_worker()
        while True:
            self._worker = self._worker or Worker(payload)
            is_first_job = self._worker.job_count == 0
            try:
                outcome = self._worker.run_job(job, CPU_TIMEOUT_SECONDS, self._precompile)
            except BaseException as error:
                self._close_worker()
                if isinstance(error, pickle.UnpicklingError):
                    raise _make_pickling_error(subject, error) from None
                raise
            if isinstance(outcome, CheckFailure):
                self._close_worker()
            if is_first_job or not isinstance(outcome, CheckFailure):
                return outcome

    def _close_worker(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None


def can_fork(subject: Subject) -> bool:
    """Return whether a fork is safe. Apple's BLAS is not fork-safe, nor is GNU OpenMP once it has started."""
    return sys.platform == "linux" and hasattr(os, "fork") and not (subject.is_parallel and _has_started_openmp())


def _has_started_openmp() -> bool:
    try:
        return bool(numba.threading_layer() == "omp")
    except ValueError:
        return False


def _run_in_fork(job: jobs.Job, subject: Subject) -> Any:
    receiver, sender = Pipe(duplex=False)
    parent_pid = os.getpid()
    with warnings.catch_warnings(action="ignore"):  # Python warns about threads, which the child does not use
        child_pid = os.fork()
    if child_pid == 0:
        try:
            exit_with_parent(parent_pid)
            gc.freeze()  # garbage collection would trigger copy-on-write of the parent's heap
            faulthandler.disable()
            os.dup2(2, 1)  # keeps a kernel's output out of the command's standard output
            sys.stdout = sys.stderr
            sender.send(jobs.run_job(job, subject, CPU_TIMEOUT_SECONDS))
        finally:
            os._exit(0)
    try:
        sender.close()
        return receiver.recv() if receiver.poll(jobs.WALL_TIMEOUT_SECONDS) else jobs.make_wall_timeout()
    except EOFError:
        pass
    finally:
        receiver.close()
        os.kill(child_pid, signal.SIGKILL)
        _, wait_status = os.waitpid(child_pid, 0)
    return jobs.make_exit_failure(os.waitstatus_to_exitcode(wait_status), CPU_TIMEOUT_SECONDS)


def _make_pickling_error(subject: Subject, error: Exception) -> TypeError:
    notes = getattr(error, "__notes__", ())
    location = next((f" ({note})" for note in notes if "dict item" in note), "")  # the innermost name
    return TypeError(
        f"{subject.name} must be pickled to run in a separate process, and that failed: {error}{location}. "
        "Create that object inside the function that uses it, or move the code to an importable module"
    )
