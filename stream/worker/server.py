"""The HTTP server: uvicorn on its fast parser, with one write for each reply, and a fix for offers to upgrade.

Java's HttpClient and `curl --http2` add `Upgrade: h2c` to every request. A server may ignore the offer (RFC 9110,
section 7.8), but httptools takes everything after such a request's headers for the new protocol, and so drops the body.
Other servers keep it, but cost every caller more: on a route that only does the JSON, granian took 1.5 times the CPU
and uvicorn's h11 parser 3.7 times. Here only requests with the offer pay, up to a sixth more for a decision.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import cast

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from stream.listening import http_server
from stream.worker.http import Message, Receive, Send


class DeferredWrites:
    """What uvicorn uses of a transport. It sends what was written when the event loop next turns.

    So a reply's head and body take one system call and one packet. And the requests that arrived together are all
    handled before any is answered, which keeps that code in the processor's caches.
    """

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._call_soon, self._unsent = transport, loop.call_soon, b""
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if not self._unsent:
            self._call_soon(self._flush)
        self._unsent += data

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        data, self._unsent = self._unsent, b""
        if not self.is_closing():
            self._transport.write(data)


class Http1Protocol(HttpToolsProtocol):
    """Declines every upgrade: it parses the request's headers again without `Upgrade`, and goes on from there."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.transport = cast(asyncio.Transport, DeferredWrites(transport, self.loop))

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        rest: bytes | memoryview = data
        try:
            while True:
                try:
                    self.parser.feed_data(rest)
                    return
                except httptools.HttpParserUpgrade as upgrade:
                    rest = memoryview(rest)[upgrade.args[0] :]  # it stopped where the headers end
                self._parse_head_again()
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):  # the second is CONNECT, which has no body
            self.send_400_response("Not a valid HTTP/1.1 request.")

    def eof_received(self) -> bool:  # type: ignore[override]
        """A caller may close its sending side straight after a request, as `nc` does. It still gets the reply."""
        cycle = self.cycle
        if cycle is None or cycle.response_complete or cycle.more_body:
            self.transport.close()
        else:
            cycle.keep_alive = False
        return True

    def _should_upgrade(self) -> bool:
        """uvicorn asks this of a request that offers an upgrade. True keeps it from starting that request."""
        return True

    def _parse_head_again(self) -> None:
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())]
        lines += [b": ".join(header) for header in self.headers if header[0] != b"upgrade"]
        # The old parser believes that the request is over, and after `Connection: close` would ignore the rest.
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets its own
        self.parser.feed_data(b"\r\n".join(lines) + b"\r\n\r\n")


def make_server(app: Callable[[Message, Receive, Send], Awaitable[None]], stop_seconds: int) -> uvicorn.Server:
    # `timeout_notify` is 0 so that `callback_notify`, if set, is called every second.
    return http_server(app, stop_seconds, http=Http1Protocol, timeout_notify=0)
