"""A request that offers to switch protocols is answered like any other, however its bytes arrive."""

import json
import socket
import subprocess
import time
from urllib.parse import urlsplit

import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream import Policy
from tests.support.serving import LAYOUT
from tests.support.stack import need

H2C = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAAAAIAAAABAAMAAABk\r\n"
WEBSOCKET = "Connection: keep-alive, upgrade\r\nUPGRADE: websocket\r\n"
EXCLUDE = {"image": ["none", "product"], "button": ["red"]}
FLAGS = "/ofrep/v1/evaluate/flags"


def request(path, fields, offer=H2C, chunk=None, padding=0, version="1.1"):
    body = b" " * padding + json.dumps(fields).encode()
    framing = "Transfer-Encoding: chunked" if chunk else f"Content-Length: {len(body)}"
    if chunk:
        parts = [body[at : at + chunk] for at in range(0, len(body), chunk)]
        body = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in [*parts, b""])
    return f"POST {path} HTTP/{version}\r\nHost: localhost\r\n{offer}{framing}\r\n\r\n".encode() + body


def decide(id, **options):
    return request("/v1/decide", {"experiment": "checkout", "id": id}, **options)


class Caller:
    """One connection. Replies are read by h11, which is strict about their framing."""

    def __init__(self, site):
        self.socket = socket.create_connection(("127.0.0.1", urlsplit(site.service.url).port), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._unread = b""

    def send(self, data, cuts=()):
        for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
            self.socket.sendall(data[start:end])
            time.sleep(0.002)  # so that the worker reads each piece by itself
        return self

    def reply(self):
        reader, status, body = h11.Connection(h11.CLIENT), None, b""
        reader.send(h11.Request(method="POST", target="/", headers=[("Host", "localhost")]))
        if self._unread:
            reader.receive_data(self._unread)
        while not isinstance(event := reader.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                reader.receive_data(self.socket.recv(65_536))
            elif isinstance(event, h11.Response):
                status = event.status_code
            else:
                body += event.data
        self._unread = reader.trailing_data[0]
        return status, json.loads(body) if body.startswith(b"{") else body

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()


@pytest.fixture
def caller(shared_site):
    with Caller(shared_site) as caller:
        yield caller


@pytest.mark.parametrize("chunk", [None, 7])
def test_every_route_gets_its_body_on_one_connection(shared_site, caller, chunk):
    def post(path, fields):
        status, reply = caller.send(request(path, fields, chunk=chunk)).reply()
        assert status == 200, reply
        return reply

    for visitor in map(str, range(10)):
        layout = Policy(shared_site.snapshot).decide(visitor, exclude=EXCLUDE).layout
        context = {"context": {"targetingKey": visitor, "exclude": EXCLUDE}}
        assert (
            post("/v1/decide", {"experiment": "checkout", "visitor": visitor, "exclude": EXCLUDE})["layout"] == layout
        )
        assert post(f"{FLAGS}/checkout", context)["value"] == layout
        assert post(FLAGS, context)["flags"][1]["value"] == layout
    assert post("/v1/impressions", [{"id": "h2c", "experiment": "checkout", "layout": LAYOUT}] * 2) == {"accepted": 2}
    assert post("/v1/conversions", {"impression": "h2c"}) == {"accepted": 1}
    assert caller.send(f"GET /readyz HTTP/1.1\r\nHost: localhost\r\n{H2C}\r\n".encode()).reply()[0] == 200
    assert "upgrade" not in shared_site.service.log().lower()


@pytest.mark.parametrize("chunk", [None, 16])
def test_a_request_may_be_split_at_any_byte(caller, chunk):
    data = decide("split", chunk=chunk)
    for cut in range(1, len(data)):
        assert caller.send(data, [cut]).reply()[1]["id"] == "split"


SHAPES = st.fixed_dictionaries(
    {
        "offer": st.sampled_from([H2C, WEBSOCKET, "", "Upgrade: h2c\r\n"]),
        "chunk": st.sampled_from([None, 50, 9000]),
        "padding": st.sampled_from([0, 0, 70_000]),
    }
)


@settings(max_examples=60)
@given(st.lists(SHAPES, min_size=1, max_size=6), st.lists(st.floats(0, 1), max_size=5))
def test_pipelined_requests_are_answered_in_order(shared_site, shapes, cuts):
    data = b"".join(decide(f"r{number}", **shape) for number, shape in enumerate(shapes))
    with Caller(shared_site) as caller:
        caller.send(data, sorted(int(cut * len(data)) for cut in cuts))
        assert [caller.reply()[1]["id"] for _ in shapes] == [f"r{number}" for number in range(len(shapes))]


@pytest.mark.parametrize("chunk", [None, 60_000])
def test_a_large_body_has_the_usual_limit_and_the_connection_goes_on(caller, chunk):
    assert caller.send(decide("large", chunk=chunk, padding=1_048_000)).reply()[1]["id"] == "large"
    assert caller.send(decide("too large", chunk=chunk, padding=1_048_576)).reply()[0] == 413
    assert caller.send(decide("next")).reply()[1]["id"] == "next"


def test_the_body_of_a_refused_request_is_not_taken_for_a_request(caller):
    inner = decide("inner", offer="")
    outer = f"POST /nothing HTTP/1.1\r\nHost: localhost\r\n{H2C}Content-Length: {len(inner)}\r\n\r\n".encode()
    assert caller.send(outer).reply()[0] == 404
    assert caller.send(inner + decide("next")).reply()[1]["id"] == "next"


@pytest.mark.parametrize("options", [{"offer": H2C + "Connection: close\r\n"}, {"version": "1.0"}])
def test_a_connections_last_request_keeps_its_body(caller, options):
    assert caller.send(decide("last", **options)).reply()[1]["id"] == "last"
    assert caller.socket.recv(1) == b""


@pytest.mark.parametrize("count", [0, 1, 3])
@pytest.mark.parametrize("record", [False, True])
def test_a_caller_that_has_stopped_sending_still_gets_its_replies(caller, count, record):
    asked = [
        request("/v1/decide", {"experiment": "checkout", "id": n, "record": record}, offer="") for n in range(count)
    ]
    caller.socket.sendall(b"".join(asked))
    caller.socket.shutdown(socket.SHUT_WR)
    assert [caller.reply()[1]["id"] for _ in asked] == list(map(str, range(count)))
    assert caller.socket.recv(1) == b""


def test_a_caller_that_stops_sending_in_the_body_is_dropped(caller):
    caller.send(decide("cut")[:-3]).socket.shutdown(socket.SHUT_WR)
    assert caller.socket.recv(1) == b""


def test_a_caller_that_waits_for_continue_is_told_to(caller):
    head, blank, body = decide("patient", offer=H2C + "Expect: 100-continue\r\n").partition(b"\r\n\r\n")
    assert caller.send(head + blank).socket.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    assert caller.send(body).reply()[1]["id"] == "patient"


@pytest.mark.parametrize(
    "data",
    [
        b"CONNECT localhost:1 HTTP/1.1\r\nHost: localhost\r\n\r\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        decide("two framings", offer=H2C + "Transfer-Encoding: chunked\r\n"),
        decide("bad chunk", chunk=1000).replace(b"\r\n0\r\n", b"\r\nxyz\r\n"),
    ],
    ids=["connect", "http2", "two framings", "bad chunk"],
)
def test_what_is_not_http_1_is_refused(shared_site, caller, data):
    assert caller.send(data).reply()[0] == 400
    assert "Traceback" not in shared_site.service.log()


def test_curl_with_http2(shared_site):
    body = json.dumps({"experiment": "checkout", "id": "curl"})
    command = [need("curl"), "--http2", "--noproxy", "*", "-v", "-d", body, f"{shared_site.service.url}/v1/decide"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Upgrade: h2c" in done.stderr
    assert json.loads(done.stdout)["id"] == "curl"
