"""What the worker and the console share: their HTTP server, and how they keep other sites out of loopback."""

import ipaddress
import re
import socket
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import uvicorn

from stream.errors import InputError

BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep an idle connection, so that they close it first

_LOOPBACK_HOST = re.compile(rb"(([\w-]+\.)*localhost\.?|127(\.\d{1,3}){3}|\[::1\])(:\d*)?", re.IGNORECASE)


def listen(host: str, port: int, *, lacks: str | None) -> socket.socket:
    """`lacks` names the setting that would give the server a key, if it has none. It then takes only loopback."""
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if lacks and not ipaddress.ip_address(address[0]).is_loopback:
            raise InputError(f"--host: {host!r} is open to other machines; set {lacks}")
        both = address[0] == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InputError(f"cannot listen on {host}:{port}: {cause}; choose another --host or --port") from None


def http_server(app: Callable[..., Any], stop_seconds: int, **more: Any) -> uvicorn.Server:
    """Once told to stop, it gives the requests under way `stop_seconds` to finish. `more` is for uvicorn's `Config`."""
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=stop_seconds,
        **more,
    )
    return uvicorn.Server(config)


def url_of(host: str, listener: socket.socket) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


@lru_cache(maxsize=16)
def is_local(host: bytes, own: bytes) -> bool:
    """Whether a Host header names loopback, or `own`, the lower-case name that the server listens on.

    A page whose own domain resolves to 127.0.0.1 (DNS rebinding) can reach a server on loopback, but its Host header
    is then that domain.
    """
    return len(host) < 300 and (_LOOPBACK_HOST.fullmatch(host) is not None or host.lower().partition(b":")[0] == own)
