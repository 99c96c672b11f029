"""A pool of short-lived worker threads.

Starting a thread takes about 0.1 ms, so an idle worker waits briefly for another task before it exits. A task is never
queued behind a busy worker, and a forked child process inherits no workers.
"""

import functools
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

IDLE_TIMEOUT_SECONDS = 0.005


class _Task:
    def __init__(self, function: Callable[[], None]) -> None:
        self.function = function
        self.error: BaseException | None = None
        self.completion_lock = threading.Lock()  # locked until the task has finished
        self.completion_lock.acquire()


class _Worker:
    def __init__(self) -> None:
        self.tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()  # None is the exit signal
        self.thread = threading.Thread(target=self._run_tasks, daemon=True)

    def _run_tasks(self) -> None:
        while (task := self._wait_for_task()) is not None:
            try:
                task.function()
            except BaseException as error:
                task.error = error
            _idle_workers.append(self)
            task.completion_lock.release()
            del task  # releases the references to its arrays

    def _wait_for_task(self) -> _Task | None:
        try:
            return self.tasks.get(timeout=IDLE_TIMEOUT_SECONDS)
        except queue.Empty:
            # ValueError means that a caller has just popped this worker, and is about to enqueue a task.
            with suppress(ValueError):
                _idle_workers.remove(self)
                return None
            return self.tasks.get()


_idle_workers: list[_Worker] = []


def _submit_task(task: _Task) -> bool:
    """Send `task` to an idle or new worker. Return False if no thread could be started."""
    try:
        _idle_workers.pop().tasks.put(task)
    except IndexError:
        worker = _Worker()
        worker.tasks.put(task)
        try:
            worker.thread.start()
        except RuntimeError:  # the thread limit is reached, or the interpreter is shutting down
            return False
    return True


@contextmanager
def run_in_background(
    function: Callable[..., None], argument_tuples: Iterable[tuple[Any, ...]], stop: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """Run `function(*arguments)` in a separate thread for every tuple, concurrently with the `with` block.

    On exit, call `stop`, wait for all tasks, and re-raise the first worker exception. Tasks for which no thread could
    be started then run in the calling thread.
    """
    submitted_tasks: list[_Task] = []
    deferred_tasks: list[_Task] = []
    try:
        for arguments in argument_tuples:
            task = _Task(functools.partial(function, *arguments))
            if _submit_task(task):
                submitted_tasks.append(task)
            else:
                deferred_tasks.append(task)
        yield
    finally:
        stop()
        for task in submitted_tasks:
            task.completion_lock.acquire()
        for task in submitted_tasks:
            if task.error is not None:
                raise task.error from None
    for task in deferred_tasks:
        task.function()


def stop_idle_workers() -> None:
    """Stop and join the workers that are waiting for a task."""
    with suppress(IndexError):
        while worker := _idle_workers.pop():
            worker.tasks.put(None)
            worker.thread.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=stop_idle_workers, after_in_child=_idle_workers.clear)
