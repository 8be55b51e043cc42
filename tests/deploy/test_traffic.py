"""`mvt-stream traffic`. The stack's test shows it teaching an experiment."""

import os
import subprocess
import threading
from contextlib import closing
from wsgiref.simple_server import make_server

import pytest

from stream.demo.caller import Caller
from stream.errors import InputError
from tests.support.broker import free_port
from tests.support.processes import COMMAND, until
from tests.support.stack import DEPLOY

TRAFFIC = [*COMMAND, "traffic", DEPLOY / "example.toml", "--url"]


@pytest.mark.parametrize(
    "url", ["127.0.0.1:8080", "ftp://127.0.0.1", "http://127.0.0.1:port", "http://[", "http://", "http://127.0..1"]
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(InputError, match="--url"):
        Caller(url)


def test_a_server_that_is_no_worker_is_named():
    def site(environ, start):
        environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
        start("200 OK", [("Content-Type", "text/html")])
        return [b"<html>"]

    with (
        make_server("127.0.0.1", 0, site) as server,
        closing(Caller(f"http://127.0.0.1:{server.server_port}")) as caller,
    ):
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(InputError, match="give a worker's address"):
            caller.post("decide", {})


def test_it_sends_nothing_without_consent():
    done = subprocess.run([*TRAFFIC, f"http://127.0.0.1:{free_port()}"], capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert "made-up visitors" in done.stderr


def test_it_waits_for_a_worker_and_stops_at_a_wrong_key(site):
    port, log = free_port(), site.folder / "traffic.log"
    with log.open("w") as sink:
        command, variables = [*TRAFFIC, f"http://127.0.0.1:{port}", "--yes"], os.environ | {"MVT_API_KEY": "wrong"}
        traffic = subprocess.Popen(command, env=variables, stderr=sink)
    try:
        until(lambda: "trying again" in log.read_text(), 120, log.read_text)
        site.variables["MVT_API_KEY"] = "right"
        site.worker("--port", str(port))
        assert traffic.wait(120) == 2
    finally:
        traffic.kill()
    assert "API key is missing or wrong" in log.read_text().splitlines()[-1]
