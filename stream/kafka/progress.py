"""Works out the watermark from what has been read. No I/O and no clock: times come in as arguments.

- A partition's progress is the highest min(event time, append time) read, or T once the end offset that a probe
  saw at wall time T is reached. The watermark is the least progress, and never beyond the last probe.
- A silence in which no probe was answered may have been an outage, with events still in producers' buffers. Progress
  stays at its start until they have had time to flush. That holds in a backlog too, by append times.
- A failover is a short silence in which partitions moved to brokers that were up all along. Producers need only
  learn of the move, so they get less time than after an outage, when they must also connect again.
- A silence that ends well within the least grace holds nothing back: the rest of the grace is time enough to flush.
- The partitions of each source that `ingest` relays count too, with the progress that it reports (see sources.py).
"""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import TypeAlias

import msgspec
import numpy as np

from stream.arrays import Ints

PartitionKey: TypeAlias = tuple[str, int]  # a topic and a partition

FLUSH_MS = 15_000
FAILOVER_FLUSH_MS = 4_000
_LONGEST_FAILOVER_MS = 30_000
_LEAST_SILENCE_MS = 2_000
_PROBES_KEPT = 64


class Partition(msgspec.Struct):
    offset: int = 0  # the next to read
    progress_ms: int = 0
    seen_ms: int = 0  # the last append time read, or probe reached
    silences: list[tuple[int, int]] = []  # (progress stays here, until `seen_ms` is here)
    lost: bool = False  # records before `offset` were never read, and when they end is not yet known

    @property
    def safe_ms(self) -> int:
        return min(self.progress_ms, self.silences[0][0]) if self.silences else self.progress_ms


class SourcePartition(Partition):
    sequence: int = -1  # every event up to this one has been read


class Source(msgspec.Struct):
    """A topic that `ingest` relays to an input topic."""

    topic: str
    group: str
    topic_id: str
    first_heard_ms: int
    edition: str = ""
    partitions: list[SourcePartition] = []

    @property
    def safe_ms(self) -> int:
        return min(partition.safe_ms for partition in self.partitions)


class Topic(msgspec.Struct):
    id: str = ""
    partitions: list[Partition] = []
    gaps: int = 0
    records_lost: int = 0  # as far as can be known
    sources: dict[str, Source] = {}


class ProgressState(msgspec.Struct):
    topics: dict[str, Topic] = {}
    outages: list[tuple[int, int]] = []  # (the watermark stays here, until a probe is here)


class Progress:
    def __init__(self, state: ProgressState, flush_ms: int = FLUSH_MS) -> None:
        self.state = state
        self.graces_ms: Collection[int] = ()
        self.ends: Mapping[PartitionKey, int] = {}
        self.losses: list[tuple[str, int, int]] = []  # topic, and the span of append times; the caller empties it
        self._flush_ms = flush_ms
        self._probes: dict[PartitionKey, deque[tuple[int, int]]] = {}
        self._probed_ms = 0
        self._failover_ms = (0, 0)  # the start and end of the last one
        self._watched_since_ms = 0  # probes have been answered without a break from then on

    def __getitem__(self, key: PartitionKey) -> Partition:
        return self.state.topics[key[0]].partitions[key[1]]

    def __iter__(self) -> Iterator[tuple[PartitionKey, Partition]]:
        for name, topic in self.state.topics.items():
            for number, partition in enumerate(topic.partitions):
                yield (name, number), partition

    def least_ms(self) -> int:
        return min((partition.safe_ms for _, partition in self), default=0)

    def inputs_ms(self) -> int:
        """Where the watermark would be with no sources."""
        return min(self.least_ms(), self._probed_ms, *(stays_ms for stays_ms, _ in self.state.outages))

    def watermark_ms(self) -> int:
        sources = (source for topic in self.state.topics.values() for source in topic.sources.values())
        return min([self.inputs_ms(), *(source.safe_ms for source in sources)])

    def lag(self, topic: str) -> int:
        return sum(max(0, end - self[key].offset) for key, end in self.ends.items() if key[0] == topic)

    def probed(
        self, time_ms: int, ends: Mapping[PartitionKey, int], *, after_failure: bool, failover: bool = False
    ) -> None:
        """These were the end offsets at a moment after `time_ms`."""
        silence_ms = time_ms - self._probed_ms
        if failover and silence_ms <= _LONGEST_FAILOVER_MS:
            self._failover_ms = self._probed_ms, time_ms
        if silence_ms > self._harmless_silence_ms() or (after_failure and not self._well_within_grace(silence_ms)):
            if self._probed_ms:
                self.state.outages.append((self._probed_ms, self._flushed_ms(self._probed_ms, time_ms)))
            self._watched_since_ms = time_ms
        self._probed_ms, self.ends = time_ms, ends
        self.state.outages = [outage for outage in self.state.outages if outage[1] > time_ms]
        for key, end in ends.items():
            self._probes.setdefault(key, deque(maxlen=_PROBES_KEPT)).append((end, time_ms))
            self.reached(key, self[key].offset)

    def read(self, key: PartitionKey, progress_ms: int, append_ms: Ints, next_offset: int) -> None:
        """A run of records: the highest min(event time, append time) among them, and each one's append time."""
        partition = self[key]
        self._advance_seen(key[0], partition, int(append_ms[0]))
        if append_ms[0] < self._watched_since_ms:
            for index in np.flatnonzero(np.diff(append_ms) > self._harmless_silence_ms()):
                partition.seen_ms = max(partition.seen_ms, int(append_ms[index]))
                self._advance_seen(key[0], partition, int(append_ms[index + 1]))
        partition.seen_ms = max(partition.seen_ms, int(append_ms[-1]))
        self._advance_seen(key[0], partition, partition.seen_ms)
        partition.progress_ms = max(partition.progress_ms, progress_ms)
        self.reached(key, next_offset)

    def reached(self, key: PartitionKey, offset: int) -> None:
        """Everything before this offset has been read."""
        partition, probes = self[key], self._probes.get(key)
        partition.offset = max(partition.offset, offset)
        while probes and probes[0][0] <= partition.offset:
            self.advance(key[0], partition, probes.popleft()[1])

    def advance(self, topic: str, partition: Partition, time_ms: int) -> None:
        """All that this partition of the topic, or of one of its sources, had at that time has been read."""
        self._advance_seen(topic, partition, time_ms)
        partition.progress_ms = max(partition.progress_ms, time_ms)

    def _advance_seen(self, topic: str, partition: Partition, time_ms: int) -> None:
        if partition.lost:
            partition.lost = False
            # Relayed events can be much older than their append times.
            sources_ms = (source.safe_ms for source in self.state.topics[topic].sources.values())
            self.losses.append((topic, min([partition.safe_ms, *sources_ms]), time_ms))
        end_ms = min(time_ms, self._watched_since_ms)
        if partition.seen_ms and end_ms - partition.seen_ms > self._harmless_silence_ms():
            partition.silences.append((partition.seen_ms, self._flushed_ms(partition.seen_ms, end_ms)))
        partition.seen_ms = max(partition.seen_ms, time_ms)
        while partition.silences and partition.silences[0][1] <= partition.seen_ms:
            del partition.silences[0]

    def _harmless_silence_ms(self) -> int:
        """A silence within the grace makes nothing late."""
        return max(_LEAST_SILENCE_MS, min(self.graces_ms, default=0))

    def _well_within_grace(self, silence_ms: int) -> bool:
        return min(self.graces_ms, default=0) - silence_ms >= max(self._flush_ms, silence_ms)

    def _flushed_ms(self, start_ms: int, end_ms: int) -> int:
        """When producers have had time to send what they buffered during this silence."""
        if not self._flush_ms:
            return end_ms
        # A partition's last record may lie a little before the last probe that was answered.
        if self._failover_ms[0] - _LEAST_SILENCE_MS <= start_ms and end_ms <= self._failover_ms[1]:
            return end_ms + FAILOVER_FLUSH_MS
        affected = [grace for grace in self.graces_ms if grace < end_ms - start_ms]
        return end_ms + max(self._flush_ms, min(self.graces_ms, default=0), *affected)
