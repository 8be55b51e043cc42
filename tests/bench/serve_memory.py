"""A worker's memory with many experiments, once it is ready and after each has had visitors. Needs Linux and wrk.

python -m tests.bench.serve_memory [EXPERIMENTS ...]
"""

import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from tests.bench.backlog import broker_address
from tests.bench.decide_traffic import table, trained, visits
from tests.bench.pages import SPEED_PAGES
from tests.bench.serve_load import load, wait_for
from tests.bench.usage import cpu_seconds, peak_mb
from tests.support.processes import Site
from tests.support.serving import Topics, http

VISITORS, SECONDS = 50_000, 4


def renamed(snapshot, number):
    """Another experiment with the same posterior. One variant's name differs too, so that no tables are shared."""
    experiment, name = snapshot.experiment, f"{snapshot.experiment.name}-{number}"
    variants = (*experiment.slots["slot0"][:-1], name)
    columns = [replace(each, values=variants) if each.name == "slot0" else each for each in snapshot.catalog.columns]
    return replace(
        snapshot,
        origin=replace(snapshot.origin, name=name),
        experiment=replace(experiment, name=name, slots=experiment.slots | {"slot0": list(variants)}),
        catalog=replace(snapshot.catalog, columns=tuple(columns)),
    )


def resident_mb(pid):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def measure(site, topics, snapshot, count):
    name, contexts = snapshot.experiment.name, visits(snapshot.experiment, np.random.default_rng(1), VISITORS)
    for start in range(0, count, 100):
        topics.publish(*(renamed(snapshot, number) for number in range(start, min(start + 100, count))))
    worker = site.worker()
    wait_for(worker.url)
    pid = worker.process.pid
    to_start, ready = cpu_seconds(pid), resident_mb(pid)
    bodies = [{"experiment": f"{name}-{n % count}", "visitor": n, "context": each} for n, each in enumerate(contexts)]
    served = load(worker, "/v1/decide", bodies, seconds=SECONDS)
    with http(worker) as web:
        began = time.perf_counter()
        web.get("/metrics").raise_for_status()
        scrape = time.perf_counter() - began
    memory = (f"{mb:.0f}" for mb in (ready, resident_mb(pid), peak_mb(pid)))
    return *memory, f"{to_start:.1f}", f"{served.cpu_us:.0f}", f"{scrape:.2f}"


def main(counts):
    rows = [
        [
            "Page",
            "Experiments",
            "MB, ready",
            "Later",
            "Peak",
            "Start, CPU s",
            "Request, µs",
            "/metrics, s",
        ]
    ]
    with tempfile.TemporaryDirectory() as folder, broker_address() as address:
        for title, experiment in SPEED_PAGES.items():
            snapshot = trained(experiment)
            for count in counts:
                site = Site(address, Path(folder))
                topics = Topics(site.settings).create(site.settings.snapshots)
                try:
                    rows.append([title, f"{count:,}", *measure(site, topics, snapshot, count)])
                finally:
                    site.close()
                    topics.delete(site.settings.snapshots)
    table(*rows)


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or [1, 1_000])
