"""The worker's metrics."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from stream import metrics
from stream.client.follow import Follower
from stream.decide.decision import Decision
from stream.records.latest import SkipReason
from stream.worker.counters import Series, SharedCounters, totals

LATENCY_BOUNDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0)
_BUCKETS = (*map(str, LATENCY_BOUNDS), "+Inf")
_COUNTERS = (
    metrics.DECISIONS,
    metrics.VARIANT_DECISIONS,
    metrics.TOKENS,
    metrics.REQUESTS,
    metrics.EVENTS_SENT,
    metrics.SNAPSHOTS_SKIPPED,
)
_DECISIONS, _VARIANTS = metrics.DECISIONS.name, metrics.VARIANT_DECISIONS.name
_REQUESTS, _SECONDS = metrics.REQUESTS.name, metrics.REQUEST_SECONDS.name


class Meter:
    """Counts in this process's own counters, and reports the sum over all the processes."""

    def __init__(self, counters: Sequence[SharedCounters], own: int) -> None:
        counters[own].resume()
        self._counters, self._values, self._index = counters, counters[own].values, counters[own].index
        self._variants: dict[str, dict[tuple[str, str], int]] = defaultdict(dict)
        self._reply_indexes = cache(self._find_reply_indexes)
        # From zero, so that Prometheus sees the first one as an increase.
        self.skipped("unreadable", 0)
        self.skipped("older", 0)
        for kind in ("impression", "conversion", "alias"):
            self.sent(kind, 0, acknowledged=True)
            self.sent(kind, 0, acknowledged=False)

    def decided(self, experiment: str, decision: Decision) -> None:
        values = self._values
        values[self._index(_DECISIONS, experiment, decision.arm)] += 1
        if decision.token_status:
            values[self._index(metrics.TOKENS.name, experiment, decision.token_status)] += 1
        indexes = self._variants[experiment]
        for choice in decision.layout.items():
            values[indexes.get(choice) or indexes.setdefault(choice, self._index(_VARIANTS, experiment, *choice))] += 1

    def answered(self, route: str, status: int, seconds: float) -> None:
        count, total, buckets = self._reply_indexes(route, status)
        self._values[count] += 1
        self._values[total] += seconds
        self._values[buckets[bisect_left(LATENCY_BOUNDS, seconds)]] += 1

    def sent(self, kind: str, count: int, *, acknowledged: bool) -> None:
        result = "acknowledged" if acknowledged else "unconfirmed"
        self._values[self._index(metrics.EVENTS_SENT.name, kind, result)] += count

    def skipped(self, reason: SkipReason, count: int) -> None:
        self._values[self._index(metrics.SNAPSHOTS_SKIPPED.name, reason)] += count

    def exposition(self, follower: Follower) -> bytes:
        return generate_latest(_Scrape(totals(self._counters), follower))

    def _find_reply_indexes(self, route: str, status: int) -> tuple[int, int, list[int]]:
        buckets = [self._index(_SECONDS, route, bucket) for bucket in _BUCKETS]
        return self._index(_REQUESTS, route, str(status)), self._index(_SECONDS, route, "sum"), buckets


class _Scrape:
    def __init__(self, sums: dict[str, dict[Series, float]], follower: Follower) -> None:
        self._sums, self._follower = sums, follower

    def collect(self) -> Iterator[Metric]:
        for metric in _COUNTERS:
            yield _family(metric, self._sums[metric.name])
        yield self._latency()
        origins = {(name,): policy.snapshot.origin for name, policy in self._follower.policies.items()}
        ages: dict[Series, float] = {key: max(0, time.time() - o.published_ms / 1000) for key, o in origins.items()}
        yield _family(metrics.SNAPSHOT_AGE, ages)
        yield _family(metrics.SNAPSHOT_SEQUENCE, {key: origin.sequence for key, origin in origins.items()})
        yield _family(metrics.WORKER_READY, {(): self._follower.ready})
        yield _family(metrics.WORKER_CONNECTED, {(): self._follower.connected})
        yield _family(metrics.WORKER_HEARS_COMMANDS, {(): self._follower.hears_commands})

    def _latency(self) -> Metric:
        metric, sums = metrics.REQUEST_SECONDS, self._sums[_SECONDS]
        family = HistogramMetricFamily(metric.name, metric.help, labels=metric.labels)
        for route in sorted({route for route, _ in sums}):
            counts = accumulate(sums[route, bucket] for bucket in _BUCKETS)
            family.add_metric([route], list(zip(_BUCKETS, counts, strict=True)), sums[route, "sum"])
        return family


def _family(metric: metrics.Metric, values: dict[Series, float]) -> Metric:
    kind = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
    family = kind(metric.name, metric.help, labels=metric.labels)
    for labels, value in values.items():
        family.add_metric(labels, value)
    return family
