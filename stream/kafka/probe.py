"""Asks the brokers where the input topics end. An outage looks like silence; only a live answer tells them apart."""

import threading
import time
from collections import deque
from typing import NamedTuple

from stream.errors import Unavailable
from stream.kafka.cluster import Cluster
from stream.kafka.progress import Place

_PERIOD_SECONDS = 0.25


class Probe(NamedTuple):
    time_ms: int  # from before it was asked
    ids: dict[str, str]
    ends: dict[Place, int]  # beyond any open transaction, so that one counts as lag
    after_failure: bool = False


class Prober:
    """Has a thread of its own, so that neither fetches nor the learner's work delay it."""

    def __init__(self, cluster: Cluster) -> None:
        self.probes: deque[Probe] = deque(maxlen=1000)
        self.trouble: str | None = None
        self.cluster = cluster
        self._stop = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="mvt-probe", daemon=True).start()

    def stop(self) -> None:
        self._stop.set()

    def ask(self) -> Probe:
        """Raises Unavailable."""
        time_ms, settings = now_ms(), self.cluster.settings
        topics = self.cluster.describe([settings.impressions, settings.conversions])
        if missing := [name for name, topic in topics.items() if not topic.partitions]:
            raise Unavailable(f"topic {missing[0]} does not exist; `mvt-stream apply` creates it")
        places = [(name, number) for name, topic in topics.items() for number in range(topic.partitions)]
        ids = {name: topic.id for name, topic in topics.items()}
        return Probe(time_ms, ids, self.cluster.end_offsets(places), self.trouble is not None)

    def _run(self) -> None:
        while not self._stop.wait(_PERIOD_SECONDS):
            try:
                self.probes.append(self.ask())
                self.trouble = None
            except Unavailable as error:
                self.trouble = str(error)


def now_ms() -> int:
    return time.time_ns() // 1_000_000
