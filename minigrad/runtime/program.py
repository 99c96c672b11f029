"""Replay a list of kernel calls in native code, without returning to Python between calls.

One cached interpreter loop runs any `CallTable`, so a new sequence of kernels needs no compilation.

For a partitioned call, the loop posts the other partitions to the workers' mailboxes and runs the first one itself. It
then reclaims any partition that has not been started, so a worker that is not scheduled causes no delay.
"""

import functools
import time
from collections.abc import Callable, Sequence

import numpy as np

from minigrad.arrays import Array
from minigrad.interrupts import defer_interrupts
from minigrad.runtime import jit
from minigrad.runtime.atomics import atomic_load, atomic_store, compare_and_swap, spin_while_equal
from minigrad.runtime.autotuner import ThreadAutotuner
from minigrad.runtime.call_table import PARTITION_COUNT_COLUMN, CallTable, PythonCallRequired, run_row
from minigrad.runtime.launch import Call, call_in_python
from minigrad.runtime.pointers import get_pointer
from minigrad.runtime.thread_pool import run_in_background

# A mailbox contains `row` when that row is posted, `-row` while the worker runs it, or one of these two values.
_EMPTY = 0
_CLOSED = 2**62
_MAILBOX_WORDS = 16  # padding, so that no two mailboxes are on the same cache line


class Program:
    """A list of calls, encoded for native replay on one thread or on `thread_count` threads.

    Attributes:
        calls: The calls of one step.
        progress: An int64 array of `[completed step count, current row]`, which is updated during a replay.
    """

    def __init__(self, calls: Sequence[Call], thread_count: int = 1, progress: Array | None = None) -> None:
        self.calls = list(calls)
        self.progress = np.zeros(2, np.int64) if progress is None else progress
        self._tables = {} if jit.DISABLED else {count: CallTable(calls, count) for count in {1, thread_count}}
        self._autotuner = ThreadAutotuner(thread_count)
        self._active_thread_count = 1
        self._has_python_calls = any(call.in_python for call in calls)
        self._closed_mailboxes = np.full((1, _MAILBOX_WORDS), _CLOSED, np.int64)
        for table in self._tables.values():  # run zero steps, so that compilation is not included in a timing
            _replay_table(table.rows, 0, 0, self._closed_mailboxes, self.progress)
            if thread_count > 1:
                _serve_mailbox(table.rows, self._closed_mailboxes[0])

    @property
    def current_call(self) -> Call:
        """The call that is running or, after an exception, the call that raised it."""
        calls = self.calls if jit.DISABLED else self._tables[self._active_thread_count].calls_by_row
        return calls[self.progress[1]]

    def run(self, step_count: int) -> None:
        """Replay the calls `step_count` times, on the thread count that the autotuner selects."""
        if not self._has_python_calls:
            return self._run_steps(step_count)
        with defer_interrupts():  # Ctrl-C during a Python call would leave the step incomplete
            return self._run_steps(step_count)

    def make_step_function(self) -> Callable[[], None]:
        """Return a low-overhead equivalent of `run(1)`. Set `progress[0]` to 0 before every call to it."""
        if len(self._tables) != 1 or self._has_python_calls:
            return functools.partial(self.run, 1)
        arguments = (self._tables[1].rows, 0, 1, self._closed_mailboxes, self.progress)
        return functools.partial(jit.compile_entry_point(_replay_table, *arguments), *arguments)

    def run_with_threads(self, thread_count: int, step_count: int) -> float:
        """Replay the calls `step_count` times on `thread_count` threads, and return the elapsed seconds."""
        table = self._tables[thread_count].rows
        self._active_thread_count = thread_count
        start_time = time.perf_counter()
        if thread_count == 1:
            self._run_table(table, step_count, self._closed_mailboxes)
        else:
            mailboxes = np.full((thread_count, _MAILBOX_WORDS), _EMPTY, np.int64)
            worker_arguments = [(table, mailbox) for mailbox in mailboxes[1:]]
            with run_in_background(_run_worker, worker_arguments, stop=lambda: mailboxes.fill(_CLOSED)):
                self._run_table(table, step_count, mailboxes)
        return time.perf_counter() - start_time

    def _run_steps(self, step_count: int) -> None:
        if jit.DISABLED:
            return self._run_in_python(step_count)
        if len(self._tables) == 1:
            return self._run_table(self._tables[1].rows, step_count, self._closed_mailboxes)
        while step_count:
            thread_count, chunk_size = self._autotuner.plan_run(step_count)
            seconds = self.run_with_threads(thread_count, chunk_size)
            self._autotuner.record_timing(thread_count, chunk_size, seconds)
            step_count -= chunk_size

    def _run_table(self, table: Array, step_count: int, mailboxes: Array) -> None:
        """Run the native loop. When it exits for a Python call, make the call and resume at the next row."""
        stop_step = self.progress.item(0) + step_count
        row = 0
        while True:
            try:
                return _replay_table(table, row, stop_step, mailboxes, self.progress)
            except PythonCallRequired:
                row = self.progress.item(1) + 1
            call_in_python(self.current_call)

    def _run_in_python(self, step_count: int) -> None:
        for _ in range(step_count):
            for row, call in enumerate(self.calls):
                self.progress[1] = row
                if not call.in_python or call.arguments[-1]:
                    call_in_python(call)
            self.progress[0] += 1


class _WorkerError(Exception):
    """Raised in the calling thread when a worker fails. `run_in_background` replaces it with the worker's exception."""


def _run_worker(table: Array, mailbox: Array) -> None:
    try:
        _serve_mailbox(table, mailbox)
    finally:
        mailbox[0] = _CLOSED  # after an exception, this stops the calling thread too


@jit.kernel
def _replay_table(table: Array, row: int, stop_step: int, mailboxes: Array, progress: Array) -> None:
    """Run `table` repeatedly, starting at `row`, until `progress[0]` reaches `stop_step`."""
    # table: (row_count, 4); mailboxes: (thread_count, _MAILBOX_WORDS); progress: (2,)
    while progress[0] < stop_step:
        while row < len(table):
            partition_count = table[row, PARTITION_COUNT_COLUMN]
            progress[1] = row
            for partition in range(1, partition_count):
                atomic_store(get_pointer(mailboxes, partition * _MAILBOX_WORDS), row + partition)
            run_row(table, row)
            for partition in range(1, partition_count):
                mailbox = get_pointer(mailboxes, partition * _MAILBOX_WORDS)
                if atomic_load(mailbox) == row + partition and compare_and_swap(mailbox, row + partition, _EMPTY):
                    run_row(table, row + partition)  # the worker had not claimed it
                spin_while_equal(mailbox, -(row + partition))
                if atomic_load(mailbox) == _CLOSED:
                    raise _WorkerError
            row += partition_count
        progress[0] += 1
        row = 0


@jit.kernel
def _serve_mailbox(table: Array, mailbox_words: Array) -> None:
    """Claim and run the rows that are posted to one mailbox, until it is closed."""
    mailbox = get_pointer(mailbox_words, 0)
    row = _EMPTY
    while row != _CLOSED:
        spin_while_equal(mailbox, _EMPTY)
        row = atomic_load(mailbox)
        if _EMPTY < row < _CLOSED and compare_and_swap(mailbox, row, -row):
            run_row(table, row)
            compare_and_swap(mailbox, -row, _EMPTY)
