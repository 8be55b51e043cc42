"""Reads partitions of topics that belong to someone else, and knows up to what time each has been read.

The records' own timestamps are not trusted for that, since one producer's fast clock would close every window. A
partition has been read up to time T once the end offset that a probe saw at T is reached.
"""

import time
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from stream.errors import InputError, Unavailable
from stream.kafka.cluster import ANSWER_SECONDS, Cluster
from stream.kafka.connect import cannot_read, client, translating_errors
from stream.kafka.log import SILENCE_SECONDS, reading
from stream.kafka.markers import MAX_PARTITIONS, Position
from stream.kafka.probe import Probe, Prober
from stream.kafka.progress import PartitionKey
from stream.kafka.settings import Settings

_BATCH = 2_000
_WAIT_SECONDS = 0.1
_PROBES_KEPT = 1_024
_IF_MISSING = "correct `topic` in the sources file, or have it created"


@dataclass
class Cursor:
    position: Position
    probes: deque[tuple[int, int]] = field(default_factory=deque)  # end offsets not reached yet, with their times

    def probed(self, end: int, time_ms: int) -> None:
        if len(self.probes) >= _PROBES_KEPT:  # the oldest stay, or a reader that is always behind would reach none
            self.probes = deque(islice(self.probes, 0, None, 2))
        self.probes.append((end, time_ms))
        self.reached(self.position.offset)

    def reached(self, offset: int) -> None:
        self.position.offset = max(self.position.offset, offset)
        while self.probes and self.probes[0][0] <= self.position.offset:
            self.position.time_ms = self.probes.popleft()[1]


class SourceReader:
    """Starts at the group's offsets, or else at the beginning. After any error, close it and make another."""

    def __init__(self, cluster: Cluster, keys: Collection[PartitionKey]) -> None:
        self._settings = cluster.settings.in_group(cluster.settings.ingest_group)
        self.prober = Prober(cluster, sorted({topic for topic, _ in keys}), _IF_MISSING)
        self._probe = probe = self.prober.ask()
        self.topic_ids = probe.ids
        self._cursors: dict[PartitionKey, Cursor] = {}
        self._unlisted = set(keys) - probe.ends.keys()  # brokers learn of a new partition at different moments
        self._consumer = _consumer(self._settings, "error")
        try:
            self._assign(cluster, [key for key in keys if key in probe.ends])
        except BaseException:
            self._consumer.close()
            raise
        self._apply_probe(probe)
        self.prober.start()

    def poll(self) -> Iterator[tuple[PartitionKey, list[Message]]]:
        """Runs of one partition's records. A run counts as read once the next is asked for."""
        while self.prober.probes:
            self._apply_probe(self.prober.probes.popleft())
        messages = self._consumer.consume(_BATCH, _WAIT_SECONDS)
        notices = list(filter(Message.error, messages))
        records = [message for message in messages if message.error() is None] if notices else messages
        for topic, of_topic in groupby(records, Message.topic):
            for number, members in groupby(of_topic, Message.partition):
                key, run = (topic or "", number or 0), list(members)
                yield key, run
                self._cursors[key].reached((run[-1].offset() or 0) + 1)
        for notice in notices:
            _raise_if_fault(self._settings, notice)
            # The end is also beyond transaction markers and aborted records.
            self._cursors[notice.topic() or "", notice.partition() or 0].reached(notice.offset() or 0)

    def reached(self, key: PartitionKey, offset: int) -> None:
        """For a run that was only partly dealt with."""
        self._cursors[key].reached(offset)

    def positions(self, topic: str) -> list[Position]:
        return [cursor.position for key, cursor in self._cursors.items() if key[0] == topic]

    def partition_count(self, topic: str) -> int:
        return sum(key[0] == topic for key in self._probe.ends)

    def lag(self, topic: str) -> int:
        return sum(max(0, self._probe.ends[topic, each.partition] - each.offset) for each in self.positions(topic))

    def offsets(self) -> list[TopicPartition]:
        """To commit. Each names its topic's id, so that it is not taken for an offset of a recreated topic."""
        return [
            TopicPartition(*key, cursor.position.offset, self.topic_ids[key[0]])
            for key, cursor in self._cursors.items()
        ]

    def close(self) -> None:
        self.prober.stop()
        self._consumer.close()

    def _assign(self, cluster: Cluster, keys: list[PartitionKey]) -> None:
        group = self._settings.group
        with translating_errors(self._settings, f"get the offsets of group {group}", f"Read on group {group}"):
            committed = self._consumer.committed([TopicPartition(*key) for key in keys], 2 * ANSWER_SECONDS)
            if error := next((each.error for each in committed if each.error), None):
                raise KafkaException(error)
        # After the offsets, which another instance may have moved beyond the first probe's ends.
        starts, ends = cluster.start_offsets(keys), cluster.end_offsets(keys)
        for each in committed:
            key = each.topic, each.partition
            stored = each.offset if each.metadata in (None, "", self.topic_ids[each.topic]) else -1
            start = max(starts[key], min(stored, ends[key]))
            self._cursors[key] = Cursor(Position(each.partition, start, start, truncated=stored > ends[key]))
        self._consumer.assign([TopicPartition(*key, cursor.position.start) for key, cursor in self._cursors.items()])

    def _apply_probe(self, probe: Probe) -> None:
        for topic, id in probe.ids.items():
            if id != self.topic_ids[topic]:
                raise Unavailable(f"topic {topic} was recreated")
        if listed := self._unlisted & probe.ends.keys():
            raise Unavailable(f"topic {min(listed)[0]} has a new partition")
        self._probe = probe
        for key, cursor in self._cursors.items():
            cursor.probed(probe.ends.get(key, 2**63), probe.time_ms)


def check_sources(cluster: Cluster, topics: Collection[str]) -> list[PartitionKey]:
    """Their partitions. Raises InputError for a topic that cannot be a source."""
    settings, found = cluster.settings, cluster.describe(topics)
    for name, topic in found.items():
        if name in (settings.impressions, settings.conversions, settings.dead_letters):
            raise InputError(
                f"topic {name}: ingest writes to it, so it cannot be a source; "
                "check --impressions-topic and --conversions-topic, which are to be mvt-stream's own"
            )
        if not topic.partitions:
            raise InputError(f"topic {name} does not exist; {_IF_MISSING}")
        if topic.partitions > MAX_PARTITIONS:
            raise InputError(f"topic {name}: has {topic.partitions:,} partitions; a source may have {MAX_PARTITIONS:,}")
    return [(name, number) for name, topic in found.items() for number in range(topic.partitions)]


def recent_records(cluster: Cluster, topic: str, count: int) -> list[Message]:
    """The latest ones, shared evenly among the partitions that have any. It joins no group and stores nothing."""
    keys = check_sources(cluster, [topic])
    starts, ends = cluster.start_offsets(keys), cluster.end_offsets(keys)
    wanted = {}
    for left, key in zip(range(len(keys), 0, -1), sorted(keys, key=lambda key: ends[key] - starts[key]), strict=True):
        if share := min(ends[key] - starts[key], count // left):
            wanted[key[1]], count = ends[key] - share, count - share
    settings = cluster.settings.in_group(cluster.settings.ingest_group)
    consumer, records, heard = _consumer(settings, "earliest"), [], time.monotonic()
    try:
        consumer.assign([TopicPartition(topic, number, offset) for number, offset in wanted.items()])
        while wanted:
            for message in consumer.consume(_BATCH, _WAIT_SECONDS):
                heard, number, error = time.monotonic(), message.partition() or 0, message.error()
                _raise_if_fault(settings, message)
                if error is None and (message.offset() or 0) < ends[topic, number]:
                    records.append(message)
                else:
                    wanted.pop(number, None)
            if time.monotonic() > heard + SILENCE_SECONDS:
                raise cannot_read(settings, topic)
    finally:
        consumer.close()
    return sorted(records, key=lambda record: (record.partition(), record.offset()))


def _raise_if_fault(settings: Settings, message: Message) -> None:
    """Raises Unavailable for any error but the notice that a partition's end was reached."""
    if (error := message.error()) is not None and error.code() != KafkaError._PARTITION_EOF:
        raise cannot_read(settings, message.topic() or "the sources", error)


def _consumer(settings: Settings, out_of_range: str) -> Consumer:
    own = {"auto.offset.reset": out_of_range, "queued.max.messages.kbytes": 32_768}
    return client(Consumer, settings, reading(settings) | own)
