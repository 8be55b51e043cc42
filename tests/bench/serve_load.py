"""Loads a server on loopback with wrk. CPU time is that of the server's processes alone."""

import contextlib
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np

from tests.bench.usage import cpu_seconds

SECONDS, REPEATS = 2, 3
SCRIPT = """
local requests, at = {}, 0
function init(arguments)
  for body in io.lines(arguments[1]) do requests[#requests + 1] = wrk.format("POST", nil, nil, body) end
end
function request() at = at % #requests + 1; return requests[at] end
function done(total, latency)
  local e = total.errors
  print(total.requests, total.duration, latency:percentile(99), e.connect + e.read + e.write + e.status + e.timeout)
end
"""


class Load(NamedTuple):
    cpu_us: float
    per_second: float
    p99_ms: float
    requests: int


def family_cpu_seconds(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return cpu_seconds(pid) + sum(map(family_cpu_seconds, children))


def load(server, path, bodies, connections=32, delay_ms=0, seconds=SECONDS, headers=()):
    """Posts the bodies in turn, over and over."""
    with tempfile.TemporaryDirectory() as folder:
        script, lines = Path(folder, "script.lua"), Path(folder, "bodies")
        script.write_text(SCRIPT + (f"function delay() return {delay_ms} end" if delay_ms else ""))
        lines.write_text("\n".join(map(json.dumps, bodies)))
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "-s", script]
        command += [*(f"--header={header}" for header in headers), server.url + path, "--", lines]
        before = family_cpu_seconds(server.process.pid)
        requests, wall_us, p99_us, errors = map(int, subprocess.check_output(command).splitlines()[-1].split())
    assert errors == 0, f"{errors} requests to {path} failed"
    cpu_us = (family_cpu_seconds(server.process.pid) - before) * 1e6
    return Load(cpu_us / requests, requests / wall_us * 1e6, p99_us / 1000, requests)


def in_turns(*runs):
    """Each run's median. They take turns, so that noise falls on all."""
    return [Load(*row) for row in np.median([[run() for run in runs] for _ in range(REPEATS)], axis=0)]


def wait_for(url):
    with httpx.Client(trust_env=False, verify=False, timeout=120) as web:
        for _ in range(6000):
            with contextlib.suppress(httpx.TransportError):
                if web.get(url + "/readyz").status_code != 503:
                    return
            time.sleep(0.02)
    raise TimeoutError(url)
