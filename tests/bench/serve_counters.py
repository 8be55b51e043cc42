"""The worker's counters against prometheus-client's multiprocess mode. `tests.bench.serve` runs it."""

import functools
import os
import statistics
import time

from prometheus_client import Counter, Histogram

from stream import Policy, metrics
from stream.worker.counters import SharedCounters
from stream.worker.meter import LATENCY_BOUNDS, Meter
from tests.bench.decide_traffic import table
from tests.bench.pages import PAGES
from tests.support.snapshots import snapshot_of


def cached(kind, metric, **options):
    """Each series is looked up once, which is the quickest way to use the library."""
    return functools.cache(kind(metric.name, metric.help, metric.labels, **options).labels)


class LibraryMeter:
    def __init__(self):
        self._decisions = cached(Counter, metrics.DECISIONS)
        self._variants = cached(Counter, metrics.VARIANT_DECISIONS)
        self._requests = cached(Counter, metrics.REQUESTS)
        self._seconds = cached(Histogram, metrics.REQUEST_SECONDS, buckets=LATENCY_BOUNDS)

    def decided(self, experiment, decision):
        self._decisions(experiment, decision.arm).inc()
        for slot, variant in decision.layout.items():
            self._variants(experiment, slot, variant).inc()

    def answered(self, route, status, seconds):
        self._requests(route, status).inc()
        self._seconds(route).observe(seconds)


def cpu_us(meter, name, decisions):
    began = time.process_time()
    for decision in decisions:
        meter.decided(name, decision)
        meter.answered("/v1/decide", 200, 0.00005)
    return (time.process_time() - began) / len(decisions) * 1e6


if __name__ == "__main__":
    assert "PROMETHEUS_MULTIPROC_DIR" in os.environ, "without it the library counts in one process alone"
    meters = [Meter([SharedCounters()], 0), LibraryMeter()]
    rows = [["Counting a decision and its reply", "CPU µs", "prometheus-client's multiprocess mode"]]
    for title, experiment in PAGES.items():
        decisions = Policy(snapshot_of(experiment)).decide_many(list(range(5000)))
        turns = [[cpu_us(meter, experiment.name, decisions) for meter in meters] for _ in range(7)]
        rows.append([title, *(f"{statistics.median(costs):.1f}" for costs in zip(*turns, strict=True))])
    table(*rows)
