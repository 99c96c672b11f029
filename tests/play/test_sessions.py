"""The lifecycle of sessions and their threads."""

import asyncio
import json
import queue
import threading

import pytest

from minigrad.play import sessions
from minigrad.play.controller import Controller
from tests.play.helpers import BUILTIN_SPECS


def make_session_manager():
    """Return a manager whose sessions use the built-in optimizers and no table."""
    return sessions.SessionManager(lambda send_message: Controller(BUILTIN_SPECS, None, send_message))


def connect_session(session):
    """Connect to `session`, and return a function that waits for the next message that satisfies a predicate."""
    messages = queue.SimpleQueue()
    session.connect(lambda _, text: messages.put(json.loads(text)))

    def wait_for_message(predicate):
        while True:
            message = messages.get(timeout=120)
            if predicate(message):
                return message

    return wait_for_message


def test_released_session_pauses_and_its_threads_exit_after_timeout(monkeypatch):
    async def run_scenario():
        existing_threads = set(threading.enumerate())
        manager = make_session_manager()
        session_id, session = manager.acquire_session("")
        wait_for_message = connect_session(session)
        session.submit_command('{"action": "play"}')
        wait_for_message(lambda message: message["type"] == "frame" and message["trainers"][0]["report"])
        new_threads = set(threading.enumerate()) - existing_threads
        session_threads = [thread for thread in new_threads if thread.name in ("session", "diagnosis")]
        assert len(session_threads) == 2
        manager.release_session(session_id)

        assert manager.acquire_session(session_id) == (session_id, session)
        wait_for_message = connect_session(session)
        frame = wait_for_message(lambda message: message["type"] == "frame")
        assert frame["isPlaying"] is False
        assert frame["step"] >= 30

        monkeypatch.setattr(sessions, "RECONNECT_TIMEOUT_SECONDS", 0)
        manager.release_session(session_id)
        await asyncio.sleep(0.01)
        for thread in session_threads:
            thread.join(120)
        assert not any(thread.is_alive() for thread in session_threads)
        assert manager.acquire_session(session_id)[0] != session_id
        manager.close()

    asyncio.run(run_scenario())


def test_manager_limits_connected_and_disconnected_sessions():
    async def run_scenario():
        manager = make_session_manager()
        session_ids = [manager.acquire_session("")[0] for _ in range(8)]
        with pytest.raises(ValueError, match="at most 8 open tabs"):
            manager.acquire_session("")
        released_ids = session_ids[:3]
        for session_id in released_ids:
            manager.release_session(session_id)
        resumed_flags = [manager.acquire_session(session_id)[0] == session_id for session_id in released_ids]
        assert resumed_flags == [False, True, True]
        manager.close()

    asyncio.run(run_scenario())


@pytest.mark.parametrize(
    "command", ["", "[]", b"\xff", '{"action": "exec"}', '{"action": "setSpeed", "speedIndex": 99}']
)
def test_session_reports_invalid_command_and_continues(command):
    _, session = make_session_manager().acquire_session("")
    wait_for_message = connect_session(session)
    session.submit_command(command)
    session.submit_command('{"action": "step"}')
    assert wait_for_message(lambda message: message["type"] == "error")["text"]
    assert wait_for_message(lambda message: message.get("commandCount") == 2)["step"] == 1
    session.close()
