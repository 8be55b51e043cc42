"""Requests and replies. The worker speaks ASGI itself: a framework would cost more than the decision does."""

import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeAlias, TypeVar

import msgspec
import numpy as np

from stream.errors import InputError
from stream.events import wire

MAX_BODY_BYTES = 1_048_576
MAX_BATCH = 1_000
MAX_DEPTH = 32

T = TypeVar("T")
Message: TypeAlias = dict[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]
Headers: TypeAlias = tuple[tuple[bytes, bytes], ...]

JSON: Headers = ((b"content-type", b"application/json"),)
encode = msgspec.json.Encoder().encode

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


class Request(msgspec.Struct, gc=False):
    path: str
    headers: dict[bytes, bytes]
    body: bytes


class Reply(msgspec.Struct, gc=False):
    status: int
    body: bytes
    headers: Headers = JSON


class Problem(msgspec.Struct):
    """What is wrong, in one line."""

    error: str


class Status(msgspec.Struct):
    status: str


class Refusal(Exception):
    """A request that is turned away for something other than its fields."""

    def __init__(self, status: int, message: str, headers: Headers = ()) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


class NotJson(InputError):
    """The body cannot be parsed at all."""


@types.coroutine
def next_turn() -> Generator[None, None, None]:
    """Lets the other requests under way come as far. It is `asyncio.sleep(0)`, at half the cost.

    A whole request is more code than the processor's caches and branch predictors hold. So a busy worker is a third
    quicker if it parses all the requests that came together, then decides for them all, and then answers them all.
    """
    yield


async def read_body(receive: Receive, headers: dict[bytes, bytes]) -> bytes:
    if int(headers.get(b"content-length", 0)) <= MAX_BODY_BYTES:
        parts, size = [], 0
        while size <= MAX_BODY_BYTES:
            message = await receive()
            if message["type"] != "http.request":
                raise Refusal(400, "the connection closed before the body ended")
            parts.append(message["body"])
            size += len(parts[-1])
            if not message.get("more_body") and size <= MAX_BODY_BYTES:
                return b"".join(parts)
    raise Refusal(413, f"body: larger than {MAX_BODY_BYTES:,} bytes; send less at a time")


def parse(body: bytes, decoder: "msgspec.json.Decoder[T]") -> T:
    """Raises InputError, naming the field. The content type is not looked at, so that plain `curl -d` works."""
    if not body:
        raise NotJson("body: empty; send a JSON object")
    if body.count(b"{") + body.count(b"[") > MAX_DEPTH and _depth(body) > MAX_DEPTH:
        raise NotJson(f"body: nested more than {MAX_DEPTH} levels deep")
    try:
        return wire.parse(body, decoder)
    except wire.BadEvent as error:
        if error.reason == "not_json":
            raise NotJson(f"body: {error}") from None
        raise


def _depth(body: bytes) -> int:
    """How deeply JSON is nested, found without parsing it: the running count of the brackets outside strings."""
    marks = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    quoted = np.logical_xor.accumulate(marks == ord('"'))
    return int(_STEPS[marks[~quoted]].cumsum(dtype=np.int32).max(initial=0))
