"""The `minigrad play` process, run from a wheel outside the checkout: access control, startup and shutdown."""

import http.client
import re
import shutil
import signal
import socket
import sys
import zipfile
from contextlib import closing
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil
import pytest

from tests.helpers import PROJECT_ROOT, run_python
from tests.play.helpers import run_server

pytestmark = pytest.mark.slow

WEBSOCKET_HEADERS = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}
WHEEL_MARKER = "/* from the wheel */"  # appended to the installed style sheet, to distinguish it from the checkout's


class Response(NamedTuple):
    """An HTTP response with a decoded body."""

    status: int
    body: str
    headers: http.client.HTTPMessage


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server process that runs from an extracted wheel."""
    source_directory = tmp_path_factory.mktemp("source")
    install_directory = tmp_path_factory.mktemp("installed")
    shutil.copytree(
        PROJECT_ROOT / "minigrad", source_directory / "minigrad", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT_ROOT / name, source_directory)
    run_python("-c", "from setuptools import build_meta; build_meta.build_wheel('.')", cwd=source_directory)
    with zipfile.ZipFile(next(source_directory.glob("*.whl"))) as wheel:
        wheel.extractall(install_directory)
    with (install_directory / "minigrad/play/page/page.css").open("a") as file:
        file.write(WHEEL_MARKER)
    with run_server("--no-browser", "--port", 0, cwd=install_directory, NUMBA_DISABLE_JIT=1) as process:
        yield process


def send_request(url, path=None, method="GET", **headers):
    """Request `path` from the host of `url`. The default path is "/" with the query of `url`."""
    url_parts = urlsplit(url)
    with closing(http.client.HTTPConnection(url_parts.netloc, timeout=60)) as connection:
        connection.request(method, path or f"/?{url_parts.query}", headers=headers)
        response = connection.getresponse()
        return Response(response.status, response.read().decode(), response.headers)


def get_token(server):
    """Return the token in the URL that `server` printed."""
    return re.fullmatch(r"http://127\.0\.0\.1:\d+/\?token=([\w-]{32})", server.url)[1]


def test_server_serves_page_and_static_files_from_wheel(server):
    response = send_request(server.url)
    assert response.status == 200
    assert "minigrad playground" in response.body
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    for path in [*PROJECT_ROOT.glob("minigrad/play/page/*.js"), *PROJECT_ROOT.glob("minigrad/play/page/*.css")]:
        expected_body = path.read_text("utf-8")
        if path.suffix == ".css":
            expected_body += WHEEL_MARKER
        assert send_request(server.url, f"/files/{get_token(server)}/{path.name}").body == expected_body


def test_server_listens_only_on_loopback(server):
    connections = psutil.Process(server.pid).net_connections()
    assert [connection.laddr.ip for connection in connections if connection.status == "LISTEN"] == ["127.0.0.1"]


def test_server_rejects_invalid_token_host_and_origin(server):
    token = get_token(server)
    port = urlsplit(server.url).port
    invalid_tokens = ("", token[:-1], token + "x", "%C3%A9")
    invalid_hosts = (f"example.test:{port}", "127.0.0.1:1", "127.0.0.1.example.test")
    invalid_origins = ("http://example.test", "http://127.0.0.1:1", "null")
    invalid_requests = [
        *((invalid_token, {}) for invalid_token in invalid_tokens),
        *((token, {"Host": host}) for host in invalid_hosts),
        *((token, {"Origin": origin}) for origin in invalid_origins),
    ]
    for path_template, route_headers, expected_status in [
        ("/?token={}", {}, 200),
        ("/files/{}/main.js", {}, 200),
        ("/socket?token={}", WEBSOCKET_HEADERS, 101),
    ]:
        for host in ("127.0.0.1", "localhost"):
            valid_headers = {"Host": f"{host}:{port}", "Origin": f"http://{host}:{port}"}
            response = send_request(server.url, path_template.format(token), **route_headers, **valid_headers)
            assert response.status == expected_status
        for request_token, headers in invalid_requests:
            response = send_request(server.url, path_template.format(request_token), **route_headers, **headers)
            assert response.status == 403
            assert token not in response.body
    assert send_request(server.url, "/?ticket=").status == 403
    assert send_request(server.url, "/", "POST").status == 403


@pytest.mark.parametrize("name", ["../server.py", "%2e%2e%2fserver.py", "/etc/passwd", "index.html", ""])
def test_static_file_name_is_not_resolved_as_path(server, name):
    assert send_request(server.url, f"/files/{get_token(server)}/{name}").status == 404


def test_browser_ticket_is_single_use_and_sigint_removes_temporary_files(tmp_path):
    fake_browser = tmp_path / "browser.py"
    fake_browser.write_text("import sys; print(sys.argv[1], flush=True)")
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    with run_server("--port", 0, BROWSER=f"{sys.executable} {fake_browser} %s", TMPDIR=temporary_directory) as process:
        ticket_url = process.stdout.readline().strip()
        assert get_token(process) not in ticket_url
        response = send_request(ticket_url)
        assert (response.status, response.headers["Location"]) == (302, process.url)
        assert send_request(ticket_url).status == 403
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    assert list(temporary_directory.iterdir()) == []


def test_play_command_rejects_invalid_arguments(run_cli, tmp_path):
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    (tmp_path / "none.py").write_text("x = 1")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "try another --port" in run_cli("play", "--port", listener.getsockname()[1], status=2)
    assert "FILE and --target must be specified together" in run_cli("play", "table.csv", status=2)
    assert "--date-order is a table option" in run_cli("play", "--date-order", "dmy", status=2)
    assert "table.csv has no column 'c'" in run_cli("play", "table.csv", "--target", "c", status=2)
    assert "No such file" in run_cli("play", "absent.csv", "--target", "c", status=2)
    assert "defines no optimizer" in run_cli("play", "--with", "none.py", status=2)
