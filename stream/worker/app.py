"""The ASGI application: routing, errors, health and metrics."""

import asyncio
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import NamedTuple

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from stream.client.connection import Connection
from stream.errors import InputError, Unavailable, UnknownExperiment
from stream.worker import ofrep, openapi
from stream.worker.api import Api
from stream.worker.guard import Guard
from stream.worker.http import JSON, Message, Problem, Receive, Refusal, Reply, Request, Send, Status, encode, read_body
from stream.worker.meter import Meter

_FLAG = ofrep.FLAGS + "/{experiment}"
_POST, _GET = ("POST",), ("GET", "HEAD")


class _Route(NamedTuple):
    methods: tuple[str, ...]
    handle: Callable[[Request], Awaitable[Reply]]
    guarded: bool = True


class App:
    def __init__(self, connection: Connection, meter: Meter, guard: Guard) -> None:
        self._connection, self._meter, self._guard = connection, meter, guard
        self._document = encode(openapi.document())
        api, flags = Api(connection, meter), ofrep.Ofrep(connection, meter)
        self._routes = {
            "/v1/decide": _Route(_POST, api.decide),
            "/v1/impressions": _Route(_POST, api.impressions),
            "/v1/conversions": _Route(_POST, api.conversions),
            "/v1/aliases": _Route(_POST, api.aliases),
            ofrep.FLAGS: _Route(_POST, flags.flags),
            _FLAG: _Route(_POST, flags.flag),
            "/healthz": _Route(_GET, self._health, guarded=False),
            "/readyz": _Route(_GET, self._readiness, guarded=False),
            "/metrics": _Route(_GET, self._metrics),
            "/openapi.json": _Route(_GET, self._openapi),
        }

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        start, path = perf_counter(), scope["path"]
        # The route's name becomes a metric's label, so it must never be text from the request.
        name = path if path in self._routes else _FLAG if path.startswith(ofrep.FLAGS + "/") else "other"
        status = 500
        try:
            try:
                reply = await self._answer(name, scope, receive)
            except (InputError, Unavailable, Refusal) as error:
                reply = _failure(error, name, path)
            status, body, headers = reply.status, reply.body, reply.headers
            if status != 304:
                headers = (*headers, (b"content-length", b"%d" % len(body)))
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": body})
        finally:
            self._meter.answered(name, status, perf_counter() - start)

    async def _answer(self, name: str, scope: Message, receive: Receive) -> Reply:
        route, headers = self._routes.get(name), dict(scope["headers"])
        if route is None:
            raise Refusal(404, "no such route; /openapi.json lists them")
        if scope["method"] not in route.methods:
            raise Refusal(405, f"use {route.methods[0]}", ((b"allow", ", ".join(route.methods).encode()),))
        if route.guarded:
            self._guard.check(headers, public=route.methods is _GET)
        body = await read_body(receive, headers) if route.methods is _POST else b""
        return await route.handle(Request(scope["path"], headers, body))

    async def _health(self, _: Request) -> Reply:
        return Reply(200, encode(Status("alive")))

    async def _readiness(self, _: Request) -> Reply:
        if not self._connection.follower.ready:
            raise Unavailable("not ready: the snapshot topic has not been read yet")  # no details on an open route
        return Reply(200, encode(Status("ready")))

    async def _metrics(self, _: Request) -> Reply:
        # Many experiments make a long page; decisions go on while it is written.
        text = await asyncio.to_thread(self._meter.exposition, self._connection.follower)
        return Reply(200, text, ((b"content-type", CONTENT_TYPE_PLAIN_0_0_4.encode()),))

    async def _openapi(self, _: Request) -> Reply:
        return Reply(200, self._document)


def _failure(error: Exception, name: str, path: str) -> Reply:
    if isinstance(error, Refusal):
        status, headers = error.status, (*JSON, *error.headers)
    elif isinstance(error, Unavailable):
        status, headers = 503, (*JSON, (b"retry-after", b"1"))
    else:
        status, headers = 404 if isinstance(error, UnknownExperiment) else 400, JSON
    if name.startswith(ofrep.FLAGS):
        key = path[len(ofrep.FLAGS) + 1 :] if name == _FLAG else None
        return Reply(status, encode(ofrep.failure(error, key)), headers)
    return Reply(status, encode(Problem(str(error))), headers)
