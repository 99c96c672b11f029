"""Termination of a child process when it exceeds its CPU time limit or its parent exits.

A kernel may loop forever while it holds the GIL, so Python code cannot enforce either condition. Enforcement uses a
signal's default action, or a thread that runs a `nogil` kernel.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from ctypes import c_int, c_uint, c_void_p
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.runtime import jit

_POLL_MILLISECONDS = 50
_PR_SET_PDEATHSIG = 1

# From the Windows API.
_SYNCHRONIZE = 0x100000
_WAIT_TIMEOUT = 258
_SEM_NOGPFAULTERRORBOX = 2
_TICKS_PER_SECOND = 10**7

# Shared with the watchdog thread: whether it has started, and on Windows the process CPU time at which it exits.
_is_running = np.zeros(1, np.int64)
_cpu_deadline = np.full(1, np.inf)

if sys.platform == "win32":
    TIMEOUT_EXIT_CODE = 1460  # ERROR_TIMEOUT

    def set_cpu_timeout(seconds: float) -> None:
        """Exit with `TIMEOUT_EXIT_CODE` after `seconds` more of CPU time. 0 cancels the timeout."""
        _cpu_deadline[0] = time.process_time() + seconds if seconds else np.inf

    def start_watchdog(parent_pid: int) -> None:
        """Start the thread that enforces `set_cpu_timeout`, and that exits the process when its parent exits."""
        kernel32 = ctypes.WinDLL("kernel32")
        kernel32.SetErrorMode(_SEM_NOGPFAULTERRORBOX)  # a crash must not wait for a dialog box
        parent = _declare_signature(kernel32.OpenProcess, c_void_p, c_uint, c_int, c_uint)(
            _SYNCHRONIZE, False, parent_pid
        )
        process = _declare_signature(kernel32.GetCurrentProcess, ctypes.c_ssize_t)()
        wait = _declare_signature(kernel32.WaitForSingleObject, c_uint, ctypes.c_ssize_t, c_uint)
        get_times = _declare_signature(kernel32.GetProcessTimes, c_int, ctypes.c_ssize_t, *[ctypes.c_size_t] * 4)
        terminate = _declare_signature(kernel32.TerminateProcess, c_int, ctypes.c_ssize_t, c_uint)
        ticks = np.zeros(4, np.int64)
        _start_thread(_watch_windows_process, wait, get_times, terminate, parent or 0, process, ticks, _cpu_deadline)

else:
    TIMEOUT_EXIT_CODE = -signal.SIGPROF

    def set_cpu_timeout(seconds: float) -> None:
        """Exit with `TIMEOUT_EXIT_CODE` after `seconds` more of CPU time. 0 cancels the timeout."""
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, seconds)

    def start_watchdog(parent_pid: int) -> None:
        """Start the thread that exits the process when its parent exits."""
        libc = ctypes.CDLL(None)
        get_parent_pid = _declare_signature(libc.getppid, c_int)
        sleep = _declare_signature(libc.usleep, c_int, c_uint)
        exit_process = _declare_signature(libc._exit, None, c_int)
        _start_thread(_watch_posix_parent, get_parent_pid, sleep, exit_process, parent_pid)


def exit_with_parent(parent_pid: int) -> None:
    """Have Linux kill this forked process when its parent exits. It needs no thread and no kernel."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:
        os._exit(1)


def _declare_signature(function: Any, result_type: Any, *argument_types: Any) -> Any:
    function.restype = result_type
    function.argtypes = argument_types
    return function


def _start_thread(kernel: Callable[..., None], *arguments: Any) -> None:
    """Return once the kernel is running, since until then its thread needs the GIL."""
    thread = threading.Thread(target=kernel, args=(_is_running, *arguments), daemon=True)
    thread.start()
    while not _is_running[0]:
        thread.join(0.005)
        if not thread.is_alive():
            raise RuntimeError("the watchdog thread failed to start")


@jit.kernel
def _watch_posix_parent(is_running: Array, get_parent_pid: Any, sleep: Any, exit_process: Any, parent_pid: int) -> None:
    is_running[0] = 1
    while get_parent_pid() == parent_pid:
        sleep(1000 * _POLL_MILLISECONDS)
    exit_process(1)


@jit.kernel
def _watch_windows_process(
    is_running: Array,
    wait: Any,
    get_times: Any,
    terminate: Any,
    parent: int,
    process: int,
    ticks: Array,
    cpu_deadline: Array,
) -> None:
    is_running[0] = 1
    address = np.int64(ticks.ctypes.data)
    while wait(parent, _POLL_MILLISECONDS) == _WAIT_TIMEOUT:
        get_times(process, address, address + 8, address + 16, address + 24)  # creation, exit, kernel and user time
        if (ticks[2] + ticks[3]) / _TICKS_PER_SECOND > cpu_deadline[0]:
            terminate(process, TIMEOUT_EXIT_CODE)
    terminate(process, 1)
