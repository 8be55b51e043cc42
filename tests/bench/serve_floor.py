"""The floor for `POST /v1/decide`: the worker's own server, with a route that only decodes and encodes the JSON."""

import gc
import socket
import sys

import msgspec

from stream.listening import BACKLOG
from stream.worker.http import JSON, encode, read_body
from stream.worker.server import make_server


async def decide(scope, receive, send):
    asked = msgspec.json.decode(await read_body(receive, dict(scope["headers"])) or b"{}")
    body = encode({"id": asked.get("visitor"), "layout": {"slot0": "variant0"}, "arm": "bandit", "snapshot": 1})
    headers = (*JSON, (b"content-length", b"%d" % len(body)))
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


if __name__ == "__main__":
    gc.freeze()
    gc.set_threshold(50_000)  # both as in a worker
    make_server(decide, stop_seconds=1).run([socket.create_server(("127.0.0.1", int(sys.argv[1])), backlog=BACKLOG)])
