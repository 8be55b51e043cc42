"""The worker under wrk, and `stream.Client`. Needs Linux and wrk. Name sections to run only those.

It starts a broker of its own, unless MVT_TEST_KAFKA names one.
"""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
from confluent_kafka import Producer

from stream import Client
from stream.records.snapshot import Origin
from tests.bench.backlog import broker_address
from tests.bench.decide_traffic import table, trained, visits, with_rules
from tests.bench.pages import PAGES, SPEED_PAGES
from tests.bench.serve_load import family_cpu_seconds, in_turns, load, wait_for
from tests.support.broker import free_port
from tests.support.processes import Site
from tests.support.serving import Topics

VISITORS = 2_000
H2C = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAAAAIAAAABAAMAAABk")
SHOWN = {"id": "i-1", "experiment": "small", "layout": {f"slot{s}": "variant1" for s in range(5)}}

snapshot_of = functools.cache(lambda name: trained(SPEED_PAGES[name]))


def ask(experiment, **more):
    """Requests of different visitors, each with a context of their own if the page has any."""
    contexts, same = visits(experiment, np.random.default_rng(1), VISITORS), {"experiment": experiment.name, **more}
    return [same | {"visitor": f"v-{n}"} | ({"context": each} if each else {}) for n, each in enumerate(contexts)]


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
    for name, experiment in SPEED_PAGES.items():
        flags = [{"context": {"targetingKey": each["visitor"], **each.get("context", {})}} for each in ask(experiment)]
        cases = {
            "decide": ("/v1/decide", ask(experiment)),
            "decide and record": ("/v1/decide", ask(experiment, record=True)),
            "decide with rules": ("/v1/decide", ask(with_rules(snapshot_of(name)).experiment)),
            "OFREP": (f"/ofrep/v1/evaluate/flags/{experiment.name}", flags),
        }
        runs = {case: functools.partial(load, worker, *request) for case, request in cases.items()}
        if name == "48 layouts":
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
    for name, path, bodies, size in [
        ("HTTP, one a request", "/v1/impressions", [SHOWN], 1),
        ("HTTP, 100 a request", "/v1/impressions", [[SHOWN] * 100], 100),
    ]:
        (got,) = in_turns(functools.partial(load, worker, path, bodies))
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
        rows.append([name, f"{family_cpu_seconds(server.process.pid):.2f}", f"{time.perf_counter() - began:.2f}"])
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
        address = stack.enter_context(broker_address())
        site = Site(address, Path(folder))
        topics = Topics(site.settings).create()
        for name in (site.settings.snapshots, site.settings.impressions):
            stack.callback(topics.delete, name)
        stack.callback(site.close)
        topics.publish(*map(snapshot_of, SPEED_PAGES), *(with_rules(snapshot_of(name)) for name in SPEED_PAGES))
        worker = site.worker().ready()
        for name in sys.argv[1:] or sections:
            sections[name](site, topics, worker)


if __name__ == "__main__":
    main()
