"""Execution of one job in a child process, and conversion of its errors and exit codes to a `CheckFailure`."""

import re
import signal
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.testing.base import CheckFailure, Subject
from minigrad.testing.watchdog import TIMEOUT_EXIT_CODE, set_cpu_timeout

type Job = Callable[[Any], Any]  # takes the subject under test

# For a job that is blocked, and so uses no CPU time.
WALL_TIMEOUT_SECONDS = 3600.0

_MAX_MESSAGE_LENGTH = 700
_WINDOWS_EXCEPTIONS = {
    0x80000003: "STATUS_BREAKPOINT",
    0xC0000005: "STATUS_ACCESS_VIOLATION",
    0xC000001D: "STATUS_ILLEGAL_INSTRUCTION",
    0xC0000094: "STATUS_INTEGER_DIVIDE_BY_ZERO",
    0xC00000FD: "STATUS_STACK_OVERFLOW",
    0xC0000374: "STATUS_HEAP_CORRUPTION",
    0xC0000409: "STATUS_STACK_BUFFER_OVERRUN",
}


class Timeout(CheckFailure):
    """The job exceeded its CPU time limit or its wall-clock limit."""


class Crash(CheckFailure):
    """The process exited before the job returned."""


def run_job(job: Job, subject: Subject, cpu_timeout: float) -> Any:
    """Return `job(subject)`, or a `CheckFailure` if it raises. Exit after `cpu_timeout` seconds of CPU time."""
    set_cpu_timeout(cpu_timeout)
    try:
        # The caller's warning filters must not affect the result.
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return job(subject)
    except CheckFailure as failure:
        return failure
    except (Exception, SystemExit) as error:
        message = re.sub(r"\x1b\[[\d;]*m", "", str(error)).strip()  # numba's messages have color codes
        context = "".join(getattr(error, "__notes__", ())[-1:])
        return CheckFailure(f"{context}the code raised {type(error).__name__}: {message[:_MAX_MESSAGE_LENGTH]}")
    finally:
        set_cpu_timeout(0)


def precompile_subject(subject: Subject) -> None:
    """Call `subject.precompile_kernels()`, as a job."""
    subject.precompile_kernels()


def make_exit_failure(exit_code: int, cpu_timeout: float) -> CheckFailure:
    """Return the failure for a process that exited with `exit_code` during a job."""
    if exit_code == TIMEOUT_EXIT_CODE:
        return Timeout(f"the code did not finish in {cpu_timeout:g} seconds of CPU time.")
    cause = describe_exit_code(exit_code)
    return Crash(f"the code crashed the process with {cause}.", "The usual cause is an index far out of bounds.")


def make_wall_timeout() -> Timeout:
    """Return the failure for a job that exceeded `WALL_TIMEOUT_SECONDS`."""
    return Timeout(f"the code did not finish in {WALL_TIMEOUT_SECONDS:g} seconds.")


def describe_exit_code(exit_code: int) -> str:
    """Return the name of the POSIX signal or the Windows exception that `exit_code` represents."""
    if -exit_code in signal.Signals:
        return signal.Signals(-exit_code).name
    if exit_code >= 0x80000000:
        return f"{_WINDOWS_EXCEPTIONS.get(exit_code, 'exception')} (0x{exit_code:08X})"
    return f"exit status {exit_code}"
