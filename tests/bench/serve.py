"""The worker under wrk, and `stream.Client`. Needs Linux and wrk. Name sections to run only those.

It starts a broker of its own, unless MVT_TEST_KAFKA names one. CPU time is that of the serving processes alone.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx
import msgspec
import numpy as np
from confluent_kafka import Producer

from stream import Client
from stream.records.snapshot import Origin
from tests.bench.decide_traffic import table, trained, with_rules
from tests.bench.pages import PAGES
from tests.support.broker import Broker, free_port
from tests.support.processes import Site
from tests.support.serving import Topics

SECONDS, REPEATS = 2, 3
SCRIPT = """
local requests, at = {}, 0
function init()
  for n = 1, 500 do requests[n] = wrk.format("POST", nil, nil, (string.gsub([==[%s]==], "NUMBER", n))) end
end
function request() at = at %% #requests + 1; return requests[at] end
function done(total, latency)
  local e = total.errors
  print(total.requests, total.duration, latency:percentile(99), e.connect + e.read + e.write + e.status + e.timeout)
end
"""
H2C = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAAAAIAAAABAAMAAABk")
SHOWN = {"id": "i-NUMBER", "experiment": "small", "layout": {f"slot{s}": "variant1" for s in range(5)}}

snapshot_of = functools.cache(lambda name: trained(PAGES[name]))


class Load(NamedTuple):
    cpu_us: float
    per_second: float
    p99_ms: float
    requests: int


def cpu_seconds(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK") + sum(map(cpu_seconds, children))


def load(server, path, body, connections=32, delay_ms=0, seconds=SECONDS, headers=()):
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(SCRIPT % json.dumps(body) + (f"function delay() return {delay_ms} end" if delay_ms else ""))
        script.flush()
        before = cpu_seconds(server.process.pid)
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "-s", script.name, server.url + path]
        command += [f"--header={header}" for header in headers]
        requests, wall_us, p99_us, errors = map(int, subprocess.check_output(command).splitlines()[-1].split())
    assert errors == 0, f"{errors} requests to {path} failed"
    cpu_us = (cpu_seconds(server.process.pid) - before) * 1e6
    return Load(cpu_us / requests, requests / wall_us * 1e6, p99_us / 1000, requests)


def in_turns(*runs):
    """Each run's median. They take turns, so that noise falls on all."""
    return [Load(*row) for row in np.median([[run() for run in runs] for _ in range(REPEATS)], axis=0)]


def ask(experiment, **more):
    context = {"context": {"device": "mobile"}} if experiment.context else {}
    return {"experiment": experiment.name, "visitor": "visitor-NUMBER", **context, **more}


def wait_for(url):
    with httpx.Client(trust_env=False, verify=False, timeout=120) as web:
        for _ in range(6000):
            with contextlib.suppress(httpx.TransportError):
                if web.get(url + "/readyz").status_code != 503:
                    return
            time.sleep(0.02)
    raise TimeoutError(url)


class Floor:
    def __init__(self):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.process = subprocess.Popen([sys.executable, "-m", "tests.bench.serve_floor", str(port)])

    def kill(self):
        self.process.kill()


def decisions(site, topics, worker):
    site.services.append(floor := Floor())
    wait_for(floor.url)
    rows = [["Request", "CPU µs", "Floor's CPU µs", "Share of floor, by CPU", "A second", "By wall time"]]
    for name, experiment in PAGES.items():
        flag = {"context": {"targetingKey": "visitor-NUMBER", "device": "mobile"}}
        cases = {
            "decide": ("/v1/decide", ask(experiment)),
            "decide with rules": ("/v1/decide", ask(with_rules(experiment))),
            "OFREP": (f"/ofrep/v1/evaluate/flags/{experiment.name}", flag),
        }
        runs = {case: functools.partial(load, worker, *request) for case, request in cases.items()}
        runs["decide, offering h2c as Java does"] = functools.partial(runs["decide"], headers=H2C)
        base, *ours = in_turns(functools.partial(load, floor, *cases["decide"]), *runs.values())
        for case, got in zip(runs, ours, strict=True):
            cpu = [f"{got.cpu_us:.0f}", f"{base.cpu_us:.0f}", f"{base.cpu_us / got.cpu_us:.2f}"]
            rows.append([f"{name}: {case}", *cpu, f"{got.per_second:,.0f}", f"{got.per_second / base.per_second:.2f}"])
    table(*rows)


def tail(site, topics, worker):
    producer, sequences = Producer(topics.config), iter(range(1000, 10**6))

    def while_snapshots_arrive(snapshot, run):
        stop, name = threading.Event(), snapshot.experiment.name

        def publish():
            while not stop.wait(1):
                origin = Origin(name=name, sequence=next(sequences))
                topics.publish(msgspec.structs.replace(snapshot, origin=origin), producer=producer)

        (thread := threading.Thread(target=publish)).start()
        try:
            return run()
        finally:
            stop.set()
            thread.join()
            assert worker.metric("mvt_snapshot_sequence", experiment=name) >= 1000

    rows = [["At half load", "Requests a second", "p99 ms", "With a snapshot a second", "Ratio"]]
    for name, experiment in PAGES.items():
        most = load(worker, "/v1/decide", ask(experiment)).per_second
        # Each connection pauses for 4 ms between requests, so their number sets the rate.
        run = functools.partial(load, worker, "/v1/decide", ask(experiment), round(most / 2 * 0.0045), 4, 4)
        quiet, busy = in_turns(run, functools.partial(while_snapshots_arrive, snapshot_of(name), run))
        tails = (f"{value:.2f}" for value in (quiet.p99_ms, busy.p99_ms, busy.p99_ms / quiet.p99_ms))
        rows.append([name, f"{busy.per_second:,.0f} of {most:,.0f}", *tails])
    table(*rows)


def events(site, topics, worker):
    rows = [["Events, each confirmed by Kafka", "CPU µs an event", "Events a second"]]
    for name, path, body, size in [
        ("HTTP, one a request", "/v1/impressions", SHOWN, 1),
        ("HTTP, 100 a request", "/v1/impressions", [SHOWN] * 100, 100),
        ("HTTP, decide and record", "/v1/decide", ask(PAGES["48 layouts"], record=True), 1),
    ]:
        (got,) = in_turns(functools.partial(load, worker, path, body))
        rows.append([f"{name}, 32 connections", f"{got.cpu_us / size:.1f}", f"{got.per_second * size:,.0f}"])
    with Client(site.settings) as client, ThreadPoolExecutor(16) as pool:
        client.impression(**SHOWN)
        for name, count, run in [
            ("one a call", 2000, lambda count: [client.impression(**SHOWN) for _ in range(count)]),
            (
                "one a call, 16 threads",
                10_000,
                lambda n: list(pool.map(lambda _: client.impression(**SHOWN), range(n))),
            ),
            ("one list", 200_000, lambda count: client.impressions([SHOWN] * count)),
        ]:
            cpu, wall = time.process_time(), time.perf_counter()
            run(count)
            cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
            rows.append([f"Client, {name}", f"{cpu / count * 1e6:.1f}", f"{count / wall:,.0f}"])
    table(*rows)


def processes(site, topics, worker):
    rows = [
        ["10 slots of 8", "CPU µs", "Requests a second", "Cores used", "Replies wrk counted", "Decisions in /metrics"]
    ]
    for count in (1, 2):
        server = site.worker("--workers", str(count)).ready()
        got = load(server, "/v1/decide", ask(PAGES["10 slots of 8"]), 64, seconds=5)
        speed = [f"{got.cpu_us:.0f}", f"{got.per_second:,.0f}", f"{got.cpu_us * got.per_second / 1e6:.2f}"]
        rows.append([f"--workers {count}", *speed, f"{got.requests:,}", f"{server.metric('mvt_decisions_total'):,.0f}"])
        server.kill()
    table(*rows)


def start(site, topics, worker):
    def time_to_ready(name):
        began, server = time.perf_counter(), site.worker()
        wait_for(server.url)
        rows.append([name, f"{cpu_seconds(server.process.pid):.2f}", f"{time.perf_counter() - began:.2f}"])
        server.kill()

    rows = [["From start to ready", "CPU s", "Wall s"]]
    site.variables["NUMBA_CACHE_DIR"] = str(site.folder / "kernels")
    time_to_ready("The first time, compiling")
    time_to_ready("After that")
    topics.publish(*[snapshot_of("10 slots of 8")] * 3000)
    time_to_ready("Behind 3,000 snapshots of 10 slots of 8")
    table(*rows)


def counters(site, topics, worker):
    """What it costs to count one decision and its reply, here and in prometheus-client's multiprocess mode."""
    variables = os.environ | {"PROMETHEUS_MULTIPROC_DIR": tempfile.mkdtemp(dir=site.folder)}  # read on import
    subprocess.run([sys.executable, "-m", "tests.bench.serve_counters"], env=variables, check=True)


def main():
    sections = {section.__name__: section for section in (decisions, tail, events, processes, start, counters)}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        if not (address := os.environ.get("MVT_TEST_KAFKA")):
            broker = Broker(Path(folder) / "kafka").start()
            stack.callback(broker.stop)
            address = broker.address
        site = Site(address, Path(folder))
        topics = Topics(site.settings).create()
        for name in (site.settings.snapshots, site.settings.impressions):
            stack.callback(topics.delete, name)
        stack.callback(site.close)
        topics.publish(*map(snapshot_of, PAGES), *(trained(with_rules(page)) for page in PAGES.values()))
        worker = site.worker().ready()
        for name in sys.argv[1:] or sections:
            sections[name](site, topics, worker)


if __name__ == "__main__":
    main()
