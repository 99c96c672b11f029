"""A spawned interpreter that loads one subject and runs jobs on it.

multiprocessing and loky are not used: the first runs the main script again, and neither reports an exit code for
each job.
"""

import faulthandler
import gc
import os
import pickle
import subprocess
import sys
import time
import warnings
from concurrent import futures
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

from minigrad.testing import jobs
from minigrad.testing.base import Subject
from minigrad.testing.pickling import deserialize_object
from minigrad.testing.watchdog import start_watchdog

# The parent handles Ctrl-C, and kills the worker.
_BOOTSTRAP_TEMPLATE = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = sys.argv[2:]
from {module} import {function}
{function}(int(sys.argv[1]))
"""
# Marks the end of any output of the interpreter's startup, such as a print in sitecustomize.
_READY_LINE = b"minigrad worker ready\n"


class Worker:
    """The parent's handle on a worker process for the pickled subject `payload`. `close` kills the process."""

    def __init__(self, payload: bytes) -> None:
        self.payload = payload
        self.job_count = 0
        search_path = [*map(str, sys.path), str(Path(__file__).parents[2])]
        bootstrap = _BOOTSTRAP_TEMPLATE.format(module=serve_jobs.__module__, function=serve_jobs.__name__)
        # -W also applies to multiprocessing's resource tracker, which would report numba's lock in a killed worker.
        command = [sys.executable, "-P", "-W", "ignore", "-c", bootstrap, str(os.getpid()), *search_path]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._requests = cast(IO[bytes], self._process.stdin)
        self._responses = cast(IO[bytes], self._process.stdout)
        # Pipes are used from a thread: on Windows a blocked read has no timeout, and Ctrl-C does not interrupt it.
        self._executor = futures.ThreadPoolExecutor(1)

    def run_job(self, job: jobs.Job, cpu_timeout: float, precompile: bool) -> Any:
        """Return the job's result or failure. Raise `pickle.UnpicklingError` if the subject cannot be loaded."""
        deadline = time.monotonic() + jobs.WALL_TIMEOUT_SECONDS
        response = self._executor.submit(self._exchange_messages, job, cpu_timeout, precompile)
        while not futures.wait([response], timeout=0.1).done:
            if time.monotonic() > deadline:
                return jobs.make_wall_timeout()
        self.job_count += 1
        return response.result()

    def close(self) -> None:
        """Kill the process, and wait for it to exit."""
        self._process.kill()
        self._process.wait()
        self._executor.shutdown()
        self._responses.close()
        with suppress(OSError):  # a request may be left in the buffer
            self._requests.close()

    def _exchange_messages(self, job: jobs.Job, cpu_timeout: float, precompile: bool) -> Any:
        if not self.job_count and not any(line.endswith(_READY_LINE) for line in self._responses):
            cause = jobs.describe_exit_code(self._process.wait())
            raise ChildProcessError(f"the process for the checks, {sys.executable}, failed to start: {cause}")
        try:
            if not self.job_count:
                _send_message(self._requests, self.payload)
            _send_message(self._requests, (job, cpu_timeout, precompile and not self.job_count))
            response = pickle.load(self._responses)
        except EOFError, OSError, pickle.UnpicklingError:
            return jobs.make_exit_failure(self._process.wait(), cpu_timeout)
        if isinstance(response, pickle.UnpicklingError):
            raise response
        return response


def serve_jobs(parent_pid: int) -> None:
    """Run in the worker: load a subject from standard input, then write each job's result to standard output."""
    requests = os.fdopen(os.dup(0), "rb")
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # A kernel's output must not enter the response pipe.
    os.dup2(2 if sys.stderr else os.open(os.devnull, os.O_WRONLY), 1)
    sys.stdout = sys.stderr
    faulthandler.disable()
    gc.freeze()
    start_watchdog(parent_pid)
    with suppress(EOFError, OSError):  # the parent has exited
        responses.write(_READY_LINE)
        responses.flush()
        subject = _load_subject(pickle.load(requests))
        while True:
            job, cpu_timeout, precompile = pickle.load(requests)
            if isinstance(subject, pickle.UnpicklingError):
                _send_message(responses, subject)
                continue
            if precompile:
                jobs.run_job(jobs.precompile_subject, subject, cpu_timeout)
            _send_message(responses, jobs.run_job(job, subject, cpu_timeout))
    os._exit(0)


def _load_subject(payload: bytes) -> Subject | pickle.UnpicklingError:
    try:
        with warnings.catch_warnings(action="ignore"):
            return deserialize_object(payload)
    except (Exception, SystemExit) as error:
        return pickle.UnpicklingError(f"{type(error).__name__}: {error}")


def _send_message(stream: IO[bytes], message: object) -> None:
    stream.write(pickle.dumps(message))
    stream.flush()
