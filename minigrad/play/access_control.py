"""Access control: the server accepts only same-origin requests that carry its secret token."""

import secrets

from tornado.httputil import HTTPServerRequest

LOOPBACK_ADDRESS = "127.0.0.1"


class AccessControl:
    """The secrets of the server on `port`, and the checks that every request must pass."""

    def __init__(self, port: int) -> None:
        self.token = secrets.token_urlsafe(24)
        self._base_url = f"http://{LOOPBACK_ADDRESS}:{port}/"
        self._allowed_hosts = {f"{name}:{port}".removesuffix(":80") for name in (LOOPBACK_ADDRESS, "localhost")}
        self._ticket: str | None = None

    @property
    def url(self) -> str:
        """The page's URL, including the token."""
        return f"{self._base_url}?token={self.token}"

    def create_single_use_url(self) -> str:
        """Return a URL with a single-use ticket, for launching a browser: other users can read its command line."""
        self._ticket = secrets.token_urlsafe(24)
        return f"{self._base_url}?ticket={self._ticket}"

    def is_same_origin(self, request: HTTPServerRequest) -> bool:
        """Check the Host header against DNS rebinding, and the Origin header against cross-site requests."""
        host = request.headers.get("Host", "").lower()
        expected_origin = f"http://{host}"
        return host in self._allowed_hosts and request.headers.get("Origin", expected_origin) == expected_origin

    def is_valid_token(self, token: str) -> bool:
        """Return whether `token` is the server's token."""
        return _matches_secret(token, self.token)

    def redeem_ticket(self, ticket: str) -> bool:
        """Return whether `ticket` is the outstanding ticket, and invalidate it if so."""
        if self._ticket is None or not _matches_secret(ticket, self._ticket):
            return False
        self._ticket = None
        return True


def _matches_secret(candidate: str, secret: str) -> bool:
    return candidate.isascii() and secrets.compare_digest(candidate, secret)
