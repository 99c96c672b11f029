"""Sessions: one per browser tab, each with a thread that handles commands, trains and sends frames."""

import asyncio
import json
import math
import queue
import secrets
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial

import numpy as np

from minigrad.display.formatting import format_json, unescape_spaces
from minigrad.play.controller import SPEEDS, Controller, MessageSender
from minigrad.play.diagnosis_worker import DiagnosisWorker
from minigrad.play.limits import MAX_CONNECTED_SESSIONS
from minigrad.play.timeline import DiagnosisReport
from minigrad.play.views import View

FRAME_SECONDS = 1 / 30
# A closed tab is indistinguishable from one that will reconnect, so disconnected sessions are retained for a time.
RECONNECT_TIMEOUT_SECONDS = 300
MAX_DISCONNECTED_SESSIONS = 2
_MAX_ERROR_LENGTH = 1500  # in characters

ControllerFactory = Callable[[MessageSender], Controller]
Transport = Callable[[str, str], None]  # sends a message to the page, given its type and its JSON text


class Session:
    """The run of one browser tab, which only the session's thread accesses.

    The public methods are called from the server's thread, and only enqueue tasks.
    """

    def __init__(self, create_controller: ControllerFactory) -> None:
        self._create_controller = create_controller
        self._tasks = queue.SimpleQueue[Callable[[], None]]()
        self._transport: Transport | None = None
        self._diagnosis_worker: DiagnosisWorker | None = None
        self._is_closed = False
        self._command_count = 0  # on the current connection; the page uses it to detect stale frames
        self._step_budget = 0.0  # steps that are due at the selected speed and have not run yet
        self._budget_update_time = 0.0
        self._frame_deadline = 0.0
        threading.Thread(target=self._run_loop, name="session", daemon=True).start()

    def connect(self, transport: Transport) -> None:
        """Send messages through `transport` from now on."""
        self._tasks.put(partial(self._handle_connect, transport))

    def disconnect(self) -> None:
        """Pause the run and stop sending messages."""
        self._tasks.put(self._handle_disconnect)

    def submit_command(self, message: str | bytes) -> None:
        """Enqueue the JSON command in `message`."""
        self._tasks.put(partial(self._handle_command, message))

    def close(self) -> None:
        """Make the session's threads exit, without waiting for them."""
        self._is_closed = True
        self.disconnect()

    @np.errstate(all="ignore")  # a diverging run overflows
    def _run_loop(self) -> None:
        self._controller = self._create_controller(self._send_message)
        while not self._is_closed:
            timeout = max(0.0, self._frame_deadline - time.monotonic()) if self._controller.is_playing else None
            try:
                task = self._tasks.get(timeout=timeout)
            except queue.Empty:
                task = self._run_due_steps
            self._run_task(task)
            self._update_diagnosis_worker()
            if self._tasks.empty() and self._transport is not None:
                self._run_task(self._send_frame)
        self._handle_disconnect()

    def _run_task(self, task: Callable[[], None]) -> None:
        """Call `task`, and report any exception to the page."""
        try:
            task()
        except (ValueError, TypeError) as error:
            self._send_message("error", {"text": unescape_spaces(str(error)[:_MAX_ERROR_LENGTH])})
        except Exception as error:  # a bug in minigrad or in a user-defined optimizer must not end the session
            traceback.print_exc()
            self._controller.is_playing = False
            text = f"the operation failed with {type(error).__name__}: {error}"
            self._send_message("error", {"text": text[:_MAX_ERROR_LENGTH]})

    def _handle_connect(self, transport: Transport) -> None:
        self._transport = transport
        self._command_count = 0
        self._controller.send_dataset()

    def _handle_disconnect(self) -> None:
        self._transport = None
        self._controller.is_playing = False
        self._controller.run.start_checkpoint = None
        self._update_diagnosis_worker()

    def _handle_command(self, message: str | bytes) -> None:
        self._command_count += 1
        was_playing = self._controller.is_playing
        self._controller.handle_command(json.loads(message))
        if not was_playing:
            self._step_budget = 1.0
            self._budget_update_time = time.monotonic()

    def _run_due_steps(self) -> None:
        """Run the steps that are due at the selected speed, until the next frame is due or a task is enqueued."""
        controller = self._controller
        now = time.monotonic()
        steps_per_second = SPEEDS[controller.speed_index] or 1e12
        max_budget = 1 + steps_per_second * 5 * FRAME_SECONDS
        self._step_budget = min(self._step_budget + steps_per_second * (now - self._budget_update_time), max_budget)
        self._budget_update_time = now
        self._frame_deadline = now + FRAME_SECONDS
        while self._step_budget >= 1 and controller.is_playing:
            remaining_seconds = self._frame_deadline - time.monotonic()
            if remaining_seconds <= 0:
                break
            max_step_count = controller.run.estimate_step_count(min(remaining_seconds, FRAME_SECONDS / 4))
            step_count = min(math.floor(self._step_budget), max_step_count)
            controller.run_steps(step_count)
            self._step_budget -= step_count
            if not self._tasks.empty():
                break

    def _send_frame(self) -> None:
        self._send_message("frame", {"commandCount": self._command_count, **self._controller.build_frame()})

    def _update_diagnosis_worker(self) -> None:
        """Replace the worker if the run's `start_checkpoint` has changed, and pass it the current checkpoint."""
        run = self._controller.run
        if self._diagnosis_worker is not None and self._diagnosis_worker.start_checkpoint is not run.start_checkpoint:
            self._diagnosis_worker.cancel()
            self._diagnosis_worker = None
        if run.start_checkpoint is None:
            return
        if self._diagnosis_worker is None:
            self._diagnosis_worker = DiagnosisWorker(run, run.start_checkpoint, self._enqueue_report)
        self._diagnosis_worker.set_target(run.checkpoint, is_paused=not self._controller.is_playing)

    def _enqueue_report(self, worker: DiagnosisWorker, trainer_index: int, report: DiagnosisReport) -> None:
        def attach_report() -> None:
            run = self._controller.run
            if worker.start_checkpoint is run.start_checkpoint:
                run.timeline.attach_report(trainer_index, report)

        self._tasks.put(attach_report)

    def _send_message(self, message_type: str, payload: View) -> None:
        if self._transport is not None:
            self._transport(message_type, format_json({"type": message_type, **payload}))


class SessionManager:
    """The connected sessions, and the recently disconnected ones that a page may resume."""

    def __init__(self, create_controller: ControllerFactory) -> None:
        self._create_controller = create_controller
        self._sessions: dict[str, Session] = {}
        self._expiry_timers: dict[str, asyncio.TimerHandle] = {}  # by the id of each disconnected session

    def acquire_session(self, session_id: str) -> tuple[str, Session]:
        """Return the id and the session: the disconnected one with `session_id`, or else a new one with a new id."""
        if session_id in self._expiry_timers:
            self._expiry_timers.pop(session_id).cancel()
        elif len(self._sessions) - len(self._expiry_timers) >= MAX_CONNECTED_SESSIONS:
            raise ValueError(
                f"the playground supports at most {MAX_CONNECTED_SESSIONS} open tabs; close one and reload this page"
            )
        else:
            session_id = secrets.token_hex(8)
            self._sessions[session_id] = Session(self._create_controller)
        return session_id, self._sessions[session_id]

    def release_session(self, session_id: str) -> None:
        """Disconnect a session, and schedule its removal. Evict the oldest disconnected one if there are too many."""
        self._sessions[session_id].disconnect()
        loop = asyncio.get_running_loop()
        self._expiry_timers[session_id] = loop.call_later(RECONNECT_TIMEOUT_SECONDS, self._remove_session, session_id)
        if len(self._expiry_timers) > MAX_DISCONNECTED_SESSIONS:
            self._remove_session(next(iter(self._expiry_timers)))

    def close(self) -> None:
        """Close every session."""
        for session in self._sessions.values():
            session.close()

    def _remove_session(self, session_id: str) -> None:
        self._expiry_timers.pop(session_id).cancel()
        self._sessions.pop(session_id).close()
