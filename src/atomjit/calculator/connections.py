"""Kept-alive HTTP connections. They use the standard library, because httpx adds half of a small step to each call."""

import atexit
import contextlib
import os
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPSConnection
from urllib.parse import quote, urlsplit

_CONNECT_SECONDS = 10.0
_LONGEST_SECONDS = 1e6  # a socket refuses an infinite timeout


@dataclass(frozen=True)
class Endpoint:
    scheme: str
    address: str  # host, and perhaps a port
    prefix: str  # the path under which a proxy offers the server

    @staticmethod
    def parse(url: str) -> "Endpoint":
        with contextlib.suppress(ValueError):
            parts = urlsplit(url.strip())
            plain = parts.hostname and parts.port != 0 and not (parts.username or parts.password or parts.query)
            if parts.scheme in ("http", "https") and plain and " " not in parts.netloc:
                return Endpoint(parts.scheme, parts.netloc, quote(parts.path.rstrip("/"), safe="/%"))
        raise ValueError("The URL is not a server's address. Write it like 'http://localhost:8000', with no password.")

    def __str__(self) -> str:
        return f"{self.scheme}://{self.address}{self.prefix}"


@dataclass(frozen=True)
class Reply:
    status: int
    retry_after: str
    body: bytes


# Not on the calculators, which so stay cheap and picklable; and by process id, so that a fork shares no socket.
_idle: dict[tuple[int, Endpoint], list[HTTPConnection]] = {}


def post(endpoint: Endpoint, route: str, body: bytes, headers: dict[str, str], seconds: float) -> Reply:
    """Safe on any thread. Raises TimeoutError only once it has connected."""
    seconds = min(max(seconds, 0.001), _LONGEST_SECONDS)
    idle = _idle.setdefault((os.getpid(), endpoint), [])
    try:
        connection = idle.pop()
    except IndexError:
        connection = _connect(endpoint, seconds)
    try:
        connection.sock.settimeout(seconds)
        connection.request("POST", endpoint.prefix + route, body, headers)
        response = connection.getresponse()
        reply = Reply(response.status, response.getheader("Retry-After", ""), response.read())
    except BaseException:  # after Ctrl-C too, or the next call would read this one's answer
        connection.close()
        _close_all(idle)  # if the server has restarted, these are dead as well
        raise
    if connection.sock is not None:
        idle.append(connection)
    return reply


def _connect(endpoint: Endpoint, seconds: float) -> HTTPConnection:
    kind = HTTPSConnection if endpoint.scheme == "https" else HTTPConnection
    connection = kind(endpoint.address, timeout=min(seconds, _CONNECT_SECONDS))
    try:
        connection.connect()
    except OSError as error:
        connection.close()
        raise ConnectionError(str(error)) from error
    return connection


def _close_all(idle: list[HTTPConnection]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            idle.pop().close()


@atexit.register
def _close_idle() -> None:
    for idle in list(_idle.values()):
        _close_all(idle)
