"""Ingest's metrics and health check. Counts are this process's own, and include what it reads again after a fault."""

import time
from collections.abc import Iterable, Mapping
from typing import get_args

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from stream import metrics
from stream.exposition import Sample, families
from stream.ingest.file import SourcesFile
from stream.ingest.router import Fate

_STUCK_SECONDS = 60.0


class IngestMonitor(Collector):
    def __init__(self, file: SourcesFile) -> None:
        self.records = {(topic, fate): 0 for topic in file.rules for fate in get_args(Fate)}
        self.events = {(topic, rule.name): 0 for topic, rules in file.rules.items() for rule in rules}
        self.faults = 0
        self.waiting = False  # for Schema Registry
        self._topics = list(file.rules)
        self._lags: Mapping[str, int] = {}
        self._reported_at: float | None = None

    def reported(self, lags: Mapping[str, int]) -> None:
        """Call whenever all is well, also with no partitions to read."""
        self._lags, self._reported_at = lags, time.monotonic()

    def not_ready(self) -> str | None:
        if self.waiting:
            return "waiting for Schema Registry"
        if self._reported_at is None:
            return "not relaying yet"
        return "cannot use Kafka" if time.monotonic() > self._reported_at + _STUCK_SECONDS else None

    def collect(self) -> Iterable[Metric]:
        samples: list[Sample] = [(metrics.INGEST_FAULTS, (), self.faults), (metrics.INGEST_WAITING, (), self.waiting)]
        samples += [(metrics.INGEST_RECORDS, labels, count) for labels, count in self.records.items()]
        samples += [(metrics.INGEST_EVENTS, labels, count) for labels, count in self.events.items()]
        samples += [(metrics.INGEST_LAG, (topic,), self._lags.get(topic, 0)) for topic in self._topics]
        return families(samples)
