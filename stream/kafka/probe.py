"""Keeps asking the brokers where the input topics end.

A consumer gets no records both when there is no traffic and when Kafka is down. These answers tell the two apart.
"""

import threading
import time
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from stream.errors import Unavailable
from stream.kafka.cluster import Cluster, TopicInfo
from stream.kafka.progress import PartitionKey

_PERIOD_SECONDS = 0.25
_SLOW_MS = 500


class Probe(NamedTuple):
    time_ms: int  # from before it was asked
    ids: dict[str, str]
    ends: dict[PartitionKey, int]  # beyond any open transaction, so that one counts as lag
    after_failure: bool = False
    failover: bool = False  # since the last probe, partitions moved to other brokers while some broker kept answering


class Prober:
    """Has a thread of its own, so that neither fetches nor the learner's work delay it."""

    def __init__(self, cluster: Cluster, topics: Collection[str], if_missing: str) -> None:
        """`if_missing` says what to do about a topic that does not exist."""
        self.probes: deque[Probe] = deque(maxlen=1000)
        self.trouble: str | None = None
        self.cluster = cluster
        self._topics, self._if_missing = topics, if_missing
        self._stop = threading.Event()
        self._leaders: list[tuple[int | None, ...]] = []
        self._probed_at = float("-inf")

    def start(self) -> None:
        threading.Thread(target=self._run, name="mvt-probe", daemon=True).start()

    def stop(self) -> None:
        self._stop.set()

    def ask(self) -> Probe:
        """Raises Unavailable."""
        time_ms, topics, ends = self._read_ends()
        if now_ms() > time_ms + _SLOW_MS:
            # A slow answer may span a fault. Its time and leaders would be from before the fault ended, so ask again.
            time_ms, topics, ends = self._read_ends()
        leaders = [topic.leaders for topic in topics.values()]
        failover = leaders != self._leaders and self.cluster.requests.answering_since <= self._probed_at
        self._leaders, self._probed_at = leaders, time.monotonic()
        ids = {name: topic.id for name, topic in topics.items()}
        return Probe(time_ms, ids, ends, self.trouble is not None, failover)

    def _read_ends(self) -> tuple[int, dict[str, TopicInfo], dict[PartitionKey, int]]:
        time_ms = now_ms()
        topics = self.cluster.describe(self._topics)
        if missing := [name for name, topic in topics.items() if not topic.partitions]:
            raise Unavailable(f"topic {missing[0]} does not exist; {self._if_missing}")
        keys = [(name, number) for name, topic in topics.items() for number in range(topic.partitions)]
        return time_ms, topics, self.cluster.end_offsets(keys)

    def _run(self) -> None:
        while not self._stop.wait(_PERIOD_SECONDS):
            try:
                self.probes.append(self.ask())
                self.trouble = None
            except Unavailable as error:
                self.trouble = str(error)


def now_ms() -> int:
    return time.time_ns() // 1_000_000
