"""The web server, which serves the page's files and relays each session's messages over a WebSocket."""

import asyncio
import errno
import gc
import json
import secrets
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tornado import httpserver, web, websocket

from minigrad.nn.mlp import ACTIVATIONS
from minigrad.play import limits
from minigrad.play.access_control import LOOPBACK_ADDRESS, AccessControl
from minigrad.play.config import INITIALIZATIONS
from minigrad.play.controller import SPEEDS, Controller
from minigrad.play.datasets import SYNTHETIC_DATASET_NAMES
from minigrad.play.experiments import EXPERIMENTS
from minigrad.play.optimizers import OptimizerSpec
from minigrad.play.sessions import Session, SessionManager
from minigrad.play.tables import LoadedTable

DEFAULT_PORT = 8642  # fixed, so that a shared link still works after a restart or on another machine
_NO_RECONNECT_CODE = 4000  # the WebSocket close code after which the page does not reconnect
_PAGE_DIRECTORY = Path(__file__).with_name("page")
_CONTENT_TYPES = {".js": "text/javascript", ".css": "text/css"}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self' 'nonce-{nonce}'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


class Server:
    """The playground's server. The constructor opens the listening socket, so the URL works once it is printed."""

    def __init__(self, port: int | None, specs: Mapping[str, OptimizerSpec], initial_table: LoadedTable | None) -> None:
        self._socket = _create_listening_socket(port)
        self._socket.setblocking(False)
        self.access_control = AccessControl(self._socket.getsockname()[1])
        self.optimizer_specs = specs
        self.connections: dict[str, _SocketHandler] = {}  # by session id
        self.sessions = SessionManager(lambda send_message: Controller(specs, initial_table, send_message))

    async def serve_forever(self) -> None:
        """Handle requests until the task is canceled."""
        routes: Any = [
            ("/", _PageHandler),
            (r"/files/(?P<token>[^/]*)/(?P<name>.*)", _StaticFileHandler),
            ("/socket", _SocketHandler),
        ]
        application = web.Application(
            routes,
            default_handler_class=_NotFoundHandler,
            server=self,
            template_path=_PAGE_DIRECTORY,
            log_function=lambda _: None,  # an access log would contain the token
            websocket_ping_interval=20,  # detects a page that disconnected without closing its socket
            websocket_max_message_size=2 * limits.MAX_FILE_BYTES,  # base64 adds a third to an upload's size
        )
        http_server = httpserver.HTTPServer(application, max_body_size=2**16)
        http_server.add_socket(self._socket)
        threading.Thread(target=self._preload_kernels, daemon=True).start()
        try:
            await asyncio.Event().wait()
        finally:
            http_server.stop()
            self.sessions.close()

    def _preload_kernels(self) -> None:
        """Load the kernels of the default configuration while the browser starts."""
        controller = Controller(self.optimizer_specs, None, lambda message_type, payload: None)
        controller.build_frame()
        controller.run_steps(1)
        gc.freeze()  # otherwise each garbage collection scans numba's objects, and blocks every session for 50 ms


def _create_listening_socket(port: int | None) -> socket.socket:
    """Listen on `port`. If it is None, use `DEFAULT_PORT`, or any free port if that is unavailable."""
    try:
        return socket.create_server((LOOPBACK_ADDRESS, DEFAULT_PORT if port is None else port))
    except OSError as error:
        # Windows reports EACCES for a port that is reserved, or that another process has bound exclusively.
        if port is None and error.errno in (errno.EADDRINUSE, errno.EACCES):
            return socket.create_server((LOOPBACK_ADDRESS, 0))
        # `os.strerror` has no text for Windows socket errors.
        cause = "Address already in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise OSError(f"cannot listen on port {port or DEFAULT_PORT}: {cause}; try another --port") from None


class _AuthenticatedHandler(web.RequestHandler):
    """The base class of all handlers. It sets the security headers and rejects unauthorized requests."""

    @property
    def server(self) -> Server:
        """The `Server` that received the request."""
        return self.settings["server"]

    def set_default_headers(self) -> None:
        """Set the security headers, with a new script nonce."""
        self.nonce = secrets.token_urlsafe(12)
        self.set_header("Content-Security-Policy", _CONTENT_SECURITY_POLICY.format(nonce=self.nonce))
        self.set_header("Referrer-Policy", "no-referrer")
        self.set_header("X-Content-Type-Options", "nosniff")
        self.set_header("Cache-Control", "no-store")

    def prepare(self) -> None:
        """Redirect a request with a valid ticket, and reject one that is cross-origin or has no valid token."""
        access_control = self.server.access_control
        if not access_control.is_same_origin(self.request):
            self.send_text_error(403, "Invalid Host or Origin header. Open the URL that minigrad play printed.")
        elif access_control.redeem_ticket(self.get_query_argument("ticket", "")):
            self.redirect(access_control.url)
        elif not access_control.is_valid_token(self.path_kwargs.get("token") or self.get_query_argument("token", "")):
            self.set_status(403)
            self.render("no_token.html", nonce=self.nonce)

    def send_text_error(self, status_code: int, text: str) -> None:
        """Finish the response with `status_code` and `text` as its body."""
        self.set_status(status_code)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.finish(text)


class _NotFoundHandler(_AuthenticatedHandler):
    def get(self) -> None:
        """Respond with status 404."""
        self.send_text_error(404, "Page not found.")


class _PageHandler(_AuthenticatedHandler):
    def get(self) -> None:
        """Render the page."""
        self.render(
            "index.html",
            token=self.server.access_control.token,
            experiments=EXPERIMENTS,
            limits=limits,
            optimizer_names=self.server.optimizer_specs,
            activation_names=ACTIVATIONS,
            initialization_names=INITIALIZATIONS,
            synthetic_dataset_names=SYNTHETIC_DATASET_NAMES,
        )


class _StaticFileHandler(_AuthenticatedHandler):
    def get(self, token: str, name: str) -> None:
        """Serve a script or a style sheet. `name` is only a lookup key, which rules out path traversal."""
        static_files = {path.name: path for path in _PAGE_DIRECTORY.iterdir() if path.suffix in _CONTENT_TYPES}
        path = static_files.get(name)
        if path is None:
            self.send_text_error(404, "File not found.")
            return
        self.set_header("Content-Type", f"{_CONTENT_TYPES[path.suffix]}; charset=utf-8")
        self.finish(path.read_bytes())


class _SocketHandler(_AuthenticatedHandler, websocket.WebSocketHandler):
    session: Session | None = None

    def open(self, *_: str, **__: str) -> None:
        """Attach this connection to the requested session, or to a new one."""
        loop = asyncio.get_running_loop()
        requested_id = self.get_query_argument("session", "")
        self._send_queue: list[tuple[str, str]] = []  # each message's type and JSON text
        self._send_task: asyncio.Task[None] | None = None
        stale_connection = self.server.connections.get(requested_id)
        if stale_connection is not None:  # the page detected the disconnection before the server did
            stale_connection.on_close()
            stale_connection.close(_NO_RECONNECT_CODE, "this run has moved to another tab")
        try:
            self._session_id, self.session = self.server.sessions.acquire_session(requested_id)
        except ValueError as error:
            self.close(_NO_RECONNECT_CODE, str(error))
            return
        self.server.connections[self._session_id] = self
        self.set_nodelay(True)
        handshake = {
            "type": "handshake",
            "sessionId": self._session_id,
            "isNewSession": self._session_id != requested_id,
            "maxFileBytes": limits.MAX_FILE_BYTES,
            "speeds": SPEEDS,
            "experiments": {
                name: {"question": experiment.question, "description": experiment.description}
                for name, experiment in EXPERIMENTS.items()
            },
        }
        self._enqueue_message("handshake", json.dumps(handshake))

        def enqueue_message_threadsafe(message_type: str, text: str) -> None:
            with suppress(RuntimeError):  # the event loop is closed
                loop.call_soon_threadsafe(self._enqueue_message, message_type, text)

        self.session.connect(enqueue_message_threadsafe)

    def on_message(self, message: str | bytes) -> None:
        """Pass a command from the page to the session."""
        if self.session is not None:
            self.session.submit_command(message)

    def on_close(self) -> None:
        """Release the session, which the page can resume by reconnecting."""
        if self.session is not None:
            del self.server.connections[self._session_id]
            self.server.sessions.release_session(self._session_id)
            self.session = None

    def _enqueue_message(self, message_type: str, text: str) -> None:
        """Queue a message. A new frame replaces any queued frame, so a slow page does not grow the queue."""
        if message_type == "frame":
            self._send_queue = [message for message in self._send_queue if message[0] != "frame"]
        self._send_queue.append((message_type, text))
        if self._send_task is None or self._send_task.done():
            self._send_task = asyncio.create_task(self._drain_queue())

    async def _drain_queue(self) -> None:
        with suppress(websocket.WebSocketClosedError):
            while self._send_queue:
                _, text = self._send_queue.pop(0)
                await self.write_message(text)
