"""Deferral of SIGINT (Ctrl-C) during critical sections, such as an optimizer step or the restoration of a snapshot."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, Self

type SignalHandler = Callable[[int, FrameType | None], object]

_stop_event: ContextVar[threading.Event | None] = ContextVar("stop_event", default=None)


@contextmanager
def use_stop_event(event: threading.Event) -> Iterator[None]:
    """Make `InterruptGuard` raise `KeyboardInterrupt` in this block once `event` is set.

    Python delivers SIGINT only to the main thread, so this is how training in a worker thread is interrupted.
    """
    token = _stop_event.set(event)
    try:
        yield
    finally:
        _stop_event.reset(token)


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Defer every SIGINT to the end of this block. The block cannot be interrupted, so it must never hang."""
    original_handler = _get_sigint_handler()
    if original_handler is None:
        yield
        return
    pending_signals: list[int] = []
    signal.signal(signal.SIGINT, lambda signal_number, _: pending_signals.append(signal_number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, original_handler)
        for signal_number in pending_signals:
            original_handler(signal_number, None)


def _get_sigint_handler() -> SignalHandler | None:
    """Return the SIGINT handler, or None if it is not a Python callable or this is not the main thread."""
    if threading.current_thread() is not threading.main_thread():
        return None
    handler = signal.getsignal(signal.SIGINT)
    return handler if callable(handler) else None


class InterruptGuard:
    """A context manager that defers SIGINT between `enter_critical_section` and `exit_critical_section`.

    This prevents a `KeyboardInterrupt` between the updates of two parameters. A second SIGINT is delivered immediately,
    so that a step that hangs can still be interrupted.
    """

    def __init__(self) -> None:
        self._is_in_critical_section = False
        self._has_pending_signal = False
        self._original_handler: Any = None  # None unless this guard has installed its handler.

    def __enter__(self) -> Self:
        handler = _get_sigint_handler()
        if handler is not None:
            # An outer guard may already be deferring SIGINT, as that of `fit` does during its calls to `scan`.
            outer_guard = getattr(handler, "__self__", None)
            if not (isinstance(outer_guard, InterruptGuard) and outer_guard._is_in_critical_section):
                self._original_handler = signal.signal(signal.SIGINT, self._handle_signal)
        return self

    def __exit__(self, *_: object) -> None:
        if self._original_handler is not None:
            signal.signal(signal.SIGINT, self._original_handler)

    def enter_critical_section(self) -> None:
        """Start deferring SIGINT."""
        self._is_in_critical_section = True

    def exit_critical_section(self) -> None:
        """Stop deferring SIGINT, and deliver a pending one. Raise `KeyboardInterrupt` if the stop event is set."""
        self._is_in_critical_section = False
        stop_event = _stop_event.get()
        if stop_event is not None and stop_event.is_set():
            raise KeyboardInterrupt
        if self._has_pending_signal:
            self._has_pending_signal = False
            self._original_handler(signal.SIGINT, None)

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if self._is_in_critical_section and not self._has_pending_signal:
            self._has_pending_signal = True
        else:
            self._original_handler(signal_number, frame)
