"""Calls a worker over HTTP, as a site would."""

import socket
import ssl
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import httptools
import msgspec

from stream.errors import InputError, Unavailable

_DEFAULT_PORTS = {"http": 80, "https": 443}
_BAD_URL = "--url: write it as http://HOST:PORT"
_AT_ONCE = 50  # requests; few enough to fit in the sockets' buffers, since nothing is read until all are sent


class Caller:
    """It pipelines requests, which costs both sides a fraction of what waiting for each reply does."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        try:
            parts = urlsplit(url)
            self._address = parts.hostname or "", parts.port or _DEFAULT_PORTS[parts.scheme]
            self._address[0].encode("idna")  # as the socket will
        except (KeyError, ValueError):
            raise InputError(_BAD_URL) from None
        if not parts.hostname or parts.scheme not in _DEFAULT_PORTS or " " in url:
            raise InputError(_BAD_URL)
        self.url, self._path = url, parts.path.rstrip("/")
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        if api_key and not api_key.strip().isprintable():
            raise InputError("API key: must be one line of text")
        key = f"X-API-Key: {api_key.strip()}\r\n" if api_key else ""
        self._headers = f"Host: {parts.netloc}\r\nContent-Type: application/json\r\n{key}"
        self._socket: socket.socket | None = None

    def post(self, route: str, body: object) -> Any:
        """Raises Unavailable if waiting may help, which it does for an experiment that has no snapshot yet."""
        return self.post_each(route, [body])[0]

    def post_each(self, route: str, bodies: Sequence[object]) -> list[Any]:
        """As `post`, with a request and a reply for each body."""
        head = f"POST {self._path}/v1/{route} HTTP/1.1\r\n{self._headers}Content-Length: ".encode()
        requests = [b"%b%d\r\n\r\n%b" % (head, len(text), text) for text in map(msgspec.json.encode, bodies)]
        replies: list[Any] = []
        while len(replies) < len(requests):
            try:
                answered = self._exchange(requests[len(replies) : len(replies) + _AT_ONCE])
            except (OSError, httptools.HttpParserError) as error:
                self.close()
                raise Unavailable(f"the worker at {self.url} did not answer: {error!r}") from None
            replies += (self._decoded(status, text) for status, text in answered)
        return replies

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def _exchange(self, requests: list[bytes]) -> list[tuple[int, bytes]]:
        """At least the first reply. A proxy may close the connection after any, and then ignores the other requests."""
        if self._socket is None:
            self._socket = socket.create_connection(self._address, timeout=30)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                self._socket = self._tls.wrap_socket(self._socket, server_hostname=self._address[0])
        self._socket.sendall(b"".join(requests))
        replies = _Replies()
        while len(replies.done) < len(requests) and replies.keep_alive:
            if not (data := self._socket.recv(1 << 16)):
                raise ConnectionResetError("it closed the connection")
            replies.parser.feed_data(data)
        if not replies.keep_alive:
            self.close()
        return replies.done

    def _decoded(self, status: int, text: bytes) -> Any:
        if status != 200:
            kind = Unavailable if status == 404 or status >= 500 else InputError
            raise kind(f"the worker at {self.url} answered {status}: {text[:300].decode(errors='replace')!r}")
        try:
            return msgspec.json.decode(text)
        except ValueError:
            raise InputError(f"--url: {self.url} does not answer in JSON; give a worker's address") from None


class _Replies:
    """Collects each reply's status and body. The parser calls its methods."""

    def __init__(self) -> None:
        self.done: list[tuple[int, bytes]] = []
        self.keep_alive = True
        self.parser = httptools.HttpResponseParser(self)
        self._body = b""

    def on_body(self, part: bytes) -> None:
        self._body += part

    def on_message_complete(self) -> None:
        self.done.append((self.parser.get_status_code(), self._body))
        self._body, self.keep_alive = b"", self.parser.should_keep_alive()
